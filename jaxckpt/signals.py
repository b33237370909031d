"""Python's signal handlers run between any two lines of the main thread, and may call us again."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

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
