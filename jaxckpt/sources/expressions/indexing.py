"""NumPy's indexing of an expression, with ints, slices, `...`, `None` and one list of rows."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.sources.expressions.base import Expression, Part, derived
from jaxckpt.sources.expressions.functions import Reordered
from jaxckpt.sources.strided import WORTH_SKIPPING, c_strides
from jaxckpt.text import count
from jaxckpt.tree.outline import ArraySpec, Region, extent, signature
from jaxckpt.tree.paths import KeyPath, format_path

Pick = range | np.ndarray
"""The positions that an index takes along one axis, in order."""

_FEW_JUMPS = 64
"""A list of rows that goes backwards more often than this counts as shuffled."""


class OutOfRangeError(MismatchError, IndexError):
    """An index does not fit the shape of a lazy array."""


# --- Reading an index ---


def indexed(base: Expression, index: Any) -> Expression:
    """Return `base[index]`, as NumPy means it."""
    shape = base.spec.leaf_shape
    items = [_item(base, item) for item in (index if type(index) is tuple else (index,))]
    list_first = _list_goes_first(base, items)
    picks: list[Pick] = []
    axes: list[int | None] = []
    for item in _without_ellipsis(base, items):
        if item is None:
            axes.append(None)
            continue
        axis = len(picks)
        picks.append(_pick(base, item, axis, shape[axis]))
        if isinstance(item, np.ndarray) and list_first:
            axes.insert(0, axis)
        elif not isinstance(item, int):
            axes.append(axis)
    if base.spec.prng is not None:  # The data of a key has one more axis, which is taken whole.
        axes.append(len(picks))
        picks.append(range(base.spec.shape[-1]))
    for axis, pick in enumerate(picks):
        if _is_shuffled(base.spec, axis, pick):
            picks[axis], order = np.unique(pick, return_inverse=True)
            return Reordered(Indexed(base, picks, axes), axes.index(axis), order)
    return Indexed(base, picks, axes)


def _item(base: Expression, item: Any) -> Any:
    """Return one item of an index as an int, a slice, `...`, None, or a vector."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if type(item) is int:
        return item
    is_array_like = isinstance(item, list | tuple | range) or hasattr(item, "__array__")
    try:
        values = np.asarray(item if is_array_like else None)
    except ValueError:  # It is a list of lists that differ in length.
        values = np.asarray(None)
    if values.ndim == 0 and values.dtype.kind in "iu":
        return operator.index(values)
    if values.ndim == 1 and not values.size and not hasattr(item, "dtype"):
        return values.astype(np.int64)
    if values.ndim == 1 and values.dtype.kind in "iub":
        return values
    raise _unsupported(base, f"{item!r:.40}")


