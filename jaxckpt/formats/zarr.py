"""Zarr arrays with no list of them: a folder for each, or the keys of one OCDBT database."""

import re

from jaxckpt.errors import NotFoundError
from jaxckpt.formats.format import Format
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.shared import step_names, zarr
from jaxckpt.formats.shared.folders import unread_entries
from jaxckpt.formats.shared.json_files import read_json
from jaxckpt.formats.shared.nesting import nest, split_name
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission, of_file
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable

_MOST_LOOKS = 100
_OWN_FILES = re.compile(r"\.z(array|attrs|group|metadata)|zarr\.json")
_CHUNK = re.compile(r"(c[./])?\d+([./]\d+)*|c")


def _holds_arrays(top: Folder) -> bool:
    """Look a little way into a folder. One that holds whole checkpoints, or steps, is not one."""
    if top.has_file(zarr.DATABASE):
        return True
    if any(one.prefix and one.is_usual for n in top.entries if (one := step_names.parse(n))):
        return False
    pending = [top]
    for _ in range(_MOST_LOOKS):
        if not pending:
            break
        names = (folder := pending.pop()).entries.keys()
        if folder is not top and names & {orbax.TREE, orbax.STEP, zarr.DATABASE}:
            return False
        if folder is not top and folder.has_file(orbax.AGGREGATE):
            return False
        if names & zarr.DRIVERS.keys():
            return True
        pending += [
            one for one in folder.subfolders()[::-1] if not folder.entries[one.name].is_link
        ]
    return False


def _open_folder(folder: Folder) -> TreeSource | None:
    if not _holds_arrays(folder):
        return None
    if orbax.is_unfinished(folder):
        raise NotFoundError(f"{printable(folder)} is a save that did not finish. Use another step.")
    with parsing(folder):
        arrays = zarr.Arrays(folder)
        drivers = {n: d for n, d in arrays.stored_arrays().items() if _is_array(folder, arrays, n)}
        if not drivers:
            return None
        fills = {name: _has_fill_value(folder, arrays, name) for name in drivers}
        opened = arrays.open(
            {n: {"driver": drivers[n], "fill_missing_data_reads": fills[n]} for n in drivers}
        )
        tree = nest({split_name(name, "/"): array for name, array in opened.items()})
        source = TreeSource("zarr", folder, tree, stored=arrays.stored, separator=".")
        source.metadata, source.is_unordered = _attributes(folder, arrays), True
    if zarr.DATABASE in arrays.files:
        source.left_out = unread_entries(folder, filter(orbax.is_own_entry, folder.entries))
    else:
        source.left_out = _other_files(arrays, set(opened))
    return source


def _is_array(folder: Folder, arrays: zarr.Arrays, name: str) -> bool:
    """In Zarr 3, a group is described by a file of the same name as an array is."""
    if (file := f"{name}/zarr.json".lstrip("/")) not in arrays.files:
        return True
    return read_json(folder.store.child(file))["node_type"] == "array"


def _has_fill_value(folder: Folder, arrays: zarr.Arrays, name: str) -> bool:
    """Without one, an absent chunk has no values, though TensorStore would give zeros."""
    if (file := f"{name}/.zarray".lstrip("/")) not in arrays.files:
        return True
    return read_json(folder.store.child(file)).get("fill_value") is not None


def _attributes(folder: Folder, arrays: zarr.Arrays) -> dict[str, object]:
    """Return the attributes under `object/attribute`, as those of an HDF5 file are."""
    found: dict[str, object] = {}
    for path in arrays.files:
        owner, _, name = path.rpartition("/")
        if name in (".zattrs", "zarr.json"):
            content = read_json(folder.store.child(path))
            items = (content if name == ".zattrs" else content.get("attributes", {})).items()
            found |= {f"{owner}/{key}".lstrip("/"): value for key, value in items}
    return found


def _other_files(arrays: zarr.Arrays, names: set[str]) -> list[Omission]:
    found = {}
    for path in arrays.files:
        parts = path.split("/")
        owners = (n for n in range(len(parts)) if "/".join(parts[:n]) in names)
        if (depth := next(owners, None)) is not None and _CHUNK.fullmatch("/".join(parts[depth:])):
            continue
        if _CHUNK.fullmatch(parts[-1]):
            owner = "/".join(parts[:-1]) or path
            found[owner] = Omission(owner, "the chunks of an array whose description is missing")
        elif not (_OWN_FILES.fullmatch(parts[-1]) or orbax.is_own_entry(parts[0])):
            found[path] = of_file(path, "a file that is not read")
    return sorted(found.values())


FORMAT = Format(name="zarr", open_folder=_open_folder)
