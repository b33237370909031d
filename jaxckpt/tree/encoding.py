"""Trees and array specs as plain data, in the layout that docs/format.md gives.

"Plain data" is what MessagePack can hold: numbers, text, bytes, lists and dicts. A tree becomes a
flat list of "entries", so that no depth of tree needs recursion. An entry is one of:

- `[kind, keys, children, name, static]`, for a node;
- `["value", data]`, for a leaf that is no array;
- `["array", number]`, for a tree that is a single array.

Among a node's `children`, a number from 0 up is that of an array. A negative one refers to an
earlier entry: -1 to the first, -2 to the second, and so on.

What is decoded comes from a file and may be damaged, so each field is checked before it is used.
"""

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxckpt.limits import Limit
from jaxckpt.tree.outline import (
    ArrayKind,
    ArraySpec,
    Attributes,
    Child,
    Layout,
    MeshLayout,
    Node,
    NodeKind,
    Value,
    fold,
)
from jaxckpt.tree.values import decode_dtype, decode_value, encode_dtype, encode_value, pack, unpack

PATH_KEYS = Limit("JAXCKPT_MAX_PATH_KEYS", 30_000_000, "keys in all the paths of its tree")
_USUAL_DEPTH = 32
_KEY_BYTES = 16
_NODE_KINDS = frozenset(typing.get_args(NodeKind))
_KINDS_WITHOUT_KEYS = ("list", "tuple", "none", "per_process")
MAX_AXES = 63


class EncodedTree(NamedTuple):
    """A tree as plain data."""

    entries: list[Any]
    """Its nodes and values, children first and the root last."""
    traits: list[Any]
    """`[position, identity, settings]` for each entry whose node has an identity or settings."""
    attributes: Sequence[Any] = ()
    """`[position, children, static]` for each entry whose node has `Attributes`."""

    @classmethod
    def among(cls, fields: dict[str, Any]) -> "EncodedTree":
        """Return the tree in the fields of a manifest or an embedded outline."""
        return cls(fields["tree"], fields.get("traits", []), fields.get("attributes", []))

    def as_fields(self) -> dict[str, Any]:
        """Return the fields that `among` reads."""
        fields: dict[str, Any] = {"tree": self.entries}
        if self.traits:
            fields["traits"] = self.traits
        if self.attributes:
            fields["attributes"] = self.attributes
        return fields


def encode_tree(root: Child) -> EncodedTree:
    """Return a tree as plain data."""
    entries: list[Any] = []
    traits: list[Any] = []
    attributes: list[Any] = []

    # Each of these two returns the number by which the parent refers to the child.
    def on_leaf(leaf: Value | int) -> int:
        if isinstance(leaf, int):
            return leaf
        entries.append(["value", leaf.data])
        return -len(entries)

    def on_node(node: Node, children: list[int]) -> int:
        keys = None if node.kind in _KINDS_WITHOUT_KEYS else list(node.keys)
        if keys and set(map(type, keys)) != {str}:
            keys = [encode_value(key) for key in keys]
        position = len(entries)
        if node.identity is not None or node.settings is not None:
            traits.append([position, node.identity, node.settings])
        if node.attributes is not None:
            names = node.attributes
            attributes.append([position, list(names.children), list(names.static)])
        entries.append([node.kind, keys, children, node.name, node.static])
        return -len(entries)

    root_reference = fold(root, on_leaf, on_node)
    if root_reference >= 0:
        entries = [["array", root_reference]]
    return EncodedTree(entries, traits, attributes)


