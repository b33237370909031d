"""Train a small transformer on a mesh from a Grain dataset, while another process evaluates it.

    python examples/train_transformer.py runs/a --evaluate &
    python examples/train_transformer.py runs/a --steps 100
    python examples/train_transformer.py runs/a --steps 150 --lora
    jaxckpt history runs/a

Kill the trainer and start it again: it sees the same batches, and ends bit for bit where an
unbroken run ends. With `--lora`, the same run goes on with adapters and another optimiser.
Set JAX_NUM_CPU_DEVICES=4 for a mesh on the CPU.
"""

import argparse
import zlib
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt

SYMBOLS, LENGTH, WIDTH, BATCH = 16, 12, 32, 16


def example(number: int) -> Any:
    """Return symbols that count up in some stride."""
    start, stride = np.random.default_rng(number).integers(SYMBOLS, size=2)
    return ((start + stride * np.arange(LENGTH + 1)) % SYMBOLS).astype(np.int32)


class Block(nnx.Module):
    def __init__(self, lora: bool, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.lora = nnx.LoRA(WIDTH, 4, WIDTH, rngs=rngs) if lora else None  # It starts as zero.

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        normed = self.norms[1](x)
        x += self.dropout(self.down(nnx.gelu(self.up(normed))))
        return x if self.lora is None else x + self.lora(normed)


class Transformer(nnx.Module):
    def __init__(self, lora: bool) -> None:
        rngs = nnx.Rngs(0)
        self.symbols = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(lora, rngs) for _ in range(2)])

    def loss(self, batch: Any) -> Any:
        x = self.symbols(batch[:, :-1]) + self.places(jnp.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        logits = self.symbols.attend(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def placed(state: Any, mesh: Mesh) -> Any:
    """Return the sharding of each array: by row where the rows divide, else on every device."""

    def sharding(array: jax.Array) -> NamedSharding:
        divides = array.ndim > 1 and len(array) % mesh.size == 0
        return NamedSharding(mesh, P("x") if divides else P())

    return jax.tree.map(sharding, state)


def train(folder: str, steps: int, lora: bool) -> None:
    mesh = Mesh(np.array(jax.devices()), "x")
    model, trained = Transformer(lora), nnx.LoRAParam if lora else nnx.Param
    optimizer = nnx.Optimizer(model, optax.lion(1e-3) if lora else optax.adam(3e-3), wrt=trained)
    batches = iter(grain.MapDataset.range(1000).shuffle(seed=0).repeat().map(example).batch(BATCH))
    state = {"model": model, "optimizer": optimizer, "data": jaxckpt.Stateful(batches)}
    shardings = placed(state, mesh)
    state = jax.device_put(state, shardings)

    def train_step(state: dict[str, Any], batch: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        loss_and_gradients = nnx.value_and_grad(Transformer.loss, argnums=nnx.DiffState(0, trained))
        loss, gradients = loss_and_gradients(state["model"], batch)
        state["optimizer"].update(state["model"], gradients)
        return state, loss

    train_step = jax.jit(train_step, out_shardings=(shardings, None), donate_argnums=0)
    with jaxckpt.Run(folder, every=10, keep_last=3, keep_best=("held_out", "min")) as run:
        # This one call serves a new run, a restart, and the first start with --lora.
        state, start = run.resume(
            state, allow_missing=["**/lora", "optimizer"], allow_extra="optimizer", donate=True
        )
        for step in range(start, steps):
            batch = next(batches)
            state, loss = train_step(state, jax.device_put(batch, NamedSharding(mesh, P("x"))))
            print(f"step {step}: loss {loss:.4f} on batch {zlib.crc32(batch):08x}")
            run.save(step, state, metrics={"loss": loss}, force=step == steps - 1)
    print(f"{folder} has steps {run.steps}, and the best is {run.best}.")


def evaluate(folder: str, patience: float) -> None:
    held_out = np.stack([example(number) for number in range(1000, 1064)])
    template, score = Transformer(lora=True), nnx.jit(Transformer.loss)
    template.eval()
    with jaxckpt.Run(folder) as run:
        for step in run.follow(timeout=patience):
            model = jaxckpt.restore(run.path(step), template, at="model", allow_missing="**/lora")
            run.report(step, {"held_out": score(model, held_out)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the run")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lora", action="store_true", help="train adapters only")
    parser.add_argument("--evaluate", action="store_true", help="be the evaluator")
    parser.add_argument("--patience", type=float, default=60, help="its seconds without a step")
    arguments = parser.parse_args()
    if arguments.evaluate:
        evaluate(arguments.folder, arguments.patience)
    else:
        train(arguments.folder, arguments.steps, arguments.lora)
