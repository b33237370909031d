"""How far apart two arrays of one shape are, a chunk at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxckpt.reports.statistics import Chunks, norm, real, widened


class ArrayDifference(NamedTuple):
    """See `Change`."""

    count: int  # type: ignore[assignment]
    max_abs: float | None
    relative: float | None
    nans: int = 0
    infs: int = 0


def array_difference(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], *, numeric: bool
) -> ArrayDifference:
    """Count the elements that differ, and if they are numbers, measure by how much."""
    count, nans, infs, largest, moved, length = 0, 0, 0, 0.0, 0.0, 0.0
    for a, b in pairs:
        unequal = _unequal(a, b)
        count += (found := int(np.count_nonzero(unequal)))
        if not numeric:
            continue
        values = real(a)
        if not math.isfinite(part := norm(values)):
            part = norm(values[np.isfinite(values)])
        length = math.hypot(length, part)
        if not found:
            continue
        if found < a.size:
            a, b = a[unequal], b[unequal]
        gaps = _gaps(a, b)
        if not np.isfinite(gaps).all():
            a, b = widened(a), widened(b)
            is_nan, is_finite = np.isnan(a) | np.isnan(b), np.isfinite(a) & np.isfinite(b)
            nans += int(np.count_nonzero(is_nan))
            infs += int(np.count_nonzero(~is_nan & ~is_finite))
            gaps = gaps[is_finite]
        largest = max(largest, float(gaps.max(initial=0)))
        moved = math.hypot(moved, norm(gaps))
    if not numeric or 0 < count == nans + infs:
        return ArrayDifference(count, None, None, nans, infs)
    return ArrayDifference(count, largest, moved / length if length else None, nans, infs)


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compare by bits, or by value where the dtypes differ or have bits that mean nothing."""
    dtype = a.dtype
    if dtype != b.dtype:
        if dtype.kind in "iu" and b.dtype.kind in "iu":
            return a != b
        a, b = widened(a), widened(b)
        return (a != b) & ~(np.isnan(a) & np.isnan(b))
    if dtype.names:
        fields = [_unequal(a[name].reshape(-1), b[name].reshape(-1)) for name in dtype.names]
        return np.any([field.reshape(a.size, -1).any(axis=1) for field in fields], axis=0)
    if dtype.type is np.clongdouble:
        return _unequal(a.real, b.real) | _unequal(a.imag, b.imag)
    if dtype.type is np.longdouble:
        return ((a != b) & ~(np.isnan(a) & np.isnan(b))) | (np.signbit(a) != np.signbit(b))
    if dtype.kind == "b" or (dtype.kind == "V" and "int" in dtype.name):
        return a != b
    width = math.gcd(dtype.itemsize, 8)
    unequal = np.ascontiguousarray(a).view(f"u{width}") != np.ascontiguousarray(b).view(f"u{width}")
    return unequal if width == dtype.itemsize else unequal.reshape(a.size, -1).any(axis=1)


def _gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        # Large integers that are close are one and the same float64.
        return real(np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64))
    with np.errstate(all="ignore"):
        return np.abs(widened(b) - widened(a))


def side_by_side(a: Chunks, b: Chunks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair the same elements of two arrays of one size, however each was cut."""
    right = np.empty(0)
    for left in a:
        while left.size:
            if not right.size:
                right = next(b, left[:0])
            if not (length := min(left.size, right.size)):
                return
            yield left[:length], right[:length]
            left, right = left[length:], right[length:]
