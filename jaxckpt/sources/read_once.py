"""A source that many hosts read together, so that no two of them read the same bytes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt.devices.transfers import HOST_BUDGET, moving_bytes
from jaxckpt.hosts.all_gather import all_gather
from jaxckpt.runtime import context
from jaxckpt.sources.base import (
    STREAM_BYTES,
    AllStartAgainError,
    Request,
    Source,
    SourceView,
    batches,
    gather_if_same,
    size_of,
)
from jaxckpt.stores.buffers import aligned, as_bytes
from jaxckpt.tree.outline import ArraySpec, extent, slabs_of, whole

_PARTS_OF_A_SHARE = 16
"""The finer the arrays are cut, the more nearly equal the hosts' shares are."""
_SMALLEST_PART = 256 << 10
_ALL_FINISHED = True
"""The verdict of a round in which no host has anything more to read."""


class ReadOnceSource(SourceView):
    """Each host reads a share of what several want, and gets the rest from the others.

    One thread calls `read`, and then `end_reads`. Hosts need not ask for the same, or as often.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._meeting = context.meeting()

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        groups = self._groups_for(requests)
        shared = {request: values for group in groups for request, values in group.results.items()}
        unshared = [request for request in requests if request not in shared]
        read_alone = iter(self._source.read(unshared) if unshared else ())
        for group in groups:
            group.read_share(self._source, self._meeting.index)
        self._wait_until_all_have_read()
        with moving_bytes(), self._meeting.keeping_alive():
            for group in groups:
                group.exchange()
                self._meeting.pulse()

        results = []
        returned: set[Request] = set()
        for request in requests:
            if request not in shared:
                results.append(next(read_alone))
            elif request in returned:  # Two writable results may share no memory.
                results.append(shared[request].copy())
            else:
                results.append(shared[request])
                returned.add(request)
        return results

    def end_reads(self) -> None:
        """Go on taking part in the rounds of the hosts that still read."""
        while self._tell_requests([], has_finished=True) is not _ALL_FINISHED:
            self._wait_until_all_have_read()

    def _groups_for(self, requests: Sequence[Request]) -> list["_Group"]:
        """Learn which other hosts have some of the same requests."""
        specs = self.outline.arrays
        distinct = [
            (array, region)
            for array, region in dict.fromkeys(requests)
            if size_of(specs[array], region)
        ]
        return [
            _Group(specs, holders, _decoded(common))
            for holders, common in self._tell_requests(distinct, has_finished=False)
            if self._meeting.index in holders
        ]

    def _tell_requests(self, requests: list[Request], *, has_finished: bool) -> Any:
        return self._agree([has_finished, requests], _common_requests)

    def _wait_until_all_have_read(self) -> None:
        # A collective has no time limit, so nobody enters it before all are known to be coming.
        self._agree([], lambda _: True)

    def _agree(self, message: list[Any], decide: Callable[[list[Any]], Any]) -> Any:
        """Hold a round, whose verdict is what `decide` makes of the hosts' messages."""
        messages = gather_if_same(self.facts.identity, message)
        verdict = self._meeting.broadcast(None if messages is None else decide(messages))
        if verdict is None:
            raise AllStartAgainError("The checkpoint was replaced while it was read.")
        return verdict


def _decoded(requests: list[Any]) -> list[Request]:
    """Return requests that have come from another host, with tuples again in place of lists."""
    return [
        (array, None if region is None else tuple(map(tuple, region))) for array, region in requests
    ]


def _common_requests(messages: list[Any]) -> Any:
    """Return each set of several hosts, with the requests that just those hosts have."""
    if all(has_finished for has_finished, _ in messages):
        return _ALL_FINISHED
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
    """What some hosts all want, cut into one share of about equal length for each of them.

    Attributes:
        results: The array for each request. It is filled by `read_share` and `exchange`.
    """

    def __init__(
        self, specs: Sequence[ArraySpec], holders: list[int], requests: list[Request]
    ) -> None:
        self.results: dict[Request, np.ndarray] = {}
        self._holders = holders
        self._shares: list[list[tuple[Request, np.ndarray]]] = [[] for _ in holders]
        """For each holder, what it reads, and the bytes of a result that each part fills."""
        total = sum(size_of(specs[array], region) for array, region in requests)
        part_bytes = total // len(holders) // _PARTS_OF_A_SHARE
        part_bytes = min(STREAM_BYTES, max(_SMALLEST_PART, part_bytes))
        shared_out = 0
        for array, region in requests:
            spec = specs[array]
            box = whole(spec.shape) if region is None else region
            rest = aligned(size_of(spec, box), 64)
            self.results[array, region] = np.ndarray(extent(box), spec.dtype, rest)
            for part in slabs_of(box, spec.dtype.itemsize, part_bytes):
                memory, rest = np.split(rest, [size_of(spec, part)])
                # A part goes to the holder in whose share its middle byte lies.
                middle = shared_out + len(memory) // 2
                request = array, region if part == box else part
                self._shares[middle * len(holders) // total].append((request, memory))
                shared_out += len(memory)

    def read_share(self, source: Source, process: int) -> None:
        """Read one host's share into the results."""
        share = self._shares[self._holders.index(process)]
        for batch in batches(share, lambda part: len(part[1]), HOST_BUDGET // 2):
            arrays = source.read([request for request, _ in batch])
            for (_, memory), values in zip(batch, arrays, strict=True):
                memory[:] = as_bytes(np.ascontiguousarray(values))

    def exchange(self) -> None:
        """Send this host's share to the other holders, and receive theirs."""
        all_gather(self._holders, [[memory for _, memory in share] for share in self._shares])
