"""The Zarr arrays that TensorStore cannot decode, such as text and dates, through zarr-python."""

import asyncio
import math
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NoReturn

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import StorePath

from jaxckpt import limits
from jaxckpt.containers.zarr import Arrays
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.sources.lazy import Lazy, in_memory, new_array, unreadable
from jaxckpt.sources.parser_errors import declared
from jaxckpt.tree.outline import ArraySpec, Region, extent, slices, whole

_OF_ZARR = frozenset({
    "blosc", "bytes", "crc32c", "endian", "gzip", "sharding_indexed", "transpose", "vlen-bytes",
    "vlen-utf8", "zstd",
})  # fmt: skip
_OF_NUMCODECS = frozenset({
    "adler32", "astype", "base64", "bitround", "blosc", "bz2", "categorize", "crc32", "crc32c",
    "delta", "fixedscaleoffset", "fletcher32", "gzip", "jenkins_lookup3", "lz4", "lzma",
    "packbits", "pcodec", "quantize", "shuffle", "vlen-bytes", "vlen-utf8", "zfpy", "zlib", "zstd",
})  # fmt: skip
"""The codecs that only compute. Among the others are `pickle`, and any package's plugins."""
_ITEM_BYTES = 128
"""About what Python needs for one item of varying length."""


def open_array(arrays: Arrays, name: str, description: dict[str, Any], subject: str) -> Any:
    """Return an array, or a leaf that says why it cannot be read. Call it while `parsing`."""
    spec = _spec_if_plain(description, subject)
    for codec in _codecs_of(description):
        problem = _objection_to(codec, description["zarr_format"])
        if problem is not None:
            return unreadable(problem, spec)
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of all that is not standard.
            array: Any = zarr.Array.from_dict(StorePath(_Chunks(arrays), name), description)
            dtype = array.dtype
            chunk = math.prod(array.shards or array.chunks)
    except (ValueError, TypeError, LookupError, NotImplementedError) as error:
        reason = f"neither TensorStore nor zarr-python knows ({str(error)[:160]})"
        return unreadable(f"has a dtype or a layout that {reason}", spec)

    def decode(region: Region) -> np.ndarray:
        limits.check_expansion(chunk * dtype.itemsize, arrays.stored, subject)
        try:
            return np.asarray(array[slices(region)])
        except CheckpointError:
            raise
        except Exception as error:  # Each codec has its own class for bad bytes.
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise arrays.damage(name, f"cannot be decoded ({error})") from error

    if dtype.hasobject:
        try:
            limits.NODES.check(max(math.prod(array.shape), chunk), "it")
            prefix = f"{name}/".lstrip("/")
            sizes = (entry.size for key, entry in arrays.files.items() if key.startswith(prefix))
            limits.EXPANDED_BYTES.check(sum(sizes), "it")
        except UnsupportedError as error:
            return unreadable(f"holds items of varying length, and {str(error).rstrip('.')}")
        try:
            return _of_varying_length(decode(whole(array.shape)))
        except CorruptError as error:
            return _damaged(error, declared(array.shape, np.dtype("U1"), subject))
    shape = declared(array.shape, dtype, subject).shape

    def read(region: Region | None) -> np.ndarray:
        region = whole(shape) if region is None else region
        result = new_array(extent(region), dtype)
        result[...] = decode(region)
        return result

    return Lazy(ArraySpec(shape, dtype), read)


def _spec_if_plain(description: dict[str, Any], subject: str) -> ArraySpec | None:
    """Return an array's shape and dtype, if that is a number's, so that listings can show them."""
    name = description.get("dtype", description.get("data_type"))
    try:
        with warnings.catch_warnings(action="ignore"):
            dtype = np.dtype(name if isinstance(name, str) else "O")
    except (TypeError, ValueError, SyntaxError):
        return None
    return declared(description["shape"], dtype, subject) if dtype.kind in "biufc" else None


def _codecs_of(description: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each codec, those inside shards included."""
    for codec in [description.get("compressor"), *(description.get("filters") or ())]:
        if codec is not None:
            yield str(codec["id"])
    for codec in [*description.get("codecs", ()), *description.get("index_codecs", ())]:
        yield codec if isinstance(codec, str) else str(codec["name"])
        if isinstance(codec, dict) and codec["name"] == "sharding_indexed":
            yield from _codecs_of(codec["configuration"])


def _objection_to(codec: str, version: object) -> str | None:
    if version != 2 and codec in _OF_ZARR:
        return None
    name = codec.removeprefix("numcodecs.")
    if name == "pickle":
        return "holds pickled Python objects, which are never loaded"
    if name not in _OF_NUMCODECS or (version != 2 and name == codec):
        return f"uses the codec {codec!r}, which jaxckpt does not have"
    if name not in numcodecs.registry.codec_registry:
        return f"uses the codec {codec!r}, whose package is not installed"
    return None


def _of_varying_length(values: np.ndarray) -> Any:
    """Return text as NumPy's text of a fixed width, and what that cannot hold as lists."""
    items = values.reshape(-1).tolist()
    # NumPy pads with null characters, and so drops those at an item's end.
    if all(isinstance(item, str) and not item.endswith("\0") for item in items):
        width = max([1, *map(len, items)])
        if width * len(items) <= sum(map(len, items)) * 10 + _ITEM_BYTES * len(items):
            return in_memory(np.array(items, f"U{width}").reshape(values.shape))
    return values.tolist()


def _damaged(error: CorruptError, spec: ArraySpec) -> Lazy:
    """Return an array that raises its damage only when read, so that the others stay usable."""

    def read(_: Region | None) -> NoReturn:
        raise CorruptError(*error.args)

    return Lazy(spec, read)


class _Chunks(Store):
    """The chunks of a folder, for reading. Only a key that the folder has listed is ever read."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(read_only=True)
        self._arrays = arrays

    def __eq__(self, other: object) -> bool:
        return other is self

    async def exists(self, key: str) -> bool:
        return key in self._arrays.keys

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        if key not in self._arrays.keys:
            return None
        if byte_range is None:
            part = slice(None)
        elif isinstance(byte_range, RangeByteRequest):
            part = slice(byte_range.start, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            part = slice(byte_range.offset, None)
        else:
            part = slice(-byte_range.suffix, None)
        data = await asyncio.to_thread(self._arrays.read_chunk, key, part)
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> Any:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    # zarr-python's base class asks for these too, and reading an array calls none of them.

    async def set(self, key: str, value: Any) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError
