"""Let the arguments of a restore refer to flat names in either of two forms.

Formats such as safetensors have no tree, but "flat" names such as `h.0.weight`. A template, `at`,
`rename` or `select` may be written for those names as they are, or for their "nested" form,
`h/0/weight`. Nothing says which is meant, so the likelier form is tried first, and then the other.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxckpt.errors import MismatchError
from jaxckpt.tree import rearrange
from jaxckpt.tree.mismatch_errors import TemplateMismatchError
from jaxckpt.tree.outline import Child, leaves
from jaxckpt.tree.paths import KeyPath, format_path, key_text, parse_path, split_names
from jaxckpt.tree.wanted import TreeChanges

T = TypeVar("T")

_FLAT = "flat"
_NESTED = "nested"


def with_either_naming(
    root: Child,
    separator: str | None,
    changes: TreeChanges,
    attempt: Callable[[Child, TreeChanges], T],
) -> T:
    """Call `attempt` on a saved tree in the likelier form, and in the other if that does not fit.

    Args:
        root: The saved tree, with its names as the file has them.
        separator: What joins the levels of a flat name. None if the format has no such names.
        changes: The arguments of the restore.
        attempt: Applies the arguments to a tree, and raises `MismatchError` if they do not fit.
    """
    if separator is None:
        return attempt(root, changes)
    forms = [_FLAT, _NESTED]
    renames_by_function = False
    if callable(changes.rename):
        renames_by_function = True
        # The cache makes sure that the user's function is asked about each name only once.
        changes = dataclasses.replace(changes, rename=functools.cache(changes.rename))
        forms = _forms_for_function(root, separator, changes)

    def attempt_as(form: str) -> T:
        if form == _FLAT:
            return attempt(root, changes)
        return attempt(rearrange.nested(root, separator, changes.at), changes)

    try:
        return attempt_as(forms[0])
    except MismatchError as first_error:
        # If all the paths matched, and only shapes or dtypes did not, the form was the right one.
        if len(forms) == 1 or not getattr(first_error, "_paths_differ", True):
            raise
        first_lists_leaves = isinstance(first_error, TemplateMismatchError)
        try:
            return attempt_as(forms[1])
        except TemplateMismatchError as second_error:
            # A list of leaves says more than the complaint that a path was not found.
            raise (first_error if first_lists_leaves else second_error) from None
        except MismatchError:
            raise first_error from None
        except Exception:
            # The user's function may know only the first form, and fail in any way on the second.
            if renames_by_function and first_lists_leaves:
                raise first_error from None
            raise


def _forms_for_function(root: Child, separator: str, changes: TreeChanges) -> list[str]:
    """Return the forms of the names that a `rename` function may be written for, likeliest first.

    The function is asked about the file's own names first. If it leaves each of them in one piece,
    it is asked about their nested form too. Otherwise a function that was written for that form
    would change nothing, and nobody would be told.
    """
    rename: Any = changes.rename

    def is_flat(path: KeyPath) -> bool:
        return any(separator in key_text(key) for key in path)

    try:
        subtree = root if changes.at is None else rearrange.subtree(root, changes.at)
    except MismatchError:  # `at` leads into a flat name.
        return [_NESTED]
    flat_paths = [path for path, _ in leaves(subtree) if is_flat(path)]
    nested_paths = [split_names(path, [separator]) for path in flat_paths]
    try:
        flat_answers = [rename(format_path(path)) for path in flat_paths]
    except LookupError:  # The function looks names up in a table, which may have the other form.
        return [_FLAT] if _answers(rename, nested_paths) is None else [_NESTED]
    if not any(is_flat(parse_path(answer)) for answer in flat_answers):
        return [_FLAT]  # It has taken every flat name apart itself.

    keeps_names_whole = all(
        format_path(path) in str(answer)
        for path, answer in zip(flat_paths, flat_answers, strict=True)
    )
    # Where the separator is a slash, the nested form is what the file itself has.
    if keeps_names_whole or separator == "/":
        nested_answers = _answers(rename, nested_paths)
        if nested_answers:
            split_flat_answers = [split_names(parse_path(new), [separator]) for new in flat_answers]
            does_more_when_nested = nested_answers not in (split_flat_answers, nested_paths)
            if does_more_when_nested and not any(map(is_flat, nested_answers)):
                return [_NESTED]
    return [_FLAT, _NESTED]


def _answers(rename: Callable[[str], Any], paths: list[KeyPath]) -> list[KeyPath] | None:
    """Return where a function moves some paths, or None if it does not know them."""
    try:
        return [tuple(map(key_text, parse_path(rename(format_path(path))))) for path in paths]
    except Exception:
        return None
