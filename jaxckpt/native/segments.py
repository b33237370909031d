"""Plan a read of our own format as "segments". This does no I/O.

A segment says which range of which file holds some of the wanted regions, checks its bytes once
they have been read, and hands them on. Each block is read once, however many regions need it.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt.native.manifest import ALIGNMENT, BLOCK, CHECKSUM, SMALL, Manifest, block_count
from jaxckpt.sources.base import Request
from jaxckpt.sources.strided import c_strides
from jaxckpt.stores.buffers import PAGE, aligned
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.outline import (
    Region,
    Shape,
    boxes,
    extent,
    overlap,
    relative,
    slices,
    whole,
)

_SHARED_BUFFER = 1 << 20
"""Small leaves share buffers of about this size, so that one of them keeps little else alive."""
LONGEST = _SHARED_BUFFER + SMALL
"""No segment is longer than this, or than the window that it was planned with."""


# --- The kinds of segment ---


@dataclass(slots=True)
class Segment(ABC):
    """A range of a file, which is read into `buffer` or, with none, into scratch memory."""

    file: int
    offset: int
    length: int
    buffer: np.ndarray | None

    @property
    def nbytes(self) -> int:
        """Its size once it is decompressed."""
        return self.length

    @abstractmethod
    def deliver(self, data: np.ndarray) -> list[int] | None:
        """Check the bytes and hand them on. If they are damaged, return the pieces that suffer."""

    @abstractmethod
    def pieces(self) -> list[int]:
        """Return the pieces that it holds, whole or in part."""


@dataclass(slots=True)
class _SmallPieces(Segment):
    """Whole small pieces that lie side by side. Their arrays are views of the buffer.

    Attributes:
        members: The number of each piece.
        starts: Where each begins in the segment.
        stops: Where each ends.
        checksums: Those of the pieces, joined. Each is one block.
    """

    members: np.ndarray
    starts: list[int]
    stops: list[int]
    checksums: bytes

    def deliver(self, data: np.ndarray) -> list[int] | None:
        view = data.data
        spans = zip(self.starts, self.stops, strict=True)
        checksums = b"".join([xxh3_128_digest(view[start:stop]) for start, stop in spans])
        if checksums == self.checksums:
            return None
        actual = np.frombuffer(checksums, f"V{CHECKSUM}")
        expected = np.frombuffer(self.checksums, f"V{CHECKSUM}")
        return self.members[actual != expected].tolist()

    def pieces(self) -> list[int]:
        return self.members.tolist()


class _Target(NamedTuple):
    """A region of a piece, and the memory that it goes to.

    Both have a last axis for the bytes of an element, since a block may end inside one.
    """

    region: Region
    memory: np.ndarray


@dataclass(slots=True)
class _Blocks(Segment):
    """Consecutive blocks of one piece. They are read in place, or else copied to `targets`.

    Attributes:
        start: The first byte of the piece that they hold.
        stop: The byte after their last.
        shape: That of the piece, with a last axis for the bytes of an element.
        checksums: Those of the blocks, joined.
        stored_sizes: The bytes that each block takes in the file, if any is compressed.
    """

    piece: int
    start: int
    stop: int
    shape: Shape
    targets: Sequence[_Target]
    checksums: bytes
    stored_sizes: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def deliver(self, data: np.ndarray) -> list[int] | None:
        if self.length != self.nbytes:
            decompressed = self._decompressed(data)
            if decompressed is None:
                return [self.piece]
            data = decompressed
        view = data.data
        checksums = [xxh3_128_digest(view[at : at + BLOCK]) for at in range(0, len(view), BLOCK)]
        if b"".join(checksums) != self.checksums:
            return [self.piece]
        if self.targets:
            self._copy_to_targets(data)
        return None

    def _decompressed(self, stored: np.ndarray) -> np.ndarray | None:
        from jaxckpt.native.compression import decompress  # It loads zstandard.

        data = np.empty(self.nbytes, np.uint8)
        position = 0
        for number, size in enumerate(self.stored_sizes.tolist()):
            block = data[number * BLOCK : (number + 1) * BLOCK]
            if not decompress(stored[position : position + size], self.shape[-1], block):
                return None
            position += size
        return data

    def _copy_to_targets(self, data: np.ndarray) -> None:
        position = 0
        for box in boxes(self.shape, self.start, self.stop):
            shape = extent(box)
            values = data[position : position + math.prod(shape)].reshape(shape)
            position += values.size
            for region, memory in self.targets:
                part = overlap(box, region)
                if part is not None:
                    memory[slices(part, region)] = values[slices(part, box)]

    def pieces(self) -> list[int]:
        return [self.piece]


@dataclass(slots=True)
class _Padding(Segment):
    """The zeros between pieces."""

    def deliver(self, data: np.ndarray) -> list[int] | None:
        return [] if data.any() else None

    def pieces(self) -> list[int]:
        return []


# --- Planning a read ---


@dataclass(slots=True)
class _PieceRead:
    """What is wanted of one piece that is not read along with its neighbours.

    Attributes:
        shape: That of the piece, with a last axis for the bytes of an element. If one run of its
            bytes is wanted, it has a single axis of bytes.
        targets: Where parts of it are copied to.
        home: The memory that takes some of its blocks just as they lie in the file, if any does.
        home_blocks: Those blocks. They go to no target.
        spans: The ranges of its blocks that are read.
    """

    shape: Shape
    targets: list[_Target] = field(default_factory=list)
    home: np.ndarray | None = None
    home_blocks: range = range(0)
    spans: Sequence[tuple[int, int]] = ()


def for_requests(
    manifest: Manifest, requests: Sequence[Request], window: int
) -> tuple[list[np.ndarray], list[Segment]]:
    """Return an unfilled little-endian array for each request, and the segments that fill them.

    `window` is the most bytes of a large piece that one segment holds.
    """
    table = manifest.table
    results: list[Any] = [None] * len(requests)
    arrays = np.array([array for array, _ in requests], np.int64)
    types = table.types[arrays]
    forms = [(spec.shape, little_endian(spec.dtype)) for spec in table.specs]

    is_whole = np.array([region is None for _, region in requests], bool)
    is_small = is_whole & (table.pieces_of_type[types] == 1)
    is_small[is_small] = _are_small(manifest, table.first_piece[arrays[is_small]])

    segments: list[Segment] = []
    small = np.flatnonzero(is_small)
    for segment, chosen in _small_pieces(manifest, table.first_piece[arrays[small]]):
        buffer = aligned(segment.length, ALIGNMENT)
        segment.buffer = buffer
        positions = small[chosen]
        members = zip(positions.tolist(), types[positions].tolist(), segment.starts, strict=True)
        for position, type_number, start in members:
            shape, dtype = forms[type_number]
            results[position] = np.ndarray(shape, dtype, buffer, start)
        segments.append(segment)

    reads: dict[int, _PieceRead] = {}
    for position in np.flatnonzero(~is_small).tolist():
        array, region = requests[position]
        shape, dtype = forms[types[position]]
        region = whole(shape) if region is None else region
        nbytes = math.prod(extent(region)) * dtype.itemsize
        memory = aligned(nbytes, PAGE if nbytes > SMALL else ALIGNMENT)
        results[position] = np.ndarray(extent(region), dtype, memory)
        if not nbytes:
            continue
        memory = memory.reshape(*extent(region), dtype.itemsize)
        grid = table.grids[types[position]]
        for cell in grid.touching(region):
            piece = int(table.first_piece[array]) + cell
            held = grid.region(cell)
            part = overlap(held, region) or ()
            if piece not in reads:
                reads[piece] = _PieceRead((*extent(held), dtype.itemsize))
            in_piece = (*relative(part, held), (0, dtype.itemsize))
            reads[piece].targets.append(_Target(in_piece, memory[slices(part, region)]))
    if reads:
        lengths = manifest.locate(np.array(list(reads))).lengths.tolist()
        for read, length in zip(reads.values(), lengths, strict=True):
            _choose_blocks(read, is_compressed=length != math.prod(read.shape))
        segments += _blocks(manifest, reads, window)
    return results, segments


def for_checking(manifest: Manifest, window: int) -> list[Segment]:
    """Return segments that check every piece, and the zeros between them, and keep nothing."""
    pieces = np.arange(len(manifest.table.piece_sizes))
    stops = block_count(manifest.table.piece_sizes)
    return for_blocks(manifest, pieces, np.zeros_like(pieces), stops, window) + _padding(manifest)


def for_blocks(
    manifest: Manifest, pieces: np.ndarray, firsts: np.ndarray, stops: np.ndarray, window: int
) -> list[Segment]:
    """Return segments that check a range of blocks in each of some pieces, and keep nothing."""
    table = manifest.table
    is_small = _are_small(manifest, pieces)
    has_blocks = firsts < stops
    small = pieces[is_small & has_blocks]
    segments: list[Segment] = [segment for segment, _ in _small_pieces(manifest, small)]
    columns = pieces, firsts, stops, table.piece_sizes[pieces], table.itemsizes_of(pieces)
    reads = {
        piece: _PieceRead((nbytes // itemsize, itemsize), spans=[(first, stop)])
        for piece, first, stop, nbytes, itemsize in np.stack(columns, 1)[
            ~is_small & has_blocks
        ].tolist()
    }
    return segments + _blocks(manifest, reads, window)


def _are_small(manifest: Manifest, pieces: np.ndarray) -> np.ndarray:
    """Tell for each piece whether it can be used just as it lies among its neighbours."""
    sizes = manifest.table.piece_sizes[pieces]
    return (sizes <= SMALL) & (sizes == manifest.locate(pieces).lengths)


def _padding(manifest: Manifest) -> list[_Padding]:
    files, offsets, lengths = manifest.locate()
    order = np.lexsort((offsets, files))
    files = files[order]
    starts = offsets[order]
    stops = starts + lengths[order]
    gaps = starts[1:] - stops[:-1]
    # In a file that comes from a base, a gap may hold a piece that is no longer in use.
    is_new_file = np.array([not file.reused for file in manifest.files], bool)[files[1:]]
    is_padding = is_new_file & (np.diff(files) == 0) & (gaps > 0) & (gaps < PAGE)
    return [
        _Padding(int(files[i]), int(stops[i]), int(gaps[i]), buffer=None)
        for i in np.flatnonzero(is_padding)
    ]


def _small_pieces(
    manifest: Manifest, pieces: np.ndarray
) -> Iterator[tuple[_SmallPieces, np.ndarray]]:
    """Yield the segments that hold some small pieces, each with their positions in `pieces`."""
    if not len(pieces):
        return
    files, offsets, lengths = manifest.locate(pieces)
    order = np.lexsort((offsets, files))
    pieces = pieces[order]
    files = files[order]
    starts = offsets[order]
    stops = starts + lengths[order]
    gaps = starts[1:] - stops[:-1]
    ends_segment = (
        (np.diff(files) != 0)
        | (gaps < 0)  # The same bytes are wanted twice, and two results may share no memory.
        | (gaps >= ALIGNMENT)
        | (np.diff(starts // _SHARED_BUFFER) != 0)
    )
    edges = [0, *(np.flatnonzero(ends_segment) + 1).tolist(), len(pieces)]
    for first, stop in itertools.pairwise(edges):
        offset = int(starts[first])
        segment = _SmallPieces(
            file=int(files[first]),
            offset=offset,
            length=int(stops[stop - 1]) - offset,
            buffer=None,
            members=pieces[first:stop],
            starts=(starts[first:stop] - offset).tolist(),
            stops=(stops[first:stop] - offset).tolist(),
            checksums=manifest.checksums_of(manifest.table.first_block[pieces[first:stop]]),
        )
        yield segment, order[first:stop]


def _choose_blocks(read: _PieceRead, *, is_compressed: bool) -> None:
    """Settle which blocks of a piece its targets need, and which are read in place."""
    if is_compressed or len(read.targets) > 1 or not _is_one_run(read.shape, read.targets[0]):
        read.spans = _needed(read.shape, [target.region for target in read.targets])
        return
    region, memory = read.targets[0]
    start = sum(
        corner * step for (corner, _), step in zip(region, c_strides(read.shape), strict=True)
    )
    stop = start + memory.size
    # A block that the run holds in part goes through scratch memory, since all of it is hashed.
    first = block_count(start)
    last = block_count(stop) if stop == math.prod(read.shape) else max(first, stop // BLOCK)
    run = memory.reshape(-1)
    read.shape = (math.prod(read.shape),)
    read.targets = [_Target(((start, stop),), run)]
    read.home = run[first * BLOCK - start :]
    read.home_blocks = range(first, last)
    read.spans = [(start // BLOCK, first), (first, last), (last, block_count(stop))]


def _is_one_run(shape: Shape, target: _Target) -> bool:
    """Tell whether a target's bytes follow each other, both in their piece and in memory."""
    lengths = extent(target.region)
    outermost = next((axis for axis, length in enumerate(lengths) if length > 1), len(shape))
    return target.memory.flags.c_contiguous and lengths[outermost + 1 :] == shape[outermost + 1 :]


