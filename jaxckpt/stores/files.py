"""Local files, read and written past the page cache where that is faster and allowed."""

import contextlib
import errno
import functools
import io
import os
import stat
from collections.abc import Iterator, Sequence

import numpy as np

from jaxckpt.stores import system
from jaxckpt.stores.base import Bytes, FileReader, FileWriter, Range, Store, changed
from jaxckpt.stores.buffers import PAGE, Pool, address, padded

DIRECT_FROM = 1 << 20
"""Smaller files go through the page cache, where they cost little and stay warm."""


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Add the path to an `OSError` from a call that knew only a descriptor."""
    try:
        yield
    except OSError as error:
        # NFS reports a file that another client has deleted as a stale handle.
        if error.errno == errno.ESTALE and not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, "Deleted while it was open", path) from error
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise


def open_regular(path: str) -> tuple[int, int]:
    """Open a file for reading, and return its descriptor and size. A pipe cannot make it hang."""
    # Windows has no O_NONBLOCK, and no pipes among its files.
    descriptor = os.open(path, os.O_RDONLY | system.BINARY | getattr(os, "O_NONBLOCK", 0))
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    if hasattr(os, "O_NONBLOCK"):
        os.set_blocking(descriptor, True)
    return descriptor, status.st_size


class LocalWriter(FileWriter):
    """Writes a file from start to end, with direct I/O if it is large.

    It never preallocates or truncates, which mounted buckets do slowly or not at all. Direct I/O
    takes only whole pages, so other bytes are first gathered in an aligned buffer from `staging`.
    """

    def __init__(self, path: str, size: int, staging: Pool) -> None:
        self._path = path
        self._staging = staging
        self._descriptor = os.open(
            path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY, 0o666
        )
        self._direct = size >= DIRECT_FROM and system.set_direct(self._descriptor, True)
        self._buffer = staging.take() if self._direct else None
        self._held = 0
        """How many bytes at the start of the buffer are still to be written."""
        self._takes_any_address = True
        """Until the file system refuses a direct write from memory that is not aligned."""

    def write(self, data: Bytes) -> None:
        rest = data if type(data) is np.ndarray else np.frombuffer(data, np.uint8)
        buffer = self._buffer
        if buffer is None:
            self._write_all(rest)
            return
        if len(rest) >= DIRECT_FROM and self._held % PAGE == 0:
            rest = self._write_in_place(rest, buffer)
        while self._held + len(rest) >= len(buffer):
            room = len(buffer) - self._held
            buffer[self._held :] = rest[:room]
            self._write_all(buffer)
            self._held = 0
            rest = rest[room:]
        buffer[self._held : self._held + len(rest)] = rest
        self._held += len(rest)

    def _write_in_place(self, data: np.ndarray, buffer: np.ndarray) -> np.ndarray:
        """Write whole pages with no copy, if the file system allows it, and return the rest."""
        if not self._takes_any_address and address(data) % PAGE:
            return data
        self._write_all(buffer[: self._held])
        self._held = 0
        whole_pages = data[: len(data) // PAGE * PAGE]
        with naming(self._path):
            try:
                written = os.write(self._descriptor, whole_pages.data)
                return data[written:]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        self._takes_any_address = False
        return data

    def end(self) -> None:
        if self._buffer is None:
            return
        in_whole_pages = self._held // PAGE * PAGE
        self._write_all(self._buffer[:in_whole_pages])
        if in_whole_pages < self._held:  # Direct I/O cannot write the last part of a page.
            with naming(self._path):
                self._direct = system.set_direct(self._descriptor, False)
            self._write_all(self._buffer[in_whole_pages : self._held])
        self._give_back()

    def finish(self) -> None:
        self.end()
        with naming(self._path):
            system.flush(self._descriptor)
            self._close_descriptor()  # A network file system may report a failed write only now.

    def close(self) -> None:
        if self._descriptor >= 0:
            with contextlib.suppress(OSError):
                self._close_descriptor()
        self._give_back()

    def _close_descriptor(self) -> None:
        # Even a close that fails frees the number for another file, so it is forgotten first.
        descriptor = self._descriptor
        self._descriptor = -1
        os.close(descriptor)

    def _give_back(self) -> None:
        if self._buffer is not None:
            self._staging.give_back(self._buffer)
            self._buffer = None

    def _write_all(self, data: np.ndarray) -> None:
        with naming(self._path):
            while len(data):
                try:
                    done = os.write(self._descriptor, data.data)
                except OSError as error:
                    if not self._direct or error.errno != errno.EINVAL:
                        raise
                    # Some file systems accept the flag for direct I/O and then refuse the write.
                    # All refuse it after a short write has left the position unaligned.
                    self._direct = system.set_direct(self._descriptor, False)
                    continue
                if not done:
                    raise OSError(errno.EIO, "The file system accepts no more bytes")
                data = data[done:]


class LocalReader(FileReader):
    """Reads a file through the page cache, or with direct I/O.

    Args:
        bounce: Aligned buffers, through which direct I/O can fill memory that is not aligned.
            If they are given, a large file that is not in the cache is read with direct I/O.
    """

    def __init__(self, folder: Store, name: str, bounce: Pool | None) -> None:
        super().__init__(folder, name)
        self._path = os.path.join(folder.location, name)
        self._bounce = bounce
        self._plain, self._size = open_regular(self._path)
        self._modified = None if bounce else os.fstat(self._plain).st_mtime_ns
        self._second: int | None = None
        """A descriptor for direct I/O, so that `stream` can go on using the plain one."""
        self._direct = False
        if bounce and self._size >= DIRECT_FROM and not system.is_cached(self._plain, self._size):
            with contextlib.suppress(OSError):
                self._second = open_regular(self._path)[0]
                self._direct = system.set_direct(self._second, True)

    @property
    def size(self) -> int:
        return self._size

    @functools.cached_property
    def stream(self) -> io.BufferedReader:
        return open(self._plain, "rb", closefd=False)

    def read(self, ranges: Sequence[Range]) -> None:
        with naming(self._path):
            for offset, buffer in ranges:
                if offset + len(buffer) > self._size:
                    raise EOFError(self._path)
                if self._direct:
                    try:
                        self._read_direct(offset, buffer)
                        continue
                    except OSError as error:
                        if error.errno != errno.EINVAL:
                            raise
                        self._direct = False
                self._fill(self._plain, offset, buffer, len(buffer))

    def check_unchanged(self) -> None:
        with naming(self._path):
            now = os.fstat(self._plain)
        was_written = self._modified is not None and now.st_mtime_ns != self._modified
        if was_written or now.st_size != self._size:
            raise changed(self._path)

    def _read_direct(self, offset: int, buffer: np.ndarray) -> None:
        assert self._second is not None and self._bounce is not None
        if offset % PAGE == 0 and address(buffer) % PAGE == 0:
            in_whole_pages = len(buffer) // PAGE * PAGE
            self._fill(self._second, offset, buffer[:in_whole_pages], in_whole_pages)
            offset += in_whole_pages
            buffer = buffer[in_whole_pages:]
        # For the rest, the pages around it are read into an aligned buffer, and it is copied out.
        while len(buffer):
            with self._bounce.borrow() as bounce:
                skip = offset % PAGE
                end = min(skip + len(buffer), len(bounce))
                self._fill(self._second, offset - skip, bounce[: padded(end, PAGE)], end)
                buffer[: end - skip] = bounce[skip:end]
            offset += end - skip
            buffer = buffer[end - skip :]

    def _fill(self, descriptor: int, offset: int, buffer: np.ndarray, needed: int) -> None:
        """Read at least `needed` bytes. A buffer of whole pages may reach past the file's end."""
        done = 0
        while done < needed:
            got = system.read_at(descriptor, buffer[done:], offset + done)
            if not got:
                raise EOFError(self._path)
            done += got

    def close(self) -> None:
        if "stream" in vars(self):  # To ask for the cached property would open it.
            self.stream.close()
        # The system gives these numbers to other files, which a late read must never reach.
        descriptors = (self._plain, self._second)
        self._plain = -1
        self._second = None
        for descriptor in descriptors:
            if descriptor is not None and descriptor >= 0:
                os.close(descriptor)