def check_depth(tree: EncodedTree, subject: str) -> None:
    """Refuse an encoded tree whose paths are far longer, taken together, than the tree itself.

    A restore builds the path of every leaf. For a very deep tree, that takes memory in proportion
    to the square of the file's size. `subject` names the file in the message.
    """
    descendant_counts: list[int] = []  # One for each entry.
    key_count = 0
    for entry in tree.entries:
        if len(entry) <= 2:  # It is a leaf.
            descendant_counts.append(0)
            continue
        keys, children = entry[1:3]
        descendant_counts.append(len(children))
        if min(children, default=0) < 0:
            for position, child in enumerate(children):
                below_child = descendant_counts[-child - 1] if child < 0 else 0
                if below_child:
                    descendant_counts[-1] += below_child
                    # A long key is spelled out in every path below it, so it counts as several.
                    key_bytes = len(pack(keys[position])) if keys else 0
                    key_count += below_child * (key_bytes // _KEY_BYTES)
        # This node adds one key to the path of everything below it.
        key_count += descendant_counts[-1]
    PATH_KEYS.check(key_count, subject, allowance=_USUAL_DEPTH * descendant_counts[-1])


def decode_tree(tree: EncodedTree, array_count: int) -> Child:
    """Return the tree of `encode_tree`. Malformed entries raise a builtin error."""
    traits = {position + 1: (identity, settings) for position, identity, settings in tree.traits}
    attributes = {position + 1: _decode_attributes(*names) for position, *names in tree.attributes}
    # The decoded entries that have no parent yet, by the negative number that refers to each. A
    # parent removes its children. If they could be shared, a small file could describe a huge tree.
    unclaimed: dict[int, Child] = {}
    for number, (kind, *fields) in enumerate(tree.entries, start=1):
        if kind == "value":
            unclaimed[-number] = Value(fields[0])
        elif kind == "array":
            require(type(fields[0]) is int and 0 <= fields[0] < array_count, "an array's number")
            unclaimed[-number] = fields[0]
        else:
            identity, settings = traits.get(number, (None, None))
            node_fields = [*fields, identity, settings, attributes.get(number)]
            unclaimed[-number] = _decode_node(kind, node_fields, unclaimed, array_count)
    (root,) = unclaimed.values()
    return root


def _decode_attributes(children: Any, static: Any) -> Attributes:
    for names in (children, static):
        require(type(names) is list, "a node's attributes")
        _texts([name for name in names if name is not None])
    return Attributes(tuple(children), tuple(static))


def _decode_node(
    kind: Any, fields: list[Any], unclaimed: dict[int, Child], array_count: int
) -> Node:
    """Return one node, and remove its children from `unclaimed`."""
    keys, children, name, static, identity, settings, attributes = fields
    require(identity is None or type(identity) is int, "a node's identity")
    require(kind in _NODE_KINDS and type(name) is str, "a node's kind")
    require(type(children) is list and {int}.issuperset(map(type, children)), "a node's children")
    require(max(children, default=-1) < array_count, "an array's number")
    for packed in (static, settings):
        if packed is not None:
            unpack(packed)  # The result is not needed yet, but damage must show now.
    if kind in _KINDS_WITHOUT_KEYS:
        keys = range(len(children))
    else:
        keys = tuple(keys if set(map(type, keys)) == {str} else map(decode_key, keys))
        require(len(keys) == len(set(keys)) == len(children), "a node's keys")
    require(kind != "registered" or keys == ("value",), "a registered node")
    require(kind != "none" or not children, "a None")
    if min(children, default=0) < 0:
        children = [unclaimed.pop(child) if child < 0 else child for child in children]
    return Node(
        kind,
        keys,
        children,
        name=name,
        static=static,
        identity=identity,
        settings=settings,
        attributes=attributes,
    )


def decode_key(data: Any) -> Any:
    """Return a dict key. One of a type that is not registered here comes back as its text."""
    key = decode_value(data)
    try:
        hash(key)
    except TypeError:
        return repr(key)
    return key


def encode_specs(specs: Sequence[ArraySpec]) -> dict[str, Any]:
    """Return specs as `types`, with the `meshes` that they refer to, each mesh once."""
    mesh_numbers: dict[MeshLayout, int] = {}
    types = [
        {
            "shape": spec.shape,
            "dtype": encode_dtype(spec.dtype),
            "kind": spec.kind,
            "weak": spec.weak,
            "prng": spec.prng,
            "layout": None if spec.layout is None else _encode_layout(spec.layout, mesh_numbers),
        }
        for spec in specs
    ]
    return {"types": types, "meshes": [dataclasses.asdict(mesh) for mesh in mesh_numbers]}


def _encode_layout(layout: Layout, mesh_numbers: dict[MeshLayout, int]) -> dict[str, Any]:
    """Return a layout with a number in place of its mesh. A new mesh joins `mesh_numbers`."""
    fields = dict(vars(layout))
    if layout.mesh is not None:
        fields["mesh"] = mesh_numbers.setdefault(layout.mesh, len(mesh_numbers))
    if not layout.reduced:
        del fields["reduced"]
    return fields


def decode_specs(data: dict[str, Any]) -> list[ArraySpec]:
    """Return the specs of `encode_specs`. Malformed ones raise a builtin error."""
    meshes = [_decode_mesh(mesh) for mesh in data["meshes"]]
    return [_decode_spec(entry, meshes) for entry in data["types"]]


def _decode_spec(entry: dict[str, Any], meshes: list[MeshLayout]) -> ArraySpec:
    shape = naturals(entry["shape"])
    dtype = decode_dtype(entry["dtype"])
    prng = entry["prng"]
    # NumPy refuses even an empty array if its other axes are too long, so a 0 counts as 1 here.
    nbytes = math.prod(max(1, length) for length in shape[:MAX_AXES]) * max(1, dtype.itemsize)
    require(len(shape) <= MAX_AXES and nbytes < 2**62 and not dtype.shape, "an array's shape")
    require(entry["kind"] in typing.get_args(ArrayKind), "an array's kind")
    require(prng is None or (type(prng) is str and bool(shape) and dtype == "<u4"), "a PRNG key")
    layout = None
    if entry["layout"] is not None:
        # The last axis of a PRNG key's data is hidden from its sharding.
        axis_count = len(shape) if prng is None else len(shape) - 1
        layout = _decode_layout(entry["layout"], meshes, axis_count)
    return ArraySpec(shape, dtype, entry["kind"], bool(entry["weak"]), prng, layout)


def _decode_layout(entry: dict[str, Any], meshes: list[MeshLayout], axis_count: int) -> Layout:
    spec = tuple(
        axes if axes is None or type(axes) is str else _texts(axes) for axes in entry["spec"]
    )
    platform, memory_kind = _texts([entry["platform"], entry["memory_kind"] or ""])
    mesh = None if entry["mesh"] is None else meshes[entry["mesh"]]
    require(len(spec) <= axis_count, "a sharding")
    (device,) = naturals([entry["device"]])
    reduced = _texts(entry.get("reduced", []))
    return Layout(platform, mesh, spec, device, memory_kind or None, reduced)


def _decode_mesh(entry: dict[str, Any]) -> MeshLayout:
    names = _texts(entry["names"])
    types = _texts(entry["types"])
    shape = naturals(entry["shape"])
    devices = naturals(entry["devices"])
    require(len(set(names)) == len(names) == len(shape) == len(types) <= MAX_AXES, "a mesh")
    are_distinct = len(set(devices)) == len(devices)
    require(are_distinct and len(devices) in (0, math.prod(shape)), "a mesh's devices")
    (processes,) = naturals([entry.get("processes", 0)])
    return MeshLayout(names, shape, types, devices, bool(entry["local"]), processes)


def naturals(items: Any) -> tuple[int, ...]:
    """Check that a list from a file holds only integers from 0 up, and return it as a tuple."""
    require(all(type(item) is int and item >= 0 for item in items), "a number")
    return tuple(items)


def _texts(items: Any) -> tuple[str, ...]:
    """Check that a list from a file holds only strings, and return it as a tuple."""
    require(all(type(item) is str for item in items), "a name")
    return tuple(items)


def require(condition: Any, what: str) -> None:
    """Raise the `ValueError` that a reader turns into a `CorruptError`, unless all is well."""
    if not condition:
        raise ValueError(f"{what} is not valid")
