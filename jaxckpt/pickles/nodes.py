"""What a pickle is parsed into.

`None`, numbers, `str`, `bytes`, `list`, `tuple` and `dict` stand for themselves. All else is one of
the classes here. Shared and cyclic references are kept, and a graph may be very deep: compare nodes
with `is`, and never recurse on one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxckpt.text import printable

Inert = Any

_BUILTINS = ("builtins", "__builtin__")
_RECONSTRUCTORS = frozenset({"_reconstructor", "__newobj__"})
_CLASS_MAKERS = frozenset({"_create_type", "_make_skeleton_class"})


class ByteString(str):
    """A Python 2 `str`, with one character for each byte. It equals the same text."""

    __slots__ = ()


@dataclass(eq=False, repr=False, slots=True)
class Blob:
    """A long string, kept as one writable buffer so that an array can use it without a copy."""

    kind: Literal["string", "unicode", "bytes", "bytearray"]
    """`string` is a Python 2 `str`. `unicode` is text that fits Latin-1, and is stored so."""
    data: memoryview

    def __repr__(self) -> str:
        return f"<{self.kind} of {len(self.data):,} bytes>"


@dataclass(eq=False)
class Absent:
    """A name under which no array can be read."""

    reason: str
    blocks: bool = False
    """Whether it stands for weights, so that a call that wants them all must fail."""


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    module: str
    name: str

    @property
    def full_name(self) -> str:
        """Such as `theano.tensor.nnet.nnet.softmax`."""
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to something outside the pickle. Equal ids that are text give one node."""

    id: Inert
    value: Any = None
    """The array that it stands for, once the archive around the pickle has supplied it."""

    def __repr__(self) -> str:
        return f"<persistent {printable(self.id) if isinstance(self.id, str) else 'id'}>"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """An object that was never built: the call that would make it, and what would be put in it.

    `node["W"]`, `node.get("W")` and `"W" in node` read its attributes. For a container class,
    `node[key]` reads its items too, and `as_list` and `as_dict` give them all.
    """

    callable: Inert
    args: tuple[Inert, ...] = ()
    how: Literal["reduce", "new", "old-style", "set", "frozenset"] = "reduce"
    """The kind of opcode that makes it."""
    state: Inert = None
    """What `__setstate__` would be given."""
    kwargs: dict[Inert, Inert] | None = None
    elements: list[Inert] | None = None
    """What is appended or added after the call."""
    entries: dict[Inert, Inert] | None = None
    """What is assigned by key after the call."""
    value: Any = None
    """The decoded array, if it is one."""

    @property
    def cls(self) -> Global:
        """Its class, or the function that makes it."""
        maker = self._maker()
        if type(maker) is Global:
            return maker
        # dill and cloudpickle store a class of `__main__` whole, as a call that holds its name.
        if type(maker) is Instance and getattr(maker.callable, "name", "") in _CLASS_MAKERS:
            return Global("__main__", "".join(a for a in maker.args[1:2] if isinstance(a, str)))
        made = _named_tuple(maker)
        return Global("", "") if made is None else Global(made[2], made[0])

    @property
    def fields(self) -> tuple[str, ...] | None:
        """The fields of a namedtuple, if the file has them, as only dill's does."""
        made = _named_tuple(self._maker())
        return None if made is None else made[1]

    def _maker(self) -> Inert:
        is_indirect = type(self.callable) is Global and self.callable.name in _RECONSTRUCTORS
        return self.args[0] if is_indirect and self.args else self.callable

    @property
    def class_name(self) -> str:
        """Such as `DenseLayer`."""
        return self.cls.name

    @property
    def module(self) -> str:
        """Such as `lasagne.layers.dense`."""
        return self.cls.module

    @property
    def full_name(self) -> str:
        """Such as `lasagne.layers.dense.DenseLayer`."""
        return self.cls.full_name

    @property
    def attrs(self) -> dict[Inert, Inert]:
        """Its attributes, slots included. Empty if its state is not a mapping."""
        state = self.state
        if type(state) is dict:
            return state
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
            return {**(as_dict(state[0]) or {}), **state[1]} if _has_slots(state) else {}
        return as_dict(state) or {}

    def get(self, name: str, default: Inert = None) -> Inert:
        """Return an attribute, or `default`.

        Examples:
            >>> mlp = jaxckpt.legacy.objects("examples/data/pylearn2_mlp_gpu.pkl")
            >>> mlp.get("dropout", 0.0)
            0.0
        """
        return self.attrs.get(name, default)

    def __getitem__(self, key: Inert) -> Inert:
        attrs = self.attrs
        if key in attrs:
            return attrs[key]
        items = as_dict(self) or (as_list(self) if type(key) is int else None)
        return (attrs if items is None else items)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.value is None:
            raise TypeError(f"{self!r} is not an array.")
        return self.value.astype(dtype or self.value.dtype, copy=bool(copy))

    def __contains__(self, name: str) -> bool:
        return name in self.attrs

    def __repr__(self) -> str:
        names = ", ".join(name for name in self.attrs if isinstance(name, str))
        return printable(f"<{self.full_name}{': ' if names else ''}{names}>")


