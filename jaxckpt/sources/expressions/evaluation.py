"""Read regions of expressions, in bounded memory and with few calls of each source.

A region is cut into slabs whose inputs are small, and slabs are grouped into jobs. A job reads all
that it needs from each checkpoint in one call, and then makes its slabs. An array that can only be
made whole is made first, and is kept while its regions are asked for.
"""

import functools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt.runtime import context
from jaxckpt.runtime.threads import Spare, cores, run_all
from jaxckpt.sources.base import Facts, Request, Source, batches, size_of
from jaxckpt.sources.expressions.base import Expression, Origin, Part, Stored, inputs_first
from jaxckpt.sources.expressions.functions import Whole, wholes_in
from jaxckpt.sources.lazy import new_array
from jaxckpt.tree.encoding import encode_dtype, pack
from jaxckpt.tree.outline import Node, Outline, Region, extent, slabs_of, slices, whole
from jaxckpt.tree.paths import KeyPath

_JOB_BYTES = 32 << 20
"""What one job holds at once, of stored values and of all that it makes from them."""
_REMOTE_JOB_BYTES = 64 << 20
_SMALLEST_SLAB = 512 << 10
"""No slab is cut finer than this, however many inputs it has. A read takes whole blocks."""
_WORKERS = 4
_REMOTE_WORKERS = 3
_SOURCES_AT_ONCE = 32
_KEPT_BYTES = 256 << 20
"""How much is kept of whole arrays that have been read in part, beside those now in use."""

_Known = Mapping[Expression, np.ndarray]
"""The values of arrays that can only be made whole. They are read-only."""


class _Wanted(NamedTuple):
    """A region of an expression, and the leaf for whose sake it is made."""

    expression: Expression
    region: Region
    path: KeyPath


class ExpressionSource(Source):
    """A list of expressions as a source, for the length of one call.

    Args:
        expressions: Its arrays.
        paths: The leaf that each of them is, for messages.
    """

    def __init__(self, expressions: Sequence[Expression], paths: Sequence[KeyPath]) -> None:
        self._expressions = tuple(expressions)
        self._paths = tuple(paths)
        numbers = range(len(expressions))
        specs = tuple(expression.spec for expression in expressions)
        self.outline = Outline(Node("list", numbers, list(numbers)), specs)
        everything = inputs_first(expressions, _inputs)
        origins = dict.fromkeys(one.origin for one in everything if isinstance(one, Stored))
        locations = [place for one in origins for place in one.source.facts.locations]
        self.facts = Facts(lazily_read=locations, keeps_key_types=True)
        self._has_wholes = any(isinstance(one, Whole) for one in everything)
        self._reader = _RegionReader(self.facts.is_remote)
        self._wholes = _Wholes(self._reader)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        wanted = [self._wanted(array, region) for array, region in requests]
        if not self._has_wholes:
            return self._reader.read(wanted, {})
        # The requests that need the same whole arrays stay together, so that those are made once.
        groups: dict[tuple[Whole, ...], list[int]] = defaultdict(list)
        for position, one in enumerate(wanted):
            groups[wholes_in([one.expression]) if _elements(one.region) else ()].append(position)
        results: list[Any] = [None] * len(requests)
        for batch in batches(groups, _bytes_to_make, self._reader.job_bytes):
            positions = [position for wholes in batch for position in groups[wholes]]
            uses = [(wholes, wanted[position]) for wholes in batch for position in groups[wholes]]
            for position, values in zip(positions, self._wholes.read(uses), strict=True):
                results[position] = values
        return results

    def _wanted(self, array: int, region: Region | None) -> _Wanted:
        expression = self._expressions[array]
        region = whole(expression.spec.shape) if region is None else region
        return _Wanted(expression, region, self._paths[array])

    def recipe(self, array: int) -> bytes:
        digests: dict[Expression, bytes] = {}
        for one, inputs in inputs_first([self._expressions[array]], _inputs).items():
            form = [type(one).__name__, one.spec.shape, encode_dtype(one.spec.dtype)]
            digests[one] = xxh3_128_digest(pack([form, one.recipe(), [*map(digests.get, inputs)]]))
        return digests[self._expressions[array]]


def _inputs(expression: Expression) -> Sequence[Expression]:
    return expression.inputs


def _elements(region: Region) -> int:
    return math.prod(extent(region))


def _read_only(values: np.ndarray) -> np.ndarray:
    view = values.view()
    view.setflags(write=False)
    return view


