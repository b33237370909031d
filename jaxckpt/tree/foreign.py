"""How another format's tree fits templates. A conversion stores this, so that they go on fitting.

Such a format knows less than ours: its keys are text, its names may be flat or absent, and a
template may ask it for a second tree, which has more than a restore without one returns.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxckpt.tree import by_position, rearrange
from jaxckpt.tree.describe import describe
from jaxckpt.tree.encoding import (
    EncodedTree,
    check_depth,
    decode_tree,
    decode_value,
    encode_tree,
    encode_value,
    naturals,
    require,
)
from jaxckpt.tree.flat_names import with_either_naming
from jaxckpt.tree.outline import Child, Node, Value, fold, leaves, with_children
from jaxckpt.tree.template_forms import TemplateForms
from jaxckpt.tree.wanted import TreeChanges

_NOTHING = Node("none", (), [])
"""Stands where a second tree had something that an export must not hold."""


@dataclass(frozen=True)
class SecondTree:
    """The tree that a source gives when its usual one does not fit.

    Attributes:
        root: An object of a pickle is a node with a name. It is read by a template's classes.
        small_arrays: Those that the usual tree lacks. They are numbered after that tree's arrays.
            None stands for one that was too large to be kept.
        spare_arrays: The arrays that a template may pass over.
        has_spare_values: Whether it may pass over the Python values too.
        optional_items: The keys of the root that count only if they are asked for.
    """

    root: Child
    small_arrays: Sequence[np.ndarray | np.generic | None] = ()
    spare_arrays: frozenset[int] = frozenset()
    has_spare_values: bool = False
    optional_items: tuple[str, ...] = ()

    def is_spare(self, leaf: Value | int) -> bool:
        """Tell whether a template may pass over a leaf."""
        return self.has_spare_values if isinstance(leaf, Value) else leaf in self.spare_arrays


@dataclass(frozen=True)
class Foreign:
    """What fitting needs to know of a tree that another format has stored.

    Attributes:
        separator: What separates the levels of its names, if those are flat.
        is_nameless: Whether it is a row of arrays, which fill a template in order.
        second: The tree of its second reading, if it has one.
    """

    separator: str | None = None
    is_nameless: bool = False
    second: SecondTree | None = None


def second_root(foreign: Foreign, root: Child, like: Any, changes: TreeChanges) -> Child | None:
    """Return the tree to try when the usual one, `root`, does not fit, if there is another."""
    if foreign.is_nameless:
        return by_position.as_template([leaf for _, leaf in leaves(root)], like, changes)
    second = foreign.second
    if second is None or (like is None and changes.at is None and changes.select is None):
        return None
    root = second.root
    if isinstance(root, Node) and second.optional_items and like is not None and changes.at is None:
        asked = like if isinstance(like, Mapping) else ()
        unasked = set(second.optional_items).difference(asked)
        pairs = zip(root.keys, root.children, strict=True)
        items = {key: child for key, child in pairs if key not in unasked}
        root = rearrange.with_items(None, items)
    return _by_classes(root, TemplateForms(like))


def _by_classes(root: Child, forms: TemplateForms) -> Child:
    """Give the children of each pickled object the keys that its class has in a template.

    `TemplateForms` works on plain containers. So the tree is turned into those, and back.
    """

    def as_container(node: Node, children: list[Any]) -> Any:
        if node.kind == "none":
            return None
        module, _, class_name = node.name.rpartition(":")
        is_tuple_like = bool(class_name) and _is_numbered(node)
        if is_tuple_like:
            fields = forms.fields(module, class_name, len(children))
            if fields:
                return dict(zip(fields, children, strict=True))
        content = dict(zip(node.keys, children, strict=True))
        if class_name and forms.has_class(class_name):
            return forms.rearranged(class_name, content)
        if node.kind == "list":
            return children
        if node.kind == "tuple" or is_tuple_like:
            return tuple(children)
        return content

    containers = fold(root, _Leaf, as_container)
    description = describe(containers, is_array=lambda leaf: type(leaf) is _Leaf)
    return fold(description.root, lambda number: description.arrays[number].child, with_children)


def _is_numbered(node: Node) -> bool:
    """Tell whether a node's keys are only the positions of its children."""
    return list(node.keys) == list(range(len(node.children)))


@dataclass(eq=False)
class _Leaf:
    """Carries a leaf of an outline through plain containers."""

    child: Value | int


