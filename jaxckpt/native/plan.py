"""Plan a save: which process writes which bytes. This does no I/O.

Each array is cut into pieces along its shards, and each piece goes to one of the processes that
hold it. Every process works out the same cuts by itself, from shapes and process numbers alone.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from jaxckpt.native.manifest import ALIGNMENT, Table
from jaxckpt.runtime import context
from jaxckpt.sources.base import Request, Source
from jaxckpt.sources.fingerprints import fingerprints
from jaxckpt.stores.buffers import padded
from jaxckpt.tree.encoding import EncodedTree, check_depth, encode_tree, encode_value
from jaxckpt.tree.foreign import Foreign
from jaxckpt.tree.outline import ArraySpec, Grid, Shape, from_slices

PIECE = 32 << 20
"""The most bytes in a piece."""
FILE = 64 << 20
"""The most bytes in a file of several pieces."""

_SMALLEST_FILE = 4 << 20
_SMALLEST_SHARE = 4 << 20
"""Replicas do not cut a shard finer than this to share it."""
_SMALL_SHARD = 1 << 20
"""Neighbouring shards below this size that the same processes hold are stored as one piece."""


@dataclass(frozen=True, eq=False)
class Tiling:
    """Who holds what of an array that is cut into equal shards."""

    holders: np.ndarray
    """Processes, with one axis for each of the array's first axes, and a last one for replicas."""

    @classmethod
    def replicated(cls, processes: Sequence[int]) -> "Tiling":
        """Return the tiling of an array that each of some processes holds whole."""
        return cls(np.array(processes))


@dataclass(frozen=True, eq=False)
class WritePlan:
    """One process's part in a save. The table is the same on all."""

    table: Table
    pieces: np.ndarray
    """The pieces that this process writes, by array and then by shard."""


@dataclass(frozen=True, eq=False)
class SavePlan:
    """All that this process knows of a save before any I/O. It keeps no array of the state alive.

    Attributes:
        metadata: In the form that `encode_value` gives.
        table: The arrays, and how each is cut into pieces.
        pieces: The pieces that this process writes.
        shared: How many arrays, from the first, stand outside every `PerProcess`.
        fingerprints: On many hosts, hashes of what must be the same on all.
        has_all_values: Whether each `PerProcess` in the tree has every process's value already.
    """

    tree: EncodedTree
    metadata: Any
    foreign: Foreign | None
    table: Table
    pieces: np.ndarray
    shared: int
    fingerprints: dict[str, bytes]
    has_all_values: bool = False

    @property
    def requests(self) -> list[Request]:
        """What this process will read, and so all that a background save must copy."""
        return self.table.requests(self.pieces)

    @property
    def nbytes(self) -> int:
        """The size of what this process writes."""
        return int(self.table.sizes_of(self.pieces).sum())


def plan_save(source: Source) -> SavePlan:
    """Plan this process's part in saving a source, or refuse what cannot be stored."""
    meeting = context.meeting()
    tree = encode_tree(source.outline.root)
    check_depth(tree, "The state")
    metadata = encode_value(source.facts.metadata)
    foreign = source.foreign()
    hashes = fingerprints(source) if meeting.count > 1 else {}
    holders = tilings(source, meeting.index, meeting.count)
    cut = plan(source.outline.arrays, holders, meeting.index)
    return SavePlan(tree, metadata, foreign, cut.table, cut.pieces, source.shared, hashes)


def tilings(source: Source, index: int, count: int) -> list[Tiling]:
    """Return who holds what of each array. With a `count` of one, this process holds all."""
    everyone = Tiling.replicated(range(count))
    this_process = Tiling.replicated([index])
    shared = source.shared
    # Like arrays share their spec and sharding objects, and to hash those would take long.
    known: dict[tuple[int, int, bool], Tiling] = {}
    by_array = []
    pairs = zip(source.outline.arrays, source.shardings, strict=True)
    for number, (spec, sharding) in enumerate(pairs):
        key = id(spec), id(sharding), number < shared
        if key not in known:
            whole = everyone if number < shared else this_process
            known[key] = _tiling(spec, sharding, whole, count > 1 and source.is_global(number))
        by_array.append(known[key])
    return by_array


