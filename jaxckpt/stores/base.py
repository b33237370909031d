"""What the formats need from a place that holds files. The whole contract is in this file.

A failure is an `OSError` that names the file. Every method may be called from several threads.
"""

import errno
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, NoReturn, TypeVar

import numpy as np

from jaxckpt.errors import ExistsError, ReplacedError, UnsupportedError
from jaxckpt.text import printable

Bytes = bytes | bytearray | memoryview | np.ndarray
"""Flat, contiguous bytes. An array has dtype uint8."""


Range = tuple[int, np.ndarray]
"""An offset in a file, and the uint8 buffer to fill from there."""

Replace = bool | Callable[[bool], bool]
"""Whether `Store.publish` may replace a file. A function decides that at the last moment: it is
told whether the file is there, and returns whether to go on."""

T = TypeVar("T")

_LEAST_AHEAD = 16 << 10
_MOST_AHEAD = 4 << 20
_WRITES_ANEW = 3
_NO_FILE_THERE = errno.ENXIO, errno.ENOTDIR, errno.ESTALE


class _Watch(threading.local):
    """The failures of streams that `stream_failures_raised` is collecting on this thread."""

    failures: list[OSError] | None = None


_watching = _Watch()


def only_if_absent(is_there: bool) -> bool:
    """The `Replace` of a writer that must be the first to make a file."""
    return not is_there


def writing_anew(write: Callable[[], T]) -> T:
    """Call a function that writes through `Store.replace`, and again if an upload of it is lost."""
    for _ in range(_WRITES_ANEW):
        with suppress(ConnectionAbortedError):
            return write()
    return write()


@contextmanager
def stream_failures_raised() -> Iterator[None]:
    """If a `FileReader.stream` fails within the block, raise that failure at the block's end.

    zipfile, tarfile and h5py catch an `OSError` from their stream, and report a damaged file or
    one of another format. A network that is down must not pass for either.
    """
    outer = _watching.failures
    failures: list[OSError] = []
    _watching.failures = failures
    try:
        yield
    except Exception:
        if not failures:
            raise
    finally:
        _watching.failures = outer
    if failures:
        raise failures[0] from None


def leaves_doubt(error: BaseException) -> bool:
    """Tell whether an operation that failed may yet take effect: a request of it had no answer."""
    unanswered = (ConnectionError, TimeoutError)
    return isinstance(error, unanswered) or isinstance(error.__cause__, unanswered)


def already_there(location: object, what: str = "already exists") -> ExistsError:
    """Return the error for something that may not be replaced."""
    message = f"{location} {what}. Choose another path. To replace it, pass overwrite=True."
    return ExistsError(message, arguments={"overwrite": True})


def changed(location: object) -> ReplacedError:
    """Return the error for a file that was written to between two reads."""
    return ReplacedError(f"{location} changed while it was read. Try again once it is written.")


class Entry(NamedTuple):
    """One name in a folder."""

    size: int
    modified: float
    """Seconds since 1970, by the store's own clock."""
    is_folder: bool = False
    inode: tuple[int, int] | None = None
    """What the hard links to one file have in common, where the store has such links."""
    error: OSError | None = None
    """Why nothing but the name is known. A link that leads nowhere gives `ENXIO`, and never a
    `FileNotFoundError`, which programs take for a new run."""
    is_link: bool = False
    is_special: bool = False
    """Whether it is a pipe or a device."""
    links: int = 1
    """How many names the file has, where the store has hard links."""
    version: str | None = None
    """What changes whenever its content does, where the store's listing has that."""


def is_same_file(before: Entry | None, now: Entry | None) -> bool:
    """Tell whether two looks at a name have found the same content, or both found nothing."""
    if before is None or now is None:
        return before is now
    if before.size != now.size or before.inode != now.inode:
        return False
    if before.version and now.version:
        return before.version == now.version
    return before.modified == now.modified


