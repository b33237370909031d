"""A source seen through a weight mapping. A region is built from the stored ones it needs."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt import context
from jaxckpt.mapping.copies import Need, Slab, plan_fills, plan_slabs
from jaxckpt.mapping.planning import Built, MappingPlan, plan_mapping
from jaxckpt.mapping.problems import refuse
from jaxckpt.mapping.via import apply_via
from jaxckpt.sources.base import STREAM_BYTES, Request, Source, batches, size_of
from jaxckpt.sources.lazy import new_array
from jaxckpt.sources.strided import WORTH_SKIPPING
from jaxckpt.sources.transposing import copy_into
from jaxckpt.threads import cores, run_all
from jaxckpt.tree.dtypes import DType, cast, is_floating
from jaxckpt.tree.fitting import fit
from jaxckpt.tree.float_casts import Casts
from jaxckpt.tree.outline import Child, Outline, Value
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.quantised import Quantisation
from jaxckpt.tree.regions import Grid, extent, whole
from jaxckpt.tree.wanted import Choices, Fit, Wanted

_WORKERS = 8
_JOB_BYTES = 2 << 20
"""What a thread reads from a disk at a time. It is still in the CPU's cache when it is copied."""


class _Target(NamedTuple):
    """The memory that a need of a stored array goes to, and the built array that it lies in."""

    memory: np.ndarray
    array: int


class _Read(NamedTuple):
    array: int
    slab: Slab
    targets: list[_Target]


