"""The result of a loop whose number of steps is traced: one with `until`, or `n_steps` as an input.

JAX has no array of such a length. But nearly every graph takes one row of it, such as the last.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.forward.stored import Stored
from jaxckpt.legacy.forward.theano.indexing import index_of
from jaxckpt.legacy.forward.theano.sizes import as_sizes, integers

_UNCHANGED = ("Rebroadcast", "Unbroadcast", "ViewOp", "DeepCopyOp", "HostFromGpu", "GpuFromHost")


@dataclass(frozen=True)
class OpenEnded:
    """An array of `length` rows, of which `rows` holds those from number `first` on."""

    rows: jax.Array
    length: Any
    first: Any = 0

    def row(self, index: Any) -> jax.Array:
        """Return one row. One that is not there gives NaN."""
        if isinstance(index, int) and isinstance(self.first, jax.core.Tracer):
            if not -len(self.rows) <= index < 0:
                raise refusal()
            return self.rows[index]
        index = jnp.where(index < 0, index + self.length, index)
        is_there = (index >= jnp.maximum(self.first, 0)) & (index < self.length)
        return self.rows.at[jnp.where(is_there, index - self.first, len(self.rows))].get(
            mode="fill"
        )


def refusal() -> UnsupportedError:
    """Return the error for any other use of such a result."""
    return UnsupportedError(
        "The length of this loop's result depends on the values of its inputs, which JAX cannot "
        "trace. Under jit and vmap, take only its last row, or close over its number of steps."
    )


def is_concerned(name: str, inputs: list[Any]) -> bool:
    """Tell whether an op reads such an array, or makes room for one."""
    is_open = name.removeprefix("Gpu") == "AllocEmpty" and isinstance(inputs[0], jax.core.Tracer)
    return name != "Scan" and (is_open or any(isinstance(value, OpenEnded) for value in inputs))


def apply(name: str, op: Stored, x: Any, *others: Any) -> Any:
    """Run one of the few ops that work on such an array."""
    name = name.removeprefix("Gpu") if name not in _UNCHANGED else name
    if any(isinstance(value, OpenEnded) for value in others):
        raise refusal()
    if name in _UNCHANGED:
        return x
    if name == "AllocEmpty" and not any(isinstance(value, jax.core.Tracer) for value in others):
        return OpenEnded(jnp.zeros((0, *integers(*others))), x)
    if name == "Shape":
        return jnp.array([x.length, *x.rows.shape[1:]])
    if name == "Shape_i":
        return as_sizes(x.rows.shape[op.i]) if op.i else x.length
    if name == "IncSubtensor" and op.set_instead_of_inc and not len(x.rows):
        # This is how a loop's first state gets into its buffer.
        first, *rest = index_of(op, others[1:])
        if not rest and first == slice(None, len(others[0])):
            return replace(x, rows=jnp.asarray(others[0]))
    if name == "Subtensor":
        first, *rest = index_of(op, others)
        if not isinstance(first, slice):
            return x.row(first)[tuple(rest)]
        start = first.start or 0
        if start >= 0 and first.stop is None and first.step in (None, 1):
            return OpenEnded(x.rows[:, *rest], x.length - start, x.first - start)
    raise refusal()
