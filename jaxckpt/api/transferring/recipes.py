"""What a device program computes for one array of a transfer, and what its figures mean.

Those that take `figures` are tasks of a `Schedule`. They work on bits (`devices/bits.py`).
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.devices import bits
from jaxckpt.devices.bits import Check
from jaxckpt.devices.figures import UNKNOWN, Figures, Tiling, any_by_shard
from jaxckpt.mapping import on_devices
from jaxckpt.mapping.on_devices import TracedVia
from jaxckpt.mapping.planning import Built
from jaxckpt.mapping.via import apply_via
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.views import CastView
from jaxckpt.tree.dtypes import DType, is_floating
from jaxckpt.tree.float_casts import Casts, cast_in_range
from jaxckpt.tree.outline import ArraySpec, Outline, Shape, slices, whole
from jaxckpt.tree.wanted import Wanted

_INEXACT = "inexact"
"""The name of the figure which says that `via` has met integers too large for its floats."""


class Recipe(NamedTuple):
    """How an array is made of its inputs. It names no array, so equal ones do the same work.

    Attributes:
        built: How a mapping makes it, with the inputs numbered from 0. None if it is one input.
        inputs: The dtype of each input.
        stored: Its dtype before any cast.
        via: What its values go through. The result is rounded to `after_via`.
        dtype: That of the result.
        corner: The shape of the part that is kept, and `shape` that of the result. They differ
            from the array's own only if it is resized. The rest is left zero.
    """

    built: Built | None
    inputs: tuple[DType, ...]
    stored: DType
    via: TracedVia | None
    after_via: DType
    dtype: DType
    corner: Shape
    shape: Shape

    def changes_nothing_of(self, shape: Shape, dtype: DType) -> bool:
        """Tell whether the result is a plain copy of an input of this shape and dtype."""
        return self.built is None and self.shape == shape and self.dtype == self.stored == dtype

    @property
    def may_have_figures(self) -> bool:
        """Whether its values may be checked."""
        is_cast = self.stored != self.dtype
        return self.via is not None or (is_cast and bool(bits.checks_of(self.stored, self.dtype)))


# --- On the devices ---


def make(
    arguments: tuple[Recipe, Sequence[Tiling]], figures: Figures, *inputs: jax.Array
) -> jax.Array:
    """Return the bits of an array, given its recipe, and the tiling and bits of each input."""
    recipe, tilings = arguments
    built = recipe.built
    dtype = recipe.stored
    parts = [bits.cast(one, own, dtype) for one, own in zip(inputs, recipe.inputs, strict=True)]
    if built is None:
        takes_every_value = bits.bits_shape(recipe.corner, dtype) == parts[0].shape
    else:
        takes_every_value = built.spec.shape == recipe.corner and on_devices.takes_all(built)
    if takes_every_value and recipe.via is None:
        # To cast first leaves fewer bytes to move, and lets the checks read the inputs as they lie.
        pairs = zip(parts, tilings, strict=True)
        parts = [_checked_cast(part, dtype, recipe.dtype, figures, own) for part, own in pairs]
        dtype = recipe.dtype
    result = parts[0] if built is None else _rearranged(built, parts, dtype)
    if recipe.via is not None:
        result, dtype = _through_via(recipe, recipe.via, result, figures)
    result = result[slices(whole(recipe.corner))]
    if recipe.via is not None:
        for check, figure in bits.figures_of_cast(result, dtype, recipe.after_via):
            figures.add(_OfVia(check), figure)
        result = bits.cast(result, dtype, recipe.after_via)
        dtype = recipe.after_via
    result = _checked_cast(result, dtype, recipe.dtype, figures, UNKNOWN)
    if recipe.corner == recipe.shape:
        return result
    shape = bits.bits_shape(recipe.shape, recipe.dtype)
    return jnp.pad(result, [(0, new - old) for old, new in zip(result.shape, shape, strict=True)])


def _checked_cast(
    array: jax.Array, stored: DType, dtype: DType, figures: Figures, tiling: Tiling
) -> jax.Array:
    for check, figure in bits.figures_of_cast(array, stored, dtype, tiling):
        figures.add(check, figure, tiling)
    result = bits.cast(array, stored, dtype)
    if tiling.sharding is None or bits.bits_dtype(dtype).itemsize >= array.dtype.itemsize:
        return result
    # The compiler might otherwise move the wide values between devices, and narrow them there.
    return lax.with_sharding_constraint(result, tiling.sharding)


class _OfVia(NamedTuple):
    """The name of a figure of the cast that rounds the result of `via`."""

    check: Check


def _rearranged(built: Built, parts: Sequence[jax.Array], dtype: DType) -> jax.Array:
    def of(arrays: Sequence[jax.Array]) -> jax.Array:
        return on_devices.rearranged(built, [[arrays[one] for one in own] for own in built.arrays])

    if dtype.kind != "c":
        return of(parts)
    return jnp.stack([of([part[..., half] for part in parts]) for half in (0, 1)], axis=-1)


def _through_via(
    recipe: Recipe, via: TracedVia, stored: jax.Array, figures: Figures
) -> tuple[jax.Array, DType]:
    wide = on_devices.widened(recipe.stored, recipe.after_via)
    values = bits.from_bits(bits.cast(stored, recipe.stored, wide), wide)
    result = via(values)
    for floats, meant in (values, recipe.stored), (result, recipe.after_via):
        if jnp.issubdtype(meant, jnp.integer) and is_floating(floats.dtype):
            limit = 2.0 ** (jnp.finfo(floats.dtype).nmant + 1)
            figures.add(_INEXACT, any_by_shard(jnp.abs(floats) >= limit))
    return bits.to_bits(result), result.dtype


def bits_of(_arguments: None, _figures: Figures, array: jax.Array) -> jax.Array:
    """Return the bits of an input."""
    return bits.to_bits(array)


def fill(
    arguments: tuple[Recipe, DType], _figures: Figures, made: jax.Array, filler: jax.Array
) -> jax.Array:
    """Return the bits of a grown array, with the values of `filler` outside its corner."""
    recipe, filler_dtype = arguments
    # A mask suits any sharding. To write the corner into the filler would move shards about.
    is_saved = jnp.ones(made.shape, bool)
    for axis, length in enumerate(recipe.corner):
        is_saved &= lax.broadcasted_iota(np.int64, made.shape, axis) < length
    rest = bits.cast(filler, filler_dtype, recipe.dtype)
    return jnp.where(is_saved, made, rest)


def compare(recipes: tuple[Recipe, ...], figures: Figures, *inputs: jax.Array) -> jax.Array:
    """Compare two arrays, or the rows of one. The figure is a flag, and a differing position."""
    remaining = iter(inputs)
    made = []
    for recipe in recipes:
        own = list(itertools.islice(remaining, len(recipe.inputs)))
        # The casts are checked where the array is made for its leaf, so these figures are dropped.
        made.append(make((recipe, [UNKNOWN] * len(own)), Figures(), *own))
    expected = made[1] if len(made) == 2 else made[0][:1]
    differs = made[0] != expected
    if recipes[0].dtype.kind == "c":
        differs = differs.any(axis=-1)
    position = jnp.zeros((), np.int64)
    if len(made) == 1 and differs.size:
        positions = jnp.zeros(differs.shape, np.int64)
        for axis, length in enumerate(differs.shape):
            positions = positions * length + lax.broadcasted_iota(np.int64, differs.shape, axis)
        position = jnp.where(differs, positions, differs.size).min() % differs.size
    halves = jnp.stack([position >> 32, position & 0xFFFFFFFF]).astype(np.uint32)
    figures.add("differs", jnp.concatenate([any_by_shard(differs), halves]))
    return position


# --- On the host ---


def differing_index(figure: Sequence[int], shape: Shape) -> list[int]:
    """Return the index that a figure of `compare` holds. It is never empty."""
    _, high, low = figure
    return [int(index) for index in np.unravel_index(high << 32 | low, shape or (1,))]


def judge(
    leaf: Wanted, recipe: Recipe, found: Sequence[tuple[Any, list[int]]], source: Source
) -> None:
    """Raise or warn as a restore does, for the figures of one array.

    The values at fault are on the devices. So the host's own checks are given a few that fail in
    the same way, and the errors are theirs.
    """
    for name, figure in found:
        if name == _INEXACT:
            apply_via(np.asarray, np.array(np.inf), recipe.stored, recipe.after_via, leaf.path)
            raise AssertionError("The host lets pass what a device has refused.")
        check = name.check if isinstance(name, _OfVia) else name
        if check.kind == "erased":
            context.tally(Casts).add(leaf.path, check.dtype, *figure)
            continue
        samples = bits.extremes(check.stored)
        if isinstance(name, _OfVia):
            cast_in_range(samples, check.dtype, leaf.path, "Round them in via, which makes them.")
        else:
            outline = Outline(0, [ArraySpec(samples.shape, check.dtype)])
            CastView(source, [leaf._replace(array=samples)], outline).read([(0, None)])
        raise AssertionError("The host lets pass what a device has refused.")
