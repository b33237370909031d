"""What a device program finds out about the values that it handles, since it cannot raise.

A *figure* is a few numbers, such as whether any value of an array has overflowed. All figures of a
program come to the host as one short vector. To add up an array's shards takes a collective, and
one for each array would take longer than the rest of the program. So each shard is counted where it
lies, and the counts of all arrays that lie alike are added up together.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxckpt.tree.outline import Shape


class Tiling(NamedTuple):
    """How an array is cut into shards. The default is right for any array, but may be slow.

    Attributes:
        counts: The number of shards along each of its first axes.
        sharding: Its sharding, on Auto axes.
    """

    counts: Shape = ()
    sharding: NamedSharding | None = None

    @property
    def kind(self) -> Hashable:
        """What is equal for two arrays whose shards lie on the same devices, in order."""
        if self.sharding is None:
            return None
        return self.sharding.mesh, tuple(filter(None, self.sharding.spec.partitions))


UNKNOWN = Tiling()


def tiling_of(sharding: Sharding, shape: Shape) -> Tiling:
    """Return the tiling of an array."""
    if not isinstance(sharding, NamedSharding) or sharding.is_fully_replicated or 0 in shape:
        return UNKNOWN
    lengths = zip(shape, sharding.shard_shape(shape), strict=True)
    counts = tuple(length // tile_length for length, tile_length in lengths)
    return Tiling(counts, sharding)


def any_by_shard(are_set: jax.Array, tiling: Tiling = UNKNOWN) -> jax.Array:
    """Return the figure that is not zero if any of some booleans is true."""
    opened, within = _opened(are_set, tiling)
    return opened.any(within).astype(np.uint32)[..., np.newaxis]


def count_by_shard(are_set: jax.Array, tiling: Tiling = UNKNOWN) -> jax.Array:
    """Return the figure that counts true values, or a fixed share of them if 32 bits cannot."""
    opened, within = _opened(are_set, tiling)
    share = math.ceil(are_set.size / 2**31)
    if share <= 1:
        return opened.sum(within, np.uint32)[..., np.newaxis]
    return (opened.sum(within, np.uint64) // share).astype(np.uint32)[..., np.newaxis]


def _opened(array: jax.Array, tiling: Tiling) -> tuple[jax.Array, list[int]]:
    """Return an array with an axis for each cut into shards, and the axes within one shard."""
    shape: list[int] = []
    within: list[int] = []
    for axis, length in enumerate(array.shape):
        count = tiling.counts[axis] if axis < len(tiling.counts) else 1
        if count > 1:
            shape.append(count)
        if count > 1 or not within:
            within.append(len(shape))
            shape.append(1)
        shape[-1] *= length // count  # One long axis is reduced faster than several.
    return array.reshape(shape), within


class Figures:
    """The figures of one program, while it is traced.

    Attributes:
        task: The position of the task to which new figures belong.
    """

    def __init__(self) -> None:
        self.task = 0
        self._groups: dict[Hashable, list[tuple[int, Any, jax.Array]]] = defaultdict(list)

    def add(self, name: Any, by_shard: jax.Array, tiling: Tiling = UNKNOWN) -> None:
        """Add a figure. Its last axis has its numbers, and any others go through the shards."""
        self._groups[tiling.kind, by_shard.shape[:-1]].append((self.task, name, by_shard))

    def names(self) -> list[tuple[int, Any, int]]:
        """Return for each figure in `vectors` its task, its name and its length."""
        figures = (figure for group in self._groups.values() for figure in group)
        return [(task, name, by_shard.shape[-1]) for task, name, by_shard in figures]

    def vectors(self) -> list[jax.Array]:
        """Return one vector of all figures, or none if there are no figures."""
        totals = []
        for group in self._groups.values():
            joined = jnp.concatenate([by_shard for _, _, by_shard in group], axis=-1)
            totals.append(joined.sum(range(joined.ndim - 1), np.uint32))
        return [jnp.concatenate(totals)] if totals else []
