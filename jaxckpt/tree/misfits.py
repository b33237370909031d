"""The error for a template that does not fit: every leaf that differs, and what cures them all.

A "misfit" is one difference between a template and a checkpoint. The error lists them, and then
advises arguments with which the restore would succeed. It also holds those as `error.arguments`.
Advice must never cost a leaf that does fit, so most functions here are given those, as `fitting`.
"""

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
    """What is wrong:

    - "missing": only the template has the leaf;
    - "extra": only the checkpoint has it;
    - "form": its shape or type differs;
    - "dtype": only its dtype differs, and a cast would cure that;
    - "unselected": `select` leaves it out, and the template has no value to keep;
    - "static": a node's static data would give its arrays another meaning;
    - "order": a node's children cannot be told apart.
    """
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


def nothing_matches(template: Sequence[KeyPath], saved: Sequence[KeyPath]) -> TemplateMismatchError:
    """Return the error for a restore whose `allow_` patterns would let it return nothing saved."""
    in_template = some(list(map(label, template)), 3) or "no leaf"
    in_checkpoint = some(list(map(label, saved)), 3) or "no leaf"
    return TemplateMismatchError(
        "no leaf matches the template, so nothing would be restored. The template has "
        f"{in_template}, and the checkpoint has {in_checkpoint}. Check the path, or move the saved "
        "leaves with at= or rename=.",
        _paths_differ=True,
    )


def refusal(
    misfits: Sequence[Misfit], fitting: Collection[KeyPath], total: int, choices: Choices
) -> TemplateMismatchError:
    """Return the error for some misfits among `total` leaves. Those in `fitting` do fit."""
    paths = dict.fromkeys(misfit.path for misfit in misfits)
    title = f"it does not fit the template ({len(paths):,} of {total:,} leaves)"
    listing = titled_text(title, [(label(misfit.path), misfit.text) for misfit in misfits], 200)
    lines = [listing]
    arguments: dict[str, Any] = {}

    kinds = {misfit.kind for misfit in misfits}
    if "dtype" in kinds:
        lines.append('A dtype that differs is cast by dtype="like".')
        arguments["dtype"] = "like"
    if "unselected" in kinds:
        lines.append("Give the template arrays for the leaves that are left out, or select them.")
    if "static" in kinds:
        lines.append("Build the template with the saved names, order and shapes.")
    if "order" in kinds:
        node = next(misfit.path for misfit in misfits if misfit.kind == "order")
        example = {format_path((*node, 0)): format_path((*node, "NAME"))}
        lines.append(
            "A restore without a template shows the saved children by number. Give each of them "
            f"its name, as in {argument('rename', example)}."
        )
    leaves = tuple(map(format_path, paths))
    if len(set(leaves)) < len(leaves):
        lines.append('A path that is listed twice has keys of two types, as 0 and "0" are.')

    # Advice that may give up saved values comes last, so that nobody follows it too early.
    for text, cure in _advice_with_losses(misfits, fitting, choices):
        lines.append(text)
        arguments |= cure
    return TemplateMismatchError(
        "\n".join(lines),
        leaves=leaves,
        arguments=arguments,
        _paths_differ="missing" in kinds or "extra" in kinds,
        _listing=listing,
    )


def _advice_with_losses(
    misfits: Sequence[Misfit], fitting: Collection[KeyPath], choices: Choices
) -> list[_Advice]:
    """Advise on the leaves that no cast can cure. Advice without arguments comes first."""
    fitting_once_cast = [*fitting, *(misfit.path for misfit in misfits if misfit.kind == "dtype")]
    unpaired = [misfit for misfit in misfits if misfit.kind in ("missing", "extra")]
    reshaped = [misfit for misfit in misfits if misfit.kind == "form"]
    advice = []
    if unpaired:
        advice.append(_advice_on_paths(unpaired, fitting_once_cast, choices))
    if reshaped:
        advice.append(_advice_on_forms(reshaped, fitting_once_cast, choices))
    return sorted(advice, key=lambda text_and_arguments: bool(text_and_arguments[1]))


def _advice_on_forms(
    misfits: Sequence[Misfit], fitting: Sequence[KeyPath], choices: Choices
) -> _Advice:
    """Advise on leaves that both sides have, in another shape or type."""
    groups = _covering_subtrees([misfit.path for misfit in misfits], fitting)
    if not fitting or len(groups) > _MOST_PATTERNS:
        or_mapping = " or the mapping" if choices.mapping else ""
        return f"Change the template{or_mapping} to fit.", {}
    if any(misfit.abstract for misfit in misfits):
        reason = "An abstract leaf has no value to keep, so it cannot be left out."
        return f"Change the template to fit. {reason}", {}
    select = choices.select_without(
        format_path(below[0]) if len(below) == 1 else f"{format_path(top)}/**"
        for top, below in groups.items()
    )
    cure = argument("select", select)
    text = f"To keep the template's values for them, and lose the saved ones, pass {cure}."
    return text, {"select": select}