# --- Regions ---


class _Slab(NamedTuple):
    """A piece of work: what to make, the memory that it goes to, and the bytes that it holds."""

    wanted: _Wanted
    memory: np.ndarray
    cost: int


class _RegionReader:
    """Reads regions on a few threads, which all of its callers share."""

    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote
        self.job_bytes = _REMOTE_JOB_BYTES if is_remote else _JOB_BYTES
        self._workers = _REMOTE_WORKERS if is_remote else min(_WORKERS, cores())
        self._spare = Spare(self._workers - 1)

    def read(self, wanted: Sequence[_Wanted], known: _Known) -> list[np.ndarray]:
        """Return each region, read-only or in new memory."""
        results: list[Any] = [None] * len(wanted)
        direct = []
        slabs: list[_Slab] = []
        for position, one in enumerate(wanted):
            if one.expression.is_direct and _elements(one.region):
                direct.append(position)
                continue
            results[position] = new_array(extent(one.region), one.expression.spec.dtype)
            if results[position].size:
                slabs += self._slabs(one, results[position])

        def read_direct() -> None:
            made = self._make([wanted[position] for position in direct], known)
            for position, values in zip(direct, made, strict=True):
                results[position] = values

        jobs: list[Callable[[], None]] = [read_direct] if direct else []
        for batch in batches(slabs, lambda slab: slab.cost, self.job_bytes):
            jobs.append(functools.partial(self._fill, batch, known))
        run_all(lambda job: job(), jobs, self._workers, self._spare)
        return results

    def _slabs(self, wanted: _Wanted, memory: np.ndarray) -> Iterator[_Slab]:
        """Cut a region until each slab is a small enough job."""
        parts = inputs_first([(wanted.expression, wanted.region)], _needs)
        sizes = [size_of(expression.spec, region) for expression, region in parts]
        cost = sum(sizes)
        cuts = min(cost / self.job_bytes, max(sizes) / _SMALLEST_SLAB)
        if cuts <= 1 or memory.size == 1:
            yield _Slab(wanted, memory, cost)
            return
        elements = max(1, min(memory.size - 1, int(memory.size / cuts)))
        for region in slabs_of(wanted.region, 1, elements):
            part = memory[slices(region, wanted.region)]
            yield from self._slabs(wanted._replace(region=region), part)

    def _fill(self, slabs: Sequence[_Slab], known: _Known) -> None:
        made = self._make([slab.wanted for slab in slabs], known)
        for slab, values in zip(slabs, made, strict=True):
            slab.memory[...] = values
        context.pulse()

    def _make(self, wanted: Sequence[_Wanted], known: _Known) -> list[np.ndarray]:
        """Read all that some regions need at once, and make them. Each part is made only once."""
        needs: dict[Part, Sequence[Part]] = {}
        paths: dict[Part, KeyPath] = {}
        for expression, region, path in wanted:
            for part, inputs in inputs_first([(expression, region)], _needs).items():
                needs.setdefault(part, inputs)
                paths.setdefault(part, path)
        uses = Counter((expression, region) for expression, region, _ in wanted)
        uses.update(part for inputs in needs.values() for part in inputs)
        values = self._read_stored(paths)
        for part, inputs in needs.items():
            expression, region = part
            if expression in known:
                values[part] = known[expression][slices(region)]
            elif part not in values:
                values[part] = expression.make(region, [values[one] for one in inputs], paths[part])
            if uses[part] > 1:  # No user of it may change what the others see.
                values[part] = _read_only(values[part])
        return [values[expression, region] for expression, region, _ in wanted]

    def _read_stored(self, paths: Mapping[Part, KeyPath]) -> dict[Part, np.ndarray]:
        """Return the values of those parts that are of stored arrays. Each has its leaf."""
        by_origin: dict[Origin, dict[Part, Request]] = defaultdict(dict)
        for part in paths:
            stored, region = part
            if isinstance(stored, Stored):
                is_all = extent(region) == stored.spec.shape
                by_origin[stored.origin][part] = stored.array, None if is_all else region

        def read(origin: Origin) -> list[np.ndarray]:
            requests = by_origin[origin]
            return origin.read(list(requests.values()), paths[next(iter(requests))])

        workers = _SOURCES_AT_ONCE if self._is_remote else 1
        values: dict[Part, np.ndarray] = {}
        for origin, arrays in zip(by_origin, run_all(read, list(by_origin), workers), strict=True):
            values.update(zip(by_origin[origin], arrays, strict=True))
        return values


