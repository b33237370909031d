import os

import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.trees import assert_identical

W = np.arange(64, dtype=np.float32).reshape(8, 8)
ARRAYS = {
    "fortran": np.asfortranarray(W),
    "big_endian": W.astype(">i8"),
    "a/b": np.array(2.5),
    "empty": np.zeros((0, 8)),
    "text": np.array(["café", ""]),
    "dates": np.array(["2015-01-01"], "M8[D]"),
    "records": np.array([(1, [2, 3])], [("n", "i2"), ("v", "f4", 2)]),
}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_numpys_archive_gives_all_that_it_holds(tmp_path, grid, write):
    write(tmp_path / "theirs.npz", **ARRAYS)
    assert_identical(jaxckpt.restore(tmp_path / "theirs.npz", to="numpy"), ARRAYS)
    sharding = NamedSharding(grid, PartitionSpec("x", "y"))
    found = jaxckpt.restore(tmp_path / "theirs.npz", at="fortran", to=sharding)
    assert found.tolist() == W.tolist()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_file_of_any_version_is_one_array(tmp_path, version):
    with open(tmp_path / "array", "wb") as file:
        np.lib.format.write_array(file, W.T, version)
    assert_identical(jaxckpt.restore(tmp_path / "array", to="numpy"), W.T)


def test_numpy_reads_ours(tmp_path):
    jaxckpt.save(ARRAYS, tmp_path / "ours.npz")
    with np.load(tmp_path / "ours.npz") as found:
        assert_identical(dict(found), ARRAYS)


def test_metadata_longer_than_one_zip_comment_is_kept(tmp_path):
    metadata = {"log": "x" * 100_000}
    jaxckpt.save(ARRAYS, tmp_path / "ours.npz", metadata=metadata)
    assert jaxckpt.inspect(tmp_path / "ours.npz").metadata == metadata
    with pytest.raises(jaxckpt.UnsupportedError, match="has room for"):
        jaxckpt.save({"w": W}, tmp_path / "ours.npz", metadata=metadata)


def test_a_name_that_unzip_would_take_outside_is_refused(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="must not hold"):
        jaxckpt.save({"..": {"w": W}}, tmp_path / "ours.npz")
    assert os.listdir(tmp_path) == []


def test_verify_names_the_member_that_fails_its_checksum(tmp_path):
    np.savez(tmp_path / "theirs.npz", sound=-W, hurt=np.tile(W, (99, 1)))
    data = bytearray((tmp_path / "theirs.npz").read_bytes())
    data[data.rindex(W.tobytes())] ^= 1
    (tmp_path / "theirs.npz").write_bytes(data)
    with pytest.raises(jaxckpt.CorruptError, match=r"1 leaf\)\n +hurt"):
        jaxckpt.verify(tmp_path / "theirs.npz")
    assert jaxckpt.restore(tmp_path / "theirs.npz", at="sound").tolist() == (-W).tolist()
