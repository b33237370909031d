"""Restore a run's newest sound step, which may be a local one, or one that Orbax wrote."""

import dataclasses
import json
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from jaxckpt.api.restore import RestoreOptions, restore_and_warn
from jaxckpt.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
    warn,
)
from jaxckpt.formats.conventions import step_names
from jaxckpt.hosts.meeting import meet
from jaxckpt.localtier.folder import StepName
from jaxckpt.run.arguments import needs_restores_arguments, would_cut
from jaxckpt.run.local_resuming import LocalChoice, LocalStart, LocalSteps
from jaxckpt.run.standing import NO_STEP, Position
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.attempts import Line, read_line
from jaxckpt.runfolder.state import Newest, RunState, open_run
from jaxckpt.runfolder.steps import Kind, Step, note_damage
from jaxckpt.runtime import context
from jaxckpt.runtime.context import LOGGER
from jaxckpt.stores import Store
from jaxckpt.stores.local import LocalStore
from jaxckpt.text import argument, printable, some

Error = TypeVar("Error", bound=Exception)


class Resumed(NamedTuple):
    """Where a resume or a rewind has left a job.

    Attributes:
        step: The step that it goes on from, or `NO_STEP`.
        position: Its place among the durable steps. Only process 0 has this and `line`.
        local: What it takes over, if that step is a local one.
        local_key: The name of the run's own folder inside the local one, if it has had one.
    """

    step: int
    position: Position | None
    line: Line | None = None
    local: LocalStart | None = None
    local_key: str | None = None


class _Choice(NamedTuple):
    """The step that process 0 has chosen, and what to warn of if it is sound."""

    number: int = NO_STEP
    name: str | None = None
    save: str = ""
    is_trimmed: bool = False
    warnings: Sequence[str] = ()
    local: LocalChoice | None = None


def restore_newest(
    run: Store, like: Any, options: RestoreOptions, local: LocalStore | None = None
) -> tuple[Any, Resumed]:
    """Return the newest sound state of either tier, or `like` in a new run.

    Only process 0 looks at the folder, and so gets the position from which the run goes on. If the
    step that it chooses turns out damaged, or is deleted meanwhile, it chooses again.
    """
    folder = RunState.of(run)
    position = None
    line = None
    local_steps = None
    damaged: dict[str, CorruptError] = {}
    vanished: dict[tuple[str, str], Exception] = {}
    while True:
        choice = _Choice()
        with context.Call(meet("resume")):
            meeting = context.meeting()
            is_first = meeting.gather(None) is not None
            if is_first:
                folder = open_run(folder, damaged=damaged)
                newest = folder.newest()
                position = Position.at(folder, newest)
                if local_steps is None:
                    line = read_line(folder.journal)
                if local is None and line is not None and line.attempts and not damaged:
                    LOGGER.warning(
                        f"jaxckpt: {run} may have newer steps in a local tier. This Run has none, "
                        "so it resumes from a durable step, and its first save gives those up."
                    )
            if local is not None and local_steps is None:
                meeting.broadcast(None)
                local_steps = LocalSteps(local, run, line, folder.journal if is_first else None)
                meeting.gather(None)
            if is_first:
                choice = _choose_in_either_tier(folder, newest, local_steps)
            choice = _Choice(*meeting.broadcast(choice))
        local_key = None if local_steps is None else local_steps.key
        resumed = Resumed(choice.number, position, line, local_key=local_key)

        if choice.local is not None:
            assert local_steps is not None
            chosen = LocalChoice(*choice.local)
            try:
                state, start = local_steps.restore(chosen, like, options)
            except CorruptError as error:
                local_steps.note_damage(StepName(*chosen.name), _without_arrays(error))
                continue
            warn(*choice.warnings)
            if position is not None and all(step.number <= choice.number for step in newest.passed):
                # The run goes on from above the damaged steps, so their history stands.
                position = dataclasses.replace(position, fall_back=())
            return state, resumed._replace(position=position, local=start)
        if choice.name is None:
            if options.has_taken_template:  # An earlier attempt has deleted the arrays of `like`.
                raise ReplacedError(f"The steps of {run} were deleted while it was resumed.")
            warn(*choice.warnings)
            return like, resumed
        if (choice.name, choice.save) in vanished:  # It is still listed, so it had not gone.
            raise vanished[choice.name, choice.save]
        try:
            state = _restore(run.child(choice.name), choice.number, like, options)
        except (NotFoundError, ReplacedError) as error:  # A trainer may have deleted the step.
            vanished[choice.name, choice.save] = _without_arrays(error)
        except MismatchError as error:
            if not choice.is_trimmed:
                raise
            raise MismatchError(
                f"Step {choice.number} has been trimmed, and may lack what training needs. "
                f"{error}\nTo go on from a whole step, and delete the later ones, call run.rewind "
                "with one that jaxckpt ls does not mark.",
                **vars(error),
            ) from error.__cause__
        except CorruptError as error:
            damaged[choice.name] = _without_arrays(error)
            if error._piece is not None:
                note_damage(run.child(choice.name), *error._piece)
        else:
            warn(*choice.warnings)
            return state, resumed


