"""Give a row of arrays without names, as Equinox saves them, the paths of a template's leaves."""

from collections.abc import Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.text import count
from jaxckpt.tree.describe import describe
from jaxckpt.tree.leaf_matching import NUMBERS, TEMPLATES_OWN
from jaxckpt.tree.outline import Child, Node, Value, fold, leaves, with_children
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.wanted import Choices


def as_template(row: Sequence[Child], like: Any, choices: Choices) -> Child | None:
    """Return the template's tree with the row at its leaves, unless a path is given."""
    if like is None or choices.at is not None or choices.rename is not None:
        return None
    root = describe(like, "template").root
    if (paths := paths_of(root, len(row))) is None:
        raise MismatchError(
            f"it holds {count(len(row), 'array')} with no names, and the template has "
            f"{len(_paths(root, NUMBERS)):,} "
            "arrays and Python numbers. Build the template as the saved model was built, with "
            "what inspect(path).metadata says of it. Without a template, restore gives a list."
        )
    by_path = dict(zip(paths, row, strict=True))
    found = (by_path.get(path, TEMPLATES_OWN) for path, _ in leaves(root))
    return fold(root, lambda _: next(found), with_children)


def paths_of(template: Child, total: int) -> list[KeyPath] | None:
    """Return the leaves of a template that so many records fill, if their number fits."""
    # Many filter by `eqx.is_array` before they save, which drops the Python numbers.
    for values in (NUMBERS, ()):
        if len(paths := _paths(template, values)) == total:
            return paths
    return None


def _paths(template: Child, values: tuple[type, ...]) -> list[KeyPath]:
    """Return the paths of the arrays, and of the values of some types, in JAX's order."""
    ordered = leaves(fold(template, lambda leaf: leaf, _in_order_of_jax))
    return [p for p, leaf in ordered if not isinstance(leaf, Value) or type(leaf.data) in values]


def _in_order_of_jax(node: Node, children: list[Child]) -> Node:
    if node.kind not in ("dict", "defaultdict") or node.name:
        return with_children(node, children)
    items: list[Any] = list(zip(node.keys, children, strict=True))
    try:
        items.sort(key=lambda item: item[0])
    except TypeError:
        raise MismatchError("the template has a dict whose keys JAX cannot sort.") from None
    return Node(node.kind, [key for key, _ in items], [child for _, child in items])
