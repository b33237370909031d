"""The examples' real models, against `transformers` on PyTorch."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxckpt
from tests.mapping.tables import assert_same

pytestmark = [pytest.mark.download, pytest.mark.old_libraries]

IN_TRANSFORMERS = """
import sys, numpy, torch, transformers
original, export, output = sys.argv[1:]
text = "The quick brown fox jumps over the lazy dog, and then it reads 1,024 checkpoints."
found = {"tokens": transformers.AutoTokenizer.from_pretrained(export)(text).input_ids}
for name, folder in ("original", original), ("export", export):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert name == "original" or not any(report.values()), report
    tokens = torch.tensor([found["tokens"]])
    found[name] = model(tokens).logits[0].detach().numpy()
    found[f"{name} in float64"] = model.double()(tokens).logits[0].detach().numpy()
numpy.savez(output, **found)
"""


class Example:
    """An example that has run, with the logits that transformers gives before and after."""

    def __init__(self, script, folder):
        self.export, self.names = folder / "export", runpy.run_path(str(script))
        command = [sys.executable, script, "--output", self.export]
        self.printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        self.config = json.loads((self.export / "config.json").read_text())
        self.original = Path(hf_hub_download(self.names["MODEL"], "model.safetensors"))
        folders = self.original.parent, self.export, folder / "found.npz"
        command = [os.environ["JAXCKPT_TORCH_PYTHON"], "-c", IN_TRANSFORMERS, *folders]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        self.found = dict(np.load(folders[-1]))

    def assert_logits(self, name, logits):
        tokens = jnp.array(self.found["tokens"])
        # The first token's activations are so large that on some CPUs PyTorch's own float32 is
        # over 1e-3 from its float64 there. So that token is compared in float64 alone.
        narrow = np.abs(logits(tokens) - self.found[name])[1:].max()
        with jax.enable_x64(True):
            in_float64 = jax.tree.map(lambda leaf: leaf.astype(jnp.float64), logits)
            wide = np.abs(in_float64(tokens) - self.found[f"{name} in float64"]).max()
        print(f"{self.names['MODEL']}, {name}: {narrow:.1e} in float32, {wide:.1e} in float64")
        assert narrow < 1e-3 and wide < 1e-3


def test_a_llama_talks_learns_and_goes_back_to_transformers(repository, tmp_path):
    llama = Example(repository / "examples/llama_from_hub.py", tmp_path)
    assert "float32[30, 576, 15, 64], as P(None, 'model')" in llama.printed
    assert "Paris" in llama.printed
    losses = [float(line.split()[-1]) for line in llama.printed.splitlines() if "loss" in line]
    assert losses[2] < losses[1] < losses[0]
    assert np.abs(llama.found["export"] - llama.found["original"]).max() > 0.1
    llama.assert_logits("export", llama.names["load"](llama.export, llama.config))
    model = llama.names["load"](llama.original, llama.config)
    llama.assert_logits("original", model)
    assert model.head is model.embed
    llama.names["export"](model, llama.config, llama.export, tmp_path / "untrained")
    assert_same(load_file(tmp_path / "untrained/model.safetensors"), load_file(llama.original))


def test_gpt2_predicts_and_goes_back_to_transformers(repository, tmp_path):
    gpt2 = Example(repository / "examples/gpt2_from_hub.py", tmp_path)
    assert "float32[768, 12, 64], as P(None, None, 'model')" in gpt2.printed
    assert "four, five" in gpt2.printed
    params = gpt2.names["load"](gpt2.original, gpt2.config)
    for name in ("original", "export"):
        gpt2.assert_logits(name, jax.tree_util.Partial(gpt2.names["logits"], params))
    # Without the example's `select`, the masks that no entry names come back too.
    table, path = gpt2.names["table"](gpt2.config), tmp_path / "whole.safetensors"
    jaxckpt.save(jaxckpt.restore(gpt2.original, mapping=table), path, mapping=table)
    assert_same(load_file(path), load_file(gpt2.original))
