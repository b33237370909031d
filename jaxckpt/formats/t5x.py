"""T5X: a MessagePack file whose large arrays are TensorStore specs, for Zarr folders beside it.

Flax's `save_checkpoint_multiprocess` does the same, with a text in each array's place.
"""

from collections.abc import Callable
from typing import Any

from jaxckpt.containers import messagepack
from jaxckpt.containers.folders import unread_entries
from jaxckpt.containers.zarr import Arrays
from jaxckpt.errors import CorruptError
from jaxckpt.formats.format import Format
from jaxckpt.sources.lazy import TreeSource, unreadable
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require

FILE = "checkpoint"
_IN_FLAX_FOLDER = "//GDAPlaceholder:"
_FLAX_FOLDER = "_gda"


def _is_spec(node: Any) -> bool:
    return type(node) is dict and {"driver", "kvstore"} <= node.keys()


def _is_reference(node: Any) -> bool:
    return _is_spec(node) or (type(node) is str and node.startswith(_IN_FLAX_FOLDER))


def _replaced(node: Any, replace: Callable[[Any], Any]) -> Any:
    return messagepack.mapped(node, lambda leaf: replace(leaf) if _is_reference(leaf) else leaf)


def references_in(tree: Any) -> list[Any]:
    """Return what stands in a tree in place of arrays."""
    references: list[Any] = []
    _replaced(tree, references.append)
    return references


def _name(reference: Any) -> str:
    """Return an array's folder. The driver, bucket and host of a spec are never used."""
    if not _is_spec(reference):
        return reference.removeprefix(_IN_FLAX_FOLDER)
    place = reference["kvstore"]
    name = place["path"] if "path" in place else reference["path"]
    require(type(name) is str and name.strip("/."), "the path of an array")
    return name.rstrip("/")


def _options(reference: Any, arrays: Arrays) -> dict[str, Any]:
    # These writers store every chunk, so one that is absent is lost, and is no row of zeros.
    options: dict[str, Any] = {"driver": "zarr", "fill_missing_data_reads": False}
    if not _is_spec(reference):
        return options
    metadata = reference["metadata"]
    is_complete = "dtype" in reference and {"chunks", "compressor"} <= metadata.keys()
    if f"{_name(reference)}/.zarray" in arrays.files or not is_complete:
        return options | {"metadata": {"shape": metadata["shape"]}}
    # Copying often loses hidden files, and the spec says all that the lost one did.
    return options | {"dtype": reference["dtype"], "metadata": metadata, "assume_metadata": True}


def with_arrays(file: FileReader, tree: Any, references: list[Any]) -> TreeSource:
    """Return the source of a file's tree, with the array of each reference in its place."""
    is_t5x = any(map(_is_spec, references))
    folder = Folder(file.folder if is_t5x else file.folder.child(file.name + _FLAX_FOLDER))
    known = [
        reference
        for reference in references
        if not _is_spec(reference) or _is_plain_zarr(reference)
    ]
    arrays = Arrays(folder)
    opened = arrays.open({_name(reference): _options(reference, arrays) for reference in known})
    folders = {path.rpartition("/")[0] for path in arrays.files}
    absent = [name for name in opened if name not in folders and opened[name].spec.nbytes]
    if absent:
        raise CorruptError(
            f"{printable(file)} keeps an array in the folder {printable(absent[0])} beside it, "
            "which is missing. Copy or download the whole checkpoint."
        )

    def array(reference: Any) -> Any:
        if _is_spec(reference) and not _is_plain_zarr(reference):
            return unreadable("is a TensorStore spec of another kind than T5X writes")
        return opened[_name(reference)]

    stored = file.size + arrays.stored
    format = "t5x" if is_t5x else "flax"
    source = TreeSource(format, file, _replaced(tree, array), stored=stored, watch=arrays.watch)
    used = {name.partition("/")[0] for name in opened}
    left_out = unread_entries(folder, {file.name, "commit_success.txt", *used})
    return source.with_facts(left_out=left_out)


def _is_plain_zarr(spec: dict[str, Any]) -> bool:
    return spec["driver"] == "zarr" and type(spec["kvstore"]) is dict and "transform" not in spec


def _open_folder(folder: Folder) -> TreeSource | None:
    if "_METADATA" in folder.entries or not messagepack.begins(folder.head(FILE)):
        return None
    with folder.store.open(FILE) as file, parsing(file):
        has_specs = any(map(_is_spec, references_in(messagepack.read_tree(file)[0])))
    return TreeSource.holding(folder.store.open(FILE), _open) if has_specs else None


def _open(file: FileReader) -> TreeSource:
    with parsing(file):
        tree, _ = messagepack.read_tree(file)
        return with_arrays(file, tree, references_in(tree))


FORMAT = Format(name="t5x", open_folder=_open_folder)
