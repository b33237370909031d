"""Formats reach their bytes through a store alone, so each works on every kind of store."""

import json
import pickle

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.api import registry
from jaxckpt.cli import main
from tests.trees import assert_identical

W = np.arange(64, dtype="f4").reshape(8, 8)
STATE = {"params": {"w": W, "b": W[0], "head": W[1]}, "count": np.arange(3, dtype="i4")}


def put(store, name, data):
    with store.replace(name) as file:
        file.write(data)
    return store.child(name)


@pytest.fixture
def toy(store, monkeypatch):
    """A file in a format that has one row of the registry, and no other mention."""
    monkeypatch.setattr(registry, "ROWS", ["tests.formats.toy", *registry.ROWS])
    jaxckpt.save(STATE, path := f"{store}/model.toy")
    assert store.get("model.toy").startswith(b"TOY FORMAT")
    return path


def test_a_new_format_takes_every_argument_of_restore(toy):
    sharding = NamedSharding(jax.make_mesh((8,), ("x",)), PartitionSpec("x"))
    wanted = {"b": W[0].astype("bfloat16"), "kernel": W.astype("bfloat16")}
    like = jax.tree.map(jnp.zeros_like, wanted) | {"head": jnp.ones(5)}
    found = jaxckpt.restore(
        toy,
        like,
        to=sharding,
        at="params",
        rename={"w": "kernel"},
        select="!head",
        dtype="bfloat16",
        collective=False,
    )
    assert_identical(found, jax.device_put(wanted, sharding) | {"head": like["head"]})


def test_a_new_format_keeps_the_tree_and_accounts_for_every_byte(toy, store):
    state = {"step": 3, "pair": (W, W[0])}
    jaxckpt.save(state, toy, metadata={"note": "x"})  # Our own file is replaced by default.
    assert_identical(jaxckpt.restore(toy), state)
    assert jaxckpt.inspect(toy).metadata == {"note": "x"}
    with pytest.raises(jaxckpt.UnsupportedError, match="toy format cannot hold 1 leaf"):
        jaxckpt.save({"name": "text"}, toy)

    data = store.get("model.toy")
    with store.replace("model.toy") as file:
        file.write(data + b"more")
    with pytest.warns(jaxckpt.CheckpointWarning, match="4 B that follow"):
        assert_identical(jaxckpt.restore(toy), state)
    with store.replace("model.toy") as file:
        file.write(data[:-1])
    with pytest.raises(jaxckpt.CorruptError, match="cut short"):
        jaxckpt.inspect(toy)


def test_a_new_format_is_inspected_compared_converted_and_listed(toy, store, capsys):
    found = jaxckpt.inspect(toy)
    assert (found.format, found.nbytes, found.tree["params"]["w"].shape) == ("toy", 332, (8, 8))
    assert not jaxckpt.diff(toy, STATE)
    changed = jaxckpt.diff(toy, STATE | {"count": np.ones(3, "i4")}).changes
    assert [(one.path, one.count) for one in changed] == [("count", 2)]
    assert jaxckpt.convert(toy, store.child("own"), at="params").src_format == "toy"
    assert jaxckpt.convert(store.child("own"), store.child("back"), format="toy").arrays == 3
    assert_identical(jaxckpt.restore(store.child("back"), to="numpy"), STATE["params"])
    assert main(["ls", toy, "--stats", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert (listed["format"], listed["leaves"][0]["stats"]["max"]) == ("toy", 63)


@pytest.mark.parametrize("name", ["model.safetensors", "model.msgpack", "model.npz"])
def test_each_file_format_is_written_replaced_and_read(store, name):
    jaxckpt.save({"old": W}, file := store.child(name))
    jaxckpt.save(STATE, file, metadata={"step": 3})
    with pytest.raises(jaxckpt.ExistsError, match="overwrite=True"):
        jaxckpt.save({"other": W}, file, overwrite=False)
    assert_identical(jaxckpt.restore(file), STATE)
    assert (jaxckpt.inspect(file).metadata, list(store.list())) == ({"step": 3}, [name])


def test_a_split_model_is_written_and_read(store, monkeypatch):
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "100")
    jaxckpt.save(STATE, f"{store}/", format="safetensors")
    assert len(store.list()) == 3 and "model.safetensors.index.json" in store.list()
    assert_identical(jaxckpt.restore(store), STATE)


def test_files_that_are_only_read(store, tmp_path):
    np.save(tmp_path / "npy.npy", W)
    with h5py.File(tmp_path / "h5", "w") as file:
        file["layer/w"] = W
    (tmp_path / "pkl").write_bytes(pickle.dumps({"w": W}))
    for name, wanted in [("npy.npy", W), ("h5", {"layer": {"w": W}}), ("pkl", {"w": W})]:
        path = put(store, name, (tmp_path / name).read_bytes())
        assert_identical(jaxckpt.restore(path, to="numpy"), wanted)
    assert_identical(jaxckpt.legacy.load(f"{store}/pkl").params, {"w": W})


def test_an_absent_file_is_not_found(store):
    put(store, "other", b"x")
    with pytest.raises(jaxckpt.NotFoundError, match=r"model\.safetensors.*Check the path"):
        jaxckpt.restore(store.child("model.safetensors"))
