"""The shared variables that switch a graph between training and inference, such as `use_noise`."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from jaxckpt import pickles
from jaxckpt.legacy.arrays.graphs import owner_of
from jaxckpt.legacy.arrays.variables import as_variable, attribute, is_draw, stored_array
from jaxckpt.pickles import Inert, Instance

_ON_IN_TRAINING = re.compile(
    r"use_?(noise|dropout)|(is_?|in_)?train(ing)?(_?(flag|mode|phase))?|\w*learning_phase", re.I
)
_ON_IN_INFERENCE = re.compile(r"(is_?)?deterministic|is_?test(ing)?|test_?(mode|phase)", re.I)
_TRANSPARENT = ("DimShuffle", "Cast", "Rebroadcast", "HostFromGpu", "ScalarFromTensor")
_COMPARISONS = {
    "EQ": operator.eq,
    "NEQ": operator.ne,
    "GT": operator.gt,
    "GE": operator.ge,
    "LT": operator.lt,
    "LE": operator.le,
}
_NEAR = 100
"""How many ops before a switch are searched for a draw."""


def values_in_inference(instances: Iterable[Instance]) -> dict[int, int]:
    """Return what each flag is in inference, by the id of its array.

    A flag is known by a switch of which only one branch draws random numbers, or else by its name.
    """
    by_name = {}
    by_switch = {}
    for node in instances:
        variable = as_variable(node)
        if variable and variable.name and _is_scalar(node):
            for value, names in enumerate((_ON_IN_TRAINING, _ON_IN_INFERENCE)):
                if names.fullmatch(variable.name):
                    by_name[id(stored_array(node))] = value
        elif _name(node) in ("Switch", "IfElse"):
            inputs = _inputs(node)
            if len(inputs) < 3:
                continue
            flag, holds = _condition(inputs[0])
            if flag is not None and holds(0) != holds(1):
                half = 1 + len(inputs) // 2
                yes = _draws_near(inputs[1:half])
                no = _draws_near(inputs[half:])
                if yes > no or no > yes:
                    by_switch[id(stored_array(flag))] = int(holds(1) == (no > yes))
    return by_name | by_switch


def _is_scalar(node: Inert) -> bool:
    array = stored_array(node) if as_variable(node) else None
    return array is not None and array.size == 1 and array.item() in (0, 1)


def _name(application: Inert) -> str:
    op = attribute(application, "op", "scalar_op") or attribute(application, "op")
    return op.class_name if type(op) is Instance else ""


def _inputs(application: Inert) -> list[Inert]:
    return pickles.as_list(attribute(application, "inputs")) or []


def _owner(node: Inert) -> Inert:
    return owner_of(node) if type(node) is Instance else None


def _bare(node: Inert) -> Inert:
    for _ in range(8):
        owner = _owner(node)
        if _name(owner) in _TRANSPARENT and _inputs(owner):
            node = _inputs(owner)[0]
    return node


def _condition(node: Inert) -> tuple[Inert, Callable[[Any], bool]]:
    """Return the one shared variable that a condition tests, if any, and the test."""
    node = _bare(node)
    if _is_scalar(node):
        return node, bool
    compare = _COMPARISONS.get(_name(_owner(node)))
    operands = list(map(_bare, _inputs(_owner(node))))
    if compare and len(operands) == 2 and _is_scalar(operands[0]):
        bound = pickles.to_array(attribute(operands[1], "data"))
        if bound is not None and bound.size == 1 and bound.dtype.kind in "biuf":
            return operands[0], lambda value: bool(compare(value, bound.item()))
    return None, bool


def _draws_near(variables: list[Inert]) -> set[int]:
    """Return the draws that some variables depend on, as far back as the switch before."""
    pending = list(map(_owner, variables))
    draws = set()
    for application in itertools.islice(pending, _NEAR):
        if is_draw(attribute(application, "op")):
            draws.add(id(application))
        elif _name(application) not in ("Switch", "IfElse", "Dot"):
            pending += filter(None, map(_owner, _inputs(application)))
    return draws
