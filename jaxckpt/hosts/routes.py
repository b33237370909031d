"""The way of an array from any devices to any sharding, with no stop on a host.

A program can reshard an array only among its own devices, and a copy between devices only keeps the
tiles as they are. So an array is first cut where it lies into tiles that suit the other side, then
copied, and there resharded once more if that is still needed.

On many hosts an array is either *shared*, as one array of the whole job, or each process has its
*own*. Every process must plan the same steps for what is shared.
"""

import math
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from jaxckpt.devices import bits, movers
from jaxckpt.devices.figures import Figures
from jaxckpt.devices.pipeline import (
    Devices,
    Mover,
    Schedule,
    Slot,
    devices_of,
    on_auto_axes,
    tiled,
)
from jaxckpt.hosts.all_gather import process_mesh
from jaxckpt.tree.dtypes import DType, is_floating
from jaxckpt.tree.outline import Shape


class Values(NamedTuple):
    """The array that some bits stand for.

    Attributes:
        has_usual_nans: Whether each NaN is known to be the one that arithmetic gives.
    """

    dtype: DType
    has_usual_nans: bool


def send(
    schedule: Schedule, slot: Slot, target: Sharding, is_shared: bool, values: Values | None = None
) -> Slot:
    """Plan the way of some bits to a sharding. They arrive as bits, or else as `values`."""
    devices = devices_of(target)
    if slot.devices == devices and slot.is_shared == is_shared:
        return _laid_out(schedule, slot, target, values)
    if slot.is_shared and not is_shared:
        # First each process gets every tile. From there on, the array is as good as its own.
        everywhere = process_mesh(tuple(range(jax.process_count()))).devices
        processes, lanes = everywhere.shape
        tiles = _tiles(target, slot.shape, lanes, len(devices))
        slot = send(schedule, slot, tiled(tuple(everywhere.flat), tiles, processes), True)
        slot = schedule.copy(slot, tiled(devices, tiles), False, movers.shard_by_shard)
        return _laid_out(schedule, slot, target, values)

    is_local = target.is_fully_addressable and not slot.is_shared
    if is_local and len(slot.devices) == 1 and not target.is_fully_replicated:
        # From a single device, `device_put` cuts the tiles there, by a program of its own.
        slot = _laid_out(schedule, slot, tiled(slot.devices))
        slot = schedule.copy(slot, on_auto_axes(target), is_shared, movers.by_device_put)
        return _laid_out(schedule, slot, target, values)

    staging, landing = _ends(slot, target)
    mover = _mover(slot, staging, landing)
    if landing is target and mover is not movers.by_collective:
        # These copies change no bit, so nothing is left to do on the other side.
        return schedule.copy(_laid_out(schedule, slot, staging, values), target, is_shared, mover)
    slot = schedule.copy(_laid_out(schedule, slot, staging), landing, is_shared, mover)
    return _laid_out(schedule, slot, target, values)


def send_as_it_is(schedule: Schedule, slot: Slot, target: Sharding, is_shared: bool) -> Slot | None:
    """Plan a plain copy of an input, if it has the right tiles, and all of them must move."""
    if slot.weak or slot.layout is not None or (slot.is_shared and not is_shared):
        return None
    if not set(slot.devices).isdisjoint(devices_of(target)):  # A tile that stays would be shared.
        return None
    staging, landing = _ends(slot, target)
    if landing is not target or not staging.is_equivalent_to(slot.sharding, len(slot.shape)):
        return None
    mover = _mover(slot, staging, landing)
    return None if mover is movers.by_collective else schedule.copy(slot, target, is_shared, mover)


def empty(
    schedule: Schedule, after: Slot, shape: Shape, dtype: DType, target: Sharding, is_shared: bool
) -> Slot:
    """Plan an array without elements. No program can make one, since XLA would not shard it."""
    return schedule.copy(after._replace(shape=shape, dtype=dtype), target, is_shared, movers.anew)


def beside(other: Slot, slot: Slot) -> Sharding:
    """Return a sharding for an array on the devices of another, much like the one it has now."""
    return tiled(other.devices, _tiles(slot.sharding, slot.shape, len(other.devices)))


def _ends(slot: Slot, target: Sharding) -> tuple[Sharding, Sharding]:
    """Return shardings with the same tiles: on the slot's devices, and on the target's."""
    devices = devices_of(target)
    if len(slot.devices) == len(devices) and isinstance(target, NamedSharding):
        return on_auto_axes(target, slot.devices), target
    tiles = _tiles(target, slot.shape, len(slot.devices))
    if tiles == _tiles(target, slot.shape):
        return tiled(slot.devices, tiles), target
    return tiled(slot.devices, tiles), tiled(devices, tiles)


def _tiles(sharding: Sharding, shape: Shape, *device_counts: int) -> Shape:
    """Return how often a sharding cuts each axis, or less often, to suit some counts of devices."""
    left = math.gcd(sharding.num_devices, *device_counts)
    tiles = []
    for length, tile_length in zip(shape, sharding.shard_shape(shape), strict=True):
        tiles.append(math.gcd(length // tile_length, left))
        left //= tiles[-1]
    return tuple(tiles)


def _mover(slot: Slot, staging: Sharding, landing: Sharding) -> Mover:
    if not slot.is_shared and not landing.is_fully_addressable:
        return movers.shard_by_shard
    if _is_one_process((*slot.devices, *devices_of(landing))):
        # Between two orders of the same devices, `device_put` runs a collective for each array.
        is_plain = landing.is_fully_addressable and staging.device_set != landing.device_set
        return movers.by_device_put if is_plain else movers.shard_by_shard
    pairs = movers.senders(slot.shape, staging, landing).items()
    return movers.shard_by_shard if all(map(_is_one_process, pairs)) else movers.by_collective


def _is_one_process(devices: Devices) -> bool:
    return len({device.process_index for device in devices}) == 1


def _laid_out(
    schedule: Schedule, slot: Slot, sharding: Sharding, values: Values | None = None
) -> Slot:
    """Plan to reshard bits among their devices, and only then to turn them into values."""
    if slot.sharding != sharding:
        slot = schedule.compute(_unchanged, None, [slot], slot.shape, slot.dtype, sharding=sharding)
    if values is None or values.dtype == slot.dtype:
        return slot
    dtype = values.dtype
    shape = slot.shape[:-1] if dtype.kind == "c" else slot.shape
    # On the CPU, the compiler may hold a small float in a wider register while it repeats or pads
    # its bits, which rewrites a NaN. It cannot in a program that does nothing but change the type.
    is_at_risk = is_floating(dtype) and dtype.itemsize < 4 and slot.devices[0].platform == "cpu"
    apart = is_at_risk and not values.has_usual_nans
    return schedule.compute(_as_values, dtype, [slot], shape, dtype, sharding=sharding, apart=apart)


def _unchanged(_arguments: None, _figures: Figures, array: jax.Array) -> jax.Array:
    return array


def _as_values(dtype: DType, _figures: Figures, array: jax.Array) -> jax.Array:
    return bits.from_bits(array, dtype)
