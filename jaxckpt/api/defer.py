"""`defer`: a lazy array that a function computes from others."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.errors import CheckpointError, MismatchError, UnsupportedError
from jaxckpt.sources.expressions.base import Expression, RealArray, Stored, derived
from jaxckpt.sources.expressions.functions import (
    Computed,
    Elementwise,
    Function,
    cut_early,
    not_elementwise,
    widened,
)
from jaxckpt.sources.expressions.lazy_array import LazyArray, expression_of
from jaxckpt.sources.live import LiveSource
from jaxckpt.text import printable, some
from jaxckpt.tree.describe import is_array
from jaxckpt.tree.dtypes import DType, is_floating, is_numeric, native
from jaxckpt.tree.leaf_matching import NUMBERS
from jaxckpt.tree.outline import ArraySpec, Shape, signature
from jaxckpt.tree.paths import format_path

_LIKE = "Pass like=, an array or a jax.ShapeDtypeStruct with the shape and dtype of the result."
_WITHOUT_KEYS = (
    "Leave it as it is: call defer only where isinstance(leaf, jaxckpt.LazyArray) and "
    "jnp.issubdtype(leaf.dtype, jnp.floating). To draw from a key, read it with jaxckpt.to_device, "
    "and let the function refer to the result."
)
_NUMPY_NUMBERS = (np.float64, np.int64, np.complex128)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "convert_element_type"})
"""The primitives of JAX that mean the same on wider integers, except that they do not wrap."""


@explains_slips
def defer(
    fn: Callable[..., Any], *args: Any, elementwise: bool = False, like: Any = None
) -> LazyArray:
    """Return a lazy array that a function computes, each time that it is read.

    Args:
        fn: Returns one array. It may run on any thread, and should depend on its arguments alone.
        *args: Lazy or real arrays, other values such as numbers, or pytrees of those. A real array
            is not copied, so leave it unchanged until the result has been read.
        elementwise: Promise that each element of the result comes from those at the same place.
            Then `fn` gets one region at a time, as NumPy arrays whose floats have at least 32 bits.
            A floating result is rounded once, to the dtype of `like` or else of the first floating
            array. Otherwise `fn` gets whole arrays: JAX's, or with `like` NumPy's.
        like: An array or a `jax.ShapeDtypeStruct` with the shape and dtype of the result. Left out,
            `jax.eval_shape` finds them. A NumPy function needs it, and so does one without arrays.

    Raises:
        MismatchError: The arrays differ in shape under `elementwise`.
        UnsupportedError: An argument is a PRNG key, or `like` is needed.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> w = jaxckpt.lazy("ckpt")["params"]["w"]
        >>> np.asarray(jaxckpt.defer(lambda x: 3 * x, w, elementwise=True)[0])
        array([3., 3.], dtype=float32)
        >>> jaxckpt.defer(jnp.concatenate, [w, w]).shape
        (6, 2)
    """
    if not callable(fn):
        raise UnsupportedError(
            f"The order is defer(fn, *args), but fn is a {type(fn).__name__}, and no function."
        )
    leaves, structure = jax.tree.flatten(args)
    if any(is_array(leaf) and not isinstance(leaf, np.generic) for leaf in leaves):
        # A scale such as `np.sqrt(2)` is a number, and no reason for a result of 64 bits.
        leaves = [leaf.item() if type(leaf) in _NUMPY_NUMBERS else leaf for leaf in leaves]
    elif not any(map(is_array, leaves)):
        # A step count that is averaged with the rest of a tree keeps all its digits this way.
        if like is None:
            leaves = [np.asarray(leaf) if type(leaf) in NUMBERS else leaf for leaf in leaves]
        elementwise = elementwise and any(map(is_array, leaves))
    inputs = [_input(leaf) for leaf in leaves if is_array(leaf)]
    _refuse_keys(inputs)
    promised = None if like is None else _promise(like)
    dtypes = [one.spec.dtype for one in inputs] + ([promised.dtype] if promised else [])
    function = Function(
        fn,
        structure,
        tuple(None if is_array(leaf) else leaf for leaf in leaves),
        has_64_bits=jax.enable_x64.value or any(map(_has_64_bits, dtypes)),
    )
    if elementwise:
        return LazyArray(_elementwise(function, inputs, promised))
    result = promised or _traced(function, inputs, native).result
    spec = _spec(result.shape, result.dtype, inputs)
    return LazyArray(
        Computed(spec, list(map(cut_early, inputs)), function, is_traced=promised is None)
    )


def _input(array: Any) -> Expression:
    if isinstance(array, LazyArray):
        return expression_of(array)
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise UnsupportedError(
            f"defer takes lazy or real arrays, and a {type(array).__name__} has no values. Call it "
            "outside jit, and pass the shape of the result as like=."
        )
    source = LiveSource(array)
    return Stored(RealArray(source), 0, source.outline.arrays[0], None)


def _has_64_bits(dtype: DType) -> bool:
    return is_numeric(dtype) and dtype.itemsize == (16 if dtype.kind == "c" else 8)


def _names(inputs: Sequence[Expression]) -> str:
    """Name the leaves from which some inputs come, for a message."""
    names = dict.fromkeys(one.name for one in inputs if one.path is not None)
    return some(list(names), 3) or "a lazy array"


def _leaves(inputs: Sequence[Expression]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(format_path(one.path) for one in inputs if one.path is not None))


def _refuse_keys(inputs: Sequence[Expression]) -> None:
    keys = [one for one in inputs if one.spec.prng is not None]
    if keys:
        name = _names(keys) if _leaves(keys) else "An argument"
        raise UnsupportedError(
            f"{name} is a PRNG key, which defer does not take. {_WITHOUT_KEYS}",
            leaves=_leaves(keys),
        )


def _promise(like: Any) -> ArraySpec:
    shape = getattr(like, "shape", None)
    dtype = getattr(like, "dtype", None)
    if not isinstance(shape, tuple) or not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise UnsupportedError(f"defer cannot make an array like {printable(repr(like))}. {_LIKE}")
    return ArraySpec(shape, native(dtype))


class _Trace(NamedTuple):
    """The shape and dtype of a function's result, and whether it does nothing but arithmetic."""

    result: ArraySpec
    is_arithmetic: bool


