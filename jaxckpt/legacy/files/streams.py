"""The layers of a file as streams, which keep within limits and fail with our errors."""

import io
from typing import Any

from jaxckpt import limits
from jaxckpt.errors import UnsupportedError
from jaxckpt.sources.parser_errors import parsing
from jaxckpt.stores.base import FileReader

BUFFER = 1 << 14
_LARGEST_READ = 1 << 20
_OPCODES_PER_STORED_BYTE = 10


class Budget:
    """What one file has cost so far, over all its layers, beside the bytes that it really has."""

    def __init__(self, name: object) -> None:
        self.name = name
        self.size = 0
        self.consumed = 0
        self.expanded = 0
        self.opcodes = 0

    @property
    def stored(self) -> int:
        """The bytes read from disk. Members of a zip may overlap, so one may be read twice."""
        return min(self.consumed, self.size)

    def count_bytes(self, count: int) -> None:
        """Account for bytes that came out of a layer."""
        self.expanded += count
        limits.check_expansion(self.expanded, self.stored, self.name)

    def count_opcodes(self, count: int) -> None:
        """Account for opcodes that came out of a layer."""
        self.opcodes += count
        allowance = _OPCODES_PER_STORED_BYTE * self.stored
        limits.EXPANDED_OPCODES.check(self.opcodes, self.name, allowance=allowance)


class _CountedFile(io.RawIOBase):
    def __init__(self, file: FileReader, budget: Budget) -> None:
        self._stream = file.stream
        self._budget = budget
        self.seek(0)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        count = self._stream.readinto(buffer)
        self._budget.consumed += count
        return count


def counted(file: FileReader, budget: Budget) -> io.BufferedReader:
    """Return a file as a stream, and add what is read from it to the budget."""
    budget.size += file.size
    return io.BufferedReader(_CountedFile(file, budget), BUFFER)


class _Layer(io.RawIOBase):
    def __init__(self, inner: Any, name: object, budget: Budget) -> None:
        self._inner = inner
        self._name = name
        self._budget = budget

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        try:
            with parsing(self._name):
                data = self._inner.read(min(len(buffer), _LARGEST_READ))
        except MemoryError:  # xz allocates the dictionary that its header declares.
            raise UnsupportedError(f"{self._name} needs more memory than there is.") from None
        self._budget.count_bytes(len(data))
        buffer[: len(data)] = data
        return len(data)


class Stream(io.BufferedReader):
    """What comes out of one layer of a file. It cannot seek, and the budget is told of it."""

    def __init__(self, inner: Any, name: object, budget: Budget) -> None:
        super().__init__(_Layer(inner, name, budget), BUFFER)
        self.count_opcodes = budget.count_opcodes

    def whole(self) -> io.BytesIO:
        """Return the rest as a file that can seek."""
        file = io.BytesIO()
        while chunk := self.read(_LARGEST_READ):
            file.write(chunk)
        file.seek(0)
        return file
