"""Finding the shared variables of Theano's symbolic graphs, in the order in which data flows."""

from collections.abc import Iterator

from jaxckpt import pickles
from jaxckpt.legacy.arrays.variables import Variable, as_variable, attribute
from jaxckpt.pickles import Inert, Instance

_GRAPH_CLASSES = frozenset(
    {
        "Apply",
        "Function",
        "FunctionGraph",
        "FunctionMaker",
        "_constructor_Function",
        "_constructor_FunctionMaker",
    }
)
LIBRARIES = ("pytensor", "aesara", "theano")


def is_symbolic(node: Instance) -> bool:
    """Tell whether a node is an expression, a compiled function or another part of a graph."""
    attrs = node.attrs
    cls = node.cls
    if "type" in attrs and any(f"{_}owner" in attrs and f"{_}index" in attrs for _ in ("", "_")):
        return True
    return cls.module.startswith(LIBRARIES) and (
        cls.name in _GRAPH_CLASSES or "Constant" in cls.name
    )


def maker_settings(function: Instance) -> dict[Inert, Inert]:
    """Return the `inputs` and `outputs` of a compiled function. Empty for another node."""
    if function.class_name != "_constructor_Function" or not function.args:
        return {}
    maker = function.args[0]
    if type(maker) is not Instance:
        return {}
    return maker.args[0] if maker.args and type(maker.args[0]) is dict else maker.attrs


def results(node: Instance) -> list[Inert]:
    """Return the expressions that a symbolic node computes."""
    outputs = maker_settings(node).get("outputs") or node.get("outputs") or node
    return [attribute(out, "variable") or out for out in pickles.as_list(outputs) or [outputs]]


def updates(node: Instance) -> list[Inert]:
    """Return what a compiled function writes to, and the new values that it writes."""
    inputs = pickles.as_list(maker_settings(node).get("inputs")) or []
    updated = [entry for entry in inputs if attribute(entry, "update") is not None]
    return [attribute(entry, field) for entry in updated for field in ("variable", "update")]


def is_update(target: Inert, value: Inert) -> bool:
    """Tell whether two nodes are a shared variable and an expression for its next value."""
    is_expression = type(value) is Instance and is_symbolic(value) and not as_variable(value)
    return is_expression and as_variable(target) is not None


def shared_inputs(expressions: list[Inert], seen: set[int]) -> Iterator[Variable]:
    """Yield the shared variables that expressions read, depth first, skipping nodes in `seen`."""
    pending = expressions[::-1]
    while pending:
        node = pending.pop()
        if type(node) is not Instance or id(node) in seen:
            continue
        seen.add(id(node))
        owner = owner_of(node)
        if type(owner) is not Instance:
            variable = as_variable(node)
            if variable:
                yield variable
        elif id(owner) not in seen:
            seen.add(id(owner))
            pending += reversed(pickles.as_list(owner.get("inputs")) or [])


def owner_of(variable: Instance) -> Instance | None:
    """Return the application of an op that computes a variable. Aesara stores it as `_owner`."""
    return variable.get("owner") or variable.get("_owner")
