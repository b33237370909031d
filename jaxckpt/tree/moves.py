"""Guess the `rename` for saved leaves that a template has under other paths.

The guess is only ever offered as advice in an error, and never applied.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxckpt.tree.paths import KeyPath, ancestors, is_below

_Forms = Mapping[KeyPath, str]
"""The type and shape of each leaf."""
_Content = frozenset[tuple[KeyPath, str]]
"""The leaves of a subtree: the path of each from the subtree's root, and its type and shape."""


def find_moves(old: _Forms, new: _Forms, staying: Sequence[KeyPath]) -> dict[KeyPath, KeyPath]:
    """Return the prefixes that take every old leaf to a new one, or none if that is in doubt.

    A subtree moves to the only one with the same content, or else to the only such sibling.

    Args:
        old: The leaves that only the checkpoint has.
        new: The leaves that only the template has.
        staying: The leaves that fit where they are, so that no node above them may move.
    """
    if len(old) > len(new):
        return {}
    # If new leaves will be left over, as when an optimiser has been wrapped in another, a single
    # leaf may well have the shape of one of them by chance.
    fewest_leaves = 1 if len(old) == len(new) else 2
    fixed = ancestors(staying).union(staying)
    by_content: dict[_Content, list[KeyPath]] = defaultdict(list)
    by_parent_and_content: dict[tuple[KeyPath, _Content], list[KeyPath]] = defaultdict(list)
    for top, content in _subtrees(new).items():
        by_content[content].append(top)
        by_parent_and_content[top[:-1], content].append(top)

    moves: dict[KeyPath, KeyPath] = {}
    arrived: set[KeyPath] = set()
    # Short paths come first, so that a subtree moves as a whole where it can.
    for top, content in sorted(_subtrees(old).items(), key=lambda item: len(item[0])):
        if top in fixed or is_below(top, moves) or len(content) < fewest_leaves:
            continue
        targets = by_content[content]
        if len(targets) != 1:
            targets = by_parent_and_content[top[:-1], content]
        if len(targets) == 1:
            moves[top] = targets[0]
            arrived.update((*targets[0], *inner_path) for inner_path, _ in content)
    return moves if len(arrived) == len(old) else {}


def _subtrees(forms: _Forms) -> dict[KeyPath, _Content]:
    """Return the content of every subtree, single leaves included, by its path."""
    below = defaultdict(list)
    for path, form in forms.items():
        for depth in range(len(path) + 1):
            below[path[:depth]].append((path[depth:], form))
    return {top: frozenset(content) for top, content in below.items()}
