"""Copy shards from accelerators to the host: each in one transfer, and with no device program."""

import contextlib
import functools
import math
import threading
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import transfers
from jaxckpt.devices.layouts import one_device, special_memory
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.regions import Region, Shape, extent, whole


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
            with transfers.corner_of(region, shard.shape) as corner:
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
    dtype = transfers.carrier(shard.dtype)
    if dtype != shard.dtype:
        shard = jax.lax.bitcast_convert_type(shard, dtype)
    return jax.lax.dynamic_slice(shard, list(corner), shape, allow_negative_indices=False)
