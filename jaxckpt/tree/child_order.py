"""Give saved children the order that their class has in this process, or find that nothing can.

A class that is registered with JAX without keys has children that are known only by position. Some
classes, such as numpyro's distributions, list them in another order in each process. Restoring by
position would then swap their values in silence. So a save also records the attribute that holds
each child (`attributes.py`), and a restore goes by those.

`align` does that for a restore with a template, and `build_in_order` for one without.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.text import some
from jaxckpt.tree import nnx
from jaxckpt.tree.attributes import (
    attributes_of,
    has_no_fixed_order,
    places,
    probe,
    static_items,
    unflatten,
)
from jaxckpt.tree.classes import keyed_children
from jaxckpt.tree.outline import Attributes, Child, Names, Node, Outline, fold, with_children
from jaxckpt.tree.path_matching import Paths
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.record import Record


class UnknownOrderError(Exception):
    """A node's children may be in another order than the saved, and nothing tells which."""


class Aligned(NamedTuple):
    """A saved tree whose children without keys are numbered as a template's are."""

    saved: Paths
    renumbered: set[KeyPath]
    """The nodes whose children have other numbers than the saved."""
    doubts: dict[KeyPath, str]
    """The nodes whose children cannot be told apart, each with the reason."""
    names: dict[KeyPath, Names]
    """The attributes of the template's nodes whose children have other numbers in each process."""

    def by_name(self, path: KeyPath) -> KeyPath:
        """Return a path with an attribute in place of each position that differs by process.

        Patterns are matched with this form, since they must mean the same in every process.
        """
        if not self.names:
            return path
        keys: list[Any] = list(path)
        for depth, key in enumerate(path):
            names = self.names.get(path[:depth], ())
            if type(key) is int and key < len(names) and names[key]:
                keys[depth] = names[key]
        return tuple(keys)


def align(template: Paths, saved: Paths) -> Aligned:
    """Renumber the saved children that a template holds under the same attributes."""
    aligned = Aligned(saved, renumbered=set(), doubts={}, names={})
    new_keys: dict[Node, dict[Hashable, Hashable]] = {}  # By saved node, from old key to new.
    old_keys: dict[KeyPath, dict[Hashable, Hashable]] = {}  # By template path, from new key to old.
    # Parents come first, so `old_keys` knows of every renumbered node above the one at hand.
    for path, node in template.nodes.items():
        if not node.name or not node.keys or type(node.keys[0]) is not int:
            continue
        saved_node = saved.nodes.get(_saved_path(path, old_keys))
        names = _template_names(node, saved_node)
        if names is None:
            continue
        if len(names) > 1 and has_no_fixed_order(type(node.live)):
            aligned.names[path] = names
        try:
            keys = _renumbered(saved_node, node, names)
        except UnknownOrderError as error:
            aligned.doubts[path] = str(error)
            continue
        if saved_node is not None and any(old != new for old, new in keys.items()):
            aligned.renumbered.add(path)
            new_keys[saved_node] = keys
            old_keys[path] = {new: old for old, new in keys.items()}
    if not new_keys:
        return aligned
    return aligned._replace(saved=Paths(_with_new_keys(saved.root, new_keys)))


def _with_new_keys(root: Child, new_keys: Mapping[Node, Mapping[Hashable, Hashable]]) -> Child:
    def on_node(node: Node, children: list[Child]) -> Node:
        if node not in new_keys:
            return with_children(node, children)
        keys = new_keys[node]
        by_old_key = dict(zip(node.keys, children, strict=True))
        moved = [by_old_key[old] for old in keys]
        return dataclasses.replace(node, keys=tuple(keys.values()), children=moved)

    return fold(root, lambda leaf: leaf, on_node)


def in_order_of(first: Outline, second: Outline) -> Outline:
    """Return the second outline with its children numbered as those of the first, where it can."""
    aligned = align(Paths(first.root), Paths(second.root))
    return Outline(aligned.saved.root, second.arrays)


def _saved_path(path: KeyPath, old_keys: Mapping[KeyPath, Mapping[Hashable, Hashable]]) -> KeyPath:
    """Return the path that a node of the template had in the saved tree, before renumbering."""
    if not old_keys:
        return path
    return tuple(old_keys.get(path[:depth], {}).get(key, key) for depth, key in enumerate(path))


def _template_names(template: Node, saved: Node | None) -> Names | None:
    """Return the attributes of a template node's children, if their order can be in question."""
    if template.attributes is not None:
        return template.attributes.children
    live = template.live
    if live is None or type(live) is Record:
        return None
    # Finding the attributes takes time, and is of use only if there are saved names to compare.
    has_saved_names = saved is not None and (saved.attributes or str in map(type, saved.keys))
    if has_no_fixed_order(type(live)) or (has_saved_names and not nnx.is_graph(live)):
        attributes = attributes_of(live)
        return None if attributes is None else attributes.children
    return None


