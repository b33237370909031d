"""Bytes by name: a local folder, or a prefix in an object store."""

import os
import re

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores.base import Store
from jaxckpt.stores.local import LocalStore

__all__ = ["Location", "Store", "is_url", "open_store"]

Location = str | os.PathLike[str] | Store

_SCHEMES = ("s3", "gs", "az")
_FOLDED_URL = re.compile(rf"({'|'.join(_SCHEMES)}):/")


def is_url(location: Location) -> bool:
    """Tell whether a location has a scheme, such as `s3://`."""
    scheme, separator, _ = location.partition("://") if isinstance(location, str) else ("", "", "")
    return bool(separator) and scheme.isalnum()


def open_store(location: Location) -> Store:
    """Return the store of a path or URL. Nothing is read or created yet."""
    if isinstance(location, Store):
        return location
    if not is_url(location):
        # pathlib folds the two slashes, and the checkpoint would land on the local disk unnoticed.
        if _FOLDED_URL.match(text := os.fsdecode(location)):
            raise UnsupportedError(
                f"{text} looks like a URL that has lost a slash, as it does in a pathlib.Path. "
                f"Pass the URL as a string, or write ./{text} for a local folder."
            )
        return LocalStore(location)
    from jaxckpt.stores.remote import RemoteStore

    scheme, _, rest = str(location).partition("://")
    if scheme.lower() not in _SCHEMES:
        raise UnsupportedError(
            f"{location} has a scheme that jaxckpt does not know. Use a local path, or an s3://, "
            "gs:// or az:// URL."
        )
    return RemoteStore.from_url(scheme.lower(), rest)
