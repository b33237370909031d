"""Divide the arrays of a fit between the devices and the host. Nothing here moves data.

The host gets only what begins or ends there: an array that is made of NumPy arrays alone, and one
whose target is NumPy or Python. Those go the way of a restore.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt.api import resizing
from jaxckpt.api.to_device import to_host
from jaxckpt.api.transferring import scheduling
from jaxckpt.api.transferring.arguments import Arguments
from jaxckpt.api.transferring.fitting import Answers, Builder, Fitted, HeldSource
from jaxckpt.api.transferring.recipes import Recipe
from jaxckpt.api.transferring.scheduling import ComparisonJob, Input, Job
from jaxckpt.devices import bits, transfers
from jaxckpt.devices.layouts import processes_of
from jaxckpt.devices.pipeline import Pipeline
from jaxckpt.devices.placement import Place, Target, special_format
from jaxckpt.errors import UnsupportedError
from jaxckpt.mapping import on_devices
from jaxckpt.mapping.planning import Built, MappingPlan
from jaxckpt.sources.compared import ComparedSource, Comparison, with_vias
from jaxckpt.text import printable
from jaxckpt.tree.describe import is_array
from jaxckpt.tree.dtypes import EXTENSION, DType, native, on_device
from jaxckpt.tree.outline import ArraySpec, Outline, extent
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import Unread
from jaxckpt.tree.wanted import Wanted

_ON_HOST = (Place.NUMPY, Place.NUMPY_SCALAR, Place.PYTHON_SCALAR)


class Leaf(NamedTuple):
    """An array of the result.

    Attributes:
        wanted: What is wanted, with no array as its template. `template` is the number of that.
        job: The position of the job that makes it, or None if the host does.
        weak: Whether the devices' result is to be weakly typed.
        is_ready: Whether the job's array is the leaf as it is.
    """

    wanted: Wanted
    template: int | None
    target: Target
    job: int | None
    weak: bool = False
    is_ready: bool = False


@dataclasses.dataclass
class Plan:
    """All that a transfer needs beside its arguments. It holds none of their arrays.

    Attributes:
        outline: The specs of the tree's arrays.
        mapping: The plan of the mapping, without its tree.
        on_host: The numbers of the arrays that the host reads.
        fetched: For each of those that lies partly elsewhere, the job that brings it here.
        can_be_kept: False if the plan holds a function or an object of the user's.
        spans_processes: Whether the processes must work together.
        fingerprint: What must be the same on all of them.
        held_elsewhere: The names of the inputs and targets that lie wholly on one other process.
        compiled: The pipeline, by the names of what lies wholly on any one process.
    """

    outline: Outline
    mapping: MappingPlan | None
    builder: Builder
    numbers: bytes | None
    renames: Answers
    places: Answers
    warnings: Sequence[str]
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    inputs: list[Input] = dataclasses.field(default_factory=list)
    jobs: list[Job] = dataclasses.field(default_factory=list)
    comparisons: list[ComparisonJob] = dataclasses.field(default_factory=list)
    narrowed: list[Wanted] = dataclasses.field(default_factory=list)
    on_host: set[int] = dataclasses.field(default_factory=set)
    fetched: dict[int, int] = dataclasses.field(default_factory=dict)
    can_be_kept: bool = True
    spans_processes: bool = False
    fingerprint: bytes = b""
    held_elsewhere: list[str] = dataclasses.field(default_factory=list)
    compiled: dict[frozenset[str], Pipeline] = dataclasses.field(default_factory=dict)

    def suits(self, arguments: Arguments) -> bool:
        """Tell whether it holds for a call that has its key."""
        if self.numbers is not None and self.numbers != arguments.numbers():
            return False
        is_renamed_alike = self.renames.are_those_of(arguments.changes.rename)
        return is_renamed_alike and self.places.are_those_of(arguments.to)


def plan_transfer(arguments: Arguments, fitted: Fitted) -> Plan:
    """Return the plan for a fit."""
    planner = _Planner(arguments, fitted)
    leaves = {}
    # Processes may have filled a dict in different orders, and must plan the same programs.
    for position in sorted(
        range(len(fitted.wanted)), key=lambda one: repr(fitted.wanted[one].path)
    ):
        leaves[position] = planner.add_leaf(fitted.wanted[position], fitted.targets[position])
    planner.plan.leaves = [leaves[position] for position in range(len(leaves))]
    planner.add_comparisons()
    planner.note_processes()
    plan = planner.plan
    if plan.mapping is not None and plan.can_be_kept:
        plan.mapping = with_vias(plan.mapping, lambda _: None)
    return plan


def prepared(array: Any) -> jax.Array:
    """Return an array of any kind as a JAX array of numbers, in its devices' usual memory."""
    if isinstance(array, Unread):
        array = to_host(array)
    if isinstance(array, np.ndarray | np.generic):
        with jax.enable_x64(True):
            # A copy, since a device may read it after the caller has changed it.
            array = jax.device_put(np.array(array, native(array.dtype)))
    if isinstance(array, jax.Ref):
        array = array[...]
    if not isinstance(array.dtype, np.dtype):
        array = transfers.key_data(array)
    sharding = scheduling.plain_sharding(array.sharding)
    if sharding != array.sharding:
        array = jax.device_put(array, sharding)
    if array.dtype.isbuiltin == EXTENSION and jax.dtypes.itemsize_bits(array.dtype) < 8:
        # In JAX 0.10, a program that was compiled ahead refuses such an array for its layout.
        array = _to_bits(array)
    return array


