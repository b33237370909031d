"""The classes in a tree: their names, their children, and the types that users register.

A checkpoint names a class as `module:name`. That name is only ever looked up among the modules that
are already imported, since importing one would let a file choose what code runs.

A "registered node" is an instance of a class that is registered with JAX as a pytree. That is not
the same as a type given to `jaxckpt.register`, which has a `Codec`.
"""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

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
        # `getattr` could run a module's own `__getattr__`, which often imports submodules.
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found


def find_class(name: str) -> type | None:
    """Return the class of that name, if its module is already imported."""
    found = find(name)
    # `isinstance` would read the object's `__class__`, and for a lazy proxy that runs code.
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

    Examples:
        >>> from fractions import Fraction
        >>> jaxckpt.register(Fraction, str, Fraction, name="fraction")
        >>> jaxckpt.save({"rate": Fraction(1, 3)}, "ckpt")
        >>> jaxckpt.restore("ckpt")
        {'rate': Fraction(1, 3)}
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise TypeError("register takes a class, an encode function and a decode function")
    if cls in (type(None), bool, int, float, complex, str, bytes, tuple, list, dict):
        raise ValueError(f"{cls.__name__} is stored as it is, and cannot be registered")
    codec = Codec(name or qualified_name(cls), encode, decode)
    CODEC_BY_TYPE[cls] = codec
    CODEC_BY_NAME[codec.name] = codec


def one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return a registered node's children with their keys, and the structure that holds them."""
    # JAX asks about the node itself first. All that it asks about later is to count as a leaf.
    answers = iter([False])
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda _: next(answers, True))


def keyed_children(node: Any) -> tuple[Sequence[Hashable], list[Any], Any]:
    """Return a registered node's distinct keys, its children, and its static data."""
    entries, structure = one_level(node)
    keys: Sequence[Hashable] = tuple(_plain_key(path[0]) for path, _ in entries)
    if len(set(keys)) < len(keys):  # Keys that repeat cannot name the children, so positions do.
        keys = tuple(range(len(keys)))
    _, static = structure.node_data()
    return keys, [child for _, child in entries], static


def field_names(cls: type) -> tuple[str, ...]:
    """Return the names of a dataclass's fields. Any other class has none.

    They are saved beside a node's static data, which means nothing once they have changed.
    """
    if not dataclasses.is_dataclass(cls):
        return ()
    return tuple(field.name for field in dataclasses.fields(cls))


def _plain_key(entry: Any) -> Hashable:
    """Return the key inside one of JAX's path entries, such as `DictKey` or `GetAttrKey`."""
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry if isinstance(entry, str | int) else str(entry)
