"""A weight array as an image. Files do not say which axis is which, so its shape must."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxckpt.tree.outline import Region, Shape

Read = Callable[[Region], np.ndarray]
"""Returns part of the array as float64."""

_MOST_TILES = 64
_MOST_CHANNELS = 16
_LONGEST_SIDE = 256
_SHORTEST_SIDE = 5

# For each layout of a kernel, the positions of its axes of outputs, inputs, rows and columns.
_OIHW = (0, 1, 2, 3)
_HWIO = (3, 2, 0, 1)
_IHWO = (3, 0, 1, 2)
_OUT_FIRST = ("chainer", "cudamat")
_KERNELS_OUT_FIRST = (*_OUT_FIRST, "theano", "aesara", "pytensor", "lasagne", "blocks", "pylearn2")


class Picture(NamedTuple):
    """Pixels from -1 to 1, grey (rows, columns) or colour (rows, columns, 3). NaN is a gap."""

    pixels: np.ndarray
    caption: str
    tiled: bool = True


def has_picture(shape: Shape) -> bool:
    """Tell whether an array is more than a list of numbers."""
    return 0 not in shape and (sum(n > 1 for n in shape) > 1 or _is_one_image(shape))


def _is_one_image(shape: Shape) -> bool:
    return len(shape) == 2 and min(shape) == 1 and max(shape) > 256 and bool(_image(max(shape)))


def picture(shape: Shape, read: Read, library: str, out_first: bool) -> Picture:
    """Return filters as a grid, dense weights over an image as tiles, and the rest as a matrix.

    Args:
        shape: The array's shape, for which `has_picture` holds.
        read: Its values. Only what is drawn is asked for.
        library: The old library that wrote it, if any, which breaks ties.
        out_first: Whether its format or its name suggests that the outputs come first.
    """
    out_first = out_first or library in _OUT_FIRST
    if len(shape) == 4:
        axes = _kernel_axes(shape, library, out_first or library in _KERNELS_OUT_FIRST)
        if axes:
            return _filters(shape, axes, read)
    elif len(shape) == 2:
        # The image is usually the layer's input. In a decoder it is the output, which is then
        # the longer axis.
        input_axis = 1 if out_first else 0
        longer_axis = 1 if shape[1] > shape[0] else 0
        for axis in (input_axis, longer_axis):
            image = _image(shape[axis])
            if image:
                return _units(shape, axis, image, read)
    return _matrix(shape, read)


def _kernel_axes(shape: Shape, library: str, out_first: bool) -> tuple[int, ...] | None:
    orders = [_OIHW, _IHWO] if library == "pylearn2" else [_OIHW, _HWIO]

    def oddness(axes: tuple[int, ...]) -> tuple[bool, int, bool]:
        rows = shape[axes[2]]
        columns = shape[axes[3]]
        known = 0 if out_first and axes == _OIHW else rows * columns
        return rows != columns, known, axes == _OIHW

    axes = min(orders, key=oddness)
    rows = shape[axes[2]]
    columns = shape[axes[3]]
    return axes if rows * columns > 1 and max(rows, columns) <= _LONGEST_SIDE else None


def _image(length: int) -> tuple[int, int] | None:
    """Return the side and the channels of a square image with so many numbers."""
    for channels in (1, 3):
        side = math.isqrt(length // channels)
        if side * side * channels == length and _SHORTEST_SIDE <= side <= _LONGEST_SIDE:
            return side, channels
    return None


def _corner(shape: Shape, limits: dict[int, int]) -> Region:
    return tuple((0, min(n, limits.get(axis, n))) for axis, n in enumerate(shape))


def _some(shown: int, total: int, what: str) -> str:
    if total != 1:
        what += "s"
    return f"{total:,} {what}" if shown == total else f"{shown} of {total:,} {what}"


def _filters(shape: Shape, axes: tuple[int, ...], read: Read) -> Picture:
    outputs, inputs, rows, columns = (shape[axis] for axis in axes)
    one_tile_each = inputs in (1, 3)
    limits = {axes[0]: _MOST_TILES if one_tile_each else 32, axes[1]: _MOST_CHANNELS}
    values = read(_corner(shape, limits)).transpose(axes)
    caption = f"{_some(len(values), outputs, 'filter')} of {rows}x{columns}"
    if one_tile_each:
        return Picture(_grid(_scaled(values.transpose(0, 2, 3, 1))), caption)
    tiles = _scaled(values).swapaxes(0, 1).reshape(-1, rows, columns, 1)
    down = _some(values.shape[1], inputs, "channel")
    return Picture(_grid(tiles, across=len(values)), f"{caption} across, {down} down")


def _units(shape: Shape, axis: int, image: tuple[int, int], read: Read) -> Picture:
    side, channels = image
    values = np.moveaxis(read(_corner(shape, {1 - axis: _MOST_TILES})), axis, 1)
    interleaved = values.reshape(-1, side, side, channels)
    planar = values.reshape(-1, channels, side, side).transpose(0, 2, 3, 1)
    # Colours may be interleaved or in planes. The right guess gives the smoother picture.
    tiles = min(_scaled(interleaved), _scaled(planar), key=_roughness)
    return Picture(_grid(tiles), f"{_some(len(tiles), shape[1 - axis], 'unit')} as {side}x{side}")


def _roughness(tiles: np.ndarray) -> float:
    return sum(float(np.nansum(np.abs(np.diff(tiles, axis=axis)))) for axis in (1, 2))


def _matrix(shape: Shape, read: Read) -> Picture:
    *leading, rows, columns = [axis for axis, n in enumerate(shape) if n > 1]
    limits = dict.fromkeys(leading, 1) | dict.fromkeys((rows, columns), _LONGEST_SIDE)
    values = read(_corner(shape, limits)).squeeze()
    whole = values.size == math.prod(shape)
    caption = "" if whole else "the first {}x{}".format(*values.shape)
    return Picture(_scaled(values[None])[0], caption, tiled=False)


def _scaled(items: np.ndarray) -> np.ndarray:
    """Scale each item so that zero stays zero and its largest magnitude is 1."""
    items = np.where(np.isfinite(items), items, np.nan)
    largest = np.nan_to_num(np.abs(items)).max(axis=tuple(range(1, items.ndim)), keepdims=True)
    return items / np.where(largest > 0, largest, 1)


def _grid(tiles: np.ndarray, across: int | None = None) -> np.ndarray:
    count, rows, columns, channels = tiles.shape
    if across is None:
        wide = min(count, math.ceil(math.sqrt(2.5 * count * rows / columns)))
        even = (n for n in range(wide - wide // 4, wide + wide // 2 + 1) if count % n == 0)
        across = min(even, key=lambda n: abs(n - wide), default=wide)
    down = -(-count // across)
    pixels = np.full((down * (rows + 1) - 1, across * (columns + 1) - 1, channels), np.nan)
    corners = itertools.product(range(down), range(across))
    for tile, (row, column) in zip(tiles, corners, strict=False):
        top = row * (rows + 1)
        left = column * (columns + 1)
        pixels[top : top + rows, left : left + columns] = tile
    return pixels[..., 0] if channels == 1 else pixels
