"""Trains the model in weights.png: a sparse autoencoder, on generated pictures of coloured discs.

python docs/images/weights.py ckpt
jaxckpt plot ckpt --select params/w -o docs/images/weights.png --overwrite
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt

SIDE, UNITS, STEPS = 12, 60, 3000


def discs(rng, count):
    """Return flat pictures, each of a few discs that cover one another."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    pictures = np.zeros((count, SIDE, SIDE, 3))
    for _ in range(6):
        y, x = rng.uniform(-6, SIDE + 6, (2, count, 1, 1))
        radius = rng.uniform(2, 9, (count, 1, 1))
        inside = np.clip(radius - np.hypot(rows - y, columns - x), 0, 1)[..., None]
        colour = 0.6 * rng.normal(size=(count, 1, 1, 1)) + 0.5 * rng.normal(size=(count, 1, 1, 3))
        pictures += inside * (colour - pictures)
    return (pictures - pictures.mean((1, 2), keepdims=True)).reshape(count, -1).astype("float32")


def loss(params, x):
    code = jax.nn.relu(x @ params["w"] + params["b"])
    penalty = jnp.sum(code * jnp.linalg.norm(params["w"], axis=0))
    return (jnp.sum((code @ params["w"].T - x) ** 2) + 4 * penalty) / len(x)


def main(path):
    rng = np.random.default_rng(0)
    data = discs(rng, 30_000)
    weights = rng.normal(0, 0.01, (data.shape[1], UNITS))
    params = {"w": jnp.asarray(weights, jnp.float32), "b": jnp.zeros(UNITS)}
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))
    state = optimiser.init(params)

    @jax.jit
    def step(params, state, x):
        updates, state = optimiser.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    for _ in range(STEPS):
        params, state = step(params, state, data[rng.integers(len(data), size=256)])
    jaxckpt.save({"params": params, "opt_state": state}, path)


if __name__ == "__main__":
    main(sys.argv[1])
