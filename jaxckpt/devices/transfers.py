"""Move bytes between the host and its devices, holding little on the host at a time."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxckpt.devices.layouts import one_device, special_memory
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.regions import Region, Shape, extent, from_slices, whole

HOST_BUDGET = 512 << 20
"""The bytes that a blocking save or a restore holds on the host on behalf of accelerators."""

_SMALL = 16 << 10
_WORTH_COMPILING = 1000
"""From this many small arrays of one shape, `_upload` saves more time than it takes to compile."""


def in_host_memory(sharding: Sharding | None) -> bool:
    """Tell whether arrays there are plain host memory. None stands for the default device."""
    if sharding is None:
        return jax.default_backend() == "cpu"
    device: Any = next(iter(sharding.device_set))
    return device.platform == "cpu"


def local_shards(sharding: Sharding, shape: Shape, stored: Shape) -> dict[Region, list[Any]]:
    """Return each distinct region that this process holds, with its devices.

    `stored` is `shape`, plus the axis of the data for a PRNG key.
    """
    shards: dict[Region, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        shards.setdefault(from_slices(index or (), stored), []).append(device)
    return shards


def start_download(shard: jax.Array, region: Region) -> jax.Array:
    """Start to copy part of a single-device array. `np.asarray` of the result waits for it."""
    if region == whole(shard.shape):
        # An array keeps its host copy for life, so the copy is asked of a short-lived alias.
        part = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    else:
        with jax.set_mesh(None):
            part = _slice(shard, [start for start, _ in region], extent(region))
    part.copy_to_host_async()
    return part


@functools.partial(jax.jit, static_argnums=2)
def _slice(shard: jax.Array, corner: Sequence[int], shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(shard, corner, shape)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(shard: jax.Array, part: jax.Array, corner: Sequence[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, part, corner)


class ShardInParts:
    """A shard that is too large for the host budget, filled on its device part by part."""

    def __init__(self, shape: Shape, dtype: DType, device: jax.Device | None) -> None:
        self._sharding = None if device is None else one_device(device)
        with jax.set_mesh(None):
            self.array = jnp.zeros(shape, dtype, device=self._sharding)

    def put(self, region: Region, values: np.ndarray) -> None:
        """Start to copy values into a region, once the copy before has finished."""
        self.array.block_until_ready()
        with jax.set_mesh(None):
            part = jax.device_put(values, self._sharding)
            self.array = _insert(self.array, part, [start for start, _ in region])


def join(shape: Shape, sharding: Sharding, shards: list[jax.Array]) -> jax.Array:
    """Make one array of shards that are already on their devices."""
    if (memory_kind := special_memory(sharding)) is not None:
        shards = [jax.device_put(s, one_device(s.device, memory_kind)) for s in shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def put_uncommitted(arrays: list[np.ndarray]) -> list[jax.Array]:
    """Put arrays on the default device, leaving `jit` free to move them.

    It may empty the list, so that small arrays, which are copied, are freed as it goes.
    """
    if len(arrays) < _WORTH_COMPILING:
        return jax.device_put(arrays) if arrays else []
    counts = Counter((array.shape, array.dtype) for array in arrays if array.nbytes <= _SMALL)
    common = [counts[array.shape, array.dtype] >= _WORTH_COMPILING for array in arrays]
    others = iter(jax.device_put([a for a, many in zip(arrays, common, strict=True) if not many]))
    with (
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard_host_to_device("allow"),
    ):
        arrays.reverse()
        pairs = ((arrays.pop(), many) for many in common)
        return [_upload(array) if many else next(others) for array, many in pairs]


@jax.jit
def _upload(array: Any) -> jax.Array:
    """Move an array through jit's C++ dispatch, in a third of the time that `device_put` takes."""
    return array


def key_data(key: jax.Array) -> jax.Array:
    """Return the integers behind a typed PRNG key."""
    with jax.set_mesh(None):
        return jax.random.key_data(key)


def with_type(data: Any, spec: ArraySpec, weak: bool, sharding: Sharding | None) -> jax.Array:
    """Turn plain data back into a typed PRNG key or a weakly typed array."""
    with jax.set_mesh(None):
        if spec.prng is not None:
            data = jax.random.wrap_key_data(data, dtype=spec.abstract().dtype)
        elif weak:
            from jax.extend.core.primitives import convert_element_type_p

            data = convert_element_type_p.bind(
                data, new_dtype=data.dtype, weak_type=True, sharding=None
            )
        # Both may spell the spec in another way, and jit tells the spellings apart.
        return (
            data
            if sharding is None or data.sharding == sharding
            else jax.device_put(data, sharding)
        )
