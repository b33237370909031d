"""Put many like arrays on their devices. Only this module uses jaxlib's private call for that.

JAX's public calls check each array anew, which takes five times as long as a small one's transfer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Sharding
from jaxlib.xla_client import batched_device_put

from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import Region, Shape, from_slices


class _Arguments(NamedTuple):
    """What the private call needs beside the values."""

    aval: Any
    sharding: Sharding
    devices: list[Any]
    positions: list[int]
    """For each of `devices`, which of the distinct shards it holds."""


class Uploader:
    """Makes JAX arrays of one shape, dtype and sharding from values on the host.

    The private call needs JAX's own description of the array. So the first array of each dtype,
    sharding and number of axes goes through the public calls, and is the model for the others.

    Args:
        sharding: None makes uncommitted arrays on the default device.
        shards: Each distinct region that this process holds, with its devices.
        models: The descriptions made so far. The uploaders of one restore share and fill it.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        sharding: Sharding | None,
        shards: dict[Region, list[Any]],
        models: dict[Any, Any],
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._sharding = sharding
        self._shards = shards
        self._models = models
        self._kind = (dtype, sharding, len(shape))
        self._arguments: _Arguments | None = None

    def put(self, parts: Sequence[np.ndarray]) -> jax.Array:
        """Return an array from the values of each of `shards`."""
        if self._arguments is None and parts and self._kind in self._models:
            self._arguments = self._arguments_like(*self._models[self._kind])
        if self._arguments is not None:
            aval, sharding, devices, positions = self._arguments
            values = [parts[position] for position in positions]
            is_committed = self._sharding is not None
            return cast(Any, batched_device_put(aval, sharding, values, devices, is_committed))
        array = self._put_publicly(parts)
        devices = list(array.sharding.addressable_devices_indices_map(self._shape))
        self._models[self._kind] = jax.typeof(array), array.sharding, devices
        return array

    def _arguments_like(self, aval: Any, sharding: Sharding, devices: list[Any]) -> _Arguments:
        """Adapt the description of a model to this uploader's shape."""
        position_of = {
            device: position
            for position, holders in enumerate(self._shards.values())
            for device in holders
        }
        positions = [0 if self._sharding is None else position_of[device] for device in devices]
        return _Arguments(aval.update(shape=self._shape), sharding, devices, positions)

    def _put_publicly(self, parts: Sequence[np.ndarray]) -> jax.Array:
        shape = self._shape
        sharding = self._sharding
        if sharding is None:
            return jax.device_put(parts[0])
        if not parts:  # The sharding leaves this process out.
            return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=self._dtype)
        if len(parts) == 1:
            return jax.make_array_from_callback(shape, sharding, lambda _: parts[0])
        by_region = dict(zip(self._shards, parts, strict=True))
        return jax.make_array_from_callback(
            shape, sharding, lambda index: by_region[from_slices(index or (), shape)], self._dtype
        )


def uncommitted(array: jax.Array) -> jax.Array:
    """Return an array that lies on one device as one that `jit` may move. No public call can."""
    devices = list(array.sharding.device_set)
    return cast(Any, batched_device_put(jax.typeof(array), array.sharding, [array], devices, False))
