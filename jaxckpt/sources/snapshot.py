"""A copy of the state on the host, after which the user may donate or change the original."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxckpt.devices.downloads import Downloads
from jaxckpt.sources.base import Facts, Request, Source, batches, size_of
from jaxckpt.sources.live import LiveSource
from jaxckpt.stores.buffers import PAGE, aligned, padded
from jaxckpt.threads import cores, run_all
from jaxckpt.tree.outline import Outline, fold, without_objects
from jaxckpt.tree.regions import slices
from jaxckpt.tree.values import decode_value, encode_value

_BATCH = 32 << 20
_WORKERS = 8
_PAGE_ALIGNED_FROM = 1 << 20
"""From a page boundary, direct I/O writes a piece without another copy."""


class SnapshotMemory:
    """Buffers that one snapshot after another may use. To touch new memory costs several copies."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []

    def take(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """Return buffers, and let go of all others. The snapshot before must be out of use."""
        idle = defaultdict(list)
        for buffer in reversed(self._buffers):
            idle[len(buffer)].append(buffer)
        self._buffers = [idle[size].pop() if idle[size] else aligned(size) for size in sizes]
        return self._buffers

    def free(self) -> None:
        """Let go of the buffers. A snapshot that still uses some keeps them."""
        self._buffers = []


class Snapshot(Source):
    """Holds the given regions, and serves those, or any part of an array that it holds whole.

    Views of CPU buffers would be cheaper to take, but then the next donating step pays for the
    copy, on one thread, and a NumPy buffer could still change. What comes from an accelerator is a
    copy already.
    """

    def __init__(
        self, live: LiveSource, requests: Sequence[Request], memory: SnapshotMemory | None = None
    ) -> None:
        specs = live.outline.arrays
        self.outline = Outline(fold(live.outline.root, lambda leaf: leaf, without_objects), specs)
        # Encoding also copies the objects of registered types, which the user may go on to change.
        metadata = decode_value(encode_value(live.facts.metadata))
        self.facts = Facts(metadata=metadata, keeps_key_types=True)

        downloaded = [request for request in requests if live.is_on_accelerator(request[0])]
        self._held = dict(zip(downloaded, live.borrow(downloaded, Downloads()), strict=True))
        rooms = {
            (array, region): _room(size_of(specs[array], region))
            for array, region in requests
            if (array, region) not in self._held
        }
        groups = list(batches(rooms, rooms.__getitem__, _BATCH))
        sizes = [sum(rooms[request] for request in group) for group in groups]
        buffers = (memory or SnapshotMemory()).take(sizes)

        def copy(job: tuple[list[Request], np.ndarray]) -> None:
            group, buffer = job
            # The large ones come first, so that each of them starts on a page boundary.
            group.sort(key=lambda request: rooms[request] < _PAGE_ALIGNED_FROM)
            offset = 0
            for request, values in zip(group, live.borrow(group), strict=True):
                held = np.ndarray(values.shape, values.dtype, buffer, offset)
                held[...] = values
                self._held[request] = held
                offset += rooms[request]

        run_all(copy, list(zip(groups, buffers, strict=True)), min(_WORKERS, cores()))
        for held in self._held.values():
            held.setflags(write=False)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        held = self._held
        return [
            held[array, region]
            if region is None or (array, region) in held
            else held[array, None][slices(region)]
            for array, region in requests
        ]

    def close(self) -> None:
        self._held.clear()


def _room(nbytes: int) -> int:
    """Return how much of a buffer an array takes, with the padding that aligns the next one."""
    is_large = padded(nbytes, 64) >= _PAGE_ALIGNED_FROM
    return padded(nbytes, PAGE if is_large else 64)
