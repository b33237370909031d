"""A step's metrics as plain floats, which no later donation can take away, and its metadata."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import UnsupportedError
from jaxckpt.run.step_numbers import TRACED
from jaxckpt.text import printable
from jaxckpt.tree.configs import as_metadata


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


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise UnsupportedError(f"The metric {printable(name)} {TRACED}")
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
