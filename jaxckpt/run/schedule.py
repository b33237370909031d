"""When a call of `run.save` saves: by the count of steps, by the clock, or at SIGTERM.

A `Timetable` knows the first two, with a `Schedule` for each tier. For the third, the signal's
handler only sets a flag, since the state is whole only between two steps. Each run's
`SigtermWatcher` reads that flag at every call, and the process exits once all open runs have stored
their step.
"""

import contextlib
import enum
import math
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta
from types import FrameType
from typing import NoReturn, Protocol

import jax

from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.coordination import Board
from jaxckpt.run.arguments import as_count
from jaxckpt.runtime.threads import get_c_handler, on_main_thread, set_c_handler

EXIT_STATUS = 128 + signal.SIGTERM
_ASK_EVERY = 0.25
"""The seconds between two questions to JAX's preemption service, or two checks in a sleep."""


class Action(enum.Flag):
    """What one call of `run.save` has to do. On many hosts, all do the same."""

    NONE = 0
    SAVE = 1
    """Save the step durably, since it is due."""
    STOP = 2
    """Save the step and exit, since SIGTERM has come."""
    RAISE = 4
    """Wait for the saves in the background, and raise their failure, or act on their news."""
    SAVE_LOCALLY = 8
    """Save the step to the local tier, since it is due there."""


