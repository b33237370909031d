"""Bytes by name: a local folder, a prefix in an object store, a web server or the hub.

`open_store` turns a path or URL into a `Store`, whose contract is in `base.py`. The formats see
nothing else, so each of them works in every place. There are four stores: `LocalStore`,
`RemoteStore` for buckets, and `WebStore` and `HubStore`, which only read. The last three are
imported when a URL first needs them.
"""

from jaxckpt.stores.base import Store
from jaxckpt.stores.locations import NO_LISTING, Location, open_file, open_store, replace_file

__all__ = ["NO_LISTING", "Location", "Store", "open_file", "open_store", "replace_file"]
