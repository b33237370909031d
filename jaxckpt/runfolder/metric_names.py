"""The numbers in a tree of metrics that a step has stored, each under one name."""

from typing import Any

from jaxckpt import limits
from jaxckpt.stores import Store

_LONGEST_LIST_OF_METRICS = 100
"""A longer list is data, such as a histogram, and its items are not taken for metrics."""
_BYTES_FOR_EACH_METRIC = 500
"""About how much memory a metric takes once it is a curve of the history."""


def metrics_by_name(metrics: Any, folder: Store) -> dict[str, float]:
    """Return the numbers in the metrics that a step has stored, with nested names joined by `/`.

    Orbax takes any tree as metrics. A lone number gets the name `metrics`.
    """
    numbers: dict[str, float] = {}
    nbytes = 0
    pending = [("", metrics)]
    for name, value in pending:  # The list grows as containers are opened.
        is_short_list = isinstance(value, list) and len(value) <= _LONGEST_LIST_OF_METRICS
        if isinstance(value, dict) or is_short_list:
            # Each child repeats its parent's name, so a small file could ask for much memory.
            nbytes += (_BYTES_FOR_EACH_METRIC + len(name)) * len(value)
            if nbytes > limits.EXPANDED_BYTES.value:
                limits.EXPANDED_BYTES.check(nbytes, f"A metric of {folder}")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}/{key}" if name else str(key), inner) for key, inner in items]
        else:
            number = _as_number(value)
            if number is not None:
                numbers.setdefault(name or "metrics", number)
    return numbers


def _as_number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = type(value) is float or (type(value) is int and abs(value) < 1e308)
    return float(value) if is_number else None
