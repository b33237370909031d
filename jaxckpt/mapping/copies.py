"""Which regions of stored arrays a region of a built one needs, and where their elements go.

To "open" a dimension is to reshape it into the axes that the pattern groups in it, as `(h k)` into
`h` and `k`. With its dimensions opened, a region is a few boxes. A rearrangement only permutes
their axes, so each copy is between two views. For a flip, the view of the result runs backwards.
For a repeat, it has more axes than the stored view, which is broadcast along them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.mapping.axes import Part, axes_in
from jaxckpt.mapping.names import Numbers
from jaxckpt.tree.outline import Grid, Region, Shape, boxes, extent, overlap, relative, slices

Factors = tuple[Shape, ...]
"""For each dimension of an array, the sizes of the axes that it opens into."""


class View(NamedTuple):
    """A box of an array, with its dimensions opened."""

    cell: tuple[Any, ...]
    opened: Shape
    box: tuple[Any, ...]

    def of(self, array: np.ndarray) -> np.ndarray:
        """Return the view. To open a dimension never takes a copy."""
        return array[self.cell].reshape(self.opened, copy=False)[self.box]


class Need(NamedTuple):
    """A box of a stored array, with its dimensions opened."""

    factors: Factors
    box: Region


class Fill(NamedTuple):
    """The part of a wanted region that one input gives.

    Attributes:
        order: Puts the axes of `view` in this order: those of the stack, those along which the
            input is repeated, and the stored ones.
        members: Each position in the input's stack, with its index in those leading axes.
    """

    input: int
    view: View
    order: tuple[int, ...]
    members: list[tuple[int, tuple[Any, ...]]]
    need: Need


class Slab(NamedTuple):
    """A region of a stored array to read, and for each copy: its need, view and place there.

    A place indexes the last axes of the need's memory, since those of a repeat may come first.
    """

    region: Region
    copies: list[tuple[int, View, tuple[Any, ...]]]


def _cells(factors: Factors, region: Region) -> Iterator[tuple[Region, Region]]:
    """Cut a region into cells that are boxes once opened. Yield each cell, and its box."""
    along = []
    for sizes, (start, stop) in zip(factors, region, strict=True):
        opened = list(boxes(sizes, start, stop)) if sizes else [()]
        edges = itertools.accumulate((math.prod(extent(box)) for box in opened), initial=start)
        along.append(list(zip(itertools.pairwise(edges), opened, strict=True)))
    for chosen in itertools.product(*along):
        yield tuple(span for span, _ in chosen), tuple(span for _, box in chosen for span in box)


@functools.lru_cache(maxsize=1024)
def plan_fills(
    inputs: tuple[Part, ...],
    stacked: int,
    output: Part,
    index: Numbers,
    flipped: tuple[int, ...],
    region: Region,
) -> list[Fill]:
    """Return what fills a region of a built array. It must have some elements."""
    fills = []
    order = axes_in(output.groups)
    order += [axis for axis in range(len(output.box)) if axis not in order]
    lengths = {axis: max(part.box[axis][1] for part in inputs) for axis in flipped}
    full_region = (*((position, position + 1) for position in index), *region)
    for cell, box in _cells(output.factors, full_region):
        # The axes that the output leaves out have the size 1, and come last in `order`.
        spans = itertools.chain(box, itertools.repeat((0, 1)))
        held = {
            axis: (output.box[axis][0] + start, output.box[axis][0] + stop)
            for axis, (start, stop) in zip(order, spans, strict=False)
        }
        # From here on, `wanted` says where the values lie before the flip.
        for axis, length in lengths.items():
            start, stop = held[axis]
            held[axis] = (length - stop, length - start)
        wanted = tuple(held[axis] for axis in range(len(order)))
        for number, part in enumerate(inputs):
            shared = overlap(wanted, part.box)
            if shared is None:
                continue
            place = _place(relative(shared, wanted), flipped)
            view = View(
                slices(cell[len(index) :], region),
                _taken(extent(wanted), order),
                (*_taken(place, order), ...),
            )
            own = relative(shared, part.box)
            stored = axes_in(part.groups[stacked:])
            leading = axes_in(part.groups[:stacked])
            repeated = [axis for axis in order if axis in part.repeated]
            leading += [axis for axis in order if axis not in (*leading, *repeated, *stored)]
            members = _members(_taken(extent(part.box), leading), _taken(own, leading))
            permutation = tuple(map(order.index, leading + repeated + stored))
            need = Need(part.factors[stacked:], _taken(own, stored))
            fills.append(Fill(number, view, permutation, members, need))
    return fills


def _place(box: Region, flipped: tuple[int, ...]) -> list[slice]:
    """Return the slices that select a box, counted from the end along each flipped axis."""
    place = []
    for axis, (start, stop) in enumerate(box):
        if axis in flipped:
            place.append(slice(-1 - start, -1 - stop, -1))
        else:
            place.append(slice(start, stop))
    return place


def _taken(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


def _members(stack: Shape, box: Region) -> list[tuple[int, tuple[Any, ...]]]:
    positions = np.arange(math.prod(stack)).reshape(stack)[slices(box)]
    return [(int(position), (*index, ...)) for index, position in np.ndenumerate(positions)]


@functools.lru_cache(maxsize=1024)
def plan_slabs(needs: tuple[Need, ...], itemsize: int, gap: int, limit: int) -> list[Slab]:
    """Return the reads that meet all needs of one stored array, each element at most once.

    Rows that nobody needs are left out, unless they take under `gap` bytes. No read is larger than
    `limit` bytes.
    """
    covers = [_cover(need) for need in needs]
    box = tuple(
        (min(start for start, _ in spans), max(stop for _, stop in spans))
        for spans in zip(*covers, strict=True)
    )
    regions = [box]
    if box:
        skipped = -(-gap // (math.prod(extent(box[1:])) * itemsize))
        runs = sorted(run for need in needs for run in _runs_of_rows(need, skipped))
        regions = [(run, *box[1:]) for run in _joined(runs, skipped)]
    slabs = []
    for region in regions:
        for cell in Grid.of_slabs(extent(region), itemsize, limit):
            slab = tuple(
                (start + origin, stop + origin)
                for (start, stop), (origin, _) in zip(cell, region, strict=True)
            )
            copies = list(_copies(needs, slab))
            if copies:
                slabs.append(Slab(slab, copies))
    return slabs


def _copies(needs: Sequence[Need], slab: Region) -> Iterator[tuple[int, View, tuple[Any, ...]]]:
    for number, need in enumerate(needs):
        for cell, box in _cells(need.factors, slab):
            shared = overlap(box, need.box)
            if shared is not None:
                view = View(slices(cell, slab), extent(box), slices(shared, box))
                spans = itertools.starmap(slice, relative(shared, need.box))
                yield number, view, (..., *spans)


def _cover(need: Need) -> Region:
    """Return the least region of the stored array that holds a need."""
    spans = iter(need.box)
    return tuple(_span(sizes, [next(spans) for _ in sizes]) for sizes in need.factors)


def _span(sizes: Shape, box: Sequence[tuple[int, int]]) -> tuple[int, int]:
    first = last = 0
    for size, (start, stop) in zip(sizes, box, strict=True):
        first = first * size + start
        last = last * size + stop - 1
    return first, last + 1


def _runs_of_rows(need: Need, skipped: int) -> Iterator[tuple[int, int]]:
    """Yield the runs of rows that hold a need, cut wherever `skipped` rows or more lie between."""
    sizes = need.factors[0]
    box = need.box[: len(need.factors[0])]
    outer = 0
    for axis in range(1, len(sizes)):
        start, stop = _span(sizes[axis:], box[axis:])
        if math.prod(sizes[axis:]) - (stop - start) >= skipped:
            outer = axis
    for corner in itertools.product(*itertools.starmap(range, box[:outer])):
        yield _span(sizes, [*((index, index + 1) for index in corner), *box[outer:]])


def _joined(runs: Sequence[tuple[int, int]], skipped: int) -> list[tuple[int, int]]:
    joined = [runs[0]]
    for start, stop in runs[1:]:
        if start - joined[-1][1] < skipped:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
