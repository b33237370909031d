"""The error for a template that does not fit: every leaf that differs, and what cures them all.

A "misfit" is one difference between a template and a checkpoint. The error lists them, and then
advises arguments with which the restore would succeed. It also holds those as `error.arguments`.
Advice must never cost a leaf that does fit, so most functions here are given those, as `fitting`.

Where the template seems to have saved leaves under other paths, the advice is a guess at a
`rename`. That guess is only ever offered, and never applied. So is `allow_resize`, where arrays
differ in the length of one axis.

A checkpoint may list an array that we cannot read, such as one of an unknown dtype. Its outline may
then have a spec that only stands in for the real one. No template fits that, and a message about
shapes and dtypes alone would send the user the wrong way. So `with_reasons` adds why the array
cannot be read.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.text import argument, printable, some, titled_text
from jaxckpt.tree.outline import Outline
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, format_path, is_below, label
from jaxckpt.tree.wanted import TreeChanges

_MOST_PATTERNS = 20
_FEW_PATTERNS = 3
_MOST_REASONS = 3

_Advice = tuple[str, dict[str, Any]]
"""What to do, and the arguments that do it."""
_Forms = Mapping[KeyPath, str]
"""The type and shape of each leaf."""
_Content = frozenset[tuple[KeyPath, str]]
"""The leaves of a subtree: the path of each from the subtree's root, and its type and shape."""
Resize = Literal["grow", "cut", "forbidden"]
"""What `allow_resize` would do to a leaf. "forbidden" is a cut that a run has been asked for."""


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
    resize: Resize | None = None
    """For a leaf of another form, the resize to advise on, if one makes sense."""
    needs_cast: bool = False
    """Whether its dtype differs in a way that a cast would cure."""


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
    misfits: Sequence[Misfit], fitting: Collection[KeyPath], total: int, changes: TreeChanges
) -> TemplateMismatchError:
    """Return the error for some misfits among `total` leaves. Those in `fitting` do fit."""
    paths = dict.fromkeys(misfit.path for misfit in misfits)
    title = f"it does not fit the template ({len(paths):,} of {total:,} leaves)"
    listing = titled_text(title, [(label(misfit.path), misfit.text) for misfit in misfits], 200)
    lines = [listing]
    arguments: dict[str, Any] = {}

    kinds = {misfit.kind for misfit in misfits}
    if "dtype" in kinds or any(misfit.needs_cast for misfit in misfits):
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
    would_cut = any(misfit.resize == "forbidden" for misfit in misfits)
    if would_cut:
        lines.append(
            "In a run a leaf only grows, since its next saves would make a cut final. Give the "
            "template at least the saved lengths."
        )
    leaves = tuple(map(format_path, paths))
    if len(set(leaves)) < len(leaves):
        lines.append('A path that is listed twice has keys of two types, as 0 and "0" are.')

    # Advice that may give up saved values comes last, so that nobody follows it too early.
    advice = _advice_with_losses(misfits, fitting, changes)
    for text, cure in advice:
        lines.append(text)
        arguments |= cure
    advises_select = "select" in arguments
    if "allow_resize" in arguments and advises_select:
        # Either would cure the same leaves. To grow them loses nothing. But a leaf that has become
        # smaller is most often a new head, in which the old values would mean nothing.
        is_cut = any(misfit.resize == "cut" for misfit in misfits)
        del arguments["allow_resize" if is_cut else "select"]
    return TemplateMismatchError(
        "\n".join(lines),
        leaves=leaves,
        arguments=arguments,
        _paths_differ="missing" in kinds or "extra" in kinds,
        _listing=listing,
        _advises_select=advises_select,
        _would_cut=would_cut,
    )


def with_reasons(
    error: MismatchError, outline: Outline, problems: Mapping[int, str]
) -> MismatchError:
    """Return a mismatch, with the problem of each of its leaves that is an unreadable array.

    `problems` says, by the number of each unreadable array, why it cannot be read.
    """
    if not problems:
        return error
    # The template may be for only a subtree, so its paths are compared with the ends of the saved.
    misfits = tuple(map(_with_slashes, error.leaves))
    paths = outline.array_paths()
    reasons = [
        printable(f"{label(paths[number])} {problem}.")
        for number, problem in problems.items()
        if number in paths and _with_slashes(format_path(paths[number])).endswith(misfits)
    ]
    if not reasons:
        return error
    return MismatchError("\n".join([str(error), *reasons[:_MOST_REASONS]]), **vars(error))


def _with_slashes(path: str) -> str:
    """Return a path with a slash before each level, so that `a.b` and `a/b` are equal."""
    return "/" + path.replace(".", "/")


# --- Advice ---


