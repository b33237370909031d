"""Flax NNX objects. They are graphs, and plain flattening would untie their shared Variables."""

import sys
from collections.abc import Sequence
from typing import Any


def _nnx() -> Any:
    # Whoever holds an NNX object has imported it. Everyone else is spared the import.
    return sys.modules.get("flax.nnx")


def is_graph(thing: Any) -> bool:
    """Tell whether this is a module, an optimiser or another NNX graph node."""
    return _nnx() is not None and isinstance(thing, _nnx().Pytree)


def is_variable(thing: Any) -> bool:
    """Tell whether this is an NNX Variable."""
    return _nnx() is not None and isinstance(thing, _nnx().Variable)


def children(graph: Any) -> dict[Any, Any]:
    """Return the state of a graph as nested dicts of Variables, each Variable once."""
    return dict(_nnx().split(graph, graph=True)[1].raw_mapping)


def merge(originals: Sequence[Any], states: Sequence[Any]) -> list[Any]:
    """Return copies of graphs and Variables with new states, sharing what the originals share.

    The state of a graph has the form of `children`. That of a Variable is a new Variable.
    """
    nnx = _nnx()
    definition, joint = nnx.split(list(originals), graph=True)
    flat = []
    for path, _ in nnx.to_flat_state(joint):
        value = states
        for key in path:
            value = value[key]
        flat.append((path, value))
    return nnx.merge(definition, nnx.from_flat_state(flat))
