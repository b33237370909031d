"""Turn the ranges of one read into requests, for a bucket or a web server."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxckpt.runtime.threads import Spare, run_all
from jaxckpt.stores.base import Range

REQUEST = 2 << 20
"""The longest request. A server gives each only a small part of a fast link."""
AT_ONCE = 96

_GAP = 1 << 20
"""Fetching this many unwanted bytes takes about as long as starting another request."""
_SPARE_THREADS = Spare(AT_ONCE)


def read_merged(
    ranges: Sequence[Range], fetch: Callable[[int, int], np.ndarray], at_once: int = AT_ONCE
) -> None:
    """Fill buffers by requests that each cover close neighbours, or one part of a long range."""
    parts = [
        (offset + start, buffer[start : start + REQUEST])
        for offset, buffer in ranges
        for start in range(0, len(buffer), REQUEST)
    ]

    def fill(request: tuple[int, int, list[Range]]) -> None:
        start, stop, group = request
        data = fetch(start, stop)
        for offset, buffer in group:
            buffer[:] = data[offset - start : offset - start + len(buffer)]

    run_all(fill, list(merged(parts)), at_once, _SPARE_THREADS)


def merged(ranges: Sequence[Range]) -> Iterator[tuple[int, int, list[Range]]]:
    """Group ordered ranges that lie close into requests, each with its start and stop."""
    group: list[Range] = []
    start = stop = 0
    for offset, buffer in ranges:
        end = offset + len(buffer)
        if group and (not start <= offset <= stop + _GAP or end - start > REQUEST):
            yield start, stop, group
            group = []
        if not group:
            start = stop = offset
        group.append((offset, buffer))
        stop = max(stop, end)
    if group:
        yield start, stop, group
