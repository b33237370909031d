"""Convert a model that pylearn2 saved from a GPU, predict, fine-tune it on a mesh, and save it.

    python examples/finetune_legacy_model.py [FOLDER]

It uses every device that JAX sees. For a mesh without accelerators, set JAX_NUM_CPU_DEVICES=8.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.legacy import Model

MODEL = Path(__file__).parent / "data" / "pylearn2_mlp_gpu.pkl"
STEPS = 200


def new_task(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return examples of 12 features, whose class is the largest of the first 4."""
    x = np.random.default_rng(seed).normal(size=(count, 12)).astype(np.float32)
    return x, x[:, :4].argmax(axis=1)


def accuracy(model: Model, params: Any, mesh: Mesh) -> float:
    x, labels = new_task(1000, seed=STEPS)
    probabilities = jaxckpt.predict(functools.partial(model.apply, params), x, to=mesh)
    return float(np.mean(probabilities.argmax(axis=1) == labels))


def fine_tune(model: Model, params: Any, mesh: Mesh) -> Any:
    # The mask keeps running statistics and frozen weights as they are.
    frozen = jax.tree.map(lambda trainable: not trainable, model.trainable)
    optimizer = optax.selective_transform(optax.adam(1e-2), freeze_mask=frozen)

    def loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.mean(jnp.log(model.apply(params, x)[jnp.arange(len(x)), labels]))

    @jax.jit
    def train_step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    state = jaxckpt.to_device(optimizer.init(params), mesh)
    by_example = NamedSharding(mesh, PartitionSpec("data"))
    for step in range(STEPS):
        batch = jaxckpt.to_device(new_task(16 * mesh.size, seed=step), by_example)
        params, state = jax.block_until_ready(train_step(params, state, batch))
    return params


def run(folder: Path) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    jaxckpt.convert(MODEL, folder / "converted")
    params = jaxckpt.restore(folder / "converted", to=mesh)
    # A checkpoint holds the weights. The architecture still comes from the old file.
    model = jaxckpt.legacy.load(MODEL)
    print(f"Accuracy as converted: {accuracy(model, params, mesh):.3f}")

    jaxckpt.save(fine_tune(model, params, mesh), folder / "tuned", metadata={"steps": STEPS})
    tuned = jaxckpt.restore(folder / "tuned", to=mesh)
    print(
        f"Accuracy after {STEPS} steps on {mesh.size} devices: {accuracy(model, tuned, mesh):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="for the checkpoints; by default a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            run(Path(arguments.folder or temporary))
        except jaxckpt.CheckpointError as error:
            raise SystemExit(error) from None


if __name__ == "__main__":
    main()