def _needs(part: Part) -> list[Part]:
    expression, region = part
    return expression.needs(region)


# --- Arrays that can only be made whole ---


def _bytes_to_make(wholes: Sequence[Expression]) -> int:
    return sum(one.spec.nbytes for one in inputs_first(wholes, _inputs))


@dataclass
class _Kept:
    """A whole array, once it has been made, and how many of its elements have not been read."""

    unread: int
    values: np.ndarray | None = None


class _Wholes:
    """Makes whole arrays, one at a time, and keeps each until as much as it holds has been read."""

    def __init__(self, reader: _RegionReader) -> None:
        self._reader = reader
        self._kept: dict[Whole, _Kept] = {}
        """The one that was used longest ago comes first."""
        self._bookkeeping = threading.Lock()
        self._making = threading.Lock()

    def read(self, uses: Sequence[tuple[Sequence[Whole], _Wanted]]) -> list[np.ndarray]:
        """Return some regions, each given with the whole arrays that it needs."""
        paths = {one: wanted.path for wholes, wanted in reversed(uses) for one in wholes}
        with self._bookkeeping:
            # From here on they are this thread's too, whatever another one forgets.
            kept = {one: self._use(one) for wholes, _ in uses for one in wholes}
            self._forget_others(kept)
        if any(entry.values is None for entry in kept.values()):
            with self._making, context.current().waiting.keeping_alive():
                missing = {one: paths[one] for one, entry in kept.items() if entry.values is None}
                for one, values in self._make(missing).items():
                    kept[one].values = values
        known: _Known = {
            one: entry.values for one, entry in kept.items() if entry.values is not None
        }
        results = self._reader.read([wanted for _, wanted in uses], known)
        with self._bookkeeping:
            for wholes, wanted in uses:
                for one in wholes:
                    kept[one].unread -= _elements(wanted.region)
                    if kept[one].unread <= 0:
                        self._kept.pop(one, None)
        return results

    def _use(self, one: Whole) -> _Kept:
        entry = self._kept.pop(one, None) or _Kept(unread=math.prod(one.spec.shape))
        self._kept[one] = entry
        return entry

    def _forget_others(self, in_use: Mapping[Whole, _Kept]) -> None:
        others = [
            one
            for one, entry in self._kept.items()
            if one not in in_use and entry.values is not None
        ]
        nbytes = sum(one.spec.nbytes for one in others)
        for one in others:
            if nbytes <= _KEPT_BYTES:
                break
            nbytes -= one.spec.nbytes
            del self._kept[one]

    def _make(self, paths: Mapping[Whole, KeyPath]) -> dict[Whole, np.ndarray]:
        """Make some whole arrays, and first the whole arrays that those are made from."""
        below = inputs_first(list(paths), lambda one: wholes_in(one.inputs))
        leaf_of = dict(paths)
        for one, inputs in reversed(below.items()):
            leaf_of |= {inner: leaf_of.get(inner, leaf_of[one]) for inner in inputs}
        uses = Counter([*paths, *(inner for inputs in below.values() for inner in inputs)])
        known: dict[Expression, np.ndarray] = {}
        for batch in self._batches(below):
            wanted = [
                _Wanted(argument, whole(argument.spec.shape), leaf_of[one])
                for one in batch
                for argument in one.inputs
            ]
            arguments = self._reader.read(wanted, known)[::-1]
            for one in batch:
                for inner in below[one]:
                    uses[inner] -= 1
                    if not uses[inner]:
                        del known[inner]
                values = one.make_whole([arguments.pop() for _ in one.inputs], leaf_of[one])
                known[one] = _read_only(values)
        return {one: known[one] for one in paths}

    def _batches(self, below: Mapping[Whole, Sequence[Whole]]) -> Iterator[list[Whole]]:
        """Group whole arrays, in order, whose inputs are so small that they are read together."""
        batch: dict[Whole, None] = {}
        total = 0
        for one, inner in below.items():
            nbytes = sum(argument.spec.nbytes for argument in one.inputs)
            if batch and (total + nbytes > self._reader.job_bytes or batch.keys() & inner):
                yield list(batch)
                batch = {}
                total = 0
            batch[one] = None
            total += nbytes
        if batch:
            yield list(batch)
