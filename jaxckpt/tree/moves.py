"""Guess the `rename` for saved leaves that a template has under other paths."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxckpt.tree.paths import KeyPath, ancestors, is_below

_Forms = Mapping[KeyPath, str]
"""The type and shape of each leaf."""
_Content = frozenset[tuple[KeyPath, str]]


def find_moves(old: _Forms, new: _Forms, staying: Sequence[KeyPath]) -> dict[KeyPath, KeyPath]:
    """Return the prefixes that take every old leaf to a new one, or none if that is in doubt.

    A subtree moves to the only one with the same content, or else to the only such sibling. Where
    new leaves are left over, as when an optimiser has been wrapped, one leaf alone proves nothing.
    """
    if len(old) > len(new):
        return {}
    least = 1 if len(old) == len(new) else 2
    fixed = ancestors(staying).union(staying)
    places: dict[_Content, list[KeyPath]] = defaultdict(list)
    siblings: dict[tuple[KeyPath, _Content], list[KeyPath]] = defaultdict(list)
    for top, content in _subtrees(new).items():
        places[content].append(top)
        siblings[top[:-1], content].append(top)
    moves: dict[KeyPath, KeyPath] = {}
    arrived: set[KeyPath] = set()
    for top, content in sorted(_subtrees(old).items(), key=lambda item: len(item[0])):
        if top in fixed or is_below(top, moves) or len(content) < least:
            continue
        found = places[content] if len(places[content]) == 1 else siblings[top[:-1], content]
        if len(found) == 1:
            moves[top] = found[0]
            arrived.update((*found[0], *below) for below, _ in content)
    return moves if len(arrived) == len(old) else {}


def _subtrees(forms: _Forms) -> dict[KeyPath, _Content]:
    below = defaultdict(list)
    for path, form in forms.items():
        for depth in range(len(path) + 1):
            below[path[:depth]].append((path[depth:], form))
    return {top: frozenset(content) for top, content in below.items()}
