"""`at`, `rename` and `select`: each takes a tree of nodes and returns another.

`subtree` applies `at`, `renamed` applies `rename`, and `pruned` applies `select`. `nested` turns
flat names into a tree. A "tip" is where a path ends: a leaf, or an empty container such as `None`.
Tips are what is selected and moved, so that empty containers are not lost on the way. A "typed"
path is one that a user wrote, whose keys may be text where the tree's are numbers.
"""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.limits import NESTING
from jaxckpt.text import printable, some
from jaxckpt.tree.outline import Child, Node, fold, leaves, walk, without_objects
from jaxckpt.tree.paths import (
    KeyPath,
    Rename,
    Selection,
    TypedPath,
    ancestors,
    format_path,
    is_below,
    key_text,
    label,
    parse_path,
    split_names,
)
from jaxckpt.tree.settings import NO_SETTINGS

NOTHING_LEFT = "select leaves nothing: its ! patterns drop all that the rest take."

_MAPPINGS = ("dict", "OrderedDict", "defaultdict")
_SEQUENCES = ("list", "tuple")

_Move = tuple[KeyPath, KeyPath, Child]
"""The new path of a tip, its old path, and the tip itself."""


def subtree(root: Child, at: TypedPath) -> Child:
    """Return the subtree at a typed path."""
    typed = parse_path(at)
    keys, reached = _Finder(root).follow(typed)
    if len(keys) == len(typed):
        return reached
    there = f"holds {listing(reached.keys)}" if isinstance(reached, Node) else "is a leaf"
    raise MismatchError(f"there is nothing at {format_path(typed)!r}: {label(keys)} {there}.")


class _Finder:
    """Looks typed paths up in a tree. Text cannot show a type, so "0" finds the key 0 too."""

    def __init__(self, root: Child) -> None:
        self.root = root
        # A `rename` looks up a path for every leaf, so each node's keys are examined only once.
        self._positions = functools.cache(_positions)
        self._has_integer_keys = functools.cache(_has_integer_keys)

    def follow(self, typed: KeyPath) -> tuple[KeyPath, Child]:
        """Go down a typed path as far as it exists. Return the real keys, and where they lead."""
        keys = []
        child = self.root
        for typed_key in typed:
            if not isinstance(child, Node):
                break
            position = self._positions(child).get(typed_key)
            if position is None:
                break
            keys.append(child.keys[position])
            child = child.children[position]
        return tuple(keys), child

    def with_real_keys(self, typed: KeyPath) -> KeyPath:
        """Return a typed path with the tree's own keys, as far as it exists in the tree.

        The first new key becomes an integer if it reads as one, and all its siblings are integers.
        """
        keys, reached = self.follow(typed)
        new_keys = list(typed[len(keys) :])
        if new_keys and isinstance(reached, Node):
            first = new_keys[0]
            if isinstance(first, str) and first.isdecimal() and self._has_integer_keys(reached):
                new_keys[0] = int(first)
        return (*keys, *new_keys)


def _positions(node: Node) -> dict[Hashable, int]:
    """Return the position of each child, both by its key and by the text of its key."""
    positions: dict[Hashable, int] = {}
    for position, key in enumerate(node.keys):
        positions.setdefault(key_text(key), position)
    # A real key wins over the text of another, as in a dict that has both 0 and "0".
    for position, key in enumerate(node.keys):
        positions[key] = position
    return positions


def _has_integer_keys(node: Node) -> bool:
    return set(map(type, node.keys)) == {int}


def listing(keys: Sequence[Hashable]) -> str:
    """Return the first few keys, for a message."""
    return some([format_path([key]) for key in keys], 8) or "nothing"


def check_patterns(selection: Selection, paths: Sequence[KeyPath]) -> None:
    """Refuse a pattern that matches nothing, since it is most likely mistyped."""
    unused = selection.unused(paths)
    if not unused:
        return
    # difflib is slow, so it sees only the first paths of a huge tree.
    texts = list(dict.fromkeys(format_path(path) for path in paths[:5000] if path))
    examples = difflib.get_close_matches(unused[0], texts, n=3, cutoff=0.3) or texts[:3]
    hint = f" Paths here look like {printable(', '.join(examples))}." if examples else ""
    raise MismatchError(f"select matches nothing with {', '.join(map(repr, unused))}.{hint}")


def tips(root: Child) -> list[tuple[KeyPath, Child]]:
    """Return the leaves and the empty containers."""
    return [
        (path, child)
        for path, child in walk(root)
        if not (isinstance(child, Node) and child.children)
    ]


def pruned(root: Child, selection: Selection, separator: str | None = None) -> Child:
    """Return the selected part of a tree. Every leaf keeps its path.

    With a `separator`, a pattern may lead into the names that `nested` has left joined.
    """
    paths = [path for path, _ in walk(root)]
    if separator is not None:
        paths += [split_names(path, [separator]) for path in paths if len(path) > 1]
    check_patterns(selection, paths)
    result = only(root, selection, with_items)
    if result is None:
        raise MismatchError(NOTHING_LEFT)
    return result


