"""Train 16 seeds at once under `vmap`, as one compiled loop that can be killed at any moment.

    python examples/train_seeds_with_scan.py [FOLDER] [--steps N] [--every N]

Kill it and start it again with the same folder: it ends bit for bit where one `lax.scan` ends.
"""

import argparse
import tempfile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxckpt

SEEDS, BATCH, WIDTH = 16, 32, 32
STEPS, EVERY = 20_000, 5_000
OPTIMISER = optax.adam(3e-3)

Params = dict[str, jax.Array]


class State(NamedTuple):
    """One seed's state. Under `vmap`, each leaf gets a first axis for the seeds."""

    params: Params
    opt_state: Any
    key: jax.Array


def new_seed(key: jax.Array) -> State:
    key, hidden_key, output_key = jax.random.split(key, 3)
    params = {
        "hidden": jax.random.normal(hidden_key, (2, WIDTH)),
        "bias": jnp.zeros(WIDTH),
        "output": jax.random.normal(output_key, (WIDTH,)) / WIDTH,
    }
    return State(params, OPTIMISER.init(params), key)


@jax.jit
def new_state() -> State:
    return jax.vmap(new_seed)(jax.random.split(jax.random.key(0), SEEDS))


def loss_of(params: Params, points: jax.Array) -> jax.Array:
    guess = jnp.tanh(points @ params["hidden"] + params["bias"]) @ params["output"]
    return jnp.mean((guess - jnp.sin(points.sum(axis=1))) ** 2)


def train_seed(state: State, step: jax.Array) -> tuple[State, jax.Array]:
    points = jax.random.normal(jax.random.fold_in(state.key, step), (BATCH, 2))
    loss, gradients = jax.value_and_grad(loss_of)(state.params, points)
    updates, opt_state = OPTIMISER.update(gradients, state.opt_state)
    return State(optax.apply_updates(state.params, updates), opt_state, state.key), loss


def step_fn(state: State, step: jax.Array) -> tuple[State, dict[str, jax.Array]]:
    state, losses = jax.vmap(train_seed, in_axes=(0, None))(state, step)
    # The scalar goes to the run's history, and ranks its steps. Both come back stacked.
    return state, {"loss": losses.mean(), "by_seed": losses}


def announce(saved: jaxckpt.Saved) -> None:
    print(f"step {saved.step}: saved")


def train(folder: str, steps: int, every: int) -> tuple[State, Any]:
    run = jaxckpt.Run(folder, every=every, keep_last=2, keep_best=("loss", "min"), on_save=announce)
    return run.scan(step_fn, jax.eval_shape(new_state), steps, init=new_state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="the run; by default a temporary folder")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--every", type=int, default=EVERY, help="the steps between two saves")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        _, metrics = train(arguments.folder or temporary, arguments.steps, arguments.every)
    losses = metrics["by_seed"]
    print(f"Took {len(losses)} steps.")
    if len(losses):
        print(f"The seeds' last losses go from {losses[-1].min():.4f} to {losses[-1].max():.4f}.")
