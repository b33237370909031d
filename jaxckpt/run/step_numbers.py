"""The number of a step as a caller gives it, and what is said of anything else."""

import contextlib
import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.shared.step_names import LAST_STEP

TRACED = (
    "is being traced, as it is under jit or scan. Save between the calls of the compiled function, "
    "or from inside it with jax.experimental.io_callback."
)


def as_step(step: Any, name: str = "step", lowest: int = 0, order: str = "") -> int:
    """Return the number of a step as an int, or refuse it.

    Args:
        name: What the error calls the argument.
        order: The call with its arguments in order, if the user may have swapped two of them.
    """
    try:
        number = operator.index(step)
    except TypeError:
        if isinstance(step, jax.core.Tracer):
            raise UnsupportedError(f"{name} {TRACED}") from None
        what = _what_it_is(step, name, order)
    else:
        if lowest <= number <= LAST_STEP:
            return number
        what = f"{number}."
        if number < 0 and name == "step":
            what += " The newest step is run.latest."
    raise UnsupportedError(f"{name} must be a whole number from {lowest} up, not {what}")


def _what_it_is(step: Any, name: str, order: str) -> str:
    """Describe something that is no step's number, and say what was probably meant."""
    swapped = f" The order is {order}." if order else ""
    if step is None and name == "step":
        return "None. run.latest and run.best are None until the run has such a step."
    if isinstance(step, str):
        if step.strip().isdecimal():
            return f"the text {step!r:.40}. Use int({name})."
        if name != "step":
            return f"the text {step!r:.40}."
        return f"the text {step!r:.40}. The newest step is run.latest, and the best is run.best."
    shape = getattr(step, "shape", None)
    if isinstance(step, float) and not math.isfinite(step):
        return f"{step}."
    if isinstance(step, numbers.Real) or shape == ():
        return f"a float ({step}). Use int({name})."
    if isinstance(shape, tuple) and jnp.issubdtype(getattr(step, "dtype", float), jnp.integer):
        first = f"{name}[{', '.join('0' * len(shape))}]"
        return f"an array of shape {shape}. If each device holds a copy, take {first}."
    what = f"a {type(step).__name__}" if shape is None else f"an array of shape {shape}"
    return f"{what}.{swapped}"


def as_count(name: str, value: Any) -> int:
    """Return an argument that counts steps, or refuse it by its `name`."""
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
            if number >= 1:
                return number
    is_float = isinstance(value, float) and 1 <= value < math.inf
    cure = " That is a float: use int()." if is_float else ""
    raise UnsupportedError(f"{name} must be a whole number from 1 up, not {value!r:.80}.{cure}")