def only(
    root: Child, kept: Container[KeyPath], rebuilt: Callable[[Node, dict[Hashable, Child]], Node]
) -> Child | None:
    """Return a tree with just some tips, if it has any. `rebuilt` makes a node of what it keeps."""
    # `fold` gives no paths, but it meets the tips in this order. None stands for what is dropped.
    is_selected = (path in kept for path, _ in tips(root))

    def on_tip(tip: Child) -> Child | None:
        return tip if next(is_selected) else None

    def on_node(node: Node, children: list[Child | None]) -> Child | None:
        if not children:
            return on_tip(node)
        items = {
            key: child for key, child in zip(node.keys, children, strict=True) if child is not None
        }
        return rebuilt(node, items) if items else None

    result: Child | None = fold(root, on_tip, on_node)
    return result


def with_items(node: Node | None, items: dict[Hashable, Child]) -> Node:
    """Return a node that holds `items`, and is as much like `node` as it can be.

    A list with gaps becomes a dict. An instance of a class whose keys have changed keeps the name
    of its class but loses its static data, and so is restored as a `Record`.
    """
    keys = tuple(items)
    children = list(items.values())
    if node is None:
        return Node("dict", keys, children)
    if len(items) == len(node.keys) and all(key in items for key in node.keys):
        return without_objects(node, [items[key] for key in node.keys])
    if node.kind in _MAPPINGS:
        return Node(
            node.kind, keys, children, name=node.name, static=node.static, identity=node.identity
        )
    indices = range(len(keys))
    if node.kind in _SEQUENCES and set(keys) == set(indices):
        return Node(node.kind, indices, [items[index] for index in indices])
    if node.name:
        return Node(
            "custom",
            keys,
            children,
            name=node.name,
            settings=node.settings,
            attributes=node.attributes,
        )
    return Node("dict", keys, children)


def renamed(root: Child, rename: Rename) -> Child:
    """Move leaves to new paths, all at once. Containers keep their class where they can."""
    ends = tips(root)
    finder = _Finder(root)
    if isinstance(rename, Mapping):
        new_paths = _by_prefix(finder, rename, [path for path, _ in ends])
    elif callable(rename):
        new_paths = [_by_function(finder, rename, path, tip) for path, tip in ends]
    else:
        raise TypeError("rename takes {old_prefix: new_prefix}, or a function of the path")
    moves = [(new, old, tip) for new, (old, tip) in zip(new_paths, ends, strict=True)]
    old_nodes = {path: child for path, child in walk(root) if isinstance(child, Node)}
    return _assemble(moves, old_nodes)


def _by_prefix(
    finder: _Finder, rename: Mapping[Any, TypedPath], paths: list[KeyPath]
) -> list[KeyPath]:
    """Return the new form of each path. Of the old prefixes that it has, the longest counts."""
    rules = {parse_path(old): finder.with_real_keys(parse_path(new)) for old, new in rename.items()}
    typed_prefixes: dict[KeyPath, KeyPath] = {}  # By their real keys, for those that exist.
    for old in rules:
        keys, _ = finder.follow(old)
        if len(keys) == len(old):
            typed_prefixes[keys] = old
    used = set(typed_prefixes.values())
    unused = [repr(format_path(old)) for old in rules if old not in used]
    if unused:
        root = finder.root
        top = f" The top level holds {listing(root.keys)}." if isinstance(root, Node) else ""
        raise MismatchError(f"rename finds nothing at {', '.join(unused)}.{top}")
    lengths = sorted(set(map(len, typed_prefixes)), reverse=True)

    def move(path: KeyPath) -> KeyPath:
        for length in lengths:
            old = typed_prefixes.get(path[:length])
            if old is not None:
                return (*rules[old], *path[len(old) :])
        return path

    return [move(path) for path in paths]


def _by_function(
    finder: _Finder, rename: Callable[[str], TypedPath], path: KeyPath, tip: Child
) -> KeyPath:
    """Return the new path that a user's function gives to one tip."""
    text = format_path(path)
    try:
        new = rename(text)
    except LookupError:
        # A function that looks names up in a table knows the leaves, but not the empty containers.
        if isinstance(tip, Node):
            return path
        raise
    if not isinstance(new, str | tuple):
        raise TypeError(f"rename returned {new!r} for {text!r}. To leave leaves out, use select.")
    if new == text:
        return path
    typed = parse_path(new)
    if not isinstance(new, str):
        return typed
    # Text does not show that 0 is an int, so keys that kept their text keep their type.
    old_keys = {key_text(key): key for key in path}
    return finder.with_real_keys(tuple(old_keys.get(str(key), key) for key in typed))


