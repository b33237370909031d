"""Compile the `step_fn` of `Run.scan` into one program that takes any number of steps.

`step_fn` is traced into a jaxpr, which is checked, and then becomes the body of a `fori_loop` whose
start and length are arguments. Each step writes its metrics into one row of a buffer. The state's
arrays and numbers are the loop's "carry". Its other leaves, such as functions, stay as they are.

The body is what `lax.scan` would compile, so that the two give the same bits. Arrays that `step_fn`
closes over are arguments, and no constants. A weakly typed leaf is weak at every step.
"""

import contextlib
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxckpt.devices.placement import special_format
from jaxckpt.errors import UnsupportedError
from jaxckpt.run.live_state import Leaves, paths_of
from jaxckpt.text import printable, text_table
from jaxckpt.tree.describe import is_array
from jaxckpt.tree.dtypes import is_numeric
from jaxckpt.tree.leaf_matching import NUMBERS, kind_of
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.rebuild import rebuild_like

StepFn = Callable[[Any, jax.Array], tuple[Any, Any]]

BUFFER_BYTES = 16 * 2**20
"""What the metrics of one chunk may take on the devices, unless those of one step are larger."""
_MOST_ROWS = 2**14
"""Each chunk clears and fetches whole buffers, so they stay short even for a few scalars."""
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_TRACED = "In a compiled loop, the state and the step have no values while step_fn runs."


def is_carried(leaf: Any) -> bool:
    """Tell whether a leaf of the state goes through the compiled loop."""
    if isinstance(leaf, np.ndarray | np.generic):
        return is_numeric(leaf.dtype)
    return type(leaf) in NUMBERS or is_array(leaf)


def place_of(leaf: Any) -> Any:
    """Return the sharding of an array that is committed to one, with any special memory layout."""
    if isinstance(leaf, jax.Array) and leaf.committed:
        return special_format(leaf) or leaf.sharding
    return None


class LastProgram:
    """The loop that a run has compiled last, for a script that calls `scan` once for each epoch.

    Programs are compared by their code, and not by `step_fn`. So the values that it closes over are
    never stale, and a lambda that is made anew is not compiled anew.
    """

    def __init__(self) -> None:
        self._key: Any = None
        self._compiled: Any = None

    def compile(self, lowered: jax.stages.Lowered, shardings: list[Any]) -> Any:
        """Return the executable of a program whose arguments have some shardings."""
        code = lowered.as_text()
        # The code names no devices, and does not tell one Python callback from another.
        devices = (shardings, jax.sharding.get_mesh(), jax.default_device.value)
        key = (hashlib.sha256(code.encode()).digest(), lowered.in_tree, lowered.in_avals, devices)
        if key != self._key or "callback" in code:
            self._compiled = lowered.compile()
            self._key = key
        return self._compiled


