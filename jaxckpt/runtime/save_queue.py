"""The queues of background saves: each in order, in bounded memory, and finished before exit.

`save_async` has one queue. Each folder of a run has its own, so that it never waits for another.
"""

import math
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from jaxckpt.errors import UnsupportedError
from jaxckpt.runtime import threads
from jaxckpt.runtime.context import Call
from jaxckpt.runtime.exit_status import UNSEEN, note_failure

SPARE_BYTES = 1 << 30
"""A second copy of the state may wait behind the one being written, if both fit in this."""


class PendingSave(Protocol):
    """A save that has its own copy of the state, and has still to write and commit it."""

    def finish(self) -> Any:
        """Do all that remains. What this returns or raises is the outcome of the future."""


class SaveFuture(Future[Any]):
    """A future that knows whether anyone has seen its outcome.

    Each method of a `Future` holds its lock, which the worker needs to end the save and go on to
    the next. A signal handler that ran inside such a method, and waited for a save, would wait for
    ever. So handlers are postponed in all of them, and the long wait, in `join`, holds no lock.
    """

    # `postponed()` serves as a decorator here.
    cancel = threads.postponed()(Future.cancel)
    cancelled = threads.postponed()(Future.cancelled)
    running = threads.postponed()(Future.running)
    done = threads.postponed()(Future.done)
    add_done_callback = threads.postponed()(Future.add_done_callback)

    def __init__(self, location: str) -> None:
        super().__init__()
        self.location = location
        self.set_running_or_notify_cancel()  # A future that is running cannot be cancelled.
        self._ended = False
        self._latch = threading.Lock()
        """Held until the save ends, so that a wait for it wakes at once."""
        self._latch.acquire()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)  # This waits, and counts a failure as seen.
        with threads.postponed():
            return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.join(timeout):
            raise TimeoutError(f"The save to {self.location} has not ended yet.")
        with threads.postponed():
            error = super().exception()
        UNSEEN.pop(self, None)
        return error

    def result_if_succeeded(self) -> Any:
        """Return the result of a save that has ended, or None, without seeing a failure."""
        with threads.postponed():
            return super().result() if super().exception() is None else None

    @property
    def has_ended(self) -> bool:
        """Whether the save has ended. Unlike `done`, this takes no lock."""
        return self._ended

    def has_failed(self) -> bool:
        """Tell whether the save has failed, without counting that as having seen the failure."""
        return self in UNSEEN

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the save to end, and tell whether it has. A signal handler may wait here too."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            # Only one waiter gets the latch. Any other learns of the end from this short timeout.
            self._latch.acquire(timeout=min(left, 0.1))
        return self._ended

    def end(self) -> None:
        """Let `join` return."""
        self._ended = True
        self._latch.release()


@dataclass(eq=False)
class QueueSlot:
    """A place in the queue. It is empty while the caller copies the state.

    Attributes:
        nbytes: The size of that copy.
        call: The context in which the save is finished.
    """

    future: SaveFuture
    nbytes: int
    save: PendingSave | None = None
    call: Call | None = None

    def fill(self, save: PendingSave, call: Call) -> None:
        """Put a save in this place, with the rest of its call as `Call.hand_over` gives it."""
        self.call = call
        self.save = save


