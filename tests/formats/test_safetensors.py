import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.api.opening import open_source
from jaxckpt.stores import local
from tests.trees import assert_identical

DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
ARRAYS = {name: np.arange(6).reshape(2, 3).astype(name) for name in [*DTYPES.split(), "complex64"]}
ARRAYS |= {"no_axes": np.array(2.5), "empty": np.zeros((0, 8), np.float32)}


def by_name(tree):
    return dict(sorted(tree.items()))


def forged(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_the_librarys_file_is_read(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model", metadata={"by": "them"})
    assert_identical(by_name(jaxckpt.restore(tmp_path / "model", to="numpy")), by_name(ARRAYS))
    assert jaxckpt.inspect(tmp_path / "model").metadata == {"by": "them"}


def test_the_library_reads_ours(tmp_path):
    jaxckpt.save(ARRAYS, tmp_path / "model.safetensors", metadata={"by": "us", "step": 3})
    found = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_identical(by_name(found), by_name(ARRAYS))
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert file.metadata()["by"] == "us"


def test_any_memory_order_is_written_in_c_order_under_dotted_names(tmp_path):
    w = ARRAYS["float32"]
    jaxckpt.save({"h": [w.T, w.astype(">f4")], "step": 3}, tmp_path / "model.safetensors")
    found = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_identical(by_name(found), {"h.0": w.T.copy(), "h.1": w, "step": np.array(3)})


def test_64_bit_arrays_stay_exact(tmp_path):
    safetensors.numpy.save_file({"ids": np.array([2**40 + 1])}, tmp_path / "model")
    assert jaxckpt.restore(tmp_path / "model")["ids"].tolist() == [2**40 + 1]


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_at = [], local.read_at

    def counting(*arguments):
        counts.append(read_at(*arguments))
        return counts[-1]

    monkeypatch.setattr(local, "read_at", counting)
    return counts


@pytest.mark.parametrize("region", [((8, 16), (0, 2048)), ((16, 48), (512, 1024))])
def test_a_shard_costs_one_read_of_only_its_own_rows(tmp_path, bytes_read, region):
    w = np.arange(64 * 2048, dtype=np.float32).reshape(64, 2048)
    safetensors.numpy.save_file({"w": w}, tmp_path / "model")
    with open_source(tmp_path / "model") as source:
        bytes_read.clear()
        (found,) = source.read([(0, region)])
    assert_identical(found, w[tuple(slice(*span) for span in region)])
    assert len(bytes_read) == 1 and found.nbytes <= bytes_read[0] <= len(found) * w[0].nbytes


def test_a_mesh_reads_each_selected_byte_once(tmp_path, bytes_read, grid):
    w = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    safetensors.numpy.save_file({"w": w, "other": w}, tmp_path / "model")
    sharding = NamedSharding(grid, PartitionSpec(None, "y"))
    jaxckpt.inspect(tmp_path / "model")
    to_open = sum(bytes_read)
    bytes_read.clear()
    found = jaxckpt.restore(tmp_path / "model", select="w", to=sharding)
    assert_identical(found, {"w": jax.device_put(w, sharding)})
    assert sum(bytes_read) == to_open + w.nbytes


def test_a_tree_that_another_tool_changed_is_read_as_it_is_now(tmp_path):
    path = tmp_path / "model.safetensors"
    jaxckpt.save({"a": {"w": jnp.ones(2)}, "step": 3}, path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"a.w": np.ones(2, "f4"), "step": np.array(4)}, path, metadata)
    assert jaxckpt.restore(path)["step"] == 4


@pytest.mark.parametrize(
    ("offsets", "length"),
    [
        ([0, 4, 0, 4], 4),
        ([0, 4, 8, 12], 12),
        ([0, 4, 4, 8], 7),
        ([0, 4, 4, 8], 9),
        ([0, 3, 3, 8], 8),
    ],
    ids=["overlap", "gap", "short", "long", "misfit"],
)
def test_offsets_that_do_not_tile_the_file_are_damage(tmp_path, offsets, length):
    header = {
        name: {"dtype": "F32", "shape": [1], "data_offsets": offsets[start : start + 2]}
        for name, start in (("a", 0), ("b", 2))
    }
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.restore(forged(tmp_path / "model", header, bytes(length)))


def test_an_unknown_dtype_spoils_only_its_own_leaf(tmp_path):
    header = {
        "packed": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
        "plain": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]},
    }
    path = forged(tmp_path / "model", header, b"\0\0\0\7")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"packed .* F6_E2M3"):
        jaxckpt.restore(path)
    assert jaxckpt.restore(path, select="!packed")["plain"].tolist() == [7]
