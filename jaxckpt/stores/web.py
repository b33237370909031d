"""Files behind `http://` and `https://`, which are read by range where the server allows it.

A URL's query may be a signature, so it is sent with every request and shown in no message.
"""

import contextlib
import errno
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import numpy as np

from jaxckpt.errors import ReplacedError, UnsupportedError
from jaxckpt.runtime.context import progress
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import names
from jaxckpt.stores.base import Entry, FileReader, Range, ReadOnlyStore, changed
from jaxckpt.stores.buckets import Retrier
from jaxckpt.stores.failures import tls_failure_behind
from jaxckpt.stores.ranges import read_merged
from jaxckpt.text import printable, without_secrets

T = TypeVar("T")

_FIRST_BYTES = 32 << 10
_TIMEOUTS = 20, 120
"""The seconds to connect, and to wait for each further byte."""
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_READERS = 8


class Site:
    """The files of one server, as far as they have been asked for.

    Args:
        may_change: Whether one of its URLs may come to stand for other bytes.
    """

    def __init__(
        self, query: str = "", headers: Mapping[str, str] | None = None, *, may_change: bool = True
    ) -> None:
        # The files refer to this and not to the site, so no cycle keeps a download on the disk.
        self._server = _Server(query, headers or {}, may_change)
        self._files: dict[str, Resource] = {}

    def file(self, url: str, *, anew: bool = False) -> "Resource":
        """Return what is at a URL. It is asked for once, unless a file has changed, or `anew`."""
        known = self._files.get(url)
        # If one part of a model has changed, then so may the others.
        if anew or known is None or known.changes_before != self._server.changes:
            self._files[url] = self._server.repeat(lambda: Resource(self._server, url))
        return self._files[url]


class _Server:
    """The connections to one server.

    Attributes:
        may_change: Whether one of its URLs may come to stand for other bytes.
        changes: A number that grows whenever one of its files is seen to have changed or gone.
    """

    def __init__(self, query: str, headers: Mapping[str, str], may_change: bool) -> None:
        import requests

        self.may_change = may_change
        self.changes = 0
        self._session = requests.Session()
        self._retrier = Retrier()
        self._query = query
        self._session.headers.update({**headers, "Accept-Encoding": "identity"})
        weakref.finalize(self, self._session.close)

    def repeat(self, attempt: Callable[[], T]) -> T:
        """Make a request, and try again while the failure may pass."""
        return self._retrier.repeat(attempt)

    @contextlib.contextmanager
    def request(self, url: str, start: int, stop: int) -> Iterator[Any]:
        """Yield the answer to a request for a range. Any failure is an `OSError`."""
        from requests import exceptions

        shown = without_secrets(url)
        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        whole = f"{url}?{self._query}" if self._query else url
        try:
            with self._session.get(whole, headers=wanted, stream=True, timeout=_TIMEOUTS) as answer:
                self._retrier.has_answered = True
                if answer.status_code not in (200, 206, 416):
                    raise failure(answer.status_code, shown)
                yield answer
        except exceptions.RequestException as error:
            # Its text holds the URL's query, which may be a secret, so it is not passed on.
            insecure = tls_failure_behind(error, "REQUESTS_CA_BUNDLE", shown)
            if insecure is not None:
                raise insecure from None
            reason = f"The request failed ({type(error).__name__}). Check the URL and the network"
            if isinstance(error, ValueError | exceptions.TooManyRedirects):
                raise OSError(errno.EPROTO, reason, shown) from None
            raise ConnectionError(errno.EHOSTUNREACH, reason, shown) from None


def failure(status: int, url: str) -> OSError:
    """Return the error for an HTTP status."""
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"Not found (HTTP {status})", url)
    if status in (401, 403):
        cure = "Give a signed URL that has not expired, or download the file with your credentials"
        return PermissionError(errno.EACCES, f"Access denied (HTTP {status}). {cure}", url)
    if status in (408, 429) or (status >= 500 and status != 501):
        return ConnectionError(errno.EHOSTUNREACH, f"Not available (HTTP {status})", url)
    return OSError(errno.EIO, f"The server refuses the request (HTTP {status})", url)


