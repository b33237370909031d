"""Convolution, pooling and batch norm, from every generation of Theano's CPU and GPU ops."""

from typing import Any

import jax.numpy as jnp

from jaxckpt.legacy.forward.convolution import BORDERS, Convolution
from jaxckpt.legacy.forward.pooling import MODES, Pooling
from jaxckpt.legacy.forward.primitives import Array, from_c01b, to_c01b
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored
from jaxckpt.legacy.forward.theano.sizes import integers

_CONVOLUTIONS = "AbstractConv2d AbstractConv3d CorrMM Corr3dMM GpuCorrMM GpuCorr3dMM".split()  # noqa: SIM905


def border(op: Stored, name: str) -> Any:
    """Return the attribute that says how a convolution pads."""
    value = getattr(op, name)
    if isinstance(value, str) and value not in BORDERS:
        raise op.unsupported(name)
    return value


def _convolution(op: Stored) -> Convolution:
    if op.get("unshared"):
        raise op.unsupported("unshared")
    pad = border(op, "border_mode")
    return Convolution(
        stride=op.subsample,
        pad=op.get("pad", pad) if pad == "valid" else pad,
        dilation=op.get("filter_dilation", op.get("dilation", 1)),
        groups=op.get("num_groups", 1),
        flip=op.get("filter_flip", op.get("conv_mode") == "conv"),
    )


@rule("theano", " ".join([*_CONVOLUTIONS, "AbstractConv"]))
def _convolve(op: Stored, x: Array, kernel: Array) -> Array:
    return _convolution(op)(x, kernel)


@rule("theano", " ".join(f"{name}_gradInputs" for name in _CONVOLUTIONS))
def _convolve_back(op: Stored, kernel: Array, y: Array, *size: Array) -> Array:
    return _convolution(op).transposed(y, kernel, integers(*size)[2 - y.ndim :] or None)


@rule("theano", " ".join(f"{name}_gradWeights" for name in _CONVOLUTIONS))
def _kernel_gradient(op: Stored, x: Array, y: Array, *size: Array) -> Array:
    convolution = _convolution(op)
    # Without a stride the size is left out: convolving with the output gives the same one.
    kernel = integers(*size) or convolution(x[:1, :1], y[:1, :1]).shape[2:]
    return convolution.kernel_gradient(x, y, kernel[2 - y.ndim :])


def _refuse_gaps(op: Stored, name: str, actual: tuple[int, ...]) -> None:
    """Refuse a logical size, with which the first ops computed gradients of strided ones."""
    logical = (op.get(name) or actual)[-2:]
    if any(size not in (None, real) for size, real in zip(logical, actual[-2:], strict=True)):
        raise op.unsupported(name)


@rule("theano", "ConvOp")
def _first_convolution(op: Stored, x: Array, kernel: Array) -> Array:
    if op.get("imshp_logical") != op.get("imshp"):
        _refuse_gaps(op, "imshp_logical", x.shape)
    _refuse_gaps(op, "kshp_logical", kernel.shape)
    return Convolution((op.dx, op.dy), border(op, "out_mode"), flip=True)(x, kernel)


@rule("theano", "GpuConv")
def _first_gpu_convolution(op: Stored, x: Array, kernel: Array) -> Array:
    _refuse_gaps(op, "logical_img_hw", x.shape)
    _refuse_gaps(op, "logical_kern_hw", kernel.shape)
    return Convolution(op.subsample, border(op, "border_mode"), flip=True)(x, kernel)


@rule("theano", "GpuDnnConvDesc GpuDnnPoolDesc")
def _descriptor(op: Stored, *_: Array) -> Stored:
    return op


def _blend(result: Array, buffer: Array, alpha: Any = 1, beta: Any = 0) -> Array:
    return alpha * result + beta * buffer


@rule("theano", "GpuDnnConv GpuDnnConv3d")
def _cudnn_convolve(_: Stored, x: Array, kernel: Array, *rest: Any) -> Array:
    if len(rest) == 1:  # The first version took the descriptor alone.
        return _convolution(rest[0])(x, kernel)
    buffer, descriptor, *scales = rest
    return _blend(_convolution(descriptor)(x, kernel), buffer, *scales)


@rule("theano", "GpuDnnConvGradI GpuDnnConv3dGradI")
def _cudnn_convolve_back(
    _: Stored, kernel: Array, y: Array, buffer: Array, descriptor: Stored, *scales: Array
) -> Array:
    return _blend(_convolution(descriptor).transposed(y, kernel, buffer.shape[2:]), buffer, *scales)


@rule("theano", "GpuDnnConvGradW GpuDnnConv3dGradW")
def _cudnn_kernel_gradient(
    _: Stored, x: Array, y: Array, buffer: Array, descriptor: Stored, *scales: Array
) -> Array:
    return _blend(_convolution(descriptor).kernel_gradient(x, y, buffer.shape[2:]), buffer, *scales)


def pool_mode(op: Stored) -> str:
    """Return what a pooling op or layer takes from each window."""
    mode = op.get("mode", "max")
    mode = {"average": "average_inc_pad", "max_deterministic": "max"}.get(mode, mode)
    if mode not in MODES:
        raise op.unsupported("mode")
    return mode


def _pooling(op: Stored, window: tuple[Any, ...]) -> Pooling:
    """Read the window from the op's inputs, from a cuDNN descriptor, or from the op itself."""
    if len(window) == 1:
        (op,) = window
        window = op.ws, op.stride, op.get("pad", 0)
    elif not window:
        window = op.ds, op.get("st") or op.ds, op.get("padding", 0)
    size, stride, pad = map(integers, window)
    whole = op.get("ignore_border", True)
    return Pooling(size, stride, pad, pool_mode(op), "drop" if whole else "inside")


@rule("theano", "Pool DownsampleFactorMax GpuPool GpuDownsampleFactorMax GpuDnnPool")
def _pool(op: Stored, x: Array, *window: Any) -> Array:
    return _pooling(op, window)(x)


@rule(
    "theano",
    "MaxPoolGrad DownsampleFactorMaxGrad GpuMaxPoolGrad GpuDownsampleFactorMaxGrad GpuDnnPoolGrad",
)
def _unpool(op: Stored, x: Array, _: Array, gradient: Array, *window: Any) -> Array:
    return _pooling(op, window).spread(x, gradient)


@rule("theano", "AveragePoolGrad GpuAveragePoolGrad")
def _unpool_average(op: Stored, x: Array, gradient: Array, *window: Any) -> Array:
    return _pooling(op, window).spread(x, gradient)


@rule("theano", "AbstractBatchNormInference GpuDnnBatchNormInference")
def _batch_norm(
    _: Stored, x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: Array
) -> Array:
    return (x - mean) * (scale / jnp.sqrt(variance + epsilon)) + bias


@rule("pylearn2", "FilterActs")
def _cuda_convnet(op: Stored, x: Array, kernel: Array) -> Array:
    convolution = Convolution(op.get("stride", 1), op.pad, cover_all=True)
    return to_c01b(convolution(from_c01b(x), from_c01b(kernel)))


@rule("pylearn2", "MaxPool")
def _cuda_convnet_pool(op: Stored, x: Array) -> Array:
    if op.start:
        raise op.unsupported("start")
    return to_c01b(Pooling((op.ds, op.ds), op.stride, partial="cover")(from_c01b(x)))
