"""pylearn2's convolutional layers."""

import jax
import jax.numpy as jnp

from jaxckpt.legacy.forward import primitives
from jaxckpt.legacy.forward.convolution import Convolution
from jaxckpt.legacy.forward.pooling import Pooling
from jaxckpt.legacy.forward.primitives import Array, add_bias, from_c01b, per_axis, to_c01b
from jaxckpt.legacy.forward.pylearn2.spaces import BC01, reorder
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored
from jaxckpt.legacy.forward.theano.images import border

plain_rules(
    "pylearn2", {"SigmoidConvNonlinearity": jax.nn.sigmoid, "TanhConvNonlinearity": jnp.tanh}
)


@rule("pylearn2", "RectifierConvNonlinearity")
def _rectify(holder: Stored, x: Array) -> Array:
    return primitives.leaky_relu(x, holder.left_slope)


@rule("pylearn2", "Conv2D Cudnn2D")
def _convolve(transformer: Stored, x: Array) -> Array:
    kernel = transformer._filters
    if "input_axes" in transformer:  # cuda-convnet's class has the same name.
        axes = transformer.input_axes
        kernel = from_c01b(kernel)
        stride = transformer.get("kernel_stride", 1)
        convolution = Convolution(stride, transformer.pad, cover_all=True)
    else:
        axes = (transformer.get("_input_space") or transformer.input_space).axes
        pad = border(transformer, "_border_mode")
        convolution = Convolution(transformer._subsample, pad, flip=True)
    y = convolution(reorder(x, axes, BC01), kernel)
    return reorder(y, BC01, transformer.get("_output_axes") or transformer.output_axes)


def _normalized(layer: Stored, stage: str, x: Array) -> Array:
    normalize = layer.get(f"{stage}_normalization")
    return x if normalize is None else normalize(x)


@rule("pylearn2", "ConvElemwise ConvRectifiedLinear")
def _convolve_and_pool(layer: Stored, x: Array) -> Array:
    y = add_bias(layer.transformer(x), layer.b)
    y = layer.nonlin(y) if "nonlin" in layer else _rectify(layer, y)
    pool_type = layer.get("pool_type", "max")
    if pool_type is not None:
        if pool_type not in ("max", "mean"):
            raise layer.unsupported("pool_type")
        mode = "max" if pool_type == "max" else "average_exc_pad"
        pooling = Pooling(per_axis(layer.pool_shape, 2), layer.pool_stride, 0, mode, "inside")
        y = pooling(_normalized(layer, "detector", y))
    return _normalized(layer, "output", y)


@rule("pylearn2", "MaxoutConvC01B")
def _convolve_maxout(layer: Stored, x: Array) -> Array:
    x = _normalized(layer, "input", x)
    x = jnp.pad(x, [(0, layer.get("dummy_channels", 0)), (0, 0), (0, 0), (0, 0)])
    pieces = to_c01b(add_bias(from_c01b(layer.transformer(x)), layer.b))
    y = _normalized(layer, "detector", primitives.split_groups(pieces, layer.num_pieces, 0).max(1))
    pooling = Pooling(per_axis(layer.pool_shape, 2), layer.pool_stride, partial="cover")
    y = to_c01b(pooling(from_c01b(y)))
    return _normalized(layer, "output", jax.nn.relu(y) if layer.get("min_zero") else y)


@rule("pylearn2", "CrossChannelNormalizationBC01")
def _normalize_channels(norm: Stored, x: Array) -> Array:
    return primitives.local_response_norm(x, norm.n, norm.k, norm.alpha, norm.beta)


@rule("pylearn2", "CrossChannelNormalization")
def _normalize_channels_c01b(norm: Stored, x: Array) -> Array:
    return to_c01b(_normalize_channels(norm, from_c01b(x)))
