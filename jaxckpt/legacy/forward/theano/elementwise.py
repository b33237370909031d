"""Elementwise ops, ops that hold a graph of their own, and ops that change no value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxckpt.legacy.forward.primitives import Array, leaky_relu
from jaxckpt.legacy.forward.registry import plain_rules, rule
from jaxckpt.legacy.forward.stored import Stored, node_of, scope_of
from jaxckpt.legacy.forward.theano.graph import Graph
from jaxckpt.legacy.forward.theano.inner_graphs import inner_variables
from jaxckpt.legacy.forward.theano.sizes import is_symbolic
from jaxckpt.legacy.forward.theano.unknown import Unknown


def _chained(fn: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *operands: functools.reduce(fn, operands)


plain_rules(
    "theano",
    {
        "Add": _chained(jnp.add),
        "Mul": _chained(jnp.multiply),
        "Maximum ScalarMaximum": _chained(jnp.maximum),
        "Minimum ScalarMinimum": _chained(jnp.minimum),
        "AND": _chained(jnp.bitwise_and),
        "OR": _chained(jnp.bitwise_or),
        "XOR": _chained(jnp.bitwise_xor),
        "Invert": jnp.invert,
        "Sub": jnp.subtract,
        "TrueDiv": jnp.true_divide,
        "IntDiv": jnp.floor_divide,
        "Mod": jnp.mod,
        "Pow": jnp.power,
        "Neg": jnp.negative,
        # Theano's `abs` has a slope of 0 at 0, and JAX's has 1. Rectifiers are written with it.
        "Abs": lambda x: x * jnp.sign(x),
        "Sgn Sign": jnp.sign,
        "Inv Reciprocal": lambda x: jnp.true_divide(1, x),
        "Sqr": jnp.square,
        "Sqrt": jnp.sqrt,
        "Exp": jnp.exp,
        "Exp2": jnp.exp2,
        "Expm1": jnp.expm1,
        "Log": jnp.log,
        "Log2": jnp.log2,
        "Log10": jnp.log10,
        "Log1p": jnp.log1p,
        "Log1mexp": lambda x: jax.nn.log1mexp(-x),
        "XlogX": lambda x: special.xlogy(x, x),
        "XlogY0": special.xlogy,
        "Sin": jnp.sin,
        "Cos": jnp.cos,
        "Tan": jnp.tan,
        "ArcSin": jnp.arcsin,
        "ArcCos": jnp.arccos,
        "ArcTan": jnp.arctan,
        "ArcTan2": jnp.arctan2,
        "Sinh": jnp.sinh,
        "Cosh": jnp.cosh,
        "Tanh": jnp.tanh,
        "ArcSinh": jnp.arcsinh,
        "ArcCosh": jnp.arccosh,
        "ArcTanh": jnp.arctanh,
        "Deg2Rad": jnp.deg2rad,
        "Rad2Deg": jnp.rad2deg,
        "Erf": special.erf,
        "Erfc": special.erfc,
        "Erfinv GpuErfinv": special.erfinv,
        "Gamma": special.gamma,
        "GammaLn": special.gammaln,
        "Psi": special.digamma,
        "Ceil": jnp.ceil,
        "Floor": jnp.floor,
        "Trunc": jnp.trunc,
        "RoundHalfToEven": jnp.round,
        "RoundHalfAwayFromZero": jax.lax.round,
        "LT": jnp.less,
        "GT": jnp.greater,
        "LE": jnp.less_equal,
        "GE": jnp.greater_equal,
        "EQ": jnp.equal,
        "NEQ": jnp.not_equal,
        "IsNan": jnp.isnan,
        "IsInf": jnp.isinf,
        "Switch": lambda condition, yes, no: jnp.where(condition != 0, yes, no),
        "Clip": lambda x, low, high: jnp.where(x < low, low, jnp.where(x > high, high, x)),
        "Second": lambda _, value: value,
        "ScalarSigmoid Sigmoid": lambda x: jax.nn.sigmoid(x * 1.0),
        "ScalarSoftplus Softplus": jax.nn.softplus,
        "ZeroGrad DisconnectedGrad ConsiderConstant UndefinedGrad": jax.lax.stop_gradient,
        # Every result gets the dtype of its variable, which is all that `Cast` does.
        """Cast Identity ViewOp DeepCopyOp OutputGuard Print Rebroadcast Unbroadcast Hint
        ScalarFromTensor TensorFromScalar CpuContiguous GpuContiguous HostFromGpu GpuFromHost
        GpuToGpu""": lambda x: x,
        "SpecifyShape": lambda x, *_: x,
        # A layer may hold these Python functions as its nonlinearity.
        "relu": lambda x, alpha=0: leaky_relu(x, alpha),
        "elu": jax.nn.elu,
        "hard_sigmoid": lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
        "softsign": jax.nn.soft_sign,
    },
)


@rule("theano", "Elemwise GpuElemwise")
def _elementwise(op: Stored, *inputs: Array) -> Any:
    shape = jnp.broadcast_shapes(*map(np.shape, inputs))

    def spread(x: Any) -> Any:
        if isinstance(x, Unknown) or np.shape(x) == shape:
            return x
        return (np if is_symbolic(x) else jnp).broadcast_to(x, shape)

    return jax.tree.map(spread, op.scalar_op(*inputs))


@rule("theano", "Blockwise")
def _blockwise(op: Stored, *inputs: Array) -> Any:
    return jnp.vectorize(lambda *parts: op.core_op(*parts), signature=op.signature)(*inputs)


@rule("theano", "Composite BNComposite OpFromGraph Einsum Pad KroneckerProduct")
def inner_graph(op: Stored, *values: Array) -> tuple[Any, ...]:
    """Run the graph that an op holds."""
    inputs, outputs = inner_variables(node_of(op))
    return tuple(
        Graph(outputs, inputs).values(scope_of(op), dict(zip(inputs, values, strict=True)))
    )


@rule("theano", "IfElse")
def _if_else(_: Stored, condition: Array, *branches: Array) -> Any:
    yes = branches[: len(branches) // 2]
    no = branches[len(branches) // 2 :]
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition != 0, lambda: yes, lambda: no)
    return yes if condition else no


@rule("theano", "Assert CheckAndRaise")
def _check(op: Stored, x: Array, *conditions: Array) -> Array:
    if not all(isinstance(held, jax.core.Tracer) or np.all(held) for held in conditions):
        raise ValueError(op.get("msg", "an assertion of the graph failed"))
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(change: Callable[[Array], Array], x: Array) -> Array:
    return x


_with_gradient.defvjp(lambda _, x: (x, None), lambda change, _, gradient: (change(gradient),))


@rule("theano", "GradClip")
def _clip_gradient(op: Stored, x: Array) -> Array:
    low = op.clip_lower_bound
    high = op.clip_upper_bound
    return _with_gradient(lambda gradient: jnp.clip(gradient, low, high), x)


@rule("theano", "GradScale")
def _scale_gradient(op: Stored, x: Array) -> Array:
    multiplier = op.multiplier
    return _with_gradient(lambda gradient: multiplier * gradient, x)
