"""Fill a shard on its device part by part, since the host may not hold it whole."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.layouts import one_device
from jaxckpt.devices.transfers import carrier, corner_of
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.regions import Region, Shape


class ShardInParts:
    """A shard that is being filled on one device, or on the default device if that is None."""

    def __init__(self, shape: Shape, dtype: DType, device: jax.Device | None) -> None:
        self._shape = shape
        self._dtype = dtype
        self._sharding = None if device is None else one_device(device)
        self._array: Any = None

    def put(self, region: Region, values: np.ndarray) -> None:
        """Start to copy values into a region."""
        if values.shape == self._shape:
            self._array = jax.device_put(values, self._sharding)
            return
        part = jax.device_put(values.view(carrier(self._dtype)), self._sharding)
        if self._array is None:
            self._array = _zeros_beside(part, self._shape)
        with corner_of(region, self._shape) as corner:
            self._array = _insert(self._array, part, corner)

    def wait(self) -> None:
        """Wait until the host's copy of the last part is no longer needed."""
        jax.block_until_ready(self._array)

    def finish(self) -> jax.Array:
        """Return the shard, once every part has been put."""
        if self._array.dtype == self._dtype:
            return self._array
        return _bitcast(self._array, self._dtype)  # The parts came in their `carrier` dtype.


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _zeros_beside(part: jax.Array, shape: Shape) -> jax.Array:
    """Return zeros on the device of `part`, which is passed only to make `jit` run there.

    `jnp.zeros(device=...)` would make them on the default device first.
    """
    return jnp.zeros(shape, part.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(shard: jax.Array, part: jax.Array, corner: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, part, list(corner), allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def _bitcast(shard: jax.Array, dtype: DType) -> jax.Array:
    return jax.lax.bitcast_convert_type(shard, dtype)
