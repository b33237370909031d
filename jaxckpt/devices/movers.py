"""Ways to copy arrays to other devices, where each is cut into the same tiles.

`jax.device_put` is not enough. If the tiles differ, it gathers an array on the host. And between
processes it needs a backend that supports that, or a server that listens on every interface.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt.devices.pipeline import KEPT_PROGRAMS, Copy, Devices, compiled_alike, devices_of, tiled
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import Shape, from_slices

_Move = Callable[[list[jax.Array]], Sequence[jax.Array]]
_AXIS = "device"


@functools.lru_cache(maxsize=1024)
def senders(shape: Shape, source: Sharding, target: Sharding) -> dict[Any, Any]:
    """Return for each device of the target the one that gives it its tile: the nearest there is."""
    holders: dict[Any, list[Any]] = defaultdict(list)
    device: Any
    for device, index in source.devices_indices_map(shape).items():
        holders[from_slices(index, shape)].append(device)
    chosen = {}
    load: Counter[Any] = Counter()
    for device, index in target.devices_indices_map(shape).items():
        costs = {
            holder: (holder != device, holder.process_index != device.process_index, load[holder])
            for holder in holders[from_slices(index, shape)]
        }
        chosen[device] = min(costs, key=costs.__getitem__)
        load[chosen[device]] += 1
    return chosen


def _shards(array: jax.Array) -> dict[Any, jax.Array]:
    return {shard.device: shard.data for shard in array.addressable_shards}


def _joined(copy: Copy, shards: list[jax.Array]) -> jax.Array:
    return jax.make_array_from_single_device_arrays(
        copy.shape, copy.target, shards, dtype=copy.dtype
    )


def _here(devices: Sequence[Any]) -> list[Any]:
    return [device for device in devices if device.process_index == jax.process_index()]


# --- Within a process ---


def by_device_put(copies: Sequence[Copy]) -> _Move:
    """Copy between two different sets of this process's devices. This is the fastest way."""
    return functools.partial(jax.device_put, device=[copy.target for copy in copies])


def shard_by_shard(copies: Sequence[Copy]) -> _Move:
    """Give each of this process's devices its tile from another of them. It runs no program."""
    receivers = _here(devices_of(copies[0].target))
    chosen = [senders(copy.shape, copy.source, copy.target) for copy in copies]
    places = [tiled((device,)) for device in receivers] * len(copies)

    def move(arrays: list[jax.Array]) -> list[jax.Array]:
        sent = []
        for array, sender_of in zip(arrays, chosen, strict=True):
            shards = _shards(array)
            sent += [shards[sender_of[device]] for device in receivers]
        arrived = iter(jax.device_put(sent, places))
        return [_joined(copy, [next(arrived) for _ in receivers]) for copy in copies]

    return move


def anew(copies: Sequence[Copy]) -> _Move:
    """Make arrays that have no elements, and so need nothing of their sources."""
    forms = tuple((copy.target.shard_shape(copy.shape), copy.dtype) for copy in copies)
    make_shards = _zeros(tuple(_here(devices_of(copies[0].target))), forms)
    return lambda _: list(map(_joined, copies, make_shards()))


# --- Between processes ---


class _Passage(NamedTuple):
    """How the tiles of one array go between devices, which are named by their positions.

    Attributes:
        shape: That of a tile, with at least one axis.
        rounds: Pairs of a sender and a receiver. No device sends twice in one round.
    """

    shape: Shape
    dtype: DType
    rounds: tuple[tuple[tuple[int, int], ...], ...]


def by_collective(copies: Sequence[Copy]) -> _Move:
    """Copy in one program on the devices of both sides. It may change a float, so give it bits.

    The program sees the tiles of all those devices as one long array. A device that only receives
    puts in zeros.
    """
    sending = devices_of(copies[0].source)
    receiving = devices_of(copies[0].target)
    idle = tuple(device for device in receiving if device not in set(sending))
    devices = (*sending, *idle)
    if not _here(devices):
        return lambda _: [_joined(copy, []) for copy in copies]
    passages = tuple(_passage(copy, devices) for copy in copies)
    sharding = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))
    permute = _permutation(sharding, passages)
    forms = tuple(dict.fromkeys((passage.shape, passage.dtype) for passage in passages))
    make_zeros = _zeros(tuple(_here(idle)), forms)
    receivers = _here(receiving)

    def move(arrays: list[jax.Array]) -> list[jax.Array]:
        zeros = dict(zip(forms, make_zeros(), strict=True))
        long_arrays: list[jax.Array] = []
        for array, (shape, dtype, _) in zip(arrays, passages, strict=True):
            tiles = [shard.reshape(shape) for shard in _shards(array).values()]
            long_arrays.append(
                jax.make_array_from_single_device_arrays(
                    (len(devices) * shape[0], *shape[1:]), sharding, tiles + zeros[shape, dtype]
                )
            )
        results = []
        for copy, long_array in zip(copies, permute(long_arrays), strict=True):
            shards = _shards(long_array)
            shape = copy.target.shard_shape(copy.shape)
            results.append(_joined(copy, [shards[device].reshape(shape) for device in receivers]))
        return results

    return move


def _passage(copy: Copy, devices: Devices) -> _Passage:
    positions = {device: position for position, device in enumerate(devices)}
    shape = copy.source.shard_shape(copy.shape) or (1,)
    rounds = defaultdict(list)
    sent: Counter[Any] = Counter()
    for receiver, sender in senders(copy.shape, copy.source, copy.target).items():
        if sender != receiver:
            rounds[sent[sender]].append((positions[sender], positions[receiver]))
            sent[sender] += 1
    return _Passage(shape, copy.dtype, tuple(map(tuple, rounds.values())))


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _permutation(sharding: NamedSharding, passages: tuple[_Passage, ...]) -> _Move:
    def permute(tiles: list[jax.Array]) -> list[jax.Array]:
        results = []
        for tile, passage in zip(tiles, passages, strict=True):
            result = tile
            for pairs in passage.rounds:
                receivers = np.array([receiver for _, receiver in pairs], np.int32)
                receives = (lax.axis_index(_AXIS) == receivers).any()
                result = jnp.where(receives, lax.ppermute(tile, _AXIS, pairs), result)
            results.append(result)
        return results

    spec = sharding.spec
    mapped = jax.shard_map(permute, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    abstract = [
        jax.ShapeDtypeStruct(
            (sharding.num_devices * shape[0], *shape[1:]), dtype, sharding=sharding
        )
        for shape, dtype, _ in passages
    ]
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return compiled_alike(jax.jit(mapped, out_shardings=sharding, keep_unused=True), abstract)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _zeros(
    devices: Devices, forms: tuple[tuple[Shape, DType], ...]
) -> Callable[[], list[list[jax.Array]]]:
    """Return a function that makes zeros of each shape and dtype, on each of some devices."""
    if not devices:
        return lambda: [[] for _ in forms]

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(shape, dtype) for shape, dtype in forms]

    with jax.enable_x64(True):
        program = jax.jit(zeros, out_shardings=tiled(devices)).lower().compile()
    return lambda: [list(_shards(array).values()) for array in program()]
