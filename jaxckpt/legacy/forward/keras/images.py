"""Keras' convolution, pooling, padding and cropping, over one to three axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.legacy.arrays.conventions import known_or_assumed
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, add_bias, per_axis
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, kind_of, scope_of


def _is_theano(layer: Stored) -> bool:
    doubt = (
        "Keras flips its filters and pads otherwise on Theano than on TensorFlow, and this file "
        "does not show its backend."
    )
    known = scope_of(layer).model_file.conventions
    return known_or_assumed(known, "keras", "backend", "theano", doubt) == "theano"


def _has_channels_last(layer: Stored, x: Array) -> bool:
    if x.ndim != int(kind_of(layer)[-2]) + 2:
        raise ValueError(f"it takes {int(kind_of(layer)[-2]) + 2} axes")
    if x.ndim == 3:
        return True
    doubt = (
        f"{layer!r} does not store where its channels are, and the rest of this model does not "
        "show it."
    )
    own = layer.get("dim_ordering")
    known = scope_of(layer).model_file.conventions
    return (own or known_or_assumed(known, "keras", "dim_ordering", "th", doubt)) == "tf"


def _channels_first(fn: Callable[[Stored, Array], Array]) -> Callable[[Stored, Array], Array]:
    """Let a rule see (batch, channels, *space), and apply the layer's activation after it."""

    def call(layer: Stored, x: Array) -> Array:
        if _has_channels_last(layer, x):
            y = jnp.moveaxis(fn(layer, jnp.moveaxis(x, -1, 1)), 1, -1)
        else:
            y = fn(layer, x)
        return layer.activation(y) if "activation" in layer else y

    return call


def _names(*kinds: str) -> str:
    return " ".join(f"{kind}{axes}D" for kind in kinds for axes in (1, 2, 3))


def _kernel(layer: Stored, x: Array) -> Array:
    """Return the filters as (out, in, *space)."""
    kernel = layer.W
    if x.ndim > 3:
        return jnp.moveaxis(kernel, (-1, -2), (0, 1)) if _has_channels_last(layer, x) else kernel
    # Up to 1.0.8 the kernel is (out, in, length, 1), and later (length, 1, in, out).
    out = layer.nb_filter
    length = layer.filter_length
    is_old = kernel.shape[0] == out and kernel.shape[2:] == (length, 1)
    return kernel[..., 0] if is_old else jnp.transpose(kernel[:, 0])


