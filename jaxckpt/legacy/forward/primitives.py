"""What the layers of all the libraries share. Images are (batch, channels, *space)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array


def per_axis(value: Any, count: int) -> tuple[int, ...]:
    """Return one integer for each axis, from one number or from as many as there are axes."""
    return tuple(np.broadcast_to(value, (count,)).astype(int).tolist())


def flatten(x: Array, keep: int = 1) -> Array:
    """Merge all axes after the first few."""
    return jnp.reshape(x, (*x.shape[:keep], math.prod(x.shape[keep:])))


def dimshuffle(x: Array, pattern: Sequence[int | str]) -> Array:
    """Reorder axes. An `"x"` is a new axis, and one that is left out must have length 1."""
    kept = [int(axis) for axis in pattern if axis != "x"]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    shape = [1 if axis == "x" else x.shape[int(axis)] for axis in pattern]
    return jnp.transpose(x, kept + dropped).reshape(shape)


def along(value: Array, x: Array, axis: int = 1) -> Array:
    """Shape `value` so that its axes line up with those of `x` from `axis` on."""
    start = axis % x.ndim
    if value.shape != x.shape[start : start + value.ndim]:
        raise ValueError(f"a weight of {value.shape} does not fit {x.shape} from axis {axis} on")
    return jnp.reshape(value, value.shape + (1,) * (x.ndim - value.ndim - start))


def shared_over(value: Array, x: Array, axes: Sequence[int]) -> Array:
    """Shape `value` to broadcast over some axes of `x`, and to line up with the others."""
    return jnp.expand_dims(value, [axis for axis in axes if axis < x.ndim])


def add_bias(x: Array, bias: Array | None) -> Array:
    """Add a bias per channel, or per channel and position."""
    return x if bias is None else x + along(bias, x)


def leaky_relu(x: Array, slope: Any) -> Array:
    """Multiply the negative values by `slope`."""
    return jnp.where(x > 0, x, slope * x)


def take(x: Array, index: Any) -> Array:
    """Index as NumPy does. A traced index that is out of range gives NaN, and not a neighbour."""
    check_index(x, index)
    return jnp.asarray(x).at[index].get(mode="fill")


def check_index(x: Array, index: Any) -> None:
    """Raise if an index is out of range, as far as its values are known."""
    axis = 0
    entries = index if isinstance(index, tuple) else (index,)
    for entry in entries:
        is_mask = getattr(entry, "dtype", None) == np.bool_
        is_known = not isinstance(entry, slice | jax.core.Tracer | None) and not is_mask
        if is_known and isinstance(x.shape[axis], int):
            length = x.shape[axis]
            values = np.asarray(entry)
            outside = values[(values < -length) | (values >= length)]
            if outside.size:
                raise IndexError(f"index {outside[0]} is outside axis {axis}, which has {length}")
        if is_mask:
            axis += entry.ndim
        elif entry is not None:
            axis += 1


def split_groups(x: Array, size: int, axis: int) -> Array:
    """Split an axis in two, of which the second runs over `size` neighbours."""
    return jnp.reshape(x, (*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]))


def standardize(x: Array, axes: Sequence[int], epsilon: float) -> Array:
    """Give `x` a mean of 0 and a variance of 1 over some axes."""
    mean, variance = (fn(x, tuple(axes), keepdims=True) for fn in (jnp.mean, jnp.var))
    return (x - mean) / jnp.sqrt(variance + epsilon)


def local_response_norm(x: Array, n: int, k: float, alpha: float, beta: float) -> Array:
    """Divide each channel by a power of the energy in the channels around it."""
    half = n // 2
    squares = jnp.pad(jnp.square(x), [(0, 0), (half, half)] + [(0, 0)] * (x.ndim - 2))
    energy = sum(squares[:, start : start + x.shape[1]] for start in range(2 * half + 1))
    return x / (k + alpha * energy) ** beta


def from_c01b(x: Array) -> Array:
    """Move the batch from the last axis, where cuda-convnet has it, to the first."""
    return jnp.moveaxis(x, -1, 0)


def to_c01b(x: Array) -> Array:
    """Undo `from_c01b`."""
    return jnp.moveaxis(x, 0, -1)
