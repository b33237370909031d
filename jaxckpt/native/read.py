"""Our own format as a source. Every block that a read touches is checked.

A read is first planned, with no I/O, as "segments": which ranges of which files hold the wanted
regions, and where their bytes go. Each block is read once, however many regions need it.
`NativeSource` then reads the segments on a few threads, and turns each fault into damage to a leaf.
"""

from __future__ import annotations

import dataclasses
import errno
import functools
import itertools
import math
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.native import manifest as manifests
from jaxckpt.native.manifest import ALIGNMENT, BLOCK, CHECKSUM, SMALL, Manifest, block_count
from jaxckpt.runtime import context
from jaxckpt.runtime.threads import run_all
from jaxckpt.sources.base import Damage, Facts, Request, Source, batches
from jaxckpt.sources.omissions import Omission
from jaxckpt.sources.strided import c_strides
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.buffers import PAGE, aligned, padded, shared_pool
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.foreign import Foreign, SecondTree, second_root
from jaxckpt.tree.outline import (
    ArrayKind,
    ArraySpec,
    Outline,
    Region,
    Shape,
    Value,
    boxes,
    extent,
    overlap,
    relative,
    slices,
    whole,
)
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.wanted import TreeChanges

_SHARED_BUFFER = 1 << 20
"""Small leaves share buffers of about this size, so that one of them keeps little else alive."""
_LONGEST = _SHARED_BUFFER + SMALL
"""No segment is longer than this, or than the window that it was planned with."""

_LARGE = 1 << 28
"""Before a read allocates this many bytes, it checks that the files are as long as they claim."""
MISSING = "is missing"
_CUT = "is cut short"
_WRONG = "fails its checksum"
_NO_FILE = errno.ENXIO, errno.ENOTDIR
"""What a store reports for a link that leads nowhere, and for a folder that is now a file."""

SUSPECTS: set[tuple[str, bytes]] = set()
"""The pieces in which this process has found damage. A save checks those before it links them."""


# --- Reading ---