class Schedule:
    """A run's `every` with the multiples of its `keep_every`, or its `local_every`. It does no I/O.

    Args:
        name: What errors call the argument `every`.
    """

    def __init__(
        self, every: int | timedelta, keep_every: int | timedelta | None = None, name: str = "every"
    ) -> None:
        self._periods: list[int] = []
        """The numbers of steps at whose multiples a save is due."""
        if isinstance(keep_every, int):
            self._periods.append(keep_every)
        self._seconds = math.inf
        if not isinstance(every, timedelta):
            self._periods.append(as_count(f"{name}, unless it is a timedelta,", every))
        elif every < timedelta(0):
            raise UnsupportedError(f"{name} cannot be a negative time, as {every!r} is.")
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

    def is_multiple(self, step: int) -> bool:
        """Tell whether a call would be due by its number, without counting it as made."""
        last = step - 1 if self._last_step is None else self._last_step
        return any(step // period > last // period for period in self._periods)

    def next_counted(self, step: int) -> int | None:
        """Return the first multiple from `step` on at which a save is due, if there is one."""
        return min((step + -step % period for period in self._periods), default=None)

    def seconds_left(self) -> float:
        """Return the time until a save is due by this host's clock. It may be infinite."""
        return max(0.0, self._deadline - time.monotonic())

    def is_overdue(self) -> bool:
        """Tell whether the time between saves has passed, by this host's clock."""
        return time.monotonic() >= self._deadline


class Saving(Protocol):
    """What a timetable asks of a run's saver. Neither question waits."""

    def is_saving(self) -> bool:
        """Tell whether a durable save is under way."""

    def is_saving_locally(self) -> bool:
        """Tell whether a local save is under way."""


class Timetable:
    """The schedules of a run's two tiers. `local` is None in a run without a local tier."""

    def __init__(self, durable: Schedule, local: Schedule | None) -> None:
        self._durable = durable
        self._local = local
        self._both = [durable] if local is None else [durable, local]

    def advance_to(self, step: int) -> Action:
        """Return the save that a call is due for by its number."""
        is_due_locally = self._local is not None and self._local.advance_to(step)
        if self._durable.advance_to(step):
            return Action.SAVE
        return Action.SAVE_LOCALLY if is_due_locally else Action.NONE

    def by_the_clock(self, step: int, saver: Saving) -> Action:
        """Return the save that is due by this host's clock, if it need not wait for another."""
        local = self._local
        if self._durable.is_overdue() and not saver.is_saving():
            # A step that is saved locally by its number waits for the local save before it anyway.
            waits_anyway = local is not None and local.is_multiple(step)
            if waits_anyway or not saver.is_saving_locally():
                return Action.SAVE
        if local is not None and local.is_overdue() and not saver.is_saving_locally():
            return Action.SAVE_LOCALLY
        return Action.NONE

    def restart(self, *, is_durable: bool) -> None:
        """Count the time to the next local save from now, and if `is_durable` that to any."""
        if is_durable:
            self._durable.restart()
        if self._local is not None:
            self._local.restart()

    def postpone(self) -> None:
        """Make the next call due durably, in place of one that could not be saved."""
        self._durable.postpone()

    def go_on_from(self, step: int) -> None:
        """Take `step` for that of the last call, after a resume or a rewind."""
        for schedule in self._both:
            schedule.go_on_from(step)

    def next_counted(self, step: int) -> int | None:
        """Return the first step from `step` on that is due by its number, if any ever is."""
        steps = (schedule.next_counted(step) for schedule in self._both)
        return min((due for due in steps if due is not None), default=None)

    def seconds_left(self) -> float:
        """Return the time until a save is due by this host's clock. It may be infinite."""
        return min(schedule.seconds_left() for schedule in self._both)


# --- SIGTERM ---


class _SigtermHandler:
    """Our handler for SIGTERM. Making one installs it."""

    def __init__(self) -> None:
        # JAX installs a handler in C, which Python's `signal` module can neither see nor put back.
        self._old_in_c = get_c_handler(signal.SIGTERM)
        self._pid = os.getpid()
        self._old_in_python = signal.signal(signal.SIGTERM, self._on_signal)

    def uninstall(self) -> None:
        """Put back the handler that was there before."""
        old = self._old_in_python
        signal.signal(signal.SIGTERM, signal.SIG_DFL if old is None else old)
        if self._old_in_c is not None:
            set_c_handler(signal.SIGTERM, self._old_in_c)

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked child has got it before `_forget_after_fork` ran.
            self.uninstall()
            signal.raise_signal(signal.SIGTERM)
        elif _preemption.runs:
            _receive()
            if jax.distributed.is_initialized():
                with contextlib.suppress(ConnectionError):
                    Board().announce_preemption()


@dataclass
class _Preemption:
    """What the runs of this process know of SIGTERM. The process exits once all have saved.

    Attributes:
        runs: The runs that are inside a `with` block.
        received: Whether SIGTERM has come.
        step: The step at which the first run has acted on it. That is the same on every host.
        stored: The runs that have stored their step since.
        next_question: When to ask JAX's preemption service again, by `time.monotonic`.
    """

    runs: list["SigtermWatcher"] = field(default_factory=list)
    handler: _SigtermHandler | None = None
    received: bool = False
    step: int | None = None
    stored: set["SigtermWatcher"] = field(default_factory=set)
    next_question: float = 0.0


_preemption = _Preemption()


class SigtermWatcher:
    """Watches for SIGTERM for one run. Several can do so at once, and stop in any order."""

    def start(self) -> None:
        """Catch SIGTERM. Python lets only the main thread do so; elsewhere this does nothing."""
        if on_main_thread():
            _preemption.runs.append(self)
            if _preemption.handler is None:
                _preemption.handler = _SigtermHandler()

    def has_come(self, *, ask_jax: bool) -> bool:
        """Tell whether this run is to act on a SIGTERM."""
        return self in _preemption.runs and is_preempted(ask_jax=ask_jax)

    def is_stopping(self) -> bool:
        """Tell whether another run, or this one, has begun to act on it."""
        return _preemption.step is not None and self in _preemption.runs

    def is_the_only_one(self) -> bool:
        """Tell whether this run is open, and no other is."""
        return _preemption.runs == [self]

    def before_storing(self, step: int) -> None:
        """Exit if this run has saved since SIGTERM, and the loop has gone on to a later step.

        Another open run has then let a whole step pass without a call, and is not waited for.
        """
        if self in _preemption.stored and not _all_have_stored() and _is_later(step):
            exit_now()

    def is_last_to_store(self, step: int) -> bool:
        """Tell whether the process exits once this run has stored a step."""
        waiting = set(_preemption.runs) - _preemption.stored - {self}
        return self not in _preemption.runs or not waiting or _is_later(step)

    def has_stored(self) -> bool:
        """Tell whether this run has begun to save a step since SIGTERM."""
        return self in _preemption.stored

    def after_storing(self, step: int) -> None:
        """Exit, unless another run has still to store this step."""
        if self in _preemption.runs:
            _preemption.received = True
            if _preemption.step is None:
                _preemption.step = step
            _preemption.stored.add(self)
            if not _all_have_stored() and not _is_later(step):
                return
        exit_now()

    def stop(self, *, promised: bool) -> bool:
        """Stop watching, and return whether the process is to exit now.

        Args:
            promised: Whether the hosts had agreed to stop at a call that has not come.
        """
        if self not in _preemption.runs:
            return promised
        if _preemption.next_question < math.inf:
            _preemption.next_question = 0.0  # This is the last chance to ask JAX.
        received = is_preempted() or promised
        _preemption.received = received
        _preemption.runs.remove(self)
        must_exit = received and _all_have_stored()
        if not _preemption.runs:
            _preemption.received = False
            _preemption.step = None
            _preemption.stored = set()
            if received:
                # JAX goes on reporting this preemption. A later run must not act on it again.
                _preemption.next_question = math.inf
            if _preemption.handler is not None and on_main_thread():
                _preemption.handler.uninstall()
                _preemption.handler = None
        return must_exit


def _all_have_stored() -> bool:
    return _preemption.stored.issuperset(_preemption.runs)


def _is_later(step: int) -> bool:
    return _preemption.step is not None and step > _preemption.step


def is_preempted(*, ask_jax: bool = True) -> bool:
    """Tell whether SIGTERM has come.

    Args:
        ask_jax: Also ask JAX's preemption service, which hears of one that came before any run
            was open.
    """
    is_open_question = bool(_preemption.runs) and not _preemption.received
    if ask_jax and is_open_question and jax.distributed.is_initialized():
        now = time.monotonic()
        if now >= _preemption.next_question:
            _preemption.next_question = now + _ASK_EVERY
            with contextlib.suppress(ConnectionError):  # The next meeting of the hosts raises it.
                if Board().is_preempted():
                    _receive()
    return _preemption.received


def sleep_unless_preempted(seconds: float) -> None:
    """Sleep for some time, or until SIGTERM comes."""
    deadline = time.monotonic() + seconds
    while not is_preempted() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _ASK_EVERY))


def exit_now() -> NoReturn:
    """Raise the exit with which a scheduler expects a preempted job to end."""
    # The `with` blocks that are still open must see the preemption as the exit passes them.
    _preemption.received = bool(_preemption.runs)
    raise SystemExit(EXIT_STATUS)


def _receive() -> None:
    if not _preemption.received and sys.stderr is not None:
        # The signal may have landed inside another write, which Python refuses to enter again.
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            sys.stderr.write(
                "jaxckpt: SIGTERM has come. Waiting for the next run.save to store its step, or "
                f"for the with block to end. The process then exits with status {EXIT_STATUS}.\n"
            )
    _preemption.received = True


def _forget_after_fork() -> None:
    """The open blocks are the parent's. A forked data loader must still end when it is told to."""
    global _preemption
    if _preemption.handler is not None:
        _preemption.handler.uninstall()
    _preemption = _Preemption()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
