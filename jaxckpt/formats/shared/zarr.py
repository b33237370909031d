"""Zarr arrays, a region at a time, through TensorStore. Orbax, T5X and others store theirs so.

The place always comes from the folder that was opened, and never from a spec inside a file.
"""

import contextlib
import errno
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CorruptError
from jaxckpt.formats.shared.folders import files_under
from jaxckpt.formats.shared.json_files import leads_outside, outside
from jaxckpt.sources.lazy import Lazy, new_array
from jaxckpt.sources.parser_errors import declared
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable
from jaxckpt.tree.regions import Region, extent, slices, whole

DATABASE = "manifest.ocdbt"
"""With this file, the arrays are keys of one OCDBT database, and not folders."""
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
_NETWORK = {
    **dict.fromkeys(["UNAVAILABLE", "ABORTED", "UNKNOWN", "INTERNAL"], errno.ECONNRESET),
    **dict.fromkeys(["PERMISSION_DENIED", "UNAUTHENTICATED"], errno.EACCES),
    **dict.fromkeys(["DEADLINE_EXCEEDED", "CANCELLED"], errno.ETIMEDOUT),
}


def new_context() -> Any:
    """Return the caches and limits that the arrays of one checkpoint share."""
    import tensorstore

    return tensorstore.Context(_CONTEXT)


@contextlib.contextmanager
def store_failures(location: object) -> Iterator[None]:
    """Raise a failure of the disk or network as an `OSError`. TensorStore has `ValueError`."""
    try:
        yield
    except ValueError as error:
        status = str(error).partition(":")[0]
        code = re.search(r"\[os_error_code='(\d+)'\]", str(error))
        if code is not None and status != "NOT_FOUND":
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(location)) from error
        if status in _NETWORK and "://" in str(location):  # Its text may quote a signed request.
            reason = f"The object store fails ({status}). Check the endpoint and the credentials"
            raise OSError(_NETWORK[status], reason, str(location)) from None
        raise


class Arrays:
    """Opens the arrays of one folder by their names.

    Attributes:
        files: Every file below the folder.
        stored: The size to which the limit on expansion is applied.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._place = folder, folder.store.tensorstore_spec()
        self.files = files_under(folder)
        self.stored = sum(entry.size for entry in self.files.values()) * _COMPRESSION_CREDIT
        self._context, self._recent = new_context(), threading.local()

    def stored_arrays(self) -> dict[str, str]:
        """Return the name of each array that describes itself, with its driver."""
        import tensorstore

        keys = list(self.files)
        if DATABASE in self.files:
            opening = tensorstore.KvStore.open(self._kvstore(""), context=self._context)
            listed = self._result(DATABASE, self._result(DATABASE, opening).list())
            keys = [key.decode() for key in listed]
            # A database packs its small values together and compresses them once more.
            chunks = sum(key.rpartition("/")[2] not in DRIVERS for key in keys)
            self.stored += chunks * _LONGEST_INLINE_VALUE * _COMPRESSION_CREDIT
        parts = sorted(key.rpartition("/") for key in keys)
        return {name: DRIVERS[file] for name, _, file in parts if file in DRIVERS}

    def _kvstore(self, name: str) -> dict[str, Any]:
        if DATABASE in self.files:
            pool = "cache_pool#ocdbt"
            return {"driver": "ocdbt", "base": self._place, "path": name, "cache_pool": pool}
        if leads_outside(name):
            raise outside(self._folder, name)
        return self._place | {"path": self._place["path"] + name}

    def open(self, options: Mapping[str, Mapping[str, Any]]) -> dict[str, Lazy]:
        """Return arrays by name. Each has its driver, and any other fields of a spec, as options.

        One that cannot be opened is a `CorruptError`.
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
        return {
            name: self._array(name, specs[name], self._result(name, future))
            for name, future in opening.items()
        }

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
            cuts_chunks = any(a % step or (b % step and b < end) for (a, b), step, end in spans)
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
            self._recent.opened, self._recent.name = self._result(name, opening), name
        return self._recent.opened

    def _result(self, name: str, future: Any) -> Any:
        try:
            with store_failures(self._folder):
                return future.result()
        except ValueError as error:
            status = str(error).partition(":")[0]
            problem = "is missing" if status == "NOT_FOUND" else f"cannot be decoded ({status})"
            raise CorruptError(
                f"{printable(self._folder)} is damaged: the data of {printable(name)} "
                f"{printable(problem[:80])}. Copy or download the whole folder again."
            ) from error
