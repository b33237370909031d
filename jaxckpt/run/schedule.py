"""When a run saves: every so many steps, or every so often."""

import enum
import math
import time
from datetime import timedelta

from jaxckpt.errors import UnsupportedError
from jaxckpt.run.step_numbers import as_count


class Action(enum.Flag):
    """What one call of `run.save` has to do. On many hosts, all do the same."""

    NONE = 0
    SAVE = 1
    """Save the step, since it is due."""
    STOP = 2
    """Save the step and exit, since SIGTERM has come."""
    RAISE = 4
    """Raise the failure of the save in the background."""


class Schedule:
    """The `every` argument of a run, and the multiples of its `keep_every`. It does no I/O."""

    def __init__(self, every: int | timedelta, keep_every: int | timedelta | None) -> None:
        self._periods: list[int] = []
        """The numbers of steps at whose multiples a save is due."""
        if isinstance(keep_every, int):
            self._periods.append(keep_every)
        self._seconds = math.inf
        if not isinstance(every, timedelta):
            self._periods.append(as_count("every, unless it is a timedelta,", every))
        elif every < timedelta(0):
            raise UnsupportedError(f"every cannot be a negative time, as {every!r} is.")
        else:
            self._seconds = every.total_seconds()
        self._last_step: int | None = None
        self._past_multiple: int | None = None
        """The last step that has jumped over a multiple. A second call for it is due too."""
        self._is_owed = False
        """Whether a step that was due could not be saved."""
        self.restart()

    def restart(self) -> None:
        """Count the time from now."""
        self._deadline = time.monotonic() + self._seconds
        self._is_owed = False

    def go_on_from(self, step: int) -> None:
        """Take `step` for that of the last call, after a resume or a rewind."""
        # From -1, a first call for step 1 would seem to have jumped over the multiple 0.
        self._last_step = max(0, step)
        self._past_multiple = None

    def postpone(self) -> None:
        """Make the next call due, in place of one that could not be saved."""
        self._is_owed = True

    def advance_to(self, step: int) -> bool:
        """Tell whether a call is due by its number, which every host knows by itself.

        It is at a multiple, and when one lies between the last call and this one.
        """
        last = self._last_step
        self._last_step = step
        for period in self._periods:
            if step % period == 0:
                return True
            if last is not None and step // period > last // period:
                self._past_multiple = step
        return step == self._past_multiple or self._is_owed

    def is_overdue(self) -> bool:
        """Tell whether the time between saves has passed, by this host's clock."""
        return time.monotonic() >= self._deadline
