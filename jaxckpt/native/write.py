"""Write pieces into data files, hashing each block while it is in the CPU's cache.

`write_pieces` returns `PieceLocations`, which say what one process wrote. Process 0 joins
everyone's, and makes one manifest of them.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt.devices.transfers import HOST_BUDGET
from jaxckpt.native import plan
from jaxckpt.native.manifest import (
    ALIGNMENT,
    BLOCK,
    CHECKSUM,
    SMALL,
    DataFile,
    Manifest,
    Table,
    block_count,
    ranges,
    starts,
)
from jaxckpt.runtime import context
from jaxckpt.runtime.threads import cores, run_all
from jaxckpt.sources.base import Source
from jaxckpt.sources.padding import has_padding, with_zero_padding
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import FileWriter
from jaxckpt.stores.buffers import PAGE, PAGE_ALIGNED_FROM, as_bytes
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.encoding import EncodedTree
from jaxckpt.tree.outline import Grid, slices

MOST_WORKERS = HOST_BUDGET // plan.FILE
"""Each thread may hold one file's pieces on the host."""
_MOST_WORKERS_FROM_FILES = 3
"""A source that reads files needs about as much memory again, for what it downloads or decodes."""
_JOINED = 1 << 20
"""How many bytes of small pieces are written at once."""
_RUN = 4 << 20
"""How many bytes of a large piece are hashed and then written, while the CPU's cache has them."""
_COMPRESSED_FROM = 1 << 10
_SYNCED_TOGETHER = 64
"""A disk that flushes its cache stalls every write, so this many files wait for one another."""


# --- What one process wrote ---


@dataclass(frozen=True, eq=False)
class PieceLocations:
    """Some pieces and where they lie: the part of a manifest that one process has written.

    Attributes:
        files: The files that hold them.
        pieces: The number of each.
        piece_files: For each, the position of its file in `files`.
        piece_offsets: Where each starts in that file.
        checksums: Those of their blocks, joined.
        block_sizes: The stored size of each block. Empty when none is compressed.
    """

    files: list[DataFile]
    pieces: np.ndarray
    piece_files: np.ndarray
    piece_offsets: np.ndarray
    checksums: bytes
    block_sizes: np.ndarray

    def encode(self) -> list[Any]:
        """Return these as plain data, for the way to process 0."""
        return [
            self.files,
            self.checksums,
            self.pieces.astype("<u8").tobytes(),
            self.piece_files.astype("<u4").tobytes(),
            self.piece_offsets.astype("<u8").tobytes(),
            self.block_sizes.astype("<u4").tobytes(),
        ]

    @classmethod
    def decode(cls, data: list[Any]) -> "PieceLocations":
        """Return the locations of `encode`."""
        files, checksums, pieces, piece_files, piece_offsets, block_sizes = data
        return cls(
            files=[DataFile(*file) for file in files],
            pieces=np.frombuffer(pieces, "<u8").astype(np.int64),
            piece_files=np.frombuffer(piece_files, "<u4").astype(np.int64),
            piece_offsets=np.frombuffer(piece_offsets, "<u8").astype(np.int64),
            checksums=checksums,
            block_sizes=np.frombuffer(block_sizes, "<u4").astype(np.int64),
        )

    @classmethod
    def joined(cls, groups: Sequence["PieceLocations"], table: Table) -> "PieceLocations":
        """Return the locations of several groups of pieces as one."""
        files: list[DataFile] = []
        numbers = []
        for placed in groups:
            numbers.append(placed.piece_files + len(files))
            files += placed.files
        sizes = []
        if any(len(placed.block_sizes) for placed in groups):
            sizes = [
                placed.block_sizes if len(placed.block_sizes) else _raw_sizes(table, placed.pieces)
                for placed in groups
            ]
        return cls(
            files,
            _column([placed.pieces for placed in groups]),
            _column(numbers),
            _column([placed.piece_offsets for placed in groups]),
            b"".join(placed.checksums for placed in groups),
            _column(sizes),
        )

    def only(self, chosen: np.ndarray, table: Table) -> "PieceLocations":
        """Return the locations of the pieces whose entry in `chosen` is true."""
        of_blocks = np.repeat(chosen, block_count(table.sizes_of(self.pieces)))
        return PieceLocations(
            files=self.files,
            pieces=self.pieces[chosen],
            piece_files=self.piece_files[chosen],
            piece_offsets=self.piece_offsets[chosen],
            checksums=np.frombuffer(self.checksums, f"V{CHECKSUM}")[of_blocks].tobytes(),
            block_sizes=self.block_sizes[of_blocks] if len(self.block_sizes) else self.block_sizes,
        )

    def manifest(self, save: str, tree: EncodedTree, metadata: Any, table: Table) -> Manifest:
        """Return the manifest, given that these are all the pieces of a table."""
        order = np.argsort(self.pieces, kind="stable")
        if not np.array_equal(self.pieces[order], np.arange(table.first_piece[-1])):
            raise AssertionError("the processes did not write each piece exactly once")
        # The blocks are listed in the order in which they were written, and must be put in that
        # of the pieces.
        counts = block_count(table.piece_sizes)
        first_blocks = starts(counts[self.pieces])[:-1]
        blocks = ranges(first_blocks[order], counts)
        return Manifest(
            save=save,
            tree=tree,
            metadata=metadata,
            table=table,
            files=self.files,
            piece_files=self.piece_files[order],
            piece_offsets=self.piece_offsets[order],
            checksums=np.frombuffer(self.checksums, f"V{CHECKSUM}")[blocks].tobytes(),
            block_sizes=self.block_sizes[blocks] if len(self.block_sizes) else self.block_sizes,
        )


