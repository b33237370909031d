"""Dtypes: which ones JAX holds, and casts that lose nothing unseen.

An "extension" dtype is one that ml_dtypes adds to NumPy, such as bfloat16, int4 or an 8-bit float.
NumPy treats those as raw bytes in several places, so they are often a special case here.
"""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError

DType = np.dtype[Any]

EXTENSION = 2
"""What `dtype.isbuiltin` is for an extension dtype."""


@lru_cache(maxsize=256)
def little_endian(dtype: DType) -> DType:
    """Return the dtype in the byte order of our files."""
    if dtype.isbuiltin == EXTENSION:
        return dtype
    little = dtype.newbyteorder("<")
    return dtype if little == dtype else little  # Though equal, it would print as `<f4`.


def native(dtype: DType) -> DType:
    """Return the dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_floating(dtype: DType) -> bool:
    """Tell whether a dtype is a real floating type, bfloat16 and the 8-bit floats included."""
    return is_numeric(dtype) and jnp.issubdtype(native(dtype), jnp.floating)


@lru_cache(maxsize=256)
def is_numeric(dtype: DType) -> bool:
    """Tell whether a device can hold the dtype, at least with x64 on."""
    if dtype.isbuiltin == EXTENSION:
        return jnp.issubdtype(dtype, jnp.number)
    # These limits leave out NumPy's long doubles.
    if dtype.kind == "c":
        return dtype.itemsize <= 16
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def on_device(dtype: DType) -> DType:
    """Return what JAX makes of a numeric dtype: with x64 off, it narrows the 64-bit ones."""
    return jax.dtypes.canonicalize_dtype(native(dtype))


def named_dtype(dtype: DType, asked: DType) -> DType:
    """Return the extension dtype that a dtype of raw bytes stands for, or else `dtype` itself.

    `np.save` writes an extension dtype as raw bytes, such as "V2", and so loses its name. Two bytes
    can only be bfloat16, if the caller has `asked` for any floating type. One byte can be several
    types, so there `asked` must be the very one.
    """
    if dtype.kind != "V" or dtype.isbuiltin == EXTENSION or dtype.names is not None:
        return dtype
    if dtype.itemsize == 2 and is_floating(asked):
        return np.dtype(jnp.bfloat16)
    if asked.isbuiltin == EXTENSION and asked.itemsize == dtype.itemsize:
        return asked
    return dtype


def cast(
    values: np.ndarray, dtype: DType, where: str = "", cure: str = "Turn on jax_enable_x64."
) -> np.ndarray:
    """Convert values. Floats round, but a value that an integer type cannot hold is an error.

    That error begins with `where`, which names the array, and ends with the advice in `cure`.
    """
    values = _view_as_named_dtype(values, dtype)
    if values.dtype == dtype:
        return values
    if native(values.dtype) == native(dtype):
        return values.astype(dtype)
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if jnp.issubdtype(native(dtype), jnp.inexact):
            return result
        survives_round_trip = np.array_equal(result.astype(values.dtype), values)
        # A round trip alone misses wrapping: -1 becomes 255 as a uint8, and -1 again as an int8.
        # It also misses -inf, which the least int32 becomes again as a float16.
        has_infinities = is_floating(values.dtype) and np.isinf(values).any()
        if survives_round_trip and np.array_equal(result < 0, values < 0) and not has_infinities:
            return result
    raise MismatchError(
        f"{where} holds {values.dtype.name} values that do not fit {dtype.name}. {cure}"
    )


def _view_as_named_dtype(values: np.ndarray, asked: DType) -> np.ndarray:
    dtype = named_dtype(values.dtype, asked)
    return values if dtype is values.dtype else values.view(dtype)


def overflows(values: np.ndarray, result: np.ndarray) -> bool:
    """Tell whether a cast of `values` to the floats in `result` met one outside their range."""
    dtype = native(result.dtype)
    values = _view_as_named_dtype(values, result.dtype)
    if not values.size or dtype == native(values.dtype) or not jnp.issubdtype(dtype, jnp.inexact):
        return False
    with np.errstate(all="ignore"):
        if is_floating(dtype):
            low = float(jnp.finfo(dtype).min)
            high = float(jnp.finfo(dtype).max)
            if low <= float(values.min()) and float(values.max()) <= high:
                return False
            # What an overflow becomes depends on the dtype. The smallest types clip it to their
            # range, some 8-bit floats make it NaN, and all others make it infinite.
            overflowed = np.array(np.inf).astype(dtype)
            if np.isfinite(overflowed):
                return not ((values >= low) & (values <= high)).all()
            if np.isnan(overflowed):
                return bool((np.isnan(result) & ~np.isnan(values)).any())
        return bool((np.isfinite(values) & ~np.isfinite(result)).any())


def cast_dtype(dtype: DType, floating: DType | None) -> DType:
    """Return the dtype of an array once all floating leaves are cast to `floating`, if given."""
    return floating if floating is not None and is_floating(dtype) else dtype
