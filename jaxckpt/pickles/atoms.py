"""Lines and strings of a pickle. A long string is decoded in chunks, straight into one buffer."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from jaxckpt.pickles.nodes import Blob, ByteString

LONG = 1024
"""A string of this many bytes becomes a `Blob`."""
_CHUNK = 1 << 18
_LONGEST_LINE = 1 << 16
_LONGEST_ESCAPE = len(r"\U0010ffff")


class Atoms:
    """Reads atoms from a stream. Raises `EOFError` if it is cut, and `ValueError` if damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end: int | None = None
        if file.seekable():
            start = file.tell()
            self._end = file.seek(0, io.SEEK_END)
            file.seek(start)
        self.crlf = False
        """Whether the last line ended as on Windows."""
        self._padding = b""

    def take(self, count: int) -> bytes:
        """Read a few bytes."""
        data = self._file.read(count)
        if len(data) != count:
            raise EOFError
        return data

    def line(self) -> bytes:
        """Read a line that holds a number or a name."""
        line = self._file.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            if b"\r" in line:
                raise ValueError("its line ends were changed to bare carriage returns")
            raise EOFError if len(line) < _LONGEST_LINE else ValueError("a line has no end")
        self.crlf = line.endswith(b"\r\n")
        text = line.rstrip()
        if len(line) - len(text) > len(self._padding) + 1:
            self._padding = line[len(text) : -1]
        return text

    def integer(self) -> int:
        """Read an `int` or a `bool` of protocol 0."""
        text = self.line()
        return text == b"01" if text in (b"00", b"01") else int(text)

    def real(self) -> float:
        """Read a `float` of protocol 0."""
        text = self.line()
        if b"#" in text:  # Python 2.5 on Windows wrote `1.#INF` and `-1.#IND`.
            return float(text.partition(b"1")[0] + (b"inf" if b"INF" in text else b"nan"))
        return float(text)

    def buffer(self, count: int) -> memoryview:
        """Read bytes into new writable memory, never allocating more than the stream holds."""
        if self._end is None:
            grown = bytearray()
            for chunk in self._chunks(count):
                grown += chunk
            return memoryview(grown)
        if count > self._end - self._file.tell():
            raise EOFError
        # NumPy asks for huge pages, which makes filling the buffer several times cheaper.
        data = np.empty(count, np.uint8).data
        if self._file.readinto(data) != count:  # type: ignore[attr-defined]
            raise EOFError
        return data

    def string(self, count: int) -> ByteString | Blob:
        """Read a counted Python 2 `str`."""
        if count < LONG:
            return ByteString(self.take(count), "latin-1")
        return Blob("string", self.buffer(count))

    def binary(self, count: int) -> bytes | Blob:
        """Read counted `bytes`."""
        return self.take(count) if count < LONG else Blob("bytes", self.buffer(count))

    def unicode(self, count: int) -> str | Blob:
        """Read counted text."""
        if count < LONG:
            return str(self.take(count), "utf-8", "surrogatepass")
        return _join_text(codecs.iterdecode(self._chunks(count), "utf-8", "surrogatepass"))

    def quoted_string(self) -> ByteString | Blob:
        """Read a Python 2 `str` of protocol 0."""
        data = bytearray()
        for chunk in self._escaped_pieces(bytes.rstrip):
            data += codecs.escape_decode(chunk)[0]
        if len(data) < 2 or data[0] != data[-1] or data[0] not in b"'\"":
            raise ValueError("a string has lost its quotes")
        del data[-1], data[0]
        if len(data) < LONG:
            return ByteString(data, "latin-1")
        return Blob("string", memoryview(data))

    def escaped_unicode(self) -> str | Blob:
        """Read text of protocol 0."""
        chunks = self._escaped_pieces(self._without_line_end)
        return _join_text(str(chunk, "raw-unicode-escape") for chunk in chunks)

    def _without_line_end(self, line: bytes) -> bytes:
        # A transfer as text may have padded every line. A string can itself end in a space or a
        # carriage return, so no more is stripped than the padding that other lines have shown.
        return line[: max(len(line[:-1].rstrip(self._padding)), len(line) - 1 - len(self._padding))]

    def _chunks(self, count: int) -> Iterator[bytes]:
        for start in range(0, count, _CHUNK):
            yield self.take(min(_CHUNK, count - start))

    def _escaped_pieces(self, trim: Callable[[bytes], bytes]) -> Iterator[bytes]:
        """Yield one line in chunks, none of which ends inside an escape or a line end."""
        held = b""
        while not (chunk := self._file.readline(_CHUNK)).endswith(b"\n"):
            if not chunk:
                raise EOFError
            held += chunk
            cut = max(0, len(held) - _LONGEST_ESCAPE)
            last = held.rfind(b"\\", max(0, cut - _LONGEST_ESCAPE), cut)
            if last >= 0:
                before = last - len(held[:last].rstrip(b"\\"))
                cut = last - before % 2
            yield held[:cut]
            held = held[cut:]
        yield trim(held + chunk)


def _join_text(chunks: Iterable[str]) -> Any:
    """Join text. Python 3 spells bytes as Latin-1 text under protocols 0 to 2."""
    data = bytearray()
    chunks = iter(chunks)
    for chunk in chunks:
        try:
            data += chunk.encode("latin-1")
        except UnicodeEncodeError:
            return "".join((data.decode("latin-1"), chunk, *chunks))
    return data.decode("latin-1") if len(data) < LONG else Blob("unicode", memoryview(data))