class Resource:
    """One file on a server.

    If the server ignores ranges, the file is downloaded at once. If the server does not say which
    version a range is of, it is downloaded as soon as more than its first bytes are wanted.

    Attributes:
        changes_before: The server's `changes` when the file was first asked for.
    """

    def __init__(self, server: _Server, url: str) -> None:
        self._server = server
        self.changes_before = server.changes
        self._url = url
        self._has_changed = False
        self._copy: IO[bytes] | None = None
        self._lock = threading.Lock()
        # The name of one of our data files is never used again, so such a file cannot change.
        self._may_change = server.may_change and names.save_of(url.rpartition("/")[2]) is None
        with server.request(url, 0, _FIRST_BYTES) as answer:
            self._version = _version(answer)
            self.is_page = "text/html" in answer.headers.get("Content-Type", "")
            span = _span(answer)
            if span is not None:
                self.size = span[1]
                self._first = answer.content[: span[1]]
            elif answer.status_code == 206:
                raise OSError(errno.EIO, "The server does not tell its size", without_secrets(url))
            elif answer.status_code == 416:
                self.size = 0
                self._first = b""
            else:
                self._copy = self._download(answer)
                self._first = b""
                self.size = self._copy.tell()
        start = self.read(0, min(self.size, 256)).tobytes()
        # Some servers call every file HTML, so the content must begin as a page too.
        self.is_page &= start.lstrip()[:1] in (b"<", b"\xef")

    def _download(self, answer: Any) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        total = int(answer.headers.get("Content-Length", 0)) or None
        try:
            with progress("Downloading", total) as advance:
                for chunk in answer.iter_content(1 << 20):
                    advance(copy.write(chunk))
        except BaseException:
            copy.close()
            raise
        weakref.finalize(self, copy.close)
        return copy

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return some bytes, or raise `EOFError`."""
        if stop > self.size:
            raise EOFError(without_secrets(self._url))
        if stop <= len(self._first):
            return np.frombuffer(self._first, np.uint8)[start:stop]
        if self._copy is None and (self._version or not self._may_change):
            return np.frombuffer(self._request(lambda: self._fetch(start, stop)), np.uint8)
        with self._lock:
            if self._copy is None:
                self._copy = self._request(self._fetch_whole)
            self._copy.seek(start)
            return np.frombuffer(self._copy.read(stop - start), np.uint8)

    def keep_this_version(self) -> None:
        """Download the file now, if nothing would tell a later version from this one."""
        if self.size and self._may_change and not self._version:
            self.read(self.size - 1, self.size)

    def _request(self, attempt: Callable[[], T]) -> T:
        try:
            return self._server.repeat(attempt)
        except (FileNotFoundError, ReplacedError):
            self._server.changes += 1
            raise

    def _fetch_whole(self) -> IO[bytes]:
        """Download the file in one request, if it is still the one whose first bytes were read."""
        if not self._has_changed:
            with self._server.request(self._url, 0, self.size) as answer:
                if _span(answer) == (0, self.size):
                    copy = self._download(answer)
                    if copy.tell() != self.size:
                        raise self._wrong_length()
                    copy.seek(0)
                    if copy.read(len(self._first)) == self._first:
                        return copy
        self._has_changed = True
        raise changed(without_secrets(self._url))

    def _wrong_length(self) -> OSError:
        reason = "The server sent a range of the wrong length"
        return OSError(errno.EIO, reason, without_secrets(self._url))

    def _fetch(self, start: int, stop: int) -> bytes:
        with self._server.request(self._url, start, stop) as answer:
            is_other = self._version is not None and self._version not in _versions(answer)
            if (is_other and self._may_change) or _span(answer) != (start, self.size):
                raise changed(without_secrets(self._url))
            data = answer.content
        if len(data) != stop - start:
            raise self._wrong_length()
        return data


def _version(answer: Any) -> str | None:
    """Return what will tell a later version of a file from this one, if anything will."""
    etag, modified = _versions(answer)
    # A file that was written in this very second may be written again under the same time.
    return etag or (modified if modified != answer.headers.get("Date") else None)


def _versions(answer: Any) -> tuple[str | None, str | None]:
    return answer.headers.get("ETag"), answer.headers.get("Last-Modified")


def _span(answer: Any) -> tuple[int, int] | None:
    """Return where an answer's range starts, and the size of the whole file."""
    match = _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))
    if match is None or answer.status_code == 200:
        return None
    return int(match[1] or 0), int(match[2])


