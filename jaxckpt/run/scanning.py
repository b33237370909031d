"""`Run.scan`: take compiled steps in chunks, and come back to Python between them to save.

`compiled_steps.py` makes the program. This file checks the state, gives the loop arrays that it may
donate, and chooses the length of each chunk.
"""

import dataclasses
import time
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.donation import buffers_of
from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.meeting import meet
from jaxckpt.run.compiled_steps import (
    CompiledSteps,
    LastProgram,
    StepFn,
    is_carried,
    metric_name,
    place_of,
)
from jaxckpt.run.first_state import abstract_paths, on_all_hosts
from jaxckpt.run.live_state import Leaves, paths_of, with_leaves
from jaxckpt.run.schedule import Timetable
from jaxckpt.runtime import context
from jaxckpt.text import printable, some
from jaxckpt.tree.dtypes import on_device
from jaxckpt.tree.float_casts import cast_in_range
from jaxckpt.tree.leaf_matching import NUMBERS, kind_of
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath, format_path, label

CHUNK_SECONDS = 5.0
"""How long a chunk is meant to last at most. SIGTERM is noticed only between two."""
_SHORTEST_SECONDS = 0.05
"""The least that a chunk aims for, so that a timed save which has to wait costs little."""
_GROWTH = 8
"""A chunk is at most this many times the longest before it, since early steps may be cheaper."""
_MOST_STEPS = 2**31


@dataclasses.dataclass(frozen=True)
class Scan:
    """What one call of `Run.scan` needs of its run, and of its arguments.

    Attributes:
        resume: `Run.resume`, with every argument but the template.
        save: `Run.save`.
        make_resumed_durable: Does for a call with no step left what the last save would have done.
        ranked_by: The metric of `keep_best`.
        may_be_missing: The paths that `allow_missing` names.
        donate: Whether the caller has given up the arrays of the first state.
        last_program: What the run's call before this one has compiled.
    """

    resume: Callable[[Any], tuple[Any, int]]
    save: Callable[..., bool]
    make_resumed_durable: Callable[[], None]
    timetable: Timetable
    ranked_by: str | None
    may_be_missing: Container[KeyPath]
    donate: bool
    last_program: LastProgram

    def run(self, step_fn: StepFn, like: Any, steps: int) -> tuple[Any, Any]:
        """Resume, take the steps that remain, and return the last state and their metrics."""
        if steps > _MOST_STEPS:
            raise UnsupportedError(
                f"A compiled loop counts its steps in an int32, so it cannot take {steps:,}. Let "
                "each call of step_fn take several, in a jax.lax.scan of its own."
            )
        like, weak = _as_template(like)
        state, start = self.resume(like)

        with on_all_hosts("compile"):
            first = paths_of(state)
            _require_traceable(first)
            _require_values(first.leaves, start)
            program = CompiledSteps(step_fn, first, weak)
            scalars = _scalar_metrics(program.metrics, self.ranked_by)
            if start < steps:
                program.compile(self.last_program)
        arrays = program.carry(first.leaves)
        if start >= steps:
            self.make_resumed_durable()
            return with_leaves(first, program.leaves(list(arrays.values()))), program.stacked([])

        # From here on only `carry` has the arrays, so one that is ours is freed once it is copied.
        state = with_leaves(first, program.leaves([_shape_of(one) for one in arrays.values()]))
        del first
        carry = self._donatable(arrays, program.constants, start)
        state = with_leaves(paths_of(state), program.leaves(carry))

        pace = Pace()
        chunks = []
        with context.progress("Training", steps, "items") as advance:
            advance(start)
            step = start
            while step < steps:
                length = self._agree_on_length(pace, step, min(steps - step, program.capacity))
                started = time.monotonic()
                carry, buffers = program.take(carry, step, length)
                # This comes before the wait, so that Ctrl-C leaves no NNX object a donated array.
                state = with_leaves(paths_of(state), program.leaves(carry))
                jax.block_until_ready((carry, buffers))
                rows = program.rows(buffers, length)
                del buffers
                pace.note(length, time.monotonic() - started)
                step += length
                chunks.append(rows)
                metrics = {name: rows[number][-1] for name, number in scalars.items()}
                self.save(step - 1, state, metrics=metrics, force=step == steps)
                advance(length)
        return state, program.stacked(chunks)

    def _agree_on_length(self, pace: "Pace", step: int, most: int) -> int:
        """Return the length of the chunk that begins at a step. It goes by process 0's clock."""
        due = self.timetable.next_counted(step)
        if due is not None:
            most = min(most, due + 1 - step)
        with context.Call(meet("scan")):
            return context.meeting().on_first(
                lambda: min(most, pace.steps_within(self.timetable.seconds_left()))
            )

    def _donatable(self, arrays: Leaves, constants: list[Any], start: int) -> list[jax.Array]:
        """Empty `arrays` into a carry, with a copy of each that has another owner."""
        taken = buffers_of(array for array in constants if isinstance(array, jax.Array))
        carry = []
        for path in list(arrays):
            array = arrays.pop(path)
            is_restored = start > 0 and path not in self.may_be_missing
            buffers = buffers_of([array])
            if (is_restored or self.donate) and taken.isdisjoint(buffers):
                taken |= buffers
            else:
                array = jax.device_put(array, place_of(array), may_alias=False)
            carry.append(array)
        return carry


