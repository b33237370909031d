"""A source seen through a weight mapping. A region is built from the stored ones that it needs."""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.mapping.copies import Fill, Need, Slab, plan_fills, plan_slabs
from jaxckpt.mapping.planning import Built, MappingPlan, Repeat, plan_mapping
from jaxckpt.mapping.problems import Problem, refuse
from jaxckpt.mapping.via import apply_via
from jaxckpt.runtime.threads import cores, run_all
from jaxckpt.sources.base import STREAM_BYTES, Request, Source, SourceView, batches, size_of
from jaxckpt.sources.lazy import new_array
from jaxckpt.sources.strided import WORTH_SKIPPING
from jaxckpt.sources.transposing import copy_into
from jaxckpt.tree import fitting
from jaxckpt.tree.dtypes import DType, cast, is_floating
from jaxckpt.tree.flat_names import with_either_naming
from jaxckpt.tree.float_casts import counted_cast
from jaxckpt.tree.foreign import Foreign
from jaxckpt.tree.outline import Child, Grid, Outline, Region, Value, extent, whole
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.quantised import Quantisation
from jaxckpt.tree.wanted import Fit, TreeChanges, Wanted

_WORKERS = 8
_JOB_BYTES = 2 << 20
"""What a thread reads from a disk at a time. It is still in the CPU's cache when it is copied."""


class _Target(NamedTuple):
    """Where some stored values go: a view of a result, and the built array that this belongs to."""

    memory: np.ndarray
    array: int


class _Read(NamedTuple):
    """A slab of a stored array, and the targets of that array, to which its copies refer."""

    array: int
    slab: Slab
    targets: list[_Target]


_Needs = dict[int, list[tuple[Need, _Target]]]
"""For each stored array, the parts of it that are needed, and where each goes."""


