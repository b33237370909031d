"""Python values as MessagePack, with their exact types: scalars, keys, static data, metadata.

MessagePack holds only "plain data": None, booleans, 64-bit integers, floats, text, bytes, lists and
dicts. `encode_value` leaves a scalar of those types as it is, and turns any other value into a list
whose first item is a "tag" that names its type. So `(1, 2j)` becomes `["tuple", 1, ["complex", 0.0,
2.0]]`. `pack` then makes bytes of that, and `unpack` and `decode_value` go the other way.

Decoding never imports a module. If a value needs a class that is not imported, it comes back as a
"stand-in": a `Record` of its fields, or a `Placeholder` with its name.
"""

import datetime
import enum
import pathlib
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import jax
import msgpack
import numpy as np
from jax.sharding import PartitionSpec

from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.tree.classes import CODEC_BY_NAME, CODEC_BY_TYPE, find_class, qualified_name
from jaxckpt.tree.dtypes import EXTENSION, DType
from jaxckpt.tree.opaque import OPAQUE, TENSOR, Opaque, as_tensor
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
