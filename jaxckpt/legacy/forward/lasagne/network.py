"""Running a graph of Lasagne layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.legacy.forward import dataflow
from jaxckpt.legacy.forward.locate import listing, members
from jaxckpt.legacy.forward.stored import Scope, Stored
from jaxckpt.pickles import Inert, Instance
from jaxckpt.text import printable


def is_layer(node: Inert) -> bool:
    """Tell whether a node is a Lasagne layer, of the library's own class or the user's."""
    if type(node) is not Instance:
        return False
    linked = "input_layer" in node or "input_layers" in node
    sized = "input_shape" in node or "input_shapes" in node or "lasagne" in node.module
    return (linked and sized) or ("input_var" in node and "shape" in node)


def output_layers(root: Inert, paths: dict[Instance, str]) -> list[Instance]:
    """Return the layers whose outputs are the model's, from those that lie at some paths."""
    for name in ("_output_layers", "_output_layer"):  # nolearn's own choice
        chosen = members(root).get(name)
        if chosen:
            return pickles.as_list(chosen) or [chosen]
    ends = ends_among(list(filter(is_layer, paths)))
    if len(ends) > 1 and pickles.as_list(root) != ends:
        raise UnsupportedError(
            f"This file holds several networks, which end at {listing([paths[n] for n in ends])}. "
            "Choose with model.function(PATH)."
        )
    return ends


def layers_of(ends: Sequence[Instance]) -> list[Instance]:
    """Return all the layers that lead to some, each after its inputs."""
    return list(dataflow.plan(ends, _incoming))


def ends_among(layers: Sequence[Instance]) -> list[Instance]:
    """Return those of some layers that lead to no other of them."""
    inner = {feed for feeds in dataflow.plan(layers, _incoming).values() for feed in feeds}
    return [layer for layer in layers if layer not in inner]


def open_ends(outputs: Sequence[Instance]) -> list[Instance]:
    """Return the layers without inputs on which some outputs depend."""
    return [layer for layer in layers_of(outputs) if not _incoming(layer)]


def network_function(
    outputs: Sequence[Instance], inputs: Sequence[Instance] | None = None
) -> Callable[..., list[Any]]:
    """Return `fn(scope, *values)`, which runs the layers. The default inputs are InputLayers."""
    if not all(map(is_layer, inputs or ())):
        raise MismatchError("The inputs of Lasagne layers must be layers too.")
    cut = set(inputs or ())
    steps = dataflow.plan(outputs, lambda layer: () if layer in cut else _incoming(layer))
    free = [layer for layer, feeds in steps.items() if not feeds and layer not in cut]
    if inputs is not None and free:
        raise MismatchError(f"The outputs also depend on {_describe(free)}.")
    fed = free if inputs is None else inputs

    def call(scope: Scope, *values: Any) -> list[Any]:
        given = _match(fed, values)
        # A layer may hold an expression in an input's variable, such as its batch size.
        variables = {layer["input_var"]: x for layer, x in given.items() if "input_var" in layer}
        scope = replace(scope, given=scope.given | variables)
        return dataflow.run(
            steps,
            outputs,
            lambda layer, feeds: Stored(layer, scope)(*feeds) if feeds else given[layer],
        )

    return call


def _incoming(layer: Instance) -> list[Instance]:
    if "input_layers" in layer:
        return pickles.as_list(layer["input_layers"]) or []
    return [] if layer.get("input_layer") is None else [layer["input_layer"]]


def _match(layers: Sequence[Instance], values: Sequence[Any]) -> dict[Instance, Any]:
    if len(values) == 1 and isinstance(values[0], Mapping):  # By name, as nolearn takes them.
        by_name = values[0]
        names = [layer.get("name") for layer in layers]
        values = [by_name[name] for name in names if name in by_name]
    if len(values) != len(layers):
        raise MismatchError(f"After params, pass an array for each of {_describe(layers)}.")
    given = dict(zip(layers, values, strict=True))
    for layer, x in given.items():
        if "input_var" in layer and np.ndim(x) != len(layer["shape"]):
            raise MismatchError(f"{_describe([layer])} cannot take the shape {np.shape(x)}.")
    return given


def _describe(layers: Sequence[Instance]) -> str:
    return printable(
        ", ".join(f"{n.get('name') or n.class_name} {n.get('shape', '')}".strip() for n in layers)
    )
