"""GPT-2 with its vocabulary padded to a length that four devices can share, and back again."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import load_file

import jaxckpt
from tests.devices.meshes import assert_shards, make_mesh
from tests.mapping.tables import assert_same

pytestmark = [pytest.mark.download, pytest.mark.old_libraries]

TOKENS = [464, 3139, 286, 4881, 318, 6342, 13]  # "The capital of France is Paris."
IN_TRANSFORMERS = f"""
import sys, numpy, torch, transformers
original, export, output = sys.argv[1:]
found = {{}}
for name, folder in ("original", original), ("export", export):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert name == "original" or not any(report.values()), report
    found[name] = model(torch.tensor([{TOKENS}])).logits[0].detach().numpy()
numpy.savez(output, **found)
"""


def test_gpt2_is_padded_into_four_shards_and_exported_cut_back(repository, tmp_path):
    example = runpy.run_path(str(repository / "examples/gpt2_from_hub.py"))
    weights = Path(hf_hub_download(example["MODEL"], "model.safetensors"))
    config = Path(hf_hub_download(example["MODEL"], "config.json"))
    table = example["table"](json.loads(config.read_text()))
    options = {"mapping": table, "select": "!h/*/attn/bias"}
    mesh = make_mesh(model=4)
    rows = NamedSharding(mesh, P("model"))

    like = jax.eval_shape(lambda: jaxckpt.restore(weights, **options))
    like["tokens"] = jax.ShapeDtypeStruct((50_304, 768), jnp.float32, sharding=rows)
    to = {name: None if name == "tokens" else NamedSharding(mesh, P()) for name in like}
    params = jaxckpt.restore(
        f"hf://{example['MODEL']}", like, allow_resize="tokens", to=to, **options
    )
    with safe_open(weights, "numpy") as file:
        assert_shards(
            params["tokens"], np.pad(file.get_tensor("wte.weight"), ((0, 47), (0, 0))), rows
        )
    padded = np.asarray(example["logits"](params, jnp.array(TOKENS)))

    export = tmp_path / "export"
    cut = params | {"tokens": params["tokens"][:50_257]}
    jaxckpt.save(cut, export / "model.safetensors", mapping=table)
    shutil.copyfile(config, export / "config.json")
    folders = weights.parent, export, tmp_path / "found.npz"
    command = [os.environ["JAXCKPT_TORCH_PYTHON"], "-c", IN_TRANSFORMERS, *folders]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    found = dict(np.load(folders[-1]))

    # PyTorch's own float32 is imprecise at the first token, whose activations are very large.
    in_export = np.abs(found["export"] - found["original"])[1:].max()
    in_padded = np.abs(padded[:, :50_257] - found["original"])[1:].max()
    print(
        f"From transformers' logits: the export {in_export:.1e}, the padded model {in_padded:.1e}"
    )
    assert in_export < 1e-3 and in_padded < 1e-3 and not padded[:, 50_257:].any()
    exported, original = load_file(export / "model.safetensors"), load_file(weights)
    assert_same(exported, {k: v for k, v in original.items() if not k.endswith(".attn.bias")})
