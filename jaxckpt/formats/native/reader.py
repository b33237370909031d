"""Our own format as a source. Every block that a read touches is checked."""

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

from jaxckpt import context
from jaxckpt.errors import CorruptError, ReplacedError
from jaxckpt.formats.native import manifest as manifests
from jaxckpt.formats.native import segments
from jaxckpt.formats.native.segments import Segment
from jaxckpt.formats.native.table import SMALL
from jaxckpt.sources.base import Damage, Facts, Request, Source, batches
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import FileReader
from jaxckpt.stores.buffers import PAGE, Pool, padded
from jaxckpt.text import printable
from jaxckpt.threads import run_all
from jaxckpt.tree.dtypes import little_endian
from jaxckpt.tree.foreign import Foreign, SecondTree, second_root
from jaxckpt.tree.outline import ArrayKind, ArraySpec, Outline, Value
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.regions import slices
from jaxckpt.tree.values import decode_value
from jaxckpt.tree.wanted import Choices

SUSPECTS: set[tuple[str, bytes]] = set()
"""The pieces in which this process has found damage. A save checks those before it links them."""

_LARGE = 1 << 28
_MISSING, _CUT, _WRONG = "is missing", "is cut short", "fails its checksum"


def suspect(store: Store, manifest: manifests.Manifest, piece: int) -> tuple[str, bytes]:
    """Name a piece by its content, and so in every checkpoint beside this one that shares it."""
    first = int(manifest.table.first_block[piece])
    return os.path.dirname(store.location), manifest.checksums_of(slice(first, first + 1))


class _Fault(NamedTuple):
    file: int
    pieces: list[int]
    problem: str


