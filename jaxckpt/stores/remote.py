"""A prefix in S3, Google Cloud Storage or Azure Blob Storage, through obstore.

An object is durable, whole and visible once its upload has returned, so nothing needs syncing.
"""

import contextlib
import errno
import functools
import io
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import tensorstore_access
from jaxckpt.stores.base import (
    Entry,
    FileReader,
    FileWriter,
    Range,
    Replace,
    Store,
    already_there,
    changed,
    is_same_file,
    leaves_doubt,
)
from jaxckpt.stores.buckets import Bucket, connect
from jaxckpt.stores.failures import no_bucket
from jaxckpt.stores.ranges import AT_ONCE, REQUEST, read_merged
from jaxckpt.stores.uploads import Upload, UploadStream

T = TypeVar("T")

_LISTED_AHEAD = 12_000
"""The pages of a listing come one after another, so past this many it pays to list in parallel."""
_LISTED_FOR_ONE_LOOK = 100
"""Listing this many objects costs about as much as asking for one by its name."""
_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|(^|/)\.{0,2}(/|$)")


class RemoteStore(Store):
    """The objects under one prefix of a bucket."""

    writers = 64
    readers = AT_ONCE
    read_size = REQUEST

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self.location = f"{bucket.url}/{prefix}".rstrip("/")
        self._has_deleted = False

    @classmethod
    def from_url(cls, scheme: str, rest: str) -> "RemoteStore":
        """Return the store of `scheme://rest`. The key is taken as it is typed, with no escapes."""
        name, _, prefix = rest.rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.@$-]+", name, re.ASCII) or (prefix and _UNUSABLE.search(prefix)):
            raise UnsupportedError(
                f"{f'{scheme}://{rest}'!r} is not valid. Write {scheme}://bucket/some/folder, with "
                "no control characters, and no part that is empty, '.' or '..'."
            )
        store = cls(connect(scheme, name), prefix)
        store.typed_as_folder = rest.endswith("/") or not prefix
        return store

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def child(self, name: str) -> "RemoteStore":
        return RemoteStore(self._bucket, self._key(name))

    def split(self) -> tuple["RemoteStore", str]:
        above, _, name = self._prefix.rpartition("/")
        return RemoteStore(self._bucket, above), name

    def list(self) -> dict[str, Entry]:
        entries = self._bucket.call(self._prefix, self._list)
        # Stores that have real folders show an empty one as an object of no bytes.
        if not entries and self._prefix and (self._head(self._prefix) or {}).get("size"):
            raise NotADirectoryError(errno.ENOTDIR, "A single object, and no folder", self.location)
        return entries

    def _list(self) -> dict[str, Entry]:
        try:  # This call follows the listing through all its pages.
            found = self._bucket.once(
                self._prefix, lambda: self._bucket.client.list_with_delimiter(self._prefix)
            )
        except FileNotFoundError:
            raise no_bucket(self.location) from None
        start = len(self._key(""))
        entries = {item["path"][start:]: _entry(item) for item in found["objects"]}
        entries |= {folder[start:]: Entry(0, 0.0, True) for folder in found["common_prefixes"]}
        entries.pop("", None)  # The marker with which consoles and mounts stand for this folder.
        return entries

    def list_subfolders(self, known: Iterable[str] = ()) -> dict[str, dict[str, Entry]]:
        def request() -> Any:
            pages = self._bucket.client.list(self._prefix, chunk_size=1000)
            return [*itertools.islice(itertools.chain.from_iterable(pages), _LISTED_AHEAD)]

        items = self._bucket.call(self._prefix, request)
        start = len(self._key(""))
        paths = [item["path"][start:] for item in items]
        found: dict[str, dict[str, Entry]] = {}
        for path, item in zip(paths, items, strict=True):
            folder, *below = path.split("/", 2)
            if len(below) == 1:
                found.setdefault(folder, {}).setdefault(below[0], _entry(item))
            elif below:
                found.setdefault(folder, {})[below[0]] = Entry(0, 0.0, True)
        if len(paths) < _LISTED_AHEAD:
            return {name: {} for name in known} | found
        # The listing was cut short, so its last folder may be incomplete. If it is not in order,
        # any folder may be.
        found.pop(paths[-1].partition("/")[0], None)
        return found if paths == sorted(paths) else {}

    def has_changed(self, listing: Mapping[str, Entry], paths: Collection[str]) -> bool:
        def is_same_by_name(path: str) -> bool:
            found = self._head(self._key(path))
            return is_same_file(listing.get(path), None if found is None else _entry(found))

        are_few = len(paths) <= 1 + len(listing) // _LISTED_FOR_ONE_LOOK
        if are_few and all(run_all(is_same_by_name, list(paths), self.readers)):
            return False
        # Only another listing proves a change. The answer for one name has a coarser time, and a
        # proxy whose server is down answers 404.
        now = self._files_below(posixpath.commonpath(list(map(posixpath.dirname, paths))))
        return not all(is_same_file(listing.get(path), now.get(path)) for path in paths)

    def _files_below(self, subfolder: str) -> dict[str, Entry]:
        """Return the objects at any depth of a subfolder, by their paths from this folder."""
        prefix = self._key(subfolder).rstrip("/")
        try:
            items = self._bucket.call(prefix, lambda: self._bucket.client.list(prefix).collect())
        except FileNotFoundError:
            raise no_bucket(self.location) from None
        start = len(self._key(""))
        return {item["path"][start:]: _entry(item) for item in items}

    def _head(self, key: str) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self._bucket.call(key, lambda: self._bucket.client.head(key))

    def _fetch(self, name: str, request: Callable[[Any, str], T], nbytes: int = 0) -> T:
        """Read from an object, and believe that it is absent only if the listing agrees.

        A proxy whose server is down answers 404 too, and that must not pass for a lost file.
        """
        key = self._key(name)

        def attempt() -> T:
            try:
                with self._bucket.downloads.hold(nbytes):
                    return self._bucket.once(key, lambda: request(self._bucket.client, key))
            except FileNotFoundError as error:
                entry = self._list().get(name)
                if entry is None or entry.is_folder:
                    raise
                reason = "The server lists the object, but does not deliver it"
                raise ConnectionError(errno.EAGAIN, reason, error.filename) from None

        return self._bucket.call(key, attempt)

    def get(self, name: str) -> bytes:
        return self._fetch(name, lambda client, key: bytes(client.get(key).bytes()))

    def get_range(self, name: str, start: int, stop: int) -> tuple[np.ndarray, str | None]:
        """Return some bytes of an object, which may be too few, and its version."""

        def request(client: Any, key: str) -> tuple[np.ndarray, str | None]:
            answer = client.get(key, options={"range": (start, stop)})
            etag = _version(answer.meta)
            return np.frombuffer(answer.bytes(), np.uint8), etag

        try:
            return self._fetch(name, request, stop - start)
        except OSError as error:
            # Each server has its own way to refuse a range past the end.
            found = self._head(self._key(name)) if error.errno == errno.EIO else None
            if found is None or found["size"] >= stop:
                raise
            return np.empty(0, np.uint8), _version(found)

    def tensorstore_spec(self, *, read_only: bool = False) -> dict[str, Any]:
        settings = self._bucket.settings
        spec = tensorstore_access.spec_for(settings, self._key(""), read_only=read_only)
        return spec or super().tensorstore_spec()

    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        return _Download(self, name)

    @contextlib.contextmanager
    def replace(self, name: str, *, overwrite: bool = True, size: int = 0) -> Iterator[IO[bytes]]:
        # An upload in parts cannot be made conditional, so the name is looked at around it.
        def etag() -> str | None:
            found = self._head(self._key(name))
            if found is not None and not overwrite:
                raise already_there(self.child(name))
            return None if found is None else found["e_tag"]

        upload = Upload(self._bucket, self._key(name), size, is_stream=True, replaces=etag())
        with contextlib.closing(upload):
            with io.BufferedWriter(UploadStream(upload)) as stream:
                yield stream
            etag()
            upload.finish()

    def turn_to_write(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        return self._bucket.uploads.hold(nbytes)

    def create(self, name: str, size: int) -> FileWriter:
        return Upload(self._bucket, self._key(name), size)

    def link(self, other: Store, name: str, new_name: str) -> bool:
        if not isinstance(other, RemoteStore) or other._bucket is not self._bucket:
            return False
        old = other._key(name)
        new = self._key(new_name)
        try:
            self._bucket.call(new, lambda: self._bucket.client.copy(old, new))
        except (ConnectionError, TimeoutError):
            raise
        except OSError:
            return False
        # Azure may return while it is still copying.
        copy = self._head(new)
        original = self._head(old)
        return bool(copy and original and copy["size"] == original["size"])

    def publish(self, name: str, data: bytes, *, replace: Replace, scratch: str) -> None:
        key = self._key(name)
        found = self._head(key)
        before = (found or {}).get("e_tag")
        if not callable(replace):
            self._put(name, data, "overwrite" if replace else "create", before)
            return
        overtaken = FileExistsError(errno.EEXIST, "Another writer was first", f"{self}/{name}")
        if not replace(found is not None):
            raise overtaken
        mode: str | dict[str, Any]
        if found is None:
            mode = "create"
        else:
            # GCS compares the version, and the others the ETag.
            mode = {field: found[field] for field in ("e_tag", "version") if found[field]}
        try:
            self._put(name, data, mode, before)
        except FileNotFoundError:
            raise overtaken from None
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            self._put(name, data, "overwrite", before)  # This server has no conditional writes.

    def _put(self, name: str, data: bytes, mode: Any, before: str | None) -> None:
        """Store a small object in one request. `before` is the ETag that its key has now."""
        bucket = self._bucket
        key = self._key(name)
        unanswered: list[OSError] = []

        def attempt() -> bool:
            # If only the answer was lost, another save may since have replaced ours and deleted its
            # files. Sending it again would then publish a checkpoint without data.
            if unanswered and (self._head(key) or {}).get("e_tag") != before:
                return False
            try:
                bucket.once(
                    key, lambda: bucket.client.put(key, data, mode=mode, use_multipart=False)
                )
            except (ConnectionError, TimeoutError) as error:
                unanswered.append(error)
                raise
            return True

        try:
            if bucket.call(key, attempt):
                return
        except BaseException as error:
            # After Ctrl-C, or a refusal of the second request, the first may still arrive.
            if unanswered and not leaves_doubt(error):
                raise error from unanswered[0]
            raise
        with contextlib.suppress(FileNotFoundError):
            if self.get(name) == data:
                return
        reason = "The connection broke, and meanwhile another writer changed it"
        raise ConnectionError(errno.ECONNRESET, reason, f"{self}/{name}")

    def delete(self, names: Iterable[str]) -> None:
        keys = [self._key(name) for name in names]
        if keys:
            self._has_deleted = True
        # GCS has no batches, so obstore would delete ten at a time, and stop at the first failure.
        if len(keys) > 1 and not self.location.startswith("gs:"):
            try:
                self._bucket.call(self._prefix, lambda: self._bucket.client.delete(keys))
                return
            except (ConnectionError, TimeoutError):
                raise
            except OSError:  # Some servers have no batches, and some stop one at an absent key.
                pass
        run_all(self._delete, keys, self.writers)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._bucket.call(key, lambda: self._bucket.client.delete(key))

    def remove_if_empty(self) -> None:
        """Remove the folder, in a bucket that has real folders.

        The first call after a deletion learns whether the bucket has them. If it has none, later
        calls make no request.
        """
        bucket = self._bucket
        # Only a folder that has just lost its objects can show which kind of bucket this is.
        may_stay = self._has_deleted if bucket.needs_rmdir is None else bucket.needs_rmdir
        if not (may_stay and self._prefix):
            return
        with contextlib.suppress(OSError):
            if self.list():  # It raises for an object of the same name, which is not ours.
                return
            if bucket.needs_rmdir:
                self._remove_folder()
            elif self._is_listed():
                self._remove_folder()
                bucket.needs_rmdir = not self._is_listed()
            else:
                bucket.needs_rmdir = False

    def _is_listed(self) -> bool:
        above, name = self.split()
        entry = self._bucket.call(above._prefix, above._list).get(name)
        return entry is not None and entry.is_folder

    def _remove_folder(self) -> None:
        with contextlib.suppress(OSError):  # The server refuses if it has gained an object.
            self._bucket.once(self._prefix, lambda: self._bucket.client.delete(self._prefix))


def _entry(about: Any) -> Entry:
    # Some servers put an ETag in quotes in a header, and not in a listing.
    version = (about["e_tag"] or "").strip('"') or None
    return Entry(about["size"], about["last_modified"].timestamp(), version=version)


def _version(about: Any) -> str:
    return about["e_tag"] or f"{about['last_modified']} {about['size']}"


class _Download(FileReader):
    def __init__(self, store: RemoteStore, name: str) -> None:
        super().__init__(store, name)
        self._store = store
        # The version that was seen first. `setdefault` is atomic, so the threads need no lock.
        self._first: dict[str, str | None] = {}

    @functools.cached_property
    def size(self) -> int:
        found = self._store._fetch(self.name, lambda client, key: client.head(key))
        self._first.setdefault("etag", _version(found))
        return found["size"]

    def read(self, ranges: Sequence[Range]) -> None:
        read_merged(ranges, self._range)

    def _range(self, start: int, stop: int) -> np.ndarray:
        data, etag = self._store.get_range(self.name, start, stop)
        if self._first.setdefault("etag", etag) != etag:
            raise changed(self)
        if len(data) < stop - start:
            raise EOFError(str(self))
        return data
