"""The source behind every other library's format: a tree whose arrays are read when asked for."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxckpt import context, limits
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.sources.base import STREAM_BYTES, Damage, Request, Source, batches, size_of
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.buffers import aligned
from jaxckpt.text import printable
from jaxckpt.threads import cores, run_all
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.foreign import Foreign, SecondTree, retold
from jaxckpt.tree.outline import (
    ArrayKind,
    ArraySpec,
    Outline,
    Value,
    fold,
    leaves,
    with_children,
    without_objects,
)
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.regions import Grid, Region, Shape, extent, overlap, slices, whole
from jaxckpt.tree.wanted import Choices

_SMALL_ARRAYS = 256 << 10
_JOB_BYTES = 4 << 20
_WORKERS = 8
_GIVING = threading.Lock()


@dataclass(frozen=True, eq=False)
class Lazy:
    """An array that is still in its file. `read` returns a new array for a region, or for None."""

    spec: ArraySpec
    read: Callable[[Region | None], np.ndarray]
    problem: str | None = None
    """Why it cannot be read, if it cannot."""
    memory: Hashable = None
    """Where it lies, if it is in memory already."""

    @property
    def identity(self) -> Hashable:
        """What is the same for one array in two readings of its file."""
        return self.read if self.memory is None else self.memory


class TreeSource(Source):
    """A pytree of `Lazy` arrays and plain values. One object at two paths is one tied array.

    A NumPy array may stand in it too, and its memory is given away to the first who reads it.

    Attributes:
        arrays: Each array of the outline.
        stored: The size on disk, which bounds how much may be read. None sets no bound.
        resources: What is closed with the source.
        files: The files that it holds open.
        before_reading: What is called before any array is read.
        retelling: What `retell` does.
        second_tree: Returns what `retell` gives, for a conversion to store.
        exported_from: How the file fitted templates from which jaxckpt has converted this one.
        spare: The arrays that a template may pass over, and `Value` if it may every Python value.
        claimed_ties: For an array that stands at several paths, what the file has at the others.
    """

    def __init__(
        self,
        format: str,
        location: object,
        tree: Any,
        *,
        stored: int | None,
        metadata: Any = None,
        separator: str | None = None,
        has_checksums: bool = False,
    ) -> None:
        self.format, self.locations, self.stored = format, [str(location)], stored
        self.separator, self.has_checksums = separator, has_checksums
        self.metadata = {} if metadata is None else metadata
        self.resources, self.files = contextlib.ExitStack(), list[FileReader]()
        self.left_out: list[Omission] = []
        self.before_reading: list[Callable[[], None]] = []
        self.retelling: Callable[[Any, Choices], bool] = lambda *_: False
        self.second_tree: Callable[[], SecondTree | None] = lambda: None
        self.exported_from: Foreign | None = None
        self.spare: set[Lazy | type[Value]] = set()
        self.claimed_ties: dict[int, dict[KeyPath, Lazy]] = {}
        self.set_tree(tree)

    @staticmethod
    def holding(file: FileReader, open_file: Callable[[FileReader], "TreeSource"]) -> "TreeSource":
        """Return the source of a file, which it will close. A failure closes the file at once."""
        with contextlib.ExitStack() as stack:
            source = open_file(stack.enter_context(file))
            stack.callback(source.resources.pop_all().close)
            source.resources = stack.pop_all()
        source.files.append(file)
        return source

    def set_tree(self, tree: Any) -> None:
        """Take a tree as the content."""
        kinds = Lazy, np.ndarray, np.generic
        found = describe(tree, is_array=lambda leaf: isinstance(leaf, kinds))
        self.arrays = [one if type(one) is Lazy else given_away(one) for one in found.arrays]
        self.outline = Outline(found.root, [array.spec for array in self.arrays])
        self._touched: set[int] = set()
        self._expanded = 0

    def retell(self, like: Any, choices: Choices) -> bool:
        if self.exported_from is None:
            with parsing(self.locations[0]):
                return not self.records_ties and self.retelling(like, choices)
        root = retold(self.exported_from, self.outline.root, like, choices)
        if root is not None:
            self.outline = Outline(root, self.outline.arrays)
            spare = self.exported_from.second.spare_arrays if self.exported_from.second else ()
            self.spare = {self.arrays[number] for number in spare}
        return root is not None

    def foreign(self) -> Foreign:
        if self.exported_from is not None:
            return dataclasses.replace(self.exported_from, separator=self.separator)
        second = None
        # A second tree that is past a limit, or cannot be stored, must not stop a conversion.
        with contextlib.suppress(CheckpointError), parsing(self.locations[0]):
            second = None if self.records_ties else self.second_tree()
        return Foreign(self.separator, self.is_nameless, second)

    def as_second_tree(self, tree: Any, spare: Container[Lazy | type[Value]] = ()) -> SecondTree:
        """Describe another tree of the same file by the numbers of this source's arrays.

        Of the arrays that this source lacks, the smallest are read, as far as there is room.
        """
        found = describe(tree, is_array=lambda leaf: isinstance(leaf, Lazy | np.ndarray))
        arrays = [one if type(one) is Lazy else given_away(one) for one in found.arrays]
        numbers = {array.identity: number for number, array in enumerate(self.arrays)}
        small: list[Any] = []
        room = _SMALL_ARRAYS
        for array in sorted(arrays, key=lambda one: one.spec.nbytes):
            if array.identity in numbers:
                continue
            numbers[array.identity] = len(self.arrays) + len(small)
            room -= array.spec.nbytes
            if array.problem or room < 0:
                small.append(None)
            else:
                values = array.read(None)
                small.append(values[()] if array.spec.kind == "scalar" else values)
        places = [numbers[array.identity] for array in arrays]
        spare_arrays = frozenset(numbers[array.identity] for array in arrays if array in spare)
        root = fold(found.root, lambda n: places[n] if type(n) is int else n, without_objects)
        return SecondTree(root, small, spare_arrays, Value in spare)

    def is_spare(self, leaf: Value | int) -> bool:
        return (Value if isinstance(leaf, Value) else self.arrays[leaf]) in self.spare

    def untie_changed(self, arrays: Iterable[int]) -> bool:
        moved: dict[KeyPath, int] = {}
        for array in arrays if self.claimed_ties else ():
            for path, copy in self.claimed_ties.pop(array, {}).items():
                pair = TreeSource("", self.locations[0], [self.arrays[array], copy], stored=None)
                self._expect_bulk()
                if not pair.same_values(0, 1):
                    moved[path] = len(self.arrays)
                    self.arrays.append(copy)
        if moved:
            found = (moved.get(path, leaf) for path, leaf in leaves(self.outline.root))
            root = fold(self.outline.root, lambda _: next(found), with_children)
            self.outline = Outline(root, [array.spec for array in self.arrays])
        return bool(moved)

    def _expect_bulk(self) -> None:
        for file in self.files:
            file.expect_bulk()
        with parsing(self.locations[0]):
            for call in self.before_reading:
                call()

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        specs = self.outline.arrays
        positions: dict[int, list[int]] = {}
        for position, (array, _) in enumerate(requests):
            positions.setdefault(array, []).append(position)
        self._charge(positions)
        self._expect_bulk()
        results: list[Any] = [None] * len(requests)

        def size(array: int) -> int:
            return sum(size_of(specs[array], requests[p][1]) for p in positions[array])

        def read_arrays(arrays: list[int]) -> None:
            for array in arrays:
                regions = [requests[position][1] for position in positions[array]]
                found = self._read_array(array, regions)
                for position, values in zip(positions[array], found, strict=True):
                    results[position] = values
                context.count_read(size(array))

        workers = min(_WORKERS, cores())
        if self.files and self.files[0].folder.path is None:
            # A large array is read by many requests at once, and may need a slab of scratch.
            largest = min(STREAM_BYTES, max([_JOB_BYTES, *map(size, positions)]))
            workers = min(self.files[0].folder.readers, _WORKERS * STREAM_BYTES // largest)
        run_all(read_arrays, list(batches(positions, size, _JOB_BYTES)), workers)
        for file in self.files:
            file.check_unchanged()
        return results

    def _read_array(self, array: int, regions: list[Region | None]) -> list[np.ndarray]:
        try:
            with parsing(self.locations[0]):
                return _read_regions(self.arrays[array], regions)
        except _UnreadableError as problem:
            path, cure = self.outline.array_paths()[array], "Convert the others, and use that copy."
            text = printable(f"{label(path)} in {self.locations[0]} {problem}. {cure}")
            raise UnsupportedError(text, leaves=(format_path(path),)) from None

    def check(self) -> list[Damage]:
        """An array that cannot be read is refused last, so that it hides no damage of another."""
        found: list[Damage] = []
        refusals: list[UnsupportedError] = []
        for array, path in sorted(self.outline.array_paths().items()):
            try:
                for _ in self.stream(array):
                    pass
            except CorruptError as error:
                found.append(Damage(path, "", str(error)))
            except UnsupportedError as error:
                if self.arrays[array].problem is None:
                    raise
                refusals.append(error)
        if refusals and not found:
            raise refusals[0]
        return found

    def unreadable(self) -> dict[int, str]:
        numbered = enumerate(self.arrays)
        return {n: f"in {self.locations[0]} {one.problem}" for n, one in numbered if one.problem}

    def _charge(self, arrays: dict[int, Any]) -> None:
        """Refuse to read far more than is stored. A file can still be listed, and read in part."""
        new = [array for array in arrays if array not in self._touched]
        expanded = self._expanded + sum(self.outline.arrays[array].nbytes for array in new)
        if self.stored is not None:
            limits.check_expansion(expanded, self.stored, printable(self.locations[0]))
        self._expanded = expanded
        self._touched.update(new)

    def close(self) -> None:
        self.resources.close()


def _read_regions(array: Lazy, regions: list[Region | None]) -> list[np.ndarray]:
    """Read the shards of one array. Those that stand side by side are read in one pass."""
    if len(regions) == 1:
        return [array.read(regions[0])]
    spec = array.spec
    parts = [whole(spec.shape) if region is None else region for region in regions]
    box = tuple(
        (min(a for a, _ in spans), max(b for _, b in spans)) for spans in zip(*parts, strict=True)
    )
    has_holes = sum(math.prod(extent(part)) for part in parts) < math.prod(extent(box))
    if has_holes or not spec.nbytes or all(part[1:] == box[1:] for part in parts):
        return [array.read(region) for region in regions]
    results = [new_array(extent(part), spec.dtype) for part in parts]
    for cell in Grid.of_slabs(extent(box), spec.dtype.itemsize, STREAM_BYTES):
        slab = tuple((a + base, b + base) for (a, b), (base, _) in zip(cell, box, strict=True))
        values = array.read(slab)
        for part, result in zip(parts, results, strict=True):
            if (shared := overlap(part, slab)) is not None:
                result[slices(shared, part)] = values[slices(shared, slab)]
    return results


def given_away(array: np.ndarray | np.generic) -> Lazy:
    """Return an array that gives out its own memory, unless that is scattered or has been given."""
    given: list[Region] = []

    def read(region: Region | None) -> np.ndarray:
        values = np.asarray(array) if region is None else np.asarray(array)[slices(region)]
        wanted = whole(array.shape) if region is None else region
        with _GIVING:
            is_free = all(overlap(wanted, earlier) is None for earlier in given)
            if is_free and (region is None or values.flags.c_contiguous):
                given.append(wanted)
                return values
        return np.array(values)

    kind: ArrayKind = "scalar" if isinstance(array, np.generic) else "any"
    memory = None
    if isinstance(array, np.ndarray):
        memory = array.ctypes.data, array.shape, array.strides, array.dtype
    return Lazy(ArraySpec(array.shape, array.dtype, kind), read, memory=memory)


def in_memory(values: np.ndarray, kind: ArrayKind = "any") -> Lazy:
    """Return an array that has been read already, and whose memory may be another's too."""
    return Lazy(
        ArraySpec(values.shape, values.dtype, kind),
        lambda region: values[slices(region or ())].copy(),
    )


class _UnreadableError(Exception):
    """Says what is wrong with a leaf, which does not know its own path."""


def unreadable(problem: str, spec: ArraySpec | None = None) -> Lazy:
    """Return a leaf that refuses to be read, so that the rest of its file still can be."""

    def refuse(_: Region | None) -> NoReturn:
        raise _UnreadableError(problem)

    return Lazy(spec or ArraySpec((), np.dtype("V1")), refuse, problem)


def new_array(shape: Shape, dtype: DType) -> np.ndarray:
    """Return an empty array that the CPU backend can adopt without a copy."""
    return np.ndarray(shape, dtype, aligned(math.prod(shape) * dtype.itemsize, 64))