class NativeSource(Source):
    """A checkpoint in our own format. Opening one reads only its manifest."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = manifests.read(store)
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
        self._scratch = Pool(max(store.read_size, segments.LONGEST))
        self._second: SecondTree | None = None
        """In a second reading, the tree whose small arrays are numbered after the stored ones."""

    def foreign(self) -> Foreign | None:
        if self._second is None:
            return self.manifest.foreign
        # The small arrays are now among the outline's own.
        second = dataclasses.replace(self._second, small_arrays=())
        return Foreign(self.facts.separator, second=second)

    def second_reading(self, like: Any, choices: Choices) -> Source | None:
        foreign = self.manifest.foreign
        if foreign is None:
            return None
        usual = self.manifest.outline
        root = second_root(foreign, usual.root, like, choices)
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
        stored, small = len(self.manifest.table.types), self._second.small_arrays
        found = iter(self._read_files([one for one in requests if one[0] < stored]))
        return [
            next(found) if n < stored else np.array(np.asarray(small[n - stored])[slices(r or ())])
            for n, r in requests
        ]

    def _read_files(self, requests: Sequence[Request]) -> list[np.ndarray]:
        # A small array is one block, so it is read whole with its neighbours, and then cut.
        specs = self.outline.arrays
        cut = {n for n, region in requests if region is not None and specs[n].nbytes <= SMALL}
        if not cut:
            return self._read(requests)
        others = [request for request in requests if request[0] not in cut]
        found = iter(self._read([*((array, None) for array in cut), *others]))
        wholes = dict(zip(cut, found, strict=False))
        index = functools.cache(lambda region: slices(region or ()))
        return [wholes[n][index(r)].copy() if n in cut else next(found) for n, r in requests]

    def _read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        self._check_declared_sizes(requests)
        results, parts = segments.for_requests(self.manifest, requests, self.store.read_size)
        self._run(parts, self._raise)
        specs = self.outline.arrays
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
            if problem in (_MISSING, _CUT):
                self._raise(_Fault(file, pieces[files == file][:1].tolist(), problem))

    def _wrong_sizes(self, numbers: Sequence[int]) -> Iterator[tuple[int, str]]:
        files = {number: self.manifest.files[number] for number in numbers}
        present = self.store.entries(file.name for file in files.values())
        for number, file in files.items():
            failure = present[file.name].error if file.name in present else None
            if file.name not in present or (failure and failure.errno == errno.ENXIO):
                yield number, _MISSING
            elif failure:
                raise failure
            elif present[file.name].size != file.size:
                yield number, _CUT if present[file.name].size < file.size else "is too long"

    def check(self) -> list[Damage]:
        faults: list[_Fault] = []
        self._run(segments.for_checking(self.manifest, self.store.read_size), faults.append)
        others = sorted(set(range(len(self.manifest.files))) - {fault.file for fault in faults})
        faults += [_Fault(file, [], problem) for file, problem in self._wrong_sizes(others)]
        return self._damage(faults) if faults else []

    def omissions(self) -> list[Omission]:
        own = {manifests.NAME, *(file.name for file in self.manifest.files)}
        others = sorted(self.store.names() - own) if self.store.can_list else []
        return list(self.facts.left_out) + [
            Omission(name, "no part of the checkpoint", "aside")
            for name in others
            if not (name.startswith(".") or names.save_of(name) or names.is_notes(name))
        ]

    def failing_files(self, parts: list[Segment]) -> set[int]:
        """Read some segments, and return the files in which one is damaged."""
        faults: list[_Fault] = []
        self._run(parts, faults.append)
        return {fault.file for fault in faults}

    def _damage(self, faults: list[_Fault]) -> list[Damage]:
        try:
            replaced = manifests.read_save(self.store) != self.manifest.save
        except FileNotFoundError:
            replaced = True
        if replaced:
            raise ReplacedError(f"{self.store} keeps being replaced or deleted while it is read.")
        SUSPECTS.update(suspect(self.store, self.manifest, p) for f in faults for p in f.pieces)
        paths, found = self.outline.array_paths(), {}
        for file, pieces, problem in sorted(faults):
            name = self.manifest.files[file].name
            for array in self.manifest.table.arrays_of(pieces).tolist() or [-1]:
                found[array, name] = Damage(paths.get(array), name, problem)
        return list(found.values())

    def _raise(self, fault: _Fault) -> None:
        path, file, problem = self._damage([fault])[0]
        leaf = "a leaf" if path is None else printable(label(path))
        raise CorruptError(
            f"{self.store} is damaged: {file}, where it holds {leaf}, {problem}. jaxckpt.verify "
            "lists every damaged leaf, and says how to restore the others.",
            leaves=() if path is None else (format_path(path),),
            _piece=(self.manifest.save, min(fault.pieces, default=0)),
        )

    def _run(self, parts: list[Segment], on_fault: Callable[[_Fault], None]) -> None:
        parts.sort(key=attrgetter("file", "offset"))
        jobs = [
            job
            for _, same_file in itertools.groupby(parts, attrgetter("file"))
            for job in batches(same_file, lambda part: part.length + PAGE, self.store.read_size)
        ]
        files = _OpenFiles(self, Counter(job[0].file for job in jobs))

        def work(job: list[Segment]) -> None:
            for fault in self._read_job(files, job):
                on_fault(fault)
            context.count_read(sum(part.nbytes for part in job))

        try:
            run_all(work, jobs, self.store.readers)
        finally:
            files.close()

    def _read_job(self, files: "_OpenFiles", job: list[Segment]) -> list[_Fault]:
        file, faults = job[0].file, []
        with self._scratch.borrow() as scratch:
            wanted, used = [], 0
            for part in job:
                buffer = part.buffer
                if buffer is None:
                    buffer = scratch[used : used + part.length]
                    used += padded(part.length, PAGE)
                wanted.append((part.offset, buffer))
            try:
                with files.use(file) as reader:
                    reader.read(wanted)
            except FileNotFoundError:
                return [_Fault(file, part.pieces(), _MISSING) for part in job]
            except EOFError:
                return self._cut_faults(job)
            for part, (_, data) in zip(job, wanted, strict=True):
                damaged = part.deliver(data)
                if damaged is not None:
                    faults.append(_Fault(file, damaged, _WRONG if damaged else "has stray bytes"))
        return faults

    def _cut_faults(self, job: list[Segment]) -> list[_Fault]:
        """Name the pieces that reach past the end of a file, and not their sound neighbours."""
        file = job[0].file
        name = self.manifest.files[file].name
        entry = self.store.entries([name]).get(name)
        size = 0 if entry is None else entry.size
        pieces = np.array([piece for part in job for piece in part.pieces()], np.int64)
        _, offsets, lengths = self.manifest.locate(pieces)
        return [_Fault(file, pieces[offsets + lengths > size].tolist(), _CUT)]


class _OpenFiles:
    """Opens each file for its first job and closes it after its last, so that few are open."""

    def __init__(self, source: NativeSource, jobs_left: Counter[int]) -> None:
        self._source, self._jobs_left = source, jobs_left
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
