"""Logarithms that Theano's optimiser made safe. As they are stored, they overflow."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.arrays.graphs import owner_of
from jaxckpt.legacy.arrays.variables import attribute
from jaxckpt.legacy.forward import registry
from jaxckpt.pickles import Instance

_SIGMOIDS = ("ScalarSigmoid", "Sigmoid")


class StableForm(NamedTuple):
    """A variable as a function of one that lies further back."""

    fn: Callable[[Any], Any]
    argument: Instance


def op_name(owner: Instance) -> str:
    """Return the name of a built-in op, or of the scalar op that it applies elementwise."""
    op = owner["op"]
    if op.class_name in ("Elemwise", "GpuElemwise"):
        op = op["scalar_op"]
    return registry.key_of(op.cls).removeprefix("theano.")


def stable_form(variable: Instance, inputs: Collection[Instance]) -> StableForm | None:
    """Recognise log(softmax(x)), log(sigmoid(x)), log(1 - sigmoid(x)) and log(1 + exp(x))."""

    def operands(result: Instance, *names: str) -> list[Instance]:
        owner = None if result in inputs else owner_of(result)
        return list(owner["inputs"]) if owner is not None and op_name(owner) in names else []

    def is_one(operand: Instance) -> bool:
        (operand,) = operands(operand, "DimShuffle") or [operand]
        value = None if operand in inputs else pickles.to_array(operand.get("data"))
        return value is not None and value.size == 1 and bool(np.all(value == 1))

    logged = operands(variable, "Log")
    if not logged:
        return None
    found = operands(logged[0], "Softmax")
    if found:
        axis = attribute(owner_of(logged[0]), "op").get("axis", -1)
        return StableForm(lambda x: jax.nn.log_softmax(x, axis), found[0])
    found = operands(logged[0], *_SIGMOIDS)
    if found:
        return StableForm(jax.nn.log_sigmoid, found[0])
    terms = operands(logged[0], "Sub")
    if terms and is_one(terms[0]):
        found = operands(terms[1], *_SIGMOIDS)
        if found:
            return StableForm(lambda x: jax.nn.log_sigmoid(-x), found[0])
    terms = sorted(operands(logged[0], "Add"), key=is_one)
    if len(terms) == 2 and is_one(terms[1]):
        found = operands(terms[0], "Exp")
        if found:
            return StableForm(jax.nn.softplus, found[0])
    return None