class NativeSource(Source):
    """A checkpoint in our own format. Opening one reads only its manifest."""

    def __init__(self, store: Store, manifest: Manifest | None = None) -> None:
        self.store = store
        self.manifest = manifest or manifests.read(store)
        self.outline = Outline(self.manifest.outline.root, tuple(self.manifest.outline.arrays))
        foreign = self.manifest.foreign
        self.facts = Facts(
            format="jaxckpt",
            locations=[store.location],
            metadata=decode_value(self.manifest.metadata),
            identity=self.manifest.save,
            has_checksums=True,
            records_ties=True,
            # A converted checkpoint goes on fitting templates as its original did.
            keeps_key_types=foreign is None,
            separator=None if foreign is None else foreign.separator,
            is_nameless=foreign is not None and foreign.is_nameless,
        )
        self._scratch = shared_pool(max(store.read_size, _LONGEST))
        self._seen_files: frozenset[int] = frozenset()
        """The data files that are known to have been there, whole, when it was opened."""
        self._second: SecondTree | None = None
        """In a second reading, the tree whose small arrays are numbered after the stored ones."""

    def foreign(self) -> Foreign | None:
        if self._second is None:
            return self.manifest.foreign
        # The small arrays are now among the outline's own.
        second = dataclasses.replace(self._second, small_arrays=())
        return Foreign(self.facts.separator, second=second)

    def second_reading(self, like: Any, changes: TreeChanges) -> Source | None:
        foreign = self.manifest.foreign
        if foreign is None:
            return None
        usual = self.manifest.outline
        root = second_root(foreign, usual.root, like, changes)
        if root is None:
            return None
        specs = list(usual.arrays)
        if foreign.second is not None:
            for array in foreign.second.small_arrays:
                if array is None:  # It was too large to be kept, and is refused if it is wanted.
                    array = np.zeros((), "V1")
                kind: ArrayKind = "scalar" if isinstance(array, np.generic) else "any"
                specs.append(ArraySpec(array.shape, array.dtype, kind))
        return self._copy_with(outline=Outline(root, tuple(specs)), _second=foreign.second)

    def for_long_use(self) -> Source:
        if not self.store.can_list:  # It would take a request for each file.
            return self
        files = self.manifest.files
        entries = self.store.entries(file.name for file in files)
        sizes = {name: entry.size for name, entry in entries.items() if entry.error is None}
        seen = [number for number, file in enumerate(files) if sizes.get(file.name) == file.size]
        return self._copy_with(_seen_files=frozenset(seen))

    def unreadable(self) -> dict[int, str]:
        small = self._second.small_arrays if self._second else ()
        problem = "was not converted, and is only in the file that this checkpoint was made from"
        numbered = enumerate(small, len(self.manifest.table.types))
        return {number: problem for number, array in numbered if array is None}

    def is_spare(self, leaf: Value | int) -> bool:
        return self._second is not None and self._second.is_spare(leaf)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        if self._second is None:
            return self._read_files(requests)
        stored = len(self.manifest.table.types)
        from_files = iter(
            self._read_files([request for request in requests if request[0] < stored])
        )
        results = []
        for array, region in requests:
            if array < stored:
                results.append(next(from_files))
            else:  # The caller gets a copy, and so cannot change what the manifest holds.
                values = np.asarray(self._second.small_arrays[array - stored])
                results.append(np.array(values[slices(region or ())]))
        return results

    def _read_files(self, requests: Sequence[Request]) -> list[np.ndarray]:
        # A small array is one block, so it is read whole with its neighbours, and then cut.
        specs = self.outline.arrays
        to_cut = {
            array
            for array, region in requests
            if region is not None and specs[array].nbytes <= SMALL
        }
        if not to_cut:
            return self._read(requests)
        whole_requests: list[Request] = [(array, None) for array in to_cut]
        other_requests = [request for request in requests if request[0] not in to_cut]
        results = self._read(whole_requests + other_requests)
        wholes = dict(zip(to_cut, results[: len(to_cut)], strict=True))
        others = iter(results[len(to_cut) :])
        index_of = functools.cache(lambda region: slices(region or ()))
        return [
            wholes[array][index_of(region)].copy() if array in to_cut else next(others)
            for array, region in requests
        ]

    def _read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        self._check_declared_sizes(requests)
        results, segments = _for_requests(self.manifest, requests, self.store.read_size)
        self._run(segments, self._raise)
        specs = self.outline.arrays
        # Files are little-endian, and an array that was saved in the other order gets that back.
        if any(little_endian(spec.dtype) != spec.dtype for spec in self.manifest.table.specs):
            pairs = zip(results, requests, strict=True)
            return [values.astype(specs[array].dtype, copy=False) for values, (array, _) in pairs]
        return results

    def _check_declared_sizes(self, requests: Sequence[Request]) -> None:
        """Before a large allocation, see that its files exist and are as long as they claim."""
        table = self.manifest.table
        arrays = np.array([array for array, region in requests if region is None], np.int64)
        pieces = table.pieces_of(arrays)
        if table.piece_sizes[pieces].sum() < _LARGE:
            return
        files = self.manifest.locate(pieces).files
        for file, problem in self._wrong_sizes(np.unique(files).tolist()):
            if problem in (MISSING, _CUT):
                self._raise(Fault(file, pieces[files == file][:1].tolist(), problem))

    def _wrong_sizes(self, numbers: Sequence[int]) -> Iterator[tuple[int, str]]:
        """Yield each of some files that is absent or has the wrong size, with its problem."""
        files = {number: self.manifest.files[number] for number in numbers}
        entries = self.store.entries(file.name for file in files.values())
        for number, file in files.items():
            entry = entries.get(file.name)
            if entry is None or (entry.error and entry.error.errno in _NO_FILE):
                yield number, MISSING
            elif entry.error:
                raise entry.error
            elif entry.size < file.size:
                yield number, _CUT
            elif entry.size > file.size:
                yield number, "is too long"

    def check(self) -> list[Damage]:
        faults: list[Fault] = []
        self._run(_for_checking(self.manifest, self.store.read_size), faults.append)
        others = sorted(set(range(len(self.manifest.files))) - {fault.file for fault in faults})
        faults += [Fault(file, [], problem) for file, problem in self._wrong_sizes(others)]
        return self._damage(faults) if faults else []

    def omissions(self) -> list[Omission]:
        ours = {manifests.NAME, *(file.name for file in self.manifest.files)}
        others = sorted(self.store.names() - ours) if self.store.can_list else []
        return list(self.facts.left_out) + [
            Omission(name, "no part of the checkpoint", "aside")
            for name in others
            if not (name.startswith(".") or names.save_of(name) or names.is_notes(name))
        ]

    def failing_files(self, segments: list[Segment]) -> set[int]:
        """Read some segments, and return the files in which one is damaged."""
        faults: list[Fault] = []
        self._run(segments, faults.append)
        return {fault.file for fault in faults}

    def _damage(self, faults: list[Fault]) -> list[Damage]:
        """Return the damage that some faults mean, unless a newer save has only taken the files."""
        # `rm -r` and `cp` may come to a data file before they come to the manifest.
        has_lost_a_file = any(
            fault.file in self._seen_files and fault.problem in (MISSING, _CUT) for fault in faults
        )
        if has_lost_a_file or self._has_another_manifest():
            raise ReplacedError(f"{self.store} keeps being replaced or deleted while it is read.")
        for fault in faults:
            SUSPECTS.update(suspect(self.store, self.manifest, piece) for piece in fault.pieces)
        return self._named(faults)

    def _has_another_manifest(self) -> bool:
        try:
            return manifests.read_save(self.store) != self.manifest.save
        except (FileNotFoundError, CorruptError, UnsupportedError):  # Ours could be read.
            return True

    def _named(self, faults: list[Fault]) -> list[Damage]:
        """Return the leaves and files that suffer from some faults."""
        paths = self.outline.array_paths()
        damage: dict[tuple[int | None, str], Damage] = {}
        for file, pieces, problem in sorted(faults):
            name = self.manifest.files[file].name
            arrays = self.manifest.table.arrays_of(pieces).tolist()
            if not arrays:  # The fault is in no leaf, as with stray bytes between two pieces.
                damage[None, name] = Damage(None, name, problem)
            for array in arrays:
                damage[array, name] = Damage(paths.get(array), name, problem)
        return list(damage.values())

    def _raise(self, fault: Fault) -> None:
        path, file, problem = self._damage([fault])[0]
        leaf = "a leaf" if path is None else printable(label(path))
        raise CorruptError(
            f"{self.store} is damaged: {file}, where it holds {leaf}, {problem}. jaxckpt.verify "
            "lists every damaged leaf, and says how to restore the others.",
            leaves=() if path is None else (format_path(path),),
            _piece=(self.manifest.save, min(fault.pieces, default=0)),
        )

    def _run(self, segments: list[Segment], on_fault: Callable[[Fault], None]) -> None:
        """Read some segments on a few threads. A job is a few neighbouring segments of one file."""
        segments.sort(key=attrgetter("file", "offset"))
        jobs = [
            job
            for _, same_file in itertools.groupby(segments, attrgetter("file"))
            for job in batches(
                same_file, lambda segment: segment.length + PAGE, self.store.read_size
            )
        ]
        files = _OpenFiles(self, Counter(job[0].file for job in jobs))

        def work(job: list[Segment]) -> None:
            for fault in self._read_job(files, job):
                on_fault(fault)
            context.count_read(sum(segment.nbytes for segment in job))

        try:
            run_all(work, jobs, self.store.readers)
        finally:
            files.close()

    def _read_job(self, files: _OpenFiles, job: list[Segment]) -> list[Fault]:
        file = job[0].file
        faults = []
        with self._scratch.borrow() as scratch:
            wanted = []
            used = 0
            for segment in job:
                buffer = segment.buffer
                if buffer is None:
                    buffer = scratch[used : used + segment.length]
                    used += padded(segment.length, PAGE)
                wanted.append((segment.offset, buffer))
            try:
                with files.use(file) as reader:
                    reader.read(wanted)
            except (FileNotFoundError, NotADirectoryError):
                return [Fault(file, segment.pieces(), MISSING) for segment in job]
            except EOFError:
                return self._cut_faults(job)
            for segment, (_, data) in zip(job, wanted, strict=True):
                damaged = segment.deliver(data)
                if damaged is not None:
                    faults.append(Fault(file, damaged, _WRONG if damaged else "has stray bytes"))
        return faults

    def _cut_faults(self, job: list[Segment]) -> list[Fault]:
        """Name the pieces that reach past the end of a file, and not their sound neighbours."""
        file = job[0].file
        name = self.manifest.files[file].name
        entry = self.store.entries([name]).get(name)
        size = 0 if entry is None else entry.size
        pieces = np.array([piece for segment in job for piece in segment.pieces()], np.int64)
        _, offsets, lengths = self.manifest.locate(pieces)
        return [Fault(file, pieces[offsets + lengths > size].tolist(), _CUT)]


