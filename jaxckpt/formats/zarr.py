"""Zarr arrays: a folder for each, or the keys of one OCDBT database, with or without JAX's tree."""

import re

from jaxckpt.containers import zarr, zarr_nodes
from jaxckpt.containers.folders import unread_entries
from jaxckpt.errors import NotFoundError
from jaxckpt.formats import jax_pytree
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.format import Format
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission, of_file
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.nesting import nest, split_name

_MOST_LOOKS = 100
_OWN_FILES = re.compile(r"\.z(array|attrs|group|metadata)|zarr\.json")
_CHUNK = re.compile(r"(c[./])?\d+([./]\d+)*|c")


def _holds_arrays(top: Folder) -> bool:
    """Tell, from at most `_MOST_LOOKS` subfolders, whether a folder is one tree of Zarr arrays.

    A folder of whole checkpoints or of steps is not, although there are arrays below it.
    """
    if any(map(top.has_file, [zarr.DATABASE, ".zgroup", *zarr.DRIVERS])):
        return True
    steps = map(step_names.parse, top.entries)
    if any(step and step.prefix and step.is_usual for step in steps):
        return False
    pending = [top]
    for _ in range(_MOST_LOOKS):
        if not pending:
            break
        folder = pending.pop()
        names = folder.entries.keys()
        if folder is not top and names & {orbax.TREE, orbax.STEP, zarr.DATABASE}:
            return False
        if folder is not top and folder.has_file(orbax.AGGREGATE):
            return False
        if names & zarr.DRIVERS.keys():
            return True
        pending += [
            child for child in folder.subfolders()[::-1] if not folder.entries[child.name].is_link
        ]
    return False


def _open_folder(folder: Folder) -> TreeSource | None:
    saved_by_jax = jax_pytree.open_folder(folder)
    if saved_by_jax is not None:
        return saved_by_jax
    if not _holds_arrays(folder):
        return None
    if orbax.is_unfinished(folder):
        raise NotFoundError(f"{printable(folder)} is a save that did not finish. Use another step.")
    with parsing(folder):
        arrays = zarr.Arrays(folder)
        described = zarr_nodes.Nodes(folder, arrays)
        opened = described.open_arrays()
        if not opened:
            return None
        tree = nest({split_name(name, "/"): array for name, array in opened.items()})
        source = TreeSource(
            "zarr", folder, tree, stored=arrays.stored, watch=arrays.watch, separator="."
        )
        metadata = described.attributes()
    if zarr.DATABASE in arrays.files:
        left_out = unread_entries(folder, filter(orbax.is_own_entry, folder.entries))
    else:
        left_out = _other_files(arrays, set(opened))
    return source.with_facts(metadata=metadata, left_out=left_out, is_unordered=True)


def _other_files(arrays: zarr.Arrays, names: set[str]) -> list[Omission]:
    """Name the files that are neither a description nor a chunk of one of the named arrays."""
    omissions = {}
    for path in arrays.files:
        parts = path.split("/")
        owners = (depth for depth in range(len(parts)) if "/".join(parts[:depth]) in names)
        depth = next(owners, None)
        if depth is not None and _CHUNK.fullmatch("/".join(parts[depth:])):
            continue
        if _CHUNK.fullmatch(parts[-1]):
            owner = "/".join(parts[:-1]) or path
            omissions[owner] = Omission(
                owner, "the chunks of an array whose description is missing"
            )
        elif not (_OWN_FILES.fullmatch(parts[-1]) or orbax.is_own_entry(parts[0])):
            omissions[path] = of_file(path, "a file that is not read")
    return sorted(omissions.values())


FORMAT = Format(name="zarr", open_folder=_open_folder)
