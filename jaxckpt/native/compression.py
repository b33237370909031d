"""Compress one block without loss, for `compress=True`.

A block is split into planes: the first byte of every element, then the second, and so on. The
plane with the exponents of floats compresses well, and would not if it were mixed with the others.
A stored block is the length of each plane as a uint32, and then the planes.
"""

import struct
import threading
from typing import Any

import numpy as np
import zstandard

from jaxckpt.native.manifest import BLOCK

_SPLIT_ITEMSIZES = (2, 4, 8, 16)
_SAMPLE = 2048
_LENGTH_BYTES = 4


class _Codecs(threading.local):
    """zstandard's objects may be used by only one thread at a time, so each has its own."""

    def __init__(self) -> None:
        # Exponents hold no repeats worth finding, so all the gain is in the entropy coder.
        parameters = zstandard.ZstdCompressionParameters.from_level(
            1, source_size=BLOCK, min_match=7, hash_log=6
        )
        self.compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _planes_of(itemsize: int) -> int:
    return itemsize if itemsize in _SPLIT_ITEMSIZES else 1


def compress(block: np.ndarray, itemsize: int) -> bytes | np.ndarray:
    """Return a block as it is stored: shorter, or else as it is."""
    compressor = _codecs.compressor
    count = _planes_of(itemsize)
    planes = []
    for position in range(count):
        plane = block[position::count].tobytes()
        sample = plane[:_SAMPLE]
        # The low bytes of a float are noise, so only a sample can earn them the effort.
        is_highest = position == count - 1
        if is_highest or len(compressor.compress(sample)) < 0.9 * len(sample):
            plane = min(plane, compressor.compress(plane), key=len)
        planes.append(plane)
    lengths = struct.pack(f"<{count}I", *map(len, planes))
    stored = b"".join([lengths, *planes])
    return stored if len(stored) < len(block) else block


def decompress(stored: np.ndarray, itemsize: int, block: np.ndarray) -> bool:
    """Fill a block from its stored form. Return False if that is malformed."""
    if len(stored) == len(block):
        block[:] = stored
        return True
    count = _planes_of(itemsize)
    start = _LENGTH_BYTES * count
    if len(stored) < start:
        return False
    lengths = stored[:start].view("<u4").tolist()
    if start + sum(lengths) != len(stored):
        return False
    full_length = len(block) // count
    for position, length in enumerate(lengths):
        plane: Any = stored[start : start + length]
        start += length
        if length != full_length:
            try:
                if zstandard.frame_content_size(plane.data) != full_length:
                    return False
                plane = np.frombuffer(_codecs.decompressor.decompress(plane.data), np.uint8)
            except zstandard.ZstdError:
                return False
        block[position::count] = plane
    return True
