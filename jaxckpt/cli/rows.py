"""Leaves as the rows of a listing: an indented tree for people, or whole paths for grep."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.api.leaves import Leaf
from jaxckpt.tree.paths import KeyPath, format_path, label, split_names


class Row(NamedTuple):
    """A leaf, or a subtree with all its leaves."""

    text: str
    leaf: Leaf | None
    members: Sequence[Leaf]


def whole_paths(leaves: Sequence[Leaf]) -> Iterator[Row]:
    """Yield each leaf under its whole path, and a row before each subtree of the root."""
    subtrees: dict[KeyPath, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        subtrees[leaf.path[:1]].append(leaf)
    for top, members in subtrees.items():
        if len(members) > 1:
            yield Row(f"{format_path(top)}/", None, members)
        yield from (Row(label(leaf.path), leaf, [leaf]) for leaf in members)


def indented(leaves: Sequence[Leaf], separator: str | None) -> Iterator[Row]:
    """Yield a tree. Flat names, such as `h.0.weight`, branch at their separator."""
    flat = separator and all(len(leaf.path) == 1 for leaf in leaves)
    joint = separator if separator and flat else "/"
    paths = {leaf: split_names(leaf.path, [joint] if flat else []) for leaf in leaves}

    def text(keys: KeyPath) -> str:
        return joint.join(format_path([key]) for key in keys)

    # Each entry has some leaves, the number of leading keys that their paths share, how many of
    # those keys the rows above have printed, and the level of indentation.
    stack = [(members, 1, 0, 0) for members in _branches(leaves, paths, 0)]
    while stack:
        members, shared, shown, level = stack.pop()
        path = paths[members[0]]
        indent = "  " * level
        if len(members) == 1:
            yield Row(indent + (text(path[shown:]) if path else label(path)), members[0], members)
            continue
        branches = _branches(members, paths, shared)
        if len(branches) == 1:
            stack.append((members, shared + 1, shown, level))
        else:
            inner = [branch for branch in branches if len(paths[branch[0]]) > shared]
            # A flat name can be a leaf and also the start of other names.
            for (leaf,) in (branch for branch in branches if len(paths[branch[0]]) == shared):
                yield Row(indent + text(path[shown:shared]), leaf, [leaf])
            below = [leaf for branch in inner for leaf in branch]
            yield Row(indent + text(path[shown:shared]) + joint, None, below)
            stack += [(branch, shared + 1, shared, level + 1) for branch in inner]


def _branches(leaves: Sequence[Leaf], paths: dict[Leaf, KeyPath], depth: int) -> list[list[Leaf]]:
    """Group leaves by their key at some depth, last group first. One with no key stands alone."""
    groups: dict[object, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        groups[paths[leaf][depth : depth + 1] or leaf].append(leaf)
    return list(reversed(groups.values()))
