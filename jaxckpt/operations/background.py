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
_unseen: dict[SaveFuture, BaseException] = {}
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
            _unseen[slot.future] = error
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


class _FailureStatus:
    """Ends the process with status 1 when it is torn down, after all exit handlers have run."""

    def __init__(self) -> None:
        self._exit, self._streams = os._exit, (sys.stdout, sys.stderr)

    def __del__(self) -> None:
        try:
            for stream in self._streams:
                stream.flush()
        finally:
            self._exit(1)


@atexit.register
def _report_unseen() -> None:
    for future, error in list(_unseen.items()):
        reason = "".join(traceback.format_exception_only(error)).strip()
        print(f"jaxckpt: the save to {future.location} failed: {reason}", file=sys.stderr)
    if _unseen:
        # An exit handler cannot set the status, and os._exit here would skip the other handlers.
        globals()["_status"] = _FailureStatus()


def _forget_after_fork() -> None:
    global _changed, _worker
    _changed, _worker = threading.Condition(), None
    _slots.clear()
    _unseen.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
