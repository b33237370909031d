"""The folders of `jax.experimental.array_serialization.pytree_serialization`.

`pytreedef.json` has the tree as a FlatBuffer, and each array is in one OCDBT database under its
leaf's number. JAX's own reader needs every class of the tree to be registered, and runs their code.
"""

import base64
import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any

from jaxckpt import limits
from jaxckpt.containers import zarr
from jaxckpt.containers.folders import unread_entries
from jaxckpt.containers.json_files import outside, read_json
from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require

_TREE = "pytreedef.json"
_ARRAYS = "array_store"
_LEAF, _NONE, _TUPLE, _LIST, _DICT, _CUSTOM = range(6)
"""The kinds of node."""
_KIND, _CHILDREN, _KEYS, _CLASS, _STATIC = range(5)
"""The fields of a node."""


def open_folder(folder: Folder) -> TreeSource | None:
    """Open a folder if JAX has saved a pytree in it."""
    if not folder.has_file(_TREE):
        return None
    for name in (_TREE, _ARRAYS):
        if name in folder.entries and not folder.store.stays_inside(name):
            raise outside(folder, name)
    described = read_json(folder.store.child(_TREE))
    with parsing(folder):
        leaves = described["__jax_leaf_ids"]
        names = [str(number) for number, leaf in enumerate(leaves) if leaf not in (None, "null")]
        arrays = zarr.Arrays(folder.child(_ARRAYS))
        if names and zarr.DATABASE not in arrays.files:
            raise CorruptError(
                f"{printable(folder)} lacks {_ARRAYS}/{zarr.DATABASE}, so its save or its copy did "
                "not finish. Copy the whole folder again, or use an earlier save."
            )
        drivers = arrays.stored_arrays()
        opened = arrays.open({name: {"driver": drivers.get(name, "zarr3")} for name in names})
        values = [opened.get(str(number)) for number in range(len(leaves))]
        reader = _TreeReader(base64.b64decode(described["__jax_pytreedef_repr"]), printable(folder))
        tree = reader.tree(values)
        source = TreeSource("jax", folder, tree, stored=arrays.stored, watch=arrays.watch)
    reason = "an array that its tree does not list"
    left_out = [
        *(Omission(f"{_ARRAYS}/{name}", reason) for name in sorted(drivers.keys() - set(names))),
        *reader.left_out,
        *unread_entries(folder, [_TREE, _ARRAYS]),
    ]
    return source.with_facts(left_out=left_out)


class _TreeReader:
    """Reads JAX's FlatBuffer, in which each node is a table. Use it while `parsing`."""

    def __init__(self, data: bytes, name: str) -> None:
        self._data = data
        self._name = name
        self._nodes = 0
        self.left_out: list[Omission] = []

    def tree(self, leaves: list[Any]) -> Any:
        """Return the tree around some leaves. A node of a class becomes a dict or a list."""
        remaining = iter(leaves)
        try:
            root = self._node(self._follow(0), remaining, 0)
        except StopIteration:
            raise ValueError("its tree has more leaves than it lists") from None
        require(not list(remaining), "the number of its leaves")
        return root

    def _node(self, table: int, leaves: Iterator[Any], depth: int) -> Any:
        self._nodes += 1
        limits.NODES.check(self._nodes, self._name)
        limits.NESTING.check(depth, self._name)
        place = self._field(table, _KIND)
        kind = _LEAF if place is None else self._data[place]
        if kind == _LEAF:
            return next(leaves)
        children = [self._node(place, leaves, depth + 1) for place in self._items(table, _CHILDREN)]
        if kind == _NONE:
            return None
        if kind in (_TUPLE, _LIST):
            return tuple(children) if kind == _TUPLE else children
        if kind == _DICT:
            keys = [self._bytes(place).decode() for place in self._items(table, _KEYS)]
            require(len(set(keys)) == len(keys), "a key that it gives twice")
            return dict(zip(keys, children, strict=True))
        if kind != _CUSTOM:
            raise UnsupportedError(
                f"{self._name} has a kind of node that jaxckpt does not know. Load it with JAX, "
                "and give the tree to jaxckpt.save."
            )
        return self._of_a_class(table, children)

    def _of_a_class(self, table: int, children: list[Any]) -> Any:
        """Return a class's children as a dict if their keys are known, and otherwise as a list.

        JAX stores the keys of a namedtuple or an OrderedDict as JSON, and no other class's.
        """
        static = self._text(table, _STATIC)
        with contextlib.suppress(ValueError, RecursionError):
            keys = json.loads(static)
            are_names = type(keys) is list and all(type(key) is str for key in keys)
            if are_names and len(keys) == len(set(keys)) == len(children):
                return dict(zip(keys, children, strict=True))
        if static:
            name = self._text(table, _CLASS).decode(errors="replace")
            omission = Omission(name, "the static data of a class, in its own encoding", "aside")
            if omission not in self.left_out:
                self.left_out.append(omission)
        return children

    def _number(self, form: str, place: int) -> int:
        require(place >= 0, "an offset in its tree")
        return struct.unpack_from(form, self._data, place)[0]

    def _follow(self, place: int) -> int:
        return place + self._number("<I", place)

    def _field(self, table: int, field: int) -> int | None:
        """Return where a field lies, by the list of offsets that the table points to."""
        offsets = table - self._number("<i", table)
        entry = 4 + 2 * field
        if entry >= self._number("<H", offsets):
            return None
        offset = self._number("<H", offsets + entry)
        return table + offset if offset else None

    def _items(self, table: int, field: int) -> list[int]:
        """Return where each table or text of a vector lies."""
        place = self._field(table, field)
        if place is None:
            return []
        vector = self._follow(place)
        return [self._follow(vector + 4 + 4 * n) for n in range(self._number("<I", vector))]

    def _bytes(self, vector: int) -> bytes:
        end = vector + 4 + self._number("<I", vector)
        require(end <= len(self._data), "the length of a text in its tree")
        return self._data[vector + 4 : end]

    def _text(self, table: int, field: int) -> bytes:
        place = self._field(table, field)
        return b"" if place is None else self._bytes(self._follow(place))
