"""Zarr arrays, a region at a time, through TensorStore. Orbax, T5X and others store theirs so.

The place always comes from the folder that was opened, and never from a spec inside a file.
TensorStore opens each file by name for each read, and cannot tell a new checkpoint's chunk from the
old one's, nor a deleted chunk from a blank one. So each read is noted in a `Watch`.
"""

import contextlib
import functools
import itertools
import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt import limits
from jaxckpt.containers.folders import files_under
from jaxckpt.containers.json_files import LISTING_BYTES, leads_outside, outside
from jaxckpt.errors import CorruptError
from jaxckpt.sources import decoded
from jaxckpt.sources.lazy import Lazy, new_array
from jaxckpt.sources.parser_errors import declared
from jaxckpt.stores import open_store, tensorstore_access
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.watch import Watch
from jaxckpt.text import printable
from jaxckpt.tree.outline import Region, extent, slices, whole

DATABASE = "manifest.ocdbt"
"""With this file, the arrays are keys of one OCDBT database, and not folders."""
PROCESS_DATABASE = re.compile(r"(ocdbt\.process_[^/]+)/manifest\.ocdbt")
"""Each of Orbax's processes writes a database of its own. `DATABASE` is merged from them last."""
DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
"""The file that describes an array, and the driver that reads it."""

# Zstandard shrinks an empty replay buffer some 32,000 times.
_COMPRESSION_CREDIT = 400
_LONGEST_INLINE_VALUE = 1024
_RETRIES = {"max_retries": 10, "initial_delay": "0.1s", "max_delay": "5s"}
_CONTEXT = {
    "cache_pool#ocdbt": {"total_bytes_limit": 100_000_000},
    "file_io_concurrency": {"limit": 128},
    "s3_request_retries": _RETRIES,
    "gcs_request_retries": _RETRIES,
}


def new_context() -> Any:
    """Return the caches and limits that the arrays of one checkpoint share."""
    import tensorstore

    return tensorstore.Context(_CONTEXT)


@contextlib.contextmanager
def store_failures(location: object) -> Iterator[None]:
    """Raise a failure of the disk or network as an `OSError`, not TensorStore's `ValueError`."""
    try:
        yield
    except ValueError as error:
        failure = tensorstore_access.failure(error, location)
        if failure is not None:
            raise failure from None
        raise


