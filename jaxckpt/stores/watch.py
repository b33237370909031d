"""Notice a change to files that are opened by name, one after another or anew for each read."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping

from jaxckpt.errors import CheckpointError
from jaxckpt.stores.base import Entry, Store, changed


class Watch:
    """Compares the files that have been read with a listing that was made before any was.

    Readers `note` their files, and one `check` then covers many reads. In a bucket, that is what
    keeps the cost to about one request.

    Args:
        folder: The folder that was listed.
        listing: Every file below it, by its path.
    """

    def __init__(self, folder: Store, listing: Mapping[str, Entry]) -> None:
        self._folder = folder
        self._listing = listing
        self._unchecked: list[str] = []
        self._has_changed = False
        # A signal handler may read too, while the thread that it has interrupted holds the lock.
        self._lock = threading.RLock()

    def note(self, paths: Iterable[str]) -> None:
        """Say that some files have just been read, or have been looked for in vain."""
        self._unchecked.extend(list(paths))

    def check(self) -> None:
        """Raise `ReplacedError` unless each noted file is as it was listed, or is still absent."""
        # Another thread may be checking this one's files. The lock makes this one wait for that.
        with self._lock:
            paths = set()
            try:
                while self._unchecked:
                    paths.add(self._unchecked.pop())
                self._compare(paths)
            except BaseException:
                self.note(paths)
                raise

    def check_all(self) -> None:
        """Raise `ReplacedError` if any listed file has changed or gone."""
        self._compare(self._listing.keys())

    def _compare(self, paths: Collection[str]) -> None:
        if paths and not self._has_changed and self._folder.has_changed(self._listing, paths):
            self._has_changed = True
        # Even if the old files come back, the library's caches may now hold bytes of the others.
        if self._has_changed:
            raise changed(self._folder)


@contextlib.contextmanager
def in_one_folder(store: Store) -> Iterator[None]:
    """Raise `ReplacedError` if a local folder, or a file's folder, is swapped during the block.

    A rename or a link such as `latest` does that in one step. The files that the block has opened
    are then of two checkpoints, and what it has found wrong with them is true of neither.
    """
    if store.path is None:
        yield
        return
    folder = store.path if os.path.isdir(store.path) else store.path.parent
    with contextlib.ExitStack() as stack:
        # While a folder is open, its inode number is not given to another. Windows opens none.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
            stack.callback(os.close, descriptor)
        before = _inode(folder)
        try:
            yield
        except (CheckpointError, OSError):
            if _inode(folder) == before:
                raise
            raise changed(store) from None
        if _inode(folder) != before:
            raise changed(store)


def _inode(path: os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
