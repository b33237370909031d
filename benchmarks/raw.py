"""The limit: as many bytes as a state has, moved with no format, no checksum and no JAX."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxckpt.stores.buffers import PAGE, aligned, padded

NAME = "raw I/O"

_FILE = 64 << 20
_CHUNK = 4 << 20
_THREADS = 4


def prepare(nbytes: int) -> np.ndarray:
    """Return aligned bytes that no disk can compress."""
    memory = aligned(padded(nbytes, PAGE))
    np.random.default_rng(0).random(out=memory.view(np.float64))
    return memory


def _open(path: Path, flags: int, direct: bool) -> int:
    if direct:
        with contextlib.suppress(OSError, AttributeError):
            return os.open(path, flags | os.O_DIRECT)
    return os.open(path, flags)


def write(memory: np.ndarray, folder: Path) -> None:
    """Write with direct I/O from several threads, and then sync."""
    folder.mkdir()

    def one(start: int) -> int:
        part = memory[start : start + _FILE]
        descriptor = _open(folder / str(start), os.O_WRONLY | os.O_CREAT, direct=True)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, len(part))
        done = 0
        while done < len(part):
            done += os.write(descriptor, part[done : done + _CHUNK])
        return descriptor

    def finish(descriptor: int) -> None:
        os.fsync(descriptor)
        os.close(descriptor)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(finish, list(pool.map(one, range(0, len(memory), _FILE)))))


def read(folder: Path, cold: bool) -> list[np.ndarray]:
    """Read into new memory: by direct I/O when cold, and from the page cache when warm."""

    def one(path: Path) -> np.ndarray:
        memory, done = aligned(path.stat().st_size), 0
        descriptor = _open(path, os.O_RDONLY, direct=cold)
        while done < len(memory):
            done += os.preadv(descriptor, [memory[done : done + _CHUNK]], done)
        os.close(descriptor)
        return memory

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(one, folder.iterdir()))
