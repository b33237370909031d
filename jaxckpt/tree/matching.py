"""Match saved leaves to those of a template, strictly, and list every one that differs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.tree import nnx, rearrange
from jaxckpt.tree.classes import CODEC_BY_TYPE
from jaxckpt.tree.describe import describe, is_function
from jaxckpt.tree.display import printable, text_table
from jaxckpt.tree.dtypes import DType, cast, is_numeric, native, on_device
from jaxckpt.tree.outline import ArraySpec, Child, Node, Value, leaves, signature, walk
from jaxckpt.tree.paths import Path, format_path, key_text, label
from jaxckpt.tree.rebuild import rebuild_like
from jaxckpt.tree.record import Record
from jaxckpt.tree.values import decode_value
from jaxckpt.tree.wanted import Choices, Fit, Wanted, cast_dtype

NUMBERS = (bool, int, float, complex)
_MOST_ROWS = 200


class _MisfitError(Exception):
    """One leaf does not fit. The text says how."""


def match(root: Child, specs: Sequence[ArraySpec], like: Any, choices: Choices, loose: bool) -> Fit:
    """Fit a saved tree to a template, or raise a `MismatchError` that names each misfit."""
    template = describe(like, "template")
    wanted = [
        (path, leaf.data if isinstance(leaf, Value) else template.arrays[leaf])
        for path, leaf in leaves(template.root)
    ]
    saved = dict(leaves(root))
    selection, floating = choices.selection, choices.floating_dtype()
    if selection is not None:
        rearrange.check_patterns(selection, [p for t in (root, template.root) for p, _ in walk(t)])
        saved = {path: leaf for path, leaf in saved.items() if path in selection}
    aliases = _aliases(saved, [path for path, _ in wanted], [root, template.root], loose)
    found, problems = [], []
    for path, leaf in wanted:
        try:
            if selection is not None and path not in selection:
                if isinstance(leaf, jax.ShapeDtypeStruct):
                    raise _MisfitError("left out by select, but the template has no value for it")
                found.append(leaf)
            elif isinstance(stored := saved.pop(aliases.get(path, path), None), int):
                found.append(_array(path, stored, specs[stored], leaf, floating, choices))
            else:
                found.append(_value(path, stored, leaf))
        except _MisfitError as problem:
            problems.append((path, str(problem)))
    extra = [(p, v) for p, v in saved.items() if not (isinstance(v, Value) and v.is_function)]
    for path, stored in extra:
        what = specs[stored].abstract() if isinstance(stored, int) else decode_value(stored.data)
        problems.append((path, f"saved {_kind(what)}, not in the template"))
    if problems:
        raise MismatchError(_explain(problems, len(wanted) + len(extra)))
    return Fit(found, lambda values: rebuild_like(template.root, values))


def _aliases(
    saved: dict[Path, Any], wanted: list[Path], roots: list[Child], loose: bool
) -> dict[Path, Path]:
    """Pair the paths that are left over on each side and mean the same, where that is unique.

    An NNX Variable stands for its array. With `loose`, so do paths that only read the same.
    """
    unsaved, unwanted = set(wanted) - saved.keys(), saved.keys() - set(wanted)
    if not unsaved or not unwanted:
        return {}
    boxes = {path for root in roots for path, node in walk(root) if _is_variable(node)}

    def grouped(paths: set[Path]) -> dict[Any, list[Path]]:
        groups: dict[Any, list[Path]] = {}
        for path in paths:
            bare = path[:-1] if path[:-1] in boxes else path
            meaning = ".".join(map(key_text, bare)).replace("/", ".") if loose else bare
            groups.setdefault(meaning, []).append(path)
            if loose and bare != path:
                groups.setdefault(f"{meaning}.{key_text(path[-1])}", []).append(path)
        return groups

    ours, theirs = grouped(unsaved), grouped(unwanted)
    pairs = ((paths, theirs.get(meaning, [])) for meaning, paths in ours.items())
    return {a[0]: b[0] for a, b in pairs if len(a) == len(b) == 1}


def _is_variable(node: Child) -> bool:
    if not isinstance(node, Node) or node.kind != "custom" or tuple(node.keys) != ("value",):
        return False
    return node.name.startswith("flax.nnx.") or nnx.is_variable(node.live)


def _array(
    path: Path, number: int, spec: ArraySpec, leaf: Any, floating: DType | None, choices: Choices
) -> Wanted:
    dtype = cast_dtype(spec, floating)
    if type(leaf) in NUMBERS and not spec.shape and is_numeric(spec.dtype):
        return Wanted(path, number, spec, dtype, leaf)
    if not _is_array(leaf):
        raise _MisfitError(f"saved {_kind(spec.abstract())}, wanted {_kind(leaf)}")
    if spec.prng is not None or not isinstance(leaf.dtype, np.dtype):
        key = spec.abstract()
        if (key.shape, key.dtype) == (leaf.shape, leaf.dtype):
            return Wanted(path, number, spec, dtype, leaf)
    elif spec.shape == leaf.shape:
        if dtype == leaf.dtype or native(dtype) == native(leaf.dtype):
            return Wanted(path, number, spec, leaf.dtype, leaf)
        if is_numeric(dtype) and is_numeric(leaf.dtype):
            # With x64 off, a template cannot hold 64 bits. The way to the device narrows them.
            if on_device(dtype) == leaf.dtype and not isinstance(leaf, np.ndarray | np.generic):
                return Wanted(
                    path, number, spec, leaf.dtype if choices.follows_template else dtype, leaf
                )
            if choices.follows_template and (dtype.kind != "c" or leaf.dtype.kind == "c"):
                return Wanted(path, number, spec, leaf.dtype, leaf)
        elif dtype.kind == leaf.dtype.kind and dtype.kind in "SU":  # Their width follows the text.
            return Wanted(path, number, spec, dtype, leaf)
    after = "" if dtype == spec.dtype else f" and cast to {dtype}"
    raise _MisfitError(f"saved {_kind(spec.abstract())}{after}, wanted {_kind(leaf)}")


def _value(path: Path, stored: Value | None, leaf: Any) -> Any:
    if stored is None or stored.is_function:
        if is_function(leaf) or (stored is None and isinstance(leaf, type | np.dtype)):
            return leaf
        raise _MisfitError(f"not saved, wanted {_kind(leaf)}")
    if isinstance(leaf, type):
        return leaf
    value = decode_value(stored.data)
    if type(value) is type(leaf) or (type(value) in NUMBERS and type(leaf) in NUMBERS):
        return value
    if type(value) in NUMBERS and _is_array(leaf) and not leaf.shape:
        return _scalar_as_array(path, value, leaf)
    codecs = [CODEC_BY_TYPE.get(type(one)) for one in (leaf, value)]
    if codecs[0] and codecs[1] and codecs[0].name == codecs[1].name:  # The class was redefined.
        return value
    raise _MisfitError(f"saved {_kind(value)}, wanted {_kind(leaf)}")


def _scalar_as_array(path: Path, value: Any, leaf: Any) -> Wanted:
    given = np.asarray(value)
    numeric = isinstance(leaf.dtype, np.dtype) and is_numeric(leaf.dtype)
    if numeric and is_numeric(given.dtype) and (given.dtype.kind != "c" or leaf.dtype.kind == "c"):
        try:
            array = cast(given, leaf.dtype, "")
            return Wanted(path, array, ArraySpec((), leaf.dtype), leaf.dtype, leaf)
        except MismatchError:
            pass
    raise _MisfitError(f"saved {value!r:.40}, which does not fit {_kind(leaf)}")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Record):
        return "a type that is not registered here"
    return signature(leaf) if _is_array(leaf) else type(leaf).__name__


def _explain(problems: list[tuple[Path, str]], total: int) -> str:
    lines = [
        f"it does not fit the template ({len(problems):,} of {total:,} leaves)",
        text_table([(label(path), problem) for path, problem in problems[:_MOST_ROWS]]),
    ]
    if len(problems) > _MOST_ROWS:
        lines.append(f"  and {len(problems) - _MOST_ROWS:,} more")
    common = problems[0][0]
    for path, _ in problems:
        while path[: len(common)] != common:
            common = common[:-1]
    pattern = printable(format_path(common)) + ("" if len(problems) == 1 else "/**")
    lines.append(
        f'To keep the template\'s values for them, leave them out: select="!{pattern}".'
        if common
        else 'Move leaves with at= or rename=, or leave them out with select="!path".'
    )
    if any(map(_only_dtypes_differ, problems)):
        lines.append('A dtype that differs is cast by dtype="like".')
    if len({format_path(path) for path, _ in problems}) < len(problems):
        lines.append('A path that is listed twice has keys of two types, as 0 and "0" are.')
    return "\n".join(lines)


def _only_dtypes_differ(problem: tuple[Path, str]) -> bool:
    shapes = [part.partition("]")[0] for part in problem[1].split("[")[1:]]
    return len(shapes) == 2 and shapes[0] == shapes[1]
