"""A reader written from docs/format.md alone. It imports nothing of jaxckpt."""

import itertools
from collections import OrderedDict
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of its dtypes)
import msgpack
import numpy as np
import zstandard
from xxhash import xxh3_128_digest

BLOCK = 262_144


def read(folder):
    """Return the tree, with NumPy leaves and dicts in place of classes, and the metadata."""
    envelope = msgpack.unpackb(Path(folder, "manifest.msgpack").read_bytes())
    assert (envelope["magic"], envelope["version"]) == ("jaxckpt", 1)
    assert xxh3_128_digest(envelope["body"], seed=1) == envelope["checksum"]
    body = msgpack.unpackb(envelope["body"])
    arrays, entries = list(read_arrays(folder, body)), []
    for kind, *rest in body["tree"]:
        if kind in ("value", "array"):
            entries.append(value(rest[0]) if kind == "value" else arrays[rest[0]])
            continue
        children = [arrays[c] if c >= 0 else entries[-c - 1] for c in rest[1]]
        if rest[0] is not None:
            entries.append(dict(zip(map(value, rest[0]), children, strict=True)))
        else:
            entries.append(None if kind == "none" else SEQUENCES.get(kind, list)(children))
    return entries[-1], value(body["metadata"])


def read_arrays(folder, body):
    files = [Path(folder, name).read_bytes() for name, _, _ in body["files"]]
    assert [len(data) for data in files] == [size for _, size, _ in body["files"]]
    numbers = np.frombuffer(body["piece_files"], "<u4").tolist()
    pieces = zip(numbers, np.frombuffer(body["piece_offsets"], "<u8").tolist(), strict=True)
    checksums = iter(np.frombuffer(body["checksums"], "V16").tolist())
    stored_sizes = iter(np.frombuffer(body["block_sizes"], "<u4").tolist())
    for number in np.frombuffer(body["arrays"], "<u4"):
        kind = body["types"][number]
        array = np.empty(kind["shape"], kind["dtype"])
        on_disk = np.dtype(kind["dtype"].replace(">", "<"))
        cells = itertools.product(*map(itertools.pairwise, kind["cuts"])) if array.nbytes else ()
        for cell in cells:
            target = array[(*itertools.starmap(slice, cell), ...)]
            file, offset = next(pieces)
            assert offset % 64 == 0
            data = b""
            while len(data) < target.nbytes:
                size = min(BLOCK, target.nbytes - len(data))
                stored = next(stored_sizes, size)
                block = expand(files[file][offset : offset + stored], size, array.itemsize)
                assert xxh3_128_digest(block) == next(checksums)
                data, offset = data + block, offset + stored
            target[...] = np.frombuffer(data, on_disk).reshape(target.shape)
        yield array


def expand(stored, size, itemsize):
    if len(stored) == size:
        return stored
    n = itemsize if itemsize in (2, 4, 8, 16) else 1
    block, start = bytearray(size), 4 * n
    for i, length in enumerate(np.frombuffer(stored[:start], "<u4").tolist()):
        plane = stored[start : start + length]
        block[i::n] = zstandard.decompress(plane) if length < size // n else plane
        start += length
    return bytes(block)


SEQUENCES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}


def value(data):
    if not isinstance(data, list):
        return data
    tag, *rest = data
    if tag in SEQUENCES:
        return SEQUENCES[tag](map(value, rest))
    if tag in ("dict", "OrderedDict"):
        items = zip(map(value, rest[::2]), map(value, rest[1::2]), strict=True)
        return dict(items) if tag == "dict" else OrderedDict(items)
    if tag in ("array", "scalar"):
        array = np.frombuffer(rest[2], rest[0]).reshape(rest[1])
        return array if tag == "array" else array[()]
    if tag == "int":
        return int.from_bytes(rest[0], "little", signed=True)
    return {"complex": complex, "bytearray": bytearray}[tag](*rest)
