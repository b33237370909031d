"""Train a Flax NNX model in a run that can be killed at any moment.

    python examples/train_nnx.py [FOLDER] [--steps N]

Kill it and start it again with the same folder: it ends bit for bit where an unbroken run ends.
"""

import argparse
import tempfile
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxckpt

POINTS = np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32)
LABELS = (POINTS[:, 0] * POINTS[:, 1] > 0).astype(np.int32)
BATCH = 32


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(2, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)  # It holds a typed key and a counter.
        self.head = nnx.Linear(64, 2, rngs=rngs)

    def __call__(self, points: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(points)))))


@nnx.jit
def train_step(model: Classifier, optimizer: Any, points: Any, labels: Any) -> Any:
    def loss_of(model: Classifier) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model(points), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(folder: str, steps: int) -> None:
    model = Classifier(nnx.Rngs(jax.random.key(0)))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "position": 0}

    with jaxckpt.Run(folder, every=10, keep_last=2, keep_best=("loss", "min")) as run:
        state, start = run.resume(state)  # This updates model and optimizer themselves.
        for step in range(start, steps):
            epoch, offset = divmod(state["position"], len(POINTS))
            rows = np.random.default_rng(epoch).permutation(len(POINTS))[offset : offset + BATCH]
            loss = train_step(model, optimizer, POINTS[rows], LABELS[rows])
            state["position"] += len(rows)
            print(f"step {step}: loss {loss:.4f}")
            run.save(step, state, metrics={"loss": loss}, force=step == steps - 1)
    print(f"{folder} has steps {run.steps}, and the best is {run.best}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="the run; by default a temporary folder")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        train(arguments.folder or temporary, arguments.steps)
