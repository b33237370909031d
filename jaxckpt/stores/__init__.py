"""Bytes by name: a local folder, a prefix in an object store, a web server or the hub."""

import os
import re
from contextlib import AbstractContextManager
from typing import IO

from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.stores.base import FileReader, Store
from jaxckpt.stores.local import LocalStore
from jaxckpt.stores.locations import check_location
from jaxckpt.text import printable

Location = str | os.PathLike[str] | Store

NO_LISTING = "HTTP lists no folders, so name a file, an index, or one checkpoint of jaxckpt's"

_SCHEMES = ("s3", "gs", "az")
_FOLDED_URL = re.compile(rf"({'|'.join(_SCHEMES)}|hf|https?):/")


def open_store(location: Location) -> Store:
    """Return the store of a path or URL. Nothing is read or created yet."""
    if isinstance(location, Store):
        return location
    check_location(location)
    scheme, separator, rest = location.partition("://") if isinstance(location, str) else [""] * 3
    if not (separator and scheme.isalnum()):
        # pathlib folds the two slashes, and the checkpoint would land on the local disk unnoticed.
        if _FOLDED_URL.match(text := os.fsdecode(location)):
            text = text.partition("?")[0]
            raise UnsupportedError(
                f"{text} looks like a URL that has lost a slash, as it does in a pathlib.Path. "
                f"Pass the URL as a string, or write ./{text} for a local folder."
            )
        return LocalStore(location)
    from jaxckpt.stores import hub, remote, web

    if scheme.lower() in ("http", "https"):
        return web.WebStore.from_url(str(location))
    if scheme.lower() == "hf":
        return hub.HubStore.from_url(f"hf://{rest}")
    if scheme.lower() not in _SCHEMES:
        raise UnsupportedError(
            f"{scheme}:// is a scheme that jaxckpt does not know. Use a local path, or an s3://, "
            "gs://, az://, https:// or hf:// URL."
        )
    return remote.RemoteStore.from_url(scheme.lower(), rest)


def open_file(location: Location) -> FileReader:
    """Open the file that a user has named, or say what is there in its place."""
    store = open_store(location)
    folder, name = store.split()
    try:
        file = folder.open(name)
        _ = file.size  # Only now is a bucket asked.
        return file
    except OSError:
        if (kind := store.kind()) == "file":
            raise
    if kind == "other":
        cure = "Copy its content to a file."
        raise UnsupportedError(f"{printable(store)} is neither a file nor a folder. {cure}")
    what = "is a folder. Give the model's own file" if kind else "does not exist. Check the path"
    if not store.can_list:
        what = f"does not exist (HTTP 404). Check the URL. {NO_LISTING}"
    raise NotFoundError(f"{printable(store)} {what}.")


def replace_file(path: str | os.PathLike[str]) -> AbstractContextManager[IO[bytes]]:
    """Return `Store.replace` of a local file. Of a link, it is the target that is replaced."""
    folder, name = LocalStore(os.path.realpath(os.path.expanduser(path))).split()
    return folder.replace(name)
