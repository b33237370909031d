"""The size of the images that a convolutional graph takes, from the width of its first matrix.

Pooling drops rows, so a few neighbouring sizes fit. A usual one is taken, or else the smallest.
"""

from collections.abc import Collection
from typing import Any

from jaxckpt import pickles
from jaxckpt.legacy.arrays.graphs import owner_of
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.legacy.forward.theano.graph import declared_shape
from jaxckpt.legacy.forward.theano.stabilize import op_name
from jaxckpt.pickles import Instance

CONVOLUTIONS = ("AbstractConv2d", "ConvOp", "CorrMM")
POOLS = ("Pool", "DownsampleFactorMax")

_USUAL = (28, 32, 48, 64, 96, 128, 224, 227, 256, 299)
_LARGEST = 1024
_Window = tuple[int, int, int]
"""A window's size and stride, and the padding on both sides together."""


def side_of_input(
    images: Instance, area: int, inputs: Collection[Instance], shape_of: Any
) -> tuple[Instance, int] | None:
    """Return the input that some square images of an area come from, and a side that fits."""
    windows: list[_Window] = []
    while images not in inputs:
        node = owner_of(images)
        if node is None:
            return None
        name = op_name(node)
        op = node["op"]
        if name in (*CONVOLUTIONS, *POOLS):
            kernel = shape_of(node["inputs"][1])[-1].find().value if name in CONVOLUTIONS else None
            window = _window(op, kernel, node["inputs"][1:])
            if window is None:
                return None
            windows.insert(0, window)
        elif "Elemwise" not in op.class_name and "Gpu" not in name:
            return None
        # The images are the operand that is no bias and no constant.
        images = next(
            (operand for operand in node["inputs"] if 1 not in declared_shape(operand)[2:]),
            node["inputs"][0],
        )
    for side in (*_USUAL, *range(1, _LARGEST)):
        length = side
        for size, stride, pad in windows:
            length = max(0, (length + pad - size) // stride + 1)
        if length * length == area:
            return images, side
    return None


def _window(op: Instance, kernel: int | None, given: list[Instance]) -> _Window | None:
    def last(value: Any, default: Any) -> Any:
        array = pickles.to_array(value)
        items = pickles.as_list(value) if array is None else array.ravel().tolist()
        if items:
            return pickles.to_scalar(items[-1])
        return default if value is None else value

    if op.class_name in CONVOLUTIONS:
        mode = last(op.get("border_mode", op.get("out_mode")), "valid")
        stride = last(op.get("subsample"), op.get("dy", 1))
        if kernel is None:
            return None
        pad = {"valid": 0, "full": kernel - 1, "half": kernel // 2}.get(mode, mode)
        return kernel, stride, 2 * pad
    size, stride, pad = [attribute(operand, "data") for operand in given] or map(
        op.get, ("ds", "st", "padding")
    )
    size = last(size, None)
    if size is None:
        return None
    stride = last(stride, size)
    return (
        size,
        stride,
        2 * last(pad, 0) + (0 if op.get("ignore_border") else min(size, stride) - 1),
    )
