"""The least, greatest and mean value of an array, and its norm, a chunk at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxckpt.api.leaves import Leaf, selected
from jaxckpt.runtime.context import progress
from jaxckpt.sources.base import Source
from jaxckpt.tree.dtypes import is_numeric, native
from jaxckpt.tree.fitting import refuse_unreadable
from jaxckpt.tree.outline import ArraySpec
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


def in_words(found: Statistics) -> str:
    """Return statistics in one line, such as `min 0, max 2, mean 1, norm 2.24, 1 NaN`."""
    figures = {"min": found.min, "max": found.max, "mean": found.mean, "norm": found.norm}
    known = [
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.3g}"
        for name, value in figures.items()
        if value is not None
    ]
    return ", ".join(known + not_finite(found.nans, found.infs))


def not_finite(nans: int, infs: int) -> list[str]:
    """Return the counts that are not zero, such as `3 NaN` and `1 inf`."""
    return [f"{n:,} {name}" for name, n in (("NaN", nans), ("inf", infs)) if n]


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
        scale = float(np.abs(values).max(initial=0))
        return scale * math.sqrt(np.square(values / scale).sum()) if 0 < scale < math.inf else scale


def summarise(chunks: Iterable[np.ndarray]) -> Statistics:
    """Return the statistics of one array."""
    lows, highs, means, counts, length, nans, infs = [], [], [], [], 0.0, 0, 0
    for chunk in chunks:
        values = real(chunk)
        if not (finite := np.isfinite(values)).all():
            found = int(np.isnan(values).sum())
            values = values[finite]
            nans, infs = nans + found, infs + chunk.size - values.size - found
        if values.size:
            exact = chunk if chunk.dtype.kind in "iu" else values
            lows.append(exact.min().item())
            highs.append(exact.max().item())
            means.append(_mean(values))
            counts.append(values.size)
            length = math.hypot(length, norm(values))
    if not (total := sum(counts)):
        return Statistics(None, None, None, None, nans, infs)
    mean = math.fsum(part * (count / total) for part, count in zip(means, counts, strict=True))
    return Statistics(min(lows), max(highs), mean, length, nans, infs)


def _mean(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        mean = float(values.mean())
        return mean if math.isfinite(mean) else float((values / values.size).sum())


def measure_leaves(
    source: Source, select: Sequence[str] | None
) -> tuple[list[Leaf], dict[int, Statistics]]:
    """Return the leaves that some patterns name, and the statistics of their arrays of numbers.

    The source should be one `with_ties_checked`, or a copy that has changed is not measured.
    """
    leaves = selected(source, select)
    wanted = ((leaf.path, leaf.array) for leaf in leaves)
    refuse_unreadable(wanted, source.unreadable(), TreeChanges(select=select or None), len(leaves))
    specs = {leaf.array: leaf.spec for leaf in leaves if leaf.spec and holds_numbers(leaf.spec)}
    found = {}
    with progress("Reading", sum(spec.nbytes for spec in specs.values())) as advance:
        for array, chunks in zip(specs, values_of(source, specs), strict=True):
            found[array] = summarise(chunks)
            advance(specs[array].nbytes)
    return leaves, found


def values_of(source: Source, arrays: Iterable[int]) -> Iterator[Chunks]:
    """Yield the chunks of each array, in bounded memory."""
    return map(_chunks, source.stream_each(arrays))


def _chunks(parts: Iterable[np.ndarray]) -> Chunks:
    for part in parts:
        flat = part.reshape(-1) if part.nbytes else np.empty(0, part.dtype)
        for start in range(0, flat.size, _ELEMENTS):
            yield flat[start : start + _ELEMENTS].astype(native(flat.dtype), copy=False)
