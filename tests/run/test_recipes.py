"""The manual's recipes work on more than the small run of their page."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxckpt


def test_averaging_passes_over_keys_and_integers(repository, tmp_path, monkeypatch):
    dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(5))
    with jaxckpt.Run(tmp_path / "run") as run:
        for step in (10, 20, 30):
            params = {
                "w": np.full(2, step, jnp.bfloat16),
                "exact": np.array([1 + 2.0**-40]),
                "seen": np.array(2**24 + step + 1),
                "dense": {"bias": np.array([step / 10 - 0.5], "f4")},
                "dropout": dropout,
                "name": f"step {step}",
            }
            run.save(step, {"model": params})
    blocks = re.findall(r"```python\n(.*?)```", (repository / "docs/recipes.md").read_text(), re.S)
    variables = {"jax": jax, "jnp": jnp, "np": np, "jaxckpt": jaxckpt, "run": run}
    monkeypatch.chdir(tmp_path)
    exec(next(block for block in blocks if "def average" in block), variables)
    averaged = jaxckpt.restore("soup")
    assert (averaged["w"].dtype, averaged["w"].tolist()) == (jnp.bfloat16, [20, 20])
    assert averaged["exact"] == 1 + 2.0**-40
    assert (averaged["seen"], averaged["name"]) == (2**24 + 31, "step 30")
    assert not jaxckpt.diff(averaged["dropout"], dropout)
