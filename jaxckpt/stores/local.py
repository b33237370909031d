"""A folder on a local or mounted file system. It needs no locks, and no renaming of folders."""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Iterable, Set
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from typing import IO, Any, Literal

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores import system
from jaxckpt.stores.base import Entry, FileReader, FileWriter, Replace, Store
from jaxckpt.stores.buffers import Pool
from jaxckpt.stores.files import LocalReader, LocalWriter, naming
from jaxckpt.stores.replacing import move_without_replacing, replacing
from jaxckpt.threads import cores


class LocalStore(Store):
    """A folder by its path."""

    writers = 4
    read_size = 4 << 20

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
        return LocalReader(self, name, self._staging if in_bulk else None)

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
            system.flush_folder(os.path.dirname(os.path.realpath(folder)))

    def create(self, name: str, size: int) -> FileWriter:
        try:
            return LocalWriter(self._path(name), size, self._staging)
        except FileNotFoundError:  # Another writer failed, and removed the empty folder.
            self.prepare()
            return LocalWriter(self._path(name), size, self._staging)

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
                    move_without_replacing(draft, target)
            except FileNotFoundError:  # Another writer has deleted the draft, to stop this one.
                raise FileExistsError(errno.EEXIST, "Another writer was first", target) from None
        elif replace:
            os.replace(draft, target)
        else:
            move_without_replacing(draft, target)
        self.sync()

    def sync(self) -> None:
        with naming(self.location):
            system.flush_folder(self.location)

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
