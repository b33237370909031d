"""A folder on a local or mounted file system. It needs no locks, and no renaming of folders.

Files are read and written past the page cache, where that is faster and allowed. A file is replaced
by writing under a hidden name and renaming, so that a crash leaves the old content or the new. The
system calls that differ between platforms come last, each with its fallback.
"""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from typing import IO, Any, Literal

import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.runtime.threads import cores
from jaxckpt.stores import names
from jaxckpt.stores.base import (
    Bytes,
    Entry,
    FileReader,
    FileWriter,
    Range,
    Replace,
    Store,
    already_there,
    changed,
)
from jaxckpt.stores.buffers import PAGE, Pool, address, padded, shared_pool

if sys.platform != "win32":
    import fcntl

_DIRECT_FROM = 1 << 20
"""Smaller files go through the page cache, where they cost little and stay warm."""

_BINARY: int = getattr(os, "O_BINARY", 0)
"""The flag without which Windows translates line ends. Other systems have none."""
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)
_SAMPLES = 8
_SEEKING = threading.Lock()
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


# --- A folder ---


class LocalStore(Store):
    """A folder by its path."""

    writers = 4
    read_size = 4 << 20
    file_mode = 0o666
    """Who may read and write the files that `create` makes, as far as the umask allows."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.path.expanduser(os.fsdecode(path))
        if not text:
            raise UnsupportedError("The path is empty. Name the checkpoint's folder.")
        if "\0" in text:
            raise UnsupportedError(f"The path {text!r} holds a NUL character. Remove it.")
        self.location = _absolute(text)
        self.typed_as_folder = not os.path.basename(text)

    # A run makes thousands of stores only to list them, so these wait for their first use.
    @functools.cached_property
    def path(self) -> Path:  # type: ignore[override]
        return Path(self.location)

    @functools.cached_property
    def readers(self) -> int:  # type: ignore[override]
        return min(16, 2 * cores())

    @functools.cached_property
    def _staging(self) -> Pool:
        return Pool(4 << 20)

    @functools.cached_property
    def _bounce(self) -> Pool:
        return shared_pool(4 << 20)

    def _path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self._path(name))

    def split(self) -> tuple["LocalStore", str]:
        return LocalStore(self.path.parent), self.path.name

    def kind(self) -> Literal["folder", "file", "other"] | None:
        if not self.path.exists():
            return None
        if self.path.is_dir():
            return "folder"
        return "file" if self.path.is_file() else "other"

    def stays_inside(self, name: str, beside: str | None = None) -> bool:
        folders = [self.path]
        if beside:
            # After `ln -s model/* .`, an index and its parts are all links into one other folder.
            folders.append(Path(os.path.realpath(self.path / beside)).parent)
        return any(_is_within(self.path / name, folder) for folder in folders)

    def tensorstore_spec(self, *, read_only: bool = False) -> dict[str, Any]:
        return {"driver": "file", "path": os.path.join(self.location, "")}

    def list(self) -> dict[str, Entry]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.location) as listing:
            entries = {}
            for item in listing:
                entry = _entry(item)
                if entry is not None:
                    entries[item.name] = entry
            return entries
        return {}

    def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        entries = {}
        for name in names:
            entry = _entry(self._path(name))
            if entry is not None:
                entries[name] = entry
        return entries

    def refresh(self) -> None:
        # NFS remembers for up to a minute that a name was absent, until its folder is listed again.
        for folder in (*reversed(self.path.parents), self.path):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                next(listing, None)

    def names(self) -> Set[str]:
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.location))
        return set()

    def get(self, name: str, attempts: int = 4) -> bytes:
        try:
            with naming(self._path(name)), self.open(name) as file:
                return file.stream.read()
        except NotADirectoryError:
            raise FileNotFoundError(errno.ENOENT, "Not a folder", self.location) from None
        except OSError as error:
            # On NFS, a file that another client replaces fails to be read, even if it is open.
            if error.errno != errno.ESTALE or attempts == 1:
                raise
        return self.get(name, attempts - 1)

    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        return LocalReader(self, name, self._bounce if in_bulk else None)

    def replace(
        self, name: str, *, overwrite: bool = True, size: int = 0
    ) -> AbstractContextManager[IO[bytes]]:
        self.prepare()
        return replacing(self.path / name, overwrite)

    def prepare(self) -> None:
        # A new folder is durable once the folder above it is synced. That is done even if this one
        # exists already, since whoever made it may have died before syncing.
        unsynced = [self.location]
        while not os.path.exists(parent := os.path.dirname(unsynced[-1])):
            if parent == unsynced[-1]:
                raise OSError(errno.ENODEV, "No such drive. Connect it, or check the path", parent)
            unsynced.append(parent)
        os.makedirs(os.path.realpath(self.location), exist_ok=True)
        for folder in unsynced:
            flush_folder(os.path.dirname(os.path.realpath(folder)))

    def create(self, name: str, size: int) -> FileWriter:
        try:
            return _LocalWriter(self._path(name), size, self._staging, self.file_mode)
        except FileNotFoundError:  # Another writer failed, and removed the empty folder.
            self.prepare()
            return _LocalWriter(self._path(name), size, self._staging, self.file_mode)

    def link(self, other: Store, name: str, new_name: str) -> bool:
        if not isinstance(other, LocalStore):
            return False
        try:
            os.link(os.path.realpath(other._path(name)), self._path(new_name))
        except OSError:
            return False
        return True

    def publish(self, name: str, data: bytes, *, replace: Replace, scratch: str) -> None:
        with contextlib.closing(self.create(scratch, 0)) as file:
            file.write(data)
            file.finish()
        draft = self._path(scratch)
        target = self._path(name)
        if callable(replace):
            is_there = os.path.lexists(target)
            if not replace(is_there):
                raise FileExistsError(errno.EEXIST, "Another writer was first", target)
            try:
                if is_there:
                    os.replace(draft, target)
                else:
                    _move_without_replacing(draft, target)
            except FileNotFoundError:  # Another writer has deleted the draft, to stop this one.
                raise FileExistsError(errno.EEXIST, "Another writer was first", target) from None
        elif replace:
            os.replace(draft, target)
        else:
            _move_without_replacing(draft, target)
        self.sync()

    def sync(self) -> None:
        with naming(self.location):
            flush_folder(self.location)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(name))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.location)


def _absolute(path: str) -> str:
    """Return the absolute path of the folder that the system would open. A last link stays one."""
    parts = PurePath(path).parts if ".." in path else ()
    if ".." not in parts:
        return os.path.abspath(path)
    # abspath would drop `link/..` as text, but the system goes to the parent of the link's target.
    # So the path is resolved up to its last `..`.
    end = len(parts) - parts[::-1].index("..")
    return os.path.join(os.path.realpath(PurePath(*parts[:end])), *parts[end:])


def _entry(item: os.DirEntry[str] | str) -> Entry | None:
    """Describe an item of a listing, or a path. None means that nothing is there any more."""
    path = item if isinstance(item, str) else item.path
    try:
        status = os.stat(path) if isinstance(item, str) else item.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            if not os.path.islink(path):
                return None
            reason = "The link leads nowhere. Bring back its target, or remove it"
            return Entry(0, time.time(), error=OSError(errno.ENXIO, reason, path), is_link=True)
        error.filename = path
        return Entry(0, time.time(), error=error)
    inode = (status.st_dev, status.st_ino) if status.st_ino else None
    is_folder = stat.S_ISDIR(status.st_mode)
    is_link = os.path.islink(path) if isinstance(item, str) else item.is_symlink()
    is_special = not (is_folder or stat.S_ISREG(status.st_mode))
    return Entry(
        size=status.st_size,
        modified=status.st_mtime,
        is_folder=is_folder,
        inode=inode,
        is_link=is_link,
        is_special=is_special,
        links=status.st_nlink,
    )


def _is_within(path: Path, folder: Path) -> bool:
    """Tell whether a path belongs to a folder once every link is followed.

    In Hugging Face's cache, a snapshot's files are links into the model's or the cache's blobs.
    """
    folder = Path(os.path.realpath(folder))
    allowed = [folder]
    for above in folder.parents:
        if above.name == "snapshots":
            model = above.parent
            allowed += [model / "blobs", model.parent / "blobs"]
    target = Path(os.path.realpath(path))
    return any(target.is_relative_to(place) for place in allowed)


# --- Reading and writing a file ---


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


def _open_regular(path: str) -> tuple[int, int]:
    """Open a file for reading, and return its descriptor and size. A pipe cannot make it hang."""
    # Windows has no O_NONBLOCK, and no pipes among its files.
    descriptor = os.open(path, os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0))
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    if hasattr(os, "O_NONBLOCK"):
        os.set_blocking(descriptor, True)
    return descriptor, status.st_size


class _LocalWriter(FileWriter):
    """Writes a file from start to end, with direct I/O if it is large.

    It never preallocates or truncates, which mounted buckets do slowly or not at all. Direct I/O
    takes only whole pages, so other bytes are first gathered in an aligned buffer from `staging`.
    """

    def __init__(self, path: str, size: int, staging: Pool, mode: int) -> None:
        self._path = path
        self._staging = staging
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode)
        self._direct = size >= _DIRECT_FROM and set_direct(self._descriptor, True)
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
        if len(rest) >= _DIRECT_FROM and self._held % PAGE == 0:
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
                self._direct = set_direct(self._descriptor, False)
            self._write_all(self._buffer[in_whole_pages : self._held])
        self._give_back()

    def finish(self) -> None:
        self.end()
        with naming(self._path):
            flush(self._descriptor)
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
                    self._direct = set_direct(self._descriptor, False)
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
        self._plain, self._size = _open_regular(self._path)
        self._modified = None if bounce else os.fstat(self._plain).st_mtime_ns
        self._second: int | None = None
        """A descriptor for direct I/O, so that `stream` can go on using the plain one."""
        self._direct = False
        if bounce and self._size >= _DIRECT_FROM and not is_cached(self._plain, self._size):
            with contextlib.suppress(OSError):
                self._second = _open_regular(self._path)[0]
                self._direct = set_direct(self._second, True)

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
            got = read_at(descriptor, buffer[done:], offset + done)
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


# --- Replacing a file in one step ---


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside a target, and remove whatever is there at the end.

    Drafts that dead processes have left in the folder are removed first.
    """
    for name in os.listdir(target.parent):
        save = names.save_of(name[1:]) if name.startswith(".") else None
        if save is not None and names.has_ended(save):
            _remove(target.with_name(name))
    with names.new_save() as save:
        draft = target.with_name(f".{names.scratch_file(save, 'draft')}")
        try:
            yield draft
        except OSError as error:
            # The user knows the target, and has never heard of the draft.
            if error.errno is not None and error.filename in (None, draft, str(draft)):
                error.filename = str(target)
            raise
        finally:
            _remove(draft)


