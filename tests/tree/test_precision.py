"""Only `to` or `dtype` rounds, and no cast turns a number into an infinity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointWarning, MismatchError, restore, save

FINE = [1 + 1e-12, 3.0]


@pytest.fixture
def saved_under_x64(tmp_path):
    with jax.enable_x64(True):
        mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
        x = jax.device_put(jnp.array([1 + 1e-12, 1e300]), jax.NamedSharding(mesh, jax.P("x")))
        save({"x": x, "fine": jnp.array(FINE), "n": jnp.array([2**40])}, tmp_path)
    return tmp_path


def test_a_64_bit_jax_array_stays_on_the_host_while_x64_is_off(saved_under_x64):
    for like in None, jaxckpt.inspect(saved_under_x64).tree:
        got = restore(saved_under_x64, like)
        assert {type(array) for array in got.values()} == {np.ndarray}
        assert got["x"].tolist() == [1 + 1e-12, 1e300] and got["n"].tolist() == [2**40]
    with jax.enable_x64(True):
        assert restore(saved_under_x64)["x"].sharding.spec == jax.P("x")


@pytest.mark.parametrize("like", [jnp.zeros(2), jax.ShapeDtypeStruct((2,), "f4")])
def test_a_float32_template_takes_float64_from_jax_only_with_dtype(saved_under_x64, like):
    with pytest.raises(MismatchError, match='dtype="like"') as caught:
        restore(saved_under_x64, like, at="fine")
    got = restore(saved_under_x64, like, at="fine", **caught.value.arguments)
    assert isinstance(got, jax.Array) and got.tolist() == [1, 3]


@pytest.mark.parametrize("name", ["own", "a.npz", "a.safetensors"])
def test_an_abstract_template_gives_64_bit_numpy_leaves_back_unrounded(tmp_path, name):
    state = {"x": np.array(FINE), "best": np.float64(0.1), "seen": np.array([2**40])}
    save(state, tmp_path / name)
    got = restore(tmp_path / name, jax.eval_shape(lambda: state))
    assert jax.tree.map(type, got) == jax.tree.map(type, state)
    assert (got["x"].tolist(), got["best"], got["seen"].tolist()) == (FINE, 0.1, [2**40])
    with pytest.raises(MismatchError, match="dtype="):
        restore(tmp_path / name, jnp.zeros(2), at="x")


def test_to_rounds_with_a_warning_but_never_to_infinity(saved_under_x64):
    with pytest.warns(CheckpointWarning, match="rounded"):
        assert restore(saved_under_x64, at="fine", to="cpu").tolist() == [1, 3]
    with pytest.warns(CheckpointWarning), pytest.raises(MismatchError, match='to="numpy"'):
        restore(saved_under_x64, at="x", to="cpu")
    assert restore(saved_under_x64, at="x", to="numpy")[1] == 1e300
    with pytest.raises(MismatchError, match="outside the range of float32"):
        jaxckpt.to_device(np.array([1e300]))


@pytest.mark.parametrize("name", ["own", "a.npz", "a.safetensors", "a.msgpack"])
@pytest.mark.parametrize("call", [save, lambda *a, **k: jaxckpt.save_async(*a, **k).result()])
def test_a_save_that_overflows_replaces_nothing(tmp_path, name, call):
    save({"w": np.float32([1, 2])}, tmp_path / name)
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(MismatchError, match="w has values outside the range of float16"):
        call({"w": np.float32([1, 1e6])}, tmp_path / name, dtype="float16")
    assert restore(tmp_path / name)["w"].tolist() == [1, 2]
    assert sorted(tmp_path.rglob("*")) == files


def test_a_template_spares_the_leaf_that_would_overflow(tmp_path):
    lowest = np.finfo("f4").min
    save({"mask": np.float32([0, lowest]), "w": np.float32([1.5])}, tmp_path)
    with pytest.raises(MismatchError, match='its stored dtype, with dtype="like"'):
        restore(tmp_path, dtype="bfloat16")
    like = {"mask": jnp.zeros(2), "w": jnp.zeros(1, "bfloat16")}
    got = restore(tmp_path, like, dtype="like")
    assert got["mask"].tolist() == [0, lowest] and got["w"].dtype == jnp.bfloat16


def test_a_cast_that_turns_most_of_a_leaf_to_zero_warns(tmp_path):
    state = {
        "nu": np.float32([1e-9, -1e-9, 1, 0, 0, 0, 0]),
        "few": np.float32([1e-9, 1, 1]),
        "zeros": np.zeros(3, "f4"),
    }
    save(state, tmp_path / "a")
    for call in (
        lambda: save(state, tmp_path / "b", dtype="float16"),
        lambda: restore(tmp_path / "a", dtype="float16"),
        lambda: jaxckpt.convert(tmp_path / "a", tmp_path / "c.npz", dtype="float16"),
    ):
        with pytest.warns(CheckpointWarning, match="^nu: most values .* bfloat16") as caught:
            call()
        assert len(caught) == 1
    kept = restore(tmp_path / "a", dtype="bfloat16")["nu"]
    np.testing.assert_allclose(np.float32(kept), state["nu"], rtol=1e-2)


def test_a_tree_of_dtypes_is_refused_in_words(tmp_path):
    save({"k": np.ones(1, "f4")}, tmp_path)
    with pytest.raises(MismatchError, match="one floating type for all leaves"):
        restore(tmp_path, dtype={"k": "bfloat16"})


@pytest.mark.parametrize(
    ("value", "dtype"), [(-np.inf, "float8_e4m3fn"), (np.nan, "float4_e2m1fn")]
)
def test_a_dtype_that_lacks_an_infinity_or_a_nan_refuses_it(tmp_path, value, dtype):
    with pytest.raises(MismatchError, match="outside the range"):
        save(np.float32([1, value]), tmp_path, dtype=dtype)


def test_python_numbers_outlast_an_abstract_template(tmp_path):
    save(state := {"started": 1735689650.5, "tokens": 2**40, "step": 7}, tmp_path)
    like = jax.eval_shape(lambda: {"started": 0.0, "tokens": 0, "step": 0})
    got = restore(tmp_path, like)
    assert got == state and isinstance(got["step"], jax.Array)


def test_another_librarys_float64_does_not_pass_over_a_sharding(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array(FINE))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    like = {"w": jax.ShapeDtypeStruct((2,), "f4", sharding=sharding)}
    with pytest.raises(MismatchError) as caught:
        restore(tmp_path / "a.npz", like)
    assert restore(tmp_path / "a.npz", like, **caught.value.arguments)["w"].sharding == sharding
