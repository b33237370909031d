"""Work on many arrays, as a few device programs with batches of copies between them.

A `Schedule` collects *tasks*, each of which computes one array, and *copies* from some devices to
others. It touches no array: a `Slot` stands for each. A slot's *level* goes up by one with each
copy. All tasks of one level on the same devices become one program, and all copies of one
kind between the same devices become one batch. `Schedule.compile` gives the `Pipeline` that runs
them, which holds no array and can be run again.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt.devices.figures import Figures
from jaxckpt.devices.layouts import one_device
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import Shape

KEPT_PROGRAMS = 64
_STACK_LIMIT = "jax_traceback_in_locations_limit"
_lowering = threading.RLock()

Devices = tuple[Any, ...]
"""Some devices, in the order in which a program has them."""
Findings = dict[Hashable, list[tuple[Any, list[int]]]]
"""By the label of a task, its figures that are not all zero."""


# --- Shardings ---


@functools.lru_cache(maxsize=1024)
def devices_of(sharding: Sharding) -> Devices:
    """Return a sharding's devices, in order."""
    if isinstance(sharding, NamedSharding):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set)


@functools.lru_cache(maxsize=1024)
def tiled(devices: Devices, tiles: Shape = (), copies: int = 1) -> Sharding:
    """Return the sharding that cuts each axis into so many `tiles`, and replicates those.

    The devices are first cut into `copies` runs, each of which gets all tiles.
    """
    if len(devices) == 1:
        return one_device(devices[0])
    names = {axis: f"tiles{axis}" for axis, count in enumerate(tiles) if count > 1}
    grid = np.array(devices).reshape(copies, *(tiles[axis] for axis in names), -1)
    mesh = Mesh(grid, ("copies", *names.values(), "rest"))
    # The spec ends with the last axis that is cut, so it suits an array as well as its bits.
    return NamedSharding(mesh, PartitionSpec(*map(names.get, range(max(names, default=-1) + 1))))


@functools.lru_cache(maxsize=1024)
def on_auto_axes(sharding: Sharding, devices: Devices | None = None) -> Sharding:
    """Return a sharding on a mesh without Explicit axes, and on as many other devices if given."""
    devices = devices or devices_of(sharding)
    if not isinstance(sharding, NamedSharding):
        return tiled(devices)
    mesh = Mesh(np.array(devices).reshape(sharding.mesh.devices.shape), sharding.mesh.axis_names)
    return NamedSharding(mesh, PartitionSpec(*sharding.spec.partitions))


# --- Planning ---


class Slot(NamedTuple):
    """An array that a pipeline will be given, or will make.

    Attributes:
        sharding: None leaves it to the compiler. Such an array must stay inside its program.
        is_shared: Whether it is one array of the whole job, and not this process's own.
        weak: Whether it is weakly typed. Only an input is.
        layout: Its order in memory, if that is special. Only an input's is.
    """

    number: int
    shape: Shape
    dtype: DType
    devices: Devices
    sharding: Any
    is_shared: bool
    level: int = 0
    weak: bool = False
    layout: Any = None


class Copy(NamedTuple):
    """One array on its way to other devices, where it is cut into the same tiles."""

    shape: Shape
    dtype: DType
    source: Sharding
    target: Sharding


Mover = Callable[[Sequence[Copy]], Callable[[list[jax.Array]], Sequence[jax.Array]]]
"""A way to copy. It prepares a batch, and returns the function that copies its arrays."""


class _Task(NamedTuple):
    function: Callable[..., Any]
    arguments: Hashable
    inputs: tuple[int, ...]
    output: int
    sharding: Sharding | None


