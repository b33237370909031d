"""What the ways to and from a device have in common."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.regions import Region, Shape, from_slices, whole

HOST_BUDGET = 512 << 20
"""The bytes that a blocking save or a restore holds on the host on behalf of accelerators."""


def is_whole_here(sharding: Sharding | None) -> bool:
    """Tell whether this process holds every element of an array. None stands for NumPy."""
    if sharding is None or sharding.is_fully_addressable:
        return True
    return sharding.is_fully_replicated and bool(sharding.addressable_devices)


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
    if sharding.is_fully_replicated and sharding.addressable_devices:
        return {whole(stored): list(sharding.addressable_devices)}
    shards: dict[Region, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        shards.setdefault(from_slices(index or (), stored), []).append(device)
    return shards


@contextlib.contextmanager
def moving_bytes() -> Iterator[None]:
    """Set aside, on this thread, the user's settings that are meant for their own computations.

    That includes a trace, as of a constructor under `jax.eval_shape`.
    """
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def corner_of(region: Region, shape: Shape) -> Iterator[np.ndarray]:
    """Yield where a region of a shard starts, as the indices for a program on its device.

    Run that program inside the block. An axis too long for int32 needs x64, which is on there.
    """
    starts = [start for start, _ in region]
    if max(shape, default=0) > np.iinfo(np.int32).max:
        with jax.enable_x64(True):
            yield np.array(starts, np.int64)
    else:
        yield np.array(starts, np.int32)


def carrier(dtype: DType) -> DType:
    """Return the dtype in which a device program moves values without changing a bit.

    XLA rewrites the NaNs of 8-bit and 16-bit floats, so those travel as unsigned integers.
    """
    bits = jnp.finfo(dtype).bits if jnp.issubdtype(dtype, jnp.floating) else 0
    return np.dtype(f"uint{bits}") if bits in (8, 16) else dtype


def key_data(key: jax.Array) -> jax.Array:
    """Return the integers behind a typed PRNG key."""
    with jax.core.eval_context(), jax.set_mesh(None):
        return jax.random.key_data(key)


def with_type(data: Any, spec: ArraySpec, weak: bool, sharding: Sharding | None) -> jax.Array:
    """Turn plain data back into a typed PRNG key or a weakly typed array."""
    with moving_bytes():
        if spec.prng is not None:
            data = jax.random.wrap_key_data(data, dtype=spec.abstract().dtype)
        elif weak:
            from jax.extend.core.primitives import convert_element_type_p

            data = convert_element_type_p.bind(
                data, new_dtype=data.dtype, weak_type=True, sharding=None
            )
        if sharding is None or data.sharding == sharding:
            return data
        # Either step may return an equivalent sharding whose PartitionSpec is written differently,
        # and for that `jit` would compile again.
        return jax.device_put(data, sharding)
