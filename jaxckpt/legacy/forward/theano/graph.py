"""Evaluating a symbolic graph."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import MismatchError
from jaxckpt.legacy.arrays.graphs import owner_of
from jaxckpt.legacy.arrays.variables import attribute, stored_array, value_of
from jaxckpt.legacy.forward import dataflow, registry
from jaxckpt.legacy.forward.stored import Scope, Stored, is_variable
from jaxckpt.legacy.forward.theano import open_ended, sampling, sizes
from jaxckpt.legacy.forward.theano.open_ended import OpenEnded
from jaxckpt.legacy.forward.theano.stabilize import op_name, stable_form
from jaxckpt.legacy.forward.theano.unknown import Unknown, unknown_among
from jaxckpt.pickles import Global, Instance
from jaxckpt.text import printable

_TAKING_SIZES = re.compile(
    r"(Gpu)?(Reshape|Alloc(Empty)?|BroadcastTo|(Inc)?Subtensor|ARange|Eye|Scan|Composite|Assert)"
    r"|SpecifyShape|CheckAndRaise|\w+_grad(Inputs|Weights)|Shape(_i)?"
)
"""The ops whose rules take symbolic sizes as they are."""


class Graph:
    """The computation from some variables to others. It holds variables and their owners."""

    def __init__(self, outputs: Sequence[Instance], inputs: Collection[Instance]) -> None:
        self._outputs = outputs
        self._inputs = set(inputs)
        self._stable: dict[Instance, Any] = {}
        self._plan = dataflow.plan(outputs, self._feeds)

    @property
    def variables(self) -> list[Instance]:
        """Every variable that takes part, inputs first."""
        return list(filter(is_variable, self._plan))

    @property
    def free_variables(self) -> list[Instance]:
        """The variables that have no value and are not among the inputs, from left to right."""
        return [v for v in self.variables if v not in self._inputs and _is_free(v)]

    @property
    def applications(self) -> list[Instance]:
        """Every application of an op that takes part, in the order of work."""
        return [node for node in self._plan if not is_variable(node)]

    def __call__(self, scope: Scope, given: dict[Instance, Any]) -> list[Any]:
        """Return the outputs' values, from those of the inputs."""
        values = self.values(scope, given)
        unknown = unknown_among(values)
        if unknown:
            raise unknown.error()
        if any(isinstance(value, OpenEnded) for value in values):
            raise open_ended.refusal()
        return list(map(sizes.traced, values))

    def values(self, scope: Scope, given: dict[Instance, Any]) -> list[Any]:
        """Return what stands at the outputs, which may be no arrays yet."""

        def compute(node: Instance, feeds: list[Any]) -> Any:
            if node in given:
                return given[node]
            if not is_variable(node):
                return _apply(scope, node, feeds)
            if not feeds:
                return _stored_value(scope, node)
            if isinstance(feeds[0], Unknown):
                return feeds[0]
            if node in self._stable:
                return cast(self._stable[node](*feeds), node)
            return cast(feeds[0][node.get("index", node.get("_index"))], node)

        return dataflow.run(self._plan, self._outputs, compute)

    def _feeds(self, node: Instance) -> Sequence[Instance]:
        if not is_variable(node):
            return pickles.as_list(node.get("inputs")) or ()
        owner = None if node in self._inputs else owner_of(node)
        if owner is None:
            return ()
        stable = stable_form(node, self._inputs)
        if stable is not None:
            self._stable[node] = stable.fn
            return (stable.argument,)
        return (owner,)


def evaluate(scope: Scope, variable: Instance) -> Any:
    """Compute one variable, such as a transposed weight, from the parameters and the inputs."""
    return Graph([variable], scope.given)(scope, scope.given)[0]


def declared_type(variable: Instance) -> tuple[np.dtype[Any] | None, int]:
    """Return a variable's dtype, or None if it is no array, and its number of axes."""
    kind = variable["type"]
    if type(kind) is not Instance:
        return None, 0
    # A CudaNdarrayType is always float32, so it does not store that.
    name = "float32" if kind.class_name == "CudaNdarrayType" else pickles.as_text(kind.get("dtype"))
    return np.dtype(name) if name in np.sctypeDict else None, len(declared_shape(variable))


def declared_shape(variable: Instance) -> list[int | None]:
    """Return the lengths that a variable's type fixes. An axis that may broadcast has 1."""
    shape = attribute(variable, "type", "shape")
    if shape is not None:
        return list(map(pickles.to_scalar, pickles.as_list(shape) or ()))
    pattern = pickles.as_list(attribute(variable, "type", "broadcastable")) or ()
    return [1 if pickles.to_scalar(flag) else None for flag in pattern]


def cast(value: Any, variable: Instance) -> Any:
    """Give a value its variable's dtype. What is known before the call stays a NumPy array."""
    dtype, _ = declared_type(variable)
    if dtype is None or isinstance(value, Unknown):
        return value
    if isinstance(value, OpenEnded):
        return dataclasses.replace(value, rows=cast(value.rows, variable))
    if sizes.is_symbolic(value):
        return value if dtype.kind in "biu" else cast(sizes.traced(value), variable)
    if isinstance(value, jax.Array):
        return value.astype(jax.dtypes.canonicalize_dtype(dtype))
    return np.asarray(value).astype(dtype, copy=False)