@contextlib.contextmanager
def replacing(target: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Do what `Store.replace` says, in a folder that exists."""
    with draft_of(target) as draft:
        with open(draft, "x+b") as file:
            yield file
        flush_file(draft)
        if overwrite:
            with contextlib.suppress(OSError):  # A private file stays private.
                shutil.copymode(target, draft)
            os.replace(draft, target)
        else:
            try:
                _move_without_replacing(str(draft), str(target))
            except FileExistsError:
                raise already_there(target) from None
        flush_folder(str(target.parent))


def _move_without_replacing(source: str, target: str) -> None:
    """Rename a file, or raise `FileExistsError`. It is atomic wherever hard links exist."""
    try:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "File exists", target) from None
            os.rename(source, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(source)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


# --- System calls that differ between platforms ---


def set_direct(descriptor: int, on: bool) -> bool:
    """Turn direct I/O on or off for an open file. Return whether it is on."""
    if not hasattr(os, "O_DIRECT"):
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags)
    except OSError:
        if not on:
            raise
        return False
    return on


def read_at(descriptor: int, buffer: np.ndarray, offset: int) -> int:
    """Read into a buffer from an offset, and return how many bytes came."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer.data], offset)
    # A descriptor has one position, which another thread must not move between these two calls.
    with _SEEKING, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer.data) or 0


