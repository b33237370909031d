"""Write a source in a format whose save is not planned: to one file, or to another's folder."""

import contextlib
import dataclasses
import functools
import shutil
import time

from jaxckpt.formats.format import Destination, Format
from jaxckpt.formats.native import many_hosts
from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.formats.shared.gathering import refuse_per_process, write_on_first
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations.export_targets import check_replacing, file_to_write
from jaxckpt.progress import Advance
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import writing_anew

_CURE_FOR_DIFFERENCES = (
    "To store the values of one process, call save on that one alone, with collective=False. To "
    "store those of all, wrap what is meant to differ in jaxckpt.PerProcess, and save in jaxckpt's "
    "own format without a mapping."
)


def export(
    source: Source, format: Format, destination: Destination, meeting: Meeting, advance: Advance
) -> None:
    """Write a source, which may be the user's live state. Every process calls this."""

    def write_file(whole: Source, advance: Advance) -> None:
        write, file = format.write_file, file_to_write(format, destination.store)
        assert write is not None
        to = dataclasses.replace(destination, store=file, nbytes=whole.outline.nbytes)
        check = functools.partial(check_replacing, format, to)
        check()
        # Writing may take long enough for a download to arrive under the same name.
        writing_anew(lambda: write(whole, dataclasses.replace(to, before_commit=check), advance))
        _clear_abandoned_drafts(to.store)

    check_same_on_all(source, format.name, meeting)
    if format.write_folder is None:
        write_on_first(source, meeting, write_file, advance)
        return
    format.write_folder(source, destination, meeting, advance)
    if meeting.index == 0:
        _clear_abandoned_drafts(destination.store)


def check_same_on_all(source: Source, format: str, meeting: Meeting) -> None:
    """Refuse values that differ by process, since only those of process 0 would be written."""
    if meeting.count > 1:
        refuse_per_process(source, format)
        with meeting.keeping_alive():
            own = many_hosts.fingerprints(source)
        many_hosts.check_same_tree(meeting, own, lambda: "", _CURE_FOR_DIFFERENCES)


def _clear_abandoned_drafts(written: Store) -> None:
    """Delete the hidden drafts beside a new export that nobody has touched for a day.

    The store clears those of writers that it can prove dead. It cannot for another machine's, nor
    for this one's before a restart.
    """
    folder, own_name = written.split()
    if folder.path is None:
        return
    with contextlib.suppress(OSError, KeyError):  # The export has succeeded.
        drafts = [n for n in folder.names() if n.startswith(".") and names.is_scratch(n[1:])]
        entries = folder.entries([own_name, *drafts])
        now = min(time.time(), entries.pop(own_name).modified)
        for name, entry in entries.items():
            if now - entry.modified <= ABANDONED_AFTER:
                continue
            if entry.is_folder:
                shutil.rmtree(folder.path / name)
            else:
                folder.delete([name])