def _advice_on_paths(
    misfits: Sequence[Misfit], fitting: Sequence[KeyPath], choices: Choices
) -> _Advice:
    """Advise on leaves that only one side has."""
    missing = {misfit.path: misfit.form for misfit in misfits if misfit.kind == "missing"}
    extra = {misfit.path: misfit.form for misfit in misfits if misfit.kind == "extra"}
    allow = _allow_arguments(list(missing), list(extra), fitting, choices)
    text = ""
    if allow:
        effects = []
        if missing:
            effects.append("keep the template's values for those that are not saved")
        if extra:
            effects.append("pass over those that the template lacks")
        spelled = ", ".join(argument(name, value) for name, value in allow.items())
        text = f"To {' and '.join(effects)}, pass {spelled}."

    if choices.mapping is not None:
        cure = "The saved paths are shown as the mapping gives them. It may lack an entry."
        return f"{cure} {text}".rstrip(), allow
    if choices.rename is None:
        by_renaming = _advice_to_rename(missing, extra, fitting, choices, alternative=text)
        if by_renaming is not None:
            return by_renaming
    if allow:
        return text, allow
    if choices.at is not None or choices.rename is not None:
        return "The saved paths are shown as they are after moving. Make both sides agree.", {}
    return "Change the template to fit, or move the saved leaves with at= or rename=.", {}


def _advice_to_rename(
    missing: dict[KeyPath, str],
    extra: dict[KeyPath, str],
    fitting: Sequence[KeyPath],
    choices: Choices,
    alternative: str,
) -> _Advice | None:
    """Advise a `rename`, followed by the `alternative`, if the extra leaves seem to have moved."""
    moves = find_moves(extra, missing, fitting)
    if not moves or len(moves) > _MOST_PATTERNS:
        return None
    rename = {format_path(old): format_path(new) for old, new in moves.items()}
    targets = set(moves.values())
    arrived = {path for path in missing if path in targets or is_below(path, targets)}
    still_missing = [path for path in missing if path not in arrived]
    allow = {}
    if still_missing:
        allow = _allow_arguments(still_missing, [], [*fitting, *arrived], choices)
        if not allow:
            return None
    given = "".join(f", {argument(name, value)}" for name, value in allow.items())
    text = f"If they have only moved, pass {argument('rename', rename)}{given}. {alternative}"
    return text.rstrip(), {"rename": rename} | allow


def _allow_arguments(
    missing: list[KeyPath], extra: list[KeyPath], fitting: Sequence[KeyPath], choices: Choices
) -> dict[str, Any]:
    """Return the `allow_` arguments that let some leaves pass, if a few patterns do."""
    if not fitting:
        return {}
    arguments: dict[str, Any] = {}
    paths_by_argument: dict[Any, list[KeyPath]] = {"allow_missing": missing, "allow_extra": extra}
    for name, paths in paths_by_argument.items():
        patterns = _patterns_for(paths, fitting)
        if len(patterns) > _MOST_PATTERNS:
            return {}
        if patterns:
            arguments[name] = choices.also_allowing(name, patterns)
    return arguments if all(arguments.values()) else {}


def _patterns_for(paths: Sequence[KeyPath], fitting: Sequence[KeyPath]) -> list[str]:
    """Return few patterns that match some leaves, and none of those that fit."""
    tops = list(_covering_subtrees(paths, fitting))
    # One pattern such as `**/lora_a` may do in place of one for each layer.
    by_last_key = list(dict.fromkeys(f"**/{format_path(top[-1:])}" for top in tops))
    if len(tops) > max(_FEW_PATTERNS, len(by_last_key)):
        selection = Selection(by_last_key)
        if not any(path in selection for path in fitting):
            return by_last_key
    return list(map(format_path, tops))


def _covering_subtrees(
    paths: Sequence[KeyPath], spared: Sequence[KeyPath]
) -> dict[KeyPath, list[KeyPath]]:
    """Group leaves by the largest subtree above each that holds none of the `spared` leaves."""
    holding_spared = ancestors(spared).union(spared)
    groups: dict[KeyPath, list[KeyPath]] = {}
    for path in paths:
        above = (path[:depth] for depth in range(1, len(path)))
        top = next((ancestor for ancestor in above if ancestor not in holding_spared), path)
        groups.setdefault(top, []).append(path)
    return groups
