"""Turn SIGTERM into a flag for as long as some run wants it, and decide when the process exits."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn

import jax

from jaxckpt.hosts.coordination import Board
from jaxckpt.signals import get_c_handler, on_main_thread, set_c_handler

EXIT_STATUS = 128 + signal.SIGTERM

_ASK_EVERY = 0.25
"""The seconds between two questions to JAX's preemption service, or two looks in `sleep`."""


@dataclass
class _Watch:
    """What the open runs of the process share.

    Attributes:
        received: Whether SIGTERM has come.
        step: The step at which the first run has acted on it. That is the same on every host.
        stored: The runs that have stored their step since.
    """

    runs: list["Notice"] = field(default_factory=list)
    put_back: Callable[[], None] | None = None
    received: bool = False
    step: int | None = None
    stored: set["Notice"] = field(default_factory=set)
    next_question: float = 0.0


_watch = _Watch()


class Notice:
    """One run's part in a preemption. Several can watch at once, and stop in any order."""

    def watch(self) -> None:
        """Catch SIGTERM. Python lets only the main thread do so; elsewhere this does nothing."""
        if on_main_thread():
            _watch.runs.append(self)
            _watch.put_back = _watch.put_back or _install()

    def has_come(self, *, ask_jax: bool) -> bool:
        """Tell whether this run is to act on a SIGTERM."""
        return self in _watch.runs and has_come(ask_jax=ask_jax)

    def is_stopping(self) -> bool:
        """Tell whether another run, or this one, has begun to act on it."""
        return _watch.step is not None and self in _watch.runs

    def is_the_only_one(self) -> bool:
        """Tell whether this run is open, and no other is."""
        return _watch.runs == [self]

    def before_storing(self, step: int) -> None:
        """Exit if the loop has come round to this run again, and another is still not saving."""
        if self in _watch.stored and not _all_have_stored() and _is_later(step):
            exit_now()

    def after_storing(self, step: int) -> None:
        """Exit, unless another run has still to store this step."""
        if self in _watch.runs:
            _watch.received = True
            _watch.step = step if _watch.step is None else _watch.step
            _watch.stored.add(self)
            if not _all_have_stored() and not _is_later(step):
                return
        exit_now()

    def stop(self, *, promised: bool) -> bool:
        """Stop watching, and return whether the process is to exit now.

        `promised` says that the hosts had agreed to stop at a call that has not come.
        """
        if self not in _watch.runs:
            return promised
        if _watch.next_question < float("inf"):
            _watch.next_question = 0.0
        received = _watch.received = has_come() or promised
        _watch.runs.remove(self)
        is_due = received and _all_have_stored()
        if not _watch.runs:
            _watch.received, _watch.step, _watch.stored = False, None, set()
            if received:  # JAX's notice stands for the rest of the job, and has been acted on.
                _watch.next_question = float("inf")
            if _watch.put_back is not None and on_main_thread():
                _watch.put_back()
                _watch.put_back = None
        return is_due


def _all_have_stored() -> bool:
    return _watch.stored.issuperset(_watch.runs)


def _is_later(step: int) -> bool:
    return _watch.step is not None and step > _watch.step


def has_come(*, ask_jax: bool = True) -> bool:
    """Tell whether SIGTERM has come. JAX's handler takes one that comes before any run is open."""
    asks = ask_jax and _watch.runs and not _watch.received and jax.distributed.is_initialized()
    if asks and (now := time.monotonic()) >= _watch.next_question:
        _watch.next_question = now + _ASK_EVERY
        with contextlib.suppress(ConnectionError):  # The next meeting of the hosts raises it.
            if Board().is_preempted():
                _receive()
    return _watch.received


def sleep(seconds: float) -> None:
    """Sleep for some time, or until SIGTERM comes."""
    deadline = time.monotonic() + seconds
    while not has_come() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _ASK_EVERY))


def exit_now() -> NoReturn:
    """Raise the exit with which a scheduler expects a preempted job to end."""
    _watch.received = bool(_watch.runs)
    raise SystemExit(EXIT_STATUS)


def _receive() -> None:
    if not _watch.received and sys.stderr is not None:
        # The signal may have landed inside another write, which Python refuses to enter again.
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            sys.stderr.write(
                "jaxckpt: SIGTERM has come. Waiting for the next run.save to store its step, or "
                f"for the with block to end. The process then exits with status {EXIT_STATUS}.\n"
            )
    _watch.received = True


def _install() -> Callable[[], None]:
    in_c, pid = get_c_handler(signal.SIGTERM), os.getpid()

    def put_back() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if in_python is None else in_python)
        if in_c is not None:
            set_c_handler(signal.SIGTERM, in_c)

    def on_signal(_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != pid:  # It has come in the first moments of a forked child.
            put_back()
            signal.raise_signal(signal.SIGTERM)
        elif _watch.runs:
            _receive()
            if jax.distributed.is_initialized():
                with contextlib.suppress(ConnectionError):
                    Board().announce_preemption()

    in_python = signal.signal(signal.SIGTERM, on_signal)
    return put_back


def _forget_after_fork() -> None:
    """The open blocks are the parent's. A forked data loader must still end when it is told to."""
    global _watch
    if _watch.put_back is not None:
        _watch.put_back()
    _watch = _Watch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