class Pace:
    """Estimates from the last chunk how many steps fit into some time."""

    def __init__(self) -> None:
        self._longest = 0
        self._steps_per_second = 0.0

    def note(self, length: int, seconds: float) -> None:
        """Take note of a chunk that has ended."""
        self._longest = max(self._longest, length)
        self._steps_per_second = length / max(seconds, 1e-6)

    def steps_within(self, seconds_to_save: float) -> int:
        """Return the length of a chunk that ends when a timed save is due, or else in good time."""
        seconds = min(CHUNK_SECONDS, max(seconds_to_save, _SHORTEST_SECONDS))
        return max(1, min(int(seconds * self._steps_per_second), _GROWTH * self._longest))


def _as_template(like: Any) -> tuple[Any, Leaves]:
    """Return a template that fits what the loop saves, and its weakly typed leaves."""
    template = paths_of(like)
    _require_traceable(template)
    narrowed = {}
    for path, leaf in template.leaves.items():
        is_numpy = isinstance(leaf, np.ndarray | np.generic) and is_carried(leaf)
        if is_numpy and on_device(leaf.dtype) != leaf.dtype:
            narrowed[path] = cast_in_range(np.asarray(leaf), on_device(leaf.dtype), path)
    weak = {
        path: leaf if type(leaf) in NUMBERS else leaf.dtype
        for path, leaf in template.leaves.items()
        if type(leaf) in NUMBERS or getattr(leaf, "weak_type", False)
    }
    if narrowed:
        like = with_leaves(template, narrowed)
    return like, weak


def _require_traceable(state: Paths) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in state.leaves.values()):
        raise UnsupportedError(
            "The state is being traced, as it is under jit or vmap, and a run saves from Python. "
            "Call run.scan outside them, and put jax.vmap inside step_fn."
        )
    kinds = {path: "PerProcess" for path, node in state.nodes.items() if node.kind == "per_process"}
    for path, leaf in state.leaves.items():
        if type(leaf) in (Stateful, Opaque):
            kinds[path] = type(leaf).__name__
        elif isinstance(leaf, jax.Ref):
            kinds[path] = "Ref"
    if kinds:
        names = [f"{printable(label(path))} ({kind})" for path, kind in kinds.items()]
        raise UnsupportedError(
            f"A compiled loop carries only plain arrays and numbers, and the state has "
            f"{some(names)}. Put arrays in their place, such as a PRNG key or a position in the "
            "data. Or keep them, and use run.loop.",
            leaves=tuple(map(format_path, kinds)),
        )


def _require_values(leaves: Leaves, start: int) -> None:
    paths = abstract_paths(leaves)
    if paths:
        reason = "the run is new" if start == 0 else f"step {start - 1} has none either"
        raise UnsupportedError(
            f"The template has no values for {printable(some(list(map(label, paths))))}, and "
            f"{reason}. Pass the function that makes the first state as init=.",
            leaves=tuple(map(format_path, paths)),
        )


def _scalar_metrics(metrics: Any, ranked_by: str | None) -> dict[str, int]:
    """Return the name of each metric that goes to the history, with its place among the leaves."""
    scalars = {}
    for number, (path, metric) in enumerate(jax.tree.leaves_with_path(metrics)):
        name = metric_name(path)
        kinds = (jnp.floating, jnp.integer, jnp.bool_)
        if metric.shape == () and any(jnp.issubdtype(metric.dtype, kind) for kind in kinds):
            if name in scalars:
                raise UnsupportedError(f"Two metrics have the name {printable(name)}. Rename one.")
            scalars[name] = number
        elif name == ranked_by:
            raise UnsupportedError(
                f"keep_best ranks by {name!r}, which is {kind_of(metric)}, and must be one real "
                "number. Reduce it with jnp.mean, and return the whole under another name."
            )
    return scalars


def _shape_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