def nested(root: Child, separator: str, at: TypedPath | None = None) -> Child:
    """Return a flat tree with names such as `h.0.weight` split into levels.

    A leaf cannot be a level too. So beside `x.weight`, the name `x.weight.absmax` becomes
    `x/weight.absmax`, unless `at` leads below `x/weight`, and so has no use for that leaf.
    """
    moves: list[_Move] = [
        (split_names(path, [separator]), path, leaf) for path, leaf in leaves(root)
    ]
    NESTING.check(max((len(new) for new, _, _ in moves), default=0), "A name in the file")
    if at is not None:
        above_at = ancestors([tuple(map(key_text, parse_path(at)))])
        remaining = [(new, old, leaf) for new, old, leaf in moves if new not in above_at]
        if remaining:
            moves = remaining
    new_paths = {new for new, _, _ in moves}
    clashing = new_paths & ancestors(new_paths)
    if clashing:
        moves = [(_beside_leaf(new, clashing, separator), old, leaf) for new, old, leaf in moves]
    return _assemble(moves, old_nodes={})


def _beside_leaf(path: KeyPath, leaf_paths: set[KeyPath], separator: str) -> KeyPath:
    """If a path leads through a leaf, join its keys from that leaf's on into one name again."""
    for depth in range(1, len(path)):
        if path[:depth] in leaf_paths:
            return (*path[: depth - 1], separator.join(map(key_text, path[depth - 1 :])))
    return path


def _assemble(moves: list[_Move], old_nodes: Mapping[KeyPath, Node]) -> Child:
    """Build a tree with each tip at its new path, and containers modelled on `old_nodes`."""
    moves = _without_displaced_empties(moves)
    _refuse_collisions(moves)
    if not moves:
        return Node("dict", (), [])
    # What each new container holds: by key, a child's old path and the child. For a child that is
    # itself a container, the entry only reserves its place in the order until it has been built.
    contents: dict[KeyPath, dict[Hashable, tuple[KeyPath, Child]]] = {}
    for new, old, tip in moves:
        if not new:
            return tip
        for depth, key in enumerate(new):
            contents.setdefault(new[:depth], {})[key] = (old, tip)
    # The deepest containers are built first, and the root last.
    for path in sorted(contents, key=len, reverse=True):
        origin, node = _new_container(path, contents[path], old_nodes)
        if path:
            contents[path[:-1]][path[-1]] = (origin or path, node)
    return node


def _new_container(
    path: KeyPath,
    content: dict[Hashable, tuple[KeyPath, Child]],
    old_nodes: Mapping[KeyPath, Node],
) -> tuple[KeyPath, Node]:
    """Build the container at a new path. Return the old path of its model, and the container.

    Its model is the old parent of its children if they had the same one, and else whatever stood
    at its own path.
    """
    old_parents = {old[:-1] for old, _ in content.values()}
    origin = old_parents.pop() if len(old_parents) == 1 else path
    items = {key: child for key, (_, child) in content.items()}
    model = old_nodes.get(origin)
    if origin != path and model is not None and model.kind not in _MAPPINGS:
        # With another path and none of the same keys, it is no longer that list or class.
        has_common_keys = not set(items).isdisjoint(model.keys)
        if not has_common_keys:
            model = None
    node = with_items(model, items)
    if node.name and any(old[-1:] != (key,) for key, (old, _) in content.items()):
        # The settings and attributes describe the children under their old keys.
        node = dataclasses.replace(node, settings=NO_SETTINGS, attributes=None)
    return origin, node


def _without_displaced_empties(moves: list[_Move]) -> list[_Move]:
    """Drop each empty container whose new path something else needs.

    The state of an Optax chain has many of them, and the user should not have to move each one out
    of the way.
    """
    if not any(isinstance(tip, Node) for _, _, tip in moves):
        return moves
    taken = {new for new, _, tip in moves if not isinstance(tip, Node)}
    containers = ancestors(new for new, _, _ in moves)
    kept = []
    for move in moves:
        new, _, tip = move
        if isinstance(tip, Node):
            if new in containers or new in taken or is_below(new, taken):
                continue
            taken.add(new)
        kept.append(move)
    return kept


def _refuse_collisions(moves: list[_Move]) -> None:
    """Refuse to put two tips at one path, or one below another."""
    taken: dict[KeyPath, KeyPath] = {}  # The old path of each tip so far, by its new one.
    for new, old, _ in sorted(moves, key=lambda move: len(move[0])):
        for depth in range(len(new) + 1):
            other = taken.get(new[:depth])
            if other is not None:
                raise MismatchError(
                    f"rename puts both {printable(label(other))} and {printable(label(old))} at "
                    f"{printable(label(new[:depth]))}. Rename one of them to another path."
                )
        taken[new] = old