def flush(descriptor: int) -> None:
    """Make a file's content durable."""
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush_file(path: str | os.PathLike[str]) -> None:
    """Make the content of a file that has been closed durable."""
    with open(path, "rb+") as file:
        flush(file.fileno())


def flush_folder(path: str) -> None:
    """Make a folder's names durable, where folders can be opened and synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and others none that we may not list.
        return
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@functools.cache
def _mincore() -> Any:
    """Return Linux's call that tells which pages of a mapping are in memory, or None elsewhere."""
    if sys.platform != "linux":
        return None
    # PyDLL keeps the GIL, which takes far longer to win back than the call does.
    function = ctypes.PyDLL(None).mincore
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return function


def is_cached(descriptor: int, size: int) -> bool:
    """Tell whether most of a file is in the page cache. When that is unknown, say yes.

    It asks about a sample: to look up every page takes a sixth as long as to read them.
    """
    mincore = _mincore()
    if mincore is None:
        return True
    # The samples are the middles of equal parts of the file.
    offsets = [(2 * i + 1) * size // (2 * _SAMPLES) for i in range(_SAMPLES)]
    flag = ctypes.c_ubyte()
    cached = 0
    try:
        # The mapping is never touched, so a file that shrinks cannot raise SIGBUS.
        with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as mapping:
            start = address(np.frombuffer(mapping, np.uint8))
            for offset in offsets:
                page = start + offset - offset % mmap.PAGESIZE
                failed = mincore(page, 1, ctypes.byref(flag))
                if failed or flag.value & 1:  # The lowest bit says that the page is in memory.
                    cached += 1
    except (OSError, ValueError):
        return True
    return 2 * cached >= _SAMPLES
