"""Write a source in another library's format: to one file, or to a folder.

The format writes the bytes. This module chooses the file that an export becomes, and refuses to
replace or hide what must be kept.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import time

from jaxckpt.api import registry
from jaxckpt.api.detection import format_of
from jaxckpt.errors import CheckpointError, ExistsError
from jaxckpt.formats.conventions import hub_folders
from jaxckpt.formats.conventions.weight_index import index_of
from jaxckpt.formats.exports.leaf_names import refuse
from jaxckpt.formats.format import Author, Format
from jaxckpt.native.commit import ABANDONED_AFTER
from jaxckpt.runfolder.state import NO_KINDS, RunState
from jaxckpt.runtime import context
from jaxckpt.sources import fingerprints
from jaxckpt.sources.base import Source
from jaxckpt.sources.gathered import on_first_process
from jaxckpt.stores import Store, names, open_file
from jaxckpt.stores.base import Entry, already_there, writing_anew
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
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


def check_same_on_all(source: Source, format: str) -> None:
    """Refuse values that differ by process, since only those of process 0 would be written."""
    meeting = context.meeting()
    if meeting.count == 1:
        return
    _refuse_per_process(source, format)
    with meeting.keeping_alive():
        hashes = fingerprints.fingerprints(source)
    fingerprints.require_same(hashes, _CURE_FOR_DIFFERENCES)


def _refuse_per_process(source: Source, format: str) -> None:
    """Refuse each `PerProcess`, since only the value of process 0 would be written."""
    problems = [
        (path, "is a PerProcess")
        for path, node in walk(source.outline.root)
        if isinstance(node, Node) and node.kind == "per_process"
    ]
    refuse(format, problems)


def _write_file(source: Source, format: Format, destination: Destination) -> None:
    assert format.write is not None
    file = _file_to_write(format, destination.store)
    destination = dataclasses.replace(destination, store=file, nbytes=source.outline.nbytes)
    _check_replacing(format, destination)
    before_commit = functools.partial(_before_commit, format, destination)
    destination = dataclasses.replace(destination, before_commit=before_commit)
    writing_anew(functools.partial(format.write, source, destination))
    _clear_abandoned_drafts(file)


def _before_commit(format: Format, destination: Destination) -> None:
    context.warn_of_tallies()
    # Writing may take long enough for a download to arrive under the same name.
    _check_replacing(format, destination)


def _clear_abandoned_drafts(written: Store) -> None:
    """Delete the hidden drafts beside a new export that nobody has touched for a day.

    The store clears those of writers that it can prove dead. It cannot for another machine's, nor
    for this one's before a restart.
    """
    folder, own_name = written.split()
    if folder.path is None:
        return
    with contextlib.suppress(OSError, KeyError):  # The export has succeeded.
        hidden = [name for name in folder.names() if name.startswith(".")]
        drafts = [name for name in hidden if names.is_scratch(name.removeprefix("."))]
        entries = folder.entries([own_name, *drafts])
        # The file system's clock may differ from ours, and a draft must be old by both.
        now = min(time.time(), entries.pop(own_name).modified)
        for name, entry in entries.items():
            if now - entry.modified <= ABANDONED_AFTER:
                continue
            if entry.is_folder:
                shutil.rmtree(folder.path / name)
            else:
                folder.delete([name])


# --- Which file an export becomes ---


def _file_to_write(format: Format, store: Store) -> Store:
    """Return the file that a path stands for. In a folder, it is the one that `restore` takes."""
    kind = store.kind()
    suffix = os.path.splitext(store.location)[1].lower()
    has_suffix = suffix != "" and suffix == format.suffix
    if kind != "folder" and (has_suffix or not store.typed_as_folder):
        return store
    if kind == "file":
        raise ExistsError(
            f"{store} is a file, and a final slash names a folder. Choose another path. Or, to "
            "replace that file, leave out the slash."
        )
    if not format.hub_file or has_suffix:
        raise ExistsError(f"{store} is a folder, and {format.name} is a file. Choose another path.")
    _refuse_if_passed_over(store, format.hub_file)
    return store.child(format.hub_file)


def _refuse_if_passed_over(store: Store, name: str) -> None:
    """Refuse a folder that would not give the file of this name, once that is in it."""
    folder = Folder(store)
    if _is_checkpoint(folder):
        raise ExistsError(
            f"{store} is a checkpoint of another format, which restore would go on reading. "
            "Choose another path."
        )
    afterwards = Folder(store, folder.entries | {name: Entry(size=0, modified=0.0)})
    try:
        preferred = hub_folders.choose(afterwards)
    except CheckpointError as error:
        raise ExistsError(f"{store} would not give a new {name}. Choose another folder.") from error
    if preferred is not None and os.path.normpath(preferred) != name:
        raise ExistsError(
            f"Loaders take the model of {store} from {printable(preferred)}, and would not read a "
            f"new {name}. Choose another folder. Or, to keep both, give the path of the file "
            f"itself, {store.child(name)}, both to save it and to restore it."
        )


def _is_checkpoint(folder: Folder) -> bool:
    """Tell whether a folder is read as a whole, before any one file in it is looked for."""
    run = RunState.of(folder.store).refresh(opens=NO_KINDS)
    if run.is_checkpoint or any(step.is_readable for step in run.entries()):
        return True
    try:
        for format in registry.formats():
            source = None if format.open_folder is None else format.open_folder(folder)
            if source is not None:
                source.close()
                return True
    except CheckpointError:  # A damaged one would stop `restore` just the same.
        return True
    return False


# --- What an export may replace ---


def _check_replacing(format: Format, destination: Destination) -> None:
    """Refuse to write a file where something stands that `overwrite` does not give up."""
    stores = [destination.store]
    if format.may_split:  # The export also takes the place of an earlier one in several files.
        stores.append(index_of(destination.store))
    for store in stores:
        kind = store.kind()
        if kind == "file":
            _check_file(store, format, destination.overwrite)
        elif kind is not None:
            raise _another_kind(store, format)
        elif store.path is not None and store.path.is_symlink():
            raise ExistsError(
                f"{store} is a link that leads nowhere. Bring back its target, or remove it."
            )


def _check_file(store: Store, format: Format, overwrite: bool | None) -> None:
    """Refuse to replace a file, unless it is of this format and `overwrite` allows it."""
    author: Author | None
    with open_file(store) as file:
        if not file.size:  # `tempfile` leaves such a file for others to fill.
            author = "jaxckpt"
        elif format.author_of is not None:
            author = format.author_of(file)
        else:
            author = "another" if format_of(file) is format else None
    if author is None:
        raise _another_kind(store, format)
    if overwrite is False:
        raise already_there(store)
    if overwrite is None and author != "jaxckpt":
        raise ExistsError(
            f"{store} was not written by jaxckpt, or has been changed since. Choose another path. "
            "Or, to replace it and lose what it holds, pass overwrite=True.",
            arguments={"overwrite": True},
        )


def _another_kind(store: Store, format: Format) -> ExistsError:
    return ExistsError(
        f"{store} is of another kind than the {format.name} format, and is never replaced. Choose "
        "another path, or remove it and lose what it holds."
    )
