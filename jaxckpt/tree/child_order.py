"""Give saved children the order that their class has in this process, or find that nothing can."""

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
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.record import Record
from jaxckpt.tree.ties import Paths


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
        """Return a path as a pattern spells it, which must mean the same in every process."""
        if not self.names:
            return path
        keys: list[Any] = list(path)
        for depth, key in enumerate(path):
            names = self.names.get(path[:depth], ())
            if type(key) is int and key < len(names):
                keys[depth] = names[key] or key
        return tuple(keys)


def align(template: Paths, saved: Paths) -> Aligned:
    """Renumber the saved children that a template holds under the same attributes."""
    found = Aligned(saved, set(), {}, {})
    new_keys: dict[Node, dict[Hashable, Hashable]] = {}
    old_keys: dict[KeyPath, dict[Hashable, Hashable]] = {}
    for path, own in template.nodes.items():
        if not own.name or not own.keys or type(own.keys[0]) is not int:
            continue
        theirs = saved.nodes.get(_saved_path(path, old_keys))
        if (names := _own_names(own, theirs)) is None:
            continue
        if len(names) > 1 and has_no_fixed_order(type(own.live)):
            found.names[path] = names
        try:
            keys = _renumbered(theirs, own, names)
        except UnknownOrderError as error:
            found.doubts[path] = str(error)
            continue
        if theirs is not None and any(old != new for old, new in keys.items()):
            found.renumbered.add(path)
            new_keys[theirs] = keys
            old_keys[path] = {new: old for old, new in keys.items()}
    if not new_keys:
        return found

    def on_node(node: Node, children: list[Child]) -> Node:
        if (keys := new_keys.get(node)) is None:
            return with_children(node, children)
        by_key = dict(zip(node.keys, children, strict=True))
        moved = [by_key[key] for key in keys]
        return dataclasses.replace(node, keys=tuple(keys.values()), children=moved)

    return found._replace(saved=Paths(fold(saved.root, lambda leaf: leaf, on_node)))


def in_order_of(first: Outline, second: Outline) -> Outline:
    """Return the second outline with its children numbered as those of the first, where it can."""
    return Outline(align(Paths(first.root), Paths(second.root)).saved.root, second.arrays)


def _saved_path(path: KeyPath, old_keys: Mapping[KeyPath, Mapping[Hashable, Hashable]]) -> KeyPath:
    if not old_keys:
        return path
    return tuple(old_keys.get(path[:depth], {}).get(key, key) for depth, key in enumerate(path))


def _own_names(own: Node, saved: Node | None) -> Names | None:
    """Return the attributes of a template's children, if their order can be in question."""
    found = own.attributes
    if found is None and own.live is not None and type(own.live) is not Record:
        has_names = saved is not None and (saved.attributes or str in map(type, saved.keys))
        if has_no_fixed_order(type(own.live)) or (has_names and not nnx.is_graph(own.live)):
            found = attributes_of(own.live)
    return None if found is None else found.children


def _renumbered(saved: Node | None, own: Node, names: Names) -> dict[Hashable, Hashable]:
    """Return the new key of each saved child, or nothing if their positions are to be trusted."""
    positions = {name: position for position, name in enumerate(names) if name is not None}
    theirs = {} if saved is None else _saved_names(saved, own, names)
    keys: dict[Hashable, Hashable] = {
        key: positions.pop(name) for key, name in theirs.items() if name in positions
    }
    unplaced = [key for key in theirs if key not in keys]
    unfilled = set(_filled(own)).difference(keys.values())
    if saved is not None and not (unplaced or unfilled):
        return keys
    has_moved = any(old != new for old, new in keys.items())
    is_fixed = len(names) == 1 or not has_no_fixed_order(type(own.live))
    if is_fixed and not has_moved:
        return {}
    if saved is None or (unplaced and unfilled):
        wanted = some(sorted(name or str(n) for n, name in enumerate(names) if n in _filled(own)))
        raise UnknownOrderError(
            f"its children ({wanted}) have no fixed order, and nothing tells which saved one is "
            "which"
        )
    # What the template lacks must not take the number of another child.
    return keys | {key: theirs[key] or f"saved {key}" for key in unplaced}


def _saved_names(saved: Node, own: Node, names: Names) -> dict[Hashable, str | None]:
    """Return the attribute of each saved child but None. Keys count if they name all of `own`'s."""
    keys, filled = _filled(saved), _filled(own)
    wanted = {name for position, name in enumerate(names) if position in filled}
    if wanted and wanted.issubset(keys):
        return {key: key if isinstance(key, str) else None for key in keys}
    noted: dict[Hashable, str | None] = {}
    if saved.attributes is not None:
        noted.update(enumerate(saved.attributes.children))
    return {key: noted.get(key) for key in keys}


def _filled(node: Node) -> list[Hashable]:
    """Return the keys of the children that are not None."""
    items = zip(node.keys, node.children, strict=True)
    return [key for key, child in items if not (type(child) is Node and child.kind == "none")]


def build_in_order(cls: type, node: Node, static: Any, children: Sequence[Any]) -> Any:
    """Build a saved node with each child and each static item where it was, or raise."""
    if node.attributes is not None:
        return _build_by_attributes(cls, node.attributes, static, children)
    if has_no_fixed_order(cls):
        raise UnknownOrderError
    built = unflatten(cls, static, children)
    if len(children) < 2:
        return built
    keys = keyed_children(built)[0]
    if tuple(keys) == tuple(node.keys) or set(keys) != set(node.keys):
        return built
    if len(static_items(static)) > 1:  # Its order may have changed too, and it has no keys.
        raise UnknownOrderError
    by_key = dict(zip(node.keys, children, strict=True))
    return unflatten(cls, static, [by_key[key] for key in keys])


def _build_by_attributes(cls: type, saved: Attributes, static: Any, children: Sequence[Any]) -> Any:
    items = static_items(static)
    if (len(saved.children), len(saved.static)) != (len(children), len(items)):
        raise UnknownOrderError
    try:
        built = unflatten(cls, static, children)
        own = attributes_of(built)
    except Exception:  # It may refuse them only because they are in another order.
        built = own = None
    is_fixed = built is not None and not has_no_fixed_order(cls)
    if is_fixed and (own is None or not any(map(_has_moved, saved, own))):
        return built
    probed = probe(cls, static, len(children))
    if own is None or any(probed.static) or (any(probed.children) and not items):
        own = probed
    children, names = _reordered(children, saved.children, own.children)
    items, static_names = _reordered(items, saved.static, own.static)
    built = unflatten(cls, type(static)(items) if items else static, children)
    result = attributes_of(built)
    if result is None or not _agree(children, names, result.children):
        raise UnknownOrderError
    must_agree = has_no_fixed_order(cls) or _has_moved(saved.static, result.static)
    if must_agree and not _agree(items, static_names, result.static):
        raise UnknownOrderError
    return built


def _has_moved(saved: Names, own: Names) -> bool:
    return any(name is not None and name in own and own[n] != name for n, name in enumerate(saved))


def _reordered(parts: Sequence[Any], saved: Names, own: Names) -> tuple[list[Any], Names]:
    order = places(saved, own)
    return [parts[n] for n in order], tuple(saved[n] for n in order)


def _agree(parts: Sequence[Any], saved: Names, own: Names) -> bool:
    """Tell whether each part but None is known to be in the attribute that held it."""
    triples = zip(parts, saved, own, strict=True)
    return all(part is None or (name is not None and name == now) for part, name, now in triples)