def _traced(
    function: Function, inputs: Sequence[Expression], dtype_of: Callable[[DType], DType]
) -> _Trace:
    """Learn what JAX can tell of a function. It gets its arrays in `dtype_of` each."""
    leaves = _leaves(inputs)
    if not inputs:
        raise UnsupportedError(f"defer cannot tell what a function without arrays returns. {_LIKE}")
    if not all(is_numeric(one.spec.dtype) for one in inputs):
        raise UnsupportedError(f"JAX cannot hold {_names(inputs)}. {_LIKE}", leaves=leaves)
    shapes = [jax.ShapeDtypeStruct(one.spec.shape, dtype_of(one.spec.dtype)) for one in inputs]
    try:
        with function.settings():
            # JAX would keep the trace of a function that it can recognise, for all to come.
            trace = jax.make_jaxpr(lambda *arrays: function(*arrays), return_shape=True)
            program, result = trace(*shapes)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UnsupportedError(
            f"The function for {_names(inputs)} needs the values of its arguments, as NumPy does, "
            f"so JAX cannot tell what it returns. {_LIKE}",
            leaves=leaves,
        ) from error
    except CheckpointError:  # It has met a lazy array, and `like` would not help.
        raise
    except Exception as error:
        error.add_note(
            f"jaxckpt.defer was tracing the function for {_names(inputs)}, with JAX. A function "
            "for NumPy needs like=."
        )
        raise
    if not isinstance(result, jax.ShapeDtypeStruct) or not isinstance(result.dtype, np.dtype):
        what = "PRNG key" if isinstance(result, jax.ShapeDtypeStruct) else type(result).__name__
        raise UnsupportedError(
            f"The function for {_names(inputs)} returns a {what}. Let it return one array of "
            "numbers, and call defer once for each.",
            leaves=leaves,
        )
    is_arithmetic = all(equation.primitive.name in _ARITHMETIC for equation in program.eqns)
    return _Trace(ArraySpec(result.shape, result.dtype), is_arithmetic)


def _elementwise(
    function: Function, inputs: Sequence[Expression], promised: ArraySpec | None
) -> Expression:
    # A real array without axes is a constant. A lazy one is a leaf, which must be like the others.
    arrays = [one for one in inputs if one.spec.shape or one.path is not None] or list(inputs)
    first = arrays[0]
    other = next((one for one in arrays if one.spec.shape != first.spec.shape), None)
    if other is not None:
        raise MismatchError(
            f"With elementwise=True all arrays must have one shape, but {_described(first)}, and "
            f"{_described(other)}. Cut them to one shape, or leave out elementwise.",
            leaves=_leaves([first, other]),
        )
    result, is_arithmetic = (promised, False) if promised else _traced(function, inputs, widened)
    if result.shape != first.spec.shape:
        path = next((one.path for one in inputs if one.path is not None), ())
        raise not_elementwise(path, f"turns the shape {first.spec.shape} into {result.shape}")
    dtype = result.dtype
    if promised is None and is_floating(dtype):
        floats = (one.spec.dtype for one in arrays if is_floating(one.spec.dtype))
        dtype = native(next(floats, dtype))
    dtypes = [widened(one.spec.dtype) for one in inputs]
    if is_arithmetic and is_floating(dtype) and any(map(_is_narrow_integer, dtypes)):
        # Otherwise the sum in a mean of counters would wrap, and the float would hide that.
        dtypes = [np.dtype(np.int64) if _is_narrow_integer(one) else one for one in dtypes]
        function = dataclasses.replace(function, has_64_bits=True)
    return Elementwise(_spec(result.shape, dtype, arrays), inputs, function, dtypes)


def _is_narrow_integer(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, np.integer) and dtype.itemsize < 8


def _described(array: Expression) -> str:
    name = "a real array" if array.path is None else array.name
    where = f" in {printable(array.location)}" if array.location else ""
    return f"{name}{where} is {signature(array.spec)}"


def _spec(shape: Shape, dtype: DType, inputs: Sequence[Expression]) -> ArraySpec:
    """Return a result's spec, with the type and layout of the first input that has its shape."""
    alike = [one for one in inputs if one.spec.shape == shape]
    if not alike:
        is_numpy = bool(inputs) and all(one.spec.kind in ("numpy", "scalar") for one in inputs)
        return ArraySpec(shape, dtype, "numpy" if is_numpy else "any")
    model = next((one for one in alike if one.path is not None), alike[0]).spec
    weak = model.weak and dtype == model.dtype
    return derived(dataclasses.replace(model, dtype=dtype, weak=weak))
