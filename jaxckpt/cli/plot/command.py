"""`plot`: choose what to draw, read it in bounded memory, and write the picture."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from jaxckpt.api.leaves import Leaf, is_legacy, selected, totals
from jaxckpt.api.opening import reading
from jaxckpt.api.statistics import holds_numbers, real, summarise, values_of
from jaxckpt.cli import comparing, curves
from jaxckpt.cli.plot import figures, tiles
from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.format import as_model
from jaxckpt.runtime.context import progress
from jaxckpt.sources.base import Source
from jaxckpt.stores import replace_file
from jaxckpt.text import printable, without_secrets
from jaxckpt.tree.paths import label

_FORMATS = ("png", "svg", "pdf")
_MOST_PICTURES = 8
_MOST_HISTOGRAMS = 12
_MOST_PANELS = 24
_BINS = 51
_HEADLINE_WORDS = ("loss", "objective", "cost", "nll", "misclass", "error", "accuracy")

_Plan = tuple[Callable[[], Figure], list[str], list[str]]
"""How to draw, the names that will be drawn, and all that could have been."""


@dataclass(frozen=True, repr=False)
class Plot:
    """The file that was written, the leaves or curves in it, and those that did not fit."""

    path: str
    drawn: list[str]
    left_out: list[str]

    def __repr__(self) -> str:
        text = f"Wrote {printable(self.path)}"
        if not self.left_out:
            return text
        total = len(self.drawn) + len(self.left_out)
        return f"{text} with {len(self.drawn)} of {total:,}. Choose others with --select."


def plot(paths: Sequence[str], output: str, *, history: bool, select: Sequence[str] | None) -> Plot:
    """Write a picture of a checkpoint's weights, or of the training curves of some runs."""
    format = os.path.splitext(output)[1][1:].lower()
    if format not in _FORMATS:
        raise UnsupportedError(f"{printable(output)} must end in .png, .svg or .pdf.")
    path = paths[0]
    several = comparing.read(paths, select) if history else None
    if several:
        drawn = _headlines_first(several)
        every = list(several)
        draw: Callable[[], Figure] = functools.partial(
            figures.runs_figure, {metric: several[metric] for metric in drawn}
        )
    elif history:
        draw, drawn, every = _plan_curves(curves.read(path, select))
    else:
        draw, drawn, every = reading(path, lambda source: _plan_weights(path, source, select))
    with replace_file(output) as file:
        figures.save(draw, file, format)
    return Plot(output, drawn, [name for name in every if name not in drawn])


def _headlines_first(titles: Iterable[str]) -> list[str]:
    """Return the titles that get a panel."""
    ranked = sorted(titles, key=lambda title: not any(word in title for word in _HEADLINE_WORDS))
    return ranked[:_MOST_PANELS]


def _plan_curves(found: dict[str, curves.Curve]) -> _Plan:
    groups = figures.panels(list(found))
    shown = {title: groups[title] for title in _headlines_first(groups)}
    drawn = [name for group in shown.values() for name in group]
    return functools.partial(figures.curves_figure, shown, found), drawn, list(found)


def _plan_weights(path: str, source: Source, select: Sequence[str] | None) -> _Plan:
    model = as_model(path, source)
    described = (model or source).facts.metadata
    library = str(described["library"]) if is_legacy(described) else ""
    # Patterns match the paths that `ls` lists, which are the file's. Without patterns, a legacy
    # model's parameters are more useful to see than every array of its file.
    if model and model.outline.arrays and not select:
        source = model
    every = [
        leaf
        for leaf in selected(source, select)
        if leaf.spec and holds_numbers(leaf.spec) and leaf.spec.nbytes
    ]
    if not every:
        shown = printable(without_secrets(path))
        where = " there" if select else ""
        raise UnsupportedError(f"{shown} has no array of numbers to draw{where}.")
    chosen = _that_fit(every if select else _parameters(every))
    weights = []
    with progress("Reading", totals(chosen)[2]) as advance:
        for leaf in chosen:
            weights.append(_read(source, leaf, library))
            advance(totals([leaf])[2])
    drawn, names = ([label(leaf.path) for leaf in leaves] for leaves in (chosen, every))
    return functools.partial(figures.weights_figure, weights), drawn, names


def _parameters(leaves: list[Leaf]) -> list[Leaf]:
    """Return the parameters if they stand apart from the optimiser's state, and else all."""
    return [leaf for leaf in leaves if leaf.path[:1] in (("params",), ("model",))] or leaves


def _that_fit(leaves: list[Leaf]) -> list[Leaf]:
    pictures = [leaf for leaf in leaves if tiles.has_picture(leaf.shape)]
    others = [leaf for leaf in leaves if not tiles.has_picture(leaf.shape)]
    return pictures[:_MOST_PICTURES] + others[:_MOST_HISTOGRAMS]


def _read(source: Source, leaf: Leaf, library: str) -> figures.Weights:
    first, second = values_of(source, [leaf.array] * 2)
    statistics = summarise(first)
    low = float(statistics.min or 0)
    high = float(statistics.max or 0)
    if math.isclose(low, high, rel_tol=1e-12, abs_tol=1e-280):
        margin = max(0.5, abs(low) * 1e-3)
        low -= margin
        high += margin
    counts = np.zeros(_BINS, np.int64)
    if math.isfinite(high - low):
        for chunk in second:
            values = real(chunk)
            counts += np.histogram(values[np.isfinite(values)], _BINS, (low, high))[0]
    picture = None
    if tiles.has_picture(leaf.shape):
        picture = tiles.picture(
            leaf.shape,
            lambda region: real(source.read([(leaf.array, region)])[0]),
            library,
            source.facts.outputs_first or label(leaf.path).endswith("weight"),
        )
    return figures.Weights(label(leaf.path), leaf.text, picture, statistics, counts, (low, high))
