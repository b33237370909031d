"""Flax NNX objects. They are graphs: a module or a Variable may stand at several paths."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt.tree.classes import keyed_children, one_level
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.record import PerProcess

_ABSENT: Any = object()


def _nnx() -> Any:
    # Whoever holds an NNX object has imported it. Everyone else is spared the import.
    return sys.modules.get("flax.nnx")


def is_graph(thing: Any) -> bool:
    """Tell whether this is a module, an optimiser or another NNX graph node."""
    return _nnx() is not None and isinstance(thing, _nnx().Pytree)


def is_variable(thing: Any) -> bool:
    """Tell whether this is an NNX Variable."""
    return _nnx() is not None and isinstance(thing, _nnx().Variable)


def is_mutable(variable: Any) -> bool:
    """Tell whether a Variable was made with `ref=True` or `hijax=True`."""
    metadata = variable.get_metadata()
    return bool(metadata.get("ref") or metadata.get("hijax"))


def as_ordinary(variable: Any) -> Any:
    """Return a mutable Variable as an ordinary one, which JAX can flatten."""
    metadata = variable.get_metadata()
    plain = {name: name not in ("ref", "hijax") and value for name, value in metadata.items()}
    return variable.var_type.from_metadata(variable.get_raw_value(), plain)


def with_value(variable: Any, value: Any) -> Any:
    """Return a mutable Variable like this one that holds another value."""
    return variable.var_type.from_metadata(value, variable.get_metadata())


def set_value(variable: Any, value: Any) -> Any:
    """Give a Variable a value as it was stored, past its hooks. Return what now holds the value."""
    if variable.get_raw_value() is value:
        return variable
    metadata = variable.get_metadata()
    if metadata.get("ref") and metadata.get("hijax"):  # Flax binds this kind to its `jax.Ref`.
        return with_value(variable, value)
    variable.set_raw_value(value)
    return variable


class GraphState(dict[Hashable, Any]):
    """The state of a module, or of a container inside one: Variables, leaves and further parts.

    Attributes:
        live: The module or container.
        variant: What tells apart the copies of one module, if it is to have several.
    """

    def __init__(self, live: Any, items: Any = (), variant: Hashable = None) -> None:
        super().__init__(items)
        self.live, self.variant = live, variant


def state_of(graph: Any) -> GraphState:
    """Return every Variable and leaf of a graph, under each path that leads to it.

    A module that is part of a circle has endless paths, and stands only under the first.
    """
    entered: set[int] = set()
    circles = 0

    def visit(node: Any, children: dict[Hashable, Any], seen_by_jax: bool) -> GraphState:
        nonlocal circles
        part, before = GraphState(node), circles
        if is_graph(node):
            if id(node) in entered:
                circles += 1
                return part
            entered.add(id(node))
            seen_by_jax = jax.tree_util.is_tree_node(type(node))
        for key, child in children.items():
            if (below := _children(child)) is None:
                if seen_by_jax or _is_state(child):
                    part[key] = child
            elif inner := visit(child, below, seen_by_jax):
                part[key] = inner
        if circles == before:
            entered.discard(id(node))
        return part

    return visit(graph, _children(graph) or {}, True)


def _children(node: Any) -> dict[Hashable, Any] | None:
    """Return what a module or container holds, by key. A Variable or a leaf gives None."""
    if is_variable(node) or type(node) in (PerProcess, Opaque, Stateful):
        return None
    if jax.tree_util.is_tree_node(type(node)):
        children = dict(zip(*keyed_children(node)[:2], strict=True))
        # NNX takes an attribute of a type that it does not know for static, but ours hold state.
        attributes = vars(node).items() if is_graph(node) else ()
        if ours := {name: one for name, one in attributes if type(one) in (Opaque, Stateful)}:
            children |= {name: ours[name] for name in sorted(ours.keys() - map(str, children))}
        return children
    if not is_graph(node):
        return None
    numbered = isinstance(node, _nnx().List)
    names = sorted(vars(node))
    return {
        int(name) if numbered and name.isdecimal() else name: vars(node)[name] for name in names
    }


def _is_state(leaf: Any) -> bool:
    """In a module with `pytree=False`, everything else is static."""
    kinds = jax.Array, np.ndarray, jax.Ref, jax.ShapeDtypeStruct, PerProcess, Opaque, Stateful
    return isinstance(leaf, kinds) or is_variable(leaf)


class Copier:
    """Copies graphs with new states. What the originals share, the copies of one variant share.

    `in_place` has, by the `id` of a module, the variant for which it is updated and not copied.
    """

    def __init__(self, in_place: Mapping[int, Hashable]) -> None:
        self._in_place = in_place
        self._copies: dict[tuple[int, Hashable], Any] = {}
        self._latest: dict[int, Any] = {}

    def copy(self, node: Any, state: Any) -> Any:
        """Return `node` with `state`, which has the form that `state_of` gives."""
        if state is _ABSENT:
            if id(node) in self._latest:
                return self._latest[id(node)]
            state = GraphState(node)
        elif type(state) is not GraphState:
            return state
        elif self.is_in_place(state.live, state.variant):
            return self._update(state)
        node = state.live  # An update of its parent may have put another in its place by now.
        if (children := _children(node)) is None:
            return node
        copies = (self.copy(child, state.get(key, _ABSENT)) for key, child in children.items())
        if not is_graph(node):
            return one_level(node)[1].unflatten(list(copies))
        if (key := (id(node), state.variant)) not in self._copies:
            # It exists before its children do, since one of them may refer back to it.
            module = self._copies[key] = self._latest[id(node)] = object.__new__(type(node))
            vars(module).update(vars(node) | dict(zip(map(str, children), copies, strict=True)))
        return self._copies[key]

    def is_in_place(self, live: Any, variant: Hashable) -> bool:
        """Tell whether a module or a Variable is itself to become some variant."""
        return self._in_place.get(id(live), _ABSENT) == variant

    def _update(self, state: GraphState) -> Any:
        """Put a state into its module. A container in a module is replaced if it must change."""
        node = state.live
        if is_graph(node):
            self._latest[id(node)] = node
        children = _children(node) or {}
        changed = {}
        for key, part in state.items():
            is_container = type(part) is GraphState and not is_graph(part.live)
            new = self._update(part) if is_container else self.copy(children[key], part)
            if new is not children[key]:
                changed[key] = new
        if is_graph(node):
            vars(node).update({str(key): new for key, new in changed.items()})
            return node
        if not changed:
            return node
        if type(node) in (dict, defaultdict):  # JAX would sort the keys.
            return node | changed
        return one_level(node)[1].unflatten(list((children | changed).values()))
