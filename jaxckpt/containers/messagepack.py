"""Read the MessagePack of `flax.serialization`, which T5X and the older Orbax use too."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack
import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CheckpointError
from jaxckpt.sources import strided
from jaxckpt.sources.lazy import Lazy
from jaxckpt.sources.parser_errors import declared, parsing
from jaxckpt.stores.base import FileReader, Range
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType, little_endian
from jaxckpt.tree.encoding import decode_dtype, require
from jaxckpt.tree.outline import ArraySpec

ARRAY = 1
COMPLEX = 2
SCALAR = 3
_TUPLE = 4
"""The codes of the extension types."""
CHUNKED = "__msgpack_chunked_array__"
IN_ORBAX_FOLDER = "PLACEHOLDER://"
"""What starts the text that stands for an array in the file of an old Orbax checkpoint."""
# For each first byte: the kind, and the width of the length that follows or else the length.
_CONTAINERS = {
    **{0x80 + n: ("map", 0, n) for n in range(16)},
    **{0x90 + n: ("list", 0, n) for n in range(16)},
    **{0xA0 + n: ("text", 0, n) for n in range(32)},
    **{0xC4 + n: ("bytes", 1 << n, 0) for n in range(3)},
    **{0xC7 + n: ("extension", 1 << n, 0) for n in range(3)},
    **{0xD4 + n: ("extension", 0, 1 << n) for n in range(5)},
    **{0xD9 + n: ("text", 1 << n, 0) for n in range(3)},
    **{0xDC + n: ("list", 2 << n, 0) for n in range(2)},
    **{0xDE + n: ("map", 2 << n, 0) for n in range(2)},
}
# MessagePack has no signature. So a file is known by how it starts: with any nested lists and
# maps, and then a text key or an array.
_TEXT_KEY = rb"[\xa0-\xbf\xd9-\xdb]"
_LEAF = rb"([\xd7\xd8]|\xc7.|\xc8..|\xc9....)[\x01\x03]\x93"
_MAP = rb"([\x81-\x8f]|\xde..|\xdf\0...)"
_LIST = rb"([\x91-\x9f]|\xdc..)"
_INT_KEY = rb"([\x00-\x7f\xe0-\xff]|[\xcc\xd0].|[\xcd\xd1]..|[\xce\xd2].{4}|[\xcf\xd3].{8})"
_START = rb"(?s)\x80\Z|(%b|%b%b)*(%b%b|%b)" % (_LIST, _MAP, _INT_KEY, _MAP, _TEXT_KEY, _LEAF)
_NUMBER_WIDTHS = {0xCA: 4, 0xCB: 8, **{0xCC + n: 1 << n % 4 for n in range(8)}}


def begins(head: bytes) -> bool:
    """Tell whether a file's first bytes are those of a tree."""
    return re.match(_START, head[:64]) is not None


def read_tree(file: FileReader) -> tuple[Any, bytes]:
    """Return a file's tree of `Lazy` arrays, and its embedded outline. Call it while `parsing`."""
    reader = _Reader(file)
    tree = reader.read(0)
    require(file.stream.tell() == reader.size, "what follows its tree")
    return tree, reader.embedded


def first_bytes(file: FileReader) -> bytes:
    """Return the start of the first value in a file's dict, if that value is bytes."""
    with contextlib.suppress(CheckpointError), parsing(file):
        return _Reader(file).first_bytes()
    return b""


def mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    """Return a tree in which every leaf has been changed, and every dict after its children."""
    if type(node) in (list, tuple):
        return type(node)(mapped(child, change) for child in node)
    if type(node) is dict:
        return change({key: mapped(child, change) for key, child in node.items()})
    return change(node)