def _renumbered(saved: Node | None, template: Node, names: Names) -> dict[Hashable, Hashable]:
    """Return the new key of each saved child, or nothing if their positions are to be trusted.

    `names` has the attributes of the template node's children.
    """
    positions = {name: position for position, name in enumerate(names) if name is not None}
    saved_names = {} if saved is None else _saved_names(saved, template, names)
    new_keys: dict[Hashable, Hashable] = {}
    for key, name in saved_names.items():
        if name in positions:
            new_keys[key] = positions.pop(name)

    template_keys = _keys_with_content(template)
    unmatched_saved = [key for key in saved_names if key not in new_keys]
    unmatched_template = set(template_keys).difference(new_keys.values())
    if saved is not None and not (unmatched_saved or unmatched_template):
        return new_keys
    # Some names are unknown or have changed. If nothing speaks against the positions, use those.
    has_moved = any(old != new for old, new in new_keys.items())
    has_fixed_order = len(names) == 1 or not has_no_fixed_order(type(template.live))
    if has_fixed_order and not has_moved:
        return {}
    if saved is None or (unmatched_saved and unmatched_template):
        wanted = [
            name or str(position)
            for position, name in enumerate(names)
            if position in template_keys
        ]
        raise UnknownOrderError(
            f"its children ({some(sorted(wanted))}) have no fixed order, and nothing tells which "
            "saved one is which"
        )
    # A saved child that the template lacks gets a text as its key. Its number may now be another's.
    return new_keys | {key: saved_names[key] or f"saved {key}" for key in unmatched_saved}


def _saved_names(saved: Node, template: Node, names: Names) -> dict[Hashable, str | None]:
    """Return the attribute that held each saved child, by key, for those that are not None."""
    saved_keys = _keys_with_content(saved)
    template_keys = _keys_with_content(template)
    wanted = {name for position, name in enumerate(names) if position in template_keys}
    # The saved keys may be the names themselves, as after a `rename`, or in another format.
    if wanted and wanted.issubset(saved_keys):
        return {key: key if isinstance(key, str) else None for key in saved_keys}
    recorded: dict[Hashable, str | None] = {}
    if saved.attributes is not None:
        recorded.update(enumerate(saved.attributes.children))
    return {key: recorded.get(key) for key in saved_keys}


def _keys_with_content(node: Node) -> list[Hashable]:
    """Return the keys of the children that are not None."""
    items = zip(node.keys, node.children, strict=True)
    return [key for key, child in items if not (type(child) is Node and child.kind == "none")]


def build_in_order(cls: type, node: Node, static: Any, children: Sequence[Any]) -> Any:
    """Build an instance of `cls` with each saved child and static item in the place that it had.

    If that cannot be made sure of, this raises `UnknownOrderError`, or whatever the class raises.
    """
    if node.attributes is not None:
        return _build_by_attributes(cls, node.attributes, static, children)
    if has_no_fixed_order(cls):
        raise UnknownOrderError
    built = unflatten(cls, static, children)
    if len(children) < 2:
        return built
    # The class may give its children the same keys as it did at the save, but in another order.
    keys, _, _ = keyed_children(built)
    if tuple(keys) == tuple(node.keys) or set(keys) != set(node.keys):
        return built
    if len(static_items(static)) > 1:
        # The items of its static data may have moved too, and those have no keys to go by.
        raise UnknownOrderError
    by_key = dict(zip(node.keys, children, strict=True))
    return unflatten(cls, static, [by_key[key] for key in keys])


def _build_by_attributes(cls: type, saved: Attributes, static: Any, children: Sequence[Any]) -> Any:
    """Build an instance with each child and static item in the attribute that `saved` names."""
    items = static_items(static)
    if len(saved.children) != len(children) or len(saved.static) != len(items):
        raise UnknownOrderError

    # The saved order is usually still right, so try it, and see where everything ends up.
    try:
        built = unflatten(cls, static, children)
        current = attributes_of(built)
    except Exception:  # The class may refuse the parts only because they are in another order.
        built = None
        current = None
    if built is not None and not has_no_fixed_order(cls):
        if current is None:
            return built
        children_moved = _has_moved(saved.children, current.children)
        if not children_moved and not _has_moved(saved.static, current.static):
            return built

    # Find the order that the class has now. Markers show it best, if the class accepts them.
    probed = probe(cls, static, len(children))
    if current is None or any(probed.static) or (any(probed.children) and not items):
        current = probed
    children, child_names = _reordered(children, saved.children, current.children)
    items, item_names = _reordered(items, saved.static, current.static)
    built = unflatten(cls, type(static)(items) if items else static, children)

    # That order was inferred, so check that each part is really in its attribute.
    result = attributes_of(built)
    if result is None or not _are_in_place(children, child_names, result.children):
        raise UnknownOrderError
    static_may_move = has_no_fixed_order(cls) or _has_moved(saved.static, result.static)
    if static_may_move and not _are_in_place(items, item_names, result.static):
        raise UnknownOrderError
    return built


def _has_moved(saved: Names, current: Names) -> bool:
    """Tell whether an attribute that both sides name is now at another position."""
    return any(
        name is not None and name in current and current[position] != name
        for position, name in enumerate(saved)
    )


def _reordered(parts: Sequence[Any], saved: Names, current: Names) -> tuple[list[Any], Names]:
    """Return saved parts, and their saved names, in the order of `current`."""
    order = places(saved, current)
    return [parts[position] for position in order], tuple(saved[position] for position in order)


def _are_in_place(parts: Sequence[Any], saved: Names, current: Names) -> bool:
    """Tell whether each part that is not None is known to be in the attribute that held it."""
    return all(
        part is None or (saved_name is not None and saved_name == current_name)
        for part, saved_name, current_name in zip(parts, saved, current, strict=True)
    )
