"""`at`, `rename` and `select`: each takes a tree of nodes and returns another."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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

_MAPPINGS = ("dict", "OrderedDict", "defaultdict")
_SEQUENCES = ("list", "tuple")


def subtree(root: Child, at: TypedPath) -> Child:
    """Return the subtree at a typed path."""
    typed = parse_path(at)
    keys, found = _Finder(root).follow(typed)
    if len(keys) == len(typed):
        return found
    there = f"holds {listing(found.keys)}" if isinstance(found, Node) else "is a leaf"
    raise MismatchError(f"there is nothing at {format_path(typed)!r}: {label(keys)} {there}.")


class _Finder:
    """Looks typed paths up in a tree. Text cannot show a type, so "0" finds the key 0 too."""

    def __init__(self, root: Child) -> None:
        self.root = root
        self._of = functools.cache(_positions)
        self._is_numbered = functools.cache(lambda node: set(map(type, node.keys)) == {int})

    def follow(self, typed: KeyPath) -> tuple[KeyPath, Child]:
        """Go down a typed path as far as it exists. Return the real keys, and where they lead."""
        keys, child = [], self.root
        for step in typed:
            if not isinstance(child, Node) or (position := self._of(child).get(step)) is None:
                break
            keys.append(child.keys[position])
            child = child.children[position]
        return tuple(keys), child

    def with_real_keys(self, typed: KeyPath) -> KeyPath:
        """Return a typed path with the tree's own keys as far as it exists, or beside them."""
        keys, reached = self.follow(typed)
        rest = list(typed[len(keys) :])
        is_number = rest and isinstance(rest[0], str) and rest[0].isdecimal()
        if is_number and isinstance(reached, Node) and self._is_numbered(reached):
            rest[0] = int(str(rest[0]))
        return (*keys, *rest)


def _positions(node: Node) -> dict[Hashable, int]:
    numbered = list(enumerate(node.keys))
    by_text: dict[Hashable, int] = {key_text(key): n for n, key in reversed(numbered)}
    return by_text | {key: n for n, key in numbered}


def listing(keys: Sequence[Hashable]) -> str:
    """Return the first few keys, for a message."""
    return some([format_path([key]) for key in keys], 8) or "nothing"


def check_patterns(selection: Selection, paths: Sequence[KeyPath]) -> None:
    """Refuse a pattern that matches nothing, since it is most likely mistyped."""
    if unused := selection.unused(paths):
        texts = list(dict.fromkeys(format_path(path) for path in paths[:5000] if path))
        near = difflib.get_close_matches(unused[0], texts, n=3, cutoff=0.3) or texts[:3]
        hint = f" Paths here look like {printable(', '.join(near))}." if near else ""
        raise MismatchError(f"select matches nothing with {', '.join(map(repr, unused))}.{hint}")


def _tips(root: Child) -> list[tuple[KeyPath, Child]]:
    """Return the leaves and the empty containers."""
    return [(p, c) for p, c in walk(root) if not (isinstance(c, Node) and c.children)]


def pruned(root: Child, selection: Selection, separator: str | None = None) -> Child:
    """Return the selected part of a tree. Every leaf keeps its path.

    With a `separator`, a pattern may lead into the names that `nested` has left joined.
    """
    paths = [path for path, _ in walk(root)]
    if separator is not None:
        paths += [split_names(path, [separator]) for path in paths if len(path) > 1]
    check_patterns(selection, paths)
    kept = (path in selection for path, _ in _tips(root))

    def on_node(node: Node, children: list[Child | None]) -> Child | None:
        if not children:
            return node if next(kept) else None
        items = {k: c for k, c in zip(node.keys, children, strict=True) if c is not None}
        return with_items(node, items) if items else None

    result = fold(root, lambda leaf: leaf if next(kept) else None, on_node)
    if result is None:
        raise MismatchError("select leaves nothing: its ! patterns drop all that the rest take.")
    return result


def with_items(node: Node | None, items: dict[Hashable, Child]) -> Node:
    """Return the nearest thing to `node` that can hold `items`."""
    if node is not None and len(items) == len(node.keys) and all(k in items for k in node.keys):
        return without_objects(node, [items[key] for key in node.keys])
    keys, children = tuple(items), list(items.values())
    if node is not None and node.kind in _MAPPINGS:
        return Node(node.kind, keys, children, node.name, node.static, identity=node.identity)
    if node is not None and node.kind in _SEQUENCES and set(keys) == set(range(len(keys))):
        return Node(node.kind, range(len(keys)), [items[i] for i in range(len(keys))])
    if node is not None and node.name:
        traits = node.settings, node.attributes
        return Node("custom", keys, children, node.name, None, None, None, *traits)
    return Node("dict", keys, children)


def renamed(root: Child, rename: Rename) -> Child:
    """Move leaves to new paths, all at once. Containers keep their class where they can."""
    tips, finder = _tips(root), _Finder(root)
    if isinstance(rename, Mapping):
        moves = _by_prefix(finder, rename, [path for path, _ in tips])
    elif callable(rename):
        moves = [_by_function(finder, rename, path, tip) for path, tip in tips]
    else:
        raise TypeError("rename takes {old_prefix: new_prefix}, or a function of the path")
    nodes = {path: child for path, child in walk(root) if isinstance(child, Node)}
    return _assemble(((new, old, tip) for new, (old, tip) in zip(moves, tips, strict=True)), nodes)


