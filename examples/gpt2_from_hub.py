"""Take GPT-2 from Hugging Face onto a mesh, ask it for a word, and export it again.

    python examples/gpt2_from_hub.py [--model ORG/NAME] [--output FOLDER]

The model is a plain dict with numbered blocks, and one table says how it is made of PyTorch's
tensors. The first run downloads 548 MB. With no accelerator, the mesh is made of four CPU devices.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tokenizers import Tokenizer

import jaxckpt
from jaxckpt import From

Tree = dict[str, Any]

MODEL = "openai-community/gpt2"
SIDE_FILES = ["config.json", "tokenizer.json"]


def table(config: Tree) -> dict[str, str | From]:
    """Return, for each of our arrays, how it is made of the tensors that transformers has."""
    heads = config["n_head"]
    thirds = (heads, heads, heads)
    return {
        "tokens": "wte.weight",
        "positions": "wpe.weight",
        "blocks/{i}/attention_norm/w": "h.{i}.ln_1.weight",
        "blocks/{i}/attention_norm/b": "h.{i}.ln_1.bias",
        "blocks/{i}/{q,k,v}/w": From("h.{i}.attn.c_attn.weight", "d (h k) -> d h k", h=thirds),
        "blocks/{i}/{q,k,v}/b": From("h.{i}.attn.c_attn.bias", "(h k) -> h k", h=thirds),
        "blocks/{i}/out/w": From("h.{i}.attn.c_proj.weight", "(h k) d -> h k d", h=heads),
        "blocks/{i}/out/b": "h.{i}.attn.c_proj.bias",
        "blocks/{i}/mlp_norm/w": "h.{i}.ln_2.weight",
        "blocks/{i}/mlp_norm/b": "h.{i}.ln_2.bias",
        "blocks/{i}/up/w": "h.{i}.mlp.c_fc.weight",
        "blocks/{i}/up/b": "h.{i}.mlp.c_fc.bias",
        "blocks/{i}/down/w": "h.{i}.mlp.c_proj.weight",
        "blocks/{i}/down/b": "h.{i}.mlp.c_proj.bias",
        "norm/w": "ln_f.weight",
        "norm/b": "ln_f.bias",
    }


def load(weights: str, config: Tree) -> Tree:
    """Return the parameters, with each array's last axis spread over the devices."""
    mesh = Mesh(jax.devices(), "model")

    def sharding(_: str, array: jax.ShapeDtypeStruct) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*[None] * (array.ndim - 1), "model"))

    # The file also holds a causal mask for each block, which no entry names. It is never read.
    return jaxckpt.restore(weights, mapping=table(config), select="!h/*/attn/bias", to=sharding)


@jax.jit
def logits(params: Any, tokens: jax.Array) -> Any:
    def norm(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer["w"] + layer["b"]

    def dense(layer: dict[str, jax.Array], x: jax.Array, axes: int = 1) -> jax.Array:
        return jnp.tensordot(x, layer["w"], axes) + layer["b"]

    x = params["tokens"][tokens] + params["positions"][: len(tokens)]
    for number in range(len(params["blocks"])):
        block = params["blocks"][number]
        y = norm(block["attention_norm"], x)
        y = jax.nn.dot_product_attention(*(dense(block[n], y) for n in "qkv"), is_causal=True)
        x += dense(block["out"], y, axes=2)
        x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["mlp_norm"], x))))
    return norm(params["norm"], x) @ params["tokens"].T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the hub")
    parser.add_argument("--output", type=Path, help="by default a temporary folder")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    side_files = Path(snapshot_download(arguments.model, allow_patterns=SIDE_FILES))
    config = json.loads((side_files / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(side_files / "tokenizer.json"))

    params = load(f"hf://{arguments.model}", config)
    query = params["blocks"][0]["q"]["w"]
    print(f"blocks/0/q/w is {query.dtype}{list(query.shape)}, as {query.sharding.spec}.")
    text = "One, two, three, four,"
    best = logits(params, jnp.array(tokenizer.encode(text).ids))[-1].argmax()
    print(text + tokenizer.decode([int(best)]))

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        jaxckpt.save(params, folder / "model.safetensors", mapping=table(config))
        for name in SIDE_FILES:
            shutil.copyfile(side_files / name, folder / name)
        print(f"{folder} holds {', '.join(sorted(file.name for file in folder.iterdir()))}.")


if __name__ == "__main__":
    main()
