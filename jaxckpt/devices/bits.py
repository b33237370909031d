"""An array's values in a form that a device program cannot change, and casts in that form.

XLA treats floats as numbers even where it only moves them. It rewrites NaNs, flushes subnormals,
and joins shards by adding zeros to them, which loses the sign of -0.0. So a program turns each
array into its "bits" first: unsigned integers for a float, and a last axis of two of those for a
complex number. Integers are their own bits, in at least one byte.

`cast` gives the bits that NumPy's `astype` gives on the host. What `tree/float_casts.py` would
refuse or warn of becomes a figure (`devices/figures.py`), which the host looks at later.
All that takes a JAX array here is for use in a trace, with x64 on.
"""

import bisect
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.devices.figures import UNKNOWN, Tiling, any_by_shard, count_by_shard
from jaxckpt.tree.dtypes import DType, is_floating, overflows
from jaxckpt.tree.outline import Shape

_BFLOAT16 = np.dtype(jnp.bfloat16)
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


class Check(NamedTuple):
    """What one figure of a cast says.

    Attributes:
        kind: For "overflow" and "misfit", the figure is not 0 if some value lies outside the range
            of a float, or does not fit an integer. For "erased" it is two counts of the values
            that are not zero: before the cast, and after it.
    """

    kind: Literal["overflow", "misfit", "erased"]
    stored: DType
    dtype: DType


# --- To bits and back ---


@functools.cache
def bits_dtype(dtype: DType) -> DType:
    """Return the dtype of an array's bits."""
    if dtype.kind == "c":
        return bits_dtype(_part(dtype))
    if is_floating(dtype) or jnp.issubdtype(dtype, jnp.unsignedinteger):
        return np.dtype(f"u{dtype.itemsize}")
    return dtype if dtype.kind == "b" else np.dtype(f"i{dtype.itemsize}")


def bits_shape(shape: Shape, dtype: DType) -> Shape:
    """Return the shape of an array's bits."""
    return (*shape, 2) if dtype.kind == "c" else shape


def to_bits(values: jax.Array) -> jax.Array:
    """Return an array's bits. They are never weakly typed."""
    dtype = values.dtype
    if dtype.kind == "c":
        return jnp.stack([to_bits(lax.real(values)), to_bits(lax.imag(values))], axis=-1)
    if is_floating(dtype):
        values = lax.bitcast_convert_type(values, _unsigned(dtype))
    return lax.convert_element_type(values, bits_dtype(dtype))


def from_bits(bits: jax.Array, dtype: DType) -> jax.Array:
    """Return the array that has some bits."""
    if dtype.kind == "c":
        parts = from_bits(bits, _part(dtype))
        return lax.complex(parts[..., 0], parts[..., 1])
    if is_floating(dtype):
        return lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)
    return bits.astype(dtype)


def _part(dtype: DType) -> DType:
    """Return the dtype of a complex number's real part."""
    return np.finfo(dtype).dtype


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"uint{jnp.finfo(dtype).bits}")


# --- Casts ---


