"""The training job of `benchmarks.goodput`, and what an unbroken run of it gives.

Each step adds a number that depends on its batch to every weight. The sum of a batch is exact, and
an addition is rounded alike everywhere, so NumPy alone can tell the right bits after any step.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import grain
import jax
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec

HOSTS = 4
LEAVES = 16
_COLUMNS = 1024
_BATCH = 32
_LEARNING_RATE = np.float32(2**-24)

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Workload:
    """The bytes of the state that each process holds, and how long a step takes."""

    share: int
    step_seconds: float

    @property
    def nbytes(self) -> int:
        return HOSTS * self.share

    @property
    def shard_shape(self) -> tuple[int, int]:
        return self.share // (LEAVES * _COLUMNS * 4), _COLUMNS


class Job:
    """One process's part of the job. Making it compiles the step and runs a first collective."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.rank = jax.process_index()
        # Orbax's p2p manager needs an axis of replicas. There is one, so no byte is held twice.
        self.mesh = Mesh(np.array(jax.devices()).reshape(1, HOSTS), ("replica", "data"))
        self.sharding = NamedSharding(self.mesh, PartitionSpec("data"))
        rows, columns = workload.shard_shape
        leaf = jax.ShapeDtypeStruct((HOSTS * rows, columns), np.float32, sharding=self.sharding)
        self.template = {f"w{number:02}": leaf for number in range(LEAVES)}
        shard = grain.sharding.ShardOptions(self.rank, HOSTS)
        self.batches = iter(
            grain.experimental.ElasticIterator(
                _examples(),
                global_batch_size=_BATCH,
                shard_options=shard,
                read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
            )
        )
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        self._sum = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=everywhere)
        update = jax.jit(_updated, donate_argnums=0)
        self._update = update.lower(self.template, np.float32(0)).compile()
        self._sum_over_hosts(0, 0)

    def first_weights(self) -> Weights:
        return {
            name: jax.make_array_from_process_local_data(
                self.sharding, _first_shard(self.workload, number, self.rank)
            )
            for number, name in enumerate(self.template)
        }

    def next_batch(self, wants_to_stop: bool = False) -> int | None:
        """Wait for every process, and return the sum of their batches, or None if one stops."""
        total, stopping = self._sum_over_hosts(next(self.batches).sum(), int(wants_to_stop))
        return None if stopping else int(total)

    def step(self, weights: Weights, total: int) -> Weights:
        """Rewrite every weight in place, and sleep while an accelerator would still be at work."""
        end = time.monotonic() + self.workload.step_seconds
        weights = jax.block_until_ready(self._update(weights, _change(total)))
        time.sleep(max(0.0, end - time.monotonic()))
        return weights

    def _sum_over_hosts(self, *numbers: int) -> np.ndarray:
        row = np.array([numbers], np.int32)
        return np.asarray(self._sum(jax.make_array_from_process_local_data(self.sharding, row)))


def own_shards(weights: Weights) -> list[np.ndarray]:
    """Return views of this process's share."""
    return [np.asarray(weights[name].addressable_data(0)) for name in sorted(weights)]


def digests(weights: Weights) -> list[str]:
    return [xxhash.xxh3_128_hexdigest(shard) for shard in own_shards(weights)]


def check(workload: Workload, steps: int, found: Iterable[list[str]]) -> None:
    """Stop unless the `digests` of each process are those of an unbroken run of so many steps."""
    examples = _examples()
    totals = [
        sum(examples[index] for index in range(step * _BATCH, (step + 1) * _BATCH))
        for step in range(steps)
    ]
    for rank, of_process in zip(range(HOSTS), found, strict=True):
        for number, digest in zip(range(LEAVES), of_process, strict=True):
            shard = _first_shard(workload, number, rank)
            for total in totals:
                shard += _change(total)
            if xxhash.xxh3_128_hexdigest(shard) != digest:
                raise AssertionError(
                    f"After {steps} steps, process {rank} has other bits in leaf {number} than an "
                    "unbroken run has."
                )


def _examples() -> grain.MapDataset:
    return grain.MapDataset.range(-10_000, 10_000).shuffle(seed=0).repeat()


def _first_shard(workload: Workload, leaf: int, rank: int) -> np.ndarray:
    return np.random.default_rng([leaf, rank]).standard_normal(workload.shard_shape, np.float32)


def _change(total: int) -> np.float32:
    return np.float32(total) * _LEARNING_RATE


def _updated(weights: Weights, change: jax.Array) -> Weights:
    return {name: leaf + change for name, leaf in weights.items()}
