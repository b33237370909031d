"""PyTorch's files that are more than one plain `torch.save`."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)
LINEAR = {"weight": W, "bias": W[:, 0].copy()}
MODEL = {"rows": W, "columns": W.astype("bfloat16"), "copied": W > 5}


def restore(path, *like, **options):
    return jaxckpt.restore(path, *like, to="numpy", **options)


def test_a_dtensor_that_one_rank_holds_whole_gives_its_values(torch_kinds):
    assert_identical(restore(torch_kinds / "dtensor_1.pt"), MODEL)
    assert_identical(restore(torch_kinds / "dtensor_2.pt", at="copied"), W > 5)


@pytest.mark.parametrize(
    ("name", "leaves"), [("dtensor_2.pt", ("rows", "columns")), ("wrapper.pt", ("wrapper",))]
)
def test_a_wrapper_without_its_values_stops_every_call(torch_kinds, tmp_path, name, leaves):
    path = torch_kinds / name
    for call in (restore, lambda _: jaxckpt.convert(path, tmp_path / "out")):
        with pytest.raises(jaxckpt.UnsupportedError) as caught:
            call(path)
        assert caught.value.leaves == leaves
    with pytest.raises(jaxckpt.UnsupportedError, match=leaves[0]):
        jaxckpt.diff(path, path)
    assert tuple(name for name, _ in jaxckpt.inspect(path).left_out) == leaves


@pytest.mark.old_libraries
def test_torchscript_gives_its_constants_and_fits_a_state_dict(fresh_torch_kinds):
    constants = restore(fresh_torch_kinds / "frozen.pt", at="CONSTANTS")
    assert sorted(one.sum() for one in constants.values()) == [W[:, 0].sum(), W.sum()]
    like = {f"0.{name}": np.zeros_like(array) for name, array in LINEAR.items()}
    assert_identical(
        list(restore(fresh_torch_kinds / "script.pt", like).values()), [*LINEAR.values()]
    )


@pytest.mark.old_libraries
def test_an_exported_program_is_named(fresh_torch_kinds):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"torch\.export\.load"):
        restore(fresh_torch_kinds / "exported.pt2")


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("quantized.pt", "0/_packed_params/_packed_params"),
        ("extra_state.pt", "mean"),
        ("attribute.pt", "w/scale"),
    ],
)
def test_a_tensor_outside_the_state_dict_is_named(torch_kinds, name, left):
    with pytest.warns(jaxckpt.CheckpointWarning, match="Left out"):
        restore(torch_kinds / name)
    found = [name for name, _ in jaxckpt.inspect(torch_kinds / name).left_out]
    assert any(left.startswith(name) or name.startswith(left) for name in found), found
    assert jaxckpt.diff(torch_kinds / name, torch_kinds / name)


def test_objects_as_keys_cost_only_their_subtree(torch_kinds):
    assert_identical(restore(torch_kinds / "object_keys.pt", at="model"), LINEAR)
    with pytest.raises(jaxckpt.UnsupportedError, match="object as a key") as caught:
        restore(torch_kinds / "object_keys.pt")
    assert caught.value.leaves == ("optimizer/state", "sizes")


@pytest.mark.parametrize("name", ["two_zips.pt", "two_pickles.pt"])
def test_several_saves_in_one_file_give_a_list(torch_kinds, name):
    assert_identical(restore(torch_kinds / name), [{"a": W}, {"b": -W}])


def test_the_first_layout_is_read(torch_kinds):
    assert_identical(restore(torch_kinds / "first_layout.pth"), {"w": W, "turned": W[1:3].T.copy()})


def test_a_distributed_checkpoint_gives_its_state_dict(torch_kinds, grid):
    wanted = {"model": MODEL, "groups": [{"lr": 0.5, "count": np.array(3)}], "name": "run"}
    assert not jaxckpt.diff(restore(torch_kinds / "dcp"), wanted)
    sharding = NamedSharding(grid, PartitionSpec("y", "x"))
    found = jaxckpt.restore(torch_kinds / "dcp", at="model", to=sharding)
    assert not jaxckpt.diff(found, MODEL) and found["columns"].sharding == sharding


def test_one_of_its_files_is_refused_with_the_folders_name(torch_kinds):
    with pytest.raises(jaxckpt.UnsupportedError, match=f"Give its folder, {torch_kinds}/dcp"):
        jaxckpt.verify(torch_kinds / "dcp" / "__0_0.distcp")


@pytest.mark.parametrize("lost", [".metadata", "__1_0.distcp"])
def test_a_distributed_checkpoint_needs_all_its_files(torch_kinds, tmp_path, lost):
    (shutil.copytree(torch_kinds / "dcp", tmp_path / "dcp") / lost).unlink()
    with pytest.raises(jaxckpt.CorruptError, match=lost):
        restore(tmp_path / "dcp")


def test_its_metadata_cannot_point_outside(torch_kinds, tmp_path):
    listing = shutil.copytree(torch_kinds / "dcp", tmp_path / "dcp") / ".metadata"
    shutil.copy(tmp_path / "dcp" / "__1_0.distcp", tmp_path / "0.distcp2")
    listing.write_bytes(listing.read_bytes().replace(b"__1_0.distcp", b"../0.distcp2"))
    with pytest.raises(jaxckpt.CorruptError, match="outside its folder"):
        restore(tmp_path / "dcp")


def test_a_template_gets_both_names_of_a_tie_that_save_model_recorded(torch_kinds):
    path = torch_kinds / "tied.safetensors"
    like = jax.tree.map(np.zeros_like, {"embed": LINEAR, "head": LINEAR})
    assert not jaxckpt.diff(restore(path, like), {"embed": LINEAR, "head": LINEAR})
    assert len(restore(path)) == 3


def test_four_bit_floats_are_unpacked(torch_kinds, grid):
    wanted = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -6]], jnp.float4_e2m1fn)
    assert_identical(restore(torch_kinds / "f4.safetensors"), {"w": wanted})
    sharding = NamedSharding(grid, PartitionSpec("x", "y"))
    found = jaxckpt.restore(torch_kinds / "f4.safetensors", at="w", to=sharding, dtype="f4")
    assert found.tolist() == wanted.astype("f4").tolist()


def test_a_distributed_folder_of_links_is_not_followed(torch_kinds, tmp_path):
    for file in (torch_kinds / "dcp").iterdir():
        (tmp_path / file.name).symlink_to(file)
    with pytest.raises(jaxckpt.CorruptError, match="points outside its folder"):
        restore(tmp_path)