class _ChunkFiles:
    """Names the files of an array that is a folder, from TensorStore's spec of the open array."""

    def __init__(self, name: str, spec: Mapping[str, Any]) -> None:
        metadata = spec["metadata"]
        self._prefix = "" if not name else f"{posixpath.normpath(name)}/"
        self._first_parts: tuple[str, ...] = ()
        if spec["driver"] == "zarr":
            self._description = ".zarray"
            self._chunk = metadata["chunks"]
            self._separator = metadata.get("dimension_separator", ".")
            return
        self._description = "zarr.json"
        self._chunk = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        encoding = metadata["chunk_key_encoding"]
        usual = "."
        if encoding["name"] == "default":
            self._first_parts = ("c",)
            usual = "/"
        self._separator = encoding.get("configuration", {}).get("separator", usual)

    def of_region(self, region: Region) -> Iterator[str]:
        """Yield the path of the description and of each chunk in a region, stored or not."""
        yield self._prefix + self._description
        # An array of raw bytes has one more axis in TensorStore than its chunks have.
        spans = zip(region, self._chunk, strict=False)
        numbers = [range(start // step, -(-stop // step)) for (start, stop), step in spans]
        for position in itertools.product(*numbers):
            parts = [*self._first_parts, *map(str, position)]
            yield self._prefix + (self._separator.join(parts) or "0")


class Arrays:
    """Opens the arrays of one folder by their names.

    Attributes:
        files: Every file below the folder.
        stored: The size to which the limit on expansion is applied.
        unmerged: The folders of the processes' databases, if they are read in place of `DATABASE`.
        watch: What the source of these arrays must check after it has read some.
    """

    def __init__(self, folder: Folder, *, or_unmerged: bool = False) -> None:
        self._folder = folder
        self._place = folder.store.tensorstore_spec(read_only=True)
        self.files = files_under(folder)
        self.stored = sum(entry.size for entry in self.files.values()) * _COMPRESSION_CREDIT
        self._context = new_context()
        self.watch = self._new_watch()
        self.unmerged: list[str] = []
        if or_unmerged and DATABASE not in self.files:
            matches = map(PROCESS_DATABASE.fullmatch, sorted(self.files))
            self.unmerged = [match[1] for match in matches if match]
        # A database never changes a data file, nor uses its name again. So its manifest, which
        # every write replaces, stands for all that it holds.
        self._manifests = [f"{process}/{DATABASE}" for process in self.unmerged]
        if DATABASE in self.files:
            self._manifests = [DATABASE]

    def _new_watch(self) -> Watch:
        store = self._folder.store
        if store.path is None and self._place["driver"] == "file":
            # TensorStore reads a copy in the hub's cache, which may be cleared.
            cached = open_store(self._place["path"])
            return Watch(cached, cached.entries(self.files))
        return Watch(store, self.files)

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """Every description and chunk by its path, with the unmerged database that has it."""
        if DATABASE not in self.files and not self.unmerged:
            return dict.fromkeys(self.files, "")
        found: dict[str, str] = {}
        for process in self.unmerged or [""]:
            listed = self._result(DATABASE, self._open_kvstore(self._database(process)).list())
            for key in listed:
                found.setdefault(key.decode(), process)
        # A database packs its small values together and compresses them once more.
        chunks = sum(key.rpartition("/")[2] not in DRIVERS for key in found)
        self.stored += chunks * _LONGEST_INLINE_VALUE * _COMPRESSION_CREDIT
        return found

    def stored_arrays(self) -> dict[str, str]:
        """Return the name of each array that describes itself, with its driver."""
        parts = sorted(key.rpartition("/") for key in self.keys)
        return {name: DRIVERS[file] for name, _, file in parts if file in DRIVERS}

    def read_descriptions(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the content of some small `keys`, which are read side by side."""
        reading = {}
        for key in keys:
            if key in self.files:
                LISTING_BYTES.check(self.files[key].size, printable(f"{self._folder}/{key}"))
            reading[key] = self._top.read(key)
        return {key: self._result(key, future).value for key, future in reading.items()}

    def read_chunk(self, key: str, part: slice) -> bytes:
        """Return some bytes of one of the `keys`, as they are stored."""
        data = self._result(key, self._top.read(key, byte_range=part)).value
        self.watch.note(self._manifests or [key])
        return data

    @functools.cached_property
    def _top(self) -> Any:
        return self._open_kvstore(self._kvstore(""))

    def _open_kvstore(self, spec: dict[str, Any]) -> Any:
        import tensorstore

        return self._result(DATABASE, tensorstore.KvStore.open(spec, context=self._context))

    def _database(self, process: str = "") -> dict[str, Any]:
        path = self._place["path"] + (f"{process}/" if process else "")
        base = self._place | {"path": path}
        return {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#ocdbt"}

    @functools.cached_property
    def _layers(self) -> dict[str, list[dict[str, Any]]]:
        """For each path, the layers that add the keys below it from other processes' databases.

        The first process's database is the base, so its keys need no layer.
        """
        found: dict[str, list[dict[str, Any]]] = {}
        for key, process in self.keys.items():
            if process != self.unmerged[0]:
                layer = {"base": self._database(process), "exact": key, "strip_prefix": 0}
                parts = key.split("/")
                for depth in range(len(parts)):
                    found.setdefault("/".join(parts[:depth]), []).append(layer)
        return found

    def _kvstore(self, name: str) -> dict[str, Any]:
        if DATABASE in self.files:
            return self._database() | {"path": name}
        if self.unmerged:
            others = self._layers.get(name.removesuffix("/"), [])
            layers = [{"base": self._database(self.unmerged[0])}, *others]
            return {"driver": "kvstack", "layers": layers, "path": name}
        if leads_outside(name):
            raise outside(self._folder, name)
        return self._place | {"path": self._place["path"] + name}

    def open(
        self, options: Mapping[str, Mapping[str, Any]], *, skip_unknown: bool = False
    ) -> dict[str, Lazy]:
        """Return arrays by name. Each has its driver, and any other fields of a spec, as options.

        One that cannot be opened is a `CorruptError`. That is right where TensorStore has written
        it. Other writers have more codecs and dtypes, so `skip_unknown` leaves such arrays out.
        """
        import tensorstore

        # As an argument, `open=True` would reset a spec's `assume_metadata`.
        fixed = {"open": True, "recheck_cached_data": False, "recheck_cached_metadata": False}
        specs = {
            name: {**options[name], **fixed, "kvstore": self._kvstore(name)} for name in options
        }
        opening = {
            name: tensorstore.open(spec, read=True, context=self._context)
            for name, spec in specs.items()
        }
        arrays = {}
        for name, future in opening.items():
            try:
                opened = self._result(name, future, may_be_unknown=skip_unknown)
            except CorruptError:
                if skip_unknown:
                    continue
                raise
            arrays[name] = self._array(name, specs[name], opened)
        return arrays

    def _array(self, name: str, description: Any, opened: Any) -> Lazy:
        subject = f"{name} in {self._folder}"
        spec = declared(opened.shape, np.dtype(opened.dtype.numpy_dtype), subject)
        if spec.dtype.hasobject:
            raise ValueError(f"{name} has no numeric dtype")
        chunk = opened.chunk_layout.read_chunk.shape or ()
        files = functools.cache(lambda: _ChunkFiles(name, opened.spec().to_json()))

        def read(region: Region | None) -> np.ndarray:
            limits.check_expansion(
                math.prod(chunk) * spec.dtype.itemsize, self.stored, printable(subject)
            )
            region = whole(spec.shape) if region is None else region
            spans = zip(region, chunk, spec.shape, strict=True)
            cuts_chunks = any(
                start % step or (stop % step and stop < end) for (start, stop), step, end in spans
            )
            origin = self._caching(name, description, opened, chunk) if cuts_chunks else opened
            result = self._copy(name, origin[slices(region)], new_array(extent(region), spec.dtype))
            self.watch.note(self._manifests or files().of_region(region))
            return result

        return Lazy(spec, read)

    def _copy(self, name: str, part: Any, result: np.ndarray) -> np.ndarray:
        import tensorstore

        target = tensorstore.array(result, copy=False, write=True, context=self._context)
        self._result(name, target.write(part.translate_to[0] if part.rank else part))
        return result

    def _caching(self, name: str, description: Any, opened: Any, chunk: tuple[int, ...]) -> Any:
        """Return an array that keeps a row of chunks, since the next region will lie in it too."""
        import tensorstore

        def reopen() -> Any:
            row = chunk[0] * math.prod(opened.shape[1:]) * opened.dtype.numpy_dtype.itemsize
            pool = {"cache_pool": {"total_bytes_limit": row * 3 // 2 + (1 << 20)}}
            context = tensorstore.Context(pool, parent=self._context)
            opening = tensorstore.open(description, read=True, context=context)
            return self._result(name, opening)

        return decoded.keep(self, {name: reopen})[0]

    def _result(self, name: str, future: Any, *, may_be_unknown: bool = False) -> Any:
        try:
            with store_failures(self._folder):
                return future.result()
        except NotADirectoryError:
            self.watch.check_all()
            raise
        except ValueError as error:
            if not may_be_unknown:  # A sound checkpoint that has been replaced is not damaged.
                self.watch.check_all()
            tensorstore_access.check_delivery(error, self._folder.store, self.files)
            status = str(error).partition(":")[0]
            problem = "is missing" if status == "NOT_FOUND" else f"cannot be decoded ({status})"
            raise self.damage(name, problem) from error

    def damage(self, name: str, problem: str) -> CorruptError:
        """Return the error for an array whose data has some problem."""
        return CorruptError(
            f"{printable(self._folder)} is damaged: the data of {printable(name or 'its array')} "
            f"{printable(problem[:120])}. Copy or download the whole folder again."
        )
