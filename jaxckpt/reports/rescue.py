"""The `select` that reads what is left of a damaged checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.reports.leaves import leaves_of
from jaxckpt.sources.base import Damage, Source
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, format_path

_FEW = 20


class Rescue(NamedTuple):
    """How to read the sound leaves.

    Attributes:
        select: The patterns that take them, or None if none is left.
        folder: The checkpoint that they are for, if that is one step of a run.
    """

    select: str | list[str] | None
    folder: str | None = None


def rescue_of(source: Source, damage: Sequence[Damage]) -> Rescue | None:
    """Return how to go without the damaged leaves, or None if the damage is in no leaf."""
    named = {one.path for one in damage if one.path is not None}
    if not named:
        return None
    leaves = leaves_of(source.outline)
    # Damage is listed under the first path of an array, and its ties share it.
    hurt = [leaf.path for leaf in leaves if leaf.path in named or leaf.tied_to in named]
    lost = set(hurt)
    sound = [leaf.path for leaf in leaves if leaf.path not in lost]
    if not sound or not hurt:
        return Rescue(None) if hurt else None
    patterns = [f"!{format_path(path)}" for path in hurt]
    if len(patterns) > _FEW:
        without = [f"!{top}" for top in _subtrees(hurt, sound)]
        patterns = min(without, _subtrees(sound, hurt), key=len)
    # Some names, such as the empty one, have no pattern of their own.
    selection = Selection(patterns, source.facts.separator)
    if any(path in selection for path in hurt) or not all(path in selection for path in sound):
        return None
    return Rescue(patterns[0] if len(patterns) == 1 else patterns)


def _subtrees(paths: Sequence[KeyPath], others: Sequence[KeyPath]) -> list[str]:
    """Return the largest subtrees that hold all of some leaves, and none of the others."""
    mixed = ancestors(others)
    tops = (next(p[:n] for n in range(1, len(p) + 1) if p[:n] not in mixed) for p in paths)
    return [format_path(top) for top in dict.fromkeys(tops)]
