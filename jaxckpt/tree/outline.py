"""A pytree without its array data: the one description that every format shares.

An outline is a tree and a list of `ArraySpec`s. Each place in the tree holds a `Child`, which is
one of three things:

- a `Node`, for a container such as a dict, a list or a registered class;
- a `Value`, for a leaf that is no array, such as a step count or a string;
- an `int`, for an array. This "number" of the array is its position in the list of specs.

An array that stands at several paths is "tied", and has the same number at each. A "template" is
the pytree that a caller passes as `like`, to say what form a restored tree should have.

A "region" is a box inside an array, given as a start and a stop on each axis: `x[0:4, 2:6]` is
`((0, 4), (2, 6))`. Shards, and the parts of an array that are read or written at once, are all
regions. A `Grid` cuts a whole array into regions, which are called its "cells".

The functions that traverse a tree keep a stack of their own, so that a deep tree does not meet
Python's limit on recursion.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.paths import KeyPath

Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""

_PAGE_BYTES = 4096


# --- Arrays ---


ArrayKind = Literal["jax", "numpy", "scalar", "any"]
"""The type that an array had when it was saved.

"scalar" is a NumPy scalar, and "any" comes from a format that does not record the type.
"""
AxisSpec = tuple[str, ...] | str | None
"""One entry of a `PartitionSpec`: the mesh axes over which one axis of an array is split."""


@dataclass(frozen=True)
class MeshLayout:
    """A device mesh as plain data, so that it can be stored, and built again in another job.

    Attributes:
        names: The name of each axis.
        shape: The number of devices along each axis.
        types: The name of each axis's `AxisType`.
    """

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
    """An array as it is stored, without its data.

    Attributes:
        shape: Its shape. For a typed PRNG key, this is the shape of `jax.random.key_data(key)`.
        dtype: Its dtype. For a typed PRNG key, this too is that of the key's data.
        kind: Whether it was a JAX array, a NumPy array or a NumPy scalar.
        weak: Whether it was weakly typed, as `jnp.asarray(1.0)` is.
        prng: For a typed PRNG key, the name of its generator.
        layout: The devices that it was committed to, if that is known.
    """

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


# --- Trees ---


@dataclass(frozen=True, eq=False)
class SavedWhole:
    """A saved subtree that is restored as one unit, into an `Opaque` or a `Stateful`.

    While a template is matched, `Value(SavedWhole(root))` takes the subtree's place, so that it
    counts as a single leaf. It is never stored.
    """

    root: "Child"


@dataclass(frozen=True, slots=True)
class Value:
    """A leaf that is no array, in the form that `encode_value` gives."""

    data: Any

    @property
    def is_function(self) -> bool:
        """Whether it is a function. Only the name is stored, so a template must supply the code."""
        return type(self.data) is list and self.data[:1] == ["function"]

    @property
    def is_whole(self) -> bool:
        """Whether it stands for a whole subtree, as `SavedWhole` explains."""
        return type(self.data) is SavedWhole


NodeKind = Literal[
    "none", "dict", "list", "tuple", "OrderedDict", "defaultdict", "namedtuple",
    "custom", "nnx", "registered", "per_process",
]  # fmt: skip
"""The type of a container. Most are named after a Python type, and the others are:

- "none": `None`, which JAX treats as a container without children;
- "custom": an instance of a class that is registered with JAX, an NNX Variable included;
- "nnx": an NNX module that is not inside another;
- "registered": an object that is stored as one child, `value`, such as an `Opaque`, or an instance
  of a type given to `jaxckpt.register`;
- "per_process": a `PerProcess`.
"""
Names = tuple[str | None, ...]
"""A name of an attribute for each position, or None where it is not known."""


class Attributes(NamedTuple):
    """The attributes in which an object keeps its children and its static data.

    They are recorded for a class that gives JAX no keys for its children, in case the class lists
    them in another order when it is restored.
    """

    children: Names
    static: Names
    """One for each item, if the static data is a tuple or a list."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A container. A child is a node, a value, or the number of an array."""

    kind: NodeKind
    keys: Sequence[Hashable]
    """The key of each child: a dict key, an index, or the name of a field."""
    children: list["Child"]
    name: str = ""
    """The class, as `module:name`. It is empty for Python's own containers."""
    static: bytes | None = None
    """The class's static (auxiliary) data as MessagePack. None if there is none to be stored."""
    live: Any = None
    """The Python object that this node describes. None if the node was read from a file."""
    identity: int | None = None
    """For an NNX Variable or module, a number that is the same at each of its paths."""
    settings: bytes | None = None
    """The numbers and text in its static data as MessagePack, to be compared with a template's."""
    attributes: Attributes | None = None
    """The attributes that hold its children, if its keys are only their positions."""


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
        # In reverse order, the first path of a tied array is written last, and so is kept.
        return {leaf: path for path, leaf in reversed(leaves(self.root)) if type(leaf) is int}


