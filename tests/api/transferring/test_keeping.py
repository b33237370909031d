"""A kept plan compiles nothing, holds no array, and never gives a stale result."""

import dataclasses
import gc
import importlib
import warnings
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxckpt import CheckpointWarning, From, MismatchError, UnsupportedError, transfer
from tests.api.transferring.comparing import mesh_of, on
from tests.devices.meshes import counting_compilations
from tests.trees import assert_identical

calls = importlib.import_module("jaxckpt.api.transfer")


@pytest.fixture
def plannings():
    calls._plans.clear()
    with mock.patch.object(calls, "plan_transfer", wraps=calls.plan_transfer) as spy:
        yield spy


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array
    heads: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("has_template", [False, True])
def test_a_training_loop_plans_and_compiles_once(plannings, has_template):
    def call(step):
        tree = {"old": jax.device_put(np.full((4, 2), step, "f4"), on(mesh_of([0, 1]), "x"))}
        tree |= {"step": step, "loss": step / 2, "key": jax.random.key(step)}
        like = {"w": jax.ShapeDtypeStruct((2, 4), "bfloat16"), "step": 1, "loss": 0.0}
        like["key"] = jax.random.key(0)
        return transfer(
            tree,
            like if has_template else None,
            rename=lambda path: path.replace("old", "new"),
            mapping={"w": From("new", "a b -> b a", via=(lambda x: x + 1, lambda x: x - 1))},
            dtype=jnp.bfloat16,
            to=lambda _, leaf: on(mesh_of([2, 3]), *["x"][: leaf.ndim]),
        )

    call(1)
    with counting_compilations() as compiled:
        results = [call(step) for step in (2, 3)]
    assert (plannings.call_count, compiled) == (1, [])
    for step, got in zip((2, 3), results, strict=True):
        assert (got["step"], got["loss"]) == (step, step / 2)
        np.testing.assert_array_equal(got["w"], np.full((2, 4), step + 1))


def test_a_new_plan_for_the_same_work_compiles_nothing(plannings):
    weights = jnp.ones(3)
    transfer({"w": weights, "name": "a"}, dtype="float16")
    with counting_compilations() as compiled:
        assert transfer({"w": weights, "name": "b"}, dtype="float16")["name"] == "b"
    assert (plannings.call_count, compiled) == (2, [])


def test_no_array_is_kept_alive_and_few_plans_are(plannings):
    scale = jnp.asarray(2.0)
    tree = {"layer": Layer(jnp.ones(2), 1), "v": nnx.Param(jnp.ones(2)), "n": np.ones(2, "f4")}
    tree["m"] = jnp.ones(2)
    like = jax.tree.map(lambda leaf: leaf + 1, tree) | {"kept": jnp.ones(2), "m": jnp.ones(3)}
    table = {"m": From("m", via=(lambda x, scale=scale: x * scale, abs))}
    results = [transfer(tree, mapping=table)]
    results.append(transfer(tree, like, mapping=table, allow_missing="kept", allow_resize="m"))
    references = [weakref.ref(leaf) for leaf in jax.tree.leaves([tree, like, results, scale])]
    del tree, like, results, table, scale
    plannings.reset_mock()
    gc.collect()
    assert len(calls._plans) == 2
    assert [reference() for reference in references] == [None] * len(references)

    for number in range(2 * calls.KEPT_PLANS):
        transfer({"name": str(number)})
    assert len(calls._plans) == calls.KEPT_PLANS


