"""T5X, folders of Zarr arrays, and Orbax without its metadata."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxckpt
from tests.formats import writers
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)


def t5x_with(folder, **changes):
    writers.zarr({"target.w": W}, folder)
    target = {"w": writers.t5x_spec("target.w", W) | changes, "b": W[0]}
    tree = {"version": 3, "optimizer": {"target": target}}
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    return folder


@pytest.mark.parametrize("inner", ["", "checkpoint_1", "checkpoint_1/checkpoint"])
def test_t5x_gives_its_arrays_by_its_run_its_step_or_its_file(tmp_path, inner):
    t5x_with(tmp_path / "checkpoint_1")
    found = jaxckpt.restore(tmp_path / inner, at="optimizer/target", to="numpy")
    assert_identical(found, {"b": W[0], "w": W})
    assert jaxckpt.inspect(tmp_path / inner).format == "t5x"


@pytest.mark.parametrize("lost", ["target.w", "target.w/1.1"])
def test_t5x_without_its_data_is_damaged(tmp_path, lost):
    path = t5x_with(tmp_path) / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(jaxckpt.CorruptError, match=r"target\.w"):
        jaxckpt.verify(tmp_path)


def test_t5x_opens_without_its_hidden_files_if_the_spec_says_as_much(tmp_path):
    hidden = t5x_with(tmp_path / "vague") / "target.w" / ".zarray"
    described = json.loads(hidden.read_text())
    hidden.unlink()
    with pytest.raises(jaxckpt.CorruptError, match=r"target\.w is missing"):
        jaxckpt.restore(tmp_path / "vague")

    metadata = {key: described[key] for key in ("shape", "chunks", "compressor")}
    folder = t5x_with(tmp_path / "whole", metadata=metadata)
    (folder / "target.w" / ".zarray").unlink()
    assert_identical(jaxckpt.restore(folder, at="optimizer/target/w", to="numpy"), W)
    (folder / "target.w" / "1.1").unlink()
    with pytest.raises(jaxckpt.CorruptError, match=r"target\.w is missing"):
        jaxckpt.verify(folder)


@pytest.mark.parametrize("path", ["../other/w", "{other}/w", "link"])
def test_a_spec_cannot_point_outside_its_folder(tmp_path, path):
    other = writers.zarr({"w": -W}, tmp_path / "other")
    folder = t5x_with(
        tmp_path / "t5x", kvstore={"driver": "file", "path": path.format(other=other)}
    )
    if path == "link":
        (folder / "link").symlink_to(other / "w")
    with pytest.raises(jaxckpt.CorruptError, match="outside its folder"):
        jaxckpt.restore(folder)


def test_a_specs_host_is_never_asked(tmp_path, web):
    kvstore = {"driver": "http", "base_url": web.url, "path": "target.w"}
    found = jaxckpt.restore(t5x_with(tmp_path, kvstore=kvstore), at="optimizer/target/w")
    assert (found == W).all() and web.requests == []


def test_a_spec_of_another_driver_is_an_unreadable_leaf(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="optimizer/target/w"):
        jaxckpt.restore(t5x_with(tmp_path, driver="n5"))


def test_the_arrays_of_a_flax_save_from_many_processes_are_read(tmp_path):
    writers.zarr({"params/w": W}, tmp_path / "checkpoint_3_gda")
    tree = {"params": {"w": "//GDAPlaceholder:params/w"}, "step": 3}
    (tmp_path / "checkpoint_3").write_bytes(serialization.msgpack_serialize(tree))
    assert_identical(jaxckpt.restore(tmp_path, to="numpy"), {"params": {"w": W}, "step": 3})


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_group_gives_its_tree_and_attributes(others, version):
    path = others / f"zarr{version}"
    wanted = {"layer": {"w": W}, "zeros": np.zeros(3, "i4")}
    assert_identical(jaxckpt.restore(path, to="numpy"), wanted)
    assert (jaxckpt.inspect(path).metadata, jaxckpt.inspect(path).left_out) == ({"step": 7}, ())


def test_an_array_whose_hidden_description_is_lost_is_named(tmp_path):
    (writers.zarr({"a": W, "b": W}, tmp_path) / "b" / ".zarray").unlink()
    with pytest.warns(jaxckpt.CheckpointWarning, match=r"b \(the chunks of an array"):
        assert list(jaxckpt.restore(tmp_path)) == ["a"]


def test_a_lost_chunk_with_no_fill_value_is_damage(tmp_path):
    (writers.zarr({"a": W}, tmp_path) / "a" / "0.0").unlink()
    with pytest.raises(jaxckpt.CorruptError, match="is missing"):
        jaxckpt.restore(tmp_path)


def test_a_folder_of_checkpoints_is_not_one_tree(tmp_path):
    for name in ("first", "second"):
        writers.t5x({"w": W}, tmp_path / "top" / name / "x")
    with pytest.raises(jaxckpt.NotFoundError, match="first, second"):
        jaxckpt.restore(tmp_path / "top")


@pytest.mark.parametrize("inner", ["", "state"])
def test_orbax_without_metadata_gives_the_tree(tmp_path, inner):
    tree = {"layers": [{"w": jnp.asarray(W)}, {"w": jnp.ones(2)}], "top": jnp.ones(1)}
    writers.bare_orbax(tree, tmp_path / "5" / inner)
    assert_identical(jaxckpt.restore(tmp_path / "5"), tree)
    assert_identical(jaxckpt.restore(tmp_path / "5", tree), tree)