def _blocks(manifest: Manifest, reads: dict[int, _PieceRead], window: int) -> list[Segment]:
    """Cut the spans of some pieces into segments of at most `window` bytes."""
    step = max(1, window // BLOCK)
    runs = [
        (piece, first, min(end, first + step))
        for piece, read in reads.items()
        for begin, end in read.spans
        for first in range(begin, end, step)
    ]
    pieces, firsts, stops = np.array(runs, np.int64).reshape(-1, 3).T
    places = np.stack(manifest.locate(pieces, firsts, stops), 1).tolist()
    openings = manifest.table.first_block[pieces].tolist()
    segments: list[Segment] = []
    for (piece, first, stop), (file, offset, length), opening in zip(
        runs, places, openings, strict=True
    ):
        read = reads[piece]
        start_byte = first * BLOCK
        stop_byte = min(math.prod(read.shape), stop * BLOCK)
        blocks = slice(opening + first, opening + stop)
        buffer = None
        if read.home is not None and first in read.home_blocks:
            origin = read.home_blocks.start * BLOCK
            buffer = read.home[start_byte - origin : stop_byte - origin]
        segment = _Blocks(
            file=file,
            offset=offset,
            length=length,
            buffer=buffer,
            piece=piece,
            start=start_byte,
            stop=stop_byte,
            shape=read.shape,
            targets=read.targets if buffer is None else (),
            checksums=manifest.checksums_of(blocks),
            stored_sizes=manifest.stored_sizes_of(blocks),
        )
        segments.append(segment)
    return segments


def _needed(shape: Shape, regions: list[Region]) -> list[tuple[int, int]]:
    """Return the ranges of blocks in which some regions of a piece of bytes lie."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # Only along an axis whose step is longer than a block can a region skip one. Those come first.
    wide_axes = len([stride for stride in strides if stride > BLOCK])
    # There is a flag for each block, with a zero at either end, so that each range has two edges.
    is_needed = np.zeros(block_count(math.prod(shape)) + 2, np.int8)
    for region in regions:
        inner = list(zip(region[wide_axes:], strides[wide_axes:], strict=True))
        first_byte = sum(start * stride for (start, _), stride in inner)
        last_byte = sum((stop - 1) * stride for (_, stop), stride in inner)
        for corner in itertools.product(*(range(*span) for span in region[:wide_axes])):
            base = sum(index * stride for index, stride in zip(corner, strides, strict=False))
            is_needed[1 + (base + first_byte) // BLOCK : 2 + (base + last_byte) // BLOCK] = 1
    edges = np.flatnonzero(np.diff(is_needed)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
