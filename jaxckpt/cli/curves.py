"""Training curves: reading them from a run or a legacy model, and printing them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jaxckpt.api.leaves import is_legacy
from jaxckpt.api.opening import reading
from jaxckpt.cli.failures import show_warning
from jaxckpt.cli.output import duration, number
from jaxckpt.cli.steps import notice, whole_run
from jaxckpt.cli.tables import Column, table
from jaxckpt.errors import MismatchError, NotFoundError
from jaxckpt.legacy.format import as_model
from jaxckpt.runfolder import history, passed_over
from jaxckpt.runfolder.steps import Kind
from jaxckpt.sources.base import Source
from jaxckpt.text import printable, without_secrets
from jaxckpt.tree.paths import Selection
from jaxckpt.tree.rearrange import check_patterns

T = TypeVar("T")

Curve = dict[str, list[float]]
"""A list `value`, and beside it one for each of the `AXES` that is known."""

AXES = ("epoch", "step", "batch", "example", "time")

_Table = list[tuple[str, list[float | None]]]

# A spreadsheet runs a cell that starts with one of these, and some split cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')


def read(path: str, select: Sequence[str] | None) -> dict[str, Curve]:
    """Return the curves that `select` names, or all."""
    curves = every_curve(path)
    if not curves:
        raise none_in(without_secrets(path))
    return selected(curves, select)


def every_curve(path: str, heading: str = "") -> dict[str, Curve]:
    """Return the curves of a run or a legacy model, which may have none.

    Each warning starts with `heading`.
    """
    curves = _of_run(path, heading)
    return reading(path, lambda source: _of_model(path, source)) if curves is None else curves


def none_in(where: str) -> NotFoundError:
    """Return the error for a place without curves."""
    return NotFoundError(
        f"{printable(where)} holds no training curves. A run has them if it was saved with "
        "metrics, and a legacy model if it has a monitor or a log."
    )


def selected(curves: dict[str, T], select: Sequence[str] | None) -> dict[str, T]:
    """Return what some patterns name, or else all."""
    if not select:
        return curves
    selection = Selection(list(select))
    paths = {name: tuple(name.split("/")) for name in curves}
    check_patterns(selection, list(paths.values()))
    chosen = {name: curves[name] for name in curves if paths[name] in selection}
    if not chosen:
        raise MismatchError("select leaves no curve: its ! patterns drop them all.")
    return chosen


def _of_run(path: str, heading: str) -> dict[str, Curve] | None:
    state = whole_run(path)
    if state is None:
        return None
    journal = state.journal
    steps = state.entries()
    has_metrics = any(step.kind is Kind.OWN or step.metrics for step in steps)
    if not (has_metrics or journal.files or journal.damaged):
        return None
    messages = passed_over.damage_warnings(state)
    for step in (step for step in steps if not step.is_readable):
        is_known = bool(journal.saves_of(step.number))
        messages.append(notice(step) if is_known else f"{notice(step)} The curves go without it.")
    for message in messages:
        show_warning(printable(heading + message))
    return {
        name: {"value": curve["value"].tolist(), "step": curve["step"].tolist()}
        for name, curve in history.curves(state).items()
    }


def _of_model(path: str, source: Source) -> dict[str, Curve]:
    if not is_legacy(source.facts.metadata):
        source = as_model(path, source, however_large=True) or source
    stored = source.facts.metadata["history"] if is_legacy(source.facts.metadata) else None
    if not isinstance(stored, Mapping):
        return {}
    # The names are sorted because Python 2 pickled pylearn2's curves in an arbitrary order.
    curves = {}
    for name in sorted(stored, key=str):
        curve = _checked(stored[name])
        if curve:
            curves[str(name)] = curve
    return curves


def _checked(stored: Any) -> Curve | None:
    """Return what is sound of a stored curve. Metadata can hold anything."""

    def numbers(points: Any) -> bool:
        return isinstance(points, list) and all(
            type(point) is float or (type(point) is int and abs(point) < 1e308) for point in points
        )

    if not isinstance(stored, Mapping):
        return None
    values: Any = stored.get("value")
    if not numbers(values) or not values:
        return None
    axes = [a for a in AXES if numbers(stored.get(a)) and len(stored[a]) == len(values)]
    return {name: stored[name] for name in ("value", *axes)}


def _merged(curves: Mapping[str, Curve]) -> tuple[_Table, _Table]:
    """Return the axes and the curves as columns, with one row for each moment."""
    axes = [axis for axis in AXES if any(axis in curve for curve in curves.values())]
    rows: dict[tuple[Any, ...], dict[str, float]] = {}
    for name, curve in curves.items():
        seen: Counter[tuple[Any, ...]] = Counter()
        for n, value in enumerate(curve["value"]):
            moment = tuple(curve[axis][n] if axis in curve else None for axis in axes)
            rows.setdefault((*moment, seen[moment]), {})[name] = value
            seen[moment] += 1
    order = sorted(rows, key=lambda moment: [(at is None, at or 0) for at in moment])
    moments: _Table = [
        (axis, [row[n] for row in order]) for n, axis in enumerate(axes or ["index"])
    ]
    taken = {*curves, *dict(moments)}
    titles = {name: _unlike(name, taken) if name in dict(moments) else name for name in curves}
    return moments, [(titles[name], [rows[row].get(name) for row in order]) for name in curves]


def _unlike(name: str, taken: set[str]) -> str:
    """Return a title for a curve that has the name of an axis."""
    return _unlike(f"{name} (metric)", taken) if name in taken else name


def as_table(curves: Mapping[str, Curve]) -> str:
    """Return curves as a table for people. Each fold of a cross-validation gets its own."""
    folds: dict[str, dict[str, Curve]] = {}
    for name, curve in curves.items():
        fold, _, rest = name.partition("/")
        is_fold = fold.isdecimal() and rest and "epoch" in curve
        folds.setdefault(fold if is_fold else "", {})[rest if is_fold else name] = curve
    if "" in folds or len(folds) == 1:
        return one_table(curves)
    ordered = sorted(folds, key=lambda fold: (len(fold), fold))
    return "\n\n".join(f"Fold {fold}\n{one_table(folds[fold])}" for fold in ordered)


def one_table(curves: Mapping[str, Curve]) -> str:
    """Return a table with a column for each curve."""

    def tick(axis: str, at: float | None) -> str:
        return duration(at) if axis == "time" and at is not None else number(at, 10)

    moments, values = _merged(curves)
    first, *axes = [Column(axis, [tick(axis, at) for at in ats], True) for axis, ats in moments]
    return table(first, axes, *([Column(name, list(map(number, v)), True)] for name, v in values))


def as_csv(curves: Mapping[str, Curve]) -> str:
    """Return curves as CSV. A name that a spreadsheet would run gets an apostrophe before it."""
    moments, values = _merged(curves)
    names, columns = zip(*moments, *values, strict=True)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_FORMULA.sub(r"\1'", printable(name)) for name in names)
    writer.writerows(zip(*columns, strict=True))
    return text.getvalue().removesuffix("\n")
