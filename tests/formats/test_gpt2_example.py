import subprocess
import sys

import jax.numpy as jnp
import pytest
from safetensors import safe_open


@pytest.mark.download
def test_gpt2_goes_from_the_hub_onto_a_mesh_and_out_again(repository, tmp_path):
    output = tmp_path / "classifier.safetensors"
    command = [sys.executable, repository / "examples/gpt2_from_hub.py", "--output", output]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "(None, 'model') on 4" in printed
    with safe_open(output, "np") as file:
        assert len(file.keys()) == 12 * 12 + 5
        head = file.get_tensor("head")
    assert (head.shape, head.dtype) == ((768, 10), jnp.bfloat16)
