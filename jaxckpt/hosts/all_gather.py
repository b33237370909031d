"""Give each of some processes the bytes of all the others, through the devices' own network.

The bytes travel in rounds, as a matrix of words with one row for each process. A row is split among
"lanes", which are the devices of that process, so that all their links are used.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ROUND = 128 << 20
"""The bytes that one collective gives each process, spread over its devices."""
_LEAST_WORDS = 1 << 10
WORD = np.dtype(np.uint32)
"""Bytes travel as integers, since a collective on floats may change the bits of a NaN."""


def all_gather(processes: Sequence[int], buffers: Sequence[Sequence[np.ndarray]]) -> None:
    """Fill each process's buffers of bytes from that process. All of them must make this call.

    A collective has no time limit, so they must know that all are coming.

    Args:
        processes: The processes that take part.
        buffers: For each of them, flat arrays of bytes. This process's own are sent, and the rest
            are filled.
    """
    mesh = process_mesh(tuple(processes))
    own_row = processes.index(jax.process_index())
    lanes = mesh.devices.shape[1]
    longest = max(sum(map(len, of_process)) for of_process in buffers)
    # Each width is compiled anew, so only powers of two are used.
    words = _LEAST_WORDS
    while words * lanes * WORD.itemsize < min(longest, _ROUND // len(processes) // 2):
        words *= 2
    width = words * lanes * WORD.itemsize
    shape = len(processes), lanes * words
    sharding = NamedSharding(mesh, PartitionSpec("process", "lane"))
    gather = _program(mesh)
    devices = mesh.devices[own_row]
    for parts in zip(
        *(in_rounds(of_process, width, longest) for of_process in buffers), strict=True
    ):
        sent = np.zeros(width, np.uint8)
        for start, part in parts[own_row]:
            sent[start : start + len(part)] = part
        by_lane = sent.view(WORD).reshape(lanes, 1, words)
        shards = [
            jax.device_put(lane, device) for lane, device in zip(by_lane, devices, strict=True)
        ]
        gathered = gather(jax.make_array_from_single_device_arrays(shape, sharding, shards))
        by_device = {shard.device: shard.data for shard in gathered.addressable_shards}
        received = np.hstack(jax.device_get([by_device[device] for device in devices]))
        for sender, row in enumerate(received.view(np.uint8)):
            if sender != own_row:
                for start, part in parts[sender]:
                    part[:] = row[start : start + len(part)]


def process_mesh(processes: tuple[int, ...]) -> Mesh:
    """Return a mesh with a row for each process, and as many lanes as all of them have devices."""
    by_process: dict[int, list[Any]] = defaultdict(list)
    device: Any
    for device in jax.devices():
        by_process[device.process_index].append(device)
    lanes = min(len(by_process[process]) for process in processes)
    rows = [by_process[process][:lanes] for process in processes]
    return Mesh(np.array(rows), ("process", "lane"))


def _program(mesh: Mesh) -> jax.stages.Wrapped:
    """Return the collective, as a program that is the same whoever calls it.

    A traced operation would record its caller's stack, and process 0 comes here by another way
    than the others. Their programs would then get different launch IDs, and JAX 0.12.1 would wait
    forever for messages under the wrong one. So the sharding of the result does all the work.
    """
    return jax.jit(unchanged, out_shardings=NamedSharding(mesh, PartitionSpec(None, "lane")))


def unchanged(words: jax.Array) -> jax.Array:
    """Return an array. Under `jit`, only its sharding changes."""
    return words


def in_rounds(
    buffers: Sequence[np.ndarray], width: int, longest: int
) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Yield, for each round, the parts of the buffers that travel in it, each with its place."""
    left = list(reversed(buffers))
    for _ in range(0, longest, width):
        parts = []
        used = 0
        while left and used < width:
            part, rest = np.split(left.pop(), [width - used])
            parts.append((used, part))
            used += len(part)
            if len(rest):
                left.append(rest)
        yield parts
