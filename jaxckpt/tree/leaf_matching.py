"""Fit one saved leaf to one leaf of a template, by type, shape and dtype.

In these functions, `leaf` is always the template's: an array, a `ShapeDtypeStruct` or a Python
value. The saved leaf is an `ArraySpec` or a `Value`. An array that fits becomes a `Wanted`, which
is an order to read it later. A leaf that does not fit raises `MisfitError`. Under `allow_resize` an
array may differ in its lengths, and its `Wanted` says so.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.tree.classes import CODEC_BY_TYPE
from jaxckpt.tree.dtypes import (
    DType,
    cast,
    cast_dtype,
    is_numeric,
    named_dtype,
    native,
    on_device,
    overflows,
)
from jaxckpt.tree.encoding import decode_value
from jaxckpt.tree.functions import is_function
from jaxckpt.tree.mismatch_errors import Resize
from jaxckpt.tree.outline import ArraySpec, Shape, Value, signature
from jaxckpt.tree.paths import KeyPath
from jaxckpt.tree.record import Placeholder, Record, Unread
from jaxckpt.tree.wanted import Wanted

NUMBERS = (bool, int, float, complex)
TEMPLATES_OWN = Value(["function", ""])
"""A saved leaf that fits any leaf of a template, and leaves it as it is.

A format uses it where it never stores a value, as Equinox's does not for a string.
"""


class MisfitError(Exception):
    """One leaf does not fit. The text says how."""

    def __init__(
        self, text: str, cured_by_cast: bool = False, resize: Resize | None = None
    ) -> None:
        super().__init__(text)
        self.cured_by_cast = cured_by_cast
        self.resize = resize


def meant_dtype(spec: ArraySpec, asked: Any) -> DType:
    """Return a saved array's dtype, or the `asked` one if another format stored it as raw bytes."""
    if spec.kind == "any" and isinstance(asked, np.dtype):
        return named_dtype(spec.dtype, asked)
    return spec.dtype


def fit_array(
    path: KeyPath, number: int, spec: ArraySpec, leaf: Any, floating: DType | None, follows: bool
) -> Wanted:
    """Fit a saved array to a leaf of the template, or raise `MisfitError`.

    Args:
        path: The leaf's path.
        number: The saved array's number.
        spec: The saved array's shape and dtype.
        leaf: The template's leaf.
        floating: The dtype to which all floating arrays are cast, if the caller named one.
        follows: Whether the array is cast to the leaf's dtype, as `dtype="like"` asks.
    """
    asked = floating or getattr(leaf, "dtype", None)
    dtype = cast_dtype(meant_dtype(spec, asked), floating)
    if type(leaf) in NUMBERS and not spec.shape and is_numeric(spec.dtype):
        return Wanted(path, number, spec, spec.dtype, leaf)  # It returns as a Python number.
    if not _is_array_leaf(leaf):
        raise MisfitError(f"saved {kind_of(spec.abstract())}, wanted {kind_of(leaf)}")

    castable = False
    if spec.prng is not None or not isinstance(leaf.dtype, np.dtype):
        # One of the two is a typed PRNG key, whose dtype is not one of NumPy's.
        key_spec = _as_templates_key(spec, leaf)
        key = key_spec.abstract()
        if (key.shape, key.dtype) == (leaf.shape, leaf.dtype):
            return Wanted(path, number, key_spec, dtype, leaf)
    elif spec.shape == leaf.shape:
        if dtype == leaf.dtype or native(dtype) == native(leaf.dtype):
            return Wanted(path, number, spec, leaf.dtype, leaf)
        if is_numeric(dtype) and is_numeric(leaf.dtype):
            # A cast from complex to real numbers would drop the imaginary parts.
            castable = dtype.kind != "c" or leaf.dtype.kind == "c"
            if follows and castable:
                return Wanted(path, number, spec, leaf.dtype, leaf)
            if on_device(dtype) == leaf.dtype and _stands_for_64_bits(leaf, spec, dtype):
                return Wanted(path, number, spec, dtype, leaf)
        elif dtype.kind == leaf.dtype.kind and dtype.kind in "SU":
            # The width of a string dtype is only that of the longest text, so it may differ.
            return Wanted(path, number, spec, dtype, leaf)

    cast_note = "" if dtype == spec.dtype else f" and cast to {dtype}"
    raise MisfitError(
        f"saved {kind_of(spec.abstract())}{cast_note}, wanted {kind_of(leaf)}",
        cured_by_cast=castable,
    )


def other_lengths(spec: ArraySpec, leaf: Any) -> Shape | None:
    """Return the shape that a saved array needs to fit a leaf, if only its lengths must change."""
    if not _is_array_leaf(leaf):
        return None
    shape = tuple(leaf.shape)
    is_key = not isinstance(leaf.dtype, np.dtype)
    if is_key:
        shape += _generator_of(leaf.dtype)[1]
    if len(shape) != len(spec.shape) or shape == spec.shape:
        return None
    # The last axis of a key's data belongs to its generator, and has no other length.
    if (is_key or spec.prng is not None) and shape[-1] != spec.shape[-1]:
        return None
    return shape


def has_other_rank(spec: ArraySpec, leaf: Any) -> bool:
    """Tell whether a saved array and a leaf differ in their number of axes."""
    if not _is_array_leaf(leaf):
        return False
    # A PRNG key beside bare data differs by the axis of that data, which is another matter.
    are_alike = isinstance(leaf.dtype, np.dtype) == (spec.prng is None)
    return are_alike and len(leaf.shape) != len(spec.leaf_shape)


