"""Run jobs on a few short-lived threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxckpt import context, signals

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
        with signals.postponed(interrupts=True):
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
