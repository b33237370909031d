"""Turn what a caller passes as a checkpoint's place into a store, or say why it is none."""

import io
import os
import re
from contextlib import AbstractContextManager
from typing import IO, Any

from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.stores.local import LocalStore
from jaxckpt.text import printable, without_secrets


class HasFolder:
    """The base of `Run`. It lets `restore` and other calls that only read take a run as a path."""

    def _folder_to_read(self) -> Store:
        """Return the folder, once any save to it in the background has ended."""
        raise NotImplementedError


Readable = str | os.PathLike[str] | Store | HasFolder


def is_location(value: Any) -> bool:
    """Tell whether a value is a path or a URL."""
    return isinstance(value, str | os.PathLike | Store)


def to_read(path: Readable, name: str = "path") -> str | os.PathLike[str] | Store:
    """Return the location that a call is to read. `name` is what an error calls the argument."""
    if isinstance(path, HasFolder):
        return path._folder_to_read()
    check_location(path, name)
    return path


def check_location(value: Any, name: str = "The path") -> None:
    """Refuse an argument that is no path or URL, and say what it is instead."""
    if not is_location(value):
        raise UnsupportedError(f"{name} {_what_it_is(value)}")


def _what_it_is(value: Any) -> str:
    """Return the rest of a sentence about a value that is no location, with what to pass."""
    cls = type(value)
    cure = "Give a path or a URL, as a str or a pathlib.Path."
    if value is None:
        return f"is None. {cure}"
    if isinstance(value, HasFolder):
        return (
            "is a Run. To store one of its steps, call run.save(step, state). The folder of a step "
            "is run.path(step)."
        )
    if cls.__name__ == "CheckpointManager":
        return "is Orbax's manager. Give its folder, which is manager.directory."
    if isinstance(value, io.IOBase) or "file" in cls.__name__.lower():
        return f"is a {cls.__name__}, and file objects are not supported. {cure}"
    if isinstance(value, bytes | bytearray | memoryview):
        return (
            f"is a {cls.__name__} object. If that is the content of a checkpoint, write it to a "
            "file, and give that file's path. If it is a path, decode it with os.fsdecode."
        )
    if isinstance(value, int) and not isinstance(value, bool):
        return f"is the number {value}. {cure} The folder of a run's step is run.path({value})."
    return f"is a {cls.__name__}. {cure}"


Location = str | os.PathLike[str] | Store

NO_LISTING = "HTTP lists no folders, so name a file, an index, or one checkpoint of jaxckpt's"

_SCHEMES = ("s3", "gs", "az")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
    "hf": "HF_TOKEN",
}
_FOLDED_URL = re.compile(rf"\s*({'|'.join(_SCHEMES)}|hf|https?):/", re.IGNORECASE)


def open_store(location: Location) -> Store:
    """Return the store of a path or URL. Nothing is read or created yet."""
    if isinstance(location, Store):
        return location
    check_location(location)
    text = os.fsdecode(location)
    scheme, separator, rest = text.lstrip().partition("://")
    is_url = isinstance(location, str) and separator and scheme.isalnum()
    if not is_url:
        _refuse_mangled_url(text)
        return LocalStore(location)
    from jaxckpt.stores import hub, remote, web

    known_as = scheme.lower()
    if known_as in ("http", "https"):
        return web.WebStore.from_url(text)
    if known_as not in (*_SCHEMES, "hf"):
        raise UnsupportedError(
            f"{scheme}:// is a scheme that jaxckpt does not know. Use a local path, or an s3://, "
            "gs://, az://, https:// or hf:// URL."
        )
    _refuse_secrets(known_as, text.lstrip())
    if known_as == "hf":
        return hub.HubStore.from_url(f"hf://{rest}")
    return remote.RemoteStore.from_url(known_as, rest)


def _refuse_mangled_url(path: str) -> None:
    """Refuse a local path that was meant as a URL. A checkpoint would land on the disk unseen."""
    shown = without_secrets(path)
    if _FOLDED_URL.match(path):
        or_local = f", or write ./{printable(shown)} for a local folder" if shown == path else ""
        raise UnsupportedError(
            f"{printable(shown)} looks like a URL that has lost a slash, as it does in a "
            f"pathlib.Path. Pass the URL as a string{or_local}."
        )
    if shown != path:
        raise UnsupportedError(
            f"{printable(shown)} is a local path that holds a URL with a password or a query. Pass "
            "the URL alone, as a string."
        )


def _refuse_secrets(scheme: str, url: str) -> None:
    """Refuse credentials in a URL that takes none. They would become a part of its keys."""
    shown = without_secrets(url)
    if shown != url:
        raise UnsupportedError(
            f"{printable(shown)} was given with a user, a password or a query, and {scheme}:// "
            f"takes none. Leave that out, and set {_CREDENTIALS[scheme]}. A signed link can be "
            "read by its https:// URL."
        )


def open_file(location: Location) -> FileReader:
    """Open the file that a user has named, or say what is there in its place."""
    store = open_store(location)
    folder, name = store.split()
    try:
        file = folder.open(name)
        _ = file.size  # A remote file makes its first request here, and may be absent.
        return file
    except OSError:
        kind = store.kind()
        if kind == "file":
            raise
    if kind == "other":
        cure = "Copy its content to a file."
        raise UnsupportedError(f"{printable(store)} is neither a file nor a folder. {cure}")
    if not store.can_list:
        what = f"does not exist (HTTP 404). Check the URL. {NO_LISTING}"
    elif kind == "folder":
        what = "is a folder. Give the model's own file"
    else:
        what = "does not exist. Check the path"
    raise NotFoundError(f"{printable(store)} {what}.")


def replace_file(path: str | os.PathLike[str]) -> AbstractContextManager[IO[bytes]]:
    """Return `Store.replace` of a local file. Of a link, it is the target that is replaced."""
    folder, name = LocalStore(os.path.realpath(os.path.expanduser(path))).split()
    return folder.replace(name)
