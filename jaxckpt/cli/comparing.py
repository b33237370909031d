"""The curves of several runs, side by side."""

from collections.abc import Sequence

from jaxckpt.cli import curves
from jaxckpt.cli.curves import Curve
from jaxckpt.cli.failures import show_warning
from jaxckpt.cli.sweeps import runs_in, short_names
from jaxckpt.errors import NotFoundError, UnsupportedError
from jaxckpt.text import printable, some, without_secrets

Comparison = dict[str, dict[str, Curve]]
"""Each metric's curve in each run that has it."""


def read(paths: Sequence[str], select: Sequence[str] | None) -> Comparison | None:
    """Return the curves of several runs or models, or of a folder of runs. One gives None."""
    found = [runs_in(path) for path in paths]
    every = [run for path, sweep in zip(paths, found, strict=True) for run in sweep.runs or [path]]
    if len(paths) == 1 and every == list(paths):
        return None
    others = [other for sweep in found if sweep.runs for other in sweep.others]
    if others:
        show_warning(f"Not a run, and so left out: {some(others)}.")
    by_metric: Comparison = {}
    without = []
    for name, path in short_names(every).items():
        try:
            own = curves.every_curve(path, f"In {name}: ")
        except (NotFoundError, UnsupportedError) as error:  # A wildcard may match anything.
            show_warning(printable(f"In {name}: {error}"))
            continue
        if not own:
            without.append(name)
        for metric, curve in own.items():
            by_metric.setdefault(metric, {})[name] = curve
    if not by_metric:
        raise curves.none_in(some(list(map(without_secrets, paths))))
    if without:
        show_warning(f"No training curves in {some(without)}.")
    return curves.selected(by_metric, select)


def as_tables(comparison: Comparison) -> str:
    """Return a table for each metric, with a column for each run."""
    tables = (f"{printable(name)}\n{curves.one_table(runs)}" for name, runs in comparison.items())
    return "\n\n".join(tables)


def as_columns(comparison: Comparison) -> dict[str, Curve]:
    """Return every curve under a name such as `loss (a)`."""
    return {
        f"{metric} ({run})": curve
        for metric, runs in comparison.items()
        for run, curve in runs.items()
    }
