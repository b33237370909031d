"""The source behind every other library's format: a tree whose arrays are read when asked for."""

import contextlib
import dataclasses
import errno
import math
import threading
import weakref
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.runtime import context
from jaxckpt.runtime.threads import cores, run_all
from jaxckpt.sources.base import STREAM_BYTES, Facts, Request, Source, batches, size_of
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader, changed
from jaxckpt.stores.buffers import aligned
from jaxckpt.stores.watch import Watch
from jaxckpt.text import printable
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.foreign import Foreign, SecondTree, second_root
from jaxckpt.tree.outline import (
    ArrayKind,
    ArraySpec,
    Child,
    Outline,
    Region,
    Shape,
    Value,
    extent,
    fold,
    leaves,
    overlap,
    slabs_of,
    slices,
    whole,
    with_children,
    without_objects,
)
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.wanted import TreeChanges

_SMALL_ARRAYS = 256 << 10
"""How many bytes of arrays a conversion keeps for a second tree, outside the tree that it lists."""
_JOB_BYTES = 4 << 20
_WORKERS = 8


@dataclass(frozen=True, eq=False)
class Lazy:
    """An array that is still in its file.

    Attributes:
        spec: Its shape and dtype.
        read: Returns a region of it, or for None all of it. The result is new memory, or read-only.
        problem: Why it cannot be read, if it cannot.
    """

    spec: ArraySpec
    read: Callable[[Region | None], np.ndarray]
    problem: str | None = None

    @property
    def identity(self) -> Hashable:
        """What is the same for one array in two readings of its file."""
        return self.read.address if isinstance(self.read, _Held) else self.read


Spare = Collection[Lazy | type[Value]]
"""The arrays that a template may lack. With `Value` among them, it may lack any Python value."""


class SecondReading(NamedTuple):
    """Another way to read a file, for when its usual tree does not fit.

    Attributes:
        open: Given the usual source, a template or None, and the call's changes, returns the source
            to try, or None if there is none for them. See `TreeSource.with_tree`.
        describe: Given the usual source, returns the other tree in the form that a conversion
            stores, or None if there is nothing to store. See `TreeSource.as_second_tree`.
    """

    open: Callable[["TreeSource", Any, TreeChanges], "TreeSource | None"]
    describe: Callable[["TreeSource"], SecondTree | None] = lambda _: None


