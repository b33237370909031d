"""Write pieces into data files, hashing each block while it is in the CPU's cache."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt import context
from jaxckpt.devices.transfers import HOST_BUDGET
from jaxckpt.formats.native import blocks, plan
from jaxckpt.formats.native.blocks import ALIGNMENT, BLOCK
from jaxckpt.formats.native.manifest import DataFile
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.table import Table
from jaxckpt.formats.shared.padding import has_padding, with_zero_padding
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import FileWriter
from jaxckpt.stores.buffers import PAGE, as_bytes
from jaxckpt.threads import cores, run_all
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.regions import Grid, slices

SMALL = 64 << 10
"""Pieces up to this size are joined before they are written, and read in runs."""

_JOINED = 1 << 20
_RUN = 4 << 20
_PAGE_ALIGNED_FROM = 1 << 20
_COMPRESSED_FROM = 1 << 10
_SYNCED_TOGETHER = 64
"""A disk that flushes its cache stalls every write, so this many files wait for one another."""
MOST_WORKERS = HOST_BUDGET // plan.FILE
_MOST_WORKERS_FROM_FILES = 3
"""A source that reads files needs about as much memory again, for what it downloads or decodes."""


class FileNames:
    """Gives out the names of the data files that one process writes for one save."""

    def __init__(self, save: str, process: int) -> None:
        self._save = save
        self._process = process
        self.given: list[str] = []

    def next(self) -> str:
        """Return a name that was never used."""
        name = names.data_file(self._save, self._process, len(self.given))
        self.given.append(name)
        return name


def write_pieces(
    source: Source,
    table: Table,
    pieces: np.ndarray,
    store: Store,
    file_names: FileNames,
    compress: bool,
) -> list[PieceLocations]:
    """Write some pieces durably, and return what each new file holds."""
    sizes = table.sizes_of(pieces)
    wanted = max(store.writers, min(MOST_WORKERS, cores()) * compress)
    groups = plan.files(sizes, wanted)
    largest = max((int(sizes[group].sum()) for group in groups), default=0)
    budget = (_MOST_WORKERS_FROM_FILES if source.locations else MOST_WORKERS) * plan.FILE
    workers = min(wanted, max(1, budget // max(1, largest)))

    def write(
        opened: contextlib.ExitStack, job: tuple[str, slice]
    ) -> tuple[FileWriter, PieceLocations]:
        name, group = job
        own = sizes[group]
        most = int(own.sum()) + ALIGNMENT * len(own) + PAGE * int((own >= _PAGE_ALIGNED_FROM).sum())
        requests = table.requests(pieces[group])
        with store.turn_to_write(int(own.sum())):
            arrays = source.borrow(requests)
            file = opened.enter_context(contextlib.closing(store.create(name, most)))
            packer = _Packer(file, compress)
            packer.add(arrays, own.tolist(), [array in source.changeable for array, _ in requests])
            file.end()
        return file, PieceLocations(
            [DataFile(name, packer.size)],
            pieces[group],
            np.zeros(len(own), np.int64),
            np.array(packer.offsets, np.int64),
            b"".join(packer.checksums),
            np.array(packer.block_sizes if compress else [], np.int64),
        )

    def finish(file: FileWriter) -> None:
        file.finish()
        context.pulse()

    source.expect(table.requests(pieces))
    jobs = [(file_names.next(), group) for group in groups]
    placements = []
    together = _SYNCED_TOGETHER if store.path else len(jobs) + 1
    for start in range(0, len(jobs), together):
        with contextlib.ExitStack() as opened:
            batch = jobs[start : start + together]
            written = run_all(functools.partial(write, opened), batch, workers)
            run_all(finish, [file for file, _ in written], workers)
        placements += [placed for _, placed in written]
    return placements


def stored_form(values: np.ndarray) -> np.ndarray:
    """Return values in C order, little-endian and with zero padding. Most need no copy."""
    dtype = values.dtype
    is_little = dtype.byteorder == "=" and np.little_endian
    if values.flags.c_contiguous and is_little and not has_padding(dtype):
        return values
    return with_zero_padding(values.astype(little_endian(dtype), order="C", copy=False))


def blocks_of(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the blocks of a piece."""
    return itertools.chain.from_iterable(map(_split, _runs_of(values)))


