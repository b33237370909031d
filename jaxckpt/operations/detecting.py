"""Open a file or folder in whichever format its content shows."""

import contextlib
import functools

from jaxckpt.errors import CorruptError, NotFoundError
from jaxckpt.formats import refused
from jaxckpt.formats.format import Format
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.shared import hub_folders, step_folders, step_names, weight_index
from jaxckpt.formats.shared.folders import find_pointer, unread_entries
from jaxckpt.formats.shared.model_config import quantisation_scheme
from jaxckpt.formats.torch import hub_shards
from jaxckpt.operations import registry
from jaxckpt.runfolder import journal
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.stores import Store, names, open_file
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some


def format_of(file: FileReader) -> Format:
    """Return the first format that recognises a file. The last one takes any."""
    return next(one for one in registry.formats() if one.is_last_resort or one.recognises(file))


def open_by_content(store: Store) -> Source:
    """Open one checkpoint, or raise what is wrong with the location."""
    (folder, name), kind = store.split(), store.kind()
    if kind == "folder":
        return _open_folder(Folder(store))
    is_manifest = kind == "file" and name == manifest.NAME
    if is_manifest and (not folder.can_list or any(map(names.save_of, folder.names()))):
        return NativeSource(folder)
    if kind is None and store.path is not None:  # TensorFlow names a checkpoint by a prefix.
        with contextlib.suppress(OSError):
            refused.refuse_known(Folder(folder), f"{name}.")
    return _open_file(store, or_legacy=True)


def _open_folder(folder: Folder) -> Source:
    for format in registry.formats():
        if format.open_folder and (source := format.open_folder(folder)) is not None:
            return source
    if (name := hub_folders.choose(folder)) is not None:
        model = _open_file(folder.store.child(name))
        used = [one.removeprefix(f"{folder}/").partition("/")[0] for one in model.locations]
        known_as = functools.partial(_known_as, folder, name)
        with contextlib.ExitStack() as stack:
            stack.push(model)
            model.left_out += unread_entries(folder, used, known_as=known_as)
            stack.pop_all()
        return model
    refused.refuse_known(folder)
    # In a run that has no step yet, or none left, such folders are exports.
    is_run = journal.FOLDER in folder.entries
    if not is_run and (newest := step_folders.open_newest(folder, _open_step)) is not None:
        return newest
    if find_pointer(folder.store):
        raise CorruptError(f"{printable(folder)} has no file that can be read.")
    why = f"it holds {some(sorted(folder.entries), 5)}" if folder.entries else "nothing is in it"
    if any(map(names.save_of, folder.entries)):
        why = f"it has data files but no {manifest.NAME}, so its save or its copy did not finish"
    text = f"{folder} is not a checkpoint: {why}. Check the path."
    if any(step_names.is_usual(one.name) and one.entries for one in folder.subfolders()):
        text += " If those are another program's steps, give the path of one."
    raise NotFoundError(text)


def _known_as(folder: Folder, model: str, name: str) -> str | None:
    if hub_shards.holds_shards(folder, name):
        return "the shards from which the model was joined"
    return hub_folders.known_as(name, [model])


def _open_step(step: Folder) -> Source:
    return NativeSource(step.store) if step.has_file(manifest.NAME) else _open_folder(step)


def _open_file(store: Store, *, or_legacy: bool = False, or_index: bool = True) -> TreeSource:
    """Open a file or an index. A file that does not exist may have been split under its name."""
    if or_index and store.kind() is None and weight_index.index_of(store).kind() == "file":
        store = weight_index.index_of(store)

    def open_any(file: FileReader) -> TreeSource:
        if or_index and weight_index.is_index(file):
            return _open_index(store)
        format = format_of(file)
        if format.open_file is None or (format.is_last_resort and not or_legacy):
            raise CorruptError(
                f"{printable(store)} is no file of weights. Download it again; in a Git "
                "repository, run `git lfs pull`."
            )
        with contextlib.ExitStack() as stack:
            source = format.open_file(file)
            stack.push(source)
            hub_shards.refuse_part(source, file)
            if or_index and (index := hub_shards.index_beside(source, file)) is not None:
                _open_index(index).close()  # Only the index shows that ranks have collided.
            stack.pop_all()
        return source

    source = TreeSource.holding(open_file(store), open_any)
    source.declared_scheme = functools.partial(quantisation_scheme, store.split()[0])
    return source


def _open_index(index: Store) -> TreeSource:
    with contextlib.ExitStack() as stack:
        source = weight_index.open_index(index, lambda part: _open_file(part, or_index=False))
        stack.push(source)
        hub_shards.refuse_overwritten(source, index)
        stack.pop_all()
    return source
