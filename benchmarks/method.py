"""How things are measured, the same for every contender."""

import ctypes
import gc
import json
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from benchmarks.peers import PEERS, Peer
from benchmarks.workloads import SIZES, Size, State

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@dataclass(frozen=True)
class Setup:
    """What one run of a case is told."""

    size_name: str
    folder: Path
    rounds: int
    peer_names: list[str]

    @property
    def size(self) -> Size:
        return SIZES[self.size_name]

    def peers(self, among: Iterable[str] = PEERS) -> list[Peer]:
        return [PEERS[name]() for name in among if name in self.peer_names]

    def turns(self, contenders: list[T], most: int | None = None) -> Iterator[T]:
        """Yield every contender once a round, in an order that is shuffled alike on all hosts."""
        order = random.Random(0)
        for _ in range(min(self.rounds, most or self.rounds)):
            yield from order.sample(contenders, len(contenders))


def record(measure: str, contender: str, value: float, unit: str = "s") -> None:
    """Hand one sample to the parent process."""
    print("sample", json.dumps([measure, contender, value, unit]), flush=True)


def timed(measure: str, contender: str, function: Callable[..., T], *arguments: Any) -> T:
    """Time one call."""
    gc.collect()
    start = time.perf_counter()
    result = function(*arguments)
    record(measure, contender, time.perf_counter() - start)
    return result


def keep_the_heap(nbytes: int) -> None:
    """Make malloc keep its memory, and fault some in.

    A VM may hand freed memory back to its host, and touching it again is then many times slower.
    That would flatter whoever allocates least, which is jaxckpt.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            mallopt(option, value)
        np.ones(nbytes, np.uint8)


def remove(*paths: Path) -> None:
    """Delete folders, and let the disk settle."""
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    os.sync()


def set_cache(folder: Path, warm: bool) -> None:
    """Bring every file into the page cache, or drop it from there."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.readinto(buffer):
                pass


def abstract(state: State) -> State:
    """Return the shapes and dtypes of a state."""
    return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in state.items()}


def used(restore: Callable[..., State], *arguments: Any) -> State:
    """Restore, wait for the arrays, and on a CPU read from each page, so nothing stays lazy."""
    state = jax.block_until_ready(restore(*arguments))
    for array in state.values() if jax.default_backend() == "cpu" else ():
        shards = (
            [array] if len(array.devices()) == 1 else [s.data for s in array.addressable_shards]
        )
        for shard in shards:
            np.asarray(shard).ravel()[::1024].tobytes()
    return state


def check(restored: State, expected: State) -> None:
    """Stop if a contender brought back anything else."""
    assert restored.keys() == expected.keys()
    for name, array in restored.items():
        assert isinstance(array, jax.Array) and _same(array, expected[name]), name


def _same(array: jax.Array, expected: jax.Array) -> bool:
    if array.sharding == expected.sharding:
        pairs = zip(array.addressable_shards, expected.addressable_shards, strict=True)
        return all(np.array_equal(a.data, b.data) for a, b in pairs)
    whole = np.asarray(expected)
    return all(np.array_equal(s.data, whole[s.index]) for s in array.addressable_shards)


def memory_status(field: str) -> int:
    """Return a size of this process in bytes, such as `VmRSS` or its peak `VmHWM`. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def reset_peak_memory() -> None:
    """Give back what memory is free, and let the peak start again from what is left."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory(function: Callable[[], Any]) -> int:
    """Return by how many bytes a call raises this process's resident memory. Linux only."""
    reset_peak_memory()
    before = memory_status("VmRSS")
    function()
    return max(0, memory_status("VmHWM") - before)
