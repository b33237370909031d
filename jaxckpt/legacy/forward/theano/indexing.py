"""Ops that read or update part of an array."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.forward.primitives import Array, check_index, take
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored, class_of
from jaxckpt.legacy.forward.theano.sizes import is_symbolic, size

plain_rules(
    "theano",
    {"MakeSlice": slice, "Nonzero": lambda x: jnp.stack(jnp.nonzero(x))},
)


@rule(
    "theano",
    """Subtensor AdvancedSubtensor AdvancedSubtensor1 AdvancedBooleanSubtensor GpuSubtensor
    GpuAdvancedSubtensor GpuAdvancedSubtensor1 GpuAdvancedBooleanSubtensor""",
)
def _read(op: Stored, x: Array, *indices: Any) -> Any:
    index = index_of(op, indices)
    if not all(isinstance(entry, int | slice) for entry in index):
        return take(x, index)
    check_index(x, index)
    return np.asarray(x[index], object) if is_symbolic(x) else x[index]


@rule(
    "theano",
    """IncSubtensor AdvancedIncSubtensor AdvancedIncSubtensor1 AdvancedBooleanIncSubtensor
    GpuIncSubtensor GpuAdvancedIncSubtensor GpuAdvancedIncSubtensor1 GpuAdvancedIncSubtensor1_dev20
    GpuAdvancedBooleanIncSubtensor""",
)
def _update(op: Stored, x: Array, values: Array, *indices: Any) -> Array:
    x = jnp.asarray(x)
    index = index_of(op, indices)
    check_index(x, index)
    part = x.at[index]
    values = jnp.asarray(values).astype(x.dtype)
    if all(isinstance(entry, int | slice) for entry in index) and part.get().size == x.size:
        # XLA ends the process where it meets a scatter into a whole array that is then reversed.
        turns = tuple(n for n, entry in enumerate(index) if (getattr(entry, "step", 1) or 1) < 0)
        values = jnp.flip(jnp.broadcast_to(values, part.get().shape).reshape(x.shape), turns)
        return values if op.set_instead_of_inc else x + values
    if op.set_instead_of_inc:
        return part.set(values)
    return part.set(part.get() + values) if op.get("ignore_duplicates") else part.add(values)


def index_of(op: Stored, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return a NumPy index, from the op's template of one and the inputs that fill its gaps."""
    if "idx_list" not in op or class_of(op).name.endswith("1"):
        return tuple(map(_concrete, inputs))
    positions = itertools.count()

    def fill(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(fill(entry.start), fill(entry.stop), fill(entry.step))
        if isinstance(entry, Stored):  # A gap is marked by the type of its input.
            return inputs[next(positions)]
        # PyTensor marks a gap by the position of its input. In early Theano, a number is itself.
        numbered = entry is not None and class_of(op).module.startswith("pytensor")
        return inputs[entry] if numbered else entry

    return tuple(_concrete(fill(entry)) for entry in op.idx_list)


def _concrete(entry: Any) -> Any:
    if isinstance(entry, slice):
        bounds = (entry.start, entry.stop, entry.step)
        return slice(*(None if bound is None else size(bound) for bound in bounds))
    if entry is None or isinstance(entry, jax.core.Tracer):
        return entry
    if np.ndim(entry) == 0:
        return size(entry)
    # JAX wraps a negative index in the index's own dtype, which a long axis would overflow.
    return entry if entry.dtype == bool else entry.astype(np.int32)
