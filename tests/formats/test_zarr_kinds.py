"""The Zarr arrays that zarr-python writes, and TensorStore cannot read."""

import json
import pickle

import numcodecs
import numpy as np
import pytest
import zarr
from jax.sharding import NamedSharding, PartitionSpec
from zarr.codecs import numcodecs as wrapped

import jaxckpt
from tests.formats import writers
from tests.trees import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::Warning:zarr.*", "ignore:Numcodecs codecs")

W = np.arange(24, dtype="f4").reshape(4, 6)


def group_with(path, version, **extra):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("w", data=W)
    return group.create_array("extra", **extra)


def restore(path, **options):
    return jaxckpt.restore(path, to="numpy", **options)


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_unreadable_alone(path, reason):
    with pytest.raises(jaxckpt.UnsupportedError, match=reason) as caught:
        restore(path)
    assert caught.value.leaves == ("extra",)
    assert_identical(restore(path, **caught.value.arguments), {"w": W})
    assert [name for name, _ in jaxckpt.inspect(path).left_out] == ["extra"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "values",
    [
        np.array(["2026-01-01", "NaT", "1970-01-02"], "datetime64[D]"),
        np.array([1, -2, 3], "timedelta64[ms]"),
        np.array(["a", "été", ""]),
        np.array([b"a", b"bcd", b""]),
        np.array([(1, 2.5), (3, 4.5), (5, 6.5)], [("n", "i4"), ("x", "f8")]),
    ],
    ids=lambda values: values.dtype.kind,
)
def test_dates_text_and_records_are_read(tmp_path, version, values):
    group_with(tmp_path, version, data=values, chunks=(2,))
    assert_identical(restore(tmp_path), {"extra": values, "w": W})


@pytest.mark.parametrize("version", [2, 3])
def test_text_of_varying_length_is_an_array_that_can_be_converted(tmp_path, version):
    words = [["a", "été"], ["", "longest"]]
    group_with(tmp_path / "zarr", version, shape=(2, 2), dtype=str)[...] = words
    jaxckpt.convert(tmp_path / "zarr", tmp_path / "ours")
    assert restore(tmp_path / "ours")["extra"].tolist() == words


@pytest.mark.parametrize(("dtype", "items"), [(str, ["a\0", "b"]), ("bytes", [b"a\0", b"\xff"])])
def test_items_that_numpy_would_shorten_come_back_as_a_list(tmp_path, dtype, items):
    group_with(tmp_path, 3, shape=(2,), dtype=dtype)[...] = np.array(items, object)
    assert restore(tmp_path)["extra"] == items


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (3, lambda: {"compressors": wrapped.Zlib()}),
        (3, lambda: {"compressors": wrapped.LZ4(), "shards": (4, 6)}),
        (2, lambda: {"compressors": numcodecs.LZMA(preset=0), "order": "F"}),
        (2, lambda: {"filters": numcodecs.Delta("f4")}),
    ],
)
def test_other_codecs_are_read_by_region(tmp_path, grid, version, options):
    group_with(tmp_path, version, data=W, chunks=(2, 2), **options())
    sharding = NamedSharding(grid, PartitionSpec("y"))
    assert jaxckpt.restore(tmp_path, at="extra", to=sharding).tolist() == W.tolist()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"codecs": [{"name": "bytes"}, {"name": "newest"}]}, "uses the codec 'newest'"),
        ({"data_type": {"name": "quaternion"}}, "quaternion"),
        ({"chunk_grid": {"name": "hexagonal", "configuration": {}}}, "hexagonal"),
    ],
)
def test_an_extension_that_no_reader_has_is_unreadable_alone(tmp_path, fields, reason):
    group_with(tmp_path, 3, data=W)
    edit(tmp_path / "extra" / "zarr.json", **fields)
    assert_unreadable_alone(tmp_path, reason)


def test_a_pickle_in_a_chunk_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    group_with(tmp_path, 2, data=np.ones(1), compressors=None)
    edit(tmp_path / "extra" / ".zarray", filters=[{"id": "pickle"}])
    (tmp_path / "extra" / "0").write_bytes(pickle.dumps(Trap()))
    assert_unreadable_alone(tmp_path, "pickled Python objects")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("values", "fill"), [([0.0, 0.0, 1.0], 0), ([False, False, True], False), (["", "", "a"], "")]
)
def test_absent_chunks_with_no_fill_value_are_left_to_the_user(tmp_path, values, fill):
    group_with(tmp_path, 2, data=np.array(values), chunks=(2,), fill_value=None)
    assert_unreadable_alone(tmp_path, f'set "fill_value" to {json.dumps(fill)} in extra/.zarray')
    edit(tmp_path / "extra" / ".zarray", fill_value=fill)
    assert restore(tmp_path)["extra"].tolist() == values


def test_no_fill_value_is_needed_where_every_chunk_is_there(tmp_path):
    group_with(tmp_path, 2, data=W, chunks=(3, 4), fill_value=None)
    assert_identical(restore(tmp_path, at="extra"), W)


@pytest.mark.parametrize("is_text", [False, True])
def test_a_chunk_that_is_cut_short_is_damage_of_that_array_alone(tmp_path, is_text):
    dtype = str if is_text else "f4"
    array = group_with(tmp_path, 3, shape=(2,), dtype=dtype, compressors=wrapped.Zlib())
    array[...] = ["a", "b"] if is_text else [1, 2]
    chunk = tmp_path / "extra" / "c" / "0"
    chunk.write_bytes(chunk.read_bytes()[:5])
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(tmp_path)
    assert caught.value.leaves == ("extra",)
    assert_identical(restore(tmp_path, **caught.value.arguments), {"w": W})


@pytest.mark.parametrize("content", ['{"shape": [4', "[]", '{"node_type": "array"}'])
def test_a_broken_description_is_damage(tmp_path, content):
    group_with(tmp_path, 3, data=W)
    (tmp_path / "extra" / "zarr.json").write_text(content)
    with pytest.raises(jaxckpt.CorruptError, match=r"extra/zarr\.json"):
        restore(tmp_path)


def test_an_unreadable_array_hides_no_damage_of_another(tmp_path):
    writers.zarr({"a": W, "b": W}, tmp_path)
    edit(tmp_path / "a" / ".zarray", compressor={"id": "newest"})
    with pytest.raises(jaxckpt.UnsupportedError, match="'newest'"):
        jaxckpt.verify(tmp_path)
    (tmp_path / "b" / "0.0").unlink()
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(tmp_path)
    assert caught.value.leaves == ("b",)


def test_too_much_text_blocks_only_itself_until_the_limit_is_raised(tmp_path, monkeypatch):
    group_with(tmp_path, 3, shape=(100,), dtype=str)[...] = ["a"] * 100
    monkeypatch.setenv("JAXCKPT_MAX_NODES", "50")
    assert_unreadable_alone(tmp_path, "JAXCKPT_MAX_NODES")
    monkeypatch.setenv("JAXCKPT_MAX_NODES", "100")
    assert restore(tmp_path)["extra"].tolist() == ["a"] * 100


def test_a_group_may_have_an_array_that_is_named_like_a_step(tmp_path):
    zarr.open_group(tmp_path, mode="w").create_array("step_1", data=W)
    assert_identical(restore(tmp_path), {"step_1": W})