def narrowed(foreign: Foreign, changes: TreeChanges, kept: Sequence[int], total: int) -> Foreign:
    """Return what holds for the part of a tree that some changes take.

    Args:
        foreign: What holds for the whole.
        changes: Those of the conversion.
        kept: The arrays that are taken, in their new order.
        total: How many the whole has.
    """
    if changes.mapping is not None:
        return Foreign()
    is_whole = changes.at is None and changes.rename is None and changes.select is None
    second = foreign.second
    if second is not None:
        second = _part_of(second, foreign.separator, changes)
    if second is not None:
        second = _renumbered(second, kept, total)
    return Foreign(foreign.separator, foreign.is_nameless and is_whole, second)


def _part_of(second: SecondTree, separator: str | None, changes: TreeChanges) -> SecondTree | None:
    """Return what `at`, `rename` and `select` take of a second tree, if they apply to it."""

    def attempt(root: Child, changes: TreeChanges) -> Child:
        if changes.at is not None:
            root = rearrange.subtree(root, changes.at)
        if changes.rename is not None:
            root = rearrange.renamed(root, changes.rename)
        selection = changes.selection(separator)
        return root if selection is None else rearrange.pruned(root, selection, separator)

    try:
        root = with_either_naming(second.root, separator, changes, attempt)
    except Exception:  # The changes are meant for the usual tree, and may hold the user's function.
        return None
    optional = second.optional_items if changes.at is None else ()
    return dataclasses.replace(second, root=root, optional_items=optional)


def _renumbered(second: SecondTree, kept: Sequence[int], total: int) -> SecondTree | None:
    """Return a second tree under the new numbers, or None if it needs an array that is not kept."""
    used = {leaf for _, leaf in leaves(second.root) if type(leaf) is int}
    small = sorted(array for array in used if array >= total)
    numbers = {array: number for number, array in enumerate(itertools.chain(kept, small))}
    if not used <= numbers.keys():
        return None

    def on_leaf(leaf: Value | int) -> Value | int:
        return numbers[leaf] if type(leaf) is int else leaf

    return dataclasses.replace(
        second,
        root=fold(second.root, on_leaf, with_children),
        small_arrays=[second.small_arrays[array - total] for array in small],
        spare_arrays=frozenset(numbers[array] for array in second.spare_arrays & used),
    )


def without_content(foreign: Foreign, array_count: int) -> Foreign | None:
    """Return what an export may hold of it: a second tree's shape, and none of its own values."""

    def on_leaf(leaf: Value | int) -> Child:
        if isinstance(leaf, Value):
            return leaf if leaf.is_function else _NOTHING
        return leaf if leaf < array_count else _NOTHING

    def on_node(node: Node, children: list[Child]) -> Child:
        if all(child is _NOTHING for child in children):
            return _NOTHING
        if node.kind in ("list", "tuple") or _is_numbered(node):
            return with_children(node, children)  # Each child's position is its name.
        pairs = zip(node.keys, children, strict=True)
        items = {key: child for key, child in pairs if child is not _NOTHING}
        return Node(node.kind, list(items), list(items.values()), node.name)

    if foreign.second is None:
        return Foreign(is_nameless=True) if foreign.is_nameless else None
    spare = frozenset(array for array in foreign.second.spare_arrays if array < array_count)
    root = fold(foreign.second.root, on_leaf, on_node)
    return Foreign(second=SecondTree(root, spare_arrays=spare))


def encode_foreign(foreign: Foreign) -> dict[str, Any]:
    """Return it as the plain data that docs/format.md describes."""
    fields: dict[str, Any] = {"separator": foreign.separator, "nameless": foreign.is_nameless}
    second = foreign.second
    if second is not None:
        fields["second"] = {
            **encode_tree(second.root).as_fields(),
            "small": [encode_value(array) for array in second.small_arrays],
            "spare": sorted(second.spare_arrays),
            "spare_values": second.has_spare_values,
            "optional": second.optional_items,
        }
    return fields


def decode_foreign(fields: dict[str, Any], array_count: int, where: str) -> Foreign:
    """Return what `encode_foreign` wrote down. Malformed data raises a builtin error."""
    separator = fields["separator"]
    require(separator is None or (type(separator) is str and separator), "a separator")
    stored = fields.get("second")
    second = None if stored is None else _decode_second(stored, array_count, where)
    return Foreign(separator, fields["nameless"] is True, second)


def _decode_second(fields: dict[str, Any], array_count: int, where: str) -> SecondTree:
    small = tuple(decode_value(data) for data in fields["small"])
    require(all(isinstance(array, np.ndarray | np.generic | None) for array in small), "an array")
    tree = EncodedTree.among(fields)
    root = decode_tree(tree, array_count + len(small))
    check_depth(tree, where)
    return SecondTree(
        root,
        small_arrays=small,
        spare_arrays=frozenset(naturals(fields["spare"])),
        optional_items=tuple(map(str, fields["optional"])),
        has_spare_values=fields["spare_values"] is True,
    )
