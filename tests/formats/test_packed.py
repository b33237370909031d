"""A checkpoint in a zip, a tar or a compressed stream is read whole, or must be unpacked."""

import gzip
import lzma
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import jaxckpt
from tests.formats import writers

ARRAYS = {"a": np.arange(16, dtype="f4"), "b": np.ones((8, 2), "f4")}
READ_PACKED = [writers.npz, writers.hdf5, writers.keras, writers.pickled]
UNPACK = "[Uu]npack it first"
SLOW = pytest.mark.system


def name_of(writer):
    return getattr(writer, "__name__", None)


def packed(folder, kind):
    return shutil.make_archive(folder.with_name("packed"), kind, folder)


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "bundle").mkdir()
    return tmp_path / "bundle"


def assert_is_read_once_unpacked(archive, name, wanted):
    for read in (jaxckpt.restore, jaxckpt.inspect, jaxckpt.legacy.load):
        with pytest.raises(jaxckpt.UnsupportedError, match=UNPACK):
            read(archive)
    folder = f"{archive}.unpacked"
    shutil.unpack_archive(
        archive, folder, **({} if archive.endswith("zip") else {"filter": "data"})
    )
    assert not jaxckpt.diff(f"{folder}/{name}", wanted)


@pytest.mark.parametrize("beside", [None, "mean.npy", pytest.param("mean.pkl", marks=SLOW)])
@pytest.mark.parametrize("kind", ["zip", "gztar", pytest.param("tar", marks=SLOW)])
@pytest.mark.parametrize(
    "writer",
    [
        pytest.param(one, marks=[SLOW] if "orbax" in one.__name__ else [])
        for one in writers.FILES + writers.FOLDERS
        if one not in READ_PACKED
    ],
    ids=name_of,
)
def test_an_archive_of_a_checkpoint_must_be_unpacked(bundle, writer, kind, beside):
    writer(ARRAYS, bundle / "model")
    if beside == "mean.npy":
        np.save(bundle / beside, np.ones(2))
    elif beside:
        (bundle / beside).write_bytes(pickle.dumps(np.ones(2)))
    wanted = list(ARRAYS.values()) if writer is writers.equinox else ARRAYS
    assert_is_read_once_unpacked(packed(bundle, kind), "model", wanted)


@pytest.mark.parametrize("kind", ["zip", "xztar"])
@pytest.mark.parametrize(
    "name", ["torch/tensors.pt", "torch/before_zip.pt", "torch_kinds/first_layout.pth"]
)
def test_an_archive_of_pytorchs_file_must_be_unpacked(bundle, peer_files, name, kind):
    shutil.copy(peer_files / name, bundle / "model")
    with pytest.raises(jaxckpt.UnsupportedError, match=f"PyTorch file.*{UNPACK}"):
        jaxckpt.restore(packed(bundle, kind))


@pytest.mark.parametrize("name", ["torch_kinds/dcp", "others/split", "orbax-0.3.5"])
def test_an_archive_of_a_peers_folder_must_be_unpacked(tmp_path, peer_files, name):
    archive = shutil.make_archive(tmp_path / "packed", "tar", peer_files / name)
    with pytest.raises(jaxckpt.UnsupportedError, match=UNPACK):
        jaxckpt.restore(archive)


@pytest.mark.parametrize("compression", [gzip, lzma], ids=name_of)
@pytest.mark.parametrize(
    "writer", [writers.safetensors_file, writers.flax, writers.equinox], ids=name_of
)
def test_a_compressed_file_must_be_unpacked(tmp_path, writer, compression):
    path = writer(ARRAYS, tmp_path / "model")
    path.write_bytes(compression.compress(path.read_bytes()))
    with pytest.raises(jaxckpt.UnsupportedError, match=UNPACK):
        jaxckpt.restore(path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("writer", READ_PACKED, ids=name_of)
def test_what_old_libraries_write_too_is_read_packed(bundle, writer, kind):
    writer(ARRAYS, bundle / "model")
    assert not jaxckpt.diff(packed(bundle, kind), ARRAYS)


@pytest.mark.parametrize("writer", [writers.npz, writers.hdf5, writers.keras], ids=name_of)
def test_a_zip_with_an_npy_never_gives_a_model_as_bytes(bundle, writer):
    writer(ARRAYS, bundle / "model")
    np.save(bundle / "mean.npy", np.ones(2))
    with pytest.raises(jaxckpt.UnsupportedError, match=UNPACK):
        jaxckpt.restore(packed(bundle, "zip"))


def test_an_npz_keeps_a_member_that_is_no_model(tmp_path):
    with zipfile.ZipFile(path := writers.npz(ARRAYS, tmp_path / "m"), "a") as archive:
        archive.writestr("notes.txt", "hello")
    assert bytes(jaxckpt.restore(path)["notes.txt"]) == b"hello"


def test_a_chunk_that_begins_as_a_pickle_does_is_not_called_damaged(tmp_path):
    (tmp_path / "0").write_bytes(b"\x80\x02" + bytes(range(250, 255)))
    (tmp_path / ".zarray").write_text("{}")
    with tarfile.open(tmp_path / "packed", "w:gz") as archive:
        for name in ("0", ".zarray"):
            archive.add(tmp_path / name, f"w/{name}")
    with pytest.raises(jaxckpt.UnsupportedError, match=f"Zarr.*{UNPACK}"):
        jaxckpt.restore(tmp_path / "packed")


def test_legacy_load_sends_a_checkpoint_to_restore(tmp_path):
    path = writers.safetensors_file(ARRAYS, tmp_path / "model")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"safetensors file.*jaxckpt\.restore"):
        jaxckpt.legacy.load(path)
    assert not jaxckpt.diff(jaxckpt.restore(path), ARRAYS)
