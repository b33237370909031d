"""The queue of background saves: in order, in bounded memory, and finished before exit."""

import atexit
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

SPARE_BYTES = 1 << 30
"""A second copy of the state may wait behind the one being written, if both fit in this."""
_LAST_WORD = "_jaxckpt_last_word"


class SaveFuture(Future[None]):
    """A future that knows whether anyone has seen its outcome."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.location = location
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen.pop(self, None)
        return error


@dataclass(eq=False)
class Slot:
    """A place in the queue. It waits for its job while the caller copies the state."""

    future: SaveFuture
    nbytes: int
    job: Callable[[], None] | None = None


_changed = threading.Condition()
_slots: deque[Slot] = deque()
_unseen: dict[SaveFuture, str] = {}
_worker: threading.Thread | None = None


@contextmanager
def reserve(location: str, nbytes: int) -> Iterator[Slot]:
    """Wait for room, and yield the next place in the queue. Give it a job before the block ends."""
    slot = Slot(SaveFuture(location), nbytes)

    def has_room() -> bool:
        return not _slots or (len(_slots) == 1 and _slots[0].nbytes + nbytes <= SPARE_BYTES)

    try:
        with _changed:
            _changed.wait_for(lambda: has_room() or threading.current_thread() is _worker)
            _slots.append(slot)
        yield slot
    finally:
        with _changed:
            if slot.job is None and slot in _slots:
                _slots.remove(slot)
            _changed.notify_all()
        _start()


def has_failed(future: Future[None]) -> bool:
    """Tell whether a save has failed, without counting that as having seen the failure."""
    return future in _unseen


def wait_for(location: str) -> None:
    """Wait for the queued saves to a location, or to anywhere under it."""

    def concerned(slot: Slot) -> bool:
        target = os.path.realpath(slot.future.location) + os.sep
        return target.startswith(os.path.realpath(location) + os.sep)

    with _changed:
        if threading.current_thread() is not _worker:
            earlier = set(filter(concerned, _slots))
            _changed.wait_for(lambda: earlier.isdisjoint(_slots))


def _start() -> None:
    global _worker
    with _changed:
        if _worker is not None or not _slots:
            return
        # It is no daemon, so the interpreter waits for it. Once that wait has begun, the caller
        # does the work itself.
        if threading.main_thread().is_alive():
            thread = threading.Thread(target=_work, name="jaxckpt-save", daemon=False)
            try:
                thread.start()
                _worker = thread
                return
            except RuntimeError:
                pass
        _worker = threading.current_thread()
    _work()


def _work() -> None:
    global _worker
    while True:
        with _changed:
            _changed.wait_for(lambda: not _slots or _slots[0].job is not None)
            if not _slots:
                _worker = None
                return
            slot = _slots[0]
        error = _attempt(slot)
        with _changed:
            _slots.popleft()
            _changed.notify_all()
        if error is None:
            slot.future.set_result(None)
        else:
            _note_failure(slot.future, error)
            slot.future.set_exception(error)


def _attempt(slot: Slot) -> BaseException | None:
    try:
        assert slot.job is not None
        slot.job()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Their variables hold the copy of the state.
        return error
    finally:
        slot.job = None
    return None


class _LastWord:
    """At exit, prints the failures that nobody has seen, and makes the status 1.

    An exit handler cannot set the status, and `os._exit` in one would skip the other handlers and
    leave open files unflushed. So this object lives in `sys`, which the interpreter always tears
    down, and last. It holds all that it needs by then.
    """

    def __init__(self) -> None:
        self._unseen, self._printed = _unseen, set[SaveFuture]()
        self._exit, self._sys = os._exit, sys
        # JAX's own handler may abort the process, so the printing does not wait for the end.
        atexit.register(_print_unseen)

    def print(self) -> None:
        for future, message in self._unseen.copy().items():
            if future not in self._printed:
                self._printed.add(future)
                self._sys.stderr.write(f"{message}\n")

    def __del__(self) -> None:
        if self._unseen:
            try:
                self.print()
                self._sys.stderr.flush()
                self._sys.stdout.flush()
            finally:
                self._exit(1)


def _note_failure(future: SaveFuture, error: BaseException) -> None:
    reason = "".join(traceback.format_exception_only(error)).strip()
    _unseen[future] = f"jaxckpt: the save to {future.location} failed: {reason}"
    if not hasattr(sys, _LAST_WORD):
        setattr(sys, _LAST_WORD, _LastWord())


def _print_unseen() -> None:
    getattr(sys, _LAST_WORD).print()


def _forget_after_fork() -> None:
    global _changed, _worker
    _changed, _worker = threading.Condition(), None
    _slots.clear()
    _unseen.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