class _Reader:
    """Walks over the containers itself, because msgpack would load each array to get past it."""

    def __init__(self, file: FileReader) -> None:
        self.file = file.stream
        self.size = file.size
        self.fill = file.read
        self.name = printable(file)
        self.embedded = b""
        self.nodes = 0
        self.offsets: dict[Lazy, int] = {}
        self.file.seek(0)

    def read(self, depth: int) -> Any:
        first = self._take(1)
        if first[0] not in _CONTAINERS:
            return msgpack.unpackb(first + self._take(_NUMBER_WIDTHS.get(first[0], 0)))
        kind, length = self._length(first[0])
        if kind in ("text", "bytes"):
            return self._take(length).decode() if kind == "text" else self._take(length)
        if kind == "extension":
            return self._extension(self._take(1)[0], length, depth)
        self.nodes += self._within(length)
        limits.NODES.check(self.nodes, self.name)
        limits.NESTING.check(depth, self.name)
        if kind == "list":
            return [self.read(depth + 1) for _ in range(length)]
        items = [(self.read(depth + 1), self.read(depth + 1)) for _ in range(length)]
        # Our Flax writer stores its outline as an extra value of the root's first key.
        if depth == 0 and length > 1 and items[0][0] == items[1][0] and type(items[0][1]) is bytes:
            self.embedded = items.pop(0)[1]
        mapping = dict(items)
        require(len(mapping) == len(items), "a key that it gives twice")
        require(not any(isinstance(key, Lazy) for key in mapping), "a key")
        return self._joined(mapping) if CHUNKED in mapping else mapping

    def first_bytes(self) -> bytes:
        require(self._length(self._take(1)[0])[0] == "map", "its root")
        self.read(1)
        kind, length = self._length(self._take(1)[0])
        return self.file.read(min(length, 64)) if kind == "bytes" else b""

    def _within(self, length: int) -> int:
        if length > self.size - self.file.tell():
            raise EOFError
        return length

    def _take(self, length: int) -> bytes:
        data = self.file.read(length if length < 4096 else self._within(length))
        if len(data) < length:
            raise EOFError
        return data

    def _length(self, first: int) -> tuple[str, int]:
        kind, width, length = _CONTAINERS[first]
        return kind, int.from_bytes(self._take(width), "big") if width else length

    def _extension(self, code: int, length: int, depth: int) -> Any:
        end = self.file.tell() + self._within(length)
        require(code in (ARRAY, COMPLEX, SCALAR, _TUPLE), f"its extension type {code}")
        limits.NESTING.check(depth, self.name)
        if code in (ARRAY, SCALAR):
            leaf: Any = self._array(code, depth)
        else:
            items = self.read(depth + 1)
            leaf = complex(*items) if code == COMPLEX else tuple(items)
        require(self.file.tell() == end, "the length of a leaf")
        return leaf

    def _array(self, code: int, depth: int) -> Lazy:
        require(self._take(1) == b"\x93", "an array's header")
        shape = self.read(depth + 1)
        name = self.read(depth + 1)
        spec = declared(shape, _dtype(name), self.name)
        kind, length = self._length(self._take(1)[0])
        require(kind == "bytes" and length == spec.nbytes, "an array's length")
        offset = self.file.seek(self._within(length), 1) - length
        if code == SCALAR and not spec.shape:
            spec = ArraySpec((), spec.dtype, "scalar")
        array = strided.stored_array(spec, self.fill, offset)
        self.offsets[array] = offset
        return array

    def _joined(self, chunked: dict[str, Any]) -> Lazy:
        """Return an array that Flax has cut into flat chunks."""
        shape = _as_list(chunked["shape"])
        chunks = _as_list(chunked["chunks"])
        offsets = [self.offsets[chunk] for chunk in chunks]
        spec = declared(shape, chunks[0].spec.dtype, self.name)
        starts = [0, *itertools.accumulate(chunk.spec.nbytes for chunk in chunks)]
        alike = all(chunk.spec.dtype == spec.dtype for chunk in chunks)
        require(alike and starts[-1] == spec.nbytes, "a chunked array")

        def in_chunks(offset: int, buffer: np.ndarray) -> Iterator[Range]:
            while len(buffer):
                number = bisect.bisect_right(starts, offset) - 1
                part = buffer[: starts[number + 1] - offset]
                yield offsets[number] + offset - starts[number], part
                offset = offset + len(part)
                buffer = buffer[len(part) :]

        def fill(ranges: Sequence[Range]) -> None:
            parts = (part for offset, buffer in ranges for part in in_chunks(offset, buffer))
            self.fill(sorted(parts, key=lambda part: part[0]))

        return strided.stored_array(spec, fill, 0)


def _as_list(numbered: dict[str, Any]) -> list[Any]:
    """Return a list that Flax has stored as a dict with the keys "0", "1" and so on."""
    return [numbered[str(index)] for index in range(len(numbered))]


def _dtype(name: Any) -> DType:
    name = name.decode() if isinstance(name, bytes) else name
    if name == "bool" or name.startswith(("datetime64", "timedelta64")):
        return little_endian(np.dtype(name))
    return little_endian(decode_dtype(name))
