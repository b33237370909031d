"""A constructor may restore, even while `jit` or `eval_shape` traces it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from tests.devices.meshes import make_mesh


@pytest.fixture
def path(tmp_path):
    jaxckpt.save({"w": jnp.arange(4.0), "key": jax.random.key(3), "weak": jnp.asarray(2)}, tmp_path)
    return tmp_path


@pytest.mark.parametrize("trace", [jax.eval_shape, lambda f: jax.jit(f)()])
@pytest.mark.parametrize("to", [None, "numpy", "cpu", "mesh"])
@pytest.mark.parametrize("has_template", [False, True])
def test_a_restore_in_a_trace_gives_real_arrays(path, trace, to, has_template):
    found = []

    def build():
        like = {"w": jnp.zeros(4), "key": jax.random.key(0), "weak": jnp.zeros((), int)}
        place = make_mesh(x=2) if to == "mesh" else to
        found.append(jaxckpt.restore(path, like if has_template else None, to=place, donate=True))

    trace(build)
    assert found[0]["w"].tolist() == [0, 1, 2, 3] and found[0]["weak"] == 2
    assert jax.random.key_data(found[0]["key"]).tolist() == [0, 3]


def test_a_module_that_loads_in_its_constructor_has_an_abstract_form(path):
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jaxckpt.restore(path, at="w"))

    assert nnx.eval_shape(Model).table.shape == (4,)
    np.testing.assert_array_equal(nnx.jit(Model)().table[...], [0, 1, 2, 3])


def test_the_warning_counts_a_shared_replica_once(tmp_path, monkeypatch):
    class Model(nnx.Module):
        def __init__(self):
            self.embed = self.head = nnx.Param(jnp.zeros(250))

    monkeypatch.setattr("jaxckpt.devices.placement.LARGE_REPLICA", 1)
    jaxckpt.save({"wte": np.zeros(250, "f4")}, tmp_path)
    table = {"embed": "wte", "head": "wte"}
    with pytest.warns(jaxckpt.CheckpointWarning, match=r"\(1,000 bytes\) in 1 leaf"):
        jaxckpt.restore(tmp_path, nnx.eval_shape(Model), mapping=table, to=make_mesh(x=2))