class SaveQueue:
    """Saves that one thread finishes, one after another. That thread ends when none is left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._slots: deque[QueueSlot] = deque()
        self._worker: threading.Thread | None = None

    @contextmanager
    def reserve(self, location: str, nbytes: int) -> Iterator[QueueSlot]:
        """Wait for room, and yield the next place. One that the block leaves empty is dropped."""
        slot = QueueSlot(SaveFuture(location), nbytes)
        # The long wait comes first, while signal handlers can still run.
        while not self._has_room(nbytes, ahead := tuple(self._slots)):
            ahead[0].future.join()
        # A handler that saved now would wait behind this slot, which is filled only once the
        # handler has returned.
        with threads.postponed():
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self._has_room(nbytes, self._slots))
                    self._slots.append(slot)
                yield slot
            finally:
                with self._changed:
                    if slot.save is None and slot in self._slots:
                        self._slots.remove(slot)
                        slot.future.end()
                    self._changed.notify_all()
                self._start_worker()

    def add(self, location: str, save: PendingSave, call: Call) -> SaveFuture:
        """Queue a save behind any number of others. The caller sees to it that memory suffices."""
        slot = QueueSlot(SaveFuture(location), 0, save, call)
        with threads.postponed():
            with self._changed:
                self._slots.append(slot)
            self._start_worker()
        return slot.future

    @property
    def is_working_here(self) -> bool:
        """Whether this thread is the queue's worker."""
        return threading.current_thread() is self._worker

    def wait_for(self, location: str) -> None:
        """Wait for this queue's saves to a location, or to anywhere under it."""
        if self.is_working_here:  # It would wait for itself.
            return
        for slot in tuple(self._slots):
            target = os.path.realpath(slot.future.location) + os.sep
            if target.startswith(os.path.realpath(location) + os.sep):
                slot.future.join()

    def _has_room(self, nbytes: int, ahead: Sequence[QueueSlot]) -> bool:
        # A future's callback runs on the worker, and may save again.
        if not ahead or self.is_working_here:
            return True
        return len(ahead) == 1 and ahead[0].nbytes + nbytes <= SPARE_BYTES

    def _start_worker(self) -> None:
        with self._changed:
            if self._worker is not None or not self._slots:
                return
            # The worker is no daemon, so the interpreter waits for it at exit. Once that wait has
            # begun, a new thread would be missed, and the caller does the work itself.
            if threading.main_thread().is_alive():
                thread = threading.Thread(target=self._work, name="jaxckpt-save", daemon=False)
                with threads.postponed(interrupts=True):
                    if threads.start(thread):
                        self._worker = thread
                        return
            self._worker = threading.current_thread()
        self._work()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._slots or self._slots[0].save is not None)
                if not self._slots:
                    self._worker = None
                    return
                slot = self._slots[0]
            result, error = _finish(slot)
            if error is not None:
                note_failure(slot.future, slot.future.location, error)
            with self._changed:
                self._slots.popleft()
                self._changed.notify_all()
            slot.future.end()
            if error is None:
                slot.future.set_result(result)
            else:
                slot.future.set_exception(error)
            del slot, error  # The error's traceback leads to this frame, and would form a cycle.

    def leave_to_parent(self) -> None:
        """In a forked child, fail the queued saves, which only the parent's worker can finish."""
        self._changed = threading.Condition()
        self._worker = None
        for slot in self._slots:
            future = slot.future
            SaveFuture.__init__(future, future.location)  # The worker may have held its lock.
            future.set_exception(
                UnsupportedError(
                    f"The save to {future.location} is the parent's. Wait for it there."
                )
            )
            future.end()
        self._slots.clear()
        UNSEEN.clear()


def _finish(slot: QueueSlot) -> tuple[Any, BaseException | None]:
    """Return the result of a slot's save or its error, and let go of its copy of the state."""
    try:
        assert slot.save is not None and slot.call is not None
        with slot.call:
            return slot.save.finish(), None
    except BaseException as error:
        _clear_frames(error)
        return None, error
    finally:
        slot.save = None
        slot.call = None
        del slot  # The error's traceback has this frame, and the slot's future gets the error.


def _clear_frames(error: BaseException | None) -> None:
    """Clear the variables in the tracebacks of an error and those before it. They hold the copy."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


QUEUE = SaveQueue()
"""The queue of `save_async`, which promises that all its saves run in order."""

_QUEUES: weakref.WeakValueDictionary[object, SaveQueue] = weakref.WeakValueDictionary()
_QUEUES[None] = QUEUE


def queue_for(location: str) -> SaveQueue:
    """Return the queue of a run's folder. It lasts while it is held, or has saves."""
    return _QUEUES.setdefault(os.path.realpath(location), SaveQueue())


def new_queue() -> SaveQueue:
    """Return a queue that nobody else has, and that `wait_for_saves` knows of."""
    return _QUEUES.setdefault(object(), SaveQueue())


def _all_queues() -> list[SaveQueue]:
    queues = (reference() for reference in _QUEUES.valuerefs())
    return [queue for queue in queues if queue is not None]


def wait_for_saves(location: str) -> None:
    """Wait for every queued save to a location, or to anywhere under it."""
    queues = _all_queues()
    # Two workers could otherwise wait for each other.
    if not any(queue.is_working_here for queue in queues):
        for queue in queues:
            queue.wait_for(location)


def _after_fork() -> None:
    for queue in _all_queues():
        queue.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
