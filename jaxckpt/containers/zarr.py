"""Zarr arrays, a region at a time, through TensorStore. Orbax, T5X and others store theirs so.

The place always comes from the folder that was opened, and never from a spec inside a file.
"""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt import limits
from jaxckpt.containers.folders import files_under
from jaxckpt.containers.json_files import LISTING_BYTES, leads_outside, outside
from jaxckpt.errors import CorruptError
from jaxckpt.sources.lazy import Lazy, new_array
from jaxckpt.sources.parser_errors import declared
from jaxckpt.stores import tensorstore_access
from jaxckpt.stores.listing import Folder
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


class Arrays:
    """Opens the arrays of one folder by their names.

    Attributes:
        files: Every file below the folder.
        stored: The size to which the limit on expansion is applied.
        unmerged: The folders of the processes' databases, if they are read in place of `DATABASE`.
    """

    def __init__(self, folder: Folder, *, or_unmerged: bool = False) -> None:
        self._folder = folder
        self._place = folder.store.tensorstore_spec(read_only=True)
        self.files = files_under(folder)
        self.stored = sum(entry.size for entry in self.files.values()) * _COMPRESSION_CREDIT
        self._context = new_context()
        self._recent = threading.local()
        self.unmerged: list[str] = []
        if or_unmerged and DATABASE not in self.files:
            matches = map(PROCESS_DATABASE.fullmatch, sorted(self.files))
            self.unmerged = [match[1] for match in matches if match]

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
        return self._result(key, self._top.read(key, byte_range=part)).value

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
                opened = self._result(name, future)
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
            return self._copy(name, origin[slices(region)], new_array(extent(region), spec.dtype))

        return Lazy(spec, read)

    def _copy(self, name: str, part: Any, result: np.ndarray) -> np.ndarray:
        import tensorstore

        target = tensorstore.array(result, copy=False, write=True, context=self._context)
        self._result(name, target.write(part.translate_to[0] if part.rank else part))
        return result

    def _caching(self, name: str, description: Any, opened: Any, chunk: tuple[int, ...]) -> Any:
        """Return an array that keeps a row of chunks, since the next region will lie in it too."""
        import tensorstore

        if getattr(self._recent, "name", None) != name:
            row = chunk[0] * math.prod(opened.shape[1:]) * opened.dtype.numpy_dtype.itemsize
            pool = {"cache_pool": {"total_bytes_limit": row * 3 // 2 + (1 << 20)}}
            context = tensorstore.Context(pool, parent=self._context)
            opening = tensorstore.open(description, read=True, context=context)
            self._recent.opened = self._result(name, opening)
            self._recent.name = name
        return self._recent.opened

    def _result(self, name: str, future: Any) -> Any:
        try:
            with store_failures(self._folder):
                return future.result()
        except ValueError as error:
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
