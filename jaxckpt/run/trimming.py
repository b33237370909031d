"""`run.trim`: drop some of a step's leaves or compress it, unless another process is first."""

import functools
import time
from collections.abc import Iterable
from typing import Any

from jaxckpt.errors import (
    CheckpointError,
    ExistsError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
)
from jaxckpt.native import manifest
from jaxckpt.native.commit import Commit
from jaxckpt.native.read import NativeSource
from jaxckpt.native.trim import Trimmed, write_trimmed
from jaxckpt.run import pruning
from jaxckpt.run.opening import no_such_step, own_step
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Step
from jaxckpt.runtime.context import log_done
from jaxckpt.sources.views import TransformedSource
from jaxckpt.stores.destination import Destination
from jaxckpt.text import size, some
from jaxckpt.tree.outline import walk
from jaxckpt.tree.paths import Patterns, Selection
from jaxckpt.tree.wanted import TreeChanges


def trim(
    state: RunState, number: int, select: Patterns | None, compress: bool | None = None
) -> list[str]:
    """Replace a step by some of its own leaves, and return what to warn of."""
    keeps_all = select is None and compress is not None
    if not keeps_all and not isinstance(select, Iterable):
        raise UnsupportedError(
            f'trim takes the leaves to keep, such as "params" or "!opt_state", not {select!r:.40}.'
        )
    state, step = own_step(state, number)
    if step is None:
        raise no_such_step(state.store, number)
    if step.error is not None and not step.is_open:  # Damaged leaves can be trimmed away.
        raise step.error
    if not step.is_open:
        raise NotFoundError(f"{step} If it is a copy, finish the copy.")
    if step.is_link:
        raise UnsupportedError(
            f"{step.folder} is a link to a checkpoint that belongs elsewhere, so it is not "
            "rewritten. Use jaxckpt.convert with select= to make a smaller copy."
        )
    try:
        trimmed = _rewrite(state, step, select, compress)
    except (OSError, CheckpointError) as error:
        # Files go missing, or seem damaged, when another process replaces or deletes the step.
        may_be_overtaken = isinstance(error, FileNotFoundError | CheckpointError)
        if may_be_overtaken and manifest.save_in(step.folder) != step.save:
            raise _overtaken(step) from None
        raise
    warnings = []
    if trimmed is not None and trimmed.remaining:
        warnings.append(
            f"Step {number} is trimmed, but the bytes of {some(trimmed.remaining)} remain in files "
            "that it shares with other steps. For a copy without them, use jaxckpt.convert."
        )
    if trimmed is not None and trimmed.unconverted:
        form = "uncompressed" if compress else "compressed"
        warnings.append(
            f"{size(trimmed.unconverted)} of step {number} stay {form}, in files that it shares "
            "with other steps. To write those anew would take more room."
        )
    return warnings


def _rewrite(
    state: RunState, step: Step, select: Patterns | None, compress: bool | None
) -> Trimmed | None:
    """Write and publish the trimmed step. Return None if there is nothing to do."""
    source = NativeSource(step.folder)
    if source.facts.identity != step.save:
        raise _overtaken(step)
    if step.is_trimmed and select is not None:
        # An evaluator that restarts trims the same steps again. A pattern that has nothing left
        # to drop is then no error.
        patterns: list[Any] = [select] if isinstance(select, str) else list(select)
        select = [pattern for pattern in patterns if not _drops_nothing(source, pattern)]
        if patterns and not select:
            if compress is None:
                return None
            select = None
    try:
        kept = TransformedSource(source, TreeChanges(select=select))
    except MismatchError as error:
        raise MismatchError(f"{step.folder}: {error}", **vars(error)) from None
    with pruning.declared_intent(state, "trimming", step.number) as intent:
        started = time.monotonic()
        commit = Commit(Destination(step.folder, beside_others=True), intent.name, sweeps=False)
        try:
            commit.begin()
            trimmed = write_trimmed(source, kept, intent.name, compress)
            _publish(state, step, commit, trimmed.manifest)
        except BaseException:
            commit.abort()
            raise
        log_done("Saved", step.folder, kept.outline.nbytes, started)
    return trimmed


def _drops_nothing(source: NativeSource, pattern: object) -> bool:
    if not (isinstance(pattern, str) and pattern.startswith("!")):
        return False
    dropped = Selection([pattern.removeprefix("!")])
    return not any(path in dropped for path, _ in walk(source.outline.root))


def _overtaken(step: Step) -> ReplacedError:
    return ReplacedError(
        f"Step {step.number} was not trimmed, because another process is saving or deleting it, or "
        f"has just done so. What that has put at {step.folder} stays whole."
    )


def _publish(state: RunState, step: Step, commit: Commit, new: manifest.Manifest) -> None:
    """Publish only while the step is the one that was read, and nobody else is at it.

    Whoever saves or deletes a step declares that first, and then deletes any draft of a trim. The
    trim writes its draft first, and then looks for them. So one of the two always sees the other.
    """
    occupants = commit.check_files(new)
    # The store asks this between writing the draft and giving it the manifest's name.
    may_replace = functools.partial(_is_undisturbed, state, step)
    try:
        commit.publish(new, occupants, may_replace, pruning.TRIM_DRAFT)
    except ExistsError:
        raise _overtaken(step) from None


def _is_undisturbed(state: RunState, step: Step, has_manifest: bool) -> bool:
    """Tell whether no other process is saving or deleting a step, or has done so."""
    journal = state.journal.read_again()
    others = [journal.deleter_of(step.number)]
    for intent in journal.intents.values():
        if intent.step == step.number and intent.action == "saving" and intent.name != step.save:
            others.append(intent)
    if any(intent.is_alive for intent in others if intent is not None):
        return False
    return has_manifest and manifest.save_in(step.folder) == step.save
