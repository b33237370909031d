"""Fine-tune the head of an Equinox model, in a run that can be killed at any moment.

    python examples/train_equinox.py [FOLDER] [--steps N]

Kill it and start it again with the same folder: it ends bit for bit where an unbroken run ends.
The model is saved as it is, with its function leaves, and needs no filtering.
"""

import argparse
import tempfile
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

import jaxckpt

BATCH = 32
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


class Model(eqx.Module):
    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        body_key, head_key = jax.random.split(key)
        self.body = eqx.nn.MLP(2, 256, 256, 1, activation=jax.nn.tanh, key=body_key)
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(256, "scalar", key=head_key)


@eqx.filter_jit(donate="all")
def train_step(
    model: Model, opt_state: Any, key: jax.Array, points: Any
) -> tuple[Model, Any, jax.Array, jax.Array]:
    key, dropout = jax.random.split(key)
    features = model.dropout(jax.vmap(model.body)(points), key=dropout)

    def loss_of(head: eqx.nn.Linear) -> Any:
        return optax.l2_loss(jax.vmap(head)(features), points[:, 0] - points[:, 1]).mean()

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model.head)
    updates, opt_state = OPTIMIZER.update(gradients, opt_state)
    model = eqx.tree_at(lambda m: m.head, model, eqx.apply_updates(model.head, updates))
    return model, opt_state, key, loss


def train(folder: str, steps: int) -> None:
    model_key, key = jax.random.split(jax.random.key(0))
    model, stream = Model(model_key), np.random.default_rng(0)
    opt_state = OPTIMIZER.init(model.head)

    # The body never changes, so an incremental run links its bytes where it can.
    with jaxckpt.Run(folder, every=10, keep_last=2, keep_every=50, incremental=True) as run:
        state, start = run.resume((model, opt_state, key, stream.bit_generator.state))
        # The position in a stream of random data is its generator's state.
        model, opt_state, key, stream.bit_generator.state = state
        for step in range(start, steps):
            points = stream.normal(size=(BATCH, 2)).astype(np.float32)
            model, opt_state, key, loss = train_step(model, opt_state, key, points)
            print(f"step {step}: loss {loss:.4f}")
            state = model, opt_state, key, stream.bit_generator.state
            run.save(step, state, metrics={"loss": loss}, force=step == steps - 1)
    print(f"{folder} has steps {run.steps}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="the run; by default a temporary folder")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        train(arguments.folder or temporary, arguments.steps)
