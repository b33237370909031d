"""Blocks: the unit that is checksummed, and compressed on request."""

import struct
import threading
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

BLOCK = 256 << 10
CHECKSUM = 16
ALIGNMENT = 64

_WIDTHS = (2, 4, 8, 16)
_SAMPLE = 2048
_codecs = threading.local()


def checksums(data: np.ndarray) -> bytes:
    """Return the checksums of the blocks in some bytes, joined."""
    view = data.data
    return b"".join([xxh3_128_digest(view[i : i + BLOCK]) for i in range(0, len(view), BLOCK)])


def count(nbytes: Any) -> Any:
    """Return how many blocks hold a size, or each of an array of sizes."""
    return -(-nbytes // BLOCK)


def planes_of(itemsize: int) -> int:
    """Return into how many byte planes the blocks of a dtype are split."""
    return itemsize if itemsize in _WIDTHS else 1


def _zstd() -> Any:
    if not hasattr(_codecs, "compressor"):
        import zstandard

        # Exponents hold no repeats worth finding, so all the gain is in the entropy coder.
        parameters = zstandard.ZstdCompressionParameters.from_level(
            1, source_size=BLOCK, min_match=7, hash_log=6
        )
        _codecs.compressor = zstandard.ZstdCompressor(compression_params=parameters)
        _codecs.decompressor = zstandard.ZstdDecompressor()
    return _codecs


def compress(block: np.ndarray, planes: int) -> bytes | np.ndarray:
    """Return a block as it is stored: shorter, or else as it is.

    The low bytes of a float are noise. They are compressed only if a sample says otherwise.
    """
    compressor = _zstd().compressor
    parts = []
    for position in range(planes):
        plane = block[position::planes].tobytes()
        sample = plane[:_SAMPLE]
        if position == planes - 1 or len(compressor.compress(sample)) < 0.9 * len(sample):
            plane = min(plane, compressor.compress(plane), key=len)
        parts.append(plane)
    stored = b"".join([struct.pack(f"<{planes}I", *map(len, parts)), *parts])
    return stored if len(stored) < len(block) else block


def decompress(stored: np.ndarray, planes: int, block: np.ndarray) -> bool:
    """Fill a block from its stored form. Return False if that is malformed."""
    if len(stored) == len(block):
        block[:] = stored
        return True
    import zstandard

    length, start = len(block) // planes, 4 * planes
    if len(stored) < start or start + sum(sizes := stored[:start].view("<u4").tolist()) != len(
        stored
    ):
        return False
    for position, size in enumerate(sizes):
        plane: Any = stored[start : start + size]
        start += size
        if size != length:
            try:
                if zstandard.frame_content_size(plane.data) != length:
                    return False
                plane = np.frombuffer(_zstd().decompressor.decompress(plane.data), np.uint8)
            except zstandard.ZstdError:
                return False
        block[position::planes] = plane
    return True