class MappedSource(Source):
    """Its arrays are those of another source, which stays open, and then the built ones."""

    def __init__(self, source: Source, plan: MappingPlan) -> None:
        self._source, self._plan, self._first = source, plan, len(source.outline.arrays)
        self._specs = [*source.outline.arrays, *(built.spec for built in plan.built)]
        self.outline = Outline(plan.root, self._specs)
        self.format, self.metadata, self.locations = (
            source.format,
            source.metadata,
            source.locations,
        )
        self.identity, self.separator = source.identity, source.separator
        self._paths: dict[int, KeyPath] = {}

    def _built(self, array: int) -> Built | None:
        return self._plan.built[array - self._first] if array >= self._first else None

    def stored_arrays(self, array: int) -> list[int]:
        built = self._built(array)
        return [array] if built is None else [one for stack in built.arrays for one in stack]

    def quantisation(self) -> Quantisation | None:
        """Its arrays are stored ones. On the way back, only their new names may show them."""
        if (stored := self._source.quantisation()) is not None:
            return stored
        if (found := super().quantisation()) is None:
            return None
        codes, scales = (
            frozenset(one for array in arrays for one in self.stored_arrays(array))
            for arrays in (found.codes, found.scales)
        )
        return Quantisation(found.scheme, codes, scales)

    def same_values(self, first: int, second: int) -> bool:
        if max(first, second) < self._first:
            return self._source.same_values(first, second)
        return super().same_values(first, second)

    def is_spare(self, leaf: Value | int) -> bool:
        return (isinstance(leaf, Value) or leaf < self._first) and self._source.is_spare(leaf)

    def untie_changed(self, arrays: Iterable[int]) -> bool:
        return self._source.untie_changed(
            one for array in arrays for one in self.stored_arrays(array)
        )

    def unreadable(self) -> dict[int, str]:
        problems = self._source.unreadable()
        arrays = range(len(self._specs) if problems else 0)
        return {
            n: problems[one] for n in arrays for one in self.stored_arrays(n) if one in problems
        }

    def part_bytes(self, array: int) -> int:
        # Each part of a transposed matrix lies in all of its stored rows, so there should be few.
        built = self._built(array)
        return STREAM_BYTES * (4 if built and built.is_transposed else 1)

    def settle(self, wanted: Wanted) -> Wanted:
        """Let an array that goes through `via` have its final dtype, so that it is rounded once."""
        if (
            type(array := wanted.array) is not int
            or not (built := self._built(array))
            or not built.via
        ):
            return wanted
        self._specs[array] = dataclasses.replace(built.spec, dtype=wanted.dtype)
        self._paths[array] = wanted.path
        return wanted._replace(spec=self._specs[array])

    def check_ties(self, wanted: Sequence[Wanted], choices: Choices) -> None:
        """Refuse the entries that give one wanted leaf different values, in its final dtype."""
        dtypes = {one.array: one.dtype for one in wanted if type(one.array) is int}
        problems = []
        for path, first, second, keys in self._plan.ties:
            if (dtype := dtypes.get(first)) is None:
                continue
            spec = self._specs[second]
            is_cast = choices.dtype is not None and is_floating(dtype) and is_floating(spec.dtype)
            self.settle(Wanted(path, second, spec, dtype if is_cast else spec.dtype, None))
            if not (is_cast or spec.dtype == dtype) or not self._agree(first, second, dtype):
                cure = "Make them equal, or give each a name of its own."
                problems.append(
                    (keys[1], f"gives {label(path)} other values than {keys[0]}. {cure}")
                )
        refuse(problems, len(choices.mapping))

    def _agree(self, first: int, second: int, dtype: DType) -> bool:
        pair = self._specs[first], self._specs[second]
        itemsize = max(dtype.itemsize, *(spec.dtype.itemsize for spec in pair))
        for region in Grid.of_slabs(pair[0].shape, itemsize, STREAM_BYTES):
            a, b = self.read([(first, region), (second, region)])
            if cast(a, dtype).tobytes() != cast(b, dtype).tobytes():
                return False
        return True

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(requests)
        needs: dict[int, list[tuple[Need, _Target]]] = defaultdict(list)
        moved = []
        for position, (array, region) in enumerate(requests):
            if (built := self._built(array)) is None:
                moved.append(position)
                continue
            region = whole(built.spec.shape) if region is None else region
            results[position] = out = new_array(extent(region), self._specs[array].dtype)
            how = built.inputs, built.stacked, built.output, built.position
            for fill in plan_fills(*how, region) if out.size else ():
                memory, stack = fill.view.of(out).transpose(fill.order), built.arrays[fill.input]
                for member, index in fill.members:
                    needs[stack[member]].append((fill.need, _Target(memory[index], array)))

        def read_moved() -> None:
            found = self._source.read([requests[position] for position in moved])
            for position, values in zip(moved, found, strict=True):
                results[position] = values

        jobs: list[Callable[[], None]] = [read_moved] if moved else []
        jobs += [functools.partial(self._copy, job) for job in self._jobs(needs)]
        run_all(lambda job: job(), jobs, _WORKERS if self.is_remote else min(_WORKERS, cores()))
        return results

    def _jobs(self, needs: dict[int, list[tuple[Need, _Target]]]) -> Iterable[list[_Read]]:
        reads = []
        for array, pairs in needs.items():
            own, targets = tuple(need for need, _ in pairs), [target for _, target in pairs]
            slabs = plan_slabs(own, self._specs[array].dtype.itemsize, WORTH_SKIPPING, STREAM_BYTES)
            reads += [_Read(array, slab, targets) for slab in slabs]
        limit = STREAM_BYTES if self.is_remote else _JOB_BYTES
        return batches(reads, lambda one: size_of(self._specs[one.array], one.slab.region), limit)

    def _copy(self, reads: list[_Read]) -> None:
        found = self._source.borrow([(one.array, one.slab.region) for one in reads])
        for (_, slab, targets), stored in zip(reads, found, strict=True):
            for need, view, place in slab.copies:
                memory, array = targets[need]
                values = view.of(stored)
                if self._plan.built[array - self._first].via:
                    values = self._through_via(array, values)
                copy_into(memory[place], values)

    def _through_via(self, array: int, values: np.ndarray) -> np.ndarray:
        built, dtype = self._plan.built[array - self._first], self._specs[array].dtype
        assert built.via is not None
        path = self._paths.get(array, ())
        result = apply_via(built.via, values, built.spec.dtype, dtype, path)
        return context.tally(Casts).cast(
            result, dtype, path, "They come from via: round them there."
        )


def fit_mapped(
    source: Source, like: Any, choices: Choices, reader: Reader | None
) -> tuple[MappedSource, Fit]:
    """Do what `fit` does for choices with a mapping, and also return the source that it fits."""
    tried: list[MappedSource] = []

    def through(root: Child) -> MappedSource:
        plan = plan_mapping(root, source.outline.arrays, choices, source.separator)
        tried[:] = [MappedSource(source, plan)]
        return tried[0]

    fitted = fit(source, like, choices, reader, through)
    settled = [tried[0].settle(one) if type(one) is Wanted else one for one in fitted.leaves]
    return tried[0], dataclasses.replace(fitted, leaves=settled)