class MappedSource(SourceView):
    """The tree that a mapping makes. Its arrays are those of the source, and then the built ones.

    An array that the mapping only moves keeps its number, and is read as it is.
    """

    def __init__(self, source: Source, plan: MappingPlan) -> None:
        specs = (*source.outline.arrays, *(built.spec for built in plan.built))
        facts = source.facts.only(
            "format", "locations", "lazily_read", "metadata", "left_out", "identity", "separator"
        )
        super().__init__(source, Outline(plan.root, specs), facts)
        self._plan = plan
        self._first_built = len(source.outline.arrays)
        self._via_paths: Mapping[int, KeyPath] = MappingProxyType({})
        """The leaf of each wanted array that goes through `via`, for messages."""

    def _built(self, array: int) -> Built | None:
        """Return how an array is built, or None for a stored one."""
        if array < self._first_built:
            return None
        return self._plan.built[array - self._first_built]

    def stored_arrays(self, array: int) -> list[int]:
        built = self._built(array)
        if built is None:
            return [array]
        return [stored for stack in built.arrays for stored in stack]

    def quantisation(self) -> Quantisation | None:
        """Return the codes and scales, by the numbers of the stored arrays."""
        by_stored_names = self._source.quantisation()
        if by_stored_names is not None:
            return by_stored_names
        # When a mapping runs backwards, it may be only the new names that show them.
        by_new_names = super().quantisation()
        if by_new_names is None:
            return None
        codes = self._all_stored(by_new_names.codes)
        scales = self._all_stored(by_new_names.scales)
        return Quantisation(by_new_names.scheme, codes, scales)

    def _all_stored(self, arrays: Iterable[int]) -> frozenset[int]:
        return frozenset(stored for array in arrays for stored in self.stored_arrays(array))

    def same_values(self, first: int, second: int) -> bool:
        if max(first, second) < self._first_built:
            return self._source.same_values(first, second)
        return super().same_values(first, second)

    def is_spare(self, leaf: Value | int) -> bool:
        if isinstance(leaf, int) and leaf >= self._first_built:
            return False
        return self._source.is_spare(leaf)

    def unreadable(self) -> dict[int, str]:
        problems = self._source.unreadable()
        if not problems:
            return {}
        return {
            array: problems[stored]
            for array in range(len(self.outline.arrays))
            for stored in self.stored_arrays(array)
            if stored in problems
        }

    def foreign(self) -> Foreign | None:
        return Foreign()  # A second tree of the source has the names from before the mapping.

    def part_bytes(self, array: int) -> int:
        built = self._built(array)
        if built is not None and built.is_transposed:
            # Each part of a transposed matrix lies in all of its stored rows, so few are better.
            return 4 * STREAM_BYTES
        return STREAM_BYTES

    def with_final_dtypes(self, leaves: Sequence[Any]) -> tuple[Self, list[Any]]:
        """Return a source that builds each array with a `via` in the dtype that its leaf wants.

        The result of `via` is then rounded once, and not first to the stored dtype. The leaves of
        the fit are returned too, with the specs that their arrays have in the new source.
        """
        specs = list(self.outline.arrays)
        paths = dict(self._via_paths)
        new_leaves = list(leaves)
        for position, leaf in enumerate(leaves):
            if type(leaf) is not Wanted or type(leaf.array) is not int:
                continue
            built = self._built(leaf.array)
            if built is not None and built.via:
                specs[leaf.array] = dataclasses.replace(built.spec, dtype=leaf.dtype)
                paths[leaf.array] = leaf.path
                new_leaves[position] = leaf._replace(spec=specs[leaf.array])
        outline = Outline(self.outline.root, tuple(specs))
        return self._copy_with(outline=outline, _via_paths=MappingProxyType(paths)), new_leaves

    def check_ties(self, wanted: Sequence[Wanted], changes: TreeChanges) -> None:
        """Refuse what gives one wanted leaf different values, in its final dtype.

        That is two entries that write one name, or the copies that one entry has repeated.
        """
        dtypes = {leaf.array: leaf.dtype for leaf in wanted if type(leaf.array) is int}
        problems = self._problems_of_ties(dtypes, changes)
        # The second array of a tie is in no leaf, but its copies must agree all the same.
        for tie in self._plan.ties:
            if tie.first in dtypes:
                dtypes.setdefault(tie.second, dtypes[tie.first])
        for repeat in self._plan.repeats:
            if repeat.first in dtypes:
                problems += self._problems_of_repeat(repeat, dtypes[repeat.first])
        refuse(problems, len(changes.mapping))

    def _problems_of_ties(self, dtypes: Mapping[int, DType], changes: TreeChanges) -> list[Problem]:
        problems = []
        for tie in self._plan.ties:
            if tie.first not in dtypes:
                continue
            dtype = dtypes[tie.first]
            spec = self.outline.arrays[tie.second]
            is_cast = changes.dtype is not None and is_floating(dtype) and is_floating(spec.dtype)
            if is_cast or spec.dtype == dtype:
                pair, _ = self.with_final_dtypes([Wanted(tie.path, tie.second, spec, dtype, None)])
                if pair._are_equal(tie.first, tie.second, dtype):
                    continue
            first_key, second_key = tie.keys
            problem = (
                f"gives {label(tie.path)} other values than {first_key}. "
                "Make them equal, or give each a name of its own."
            )
            problems.append((second_key, problem))
        return problems

    def _problems_of_repeat(self, repeat: Repeat, dtype: DType) -> list[Problem]:
        spec = self.outline.arrays[repeat.every]
        final, _ = self.with_final_dtypes([Wanted(repeat.path, repeat.every, spec, dtype, None)])
        index = final._first_unequal_copy(repeat.every, dtype)
        if index is None:
            return []
        # A stack may have many leaves, so the message names those that hold the two values.
        built = self._plan.built[repeat.every - self._first_built]
        leaves = []
        for element in (0, *index[1:]), index:
            [fill] = _fills(built, tuple((start, start + 1) for start in element))
            [(member, _)] = fill.members
            leaves.append(repeat.leaves[fill.input][member])
        return [repeat.problem(list(dict.fromkeys(leaves)))]

    def _first_unequal_copy(self, array: int, dtype: DType) -> tuple[int, ...] | None:
        """Return the index of a value whose bits in a dtype differ from those in row 0, if any."""
        spec = self.outline.arrays[array]
        if not spec.nbytes:
            return None
        copies = spec.shape[0]
        itemsize = max(dtype.itemsize, spec.dtype.itemsize)
        # All copies of a region are read together, since they may be interleaved where stored.
        for region in Grid.of_slabs(spec.shape[1:], copies * itemsize, STREAM_BYTES):
            [values] = self.read([(array, ((0, copies), *region))])
            rounded = np.ascontiguousarray(cast(values, dtype))
            bits = rounded.reshape(copies, -1).view(np.uint8)
            differs = bits != bits[0]
            if differs.any():
                element = int(differs.argmax()) // rounded.itemsize
                copy, *offsets = map(int, np.unravel_index(element, values.shape))
                starts = [start for start, _ in region]
                return (copy, *map(operator.add, starts, offsets))
        return None

    def _are_equal(self, first: int, second: int, dtype: DType) -> bool:
        """Tell whether two arrays are equal once both are rounded to a dtype."""
        specs = self.outline.arrays
        itemsize = max(dtype.itemsize, specs[first].dtype.itemsize, specs[second].dtype.itemsize)
        for region in Grid.of_slabs(specs[first].shape, itemsize, STREAM_BYTES):
            left, right = self.read([(first, region), (second, region)])
            if cast(left, dtype).tobytes() != cast(right, dtype).tobytes():
                return False
        return True

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(requests)
        needs: _Needs = defaultdict(list)
        moved = []
        for position, (array, region) in enumerate(requests):
            if array < self._first_built:
                moved.append(position)
            else:
                results[position] = self._new_result(array, region, needs)

        def read_moved() -> None:
            arrays = self._source.read([requests[position] for position in moved])
            for position, values in zip(moved, arrays, strict=True):
                results[position] = values

        jobs: list[Callable[[], None]] = [read_moved] if moved else []
        jobs += [functools.partial(self._copy, reads) for reads in self._plan_reads(needs)]
        workers = _WORKERS if self.facts.is_remote else min(_WORKERS, cores())
        run_all(lambda job: job(), jobs, workers)
        return results

    def _new_result(self, array: int, region: Region | None, needs: _Needs) -> np.ndarray:
        """Return empty memory for a region of a built array, and add what fills it to `needs`."""
        built = self._plan.built[array - self._first_built]
        if region is None:
            region = whole(built.spec.shape)
        result = new_array(extent(region), self.outline.arrays[array].dtype)
        if not result.size:
            return result
        for fill in _fills(built, region):
            memory = fill.view.of(result).transpose(fill.order)
            stack = built.arrays[fill.input]
            for member, index in fill.members:
                needs[stack[member]].append((fill.need, _Target(memory[index], array)))
        return result

    def _plan_reads(self, needs: _Needs) -> Iterable[list[_Read]]:
        """Return the slabs that cover some needs, in batches of which a thread takes one."""
        specs = self.outline.arrays
        reads = []
        for array, pairs in needs.items():
            array_needs = tuple(need for need, _ in pairs)
            targets = [target for _, target in pairs]
            itemsize = specs[array].dtype.itemsize
            for slab in plan_slabs(array_needs, itemsize, WORTH_SKIPPING, STREAM_BYTES):
                reads.append(_Read(array, slab, targets))
        limit = STREAM_BYTES if self.facts.is_remote else _JOB_BYTES
        return batches(reads, lambda read: size_of(specs[read.array], read.slab.region), limit)

    def _copy(self, reads: list[_Read]) -> None:
        """Read some slabs, and copy each to where it is needed."""
        slabs = self._source.borrow([(read.array, read.slab.region) for read in reads])
        for read, stored in zip(reads, slabs, strict=True):
            for need, view, place in read.slab.copies:
                memory, array = read.targets[need]
                values = view.of(stored)
                if self._plan.built[array - self._first_built].via:
                    values = self._through_via(array, values)
                copy_into(memory[place], values)

    def _through_via(self, array: int, values: np.ndarray) -> np.ndarray:
        built = self._plan.built[array - self._first_built]
        assert built.via is not None
        dtype = self.outline.arrays[array].dtype
        path = self._via_paths.get(array, ())
        result = apply_via(built.via, values, built.spec.dtype, dtype, path)
        # This is rounded here, a slab at a time, so that no whole array is ever held widened.
        return counted_cast(result, dtype, path, "They come from via: round them there.")


def _fills(built: Built, region: Region) -> list[Fill]:
    return plan_fills(
        built.inputs, built.stacked, built.output, built.position, built.flipped, region
    )


def fit_mapped(
    source: Source,
    like: Any,
    changes: TreeChanges,
    reader: Reader | None,
    *,
    explain_unreadable: bool = False,
) -> tuple[MappedSource, Fit]:
    """Do what `fitting.fit` does, with the mapping after `rename`. Return the mapped source too."""
    tried: list[MappedSource] = []

    def map_and_fit(root: Child, changes: TreeChanges) -> Fit:
        root = fitting.rearranged(root, like, changes, source, reader)
        plan = plan_mapping(root, source.outline.arrays, changes, source.facts.separator)
        tried.append(MappedSource(source, plan))
        return fitting.fit_rearranged(plan.root, like, changes, tried[-1], reader)

    try:
        fit = with_either_naming(source.outline.root, source.facts.separator, changes, map_and_fit)
    except MismatchError as error:
        if explain_unreadable:
            raise fitting.explained(error, tried[-1] if tried else source) from None
        raise
    return tried[-1], fit
