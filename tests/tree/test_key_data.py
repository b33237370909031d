"""A PRNG key and its data fit each other's place in a template."""

import flax.serialization
import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import MismatchError, restore, save


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("abstract", [False, True])
def test_stored_data_is_wrapped_as_the_templates_key(tmp_path, generator, abstract):
    keys = jax.random.split(jax.random.key(7, impl=generator), 3)
    (tmp_path / "a").write_bytes(flax.serialization.to_bytes({"k": jax.random.key_data(keys)}))
    like = {"k": jax.random.split(jax.random.key(0, impl=generator), 3)}
    got = restore(tmp_path / "a", jax.eval_shape(lambda: like) if abstract else like)["k"]
    assert got.dtype == keys.dtype and jax.random.bits(got[2]) == jax.random.bits(keys[2])


def test_wrapped_keys_are_sharded_as_the_template(tmp_path):
    keys = jax.random.split(jax.random.key(7), 4)
    save(jax.random.key_data(keys), tmp_path)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    got = restore(tmp_path, jax.device_put(keys[::-1], sharding))
    assert got.sharding == sharding and (got == keys).all()


def test_a_run_that_saves_from_a_callback_resumes(tmp_path):
    state = {"key": jax.random.key(5)}
    with jaxckpt.Run(tmp_path) as run:
        jax.jit(lambda s: jax.debug.callback(lambda s: run.save(0, s), s))(state)
        jax.effects_barrier()
    assert jaxckpt.Run(tmp_path).resume({"key": jax.random.key(0)})[0] == state


def test_data_takes_only_a_key_of_the_default_generator(tmp_path):
    save({"a": jax.random.key(7), "b": jax.random.key(7, impl="rbg")}, tmp_path)
    assert restore(tmp_path, jax.random.PRNGKey(0), at="a").tolist() == [0, 7]
    with pytest.raises(MismatchError, match="saved key<rbg>"):
        restore(tmp_path, np.zeros(4, "u4"), at="b")


@pytest.mark.parametrize("data", [np.zeros(2, "i4"), np.zeros(4, "u4"), np.zeros((1, 2), "u4")])
def test_other_integers_are_no_key(tmp_path, data):
    save(data, tmp_path)
    with pytest.raises(MismatchError, match="wanted key<fry>"):
        restore(tmp_path, jax.random.key(0))
