"""Carry out one array of a mapping's plan in a device program, whole and not by region."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.mapping.axes import Part, axes_in
from jaxckpt.mapping.planning import Built
from jaxckpt.mapping.table import Via
from jaxckpt.mapping.via import apply_via
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType
from jaxckpt.tree.outline import Shape, extent, slices
from jaxckpt.tree.paths import KeyPath, format_path, label

_SAMPLE_LENGTH = 4


# --- Rearranging ---


def rearranged(built: Built, stacks: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """Take the steps that `Built` lists, all but `via`. `stacks` is laid out as `built.arrays`."""
    if not math.prod(built.spec.shape):
        return jnp.zeros(built.spec.shape, stacks[0][0].dtype)
    opened = [_opened(part, stack) for part, stack in zip(built.inputs, stacks, strict=True)]
    joined = opened[0]
    for axis, spans in enumerate(zip(*(part.box for part in built.inputs), strict=True)):
        if len(set(spans)) > 1:
            joined = lax.concatenate(opened, axis)
    cut = lax.rev(joined, built.flipped)[slices(built.output.box)]
    order = axes_in(built.output.groups)
    order += [axis for axis in range(cut.ndim) if axis not in order]
    return cut.transpose(order).reshape(built.output.shape)[built.position]


def _opened(part: Part, stack: Sequence[jax.Array]) -> jax.Array:
    """Return an input as its box of the whole array."""
    sizes = extent(part.box)
    axes = axes_in(part.groups)
    values = stack[0] if len(stack) == 1 else jnp.stack(stack)
    values = values.reshape([sizes[axis] for axis in axes])
    in_order = values.transpose([axes.index(axis) for axis in sorted(axes)])
    return lax.broadcast_in_dim(in_order, sizes, sorted(axes))


def takes_all(built: Built) -> bool:
    """Tell whether each value of an array's inputs is in that array."""
    stored = sum(math.prod(extent(part.box)) for part in built.inputs)
    return stored > 0 and math.prod(built.spec.shape) == stored


# --- via ---


def widened(stored: DType, final: DType) -> DType:
    """Return the dtype in which `via` gets its values."""
    return np.result_type(np.float32, *(dtype for dtype in (stored, final) if dtype.itemsize >= 4))


@dataclasses.dataclass(frozen=True)
class TracedVia:
    """What a function does to an array of one shape and dtype. Equal ones do the same.

    It holds neither the function nor its arrays, and is unmoved if they change later.
    """

    fingerprint: Hashable
    program: Any = dataclasses.field(compare=False)

    def __call__(self, values: jax.Array) -> jax.Array:
        [result] = core.jaxpr_as_fun(self.program)(values)
        return result


def trace(via: Via, shape: Shape, dtype: DType) -> TracedVia:
    """Trace a function as it is now. JAX would remember the trace of one that it has seen."""
    with jax.enable_x64(_needs_x64(dtype)):
        traced = jax.make_jaxpr(lambda values: jnp.asarray(via(values)))(
            jax.ShapeDtypeStruct(shape, dtype)
        )
    constants = [np.array(jax.device_get(constant)) for constant in traced.consts]
    program = core.ClosedJaxpr(traced.jaxpr, constants)
    text = str(program)
    # What a callback does is in no jaxpr, so such a trace equals no other.
    identity = object() if "callback" in text else None
    return TracedVia((text, identity, *_constants_in(program)), program)


def _needs_x64(dtype: DType) -> bool:
    return dtype in (np.float64, np.complex128) or jax.config.read("jax_enable_x64")


def _constants_in(program: Any) -> Iterator[bytes]:
    """Yield the bytes of each constant of a jaxpr, whose text shows only some of them."""
    for constant in getattr(program, "consts", ()):
        yield np.asarray(jax.device_get(constant)).tobytes()
    jaxpr = getattr(program, "jaxpr", program)
    operands = list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        operands += equation.invars
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
                yield from _constants_in(parameter)
    for operand in operands:
        if isinstance(operand, core.Literal):
            yield np.asarray(jax.device_get(operand.val)).tobytes()


def checked_trace(via: Via, shape: Shape, dtype: DType, path: KeyPath) -> TracedVia:
    """Trace the `via` of a leaf, or refuse one that needs values or is not elementwise."""
    try:
        traced = trace(via, shape, dtype)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise MismatchError(
            f"via cannot be traced at {printable(label(path))} ({type(error).__name__}). transfer "
            "runs it on the devices, so write it with jax.numpy, and with no branch on a value.",
            leaves=(format_path(path),),
        ) from error
    # The leaf's own values are on the devices, so those that show how `via` behaves are made up.
    lengths = [min(length, _SAMPLE_LENGTH) for length in shape]
    sample = np.linspace(0.25, 0.75, math.prod(lengths)).reshape(lengths).astype(dtype)
    try:
        if sample.size:
            apply_via(for_numpy(via), sample, dtype, dtype, path)
        is_elementwise = traced.program.out_avals[0].shape == shape
    except CheckpointError:
        raise
    except (TypeError, ValueError, IndexError):  # It works on the whole, and fails on a part.
        is_elementwise = False
    if not is_elementwise:
        raise MismatchError(
            f"via depends on the shape of {printable(label(path))}. It must be elementwise, so "
            "apply such a function to the result.",
            leaves=(format_path(path),),
        )
    return traced


def for_numpy(via: Via) -> Via:
    """Return a function of NumPy arrays that gives `via` JAX arrays, without narrowing them."""

    def call(values: np.ndarray) -> np.ndarray:
        with jax.transfer_guard("allow"), jax.enable_x64(_needs_x64(values.dtype)):
            return np.asarray(via(jnp.asarray(values)))

    return call
