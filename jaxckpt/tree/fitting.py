"""Decide, without reading any data, what a restore returns at each leaf."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.text import argument, printable
from jaxckpt.tree import per_process, quantised, rearrange
from jaxckpt.tree.describe import is_opaque
from jaxckpt.tree.dtypes import cast_dtype, native
from jaxckpt.tree.flat_names import with_either_naming
from jaxckpt.tree.leaf_matching import meant_dtype
from jaxckpt.tree.matching import match
from jaxckpt.tree.misfits import TemplateMismatchError
from jaxckpt.tree.outline import Child, Outline, Value, leaves, walk
from jaxckpt.tree.paths import KeyPath, format_path, label, parse_path
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.rebuild import rebuild
from jaxckpt.tree.unreadable import with_reasons
from jaxckpt.tree.values import decode_value
from jaxckpt.tree.wanted import Choices, Fit, Fittable, Wanted


def fit(
    saved: Fittable,
    like: Any,
    choices: Choices,
    reader: Reader | None,
    through: Callable[[Child], Fittable] | None = None,
) -> Fit:
    """Apply `at`, `rename`, `through`, `select`, `dtype` and `like` to a saved tree, in that order.

    With no `reader`, every process's value of a `PerProcess` stays, as it must in a conversion.
    `through` returns what a mapping makes of a tree. The result fits the last that it returned.
    """
    if like is None:  # Only a template can pass over a leaf.
        choices = dataclasses.replace(choices, allow_extra=None)
    seen = saved

    def attempt(root: Child, choices: Choices) -> Fit:
        nonlocal seen
        root = _moved(root, choices, reader, saved)
        if like is None and reader is not None:
            root = per_process.as_lists(root, reader, choices)
        if through is not None:
            root = (seen := through(root)).outline.root
        if like is None:
            return _plain(root, choices, seen)
        try:
            return match(root, like, choices, seen, reader)
        except TemplateMismatchError as error:
            raise _without_advice_on_scales(error, root, seen) from None

    def as_it_is() -> Fit:
        return with_either_naming(saved.outline.root, saved.separator, choices, attempt)

    try:
        fitted: Fit | None = as_it_is()
    except MismatchError as error:
        # Behind a mapping, the template says nothing of the file's own tree.
        if not saved.retell(like if through is None else None, choices):
            raise with_reasons(error, seen.outline, seen.unreadable()) from None
        fitted = None
    if fitted is not None and fitted.missing and through is None:
        # A leaf that may be missing must still get its value, if the second reading has one.
        with contextlib.suppress(MismatchError):
            fitted = None if saved.retell(like, choices) else fitted
    fitted = fitted or as_it_is()
    arrays = (one.array for one in fitted.leaves if type(one) is Wanted)
    if seen.untie_changed(array for array in arrays if type(array) is int):
        fitted = as_it_is()
    if choices.dtype is not None:
        _refuse_casts_of_codes(fitted, saved.outline, seen)
    if problems := seen.unreadable():
        wanted = ((one.path, one.array) for one in fitted.leaves if type(one) is Wanted)
        refuse_unreadable(wanted, problems, choices, len(fitted.leaves))
    return fitted


def _refuse_casts_of_codes(fitted: Fit, stored: Outline, seen: Fittable) -> None:
    """Refuse to give the codes or scales of a quantised model another dtype."""
    if (found := seen.quantisation()) is None:
        return
    cast = [
        one.path
        for one in fitted.leaves
        if type(one) is Wanted and type(one.array) is int
        for array in seen.stored_arrays(one.array)
        if array in found and native(stored.arrays[array].dtype) != native(one.dtype)
    ]
    if cast:
        raise quantised.cast_refusal(found, list(dict.fromkeys(cast)))


def _without_advice_on_scales(
    error: TemplateMismatchError, root: Child, seen: Fittable
) -> TemplateMismatchError:
    """Replace the usual advice if it would cast codes, or part them from their scales."""
    if (found := seen.quantisation()) is None or error.arguments.keys() == {"rename"}:
        return error
    # A template may spell a saved path with other separators, or end it in a Variable's `value`.
    misfits = {quantised.levels(parse_path(path)) for path in error.leaves}
    are_misfits = {
        quantised.levels(path) in misfits
        for path, leaf in leaves(root)
        if type(leaf) is int and any(array in found for array in seen.stored_arrays(leaf))
    }
    wants_none = are_misfits == {True} and error.arguments.keys() == {"allow_extra"}
    if True not in are_misfits or wants_none:
        return error
    text = f"{error._listing}\n{quantised.template_advice(found)}"
    return TemplateMismatchError(text, **vars(error) | {"arguments": {}})


def _moved(root: Child, choices: Choices, reader: Reader | None, saved: Fittable) -> Child:
    if choices.at is not None:
        root = rearrange.subtree(root, choices.at)
    if reader is not None:
        root = per_process.own_values(root, reader, choices, saved)
    return root if choices.rename is None else rearrange.renamed(root, choices.rename)


def _plain(root: Child, choices: Choices, saved: Fittable) -> Fit:
    """Return the fit of a tree that has no template."""
    if choices.follows_template:
        raise MismatchError('dtype="like" needs a template. Pass one as like=, or name a dtype.')
    if (selection := choices.selection(saved.separator)) is not None:
        root = rearrange.pruned(root, selection, saved.separator)
    specs, floating = saved.outline.arrays, choices.floating_dtype()
    found: list[Any] = []
    opaque: KeyPath | None = None
    for path, child in walk(root):
        if opaque is not None and path[: len(opaque)] != opaque:
            opaque = None
        if type(child) is int:
            spec = specs[child]
            if opaque is None:
                dtype = cast_dtype(meant_dtype(spec, floating), floating)
                found.append(Wanted(path, child, spec, dtype, None))
            else:
                found.append(Wanted(path, child, spec, spec.dtype, None, "opaque"))
        elif type(child) is Value:
            found.append(child)
        elif opaque is None and is_opaque(child):
            opaque = path

    def build(values: Sequence[Any]) -> Any:
        return rebuild(root, [decode_value(v.data) if type(v) is Value else v for v in values])

    return Fit(root, found, build)


def refuse_unreadable(
    wanted: Iterable[tuple[KeyPath, Any]], problems: Mapping[int, str], choices: Choices, total: int
) -> None:
    """Refuse the wanted arrays, given by path and number, that their source cannot read.

    `total` counts all the leaves that were asked for, Python values included.
    """
    if found := {path: problems[n] for path, n in wanted if type(n) is int and n in problems}:
        path, problem = next(iter(found.items()))
        others = f", and {len(found) - 1:,} more cannot be read" * (len(found) > 1)
        select = choices.select_without(names := tuple(map(format_path, found)))
        text = f"{printable(f'{label(path)} {problem}')}{others}."
        if len(found) == total:
            raise UnsupportedError(text, leaves=names)
        raise UnsupportedError(
            f"{text} To restore, list or convert the rest, use {argument('select', select)}.",
            leaves=names,
            arguments={"select": select},
        )
