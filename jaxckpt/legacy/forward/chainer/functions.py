"""`chainer.functions` in JAX, in inference mode, with Chainer's arguments and defaults."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, per_axis
from jaxckpt.legacy.forward.registry import plain_rules


def max_pooling_2d(
    x: Array, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True
) -> Array:
    """Take the maximum of each window, and by default of partial windows too."""
    size = per_axis(ksize, x.ndim - 2)
    return Pooling(size, stride or size, pad, "max", "cover" if cover_all else "drop")(x)


def average_pooling_2d(
    x: Array, ksize: Any, stride: Any = None, pad: Any = 0, pad_value: int | None = 0
) -> Array:
    """Take the mean of each whole window. The padding counts, unless `pad_value` is None."""
    size = per_axis(ksize, x.ndim - 2)
    mode = "average_exc_pad" if pad_value is None else "average_inc_pad"
    return Pooling(size, stride or size, pad, mode)(x)


def unpooling_2d(
    x: Array,
    ksize: Any,
    stride: Any = None,
    pad: Any = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Array:
    """Copy each value over a window, and add up where windows overlap."""
    size = per_axis(ksize, x.ndim - 2)
    steps = np.array(per_axis(stride or size, len(size)))
    if outsize is None:
        span = steps * (np.array(x.shape[2:]) - 1) + size - 2 * np.array(pad)
        outsize = span - (steps - 1) * cover_all
    convolution = Convolution(steps, pad, groups=x.shape[1], cover_all=cover_all)
    return convolution.transposed(x, jnp.ones((x.shape[1], 1, *size), x.dtype), outsize)


def local_response_normalization(
    x: Array, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Array:
    """Normalise each channel by its `n` neighbours."""
    return primitives.local_response_norm(x, n, k, alpha, beta)


def maxout(x: Array, pool_size: int, axis: int = 1) -> Array:
    """Take the maximum of each run of `pool_size` features."""
    return primitives.split_groups(x, pool_size, axis).max(axis + 1)


def _normalize(x: Array, eps: float = 1e-5, axis: Any = 1) -> Array:
    return x / (jnp.sqrt(jnp.sum(x * x, axis, keepdims=True)) + eps)


def _selu(x: Array, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Array:
    return scale * jax.nn.elu(x, alpha)


def _average(x: Array, axis: Any = None, weights: Any = None, keepdims: bool = False) -> Array:
    return jnp.average(x, axis, weights, keepdims=keepdims)


def _reduction(fn: Any) -> Any:
    return lambda x, axis=None, keepdims=False: fn(x, axis=axis, keepdims=keepdims)


plain_rules(
    "chainer",
    {
        "max_pooling_1d max_pooling_2d max_pooling_3d max_pooling_nd": max_pooling_2d,
        "average_pooling_1d average_pooling_2d average_pooling_3d": average_pooling_2d,
        "average_pooling_nd": average_pooling_2d,
        "unpooling_1d unpooling_2d unpooling_3d unpooling_nd": unpooling_2d,
        "local_response_normalization": local_response_normalization,
        "maxout": maxout,
        "normalize": _normalize,
        "identity": lambda *xs: xs[0] if len(xs) == 1 else xs,
        "dropout": lambda x, ratio=0.5: x,
        "relu": lambda x: jax.nn.relu(x),
        "relu6": lambda x: jax.nn.relu6(x),
        "clipped_relu": lambda x, z=20.0: jnp.clip(x, 0, z),
        "leaky_relu": lambda x, slope=0.2: primitives.leaky_relu(x, slope),
        "rrelu": lambda x, l=1 / 8, u=1 / 3: primitives.leaky_relu(x, (l + u) / 2),  # noqa: E741
        "crelu": lambda x, axis=1: jax.nn.relu(jnp.concatenate([x, -x], axis)),
        "elu": jax.nn.elu,
        "selu": _selu,
        "tanh": jnp.tanh,
        "sigmoid": jax.nn.sigmoid,
        "hard_sigmoid": lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
        "softplus": lambda x, beta=1.0: jax.nn.softplus(beta * x) / beta,
        "softmax": lambda x, axis=1: jax.nn.softmax(x, axis),
        "log_softmax": lambda x, axis=1: jax.nn.log_softmax(x, axis),
        "absolute": jnp.abs,
        "exp": jnp.exp,
        "log": jnp.log,
        "sqrt": jnp.sqrt,
        "square": jnp.square,
        "sin": jnp.sin,
        "cos": jnp.cos,
        "clip": lambda x, x_min, x_max: jnp.clip(x, x_min, x_max),
        "sum": _reduction(jnp.sum),
        "max": _reduction(jnp.max),
        "min": _reduction(jnp.min),
        "average mean": _average,
        "reshape": lambda x, shape: jnp.reshape(x, shape),
        "flatten": lambda x: jnp.ravel(x),
        "squeeze": jnp.squeeze,
        "expand_dims": jnp.expand_dims,
        "transpose": jnp.transpose,
        "swapaxes": jnp.swapaxes,
        "rollaxis": jnp.rollaxis,
        "concat": lambda xs, axis=1: jnp.concatenate(xs, axis),
    },
)
