"""Decide, without reading any data, what a restore returns at each leaf."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.text import argument, printable
from jaxckpt.tree import per_process, quantised, rearrange
from jaxckpt.tree.describe import is_opaque
from jaxckpt.tree.dtypes import cast_dtype, native
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.flat_names import with_either_naming
from jaxckpt.tree.leaf_matching import meant_dtype
from jaxckpt.tree.matching import match
from jaxckpt.tree.mismatch_errors import TemplateMismatchError, with_reasons
from jaxckpt.tree.outline import Child, Outline, Value, has_node, leaves, walk
from jaxckpt.tree.paths import KeyPath, format_path, label, parse_path
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.rebuild import rebuild
from jaxckpt.tree.wanted import Fit, Fittable, TreeChanges, Wanted


def fit(saved: Fittable, like: Any, changes: TreeChanges, reader: Reader | None) -> Fit:
    """Apply `at`, `rename`, `select`, `dtype` and `like` to a saved tree, in that order.

    With no `reader`, every process's value of a `PerProcess` stays, as it must in a conversion.
    """

    def attempt(root: Child, changes: TreeChanges) -> Fit:
        root = rearranged(root, like, changes, saved, reader)
        return fit_rearranged(root, like, changes, saved, reader)

    if saved.separator is None:
        return attempt(saved.outline.root, changes)
    return with_either_naming(saved.outline.root, saved.separator, changes, attempt)


def rearranged(
    root: Child, like: Any, changes: TreeChanges, saved: Fittable, reader: Reader | None
) -> Child:
    """Do the first half of a fit: `at`, the choice of this process's values, and `rename`."""
    if changes.at is not None:
        root = rearrange.subtree(root, changes.at)
    if not has_node(root, "per_process"):
        reader = None  # Which process reads makes no difference.
    if reader is not None:
        root = per_process.own_values(root, reader, changes, saved)
    if changes.rename is not None:
        root = rearrange.renamed(root, changes.rename)
    if like is None and reader is not None:
        root = per_process.as_lists(root, reader, changes)
    return root


def fit_rearranged(
    root: Child, like: Any, changes: TreeChanges, saved: Fittable, reader: Reader | None
) -> Fit:
    """Do the second half of a fit: `select`, `dtype` and `like`. A mapping goes between the two."""
    if like is None:
        return _fit_without_template(root, changes, saved)
    try:
        return match(root, like, changes, saved, reader)
    except TemplateMismatchError as error:
        raise _without_advice_on_scales(error, root, saved) from None


def refuse_resize_without_template(changes: TreeChanges) -> None:
    """Raise if a call that has no template names any leaf to resize."""
    if changes.allowed("allow_resize"):
        raise MismatchError(
            "allow_resize needs a template, which gives the new shapes. Pass one in place of None, "
            "such as jax.eval_shape(new_state)."
        )


def _fit_without_template(root: Child, changes: TreeChanges, saved: Fittable) -> Fit:
    if changes.follows_template:
        raise MismatchError('dtype="like" needs a template. Pass one as like=, or name a dtype.')
    refuse_resize_without_template(changes)
    selection = changes.selection(saved.separator)
    if selection is not None:
        root = rearrange.pruned(root, selection, saved.separator)
    specs = saved.outline.arrays
    floating = changes.floating_dtype()
    wanted: list[Any] = []
    opaque: KeyPath | None = None  # The path of the `Opaque` that the walk is inside of.
    for path, child in walk(root):
        if opaque is not None and path[: len(opaque)] != opaque:
            opaque = None
        if type(child) is int:
            spec = specs[child]
            if opaque is not None:
                wanted.append(Wanted(path, child, spec, spec.dtype, None, "opaque"))
            elif floating is None:
                wanted.append(Wanted(path, child, spec, spec.dtype, None))
            else:
                dtype = cast_dtype(meant_dtype(spec, floating), floating)
                wanted.append(Wanted(path, child, spec, dtype, None))
        elif type(child) is Value:
            wanted.append(child)
        elif opaque is None and is_opaque(child):
            opaque = path

    def build(values: Sequence[Any]) -> Any:
        decoded = [decode_value(leaf.data) if type(leaf) is Value else leaf for leaf in values]
        return rebuild(root, decoded)

    return Fit(root, wanted, build)


def _without_advice_on_scales(
    error: TemplateMismatchError, root: Child, saved: Fittable
) -> TemplateMismatchError:
    """Replace the usual advice if it would cast a quantised model's codes, or drop their scales."""
    quantisation = saved.quantisation()
    if quantisation is None or error.arguments.keys() == {"rename"}:
        return error
    # A template may spell a saved path with other separators, or end it in a Variable's `value`.
    misfits = {quantised.levels(parse_path(path)) for path in error.leaves}
    is_misfit = [
        quantised.levels(path) in misfits
        for path, leaf in leaves(root)
        if type(leaf) is int and any(array in quantisation for array in saved.stored_arrays(leaf))
    ]
    # To pass over all codes and all scales does no harm.
    drops_them_all = all(is_misfit) and error.arguments.keys() == {"allow_extra"}
    if not any(is_misfit) or drops_them_all:
        return error
    text = f"{error._listing}\n{quantised.template_advice(quantisation)}"
    return TemplateMismatchError(text, **vars(error) | {"arguments": {}})


def explained(error: MismatchError, saved: Fittable) -> MismatchError:
    """Return a mismatch, with the reason for each of its leaves that the source cannot read."""
    return with_reasons(error, saved.outline, saved.unreadable())


def refuse_casts_of_codes(fitted: Fit, stored: Outline, saved: Fittable) -> None:
    """Refuse to give the codes or scales of a quantised model another dtype.

    Args:
        fitted: What is wanted.
        stored: The outline from before any mapping.
        saved: What the numbers in `fitted` refer to.
    """
    quantisation = saved.quantisation()
    if quantisation is None:
        return
    cast_paths = [
        leaf.path
        for leaf in fitted.leaves
        if type(leaf) is Wanted and type(leaf.array) is int
        for array in saved.stored_arrays(leaf.array)
        if array in quantisation and native(stored.arrays[array].dtype) != native(leaf.dtype)
    ]
    if cast_paths:
        raise quantised.cast_refusal(quantisation, list(dict.fromkeys(cast_paths)))


def refuse_unreadable_leaves(fitted: Fit, saved: Fittable, changes: TreeChanges) -> None:
    """Refuse a fit that wants an array which its source cannot read."""
    problems = saved.unreadable()
    if problems:
        wanted = ((leaf.path, leaf.array) for leaf in fitted.leaves if type(leaf) is Wanted)
        refuse_unreadable(wanted, problems, changes, len(fitted.leaves))


def refuse_unreadable(
    wanted: Iterable[tuple[KeyPath, Any]],
    problems: Mapping[int, str],
    changes: TreeChanges,
    total: int,
) -> None:
    """Refuse the wanted arrays, given by path and number, that their source cannot read.

    `total` counts all the leaves that were asked for, Python values included.
    """
    refused = {
        path: problems[array] for path, array in wanted if type(array) is int and array in problems
    }
    if not refused:
        return
    path, problem = next(iter(refused.items()))
    text = printable(f"{label(path)} {problem}")
    if len(refused) > 1:
        text += f", and {len(refused) - 1:,} more cannot be read"
    names = tuple(map(format_path, refused))
    select = changes.select_without(names)
    if len(refused) == total:
        raise UnsupportedError(f"{text}.", leaves=names)
    raise UnsupportedError(
        f"{text}. To restore, list or convert the rest, use {argument('select', select)}.",
        leaves=names,
        arguments={"select": select},
    )