def _tiling(spec: ArraySpec, sharding: Sharding | None, whole: Tiling, is_global: bool) -> Tiling:
    """Return the tiling of one array. `whole` has its holders, unless it spans the job."""
    if sharding is None or not spec.nbytes:
        return whole
    shape = spec.leaf_shape
    shard = sharding.shard_shape(shape)
    counts = tuple(length // part for length, part in zip(shape, shard, strict=True))
    if not is_global:
        return whole if shard == shape else Tiling(np.tile(whole.holders, (*counts, 1)))
    holders: dict[Shape, set[int]] = {}
    device: Any
    for device, index in sharding.devices_indices_map(shape).items():
        region = from_slices(index, shape)
        corner = tuple(start // length for (start, _), length in zip(region, shard, strict=True))
        holders.setdefault(corner, set()).add(device.process_index)
    # A shard with fewer holders than the others repeats them, to fill its row.
    replicas = max(map(len, holders.values()))
    rows = [
        list(itertools.islice(itertools.cycle(sorted(holders[corner])), replicas))
        for corner in sorted(holders)
    ]
    return Tiling(np.array(rows).reshape(*counts, replicas))


def plan(specs: Sequence[ArraySpec], tilings: Sequence[Tiling], process: int = 0) -> WritePlan:
    """Cut arrays into pieces, and choose this process's. Each piece goes to one that holds it."""
    table, cuts = _cut_all(specs, tilings)
    if all(cut.holders.size == 1 and cut.holders.item() == process for cut in cuts):
        return WritePlan(table, np.arange(table.first_piece[-1]))  # No array has several shards.
    return WritePlan(table, _pieces_of(process, table, cuts))


class SecondCopies(NamedTuple):
    """What one process does, so that every piece lies on two hosts.

    Attributes:
        replicas: The pieces that another writes, and that it writes too since it holds them.
        to_send: Those of its own pieces that no other host holds.
    """

    replicas: np.ndarray
    to_send: np.ndarray


def plan_second_copies(
    specs: Sequence[ArraySpec], tilings: Sequence[Tiling], process: int, hosts: np.ndarray
) -> SecondCopies:
    """Choose a second writer for each piece of `plan`. `hosts` has the host of each process."""
    table, cuts = _cut_all(specs, tilings)
    with_seconds = []
    without_seconds = []
    for cut in cuts:
        seconds = _on_other_hosts(cut.holders, hosts)
        with_seconds.append(cut._replace(holders=seconds))
        without_seconds.append(cut._replace(holders=np.where(seconds < 0, cut.holders, -1)))
    return SecondCopies(
        replicas=_pieces_of(process, table, with_seconds),
        to_send=_pieces_of(process, table, without_seconds),
    )


def _on_other_hosts(holders: np.ndarray, hosts: np.ndarray) -> np.ndarray:
    """Return for each holder another of the same shard on another host, or -1 if there is none."""
    seconds = np.full_like(holders, -1)
    replicas = holders.shape[-1]
    # A shift by the processes of one host gives each another partner, and so an equal load.
    first_shift = int(np.bincount(hosts).max())
    for shift in range(first_shift, first_shift + replicas):
        shifted = np.roll(holders, -shift, axis=-1)
        seconds = np.where((seconds < 0) & (hosts[shifted] != hosts[holders]), shifted, seconds)
        if (seconds >= 0).all():
            break
    return seconds


def _cut_all(specs: Sequence[ArraySpec], tilings: Sequence[Tiling]) -> tuple[Table, list["_Cut"]]:
    """Return the table of some arrays, and the cut of each of its types."""
    type_numbers: dict[tuple[ArraySpec, Tiling], int] = {}
    pairs = zip(specs, tilings, strict=True)
    types = [type_numbers.setdefault(pair, len(type_numbers)) for pair in pairs]
    cuts = [_cut(spec, _merged(spec, tiling.holders)) for spec, tiling in type_numbers]
    type_specs = [spec for spec, _ in type_numbers]
    return Table(type_specs, [cut.grid for cut in cuts], np.array(types, np.int64)), cuts


def _pieces_of(process: int, table: Table, cuts: Sequence["_Cut"]) -> np.ndarray:
    """Return the pieces that fall to one of their holders, by array and then by shard."""
    if not cuts:
        return np.zeros(0, np.int64)
    order = np.argsort(table.types, kind="stable")
    arrays_by_type = np.split(order, np.cumsum(np.bincount(table.types))[:-1])
    own_pieces = [np.zeros(0, np.int64)]
    turn = 0
    for spec, cut, arrays in zip(table.specs, cuts, arrays_by_type, strict=True):
        if spec.nbytes:
            positions, cells = _own_cells(cut, len(arrays), process, turn)
            own_pieces.append(table.first_piece[arrays[positions]] + cells)
            turn += len(arrays) * math.prod(cut.cells_in_shard)
    pieces = np.concatenate(own_pieces)
    return pieces[np.argsort(table.arrays_of(pieces), kind="stable")]


def _merged(spec: ArraySpec, holders: np.ndarray) -> np.ndarray:
    """Give the holders one axis for each of the array's, and join small neighbouring shards."""
    counts = holders.shape[:-1] + (1,) * (len(spec.shape) - holders.ndim + 1)
    holders = holders.reshape((*counts, holders.shape[-1]))
    nbytes = spec.nbytes // math.prod(counts)
    if nbytes >= _SMALL_SHARD:
        return holders
    for axis in reversed(range(len(counts))):
        # Take the largest factor for which each run of shards has the same holders throughout.
        for factor in range(min(counts[axis], _SMALLEST_SHARE // max(1, nbytes)), 1, -1):
            if counts[axis] % factor == 0:
                firsts = holders.take(range(0, counts[axis], factor), axis)
                if np.array_equal(firsts.repeat(factor, axis), holders):
                    holders = firsts
                    nbytes *= factor
                    break
    return holders


class _Cut(NamedTuple):
    """How the arrays of one type are cut into pieces.

    Attributes:
        holders: As in a `Tiling`.
        grid: Its cells are the pieces.
        cells_in_shard: How many of those lie along each axis of one shard.
    """

    holders: np.ndarray
    grid: Grid
    cells_in_shard: tuple[int, ...]


def _cut(spec: ArraySpec, holders: np.ndarray) -> _Cut:
    """Cut each shard so that its replicas can share the writing, and no piece is too large."""
    if not spec.nbytes:
        return _Cut(holders, Grid(tuple((0, length) for length in spec.shape)), ())
    *counts, replicas = holders.shape
    shard = tuple(length // count for length, count in zip(spec.shape, counts, strict=True))
    share = -(-math.prod(shard) * spec.dtype.itemsize // replicas)
    in_shard = Grid.of_slabs(shard, spec.dtype.itemsize, min(PIECE, max(_SMALLEST_SHARE, share)))
    return _Cut(holders, in_shard.tiled(spec.shape), in_shard.counts)


def _own_cells(cut: _Cut, arrays: int, process: int, turn: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which of several like arrays, and which cell of it, each piece of a process is.

    Each replica of a shard takes one run of its cells, so that it has to fetch few shards from its
    devices. `turn` rotates which replica begins, so that process 0 does not get every small array.
    """
    *shard_counts, replicas = cut.holders.shape
    cells_per_shard = math.prod(cut.cells_in_shard)
    holders = cut.holders.reshape(-1, replicas)
    own_shards = np.flatnonzero((holders == process).any(axis=1))
    runs = np.sort(np.arange(arrays * cells_per_shard) % replicas)
    replica_of_cell = (turn + runs.reshape(arrays, cells_per_shard)) % replicas
    shard, array, cell_in_shard = np.nonzero(holders[own_shards][:, replica_of_cell] == process)
    if not shard_counts:  # The arrays have no axes.
        return array, cell_in_shard
    outer = np.unravel_index(own_shards[shard], shard_counts)
    inner = np.unravel_index(cell_in_shard, cut.cells_in_shard)
    axes = zip(outer, cut.cells_in_shard, inner, strict=True)
    cell = [shard_index * count + index for shard_index, count, index in axes]
    return array, np.ravel_multi_index(cell, np.multiply(shard_counts, cut.cells_in_shard))


def files(sizes: np.ndarray, writers: int, largest: int | None = None) -> list[slice]:
    """Group consecutive pieces into files of similar size, enough to keep the writers busy."""
    ends = np.cumsum(padded(sizes, ALIGNMENT))
    total = int(ends[-1]) if len(ends) else 0
    limit = min(largest or FILE, max(_SMALLEST_FILE, -(-total // writers)))
    groups = []
    start = 0
    while start < len(sizes):
        before = int(ends[start - 1]) if start else 0
        stop = max(start + 1, int(np.searchsorted(ends, before + limit, side="right")))
        groups.append(slice(start, stop))
        start = stop
    return groups
