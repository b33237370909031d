"""Join the shards of a tensor, each of which knows its place, into one array."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxckpt.sources.lazy import Lazy, new_array, unreadable
from jaxckpt.tree.encoding import require
from jaxckpt.tree.outline import ArraySpec, Region, Shape, extent, overlap, relative, slices, whole


def region_at(corner: Shape, shape: Shape) -> Region:
    """Return the region of a shard. Call it while `parsing`."""
    return tuple((start, start + length) for start, length in zip(corner, shape, strict=True))


def joined(
    spec: ArraySpec,
    regions: Sequence[Region],
    open_shards: Callable[[list[Region]], list[Lazy]],
) -> Lazy:
    """Return the tensor that some shards make up. Call it while `parsing`.

    Args:
        regions: Where each shard lies. None of them is empty.
        open_shards: Returns the shards that one read needs.
    """
    if spec.nbytes and not _cover_once(regions, spec.shape):
        return unreadable("lacks some of its shards, or has them twice", spec)

    def read(region: Region | None) -> np.ndarray:
        wanted = whole(spec.shape) if region is None else region
        parts = {}
        for place in regions:
            part = overlap(place, wanted)
            if part is not None:
                parts[place] = part
        shards = open_shards(list(parts))
        if len(parts) == 1:
            (only,) = parts
            return shards[0].read(relative(wanted, only))
        result = new_array(extent(wanted), spec.dtype)
        for shard, (place, part) in zip(shards, parts.items(), strict=True):
            result[slices(part, wanted)] = shard.read(relative(part, place))
        return result

    return Lazy(spec, read)


def _cover_once(regions: Sequence[Region], shape: Shape) -> bool:
    """Tell whether shards cover an array exactly once.

    If they do, their sizes add up to the array's, and each point is a corner of an even number of
    boxes, when the array itself is counted as one more box.
    """
    box = whole(shape)
    odd: set[tuple[int, ...]] = set()
    if any(overlap(region, box) != region for region in regions):
        return False
    axes = [
        axis for axis, span in enumerate(box) if any(region[axis] != span for region in regions)
    ]
    require(len(axes) <= 8, "the number of axes along which a tensor is cut")
    for region in [*regions, box]:
        odd ^= set(itertools.product(*(region[axis] for axis in axes)))
    return not odd and sum(math.prod(extent(region)) for region in regions) == math.prod(shape)
