"""The bytes of an element that belong to no value, and so may hold anything that was in memory.

A structured dtype may have such "padding" between its fields, and NumPy does not clear it when it
copies. In a view of only some fields of an array, the padding even holds the other fields' values.
"""

import functools

import numpy as np

from jaxckpt.stores.buffers import as_bytes
from jaxckpt.tree.dtypes import DType


def has_padding(dtype: DType) -> bool:
    """Tell whether an element of a dtype has padding."""
    return dtype.names is not None and bool(_unused(dtype).any())


def with_zero_padding(values: np.ndarray) -> np.ndarray:
    """Return a copy in C order whose padding is zero, or the array itself if it has none."""
    if not has_padding(values.dtype):
        return values
    copy = np.array(values, order="C")
    as_bytes(copy).reshape(-1, copy.itemsize)[:, _unused(copy.dtype)] = 0
    return copy


@functools.lru_cache(maxsize=256)
def _unused(dtype: DType) -> np.ndarray:
    """Return, for each byte of an element, whether it is padding."""
    if dtype.subdtype is not None:  # A field that is itself an array.
        inner, shape = dtype.subdtype
        return np.tile(_unused(inner), np.prod(shape, dtype=int))
    if dtype.fields is not None:
        unused = np.ones(dtype.itemsize, bool)
        for inner, offset, *_ in dtype.fields.values():
            unused[offset : offset + inner.itemsize] &= _unused(inner)
        return unused
    return np.zeros(dtype.itemsize, bool)
