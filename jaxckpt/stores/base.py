"""What the formats need from a place that holds files. The whole contract is in this file.

A failure is an `OSError` that names the file. Every method may be called from several threads.
"""

import errno
import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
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
"""Whether a file may be replaced; or a function that is told whether one is there, and decides
whether to go on."""

T = TypeVar("T")

_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 4 << 20
_WRITES_ANEW = 3
_watching = threading.local()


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
    """End a block with the failure of a `FileReader.stream` in it, whatever became of that.

    zipfile, tarfile and h5py take such a failure for a sign of a bad file, or of another kind.
    """
    outer = getattr(_watching, "failures", None)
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
    return any(isinstance(e, ConnectionError | TimeoutError) for e in (error, error.__cause__))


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


class FileReader(AbstractContextManager["FileReader"]):
    """A file that is open for reading. As text, it is its location."""

    def __init__(self, folder: "Store", name: str) -> None:
        self.folder, self.name = folder, name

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
        """The file as Python's own, for zipfile or h5py. It has one position, wherever that is."""
        return io.BufferedReader(_RangeStream(self))

    def expect_bulk(self) -> None:
        """Say that from now on its content is wanted, and not only its headers."""

    def check_unchanged(self) -> None:
        """Raise `ReplacedError` if it was written to since it was opened. `read` may do so too."""

    def close(self) -> None:
        """Release the file."""

    def __exit__(self, *_: object) -> None:
        self.close()


class _RangeStream(io.RawIOBase):
    """Reads ahead: little after a jump, and more and more while its reader goes on in order."""

    def __init__(self, file: FileReader) -> None:
        self._file, self._position = file, 0
        self._start, self._held, self._ahead = 0, np.empty(0, np.uint8), _LEAST_AHEAD

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "A position before the start", str(self._file))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        try:
            return self._fill(buffer)
        except OSError as error:
            if (failures := getattr(_watching, "failures", None)) is not None:
                failures.append(error)
            raise

    def _fill(self, buffer: Any) -> int:
        part = np.frombuffer(buffer, np.uint8)[: max(0, self._file.size - self._position)]
        if len(part) and not 0 <= self._position - self._start < len(self._held):
            goes_on = 0 <= self._position - self._start - len(self._held) < _LEAST_AHEAD
            self._ahead = min(2 * self._ahead, _MOST_AHEAD) if goes_on else _LEAST_AHEAD
            if len(part) >= self._ahead:
                self._file.read([(self._position, part)])
                self._start = self._position = self._position + len(part)
                self._held = self._held[:0]
                return len(part)
            data = self._file.read_bytes(self._position, self._position + self._ahead)
            self._start, self._held = self._position, np.frombuffer(data, np.uint8)
        found = self._held[self._position - self._start :][: len(part)]
        part[: len(found)] = found
        self._position += len(found)
        return len(found)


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
    """A location that need not exist. Most methods take it for a folder, which a bucket lacks."""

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
        """Tell whether no link takes a name out of this folder, or that of the file `beside`."""
        return True

    def pin(self, agree: Callable[[Callable[[], str]], str]) -> None:  # noqa: B027
        """Where a location can move to a new version, keep to the one that process 0 finds."""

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

        `scratch` is an unused name that the store may use on the way. If `replace` is a function,
        the call fails when another writer overtakes it. One that makes the file always does. One
        that replaces or deletes the file must first delete `scratch`, should that be there.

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
