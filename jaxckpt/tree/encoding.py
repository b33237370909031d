"""Python values, trees and array specs as plain data, in the layout that docs/format.md gives.

"Plain data" is what MessagePack can hold: None, booleans, 64-bit integers, floats, text, bytes,
lists and dicts. `pack` makes bytes of it, and `unpack` goes the other way.

Values keep their exact types, whether they are leaves, keys, static data or metadata.
`encode_value` leaves a scalar of a plain type as it is, and turns any other value into a list whose
first item is a "tag" that names its type. So `(1, 2j)` becomes `["tuple", 1, ["complex", 0.0,
2.0]]`. Decoding never imports a module. If a value needs a class that is not imported, it comes
back as a "stand-in": a `Record` of its fields, or a `Placeholder` with its name.

A tree becomes a flat list of "entries", so that no depth of tree needs recursion. An entry is one
of:

- `[kind, keys, children, name, static]`, for a node;
- `["value", data]`, for a leaf that is no array;
- `["array", number]`, for a tree that is a single array.

Among a node's `children`, a number from 0 up is that of an array. A negative one refers to an
earlier entry: -1 to the first, -2 to the second, and so on.

What is decoded comes from a file and may be damaged, so each field is checked before it is used.
"""

import dataclasses
import datetime
import enum
import math
import pathlib
import re
import struct
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import msgpack
import numpy as np
from jax.sharding import PartitionSpec

from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.limits import Limit
from jaxckpt.tree.classes import CODEC_BY_NAME, CODEC_BY_TYPE, find_class, qualified_name
from jaxckpt.tree.dtypes import EXTENSION, DType
from jaxckpt.tree.opaque import OPAQUE, TENSOR, Opaque, as_tensor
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
from jaxckpt.tree.record import Origin, Placeholder, Record, origin_of

MAX_DEPTH = 100
_UNCHECKED_BYTES = 1 << 10
_PLAIN_TYPES = (type(None), bool, float, str, bytes)
_SEQUENCES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
PATH_TYPES: dict[Any, str] = {
    type(pathlib.Path()): "jaxckpt:Path",
    pathlib.PurePosixPath: "jaxckpt:PurePosixPath",
    pathlib.PureWindowsPath: "jaxckpt:PureWindowsPath",
}
_TIME_TYPES: dict[Any, str] = {
    datetime.date: "jaxckpt:date",
    datetime.datetime: "jaxckpt:datetime",
    datetime.time: "jaxckpt:time",
}
_TIMEDELTA = "jaxckpt:timedelta"
_OWN_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{name: cls for cls, name in PATH_TYPES.items()},
    **{name: cls.fromisoformat for cls, name in _TIME_TYPES.items()},
    _TIMEDELTA: lambda parts: datetime.timedelta(*parts),
    OPAQUE: Opaque,
    TENSOR: as_tensor,
}
"""The types that are stored as if a user had registered them, under names that we reserve.

They have no tags of their own, since an older jaxckpt refuses a tag that it does not know, but
gives a stand-in for an unknown name.
"""
_TYPE_STRING = re.compile(r"[<>|][biufcSUVmM]\d{1,10}(\[\w+\])?")
_EXTENSION_NAME = re.compile(r"(bfloat|float|u?int|b?complex)\d\w*")

_PATH_KEYS = Limit("JAXCKPT_MAX_PATH_KEYS", 30_000_000, "keys in all the paths of its tree")
_USUAL_DEPTH = 32
_KEY_BYTES = 16
_NODE_KINDS = frozenset(typing.get_args(NodeKind))
_KINDS_WITHOUT_KEYS = ("list", "tuple", "none", "per_process")
MAX_AXES = 63


class AbsentError(UnsupportedError):
    """A value needs a class that is not imported, or a type that is not registered."""


