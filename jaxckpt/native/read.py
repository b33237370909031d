"""Our own format as a source. Every block that a read touches is checked.

`NativeSource` has `segments.py` plan a read. It then reads the segments on a few threads, and turns
each fault into damage to a leaf.
"""

from __future__ import annotations

import dataclasses
import errno
import functools
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.native import manifest as manifests
from jaxckpt.native.manifest import SMALL, Manifest
from jaxckpt.native.segments import LONGEST, Segment, for_checking, for_requests
from jaxckpt.runtime import context
from jaxckpt.runtime.threads import run_all
from jaxckpt.sources.base import Damage, Facts, Request, Source, batches
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.buffers import PAGE, padded, shared_pool
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.foreign import Foreign, SecondTree, second_root
from jaxckpt.tree.outline import (
    ArrayKind,
    ArraySpec,
    Outline,
    Value,
    slices,
)
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.wanted import TreeChanges

_LARGE = 1 << 28
"""Before a read allocates this many bytes, it checks that the files are as long as they claim."""
MISSING = "is missing"
_CUT = "is cut short"
_WRONG = "fails its checksum"
_NO_FILE = errno.ENXIO, errno.ENOTDIR
"""What a store reports for a link that leads nowhere, and for a folder that is now a file."""

SUSPECTS: set[tuple[str, bytes]] = set()
"""The pieces in which this process has found damage. A save checks those before it links them."""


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
        self._scratch = shared_pool(max(store.read_size, LONGEST))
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
        results, segments = for_requests(self.manifest, requests, self.store.read_size)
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
        self._run(for_checking(self.manifest, self.store.read_size), faults.append)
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