# --- Traversing a tree ---


def walk(root: Child) -> Iterator[tuple[KeyPath, Child]]:
    """Yield every node and leaf with its path, parents first."""
    yield (), root
    if type(root) is not Node:
        return
    stack = [((), zip(root.keys, root.children, strict=True))]
    while stack:
        prefix, items = stack[-1]
        for key, child in items:
            path: Any = (*prefix, key)
            yield path, child
            if type(child) is Node:
                # Go down first. `items` is an iterator, so this loop later resumes where it was.
                stack.append((path, zip(child.keys, child.children, strict=True)))
                break
        else:
            stack.pop()


def leaves(root: Child) -> list[tuple[KeyPath, Value | int]]:
    """Return the leaves with their paths, in order."""
    return [(path, child) for path, child in walk(root) if not isinstance(child, Node)]


def has_node(root: Child, kind: NodeKind) -> bool:
    """Tell whether a tree has a node of some kind."""
    pending = [root]
    while pending:
        child = pending.pop()
        if type(child) is Node:
            if child.kind == kind:
                return True
            pending += child.children
    return False


def fold(
    root: Child, on_leaf: Callable[[Any], Any], on_node: Callable[[Node, list[Any]], Any]
) -> Any:
    """Combine a tree into one result, from the leaves up.

    Args:
        root: The tree.
        on_leaf: Returns the result for a leaf. It is called in the order of `leaves(root)`.
        on_node: Returns the result for a node, given the node and its children's results.
    """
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
            _, _, parent_results = stack[-1]
            parent_results.append(result)


def with_children(node: Node, children: list[Child], keep_object: bool = True) -> Node:
    """Return a node like this one with other children under the same keys."""
    # `dataclasses.replace` would be much slower, and this runs for every node of a tree.
    return Node(
        node.kind,
        node.keys,
        children,
        name=node.name,
        static=node.static,
        live=node.live if keep_object else None,
        identity=node.identity,
        settings=node.settings,
        attributes=node.attributes,
    )


def without_objects(node: Node, children: list[Child]) -> Node:
    """Like `with_children`, but drop `live`, which would keep the user's arrays in memory."""
    return with_children(node, children, keep_object=False)


# --- Regions and grids ---


def whole(shape: Shape) -> Region:
    """Return the region that covers a shape."""
    return tuple((0, length) for length in shape)


def from_slices(index: tuple[slice, ...], shape: Shape) -> Region:
    """Return the region of a shard's index. Axes that the index leaves out are whole."""
    given = tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=False))
    return given + whole(shape[len(given) :])


def extent(region: Region) -> Shape:
    """Return the shape of a region."""
    return tuple(stop - start for start, stop in region)


def overlap(a: Region, b: Region) -> Region | None:
    """Return what two regions share, or None."""
    shared = tuple(
        (max(a_start, b_start), min(a_stop, b_stop))
        for (a_start, a_stop), (b_start, b_stop) in zip(a, b, strict=True)
    )
    return shared if all(start < stop for start, stop in shared) else None


def relative(region: Region, outer: Region) -> Region:
    """Return a region in coordinates that start at the first corner of `outer`."""
    return tuple(
        (start - origin, stop - origin)
        for (start, stop), (origin, _) in zip(region, outer, strict=True)
    )


