"""The system calls that differ between platforms, each with its fallback."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import threading
from typing import Any

import numpy as np

from jaxckpt.stores.buffers import address

if sys.platform != "win32":
    import fcntl

BINARY: int = getattr(os, "O_BINARY", 0)
"""The flag without which Windows translates line ends. Other systems have none."""
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)
_SAMPLES = 8
_SEEKING = threading.Lock()


def set_direct(descriptor: int, on: bool) -> bool:
    """Turn direct I/O on or off for an open file. Return whether it is on."""
    if not hasattr(os, "O_DIRECT"):
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags)
    except OSError:
        if not on:
            raise
        return False
    return on


def read_at(descriptor: int, buffer: np.ndarray, offset: int) -> int:
    """Read into a buffer from an offset, and return how many bytes came."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer.data], offset)
    # A descriptor has one position, which another thread must not move between these two calls.
    with _SEEKING, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer.data) or 0


def flush(descriptor: int) -> None:
    """Make a file's content durable."""
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush_file(path: str | os.PathLike[str]) -> None:
    """Make the content of a file that has been closed durable."""
    with open(path, "rb+") as file:
        flush(file.fileno())


def flush_folder(path: str) -> None:
    """Make a folder's names durable, where folders can be opened and synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and others none that we may not list.
        return
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@functools.cache
def _mincore() -> Any:
    """Return Linux's call that tells which pages of a mapping are in memory, or None elsewhere."""
    if sys.platform != "linux":
        return None
    # PyDLL keeps the GIL, which takes far longer to win back than the call does.
    function = ctypes.PyDLL(None).mincore
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return function


def is_cached(descriptor: int, size: int) -> bool:
    """Tell whether most of a file is in the page cache. When that is unknown, say yes.

    It asks about a sample: to look up every page takes a sixth as long as to read them.
    """
    mincore = _mincore()
    if mincore is None:
        return True
    # The samples are the middles of equal parts of the file.
    offsets = [(2 * i + 1) * size // (2 * _SAMPLES) for i in range(_SAMPLES)]
    flag = ctypes.c_ubyte()
    cached = 0
    try:
        # The mapping is never touched, so a file that shrinks cannot raise SIGBUS.
        with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as mapping:
            start = address(np.frombuffer(mapping, np.uint8))
            for offset in offsets:
                page = start + offset - offset % mmap.PAGESIZE
                failed = mincore(page, 1, ctypes.byref(flag))
                if failed or flag.value & 1:  # The lowest bit says that the page is in memory.
                    cached += 1
    except (OSError, ValueError):
        return True
    return 2 * cached >= _SAMPLES
