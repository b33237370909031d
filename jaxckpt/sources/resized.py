"""A source whose arrays have other lengths than the saved ones, as `allow_resize` asks.

A resized array has two parts. Its "corner" is what it has in common with the saved array, and is
read. The "rest" comes from an array in memory, usually the template's, or else is zero. Each region
is put together by itself, so a host never handles more of an array than its own shards.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.devices import transfers
from jaxckpt.sources.base import STREAM_BYTES, Request, Source, SourceView, batches, size_of
from jaxckpt.sources.lazy import new_array
from jaxckpt.sources.live import LiveSource
from jaxckpt.tree.outline import Outline, Region, extent, overlap, slabs_of, slices, whole
from jaxckpt.tree.wanted import Wanted

_COPIED_BYTES = 64 << 20
"""How much is read at a time of the saved values that must then be copied into a larger array."""


class _Copy(NamedTuple):
    """Some saved values, and the part of a result that they fill."""

    request: Request
    memory: np.ndarray


class ResizedView(SourceView):
    """Each array of a source in the shape that a leaf wants.

    Args:
        source: The arrays in their saved shapes, and already cast.
        wanted: The leaf for each of them.
        outline: The view's tree. Its specs have the new shapes.
    """

    def __init__(self, source: Source, wanted: Sequence[Wanted], outline: Outline) -> None:
        super().__init__(source, outline)
        self._wanted = tuple(wanted)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(requests)
        as_saved: dict[int, Request] = {}
        copies: list[_Copy] = []
        for position, (array, region) in enumerate(requests):
            leaf = self._wanted[array]
            if leaf.resized is None:
                as_saved[position] = (array, region)
                continue
            box = whole(leaf.resized) if region is None else region
            if overlap(box, leaf.corner) == box:
                as_saved[position] = (array, box)
            else:
                results[position] = self._with_rest_filled(array, box)
                copies += self._copies_into(results[position], array, box)

        # The first batch of copies goes with the other requests. So there is usually one read, as
        # without a resize, and hosts that share their reads stay in step.
        specs = self.outline.arrays
        rounds = batches(
            copies, lambda copy: size_of(specs[copy.request[0]], copy.request[1]), _COPIED_BYTES
        )
        arrays = self._read_and_copy(list(as_saved.values()), next(rounds, []))
        for position, values in zip(as_saved, arrays, strict=True):
            results[position] = values
        for batch in rounds:
            self._read_and_copy([], batch)
        return results

    def _read_and_copy(self, requests: list[Request], copies: list[_Copy]) -> list[np.ndarray]:
        """Make some copies, and return the arrays of some other requests, all in one read."""
        arrays = self._source.read(requests + [copy.request for copy in copies])
        for copy, values in zip(copies, arrays[len(requests) :], strict=True):
            copy.memory[...] = values
        return arrays[: len(requests)]

    def _copies_into(self, result: np.ndarray, array: int, region: Region) -> list[_Copy]:
        """Return what must be read for the array that holds a region. That may be nothing."""
        saved = overlap(region, self._wanted[array].corner)
        if saved is None:
            return []
        slabs = slabs_of(saved, result.itemsize, self._source.part_bytes(array))
        return [_Copy((array, slab), result[slices(slab, region)]) for slab in slabs]

    def _with_rest_filled(self, array: int, region: Region) -> np.ndarray:
        """Return new memory for a region, in which only the part in the corner is still empty."""
        leaf = self._wanted[array]
        dtype = self.outline.arrays[array].dtype
        # NumPy's strings of variable length cannot lie in raw memory.
        result = (np.empty if dtype.hasobject else new_array)(extent(region), dtype)
        boxes = outside_corner(region, leaf.corner)
        filler = leaf.filler
        if filler is None:
            for box in boxes:
                result[slices(box, region)] = np.zeros((), result.dtype)
            return result
        if isinstance(filler, np.ndarray):
            for box in boxes:
                result[slices(box, region)] = filler[slices(box)]
            return result
        with transfers.moving_bytes():
            live = LiveSource(filler)
        # With no budget, each slab is cut out on its device, and the rest of its shard stays there.
        downloads = transfers.Downloads(budget=0)
        for box in boxes:
            for slab in slabs_of(box, result.itemsize, STREAM_BYTES):
                result[slices(slab, region)] = live.borrow([(0, slab)], downloads)[0]
        return result


def outside_corner(region: Region, corner: Region) -> list[Region]:
    """Return boxes that cover, each element once, the part of a region outside a corner."""
    boxes = []
    remaining = list(region)
    for axis, (_, edge) in enumerate(corner):
        start, stop = region[axis]
        cut = min(max(start, edge), stop)
        boxes.append((*remaining[:axis], (cut, stop), *remaining[axis + 1 :]))
        remaining[axis] = (start, cut)
    return [box for box in boxes if 0 not in extent(box)]