class Fault(NamedTuple):
    """What is wrong with a data file, and which of its pieces suffer."""

    file: int
    pieces: list[int]
    problem: str


class _OpenFiles:
    """Opens each file for its first job and closes it after its last, so that few are open."""

    def __init__(self, source: NativeSource, jobs_left: Counter[int]) -> None:
        self._source = source
        self._jobs_left = jobs_left
        self._open: dict[int, FileReader] = {}
        self._lock = threading.Lock()

    @contextmanager
    def use(self, file: int) -> Iterator[FileReader]:
        with self._lock:
            if file not in self._open:
                name = self._source.manifest.files[file].name
                self._open[file] = self._source.store.open(name, in_bulk=True)
        try:
            yield self._open[file]
        finally:
            with self._lock:
                self._jobs_left[file] -= 1
                if not self._jobs_left[file]:
                    self._open.pop(file).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def suspect(store: Store, manifest: Manifest, piece: int) -> tuple[str, bytes]:
    """Return a piece's key in `SUSPECTS`.

    It is made of the parent folder and a checksum, so it is the same in every step of a run that
    shares the piece.
    """
    first = int(manifest.table.first_block[piece])
    return os.path.dirname(store.location), manifest.checksums_of(slice(first, first + 1))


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


def _for_requests(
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


def _for_checking(manifest: Manifest, window: int) -> list[Segment]:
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
