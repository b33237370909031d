"""Run jobs on a few short-lived threads."""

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

Handler = Callable[[int, FrameType | None], Any]

# `jax.distributed` installs a handler from C++, where the `signal` module cannot see it.
get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_SIGNALS = tuple(map(int, signal.valid_signals()))
_postponed_in: int | None = None
"""The process whose main thread is inside `postponed`. A block within that has nothing to do."""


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
    # The stack undoes all that it holds, even if a handler raises on the way.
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
    process = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() == process:
            later.callback(handler, number, frame)
        else:  # A child that another thread has forked never comes to the end of the block.
            handler(number, frame)

    return note


def _replace(number: int, handler: Handler) -> None:
    in_c = get_c_handler(number)
    signal.signal(number, handler)
    if get_c_handler(number) != in_c:
        set_c_handler(number, in_c)


T = TypeVar("T")
R = TypeVar("R")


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


class Spare:
    """A number of threads that several calls share. Unlike a semaphore, it holds no lock."""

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


def run_all(
    function: Callable[[T], R], jobs: Sequence[T], workers: int, spare: Spare | None = None
) -> list[R]:
    """Return the result of each job. After a failure no job starts, and none outlives the call.

    `concurrent.futures` refuses work once the interpreter starts to exit, which is when pending
    saves must finish. Here the caller works too, so even a refusal to start threads only slows.
    Calls that share `spare` share that many threads, which pass from one to another as they end.
    """
    spare = spare or Spare(workers)
    callers_context = context.current()
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    numbers = iter(range(len(jobs)))
    threads: dict[threading.Thread, threading.Lock] = {}

    def work(before_each: Callable[[int], None]) -> None:
        try:
            for number in numbers:
                if failures:
                    return
                before_each(number)
                results[number] = function(jobs[number])
        except BaseException as error:
            failures.append(error)

    def assist(busy: threading.Lock) -> None:
        with context.using(callers_context):
            work(lambda _: None)
        spare.give_back()
        busy.release()

    def recruit(number: int) -> None:
        if len(threads) >= (wanted := min(workers, len(jobs) - number) - 1) or not spare.idle:
            return
        with postponed(interrupts=True):
            while len(threads) < wanted and spare.take():
                (busy := threading.Lock()).acquire()
                thread = threading.Thread(None, assist, "jaxckpt-io", [busy], daemon=True)
                if not start(thread):
                    spare.give_back()
                    return
                threads[thread] = busy

    def wait() -> None:
        for thread, busy in threads.items():
            # An interrupted `join` takes the thread for ended, so the long wait is for the lock.
            with busy:
                thread.join()

    try:
        work(recruit)
        wait()
    except BaseException as interrupt:
        failures.append(interrupt)
        wait()
    if failures:
        try:
            raise next((f for f in failures if not isinstance(f, Exception)), failures[0])
        finally:
            failures.clear()  # The traceback holds this frame, and with it every buffer.
    return results
