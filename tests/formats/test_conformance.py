"""Every format accounts for each byte and member of its input, and reads each dtype and part."""

import json
import shutil
import warnings
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.api import registry
from jaxckpt.api.opening import open_source
from jaxckpt.cli import main
from jaxckpt.stores import local
from tests.formats import writers
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)
ARRAYS = {"b": W[0], "w": W}
KEPT = [
    *("torch/tensors.pt", "torch/before_zip.pt", "torch_kinds/first_layout.pth"),
    *("torch_kinds/two_zips.pt", "torch_kinds/dcp", "others/model.keras", "others/split"),
    *("others/zarr3", "others/model.weights.h5"),
]
"""What only a library that is not at hand can write."""
WRITERS = [*writers.FILES, *writers.FOLDERS]
each_writer = pytest.mark.parametrize("write", WRITERS)


@pytest.fixture(
    params=[*WRITERS, *writers.ONE_ARRAY, *KEPT], ids=lambda one: getattr(one, "__name__", one)
)
def sample(request):
    """A writer, or the name of a kept checkpoint."""
    return request.param


@pytest.fixture
def twins(sample, tmp_path, peer_files):
    """Two copies of one checkpoint."""
    first = sample(ARRAYS, tmp_path / "first") if callable(sample) else peer_files / sample
    copy = shutil.copytree if first.is_dir() else shutil.copy
    return first, copy(first, tmp_path / "second")


