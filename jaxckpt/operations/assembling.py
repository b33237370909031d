"""Read arrays from a source and put each where it belongs, as `assembly_plan.py` has decided."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import transfers
from jaxckpt.devices.large_shards import ShardInParts
from jaxckpt.devices.placement import Place, Target
from jaxckpt.errors import warn
from jaxckpt.operations.assembly_plan import Job, Recipe, plan_batches, plan_jobs, plan_slabs
from jaxckpt.sources.base import Source
from jaxckpt.sources.transformed import CastView
from jaxckpt.text import count, printable
from jaxckpt.tree.dtypes import native
from jaxckpt.tree.outline import Node, Outline
from jaxckpt.tree.paths import label
from jaxckpt.tree.regions import extent, overlap, relative
from jaxckpt.tree.wanted import Wanted

_Values = deque[np.ndarray]
"""The values of some jobs' regions, in order. Each builder takes its own, which frees them."""


def assemble(source: Source, wanted: Sequence[Wanted], targets: Sequence[Target]) -> list[Any]:
    """Return each wanted array at its target."""
    jobs, job_of_leaf = plan_jobs(wanted, targets)
    warn_of_narrowing([job.wanted for job in jobs if job.recipe.narrows])
    by_job = _in_final_dtypes(source, jobs)
    # One batch is on its way to the devices while the next is read, so each has half the budget.
    budget = transfers.HOST_BUDGET // 2
    results: list[Any] = [None] * len(jobs)
    in_flight: list[Any] = []
    for batch in plan_batches(jobs, budget):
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


def _in_final_dtypes(source: Source, jobs: list[Job]) -> Source:
    """Return a source that has each job's array under the job's number, in its final dtype."""
    numbers = range(len(jobs))
    specs = tuple(job.recipe.cast_spec for job in jobs)
    outline = Outline(Node("list", numbers, list(numbers)), specs)
    return CastView(source, [job.wanted for job in jobs], outline)


def _on_host(job: Job, values: np.ndarray) -> Any:
    if job.recipe.spec.prng is not None:
        return transfers.with_type(values, job.recipe.spec, False, None)
    if job.recipe.target is Place.PYTHON_SCALAR:
        return values.astype(native(values.dtype)).item()
    if job.recipe.target is Place.NUMPY_SCALAR:
        return values[()]
    # Read-only values are the source's own memory, and the user must get an array to write to.
    return values if values.flags.writeable else values.copy()


def _built(job: Job, values: _Values) -> Any:
    uploader = job.recipe.uploader
    if uploader is None:
        return _on_host(job, values.popleft())
    return _finished(job.recipe, uploader.put([values.popleft() for _ in job.recipe.regions]))


def _in_slabs(job: Job, by_job: Source, budget: int) -> jax.Array:
    """Fill an array's shards on their devices, from slabs of the array that fit the budget."""
    recipe = job.recipe
    in_flight: list[ShardInParts] = []
    shards = {
        region: [ShardInParts(extent(region), recipe.dtype, device) for device in devices]
        for region, devices in recipe.shards.items()
    }
    for slab in plan_slabs(recipe, budget):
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


def _finished(recipe: Recipe, array: jax.Array) -> jax.Array:
    """Give an array its type, and its order in the device's memory."""
    if recipe.weak or recipe.spec.prng:
        array = transfers.with_type(array, recipe.spec, recipe.weak, recipe.sharding)
    if recipe.device_format is not None and array.sharding.addressable_devices:
        return jax.device_put(array, recipe.device_format)
    return array


def warn_of_narrowing(arrays: list[Wanted]) -> None:
    """Warn, once for all of them, of 64-bit floats that a device will hold in 32."""
    if arrays:
        warn(
            f"x64 is off, so {count(len(arrays), 'leaf', 'leaves')} of {arrays[0].dtype.name}, "
            f"such as {printable(label(arrays[0].path))}, will be rounded on the way to the "
            "device. To keep every bit, turn on jax_enable_x64, or keep them as NumPy arrays."
        )
