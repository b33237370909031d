"""Read the arrays that a restore wants from a source, and put each where it belongs.

`assemble` first plans, with no I/O, which arrays to make and in what batches, so that the host
holds little at a time. Then it reads one batch while the one before travels to the devices.
"""

import functools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Sharding

from jaxckpt.devices import transfers
from jaxckpt.devices.layouts import special_memory
from jaxckpt.devices.placement import Place, Target
from jaxckpt.devices.transfers import ShardInParts
from jaxckpt.devices.uploads import Uploader
from jaxckpt.errors import warn
from jaxckpt.sources.base import Source, batches
from jaxckpt.sources.resized import ResizedView
from jaxckpt.sources.views import CastView
from jaxckpt.text import count, printable
from jaxckpt.tree.dtypes import DType, native, on_device
from jaxckpt.tree.outline import (
    ArraySpec,
    Grid,
    Node,
    Outline,
    Region,
    extent,
    overlap,
    relative,
    whole,
)
from jaxckpt.tree.paths import label
from jaxckpt.tree.wanted import Wanted

_Values = deque[np.ndarray]
"""The values of some jobs' regions, in order. Each builder takes its own, which frees them."""


def assemble(source: Source, wanted: Sequence[Wanted], targets: Sequence[Target]) -> list[Any]:
    """Return each wanted array at its target."""
    jobs, job_of_leaf = _plan_jobs(wanted, targets)
    warn_of_narrowing([job.wanted for job in jobs if job.recipe.narrows])
    by_job = _in_final_forms(source, jobs)
    # One batch is on its way to the devices while the next is read, so each has half the budget.
    budget = transfers.HOST_BUDGET // 2
    results: list[Any] = [None] * len(jobs)
    in_flight: list[Any] = []
    for batch in _plan_batches(jobs, budget):
        requests = [(job.number, region) for job in batch.together for region in job.recipe.regions]
        values = deque(by_job.read(requests))
        jax.block_until_ready(in_flight)
        with transfers.moving_bytes():
            for job in batch.together:
                results[job.number] = _built(job, values)
            for job in batch.in_slabs:
                results[job.number] = _in_slabs(job, by_job, budget)
        in_flight = [results[job.number] for job in batch.together if job.recipe.leaves_host]
    jax.block_until_ready(in_flight)
    return [results[number] for number in job_of_leaf]


def warn_of_narrowing(arrays: list[Wanted]) -> None:
    """Warn, once for all of them, of 64-bit floats that a device will hold in 32."""
    if arrays:
        warn(
            f"x64 is off, so {count(len(arrays), 'leaf', 'leaves')} of {arrays[0].dtype.name}, "
            f"such as {printable(label(arrays[0].path))}, will be rounded on the way to the "
            "device. To keep every bit, turn on jax_enable_x64, or keep them as NumPy arrays."
        )


# --- Planning ---