class TreeSource(Source):
    """A pytree of `Lazy` arrays, NumPy arrays and plain values.

    One object at two paths is one tied array.

    Args:
        format: The format's name, for people.
        location: The file or folder, for messages.
        tree: The content.
        stored: The size on disk, which bounds how much one call may read. None sets no bound.
        second: The file's second reading, if it has one.
        before_reading: What to call before any array is read, such as a check of a whole member.
        watch: What notices a change to the files that it reads and does not hold open.
        **facts: Any other fields of `Facts`, such as `metadata`, `separator` and `left_out`.

    Attributes:
        arrays: Each array of the outline.
        files: The files that it holds open.
    """

    def __init__(
        self,
        format: str,
        location: object,
        tree: Any,
        *,
        stored: int | None,
        second: SecondReading | None = None,
        before_reading: Iterable[Callable[[], None]] = (),
        watch: Watch | None = None,
        **facts: Any,
    ) -> None:
        root, self.arrays = _described(tree)
        self.outline = _outline_of(root, self.arrays)
        self.facts = Facts(format=format, locations=[str(location)], **facts)
        self.stored = stored
        self._opening = _Opening()
        self.files: tuple[FileReader, ...] = ()
        self._second = second
        self._before_reading = tuple(before_reading)
        self._watch = watch
        self._close: Callable[[], None] | None = None
        self._spare: Spare = frozenset()
        self._claimed_ties: Mapping[int, Mapping[KeyPath, Lazy]] = MappingProxyType({})
        self._exported_from: Foreign | None = None
        self._handover: _Handover | None = None

    @staticmethod
    def holding(file: FileReader, open_file: Callable[[FileReader], "TreeSource"]) -> "TreeSource":
        """Return the source of a file, which it will close. A failure closes the file at once."""
        with contextlib.ExitStack() as stack:
            return open_file(stack.enter_context(file)).owning(stack, [file])

    def owning(self, stack: contextlib.ExitStack, files: Iterable[FileReader] = ()) -> Self:
        """Return this source as one that also closes all that is on a stack, which is left empty.

        `files` are the files on that stack from which arrays are read.
        """
        resources = stack.pop_all()
        resources.callback(self.close)
        return self._copy_with(_close=resources.close, files=(*self.files, *files))

    def close(self) -> None:
        if self._close is not None:
            self._close()

    def with_tree(self, tree: Any, spare: Spare = ()) -> Self:
        """Return a source of the same file with another content."""
        root, arrays = _described(tree)
        outline = _outline_of(root, arrays)
        return self._copy_with(outline=outline, arrays=arrays, _spare=frozenset(spare))

    def with_root(self, root: Child, spare: Spare = ()) -> Self:
        """Return a source whose arrays keep their numbers, and stand in another tree."""
        return self._copy_with(outline=Outline(root, self.outline.arrays), _spare=frozenset(spare))

    def as_exported(
        self,
        root: Child,
        arrays: Sequence[Lazy],
        claimed_ties: Mapping[int, Mapping[KeyPath, Lazy]],
        exported_from: Foreign | None,
    ) -> Self:
        """Return the source of the tree that jaxckpt has exported to this file.

        Args:
            root: That tree.
            arrays: Its arrays.
            claimed_ties: For an array that stands at several paths, the file's copy at each path
                but the first.
            exported_from: How the original fitted templates, if this file is a conversion.
        """
        return self._copy_with(
            outline=_outline_of(root, arrays),
            arrays=tuple(arrays),
            _second=None,
            _claimed_ties=MappingProxyType(dict(claimed_ties)),
            _exported_from=exported_from,
        )

    def second_reading(self, like: Any, changes: TreeChanges) -> Source | None:
        reading: TreeSource | None = None
        if self._exported_from is not None:
            reading = self._second_reading_of_original(self._exported_from, like, changes)
        elif self._second is not None:
            with parsing(self.facts.locations[0]):
                reading = self._second.open(self, like, changes)
        return None if reading is None else reading._copy_with(_close=None)

    def _second_reading_of_original(
        self, original: Foreign, like: Any, changes: TreeChanges
    ) -> Self | None:
        root = second_root(original, self.outline.root, like, changes)
        if root is None:
            return None
        spare = original.second.spare_arrays if original.second else ()
        return self.with_root(root, [self.arrays[number] for number in spare])

    def foreign(self) -> Foreign:
        if self._exported_from is not None:
            return dataclasses.replace(self._exported_from, separator=self.facts.separator)
        second = None
        if self._second is not None:
            # A second tree that is past a limit, or cannot be stored, must not stop a conversion.
            with contextlib.suppress(CheckpointError), parsing(self.facts.locations[0]):
                second = self._second.describe(self)
        return Foreign(self.facts.separator, self.facts.is_nameless, second)

    def as_second_tree(self, tree: Any, spare: Spare = ()) -> SecondTree:
        """Describe another tree of the same file by the numbers of this source's arrays.

        Of the arrays that this source lacks, the smallest are read, as far as there is room.
        """
        description = describe(tree, is_array=lambda leaf: isinstance(leaf, Lazy | np.ndarray))
        arrays = _as_lazy(description.arrays)
        numbers = {array.identity: number for number, array in enumerate(self.arrays)}
        small: list[Any] = []
        room = _SMALL_ARRAYS
        for array in sorted(arrays, key=lambda array: array.spec.nbytes):
            if array.identity in numbers:
                continue
            numbers[array.identity] = len(self.arrays) + len(small)
            room -= array.spec.nbytes
            if array.problem or room < 0:
                small.append(None)
            elif array.spec.kind == "scalar":
                small.append(array.read(None)[()])
            else:
                small.append(array.read(None))
        new_numbers = [numbers[array.identity] for array in arrays]
        spare_arrays = frozenset(numbers[array.identity] for array in arrays if array in spare)

        def renumbered(leaf: Value | int) -> Value | int:
            return new_numbers[leaf] if type(leaf) is int else leaf

        root = fold(description.root, renumbered, without_objects)
        return SecondTree(root, small, spare_arrays, Value in spare)

    def is_spare(self, leaf: Value | int) -> bool:
        if isinstance(leaf, Value):
            return Value in self._spare
        return self.arrays[leaf] in self._spare

    def with_ties_checked(self, arrays: Iterable[int] | None = None) -> Source:
        if not self._claimed_ties:
            return self
        unchecked = dict(self._claimed_ties)
        all_arrays = list(self.arrays)
        untied: dict[KeyPath, int] = {}
        for array in range(len(self.arrays)) if arrays is None else arrays:
            for path, copy in unchecked.pop(array, {}).items():
                if not self._are_equal(self.arrays[array], copy):
                    untied[path] = len(all_arrays)
                    all_arrays.append(copy)
        if not untied:
            return self
        new_leaves = (untied.get(path, leaf) for path, leaf in leaves(self.outline.root))
        root = fold(self.outline.root, lambda _: next(new_leaves), with_children)
        return self._copy_with(
            outline=_outline_of(root, all_arrays),
            arrays=tuple(all_arrays),
            _claimed_ties=MappingProxyType(unchecked),
            _close=None,
        )

    def _are_equal(self, first: Lazy, second: Lazy) -> bool:
        pair = TreeSource("", self.facts.locations[0], [first, second], stored=None)
        with self._reading():
            return pair.same_values(0, 1)

    def for_last_use(self) -> Source:
        return self._copy_with(_handover=_Handover())

    def for_long_use(self) -> Source:
        with self._noticing_changes():
            for file in self.files:
                file.expect_long_use()
            if self._watch is not None:  # The tree's Python values have been read already.
                self._watch.check_all()
        return self

    def unreadable(self) -> dict[int, str]:
        return {
            number: f"in {self.facts.locations[0]} {array.problem}"
            for number, array in enumerate(self.arrays)
            if array.problem
        }

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        specs = self.outline.arrays
        positions: dict[int, list[int]] = {}
        sizes: dict[int, int] = {}
        for position, (array, region) in enumerate(requests):
            positions.setdefault(array, []).append(position)
            sizes[array] = sizes.get(array, 0) + size_of(specs[array], region)
        self._check_expansion(positions)
        results: list[Any] = [None] * len(requests)

        def read_arrays(arrays: list[int]) -> None:
            for array in arrays:
                regions = [requests[position][1] for position in positions[array]]
                parts = self._read_array(array, regions)
                for position, values in zip(positions[array], parts, strict=True):
                    results[position] = values
                context.count_read(sizes[array])

        jobs = list(batches(sizes, sizes.__getitem__, _JOB_BYTES))
        with self._reading():
            run_all(read_arrays, jobs, self._workers(max(sizes.values(), default=0)))
        return results

    def _check_expansion(self, arrays: Iterable[int]) -> None:
        """Refuse to read far more than is stored. A file can still be listed, and read in part."""
        if self.stored is not None:
            location = self.facts.locations[0]
            touched = [self.arrays[number] for number in arrays]
            context.tally(_Expansion).add(self._opening, location, touched, self.stored)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Prepare the files for a block that reads arrays, and see that those were the old ones."""
        with self._noticing_changes():
            for file in self.files:
                # HDF5 must not follow the addresses that it remembers into another file's bytes.
                file.check_unchanged()
                file.expect_bulk()
            with parsing(self.facts.locations[0]):
                for call in self._before_reading:
                    call()
            yield

    @contextlib.contextmanager
    def _noticing_changes(self) -> Iterator[None]:
        """Raise `ReplacedError` if what a block has read, or has failed to read, has changed."""
        try:
            try:
                yield
            except (CorruptError, UnsupportedError):
                # Sound bytes of a new checkpoint look like damage, when they are taken for the old.
                self._check_unchanged()
                raise
            self._check_unchanged()
        except OSError as error:
            # Each file was there at the opening. On NFS, one that is replaced becomes stale.
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            raise changed(printable(self.facts.locations[0])) from error

    def _check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
        if self._watch is not None:
            self._watch.check()

    def _workers(self, largest_array: int) -> int:
        """Return how many threads should read at once."""
        if not self.files or self.files[0].folder.path is not None:
            return min(_WORKERS, cores())
        # A remote store wants many requests at once. But each thread may need a slab of scratch
        # memory, so there are fewer where the arrays are large.
        scratch = min(STREAM_BYTES, max(_JOB_BYTES, largest_array))
        return min(self.files[0].folder.readers, _WORKERS * STREAM_BYTES // scratch)

    def _read_array(self, number: int, regions: list[Region | None]) -> list[np.ndarray]:
        array = self.arrays[number]
        location = self.facts.locations[0]
        if isinstance(array.read, _Held):
            if self._handover is not None:
                return self._handover.read(array.read, regions)
            return [array.read(region) for region in regions]
        try:
            with parsing(location):
                return _read_regions(array, regions)
        except _UnreadableError as problem:
            path = self.outline.array_paths()[number]
            text = f"{label(path)} in {location} {problem}. Convert the others, and use that copy."
            raise UnsupportedError(printable(text), leaves=(format_path(path),)) from None


def _described(tree: Any) -> tuple[Child, tuple[Lazy, ...]]:
    """Return the root of a pytree's outline, and its arrays."""
    kinds = Lazy, np.ndarray, np.generic
    description = describe(tree, is_array=lambda leaf: isinstance(leaf, kinds))
    return description.root, _as_lazy(description.arrays)