def _column(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _raw_sizes(table: Table, pieces: np.ndarray) -> np.ndarray:
    """Return the size of each block of some pieces that are not compressed."""
    nbytes = table.sizes_of(pieces)
    counts = block_count(nbytes)
    sizes = np.full(counts.sum(), BLOCK)
    sizes[np.cumsum(counts) - 1] = (nbytes - 1) % BLOCK + 1
    return sizes


# --- Writing ---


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
    compress: bool = False,
    file_bytes: int | None = None,
) -> list[PieceLocations]:
    """Write some pieces durably, and return what each new file holds.

    Each thread reads all of a file's pieces at once, which are up to `file_bytes`, or `plan.FILE`.
    """
    file_bytes = file_bytes or plan.FILE
    sizes = table.sizes_of(pieces)
    wanted = store.writers
    if compress:  # Then it is the cores that set the pace, and not the store.
        wanted = max(wanted, min(MOST_WORKERS, cores()))
    groups = plan.files(sizes, wanted, file_bytes)
    largest = max((int(sizes[group].sum()) for group in groups), default=0)
    reads_files = source.facts.locations or source.facts.lazily_read
    budget = (_MOST_WORKERS_FROM_FILES if reads_files else MOST_WORKERS) * file_bytes
    workers = min(wanted, max(1, budget // max(1, largest)))

    def write(
        opened: contextlib.ExitStack, job: tuple[str, slice]
    ) -> tuple[FileWriter, PieceLocations]:
        name, group = job
        piece_sizes = sizes[group]
        nbytes = int(piece_sizes.sum())
        page_aligned = np.count_nonzero(piece_sizes >= PAGE_ALIGNED_FROM)
        size_with_gaps = nbytes + ALIGNMENT * len(piece_sizes) + PAGE * int(page_aligned)
        requests = table.requests(pieces[group])
        with store.turn_to_write(nbytes):
            arrays = source.borrow(requests)
            file = opened.enter_context(contextlib.closing(store.create(name, size_with_gaps)))
            packer = _Packer(file, compress)
            changeable = [array in source.changeable for array, _ in requests]
            packer.add(arrays, piece_sizes.tolist(), changeable)
            file.end()
        return file, PieceLocations(
            files=[DataFile(name, packer.size)],
            pieces=pieces[group],
            piece_files=np.zeros(len(piece_sizes), np.int64),
            piece_offsets=np.array(packer.offsets, np.int64),
            checksums=b"".join(packer.checksums),
            block_sizes=np.array(packer.block_sizes if compress else [], np.int64),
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


class _Packer:
    """Lays pieces one after another in a file."""

    def __init__(self, file: FileWriter, compress: bool) -> None:
        self._file = file
        self._compress = compress
        self._copy = np.empty(BLOCK, np.uint8)
        self.size = 0
        self.offsets: list[int] = []
        self.checksums: list[bytes] = []
        self.block_sizes: list[int] = []

    def add(self, arrays: list[np.ndarray], sizes: list[int], changeable: list[bool]) -> None:
        """Append pieces.

        A `changeable` one is a NumPy leaf, to which another thread may write at any time. It is
        hashed and written from one copy, so that its checksums always match its bytes.
        """
        largest_small = _COMPRESSED_FROM if self._compress else SMALL
        start = 0
        for are_small, run in itertools.groupby(size <= largest_small for size in sizes):
            stop = start + len(list(run))
            step = max(1, _JOINED // max(ALIGNMENT, *sizes[start:stop])) if are_small else 1
            for first in range(start, stop, step):
                batch = slice(first, min(stop, first + step))
                if are_small:
                    self._add_small(arrays[batch], sizes[batch], changeable[batch])
                else:
                    self._add_large(arrays[first], changeable[first])
                context.count_written(sum(sizes[batch]))
            start = stop

    def _add_small(
        self, arrays: list[np.ndarray], sizes: list[int], changeable: list[bool]
    ) -> None:
        parts: list[Any] = []
        for values, size, may_change in zip(arrays, sizes, changeable, strict=True):
            if may_change:
                values = values.copy()
            if not _is_in_stored_form(values):
                values = _stored_form(values)
            gap = -self.size % ALIGNMENT
            if gap:
                parts.append(bytes(gap))
            parts.append(values)
            self.checksums.append(xxh3_128_digest(values))  # type: ignore[arg-type]
            self.offsets.append(self.size + gap)
            self.size += gap + size
        self.block_sizes += sizes
        self._file.write(b"".join(parts))

    def _add_large(self, values: np.ndarray, changeable: bool) -> None:
        # On a page boundary, a piece can be read by direct I/O into its final buffer.
        is_paged = values.nbytes >= PAGE_ALIGNED_FROM and not self._compress
        gap = -self.size % (PAGE if is_paged else ALIGNMENT)
        if gap:
            self._file.write(bytes(gap))
        self.size += gap
        self.offsets.append(self.size)
        if not changeable and not self._compress:
            for run in _runs_of(values):
                self.checksums += [xxh3_128_digest(block.data) for block in _split(run)]
                self._file.lend(run)
            self.size += values.nbytes
            return
        for block in blocks_of(values):
            if changeable:
                block = self._held_still(block)
            self.checksums.append(xxh3_128_digest(block.data))
            stored = _compressed(block, values.itemsize) if self._compress else block
            self._file.write(stored)
            self.block_sizes.append(len(stored))
            self.size += len(stored)

    def _held_still(self, block: np.ndarray) -> np.ndarray:
        self._copy[: len(block)] = block
        return self._copy[: len(block)]


def _compressed(block: np.ndarray, itemsize: int) -> bytes | np.ndarray:
    from jaxckpt.native.compression import compress  # It loads zstandard.

    return compress(block, itemsize)


# --- The bytes of a piece, as they are stored ---


def _stored_form(values: np.ndarray) -> np.ndarray:
    """Return values in C order, little-endian, and with zeros between the fields of a record."""
    if _is_in_stored_form(values):
        return values
    ordered = values.astype(little_endian(values.dtype), order="C", copy=False)
    return with_zero_padding(ordered)


def _is_in_stored_form(values: np.ndarray) -> bool:
    dtype = values.dtype
    if dtype.names is None:
        is_plain = dtype.isnative and np.little_endian
    else:
        is_plain = little_endian(dtype) == dtype and not has_padding(dtype)
    return is_plain and values.flags.c_contiguous


def blocks_of(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the blocks of a piece."""
    for run in _runs_of(values):
        yield from _split(run)


def _split(run: np.ndarray) -> Iterator[np.ndarray]:
    return (run[start : start + BLOCK] for start in range(0, len(run), BLOCK))


def _runs_of(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a piece a few blocks at a time. One in another form is copied little by little."""
    if _is_in_stored_form(values):
        data = as_bytes(values)
        yield from (data[start : start + _RUN] for start in range(0, len(data), _RUN))
        return
    rest = np.empty(0, np.uint8)
    for region in Grid.of_slabs(values.shape, values.itemsize, _JOINED):
        part = as_bytes(_stored_form(values[slices(region)]))
        data = np.concatenate([rest, part]) if len(rest) else part
        in_full_blocks = len(data) // BLOCK * BLOCK
        if in_full_blocks:
            yield data[:in_full_blocks]
        rest = data[in_full_blocks:]
    if len(rest):
        yield rest
