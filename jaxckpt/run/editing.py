"""`run.delete` and `run.trim`: change one step, on request. Only process 0 does this."""

from collections.abc import Iterable

from jaxckpt.errors import MismatchError, NotFoundError, UnsupportedError
from jaxckpt.formats.format import Destination, Stamp
from jaxckpt.formats.native.format import FORMAT
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations.writing import write
from jaxckpt.progress import Advance
from jaxckpt.run import deleting, history
from jaxckpt.run.resuming import open_run
from jaxckpt.runfolder import journal, steps
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.stores import Store
from jaxckpt.tree.paths import Patterns
from jaxckpt.tree.wanted import Choices


def _find(run: Store, number: int) -> Step:
    """Return one of our own steps, sound or not."""
    for step in open_run(run).numbered(number):
        if step.is_anothers:
            raise MismatchError(
                f"{step.folder} is Orbax's or Flax's, and jaxckpt never changes those. Use that "
                "library, or move it out of the folder."
            )
        if step.may_be_own:
            return step
    raise NotFoundError(f"{run} has no step {number}. run.steps lists those that it has.")


def delete(run: Store, number: int) -> None:
    """Delete a step. Its metrics stay in the history."""
    step = _find(run, number)
    history.record(journal.read(run), [steps.opened(step)])
    deleting.delete_step(step)
    run.sync()


def trim(run: Store, number: int, select: Patterns, advance: Advance) -> list[str]:
    """Replace a step by some of its own leaves, and return what to warn of."""
    if not isinstance(select, Iterable):
        raise UnsupportedError(
            f'trim takes the leaves to keep, such as "params" or "!opt_state", not {select!r:.40}.'
        )
    step = _find(run, number)
    if step.error is not None:
        raise step.error
    if step.kind is not Kind.OWN:
        raise NotFoundError(f"{step} Delete it, or finish its copy.")
    if deleting.is_link(step.folder):
        raise UnsupportedError(
            f"{step.folder} is a link to a checkpoint that belongs elsewhere, so it is not "
            "rewritten. Use jaxckpt.convert with select= to make a smaller copy."
        )
    source = NativeSource(step.folder)
    try:
        trimmed = TransformedSource(source, Choices(select=select))
    except MismatchError as error:
        raise MismatchError(f"{step.folder}: {error}", **vars(error)) from None
    old = source.manifest
    # Bytes that other steps share would take more room if they were written anew.
    is_shared = any(file.reused for file in old.files)
    destination = Destination(
        step.folder,
        base=step.folder if is_shared else None,
        compress=bool(len(old.block_sizes)),
        beside_others=True,
        stamp=(old.stamp or Stamp()).in_manifest_of(old.save),
    )
    return write(trimmed, FORMAT, destination, Meeting("save", collective=False), advance)