class WebStore(ReadOnlyStore):
    """A URL. HTTP has no listing, so only a name that is known can be looked for."""

    can_list = False
    readers = _READERS
    read_size = 8 << 20

    def __init__(self, site: Site, url: str) -> None:
        self._site = site
        self._url = url
        self.location = without_secrets(url)

    @classmethod
    def from_url(cls, url: str) -> "WebStore":
        """Return the store of a URL. No request is made."""
        try:
            parts = urlsplit(url.strip())
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            shown = printable(without_secrets(url))
            cure = "Check its host, and write each /, ? or # of a password as %2F, %3F or %23."
            raise UnsupportedError(f"{shown} is not a valid URL. {cure}") from None
        return cls(Site(parts.query), f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}")

    def child(self, name: str) -> "WebStore":
        return WebStore(self._site, f"{self._url}/{quote(name)}".rstrip("/"))

    def split(self) -> tuple["WebStore", str]:
        if not urlsplit(self._url).path:
            return self, ""
        above, _, name = self._url.rpartition("/")
        return _Above(self._site, above, self), unquote(name)

    def resource(self, *, anew: bool = False) -> Resource:
        """Return the file at this URL."""
        return self._site.file(self._url, anew=anew)

    def list(self) -> dict[str, Entry]:
        with contextlib.suppress(FileNotFoundError):
            self.resource()
            raise NotADirectoryError(errno.ENOTDIR, "A single file, and no folder", self.location)
        return {}

    def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        def look(name: str) -> Entry | None:
            with contextlib.suppress(FileNotFoundError):
                return Entry(self.child(name).resource().size, 0.0)
            return None

        wanted = list(names)
        found = zip(wanted, run_all(look, wanted, _READERS), strict=True)
        return {name: entry for name, entry in found if entry is not None}

    def get(self, name: str) -> bytes:
        # An error in a variable would form a cycle with its traceback, and keep downloads open.
        def absent() -> OSError:
            return FileNotFoundError(errno.ENOENT, "No such file", self.child(name).location)

        # Nothing lies under a file, whatever its server answers there. For a folder, some answer
        # with a page, some with 404 and some with 403.
        is_file = False
        with contextlib.suppress(FileNotFoundError, PermissionError):
            is_file = not isinstance(self, _Above) and not self.resource().is_page
        if is_file:
            raise absent()
        try:
            # A manifest is read again to learn whether it has been replaced.
            resource = self.child(name).resource(anew=True)
            if resource.is_page:
                raise absent()
        except PermissionError:
            with contextlib.suppress(FileNotFoundError):
                self.resource()  # If this URL is refused too, it is the one to name.
            raise
        return resource.read(0, resource.size).tobytes()

    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        return WebReader(self, name, self.child(name).resource())


class _Above(WebStore):
    """The folder above a URL that the user typed.

    Its child of that name is the typed URL itself, as a signature holds only for that spelling.
    """

    def __init__(self, site: Site, url: str, typed: WebStore) -> None:
        super().__init__(site, url)
        self._typed = typed

    def child(self, name: str) -> WebStore:
        is_typed = name == unquote(self._typed._url.rpartition("/")[2])
        return self._typed if is_typed else super().child(name)


class WebReader(FileReader):
    """A resource as an open file."""

    def __init__(self, folder: ReadOnlyStore, name: str, resource: Resource) -> None:
        super().__init__(folder, name)
        self._resource = resource

    @property
    def size(self) -> int:
        return self._resource.size

    def read(self, ranges: Sequence[Range]) -> None:
        read_merged(ranges, self._resource.read, _READERS)

    def expect_long_use(self) -> None:
        self._resource.keep_this_version()
