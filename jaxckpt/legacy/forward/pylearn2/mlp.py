"""pylearn2's MLP, its fully connected layers, and the layers that hold other layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, leaky_relu, split_groups
from jaxckpt.legacy.forward.pylearn2 import spaces
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored

plain_rules("pylearn2", {"identity IdentityConvNonlinearity ConvNonlinearity": lambda x: x})


@rule("pylearn2", "MLP SoftmaxRegression")
def _mlp(model: Stored, *inputs: Any) -> Any:
    if "layers" not in model:  # SoftmaxRegression was a model of its own at first.
        return jax.nn.softmax(_rows(model, *inputs) @ model.W + model.b)
    x = inputs[0] if len(inputs) == 1 else inputs
    spaces.check_batch(model.input_space, x)
    for layer in model.layers:
        x = layer(x)
    return x


@rule("pylearn2", "MatrixMul")
def _multiply(transformer: Stored, x: Array) -> Array:
    return x @ transformer._W


def _rows(layer: Stored, x: Any) -> Array:
    return spaces.as_vectors(layer, layer.input_space, x)


@rule("pylearn2", "Linear LinearGaussian")
def _linear(layer: Stored, x: Any) -> Array:
    for option in ("copy_input", "softmax_columns"):
        if layer.get(option):
            raise layer.unsupported(option)
    y = layer.transformer(_rows(layer, x))
    return y + layer.b if layer.get("use_bias", True) else y


def _activated(fn: Callable[[Array], Array]) -> Callable[[Stored, Any], Array]:
    return lambda layer, x: fn(_linear(layer, x))


rule("pylearn2", "Tanh")(_activated(jnp.tanh))
rule("pylearn2", "Sigmoid")(_activated(jax.nn.sigmoid))
rule("pylearn2", "Softplus")(_activated(jax.nn.softplus))


@rule("pylearn2", "RectifiedLinear")
def _rectified(layer: Stored, x: Any) -> Array:
    return leaky_relu(_linear(layer, x), layer.left_slope)


@rule("pylearn2", "Softmax")
def _softmax(layer: Stored, x: Any) -> Array:
    logits = _rows(layer, x) if layer.get("no_affine") else _rows(layer, x) @ layer.W + layer.b
    if layer.get("non_redundant"):
        logits = jnp.pad(logits, [(0, 0), (1, 0)])
    return jax.nn.softmax(logits)


@rule("pylearn2", "SoftmaxPool")
def _softmax_pool(layer: Stored, x: Any) -> Array:
    """Return the chance that any unit of a pool is on."""
    return jax.nn.sigmoid(jax.nn.logsumexp(split_groups(_linear(layer, x), layer.pool_size, 1), 2))


@rule("pylearn2", "Maxout")
def _maxout(layer: Stored, x: Any) -> Array:
    pieces = _linear(layer, x)
    if layer.get("randomize_pools"):
        pieces = pieces @ layer.permute
    y = Pooling((layer.pool_size,), layer.get("pool_stride", layer.pool_size))(pieces)
    return jax.nn.relu(y) if layer.get("min_zero") else y


@rule("pylearn2", "SpaceConverter")
def _convert(layer: Stored, x: Any) -> Any:
    return spaces.convert(layer, layer.input_space, layer.output_space, x)


@rule("pylearn2", "FlattenerLayer")
def _flatten(layer: Stored, x: Any) -> Array:
    return spaces.as_vectors(layer, spaces.output_space(layer.raw_layer), layer.raw_layer(x))


@rule("pylearn2", "CompositeLayer")
def _side_by_side(layer: Stored, x: Any) -> tuple[Any, ...]:
    routes = layer.get("layers_to_inputs") or {}

    def routed(index: int) -> Any:
        if index not in routes:
            return x
        parts = tuple(x[position] for position in routes[index])
        return parts[0] if len(parts) == 1 else parts

    return tuple(part(routed(index)) for index, part in enumerate(layer.layers))


@rule("pylearn2", "WindowLayer")
def _window(layer: Stored, x: Array) -> Array:
    top, left, bottom, right = layer.window
    x = jax.lax.slice_in_dim(x, top, bottom + 1, axis=layer.rows)
    return jax.lax.slice_in_dim(x, left, right + 1, axis=layer.cols)
