"""A repository on Hugging Face's hub, through huggingface_hub, its cache and its token.

The headers of a large file are read by range. Once its arrays are wanted, it is downloaded into
the cache. For a lazy tree, which may want only a few rows, that waits until much has been read.
"""

import contextlib
import errno
import functools
import glob
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores.base import Entry, FileReader, Range, ReadOnlyStore
from jaxckpt.stores.failures import tls_failure_behind
from jaxckpt.stores.local import LocalStore
from jaxckpt.stores.web import Site, WebReader, failure
from jaxckpt.text import some

_SMALL = 1 << 20
"""A file up to this size is downloaded at once, so that an index is there when the hub is not."""
_SHARE_BY_RANGE = 1 / 8
"""How much of a file that is in long use is read by range, before all of it is downloaded."""


class _Repository:
    """One commit of a repository.

    Attributes:
        is_unlisted: Whether the hub could not list its files, so that only the cache is known.
    """

    def __init__(self, hub: Any, uri: Any, location: str) -> None:
        self._hub = hub
        self._revision = uri.revision
        self.location = location
        self._which = {"repo_id": uri.id, "repo_type": uri.type}
        self.is_unlisted = self._is_listing_recorded = False

    @functools.cached_property
    def commit(self) -> str:
        """The commit that the revision names. Resolving it also records it for use offline."""
        with self._translating(self.location):
            return self._hub.resolve_revision(**self._which, revision=self._revision).resolved

    @functools.cached_property
    def _sizes(self) -> dict[str, int] | None:
        """The size of each of the commit's files, or None if they cannot be listed now."""
        at = {**self._which, "revision": self.commit}
        with contextlib.suppress(self._hub.errors.CachedRepoTreeNotFoundError):
            recorded = self._hub.get_cached_repo_tree(**at)
            self._is_listing_recorded = True
            return {file.path: file.size for file in recorded}
        try:
            with self._translating(self.location):
                listed = self._hub.list_repo_tree(**at, recursive=True)
                files = (entry for entry in listed if isinstance(entry, self._hub.RepoFile))
                return {file.path: file.size for file in files}
        except ConnectionError:
            if self._cached_snapshot() is None:
                raise
        self.is_unlisted = True
        return None

    @functools.cached_property
    def _folders(self) -> dict[str, dict[str, Entry]]:
        found: dict[str, dict[str, Entry]] = {}
        for path, size in (self._sizes or {}).items():
            entry = Entry(size, 0.0)
            while path:
                path, name = posixpath.split(path)
                found.setdefault(path, {})[name] = entry
                entry = Entry(0, 0.0, True)
        return found

    def entries(self, path: str) -> dict[str, Entry]:
        """Return the entries of a folder. The root's path is empty."""
        if self._sizes is None:
            raise self._unknown(path)
        return dict(self._folders.get(path, {}))

    def size(self, path: str) -> int | None:
        """Return a file's size, or None if it is certain that the commit has no such file."""
        if self._sizes is not None:
            return self._sizes.get(path)
        file = self.cached(path) if path else None
        if file is not None:
            return os.path.getsize(file)
        if any(self.cached(str(above)) for above in PurePosixPath(path).parents[:-1]):
            return None  # Nothing lies under a file.
        raise self._unknown(path)

    def _unknown(self, path: str) -> OSError:
        """Return the error for a path that only the listing could tell of.

        The cache may hold any part of a commit. So what looks like the newest step there, or the
        only model, may not be, and the cache cannot stand in for the listing.
        """
        snapshot = self._cached_snapshot()
        held: list[str] = []
        if snapshot is not None:
            files = (file for file in snapshot.rglob("*") if file.is_file())
            held = sorted(file.relative_to(snapshot).as_posix() for file in files)
        reason = (
            "The hub cannot list its files now, or offline mode is on, and this is not in the "
            f"cache. Try again when the hub answers. The cache holds only {some(held)}; to open "
            f"one of those, add its path to {self.location}/"
        )
        return ConnectionError(errno.EHOSTUNREACH, reason, f"{self.location}/{path}".rstrip("/"))

    def _cached_snapshot(self) -> Path | None:
        with contextlib.suppress(self._hub.errors.CacheNotFound):
            for repository in self._hub.scan_cache_dir(self._hub.constants.HF_HUB_CACHE).repos:
                if (repository.repo_id, repository.repo_type) == tuple(self._which.values()):
                    found = (
                        revision
                        for revision in repository.revisions
                        if revision.commit_hash == self.commit
                    )
                    return next((revision.snapshot_path for revision in found), None)
        return None

    def cached(self, path: str) -> str | None:
        """Return where a file is in the cache, if it is."""
        found = self._hub.try_to_load_from_cache(filename=path, revision=self.commit, **self._which)
        return found if isinstance(found, str) else None

    def download(self, path: str) -> str:
        """Return where a file is in the cache, once it is."""
        with self._translating(f"{self.location}/{path}"):
            if not (self._is_listing_recorded or self.is_unlisted):
                # Only this call records the commit's listing, which a folder needs offline.
                self._is_listing_recorded = True
                with contextlib.suppress(self._hub.errors.LocalEntryNotFoundError):
                    self._download_all([path])
            return self._hub.hf_hub_download(filename=path, revision=self.commit, **self._which)

    def _download_all(self, paths: Sequence[str]) -> None:
        class TerminalBar(self._hub.utils.tqdm):  # type: ignore[misc, name-defined]
            """A bar that shows only on a terminal. The hub's own is drawn into a log file too."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{"disable": None, **options})

        patterns = [glob.escape(path) for path in paths]
        self._hub.snapshot_download(
            **self._which, revision=self.commit, allow_patterns=patterns, tqdm_class=TerminalBar
        )

    def download_folder(self, path: str) -> str:
        """Return where a folder is in the cache, once all its files are."""
        if self._sizes is None:
            raise self._unknown(path)
        paths = [file for file in self._sizes if file.startswith(f"{path}/" if path else "")]
        absent = [file for file in paths if not self.cached(file)]
        if absent:
            with self._translating(f"{self.location}/{path}"):
                self._download_all(absent)
        return os.path.join(self.download(paths[0])[: -len(paths[0])], path)

    @functools.cached_property
    def _site(self) -> Site:
        headers = self._hub.utils.build_hf_headers(library_name="jaxckpt")
        return Site(headers=headers, may_change=False)

    def by_ranges(self, folder: "HubStore", name: str, path: str) -> FileReader:
        """Open a file that is not in the cache, and download none of it."""
        url = self._hub.hf_hub_url(filename=path, revision=self.commit, **self._which)
        try:
            return WebReader(folder, name, self._site.file(url))
        except PermissionError:
            raise _denied(f"{self.location}/{path}") from None
        except FileNotFoundError:
            raise _undelivered(f"{self.location}/{path}") from None

    @contextlib.contextmanager
    def _translating(self, location: str) -> Iterator[None]:
        """Raise the hub's failures as ours. Their own text may hold a signed URL."""
        errors = self._hub.errors
        away = errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, errors.HTTPError
        try:
            yield
        except errors.GatedRepoError:
            raise _denied(location) from None
        except errors.RepositoryNotFoundError:
            reason = "No such repository. Check its name. If it is private, run `hf auth login`"
            raise FileNotFoundError(errno.ENOENT, reason, location) from None
        except errors.RevisionNotFoundError:
            reason = "No such revision. Check what follows the @"
            raise FileNotFoundError(errno.ENOENT, reason, location) from None
        except errors.RemoteEntryNotFoundError:
            raise _undelivered(location) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403):
                raise _denied(location) from None
            raise failure(status, location) from None
        except (*away, errors.RevisionResolutionError) as error:
            insecure = tls_failure_behind(error, "SSL_CERT_FILE", location)
            if insecure is not None:
                raise insecure from None
            reason = "The hub is out of reach, or offline mode is on, and this is not in the cache"
            raise ConnectionError(errno.EHOSTUNREACH, reason, location) from None
        except (RuntimeError, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise _failed_download(error, location) from None


def _failed_download(error: Exception, location: str) -> OSError:
    """Return a failure that comes with no number: one of Xet's, or a download of the wrong size."""
    code = re.search(r"\(os error (\d+)\)", str(error))
    if code is not None and int(code[1]) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        reason = (
            f"{os.strerror(int(code[1]))} in the hub's cache. Set HF_HUB_CACHE to another folder"
        )
        return OSError(int(code[1]), reason, location)
    if isinstance(error, PermissionError) or re.search(
        "401 Unauthorized|403 Forbidden", str(error)
    ):
        return _denied(location)
    reason = (
        f"The download from the hub has failed ({type(error).__name__}). Try again. If Xet's "
        "servers cannot be reached from here, set HF_HUB_DISABLE_XET=1"
    )
    return ConnectionError(errno.ECONNRESET, reason, location)


def _undelivered(location: str) -> OSError:
    """Return the error for a 404. A commit never loses a file, so it must not pass for damage."""
    reason = "The hub lists the file, but does not deliver it. Try again"
    return ConnectionError(errno.EAGAIN, reason, location)


def _denied(location: str) -> PermissionError:
    reason = (
        "The model is gated or private. Accept its terms on its page at the hub, then run "
        "`hf auth login` or set HF_TOKEN"
    )
    return PermissionError(errno.EACCES, reason, location)


class HubStore(ReadOnlyStore):
    """A path in a repository."""

    readers = 8
    read_size = 4 << 20

    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository = repository
        self._path = path
        self.location = f"{repository.location}/{path}".rstrip("/")

    @classmethod
    def from_url(cls, url: str) -> "HubStore":
        """Return the store of an `hf://` URL. No request is made."""
        try:
            import huggingface_hub as hub

            # Other packages install older versions, which lack these.
            from huggingface_hub import parse_hf_uri, resolve_revision  # noqa: F401
        except ImportError:
            raise UnsupportedError(
                f"{url} needs huggingface_hub, which the extra `hub` brings: pip install "
                "'huggingface_hub>=2.8'"
            ) from None
        url = url.rstrip("/")
        try:
            uri = parse_hf_uri(url)
            if uri.is_bucket:
                raise ValueError
        except ValueError:
            raise UnsupportedError(
                f"{url} is not valid. Write hf://org/name, then if need be @revision and /a/path."
            ) from None
        top = url.removesuffix(uri.path_in_repo).rstrip("/")
        return cls(_Repository(hub, uri, top), uri.path_in_repo)

    @property
    def can_list(self) -> bool:  # type: ignore[override]
        return not self._repository.is_unlisted

    def pin(self, agree: Callable[[Callable[[], str]], str]) -> None:
        self._repository.commit = agree(lambda: self._repository.commit)

    def child(self, name: str) -> "HubStore":
        return HubStore(self._repository, posixpath.join(self._path, name).rstrip("/"))

    def split(self) -> tuple["HubStore", str]:
        above, name = posixpath.split(self._path)
        return HubStore(self._repository, above), name

    def list(self) -> dict[str, Entry]:
        if self._repository.size(self._path) is not None:
            raise NotADirectoryError(errno.ENOTDIR, "A single file, and no folder", self.location)
        return self._repository.entries(self._path)

    def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        sizes = {name: self._repository.size(self.child(name)._path) for name in names}
        if self.can_list:
            return self.list()
        return {name: Entry(size, 0.0) for name, size in sizes.items() if size is not None}

    def get(self, name: str) -> bytes:
        with self.open(name, in_bulk=True) as file:
            return file.read_bytes(0, file.size)

    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        file = self.child(name)
        size = self._repository.size(file._path)
        if size is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the repository", file.location)
        return _HubReader(self, name, file, size, in_bulk)

    def tensorstore_spec(self, *, read_only: bool = False) -> dict[str, Any]:
        return LocalStore(self._repository.download_folder(self._path)).tensorstore_spec()


class _HubReader(FileReader):
    def __init__(
        self, folder: HubStore, name: str, file: HubStore, size: int, in_bulk: bool
    ) -> None:
        super().__init__(folder, name)
        self._folder = folder
        self._repository = file._repository
        self._path = file._path
        self._size = size
        self._lock = threading.Lock()
        self._downloads = in_bulk or size <= _SMALL or bool(self._repository.cached(self._path))
        self._local: FileReader | None = None
        self._left_by_range: int | None = None
        """In long use, how many more bytes may be read without a download."""

    @property
    def size(self) -> int:
        return self._size

    def expect_bulk(self) -> None:
        if self._left_by_range is None:
            self._downloads = True

    def expect_long_use(self) -> None:
        self._left_by_range = int(self._size * _SHARE_BY_RANGE)

    def read(self, ranges: Sequence[Range]) -> None:
        with self._lock:
            if self._left_by_range is not None:
                self._left_by_range -= sum(len(buffer) for _, buffer in ranges)
                if self._left_by_range < 0:
                    self._downloads = True
            if self._downloads and self._local is None:
                folder, name = LocalStore(self._repository.download(self._path)).split()
                self._local = folder.open(name)
            file = self._local or self._repository.by_ranges(self._folder, self.name, self._path)
        try:
            file.read(ranges)
        except FileNotFoundError:
            if file is self._local:
                raise
            raise _undelivered(str(self)) from None

    def check_unchanged(self) -> None:
        if self._local is not None:
            self._local.check_unchanged()

    def close(self) -> None:
        super().close()
        if self._local is not None:
            self._local.close()
