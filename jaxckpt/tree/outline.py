"""A pytree without its array data: the one description that every format shares."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import jax

from jaxckpt.errors import UnsupportedError
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.regions import Shape

ArrayKind = Literal["jax", "numpy", "scalar", "any"]
"""What a leaf was. "scalar" is a NumPy scalar; "any" comes from a format that does not say."""

AxisSpec = tuple[str, ...] | str | None


@dataclass(frozen=True)
class MeshLayout:
    """A mesh by name and position, so that it can be written down and looked for elsewhere."""

    names: tuple[str, ...]
    shape: Shape
    types: tuple[str, ...]
    devices: tuple[int, ...] = ()
    """Positions in `jax.devices(platform)`, in C order. Empty when they are not known."""
    local: bool = False
    """Whether the positions count one process's devices instead."""
    processes: int = 0
    """How many processes the job had. 0 when that is not known."""


@dataclass(frozen=True)
class Layout:
    """Where a committed array was: on a mesh, or else on one device."""

    platform: str
    mesh: MeshLayout | None = None
    spec: tuple[AxisSpec, ...] = ()
    device: int = 0
    """The position in `jax.local_devices`, when there is no mesh."""
    memory_kind: str | None = None
    """None for the device's default memory."""
    reduced: tuple[str, ...] = ()
    """The mesh's axes over which the spec marks the array as reduced."""


@dataclass(frozen=True)
class ArraySpec:
    """An array as it is stored. For a typed PRNG key, `shape` and `dtype` are those of its data."""

    shape: Shape
    dtype: DType
    kind: ArrayKind = "any"
    weak: bool = False
    prng: str | None = None
    layout: Layout | None = field(default=None, hash=False)  # A mesh can be long to hash.

    @cached_property
    def nbytes(self) -> int:
        """The size of the data."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def leaf_shape(self) -> Shape:
        """The shape that a user or a sharding sees, in which a PRNG key is one element."""
        return self.shape[:-1] if self.prng else self.shape

    def abstract(self) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype that a user sees."""
        if self.prng is None:
            return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak)
        try:
            return jax.ShapeDtypeStruct(self.leaf_shape, jax.random.key_dtype(self.prng))
        except ValueError:
            raise UnsupportedError(f"This JAX has no PRNG {self.prng!r}. Upgrade it.") from None


def signature(array: Any) -> str:
    """Return the dtype and shape of an array or `ShapeDtypeStruct`, as in `float32[768,10]`."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


@dataclass(frozen=True, eq=False)
class SavedWhole:
    """While a template is matched, the data of a saved leaf that stands for a subtree."""

    root: "Child"


@dataclass(frozen=True, slots=True)
class Value:
    """A leaf that is no array, in the form that `encode_value` gives."""

    data: Any

    @property
    def is_function(self) -> bool:
        """Whether only a template can supply it."""
        return type(self.data) is list and self.data[:1] == ["function"]

    @property
    def is_whole(self) -> bool:
        """Whether it stands for a subtree."""
        return type(self.data) is SavedWhole


NodeKind = Literal[
    "none", "dict", "list", "tuple", "OrderedDict", "defaultdict", "namedtuple",
    "custom", "nnx", "registered", "per_process",
]  # fmt: skip


Names = tuple[str | None, ...]


class Attributes(NamedTuple):
    """In a node without keys, the attribute that holds each part, or None if that is not known."""

    children: Names
    static: Names
    """One for each item, if the static data is a tuple or a list."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A container. A child is a node, a value, or the number of an array."""

    kind: NodeKind
    keys: Sequence[Hashable]
    children: list["Child"]
    name: str = ""
    """The class, as `module:name`."""
    static: bytes | None = None
    """The packed static data. None when only a template can supply it."""
    live: Any = None
    """The object that this node describes, when it is at hand."""
    identity: int | None = None
    """For an NNX Variable or module, a number that is the same at each of its paths."""
    settings: bytes | None = None
    """The plain part of its static data, packed, to be compared with a template's."""
    attributes: Attributes | None = None
    """What tells its children apart where its keys only number them."""


Child: TypeAlias = Node | Value | int


@dataclass(frozen=True, eq=False)
class Outline:
    """A tree, and the arrays that its leaves refer to. A tied array is listed once."""

    root: Child
    arrays: Sequence[ArraySpec]

    @property
    def nbytes(self) -> int:
        """The size of all array data."""
        return sum(spec.nbytes for spec in self.arrays)

    def array_paths(self) -> dict[int, KeyPath]:
        """Return the first path of each array."""
        return {leaf: path for path, leaf in reversed(leaves(self.root)) if type(leaf) is int}


def walk(root: Child) -> Iterator[tuple[KeyPath, Child]]:
    """Yield every node and leaf with its path, parents first."""
    yield (), root
    stack = [((), zip(root.keys, root.children, strict=True))] if type(root) is Node else []
    while stack:
        prefix, items = stack[-1]
        for key, child in items:
            path: Any = (*prefix, key)
            yield path, child
            if type(child) is Node:
                stack.append((path, zip(child.keys, child.children, strict=True)))
                break
        else:
            stack.pop()


def leaves(root: Child) -> list[tuple[KeyPath, Value | int]]:
    """Return the leaves with their paths, in order."""
    return [(path, child) for path, child in walk(root) if not isinstance(child, Node)]


def fold(
    root: Child, on_leaf: Callable[[Any], Any], on_node: Callable[[Node, list[Any]], Any]
) -> Any:
    """Combine a tree from the leaves up, in the order of `leaves`, at any depth."""
    if type(root) is not Node:
        return on_leaf(root)
    stack: list[tuple[Node, Iterator[Child], list[Any]]] = [(root, iter(root.children), [])]
    while True:
        node, children, results = stack[-1]
        for child in children:
            if type(child) is Node:
                stack.append((child, iter(child.children), []))
                break
            results.append(on_leaf(child))
        else:
            stack.pop()
            result = on_node(node, results)
            if not stack:
                return result
            stack[-1][2].append(result)


def with_children(node: Node, children: list[Child], keep_object: bool = True) -> Node:
    """Return a node like this one with other children under the same keys."""
    live = node.live if keep_object else None
    traits = node.identity, node.settings, node.attributes
    return Node(node.kind, node.keys, children, node.name, node.static, live, *traits)


def without_objects(node: Node, children: list[Child]) -> Node:
    """Return a node that no longer keeps the user's object, and so its arrays, alive."""
    return with_children(node, children, keep_object=False)