def slices(region: Region, outer: Region | None = None) -> tuple[Any, ...]:
    """Return the index that selects a region, in an array that holds only the region `outer`."""
    inner = region if outer is None else relative(region, outer)
    # The ellipsis makes NumPy return a view of a 0-d array too, and not a scalar.
    return (*itertools.starmap(slice, inner), ...)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Yield, in order, the few regions that hold the elements `array.ravel()[start:stop]`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        corner = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        # The largest box lies along the outermost axis of which a whole row starts here and fits.
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and start + stride <= stop
        )
        rows = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        outer_axes = tuple((index, index + 1) for index in corner[:axis])
        yield (*outer_axes, (corner[axis], corner[axis] + rows), *whole(shape[axis + 1 :]))
        start += rows * strides[axis]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _rows_per_slab(length: int, row_bytes: int, limit: int) -> int:
    """Return how many rows go into each cell, to cut an axis evenly into cells within `limit`."""
    most_rows = max(1, limit // row_bytes)
    slab_count = _divide_rounding_up(length, most_rows)
    rows = _divide_rounding_up(length, slab_count)
    # A multiple of this many rows ends at the end of a page. Rounding to one is worth it only if
    # that changes the size of a cell by an eighth at most.
    unit = _PAGE_BYTES // math.gcd(row_bytes, _PAGE_BYTES)
    if 8 * unit <= rows:
        return min(_divide_rounding_up(rows, unit), most_rows // unit) * unit
    return rows


@dataclass(frozen=True)
class Grid:
    """A division of an array into cells, which are numbered in C order.

    Attributes:
        cuts: For each axis, the boundaries of the cells, from 0 to the length of the axis.
    """

    cuts: tuple[tuple[int, ...], ...]

    @classmethod
    def of_slabs(cls, shape: Shape, itemsize: int, limit: int) -> "Grid":
        """Cut an array into contiguous cells of similar size, none above `limit` bytes.

        A cell is a whole number of memory pages where it can be, which suits direct I/O.
        """
        cuts: list[tuple[int, ...]] = [(0, length) for length in shape]
        if math.prod(shape) * itemsize <= limit:
            return cls(tuple(cuts))
        for axis, length in enumerate(shape):
            row_bytes = math.prod(shape[axis + 1 :]) * itemsize
            rows = _rows_per_slab(length, row_bytes, limit)
            cuts[axis] = (*range(0, length, rows), length)
            # The next axis is cut too only if a single row of this one is above the limit.
            if row_bytes <= limit:
                break
        return cls(tuple(cuts))

    def tiled(self, shape: Shape) -> "Grid":
        """Repeat this grid until it covers `shape`."""
        tiled_cuts = []
        for cuts, length in zip(self.cuts, shape, strict=True):
            tile_starts = range(0, length, cuts[-1])
            cell_starts = [start + cut for start in tile_starts for cut in cuts[:-1]]
            tiled_cuts.append((*cell_starts, length))
        return Grid(tuple(tiled_cuts))

    @cached_property
    def counts(self) -> Shape:
        """The number of cells along each axis."""
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Region]:
        return itertools.product(*map(itertools.pairwise, self.cuts))

    def region(self, cell: int) -> Region:
        """Return the region of one cell."""
        spans = []
        for cuts in reversed(self.cuts):
            cell, index = divmod(cell, len(cuts) - 1)
            spans.append((cuts[index], cuts[index + 1]))
        return tuple(reversed(spans))

    def volumes(self) -> np.ndarray:
        """Return the number of elements in each cell."""
        # Most grids have a single cell, and for those the NumPy calls below are needlessly slow.
        if all(len(cuts) == 2 for cuts in self.cuts):
            return np.array([math.prod(cuts[1] - cuts[0] for cuts in self.cuts)], np.int64)
        volumes = np.ones(1, np.int64)
        for cuts in self.cuts:
            volumes = np.outer(volumes, np.diff(cuts)).ravel()
        return volumes

    def touching(self, region: Region) -> list[int]:
        """Return the cells that overlap a region."""
        cells = [0]
        for cuts, (start, stop) in zip(self.cuts, region, strict=True):
            indices = range(bisect_right(cuts, start) - 1, bisect_left(cuts, stop))
            cells = [cell * (len(cuts) - 1) + index for cell in cells for index in indices]
        return cells


def slabs_of(region: Region, itemsize: int, limit: int) -> Iterator[Region]:
    """Cut a region as `Grid.of_slabs` cuts a whole array."""
    for cell in Grid.of_slabs(extent(region), itemsize, limit):
        yield tuple(
            (corner + start, corner + stop)
            for (corner, _), (start, stop) in zip(region, cell, strict=True)
        )