def _as_lazy(arrays: Iterable[Any]) -> tuple[Lazy, ...]:
    return tuple(array if type(array) is Lazy else held(array) for array in arrays)


def _outline_of(root: Child, arrays: Iterable[Lazy]) -> Outline:
    return Outline(root, tuple(array.spec for array in arrays))


def _read_regions(array: Lazy, regions: list[Region | None]) -> list[np.ndarray]:
    """Read the shards of one array. Those that stand side by side are read in one pass."""
    if len(regions) == 1:
        return [array.read(regions[0])]
    spec = array.spec
    parts = [whole(spec.shape) if region is None else region for region in regions]
    box = _bounding_box(parts)
    has_holes = sum(math.prod(extent(part)) for part in parts) < math.prod(extent(box))
    are_whole_rows = all(part[1:] == box[1:] for part in parts)
    if has_holes or are_whole_rows or not spec.nbytes:
        return [array.read(region) for region in regions]
    results = [new_array(extent(part), spec.dtype) for part in parts]
    for slab in slabs_of(box, spec.dtype.itemsize, STREAM_BYTES):
        values = array.read(slab)
        for part, result in zip(parts, results, strict=True):
            shared = overlap(part, slab)
            if shared is not None:
                result[slices(shared, part)] = values[slices(shared, slab)]
    return results


