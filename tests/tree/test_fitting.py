"""`like`, `at`, `rename`, `select` and `dtype`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import MismatchError, convert, restore, save
from tests.trees import assert_identical


def model(layers=2, classes=10, fill=1.0):
    def full(*shape, offset=0):
        return jnp.asarray(np.full(shape, fill + offset, "f4"))

    body = [{"w": full(4, 4, offset=i), "b": full(4, offset=-i)} for i in range(layers)]
    return {"layers": body, "head": {"w": full(4, classes), "b": full(classes)}}


@pytest.fixture
def saved(tmp_path):
    jaxckpt.save({"params": model(), "step": jnp.int32(7), "name": "run"}, tmp_path)
    return tmp_path


def test_more_layers_than_the_model_has_is_an_error_that_lists_them(tmp_path):
    jaxckpt.save(model(16), tmp_path)
    with pytest.raises(MismatchError) as caught:
        restore(tmp_path, model(12))
    assert all(f"layers/{i}/{leaf} " in str(caught.value) for i in range(12, 16) for leaf in "wb")
    assert "layers/11" not in str(caught.value)


def test_fewer_layers_than_the_model_has_is_an_error(saved):
    with pytest.raises(MismatchError, match=r"layers/2/w +not saved"):
        restore(saved, model(3), at="params")


def test_another_head_is_an_error_whose_cure_works(saved):
    with pytest.raises(MismatchError) as caught:
        restore(saved, model(classes=20), at="params")
    assert "saved float32[4,10], wanted float32[4,20]" in str(caught.value)
    assert 'select="!head/**"' in str(caught.value)
    assert len(str(caught.value)) < 500
    template = model(classes=20, fill=9)
    restored = restore(saved, template, at="params", select="!head/**")
    assert_identical(restored, {"layers": model()["layers"], "head": template["head"]})


def test_weights_by_pattern_renamed_as_bfloat16_take_one_call(saved):
    restored = restore(
        saved, at="params", rename={"layers": "body"}, select="body/*/w", dtype=jnp.bfloat16
    )
    expected = [{"w": layer["w"].astype(jnp.bfloat16)} for layer in model()["layers"]]
    assert_identical(restored, {"body": expected})


def test_dtype_casts_only_floating_leaves(saved):
    restored = restore(saved, dtype="float16")
    assert restored["params"]["head"]["w"].dtype == "f2"
    assert (restored["step"].dtype, restored["name"]) == (np.dtype("i4"), "run")


def test_dtype_must_match_unless_it_follows_the_template(saved):
    template = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model(fill=0))
    with pytest.raises(MismatchError, match='dtype="like"'):
        restore(saved, template, at="params")
    expected = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model())
    assert_identical(restore(saved, template, at="params", dtype="like"), expected)


def test_rename_swaps(saved):
    restored = restore(saved, at="params", rename={"layers/0": "layers/1", "layers/1": "layers/0"})
    assert_identical(restored["layers"], model()["layers"][::-1])


def test_rename_takes_a_function_of_the_path(saved):
    restored = restore(saved, at="params/layers", rename=lambda path: path.replace("w", "kernel"))
    assert_identical(restored[1]["kernel"], model()["layers"][1]["w"])


def test_keys_with_slashes_are_escaped_or_given_as_tuples(tmp_path):
    jaxckpt.save({"mlp/linear": {"w": 1}, "mlp": {"linear": {"w": 2}}}, tmp_path)
    assert restore(tmp_path, at=r"mlp\/linear/w") == restore(tmp_path, at=("mlp/linear", "w")) == 1
    assert restore(tmp_path, at="mlp/linear/w") == 2
    assert restore(tmp_path, select=("mlp/linear",)) == {"mlp/linear": {"w": 1}}


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("a", {"a": {"x": 1, "y": {"x": 2}}}),
        ("**/x", {"a": {"x": 1, "y": {"x": 2}}, "b": {"x": 3}}),
        ("*/x", {"a": {"x": 1}, "b": {"x": 3}}),
        ("b/x*", {"b": {"x": 3, "xz": 4}}),
        ("!a", {"b": {"x": 3, "xz": 4}}),
        (["a", "b/xz", "!a/y"], {"a": {"x": 1}, "b": {"xz": 4}}),
    ],
)
def test_patterns(select, expected, tmp_path):
    jaxckpt.save({"a": {"x": 1, "y": {"x": 2}}, "b": {"x": 3, "xz": 4}}, tmp_path)
    assert restore(tmp_path, select=select) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": "parms"}, "nothing at 'parms'.*params, step, name"),
        ({"at": "step/x"}, "is a leaf"),
        ({"select": "params/hed"}, "matches nothing.*params/head"),
        ({"select": ["params", "!tpyo"]}, "tpyo"),
        ({"select": []}, "empty"),
        ({"rename": {"nope": "x"}}, "nope"),
        ({"rename": {"step": "name"}}, "name"),
        ({"dtype": "int8"}, "floating"),
        ({"dtype": "like"}, "needs a template"),
        ({"at": "params", "like": jax.eval_shape(model), "select": "head"}, "has no value"),
    ],
)
def test_mistakes_are_named(arguments, message, saved):
    with pytest.raises(MismatchError, match=message):
        restore(saved, **arguments)


def test_python_scalar_and_0d_array_accept_each_other(tmp_path):
    jaxckpt.save({"a": jnp.int32(7), "b": 8}, tmp_path)
    assert_identical(restore(tmp_path, {"a": 0, "b": jnp.int32(0)}), {"a": 7, "b": jnp.int32(8)})


def test_float64_warns_once_on_its_way_to_a_device(tmp_path):
    jaxckpt.save([np.array([0.1]), np.array([0.2])], tmp_path)
    with pytest.warns(UserWarning, match="x64") as caught:
        restored = restore(tmp_path, to="cpu")
    assert [warning.filename for warning in caught] == [__file__]
    assert_identical(restored[0], jnp.array([0.1]))
    with jax.enable_x64(True):
        assert restore(tmp_path, to="cpu")[0][0] == np.float64(0.1)


def test_integer_that_does_not_fit_a_device_is_an_error(tmp_path):
    jaxckpt.save({"fits": np.array([5]), "tokens": np.array([2**40 + 1])}, tmp_path)
    with pytest.raises(MismatchError, match=r"tokens.*jax_enable_x64"):
        restore(tmp_path, to="cpu")
    assert_identical(restore(tmp_path, to="cpu", at="fits"), jnp.array([5]))


def test_keys_of_another_type_do_not_match_and_the_error_says_why(tmp_path):
    jaxckpt.save({0: 1}, tmp_path)
    with pytest.raises(MismatchError, match="keys of two types"):
        restore(tmp_path, {"0": 0})


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", 1e5),
        ("float8_e4m3fn", -1e3),
        ("float8_e5m2", 1e6),
        ("float4_e2m1fn", 100),
        ("bfloat16", np.finfo("f4").min),
    ],
)
def test_a_cast_that_overflows_is_refused_by_its_leaf(tmp_path, dtype, value):
    state = {"big": jnp.array([1, np.nan, value], "f4"), "small": jnp.array([1, np.nan], "f4")}
    save(state, tmp_path / "a")
    like = {name: array.astype(dtype) for name, array in state.items()}
    for call in (
        lambda: restore(tmp_path / "a", dtype=dtype),
        lambda: restore(tmp_path / "a", like, dtype="like"),
        lambda: convert(tmp_path / "a", tmp_path / "b", dtype=dtype),
    ):
        with pytest.raises(MismatchError, match=f"big has .* range of {dtype},") as caught:
            call()
        assert caught.value.leaves == ("big",)


def test_infinities_that_were_saved_are_no_overflow_but_a_python_number_can_be(tmp_path):
    save({"w": jnp.array([np.inf, -np.inf, 65510]), "n": 1e6}, tmp_path)
    assert restore(tmp_path, at="w", dtype="float16").tolist() == [np.inf, -np.inf, 65504]
    with pytest.raises(MismatchError, match="does not fit float16"):
        restore(tmp_path, jnp.zeros((), "f2"), at="n")


@pytest.mark.parametrize("saved", [np.float64(1234), np.array(1234.0), jnp.float32(1234)])
def test_a_leaf_that_returns_as_a_python_number_is_not_rounded(tmp_path, saved):
    save({"seen": saved}, tmp_path)
    assert_identical(restore(tmp_path, {"seen": 0.0}, dtype="bfloat16"), {"seen": 1234.0})


def test_a_class_in_the_template_takes_a_saved_class_and_no_other_value(tmp_path):
    save({"n": 5}, tmp_path)
    with pytest.raises(MismatchError, match="saved int, wanted type"):
        restore(tmp_path, {"n": int})
