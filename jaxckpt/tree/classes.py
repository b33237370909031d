"""Classes by name, and the types that users register. Nothing is ever imported here."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


def qualified_name(thing: Any) -> str:
    """Return `module:name` for a class or function."""
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None)
    return f"{getattr(thing, '__module__', None)}:{name or type(thing).__name__}"


def find(name: str) -> Any:
    """Return what an already imported module holds under `module:name`, or None."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        # getattr could run a module's __getattr__, and those import things.
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found


def find_class(name: str) -> type | None:
    """Return the class of that name, if its module is already imported."""
    found = find(name)
    return found if issubclass(type(found), type) else None


@dataclass(frozen=True)
class Codec:
    """How one registered type becomes plain data and comes back."""

    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


CODEC_BY_TYPE: dict[type, Codec] = {}
CODEC_BY_NAME: dict[str, Codec] = {}


def register(
    cls: type[T],
    encode: Callable[[T], Any],
    decode: Callable[[Any], T],
    *,
    name: str | None = None,
) -> None:
    """Teach jaxckpt a type that stands as a leaf, as a dict key or in a node's static data.

    Args:
        cls: The type. Subclasses are registered on their own.
        encode: Turns an instance into numbers, strings, bytes and arrays, in tuples, lists and
            dicts. A result without JAX arrays counts as one leaf and is kept in the manifest.
        decode: Turns that back into an instance.
        name: What checkpoints call the type, `module:Class` by default. Give one, and the class
            can later be moved or renamed. To read an old name too, register that one first.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise TypeError("register takes a class, an encode function and a decode function")
    if cls in (type(None), bool, int, float, complex, str, bytes, tuple, list, dict):
        raise ValueError(f"{cls.__name__} is stored as it is, and cannot be registered")
    codec = Codec(name or qualified_name(cls), encode, decode)
    CODEC_BY_TYPE[cls] = CODEC_BY_NAME[codec.name] = codec
