"""Fit what an `Opaque` or a `Stateful` stands for.

Such a "whole part" comes back exactly as it was saved, whatever the template holds there. So for
matching it is made a single leaf in both trees, and its own leaves are never compared.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt.tree.describe import is_opaque
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.opaque import Opaque, Stateful
from jaxckpt.tree.outline import (
    ArraySpec,
    Child,
    Node,
    SavedWhole,
    Value,
    fold,
    leaves,
    with_children,
)
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.rebuild import rebuild
from jaxckpt.tree.wanted import Wanted


def with_whole_parts_as_leaves(template: Paths, saved: Paths) -> tuple[Paths, Paths]:
    """Return both trees with each whole part as one leaf.

    What was saved without a wrapper counts too, where the template now has one.
    """
    opaque_nodes = {path: node for path, node in template.nodes.items() if is_opaque(node)}
    stateful_paths = [
        path
        for path, leaf in template.leaves.items()
        if type(leaf) is Value and type(leaf.data) is Stateful
    ]
    saved_parts: dict[KeyPath, Child] = {}
    for path in (*opaque_nodes, *stateful_paths):
        if path in saved.nodes:
            saved_parts[path] = saved.nodes[path]
        elif path in saved.leaves:
            saved_parts[path] = saved.leaves[path]
    for path, node in saved.nodes.items():
        if is_opaque(node):
            saved_parts[path] = node.children[0]
    template_leaves = {path: Value(node.live) for path, node in opaque_nodes.items()}
    saved_leaves = {path: Value(SavedWhole(root)) for path, root in saved_parts.items()}
    return _with_leaves_at(template, template_leaves), _with_leaves_at(saved, saved_leaves)


def _with_leaves_at(tree: Paths, new_leaves: dict[KeyPath, Value]) -> Paths:
    """Return a tree in which the nodes or leaves at some paths are replaced by new leaves."""
    if not new_leaves:
        return tree
    # `fold` gives no paths, but it meets the leaves in the order in which `tree` lists them.
    leaf_paths = iter(tree.leaves)
    by_node = {tree.nodes[path]: leaf for path, leaf in new_leaves.items() if path in tree.nodes}

    def on_leaf(leaf: Child) -> Child:
        return new_leaves.get(next(leaf_paths), leaf)

    def on_node(node: Node, children: list[Child]) -> Child:
        return by_node[node] if node in by_node else with_children(node, children)

    return Paths(fold(tree.root, on_leaf, on_node))


class WholePart:
    """A saved subtree on its way to an `Opaque` or a `Stateful` of the template.

    Attributes:
        leaves: Its `Wanted` arrays and its finished values, in order.
    """

    def __init__(
        self, path: KeyPath, saved: SavedWhole, wrapper: Any, specs: Sequence[ArraySpec]
    ) -> None:
        self._path = path
        self._root = saved.root
        self._wrapper = wrapper
        within: Any = "stateful" if type(wrapper) is Stateful else "opaque"
        self.leaves: list[Any] = []
        for inner_path, leaf in leaves(saved.root):
            if isinstance(leaf, Value):
                self.leaves.append(decode_value(leaf.data))
            else:
                spec = specs[leaf]
                leaf_path = (*path, "value", *inner_path)
                self.leaves.append(Wanted(leaf_path, leaf, spec, spec.dtype, None, within))

    def build(self, values: Iterator[Any], states: list[tuple[KeyPath, Any, Any]]) -> Any:
        """Take a value for each of `leaves` from `values`, and return what stands in the result.

        That is a new `Opaque`, or the template's own `Stateful`. The state of the latter is only
        added to `states`, since it must not be set until the whole restore has succeeded.
        """
        value = rebuild(self._root, [next(values) for _ in self.leaves])
        if type(self._wrapper) is not Stateful:
            return Opaque(value)
        states.append((self._path, self._wrapper, value))
        return self._wrapper
