"""Take a live pytree apart into a tree of nodes and a list of its arrays."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.tree import nnx, opaque, settings
from jaxckpt.tree.attributes import attributes_of, find_attributes
from jaxckpt.tree.classes import CODEC_BY_TYPE, field_names, find, keyed_children, qualified_name
from jaxckpt.tree.functions import is_function, name_of
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import Child, Node, NodeKind, Value, fold, walk, with_children
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import PerProcess, Placeholder, Record, origin_of
from jaxckpt.tree.values import encode_value, pack

Purpose = Literal["save", "template"]
"""A tree to save must be storable. In a template any leaf will do, and is kept as it is."""

_SCALARS = frozenset({bool, int, float, complex, str, bytes, bytearray})
_CURE = "Convert it, leave it out, or teach jaxckpt its type with jaxckpt.register."
_STATEFUL_CURE = "To store the object's state, wrap it in jaxckpt.Stateful."


@dataclass
class Described:
    """A live tree. In a template, each `Value` holds the leaf itself, not its encoded form."""

    root: Child
    arrays: list[Any] = field(default_factory=list)
    shared: int = 0
    """How many arrays, from the start of the list, stand outside every `PerProcess`."""
    has_per_process: bool = False


def is_array(leaf: Any) -> bool:
    """Tell whether a leaf is an array, a reference to one, or the abstract form of one."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind != "T"
    return isinstance(leaf, jax.Array | np.generic | jax.ShapeDtypeStruct | jax.Ref)


def describe(
    tree: Any,
    purpose: Purpose = "save",
    *,
    sort_keys: bool = False,
    is_array: Callable[[Any], bool] = is_array,
) -> Described:
    """Describe a tree of any depth. An array that stands at several paths is listed once.

    Args:
        tree: Any pytree.
        purpose: What the tree is for.
        sort_keys: Number the arrays as if plain dicts were sorted, so that hosts agree on the
            numbers whatever their order of insertion.
        is_array: Which leaves to list as arrays.
    """
    walker = _Walker(purpose == "save", sort_keys, is_array)
    top = Node("tuple", (0,), [])
    walker.fill(top, [tree], None, False)
    shared = len(walker.arrays)
    walker.inside_per_process = True
    for node, value, path, in_class in walker.postponed:
        walker.fill(node, [value], path, in_class)
    if walker.has_opaque and walker.saving:
        _refuse_code_in_opaque(top.children[0])
    root = fold(top.children[0], lambda leaf: leaf, _unsorted) if sort_keys else top.children[0]
    return Described(root, walker.arrays, shared, bool(walker.postponed))


def is_opaque(child: Child) -> bool:
    """Tell whether a node stands for an `Opaque`, or for the state of a `Stateful`."""
    return type(child) is Node and child.name == opaque.OPAQUE and child.kind == "registered"


def _refuse_code_in_opaque(root: Child) -> None:
    """No template supplies what lies there, so it would not come back."""
    for top, node in walk(root):
        for path, child in walk(node) if is_opaque(node) else ():
            if isinstance(child, Node):
                lacks_static = child.kind in ("custom", "defaultdict") and child.static is None
                needs_template = child.kind == "nnx" or lacks_static
            else:
                needs_template = isinstance(child, Value) and child.is_function
            if needs_template:
                raise UnsupportedError(
                    f"{label((*top, *path))} cannot be stored: an Opaque or a Stateful holds only "
                    "plain data and arrays, and this is or holds code. Move it out of there.",
                    leaves=(format_path((*top, *path)),),
                )


def _unsorted(node: Node, children: list[Child]) -> Node:
    if type(node.live) not in (dict, defaultdict) or node.name:
        return with_children(node, children)
    by_key = dict(zip(node.keys, children, strict=True))
    keys = tuple(node.live)
    return dataclasses.replace(node, keys=keys, children=[by_key[key] for key in keys])


