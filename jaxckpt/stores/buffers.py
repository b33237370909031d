"""Aligned memory, which direct I/O needs and the CPU backend adopts without a copy."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

PAGE = 4096
PAGE_ALIGNED_FROM = 1 << 20
"""From this size on, a piece starts on a page boundary, both in a snapshot and in its file. Direct
I/O can then move it between the two without a copy."""
_SHARED_IDLE_BYTES = 64 << 20
"""The most that a shared pool keeps between reads. It is a buffer for each reader of a disk."""


def address(array: np.ndarray) -> int:
    """Return where an array starts in memory."""
    return array.ctypes.data


def padded(nbytes: Any, alignment: int) -> Any:
    """Return a size, or each of an array of sizes, rounded up to a multiple of `alignment`."""
    return -(-nbytes // alignment) * alignment


def aligned(nbytes: int, alignment: int = PAGE) -> np.ndarray:
    """Return new bytes that start at a multiple of `alignment`.

    NumPy asks for huge pages from 4 MiB up, which saves most of the cost of page faults.
    """
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -address(raw) % alignment
    return raw[start : start + nbytes]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a C-contiguous array's memory as flat uint8."""
    return array.reshape(-1).view(np.uint8)


class Pool:
    """Aligned buffers of one size that threads borrow in turn.

    The first write to new memory costs a page fault for each page, and a reused buffer has none.
    With `most_idle`, a buffer that comes back is freed if that many are already unused.
    """

    def __init__(self, nbytes: int, most_idle: int | None = None) -> None:
        self.nbytes = nbytes
        self._most_idle = most_idle
        self._idle: list[np.ndarray] = []

    def take(self) -> np.ndarray:
        """Return a buffer that nobody else holds."""
        try:  # `pop` is atomic, so the threads need no lock.
            return self._idle.pop()
        except IndexError:
            return aligned(self.nbytes)

    def give_back(self, buffer: np.ndarray) -> None:
        """Let others have a buffer."""
        if self._most_idle is None or len(self._idle) < self._most_idle:
            self._idle.append(buffer)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[np.ndarray]:
        """Hold a buffer for the length of a block."""
        buffer = self.take()
        try:
            yield buffer
        finally:
            self.give_back(buffer)


_SHARED: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def shared_pool(nbytes: int) -> Pool:
    """Return the pool that all readers with this size of buffer share. It goes with the last.

    A hundred open checkpoints thus keep no more memory than one does.
    """
    return _SHARED.setdefault(nbytes, Pool(nbytes, _SHARED_IDLE_BYTES // nbytes))
