"""A source that many hosts read together, so that no two of them read the same bytes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt import context
from jaxckpt.devices.transfers import HOST_BUDGET, moving_bytes
from jaxckpt.hosts.all_gather import all_gather
from jaxckpt.sources.base import (
    STREAM_BYTES,
    AllStartAgainError,
    Request,
    Source,
    batches,
    gather_if_same,
    size_of,
)
from jaxckpt.stores.buffers import aligned, as_bytes
from jaxckpt.tree.regions import Grid, extent, whole

_PARTS_OF_A_SHARE = 16
_SMALLEST_PART = 256 << 10


class ReadOnceSource(Source):
    """One thread calls `read`, and then `finish`. Hosts need not ask for the same, or as often."""

    def __init__(self, source: Source) -> None:
        self._source, self._meeting, self.outline = source, context.meeting(), source.outline

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        specs, index = self.outline.arrays, self._meeting.index
        wanted = [(n, r) for n, r in dict.fromkeys(requests) if size_of(specs[n], r)]
        groups = [
            _Group(self, holders, _decoded(common))
            for holders, common in self._agree([False, wanted], _common_requests)
            if index in holders
        ]
        shared = {request: one for group in groups for request, one in group.results.items()}
        alone = [request for request in requests if request not in shared]
        found = iter(self._source.read(alone) if alone else ())
        for group in groups:
            group.read_share(self._source, index)
        self._agree([], lambda _: True)
        with moving_bytes(), self._meeting.keeping_alive():
            for group in groups:
                all_gather(group.holders, [[memory for _, memory in one] for one in group.shares])
                self._meeting.pulse()
        # Two results may share no memory.
        given: set[Request] = set()
        results = []
        for request in requests:
            values = shared[request] if request in shared else next(found)
            results.append(values.copy() if request in given and request in shared else values)
            given.add(request)
        return results

    def finish(self) -> None:
        """Go on agreeing with the hosts that still read."""
        while self._agree([True, []], _common_requests) is not True:
            self._agree([], lambda _: True)

    def _agree(self, message: list[Any], decide: Callable[[list[Any]], Any]) -> Any:
        messages = gather_if_same(self._source.identity, message)
        verdict = self._meeting.broadcast(None if messages is None else decide(messages))
        if verdict is None:
            raise AllStartAgainError("The checkpoint was replaced while it was read.")
        return verdict


def _decoded(requests: list[Any]) -> list[Request]:
    return [(n, None if region is None else tuple(map(tuple, region))) for n, region in requests]


def _common_requests(messages: list[Any]) -> Any:
    """Return each set of several hosts with the requests that just they have. True ends it all."""
    if all(has_finished for has_finished, _ in messages):
        return True
    holders: dict[Request, list[int]] = defaultdict(list)
    for process, (_, requests) in enumerate(messages):
        for request in _decoded(requests):
            holders[request].append(process)
    common: dict[tuple[int, ...], list[Request]] = defaultdict(list)
    for request, processes in holders.items():
        if len(processes) > 1:
            common[tuple(processes)].append(request)
    return list(common.items())


class _Group:
    """What some hosts all want, cut into one run of about equal length for each of them."""

    def __init__(self, source: Source, holders: list[int], requests: list[Request]) -> None:
        specs, self.holders = source.outline.arrays, holders
        self.results: dict[Request, np.ndarray] = {}
        self.shares: list[list[tuple[Request, np.ndarray]]] = [[] for _ in holders]
        total, before = sum(size_of(specs[n], region) for n, region in requests), 0
        longest = min(STREAM_BYTES, max(_SMALLEST_PART, total // len(holders) // _PARTS_OF_A_SHARE))
        for array, region in requests:
            spec = specs[array]
            box = whole(spec.shape) if region is None else region
            rest = aligned(size_of(spec, box), 64)
            self.results[array, region] = np.ndarray(extent(box), spec.dtype, rest)
            for slab in Grid.of_slabs(extent(box), spec.dtype.itemsize, longest):
                part = tuple((at + a, at + b) for (at, _), (a, b) in zip(box, slab, strict=True))
                memory, rest = np.split(rest, [size_of(spec, part)])
                share = self.shares[(before + len(memory) // 2) * len(holders) // total]
                share.append(((array, region if part == box else part), memory))
                before += len(memory)

    def read_share(self, source: Source, process: int) -> None:
        """Read one host's run into the results."""
        share = self.shares[self.holders.index(process)]
        for batch in batches(share, lambda part: len(part[1]), HOST_BUDGET // 2):
            found = source.read([request for request, _ in batch])
            for (_, memory), values in zip(batch, found, strict=True):
                memory[:] = as_bytes(np.ascontiguousarray(values))