def cast(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Return the bits of an array in another dtype."""
    return bits if stored == dtype else _converted(bits, stored, dtype)


def figures_of_cast(
    bits: jax.Array, stored: DType, dtype: DType, tiling: Tiling = UNKNOWN
) -> list[tuple[Check, jax.Array]]:
    """Return what must be checked of a cast."""
    checks = checks_of(stored, dtype) if stored != dtype and bits.size else []
    return [(check, _figure(bits, check, tiling)) for check in checks]


@functools.cache
def checks_of(stored: DType, dtype: DType) -> list[Check]:
    """Return what can go wrong in a cast. Most that widen need no check."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        if jnp.issubdtype(stored, jnp.inexact):
            return [Check("misfit", stored, dtype)]
        low, high = _range(dtype)
        stored_low, stored_high = _range(stored)
        holds_all = low <= stored_low and stored_high <= high
        return [] if holds_all else [Check("misfit", stored, dtype)]
    checks = []
    samples = extremes(stored)
    if overflows(samples, _on_host(samples, dtype)):
        checks.append(Check("overflow", stored, dtype))
    are_floats = is_floating(stored) and is_floating(dtype)
    if are_floats and jnp.finfo(dtype).minexp > jnp.finfo(stored).minexp:
        checks.append(Check("erased", stored, dtype))
    return checks


def extremes(dtype: DType) -> np.ndarray:
    """Return some values of a dtype, of which one fails any cast that any value fails."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.array(_range(dtype), dtype)
    limits = jnp.finfo(dtype)
    return _on_host(np.array([float(limits.min), float(limits.max), 0.5, np.inf, np.nan]), dtype)


def _range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def _on_host(values: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(all="ignore"):
        try:
            return values.astype(dtype)
        except TypeError:  # ml_dtypes has no cast between some of its own types.
            return values.astype(np.float32).astype(dtype)


# A tree has hundreds of leaves and few shapes, so this and `_figure` are traced once for each.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _converted(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    if stored == dtype:
        return bits
    if stored.kind == "c":
        if dtype.kind == "c":
            return _converted(bits, _part(stored), _part(dtype))
        return _converted(bits[..., 0], _part(stored), dtype)
    if dtype.kind == "c":
        real = _converted(bits, stored, _part(dtype))
        return jnp.stack([real, jnp.zeros_like(real)], axis=-1)
    if not is_floating(dtype):
        values = _as_number(bits, stored) if is_floating(stored) else bits
        return values.astype(bits_dtype(dtype))
    if not is_floating(stored):
        step = dtype
        if dtype.itemsize < 4:  # A wide float holds the integer, so that it is rounded only once.
            step = _FLOAT32 if stored.itemsize < 4 else _FLOAT64
        return _converted(to_bits(bits.astype(step)), step, dtype)
    return _with_nans(bits, _rounded(bits, stored, dtype), stored, dtype)


def _rounded(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Cast floats to floats. The result is right for all but NaNs."""
    if stored == dtype:
        return bits
    if stored == _BFLOAT16:
        return _rounded(bits.astype(np.uint32) << 16, _FLOAT32, dtype)
    if stored == _FLOAT64 and dtype.itemsize == 2:
        return _rounded(_halfway_to(bits, dtype), _FLOAT32, dtype)
    if dtype == _BFLOAT16:
        wide = _rounded(bits, stored, _FLOAT32)
        is_odd = (wide >> 16) & 1  # A value halfway between two goes to the even one.
        return ((wide + 0x7FFF + is_odd) >> 16).astype(np.uint16)
    values = from_bits(bits, stored)
    result = to_bits(values.astype(dtype))
    # A subnormal is a whole number of the least one, and that number is also its bits.
    if (stored, dtype) == (_FLOAT32, _FLOAT64):
        least = float(jnp.finfo(stored).smallest_subnormal)
        magnitude = _magnitude(bits, stored)
        is_subnormal = magnitude < 1 << jnp.finfo(stored).nmant
        subnormal = to_bits(magnitude.astype(dtype) * least)
    elif (stored, dtype) == (_FLOAT64, _FLOAT32):
        least = float(jnp.finfo(dtype).smallest_subnormal)
        is_subnormal = jnp.abs(values) < float(jnp.finfo(dtype).smallest_normal)
        subnormal = jnp.round(jnp.abs(values) / least).astype(result.dtype)
    else:
        return result
    return jnp.where(is_subnormal, subnormal | _sign(bits, stored, dtype), result)


def _halfway_to(bits: jax.Array, dtype: DType) -> jax.Array:
    """Return float64 as float32, in such a way that it then rounds to 16 bits as on the host."""
    nearest = _rounded(bits, _FLOAT64, _FLOAT32)
    just_above_a_tie = np.array(1 + float(jnp.finfo(dtype).eps) / 2 + 2.0**-40)
    if _on_host(just_above_a_tie, dtype) == 1:  # This version of the host's cast rounds twice.
        return nearest
    # To cut the digits off, and mark in the last one that some were lost, never makes a false tie.
    exact = _magnitude(bits, _FLOAT64)
    rounded = _magnitude(_rounded(nearest, _FLOAT32, _FLOAT64), _FLOAT64)
    cut_off = jnp.where(rounded > exact, nearest - 1, nearest)
    return jnp.where(rounded == exact, nearest, cut_off | 1)


def _with_nans(bits: jax.Array, result: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Give each NaN the bits that this machine's NumPy gives it, as a few samples show those."""
    nans = _on_host(np.array([np.nan, -np.nan]), stored)
    if not np.isnan(nans).all():  # The smallest floats have none.
        return result
    positive, negative = _on_host(nans, dtype).view(result.dtype)
    nan = jnp.where(_sign(bits, stored, stored) == 0, positive, negative)
    if min(stored.itemsize, dtype.itemsize) == 1:
        return jnp.where(jnp.isnan(from_bits(bits, stored)), nan, result)

    stored_digits = jnp.finfo(stored).nmant
    digits = jnp.finfo(dtype).nmant
    infinity = _infinity(stored)
    # This NaN is a signalling one, and has only the second digit of its fraction set.
    sample = np.array([infinity | 1 << (stored_digits - 2)], bits.dtype).view(stored)
    sample_bits = int(_on_host(sample, dtype).view(result.dtype)[0])
    keeps_payload = sample_bits & 1 << (digits - 2)
    if keeps_payload:
        payload = bits & ((1 << stored_digits) - 1)
        if digits < stored_digits:
            payload = (payload >> (stored_digits - digits)).astype(result.dtype)
        else:
            payload = payload.astype(result.dtype) << (digits - stored_digits)
        quiet_bit = sample_bits & 1 << (digits - 1)
        payload = jnp.maximum(payload | quiet_bit, 1)  # With none, it would be an infinity.
        nan = _sign(bits, stored, dtype) | _infinity(dtype) | payload
    return jnp.where(_magnitude(bits, stored) > infinity, nan, result)


def _infinity(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(bits_dtype(dtype)))


def _magnitude(bits: jax.Array, dtype: DType) -> jax.Array:
    return bits & ((1 << (jnp.finfo(dtype).bits - 1)) - 1)


def _sign(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Return the sign bit of some floats, at the place that it has in another dtype."""
    sign = bits >> (jnp.finfo(stored).bits - 1)
    return sign.astype(bits_dtype(dtype)) << (jnp.finfo(dtype).bits - 1)


# --- Checks ---


@functools.partial(jax.jit, static_argnums=(1, 2))
def _figure(bits: jax.Array, check: Check, tiling: Tiling) -> jax.Array:
    kind, stored, dtype = check
    if kind == "overflow":
        return any_by_shard(_overflows(bits, stored, dtype), tiling)
    if kind == "misfit":
        return any_by_shard(~_fits(bits, stored, dtype), tiling)
    before = count_by_shard(_is_nonzero(bits, stored), tiling)
    after = count_by_shard(_is_nonzero(_converted(bits, stored, dtype), dtype), tiling)
    return jnp.concatenate([before, after], axis=-1)


def _overflows(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Tell of each value whether it lies outside a float's range. `overflows` has the rules."""
    overflowed = _on_host(np.array(np.inf), dtype)
    if np.isinf(overflowed) and is_floating(stored) and stored.itemsize > 1:
        # This is the usual case, and needs no cast. A magnitude below the least wraps around.
        least = _least_that_overflows(stored, dtype)
        return _magnitude(bits, stored) - least < _infinity(stored) - least
    if np.isfinite(overflowed):
        wide = _as_number(bits, stored) if is_floating(stored) else bits.astype(np.float32)
        return ~(jnp.abs(wide) <= float(jnp.finfo(dtype).max))
    values = from_bits(bits, stored)
    rounded = from_bits(_converted(bits, stored, dtype), dtype)
    if np.isnan(overflowed):
        return jnp.isnan(rounded) & ~jnp.isnan(values)
    return jnp.isfinite(values) & ~jnp.isfinite(rounded)


def _least_that_overflows(stored: DType, dtype: DType) -> int:
    """Return the bits of the least positive float that becomes infinite in a dtype."""

    def becomes_infinite(bits: int) -> bool:
        return bool(np.isinf(_on_host(np.array(bits, bits_dtype(stored)).view(stored), dtype)))

    return bisect.bisect_left(range(_infinity(stored)), True, key=becomes_infinite)


def _fits(bits: jax.Array, stored: DType, dtype: DType) -> jax.Array:
    """Tell of each value whether an integer dtype holds it exactly."""
    low, high = _range(dtype)
    if stored.kind == "c":
        is_real = ~_is_nonzero(bits[..., 1], _part(stored))
        return is_real & _fits(bits[..., 0], _part(stored), dtype)
    if not is_floating(stored):
        stored_low, stored_high = _range(stored)
        least, most = np.array([max(low, stored_low), min(high, stored_high)], bits.dtype)
        return (bits >= least) & (bits <= most)
    values = _as_number(bits, stored)
    is_whole = (values >= float(low)) & (values < float(high + 1)) & (jnp.trunc(values) == values)
    if stored.itemsize == 1:
        return is_whole
    # To a device that flushes subnormals, those look like zero, which is whole.
    one = int(np.array(1, stored).view(bits.dtype))
    return is_whole & (_magnitude(bits, stored) - 1 >= one - 1)  # Zero wraps around.


def _as_number(bits: jax.Array, dtype: DType) -> jax.Array:
    """Return floats in at least 32 bits, where every operation on them is sound."""
    if dtype.itemsize >= 4:
        return from_bits(bits, dtype)
    return from_bits(_converted(bits, dtype, _FLOAT32), _FLOAT32)


def _is_nonzero(bits: jax.Array, dtype: DType) -> jax.Array:
    if dtype.itemsize == 1:  # Some of these have no zero, or a NaN in the place of -0.0.
        return from_bits(bits, dtype).astype(np.float32) != 0
    return _magnitude(bits, dtype) != 0
