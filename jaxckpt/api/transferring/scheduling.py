"""Decide on which devices each array of a transfer is made, and how it gets to its target."""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxckpt.api.transferring import recipes
from jaxckpt.api.transferring.recipes import Recipe
from jaxckpt.devices import bits, layouts
from jaxckpt.devices.figures import tiling_of
from jaxckpt.devices.pipeline import Pipeline, Schedule, Slot, devices_of, on_auto_axes, tiled
from jaxckpt.devices.placement import Place, Target
from jaxckpt.hosts import routes
from jaxckpt.sources.compared import Comparison
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import Shape


class Input(NamedTuple):
    """An array that the devices work on.

    Attributes:
        name: What all processes call it.
        number: Its number in the tree, or with `of_template` in the template.
        is_committed: If not, it is this process's own, and goes wherever the other inputs are.
        layout: Its order in memory, if that is special.
        needs_preparing: Whether `prepared` must first make a plain JAX array of it.
    """

    name: str
    number: int
    of_template: bool
    shape: Shape
    dtype: DType
    weak: bool
    sharding: Sharding
    is_committed: bool
    layout: Any
    needs_preparing: bool


class Job(NamedTuple):
    """An array that the devices make.

    Attributes:
        name: What all processes call its target.
        inputs: The positions of its inputs, and `filler` that of the template's array if it grows.
        sharding: Where it is made: at its target, or where one last step takes it from.
    """

    name: str
    recipe: Recipe
    inputs: tuple[int, ...]
    sharding: Sharding
    is_committed: bool
    filler: int | None = None
    filler_dtype: DType | None = None


class ComparisonJob(NamedTuple):
    """A comparison that the devices make, with a recipe for each of its arrays."""

    comparison: Comparison
    recipes: tuple[Recipe, ...]
    inputs: tuple[int, ...]


def default_device() -> jax.Device:
    """Return the device on which JAX puts an uncommitted array."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def plain_sharding(target: Target) -> Sharding:
    """Return the sharding that a program gives an array on its way to a target."""
    if isinstance(target, Place):
        return layouts.one_device(default_device())
    return _plain(target.sharding if isinstance(target, Format) else target)


@functools.lru_cache(maxsize=1024)
def _plain(sharding: Sharding) -> Sharding:
    if not isinstance(sharding, NamedSharding):
        is_plain = sharding.num_devices == 1 and not layouts.special_memory(sharding)
        return sharding if is_plain else tiled(devices_of(sharding))
    if layouts.special_memory(sharding) or sharding.spec.reduced or sharding.spec.unreduced:
        return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec.partitions))
    return sharding


def compile_jobs(
    inputs: Sequence[Input],
    jobs: Sequence[Job],
    comparisons: Sequence[ComparisonJob],
    held_here: Container[str],
) -> Pipeline:
    """Return the pipeline that makes each job's array. A job's figures are under its position.

    `held_here` names the inputs and targets that belong to the whole job, though they lie wholly on
    this process.
    """

    def is_shared(one: Input | Job) -> bool:
        return not one.sharding.is_fully_addressable or one.name in held_here

    schedule = Schedule()
    slots = [
        schedule.input(one.shape, one.dtype, one.sharding, is_shared(one), one.weak, one.layout)
        for one in inputs
    ]

    @functools.cache
    def as_bits(position: int) -> Slot:
        # Left without its sharding, an input might be resharded while it still is a float.
        slot = slots[position]
        form = (bits.bits_shape(slot.shape, slot.dtype), bits.bits_dtype(slot.dtype))
        return schedule.compute(recipes.bits_of, None, [slot], *form, sharding=slot.sharding)

    def together(positions: Sequence[int]) -> list[Slot]:
        """Bring some inputs to the devices of one of them: a shared one, or a committed one."""
        first = max(positions, key=lambda one: (slots[one].is_shared, inputs[one].is_committed))
        return [_beside(schedule, slots[first], as_bits(position)) for position in positions]

    results = []
    for position, job in enumerate(jobs):
        recipe = job.recipe
        first = slots[job.inputs[0]]
        result = None
        if 0 in recipe.shape:
            form = (recipe.shape, recipe.dtype)
            result = routes.empty(schedule, first, *form, job.sharding, is_shared(job))
        elif recipe.changes_nothing_of(first.shape, first.dtype):
            result = routes.send_as_it_is(schedule, first, job.sharding, is_shared(job))
        if result is None:
            filler = None if job.filler is None else as_bits(job.filler)
            result = _made(schedule, job, position, together(job.inputs), filler, is_shared(job))
        results.append(result)
    for comparison, own_recipes, positions in comparisons:
        dtype = comparison.dtype
        schedule.compute(recipes.compare, own_recipes, together(positions), (), dtype, comparison)
    return schedule.compile(results)


def _made(
    schedule: Schedule,
    job: Job,
    label: int,
    inputs: Sequence[Slot],
    filler: Slot | None,
    is_shared: bool,
) -> Slot:
    recipe = job.recipe
    dtype = recipe.dtype
    shape = bits.bits_shape(recipe.shape, dtype)
    tilings = tuple(tiling_of(on_auto_axes(slot.sharding), slot.shape) for slot in inputs)
    made = schedule.compute(
        recipes.make, (recipe, tilings), inputs, shape, bits.bits_dtype(dtype), label
    )
    if filler is None:
        is_rounded = dtype == jnp.bfloat16 and dtype not in recipe.inputs and recipe.via is None
        values = routes.Values(dtype, has_usual_nans=is_rounded)
        return routes.send(schedule, made, job.sharding, is_shared, values)
    made = routes.send(schedule, made, job.sharding, is_shared)
    both = [made, _beside(schedule, made, filler)]
    arguments = (recipe, job.filler_dtype)
    filled = schedule.compute(recipes.fill, arguments, both, shape, made.dtype)
    values = routes.Values(dtype, has_usual_nans=False)
    return routes.send(schedule, filled, job.sharding, is_shared, values)


def _beside(schedule: Schedule, other: Slot, slot: Slot) -> Slot:
    """Plan to bring some bits to the devices of another array, unless it is there."""
    if 0 in slot.shape:
        everywhere = tiled(other.devices)
        return routes.empty(schedule, slot, slot.shape, slot.dtype, everywhere, other.is_shared)
    if (slot.devices, slot.is_shared) == (other.devices, other.is_shared):
        return slot
    return routes.send(schedule, slot, routes.beside(other, slot), other.is_shared)