def _as_in_tensorflow(
    lengths: Sequence[int], windows: Sequence[int], strides: Sequence[int]
) -> Any:
    totals = [
        max((-(-n // s) - 1) * s + w - n, 0)
        for n, w, s in zip(lengths, windows, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _cropped(y: Array, x: Array, strides: Sequence[int]) -> Array:
    return y[..., *(slice(-(-n // s)) for n, s in zip(x.shape[2:], strides, strict=True))]


def _bias(layer: Stored) -> Any:
    return layer.b if layer.get("bias", True) else None


@rule("keras", _names("Convolution", "AtrousConvolution"))
@_channels_first
def _convolve(layer: Stored, x: Array) -> Array:
    kernel = _kernel(layer, x)
    axes = x.ndim - 2
    mode = layer.border_mode
    strides = per_axis(layer.subsample_length if axes == 1 else layer.subsample, axes)
    dilation = per_axis(layer.get("atrous_rate", 1), axes)
    is_theano = math.prod(kernel.shape[2:]) == 1 or _is_theano(layer)
    is_even = any(length % 2 == 0 for length in kernel.shape[2:])
    # In three dimensions, Theano's own version decided on which side the longer padding lay.
    if mode not in ("valid", "same", "full") or (
        mode == "same" and is_theano and is_even and axes == 3
    ):
        raise layer.unsupported("border_mode")
    pad = "half" if mode == "same" else mode
    if mode == "same" and not is_theano:
        windows = [(k - 1) * gap + 1 for k, gap in zip(kernel.shape[2:], dilation, strict=True)]
        pad = _as_in_tensorflow(x.shape[2:], windows, strides)
    y = Convolution(strides, pad, dilation, flip=is_theano)(x, kernel)
    return add_bias(_cropped(y, x, strides) if mode == "same" else y, _bias(layer))


@rule("keras", "Deconvolution2D")
@_channels_first
def _deconvolve(layer: Stored, x: Array) -> Array:
    kernel = _kernel(layer, x)
    strides = per_axis(layer.subsample, 2)
    mode = layer.border_mode
    shape = layer.get("output_shape_") or layer.output_shape
    size = shape[-3:-1] if _has_channels_last(layer, x) else shape[-2:]
    is_theano = _is_theano(layer)
    if mode == "same" and is_theano and any(length % 2 == 0 for length in kernel.shape[2:]):
        raise layer.unsupported("border_mode")
    same = "half" if is_theano else _as_in_tensorflow(size, kernel.shape[2:], strides)
    convolution = Convolution(strides, same if mode == "same" else mode, flip=is_theano)
    return add_bias(convolution.transposed(x, jnp.swapaxes(kernel, 0, 1), size), _bias(layer))


@rule("keras", "LocallyConnected1D LocallyConnected2D")
def _locally_connected(layer: Stored, x: Array) -> Array:
    is_last = _has_channels_last(layer, x)
    axes = x.ndim - 2
    window = (layer.filter_length,) if axes == 1 else (layer.nb_row, layer.nb_col)
    strides = per_axis(layer.subsample_length if axes == 1 else layer.subsample, axes)
    images = jnp.moveaxis(x, 1, -1) if not is_last else x
    steps = [(n - k) // s + 1 for n, k, s in zip(images.shape[1:-1], window, strides, strict=True)]
    parts = [
        images[
            :, *(slice(o, o + n * s, s) for o, n, s in zip(offsets, steps, strides, strict=True))
        ]
        for offsets in itertools.product(*map(range, window))
    ]
    patches = jnp.stack(parts, -2 if is_last else -1).reshape(x.shape[0], math.prod(steps), -1)
    y = jnp.einsum("bpi,pio->bpo", patches, layer.W).reshape(x.shape[0], *steps, -1)
    y = y if is_last else jnp.moveaxis(y, -1, 1)
    bias = _bias(layer)
    return layer.activation(y if bias is None else y + bias.reshape(y.shape[1:]))


@rule("keras", _names("MaxPooling", "AveragePooling"))
@_channels_first
def _pool(layer: Stored, x: Array) -> Array:
    axes = x.ndim - 2
    size = per_axis(layer.pool_length if axes == 1 else layer.pool_size, axes)
    strides = per_axis((layer.stride if axes == 1 else layer.strides) or size, axes)
    mode = "max" if "Max" in kind_of(layer) else "average_exc_pad"
    if layer.border_mode == "valid":
        return Pooling(size, strides, 0, mode)(x)
    if layer.border_mode != "same":
        raise layer.unsupported("border_mode")
    if _is_theano(layer):
        pad = [length - 2 if length % 2 and length > 2 else length - 1 for length in size]
        return _cropped(Pooling(size, strides, pad, mode)(x), x, strides)
    window = (1, 1, *size)
    steps = (1, 1, *strides)
    if mode == "max":
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, steps, "SAME")
    ones = jnp.ones_like(x)
    total = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, steps, "SAME")
    area = jax.lax.reduce_window(ones, 0.0, jax.lax.add, window, steps, "SAME")
    return total / area


@rule("keras", _names("GlobalMaxPooling", "GlobalAveragePooling"))
def _pool_all(layer: Stored, x: Array) -> Array:
    axes = range(1, x.ndim - 1) if _has_channels_last(layer, x) else range(2, x.ndim)
    return (jnp.max if "Max" in kind_of(layer) else jnp.mean)(x, tuple(axes))


@rule("keras", _names("UpSampling"))
@_channels_first
def _upsample(layer: Stored, x: Array) -> Array:
    for axis, times in enumerate(per_axis(layer.length if x.ndim == 3 else layer.size, x.ndim - 2)):
        x = jnp.repeat(x, times, axis + 2)
    return x


@rule("keras", _names("ZeroPadding"))
@_channels_first
def _pad(layer: Stored, x: Array) -> Array:
    axes = x.ndim - 2
    given = layer.padding
    if isinstance(given, dict):
        given = [
            given.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")[-2 * axes :]
        ]
    if isinstance(given, int) or len(given) == axes:
        given = [width for width in per_axis(given, axes) for _ in range(2)]
    return jnp.pad(x, [(0, 0), (0, 0), *zip(given[::2], given[1::2], strict=True)])


@rule("keras", _names("Cropping"))
@_channels_first
def _crop(layer: Stored, x: Array) -> Array:
    widths = [layer.cropping] if x.ndim == 3 else layer.cropping
    return x[..., *(slice(a, n - b) for (a, b), n in zip(widths, x.shape[2:], strict=True))]
