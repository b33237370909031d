"""Load a Llama from Hugging Face onto a mesh, let it talk, train it a little, and export it.

    python examples/llama_from_hub.py [--model ORG/NAME] [--output FOLDER]

One table maps PyTorch's 272 tensors to a few stacked ones, and back. The first run downloads
270 MB. With no accelerator, the mesh is made of four CPU devices.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tokenizers import Tokenizer

import jaxckpt
from jaxckpt import From

Config = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDE_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def table(config: Config) -> dict[str, str | From]:
    """Return, for each array of `Llama`, how it is made of the tensors that transformers has."""
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    layer, embed = "model.layers.{l}.", "model.embed_tokens.weight"
    qkv = [f"{layer}self_attn.{x}_proj.weight" for x in "qkv"]
    return {
        "embed": embed,
        "blocks/attention_norm": layer + "input_layernorm.weight",
        "blocks/qkv": From(qkv, "l (h k) d -> l d h k", h=(heads, shared, shared)),
        "blocks/out": From(layer + "self_attn.o_proj.weight", "l d (h k) -> l h k d", h=heads),
        "blocks/mlp_norm": layer + "post_attention_layernorm.weight",
        "blocks/gate": From(layer + "mlp.gate_proj.weight", "l f d -> l d f"),
        "blocks/up": From(layer + "mlp.up_proj.weight", "l f d -> l d f"),
        "blocks/down": From(layer + "mlp.down_proj.weight", "l d f -> l f d"),
        "norm": "model.norm.weight",
        "head": embed if config["tie_word_embeddings"] else "lm_head.weight",
    }


def zeros(*shape: int) -> nnx.Param[jax.Array]:
    return nnx.Param(jnp.zeros(shape))


def rms_norm(x: jax.Array, scale: nnx.Param[jax.Array], epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale[...]


def rotated(x: jax.Array, theta: float) -> jax.Array:
    """Turn each pair of features by an angle that grows with its position."""
    first, second = jnp.split(x, 2, axis=-1)
    speeds = theta ** -(jnp.arange(first.shape[-1]) / first.shape[-1])
    angles = jnp.arange(len(x))[:, None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Blocks(nnx.Module):
    """Every layer's arrays, stacked on a leading axis. Under `nnx.scan` it is one layer."""

    def __init__(self, config: Config) -> None:
        n, d, f = (config[k] for k in ("num_hidden_layers", "hidden_size", "intermediate_size"))
        self.heads, self.shared = config["num_attention_heads"], config["num_key_value_heads"]
        self.theta, self.epsilon = float(config["rope_theta"]), config["rms_norm_eps"]
        self.attention_norm, self.mlp_norm = zeros(n, d), zeros(n, d)
        self.qkv = zeros(n, d, self.heads + 2 * self.shared, d // self.heads)
        self.out = zeros(n, self.heads, d // self.heads, d)
        self.gate, self.up, self.down = zeros(n, d, f), zeros(n, d, f), zeros(n, f, d)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = rms_norm(x, self.attention_norm, self.epsilon)
        qkv = jnp.einsum("td,dhk->thk", y, self.qkv[...])
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.shared], axis=1)
        y = jax.nn.dot_product_attention(
            rotated(q, self.theta), rotated(k, self.theta), v, is_causal=True
        )
        x += jnp.einsum("thk,hkd->td", y, self.out[...])
        y = rms_norm(x, self.mlp_norm, self.epsilon)
        return x + (jax.nn.silu(y @ self.gate[...]) * (y @ self.up[...])) @ self.down[...]


class Llama(nnx.Module):
    def __init__(self, config: Config) -> None:
        if config.get("rope_scaling"):
            raise SystemExit(
                "This example has no scaled rotary positions, and that model needs them."
            )
        self.embed = zeros(config["vocab_size"], config["hidden_size"])
        self.blocks, self.norm = Blocks(config), zeros(config["hidden_size"])
        self.head = self.embed if config["tie_word_embeddings"] else zeros(*self.embed.shape)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = layers(self.embed[tokens], self.blocks)
        return rms_norm(x, self.norm, self.blocks.epsilon) @ self.head[...].T


def load(weights: str, config: Config) -> Llama:
    """Return the model in float32, with each array's longest axis spread over the devices."""
    mesh = Mesh(jax.devices(), "model")

    def sharding(_: str, array: jax.ShapeDtypeStruct) -> NamedSharding:
        longest = array.shape.index(max(array.shape))
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, "model"))

    like = nnx.eval_shape(lambda: Llama(config))
    return jaxckpt.restore(weights, like, mapping=table(config), dtype="like", to=sharding)


def export(model: Llama, config: Config, side_files: Path, folder: Path) -> None:
    """Write a folder that `transformers` loads. The tied head is written once."""
    weights = Path(folder, "model.safetensors")
    jaxckpt.save(model, weights, mapping=table(config), dtype=jnp.bfloat16)
    for file in (file for pattern in SIDE_FILES for file in side_files.glob(pattern)):
        shutil.copyfile(file, Path(folder, file.name))


@nnx.jit
def next_token(model: Llama, tokens: jax.Array, length: int) -> jax.Array:
    return model(tokens)[length - 1].argmax()


def generate(model: Llama, tokenizer: Tokenizer, question: str, end: int, room: int = 32) -> str:
    """Decode greedily. For brevity there is no cache, so each step runs on the whole text."""
    tokens = tokenizer.encode(CHAT.format(question)).ids
    start = len(tokens)
    while len(tokens) < room and tokens[-1] != end:
        padded = jnp.array(tokens + [0] * (room - len(tokens)))
        tokens.append(int(next_token(model, padded, len(tokens))))
    return tokenizer.decode(tokens[start:])


@nnx.jit
def train(model: Llama, optimizer: nnx.Optimizer[Llama], tokens: jax.Array) -> Any:
    def loss_of(model: Llama) -> Any:
        logits = model(tokens[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Llama on the hub")
    parser.add_argument("--output", type=Path, help="by default a temporary folder")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    side_files = Path(snapshot_download(arguments.model, allow_patterns=SIDE_FILES))
    config = json.loads((side_files / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(side_files / "tokenizer.json"))

    model = load(f"hf://{arguments.model}", config)
    qkv: Any = model.blocks.qkv[...]
    print(f"blocks/qkv is {qkv.dtype}{list(qkv.shape)}, as {qkv.sharding.spec}.")
    print(generate(model, tokenizer, "What is the capital of France?", config["eos_token_id"]))

    text = CHAT.format("What is jaxckpt?") + "A checkpoint toolkit for JAX.<|im_end|>"
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    tokens = jnp.array(tokenizer.encode(text).ids)
    for step in range(3):
        print(f"step {step}: loss {train(model, optimizer, tokens):.3f}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        export(model, config, side_files, folder)
        print(f"{folder} holds {', '.join(sorted(file.name for file in folder.iterdir()))}.")


if __name__ == "__main__":
    main()
