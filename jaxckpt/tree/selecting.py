"""Apply `select` to a live pytree, before anything asks whether its leaves can be stored.

The tree is first taken apart as a template is, which accepts any leaf and asks no `Stateful` for
its state. The patterns are matched with those paths, so they mean what they do when the same tree
is the template of a restore. The result is a `Part`, to which `describe` then keeps.
"""

from collections.abc import Callable, Iterable
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.tree.child_order import align
from jaxckpt.tree.describe import describe, is_opaque
from jaxckpt.tree.outline import Child, Node, fold, with_children
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath, Patterns, Selection, ancestors, is_below
from jaxckpt.tree.rearrange import NOTHING_LEFT, check_patterns, tips


class Part:
    """Some leaves of a live tree. It contains their paths, and every path above or below one.

    Attributes:
        unselected: The paths of the tree's other leaves.
    """

    def __init__(self, taken: Iterable[KeyPath], unselected: Iterable[KeyPath]) -> None:
        self._taken = frozenset(taken)
        self._on_the_way = self._taken | ancestors(self._taken)
        self.unselected = tuple(unselected)

    def __contains__(self, path: Any) -> bool:
        # A `Stateful` is one leaf of a template, and has leaves below it once it is saved.
        return path in self._on_the_way or is_below(path, self._taken)


class LivePaths:
    """The paths at which a live tree ends: in a leaf, or in an empty container.

    Attributes:
        saved: Each as a checkpoint has it.
    """

    def __init__(self, tree: Any) -> None:
        self._root = fold(describe(tree, "template").root, lambda leaf: leaf, _with_opaque_whole)
        as_saved = fold(self._root, lambda leaf: leaf, _with_saved_keys)
        self.saved = [path for path, _ in tips(as_saved)]

    def where(self, is_taken: Callable[[KeyPath], bool]) -> Part:
        """Return the part for whose saved paths a test holds."""
        taken = set(filter(is_taken, self.saved))
        return Part(taken, (path for path in self.saved if path not in taken))

    def selected(self, select: Patterns) -> Part:
        """Return the part that some patterns name. Each must match, and something must be left."""
        selection = Selection(select)
        template = Paths(self._root)
        by_name = align(template, template).by_name
        spelled = [by_name(path) for path, _ in tips(self._root)]
        check_patterns(selection, spelled)
        pairs = zip(self.saved, spelled, strict=True)
        taken = {saved for saved, path in pairs if path in selection}
        if not taken:
            raise MismatchError(NOTHING_LEFT)
        return self.where(taken.__contains__)


def _with_opaque_whole(node: Node, children: list[Child]) -> Node:
    """Hide what an `Opaque` holds. It is restored as one leaf, so a part of it is of no use."""
    return Node("none", (), []) if is_opaque(node) else with_children(node, children)


def _with_saved_keys(node: Node, children: list[Child]) -> Node:
    """Give a `PerProcess` the key under which this process's value is saved."""
    if node.kind == "per_process":
        return Node(node.kind, (0,), children)
    return with_children(node, children)
