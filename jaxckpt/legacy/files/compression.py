"""Decompress a layer of a file, and tell how many bytes follow it."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any

from jaxckpt.containers.signatures import OLD_JOBLIB, kind_of
from jaxckpt.legacy.files.streams import BUFFER, Budget
from jaxckpt.pickles.reader import BLANK

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zlib": zlib.decompressobj,
}
KINDS = ("gzip", *_DECOMPRESSORS)

_SIGNATURE_BYTES = 64
_OPCODES_PER_STREAM = 200


def decompressed(kind: str, file: IO[bytes], budget: Budget, on_rest: Callable[[int], None]) -> Any:
    """Return something to `read` from. At its end, `on_rest` gets the number of bytes that follow.

    gzip's own reader refuses such bytes. Those of bz2 and lzma would drop them in silence.
    """
    return gzip.open(file) if kind == "gzip" else _StreamsInARow(kind, file, budget, on_rest)


class _StreamsInARow:
    """Compressed streams of one kind, as a file has them that was appended to."""

    def __init__(
        self, kind: str, file: IO[bytes], budget: Budget, on_rest: Callable[[int], None]
    ) -> None:
        self._kind = kind
        self._file = file
        self._budget = budget
        self._on_rest = on_rest
        self._begin(file.read(_SIGNATURE_BYTES))

    def _begin(self, start: bytes) -> None:
        header = OLD_JOBLIB.match(start)
        self._decompressor = _DECOMPRESSORS[self._kind]()
        self._pending = start[header.end() if header else 0 :]

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count and self._decompressor is not None:
            if self._decompressor.eof:
                self._after_stream(self._decompressor.unused_data)
            else:
                data += self._decompress(count - len(data))
        return bytes(data)

    def _decompress(self, count: int) -> bytes:
        # zlib hands back the input that it has no room for, and the other two keep it.
        needs_input = getattr(self._decompressor, "needs_input", not self._pending)
        given = self._pending or (self._file.read(BUFFER) if needs_input else b"")
        data = self._decompressor.decompress(given, count)
        if needs_input and not (given or data or self._decompressor.eof):
            raise EOFError
        self._pending = getattr(self._decompressor, "unconsumed_tail", b"")
        return data

    def _after_stream(self, rest: bytes) -> None:
        rest = rest.lstrip(BLANK)
        while len(rest) < _SIGNATURE_BYTES and (more := self._file.read(BUFFER)):
            rest = (rest + more).lstrip(BLANK)
        if kind_of(rest[:_SIGNATURE_BYTES]) == self._kind:
            self._budget.count_opcodes(_OPCODES_PER_STREAM)
            self._begin(rest)
            return
        self._decompressor = None
        self._on_rest(len(rest) + sum(map(len, iter(lambda: self._file.read(BUFFER), b""))))
