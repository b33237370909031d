"""Flax NNX objects, which are graphs and not trees: one may stand at several paths, or in a cycle.

`state_of` unfolds a module into a tree, its `GraphState`, which can be saved and matched like any
other. `Copier` goes the other way, and makes a module from a template's module and a new state. A
"graph" here is a module, an optimiser or any other `nnx.Pytree`, and a "variant" is one of the
copies of a shared object whose paths get different values (see `path_matching.py`).
"""

import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt.tree.classes import keyed_children, one_level
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.record import PerProcess, Unread

_ABSENT: Any = object()


def _nnx() -> Any:
    """Return `flax.nnx`, or None if it is not imported, in which case no NNX object can exist."""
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
    plain = {name: False if name in ("ref", "hijax") else value for name, value in metadata.items()}
    return variable.var_type.from_metadata(variable.get_raw_value(), plain)


def with_value(variable: Any, value: Any) -> Any:
    """Return a mutable Variable like this one that holds another value."""
    return variable.var_type.from_metadata(value, variable.get_metadata())


def set_value(variable: Any, value: Any) -> Any:
    """Put a value into a Variable without running its hooks, and return the Variable.

    The result is a new Variable if this one cannot take another value.
    """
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
        self.live = live
        self.variant = variant


def state_of(graph: Any) -> GraphState:
    """Return every Variable and leaf of a graph, under each path that leads to it.

    A module that is part of a cycle has endless paths, and stands only under the first.
    """
    return _Unfolder().unfold(graph, _children(graph) or {}, seen_by_jax=True)


class _Unfolder:
    """The state of one call of `state_of`."""

    def __init__(self) -> None:
        # The `id` of each module that must not be entered again: those above the current node, and
        # those that have been found to lead into a cycle.
        self._entered: set[int] = set()
        self._cycle_count = 0

    def unfold(self, node: Any, children: dict[Hashable, Any], seen_by_jax: bool) -> GraphState:
        """Return the state of a module or a container.

        `seen_by_jax` says that the nearest module above is a pytree, so that all of its leaves
        count as state.
        """
        state = GraphState(node)
        cycles_before = self._cycle_count
        if is_graph(node):
            if id(node) in self._entered:
                self._cycle_count += 1
                return state
            self._entered.add(id(node))
            seen_by_jax = jax.tree_util.is_tree_node(type(node))
        for key, child in children.items():
            grandchildren = _children(child)
            if grandchildren is not None:
                child_state = self.unfold(child, grandchildren, seen_by_jax)
                if child_state:
                    state[key] = child_state
            elif seen_by_jax or _is_state(child):
                state[key] = child
        if self._cycle_count == cycles_before:
            self._entered.discard(id(node))
        return state


def _children(node: Any) -> dict[Hashable, Any] | None:
    """Return what a module or container holds, by key. A Variable or a leaf gives None."""
    if is_variable(node) or type(node) in (PerProcess, Opaque, Stateful):
        return None
    if jax.tree_util.is_tree_node(type(node)):
        keys, values, _ = keyed_children(node)
        children = dict(zip(keys, values, strict=True))
        if is_graph(node):
            # NNX takes an attribute of a type that it does not know for static data, and so does
            # not list it. An `Opaque` or a `Stateful` does hold state.
            attributes = vars(node)
            wrappers = {name for name in attributes if type(attributes[name]) in (Opaque, Stateful)}
            if wrappers:
                for name in sorted(wrappers.difference(map(str, children))):
                    children[name] = attributes[name]
        return children
    if not is_graph(node):
        return None
    # This is a module with `pytree=False`, which JAX cannot flatten.
    is_list = isinstance(node, _nnx().List)
    return {
        int(name) if is_list and name.isdecimal() else name: vars(node)[name]
        for name in sorted(vars(node))
    }


def _is_state(leaf: Any) -> bool:
    """Tell whether a leaf of a module with `pytree=False` is saved. All else there is static."""
    arrays = jax.Array, np.ndarray, jax.Ref, jax.ShapeDtypeStruct, Unread
    return isinstance(leaf, (*arrays, PerProcess, Opaque, Stateful)) or is_variable(leaf)


class Copier:
    """Copies graphs with new states. What the originals share, the copies of one variant share.

    Args:
        in_place: By the `id` of a module or a Variable, the variant for which the object itself is
            updated, and not copied.
    """

    def __init__(self, in_place: Mapping[int, Hashable]) -> None:
        self._in_place = in_place
        # The copies by the original's `id` and the variant, and the newest one of each original.
        self._copies: dict[tuple[int, Hashable], Any] = {}
        self._latest: dict[int, Any] = {}

    def copy(self, node: Any, state: Any) -> Any:
        """Return a copy of `node` that holds `state`, which has the form that `state_of` gives."""
        if state is _ABSENT:
            # `state_of` left this node out. Either it closes a cycle, and must lead to the copy
            # that is being made, or it holds no state.
            if id(node) in self._latest:
                return self._latest[id(node)]
            state = GraphState(node)
        elif type(state) is not GraphState:
            return state  # It is a finished Variable or leaf.
        elif self.is_in_place(state.live, state.variant):
            return self._update(state)
        # `node` was read from its parent, and an update in place may have put another there by now.
        original = state.live
        children = _children(original)
        if children is None:
            return original
        if is_graph(original):
            return self._copy_module(state, children)
        _, structure = one_level(original)
        return structure.unflatten(self._copy_children(children, state))

    def _copy_module(self, state: GraphState, children: dict[Hashable, Any]) -> Any:
        original = state.live
        key = (id(original), state.variant)
        if key not in self._copies:
            # The copy must exist before its children do, since one of them may refer back to it.
            module = object.__new__(type(original))
            self._copies[key] = module
            self._latest[id(original)] = module
            copies = self._copy_children(children, state)
            vars(module).update(vars(original))
            vars(module).update(zip(map(str, children), copies, strict=True))
        return self._copies[key]

    def _copy_children(self, children: dict[Hashable, Any], state: GraphState) -> list[Any]:
        return [self.copy(child, state.get(key, _ABSENT)) for key, child in children.items()]

    def is_in_place(self, live: Any, variant: Hashable) -> bool:
        """Tell whether, for some variant, a module or a Variable is updated and not copied."""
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
        if type(node) in (dict, defaultdict):  # Unflattening would sort the keys.
            return node | changed
        _, structure = one_level(node)
        return structure.unflatten(list((children | changed).values()))