class CompiledSteps:
    """The program for one call of `Run.scan`. It holds no array of the state.

    Args:
        state: The state before the first step.
        weak: The weakly typed leaves of the template: a Python number itself, else a dtype. A saved
            leaf has the type that a step gave it, so the state of a resumed run does not tell them.

    Attributes:
        capacity: The most steps that one chunk can take.
        constants: The arrays that `step_fn` closes over.
        metrics: The pytree of one step's metrics, with a `ShapeDtypeStruct` for each.
    """

    def __init__(self, step_fn: StepFn, state: Paths, weak: Leaves) -> None:
        self._slots = _slots(state)
        first_paths = {slot: path for path, slot in reversed(self._slots.items())}
        self._paths = [first_paths[slot] for slot in range(len(first_paths))]
        self._inputs = [_input_type(state.leaves[path], weak.get(path)) for path in self._paths]
        self._trace(step_fn, state)
        if self._promote_numbers(weak):
            self._trace(step_fn, state)
        self._require_same_types()
        row_bytes = sum(map(_nbytes, jax.tree.leaves(self.metrics)))
        self.capacity = max(1, min(_MOST_ROWS, BUFFER_BYTES // max(1, row_bytes)))

    # --- Tracing ---

    def _trace(self, step_fn: StepFn, state: Paths) -> None:
        def one_step(carry: list[jax.Array], step: jax.Array) -> tuple[list[Any], Any]:
            before = _traced_copy(state, self.leaves(carry))
            structure: Any = jax.tree.structure(before)  # `step_fn` may change `before` in place.
            after, metrics = _call_traced(step_fn, before, step)
            leaves = paths_of(after).leaves
            _require_same_structure(state.leaves, leaves, self._slots)
            if structure != jax.tree.structure(after):
                raise _changed([((), "a class or static data differs")])
            _require_arrays(metrics)
            return [leaves[path] for path in self._paths], metrics

        step = jax.ShapeDtypeStruct((), np.int32)
        traced, shapes = jax.make_jaxpr(one_step, return_shape=True)(self._inputs, step)
        self._jaxpr = traced.jaxpr
        self._outputs, self.metrics = shapes
        self.constants = list(traced.consts)

    def _promote_numbers(self, weak: Leaves) -> bool:
        """Give each Python number the dtype that a step makes of it. Return whether any changed."""
        has_changed = False
        for slot, path in enumerate(self._paths):
            given = self._inputs[slot]
            output = self._outputs[slot]
            if type(weak.get(path)) in NUMBERS and given.dtype != output.dtype:
                dtype = jnp.result_type(weak[path], output)
                self._inputs[slot] = given.update(dtype=dtype, weak_type=False)
                has_changed = True
        return has_changed

    def _require_same_types(self) -> None:
        changes = [
            (path, f"{kind_of(given)} becomes {kind_of(output)}")
            for path, given, output in zip(self._paths, self._inputs, self._outputs, strict=True)
            if (given.shape, given.dtype) != (output.shape, output.dtype)
        ]
        if changes:
            raise _changed(changes)

    def compile(self, last: LastProgram) -> None:
        """Compile the loop, unless `last` has it. An array that has a place of its own keeps it."""
        metrics = jax.tree.leaves(self.metrics)
        loop = functools.partial(_take_steps, self._jaxpr, metrics, self.capacity)
        shardings = [special_format(given) or given.sharding for given in self._inputs]
        jitted = jax.jit(loop, donate_argnums=0, out_shardings=(shardings, None))
        lowered = jitted.lower(self._inputs, self.constants, np.int32(0), np.int32(0))
        places = shardings + [getattr(constant, "sharding", None) for constant in self.constants]
        self._compiled = last.compile(lowered, places)
        self._shardings, constant_shardings, _, _ = self._compiled.input_shardings[0]
        self.constants = list(map(_moved, self.constants, constant_shardings))

    # --- Between the state and the carry ---

    def carry(self, leaves: Leaves) -> dict[KeyPath, jax.Array]:
        """Return the carried leaves of a state as JAX arrays, each under its first path."""
        carry = {}
        for path, given in zip(self._paths, self._inputs, strict=True):
            leaf = leaves[path]
            if not isinstance(leaf, jax.Array):
                # The CPU backend may adopt a NumPy array's memory, so it gets a copy.
                leaf = jax.device_put(np.array(leaf, given.dtype))
            carry[path] = leaf
        return carry

    def leaves(self, carry: Sequence[Any]) -> Leaves:
        """Return the values of a carry by path. A shared Variable has its value at each."""
        return {path: carry[slot] for path, slot in self._slots.items()}

    # --- Running ---

    def take(self, carry: list[Any], start: int, length: int) -> tuple[list[Any], list[jax.Array]]:
        """Start some steps, and return the next carry and the buffers. `carry` is donated."""
        # Where an array has no place of its own, the compiler has chosen one.
        carry = list(map(_moved, carry, self._shardings))
        return self._compiled(carry, self.constants, np.int32(start), np.int32(length))

    def rows(self, buffers: list[jax.Array], length: int) -> list[np.ndarray]:
        """Fetch the metrics of a chunk. The copies keep no buffer alive."""
        return [_on_host(buffer)[:length].copy() for buffer in buffers]

    def stacked(self, chunks: Sequence[Sequence[np.ndarray]]) -> Any:
        """Return the pytree of the metrics, from the rows of each chunk."""
        leaves = []
        for number, shape in enumerate(jax.tree.leaves(self.metrics)):
            row = _row_type(shape)
            empty = np.empty((0, *row.shape), row.dtype)
            rows: Any = np.concatenate([empty, *(chunk[number] for chunk in chunks)])
            if _is_key(shape):
                rows = jax.random.wrap_key_data(rows, dtype=shape.dtype)
            leaves.append(rows)
        return jax.tree.unflatten(jax.tree.structure(self.metrics), leaves)


def _take_steps(
    jaxpr: Any,
    metrics: list[jax.ShapeDtypeStruct],
    capacity: int,
    carry: list[jax.Array],
    constants: list[Any],
    start: jax.Array,
    length: jax.Array,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The program: take `length` steps from `start` on, and fill as many rows of the buffers."""

    def body(row: jax.Array, state: Any) -> Any:
        carry, buffers = state
        outputs = jax.core.eval_jaxpr(jaxpr, constants, *carry, start + row)
        filled = [
            jax.lax.dynamic_update_index_in_dim(buffer, _as_row(value), row, 0)
            for buffer, value in zip(buffers, outputs[len(carry) :], strict=True)
        ]
        return outputs[: len(carry)], filled

    buffers = [_zero_rows(_row_type(metric), capacity) for metric in metrics]
    return jax.lax.fori_loop(np.int32(0), length, body, (carry, buffers))


def _slots(state: Paths) -> dict[KeyPath, int]:
    """Number the carried leaves. The paths of one NNX Variable share a number."""
    numbers: dict[Hashable, int] = {}
    return {
        path: numbers.setdefault(state.slot(path) or path, len(numbers))
        for path, leaf in state.leaves.items()
        if is_carried(leaf)
    }


def _input_type(leaf: Any, weak: Any) -> jax.ShapeDtypeStruct:
    """Return what a leaf is traced as. `weak` is what the template says of it, if it is weak."""
    sharding = place_of(leaf)
    if type(weak) in NUMBERS:
        typed = jax.typeof(weak)
        return jax.ShapeDtypeStruct((), typed.dtype, sharding=sharding, weak_type=typed.weak_type)
    typed = jax.typeof(leaf)
    dtype = typed.dtype if weak is None else weak
    return jax.ShapeDtypeStruct(typed.shape, dtype, sharding=sharding, weak_type=weak is not None)


def _traced_copy(state: Paths, tracers: Leaves) -> Any:
    copy = rebuild_like(state.root, list((state.leaves | tracers).values()))
    if state.has_owners:
        # NNX lets a module change only under the trace that has made it.
        return sys.modules["flax.nnx"].clone(copy)
    return copy


def _call_traced(step_fn: StepFn, state: Any, step: jax.Array) -> tuple[Any, Any]:
    try:
        return step_fn(state, step)
    except _NEEDS_VALUES as error:
        raise UnsupportedError(
            f"step_fn cannot be traced: {printable(str(error).splitlines()[0])}\n{_TRACED} Branch "
            "with jax.lax.cond, and index data that is a JAX array. Or use run.loop, whose steps "
            "are plain Python."
        ) from error
    except TypeError as error:
        if "Tracer" in str(error):  # Python itself has refused one, as a dict's key for example.
            error.add_note(_TRACED)
        raise


def _require_same_structure(before: Leaves, after: Leaves, slots: Mapping[KeyPath, int]) -> None:
    changes = [(path, "is new") for path in after if path not in before]
    first_paths: dict[int, KeyPath] = {}
    for path, leaf in before.items():
        if path not in after:
            changes.append((path, "is gone"))
        elif path not in slots:
            if after[path] is not leaf and (is_carried(after[path]) or after[path] != leaf):
                changes.append((path, "is no array, and changes"))
        elif not is_carried(after[path]):
            changes.append((path, f"{kind_of(leaf)} becomes {kind_of(after[path])}"))
        else:
            first = first_paths.setdefault(slots[path], path)
            if after[path] is not after[first]:
                changes.append((path, f"is no longer the same Variable as {label(first)}"))
    if changes:
        raise _changed(changes)


def _changed(changes: list[tuple[KeyPath, str]]) -> UnsupportedError:
    rows = [(label(path), text) for path, text in changes]
    return UnsupportedError(
        f"step_fn returns another kind of state than it gets\n{text_table(rows, 20)}\n"
        "A compiled loop keeps its structure, shapes and dtypes. Give the first state those that a "
        "step returns, or use run.loop, where they may change.",
        leaves=tuple(format_path(path) for path, _ in changes),
    )


def metric_name(path: Any) -> str:
    """Return the name that a leaf of the metrics has in the history, from its path in JAX."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _require_arrays(metrics: Any) -> None:
    for path, value in jax.tree.leaves_with_path(metrics):
        if not is_carried(value):
            raise UnsupportedError(
                f"The metric {printable(metric_name(path))} is a {type(value).__name__}, and a "
                "compiled loop returns only numbers and arrays. Leave it out."
            )


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _as_row(metric: jax.Array) -> jax.Array:
    """Return a metric in a form that NumPy can hold."""
    return jax.random.key_data(metric) if _is_key(metric) else metric


def _row_type(metric: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(_as_row, metric) if _is_key(metric) else metric


def _zero_rows(row: jax.ShapeDtypeStruct, count: int) -> jax.Array:
    """Return the buffer for a metric, with any explicit sharding that the metric has."""
    with contextlib.ExitStack() as stack:
        mesh = getattr(row.sharding, "mesh", None)
        if mesh is not None and mesh.explicit_axes:
            # JAX 0.12 leaves out a sharding whose mesh is not the current one.
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        return jax.lax.broadcast(jnp.zeros_like(row), (count,))


def _nbytes(metric: jax.ShapeDtypeStruct) -> int:
    return math.prod(metric.shape) * metric.dtype.itemsize


def _moved(array: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """Return an array where the program wants it. It has no place for one that it never reads."""
    if sharding is None or isinstance(array, jax.Ref):
        return array
    if isinstance(array, jax.Array) and array.sharding.is_equivalent_to(sharding, array.ndim):
        return array
    return jax.device_put(array, sharding)


def _on_host(buffer: jax.Array) -> np.ndarray:
    if buffer.is_fully_addressable or buffer.is_fully_replicated:
        return np.asarray(buffer)
    return multihost_utils.process_allgather(buffer, tiled=True)
