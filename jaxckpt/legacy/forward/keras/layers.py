"""Keras' activations, and its layers that are not about images or sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.arrays.conventions import known_or_assumed
from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.primitives import Array, along, flatten, leaky_relu
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored, scope_of

_EPSILON = 1e-7

plain_rules(
    "keras",
    {
        """linear InputLayer Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D
        GaussianNoise GaussianDropout ActivityRegularization""": lambda x: x,
        "relu": jax.nn.relu,
        "elu": jax.nn.elu,
        "tanh": jnp.tanh,
        "sigmoid": jax.nn.sigmoid,
        "hard_sigmoid": lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
        "softmax time_distributed_softmax": jax.nn.softmax,
        "softplus": jax.nn.softplus,
        "softsign": jax.nn.soft_sign,
        "Flatten": flatten,
    },
)


def with_bias(layer: Stored, x: Array, name: str = "b") -> Array:
    """Add a bias along the last axes, if the layer has one."""
    return x + getattr(layer, name) if layer.get("bias", True) else x


@rule("keras", "Activation")
def _activation(layer: Stored, x: Array) -> Array:
    return layer.activation(x)


@rule("keras", "Dense TimeDistributedDense")
def _dense(layer: Stored, x: Array) -> Array:
    return layer.activation(with_bias(layer, x @ layer.W))


@rule("keras", "MaxoutDense")
def _maxout(layer: Stored, x: Array) -> Array:
    return with_bias(layer, jnp.dot(x, layer.W)).max(axis=1)


@rule("keras", "Highway")
def _highway(layer: Stored, x: Array) -> Array:
    share = jax.nn.sigmoid(with_bias(layer, x @ layer.W_carry, "b_carry"))
    return share * _dense(layer, x) + (1 - share) * x


@rule("keras", "Embedding")
def _embedding(layer: Stored, indices: Array) -> Array:
    return primitives.take(layer.W, indices.astype(np.int32))


@rule("keras", "Masking")
def _masking(layer: Stored, x: Array) -> Array:
    return x * jnp.any(x != layer.mask_value, axis=-1, keepdims=True)


@rule("keras", "Reshape")
def _reshape(layer: Stored, x: Array) -> Array:
    shape = layer.dims if "dims" in layer else layer.target_shape
    return jnp.reshape(x, (x.shape[0], *shape))


@rule("keras", "Permute")
def _permute(layer: Stored, x: Array) -> Array:
    return jnp.transpose(x, (0, *layer.dims))


@rule("keras", "RepeatVector")
def _repeat(layer: Stored, x: Array) -> Array:
    return jnp.repeat(x[:, None], layer.n, axis=1)


@rule("keras", "LeakyReLU")
def _leaky(layer: Stored, x: Array) -> Array:
    return leaky_relu(x, layer.alpha)


@rule("keras", "PReLU")
def _parametric_rectifier(layer: Stored, x: Array) -> Array:
    return leaky_relu(x, layer.alphas)


@rule("keras", "ELU")
def _elu(layer: Stored, x: Array) -> Array:
    return jax.nn.elu(x, layer.alpha)


@rule("keras", "ParametricSoftplus")
def _parametric_softplus(layer: Stored, x: Array) -> Array:
    return layer.alphas * jax.nn.softplus(layer.betas * x)


@rule("keras", "ThresholdedReLU")
def _thresholded(layer: Stored, x: Array) -> Array:
    return jnp.where(x > layer.theta, x, 0)


@rule("keras", "ThresholdedLinear")
def _thresholded_linear(layer: Stored, x: Array) -> Array:
    return jnp.where(jnp.abs(x) < layer.theta, 0, x)


@rule("keras", "SReLU")
def _s_shaped(layer: Stored, x: Array) -> Array:
    left = layer.t_left
    width = jnp.abs(layer.t_right)
    middle = jnp.minimum(leaky_relu(x - left, layer.a_left), width)
    return left + middle + layer.a_right * jax.nn.relu(x - left - width)


def _meaning_of_running_std(layer: Stored) -> str:
    known = scope_of(layer).model_file.conventions
    if "gamma_regularizer" in layer:  # Keras 1.1 added this attribute.
        return known.get("running_std", "variance")
    doubt = (
        "This file does not show whether Keras' batch norm kept a deviation, as up to 1.0.6, or "
        "a variance."
    )
    # The default momentum went from 0.9 to 0.99 in the release that switched to a variance.
    guess = "variance" if layer.get("momentum") == 0.99 else "deviation"
    return known_or_assumed(known, "keras", "running_std", guess, doubt)


@rule("keras", "BatchNormalization")
def _batch_norm(layer: Stored, x: Array) -> Array:
    def spread(value: Array) -> Array:
        # Before 0.3.2 there is no axis, and a weight for every element of an example.
        return along(value, x, layer.axis) if "axis" in layer else value

    epsilon = layer.epsilon
    meaning = _meaning_of_running_std(layer)
    if layer.mode == 1:
        variance = jnp.var(x, -1, keepdims=True)
        if meaning != "deviation":
            variance = variance + epsilon
        return (
            layer.gamma * (x - x.mean(-1, keepdims=True)) / (jnp.sqrt(variance) + epsilon)
            + layer.beta
        )
    if layer.mode == 2:
        axes = tuple(axis for axis in range(x.ndim) if axis != layer.axis % x.ndim)
        mean = x.mean(axes, keepdims=True)
        spreading = x.var(axes, keepdims=True)
        spreading = jnp.sqrt(spreading + epsilon) if meaning == "deviation" else spreading
    elif layer.mode == 0:
        mean = spread(layer.running_mean)
        spreading = spread(layer.running_std)
    else:
        raise layer.unsupported("mode")
    if meaning == "variance":
        divisor = jnp.sqrt(spreading + epsilon)
    else:
        divisor = (spreading if meaning == "deviation" else jnp.sqrt(spreading)) + epsilon
    return (x - mean) / divisor * spread(layer.gamma) + spread(layer.beta)


_COMBINED: dict[str, Any] = {
    "sum": jnp.add,
    "ave": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
}


def combine(mode: str, inputs: Any, axis: int = -1) -> Array:
    """Merge arrays in one of the ways that `Merge` and `Bidirectional` share."""
    if mode == "concat":
        return jnp.concatenate(inputs, axis)
    merged = functools.reduce(_COMBINED[mode], inputs)
    return merged / len(inputs) if mode == "ave" else merged


@rule("keras", "Merge")
def _merge(layer: Stored, *inputs: Array) -> Array:
    mode = layer.mode
    if isinstance(mode, Stored):
        return mode(*inputs)
    if mode in ("concat", *_COMBINED):
        return combine(mode, inputs, layer.get("concat_axis", -1))
    if mode not in ("dot", "cos"):
        raise layer.unsupported("mode")
    a, b = inputs
    axes = layer.dot_axes
    first, second = [axes] * 2 if isinstance(axes, int) else axes

    def dot(x: Array, y: Array) -> Array:
        contracted = (
            (np.atleast_1d(first) % x.ndim).tolist(),
            (np.atleast_1d(second) % y.ndim).tolist(),
        )
        product = jax.lax.dot_general(x, y, (contracted, ([0], [0])))
        return product[:, None] if product.ndim == 1 else product

    if mode == "dot":
        return dot(a, b)
    return (dot(a, b) / jnp.maximum(jnp.sqrt(dot(a, a) * dot(b, b)), _EPSILON))[:, None]


@rule("keras", "TimeDistributedMerge")
def _merge_in_time(layer: Stored, x: Array) -> Array:
    if layer.mode not in ("sum", "ave", "mul"):
        raise layer.unsupported("mode")
    return {"sum": jnp.sum, "ave": jnp.mean, "mul": jnp.prod}[layer.mode](x, axis=1)
