"""Run jobs on a few short-lived threads, and hold signal handlers back where they must not run.

Python's signal handlers run between any two lines of the main thread, and may call us again. So
code that starts a thread, or holds a lock that such a call would need, runs inside `postponed`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from jaxckpt.runtime import context

T = TypeVar("T")
R = TypeVar("R")
Handler = Callable[[int, FrameType | None], Any]

# `jax.distributed` installs a handler from C++, where the `signal` module cannot see it.
get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_SIGNALS = tuple(map(int, signal.valid_signals()))
_postponed_in: int | None = None
"""The process whose main thread is inside `postponed`. A block within that has nothing to do."""


# --- Threads ---


def run_all(
    function: Callable[[T], R], jobs: Sequence[T], workers: int, spare: Spare | None = None
) -> list[R]:
    """Return the result of each job. After a failure no job starts, and none outlives the call.

    `concurrent.futures` refuses work once the interpreter starts to exit, which is when pending
    saves must finish. Here the caller works too, so even a refusal to start threads only slows.
    Calls that share `spare` share that many threads, which pass from one to another as they end.
    """
    pool = _Pool(function, jobs, workers, spare or Spare(workers))
    try:
        pool.work(is_caller=True)
        pool.wait()
    except BaseException as interrupt:
        pool.failures.append(interrupt)
        pool.wait()
    if pool.failures:
        try:
            raise _most_urgent(pool.failures)
        finally:
            # The traceback holds the pool, so this cycle would keep every buffer alive.
            pool.failures.clear()
    return pool.results


def _most_urgent(failures: list[BaseException]) -> BaseException:
    """Return an interrupt or an exit if there is one, and else the first error."""
    return next((error for error in failures if not isinstance(error, Exception)), failures[0])


class _Pool:
    """The state of one call of `run_all`, which its threads share."""

    def __init__(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], workers: int, spare: Spare
    ) -> None:
        self.results: list[Any] = [None] * len(jobs)
        self.failures: list[BaseException] = []
        self._function = function
        self._jobs = jobs
        self._workers = workers
        self._spare = spare
        self._context = context.current()
        self._numbers = iter(range(len(jobs)))
        """Every thread takes its next job from this one iterator."""
        self._helpers: dict[threading.Thread, threading.Lock] = {}
        """Each thread that was started, with a lock that is held until its work is done."""

    def work(self, *, is_caller: bool) -> None:
        """Run jobs until none is left or one has failed. The caller also starts the helpers."""
        try:
            for number in self._numbers:
                if self.failures:
                    return
                if is_caller:  # Another call may have given back a spare thread since the last job.
                    self._start_helpers(jobs_left=len(self._jobs) - number)
                self.results[number] = self._function(self._jobs[number])
        except BaseException as error:
            self.failures.append(error)

    def wait(self) -> None:
        """Wait until every helper has ended."""
        for thread, busy in self._helpers.items():
            # An interrupted `join` takes the thread for ended, so the long wait is for the lock.
            with busy:
                thread.join()

    def _start_helpers(self, jobs_left: int) -> None:
        wanted = min(self._workers, jobs_left) - 1  # The caller is one of the workers.
        if len(self._helpers) >= wanted or not self._spare.idle:
            return
        with postponed(interrupts=True):
            while len(self._helpers) < wanted and self._spare.take():
                busy = threading.Lock()
                busy.acquire()
                thread = threading.Thread(
                    target=self._help, args=[busy], name="jaxckpt-io", daemon=True
                )
                if not start(thread):
                    self._spare.give_back()
                    return
                self._helpers[thread] = busy

    def _help(self, busy: threading.Lock) -> None:
        with context.using(self._context):
            self.work(is_caller=False)
        self._spare.give_back()
        busy.release()


class Spare:
    """A number of threads that several calls share.

    A semaphore has a lock, on which a signal handler could wait for ever. This keeps a list with an
    item for each idle thread, since `pop` and `append` are atomic.
    """

    def __init__(self, count: int) -> None:
        self.idle = [None] * count

    def take(self) -> bool:
        """Take one, and tell whether there was one."""
        try:
            self.idle.pop()
        except IndexError:
            return False
        return True

    def give_back(self) -> None:
        """Return one that was taken."""
        self.idle.append(None)


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start(thread: threading.Thread) -> bool:
    """Start a thread, and tell whether the interpreter has let it start.

    Call it with interrupts postponed. A Ctrl-C inside `Thread.start` can come out as the same
    `RuntimeError` as a refusal, while the thread runs.
    """
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


# --- Signal handlers ---


def on_main_thread() -> bool:
    """Tell whether this is the thread on which Python runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def postponed(interrupts: bool = False) -> Iterator[None]:
    """Run the program's signal handlers after the block, and not inside it.

    Ctrl-C still raises at once, unless `interrupts` are postponed too. That is for a block that
    never waits for long.
    """
    global _postponed_in
    if not on_main_thread() or (_postponed_in == os.getpid() and not interrupts):
        yield
        return
    outer = _postponed_in
    # At the end, `stand_ins` puts the real handlers back, and then `handlers` runs those whose
    # signals have come. A stack runs all that it holds, even if a handler raises on the way.
    with contextlib.ExitStack() as handlers, contextlib.ExitStack() as stand_ins:
        # Most signals have the default action, which C reports far more cheaply than Python.
        for number in filter(get_c_handler, _SIGNALS):
            handler = signal.getsignal(number)
            if callable(handler) and (interrupts or handler is not signal.default_int_handler):
                stand_ins.callback(_replace, number, handler)
                _replace(number, _stand_in(handler, handlers))
        try:
            _postponed_in = os.getpid()
            yield
        finally:
            _postponed_in = outer


def _stand_in(handler: Handler, later: contextlib.ExitStack) -> Handler:
    """Return a handler that only adds a call of the real one to `later`."""
    process = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() == process:
            later.callback(handler, number, frame)
        else:  # A child that another thread has forked never comes to the end of the block.
            handler(number, frame)

    return note


def _replace(number: int, handler: Handler) -> None:
    """Set a signal's Python handler, and leave in place a handler that was installed from C++."""
    in_c = get_c_handler(number)
    signal.signal(number, handler)
    if get_c_handler(number) != in_c:
        set_c_handler(number, in_c)
