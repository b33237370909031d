"""An adapter of the user's own: a function from the inert graph to a tree of its arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxckpt import limits, pickles
from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.arrays.inventory import Found, Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, Visit
from jaxckpt.legacy.arrays.variables import stored_array
from jaxckpt.tree.paths import label

ChosenLeaves = list[tuple[Keys, Any]]


def choose(adapter: Callable[[Any], Any], root: Any) -> ChosenLeaves:
    """Call the user's function, and return each leaf of its result with its path."""
    if not callable(adapter):
        raise UnsupportedError("adapter must be a function of what legacy.objects returns.")
    choice: ChosenLeaves = []
    pending: ChosenLeaves = [((), adapter(root))]
    for keys, node in pending:
        limits.NESTING.check(len(keys), "The adapter's result")
        limits.NODES.check(len(pending), "The adapter's result")
        if stored_array(node) is not None:
            choice.append((keys, node))
        elif isinstance(node, np.generic | jax.Array):
            choice.append((keys, np.asarray(node)))
        else:
            pending += _children(keys, node)
    return choice


def _children(keys: Keys, node: Any) -> ChosenLeaves:
    """Return the items of a dict or list that the adapter returned at `keys`. `None` has none."""
    if node is None:
        return []
    mapping = pickles.as_dict(node)
    if mapping is not None:
        return [((*keys, str(key)), child) for key, child in mapping.items()]
    items = pickles.as_list(node)
    if items is not None:
        return [((*keys, index), child) for index, child in enumerate(items)]
    raise UnsupportedError(
        f"The adapter returned a {type(node).__name__} at {label(keys)}. It must return "
        "dicts and lists of the file's variables and arrays, or of NumPy arrays."
    )


def impose(choice: ChosenLeaves, inventory: Inventory) -> None:
    """Make the user's choice the parameters. What the library's adapter chose besides is state."""
    by_value = {id(found.array): found for found in inventory.found}
    chosen: set[Found] = set()
    for keys, node in choice:
        found = inventory.find(node) or by_value.get(id(node))
        if found is None or found in chosen:
            found = Found(np.asarray(node), Visit(node), trainable=True)
            inventory.found.append(found)
        if found.role != "parameter":
            found.trainable = True
        found.role = "parameter"
        found.reason = "chosen by your adapter"
        found.visit = Visit(found.visit.node, keys=keys)
        chosen.add(found)
    for found in inventory.found:
        if found.role == "parameter" and found not in chosen:
            found.role = "state"
            found.reason = "not chosen by your adapter"