def _advice_with_losses(
    misfits: Sequence[Misfit], fitting: Collection[KeyPath], changes: TreeChanges
) -> list[_Advice]:
    """Advise on the leaves that no cast can cure. Advice without arguments comes first."""
    fitting_once_cast = [*fitting, *(misfit.path for misfit in misfits if misfit.kind == "dtype")]
    unpaired = [misfit for misfit in misfits if misfit.kind in ("missing", "extra")]
    reshaped = [one for one in misfits if one.kind == "form" and one.resize != "forbidden"]
    advice = []
    if unpaired:
        advice.append(_advice_on_paths(unpaired, fitting_once_cast, changes))
    allow_resize = _allow_resize_for(reshaped, fitting_once_cast, changes)
    if allow_resize is not None:
        cure = argument("allow_resize", allow_resize)
        if reshaped[0].resize == "grow":
            text = (
                f"If they have only grown at their ends, pass {cure}. The new part keeps the "
                "template's values, or is zero where that is abstract."
            )
            advice.insert(0, (text, {"allow_resize": allow_resize}))
        else:
            text = f"To cut them at their ends, and lose the saved values there, pass {cure}."
            advice.append((text, {"allow_resize": allow_resize}))
    if reshaped:
        advice.append(_advice_on_forms(reshaped, fitting_once_cast, changes))
    return sorted(advice, key=lambda text_and_arguments: bool(text_and_arguments[1]))


def _allow_resize_for(
    misfits: Sequence[Misfit], fitting: Sequence[KeyPath], changes: TreeChanges
) -> str | list[str] | None:
    """Return the `allow_resize` that cures some leaves, if all grow or all are cut."""
    if {misfit.resize for misfit in misfits} not in ({"grow"}, {"cut"}):
        return None
    # The path of a tree that is one array is empty, and makes no pattern.
    patterns = [text or "**" for text in _patterns_for([one.path for one in misfits], fitting)]
    if len(patterns) > _MOST_PATTERNS:
        return None
    return changes.also_allowing("allow_resize", patterns)


def _advice_on_forms(
    misfits: Sequence[Misfit], fitting: Sequence[KeyPath], changes: TreeChanges
) -> _Advice:
    """Advise on leaves that both sides have, in another shape or type."""
    groups = _covering_subtrees([misfit.path for misfit in misfits], fitting)
    if not fitting or len(groups) > _MOST_PATTERNS:
        or_mapping = " or the mapping" if changes.mapping else ""
        return f"Change the template{or_mapping} to fit.", {}
    if any(misfit.abstract for misfit in misfits):
        reason = "An abstract leaf has no value to keep, so it cannot be left out."
        return f"Change the template to fit. {reason}", {}
    select = changes.select_without(
        format_path(below[0]) if len(below) == 1 else f"{format_path(top)}/**"
        for top, below in groups.items()
    )
    cure = argument("select", select)
    text = f"To keep the template's values for them, and lose the saved ones, pass {cure}."
    return text, {"select": select}


def _advice_on_paths(
    misfits: Sequence[Misfit], fitting: Sequence[KeyPath], changes: TreeChanges
) -> _Advice:
    """Advise on leaves that only one side has."""
    missing = {misfit.path: misfit.form for misfit in misfits if misfit.kind == "missing"}
    extra = {misfit.path: misfit.form for misfit in misfits if misfit.kind == "extra"}
    allow = _allow_arguments(list(missing), list(extra), fitting, changes)
    text = ""
    if allow:
        effects = []
        if missing:
            effects.append("keep the template's values for those that are not saved")
        if extra:
            effects.append("pass over those that the template lacks")
        spelled = ", ".join(argument(name, value) for name, value in allow.items())
        text = f"To {' and '.join(effects)}, pass {spelled}."

    if changes.mapping is not None:
        cure = "The saved paths are shown as the mapping gives them. It may lack an entry."
        return f"{cure} {text}".rstrip(), allow
    if changes.rename is None:
        by_renaming = _advice_to_rename(missing, extra, fitting, changes, alternative=text)
        if by_renaming is not None:
            return by_renaming
    if allow:
        return text, allow
    if changes.at is not None or changes.rename is not None:
        return "The saved paths are shown as they are after moving. Make both sides agree.", {}
    return "Change the template to fit, or move the saved leaves with at= or rename=.", {}


def _advice_to_rename(
    missing: dict[KeyPath, str],
    extra: dict[KeyPath, str],
    fitting: Sequence[KeyPath],
    changes: TreeChanges,
    alternative: str,
) -> _Advice | None:
    """Advise a `rename`, followed by the `alternative`, if the extra leaves seem to have moved."""
    moves = _find_moves(extra, missing, fitting)
    if not moves or len(moves) > _MOST_PATTERNS:
        return None
    rename = {format_path(old): format_path(new) for old, new in moves.items()}
    targets = set(moves.values())
    arrived = {path for path in missing if path in targets or is_below(path, targets)}
    still_missing = [path for path in missing if path not in arrived]
    allow = {}
    if still_missing:
        allow = _allow_arguments(still_missing, [], [*fitting, *arrived], changes)
        if not allow:
            return None
    given = "".join(f", {argument(name, value)}" for name, value in allow.items())
    text = f"If they have only moved, pass {argument('rename', rename)}{given}. {alternative}"
    return text.rstrip(), {"rename": rename} | allow


def _allow_arguments(
    missing: list[KeyPath], extra: list[KeyPath], fitting: Sequence[KeyPath], changes: TreeChanges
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
            arguments[name] = changes.also_allowing(name, patterns)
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


# --- Guessing a `rename` ---


def _find_moves(old: _Forms, new: _Forms, staying: Sequence[KeyPath]) -> dict[KeyPath, KeyPath]:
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
