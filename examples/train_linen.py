"""Train a Flax linen model with `run.loop`, in a run that can be killed at any moment.

    python examples/train_linen.py [FOLDER] [--steps N]

Kill it and start it again with the same folder: it ends bit for bit where an unbroken run ends.
"""

import argparse
import functools
import tempfile
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

import jaxckpt

SIZE, BATCH = 512, 32


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, points: jax.Array) -> jax.Array:
        hidden = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(64)(points)))
        return nn.Dense(1)(hidden)[:, 0]


class State(train_state.TrainState):
    key: jax.Array
    position: jax.Array
    """How many examples have been seen."""


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: State, data: jax.Array) -> tuple[State, jax.Array]:
    epoch, offset = jnp.divmod(state.position, SIZE)
    order = jax.random.permutation(jax.random.key(epoch), SIZE)
    points = data[jax.lax.dynamic_slice_in_dim(order, offset, BATCH)]
    key, dropout = jax.random.split(state.key)

    def loss_of(params: Any) -> Any:
        guess = state.apply_fn({"params": params}, points, rngs={"dropout": dropout})
        return optax.l2_loss(guess, jnp.sin(points.sum(axis=1))).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients, key=key, position=state.position + BATCH), loss


def train(folder: str, steps: int) -> None:
    data_key, weights_key, key = jax.random.split(jax.random.key(0), 3)
    data, model = jax.random.normal(data_key, (SIZE, 2)), Regressor()
    state = State.create(
        apply_fn=model.apply,
        params=model.init(weights_key, data)["params"],
        tx=optax.adam(optax.cosine_decay_schedule(1e-2, 100, alpha=0.1)),
        key=key,
        position=jnp.int32(0),
    )

    def step_fn(state: State, step: int) -> tuple[State, dict[str, jax.Array]]:
        state, loss = train_step(state, data)
        print(f"step {step}: loss {loss:.4f}")
        return state, {"loss": loss}

    run = jaxckpt.Run(folder, every=10, keep_last=3)
    state = run.loop(step_fn, state, steps)
    print(f"{folder} has steps {run.steps}, after {state.position} examples.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="the run; by default a temporary folder")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        train(arguments.folder or temporary, arguments.steps)