@dataclass(eq=False, repr=False)
class Pickle:
    """One pickle of a file, with what is needed to write it again."""

    root: Inert
    protocol: int
    """What its header says; 0 if it has none, as in protocols 0 and 1."""
    events: list[Inert] = field(default_factory=list)
    """A node for each time that an instance was made or a container filled, in order."""
    setters: list[Instance] = field(default_factory=list)
    """Calls whose result is dropped, since they only set the state of their first argument."""
    persistents: list[Persistent] = field(default_factory=list)


def _named_tuple(maker: Inert) -> tuple[str, tuple[str, ...], str] | None:
    """Return the name, fields and module of a namedtuple's class, which dill makes by a call."""
    if type(maker) is not Instance or getattr(maker.callable, "name", "") != "_create_namedtuple":
        return None
    name, fields, module = (*maker.args, None, None, None)[:3]
    if type(fields) is not tuple or not all(
        isinstance(text, str) for text in (name, module, *fields)
    ):
        return None
    return str(name), fields, str(module)


def _has_slots(state: tuple[Inert, ...]) -> bool:
    return state[0] is None or type(state[0]) is dict


def as_text(node: Inert) -> str | None:
    """Return a string of any kind as plain text, or None for another node."""
    if type(node) is str:
        return node
    data = as_bytes(node)
    if data is None:
        return None
    if isinstance(node, Blob) and node.kind == "unicode":
        return str(data, "latin-1")
    # Python 2 pickled a `str` as its bytes, and recorded no encoding.
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        return str(data, "latin-1")


def as_bytes(node: Inert) -> bytes | memoryview | None:
    """Return the bytes that a node spells under any protocol, or None for another node."""
    for _ in range(2):  # A bytearray under protocol 2 is a call around an `encode` call.
        if type(node) is Instance and node.class_name in ("encode", "bytes", "bytearray"):
            node = node.args[0] if node.args else b""
    if type(node) is Blob:
        return node.data
    if isinstance(node, str):
        try:
            return node.encode("latin-1")
        except UnicodeEncodeError:
            return None
    return node if type(node) is bytes else None


def as_list(node: Inert) -> list[Inert] | None:
    """Return the items of a list, tuple, set, deque or a subclass, or None for another node."""
    if type(node) in (list, tuple):
        return node if type(node) is list else list(node)
    if type(node) is not Instance:
        return None
    if node.elements is not None:
        return node.elements
    given = _base_content(node)
    if node.class_name in ("set", "frozenset", "deque") and node.args:
        given = node.args[0]
    elif node.how == "new" and node.args:  # A namedtuple, or another subclass of tuple.
        whole = len(node.args) == 1 and type(node.args[0]) is tuple
        given = node.args[0] if whole else node.args
    return list(given) if type(given) in (list, tuple) else None


def as_dict(node: Inert) -> dict[Inert, Inert] | None:
    """Return the items of a dict, `OrderedDict` or a subclass, or None for another node."""
    if type(node) is dict:
        return node
    if type(node) is not Instance:
        return None
    if node.entries is not None:
        return node.entries
    given = _base_content(node)
    if type(given) is dict:
        return given
    ordered = node.class_name in ("OrderedDict", "defaultdict")
    if node.how != "reduce" or len(node.args) != 1 or type(node.args[0]) is not list:
        return {} if ordered else None
    # Python 2's OrderedDict, and its subclasses, take their items as a list of pairs.
    pairs = node.args[0]
    if (pairs or ordered) and node.module not in _BUILTINS and all(map(_is_pair, pairs)):
        return dict(pairs)
    return None


def _is_pair(item: Inert) -> bool:
    return type(item) in (list, tuple) and len(item) == 2 and is_key(item[0])


def is_key(node: Inert) -> bool:
    """Tell whether a node can be hashed, and cheaply: hashing a tuple recurses without a check."""
    pending = [node]
    for item in pending:
        if type(item) in (list, dict) or len(pending) > 2000:
            return False
        if type(item) is tuple:
            pending.extend(item)
    return True


def _base_content(node: Instance) -> Inert:
    """Return what protocols 0 and 1 pass to the builtin base of a subclass."""
    maker = node.callable
    wrapped = type(maker) is Global and maker.name == "_reconstructor" and len(node.args) == 3
    return node.args[2] if wrapped else None


def children(node: Inert) -> Iterable[Inert]:
    """Return every node that this one refers to directly."""
    kind = type(node)
    if kind is list or kind is tuple:
        return node
    if kind is dict:
        return (*node, *node.values())
    if kind is Instance:
        return node.callable, node.args, node.kwargs, node.elements, node.entries, node.state
    return (node.id,) if kind is Persistent else ()


COMPOUND = frozenset({list, tuple, dict, Instance, Persistent})


def walk(*roots: Inert) -> Iterator[Inert]:
    """Yield each container, instance and persistent id under the roots once, nearest first."""
    seen: set[int] = set()
    queue = [roots]
    for parent in queue:
        for node in children(parent):
            if type(node) in COMPOUND and id(node) not in seen:
                seen.add(id(node))
                queue.append(node)
                yield node
