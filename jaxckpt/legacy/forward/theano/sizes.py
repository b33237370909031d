"""Arithmetic on shapes while `jax.export` keeps a size symbolic, such as the batch's.

Such sizes travel in NumPy arrays of objects. An op that cannot work on those gets traced values.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import InconclusiveDimensionOperation


def size(value: Any) -> Any:
    """Return a scalar that is not traced as an integer, or as the symbolic size that it is."""
    value = value.item() if isinstance(value, np.ndarray) and value.dtype == object else value
    return value if jax.export.is_symbolic_dim(value) else int(value)


def integers(*values: Any) -> tuple[Any, ...]:
    """Return the numbers in some scalars and vectors, which must not be traced."""
    return tuple(size(number) for value in values for number in np.asarray(value).flat)


def as_sizes(values: Any) -> np.ndarray:
    """Return numbers as an array, which is one of objects only if some are symbolic."""
    array = np.asarray(values, object)
    return array if any(map(jax.export.is_symbolic_dim, array.flat)) else array.astype(np.int64)


def is_symbolic(value: Any) -> bool:
    """Tell whether a value holds a symbolic size."""
    return isinstance(value, np.ndarray) and value.dtype == object


def traced(value: Any) -> Any:
    """Return symbolic sizes as an array that the program computes. Other values stay."""
    if not is_symbolic(value):
        return value
    return jnp.stack([jnp.asarray(length, int) for length in value.flat]).reshape(value.shape)


def _equal(a: Any, b: Any) -> bool:
    """JAX's own `==` says False where it cannot tell. This raises then."""
    if a == b:
        return True
    try:
        return not (a > b or b > a)
    except InconclusiveDimensionOperation:
        return not b > a


def _chained(fn: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(fn, operands)


def _sign(x: Any) -> int:
    if x > 0:
        return 1
    return -1 if x < 0 else 0


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "Maximum": _chained(jax.core.max_dim),
    "Minimum": _chained(jax.core.min_dim),
    "Sub": operator.sub,
    "Neg": operator.neg,
    "IntDiv": operator.floordiv,
    "Mod": operator.mod,
    "Sqr": lambda x: x * x,
    "Abs": lambda x: jax.core.max_dim(x, -x),
    "Sgn": _sign,
    "LT": operator.lt,
    "GT": operator.gt,
    "LE": operator.le,
    "GE": operator.ge,
    "EQ": _equal,
    "NEQ": lambda a, b: not _equal(a, b),
    "Switch": lambda condition, yes, no: no if _equal(condition, 0) else yes,
    "Second": lambda _, value: value,
}
_UNCHANGED = """Cast Identity ViewOp DeepCopyOp Rebroadcast Unbroadcast SpecifyShape Assert
    CheckAndRaise ScalarFromTensor TensorFromScalar""".split()  # noqa: SIM905
_WHOLE: dict[str, Callable[..., Any]] = {
    "MakeVector": lambda _, *items: integers(*items),
    "Join": lambda _, __, *parts: integers(*parts),
    "DimShuffle": lambda op, x: x.reshape([1 if a == "x" else x.shape[a] for a in op.new_order]),
    "Prod": lambda _, x: math.prod(x.flat),
    "Sum": lambda _, x: sum(x.flat),
}


def calculate(name: str, op: Any, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the integers that an op gives for scalars and vectors, if they can be told."""
    if name in _UNCHANGED:
        return inputs[0]
    if name in _WHOLE:
        return as_sizes(_WHOLE[name](op, *inputs))
    fn = _ELEMENTWISE.get(name.removeprefix("Scalar"))
    if fn is None:
        return None
    operands = np.broadcast_arrays(*inputs)
    try:
        results = [fn(*row) for row in zip(*map(integers, operands), strict=True)]
    except InconclusiveDimensionOperation:
        return None
    return as_sizes(results).reshape(operands[0].shape)
