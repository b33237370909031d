"""Trees and array specs as plain data, in the layout that docs/format.md gives."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxckpt.limits import Limit
from jaxckpt.tree.dtypes import decode_dtype, encode_dtype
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
from jaxckpt.tree.values import decode_value, encode_value, pack, unpack

PATH_KEYS = Limit("JAXCKPT_MAX_PATH_KEYS", 30_000_000, "keys in all the paths of its tree")
_USUAL_DEPTH = 32
_KEY_BYTES = 16
_NODE_KINDS = frozenset(typing.get_args(NodeKind))
_NUMBERED = ("list", "tuple", "none", "per_process")
MAX_AXES = 63


class EncodedTree(NamedTuple):
    """A tree as plain data."""

    entries: list[Any]
    """Its nodes and values, children first and the root last."""
    traits: list[Any]
    """The position, identity and settings of each entry that has either of the last two."""
    attributes: Sequence[Any] = ()
    """The position of each entry that has `Attributes`, and their two lists."""

    @classmethod
    def among(cls, fields: dict[str, Any]) -> "EncodedTree":
        """Return the tree in the fields of a manifest or an embedded outline."""
        return cls(fields["tree"], fields.get("traits", []), fields.get("attributes", []))

    def as_fields(self) -> dict[str, Any]:
        """Return the fields that `among` reads."""
        optional = {"traits": self.traits, "attributes": self.attributes}
        return {"tree": self.entries} | {name: one for name, one in optional.items() if one}


def encode_tree(root: Child) -> EncodedTree:
    """Return a tree as plain data."""
    entries: list[Any] = []
    traits: list[Any] = []
    attributes: list[Any] = []

    def add(entry: list[Any]) -> int:
        entries.append(entry)
        return -len(entries)

    def on_node(node: Node, children: list[int]) -> int:
        keys = None if node.kind in _NUMBERED else list(node.keys)
        if keys and set(map(type, keys)) != {str}:
            keys = [encode_value(key) for key in keys]
        if node.identity is not None or node.settings is not None:
            traits.append([len(entries), node.identity, node.settings])
        if node.attributes is not None:
            attributes.append([len(entries), *map(list, node.attributes)])
        return add([node.kind, keys, children, node.name, node.static])

    top = fold(root, lambda leaf: leaf if type(leaf) is int else add(["value", leaf.data]), on_node)
    return EncodedTree(entries if top < 0 else [["array", top]], traits, attributes)


def check_depth(tree: EncodedTree, subject: str) -> None:
    """Refuse an encoded tree whose paths are far longer, taken together, than the tree itself."""
    below: list[int] = []
    total = 0
    for entry in tree.entries:
        keys, children = entry[1:3] if len(entry) > 2 else (None, ())
        below.append(len(children))
        if min(children, default=0) < 0:
            for position, child in enumerate(children):
                if child < 0 and below[~child]:
                    below[-1] += below[~child]
                    # A long key is spelled out in every path below it, so it counts as several.
                    length = len(pack(keys[position])) if keys else 0
                    total += below[~child] * (length // _KEY_BYTES)
        total += below[-1]
    PATH_KEYS.check(total, subject, allowance=_USUAL_DEPTH * below[-1])


def decode_tree(tree: EncodedTree, array_count: int) -> Child:
    """Return the tree of `encode_tree`. Malformed entries raise a builtin error."""
    # Each entry is taken once, so a small file cannot describe a huge tree.
    waiting: dict[int, Child] = {}
    traits = {position + 1: (identity, noted) for position, identity, noted in tree.traits}
    attributes = {position + 1: _decode_attributes(*names) for position, *names in tree.attributes}
    for number, (kind, *rest) in enumerate(tree.entries, start=1):
        if kind == "value":
            waiting[-number] = Value(rest[0])
        elif kind == "array":
            require(type(rest[0]) is int and 0 <= rest[0] < array_count, "an array's number")
            waiting[-number] = rest[0]
        else:
            parts = [*rest, *traits.get(number, (None, None)), attributes.get(number)]
            waiting[-number] = _decode_node(kind, parts, waiting, array_count)
    (root,) = waiting.values()
    return root


def _decode_attributes(children: Any, static: Any) -> Attributes:
    for names in (children, static):
        require(type(names) is list, "a node's attributes")
        _texts([name for name in names if name is not None])
    return Attributes(tuple(children), tuple(static))


def _decode_node(kind: Any, parts: list[Any], waiting: dict[int, Child], array_count: int) -> Node:
    keys, children, name, static, identity, noted, attributes = parts
    require(identity is None or type(identity) is int, "a node's identity")
    require(kind in _NODE_KINDS and type(name) is str, "a node's kind")
    require(type(children) is list and {int}.issuperset(map(type, children)), "a node's children")
    require(max(children, default=-1) < array_count, "an array's number")
    for packed in (static, noted):
        if packed is not None:
            unpack(packed)
    if kind in _NUMBERED:
        keys = range(len(children))
    else:
        keys = tuple(keys if set(map(type, keys)) == {str} else map(decode_key, keys))
        require(len(keys) == len(set(keys)) == len(children), "a node's keys")
    require(kind != "registered" or keys == ("value",), "a registered node")
    require(kind != "none" or not children, "a None")
    if min(children, default=0) < 0:
        children = [waiting.pop(child) if child < 0 else child for child in children]
    return Node(kind, keys, children, name, static, None, identity, noted, attributes)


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
    meshes: dict[MeshLayout, int] = {}

    def layout(saved: Layout) -> dict[str, Any]:
        mesh = None if saved.mesh is None else meshes.setdefault(saved.mesh, len(meshes))
        fields = vars(saved) | {"mesh": mesh}
        return {name: one for name, one in fields.items() if name != "reduced" or one}

    types = [
        {
            "shape": spec.shape,
            "dtype": encode_dtype(spec.dtype),
            "kind": spec.kind,
            "weak": spec.weak,
            "prng": spec.prng,
            "layout": spec.layout and layout(spec.layout),
        }
        for spec in specs
    ]
    return {"types": types, "meshes": [dataclasses.asdict(mesh) for mesh in meshes]}


def decode_specs(data: dict[str, Any]) -> list[ArraySpec]:
    """Return the specs of `encode_specs`. Malformed ones raise a builtin error."""
    meshes = [_decode_mesh(mesh) for mesh in data["meshes"]]
    return [_decode_spec(entry, meshes) for entry in data["types"]]


def _decode_spec(entry: dict[str, Any], meshes: list[MeshLayout]) -> ArraySpec:
    shape, dtype, prng = naturals(entry["shape"]), decode_dtype(entry["dtype"]), entry["prng"]
    volume = math.prod(max(1, length) for length in shape[:MAX_AXES]) * max(1, dtype.itemsize)
    require(len(shape) <= MAX_AXES and volume < 2**62 and not dtype.shape, "an array's shape")
    require(entry["kind"] in typing.get_args(ArrayKind), "an array's kind")
    require(prng is None or (type(prng) is str and bool(shape) and dtype == "<u4"), "a PRNG key")
    layout = entry["layout"]
    if layout is not None:
        spec = tuple(a if a is None or type(a) is str else _texts(a) for a in layout["spec"])
        platform, memory_kind = _texts([layout["platform"], layout["memory_kind"] or ""])
        mesh = None if layout["mesh"] is None else meshes[layout["mesh"]]
        require(len(spec) <= len(shape) - (prng is not None), "a sharding")
        device, reduced = naturals([layout["device"]])[0], _texts(layout.get("reduced", []))
        layout = Layout(platform, mesh, spec, device, memory_kind or None, reduced)
    return ArraySpec(shape, dtype, entry["kind"], bool(entry["weak"]), prng, layout)


def _decode_mesh(entry: dict[str, Any]) -> MeshLayout:
    names, types = _texts(entry["names"]), _texts(entry["types"])
    shape, devices = naturals(entry["shape"]), naturals(entry["devices"])
    require(len(set(names)) == len(names) == len(shape) == len(types) <= MAX_AXES, "a mesh")
    require(len(set(devices)) == len(devices) in (0, math.prod(shape)), "a mesh's devices")
    (processes,) = naturals([entry.get("processes", 0)])
    return MeshLayout(names, shape, types, devices, bool(entry["local"]), processes)


def naturals(items: Any) -> tuple[int, ...]:
    """Return a list of counts or sizes from a file as a tuple."""
    require(all(type(item) is int and item >= 0 for item in items), "a number")
    return tuple(items)


def _texts(items: Any) -> tuple[str, ...]:
    require(all(type(item) is str for item in items), "a name")
    return tuple(items)


def require(condition: Any, what: str) -> None:
    """Raise the `ValueError` that a reader turns into a `CorruptError`."""
    if not condition:
        raise ValueError(f"{what} is not valid")
