"""A template that fits another format's checkpoint still fits its copy in our own."""

import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx

import jaxckpt
from jaxckpt import MismatchError, convert, restore
from tests.trees import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*holds more than was restored")


def training_state(seed):
    params = {"w": jnp.arange(3.0) + seed, "layers": [jnp.full(2, 1.0 + seed)]}
    optimiser = optax.chain(optax.clip(9.0), optax.adam(0.1))
    moments = optimiser.init(params)
    for _ in range(seed):
        moments = optimiser.update(params, moments)[1]
    return {"params": params, "opt": moments, "step": seed}


def linear(seed):
    return eqx.nn.Linear(2, 3, key=jax.random.key(seed))


def layers(seed):
    return nnx.state(nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed + n)) for n in (0, 9))))


def richer_state(seed):
    more = {"key": jax.random.key(seed), "best": np.float32(seed), "model": linear(seed)}
    return training_state(seed) | more | {"name": f"run {seed}"}


def with_partial(seed):
    return {"f": jax.tree_util.Partial(jnp.add, jnp.full(2, seed))}


def write_orbax(path, tree):
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, tree)


def write_flax(path, tree):
    path.write_bytes(flax.serialization.to_bytes(tree))


def write_pickle(path, tree):
    path.write_bytes(pickle.dumps(tree))


def write_equinox(path, tree):
    with path.open("wb") as file:
        eqx.tree_serialise_leaves(file, tree)


@pytest.mark.parametrize(
    ("write", "build"),
    [
        (write_orbax, layers),
        (write_orbax, training_state),
        (write_flax, training_state),
        (write_flax, with_partial),
        (write_pickle, training_state),
        (write_pickle, richer_state),
        (write_equinox, linear),
    ],
)
@pytest.mark.sampled(1)
def test_the_template_fits_the_copy_and_the_copy_of_that(tmp_path, write, build):
    write(tmp_path / "0", build(2))
    for number in 1, 2:
        convert(tmp_path / str(number - 1), copy := tmp_path / str(number))
        got = restore(copy, build(0))
        assert jax.tree.structure(got) == jax.tree.structure(build(2))
        assert not jaxckpt.diff(got, build(2))
        assert_identical(restore(copy, to="numpy"), restore(tmp_path / "0", to="numpy"))
        jaxckpt.verify(copy)


@pytest.mark.parametrize("write", [write_flax, write_pickle])
def test_a_part_fits_its_template_and_holds_nothing_else(tmp_path, write):
    state = training_state(2) | {"token": "hunter2-hunter2"}
    write(tmp_path / "a", state)
    convert(tmp_path / "a", tmp_path / "at", at="opt")
    convert(tmp_path / "a", tmp_path / "select", select="opt")
    like = training_state(0)["opt"]
    assert not jaxckpt.diff(restore(tmp_path / "at", like), state["opt"])
    assert not jaxckpt.diff(restore(tmp_path / "select", {"opt": like})["opt"], state["opt"])
    for path in tmp_path / "at", tmp_path / "select":
        with pytest.raises(MismatchError):
            restore(path, at="token")


def test_a_template_that_lacks_a_weight_fits_the_copy_no_better(tmp_path):
    write_pickle(tmp_path / "a", training_state(2))
    convert(tmp_path / "a", tmp_path / "b")
    del (like := training_state(0))["params"]["w"]
    with pytest.raises(MismatchError, match="params/w"):
        restore(tmp_path / "b", like)


def test_flat_names_and_their_aliases_still_nest(tmp_path):
    stored = {"embed.weight": np.float32([1, 2])}
    safetensors.numpy.save_file(stored, tmp_path / "a", {"head.weight": "embed.weight"})
    convert(tmp_path / "a", tmp_path / "b")
    assert restore(tmp_path / "b", at="embed/weight").tolist() == [1, 2]
    like = {name: {"weight": jnp.zeros(2)} for name in ("embed", "head")}
    assert restore(tmp_path / "b", like)["head"]["weight"].tolist() == [1, 2]


