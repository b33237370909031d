"""Lasagne's nonlinearities, and its layers that are not about images or sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.primitives import Array, add_bias, leaky_relu, shared_over
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored

plain_rules(
    "lasagne",
    {
        "linear identity DropoutLayer GaussianNoiseLayer": lambda x: x,
        "rectify": jax.nn.relu,
        "sigmoid": jax.nn.sigmoid,
        "tanh": jnp.tanh,
        "softmax": jax.nn.softmax,
        "softplus": jax.nn.softplus,
        "elu": jax.nn.elu,
        "ShuffleBC01ToC01BLayer": primitives.to_c01b,
        "ShuffleC01BToBC01Layer": primitives.from_c01b,
    },
)


@rule("lasagne", "LeakyRectify")
def _leaky_rectify(fn: Stored, x: Array) -> Array:
    return leaky_relu(x, fn.leakiness)


@rule("lasagne", "ScaledTanH")
def _scaled_tanh(fn: Stored, x: Array) -> Array:
    return jnp.tanh(x * fn.scale_in) * fn.scale_out


@rule("lasagne", "SELU")
def _selu(fn: Stored, x: Array) -> Array:
    return fn.scale * jax.nn.elu(x, fn.scale_neg)


@rule("lasagne", "NonlinearityLayer")
def _nonlinearity(layer: Stored, x: Array) -> Array:
    return layer.nonlinearity(x)


@rule("lasagne", "ExpressionLayer")
def _expression(layer: Stored, x: Array) -> Array:
    return layer.function(x)


@rule("lasagne", "ParametricRectifierLayer")
def _parametric_rectifier(layer: Stored, x: Array) -> Array:
    return leaky_relu(x, shared_over(layer.alpha, x, layer.shared_axes))


@rule("lasagne", "RandomizedRectifierLayer")
def _randomized_rectifier(layer: Stored, x: Array) -> Array:
    return leaky_relu(x, (layer.lower + layer.upper) / 2)


@rule("lasagne", "DenseLayer")
def _dense(layer: Stored, x: Array) -> Array:
    leading = min(layer.get("num_leading_axes", 1) % x.ndim, x.ndim - 1)
    y = primitives.flatten(x, leading) @ layer.W
    bias = layer.b
    return layer.nonlinearity(y if bias is None else y + bias)


@rule("lasagne", "NINLayer")
def _network_in_network(layer: Stored, x: Array) -> Array:
    return layer.nonlinearity(add_bias(jnp.einsum("bi...,io->bo...", x, layer.W), layer.b))


@rule("lasagne", "NINLayer_c01b")
def _network_in_network_c01b(layer: Stored, x: Array) -> Array:
    y = jnp.einsum("i...b,oi->bo...", x, layer.W)
    return layer.nonlinearity(primitives.to_c01b(add_bias(y, layer.b)))


@rule("lasagne", "EmbeddingLayer")
def _embedding(layer: Stored, indices: Array) -> Array:
    return primitives.take(layer.W, indices)


@rule("lasagne", "BiasLayer")
def _bias(layer: Stored, x: Array) -> Array:
    bias = layer.b
    return x if bias is None else x + shared_over(bias, x, layer.shared_axes)


@rule("lasagne", "ScaleLayer")
def _scale(layer: Stored, x: Array) -> Array:
    return x * shared_over(layer.scales, x, layer.shared_axes)


@rule("lasagne", "BatchNormLayer BatchNormDNNLayer")
def _batch_norm(layer: Stored, x: Array) -> Array:
    def spread(value: Array | None, default: float) -> Any:
        return default if value is None else shared_over(value, x, layer.axes)

    scale = spread(layer.gamma, 1) * spread(layer.inv_std, 1)
    return (x - spread(layer.mean, 0)) * scale + spread(layer.beta, 0)


@rule("lasagne", "StandardizationLayer")
def _standardize(layer: Stored, x: Array) -> Array:
    return primitives.standardize(x, layer.axes, layer.epsilon)


@rule("lasagne", "FlattenLayer")
def _flatten(layer: Stored, x: Array) -> Array:
    return primitives.flatten(x, layer.get("outdim", 2) - 1)


@rule("lasagne", "ReshapeLayer")
def _reshape(layer: Stored, x: Array) -> Array:
    return jnp.reshape(x, [x.shape[n[0]] if isinstance(n, list) else int(n) for n in layer.shape])


@rule("lasagne", "DimshuffleLayer")
def _dimshuffle(layer: Stored, x: Array) -> Array:
    return primitives.dimshuffle(x, layer.pattern)


@rule("lasagne", "SliceLayer")
def _slice(layer: Stored, x: Array) -> Array:
    return primitives.take(x, (slice(None),) * (layer.axis % x.ndim) + (layer.slice,))


@rule("lasagne", "PadLayer")
def _pad(layer: Stored, x: Array) -> Array:
    padded = x.ndim - layer.batch_ndim
    widths = [layer.width] * padded if isinstance(layer.width, int) else list(layer.width)
    widths = [0] * layer.batch_ndim + widths + [0] * (padded - len(widths))
    return jnp.pad(x, [primitives.per_axis(w, 2) for w in widths], constant_values=layer.val)


@rule("lasagne", "ConcatLayer")
def _concatenate(layer: Stored, *inputs: Array) -> Array:
    return jnp.concatenate(_cropped(layer, inputs), layer.axis)


@rule("lasagne", "ElemwiseMergeLayer")
def _merge(layer: Stored, *inputs: Array) -> Array:
    return functools.reduce(layer.merge_function, _cropped(layer, inputs))


@rule("lasagne", "ElemwiseSumLayer")
def _sum(layer: Stored, *inputs: Array) -> Array:
    weights = layer.coeffs if isinstance(layer.coeffs, list) else [layer.coeffs] * len(inputs)
    terms = [weight * x for weight, x in zip(weights, _cropped(layer, inputs), strict=True)]
    return functools.reduce(jnp.add, terms)


def _cropped(layer: Stored, inputs: Sequence[Array]) -> Sequence[Array]:
    """Cut the inputs of a merge to the shortest, along the axes that its `cropping` names."""
    for axis, side in enumerate((layer.get("cropping") or ())[: inputs[0].ndim]):
        if side is None:
            continue
        if side not in ("lower", "center", "upper"):
            raise layer.unsupported("cropping")
        size = min(x.shape[axis] for x in inputs)
        halves = ("lower", "center", "upper").index(side)
        starts = [(x.shape[axis] - size) * halves // 2 for x in inputs]
        inputs = [
            jax.lax.slice_in_dim(x, start, start + size, axis=axis)
            for x, start in zip(inputs, starts, strict=True)
        ]
    return inputs