class _Recipe:
    """All that the arrays of one spec, dtype and target have in common.

    Args:
        spec: The stored array, with the shape of the result if that is resized.
        dtype: The dtype that is wanted.
        target: Where the result goes.
        weak: Whether the result is to be weakly typed, unless it is cast.
        models: What the uploaders of one restore share. See `Uploader`.

    Attributes:
        dtype: That of the result, which a device may narrow.
        cast_spec: `spec`, with that dtype.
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


class _Job(NamedTuple):
    """One array to make. `number` is its position among all the jobs."""

    number: int
    wanted: Wanted
    recipe: _Recipe


@dataclass(frozen=True)
class _Batch:
    """The jobs that are read together, and those that are too large for that."""

    together: list[_Job] = field(default_factory=list)
    in_slabs: list[_Job] = field(default_factory=list)


def _plan_jobs(wanted: Sequence[Wanted], targets: Sequence[Target]) -> tuple[list[_Job], list[int]]:
    """Return the distinct arrays to make, and which of them stands at each leaf.

    A saved tie holds unless the template has two objects there. Code that made two may donate both
    to one jitted call, which fails if they are one array.
    """
    recipe_for = functools.cache(functools.partial(_Recipe, models={}))
    # To hash a spec or a sharding takes longer than all the rest, so their ids are tried first.
    recipes: dict[Any, _Recipe] = {}
    numbers: dict[Any, int] = {}
    jobs: list[_Job] = []
    job_of_leaf = []
    for leaf, target in zip(wanted, targets, strict=True):
        spec = leaf.spec
        weak = leaf.is_weak
        key = id(spec), leaf.dtype, id(target), weak, leaf.resized
        recipe = recipes.get(key)
        if recipe is None:
            recipe = recipes[key] = recipe_for(leaf.result_spec, leaf.dtype, target, weak)
        # A saved Python number has a value in place of a number, and the tuple keeps its id apart.
        array = leaf.array if type(leaf.array) is int else (id(leaf.array),)
        identity = (array, recipe, id(leaf.template), id(leaf.first_value))
        number = numbers.setdefault(identity, len(jobs))
        if number == len(jobs):
            jobs.append(_Job(number, leaf, recipe))
        job_of_leaf.append(number)
    return jobs, job_of_leaf


def _plan_batches(jobs: Sequence[_Job], budget: int) -> list[_Batch]:
    """Group jobs so that the host holds at most `budget` bytes for one batch."""
    planned = []
    for group in batches(jobs, lambda job: job.recipe.host_bytes, budget):
        batch = _Batch()
        for job in group:
            if job.recipe.host_bytes > budget and _fills_device_memory(job.recipe):
                batch.in_slabs.append(job)
            else:
                batch.together.append(job)
        planned.append(batch)
    return planned


def _fills_device_memory(recipe: _Recipe) -> bool:
    return recipe.leaves_host and not (recipe.sharding and special_memory(recipe.sharding))


def _plan_slabs(recipe: _Recipe, budget: int) -> list[Region]:
    """Cut an array into regions that fit the budget: its shards, if each is a run of rows."""
    spec = recipe.spec
    itemsize = spec.dtype.itemsize + recipe.dtype.itemsize  # A slab may be held in both dtypes.
    shard = extent(next(iter(recipe.shards)))
    if shard[1:] == spec.shape[1:] and math.prod(shard) * itemsize <= budget:
        return list(recipe.shards)
    return list(Grid.of_slabs(spec.shape, itemsize, budget))


# --- Making the arrays ---


def _in_final_forms(source: Source, jobs: list[_Job]) -> Source:
    """Return a source with each job's array under its number, in its final dtype and shape."""
    numbers = range(len(jobs))
    root = Node("list", numbers, list(numbers))
    wanted = [job.wanted for job in jobs]
    final = Outline(root, tuple(job.recipe.cast_spec for job in jobs))
    if all(leaf.resized is None for leaf in wanted):
        return CastView(source, wanted, final)
    before = Outline(root, tuple(map(_before_resizing, jobs)))
    return ResizedView(CastView(source, wanted, before), wanted, final)


def _before_resizing(job: _Job) -> ArraySpec:
    """Return the spec of a job's array once it is cast, and while it still has its saved shape."""
    saved = job.wanted.spec
    if job.wanted.resized is None:
        return job.recipe.cast_spec
    if saved.dtype.kind in "SU":  # Texts are never cast. The copy into the result widens them.
        return saved
    return replace(job.recipe.cast_spec, shape=saved.shape)


def _on_host(job: _Job, values: np.ndarray) -> Any:
    if job.recipe.spec.prng is not None:
        return transfers.with_type(values, job.recipe.spec, False, None)
    if job.recipe.target is Place.PYTHON_SCALAR:
        return values.astype(native(values.dtype)).item()
    if job.recipe.target is Place.NUMPY_SCALAR:
        return values[()]
    # Read-only values are the source's own memory, and the user must get an array to write to.
    return values if values.flags.writeable else values.copy()


def _built(job: _Job, values: _Values) -> Any:
    uploader = job.recipe.uploader
    if uploader is None:
        return _on_host(job, values.popleft())
    return _finished(job.recipe, uploader.put([values.popleft() for _ in job.recipe.regions]))


def _in_slabs(job: _Job, by_job: Source, budget: int) -> jax.Array:
    """Fill an array's shards on their devices, from slabs of the array that fit the budget."""
    recipe = job.recipe
    in_flight: list[ShardInParts] = []
    shards = {
        region: [ShardInParts(extent(region), recipe.dtype, device) for device in devices]
        for region, devices in recipe.shards.items()
    }
    for slab in _plan_slabs(recipe, budget):
        parts = {}
        for region in shards:
            part = overlap(slab, region)
            if part is not None:
                parts[region] = part
        pieces = by_job.read([(job.number, part) for part in parts.values()])
        while in_flight:
            in_flight.pop().wait()
        for (region, part), values in zip(parts.items(), pieces, strict=True):
            for shard in shards[region]:
                shard.put(relative(part, region), values)
                in_flight.append(shard)
    arrays = [shard.finish() for replicas in shards.values() for shard in replicas]
    if recipe.sharding is not None:
        shape = recipe.spec.shape
        arrays = [jax.make_array_from_single_device_arrays(shape, recipe.sharding, arrays)]
    return _finished(recipe, arrays.pop()).block_until_ready()


def _finished(recipe: _Recipe, array: jax.Array) -> jax.Array:
    """Give an array its type, and its order in the device's memory."""
    if recipe.weak or recipe.spec.prng:
        array = transfers.with_type(array, recipe.spec, recipe.weak, recipe.sharding)
    if recipe.device_format is not None and array.sharding.addressable_devices:
        return jax.device_put(array, recipe.device_format)
    return array
