"""Move the bytes of arrays between devices and the host.

A save copies shards from accelerators with `Downloads`: each in one transfer, and with no device
program. A restore fills a shard with `ShardInParts` if the host may not hold it whole, and leaves
all others to `uploads.py`. What the ways to and from a device have in common comes first.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxckpt.devices.layouts import one_device, special_memory
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import ArraySpec, Region, Shape, extent, from_slices, whole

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
def moving_bytes(*, keeps_guard_on_host: bool = False) -> Iterator[None]:
    """Set aside, on this thread, the user's settings that are meant for their own computations.

    That includes a trace, as of a constructor under `jax.eval_shape`. Work that promises to stay on
    the devices `keeps_guard_on_host`, so that the user's guard can hold it to that.
    """
    guard = jax.transfer_guard_device_to_device if keeps_guard_on_host else jax.transfer_guard
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        guard("allow"),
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


def _carrier(dtype: DType) -> DType:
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


# --- From a device to the host ---


class Download:
    """The copy of a single-device array to the host. It starts when this object is made.

    It goes to pinned memory, which is faster, and to ordinary memory if that fails. `wait` returns
    the bytes viewed as `dtype`.
    """

    def __init__(self, shard: jax.Array, dtype: DType) -> None:
        self.nbytes = shard.nbytes
        self._dtype = dtype
        self._shard: Any = shard
        self._copy: Any = None
        self._lock = threading.Lock()
        pinned = _pinned_memory_for(shard)
        if pinned is not None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Pinned memory may run out.
                self._copy = jax.device_put(shard, pinned)
        if self._copy is None:
            self._copy = _start_pageable(shard)

    def wait(self) -> np.ndarray:
        """Return the values, and let go of the device's memory."""
        with self._lock:
            if self._shard is not None:
                try:
                    self._copy = np.asarray(self._copy)
                except jax.errors.JaxRuntimeError:
                    # A lack of pinned memory may show only now. If the fault is in the shard
                    # itself, the second attempt raises it again.
                    self._copy = np.asarray(_start_pageable(self._shard))
                self._shard = None
        return self._copy.view(self._dtype)


def _pinned_memory_for(shard: jax.Array) -> jax.sharding.Sharding | None:
    """Return the pinned host memory to copy a shard to, or None if that would gain nothing.

    NumPy sees a GPU's pinned memory without a copy. A TPU's is tiled, and would need one.
    """
    device: Any = next(iter(shard.devices()))
    if device.platform == "tpu" or special_memory(shard.sharding) or not shard.size:
        return None
    pinned = one_device(device, "pinned_host")
    return pinned if special_memory(pinned) else None


def _start_pageable(shard: jax.Array) -> jax.Array:
    # An array keeps its host copy for life, so the copy is asked of a short-lived alias.
    alias = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    alias.copy_to_host_async()
    return alias


class Downloads:
    """Keeps a shard on the host from the first region of it that is asked for to the last.

    One thread at a time may call it.

    Args:
        budget: The bytes that the host may hold. A shard that would exceed it is cut on its device.
        planned: How many elements will be asked for of each shard, by its name, if that is known.
    """

    def __init__(self, budget: float = math.inf, planned: Mapping[Hashable, int] = {}) -> None:
        self._budget = budget
        self._planned = planned
        self._begun: dict[Hashable, tuple[Download, int]] = {}
        """Each shard that has been asked for in part, with the number of elements still to come."""

    def start(
        self, name: Hashable, shard: jax.Array, region: Region, neighbours: int
    ) -> tuple[Download, Region]:
        """Start to fetch a region of a shard, and return where in the download it will lie.

        Args:
            name: What tells this shard from others, from one call to the next.
            neighbours: How many shards the caller goes through together, this one included. They
                are all on the host at once, and so share the budget.
        """
        if region == whole(shard.shape):
            return Download(shard, shard.dtype), region
        if shard.nbytes * neighbours > self._budget and not special_memory(shard.sharding):
            with corner_of(region, shard.shape) as corner:
                part = _slice(shard, corner, extent(region))
            return Download(part, shard.dtype), whole(part.shape)
        if name not in self._begun:
            # With no plan, the rest of a shard may never be asked for, so the oldest are dropped.
            while not self._planned and self._bytes_held() > self._budget:
                del self._begun[next(iter(self._begun))]
            self._begun[name] = Download(shard, shard.dtype), self._planned.get(name, shard.size)
        download, left = self._begun.pop(name)
        left -= math.prod(extent(region))
        if left > 0:
            self._begun[name] = download, left
        return download, region

    def _bytes_held(self) -> int:
        return sum(download.nbytes for download, _ in self._begun.values())


@functools.partial(jax.jit, static_argnums=2)
def _slice(shard: jax.Array, corner: jax.Array, shape: Shape) -> jax.Array:
    dtype = _carrier(shard.dtype)
    if dtype != shard.dtype:
        shard = jax.lax.bitcast_convert_type(shard, dtype)
    return jax.lax.dynamic_slice(shard, list(corner), shape, allow_negative_indices=False)


# --- Filling a large shard on its device, part by part ---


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
        part = jax.device_put(values.view(_carrier(self._dtype)), self._sharding)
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
        return _bitcast(self._array, self._dtype)  # The parts came in their `_carrier` dtype.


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
