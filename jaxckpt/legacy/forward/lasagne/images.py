"""Lasagne's convolution and pooling layers, with their cuDNN and cuda-convnet twins."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, add_bias, from_c01b, per_axis, to_c01b
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, kind_of
from jaxckpt.legacy.forward.theano.images import border, pool_mode

_POOLS = [
    f"{kind}Pool{axes}D{twin}Layer"
    for kind, axes, twin in itertools.product(("", "Max"), "123", ("", "DNN"))
]


def _convolution(layer: Stored) -> Convolution:
    """Read a layer's settings. Before version 0.1, they were `strides` and `border_mode`."""
    fn = layer.get("convolution")
    if fn is not None and not kind_of(fn).startswith(("theano.conv", "lasagne.conv1d_")):
        raise layer.unsupported("convolution")
    return Convolution(
        stride=layer.strides if "strides" in layer else layer.stride,
        pad=border(layer, "pad" if "pad" in layer else "border_mode"),
        groups=layer.get("num_groups", 1),
        flip=layer.get("flip_filters", True),
    )


@rule("lasagne", "Conv1DLayer Conv2DLayer Conv3DLayer Conv2DDNNLayer Conv3DDNNLayer Conv2DMMLayer")
def _convolve(layer: Stored, x: Array) -> Array:
    return layer.nonlinearity(add_bias(_convolution(layer)(x, layer.W), layer.b))


@rule("lasagne", "Conv2DCCLayer")
def _convolve_c01b(layer: Stored, x: Array) -> Array:
    images, kernel = (x, layer.W) if layer.dimshuffle else (from_c01b(x), from_c01b(layer.W))
    y = layer.nonlinearity(to_c01b(add_bias(_convolution(layer)(images, kernel), layer.b)))
    return from_c01b(y) if layer.dimshuffle else y


@rule("lasagne", "TransposedConv2DLayer TransposedConv3DLayer")
def _convolve_back(layer: Stored, x: Array) -> Array:
    convolution = Convolution(layer.stride, border(layer, "crop"), flip=not layer.flip_filters)
    y = convolution.transposed(x, layer.W, layer.get("output_size"))
    return layer.nonlinearity(add_bias(y, layer.b))


@rule("lasagne", "DilatedConv2DLayer")
def _convolve_dilated(layer: Stored, x: Array) -> Array:
    y = Convolution(dilation=layer.dilation)(x, jnp.swapaxes(layer.W, 0, 1))
    return layer.nonlinearity(add_bias(y, layer.b))


def _pooling(layer: Stored, x: Array) -> Pooling:
    size = per_axis(layer.ds if "ds" in layer else layer.pool_size, x.ndim - 2)
    stride = layer.get("stride") or layer.get("strides") or layer.get("st") or size
    whole = layer.get("ignore_border", True)
    pad = layer.get("pad", 0)
    return Pooling(size, stride, pad, pool_mode(layer), "drop" if whole else "inside")


@rule("lasagne", " ".join(_POOLS))
def _pool(layer: Stored, x: Array) -> Array:
    return _pooling(layer, x)(x)


@rule("lasagne", "MaxPool2DCCLayer")
def _pool_c01b(layer: Stored, x: Array) -> Array:
    size = per_axis(layer.ds if "ds" in layer else layer.pool_size, 2)
    pooling = Pooling(size, layer.stride, partial="cover")
    return pooling(x) if layer.dimshuffle else to_c01b(pooling(from_c01b(x)))


@rule("lasagne", "InverseLayer")
def _invert(layer: Stored, gradient: Array, _: Array, x: Array) -> Array:
    inverted = layer.input_layers[1]
    if kind_of(inverted).removeprefix("lasagne.") in _POOLS:
        return _pooling(inverted, x).spread(x, gradient)
    return jax.vjp(lambda x: inverted(x), x)[1](gradient)[0]


@rule("lasagne", "GlobalPoolLayer")
def _pool_globally(layer: Stored, x: Array) -> Array:
    return layer.pool_function(primitives.flatten(x, 2), axis=2)


def _feature_groups(layer: Stored, x: Array) -> Array:
    return primitives.split_groups(x, layer.ds if "ds" in layer else layer.pool_size, layer.axis)


@rule("lasagne", "FeaturePoolLayer")
def _pool_features(layer: Stored, x: Array) -> Array:
    return layer.pool_function(_feature_groups(layer, x), axis=layer.axis + 1)


@rule("lasagne", "FeatureWTALayer")
def _winner_takes_all(layer: Stored, x: Array) -> Array:
    groups = _feature_groups(layer, x)
    axis = layer.axis + 1
    winners = jax.nn.one_hot(groups.argmax(axis), groups.shape[axis], dtype=x.dtype, axis=axis)
    return x * winners.reshape(x.shape)


@rule("lasagne", "SpatialPyramidPoolingLayer SpatialPyramidPoolingDNNLayer")
def _pool_pyramid(layer: Stored, x: Array) -> Array:
    levels: list[Any] = []
    for count in layer.pool_dims:
        if layer.get("implementation") == "kaiming":
            reduce = jnp.max if pool_mode(layer) == "max" else jnp.mean
            windows = itertools.product(*(_windows(length, count) for length in x.shape[2:]))
            levels += [
                reduce(x[:, :, rows, cols], axis=(2, 3))[..., None] for rows, cols in windows
            ]
        else:
            size = tuple(math.ceil(length / count) for length in x.shape[2:])
            stride = [length // count for length in x.shape[2:]]
            levels.append(primitives.flatten(Pooling(size, stride, 0, pool_mode(layer))(x), 2))
    return jnp.concatenate(levels, axis=2)


def _windows(length: int, count: int) -> list[slice]:
    # Lasagne rounds the fractions to float32 first, which widens some windows by a pixel.
    edges = [float(np.float32(index / count)) * length for index in range(count + 1)]
    return [slice(math.floor(start), math.ceil(end)) for start, end in itertools.pairwise(edges)]


@rule("lasagne", "Upscale1DLayer Upscale2DLayer Upscale3DLayer")
def _upscale(layer: Stored, x: Array) -> Array:
    if layer.get("mode", "repeat") == "dilate":
        gaps = [(0, factor - 1, factor - 1) for factor in (1, 1, *layer.scale_factor)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), gaps)
    if layer.get("mode", "repeat") != "repeat":
        raise layer.unsupported("mode")
    for axis, factor in enumerate(layer.scale_factor, start=2):
        x = jnp.repeat(x, factor, axis)
    return x


@rule("lasagne", "LocalResponseNormalization2DLayer")
def _local_response_norm(layer: Stored, x: Array) -> Array:
    return primitives.local_response_norm(x, layer.n, layer.k, layer.alpha, layer.beta)
