"""When a run saves: every so many steps, or every so often."""

import math
import time
from datetime import timedelta

from jaxckpt.errors import UnsupportedError
from jaxckpt.run.retention import positive


class Schedule:
    """The `every` argument of a run. Asking it costs no I/O."""

    def __init__(self, every: int | timedelta, keep_every: int | None) -> None:
        # Hardly any step that a clock picks is one of the multiples that are to be kept.
        self._steps, self._seconds = keep_every or 0, math.inf
        if not isinstance(every, timedelta):
            self._steps = positive("every, unless it is a timedelta,", every)
        elif every < timedelta(0):
            raise UnsupportedError(f"every cannot be a negative time, as {every!r} is.")
        else:
            self._seconds = every.total_seconds()
        self.restart()

    def restart(self) -> None:
        """Count the time from now."""
        self._deadline = time.monotonic() + self._seconds

    def includes(self, step: int) -> bool:
        """Tell whether a step is saved for its number, which every host knows by itself."""
        return self._steps > 0 and step % self._steps == 0

    def is_overdue(self) -> bool:
        """Tell whether the time between saves has passed, by this host's clock."""
        return time.monotonic() >= self._deadline
