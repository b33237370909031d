"""Decide, without reading any data, what a restore returns at each leaf."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.tree import rearrange
from jaxckpt.tree.matching import match
from jaxckpt.tree.outline import Child, Outline, Value, leaves
from jaxckpt.tree.rebuild import rebuild
from jaxckpt.tree.values import decode_value
from jaxckpt.tree.wanted import Choices, Fit, Wanted, cast_dtype


@dataclass(frozen=True)
class Reader:
    """The process that restores, among those of its job."""

    index: int = 0
    count: int = 1
    alone: bool = True


def with_either_naming(
    outline: Outline, separator: str | None, attempt: Callable[[Outline], Any]
) -> Any:
    """Try something on a source's flat names, and failing that on their nested form."""
    try:
        return attempt(outline)
    except MismatchError as error:
        if separator is None:
            raise
        try:
            return attempt(Outline(rearrange.nested(outline.root, separator), outline.arrays))
        except MismatchError as other:
            # A list of leaves says more than the complaint that a path was not found.
            raise (other if "\n" in str(other) and "\n" not in str(error) else error) from None


def narrowed(root: Child, choices: Choices) -> Child:
    """Apply `at`, `rename` and `select`, keeping every process's `PerProcess` value."""
    root = root if choices.at is None else rearrange.subtree(root, choices.at)
    root = root if choices.rename is None else rearrange.renamed(root, choices.rename)
    return root if (selection := choices.selection) is None else rearrange.pruned(root, selection)


def fit(outline: Outline, like: Any, choices: Choices, reader: Reader, *, loose: bool) -> Fit:
    """Fit a saved tree to the arguments of `restore`.

    With `loose`, a path also matches a template's path that reads the same, as it must for a
    format that has only text keys.
    """
    root = outline.root if choices.at is None else rearrange.subtree(outline.root, choices.at)
    counts = (reader.count, 1) if reader.alone else (reader.count,)
    root, has_shares = rearrange.own_share(root, reader.index, counts)
    if choices.rename is not None:
        root = rearrange.renamed(root, choices.rename)
    selection = choices.selection
    if has_shares:
        rearrange.refuse_foreign_shares(root, selection, reader.count)
    if like is not None:
        loose = loose or choices.rename is not None
        return match(root, outline.arrays, like, choices, loose)
    if choices.follows_template:
        raise MismatchError('dtype="like" needs a template. Pass one as like=.')
    if selection is not None:
        root = rearrange.pruned(root, selection)
    specs, floating = outline.arrays, choices.floating_dtype()
    found = [
        decode_value(leaf.data)
        if isinstance(leaf, Value)
        else Wanted(path, leaf, specs[leaf], cast_dtype(specs[leaf], floating), None)
        for path, leaf in leaves(root)
    ]
    return Fit(found, lambda values: rebuild(root, values))
