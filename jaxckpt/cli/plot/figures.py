"""Drawing with matplotlib, which no other module imports."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple, cast

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from jaxckpt.api.statistics import Statistics
from jaxckpt.cli.curves import AXES, Curve
from jaxckpt.cli.output import number
from jaxckpt.cli.plot.tiles import Picture
from jaxckpt.text import printable

_WIDTH = 10.5
_ACROSS = 3
_BLUE = "#2f6db3"
_GREY = "#555555"
_DASHES = "-", "--", ":", "-."
_LARGEST = 1e300
"""Beyond this, matplotlib's own arithmetic on an axis overflows."""
_SPLIT = re.compile(r"(?<![a-z])(train|valid|test|val|eval|validation)[_/](?=.)")
_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.limits": (-3, 6),
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "savefig.dpi": 110,
}


class Weights(NamedTuple):
    """What is drawn for one leaf. `counts` are its finite values in equal bins over `span`."""

    path: str
    holds: str
    picture: Picture | None
    statistics: Statistics
    counts: np.ndarray
    span: tuple[float, float]


def save(draw: Callable[[], Figure], file: IO[bytes], format: str) -> None:
    """Draw a figure in our style, whatever the user's matplotlibrc says, and write it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw().savefig(file, format=format)


def weights_figure(leaves: Sequence[Weights]) -> Figure:
    """Give each leaf with a picture a row, and put the histograms of the others below."""
    pictured = [(leaf, leaf.picture) for leaf in leaves if leaf.picture]
    others = [leaf for leaf in leaves if not leaf.picture]
    heights = [2.9] * len(pictured) + [1.9] * -(-len(others) // _ACROSS)
    figure = Figure((_WIDTH, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), _ACROSS, height_ratios=heights)
    for row, (leaf, picture) in enumerate(pictured):
        title = "   ".join([_short(leaf.path, 60), leaf.holds, picture.caption])
        _draw_picture(figure.add_subplot(grid[row, :-1]), picture, title)
        _draw_histogram(figure.add_subplot(grid[row, -1]), leaf, "")
    for n, leaf in enumerate(others):
        axes = figure.add_subplot(grid[len(pictured) + n // _ACROSS, n % _ACROSS])
        _draw_histogram(axes, leaf, f"{_short(leaf.path, 28)}   {leaf.holds}\n")
    return figure


def _short(name: str, most: int) -> str:
    text = printable(name)
    return text if len(text) <= most else f"...{text[3 - most :]}"


def _draw_picture(axes: Axes, picture: Picture, title: str) -> None:
    pixels = picture.pixels
    options: dict[str, Any] = {"interpolation": "nearest"}
    if pixels.ndim == 3:
        pixels = np.nan_to_num((pixels + 1) / 2, nan=1)
    else:
        colours = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#bbbbbb")
        options |= {"cmap": colours, "vmin": -1, "vmax": 1}
    axes.imshow(pixels, aspect="equal" if picture.tiled else "auto", **options)
    axes.set_anchor("NW")
    axes.set_title(title)
    axes.set_axis_off()


def _draw_histogram(axes: Axes, leaf: Weights, heading: str) -> None:
    statistics = leaf.statistics
    facts = []
    if statistics.min is not None:
        facts.append(f"mean {number(statistics.mean, 3)}, norm {number(statistics.norm, 3)}")
    if statistics.nans:
        facts.append(f"{statistics.nans:,} NaN")
    if statistics.infs:
        facts.append(f"{statistics.infs:,} inf")
    colour = "#c0392b" if statistics.nans or statistics.infs else "k"
    axes.set_title(heading + ", ".join(facts), color=colour)
    if max(map(abs, leaf.span)) < _LARGEST:
        axes.stairs(
            leaf.counts, np.linspace(*leaf.span, len(leaf.counts) + 1), fill=True, color=_BLUE
        )
    axes.locator_params(nbins=5)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def panels(names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return each title's curves with their labels. `train_loss` goes with `valid_loss`."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        split = _SPLIT.search(name)
        groups.setdefault(_SPLIT.sub("", name, count=1), {})[name] = split[1] if split else ""
    return groups


def curves_figure(groups: Mapping[str, Mapping[str, str]], curves: Mapping[str, Curve]) -> Figure:
    """Draw each group of curves in a panel."""
    figure, places = _panels(len(groups), 2.3)
    labels = dict.fromkeys(label for group in groups.values() for label in group.values())
    colours = {label: f"C{n}" for n, label in enumerate(labels)}
    for axes, (title, group) in zip(places, groups.items(), strict=True):
        # Curves often coincide, so each is thinner than the one that it may cover.
        widths = np.linspace(min(1.2 * len(group), 3.2), 1.2, len(group))
        lines = [
            (curves[name], {"color": colours[label], "label": label, "lw": width})
            for (name, label), width in zip(group.items(), widths, strict=True)
        ]
        _draw_curves(axes, title if len(group) > 1 else next(iter(group)), lines)
        if len(group) > 1 and any(group.values()):
            axes.legend()
    return figure


def runs_figure(by_metric: Mapping[str, Mapping[str, Curve]]) -> Figure:
    """Draw a panel for each metric. A run has the same line in all, which one legend names."""
    runs = dict.fromkeys(run for curves in by_metric.values() for run in curves)
    styles = {
        run: {"color": f"C{n % 10}", "ls": _DASHES[n // 10 % len(_DASHES)], "lw": 1.2}
        for n, run in enumerate(runs)
    }
    figure, places = _panels(len(by_metric), 3.4)
    for axes, (metric, curves) in zip(places, by_metric.items(), strict=True):
        _draw_curves(axes, metric, [(curve, styles[run]) for run, curve in curves.items()])
    labels = [_short(run, 40) for run in runs]
    across = max(1, int(figure.get_figwidth() / (0.7 + 0.08 * max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(runs) // across))
    handles = [Line2D([], [], **cast(Any, style)) for style in styles.values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=across)
    return figure


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(count, 2 if count == 4 else _ACROSS)
    down = -(-count // across)
    figure = Figure((_WIDTH if across > 1 else 6, 0.5 + height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, n + 1) for n in range(count)]


def _draw_curves(axes: Axes, title: str, lines: Sequence[tuple[Curve, dict[str, Any]]]) -> None:
    axis = _common_axis([curve for curve, _ in lines])
    for curve, style in lines:
        values = np.array(curve["value"], float)
        values[~(np.abs(values) < _LARGEST)] = np.nan
        marker = "." if len(values) <= (30 if len(lines) <= 10 else 1) else ""
        ticks = curve[axis] if axis else range(len(values))
        (line,) = axes.plot(ticks, values, marker=marker, **style)
        drawn = np.flatnonzero(np.isfinite(values))
        if drawn.size and drawn[-1] + 1 < len(values):
            # Without a label, a curve that turned to NaN would look like one that ended well.
            end = ticks[drawn[-1]], values[drawn[-1]]
            axes.annotate(" diverged", end, color=line.get_color(), va="bottom")
    _choose_scale(axes)
    axes.set_title(_short(title, 44))
    axes.set_xlabel("seconds" if axis == "time" else axis or "index", color=_GREY)
    axes.locator_params("x", nbins=5, integer=axis != "time")
    axes.grid(alpha=0.25)


def _choose_scale(axes: Axes) -> None:
    """Go logarithmic where a few large values, such as a first loss, would flatten the rest."""
    values = np.concatenate([np.asarray(line.get_ydata()) for line in axes.get_lines()])
    values = values[np.isfinite(values)]
    if values.size and values.min() > 1e-30 and 1e30 > values.max() > 30 * np.median(values):
        axes.set_yscale("log")
        # The default labels are math text, which is turned off.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _common_axis(curves: Sequence[Curve]) -> str | None:
    """Return the first axis along which all move on, since a log may have many points an epoch."""
    shared = (axis for axis in AXES if all(axis in curve for curve in curves))
    return next((a for a in shared if all(len(set(c[a])) == len(c[a]) for c in curves)), None)