def assert_all_tell_of(name, path, capsys):
    found = jaxckpt.inspect(path)
    assert [one for one, reason in found.left_out if name in one and reason], found.left_out
    assert name in repr(found) and name in repr(jaxckpt.verify(path))
    assert name in repr(jaxckpt.convert(path, path.with_name("converted")))
    assert main(["ls", str(path)]) == 0 and name in capsys.readouterr().out
    assert main(["ls", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == list(map(list, found.left_out))


def test_the_suite_has_every_format(tmp_path, peer_files):
    paths = [write(ARRAYS, tmp_path / write.__name__) for write in WRITERS + writers.ONE_ARRAY]
    found = {jaxckpt.inspect(path).format for path in (*paths, *(peer_files / one for one in KEPT))}
    named_otherwise = {"legacy", "torch.distributed", "refused", "packed"}
    assert found == {one.name for one in registry.formats()} - named_otherwise | {"numpy"}


def test_a_clean_checkpoint_leaves_nothing_out(twins):
    assert jaxckpt.inspect(twins[1]).left_out == ()
    assert not jaxckpt.diff(*twins)


REFUSE_APPENDED_BYTES = {
    writers.safetensors_file: "what follows its last array",
    writers.hub_folder: "what follows its last array",
    writers.flax: "what follows its tree",
    writers.t5x: "what follows its tree",
    writers.pickled: "is no opcode",
    writers.own: "is too long",
    writers.orbax: "Extra data",
    writers.bare_orbax: "manifest.ocdbt cannot be decoded",
    writers.zarr: "Extra data",
    "others/zarr3": "Extra data",
}
"""The checkpoints in which nothing may follow the content, with the words of the refusal."""


def test_appended_bytes_are_named_or_refused(sample, twins, capsys):
    clean, path = twins
    jaxckpt.verify(path)
    inner = ("*.distcp", "*.safetensors", "*.h5", "*.data", "checkpoint", "_METADATA")
    inner += ("w/.zarray", "layer/w/zarr.json", "manifest.ocdbt")
    file = next(f for name in inner for f in path.glob(name)) if path.is_dir() else path
    with open(file, "ab") as stream:
        stream.write(b"more weights" * 9)
    if sample in REFUSE_APPENDED_BYTES:
        with pytest.raises(jaxckpt.CorruptError, match=REFUSE_APPENDED_BYTES[sample]) as caught:
            jaxckpt.verify(path)
        assert file.name in str(caught.value)
        if sample is writers.own:
            # Its manifest locates and checks each array, so the arrays are known to be sound.
            assert_identical(jaxckpt.restore(path), ARRAYS)
        else:
            with pytest.raises(jaxckpt.CorruptError, match=REFUSE_APPENDED_BYTES[sample]):
                jaxckpt.restore(path)
        return
    assert_all_tell_of("bytes ", path, capsys)
    with pytest.warns(jaxckpt.CheckpointWarning, match="108 B"):
        jaxckpt.restore(path, to="numpy")
    assert [change.kind for change in jaxckpt.diff(clean, path).changes] == ["unread"]
    assert not jaxckpt.diff(path, path)


def test_an_extra_member_is_returned_or_named(twins, capsys):
    clean, path = twins
    if path.is_dir():
        (path / "value_head.pkl").write_bytes(b"weights")
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("value_head.pkl", b"weights")
    else:
        assert jaxckpt.inspect(path).left_out == ()  # It has no members but its arrays.
        return
    if "value_head.pkl" in repr(jaxckpt.inspect(path).tree):
        assert [change.kind for change in jaxckpt.diff(clean, path).changes] == ["added"]
        return
    assert_all_tell_of("value_head.pkl", path, capsys)
    is_own = jaxckpt.inspect(path).format == "jaxckpt"  # Its manifest says what belongs to it.
    with warnings.catch_warnings(record=True, action="always") as caught:
        jaxckpt.restore(path, to="numpy")
    assert ["value_head.pkl" in str(one.message) for one in caught] == [True] * (not is_own)
    assert bool(jaxckpt.diff(clean, path)) is not is_own


@each_writer
@pytest.mark.parametrize("name", ARRAYS)
def test_diff_sees_one_changed_value(tmp_path, write, name):
    changed = ARRAYS[name].copy()
    changed.flat[-1] += 1
    paths = write(ARRAYS, tmp_path / "a"), write(ARRAYS | {name: changed}, tmp_path / "b")
    assert [(one.kind, one.count) for one in jaxckpt.diff(*paths).changes] == [("changed", 1)]


@pytest.mark.parametrize("kept", KEPT[:-2])
def test_diff_sees_a_changed_value_in_a_kept_file(peer_files, kept):
    leaves, structure = jax.tree.flatten(jaxckpt.restore(peer_files / kept, to="numpy"))
    last = max(n for n, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) in ("f4", "i8"))
    leaves[last] = leaves[last] + 1
    assert len(jaxckpt.diff(peer_files / kept, structure.unflatten(leaves)).changes) == 1


@each_writer
def test_each_dtype_comes_back(tmp_path, write):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32"
    arrays = {name: W.astype(name) for name in [*names.split(), "float64", "complex64"]}
    if write is writers.safetensors_file:
        arrays["float8"] = W.astype(jnp.float8_e4m3fn)
    found = jaxckpt.restore(write(arrays, tmp_path / "a"), jax.tree.map(np.zeros_like, arrays))
    for name, array in arrays.items():
        assert (found[name].dtype, found[name].tobytes()) == (array.dtype, array.tobytes())


@each_writer
def test_a_part_is_read_right(tmp_path, write, grid):
    big = np.arange(64 * 64, dtype="f4").reshape(64, 64)
    sharding = NamedSharding(grid, PartitionSpec("y", "x"))
    like = {"b": jnp.ones(6), "w": jax.ShapeDtypeStruct(big.shape, big.dtype, sharding=sharding)}
    path = write({"b": W[0], "w": big}, tmp_path / "a")
    found = jaxckpt.restore(path, like, select="w")
    assert (found["w"].sharding, found["b"].sum()) == (sharding, 6)
    np.testing.assert_array_equal(found["w"], big)
    with open_source(path) as source:
        number = [spec.shape for spec in source.outline.arrays].index(big.shape)
        (part,) = source.read([(number, ((5, 22), (9, 10)))])
    np.testing.assert_array_equal(part, big[5:22, 9:10])


@pytest.mark.parametrize("write", [*writers.FILES[:4], writers.hub_folder, writers.own])
def test_a_small_leaf_costs_few_bytes(tmp_path, write, monkeypatch):
    path = write({"b": W[0], "w": np.ones((1024, 1024), "f4")}, tmp_path / "a")
    counts, read_at = [], local.read_at
    monkeypatch.setattr(local, "read_at", lambda *a: counts.append(read_at(*a)) or counts[-1])
    jaxckpt.restore(path, at="0" if write is writers.equinox else "b")
    assert 0 < sum(counts) < 100_000
