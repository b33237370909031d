"""Casts of array data. One that overflows is refused, and one that erases a leaf is warned of."""

import threading
from collections import Counter

import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.runtime import context
from jaxckpt.text import printable, some
from jaxckpt.tree.dtypes import DType, cast, is_floating, native, on_device, overflows
from jaxckpt.tree.paths import KeyPath, format_path, label

_TO_KEEP_RANGE = (
    "Leave out dtype, or choose a wider one. To spare that leaf alone, cast the others before you "
    'save, or restore into a template that has its stored dtype, with dtype="like".'
)
_TO_KEEP_64_BITS = 'Keep it in 64 bits: as a NumPy array, with to="numpy", or under jax_enable_x64.'


def counted_cast(
    values: np.ndarray, dtype: DType, path: KeyPath, cure: str = "", range_cure: str = ""
) -> np.ndarray:
    """Do what `cast_in_range` does, and let the call warn if most of the leaf becomes zero."""
    if values.dtype == dtype:
        return values
    result = cast_in_range(values, dtype, path, cure, range_cure)
    if _can_erase(values.dtype, dtype):
        context.tally(Casts).add(path, dtype, _count_nonzero(values), _count_nonzero(result))
    return result


class Casts:
    """Counts, for each leaf, the values that the casts of one call have turned into zero."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nonzero: Counter[tuple[KeyPath, str]] = Counter()
        self._erased: Counter[tuple[KeyPath, str]] = Counter()

    def add(self, path: KeyPath, dtype: DType, nonzero_before: int, nonzero_after: int) -> None:
        """Count one part of a leaf. Any thread may call this."""
        with self._lock:
            self._nonzero[path, dtype.name] += nonzero_before
            self._erased[path, dtype.name] += nonzero_before - nonzero_after

    def warnings(self) -> list[str]:
        """Return a warning of the leaves in which most values, zeros aside, have become zero."""
        erased = [leaf for leaf, total in self._nonzero.items() if 2 * self._erased[leaf] > total]
        if not erased:
            return []
        names = some(sorted(label(path) for path, _ in erased))
        dtypes = " and ".join(sorted({dtype for _, dtype in erased}))
        return [
            f"{names}: most values are too small for {dtypes}, and have become zero. To keep "
            "them, choose a dtype with a wider range, such as bfloat16 in place of float16."
        ]


def cast_in_range(
    values: np.ndarray, dtype: DType, path: KeyPath, cure: str = "", range_cure: str = ""
) -> np.ndarray:
    """Return part of a leaf in a dtype, unless a value lies outside the range of that.

    `cure` is the advice for integers that do not fit, if it is not to turn on 64 bits.
    `range_cure` is that for floats, if it is not about the argument `dtype`.
    """
    where = printable(label(path))
    result = cast(values, dtype, where, cure) if cure else cast(values, dtype, where)
    if overflows(values, result):
        is_narrowed = dtype != native(values.dtype) and dtype == on_device(values.dtype)
        usual_cure = _TO_KEEP_64_BITS if is_narrowed else _TO_KEEP_RANGE
        raise MismatchError(
            f"{where} has values outside the range of {dtype.name}, which would become infinite, "
            f"NaN or clipped. {range_cure or usual_cure}",
            leaves=(format_path(path),),
        )
    return result


def _can_erase(stored: DType, dtype: DType) -> bool:
    """Tell whether a cast narrows the range. That from float32 to bfloat16 does not."""
    if not (is_floating(stored) and is_floating(dtype)):
        return False
    return jnp.finfo(native(dtype)).minexp > jnp.finfo(native(stored)).minexp


def _count_nonzero(values: np.ndarray) -> int:
    if values.dtype.itemsize == 2 and values.dtype.isnative:
        # NumPy compares 16-bit floats one by one, and their bits many at a time. The mask drops
        # the sign, so that -0.0 counts as zero.
        return int(np.count_nonzero(values.view(np.uint16) & 0x7FFF))
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(values != 0))
