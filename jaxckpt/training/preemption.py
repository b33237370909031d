"""Turn SIGTERM into a flag for as long as some run wants it."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

EXIT_STATUS = 128 + signal.SIGTERM

# `jax.distributed` installs its handler from C++, where the `signal` module cannot see it.
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_watching: list["Notice"] = []
_put_back: list[Callable[[], None]] = []


class Notice:
    """Whether SIGTERM has come since `watch`. Several can watch at once, and stop in any order."""

    def __init__(self) -> None:
        self.received = False

    def watch(self) -> None:
        """Catch SIGTERM. Python lets only the main thread do so; elsewhere this does nothing."""
        if threading.current_thread() is threading.main_thread():
            _watching.append(self)
            if not _put_back:
                _put_back.append(_install())

    def stop(self) -> bool:
        """Put the earlier handler back, and return whether the signal came."""
        if self in _watching:
            _watching.remove(self)
        if _put_back and not _watching and threading.current_thread() is threading.main_thread():
            _put_back.pop()()
        received, self.received = self.received, False
        return received


def _install() -> Callable[[], None]:
    in_c, pid = _get_c_handler(signal.SIGTERM), os.getpid()

    def put_back() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if in_python is None else in_python)
        if in_c is not None:
            _set_c_handler(signal.SIGTERM, in_c)

    def on_signal(_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != pid:  # A forked data loader must still end when it is told to.
            put_back()
            signal.raise_signal(signal.SIGTERM)
        for notice in _watching:
            notice.received = True

    in_python = signal.signal(signal.SIGTERM, on_signal)
    return put_back