def describe(variable: Instance, unnamed: str = "unnamed") -> str:
    """Return a variable's name and type, for a message."""
    dtype, ndim = declared_type(variable)
    return printable(f"{variable.get('name') or unnamed} ({ndim}-d {dtype})")


def _is_free(variable: Instance) -> bool:
    return owner_of(variable) is None and "container" not in variable and "data" not in variable


def _stored_value(scope: Scope, variable: Instance) -> Any:
    if _is_free(variable):
        raise MismatchError(f"The variable {describe(variable)} is not an input, and has no value.")
    if "container" not in variable:
        constant = pickles.to_array(variable["data"])
        return cast(scope.read(variable["data"]) if constant is None else constant, variable)
    stored = value_of(variable)
    if stored is None:  # A random generator is the one without an array.
        is_generator = "Random" in variable.class_name or "CURAND" in variable.class_name
        return (
            sampling.state_of(variable["container"].get("storage"))
            if is_generator
            else Unknown(frozenset({variable.cls}))
        )
    flag = scope.model_file.flags.get(id(stored_array(variable)))
    if flag is not None:
        return cast(np.full(stored.shape, flag), variable)
    return cast(scope.read(variable), variable)


def without_rule(node: Instance) -> set[Global]:
    """Return the classes with no rule among an application's op and those that it applies."""
    op = node.get("op")
    classes = [n.cls for n in (op, op.get("scalar_op"), op.get("core_op")) if type(n) is Instance]
    found = {cls for cls in classes if not registry.find_rule(cls)}
    if op_name(node) == "RandomFunction":
        name = sampling.unknown_distribution(op)
        if name:
            found.add(Global(op.module, f"{op.class_name}({name})"))
    return found


def _apply(scope: Scope, node: Instance, inputs: list[Any]) -> Any:
    """Return the values of an op's outputs."""
    name = op_name(node)
    op = Stored(node["op"], scope)
    inputs = _without_untaken_branch(name, inputs)
    classes = without_rule(node)
    lacking = [Unknown(frozenset(classes))] if classes else []
    # These ops hold a graph that may never use an unknown input, so they are run all the same.
    passes_on = not lacking and name in ("Scan", "Composite")
    unknown = unknown_among([*lacking, *inputs])
    if unknown and not passes_on:
        return unknown
    if open_ended.is_concerned(name, inputs):
        return [open_ended.apply(name, op, *inputs)]
    if node["op"].class_name == "Elemwise":
        _check_broadcast(node, inputs)
    if any(map(sizes.is_symbolic, inputs)):
        return _apply_to_sizes(name, op, node, inputs)
    is_known = all(isinstance(value, np.ndarray | np.generic | slice | None) for value in inputs)
    if not is_known or _is_bulky(node) or name in ("Scan", *sampling.DRAWING):
        return _as_sequence(op(*inputs))
    # Arithmetic on shapes has to give numbers, also while `jit` traces.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return [_to_host(value) for value in _as_sequence(op(*inputs))]


def _apply_to_sizes(name: str, op: Stored, node: Instance, inputs: list[Any]) -> Any:
    """Apply an op to inputs among which is a symbolic size."""
    dtype, ndim = declared_type(node["outputs"][0])
    are_sizes = all(isinstance(x, np.ndarray) and x.dtype.kind in "Obiu" for x in inputs)
    gives_sizes = ndim <= 1 and dtype is not None and dtype.kind in "biu"
    if are_sizes and gives_sizes:
        result = sizes.calculate(name, op, inputs)
        if result is not None:
            return [result]
    if not (_TAKING_SIZES.fullmatch(name) or name in sampling.DRAWING):
        inputs = list(map(sizes.traced, inputs))
    return _as_sequence(op(*inputs))


def _check_broadcast(node: Instance, inputs: list[Any]) -> None:
    """Theano stretches an axis of 1 only where the variable's type says so."""
    shapes = [getattr(value, "shape", ()) for value in inputs]
    for variable, shape in zip(node["inputs"], shapes, strict=True):
        for axis, (length, declared) in enumerate(
            zip(shape, declared_shape(variable), strict=False)
        ):
            if (
                length == 1
                and declared is None
                and any(other[axis:][:1] not in ((), (1,)) for other in shapes)
            ):
                raise MismatchError(
                    f"{op_name(node)} cannot take inputs of {', '.join(map(str, shapes))}: the "
                    f"type of {describe(variable)} does not let axis {axis} broadcast."
                )


def _without_untaken_branch(name: str, inputs: list[Any]) -> list[Any]:
    """Let a known condition, such as `is_training = 0`, hide the random ops of one branch."""
    if name not in ("Switch", "IfElse") or not unknown_among(inputs):
        return inputs
    condition, *branches = inputs
    if isinstance(condition, jax.core.Tracer | Unknown) or np.size(condition) != 1:
        return inputs
    half = len(branches) // 2
    taken = branches[:half] if np.all(np.asarray(condition)) else branches[half:]
    return [condition, *taken, *taken]


def _is_bulky(node: Instance) -> bool:
    """Whether the result may be large, so that it should not become a constant of the program."""
    types = ((declared_type(output)[0], declared_shape(output)) for output in node["outputs"])
    return any(t is not None and t.kind == "f" and len(s) > 1 and set(s) != {1} for t, s in types)


def _as_sequence(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _to_host(value: Any) -> Any:
    concrete = isinstance(value, jnp.ndarray) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if concrete else value
