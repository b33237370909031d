"""The least, greatest and mean value of an array, and its norm, a chunk at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxckpt.api.leaves import Leaf, selected
from jaxckpt.runtime.context import progress
from jaxckpt.sources.base import Source
from jaxckpt.tree.dtypes import is_numeric, native
from jaxckpt.tree.fitting import refuse_unreadable
from jaxckpt.tree.outline import ArraySpec
from jaxckpt.tree.paths import Patterns
from jaxckpt.tree.wanted import TreeChanges

Chunks = Iterator[np.ndarray]
"""An array's elements in C order, as flat arrays in this machine's byte order."""
_ELEMENTS = 1 << 18
"""The most in a chunk. Arithmetic on it in float64 then stays in the processor's cache."""


@dataclass(frozen=True)
class Statistics:
    """What `inspect(path, stats=True)` finds in one array. Complex values count by their modulus.

    Attributes:
        min: The least of the finite values, or None if there is none.
        max: The greatest of them.
        mean: Their mean.
        norm: Their Euclidean norm.
        nans: How many values are NaN.
        infs: How many are infinite.
    """

    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    nans: int
    infs: int


def measure_leaves(
    source: Source, select: Patterns | None
) -> tuple[list[Leaf], dict[int, Statistics]]:
    """Return the leaves that some patterns name, and the statistics of their arrays of numbers.

    Pass a source from `with_selected_ties_checked`. A file may hold a copy of an array that it
    calls tied, and if that copy has been changed, it would otherwise not be measured.
    """
    leaves = selected(source, select)
    wanted = ((leaf.path, leaf.array) for leaf in leaves)
    refuse_unreadable(wanted, source.unreadable(), TreeChanges(select=select), len(leaves))
    specs = {leaf.array: leaf.spec for leaf in leaves if leaf.spec and holds_numbers(leaf.spec)}
    by_array = {}
    with progress("Reading", sum(spec.nbytes for spec in specs.values())) as advance:
        for array, chunks in zip(specs, values_of(source, specs), strict=True):
            by_array[array] = summarise(chunks)
            advance(specs[array].nbytes)
    return leaves, by_array


def summarise(chunks: Iterable[np.ndarray]) -> Statistics:
    """Return the statistics of one array."""
    lows = []
    highs = []
    means = []
    counts = []
    total_norm = 0.0
    nans = 0
    infs = 0
    for chunk in chunks:
        values = real(chunk)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            nans_here = int(np.isnan(values).sum())
            values = values[is_finite]
            nans += nans_here
            infs += chunk.size - values.size - nans_here
        if values.size:
            exact = chunk if chunk.dtype.kind in "iu" else values  # float64 rounds large integers.
            lows.append(exact.min().item())
            highs.append(exact.max().item())
            means.append(_mean(values))
            counts.append(values.size)
            total_norm = math.hypot(total_norm, norm(values))
    total = sum(counts)
    if not total:
        return Statistics(None, None, None, None, nans, infs)
    mean = math.fsum(part * (count / total) for part, count in zip(means, counts, strict=True))
    return Statistics(min(lows), max(highs), mean, total_norm, nans, infs)


def _mean(values: np.ndarray) -> float:
    """Return the mean of finite values, even if their sum overflows."""
    with np.errstate(all="ignore"):
        mean = float(values.mean())
        return mean if math.isfinite(mean) else float((values / values.size).sum())


def values_of(source: Source, arrays: Iterable[int]) -> Iterator[Chunks]:
    """Yield the chunks of each array, in bounded memory."""
    return map(_chunks, source.stream_each(arrays))


def _chunks(parts: Iterable[np.ndarray]) -> Chunks:
    for part in parts:
        flat = part.reshape(-1) if part.nbytes else np.empty(0, part.dtype)
        for start in range(0, flat.size, _ELEMENTS):
            yield flat[start : start + _ELEMENTS].astype(native(flat.dtype), copy=False)


# --- Arithmetic that `diff` needs too ---


def holds_numbers(spec: ArraySpec) -> bool:
    """Tell whether arithmetic on an array's values means anything."""
    return spec.prng is None and (is_numeric(spec.dtype) or spec.dtype.kind in "fc")


def widened(values: np.ndarray) -> np.ndarray:
    """Return values as float64, or as complex128."""
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if "complex" in values.dtype.name else np.float64)


def real(values: np.ndarray) -> np.ndarray:
    """Return values as float64, and complex ones as their moduli."""
    wide = widened(values)
    with np.errstate(all="ignore"):
        return np.abs(wide) if wide.dtype.kind == "c" else wide


def norm(values: np.ndarray) -> float:
    """Return the Euclidean norm of flat float64 values, even if their squares do not fit."""
    with np.errstate(all="ignore"):
        squares = float(np.einsum("i,i", values, values))
        if 1e-280 < squares < math.inf:
            return math.sqrt(squares)
        # The squares have overflowed, or may have lost digits near zero. Scaled values do neither.
        scale = float(np.abs(values).max(initial=0))
        if 0 < scale < math.inf:
            return scale * math.sqrt(np.square(values / scale).sum())
        return scale


# --- Statistics in words ---


def in_words(stats: Statistics) -> str:
    """Return statistics in one line, such as `min 0, max 2, mean 1, norm 2.24, 1 NaN`."""
    figures = {"min": stats.min, "max": stats.max, "mean": stats.mean, "norm": stats.norm}
    known = [
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.3g}"
        for name, value in figures.items()
        if value is not None
    ]
    return ", ".join(known + not_finite(stats.nans, stats.infs))


def not_finite(nans: int, infs: int) -> list[str]:
    """Return the counts that are not zero, such as `3 NaN` and `1 inf`."""
    return [f"{count:,} {name}" for name, count in (("NaN", nans), ("inf", infs)) if count]