class FileReader(AbstractContextManager["FileReader"]):
    """A file that is open for reading. As text, it is its location."""

    def __init__(self, folder: "Store", name: str) -> None:
        self.folder = folder
        self.name = name

    def __str__(self) -> str:
        return self.folder.child(self.name).location

    @property
    @abstractmethod
    def size(self) -> int:
        """Its length in bytes."""

    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> None:
        """Fill each buffer. The ranges come in order of offset, and the store may merge them.

        Raises:
            EOFError: The file ends before a range does.
            FileNotFoundError: The file has gone.
        """

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Return some bytes, or as many of them as there are."""
        buffer = np.empty(max(0, min(stop, self.size) - start), np.uint8)
        self.read([(start, buffer)] if len(buffer) else [])
        return buffer.tobytes()

    @cached_property
    def head(self) -> bytes:
        """Its first 4 KiB, by which most formats are known."""
        return self.read_bytes(0, 4096)

    @cached_property
    def stream(self) -> io.BufferedReader:
        """A file object, for zipfile or h5py. All its users share one position, so seek first."""
        return io.BufferedReader(_RangeStream(self))

    def expect_bulk(self) -> None:
        """Say that from now on its content is wanted, and not only its headers."""

    def expect_long_use(self) -> None:
        """Say that it will stay open for long, and may be read a little at a time."""

    def check_unchanged(self) -> None:
        """Raise `ReplacedError` if it was written to since it was opened. `read` may do so too."""

    def close(self) -> None:
        """Release the file."""
        # The stream refers back to this object, and that cycle would keep its buffer or a download.
        vars(self).pop("stream", None)

    def __exit__(self, *_: object) -> None:
        self.close()


class _RangeStream(io.RawIOBase):
    """A file object over `FileReader.read`, where each call may cost a request.

    It reads ahead: little after a jump, and more and more while its reader goes on in order.
    """

    def __init__(self, file: FileReader) -> None:
        self._file = file
        self._position = 0
        self._ahead = _LEAST_AHEAD
        # The bytes that were last read ahead, and their offset in the file.
        self._held = np.empty(0, np.uint8)
        self._held_from = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(errno.EINVAL, "A position before the start", str(self._file))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        try:
            return self._fill(buffer)
        except OSError as error:
            if _watching.failures is not None:
                _watching.failures.append(error)
            raise

    def _fill(self, buffer: Any) -> int:
        remaining = max(0, self._file.size - self._position)
        wanted = np.frombuffer(buffer, np.uint8)[:remaining]
        held_to = self._held_from + len(self._held)
        if len(wanted) and not self._held_from <= self._position < held_to:
            is_in_order = held_to <= self._position < held_to + _LEAST_AHEAD
            self._ahead = min(2 * self._ahead, _MOST_AHEAD) if is_in_order else _LEAST_AHEAD
            if len(wanted) >= self._ahead:
                # A read this large goes straight into the caller's buffer.
                self._file.read([(self._position, wanted)])
                self._position += len(wanted)
                self._held = self._held[:0]
                self._held_from = self._position
                return len(wanted)
            data = self._file.read_bytes(self._position, self._position + self._ahead)
            self._held = np.frombuffer(data, np.uint8)
            self._held_from = self._position
        start = self._position - self._held_from
        available = self._held[start : start + len(wanted)]
        wanted[: len(available)] = available
        self._position += len(available)
        return len(available)


class FileWriter(ABC):
    """A new file, written from start to end by one thread."""

    @abstractmethod
    def write(self, data: Bytes) -> None:
        """Append bytes. The caller may change them once this returns."""

    def lend(self, data: np.ndarray) -> None:
        """Append bytes that will never change, so that they need no copy."""
        self.write(data)

    @abstractmethod
    def end(self) -> None:
        """Say that no more bytes come. From here to `finish`, the file holds no buffer."""

    def finish(self) -> None:
        """End the file, if that is still to do, and make its content durable."""
        self.end()

    @abstractmethod
    def close(self) -> None:
        """Release the file, finished or not. This never raises."""


class Store(ABC):
    """A path or URL, which need not exist.

    Most methods treat it as a folder. A bucket has no real folders, so there it is a prefix.
    """

    location: str
    """The absolute path or URL, with no trailing slash."""
    path: Path | None = None
    """The same as a local path, if there is one, for a library that opens files by itself."""
    typed_as_folder = False
    """Whether the user's own text for it ended in a slash."""
    can_list = True
    """If not, `list` tells only whether the location is a file."""
    writers: int
    """How many files are best written at once."""
    readers: int
    """How many reads are best in flight at once."""
    read_size: int
    """How many bytes one call of `FileReader.read` best asks for."""

    def __str__(self) -> str:
        return printable(self.location)

    @abstractmethod
    def child(self, name: str) -> "Store":
        """Return the store of a subfolder or a file in this folder."""

    @abstractmethod
    def split(self) -> tuple["Store", str]:
        """Return the folder above, and this location's name in it."""

    def kind(self) -> Literal["folder", "file", "other"] | None:
        """Tell what is at the location, if anything is. A pipe or a device is "other"."""
        try:
            return "folder" if self.list() else None
        except NotADirectoryError:
            return "file"

    def stays_inside(self, name: str, beside: str | None = None) -> bool:
        """Tell whether a name is still inside this folder once every link is followed.

        If the file `beside` is itself a link, the folder of its target counts as inside too.
        """
        return True

    def pin(self, agree: Callable[[Callable[[], str]], str]) -> None:  # noqa: B027
        """Keep to one version of a location that can move on, as a branch on the hub can.

        `agree` calls its argument on process 0, and returns the result on every process.
        """

    def tensorstore_spec(self, *, read_only: bool = False) -> dict[str, Any]:
        """Return this folder as a key-value store of TensorStore's, whose path ends in a slash.

        Raises:
            UnsupportedError: TensorStore cannot reach it as the store itself does. Fewer settings
                stand in the way of a caller that is `read_only`.
        """
        raise UnsupportedError(
            f"{self} cannot hold Orbax, T5X or Zarr checkpoints, since TensorStore has no driver "
            "for it. Copy the folder to a local path, or to s3:// or gs://."
        )

    def check_writable(self) -> None:  # noqa: B027
        """Refuse a place that can only be read."""

    @abstractmethod
    def list(self) -> dict[str, Entry]:
        """Return the files and subfolders. An absent folder has none.

        Raises:
            NotADirectoryError: The location is a file.
        """

    def list_subfolders(self, known: Iterable[str] = ()) -> dict[str, dict[str, Entry]]:
        """Return what `list` gives in some subfolders, if asking for many at once is cheaper.

        An empty one is among them only if its name is `known`.
        """
        return {}

    def names(self) -> Set[str]:
        """Return the names that `list` gives. A store may have a cheaper way to them."""
        return self.list().keys()

    def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        """Return at least those of some names that exist. It works where `list` does not."""
        return self.list()

    def has_changed(self, listing: Mapping[str, Entry], paths: Collection[str]) -> bool:
        """Tell whether any of some files has changed, come or gone since a listing.

        Both hold paths below this folder, at any depth. A store that has a `tensorstore_spec`
        must take those in `entries`, or else override this.
        """
        found = self.entries(paths)
        for path in paths:
            entry = found.get(path)
            if entry is not None and entry.error is not None:
                if entry.error.errno not in _NO_FILE_THERE:
                    raise entry.error
                entry = None
            if not is_same_file(listing.get(path), entry):
                return True
        return False

    def refresh(self) -> None:  # noqa: B027
        """Make this machine forget that names here were absent. Another may have made them."""

    @abstractmethod
    def get(self, name: str) -> bytes:
        """Return a whole file, or raise `FileNotFoundError`."""

    @abstractmethod
    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        """Open a file. If it is absent, this or its first use raises `FileNotFoundError`.

        `in_bulk` says that it will be read once, in large ranges, so that a cache gains nothing.
        """

    @abstractmethod
    def replace(
        self, name: str, *, overwrite: bool = True, size: int = 0
    ) -> AbstractContextManager[IO[bytes]]:
        """Yield a stream that takes a name in one step, durably, if the `with` block succeeds.

        The folder is made if need be. The stream may be closed early, and only a local one seeks.
        `size` is roughly how long the file will be. A bucket needs it for one above 78 GiB.

        Raises:
            ExistsError: The file exists, and `overwrite` is false.
            ConnectionAbortedError: Only writing it anew can help. See `writing_anew`.
        """

    def prepare(self) -> None:  # noqa: B027
        """Make sure that the folder exists, durably."""

    def turn_to_write(self, nbytes: int) -> AbstractContextManager[None]:
        """Wait until there is room for one more file, and keep that until the block ends."""
        return nullcontext()

    @abstractmethod
    def create(self, name: str, size: int) -> FileWriter:
        """Start a file under a name that was never used. `size` is an upper estimate."""

    def touch(self, name: str) -> None:
        """Make an empty file, durably, under a name that was never used."""
        with closing(self.create(name, 0)) as file:
            file.finish()

    @abstractmethod
    def link(self, other: "Store", name: str, new_name: str) -> bool:
        """Give this folder a durable copy of another's file without moving its bytes through us.

        Return False where that cannot be done, as between file systems, or if the file has gone.
        """

    @abstractmethod
    def publish(self, name: str, data: bytes, *, replace: Replace, scratch: str) -> None:
        """Make a file appear whole and durable.

        `scratch` is an unused name that the store may use on the way.

        If `replace` is a function, the call fails when another writer acts between that function's
        decision and the write. A writer that creates the file is always noticed. One that replaces
        or deletes it is sure to be noticed only if it first deletes `scratch`.

        Raises:
            FileExistsError: `replace` does not allow it, or another writer was first.
        """

    def sync(self) -> None:  # noqa: B027
        """Make the folder's present names, and so its deletions, durable."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Remove files. One that is already gone is no error."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove the folder if nothing is in it."""


class ReadOnlyStore(Store):
    """A place to which nothing can be written."""

    writers = 1

    def check_writable(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self} can only be read. Write to a local path, or to s3://, gs:// or az://."
        )

    replace = prepare = create = link = publish = delete = check_writable
