"""What holds for every other format alike."""

import errno
import os
from collections import OrderedDict

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization, traverse_util
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.stores import local
from tests.trees import assert_identical

FILES = ["safetensors", "flax", "npz"]
WRITTEN = [*FILES, "orbax"]
W = np.arange(64, dtype=np.float32).reshape(8, 8)
TREE = {"body": {"b": W[0], "w": W}, "head": {"w": -W}}


@pytest.fixture(scope="module", params=[*WRITTEN, "hdf5"])
def theirs(request, tmp_path_factory):
    """`TREE` as the format's own library writes it, under a name that gives nothing away."""
    path = tmp_path_factory.mktemp("theirs") / request.param
    flat = traverse_util.flatten_dict(TREE, sep="/")
    if request.param == "safetensors":
        safetensors.numpy.save_file(traverse_util.flatten_dict(TREE, sep="."), path)
    elif request.param == "flax":
        path.write_bytes(serialization.to_bytes(TREE))
    elif request.param == "npz":
        with open(path, "wb") as file:
            np.savez(file, **flat)
    elif request.param == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(flat)
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, TREE)
    return path


def test_the_format_is_known_by_content(theirs):
    found = jaxckpt.inspect(theirs)
    assert (found.format, found.nbytes) == (theirs.name, 2 * 256 + 32)


def test_a_template_is_filled(theirs):
    like = jax.tree.map(jnp.zeros_like, TREE)
    assert_identical(jaxckpt.restore(theirs, like), jax.tree.map(jnp.asarray, TREE))


def test_a_template_of_another_shape_is_refused(theirs):
    with pytest.raises(jaxckpt.MismatchError, match=r"float32\[8,8\], wanted float32\[8,2\]"):
        jaxckpt.restore(theirs, TREE | {"head": {"w": W[:, :2]}})


def test_at_rename_select_dtype_and_to_work_together(theirs, grid):
    sharding = NamedSharding(grid, PartitionSpec("x", "y"))
    choices = {"at": "body", "rename": {"w": "kernel"}, "select": "kernel", "dtype": jnp.bfloat16}
    found = jaxckpt.restore(theirs, to=sharding, **choices)
    assert_identical(found, {"kernel": jnp.asarray(W, jnp.bfloat16)})
    assert found["kernel"].sharding == sharding


def test_diff_compares_it_with_a_tree(theirs):
    assert not jaxckpt.diff(theirs, TREE)
    assert jaxckpt.diff(theirs, TREE | {"head": {"w": W}})


def test_verify_says_whether_there_are_checksums(theirs):
    assert ("no checksums" in repr(jaxckpt.verify(theirs))) == (theirs.name != "npz")


@pytest.mark.parametrize("format", WRITTEN)
def test_our_own_file_gives_back_the_very_tree(format, tmp_path, grid):
    w = jax.device_put(W, NamedSharding(grid, PartitionSpec("x", "y")))
    state = {
        "params": OrderedDict(z=w, tied=w),
        "optimizer": optax.adam(0.1).init({3: jnp.ones(2)}),
        "key": jax.random.split(jax.random.key(0)),
        "weak": jnp.asarray(2.0),
        "orders": (np.asfortranarray(W), W.astype(">f8"), W[::-2, 1::3]),
        "scalars": [True, 2**63, float("nan"), np.int8(-3), None, {}],
    }
    metadata = {"loss": 0.5, "shape": (2, 3)}
    jaxckpt.save(state, tmp_path / "ckpt", format=format, metadata=metadata)
    found = jaxckpt.restore(tmp_path / "ckpt")
    assert_identical(found, state)
    assert found["params"]["z"] is found["params"]["tied"]
    assert found["params"]["z"].sharding == w.sharding
    assert jaxckpt.inspect(tmp_path / "ckpt").metadata == metadata


@pytest.mark.parametrize("format", WRITTEN)
def test_a_module_with_function_leaves_needs_no_filtering(format, tmp_path):
    saved, like = (eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed)) for seed in (0, 1))
    jaxckpt.save_async(saved, tmp_path / "ckpt", format=format).result()
    assert eqx.tree_equal(jaxckpt.restore(tmp_path / "ckpt", like), saved)


@pytest.mark.parametrize(
    ("format", "tree"),
    [
        ("safetensors", {"a.b": W, "a": {"b": W}}),
        ("orbax", {"a.b": W, "a": {"b": W}}),
        ("npz", {"a/b": W, "a": {"b": W}}),
        *((format, {"a": {0: W, "0": W}}) for format in WRITTEN),
    ],
)
def test_two_paths_with_one_name_are_refused(format, tree, tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"a/[b0] +would share the name"):
        jaxckpt.save(tree, tmp_path / "ckpt", format=format)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("format", "leaf"),
    [
        ("safetensors", "text"),
        ("safetensors", np.zeros(2, jnp.int4)),
        ("safetensors", np.zeros(2, np.complex128)),
        ("npz", np.zeros(2, jnp.bfloat16)),
        ("flax", np.array(["text"])),
        ("orbax", np.array(["text"])),
        *((format, 2**64) for format in WRITTEN),
    ],
)
def test_a_leaf_that_the_format_cannot_hold_is_named(format, leaf, tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"cannot hold 1 leaf\n +odd/one +is"):
        jaxckpt.save({"w": W, "odd": {"one": leaf}}, tmp_path / "ckpt", format=format)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("format", WRITTEN)
def test_a_failed_save_leaves_the_folder_as_it_was(format, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "ckpt"
    if format != "orbax":
        jaxckpt.save(TREE, path, format=format)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(local, "flush_folder", lambda path: None)
    monkeypatch.setattr(local, "flush", full)
    with pytest.raises(OSError, match=r"No space.*ckpt"):
        jaxckpt.save({"w": W}, path, format=format)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("format", FILES)
def test_a_file_is_replaced_only_when_that_is_allowed(format, tmp_path):
    jaxckpt.save(TREE, tmp_path / "ckpt", format=format)
    with pytest.raises(FileExistsError):
        jaxckpt.save({"w": W}, tmp_path / "ckpt", format=format, overwrite=False)
    assert_identical(jaxckpt.restore(tmp_path / "ckpt"), TREE)
    jaxckpt.save({"w": W}, tmp_path / "ckpt", format=format)
    assert_identical(jaxckpt.restore(tmp_path / "ckpt"), {"w": W})


@pytest.mark.parametrize("format", WRITTEN)
def test_things_of_another_kind_are_never_replaced(format, tmp_path):
    (tmp_path / "thesis.txt").write_text("Chapter one")
    jaxckpt.save(TREE, tmp_path / "ours")
    for name in ("thesis.txt", "ours"):
        with pytest.raises(FileExistsError):
            jaxckpt.save({"w": W}, tmp_path / name, format=format)
    assert (tmp_path / "thesis.txt").read_text() == "Chapter one"
    assert_identical(jaxckpt.restore(tmp_path / "ours"), TREE)