def resize_to_advise(spec: ArraySpec, shape: Shape, leaf: Any) -> Resize | None:
    """Return how a saved array would be resized to a shape, if that is likely to be what is meant.

    If several axes differ, the array may be transposed or reshaped, or come from a model of another
    size. A resize would hide that. It would also make new PRNG keys that are all alike.
    """
    if spec.prng is not None or not isinstance(leaf.dtype, np.dtype):
        return None
    changed = [(saved, new) for saved, new in zip(spec.shape, shape, strict=True) if saved != new]
    if len(changed) != 1:
        return None
    saved, new = changed[0]
    return "grow" if new > saved else "cut"


def _stands_for_64_bits(leaf: Any, spec: ArraySpec, dtype: DType) -> bool:
    """Tell whether a 32-bit leaf takes a saved 64-bit array, while x64 is off."""
    if isinstance(leaf, np.ndarray | np.generic):
        return False
    if dtype.kind in "iu":  # Integers are never rounded: one that does not fit is an error.
        return True
    if not isinstance(leaf, jax.ShapeDtypeStruct) or spec.kind == "jax":
        return False
    # `jax.eval_shape` turns a 64-bit NumPy leaf into a 32-bit shape, which must still fit it. Where
    # the format does not record whether the array was NumPy's, we assume so, unless the template
    # gives it a sharding.
    return spec.kind != "any" or leaf.sharding is None


def _as_templates_key(spec: ArraySpec, leaf: Any) -> ArraySpec:
    """Return the spec of a saved PRNG key in the form that a leaf has: typed, or bare uint32 data.

    A spec that cannot take that form is returned as it is.
    """
    if spec.prng is None:
        generator, data_shape = _generator_of(leaf.dtype)
        is_key_data = native(spec.dtype) == np.uint32 and spec.shape == (*leaf.shape, *data_shape)
        if generator and is_key_data:
            return replace(spec, kind="jax", prng=generator, weak=False)
        return spec
    # JAX takes bare data for a key of its default generator, so any other key must stay typed.
    has_default_generator = spec.abstract().dtype == jax.random.key_dtype()
    wants_key_data = isinstance(leaf.dtype, np.dtype) and leaf.dtype == spec.dtype
    if has_default_generator and wants_key_data and leaf.shape == spec.shape:
        return replace(spec, prng=None)
    return spec


@functools.cache
def _generator_of(dtype: Any) -> tuple[str | None, Shape]:
    """Return the name of the generator behind a dtype of keys, and the shape of a key's data."""
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return None, ()
    # JAX tells these only of a key, and not of its dtype. Tracing gives us one without a device.
    names = []

    def data_of(key: jax.Array) -> jax.Array:
        names.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(data_of, jax.ShapeDtypeStruct((), dtype)).shape
    name = names[0] if isinstance(names[0], str) else None
    return name, shape


def fit_value(path: KeyPath, stored: Value | None, leaf: Any) -> Any:
    """Fit a saved Python value to a leaf of the template, or raise `MisfitError`.

    `stored` is None if nothing was saved at this path. The result is the finished value, or a
    `Wanted` if a saved number is to become an array.
    """
    if stored is TEMPLATES_OWN:
        return leaf
    if stored is None or stored.is_function:
        # Code always comes from the template, so it need not have been saved.
        if is_function(leaf) or (stored is None and isinstance(leaf, type | np.dtype)):
            return leaf
        raise MisfitError(f"not saved, wanted {kind_of(leaf)}")
    value = decode_value(stored.data)
    if isinstance(leaf, type) and isinstance(value, type | np.dtype | Placeholder):
        return leaf
    if type(value) is type(leaf) or (type(value) in NUMBERS and type(leaf) in NUMBERS):
        return value
    if type(value) in NUMBERS and _is_array_leaf(leaf) and not leaf.shape:
        if _would_lose_digits(value, leaf):
            return value
        return _scalar_as_array(path, value, leaf)
    # A class that is defined again, as in a notebook, is another type that has the same name.
    leaf_codec = CODEC_BY_TYPE.get(type(leaf))
    value_codec = CODEC_BY_TYPE.get(type(value))
    if leaf_codec and value_codec and leaf_codec.name == value_codec.name:
        return value
    raise MisfitError(f"saved {kind_of(value)}, wanted {kind_of(leaf)}")


def _would_lose_digits(value: Any, leaf: Any) -> bool:
    """Tell whether a leaf is what `jax.eval_shape` makes of a Python number, and too narrow."""
    if not isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.weak_type:
        return False
    given = np.asarray(value)
    if given.dtype.kind != leaf.dtype.kind:
        return False
    with np.errstate(all="ignore"):
        return not np.array_equal(given.astype(leaf.dtype), given, equal_nan=True)


def _scalar_as_array(path: KeyPath, value: Any, leaf: Any) -> Wanted:
    """Return a saved Python number as an array of the leaf's dtype, if that can hold it."""
    given = np.asarray(value)
    numeric = isinstance(leaf.dtype, np.dtype) and is_numeric(leaf.dtype)
    if numeric and is_numeric(given.dtype) and (given.dtype.kind != "c" or leaf.dtype.kind == "c"):
        try:
            array = cast(given, leaf.dtype)
            if not overflows(given, array):
                return Wanted(path, array, ArraySpec((), array.dtype), leaf.dtype, leaf)
        except MismatchError:
            pass
    raise MisfitError(f"saved {value!r:.40}, which does not fit {kind_of(leaf)}")


def _is_array_leaf(leaf: Any) -> bool:
    real = jax.Array, np.ndarray, np.generic, jax.Ref
    return isinstance(leaf, (*real, jax.ShapeDtypeStruct, Unread))


def kind_of(leaf: Any) -> str:
    """Return what a leaf is, for a message."""
    if isinstance(leaf, Record):
        return "a type that is not registered here"
    return signature(leaf) if _is_array_leaf(leaf) else type(leaf).__name__
