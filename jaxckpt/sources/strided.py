"""Arrays that lie in a file as plain bytes, in any order, read a region at a time.

Nothing is memory-mapped: a mapped file that is cut short kills the process.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxckpt.sources.lazy import Lazy, new_array
from jaxckpt.stores.base import Range
from jaxckpt.stores.buffers import as_bytes
from jaxckpt.tree.outline import ArraySpec, Region, Shape, extent, whole

Fill = Callable[[Sequence[Range]], None]
"""Does what `FileReader.read` does. Several threads may call it."""

_SCRATCH = 8 << 20
"""The most bytes that are read into a buffer, to pick scattered elements from."""
WORTH_SKIPPING = 256 << 10
"""On a network file system, a further read costs at least as much as this many bytes."""
_RANGES = 1 << 14
"""How many ranges a store is given at once. Each takes some 200 bytes."""


def c_strides(shape: Shape) -> Shape:
    """Return the strides of C order, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def stored_array(spec: ArraySpec, fill: Fill, offset: int, strides: Shape | None = None) -> Lazy:
    """Return the array that starts at a byte offset. `strides` count elements."""

    def read(region: Region | None) -> np.ndarray:
        region = whole(spec.shape) if region is None else region
        steps = [step * spec.dtype.itemsize for step in strides or c_strides(spec.shape)]
        corner = sum(start * step for (start, _), step in zip(region, steps, strict=True))
        result = new_array(extent(region), spec.dtype)
        if result.nbytes:
            # No step is ever taken along an axis of length 1, whatever stride the file gives it.
            pairs = zip(result.shape, steps, strict=True)
            steps = [step if length > 1 else 0 for length, step in pairs]
            _gather(fill, offset + corner, steps, result)
        return result

    return Lazy(spec, read)


def _gather(fill: Fill, offset: int, steps: Sequence[int], out: np.ndarray) -> None:
    """Fill `out` from a file, in which `steps` are the bytes between neighbours along each axis.

    Rows that lie far apart are read one by one. Otherwise the whole span from the first element to
    the last is read, gaps included, after it has been halved until it fits the scratch buffer.
    """
    if _is_one_run(out, steps):
        fill([(offset, as_bytes(out))])
        return
    pairs = zip(out.shape, steps, strict=True)
    span = out.itemsize + sum((length - 1) * step for length, step in pairs)
    # The rows are the slices along the axis that takes the longest steps in the file.
    axis = max(range(out.ndim), key=lambda axis: (out.shape[axis] > 1, steps[axis]))
    rows = np.moveaxis(out, axis, 0)
    row_step = steps[axis]
    inner_steps = [*steps[:axis], *steps[axis + 1 :]]
    gap_between_rows = len(rows) * row_step - span
    if gap_between_rows >= WORTH_SKIPPING:
        _gather_each_row(fill, offset, row_step, inner_steps, rows)
    elif span <= max(_SCRATCH, out.itemsize):
        scratch = np.empty(span, np.uint8)
        fill([(offset, scratch)])
        out[...] = np.ndarray(out.shape, out.dtype, scratch, 0, steps)
    else:
        half = len(rows) // 2
        _gather(fill, offset, [row_step, *inner_steps], rows[:half])
        _gather(fill, offset + half * row_step, [row_step, *inner_steps], rows[half:])


def _gather_each_row(
    fill: Fill, offset: int, row_step: int, inner_steps: Sequence[int], rows: np.ndarray
) -> None:
    """Fill each row by itself, and skip what lies between them in the file."""
    # With the `...`, a row of a vector is still a view, and not a scalar.
    places = ((offset + number * row_step, rows[number, ...]) for number in range(len(rows)))
    if _is_one_run(rows[0, ...], inner_steps):
        ranges = ((start, as_bytes(row)) for start, row in places)
        while batch := list(itertools.islice(ranges, _RANGES)):
            fill(batch)
    else:
        for start, row in places:
            _gather(fill, start, inner_steps, row)


def _is_one_run(out: np.ndarray, steps: Sequence[int]) -> bool:
    """Tell whether an array's bytes follow each other in the file as they do in memory."""
    axes = zip(out.shape, steps, out.strides, strict=True)
    return out.flags.c_contiguous and all(
        length == 1 or in_file == in_memory for length, in_file, in_memory in axes
    )
