"""Send values through the `via` of an entry, which must be elementwise and keep integers exact."""

import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.mapping.table import Via
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType, cast, is_floating
from jaxckpt.tree.paths import KeyPath, format_path, label

_PROBE_LENGTH = 4


def apply_via(
    via: Via, values: np.ndarray, stored: DType, final: DType, path: KeyPath
) -> np.ndarray:
    """Return what `via` makes of part of a leaf, before that is rounded to the `final` dtype."""
    exact = [dtype for dtype in (stored, final) if dtype.itemsize >= 4]
    widened = cast(values, np.result_type(np.float32, *exact))
    if jnp.issubdtype(stored, jnp.integer):
        _require_exact(widened, path)
    result = _call(via, widened)
    if result.shape != values.shape:
        raise _not_elementwise(path, f"turned the shape {values.shape} into {result.shape}")
    _probe(via, widened, result, path)
    if jnp.issubdtype(final, jnp.integer):
        _require_exact(result, path)
    return result


def _call(via: Via, values: np.ndarray) -> np.ndarray:
    return np.asarray(via(np.array(values, order="K")))  # The function may change its argument.


def _require_exact(integers: np.ndarray, path: KeyPath) -> None:
    """Refuse integers that are held in floats, if they are so large that those skip some."""
    if not is_floating(integers.dtype):
        return
    bits = jnp.finfo(integers.dtype).nmant + 1
    if (np.abs(integers) >= 2.0**bits).any():
        raise MismatchError(
            f"via would round {printable(label(path))}: it holds integers from 2**{bits} up, which "
            f"{integers.dtype.name} cannot tell apart. Map it without via, and change it "
            "afterwards.",
            leaves=(format_path(path),),
        )


def _probe(via: Via, values: np.ndarray, result: np.ndarray, path: KeyPath) -> None:
    """Refuse a function that is not elementwise, by calling it again on small parts of the values.

    Real values are used, since a function need not be defined for any others.
    """
    if not values.ndim:  # It is always seen whole.
        return
    if values.size == 1:
        # One value has no smaller part, so it is repeated.
        twice = np.repeat(values.reshape(1), 2)
        trials = [(twice, np.repeat(result.reshape(1), 2))]
    else:
        lengths = [max(1, min(_PROBE_LENGTH, length // 2)) for length in values.shape]
        first_corner = tuple(slice(length) for length in lengths)
        last_corner = tuple(slice(-length, None) for length in lengths)
        corners = first_corner, last_corner
        trials = [(values[corner], result[corner]) for corner in corners]
    for part, expected in trials:
        try:
            found = _call(via, part)
        except Exception as error:
            raise _not_elementwise(path, f"fails on the shape {part.shape}") from error
        if found.shape != part.shape or not are_close(found, expected):
            raise _not_elementwise(path, "gives a value another result beside other values")


def are_close(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compare loosely: a library may round an element by where it lies in a vector."""
    if found.tobytes() == expected.tobytes():
        return True
    found = found.astype(np.complex128)
    expected = expected.astype(np.complex128)
    with np.errstate(all="ignore"):
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return np.allclose(found, expected, rtol=1e-4, atol=1e-4 * largest, equal_nan=True)


def _not_elementwise(path: KeyPath, finding: str) -> MismatchError:
    return MismatchError(
        f"via {finding} at {printable(label(path))}. It gets any part of an array: make it "
        "elementwise, or map the leaf without via and change it afterwards.",
        leaves=(format_path(path),),
    )
