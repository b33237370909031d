"""Give a row of arrays without names the paths of a template's leaves.

Equinox saves a tree as its leaves alone, one after another in the order in which JAX flattens it.
Only a template of the same structure can tell where each belongs.
"""

from collections.abc import Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.text import count
from jaxckpt.tree.describe import describe
from jaxckpt.tree.leaf_matching import NUMBERS, TEMPLATES_OWN
from jaxckpt.tree.outline import Child, Node, Value, fold, leaves, with_children
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.wanted import TreeChanges


def as_template(row: Sequence[Child], like: Any, changes: TreeChanges) -> Child | None:
    """Return a tree of the template's structure, with the saved `row` at its leaves.

    This gives None without a template, and with `at` or `rename`, which refer to the row itself.
    """
    if like is None or changes.at is not None or changes.rename is not None:
        return None
    root = describe(like, "template").root
    paths = paths_of(root, len(row))
    if paths is None:
        raise MismatchError(
            f"it holds {count(len(row), 'array')} with no names, and the template has "
            f"{len(_stored_paths(root, NUMBERS)):,} "
            "arrays and Python numbers. Build the template as the saved model was built, with "
            "what inspect(path).metadata says of it. Without a template, restore gives a list."
        )
    by_path = dict(zip(paths, row, strict=True))
    new_leaves = (by_path.get(path, TEMPLATES_OWN) for path, _ in leaves(root))
    return fold(root, lambda _: next(new_leaves), with_children)


def paths_of(template: Child, total: int) -> list[KeyPath] | None:
    """Return the leaves of a template that a row of `total` arrays fills, or None if it cannot."""
    # Equinox stores Python numbers too, but many users drop them with `eqx.is_array` first.
    for value_types in (NUMBERS, ()):
        paths = _stored_paths(template, value_types)
        if len(paths) == total:
            return paths
    return None


def _stored_paths(template: Child, value_types: tuple[type, ...]) -> list[KeyPath]:
    """Return the paths of the arrays, and of the values of some types, in JAX's order."""
    ordered = fold(template, lambda leaf: leaf, _in_order_of_jax)
    return [
        path
        for path, leaf in leaves(ordered)
        if not isinstance(leaf, Value) or type(leaf.data) in value_types
    ]


def _in_order_of_jax(node: Node, children: list[Child]) -> Node:
    """Sort the keys of a dict, as JAX does when it flattens one."""
    if node.kind not in ("dict", "defaultdict") or node.name:
        return with_children(node, children)
    items: list[Any] = list(zip(node.keys, children, strict=True))
    try:
        items.sort(key=lambda item: item[0])
    except TypeError:
        raise MismatchError("the template has a dict whose keys JAX cannot sort.") from None
    return Node(node.kind, [key for key, _ in items], [child for _, child in items])
