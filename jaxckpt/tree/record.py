"""The nodes that jaxckpt adds to a pytree: `Record`, `Placeholder` and `PerProcess`.

The first two are "stand-ins". A restore without a template returns them for an object whose class
is not at hand, and for a function. A user puts the third into a state, to mark what differs by
host. `Unread` is how this layer knows a `LazyArray`, which a higher one defines.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

import jax

from jaxckpt.errors import UnsupportedError
from jaxckpt.tree.outline import Attributes

T = TypeVar("T")


class Unread:
    """A leaf that has the shape and dtype of an array, and whose values are still to be read."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or for PRNG keys one of JAX's."""
        raise NotImplementedError


@dataclass(frozen=True)
class Origin:
    """What a `Record` was, so that saving it again loses nothing. The fields are a `Node`'s."""

    kind: str
    name: str
    static: bytes | None
    # JAX compares origins when it compares the structures of two trees. Settings are left out, so
    # that `jax.tree.map` can average two checkpoints that differ only in, say, a dropout rate.
    settings: bytes | None = field(default=None, compare=False)
    attributes: Attributes | None = None


class Record(Mapping[Hashable, Any]):
    """What stands in for a node whose class cannot be rebuilt.

    Read its children by key or by attribute. It is a pytree, and saving it keeps the name of the
    class. To get the class itself back, pass an instance as `like`.
    """

    __slots__ = ("_children", "_origin")

    def __init__(self, origin: Origin, children: Iterable[tuple[Hashable, Any]]) -> None:
        self._origin = origin
        self._children = dict(children)

    def __getitem__(self, key: Hashable) -> Any:
        return self._children[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)

    def __getattr__(self, name: str) -> Any:
        # While a copy is made, the slots are not yet set, and looking in them would never end.
        if name in Record.__slots__:
            raise AttributeError(name)
        if name in self._children:
            return self._children[name]
        raise AttributeError(
            f"This Record stands in for {self._origin.name!r} and has no {name!r}. "
            "To get the class back, with its methods and static data, restore with like=."
        )

    def __dir__(self) -> list[str]:
        return [key for key in self._children if isinstance(key, str)]

    def __repr__(self) -> str:
        return f"Record({self._origin.name!r}, {self._children!r})"


def origin_of(record: Record) -> Origin:
    """Return what a record stands in for. A method would hide a child of the same name."""
    return record._origin


def _flatten(record: Record) -> tuple[list[tuple[Any, Any]], Any]:
    children = [(jax.tree_util.DictKey(key), child) for key, child in record.items()]
    return children, (origin_of(record), tuple(record))


def _unflatten(static: Any, children: Iterable[Any]) -> Record:
    origin, keys = static
    return Record(origin, zip(keys, children, strict=True))


jax.tree_util.register_pytree_with_keys(Record, _flatten, _unflatten)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Placeholder:
    """What stands in for a function. Checkpoints hold no code."""

    name: str

    def __call__(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"A checkpoint holds only the name of {self.name!r}. To call it, restore with like=."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerProcess(Generic[T]):
    """Marks a subtree that differs from host to host, such as a data position.

    Each process gets its own back. Read it as `.value`. Another number of processes gets the
    value if it was equal on all. If it was not, a restore without a template gives a plain list of
    all the values in its place, and one with a template raises a `MismatchError`.

    Examples:
        >>> jaxckpt.save({"file": jaxckpt.PerProcess(jax.process_index())}, "ckpt")
        >>> jaxckpt.restore("ckpt")["file"].value
        0
    """

    value: T
