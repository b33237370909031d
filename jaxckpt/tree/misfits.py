"""The error for a template that does not fit: every leaf that differs, and what cures them all."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.text import argument, some, titled_text
from jaxckpt.tree.moves import find_moves
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, format_path, is_below, label
from jaxckpt.tree.wanted import Choices

_MOST_PATTERNS = 20
_FEW_PATTERNS = 3
_Advice = tuple[str, dict[str, Any]]
"""What to do, and the arguments that do it."""


class Misfit(NamedTuple):
    """One leaf, or one node's static data, that does not fit."""

    path: KeyPath
    text: str
    kind: Literal["missing", "extra", "form", "dtype", "unselected", "static", "order"]
    """`dtype` means that a cast to the template's cures it."""
    abstract: bool = False
    """Whether the template has no value to keep there."""
    form: str = ""
    """The type and shape of a leaf that is missing or extra."""


class TemplateMismatchError(MismatchError):
    """A checkpoint was matched to a template leaf by leaf, and some do not fit."""

    _paths_differ = False
    """Whether one side has a path that the other lacks."""
    _listing = ""
    """The start of the message, which lists the leaves and gives no advice."""


def nothing_matches(own: Sequence[KeyPath], saved: Sequence[KeyPath]) -> TemplateMismatchError:
    """Return the error for a restore whose `allow_` patterns would let it return nothing saved."""
    ours, theirs = (some(list(map(label, paths)), 3) or "no leaf" for paths in (own, saved))
    return TemplateMismatchError(
        f"no leaf matches the template, so nothing would be restored. The template has {ours}, and "
        f"the checkpoint has {theirs}. Check the path, or move the saved leaves with at= or "
        "rename=.",
        _paths_differ=True,
    )


def refusal(
    misfits: Sequence[Misfit], fitting: Collection[KeyPath], total: int, choices: Choices
) -> TemplateMismatchError:
    """Return the error for some misfits. `fitting` has the paths of the leaves that do fit."""
    paths = dict.fromkeys(one.path for one in misfits)
    title = f"it does not fit the template ({len(paths):,} of {total:,} leaves)"
    lines = [titled_text(title, [(label(one.path), one.text) for one in misfits], 200)]
    arguments: dict[str, Any] = {}
    kinds = {one.kind for one in misfits}
    cast = [one.path for one in misfits if one.kind == "dtype"]
    reshaped = [one for one in misfits if one.kind == "form"]
    unpaired = [one for one in misfits if one.kind in ("missing", "extra")]
    if cast:
        lines.append('A dtype that differs is cast by dtype="like".')
        arguments["dtype"] = "like"
    if "unselected" in kinds:
        lines.append("Give the template arrays for the leaves that are left out, or select them.")
    if "static" in kinds:
        lines.append("Build the template with the saved names, order and shapes.")
    if unordered := [one.path for one in misfits if one.kind == "order"]:
        example = {format_path((*unordered[0], 0)): format_path((*unordered[0], "NAME"))}
        lines.append(
            "A restore without a template shows the saved children by number. Give each of them "
            f"its name, as in {argument('rename', example)}."
        )
    if len(set(map(format_path, paths))) < len(paths):
        lines.append('A path that is listed twice has keys of two types, as 0 and "0" are.')
    # These come last, since they may give up saved values.
    losses = [
        advise(some_misfits, [*fitting, *cast], choices)
        for advise, some_misfits in [(_for_paths, unpaired), (_for_forms, reshaped)]
        if some_misfits
    ]
    for text, cure in sorted(losses, key=lambda advice: bool(advice[1])):
        lines.append(text)
        arguments |= cure
    leaves = tuple(map(format_path, paths))
    return TemplateMismatchError(
        "\n".join(lines),
        leaves=leaves,
        arguments=arguments,
        _paths_differ=bool(unpaired),
        _listing=lines[0],
    )