def test_the_items_of_an_orbax_step_fit_by_name(tmp_path):
    state = training_state(2)
    items = {"state": ocp.args.StandardSave(state), "progress": ocp.args.JsonSave({"epoch": 4})}
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(7, args=ocp.args.Composite(**items))
    convert(tmp_path / "old", tmp_path / "all")
    convert(tmp_path / "old", tmp_path / "new/7", select=["state", "progress"])
    like = {"state": training_state(0), "progress": {"epoch": 0}}
    for path in tmp_path / "all", tmp_path / "new":
        assert not jaxckpt.diff(restore(path, like), {"state": state, "progress": {"epoch": 4}})
    assert not jaxckpt.diff(restore(tmp_path / "all", {"state": like["state"]})["state"], state)


def test_a_converted_step_still_fits_once_it_is_trimmed(tmp_path):
    write_flax(tmp_path / "a", training_state(2))
    convert(tmp_path / "a", tmp_path / "run/5")
    jaxckpt.Run(tmp_path / "run").trim(5, "params")
    got = restore(tmp_path / "run/5", training_state(0)["params"], at="params")
    assert not jaxckpt.diff(got, training_state(2)["params"])


def test_our_own_format_still_tells_a_number_from_its_text(tmp_path):
    jaxckpt.save({0: 1.5}, tmp_path / "a", dtype="float32")
    convert(tmp_path / "a", tmp_path / "b")
    with pytest.raises(MismatchError, match="keys of two types"):
        restore(tmp_path / "b", {"0": 0.0})


@pytest.mark.parametrize("name", ["b.safetensors", "b.npz", "b.msgpack"])
def test_an_export_fits_too_and_holds_none_of_a_pickles_values(tmp_path, name):
    write_equinox(tmp_path / "model", linear(2))
    convert(tmp_path / "model", tmp_path / name)
    assert not jaxckpt.diff(restore(tmp_path / name, linear(0)), linear(2))
    state = training_state(2) | {"net": layers(2)}
    write_pickle(tmp_path / "state", state | {"cfg": {"token": "hunter2"}})
    convert(tmp_path / "state", tmp_path / name, overwrite=True)
    like = training_state(0) | {"net": layers(0)}
    with pytest.raises(MismatchError) as caught:
        restore(tmp_path / name, like)
    assert caught.value.leaves == ("step",)
    got = restore(tmp_path / name, like, **caught.value.arguments)
    assert not jaxckpt.diff(got, state | {"step": 0})
    with pytest.raises(MismatchError, match="nothing at 'cfg'"):
        restore(tmp_path / name, at="cfg")


def test_a_large_array_that_was_not_converted_is_refused_by_name(tmp_path):
    data = {"vocab": np.array(["word"] * 100_000), "tags": np.array(["a"]), "n": 3}
    write_pickle(tmp_path / "a", {"w": np.ones(2), "data": data})
    assert "Kept 1 small array outside the tree" in repr(convert(tmp_path / "a", tmp_path / "b"))
    assert sum(file.stat().st_size for file in (tmp_path / "b").iterdir()) < 10_000
    with pytest.raises(jaxckpt.UnsupportedError, match="vocab was not converted") as caught:
        restore(tmp_path / "b", at="data")
    rest = restore(tmp_path / "b", at="data", **caught.value.arguments)
    assert rest.keys() == {"tags", "n"} and rest["tags"] == ["a"]


def test_a_copy_that_a_function_has_renamed_fits(tmp_path):
    write_pickle(tmp_path / "a", training_state(2))
    convert(tmp_path / "a", tmp_path / "b", rename=lambda path: f"old/{path}")
    got = restore(tmp_path / "b", {"old": training_state(0)})
    assert not jaxckpt.diff(got["old"], training_state(2))


def test_a_cast_spares_the_python_floats_of_an_equinox_file(tmp_path):
    write_equinox(tmp_path / "a", [linear(2), eqx.nn.Dropout(0.2)])
    convert(tmp_path / "a", tmp_path / "b", dtype="bfloat16")
    assert restore(tmp_path / "b", [linear(0), eqx.nn.Dropout(0.5)], dtype="like")[1].p == 0.2


@pytest.mark.parametrize("select", ["!cfg", "!cfg/token"])
def test_a_value_that_is_deselected_is_not_kept_as_metadata(tmp_path, select):
    write_pickle(tmp_path / "a", {"w": np.ones(2), "cfg": {"token": "hunter2"}, "epoch": 3})
    report = convert(tmp_path / "a", tmp_path / "b", select=select)
    assert b"hunter2" not in (tmp_path / "b/manifest.msgpack").read_bytes()
    assert "Kept the metadata: epoch\n" in repr(report)