def _list_goes_first(base: Expression, items: Sequence[Any]) -> bool:
    """Tell whether the axis of a list comes first, as in NumPy if an int stands apart from it."""
    if len([item for item in items if isinstance(item, np.ndarray)]) > 1:
        raise _unsupported(base, "several lists at once")
    places = [place for place, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    return bool(places) and places[-1] - places[0] >= len(places)


def _without_ellipsis(base: Expression, items: list[Any]) -> list[Any]:
    """Return the items with a slice for each axis that they leave out."""
    ndim = len(base.spec.leaf_shape)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    given = len([item for item in items if item is not None and item is not ...])
    if len(ellipses) > 1:
        raise _out_of_range(base, "an index may have only one `...`. Write `:` for the other")
    if given > ndim:
        raise _out_of_range(base, f"the index is for {count(given, 'axis', 'axes')}. Shorten it")
    place = ellipses[0] if ellipses else len(items)
    return [*items[:place], *[slice(None)] * (ndim - given), *items[place + 1 :]]


def _pick(base: Expression, item: Any, axis: int, length: int) -> Pick:
    if isinstance(item, slice):
        try:
            return range(*item.indices(length))
        except (TypeError, ValueError):
            raise _unsupported(base, repr(item)) from None
    if isinstance(item, np.ndarray) and item.dtype.kind == "b":
        if len(item) != length:
            problem = (
                f"a mask of {len(item):,} does not fit axis {axis}. Give it {length:,} entries"
            )
            raise _out_of_range(base, problem)
        return np.flatnonzero(item)
    if isinstance(item, int):
        extremes = [item]
    else:
        extremes = [int(item.min()), int(item.max())] if item.size else []
    for position in extremes:
        if not -length <= position < length:
            problem = f"the index {position} is out of range for axis {axis}, of length {length}"
            raise _out_of_range(base, problem)
    if isinstance(item, int):
        return range(item % length, item % length + 1)
    return item.astype(np.int64) % max(1, length)


def _is_shuffled(spec: ArraySpec, axis: int, pick: Pick) -> bool:
    """Tell whether each stretch of a list would have to read much of the array, for short rows."""
    if isinstance(pick, range) or _row_bytes(spec, axis) >= WORTH_SKIPPING:
        return False
    return int(np.count_nonzero(np.diff(pick) < 0)) > _FEW_JUMPS


def _row_bytes(spec: ArraySpec, axis: int) -> int:
    """Return the bytes from one position of an axis to the next."""
    return max(1, c_strides(spec.shape)[axis] * spec.dtype.itemsize)


def _leaves(base: Expression) -> tuple[str, ...]:
    return () if base.path is None else (format_path(base.path),)


def _out_of_range(base: Expression, problem: str) -> OutOfRangeError:
    text = f"{base.name} is {signature(base.spec.abstract())}, and {problem}."
    return OutOfRangeError(text, leaves=_leaves(base))


def _unsupported(base: Expression, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{base.name} cannot be indexed with {what}. A lazy array takes ints, slices, `...`, None "
        "and one list of rows. Do any other indexing in a function, with jaxckpt.defer.",
        leaves=_leaves(base),
    )


# --- The result ---


class _Run(NamedTuple):
    """Picked positions of one axis that lie so close together that all between them is read too.

    Attributes:
        span: The start and stop of what is read.
        taken: The index of the picked positions in that.
        places: Their index among all the picked ones.
    """

    span: tuple[int, int]
    taken: slice | np.ndarray
    places: slice | np.ndarray


class Indexed(Expression):
    """Some positions along each axis of an array.

    Args:
        base: The array.
        picks: The positions along each of its axes. At most one is not a range.
        axes: For each axis of the result, the axis of `base` that it is, or None for a new one.
            An axis of `base` that is not among them has one position.
    """

    def __init__(self, base: Expression, picks: Sequence[Pick], axes: Sequence[int | None]) -> None:
        shape = tuple(1 if axis is None else len(picks[axis]) for axis in axes)
        super().__init__(_spec_with_axes(base.spec, shape, axes), [base])
        self._picks = tuple(picks)
        self._axes = tuple(axes)
        is_box = all(isinstance(pick, range) and pick.step == 1 for pick in picks)
        self.is_direct = base.is_direct and is_box

    def needs(self, region: Region) -> list[Part]:
        spans = [[run.span for run in runs] for runs in self._runs(self._picks_of(region))]
        return [(self.inputs[0], box) for box in itertools.product(*spans)]

    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        picks = self._picks_of(region)
        runs_by_axis = self._runs(picks)
        if len(values) == 1:
            picked = values[0][(*(runs[0].taken for runs in runs_by_axis), ...)]
        else:
            picked = np.empty([len(pick) for pick in picks], self.spec.dtype)
            for runs, box in zip(itertools.product(*runs_by_axis), values, strict=True):
                picked[tuple(run.places for run in runs)] = box[tuple(run.taken for run in runs)]
        kept = [axis for axis in self._axes if axis is not None]
        dropped = [axis for axis in range(len(picks)) if axis not in kept]
        return picked.transpose(kept + dropped).reshape(extent(region))

    def recipe(self) -> Any:
        picks = [repr(pick) if isinstance(pick, range) else pick.tobytes() for pick in self._picks]
        return [picks, self._axes]

    def _picks_of(self, region: Region) -> list[Pick]:
        """Return the positions in the base that a region of the result has."""
        picks = list(self._picks)
        for axis, (start, stop) in zip(self._axes, region, strict=True):
            if axis is not None:
                picks[axis] = picks[axis][start:stop]
        return picks

    def _runs(self, picks: Sequence[Pick]) -> list[list[_Run]]:
        spec = self.inputs[0].spec
        return [
            _runs_of(pick, longest_step=1 + WORTH_SKIPPING // _row_bytes(spec, axis))
            for axis, pick in enumerate(picks)
        ]


def _runs_of(pick: Pick, longest_step: int) -> list[_Run]:
    """Group the picked positions of an axis. A step longer than `longest_step` ends a run."""
    if isinstance(pick, range):
        if abs(pick.step) <= longest_step:
            span = min(pick[0], pick[-1]), max(pick[0], pick[-1]) + 1
            return [_Run(span, slice(None, None, pick.step), slice(None))]
        return [
            _Run((position, position + 1), slice(None), slice(place, place + 1))
            for place, position in enumerate(pick)
        ]
    order = np.argsort(pick, kind="stable")
    runs = []
    for group in np.split(order, np.flatnonzero(np.diff(pick[order]) > longest_step) + 1):
        places = np.sort(group)
        start = int(pick[group[0]])
        runs.append(_Run((start, int(pick[group[-1]]) + 1), pick[places] - start, places))
    return runs


def _spec_with_axes(
    spec: ArraySpec, shape: tuple[int, ...], axes: Sequence[int | None]
) -> ArraySpec:
    """Return the spec of an index. Each axis that remains keeps its place on the saved mesh."""
    layout = spec.layout
    if layout is not None and layout.mesh is not None:
        sizes = dict(zip(layout.mesh.names, layout.mesh.shape, strict=True))
        saved = dict(enumerate(layout.spec))
        partitions = []
        for axis, length in zip(axes[:-1] if spec.prng else axes, shape, strict=False):
            entry = None if axis is None else saved.get(axis)
            names = (entry,) if isinstance(entry, str) else entry or ()
            divides = length % math.prod(sizes.get(name, 1) for name in names) == 0
            partitions.append(entry if divides else None)
        while partitions and partitions[-1] is None:
            partitions.pop()
        layout = dataclasses.replace(layout, spec=tuple(partitions))
    kind = "numpy" if spec.kind == "scalar" and shape else spec.kind
    return derived(dataclasses.replace(spec, shape=shape, kind=kind, layout=layout))
