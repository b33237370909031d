"""Turn the steps, counts, metrics and metadata that a `Run` is given into plain values.

Plain values outlast a donation of the arrays that they came from. Anything else is refused, with a
guess at what was meant.
"""

import contextlib
import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError, UnsupportedError
from jaxckpt.formats.conventions.step_names import LAST_STEP
from jaxckpt.stores import Store, open_store
from jaxckpt.stores.local import LocalStore
from jaxckpt.stores.locations import check_location
from jaxckpt.text import printable
from jaxckpt.tree.describe import as_metadata

_TRACED = (
    "is being traced, as it is under jit or scan. Save between the calls of the compiled function, "
    "or from inside it with jax.experimental.io_callback."
)

_OWN_ARGUMENTS = frozenset({"allow_missing", "allow_extra", "allow_resize", "dtype"})
"""The arguments that `resume` shares with `restore`, among those that can cure a mismatch."""


def needs_restores_arguments(error: MismatchError) -> bool:
    """Tell whether the cure of a mismatch may be an argument that `resume` lacks."""
    if getattr(error, "_advises_select", False):
        return True
    has_own_cure = bool(error.arguments) and _OWN_ARGUMENTS.issuperset(error.arguments)
    return not (error.__cause__ or has_own_cure)


def would_cut(error: MismatchError) -> bool:
    """Tell whether a resume has refused to make a leaf under `allow_resize` smaller."""
    return getattr(error, "_would_cut", False)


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
            raise UnsupportedError(f"{name} {_TRACED}") from None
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
    if isinstance(shape, tuple) and name == "steps":
        return f"an array of shape {shape}. Give the number of steps, which is its length."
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
    if is_float and "timedelta" in name:
        cure += " For seconds, use datetime.timedelta(seconds=...)."
    raise UnsupportedError(f"{name} must be a whole number from 1 up, not {value!r:.80}.{cure}")


def as_local_folder(local: Any, run: Store) -> LocalStore:
    """Return the `local` of a run, or refuse it."""
    check_location(local, "local")
    store = open_store(local)
    if store.path is None:
        raise UnsupportedError(
            f"local must be a folder on each host's own disk or RAM, and {store} is a URL. Give a "
            'path, such as "/dev/shm/run".'
        )
    if run.path is not None and store.path.resolve().is_relative_to(run.path.resolve()):
        raise UnsupportedError(
            f"local is {store}, which is the run's own folder or lies inside it. Give a folder "
            "outside it, or leave local out."
        )
    return LocalStore(store.path)


def as_local_copies(copies: Any) -> int:
    """Return the `local_copies` of a run, or refuse it."""
    number = as_count("local_copies", copies)
    if number > 2:
        raise UnsupportedError(f"local_copies must be 1 or 2, not {number}.")
    return number


def as_floats(metrics: Any, prefix: str = "") -> dict[str, float]:
    """Fetch each metric, and join the names of nested ones with `/`. This waits for the device."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise UnsupportedError(
            f'metrics must be a dict, such as {{"loss": loss}}, not a {type(metrics).__name__}.'
        )
    floats: dict[str, float] = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        if value is None or isinstance(value, Mapping):
            inner = as_floats(value, f"{name}/")
        else:
            inner = {name: _as_float(name, value)}
        twice = sorted(inner.keys() & floats.keys())
        if twice:
            raise UnsupportedError(f"Two metrics have the name {printable(twice[0])}. Rename one.")
        floats |= inner
    return floats


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise UnsupportedError(f"The metric {printable(name)} {_TRACED}")
    try:
        number = np.asarray(value).item()
        if not isinstance(number, str | bytes):
            return math.nan if np.ma.is_masked(value) else float(number)
    except RuntimeError as error:
        raise UnsupportedError(f"The metric {printable(name)} cannot be read: {error}") from error
    except (TypeError, ValueError, OverflowError):
        pass
    shape = getattr(value, "shape", ())
    what = f"has shape {shape}" if shape else f"is a {type(value).__name__}"
    raise UnsupportedError(
        f"The metric {printable(name)} {what}, and must be one real number. Reduce it, or put it "
        "in the state."
    )


def has_metric(metrics: Any, name: str) -> bool:
    """Tell whether `as_floats` would give a name. No value is fetched."""
    if not isinstance(metrics, Mapping):
        return False
    if metrics.get(name) is not None:
        return True
    if "/" not in name:
        return False
    groups = (key for key in metrics if name.startswith(f"{key}/"))
    return any(has_metric(metrics[key], name.removeprefix(f"{key}/")) for key in groups)


def as_step_metadata(metadata: Any) -> dict[Any, Any]:
    """Return the `metadata` of `run.save` as a dict that can stand beside the step and metrics."""
    if metadata is None:
        return {}
    converted = as_metadata(metadata)
    if not isinstance(converted, dict):
        raise UnsupportedError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    taken = sorted(converted.keys() & {"step", "metrics"})
    if taken:
        raise UnsupportedError(
            f"metadata cannot have the key {taken[0]!r}, which the run itself writes. Rename it."
        )
    return converted
