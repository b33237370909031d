"""How many bytes may be on their way over one link at a time."""

import contextlib
import threading
import time
from collections.abc import Iterator

_SLOW = 30.0
"""A transfer that takes longer than these seconds comes too close to its time limit."""
_LEAST = 8 << 20
_FIRST_GROWTH = 3


class Window:
    """The limit on the bytes in flight over one link.

    It widens while transfers end in good time, and halves when one is slow or turned away.
    A fast and distant link needs many requests at once, and on a slow one those would all time out.
    """

    def __init__(self, first: int, most: int) -> None:
        self.size = first
        self._most = most
        self._held: list[int] = []
        self._cuts = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, nbytes: int) -> Iterator[None]:
        """Wait for room for a transfer, and learn from how it goes."""
        with self._changed:
            # A second transfer always fits. It may come from a signal handler that has interrupted
            # the first, and would then wait for ever.
            self._changed.wait_for(
                lambda: len(self._held) < 2 or sum(self._held) + nbytes <= self.size
            )
            self._held.append(nbytes)
        started = time.monotonic()
        cuts = self._cuts
        try:
            yield
        except (ConnectionError, TimeoutError):
            self._halve(cuts)
            raise
        else:
            seconds = time.monotonic() - started
            if seconds > _SLOW:
                self._halve(cuts)
            elif seconds < _SLOW / (1 + _FIRST_GROWTH):
                growth = _LEAST / self.size if self._cuts else _FIRST_GROWTH
                self.size = min(self._most, self.size + int(nbytes * growth))
        finally:
            with self._changed:
                self._held.remove(nbytes)
                self._changed.notify_all()

    def _halve(self, cuts_at_start: int) -> None:
        """Halve the window, unless that has happened since the transfer started.

        Transfers that were under way together thus count as one complaint.
        """
        with self._changed:
            if cuts_at_start == self._cuts:
                self.size = max(_LEAST, self.size // 2)
                self._cuts = self._cuts + 1
