"""A table that loads a model with tied weights writes the same names back."""

import jax.numpy as jnp
import pytest
import safetensors.numpy
from flax import nnx

import jaxckpt


class Tied(nnx.Module):
    def __init__(self, value):
        self.embed = self.head = nnx.Param(jnp.full(2, value))
        self.bias = nnx.Param(jnp.full(1, value))


@pytest.mark.parametrize(
    ("table", "names"),
    [
        ({"embed": "wte"}, {"wte", "bias"}),
        ({"head": "wte"}, {"wte", "bias"}),
        ({"embed": "wte", "head": "lm_head"}, {"wte", "lm_head", "bias"}),
    ],
)
def test_a_shared_variable_is_written_under_the_tables_names_alone(tmp_path, table, names):
    jaxckpt.save(Tied(3.0), path := tmp_path / "a.safetensors", mapping=table)
    assert safetensors.numpy.load_file(path).keys() == names
    model = jaxckpt.restore(path, Tied(0.0), mapping=table)
    assert model.embed is model.head and model.head[...].tolist() == [3, 3]