def _for_forms(misfits: Sequence[Misfit], fitting: Sequence[KeyPath], choices: Choices) -> _Advice:
    """Advise on leaves that both sides have, in another shape or type."""
    groups = _groups([one.path for one in misfits], fitting)
    if not fitting or len(groups) > _MOST_PATTERNS:
        return f"Change the template{' or the mapping' * bool(choices.mapping)} to fit.", {}
    if any(one.abstract for one in misfits):
        reason = "An abstract leaf has no value to keep, so it cannot be left out."
        return f"Change the template to fit. {reason}", {}
    select = choices.select_without(
        format_path(below[0]) if len(below) == 1 else f"{format_path(top)}/**"
        for top, below in groups.items()
    )
    cure = argument("select", select)
    text = f"To keep the template's values for them, and lose the saved ones, pass {cure}."
    return text, {"select": select}


def _for_paths(misfits: Sequence[Misfit], fitting: Sequence[KeyPath], choices: Choices) -> _Advice:
    """Advise on leaves that only one side has."""
    missing = {one.path: one.form for one in misfits if one.kind == "missing"}
    extra = {one.path: one.form for one in misfits if one.kind == "extra"}
    allow = _allowing(list(missing), list(extra), fitting, choices)
    effects = ["keep the template's values for those that are not saved"] * bool(missing)
    effects += ["pass over those that the template lacks"] * bool(extra)
    spelled = ", ".join(argument(name, value) for name, value in allow.items())
    text = f"To {' and '.join(effects)}, pass {spelled}." * bool(allow)
    if choices.mapping is not None:
        cure = "The saved paths are shown as the mapping gives them. It may lack an entry."
        return f"{cure} {text}".rstrip(), allow
    moves = find_moves(extra, missing, fitting) if choices.rename is None else {}
    if 0 < len(moves) <= _MOST_PATTERNS:
        rename = {format_path(old): format_path(new) for old, new in moves.items()}
        tops = set(moves.values())
        arrived = {path for path in missing if path in tops or is_below(path, tops)}
        rest = [path for path in missing if path not in arrived]
        also = _allowing(rest, [], [*fitting, *arrived], choices) if rest else {}
        if also or not rest:
            given = "".join(f", {argument(name, value)}" for name, value in also.items())
            moved = f"If they have only moved, pass {argument('rename', rename)}{given}. {text}"
            return moved.rstrip(), {"rename": rename} | also
    if allow:
        return text, allow
    if choices.at is not None or choices.rename is not None:
        return "The saved paths are shown as they are after moving. Make both sides agree.", {}
    return "Change the template to fit, or move the saved leaves with at= or rename=.", {}


def _allowing(
    missing: list[KeyPath], extra: list[KeyPath], fitting: Sequence[KeyPath], choices: Choices
) -> dict[str, Any]:
    """Return the `allow_` arguments that let some leaves pass, if a few patterns do."""
    found: dict[str, Any] = {}
    sides: dict[Any, list[KeyPath]] = {"allow_missing": missing, "allow_extra": extra}
    for name, paths in sides.items():
        tops = list(_groups(paths, fitting))
        patterns = list(map(format_path, tops))
        by_name = list(dict.fromkeys(f"**/{format_path(top[-1:])}" for top in tops))
        if len(patterns) > max(_FEW_PATTERNS, len(by_name)):
            selection = Selection(by_name)
            patterns = patterns if any(path in selection for path in fitting) else by_name
        if not fitting or len(patterns) > _MOST_PATTERNS:
            return {}
        if patterns:
            found[name] = choices.also_allowing(name, patterns)
    return found if all(found.values()) else {}


def _groups(paths: Sequence[KeyPath], spared: Sequence[KeyPath]) -> dict[KeyPath, list[KeyPath]]:
    """Return the fewest subtrees that hold some leaves and none of the spared, each with those."""
    needed = ancestors(spared).union(spared)
    under: dict[KeyPath, list[KeyPath]] = {}
    for path in paths:
        tops = (path[:depth] for depth in range(1, len(path)) if path[:depth] not in needed)
        under.setdefault(next(tops, path), []).append(path)
    return under