def _by_prefix(
    finder: _Finder, rename: Mapping[Any, TypedPath], paths: list[KeyPath]
) -> list[KeyPath]:
    rules = {parse_path(old): finder.with_real_keys(parse_path(new)) for old, new in rename.items()}
    real = {keys: old for old in rules if len(keys := finder.follow(old)[0]) == len(old)}
    used, root = set(real.values()), finder.root
    if unused := [repr(format_path(old)) for old in rules if old not in used]:
        top = f" The top level holds {listing(root.keys)}." if isinstance(root, Node) else ""
        raise MismatchError(f"rename finds nothing at {', '.join(unused)}.{top}")
    lengths = sorted(set(map(len, real)), reverse=True)

    def move(path: KeyPath) -> KeyPath:
        for length in lengths:
            if (old := real.get(path[:length])) is not None:
                return (*rules[old], *path[len(old) :])
        return path

    return [move(path) for path in paths]


def _by_function(
    finder: _Finder, rename: Callable[[str], TypedPath], path: KeyPath, tip: Child
) -> KeyPath:
    text = new = format_path(path)
    # A function that looks names up in a table knows the leaves, but not the empty containers.
    with contextlib.suppress(*([LookupError] if isinstance(tip, Node) else [])):
        new = rename(text)  # type: ignore[assignment]
    if not isinstance(new, str | tuple):
        raise TypeError(f"rename returned {new!r} for {text!r}. To leave leaves out, use select.")
    if new == text:
        return path
    typed = parse_path(new)
    if not isinstance(new, str):
        return typed
    # Text does not show that 0 is an int, so keys that kept their text keep their type.
    own = {key_text(key): key for key in path}
    return finder.with_real_keys(tuple(own.get(str(key), key) for key in typed))


def nested(root: Child, separator: str, at: TypedPath | None = None) -> Child:
    """Return a flat tree with names such as `h.0.weight` split into levels.

    A leaf cannot be a level too. So beside `x.weight`, the name `x.weight.absmax` becomes
    `x/weight.absmax`, unless `at` leads below `x/weight`, and so has no use for that leaf.
    """
    found = [(split_names(path, [separator]), path, leaf) for path, leaf in leaves(root)]
    NESTING.check(max((len(levels) for levels, _, _ in found), default=0), "A name in the file")
    if at is not None:
        above = ancestors([tuple(map(key_text, parse_path(at)))])
        found = [one for one in found if one[0] not in above] or found
    clashing = {levels for levels, _, _ in found} & ancestors(levels for levels, _, _ in found)

    def beside_leaf(levels: KeyPath) -> KeyPath:
        for depth in range(1, len(levels) if clashing else 0):
            if levels[:depth] in clashing:
                return (*levels[: depth - 1], separator.join(map(key_text, levels[depth - 1 :])))
        return levels

    return _assemble(((beside_leaf(levels), path, leaf) for levels, path, leaf in found), {})


def _assemble(
    moves: Iterable[tuple[KeyPath, KeyPath, Child]], nodes: Mapping[KeyPath, Node]
) -> Child:
    """Build a tree from (new path, old path, tip), modelled on the old `nodes`."""
    moves = _without_displaced_empties(list(moves))
    _refuse_collisions(moves)
    contents: dict[KeyPath, dict[Hashable, Any]] = {}
    for new, old, tip in moves:
        if not new:
            return tip
        for depth, key in enumerate(new):
            contents.setdefault(new[:depth], {})[key] = (old, tip)
    for path in sorted(contents, key=len, reverse=True):
        origins = {old[:-1] for old, _ in contents[path].values()}
        origin = origins.pop() if len(origins) == 1 else path
        items = {key: child for key, (_, child) in contents[path].items()}
        model = nodes.get(origin)
        if origin != path and model is not None and set(items).isdisjoint(model.keys):
            model = model if model.kind in _MAPPINGS else None
        node = with_items(model, items)
        if node.name and any(old[-1:] != (key,) for key, (old, _) in contents[path].items()):
            # These describe the old order.
            node = dataclasses.replace(node, settings=NO_SETTINGS, attributes=None)
        if not path:
            break
        contents[path[:-1]][path[-1]] = (origin or path, node)
    return node if contents else Node("dict", (), [])


def _without_displaced_empties(
    moves: list[tuple[KeyPath, KeyPath, Child]],
) -> list[tuple[KeyPath, KeyPath, Child]]:
    """Drop each empty container whose place something else takes, as an Optax chain has many."""
    empties = [move for move in moves if isinstance(move[2], Node)]
    if not empties:
        return moves
    taken = {new for new, _, tip in moves if not isinstance(tip, Node)}
    holders = ancestors(new for new, _, _ in moves)
    displaced = set()
    for move in empties:
        new = move[0]
        if new in holders or new in taken or is_below(new, taken):
            displaced.add(id(move))
        else:
            taken.add(new)
    return [move for move in moves if id(move) not in displaced]


def _refuse_collisions(moves: list[tuple[KeyPath, KeyPath, Child]]) -> None:
    taken: dict[KeyPath, KeyPath] = {}
    for new, old, _ in sorted(moves, key=lambda move: len(move[0])):
        for depth in range(len(new) + 1):
            if (other := taken.get(new[:depth])) is not None:
                raise MismatchError(
                    f"rename puts both {printable(label(other))} and {printable(label(old))} at "
                    f"{printable(label(new[:depth]))}. Rename one of them to another path."
                )
        taken[new] = old
