"""Open a file or folder in whichever format its content shows."""

import contextlib
import functools

from jaxckpt.api import registry
from jaxckpt.containers.folders import find_pointer, unread_entries
from jaxckpt.errors import CheckpointError, CorruptError, NotFoundError
from jaxckpt.formats import refused
from jaxckpt.formats.conventions import hub_folders, step_folders, step_names, weight_index
from jaxckpt.formats.conventions.hub_folders import quantisation_scheme
from jaxckpt.formats.format import Format
from jaxckpt.formats.torch import hub_shards
from jaxckpt.native import manifest
from jaxckpt.native.read import NativeSource
from jaxckpt.runfolder import journal
from jaxckpt.runfolder.state import refuse_local_folder
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.stores import Store, names, open_file
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.watch import in_one_folder
from jaxckpt.text import printable, some


def format_of(file: FileReader) -> Format:
    """Return the first format that recognises a file. The last one takes any."""
    formats = registry.formats()
    return next(format for format in formats if format.is_last_resort or format.recognises(file))


def open_by_content(store: Store) -> Source:
    """Open one checkpoint, or raise what is wrong with the location."""
    with contextlib.ExitStack() as stack:
        with in_one_folder(store):
            source = stack.enter_context(_open_any(store))
        stack.pop_all()
    return source


def _open_any(store: Store) -> Source:
    folder, name = store.split()
    kind = store.kind()
    if kind == "folder":
        return _open_folder(Folder(store))
    # The path of our manifest stands for its folder, as that of an index does for its model.
    is_manifest = kind == "file" and name == manifest.NAME
    if is_manifest and (not folder.can_list or any(map(names.save_of, folder.names()))):
        return NativeSource(folder)
    if kind is None and store.path is not None:  # TensorFlow names a checkpoint by a prefix.
        with contextlib.suppress(OSError):
            refused.refuse_known(Folder(folder), f"{name}.")
    return _open_file(store, or_last_resort=True)


def _open_folder(folder: Folder) -> Source:
    """Open a folder as a checkpoint, else as a model with its side files, else as some steps."""
    # A local folder may have a model beside its runs' folders, and that is still opened.
    others = [name for name in folder.entries if not names.LOCAL_RUN.fullmatch(name)]
    refuse_local_folder(folder.store, () if others else folder.entries)
    for format in registry.formats():
        source = None if format.open_folder is None else format.open_folder(folder)
        if source is not None:
            return source
    weights = hub_folders.choose(folder)
    if weights is not None:
        return _open_weights_in(folder, weights)
    refuse_local_folder(folder.store, folder.entries)
    refused.refuse_known(folder)
    # In a run that has no step yet, or none left, a subfolder with a step's name is an export.
    is_run = journal.FOLDER in folder.entries
    newest = None if is_run else step_folders.open_newest(folder, _open_step)
    if newest is None:
        raise _no_checkpoint(folder)
    return newest


def _open_weights_in(folder: Folder, name: str) -> Source:
    """Open one file or index of a folder, and name the folder's other entries as left out."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(_open_file(folder.store.child(name)))
        used = [
            location.removeprefix(f"{folder}/").partition("/")[0]
            for location in source.facts.locations
        ]
        unread = unread_entries(folder, used, known_as=functools.partial(_known_as, folder, name))
        stack.pop_all()
    return source.with_facts(left_out=[*source.facts.left_out, *unread])


def _no_checkpoint(folder: Folder) -> CheckpointError:
    """Return the error for a folder that no format has opened."""
    if find_pointer(folder.store):
        return CorruptError(f"{printable(folder)} has no file that can be read.")
    if any(map(names.save_of, folder.entries)):
        why = f"it has data files but no {manifest.NAME}, so its save or its copy did not finish"
    elif folder.entries:
        why = f"it holds {some(sorted(folder.entries), 5)}"
    else:
        why = "nothing is in it"
    text = f"{folder} is not a checkpoint: {why}. Check the path."
    if any(step_names.is_usual(child.name) and child.entries for child in folder.subfolders()):
        text += " If those are another program's steps, give the path of one."
    return NotFoundError(text)


def _known_as(folder: Folder, model: str, name: str) -> str | None:
    if hub_shards.holds_shards(folder, name):
        return "the shards from which the model was joined"
    return hub_folders.known_as(name, [model])


def _open_step(step: Folder) -> Source:
    return NativeSource(step.store) if step.has_file(manifest.NAME) else _open_folder(step)


def _open_file(store: Store, *, or_last_resort: bool = False, or_index: bool = True) -> TreeSource:
    """Open a file of weights.

    Args:
        store: The file.
        or_last_resort: Whether the format that takes any file may have it. That is only for a file
            that the user has named.
        or_index: Whether it may be the index of a split model, or have been split under its name.
    """
    if or_index and store.kind() is None and weight_index.index_of(store).kind() == "file":
        store = weight_index.index_of(store)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_file(store))
        if or_index and weight_index.is_index(file):
            source = _open_index(store)
        else:
            source = _open_in_its_format(
                store, file, or_last_resort=or_last_resort, or_index=or_index
            )
        source = source.owning(stack, [file])
    folder, _ = store.split()
    return source.with_facts(declared_scheme=functools.partial(quantisation_scheme, folder))


def _open_in_its_format(
    store: Store, file: FileReader, *, or_last_resort: bool, or_index: bool
) -> TreeSource:
    format = format_of(file)
    if format.open_file is None or (format.is_last_resort and not or_last_resort):
        raise CorruptError(
            f"{printable(store)} is no file of weights. Download it again; in a Git "
            "repository, run `git lfs pull`."
        )
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(format.open_file(file))
        hub_shards.refuse_part(source, file)
        index = hub_shards.index_beside(source, file) if or_index else None
        if index is not None:
            # Only the index shows whether PyTorch's ranks have overwritten each other's files.
            _open_index(index).close()
        stack.pop_all()
    return source


def _open_index(index: Store) -> TreeSource:
    open_part = functools.partial(_open_file, or_index=False)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(weight_index.open_index(index, open_part))
        hub_shards.refuse_overwritten(source, index)
        stack.pop_all()
    return source
