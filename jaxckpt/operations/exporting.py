"""Write a source in another library's format: to one file, or to a folder."""

import contextlib
import dataclasses
import functools
import shutil
import time

from jaxckpt import context
from jaxckpt.formats.format import Format
from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.formats.shared.gathering import on_first_process
from jaxckpt.formats.shared.leaf_names import refuse
from jaxckpt.operations.export_targets import check_replacing, file_to_write
from jaxckpt.sources import fingerprints
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import writing_anew
from jaxckpt.stores.destination import Destination
from jaxckpt.tree.outline import Node, walk

_CURE_FOR_DIFFERENCES = (
    "To store the values of one process, call save on that one alone, with collective=False. To "
    "store those of all, wrap what is meant to differ in jaxckpt.PerProcess, and save in jaxckpt's "
    "own format without a mapping."
)


def export(source: Source, format: Format, destination: Destination) -> None:
    """Write a source, which may be the user's live state. Every process calls this."""
    assert format.write is not None
    check_same_on_all(source, format.name)
    if format.is_folder:
        format.write(source, destination)
        if context.meeting().index == 0:
            _clear_abandoned_drafts(destination.store)
        return
    with on_first_process(source) as whole:
        if whole is not None:
            _write_file(whole, format, destination)


def _write_file(source: Source, format: Format, destination: Destination) -> None:
    assert format.write is not None
    file = file_to_write(format, destination.store)
    destination = dataclasses.replace(destination, store=file, nbytes=source.outline.nbytes)
    check_replacing(format, destination)
    # Writing may take long enough for a download to arrive under the same name.
    check_again = functools.partial(check_replacing, format, destination)
    destination = dataclasses.replace(destination, before_commit=check_again)
    writing_anew(functools.partial(format.write, source, destination))
    _clear_abandoned_drafts(file)


def check_same_on_all(source: Source, format: str) -> None:
    """Refuse values that differ by process, since only those of process 0 would be written."""
    meeting = context.meeting()
    if meeting.count == 1:
        return
    _refuse_per_process(source, format)
    with meeting.keeping_alive():
        hashes = fingerprints.fingerprints(source)
    odd_process = meeting.broadcast(fingerprints.find_odd_process(hashes))
    if odd_process is not None:
        fingerprints.refuse_differences(hashes, odd_process, _CURE_FOR_DIFFERENCES)


def _refuse_per_process(source: Source, format: str) -> None:
    """Refuse each `PerProcess`, since only the value of process 0 would be written."""
    nodes = ((path, node) for path, node in walk(source.outline.root) if isinstance(node, Node))
    refuse(format, [(path, "is a PerProcess") for path, n in nodes if n.kind == "per_process"])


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
