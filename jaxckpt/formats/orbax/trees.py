"""Read one pytree of Orbax's: its shape from `_METADATA` or the older aggregate, and its arrays."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

from jaxckpt.containers import messagepack, zarr
from jaxckpt.containers.folders import unread_entries
from jaxckpt.containers.json_files import read_json
from jaxckpt.errors import CorruptError
from jaxckpt.formats.orbax import folders, incomplete, shardings
from jaxckpt.sources.lazy import Lazy, in_memory, unreadable
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.watch import Watch
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require
from jaxckpt.tree.nesting import Keys, nest, split_name
from jaxckpt.tree.outline import Layout
from jaxckpt.tree.paths import format_path

_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": (), "NamedTuple": None}
_SEQUENCE_KEY = 1


class SavedTree(NamedTuple):
    """A tree of `Lazy` arrays, and the arguments of the same names that its `TreeSource` takes."""

    tree: Any
    stored: int
    left_out: list[Omission]
    watch: Watch


def read_tree(folder: Folder, item: str) -> SavedTree:
    """Read a tree's folder. `item` is its name in its step. Call it while `parsing`."""
    # Without a description, the arrays that a process has written so far would pass for the tree.
    opener = zarr.Arrays(folder, or_unmerged=folders.is_tree(folder))
    description = (
        read_json(folder.store.child(folders.TREE)) if folders.TREE in opener.files else {}
    )
    stored = opener.stored_arrays()
    strings = folders.strings(folder)
    if folders.is_tree(folder):
        kinds, values = _leaves(description, _aggregate(folder))
    else:  # Without its description, the names of its arrays are all that tells its shape.
        by_name = dict.fromkeys(stored, "Unknown") | dict.fromkeys(strings, "string")
        if not by_name:
            raise incomplete.without_leaves(folder, opener.files)
        kinds = {split_name(name, "."): kind for name, kind in by_name.items()}
        values = dict.fromkeys(kinds)
    prefix = f"{item}/" if item else ""
    left_out = []
    for keys in [keys for keys, kind in kinds.items() if kind == "placeholder"]:
        reason = "a PLACEHOLDER, of which Orbax has saved nothing"
        left_out.append(Omission(prefix + format_path(keys), reason, "aside"))
        del kinds[keys], values[keys]
    names = {keys: ".".join(map(str, keys)) for keys in kinds}
    uses = Counter(name.removesuffix("/") for name in names.values())
    for keys in [keys for keys in kinds if uses[names[keys].removesuffix("/")] > 1]:
        values[keys] = unreadable("shares its name with another leaf, and Orbax has kept only one")
        del kinds[keys]
    complete = bool(description.get("store_array_data_equal_to_fill_value", not description))
    # The database of a process that is lost must not turn its shards into zeros.
    complete = complete or bool(opener.unmerged)
    usual = "zarr3" if description.get("use_zarr3") else "zarr"

    def options(name: str) -> dict[str, Any]:
        # Zarr 2, as Orbax sets it up, has no fill value, so it never leaves a chunk out.
        driver = stored.get(name.removesuffix("/"), usual)
        return {"driver": driver, "fill_missing_data_reads": driver == "zarr3" and not complete}

    arrays = opener.open(
        {names[keys]: options(names[keys]) for keys in kinds if kinds[keys] != "string"}
    )
    layouts = shardings.saved_layouts(folder)
    prngs = shardings.saved_prngs(folder)
    for keys, kind in kinds.items():
        name = names[keys]
        if kind == "string":
            values[keys] = _string(strings, name, folder)
        elif kind == "scalar":
            require(not arrays[name].spec.shape, "a scalar's shape")
            values[keys] = arrays[name].read(None).item()
        elif kind == "np.ndarray":
            values[keys] = Lazy(
                dataclasses.replace(arrays[name].spec, kind="numpy"), arrays[name].read
            )
        else:
            values[keys] = _jax_array(arrays[name], layouts.get(name), prngs.get(name))
    unlisted = sorted(stored.keys() - uses.keys())
    left_out += [
        Omission(prefix + name, "an array that its tree does not list") for name in unlisted
    ]
    used = [name.partition("/")[0] for name in (*stored, *uses)]
    own = [*used, folders.AGGREGATE, *filter(folders.is_own_entry, folder.entries)]
    left_out += unread_entries(folder, own, prefix)
    return SavedTree(nest(values), opener.stored, left_out, opener.watch)


def _string(strings: dict[str, str], name: str, folder: Folder) -> str:
    for key in (name, name.replace("~1", "/").replace("~0", "~")):
        if key in strings:
            return strings[key]
    raise CorruptError(
        f"{printable(folder)} is damaged: the text of {printable(name)} is missing from "
        f"{folders.STRINGS}. Copy or download the whole folder again."
    )


def _leaves(
    description: dict[str, Any], aggregate: dict[Keys, Any]
) -> tuple[dict[Keys, str], dict[Keys, Any]]:
    """Return the type of each leaf that is stored apart, and every leaf's value so far."""
    kinds: dict[Keys, str] = {}
    values: dict[Keys, Any] = {}
    by_text = {tuple(map(str, keys)): value for keys, value in aggregate.items()}
    if not description:
        for keys, value in aggregate.items():
            values[keys] = value
            if isinstance(value, str) and value.startswith(messagepack.IN_ORBAX_FOLDER):
                kinds[keys] = "Unknown"
        return kinds, values
    for entry in description["tree_metadata"].values():
        keys = tuple(
            int(key["key"]) if key["key_type"] == _SEQUENCE_KEY else str(key["key"])
            for key in entry["key_metadata"]
        )
        require(keys not in values, "a path that two of its leaves share")
        kind = entry["value_metadata"]["value_type"]
        values[keys] = _EMPTY.get(kind)
        if not entry["value_metadata"]["skip_deserialize"]:
            kinds[keys] = kind
        elif kind not in _EMPTY or tuple(map(str, keys)) in by_text:
            values[keys] = by_text[tuple(map(str, keys))]
    return kinds, values


def _aggregate(folder: Folder) -> dict[Keys, Any]:
    """Return the leaves and empty containers of an old checkpoint's MessagePack file, by path."""
    if not folder.has_file(folders.AGGREGATE):
        return {}
    by_path = {}
    with folder.store.open(folders.AGGREGATE) as file:
        pending: list[tuple[Keys, Any]] = [((), messagepack.read_tree(file)[0])]
        for keys, node in pending:
            if node and isinstance(node, dict):
                pending += [((*keys, str(key)), child) for key, child in node.items()]
            elif node and isinstance(node, list | tuple):
                pending += [((*keys, position), child) for position, child in enumerate(node)]
            else:
                by_path[keys] = in_memory(node.read(None)) if isinstance(node, Lazy) else node
    return by_path


def _jax_array(array: Lazy, layout: Layout | None, prng: str | None) -> Lazy:
    spec = array.spec
    require(prng is None or (bool(spec.shape) and spec.dtype == "<u4"), "a PRNG key")
    if layout is not None:
        # The layout of a PRNG key does not cover the last axis, which holds each key's data.
        rank = len(spec.shape) if prng is None else len(spec.shape) - 1
        axes = layout.spec[:rank]
        layout = dataclasses.replace(layout, spec=axes)
    return Lazy(dataclasses.replace(spec, kind="any", layout=layout, prng=prng), array.read)
