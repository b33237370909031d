"""Flat names, such as `h.0.weight`. An argument may mean them as they are, or as `h/0/weight`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxckpt.errors import MismatchError
from jaxckpt.tree import rearrange
from jaxckpt.tree.misfits import TemplateMismatchError
from jaxckpt.tree.outline import Child, leaves
from jaxckpt.tree.paths import KeyPath, format_path, key_text, parse_path, split_names
from jaxckpt.tree.wanted import Choices

T = TypeVar("T")

_FLAT, _NESTED = "flat", "nested"


def with_either_naming(
    root: Child, separator: str | None, choices: Choices, attempt: Callable[[Child, Choices], T]
) -> T:
    """Try something on a source's names in the form that is meant, and then in the other."""
    if separator is None:
        return attempt(root, choices)
    order = [_FLAT, _NESTED]
    if by_function := callable(choices.rename):
        choices = dataclasses.replace(choices, rename=functools.cache(choices.rename))
        order = _forms_for_function(root, separator, choices)

    def attempt_as(form: str) -> T:
        if form == _FLAT:
            return attempt(root, choices)
        return attempt(rearrange.nested(root, separator, choices.at), choices)

    try:
        return attempt_as(order[0])
    except MismatchError as error:
        by_leaf = isinstance(error, TemplateMismatchError)
        if len(order) == 1 or not getattr(error, "_paths_differ", True):
            raise
        try:
            return attempt_as(order[1])
        except TemplateMismatchError as other:
            # A list of leaves says more than the complaint that a path was not found.
            raise (error if by_leaf else other) from None
        except MismatchError:
            raise error from None
        except Exception:
            if not (by_function and by_leaf):
                raise
            raise error from None  # The function knows only the first form.


def _forms_for_function(root: Child, separator: str, choices: Choices) -> list[str]:
    """Return the forms of the names that a `rename` function may be written for, likeliest first.

    It is asked about the file's own names first. Only if it does not look inside them is it asked
    about their nested form, so that one that is written for that form does not idle in silence.
    """
    rename: Any = choices.rename

    def is_flat(path: KeyPath) -> bool:
        return any(separator in key_text(key) for key in path)

    try:
        below = root if choices.at is None else rearrange.subtree(root, choices.at)
    except MismatchError:
        return [_NESTED]
    paths = [path for path, _ in leaves(below) if is_flat(path)]
    split = [split_names(path, [separator]) for path in paths]
    try:
        given = [rename(format_path(path)) for path in paths]
    except LookupError:
        return [_FLAT] if _answers(rename, split) is None else [_NESTED]
    if not any(is_flat(parse_path(new)) for new in given):
        return [_FLAT]
    untouched = all(format_path(old) in str(new) for old, new in zip(paths, given, strict=True))
    # Where the separator is a slash, the nested form is what the file itself has.
    if (untouched or separator == "/") and (nested := _answers(rename, split)):
        same = [split_names(parse_path(new), [separator]) for new in given]
        if nested not in (same, split) and not any(map(is_flat, nested)):
            return [_NESTED]
    return [_FLAT, _NESTED]


def _answers(rename: Callable[[str], Any], paths: list[KeyPath]) -> list[KeyPath] | None:
    """Return where a function moves some paths, or None if it does not know them."""
    try:
        return [tuple(map(key_text, parse_path(rename(format_path(path))))) for path in paths]
    except Exception:
        return None