def _bounding_box(regions: list[Region]) -> Region:
    return tuple(
        (min(start for start, _ in spans), max(stop for _, stop in spans))
        for spans in zip(*regions, strict=True)
    )


class _Opening:
    """Stands for one opening of a file. The sources that are derived from one share it.

    A location would not do: a `diff` may open one file twice, and a pickle may hold many files that
    have no name.
    """


class _Expansion:
    """How many bytes of arrays one call has asked of each open file. An array counts once.

    The count belongs to the call and not to the source, so that what was read from an open source
    before makes no difference to what may be read now. It keeps no closed file's arrays alive.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counted: MutableMapping[_Opening, tuple[set[Lazy], int]] = weakref.WeakKeyDictionary()

    def add(self, opening: _Opening, location: str, arrays: Iterable[Lazy], stored: int) -> None:
        """Count some arrays of a file of `stored` bytes, or raise if they are too much for it."""
        with self._lock:
            counted, nbytes = self._counted.get(opening, (set(), 0))
            new = set(arrays) - counted
            nbytes += sum(array.spec.nbytes for array in new)
            limits.check_expansion(nbytes, stored, printable(location))
            counted.update(new)
            self._counted[opening] = counted, nbytes

    def warnings(self) -> list[str]:
        return []


class _Held:
    """The `read` of an array that a parser has put in memory. It returns read-only views.

    Attributes:
        values: The array itself.
        address: What is equal for two views of just the same memory.
    """

    def __init__(self, array: np.ndarray | np.generic) -> None:
        self.values = values = np.asarray(array)
        self.address: Hashable = values.ctypes.data, values.shape, values.strides, values.dtype

    def __call__(self, region: Region | None) -> np.ndarray:
        view = self.values[... if region is None else slices(region)]
        view.setflags(write=False)
        return view


class _Handover:
    """Gives held arrays to the last user of their source, who would otherwise have to copy them.

    The user may write to an array that has been handed over. So that happens only if nobody has a
    view of it yet, and all later readers get copies.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_handed_over: dict[Hashable, bool] = {}
        """For each array that has been read, by its address."""

    def read(self, array: _Held, regions: list[Region | None]) -> list[np.ndarray]:
        """Return some regions of a held array."""
        with self._lock:
            if regions == [None] and array.address not in self._is_handed_over:
                self._is_handed_over[array.address] = True
                return [array.values]
            must_copy = self._is_handed_over.setdefault(array.address, False)
        views = [array(region) for region in regions]
        return [np.array(view) for view in views] if must_copy else views


def held(array: np.ndarray | np.generic) -> Lazy:
    """Return an array that is in memory, and that nothing but its source will use."""
    kind: ArrayKind = "scalar" if isinstance(array, np.generic) else "any"
    return Lazy(ArraySpec(array.shape, array.dtype, kind), _Held(array))


def in_memory(values: np.ndarray, kind: ArrayKind = "any") -> Lazy:
    """Return an array whose memory may be another's too, so that each read of it is a copy."""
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
