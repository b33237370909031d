"""Which arrays a restore makes, and in what batches, so that the host holds little at a time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxckpt.devices import transfers
from jaxckpt.devices.layouts import special_memory
from jaxckpt.devices.placement import Place, Target
from jaxckpt.devices.uploads import Uploader
from jaxckpt.sources.base import batches
from jaxckpt.tree.dtypes import DType, on_device
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.regions import Grid, Region, extent, whole
from jaxckpt.tree.wanted import Wanted


class Recipe:
    """All that the arrays of one spec, dtype and target have in common.

    Args:
        spec: The stored array.
        dtype: The dtype that is wanted.
        target: Where the result goes.
        weak: Whether the result is to be weakly typed, unless it is cast.
        models: What the uploaders of one restore share. See `Uploader`.

    Attributes:
        dtype: That of the result, which a device may narrow.
        cast_spec: The stored array's spec, with that dtype.
        narrows: Whether 64-bit floats are rounded only because the device holds none.
        leaves_host: Whether the result lies in other memory than the host's.
        shards: Each distinct region that this process holds, with its devices.
        regions: The same regions, as they are asked of a source.
        host_bytes: What the host holds for one such array, until that is on its devices. A buffer
            that becomes the result as it is does not count.
        uploader: What makes a JAX array of the regions, or None if the result is no JAX array.
    """

    def __init__(
        self, spec: ArraySpec, dtype: DType, target: Target, weak: bool, models: dict[Any, Any]
    ) -> None:
        self.spec = spec
        self.target = target
        self.weak = weak and dtype == spec.dtype
        self.device_format = target if isinstance(target, Format) else None
        placed = target.sharding if isinstance(target, Format) else target
        self.sharding = placed if isinstance(placed, Sharding) else None
        is_for_device = self.sharding is not None or target is Place.UNCOMMITTED

        self.dtype = on_device(dtype) if is_for_device else dtype
        self.cast_spec = spec if self.dtype == spec.dtype else replace(spec, dtype=self.dtype)
        self.narrows = self.dtype.itemsize < dtype.itemsize and dtype.kind in "fc"
        self.leaves_host = is_for_device and not transfers.in_host_memory(self.sharding)

        self.shards: dict[Region, list[Any]] = {whole(spec.shape): [None]}
        if self.sharding is not None:
            self.shards = transfers.local_shards(self.sharding, spec.leaf_shape, spec.shape)
        self.regions = [None if region == whole(spec.shape) else region for region in self.shards]

        bytes_per_element = 0
        if self.dtype != spec.dtype:
            bytes_per_element += spec.dtype.itemsize  # The stored values, until they are cast.
        if self.leaves_host:
            bytes_per_element += self.dtype.itemsize  # The final ones, until they are uploaded.
        elements = sum(math.prod(extent(region)) for region in self.shards)
        self.host_bytes = elements * bytes_per_element

        self.uploader = None
        if is_for_device:
            self.uploader = Uploader(spec.shape, self.dtype, self.sharding, self.shards, models)


class Job(NamedTuple):
    """One array to make. `number` is its position among all the jobs."""

    number: int
    wanted: Wanted
    recipe: Recipe


@dataclass(frozen=True)
class Batch:
    """The jobs that are read together, and those that are too large for that."""

    together: list[Job] = field(default_factory=list)
    in_slabs: list[Job] = field(default_factory=list)


def plan_jobs(wanted: Sequence[Wanted], targets: Sequence[Target]) -> tuple[list[Job], list[int]]:
    """Return the distinct arrays to make, and which of them stands at each leaf.

    A saved tie holds unless the template has two objects there. Code that made two may donate both
    to one jitted call, which fails if they are one array.
    """
    recipe_for = functools.cache(functools.partial(Recipe, models={}))
    # To hash a spec or a sharding takes longer than all the rest, so their ids are tried first.
    recipes: dict[Any, Recipe] = {}
    numbers: dict[Any, int] = {}
    jobs: list[Job] = []
    job_of_leaf = []
    for leaf, target in zip(wanted, targets, strict=True):
        spec = leaf.spec
        weak = spec.weak if spec.kind == "jax" else getattr(leaf.template, "weak_type", False)
        key = id(spec), leaf.dtype, id(target), weak
        recipe = recipes.get(key)
        if recipe is None:
            recipe = recipes[key] = recipe_for(spec, leaf.dtype, target, weak)
        # A saved Python number has a value in place of a number, and the tuple keeps its id apart.
        array = leaf.array if type(leaf.array) is int else (id(leaf.array),)
        number = numbers.setdefault((array, recipe, id(leaf.template)), len(jobs))
        if number == len(jobs):
            jobs.append(Job(number, leaf, recipe))
        job_of_leaf.append(number)
    return jobs, job_of_leaf


def plan_batches(jobs: Sequence[Job], budget: int) -> list[Batch]:
    """Group jobs so that the host holds at most `budget` bytes for one batch."""
    planned = []
    for group in batches(jobs, lambda job: job.recipe.host_bytes, budget):
        batch = Batch()
        for job in group:
            if job.recipe.host_bytes > budget and _fills_device_memory(job.recipe):
                batch.in_slabs.append(job)
            else:
                batch.together.append(job)
        planned.append(batch)
    return planned


def _fills_device_memory(recipe: Recipe) -> bool:
    return recipe.leaves_host and not (recipe.sharding and special_memory(recipe.sharding))


def plan_slabs(recipe: Recipe, budget: int) -> list[Region]:
    """Cut an array into regions that fit the budget: its shards, if each is a run of rows."""
    spec = recipe.spec
    itemsize = spec.dtype.itemsize + recipe.dtype.itemsize  # A slab may be held in both dtypes.
    shard = extent(next(iter(recipe.shards)))
    if shard[1:] == spec.shape[1:] and math.prod(shard) * itemsize <= budget:
        return list(recipe.shards)
    return list(Grid.of_slabs(spec.shape, itemsize, budget))
