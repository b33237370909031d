"""Take GPT-2 from Hugging Face onto a mesh, give it a new head, and export it as safetensors.

    python examples/gpt2_from_hub.py [--model FOLDER] [--output FILE.safetensors]

The first run downloads 548 MB. With no accelerator, the mesh is made of four CPU devices.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open

import jaxckpt

CLASSES = 10
OUR_NAMES = {
    "wte.weight": "tokens", "wpe.weight": "positions", "h": "blocks", "ln_f": "norm",
    "ln_1": "attention_norm", "attn.c_attn": "qkv", "attn.c_proj": "attention_out",
    "ln_2": "mlp_norm", "mlp.c_fc": "mlp_in", "mlp.c_proj": "mlp_out", "weight": "w",
    "attn.bias": "mask", "bias": "b",
}  # fmt: skip


def our_path(name):
    """Turn `h.0.attn.c_attn.weight` into `blocks/0/qkv/w`."""
    parts = "|".join(map(re.escape, OUR_NAMES))
    return re.sub(rf"\b({parts})\b", lambda part: OUR_NAMES[part[0]], name).replace(".", "/")


def template(config, mesh):
    """Return the classifier's parameters. Only the new head has values, and takes any memory."""
    width = config["n_embd"]

    def array(*shape):
        columns = PartitionSpec(None, "model") if len(shape) == 2 else PartitionSpec()
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, columns))

    def dense(inputs, outputs):
        return {"w": array(inputs, outputs), "b": array(outputs)}

    def norm():
        return {"w": array(width), "b": array(width)}

    def block():
        return {
            "attention_norm": norm(),
            "qkv": dense(width, 3 * width),
            "attention_out": dense(width, width),
            "mlp_norm": norm(),
            "mlp_in": dense(width, 4 * width),
            "mlp_out": dense(4 * width, width),
        }

    head = 0.02 * jax.random.normal(jax.random.key(0), (width, CLASSES), jnp.bfloat16)
    return {
        "tokens": array(config["vocab_size"], width),
        "positions": array(config["n_positions"], width),
        "blocks": [block() for _ in range(config["n_layer"])],
        "norm": norm(),
        "head": jax.device_put(head, NamedSharding(mesh, PartitionSpec())),
    }


def check_with_the_real_library(folder, output, params):
    with safe_open(folder / "model.safetensors", "np") as old, safe_open(output, "np") as new:
        names = {our_path(name).replace("/", "."): name for name in old.keys()}  # noqa: SIM118
        assert set(new.keys()) == {name for name in names if "mask" not in name} | {"head"}
        for name in new.keys():  # noqa: SIM118 (it is no dict)
            wanted = params["head"] if name == "head" else old.get_tensor(names[name])
            assert np.array_equal(new.get_tensor(name), wanted.astype(jnp.bfloat16)), name
        print(f"safetensors reads {len(new.keys())} arrays from {output}, with the right values.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help="a folder that is downloaded already")
    parser.add_argument("--output", type=Path, help="by default a temporary file")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    files = ["config.json", "model.safetensors"]
    folder = arguments.model or Path(
        snapshot_download("openai-community/gpt2", allow_patterns=files)
    )

    mesh = Mesh(jax.devices(), ("model",))
    like = template(json.loads((folder / "config.json").read_text()), mesh)
    # The file's causal masks are never read, and the head keeps the template's values.
    params = jaxckpt.restore(
        folder, like, rename=our_path, select=["!blocks/*/mask", "!head"], dtype=jnp.bfloat16
    )
    qkv = params["blocks"][0]["qkv"]["w"]
    print(f"blocks/0/qkv/w is {qkv.dtype}{list(qkv.shape)}, as {qkv.sharding.spec} on {mesh.size}.")

    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch) / "classifier.safetensors"
        jaxckpt.save(params, output, format="safetensors")
        check_with_the_real_library(folder, output, params)


if __name__ == "__main__":
    main()