def _split(run: np.ndarray) -> Iterator[np.ndarray]:
    return (run[start : start + BLOCK] for start in range(0, len(run), BLOCK))


def _runs_of(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a piece a few blocks at a time. One in another order is copied little by little."""
    dtype = values.dtype
    if values.flags.c_contiguous and little_endian(dtype) == dtype and not has_padding(dtype):
        data = as_bytes(values)
        yield from (data[start : start + _RUN] for start in range(0, len(data), _RUN))
        return
    rest = np.empty(0, np.uint8)
    for region in Grid.of_slabs(values.shape, values.itemsize, _JOINED):
        part = as_bytes(stored_form(values[slices(region)]))
        data = np.concatenate([rest, part]) if len(rest) else part
        if full := len(data) // BLOCK * BLOCK:
            yield data[:full]
        rest = data[full:]
    if len(rest):
        yield rest


class _Packer:
    """Lays pieces one after another in a file."""

    def __init__(self, file: FileWriter, compress: bool) -> None:
        self._file, self._compress = file, compress
        self._copy = np.empty(BLOCK, np.uint8)
        self.size = 0
        self.offsets: list[int] = []
        self.checksums: list[bytes] = []
        self.block_sizes: list[int] = []

    def add(self, arrays: list[np.ndarray], sizes: list[int], changeable: list[bool]) -> None:
        """Append pieces. A changeable one is hashed and written from one copy, so both agree."""
        largest = _COMPRESSED_FROM if self._compress else SMALL
        start = 0
        for small, run in itertools.groupby(sizes, largest.__ge__):
            stop = start + len(list(run))
            step = max(1, _JOINED // max(ALIGNMENT, *sizes[start:stop])) if small else 1
            for first in range(start, stop, step):
                last = min(stop, first + step)
                if small:
                    pairs = zip(arrays[first:last], changeable[first:last], strict=True)
                    self._add_small(
                        [a.copy() if copy else a for a, copy in pairs], sizes[first:last]
                    )
                else:
                    self._add_large(arrays[first], changeable[first])
                context.count_written(sum(sizes[first:last]))
            start = stop

    def _add_small(self, arrays: list[np.ndarray], sizes: list[int]) -> None:
        parts: list[Any] = []
        for values, size in zip(map(stored_form, arrays), sizes, strict=True):
            if gap := -self.size % ALIGNMENT:
                parts.append(bytes(gap))
            parts.append(values)
            self.checksums.append(xxh3_128_digest(values))  # type: ignore[arg-type]
            self.offsets.append(self.size + gap)
            self.size += gap + size
        self.block_sizes += sizes
        self._file.write(b"".join(parts))

    def _add_large(self, values: np.ndarray, changeable: bool) -> None:
        # On a page boundary, a piece can be read by direct I/O into its final buffer.
        paged = values.nbytes >= _PAGE_ALIGNED_FROM and not self._compress
        if gap := -self.size % (PAGE if paged else ALIGNMENT):
            self._file.write(bytes(gap))
        self.size += gap
        self.offsets.append(self.size)
        if not changeable and not self._compress:
            for run in _runs_of(values):
                self.checksums += [xxh3_128_digest(block.data) for block in _split(run)]
                self._file.lend(run)
            self.size += values.nbytes
            return
        planes = blocks.planes_of(values.itemsize)
        for block in map(self._held_still, blocks_of(values)) if changeable else blocks_of(values):
            self.checksums.append(xxh3_128_digest(block.data))
            stored = blocks.compress(block, planes) if self._compress else block
            self._file.write(stored)
            self.block_sizes.append(len(stored))
            self.size += len(stored)

    def _held_still(self, block: np.ndarray) -> np.ndarray:
        self._copy[: len(block)] = block
        return self._copy[: len(block)]
