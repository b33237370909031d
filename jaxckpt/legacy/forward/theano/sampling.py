"""Random ops. A draw has the distribution that it had in Theano, and not the same bits.

A generator's state stays an array that flows through the graph, and each draw folds it into the
call's key. So a graph's copy draws what the original does, and each step of a loop draws anew.
"""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import pickles
from jaxckpt.legacy.forward.primitives import Array
from jaxckpt.legacy.forward.registry import rule
from jaxckpt.legacy.forward.stored import Stored, kind_of, node_of, scope_of
from jaxckpt.legacy.forward.theano.sizes import integers
from jaxckpt.legacy.forward.theano.unknown import Unknown
from jaxckpt.pickles import Inert, Instance

DRAWING = (
    "RandomFunction",
    "mrg_uniform",
    "GPU_mrg_uniform",
    "GPUA_mrg_uniform",
    "CURAND_Uniform",
    "CURAND_Normal",
)


def state_of(generator: Inert) -> np.ndarray:
    """Return an array that stands for a generator that is an object, such as NumPy's."""
    digest = 0
    for node in pickles.walk([generator]):
        array = pickles.to_array(node)
        if array is not None:
            digest = zlib.crc32(array.tobytes(), digest)
    return np.array([digest >> 1, 0], np.int32)


def _drawing(op: Stored, state: Any, draw: Callable[[Array], Any]) -> tuple[Any, Any]:
    """Return the next state, and a draw."""
    key = scope_of(op).key
    if key is None:
        return state, Unknown()
    state = jnp.asarray(state)
    flat = jax.lax.bitcast_convert_type(state.reshape(-1), np.uint32)
    for word in flat[:2]:
        key = jax.random.fold_in(key, word)
    key, following = jax.random.split(key)
    # A GPU holds the state as float32, so these bits must be an ordinary number there too.
    words = jax.random.bits(following, flat[:2].shape, np.uint32) >> 2 | 1 << 23
    flat = jax.lax.bitcast_convert_type(flat.at[:2].set(words), state.dtype)
    return flat.reshape(state.shape), draw(key)


@rule("theano", " ".join(DRAWING[1:]))
def _standard(op: Stored, state: Array, shape: Array) -> tuple[Any, Any]:
    if kind_of(op).endswith("Normal"):
        return _drawing(op, state, lambda key: jax.random.normal(key, integers(shape)))
    # Theano never gives 0, of which its normal distribution takes the logarithm.
    return _drawing(op, state, lambda key: jax.random.uniform(key, integers(shape), minval=2**-31))


def _binomial(key: Array, shape: Any, n: Any, p: Array) -> Array:
    if not isinstance(n, jax.core.Tracer) and np.all(np.asarray(n) == 1):
        return jax.random.bernoulli(key, jnp.asarray(p, float), shape)
    return jax.random.binomial(key, n, p, shape)


def _choice(key: Array, shape: Any, options: Array, replace: Array, p: Array) -> Array:
    options = options if np.ndim(options) else int(options)  # type: ignore[assignment]
    return jax.random.choice(key, options, shape, bool(replace), p if np.size(p) else None)


def _permutation(key: Array, shape: Any, n: Array) -> Array:
    numbers = jnp.broadcast_to(jnp.arange(int(n)), (*shape, int(n)))
    return jax.random.permutation(key, numbers, -1, independent=True)


def _multinomial(key: Array, shape: Any, n: Array, p: Array) -> Array:
    # NumPy gives the last outcome whatever chance the others leave.
    p = jnp.asarray(p).at[..., -1].set(jnp.maximum(1 - p[..., :-1].sum(-1), 0))
    return jax.random.multinomial(key, n, p, shape=(*shape, p.shape[-1]))


_DISTRIBUTIONS: dict[str, Callable[..., Array]] = {
    "uniform": lambda key, shape, low, high: low + (high - low) * jax.random.uniform(key, shape),
    "normal": lambda key, shape, mean, std: mean + std * jax.random.normal(key, shape),
    "binomial": _binomial,
    "poisson": lambda key, shape, rate: jax.random.poisson(key, rate, shape),
    "random_integers": lambda key, shape, low, high: jax.random.randint(key, shape, low, high + 1),
    "choice": _choice,
    "permutation": _permutation,
    "multinomial": _multinomial,
}


def _distribution_of(op: Instance) -> str:
    """Return the name of what a `RandomFunction` draws from."""
    state = op.state if type(op.state) in (tuple, list) else op.get("state") or (op.get("fn"),)
    return str(getattr(state[0], "name", state[0])).removesuffix("_helper")


def unknown_distribution(op: Instance) -> str | None:
    """Return the name of what a `RandomFunction` draws from, if that has no JAX version."""
    name = _distribution_of(op)
    return None if name in _DISTRIBUTIONS else name


@rule("theano", DRAWING[0])
def _from_numpy(op: Stored, state: Array, shape: Array, *parameters: Array) -> tuple[Any, Any]:
    draw = _DISTRIBUTIONS[_distribution_of(node_of(op))]
    return _drawing(op, state, lambda key: draw(key, integers(shape), *parameters))


@rule("theano", "MultinomialFromUniform GpuMultinomialFromUniform GPUAMultinomialFromUniform")
def _count_outcomes(op: Stored, p: Array, uniform: Array, draws: Any = 1) -> Array:
    has_passed = jnp.cumsum(p, axis=1) > jnp.reshape(uniform, (int(draws), p.shape[0], 1))
    counts = (has_passed & (jnp.cumsum(has_passed, axis=2) == 1)).sum(0)
    return counts if kind_of(op) == "theano.MultinomialFromUniform" else counts.T