_to_bits = jax.jit(bits.to_bits)


class _Planner:
    """Fills a plan."""

    def __init__(self, arguments: Arguments, fitted: Fitted) -> None:
        self._arguments = arguments
        self._wanted = fitted.wanted
        self._source = fitted.source.source
        self._arrays = arguments.tree.arrays
        self._template_arrays = [] if arguments.template is None else arguments.template.arrays
        self._template_numbers = {id(one): n for n, one in enumerate(self._template_arrays)}
        self._paths = Outline(arguments.tree.root, ()).array_paths()
        self._inputs: dict[tuple[bool, int], int] = {}
        self._jobs: dict[Hashable, int] = {}
        self._traced: dict[Hashable, on_devices.TracedVia] = {}
        self._job_paths: list[KeyPath] = []
        self._mapping = None
        kept_mapping = None
        if fitted.source.mapped is not None:
            self._mapping = ComparedSource.plan_of(fitted.source.mapped)
            rootless = dataclasses.replace(self._mapping, root=0)
            kept_mapping = with_vias(rootless, on_devices.for_numpy)
        self.plan = Plan(
            fitted.outline,
            kept_mapping,
            fitted.builder,
            fitted.numbers,
            fitted.renames,
            fitted.places,
            fitted.source.fit.warnings,
        )

    # Leaves.

    def add_leaf(self, leaf: Wanted, target: Target) -> Leaf:
        """Plan one array of the result."""
        template = self._template_numbers.get(id(leaf.template))
        bare = leaf._replace(template=None) if template is not None else leaf
        if template is None and is_array(leaf.template):
            # A mutable NNX Variable gives a new array each time that it is asked for one.
            self.plan.can_be_kept = False
            template = len(self._template_arrays)
            self._template_arrays.append(leaf.template)
            self._template_numbers[id(leaf.template)] = template
        stored = self._source.stored_arrays(leaf.array) if type(leaf.array) is int else []
        filler = leaf.filler if leaf.grows else None
        is_deleted = isinstance(filler, jax.Array) and filler.is_deleted()
        is_on_devices = _is_on_devices(filler) or self._any_on_devices(stored)
        if target in _ON_HOST or not is_on_devices or is_deleted:
            resizing.refuse_values_out_of_reach([leaf], [target])
            if type(leaf.array) is int:
                self._leave_to_host(leaf.array)
            return Leaf(bare, template, target, None)

        assert type(leaf.array) is int
        dtype = on_device(leaf.dtype)
        spec = leaf.spec
        weak = leaf.is_weak and dtype == spec.dtype
        sharding = scheduling.plain_sharding(target)
        # As in a restore, a tie holds unless the template has two objects there.
        identity = (leaf.array, spec, leaf.dtype, target, id(leaf.template))
        if identity not in self._jobs:
            recipe, inputs = self._recipe(leaf.array, leaf.path, leaf.dtype, dtype)
            recipe = recipe._replace(corner=extent(leaf.corner), shape=leaf.result_spec.shape)
            is_committed = target is not Place.UNCOMMITTED
            job = Job(f"result {leaf.path!r}", recipe, inputs, sharding, is_committed)
            if filler is not None and template is not None:
                position = self._input(template, f"template {leaf.path!r}")
                # A PRNG key has the dtype of its data here.
                own_dtype = filler.dtype if isinstance(filler.dtype, np.dtype) else dtype
                job = job._replace(filler=position, filler_dtype=native(own_dtype))
            self._jobs[identity] = self._add_job(job, leaf.path)
            if dtype.itemsize < leaf.dtype.itemsize and leaf.dtype.kind in "fc":
                self.plan.narrowed.append(bare)
        is_ready = target == sharding and not weak and spec.prng is None
        return Leaf(bare, template, target, self._jobs[identity], weak, is_ready)

    def _add_job(self, job: Job, path: KeyPath) -> int:
        self.plan.jobs.append(job)
        self._job_paths.append(path)
        return len(self.plan.jobs) - 1

    def _any_on_devices(self, stored: Sequence[int]) -> bool:
        return any(_is_on_devices(self._arrays[number]) for number in stored)

    def _leave_to_host(self, array: int) -> None:
        """Let the host read an array's inputs. The devices first fetch any from other processes."""
        built = self._built(array)
        if built is not None and built.via is not None:
            self.plan.can_be_kept = False
        for number in self._source.stored_arrays(array):
            stored = self._arrays[number]
            is_here = not _is_on_devices(stored) or transfers.is_whole_here(stored.sharding)
            if not is_here and number not in self.plan.on_host:
                path = self._paths[number]
                dtype = self.plan.outline.arrays[number].dtype
                recipe, inputs = self._recipe(number, path, dtype, dtype)
                sharding = scheduling.plain_sharding(Place.UNCOMMITTED)
                job = Job(f"fetched {path!r}", recipe, inputs, sharding, is_committed=False)
                self.plan.fetched[number] = self._add_job(job, path)
            self.plan.on_host.add(number)

    # Recipes and their inputs.

    def _built(self, array: int) -> Built | None:
        if self._mapping is None or array < len(self._arrays):
            return None
        return self._mapping.built[array - len(self._arrays)]

    def _recipe(
        self, array: int, path: KeyPath, asked: DType, dtype: DType
    ) -> tuple[Recipe, tuple[int, ...]]:
        """Return how an array is made in a dtype, and the positions of its inputs."""
        numbers = self._source.stored_arrays(array)
        dtypes = tuple(native(self.plan.outline.arrays[number].dtype) for number in numbers)
        built = self._built(array)
        spec = self.plan.outline.arrays[array] if built is None else built.spec
        stored = native(spec.dtype)
        via = None
        if built is not None:
            if built.via is not None:
                wide = on_devices.widened(stored, native(asked))
                form = (id(built.via), spec.shape, wide)
                if form not in self._traced:
                    self._traced[form] = on_devices.checked_trace(built.via, spec.shape, wide, path)
                via = self._traced[form]
            counter = itertools.count()
            arrays = tuple(tuple(next(counter) for _ in stack) for stack in built.arrays)
            built = built._replace(spec=ArraySpec(spec.shape, stored), arrays=arrays, via=None)
        shape = spec.shape
        recipe = Recipe(built, dtypes, stored, via, native(asked), native(dtype), shape, shape)
        return recipe, tuple(map(self._input, numbers))

    def _input(self, number: int, name_in_template: str | None = None) -> int:
        """Return the position of an array of the tree, or of the template, among the inputs."""
        of_template = name_in_template is not None
        if (of_template, number) not in self._inputs:
            given = (self._template_arrays if of_template else self._arrays)[number]
            array = prepared(given)
            special = special_format(array)
            self._inputs[of_template, number] = len(self.plan.inputs)
            self.plan.inputs.append(
                Input(
                    name_in_template or f"tree {self._paths[number]!r}",
                    number,
                    of_template,
                    array.shape,
                    array.dtype,
                    array.weak_type,
                    array.sharding,
                    array.committed,
                    None if special is None else special.layout,
                    needs_preparing=array is not given,
                )
            )
        return self._inputs[of_template, number]

    # What must agree on the way back.

    def add_comparisons(self) -> None:
        """Plan each comparison that a save through the mapping would make."""
        if self._mapping is None or not (self._mapping.ties or self._mapping.repeats):
            return
        asked: dict[Comparison, list[int]] = {}
        nothing = HeldSource(self.plan.outline, {})
        source = ComparedSource(nothing, self._mapping, lambda one: asked.setdefault(one, []))
        source.check_ties(self._wanted, self._arguments.changes)
        paths = {leaf.array: leaf.path for leaf in self._wanted if type(leaf.array) is int}
        for comparison in asked:
            arrays, dtype = comparison
            stored = [number for one in arrays for number in self._source.stored_arrays(one)]
            if not self._any_on_devices(stored):
                for array in arrays:
                    self._leave_to_host(array)
                continue
            made = [self._recipe(one, paths.get(arrays[0], ()), dtype, dtype) for one in arrays]
            inputs = tuple(position for _, positions in made for position in positions)
            recipes = tuple(recipe for recipe, _ in made)
            self.plan.comparisons.append(ComparisonJob(comparison, recipes, inputs))

    # Many hosts.

    def note_processes(self) -> None:
        """Note whether the processes must meet, and what they then tell each other."""
        plan = self.plan
        ends: list[Input | Job] = [*plan.inputs, *plan.jobs]
        if all(end.sharding.is_fully_addressable for end in ends):
            return
        groups: list[list[Input | Job]] = [
            [plan.inputs[position] for position in one.inputs] for one in plan.comparisons
        ]
        for job in plan.jobs:
            positions = job.inputs if job.filler is None else (*job.inputs, job.filler)
            groups.append([job, *(plan.inputs[position] for position in positions)])
        plan.spans_processes = any(len(_processes(group)) > 1 for group in groups)
        if not plan.spans_processes:
            self._refuse_what_nobody_sends()
        plan.held_elsewhere = [end.name for end in ends if _is_on_one_other(end.sharding)]
        # The arrays in a `PerProcess` may differ, and no other process has a part in them.
        shared = self._arguments.tree.shared
        forms = [
            (
                job.name,
                job.recipe.shape,
                job.recipe.dtype,
                [plan.inputs[n].shape for n in job.inputs],
            )
            for job in plan.jobs
            if all(plan.inputs[n].number < shared for n in job.inputs)
            and not job.name.startswith("fetched")
        ]
        plan.fingerprint = hashlib.sha256(repr(forms).encode()).digest()

    def _refuse_what_nobody_sends(self) -> None:
        """Refuse to wait for a process that sees only its own devices, and so does not come."""
        for job, path in zip(self.plan.jobs, self._job_paths, strict=True):
            inputs = [self.plan.inputs[position] for position in job.inputs]
            if not job.is_committed and any(_is_on_one_other(one.sharding) for one in inputs):
                raise UnsupportedError(
                    f"{printable(label(path))} lies wholly on another process, which cannot know "
                    "that this one wants it. Name the devices that are to get it, with to=mesh.",
                    leaves=(format_path(path),),
                )


def _is_on_devices(array: Any) -> bool:
    return isinstance(array, jax.Array | jax.Ref)


def _processes(ends: Sequence[Input | Job]) -> set[int]:
    return {process for end in ends if end.is_committed for process in processes_of(end.sharding)}


def _is_on_one_other(sharding: Sharding) -> bool:
    return not sharding.addressable_devices and len(processes_of(sharding)) == 1
