"""Write a source in a format whose save is not planned: to one file, or to another's folder."""

import contextlib
import dataclasses
import os

from jaxckpt.errors import CorruptError, ExistsError
from jaxckpt.formats.format import Destination, Format
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.shared.gathering import refuse_per_process, write_on_first
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations.detecting import format_of
from jaxckpt.progress import Advance
from jaxckpt.runfolder.state import NO_KINDS, RunState
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store, open_file
from jaxckpt.stores.base import already_there
from jaxckpt.stores.listing import Folder


def export(
    source: Source, format: Format, destination: Destination, meeting: Meeting, advance: Advance
) -> None:
    """Write a source, which may be the user's live state. Every process calls this."""

    def write_file(whole: Source, advance: Advance) -> None:
        assert format.write_file is not None
        file = _file_to_write(format, destination)
        format.write_file(whole, dataclasses.replace(destination, store=file), advance)

    refuse_per_process(source, format.name, meeting)
    if format.write_folder is not None:
        format.write_folder(source, destination, meeting, advance)
    else:
        write_on_first(source, meeting, write_file, advance)


def _file_to_write(format: Format, destination: Destination) -> Store:
    """Return the file to write, unless something is there that must be kept."""
    store = destination.store
    kind, has_suffix = store.kind(), _has_suffix(store, format)
    if kind == "folder" or (store.typed_as_folder and not has_suffix):
        if kind == "file":
            raise ExistsError(f"{store} is a file, and a final slash names a folder. Remove one.")
        if not format.hub_file or has_suffix:
            raise ExistsError(
                f"{store} is a folder, and {format.name} is a file. Choose another path."
            )
        if _is_checkpoint(store):
            raise ExistsError(
                f"{store} is a checkpoint of another format, which restore would go on reading. "
                "Choose another path."
            )
        kind = (store := store.child(format.hub_file)).kind()
    if kind is not None and not destination.overwrite:
        raise already_there(store)
    if kind is not None and not (kind == "file" and _is_replaceable(store, format)):
        raise ExistsError(f"{store} is a file of another kind. Remove it, or choose another path.")
    return store


def _has_suffix(store: Store, format: Format) -> bool:
    return bool(format.suffix) and os.path.splitext(store.location)[1].lower() == format.suffix


def _is_checkpoint(folder: Store) -> bool:
    run = RunState.of(folder).refresh(opens=NO_KINDS)
    has_steps = any(step.is_readable for step in run.entries())
    return run.is_checkpoint or has_steps or bool(orbax.tree_items(Folder(folder)))


def _is_replaceable(store: Store, format: Format) -> bool:
    if _has_suffix(store, format):
        return True
    with open_file(store) as file, contextlib.suppress(CorruptError):
        is_replaceable = format.may_replace or (lambda file: format_of(file) is format)
        return not file.size or is_replaceable(file)
    return False
