"""Boxes inside an array, and grids that cut an array into boxes.

A "region" is a box, given as a start and a stop on each axis: `x[0:4, 2:6]` is `((0, 4), (2, 6))`.
Shards, and the parts of an array that are read or written at once, are all regions. A `Grid` cuts a
whole array into regions, which are called its "cells".
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""

_PAGE_BYTES = 4096


def whole(shape: Shape) -> Region:
    """Return the region that covers a shape."""
    return tuple((0, length) for length in shape)


def from_slices(index: tuple[slice, ...], shape: Shape) -> Region:
    """Return the region of a shard's index. Axes that the index leaves out are whole."""
    given = tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=False))
    return given + whole(shape[len(given) :])


def extent(region: Region) -> Shape:
    """Return the shape of a region."""
    return tuple(stop - start for start, stop in region)


def overlap(a: Region, b: Region) -> Region | None:
    """Return what two regions share, or None."""
    shared = tuple(
        (max(a_start, b_start), min(a_stop, b_stop))
        for (a_start, a_stop), (b_start, b_stop) in zip(a, b, strict=True)
    )
    return shared if all(start < stop for start, stop in shared) else None


def relative(region: Region, outer: Region) -> Region:
    """Return a region in coordinates that start at the first corner of `outer`."""
    return tuple(
        (start - origin, stop - origin)
        for (start, stop), (origin, _) in zip(region, outer, strict=True)
    )


def slices(region: Region, outer: Region | None = None) -> tuple[Any, ...]:
    """Return the index that selects a region, in an array that holds only the region `outer`."""
    inner = region if outer is None else relative(region, outer)
    # The ellipsis makes NumPy return a view of a 0-d array too, and not a scalar.
    return (*itertools.starmap(slice, inner), ...)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Yield, in order, the few regions that hold the elements `array.ravel()[start:stop]`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        corner = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        # The largest box lies along the outermost axis of which a whole row starts here and fits.
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and start + stride <= stop
        )
        rows = min(shape[axis] - corner[axis], (stop - start) // strides[axis])
        outer_axes = tuple((index, index + 1) for index in corner[:axis])
        yield (*outer_axes, (corner[axis], corner[axis] + rows), *whole(shape[axis + 1 :]))
        start += rows * strides[axis]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _rows_per_slab(length: int, row_bytes: int, limit: int) -> int:
    """Return how many rows go into each cell, to cut an axis evenly into cells within `limit`."""
    most_rows = max(1, limit // row_bytes)
    slab_count = _divide_rounding_up(length, most_rows)
    rows = _divide_rounding_up(length, slab_count)
    # A multiple of this many rows ends at the end of a page. Rounding to one is worth it only if
    # that changes the size of a cell by an eighth at most.
    unit = _PAGE_BYTES // math.gcd(row_bytes, _PAGE_BYTES)
    if 8 * unit <= rows:
        return min(_divide_rounding_up(rows, unit), most_rows // unit) * unit
    return rows


@dataclass(frozen=True)
class Grid:
    """A division of an array into cells, which are numbered in C order.

    Attributes:
        cuts: For each axis, the boundaries of the cells, from 0 to the length of the axis.
    """

    cuts: tuple[tuple[int, ...], ...]

    @classmethod
    def of_slabs(cls, shape: Shape, itemsize: int, limit: int) -> "Grid":
        """Cut an array into contiguous cells of similar size, none above `limit` bytes.

        A cell is a whole number of memory pages where it can be, which suits direct I/O.
        """
        cuts: list[tuple[int, ...]] = [(0, length) for length in shape]
        if math.prod(shape) * itemsize <= limit:
            return cls(tuple(cuts))
        for axis, length in enumerate(shape):
            row_bytes = math.prod(shape[axis + 1 :]) * itemsize
            rows = _rows_per_slab(length, row_bytes, limit)
            cuts[axis] = (*range(0, length, rows), length)
            # The next axis is cut too only if a single row of this one is above the limit.
            if row_bytes <= limit:
                break
        return cls(tuple(cuts))

    def tiled(self, shape: Shape) -> "Grid":
        """Repeat this grid until it covers `shape`."""
        tiled_cuts = []
        for cuts, length in zip(self.cuts, shape, strict=True):
            tile_starts = range(0, length, cuts[-1])
            cell_starts = [start + cut for start in tile_starts for cut in cuts[:-1]]
            tiled_cuts.append((*cell_starts, length))
        return Grid(tuple(tiled_cuts))

    @cached_property
    def counts(self) -> Shape:
        """The number of cells along each axis."""
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[Region]:
        return itertools.product(*map(itertools.pairwise, self.cuts))

    def region(self, cell: int) -> Region:
        """Return the region of one cell."""
        spans = []
        for cuts in reversed(self.cuts):
            cell, index = divmod(cell, len(cuts) - 1)
            spans.append((cuts[index], cuts[index + 1]))
        return tuple(reversed(spans))

    def volumes(self) -> np.ndarray:
        """Return the number of elements in each cell."""
        # Most grids have a single cell, and for those the NumPy calls below are needlessly slow.
        if all(len(cuts) == 2 for cuts in self.cuts):
            return np.array([math.prod(cuts[1] - cuts[0] for cuts in self.cuts)], np.int64)
        volumes = np.ones(1, np.int64)
        for cuts in self.cuts:
            volumes = np.outer(volumes, np.diff(cuts)).ravel()
        return volumes

    def touching(self, region: Region) -> list[int]:
        """Return the cells that overlap a region."""
        cells = [0]
        for cuts, (start, stop) in zip(self.cuts, region, strict=True):
            indices = range(bisect_right(cuts, start) - 1, bisect_left(cuts, stop))
            cells = [cell * (len(cuts) - 1) + index for cell in cells for index in indices]
        return cells
