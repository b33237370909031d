"""Bytes by name: a local folder, or a prefix in an object store."""

import os

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores.base import Store
from jaxckpt.stores.local import LocalStore

Location = str | os.PathLike[str] | Store


def is_url(location: Location) -> bool:
    """Tell whether a location has a scheme, such as `s3://`."""
    scheme, separator, _ = location.partition("://") if isinstance(location, str) else ("", "", "")
    return bool(separator) and scheme.isalnum()


def open_store(location: Location) -> Store:
    """Return the store of a path or URL. Nothing is read or created yet."""
    if isinstance(location, Store):
        return location
    if is_url(location):
        raise UnsupportedError(f"{location} has a scheme that jaxckpt does not know.")
    return LocalStore(location)
