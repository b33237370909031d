"""The objects in which old libraries hold one array each."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxckpt import pickles
from jaxckpt.pickles import Inert, Instance
from jaxckpt.pickles.arrays import damaged

_CHAINER_CALLS = frozenset({"_create_variable", "_recover_parameter", "Variable", "Parameter"})
_RANDOM_OPS = ("mrg_", "Random", "CURAND")


@dataclass(frozen=True, slots=True)
class Variable:
    """A Theano shared variable, a Chainer variable or a gnumpy array."""

    kind: Literal["theano", "chainer", "gnumpy"]
    node: Instance
    name: str | None
    data: Inert
    """What it holds: mostly an array, but also None, a random generator or a sparse matrix."""


def as_variable(node: Inert) -> Variable | None:
    """Return the variable that a node is, if it is one."""
    if type(node) is not Instance:
        return None
    attrs = node.attrs
    cls = node.cls
    container = attrs.get("container")
    if type(container) is Instance and "type" in attrs:
        storage = container.get("storage")
        if type(storage) is list and storage:
            return Variable("theano", node, pickles.as_text(attrs.get("name")), storage[0])
    if cls.name in _CHAINER_CALLS and cls.module.startswith("chainer"):
        if "data" in attrs or not node.args:
            return Variable("chainer", node, pickles.as_text(attrs.get("name")), attrs.get("data"))
        names = [pickles.as_text(argument) for argument in node.args[1:3]]
        return Variable("chainer", node, next(filter(None, names), None), node.args[0])
    if cls.name == "garray" and type(node.state) is tuple and len(node.state) == 2:
        return Variable("gnumpy", node, None, node.state[1])
    return None


def stored_array(node: Inert) -> np.ndarray | None:
    """Return the array inside a variable, or that a node is. Clones give the same object."""
    variable = as_variable(node)
    return pickles.to_array(variable.data if variable else node)


def promote_scalar(variable: Variable) -> None:
    """Make a NumPy scalar that is a variable's value count as a 0-d array."""
    if type(variable.data) is Instance and variable.data.value is None:
        variable.data.value = pickles.arrays.to_numpy_scalar(variable.data)


def value_of(node: Inert) -> np.ndarray | None:
    """Return the array of a variable or array node, in its own shape and native byte order."""
    array = stored_array(node)
    if array is None:
        return None
    if type(node) is Instance and node.class_name == "garray":
        try:
            array = array.reshape(node.state[0])
        except (TypeError, ValueError, OverflowError):
            raise damaged("A gnumpy array's shape does not fit its data.") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def attribute(node: Inert, *names: str) -> Inert:
    """Follow attributes from a node. The result is None if one of them is missing."""
    for name in names:
        node = node.get(name) if type(node) is Instance else None
    return node


def default_update(node: Inert) -> Inert:
    """Return the expression that a shared variable takes on at each call, if it has one."""
    return attribute(node, "default_update") or attribute(node, "_default_update")


def is_random(variable: Variable) -> bool:
    """Tell whether a variable is the state of a random generator, whatever its dtype says."""
    op = attribute(default_update(variable.node), "owner", "op")
    return is_draw(op) or attribute(variable.node, "tag", "is_rng") is True


def is_draw(op: Inert) -> bool:
    """Tell whether an op draws random numbers."""
    return type(op) is Instance and any(word in op.class_name for word in _RANDOM_OPS)