class _Walker:
    def __init__(self, saving: bool, sort_keys: bool, is_array: Callable[[Any], bool]) -> None:
        self.saving, self.sort_keys = saving, sort_keys
        self.is_array = is_array
        self.arrays: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.array_types: set[type] = set()
        self.variables: dict[int, tuple[Node, Iterable[Any]]] = {}
        self.identities: dict[int, int] = {}
        self.postponed: list[tuple[Node, Any, KeyPath, bool]] = []
        self.inside_per_process = self.has_opaque = False

    def fill(self, top: Node, items: Iterable[Any], prefix: KeyPath | None, in_class: bool) -> None:
        """Add `items` and all below them to `top`, which stands at `prefix` or above the root."""
        arrays, numbers, array_types = self.arrays, self.numbers, self.array_types
        stack: list[tuple[Node, Iterator[Any], bool]] = [(top, iter(items), in_class)]
        open_ids: set[int] = set()

        def path() -> KeyPath:
            keys = [node.keys[len(node.children) - 1] for node, _, _ in stack[:-1]]
            keys.append(stack[-1][0].keys[len(stack[-1][0].children)])
            return tuple(keys[1:]) if prefix is None else (*prefix, *keys)

        def in_opaque() -> bool:
            return any(is_opaque(node) for node, _, _ in stack)

        while stack:
            parent, remaining, in_class = stack[-1]
            add = parent.children.append
            for item in remaining:
                if type(item) in array_types or self._is_array(item):
                    number = numbers.setdefault(id(item), len(arrays))
                    if number == len(arrays):
                        arrays.append(item)
                    add(number)
                    continue
                try:
                    if id(item) in open_ids:
                        raise UnsupportedError("it contains itself")
                    opened = self._open(item, in_opaque)
                    if opened is None:
                        add(self._value(item, in_class))
                        continue
                except UnsupportedError as error:
                    cure = _STATEFUL_CURE if opaque.has_state(item) else _CURE
                    message = f"{label(path())} cannot be stored: {error}. {cure}"
                    raise UnsupportedError(message, leaves=(format_path(path()),)) from None
                node, children = opened
                if node.kind == "per_process":
                    self.postponed.append((node, item.value, path(), in_class))
                    add(node)
                    continue
                add(node)
                open_ids.add(id(node.live))
                stack.append((node, iter(children), in_class or bool(node.name)))
                break
            else:
                open_ids.discard(id(stack.pop()[0].live))

    def _is_array(self, item: Any) -> bool:
        if type(item) in CODEC_BY_TYPE or not self.is_array(item):
            return False
        if not isinstance(item, np.ndarray):  # Those are arrays or not by their dtype.
            self.array_types.add(type(item))
        return True

    def _value(self, leaf: Any, in_class: bool) -> Value:
        if not self.saving:
            return Value(leaf)
        cls = type(leaf)
        if cls in _SCALARS or cls in CODEC_BY_TYPE or cls in (Placeholder, Record, np.ndarray):
            return Value(encode_value(leaf))
        if is_function(leaf):
            if in_class or _has_a_name(leaf):
                return Value(["function", name_of(leaf)])
            raise UnsupportedError("it is a function outside any module or class")
        if in_class:
            return Value(encode_value(leaf))
        raise UnsupportedError(f"it is of type {qualified_name(cls).replace(':', '.')}")

    def _open(self, item: Any, in_opaque: Callable[[], bool]) -> tuple[Node, Iterable[Any]] | None:
        """Return an empty node for a container, with its children. A leaf gives None."""
        cls = type(item)
        if cls in _SCALARS or cls is Placeholder:
            return None
        if item is None:
            return Node("none", (), []), ()
        if cls is list or cls is tuple:
            items = tuple(item)  # Another thread may be appending to it.
            return Node("list" if cls is list else "tuple", range(len(items)), [], live=item), items
        if cls in (dict, OrderedDict, defaultdict):
            return self._mapping(item)
        if cls is PerProcess:
            if self.inside_per_process:
                raise UnsupportedError("it is a PerProcess inside another")
            return Node("per_process", (0 if self.saving else "value",), [], live=item), ()
        if cls is Opaque or (cls is Stateful and self.saving):
            self.has_opaque = True
            value = item.value if cls is Opaque else opaque.get_state(item)
            return Node("registered", ("value",), [], opaque.OPAQUE, live=item), [value]
        if cls is Stateful:
            return None
        if cls is Record:
            return self._record(item)
        if codec := CODEC_BY_TYPE.get(cls):
            encoded = codec.encode(item)
            if not _holds_jax_arrays(encoded):
                return None
            return Node("registered", ("value",), [], codec.name, live=item), [encoded]
        if self.saving and self.has_opaque and opaque.is_tensor(item) and in_opaque():
            values = opaque.tensor_values(item)
            return Node("registered", ("value",), [], opaque.TENSOR, live=item), [values]
        if cls is nnx.GraphState:
            return self._part(item, "dict")
        if nnx.is_graph(item):
            return self._part(nnx.state_of(item), "nnx")
        return self._variable(item) if nnx.is_variable(item) else self._custom(item)

    def _record(self, item: Record) -> tuple[Node, Iterable[Any]] | None:
        origin = origin_of(item)
        is_leaf = origin.kind == "registered" and origin.name != opaque.TENSOR
        if is_leaf and not _holds_jax_arrays(item["value"]):
            return None
        kind: Any = origin.kind
        traits = None, origin.settings, origin.attributes
        return Node(kind, tuple(item), [], origin.name, origin.static, item, *traits), item.values()

    def _part(self, part: nnx.GraphState, kind: NodeKind) -> tuple[Node, Iterable[Any]]:
        live = part.live
        noted = settings.note(live, static_is_stored=False) if self.saving else None
        identity = self._identity(live) if nnx.is_graph(live) else None
        keys, name = self._checked(tuple(part)), qualified_name(type(live))
        attributes = None
        if self.saving and identity is None and type(live) not in (dict, list, tuple):
            attributes = attributes_of(live)
        return Node(kind, keys, [], name, None, live, identity, noted, attributes), part.values()

    def _variable(self, item: Any) -> tuple[Node, Iterable[Any]]:
        # A mutable Variable may give a new array each time that it is asked.
        if id(item) not in self.variables:
            ordinary = nnx.as_ordinary(item) if nnx.is_mutable(item) else item
            self.variables[id(item)] = self._registered(ordinary)
        node, children = self.variables[id(item)]
        identity = self._identity(item)
        return Node(node.kind, node.keys, [], node.name, node.static, item, identity), children

    def _identity(self, live: Any) -> int:
        return self.identities.setdefault(id(live), len(self.identities))

    def _mapping(self, item: dict[Any, Any]) -> tuple[Node, Iterable[Any]]:
        items = item.copy()  # Another thread may be adding to it.
        keys = self._checked(tuple(items))
        values: Iterable[Any] = items.values()
        if self.sort_keys and type(item) is not OrderedDict:
            keys = tuple(sorted(keys, key=lambda key: pack(encode_value(key))))
            values = [items[key] for key in keys]
        if type(item) is not defaultdict:
            return Node(
                "dict" if type(item) is dict else "OrderedDict", keys, [], live=item
            ), values
        return Node("defaultdict", keys, [], "", self._static(item.default_factory), item), values

    def _custom(self, item: Any) -> tuple[Node, Iterable[Any]] | None:
        return self._registered(item) if jax.tree_util.is_tree_node(type(item)) else None

    def _registered(self, item: Any) -> tuple[Node, Iterable[Any]]:
        name = qualified_name(type(item))
        keys, children, static = keyed_children(item)
        if isinstance(item, tuple) and hasattr(item, "_fields") and static is None:
            return Node("namedtuple", item._fields, [], name, live=item), children
        packed = self._static((static, field_names(type(item))))
        noted = settings.note(item, static_is_stored=packed is not None) if self.saving else None
        attributes = find_attributes(item, keys, children, static) if self.saving else None
        keys = self._checked(tuple(keys))
        return Node("custom", keys, [], name, packed, item, None, noted, attributes), children

    def _checked(self, keys: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
        if self.saving and not {str, int}.issuperset(map(type, keys)):
            for key in keys:
                try:
                    encode_value(key)
                except UnsupportedError as error:
                    raise UnsupportedError(f"for its key {key!r}, {error}") from None
        return keys

    def _static(self, static: Any) -> bytes | None:
        try:
            return pack(encode_value(static)) if self.saving else None
        except UnsupportedError:
            return None


def _has_a_name(function: Any) -> bool:
    return isinstance(function, np.ufunc | jax.numpy.ufunc) or (
        find(qualified_name(function)) is function
    )


def _holds_jax_arrays(tree: Any) -> bool:
    arrays = describe(tree, "template").arrays
    return any(isinstance(array, jax.Array | jax.ShapeDtypeStruct) for array in arrays)
