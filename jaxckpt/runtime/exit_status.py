"""A background save that fails unseen is reported at exit, and makes the exit status 1."""

import atexit
import contextlib
import os
import sys
import threading
import traceback

UNSEEN: dict[object, str] = {}
"""The message for each future that has failed, until somebody asks it for its outcome."""

_NAME = "_jaxckpt_exit_report"


class _ExitReport:
    """Prints the unseen failures, and ends the process with status 1 if there are any.

    An exit handler cannot set the status, and `os._exit` in one would skip the other handlers and
    leave open files unflushed. So this object lives in `sys`, which the interpreter always tears
    down, and last. Our own module is gone by then, so the object holds all that it needs.
    """

    def __init__(self) -> None:
        self._unseen = UNSEEN
        self._printed: set[object] = set()
        self._exit = os._exit
        self._sys = sys
        # JAX's own handler may abort the process, so the printing does not wait for the end.
        atexit.register(_print_unseen)

    def print(self) -> None:
        for future, message in self._unseen.copy().items():
            if future not in self._printed:
                self._printed.add(future)
                self._sys.stderr.write(f"{message}\n")

    def __del__(self) -> None:
        self.exit_if_unseen()

    def exit_if_unseen(self) -> None:
        if self._unseen:
            try:
                self.print()
                self._sys.stderr.flush()
                self._sys.stdout.flush()
            finally:
                self._exit(1)


def note_failure(future: object, location: str, error: BaseException) -> None:
    """Arrange for a failure to be reported at exit, unless it has left `UNSEEN` by then."""
    reason = "".join(traceback.format_exception_only(error)).strip()
    UNSEEN[future] = f"jaxckpt: the save to {location} failed: {reason}"
    if not hasattr(sys, _NAME):
        setattr(sys, _NAME, _ExitReport())
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    if is_child and all(thread.name != _NAME for thread in threading.enumerate()):
        with contextlib.suppress(RuntimeError):  # The interpreter is being torn down after all.
            threading.Thread(target=_exit_after_other_threads, name=_NAME, daemon=False).start()


def _exit_after_other_threads() -> None:
    """A child that `multiprocessing` has forked never tears `sys` down, but waits for threads."""
    while running := _other_threads():
        running[0].join()
    getattr(sys, _NAME).exit_if_unseen()


def _other_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread is not threading.current_thread()
    ]


def _print_unseen() -> None:
    # `atexit` must not hold the report itself, or tearing down `sys` would not delete it.
    getattr(sys, _NAME).print()
