"""Copy between two views whose axes lie in different orders, in blocks that suit the CPU's cache.

NumPy walks one whole row of the result at a time. In a large matrix each element of that row is in
a line of the cache of its own, and with a width of a power of two those lines push each other out.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxckpt.tree.outline import Shape

_ROWS = 256
"""How many rows are copied as one block."""
_SHORT = 8
"""NumPy starts its inner loop anew for each row, which is slow for rows shorter than this."""
_SMALL = 64 << 10
"""An array of fewer bytes fits in the cache, and is copied in any order."""
_CACHE_LINE = 64
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class _Walk(NamedTuple):
    """A way to view both arrays, in which the axis that is contiguous in the result comes first.

    Attributes:
        order: The axes, from the result's longest stride to its shortest.
        shape: Their lengths, once neighbours that can be walked as one axis are merged.
        staged: The order in which the merged axes are walked.
    """

    order: list[int]
    shape: Shape
    staged: list[int]

    def view_of(self, array: np.ndarray) -> np.ndarray:
        """Return one of the two arrays, seen in this way."""
        return array.transpose(self.order).reshape(self.shape, copy=False).transpose(self.staged)


def copy_into(out: np.ndarray, values: np.ndarray) -> None:
    """Do `out[...] = values`. `out` has their shape, after any leading axes that repeat them."""
    if out.nbytes < _SMALL or out.dtype != values.dtype or out.itemsize not in _BITS:
        out[...] = values
        return
    # NumPy has fast loops for plain integers, and none for types such as bfloat16.
    bits = _BITS[out.itemsize]
    out = out.view(bits)
    values = values.view(bits)
    # The result is written forwards, so a flip becomes a matter of how the values are read.
    repeats = out.ndim - values.ndim
    flipped = tuple(axis for axis, stride in enumerate(out.strides) if stride < 0)
    if flipped:
        out = np.flip(out, flipped)
    if flipped and values.ndim:
        values = np.flip(values, tuple(axis - repeats for axis in flipped if axis >= repeats))
    if repeats:
        _repeat_into(out, values)
        return
    walk = _walk(out.shape, out.strides, values.strides)
    if walk is None:
        out[...] = values
        return
    out = walk.view_of(out)
    values = walk.view_of(values)
    if len(out) < _SHORT:
        for row in range(len(out)):
            copy_into(out[row], values[row])
        return
    if values.strides[0] % (4 * _CACHE_LINE) == 0:
        _copy_through_buffer(out, values)
        return
    for start in range(0, len(values), _ROWS):
        out[start : start + _ROWS] = values[start : start + _ROWS]


def _repeat_into(out: np.ndarray, values: np.ndarray) -> None:
    """Put the values in the result's order once, so that each copy of them is a plain one."""
    copies = out.shape[: out.ndim - values.ndim]
    first = (0,) * len(copies)
    ordered = np.empty_like(out[first], shape=values.shape)
    copy_into(ordered, values)
    if math.prod(copies) < _SHORT:
        # If the copies of one value lie side by side, they would be NumPy's inner loop.
        for index in np.ndindex(copies):
            out[index] = ordered
    else:
        out[...] = ordered


def _copy_through_buffer(out: np.ndarray, values: np.ndarray) -> None:
    """Copy rows whose stride would make them compete for the same few lines of the cache.

    Each block first goes to a buffer whose rows are one line longer.
    """
    width = math.prod(values.shape[1:])
    rows = min(_ROWS, len(values))
    stage = np.empty((rows, width + _CACHE_LINE // out.itemsize), out.dtype)[:, :width]
    for start in range(0, len(values), rows):
        block = values[start : start + rows]
        staged = stage[: len(block)].reshape(block.shape, copy=False)
        staged[...] = block
        out[start : start + rows] = staged


@functools.lru_cache(maxsize=256)
def _walk(shape: Shape, out_strides: Shape, value_strides: Shape) -> _Walk | None:
    """Return how to view two arrays, or None if the same axis has the shortest stride in both."""
    order = sorted(range(len(shape)), key=lambda axis: -out_strides[axis])
    # Neighbouring axes are merged where they follow each other in both arrays.
    merged: list[tuple[int, int, int]] = []  # The length of each, and its stride in both arrays.
    for axis in order:
        length = shape[axis]
        if length <= 1:
            continue
        if merged and merged[-1][1:] == (length * out_strides[axis], length * value_strides[axis]):
            length *= merged.pop()[0]
        merged.append((length, out_strides[axis], value_strides[axis]))
    lengths = tuple(length for length, _, _ in merged)
    strides = [abs(stride) for _, _, stride in merged]
    if strides[-1] == min(strides):
        return None
    others = sorted(range(len(merged) - 1), key=lambda axis: -strides[axis])
    return _Walk(order, lengths, [len(merged) - 1, *others])
