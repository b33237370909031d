"""Give each of some processes the bytes of all the others, through the devices' own network."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ROUND = 128 << 20
"""The bytes that one collective gives each process, spread over its devices."""
_LEAST_WORDS = 1 << 10
_WORD = np.dtype(np.uint32)
"""A collective on floats may change their NaNs."""


def all_gather(processes: Sequence[int], buffers: Sequence[Sequence[np.ndarray]]) -> None:
    """Fill each process's buffers of bytes from that process. All of them must make this call.

    A collective has no time limit, so they must know that all are coming.
    """
    mesh, own = _mesh(tuple(processes)), processes.index(jax.process_index())
    lanes, longest = mesh.devices.shape[1], max(sum(map(len, one)) for one in buffers)
    # Each width is compiled anew, so there are few of them.
    words = _LEAST_WORDS
    while words * lanes * _WORD.itemsize < min(longest, _ROUND // len(processes) // 2):
        words *= 2
    width = words * lanes * _WORD.itemsize
    sharding = NamedSharding(mesh, PartitionSpec("process", "lane"))
    gather = _program(mesh)
    for parts in zip(*(_rounds(one, width, longest) for one in buffers), strict=True):
        sent = np.zeros(width, np.uint8)
        for start, part in parts[own]:
            sent[start : start + len(part)] = part
        rows = sent.view(_WORD).reshape(lanes, 1, words)
        shards = [jax.device_put(*pair) for pair in zip(rows, mesh.devices[own], strict=True)]
        shape = len(processes), lanes * words
        gathered = gather(jax.make_array_from_single_device_arrays(shape, sharding, shards))
        by_device = {shard.device: shard.data for shard in gathered.addressable_shards}
        received = np.hstack(jax.device_get([by_device[one] for one in mesh.devices[own]]))
        for sender, row in enumerate(received.view(np.uint8)):
            for start, part in parts[sender] if sender != own else ():
                part[:] = row[start : start + len(part)]


def _mesh(processes: tuple[int, ...]) -> Mesh:
    by_process: dict[int, list[Any]] = defaultdict(list)
    device: Any
    for device in jax.devices():
        by_process[device.process_index].append(device)
    lanes = min(len(by_process[process]) for process in processes)
    return Mesh(np.array([by_process[one][:lanes] for one in processes]), ("process", "lane"))


def _program(mesh: Mesh) -> jax.stages.Wrapped:
    """Return the collective, as a program that is the same whoever calls it.

    A traced operation would record its caller's stack, and process 0 comes here by another way
    than the others. Their programs would then get different launch IDs, and JAX 0.12.1 would wait
    forever for messages under the wrong one. So the sharding of the result does all the work.
    """
    return jax.jit(_unchanged, out_shardings=NamedSharding(mesh, PartitionSpec(None, "lane")))


def _unchanged(words: jax.Array) -> jax.Array:
    return words


def _rounds(
    buffers: Sequence[np.ndarray], width: int, longest: int
) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Yield, for each round, the parts of the buffers that travel in it, each with its place."""
    left = list(reversed(buffers))
    for _ in range(0, longest, width):
        parts, used = [], 0
        while left and used < width:
            part, rest = np.split(left.pop(), [width - used])
            parts.append((used, part))
            used += len(part)
            left += [rest] * bool(len(rest))
        yield parts
