"""Training curves, as lists of Python numbers."""

from collections.abc import Iterable, Mapping

from jaxckpt import pickles
from jaxckpt.legacy.arrays.object_paths import Keys, clean
from jaxckpt.pickles import Inert

Curves = dict[str, dict[str, list[float]]]

IN_HISTORY = "a point of a training curve, which is in .history"


def number(node: Inert) -> float | None:
    """Return a node as a Python number, or None if it is not one."""
    array = pickles.to_array(node)
    is_single = array is not None and array.size == 1 and array.dtype.kind in "iuf"
    value = array.item() if array is not None and is_single else pickles.to_scalar(node)
    if type(value) is int and abs(value) >= 1 << 63:
        return None
    return value if type(value) in (int, float) else None


def numbers(node: Inert) -> list[float] | None:
    """Return a list of numbers, or None if the node is anything else."""
    values = [number(item) for item in pickles.as_list(node) or []]
    return None if not values or None in values else values  # type: ignore[return-value]


def curve_name(prefix: Keys, name: object) -> str:
    """Return a curve's name. Among several models, it begins with its model's path."""
    return clean("/".join((*map(str, prefix), pickles.as_text(name) or "")))


def from_rows(
    rows: Iterable[Mapping[Inert, Inert]], axes: Mapping[str, str], prefix: Keys = ()
) -> Curves:
    """Return the curves of a log with one dict for each moment.

    Args:
        rows: The log.
        axes: Our name for each of its keys that tell the time.
        prefix: The path of the model.
    """
    history: Curves = {}
    for row in rows:
        moment = {}
        for key, axis in axes.items():
            time = number(row.get(key))
            if time is not None:
                moment[axis] = time
        for key, node in row.items():
            if not isinstance(key, str) or key in axes:
                continue
            value = number(node)
            if value is not None:
                curve = history.setdefault(curve_name(prefix, key), {})
                for axis, point in {"value": value, **moment}.items():
                    curve.setdefault(axis, []).append(point)
    return {name: aligned(curve) for name, curve in history.items()}


def aligned(curve: Mapping[str, list[float] | None]) -> dict[str, list[float]]:
    """Return a curve without the axes that do not have one point for each value."""
    length = len(curve["value"] or ())
    return {axis: points for axis, points in curve.items() if points and len(points) == length}
