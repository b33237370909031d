"""Wait until a network file system shows this host what another has written."""

import contextlib
import time

from jaxckpt import context
from jaxckpt.hosts.meeting import TIMEOUT
from jaxckpt.stores import Store

_VISIBLE_WITHIN = 75.0
"""By default, NFS remembers for up to 60 seconds that a name was absent."""


def becomes_visible(store: Store, name: str) -> bool:
    """Tell whether a file that process 0 sees shows here in time."""
    deadline = time.monotonic() + min(_VISIBLE_WITHIN, TIMEOUT.value)
    while True:
        with contextlib.suppress(FileNotFoundError):
            store.get(name)
            return True
        if time.monotonic() > deadline:
            return False
        context.pulse()
        time.sleep(0.1)
        store.refresh()