def test_arguments_that_are_changed_in_place_count():
    tree = {"a": jnp.array([[1, 2], [3, 4]]), "b": jnp.zeros((2, 2), int)}
    entry = From("a", "i j -> i j")
    table = {"w": entry}
    select = ["w"]
    to = {"w": jax.devices()[1], "b": None}

    def call():
        return transfer(tree, mapping=table, select=select, to=to)

    assert call()["w"].tolist() == [[1, 2], [3, 4]]
    entry.axes = "i j -> j i"
    assert call()["w"].tolist() == [[1, 3], [2, 4]]
    entry.flip = "i"
    assert call()["w"].tolist() == [[3, 1], [4, 2]]
    select.append("b")
    assert call().keys() == {"w", "b"}
    to["w"] = jax.devices()[2]
    assert call()["w"].devices() == {jax.devices()[2]}
    table["w"] = "b"
    select.pop()
    assert call()["w"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("kind", [float, np.float32, jnp.float32, np.atleast_1d])
def test_functions_that_answer_otherwise_count(kind):
    now = {}
    options = {
        "rename": lambda _: now["name"],
        "mapping": {"w": From("a", via=(lambda x: x * now["scale"], abs))},
        "to": lambda _path, _leaf: now["device"],
    }
    tree = {"old": jnp.ones(2)}
    now |= {"name": "a", "scale": kind(2.0), "device": jax.devices()[1]}
    assert transfer(tree, **options)["w"].tolist() == [2, 2]
    now["scale"] = kind(2 + 2**-22)
    assert transfer(tree, **options)["w"].tolist() == [2 + 2**-22] * 2
    now["device"] = jax.devices()[2]
    assert transfer(tree, **options)["w"].devices() == {jax.devices()[2]}
    now["name"] = "b"
    with pytest.raises(MismatchError, match="matches nothing"):
        transfer(tree, **options)


def test_a_change_in_via_counts_even_if_float32_or_a_jaxpr_would_hide_it():
    def through(via, leaf):
        return transfer({"w": leaf}, mapping={"w": From("w", via=(via, via))})["w"].tolist()

    for offset in (10**9, 10**9 + 30):
        assert through(lambda x, offset=offset: x + offset, jnp.array([1])) == [offset + 1]
    for scale in (2, 3):

        def scaled(x, scale=scale):
            return jax.pure_callback(lambda values: values * scale, x, x)

        assert through(scaled, jnp.ones(2)) == [scale, scale]


def test_a_kept_leaf_of_the_template_shares_no_buffer_with_the_tree():
    tree = {"a": jnp.arange(4.0), "b": jnp.ones(4), "key": jax.random.key(1)}
    result = transfer(tree, jax.device_put(tree, jax.devices()[0]), select="a")
    jax.jit(lambda tree: tree, donate_argnums=0)(tree)
    assert_identical(result, {"a": jnp.arange(4.0), "b": jnp.ones(4), "key": jax.random.key(1)})


def test_leaves_keys_and_static_data_that_only_look_equal_count():
    weights = jnp.ones(2)
    for value in 1, True, 1.0, 0.0, -0.0, "1", b"1", 1 << 70:
        tree = {"value": value, "layer": Layer(weights, value), "keyed": {value: weights}}
        got = transfer(tree)
        assert_identical(got, tree)
        assert repr(got["layer"].heads) == repr(value)


def test_a_value_that_once_equalled_the_templates_still_comes_from_the_tree():
    for saved, own in (1, 1), (1, 2), (3, 2), (True, True), (True, False):
        like = {"value": own, "kept": own, "count": jnp.int32(0)}
        for count in 5, jnp.int32(5):
            got = transfer({"value": saved, "count": count}, like, allow_missing="kept")
            assert_identical([got["value"], got["kept"]], [saved, own])


def test_no_two_results_share_a_value_that_can_change():
    tree = {"bytes": bytearray(b"a")}
    for like in None, tree:
        transfer(tree, like)["bytes"].clear()
        assert transfer(tree, like) == {"bytes": b"a"}


def test_the_templates_static_data_counts_and_is_warned_of_each_time():
    tree = Layer(jnp.ones(2), 1)
    assert transfer(tree, Layer(jnp.zeros(2), 1)).heads == 1
    for _ in range(2):
        with pytest.warns(CheckpointWarning, match="heads is 1"):
            assert transfer(tree, Layer(jnp.zeros(2), 2)).heads == 2


def test_ties_places_and_deletions_count():
    first = jnp.ones(2)
    second = jnp.zeros(2)
    got = transfer([first, first])
    assert got[0] is got[1]
    assert transfer([first, second])[1].tolist() == [0, 0]
    assert transfer([first, jax.device_put(second, jax.devices()[0])])[1].committed
    second.delete()
    with pytest.raises(UnsupportedError, match="1 cannot be stored: it has been deleted"):
        transfer([first, second])


def test_a_tie_of_the_template_follows_the_values_that_a_table_builds():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = self.head = nnx.Param(jnp.zeros((2, 2)))

    table = {name: From(name, "a b -> b a") for name in ("embed", "head")}
    w = jnp.arange(4.0).reshape(2, 2)
    for shift in (0, 1, 0):
        model = transfer({"embed": w, "head": w + shift}, Tied(), mapping=table)
        assert (model.embed is model.head) == (shift == 0)
        assert_identical([model.embed[...], model.head[...]], [w.T, w.T + shift])
    model = transfer({"embed": w}, Tied(), mapping={"embed": table["embed"]})
    assert model.embed is model.head
    assert_identical(model.head[...], w.T)


def test_the_settings_of_jax_count():
    tree = {"n": np.arange(2), "w": jnp.ones(2)}
    device = jax.devices()[1]
    assert transfer(tree, to=device)["n"].dtype == np.int32
    with jax.enable_x64(True):
        assert transfer(tree, to=device)["n"].dtype == np.int64
    assert transfer(tree)["w"].devices() == {jax.devices()[0]}
    with jax.default_device(device):
        assert transfer(tree)["w"].devices() == {device}


def test_strict_settings_of_jax_are_no_obstacle():
    tree = {"w": jnp.array([np.nan, 1.0, 2.0, 5.0])}
    with (
        warnings.catch_warnings(action="error"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
        jax.disable_jit(True),
    ):
        got = transfer(tree, dtype="float16", to=on(mesh_of([1, 2]), "x"))
    assert_identical(np.asarray(got["w"]), np.array([np.nan, 1, 2, 5], "float16"))