def _choose_in_either_tier(
    folder: RunState, newest: Newest, local_steps: LocalSteps | None
) -> _Choice:
    if local_steps is None:
        return _choose(folder, newest)
    local = local_steps.choose(newest.step)
    warnings = local_steps.warnings(local, newest.step)
    if local is None:
        choice = _choose(folder, newest)
        return choice._replace(warnings=[*warnings, *choice.warnings])
    number = local.name.step
    damaged = [step for step in newest.passed if step.kind is Kind.DAMAGED]
    if newest.step is None and damaged and all(step.is_lost for step in damaged):
        # Whoever has removed all the durable steps may not mean to go on from a local one.
        lost = some([step.number for step in damaged])
        raise CorruptError(
            f"{folder.store} has lost its durable steps ({lost}), and only local step {number} is "
            "left. Put them back. To go on from the local step, accept the loss of each with "
            "run.delete(step). To lose that one too and start afresh, call run.rewind(-1)."
        )
    taken = Step(number, str(number), Kind.OWN, folder.store)
    passed = [step for step in newest.passed if step.number > number]
    warnings += passed_over.warnings_for(
        folder, Newest(taken, passed), "the run resumes from local"
    )
    return _Choice(number, warnings=warnings, local=local)


def _choose(folder: RunState, newest: Newest) -> _Choice:
    """Return the step to try, or no step in a new run."""
    step = newest.step
    if step is None:
        _require_new_run(folder, newest)
        return _Choice()
    warnings = passed_over.warnings_for(folder, newest, "the run resumes from")
    if step_names.is_doubtful(step.name):
        warnings.append(
            f"{printable(step.folder)} is taken for step {step.number}, by its name. If it is an "
            "export, move it out of the folder."
        )
    return _Choice(step.number, step.name, step.save, step.is_trimmed, warnings)


def _without_arrays(error: Error) -> Error:
    """Let go of what a failed restore has read so far. Its frames hold that."""
    traceback.clear_frames(error.__traceback__)
    return error


def _restore(folder: Store, number: int, like: Any, options: RestoreOptions) -> Any:
    """Restore one step. If a mismatch needs an argument that `resume` lacks, say what to do."""
    try:
        return restore_and_warn(folder, like, options, ("weights", "item"))
    except MismatchError as error:
        path = json.dumps(folder.location, ensure_ascii=False)
        if would_cut(error):
            allowed = argument("allow_resize", options.changes.allow_resize)
            raise MismatchError(
                f"{error}\nTo cut them once, and lose the saved values beyond the new lengths, "
                f"call jaxckpt.restore({path}, state, {allowed}) in place of resume, and go "
                f"on from step {number + 1}.",
                **vars(error),
            ) from None
        if not needs_restores_arguments(error):
            raise
        raise MismatchError(
            f"{error}\nresume takes no at, rename or select, which would apply again at every "
            f"restart. To pass one, call jaxckpt.restore({path}, state, ...) once in its place, "
            f"and go on from step {number + 1}.",
            **vars(error),
        ) from None


def _require_new_run(folder: RunState, newest: Newest) -> None:
    """Raise if a folder without a step to resume from has anything that may hold training."""
    error = passed_over.why_not_new(folder, newest.passed)
    if error is not None:
        raise error
    foreign = [step.name for step in newest.passed if step.kind is Kind.FOREIGN]
    if foreign:
        raise UnsupportedError(
            f"{folder.store} has {some(foreign)}, which a run cannot read as steps. "
            f"{passed_over.TO_TAKE_OVER} To start afresh, move them, or use another folder."
        )
