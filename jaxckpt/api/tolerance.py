"""The `rtol` and `atol` of `diff`: when two numbers that differ still count as equal."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from jaxckpt.api.statistics import real
from jaxckpt.errors import UnsupportedError
from jaxckpt.tree.dtypes import is_floating

_LOW_BITS = 32


@dataclass(frozen=True)
class Tolerance:
    """The test `abs(a - b) <= atol + rtol * abs(b)`, by which a NaN is also close to a NaN."""

    rtol: float
    atol: float

    def close_elements(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Tell which elements of two arrays of numbers are close. Their dtypes may differ."""
        with np.errstate(all="ignore"):
            if are_integers(a, b):
                return integer_gaps(a, b) <= self.atol + self.rtol * np.abs(real(b))
            # In a narrow dtype such as float16, the gap and the limit would themselves be rounded.
            return np.isclose(_wide(a), _wide(b), self.rtol, self.atol, equal_nan=True)

    def are_close(self, a: complex, b: complex) -> bool:
        """Tell whether two Python numbers are close."""
        if isinstance(a, int) and isinstance(b, int):
            return abs(a - b) <= Fraction(self.atol) + Fraction(self.rtol) * abs(b)
        try:
            return bool(self.close_elements(np.array(complex(a)), np.array(complex(b))))
        except OverflowError:  # One is an integer beyond the range of any float.
            return False


def tolerance_of(rtol: Any, atol: Any) -> Tolerance | None:
    """Return the arguments of `diff` as a tolerance, or None if neither is given."""
    if rtol is None and atol is None:
        return None
    return Tolerance(_checked("rtol", rtol), _checked("atol", atol))


def _checked(name: str, value: Any) -> float:
    if value is None:
        return 0.0
    # A scalar of NumPy or JAX will do, such as `jnp.finfo(jnp.bfloat16).eps`.
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        number = np.asarray(value)
        is_real = number.dtype.kind in "iu" or is_floating(number.dtype)
        if is_real and 0 <= float(number) < math.inf:
            return float(number)
    raise UnsupportedError(
        f"{name} must be one finite number from 0 up, such as 1e-5, and not {value!r:.40}."
    )


def _wide(values: np.ndarray) -> np.ndarray:
    """Return values in at least 64 bits for each real number. A long double keeps its digits."""
    least = np.complex128 if "complex" in values.dtype.name else np.float64
    if values.dtype.type in (np.longdouble, np.clongdouble):
        return values
    return values.astype(least)


def are_integers(a: np.ndarray, b: np.ndarray) -> bool:
    """Tell whether both arrays have one of NumPy's own integer dtypes."""
    return a.dtype.kind in "iu" and b.dtype.kind in "iu"


def integer_gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the absolute differences of two arrays of integers, as float64.

    Large integers that are close round to the same float64, and no integer dtype holds every
    difference of an int64 and a uint64. So the high and the low bits are subtracted apart.
    """
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    return np.abs((b_high - a_high) * 2.0**_LOW_BITS + (b_low - a_low))


def _halves(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64, copy=False)
    return real(wide >> _LOW_BITS), real(wide & (2**_LOW_BITS - 1))