class Schedule:
    """Collects tasks and copies."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._inputs: list[int] = []
        self._tasks: dict[tuple[int, Devices], list[tuple[_Task, Hashable]]] = defaultdict(list)
        self._copies: dict[tuple[int, Mover, Devices, Devices], list[tuple[Slot, Slot]]]
        self._copies = defaultdict(list)

    def _add(self, *fields: Any) -> Slot:
        self._slots.append(Slot(len(self._slots), *fields))
        return self._slots[-1]

    def input(
        self,
        shape: Shape,
        dtype: DType,
        sharding: Sharding,
        is_shared: bool,
        weak: bool,
        layout: Any,
    ) -> Slot:
        """Add an argument of the pipeline."""
        slot = self._add(shape, dtype, devices_of(sharding), sharding, is_shared, 0, weak, layout)
        self._inputs.append(slot.number)
        return slot

    def compute(
        self,
        function: Callable[..., Any],
        arguments: Hashable,
        inputs: Sequence[Slot],
        shape: Shape,
        dtype: DType,
        label: Hashable = None,
        *,
        sharding: Sharding | None = None,
        apart: bool = False,
    ) -> Slot:
        """Add the task `function(arguments, figures, *inputs)`, on the devices of all its inputs.

        Equal `arguments` must mean the same work, since programs are kept by them. What the
        function adds to `figures` is reported under `label`. With `apart`, the task is not in the
        program that makes its inputs.
        """
        first = inputs[0]
        level = max(slot.level for slot in inputs)
        if apart:
            level += 1
        output = self._add(shape, dtype, first.devices, sharding, first.is_shared, level)
        numbers = tuple(slot.number for slot in inputs)
        task = _Task(function, arguments, numbers, output.number, sharding)
        self._tasks[level, first.devices].append((task, label))
        return output

    def copy(self, slot: Slot, sharding: Sharding, is_shared: bool, mover: Mover) -> Slot:
        """Add a copy to other devices."""
        devices = devices_of(sharding)
        output = self._add(slot.shape, slot.dtype, devices, sharding, is_shared, slot.level + 1)
        self._copies[slot.level, mover, slot.devices, devices].append((slot, output))
        return output

    def compile(self, results: Sequence[Slot]) -> "Pipeline":
        """Return the pipeline that makes some slots from the inputs."""
        outputs = [slot.number for slot in results]
        exported = set(outputs)
        for pairs in self._copies.values():
            exported.update(source.number for source, _ in pairs)
        for (level, _), tasks in self._tasks.items():
            inputs = (number for task, _ in tasks for number in task.inputs)
            exported.update(number for number in inputs if self._slots[number].level < level)

        by_level = defaultdict(list)
        for (level, devices), tasks in self._tasks.items():
            by_level[level].append(self._program_step(devices, tasks, exported))
        for (level, mover, _, _), pairs in self._copies.items():
            by_level[level].append(_copy_step(mover, pairs))
        steps = [step for level in sorted(by_level) for step in by_level[level]]
        return Pipeline(self._inputs, _with_last_uses(steps, outputs), outputs)

    def _program_step(
        self, devices: Devices, labelled: Sequence[tuple[_Task, Hashable]], exported: set[int]
    ) -> "_Step":
        tasks = [task for task, _ in labelled]
        made = [task.output for task in tasks]
        used = dict.fromkeys(number for task in tasks for number in task.inputs)
        inputs = sorted(used.keys() - set(made))
        outputs = [number for number in made if number in exported]
        if not any(device.process_index == jax.process_index() for device in devices):
            slots = [self._slots[number] for number in outputs]
            return _Step(functools.partial(_absent, slots), inputs, outputs)

        # The slots are numbered anew, so that equal work finds its program in any schedule.
        own = {number: position for position, number in enumerate((*inputs, *made))}
        program = _program(
            devices,
            tuple(self._slots[number]._replace(number=0, level=0) for number in inputs),
            tuple(
                task._replace(inputs=tuple(own[n] for n in task.inputs), output=own[task.output])
                for task in tasks
            ),
            tuple(own[number] for number in outputs),
        )
        names = [(labelled[task][1], name, length) for task, name, length in program.figures]
        return _Step(program.executable, inputs, outputs, names)


def _absent(slots: Sequence[Slot], _arrays: list[jax.Array]) -> list[jax.Array]:
    """Return the results of a program that only other processes run."""
    return [
        jax.make_array_from_single_device_arrays(slot.shape, slot.sharding, [], dtype=slot.dtype)
        for slot in slots
    ]


def _copy_step(mover: Mover, pairs: Sequence[tuple[Slot, Slot]]) -> "_Step":
    copies = [Copy(old.shape, old.dtype, old.sharding, new.sharding) for old, new in pairs]
    return _Step(mover(copies), [old.number for old, _ in pairs], [new.number for _, new in pairs])


def _with_last_uses(steps: Sequence["_Step"], results: Sequence[int]) -> list["_Step"]:
    needed_later = set(results)
    marked = []
    for step in reversed(steps):
        marked.append(step._replace(last_uses=list(set(step.inputs) - needed_later)))
        needed_later.update(step.inputs)
    return marked[::-1]


# --- Compiling ---


class _Program(NamedTuple):
    """A compiled program. If it has `figures`, one more result holds those, one after another.

    Attributes:
        figures: For each, the position of its task, its name and its length.
    """

    executable: Callable[[list[jax.Array]], Sequence[jax.Array]]
    figures: list[tuple[int, Any, int]]


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _program(
    devices: Devices, inputs: tuple[Slot, ...], tasks: tuple[_Task, ...], outputs: tuple[int, ...]
) -> _Program:
    names = []

    def transfer(arrays: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        values = list(arrays)
        figures = Figures()
        for position, task in enumerate(tasks):
            figures.task = position
            value = task.function(task.arguments, figures, *(values[one] for one in task.inputs))
            if task.sharding is not None and len(devices) > 1:
                value = jax.lax.with_sharding_constraint(value, on_auto_axes(task.sharding))
            values.append(value)
        names.extend(figures.names())
        return [values[one] for one in outputs], figures.vectors()

    shardings = [tasks[one - len(inputs)].sharding for one in outputs]
    # With Explicit axes, each reshape would need a rule for its sharding. So the program is
    # compiled for the same shards on Auto axes, and as an executable it takes either.
    abstract = [_abstract(slot) for slot in inputs]
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        jitted = jax.jit(transfer, out_shardings=(shardings, tiled(devices)), keep_unused=True)
        executable = compiled_alike(jitted, abstract)
    return _Program(functools.partial(_flat_results, executable), names)


def compiled_alike(jitted: Any, *abstract: Any) -> Any:
    """Compile a function to a program that is the same on every process, whoever has asked for it.

    A program usually records the stacks under which its operations were traced. Where those differ,
    JAX 0.12 gives its collectives different launch IDs, and they wait for each other forever.
    """
    if jax.process_count() == 1:
        return jitted.lower(*abstract).compile()
    with _lowering:
        # JAX has no public way to set this for one thread. Others lose only debugging information.
        limit = getattr(jax.config, _STACK_LIMIT)
        jax.config.update(_STACK_LIMIT, 0)
        try:
            lowered = jitted.lower(*abstract)
        finally:
            jax.config.update(_STACK_LIMIT, limit)
    return lowered.compile()


def _flat_results(executable: Any, arrays: list[jax.Array]) -> list[jax.Array]:
    results, figures = executable(arrays)
    return results + figures


def _abstract(slot: Slot) -> jax.ShapeDtypeStruct:
    place: Any = on_auto_axes(slot.sharding)
    if slot.layout is not None:
        place = Format(slot.layout, place)
    return jax.ShapeDtypeStruct(slot.shape, slot.dtype, sharding=place, weak_type=slot.weak)


# --- Running ---


class _Step(NamedTuple):
    """A program, or a batch of copies.

    Attributes:
        figures: For each figure in the step's last result, its task's label, its name and length.
        last_uses: The inputs that no later step needs.
    """

    run: Callable[[list[jax.Array]], Sequence[jax.Array]]
    inputs: list[int]
    outputs: list[int]
    figures: Sequence[tuple[Hashable, Any, int]] = ()
    last_uses: Sequence[int] = ()


@dataclass(frozen=True)
class Pipeline:
    """Compiled steps, and the numbers of the slots that they begin and end with."""

    inputs: Sequence[int]
    steps: Sequence[_Step]
    outputs: Sequence[int]

    def run(self, arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Findings]:
        """Start every step. Then wait for the programs that have figures, and for no others."""
        values = dict(zip(self.inputs, arrays, strict=True))
        pending = []
        for step in self.steps:
            results = step.run([values[number] for number in step.inputs])
            values.update(zip(step.outputs, results, strict=False))
            if step.figures:
                pending.append((step, results[-1].addressable_data(0)))
            for number in step.last_uses:
                del values[number]
        findings: Findings = defaultdict(list)
        for step, on_device in pending:
            figures = jax.device_get(on_device).tolist()
            start = 0
            for label, name, length in step.figures if any(figures) else ():
                figure = figures[start : start + length]
                start += length
                if any(figure):
                    findings[label].append((name, figure))
        return [values[number] for number in self.outputs], findings
