"""Each form of PyTorch's distributed checkpoints, and its files with rare options."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zstandard
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.trees import assert_identical

W = np.arange(30, dtype="f4").reshape(5, 6)
MODEL = {
    "rows": W,
    "columns": W.astype("bfloat16"),
    "short": W[0, :2],
    "copied": W > 5,
    "scalar": np.array(2.5, "f4"),
}
FOUR_BITS = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -6]], jnp.float4_e2m1fn)
FIRST_SHARD = "shard-00001-model-00001-of-00002.safetensors"


@pytest.fixture(
    scope="module", params=["kept", pytest.param("fresh", marks=pytest.mark.old_libraries)]
)
def files(request, peer_files, peer_scripts, tmp_path_factory):
    if request.param == "kept":
        return peer_files / "torch_ranks"
    folder, packages = tmp_path_factory.mktemp("ranks"), tmp_path_factory.mktemp("packages")
    (packages / "zstandard").symlink_to(Path(zstandard.__file__).parent)
    command = [os.environ["JAXCKPT_TORCH_PYTHON"], peer_scripts / "write_torch_ranks.py", folder]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(packages)})
    return folder


def restore(path, **options):
    return jaxckpt.restore(path, to="numpy", **options)


def assert_same_leaves(found, wanted):
    assert_identical(dict(sorted(found.items())), dict(sorted(wanted.items())))


def copy_without(folder, tmp_path, pattern):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(pattern))


@pytest.mark.parametrize("form", ["no_collectives", "zstd", "safetensors"])
def test_each_form_of_a_distributed_checkpoint_is_read(files, form):
    found = restore(files / form)
    assert_same_leaves(found["model"], MODEL)
    assert found["step"] == 3 and jaxckpt.inspect(files / form).left_out == ()
    assert jaxckpt.verify(files / form).has_checksums == (form != "safetensors")


@pytest.mark.parametrize(("form", "at"), [("zstd", "model/rows"), ("hub", "rows")])
def test_shards_are_cut_anew_for_another_mesh(files, grid, form, at):
    sharding = NamedSharding(grid, PartitionSpec(None, "x"))
    found = jaxckpt.restore(files / form, at=at, to=sharding)
    assert found.sharding == sharding and found.tolist() == W.tolist()


def test_what_differs_between_ranks_that_saved_apart_is_a_list(files):
    found = restore(files / "no_collectives")
    assert found["seed"] == [0, 1, 2]
    assert [one.tolist() for one in found["position"]] == [[0], [10], [20]]


@pytest.mark.parametrize(("lost", "rank"), [("__2.metadata", 2), ("__1*", 1)])
def test_a_rank_without_its_listing_is_named(files, tmp_path, lost, rank):
    with pytest.raises(jaxckpt.CorruptError, match=f"without __{rank}.metadata"):
        restore(copy_without(files / "no_collectives", tmp_path, lost))


def test_a_last_rank_that_is_wholly_lost_gives_no_part_of_a_tensor(files, tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="lacks some of its shards") as caught:
        restore(copy_without(files / "no_collectives", tmp_path, "__2*"))
    assert set(caught.value.leaves) == {"model/rows", "model/columns"}


def test_a_changed_byte_in_a_compressed_shard_is_damage(files, tmp_path):
    file = shutil.copytree(files / "zstd", tmp_path / "copy") / "__0_0.distcp"
    file.write_bytes(b"\0" + file.read_bytes()[1:])
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.verify(file.parent)


def test_an_extension_that_we_lack_is_named(files):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"through stream\.rot13/1"):
        restore(files / "rot13")


def test_hugging_face_shards_are_joined_by_their_offsets(files, tmp_path):
    assert_same_leaves(restore(files / "hub"), MODEL)
    jaxckpt.convert(files / "hub", tmp_path / "model.safetensors", select="rows")
    assert_identical(safetensors.numpy.load_file(tmp_path / "model.safetensors"), {"rows": W})


@pytest.mark.parametrize("inner", ["", "sharded"])
def test_a_consolidated_model_is_read_and_so_are_its_shards(files, inner):
    assert_identical(restore(files / "consolidated" / inner), {"rows": W})


@pytest.mark.parametrize("call", [restore, jaxckpt.inspect, jaxckpt.verify])
def test_one_shard_is_refused_with_the_folders_name(files, call):
    with pytest.raises(jaxckpt.UnsupportedError, match=f"Give its folder, {files}/hub"):
        call(files / "hub" / FIRST_SHARD)


def test_a_later_shard_is_refused_under_any_name(files, tmp_path):
    later = files / "hub" / FIRST_SHARD.replace("00001", "00002", 1)
    shutil.copy(later, tmp_path / "model.safetensors")
    with pytest.raises(jaxckpt.UnsupportedError, match="only one rank's part"):
        restore(tmp_path)


def test_one_ranks_files_are_refused_until_the_user_vouches_for_them(files, tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="only one rank"):
        restore(copy_without(files / "hub", tmp_path, "shard-0000[23]*"))
    with pytest.raises(jaxckpt.UnsupportedError, match="take 'shard-00001-' off"):
        restore(files / "hub_1")
    (file,) = (files / "hub_1").iterdir()
    renamed = shutil.copy(file, tmp_path / file.name.removeprefix("shard-00001-"))
    assert_identical(restore(renamed), {"w": W})


@pytest.mark.parametrize("rank", [1, 2])
def test_a_tensor_with_a_gap_is_unreadable(files, tmp_path, rank):
    with pytest.raises(jaxckpt.UnsupportedError, match="lacks some of its shards") as caught:
        restore(copy_without(files / "hub", tmp_path, f"shard-0000{rank}*"))
    assert {"rows", "columns"} <= set(caught.value.leaves)


def test_a_lost_file_of_the_last_rank_gives_no_shorter_tensor(files, tmp_path):
    lost = "shard-00003-model-00002-of-00002.safetensors"
    folder = copy_without(files / "hub", tmp_path, lost)
    with pytest.raises(jaxckpt.UnsupportedError, match=f"{lost} is not there") as caught:
        restore(folder)
    with pytest.warns(jaxckpt.CheckpointWarning, match=lost):
        rest = restore(folder, **caught.value.arguments)
    assert_same_leaves(rest, {name: MODEL[name] for name in MODEL if name != "columns"})


@pytest.mark.parametrize("inner", ["", "model-00001-of-00001.safetensors"])
def test_ranks_that_overwrote_each_other_give_no_part_of_a_tensor(files, inner):
    with pytest.raises(jaxckpt.CheckpointError, match="save_distributed=True"):
        restore(files / "overwritten" / inner)
    assert_identical(restore(files / "hub_whole" / inner), {"w": W})


@pytest.mark.parametrize("inner", ["", "model-00001-of-00001.safetensors"])
def test_ranks_that_wrote_one_file_at_the_same_moment_are_named(peer_files, tmp_path, inner):
    folder = shutil.copytree(peer_files / "torch_ranks/overwritten", tmp_path / "copy")
    with open(folder / "model-00001-of-00001.safetensors", "ab") as file:
        file.write(W[0].tobytes())  # This is the end of a longer file that another rank wrote.
    with pytest.raises(jaxckpt.CorruptError, match="save_distributed=True"):
        restore(folder / inner)


def test_an_index_with_too_large_a_size_can_be_corrected(files, tmp_path):
    index = shutil.copytree(files / "hub_whole", tmp_path / "copy") / "model.safetensors.index.json"
    listing = json.loads(index.read_text())
    index.write_text(json.dumps(listing | {"metadata": {"total_size": 2 * W.nbytes}}))
    with pytest.raises(jaxckpt.CorruptError, match='correct "total_size"'):
        restore(index.parent)
    index.write_text(json.dumps(listing | {"metadata": {"total_size": W.nbytes}}))
    assert_identical(restore(index.parent), {"w": W})


def test_four_bit_floats_are_unpacked_as_safetensors_does(files, grid):
    turned = np.array([[0.5, 1, 3, 4], [1.5, 2, 6, -6]], jnp.float4_e2m1fn)
    wanted = {"w": FOUR_BITS, "turned": turned, "one": FOUR_BITS[1, 2:]}
    assert_identical(restore(files / "four_bits.pt"), wanted)
    assert_identical(restore(files / "four_bits"), {"w": FOUR_BITS})
    sharding = NamedSharding(grid, PartitionSpec("x", "y"))
    found = jaxckpt.restore(files / "four_bits.pt", at="turned", to=sharding, dtype="f4")
    assert found.tolist() == turned.astype("f4").tolist()


def test_a_dtype_that_numpy_lacks_is_unreadable_alone(files):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"torch\.bits8") as caught:
        restore(files / "bits.pt")
    assert_identical(restore(files / "bits.pt", **caught.value.arguments), {"w": W})


def test_a_template_that_wants_an_unreadable_leaf_is_told_why(files):
    like = {"w": np.zeros_like(W), "bits": np.zeros((2, 2), "u1")}
    with pytest.raises(jaxckpt.MismatchError, match=r"torch\.bits8") as caught:
        restore(files / "bits.pt", like=like)
    found = restore(files / "bits.pt", like=like, **caught.value.arguments)
    assert_identical(found, like | {"w": W})


@pytest.mark.parametrize("layout", ["zip", "before_zip"])
def test_protocol_1_is_read_and_protocol_0_is_named(files, layout):
    assert_identical(restore(files / f"protocol_1_{layout}.pt"), {"w": W, "step": 3})
    with pytest.raises(jaxckpt.UnsupportedError, match="pickle_protocol=0"):
        restore(files / f"protocol_0_{layout}.pt")