def pack(data: Any) -> bytes:
    """Return plain data as MessagePack. File names can hold lone surrogates, so those pass."""
    return msgpack.packb(data, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    """Return the plain data in MessagePack bytes."""
    if len(data) > _UNCHECKED_BYTES:
        # `unpackb` allocates each list at its declared length before it sees whether the items are
        # there, so damaged data could exhaust the memory. Skipping over it first allocates nothing.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        try:
            walker.skip()
        except msgpack.OutOfData:
            raise ValueError("it is cut short") from None
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


# --- Dtypes and Python values ---


def encode_dtype(dtype: DType) -> Any:
    """Return a dtype as plain data."""
    if dtype.hasobject:
        raise UnsupportedError(f"an array of dtype {dtype} holds Python objects")
    if dtype.subdtype is not None:
        return [encode_dtype(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
        return {
            "fields": [[name, encode_dtype(inner), *rest] for name, inner, *rest in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    # The `str` of an extension dtype gives only its size, as in "<V2", so its name is stored.
    text = dtype.name if dtype.isbuiltin == EXTENSION else dtype.str
    if decode_dtype(text) != dtype:
        raise UnsupportedError(f"the dtype {dtype} has no name that would bring it back")
    return text


def decode_dtype(data: Any) -> DType:
    """Return the dtype that `encode_dtype` wrote down."""
    if isinstance(data, list):
        return np.dtype((decode_dtype(data[0]), tuple(data[1])))
    if isinstance(data, dict):
        fields = data["fields"]
        description: Any = {
            "names": [field[0] for field in fields],
            "formats": [decode_dtype(field[1]) for field in fields],
            "offsets": [field[2] for field in fields],
            "titles": [field[3] if len(field) > 3 else None for field in fields],
            "itemsize": data["itemsize"],
        }
        return np.dtype(description, align=bool(data["aligned"]))
    try:
        # The text comes from a file, and NumPy would accept much more than we ever write.
        if _TYPE_STRING.fullmatch(data) or _EXTENSION_NAME.fullmatch(data):
            return np.dtype(data)
    except TypeError:
        pass
    raise UnsupportedError(f"the dtype {data!r} is unknown here: upgrade NumPy and ml_dtypes")


def encode_value(value: Any, depth: int = 0) -> Any:
    """Return a value as plain data: itself, or a list that starts with a tag.

    `depth` is the number of containers around the value.
    """
    cls = type(value)
    if cls in _PLAIN_TYPES or (cls is int and -(2**63) <= value < 2**64):
        return value
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"it contains itself, or is over {MAX_DEPTH} levels deep")
    if cls in CODEC_BY_TYPE:
        codec = CODEC_BY_TYPE[cls]
        return ["registered", codec.name, encode_value(codec.encode(value), depth + 1)]
    if cls in (tuple, list):
        return [cls.__name__, *_encode_items(value, depth)]
    if cls in (set, frozenset):
        # The order of a set differs between processes, and equal sets must give equal bytes.
        return [cls.__name__, *sorted(_encode_items(value, depth), key=pack)]
    if cls in (dict, OrderedDict):
        keys_and_values = (part for item in value.items() for part in item)
        return [cls.__name__, *_encode_items(keys_and_values, depth)]
    if cls is PartitionSpec and not (value.unreduced or value.reduced):
        return ["PartitionSpec", *_encode_items(value, depth)]
    if cls is slice:
        return ["slice", *_encode_items([value.start, value.stop, value.step], depth)]
    if cls is Record and origin_of(value).kind == "registered":
        return ["registered", origin_of(value).name, encode_value(value["value"], depth + 1)]
    if cls is np.ndarray and value.dtype.kind == "T":  # NumPy's `StringDType`.
        encoded = ["strings", list(value.shape), _encode_items(value.ravel().tolist(), depth)]
        if hasattr(value.dtype, "na_object"):
            encoded.append(encode_value(value.dtype.na_object, depth + 1))
        return encoded
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        fields = list(value._fields)  # type: ignore[attr-defined]
        return ["namedtuple", qualified_name(cls), fields, *_encode_items(value, depth)]
    return _encode_atom(value)


def _encode_items(items: Iterable[Any], container_depth: int) -> list[Any]:
    return [encode_value(item, container_depth + 1) for item in items]


def _encode_atom(value: Any) -> list[Any]:
    """Encode a value that holds no other values, or raise if its type cannot be stored."""
    cls = type(value)
    if cls is int:
        return ["int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
    if cls is complex:
        return ["complex", value.real, value.imag]
    if cls is bytearray:
        return ["bytearray", bytes(value)]
    if cls is Placeholder:
        return ["function", value.name]
    if cls in PATH_TYPES:
        return ["registered", PATH_TYPES[cls], str(value)]
    if cls in _TIME_TYPES:
        return ["registered", _TIME_TYPES[cls], value.isoformat()]
    if cls is datetime.timedelta:
        return ["registered", _TIMEDELTA, ["tuple", value.days, value.seconds, value.microseconds]]
    if isinstance(value, np.dtype):
        return ["dtype", encode_dtype(value)]
    if isinstance(value, type):
        return ["class", qualified_name(value)]
    if isinstance(value, enum.Enum) and cls.__members__.get(value.name) is value:
        return ["enum", qualified_name(cls), value.name]
    if cls is np.ndarray or isinstance(value, np.generic) or _is_plain_jax_array(value):
        array = np.asarray(value)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return [tag, encode_dtype(array.dtype), list(array.shape), array.tobytes()]
    raise UnsupportedError(f"it is of type {qualified_name(cls).replace(':', '.')}")


def _is_plain_jax_array(value: Any) -> bool:
    """Tell whether NumPy can hold a JAX array. It cannot hold a tracer or a typed PRNG key."""
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and isinstance(value.dtype, np.dtype)


def decode_value(data: Any, *, exact: bool = False) -> Any:
    """Return the value that `encode_value` wrote down.

    What needs an absent class becomes a stand-in, or with `exact` raises `AbsentError`.
    """
    if type(data) is not list:
        return data
    try:
        return _decode_nested(data, exact, 0)
    except CheckpointError:
        raise
    except (TypeError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise CorruptError(
            f"A stored value is malformed ({error}). Use another copy, or an earlier checkpoint."
        ) from error


def _decode_nested(data: Any, exact: bool, depth: int) -> Any:
    """Decode a value that lies inside `depth` containers. Malformed data raises a builtin error."""
    if type(data) is not list:
        return data
    if depth > MAX_DEPTH + 1:
        raise ValueError("it is nested too deeply")
    tag, *fields = data

    def decode_items(items: list[Any]) -> list[Any]:
        return [_decode_nested(item, exact, depth + 1) for item in items]

    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode_items(fields))
    if tag in ("dict", "OrderedDict"):
        items = zip(decode_items(fields[::2]), decode_items(fields[1::2]), strict=True)
        return dict(items) if tag == "dict" else OrderedDict(items)
    if tag == "PartitionSpec":
        return PartitionSpec(*decode_items(fields))
    if tag == "slice":
        return slice(*decode_items(fields))
    if tag == "strings":
        # The fields are the shape, the strings, and the dtype's marker for a missing one, if any.
        options = {"na_object": decode_items(fields[2:])[0]} if len(fields) > 2 else {}
        strings = np.array(decode_items(fields[1]), np.dtypes.StringDType(**options))
        return strings.reshape(fields[0])
    if tag in _ATOM_DECODERS:
        return _ATOM_DECODERS[tag](*fields)
    if tag == "registered":
        return decode_registered(str(fields[0]), decode_items(fields[1:])[0], exact=exact)
    if tag == "namedtuple":
        name = str(fields[0])
        return rebuild_namedtuple(name, tuple(fields[1]), decode_items(fields[2:]), exact=exact)
    if tag in ("class", "enum", "function"):
        return _decode_code(tag, fields, exact)
    raise ValueError(f"unknown tag {tag!r}")


def _decode_code(tag: str, fields: list[Any], exact: bool) -> Any:
    """Look up a class or a member of an enum by its name. A function is never looked up."""
    name = str(fields[0])
    cls: Any = find_class(name)
    if tag == "class" and cls is not None:
        return cls
    if tag == "enum" and isinstance(cls, enum.EnumType) and fields[1] in cls.__members__:
        return cls.__members__[fields[1]]
    if exact:
        raise AbsentError(name)
    return Placeholder(".".join(map(str, fields)))


def decode_registered(name: str, value: Any, *, exact: bool = False) -> Any:
    """Return an instance of a registered type from its encoded form, or a `Record` of that."""
    try:
        if name in CODEC_BY_NAME:
            return CODEC_BY_NAME[name].decode(value)
        if name in _OWN_DECODERS:
            decoded = _OWN_DECODERS[name](value)
            if decoded is not None:  # A tensor gives None while PyTorch is not imported.
                return decoded
    except Exception as error:
        raise UnsupportedError(f"The decode function of {name!r} failed: {error!r}") from error
    if exact:
        raise AbsentError(name)
    return Record(Origin("registered", name, None), [("value", value)])


def rebuild_namedtuple(
    name: str, fields: tuple[Any, ...], values: list[Any], *, exact: bool = False
) -> Any:
    """Return a namedtuple without running its constructor, or a `Record` of its fields."""
    cls = find_class(name)
    items = list(zip(fields, values, strict=True))
    if cls is not None and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
        return tuple.__new__(cls, values)
    if exact:
        raise AbsentError(name)
    return Record(Origin("namedtuple", name, None), items)


def _decode_array(dtype: Any, shape: list[int], data: bytes) -> np.ndarray:
    array = np.ndarray(shape, decode_dtype(dtype), bytearray(memoryview(data)))
    if array.nbytes != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    return array


_ATOM_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "complex": complex,
    "bytearray": lambda data: bytearray(memoryview(data)),
    "dtype": decode_dtype,
    "array": _decode_array,
    "scalar": lambda *parts: _decode_array(*parts)[()],
}


# --- Trees ---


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
    _PATH_KEYS.check(key_count, subject, allowance=_USUAL_DEPTH * descendant_counts[-1])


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
        keys = tuple(keys if set(map(type, keys)) == {str} else map(_decode_key, keys))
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


def _decode_key(data: Any) -> Any:
    """Return a dict key. One of a type that is not registered here comes back as its text."""
    key = decode_value(data)
    try:
        hash(key)
    except TypeError:
        return repr(key)
    return key


# --- Array specs ---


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


# --- Checks of what a file says ---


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
