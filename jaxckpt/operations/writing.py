"""Write a source in any format: as it is, or through the `mapping` and `dtype` of a save."""

import time

from jaxckpt.errors import MismatchError
from jaxckpt.formats.format import Destination, Format
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.log import log_done
from jaxckpt.progress import Advance, no_progress
from jaxckpt.sources.base import Source
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.tree.wanted import Choices


def write(
    source: Source,
    format: Format,
    destination: Destination,
    meeting: Meeting,
    advance: Advance = no_progress,
) -> list[str]:
    """Write a source in any format, and return what to warn of."""
    started = time.monotonic()
    if format.plan_save is not None:
        _, nbytes, warnings = format.plan_save(source, destination, meeting).run(source, advance)
    else:
        from jaxckpt.operations.exporting import export  # Our own format does without it.

        export(source, format, destination, meeting, advance)
        nbytes, warnings = source.outline.nbytes, []
    log_done("Saved", destination.store, nbytes, started)
    return warnings


def as_stored(state: Source, changes: Choices, to: Destination) -> TransformedSource:
    """Return a state as it is to be stored, or refuse it."""
    try:
        changed = TransformedSource(state, changes)
        changed.check_ties()
    except MismatchError as error:
        raise MismatchError(f"Nothing was saved to {to.store}: {error}", **vars(error)) from None
    return changed


def write_changed(
    changed: TransformedSource,
    format: Format,
    to: Destination,
    meeting: Meeting,
    advance: Advance = no_progress,
) -> list[str]:
    """Do what `write` does, and also warn of the values that a cast has lost."""
    return write(changed, format, to, meeting, advance) + changed.warnings()


def write_mapped_on_first(
    state: Source, changes: Choices, format: Format, to: Destination, meeting: Meeting
) -> list[str]:
    """Let process 0 build and write every mapped array, which cut across the hosts' shards."""
    from jaxckpt.formats.shared.gathering import write_on_first
    from jaxckpt.operations.exporting import check_same_on_all

    def write_alone(whole: Source, advance: Advance) -> None:
        alone = Meeting("save", collective=False)
        warnings.extend(write_changed(as_stored(whole, changes, to), format, to, alone, advance))

    warnings: list[str] = []
    check_same_on_all(state, f"mapped {format.name}", meeting)
    write_on_first(state, meeting, write_alone, no_progress)
    return warnings
