"""The members of a zip file, read at any offset. None is trusted before its CRC is checked."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from jaxckpt import limits
from jaxckpt.containers.signatures import kind_of
from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.sources.omissions import Omission, of_file, stray_bytes
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader, Range
from jaxckpt.text import printable
from jaxckpt.tree.encoding import require

_STEP = 4 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_END_RECORD = 22


def open_archive(file: FileReader) -> zipfile.ZipFile | None:
    """Return the archive that a file is, or None if it does not begin as one."""
    with parsing(file):
        return zipfile.ZipFile(file.stream) if kind_of(file.head) == "zip" else None


def extent(archive: zipfile.ZipFile, stream: IO[bytes]) -> tuple[int, int]:
    """Return where in a file an archive starts and ends."""
    start = min((info.header_offset for info in archive.infolist()), default=archive.start_dir)
    tail_start = stream.seek(max(archive.start_dir, stream.seek(0, 2) - _END_RECORD - (1 << 16)))
    record = tail_start + stream.read().rfind(b"PK\x05\x06")
    return start, record + _END_RECORD + len(archive.comment)


def unread_members(archive: zipfile.ZipFile, used: Iterable[str]) -> list[Omission]:
    """Name the members that are not `used`."""
    names = sorted({info.filename for info in archive.infolist() if not info.is_dir()} - {*used})
    return [of_file(name, "a member of the archive that is not read") for name in names]


def unread(archive: zipfile.ZipFile, file: FileReader, used: Iterable[str]) -> list[Omission]:
    """Name the members that are not `used`, and the bytes before and after the archive."""
    start, end = extent(archive, file.stream)
    before = stray_bytes(file, 0, start, "come before its content, as an earlier save would")
    return [*before, *unread_members(archive, used), *stray_bytes(file, end, file.size)]


def check_member(info: zipfile.ZipInfo, name: str) -> None:
    """Refuse a member that is encrypted, or that Python would inflate without a bound."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(f"{name} has an unusual compression, so unzip it first.")
    if info.flag_bits & _ENCRYPTED:
        raise UnsupportedError(f"{name} is encrypted, so unzip it first.")


class Member:
    """One file in an archive. `checked=False` is for a writer that left the CRC out."""

    def __init__(
        self,
        archive: zipfile.ZipFile,
        file: FileReader,
        info: zipfile.ZipInfo,
        checked: bool = True,
    ) -> None:
        self.name = printable(f"{info.filename} in {file}")
        self.size = info.file_size
        check_member(info, self.name)
        self._archive = archive
        self._file = file
        self._info = info
        self._deflated = info.compress_type == zipfile.ZIP_DEFLATED
        self._unchecked = checked
        self._lock = threading.Lock()
        self._was_checked = False
        self._stream: IO[bytes] | None = None
        self._start = self._data_offset()

    def _data_offset(self) -> int:
        info = self._info
        require(self._deflated or info.file_size == info.compress_size, "a member's size")
        stream = self._file.stream
        stream.seek(info.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        # The CRC does not cover the name, but the name is stored twice.
        text = stream.read(lengths[0]).decode("utf-8" if info.flag_bits & 0x800 else "cp437")
        require(magic == b"PK\x03\x04" and text == info.orig_filename, "a member's header")
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if start + info.compress_size > self._file.size:
            raise EOFError
        return start

    def open(self) -> IO[bytes]:
        """Return the content as a stream."""
        return self._archive.open(self._info)

    def read(self) -> bytes:
        """Return the whole content."""
        limits.check_expansion(self.size, self._info.compress_size, self.name)
        data = np.empty(self.size, np.uint8)
        self.fill([(0, data)])
        return data.tobytes()

    def fill(self, ranges: Sequence[Range]) -> None:
        """Fill some buffers. The first call reads the rest too, to check the CRC."""
        with self._lock:
            if self._unchecked:
                self._check(*ranges[0])
                ranges = ranges[1:]
                self._unchecked = False
            self._read(ranges)

    def check(self) -> None:
        """Check the CRC of a member that was opened without, once."""
        with self._lock:
            if not self._was_checked:
                self._check(0, np.empty(0, np.uint8))

    def _check(self, offset: int, buffer: np.ndarray) -> None:
        limits.check_expansion(self.size, self._file.size, self.name)
        checksum = self._checksum(0, offset, 0)
        self._read([(offset, buffer)])
        checksum = zlib.crc32(buffer.data, checksum)
        if self._checksum(offset + len(buffer), self.size, checksum) != self._info.CRC:
            raise CorruptError(
                f"{self.name} does not match its checksum. Copy or download it again."
            )
        self._was_checked = True

    def _checksum(self, start: int, stop: int, checksum: int) -> int:
        for offset in range(start, stop, _STEP):
            part = np.empty(min(_STEP, stop - offset), np.uint8)
            self._read([(offset, part)])
            checksum = zlib.crc32(part.data, checksum)
        return checksum

    def _read(self, ranges: Sequence[Range]) -> None:
        if not self._deflated:
            self._file.read([(self._start + offset, buffer) for offset, buffer in ranges])
            return
        for offset, buffer in ranges:
            self._inflate(offset, buffer)

    def _inflate(self, offset: int, buffer: np.ndarray) -> None:
        # The stream stays open between calls, so that reading in order inflates everything once.
        stream = self._stream or self.open()
        self._stream = None
        stream.seek(offset)
        for start in range(0, len(buffer), _STEP):
            part = buffer[start : start + _STEP]
            data = stream.read(len(part))
            if len(data) < len(part):
                raise EOFError
            part[:] = np.frombuffer(data, np.uint8)
        if offset + len(buffer) < self.size:
            self._stream = stream
