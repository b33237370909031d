"""PyTorch's 4-bit floats, of which each element is a byte that holds two, the low half first.

They come back with one value in each element, and so with a last axis of twice the length, as
safetensors gives the same tensor.
"""

import ml_dtypes
import numpy as np

from jaxckpt.sources.lazy import Lazy, new_array
from jaxckpt.tree.outline import ArraySpec, Region, Shape, extent, whole

NAME = "float4_e2m1fn_x2"
DTYPE = np.dtype(ml_dtypes.float4_e2m1fn)


def unpacked_shape(shape: Shape) -> Shape:
    """Return the shape of the values, given that of the pairs."""
    return (*shape[:-1], 2 * shape[-1]) if shape else (2,)


def unpacked_region(region: Region) -> Region:
    """Return the region of the values, given that of the pairs."""
    start, stop = region[-1] if region else (0, 1)
    return (*region[:-1], (2 * start, 2 * stop))


def unpacked(pairs: Lazy) -> Lazy:
    """Return the values in an array of bytes."""
    spec = ArraySpec(unpacked_shape(pairs.spec.shape), DTYPE)

    def read(region: Region | None) -> np.ndarray:
        region = whole(spec.shape) if region is None else region
        start, stop = region[-1]
        needed = (*region[:-1], (start // 2, (stop + 1) // 2))
        stored = np.atleast_1d(pairs.read(needed if pairs.spec.shape else None))
        halves = np.stack([stored & 15, stored >> 4], axis=-1)
        halves = halves.reshape(unpacked_shape(stored.shape))
        result = new_array(extent(region), DTYPE)
        result.view(np.uint8)[...] = halves[..., start % 2 :][..., : stop - start]
        return result

    return Lazy(spec, read)
