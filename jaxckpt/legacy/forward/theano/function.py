"""A stored graph as a function of the parameters and its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxckpt import pickles
from jaxckpt.errors import MismatchError
from jaxckpt.legacy.arrays.graphs import maker_settings, owner_of
from jaxckpt.legacy.forward.stored import Scope, is_variable
from jaxckpt.legacy.forward.theano.graph import (
    Graph,
    cast,
    declared_shape,
    declared_type,
    describe,
    without_rule,
)
from jaxckpt.legacy.forward.theano.inner_graphs import inner_variables
from jaxckpt.legacy.forward.theano.stabilize import op_name
from jaxckpt.pickles import Inert, Instance


def is_compiled(node: Inert) -> bool:
    """Tell whether a node is the result of `theano.function`."""
    return type(node) is Instance and node.class_name == "_constructor_Function"


def is_graph(node: Inert) -> bool:
    """Tell whether a node is a compiled function, or a variable that is computed from others."""
    return is_compiled(node) or (is_variable(node) and owner_of(node) is not None)


def compiled_outputs(function: Instance) -> Inert:
    """Return a compiled function's output variable, or the list of them, as they were written."""
    maker = maker_settings(function)
    outputs = maker["outputs"]
    several = pickles.as_list(outputs)
    if several is None:
        return [] if outputs is None else outputs["variable"]
    variables = [output["variable"] for output in several]
    return variables[0] if maker.get("unpack_single") else variables


def compiled_inputs(function: Instance) -> list[Instance]:
    """Return the variables that a compiled function is called with."""
    inputs = maker_settings(function)["inputs"]
    return [given["variable"] for given in inputs if not given.get("implicit")]


def ends_of(node: Instance) -> tuple[list[Instance], list[Instance] | None]:
    """Return the outputs of an expression or a compiled function, and the latter's inputs."""
    if not is_compiled(node):
        return [node], None
    outputs = compiled_outputs(node)
    return outputs if isinstance(outputs, list) else [outputs], compiled_inputs(node)


def inputs_of(outputs: Sequence[Instance], given: Sequence[Instance] | None) -> Sequence[Instance]:
    """Return the variables that a graph is called with: the given ones, or its free ones."""
    return Graph(outputs, ()).free_variables if given is None else given


def named(outputs: Sequence[Instance], name: Any) -> list[Instance]:
    """Return the variables of a graph that have a name. Free ones are also `input_0` and on."""
    graph = Graph(outputs, ())
    free = [variable for n, variable in enumerate(graph.free_variables) if name == f"input_{n}"]
    return [variable for variable in graph.variables if variable.get("name") == name] or free


def missing(outputs: Sequence[Instance], given: Sequence[Instance] | None) -> tuple[str, ...]:
    """Return the names of the ops in a graph, and in the graphs inside those, that have no rule."""
    found: set[str] = set()
    for node in Graph(outputs, given or ()).applications:
        found |= {cls.name for cls in without_rule(node)}
        op = node["op"].get("scalar_op") if op_name(node).endswith("Composite") else None
        if op_name(node) in ("Scan", "OpFromGraph", "Composite"):
            inputs, inner = inner_variables(op or node["op"])
            found.update(missing(inner, inputs))
    return tuple(sorted(found))


def graph_function(
    outputs: list[Instance], inputs: list[Instance] | None
) -> Callable[..., list[Any]]:
    """Return `fn(scope, *values)`, which computes the outputs. The default inputs are the free."""
    if inputs and (not all(map(is_variable, inputs)) or len(set(inputs)) < len(inputs)):
        raise MismatchError("Each input must be a Theano variable, and be listed only once.")
    graph = Graph(outputs, inputs or ())
    variables = graph.free_variables if inputs is None else inputs
    if inputs is not None and graph.free_variables:
        numbers = {variable: number for number, variable in enumerate(inputs_of(outputs, None))}
        others = ", ".join(
            describe(variable, f"input_{numbers[variable]}") for variable in graph.free_variables
        )
        raise MismatchError(f"The outputs also depend on {others}. Add that to the inputs.")

    def call(scope: Scope, *values: Any) -> list[Any]:
        if len(values) != len(variables):
            wanted = ", ".join(map(describe, variables)) or "nothing"
            raise MismatchError(f"After params, pass {wanted}. Got {len(values)} inputs.")
        given = {v: _fit(v, value) for v, value in zip(variables, values, strict=True)}
        return [jnp.asarray(value) for value in graph(scope, given)]

    return call


def _fit(variable: Instance, value: Any) -> Any:
    dtype, ndim = declared_type(variable)
    if dtype is None or not hasattr(value, "dtype"):
        raise MismatchError(f"The input {describe(variable)} cannot take {type(value).__name__}.")
    fits = all(n in (None, m) for n, m in zip(declared_shape(variable), value.shape, strict=False))
    if (
        value.ndim != ndim
        or not fits
        or (dtype.kind in "biu" and jnp.issubdtype(value.dtype, jnp.inexact))
    ):
        raise MismatchError(
            f"The input {describe(variable)} cannot take {value.dtype} of shape {value.shape}."
        )
    return cast(value, variable)
