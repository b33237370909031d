"""The numbers in a tree of metrics that a step has stored, each under one name."""

from typing import Any

from jaxckpt import limits

_LONGEST_LIST = 100
"""A longer one is data, such as a histogram, and not so many metrics."""
_BYTES_FOR_EACH = 500
"""About what a metric costs once it is a curve."""


def metrics_by_name(metrics: Any, step: object) -> dict[str, float]:
    """Join nested names with `/`. Orbax takes any tree, and a lone number is called `metrics`."""
    found, pending, nbytes = dict[str, float](), [("", metrics)], 0
    for name, value in pending:
        if isinstance(value, dict) or (isinstance(value, list) and len(value) <= _LONGEST_LIST):
            nbytes += (_BYTES_FOR_EACH + len(name)) * len(value)  # Each repeats its parent's name.
            limits.EXPANDED_BYTES.check(nbytes, f"A metric of {step}")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}/{key}" if name else str(key), inner) for key, inner in items]
        elif (number := _as_number(value)) is not None:
            found.setdefault(name or "metrics", number)
    return found


def _as_number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = type(value) is float or (type(value) is int and abs(value) < 1e308)
    return float(value) if is_number else None
