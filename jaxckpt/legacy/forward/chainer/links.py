"""Chainer's links."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.errors import UnsupportedError
from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.chainer import functions
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.primitives import Array, add_bias, along
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, node_of, scope_of


@rule("chainer", "Sequential")
def _sequential(model: Stored, *inputs: Any) -> Any:
    x: Any = inputs
    for layer in model._layers:
        x = layer(*x) if isinstance(x, tuple) else layer(x)
    return x


@rule("functools", "partial")
def _partial(fn: Stored, *inputs: Any, **more: Any) -> Any:
    inner, first, options = scope_of(fn).read(node_of(fn).state[:3])
    return inner(*first, *inputs, **(options or {}) | more)


@rule("chainer", "Classifier")
@rule("chainer_chemistry", "Classifier Regressor")
def _predict(model: Stored, *inputs: Any) -> Any:
    return model.predictor(*inputs)


@rule("chainer", "Linear")
def linear(link: Stored, x: Array, n_batch_axes: int = 1) -> Array:
    """Apply a fully connected link to all axes after those of the batch."""
    y = primitives.flatten(x, n_batch_axes) @ link.W.T
    bias = link.get("b")
    return y if bias is None else y + bias


def _convolution(link: Stored) -> Convolution:
    if link.get("cudnn_fast"):
        raise link.unsupported("cudnn_fast")
    return Convolution(
        link.stride,
        link.pad,
        link.get("dilate", 1),
        link.get("groups", 1),
        cover_all=link.get("cover_all", False),
    )


@rule("chainer", "Convolution1D Convolution2D Convolution3D ConvolutionND DilatedConvolution2D")
def _convolve(link: Stored, x: Array) -> Array:
    return add_bias(_convolution(link)(x, link.W), link.get("b"))


@rule("chainer", "Deconvolution1D Deconvolution2D Deconvolution3D DeconvolutionND")
def _convolve_back(link: Stored, x: Array) -> Array:
    size = link.get("outsize")
    size = None if size in (None, (None, None)) else size
    return add_bias(_convolution(link).transposed(x, link.W, size), link.get("b"))


@rule("chainer", "DepthwiseConvolution2D")
def _convolve_depthwise(link: Stored, x: Array) -> Array:
    kernel = jnp.swapaxes(link.W, 0, 1)
    kernel = kernel.reshape(-1, 1, *kernel.shape[2:])
    y = Convolution(link.stride, link.pad, groups=x.shape[1])(x, kernel)
    return add_bias(y, link.get("b"))


@rule("chainer", "MLPConvolution2D")
def _convolve_in_turn(link: Stored, x: Array) -> Array:
    *hidden, last = link._children
    for convolution in hidden:
        x = link.activation(convolution(x))
    return last(x)


@rule("chainer", "Inception")
def _inception(link: Stored, x: Array) -> Array:
    branches = [
        link.conv1(x),
        link.conv3(jax.nn.relu(link.proj3(x))),
        link.conv5(jax.nn.relu(link.proj5(x))),
        link.projp(functions.max_pooling_2d(x, 3, stride=1, pad=1)),
    ]
    return jax.nn.relu(jnp.concatenate(branches, axis=1))


@rule("chainer", "BatchNormalization BatchRenormalization")
def batch_norm(link: Stored, x: Array) -> Array:
    """Normalise with the running statistics."""
    axes = link.get("axis")

    def spread(value: Array | None, default: float) -> Any:
        if value is None:
            return default
        return along(value, x) if axes is None else primitives.shared_over(value, x, axes)

    scale = spread(link.get("gamma"), 1) / jnp.sqrt(spread(link.avg_var, 1) + link.eps)
    return (x - spread(link.avg_mean, 0)) * scale + spread(link.get("beta"), 0)


@rule("chainer", "LayerNormalization")
def _layer_norm(link: Stored, x: Array) -> Array:
    return primitives.standardize(x, [1], link.eps) * link.gamma + link.beta


@rule("chainer", "GroupNormalization")
def _group_norm(link: Stored, x: Array) -> Array:
    y = primitives.standardize(x.reshape(x.shape[0], link.groups, -1), [2], link.eps).reshape(
        x.shape
    )
    return add_bias(y * along(link.gamma, y), link.beta)


@rule("chainer", "EmbedID")
@rule("chainer_chemistry", "EmbedAtomID")
def _embed(link: Stored, ids: Array) -> Array:
    ignored = link.get("ignore_label")
    if ignored is None:
        return primitives.take(link.W, ids)
    kept = ids != ignored
    return primitives.take(link.W, jnp.where(kept, ids, 0)) * kept[..., None]


@rule("chainer", "Bias")
def _bias(link: Stored, x: Array, bias: Array | None = None) -> Array:
    return x + along(link.b if bias is None else bias, x, link.axis)


@rule("chainer", "Scale")
def _scale(link: Stored, x: Array, scale: Array | None = None) -> Array:
    y = x * along(link.W if scale is None else scale, x, link.axis)
    return link.bias(y) if "bias" in link else y


@rule("chainer", "PReLU")
def _parametric_relu(link: Stored, x: Array) -> Array:
    return primitives.leaky_relu(x, along(link.W, x))


@rule("chainer", "Swish")
def _swish(link: Stored, x: Array) -> Array:
    return x * jax.nn.sigmoid(along(link.beta, x) * x)


@rule("chainer", "Maxout")
def _maxout(link: Stored, x: Array) -> Array:
    return functions.maxout(link.linear(x), link.pool_size)


@rule("chainer", "Highway")
def _highway(link: Stored, x: Array) -> Array:
    gate = jax.nn.sigmoid(link.transform(x))
    return gate * link.activate(link.plain(x)) + (1 - gate) * x


def _explicit_state(link: Stored, inputs: tuple[Any, ...], *names: str) -> tuple[Any, ...]:
    if len(inputs) != len(names):
        raise UnsupportedError(
            f"{link!r} keeps a state between calls, which a JAX function cannot. Take it with "
            f"model.function(PATH), and call it as fn(params, {', '.join(names)}), with None for "
            "the state at the first step. It returns the new state."
        )
    return inputs


@rule("chainer", "GRU StatefulGRU StatelessGRU")
def _gru(link: Stored, *inputs: Any) -> Array:
    hidden, x = _explicit_state(link, inputs, "h", "x")
    if hidden is None:  # The first step leaves out the biases of the recurrent links too.
        return jax.nn.sigmoid(link.W_z(x)) * jnp.tanh(link.W(x))
    reset = jax.nn.sigmoid(link.W_r(x) + link.U_r(hidden))
    update = jax.nn.sigmoid(link.W_z(x) + link.U_z(hidden))
    return update * jnp.tanh(link.W(x) + link.U(reset * hidden)) + (1 - update) * hidden


@rule("chainer", "LSTM StatelessLSTM")
def _lstm(link: Stored, *inputs: Any) -> tuple[Array, Array]:
    cell, hidden, x = _explicit_state(link, inputs, "c", "h", "x")
    gates = link.upward(x) if hidden is None else link.upward(x) + link.lateral(hidden)
    candidate, admit, forget, emit = jnp.unstack(primitives.split_groups(gates, 4, 1), axis=2)
    kept = 0 if cell is None else jax.nn.sigmoid(forget) * cell
    cell = kept + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return cell, jax.nn.sigmoid(emit) * jnp.tanh(cell)
