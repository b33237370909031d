"""Train on a mesh, save, restore on the CPU and on another mesh, and convert a GPU pickle."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt

jax.config.update("jax_num_cpu_devices", 8)  # Simulated devices: no accelerator is needed.

State = dict[str, Any]

GPU_PICKLE = Path(__file__).parent / "data" / "pylearn2_mlp_gpu.pkl"
OPTIMIZER = optax.adam(0.01)


def make_mesh(data: int, model: int) -> Mesh:
    devices = np.array(jax.devices("cpu")[: data * model]).reshape(data, model)
    return Mesh(devices, ("data", "model"))


def initial_state(mesh: Mesh) -> State:
    def weights(seed: int, shape: tuple[int, int], spec: P) -> Any:
        values = 0.1 * jax.random.normal(jax.random.key(seed), shape)
        return jax.device_put(values, NamedSharding(mesh, spec))

    params = {
        "hidden": weights(0, (8, 64), P("data", "model")),
        "output": weights(1, (64, 1), P("model")),
    }
    return {"params": params, "optimizer": OPTIMIZER.init(params), "key": jax.random.key(2)}


@jax.jit
def train_step(state: State) -> tuple[State, jax.Array]:
    key, batch_key = jax.random.split(state["key"])
    x = jax.random.normal(batch_key, (128, 8))

    def loss_of(params: dict[str, jax.Array]) -> jax.Array:
        y = jnp.tanh(x @ params["hidden"]) @ params["output"]
        return jnp.mean((y - jnp.sin(x[:, :1])) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer, "key": key}, loss


def report(title: str, restored: State, original: State) -> None:
    jax.tree.map(np.testing.assert_array_equal, restored["params"], original["params"])
    shards = restored["params"]["hidden"].addressable_shards
    print(f"{title}: the same values, with 'hidden' in {len(shards)} x {shards[0].data.shape}")


def main(folder: Path) -> None:
    print("Training on a 2 x 4 mesh")
    state = initial_state(make_mesh(2, 4))
    for step in range(101):
        state, loss = jax.block_until_ready(train_step(state))
        if step % 50 == 0:
            print(f"  step {step:3}: loss {loss:.4f}")

    jaxckpt.save(state, folder / "model")
    print(f"\n{jaxckpt.inspect(folder / 'model')}\n")

    report("Restored on the CPU", jaxckpt.restore(folder / "model", to="cpu"), state)
    resharded = jaxckpt.restore(folder / "model", to=make_mesh(2, 2))
    report("Restored on a 2 x 2 mesh", resharded, state)
    print(f"Training goes on there: loss {train_step(resharded)[1]:.4f}\n")

    print("Converting a pickle that needs Python 2, pylearn2 and a GPU, with none of them\n")
    print(jaxckpt.convert(GPU_PICKLE, folder / "legacy"))
    params = jaxckpt.restore(folder / "legacy", to=make_mesh(2, 4))
    print(f"\nIts {len(jax.tree.leaves(params))} parameters are now JAX arrays on the mesh.")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
