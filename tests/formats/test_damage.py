"""Whatever happens to a file, it is read or one of our own errors comes out."""

import json
import random
import shutil

import h5py
import numpy as np
import pytest

import jaxckpt
from tests.trees import assert_identical

TREE = {"a": {"w": np.arange(12, dtype=np.float32).reshape(3, 4)}, "b": [np.arange(3), 7]}


def damaged(data, trials, seed=0):
    generator = random.Random(seed)
    for trial in range(trials):
        at = generator.randrange(len(data))
        flipped = bytes([data[at] ^ 1 << generator.randrange(8)])
        rest = data[at + 1 :]
        yield data[:at] + (flipped + rest, b"\xff" + rest, rest, b"")[trial % 4]


def write_sample(kind, folder, peer_files):
    """Return what to open, and the file in it to damage."""
    path = folder / "sample"
    if kind in ("safetensors", "flax", "npz"):
        jaxckpt.save(TREE, path, format=kind)
    elif kind == "npy":
        with open(path, "wb") as file:
            np.save(file, TREE["a"]["w"])
    elif kind == "hdf5":
        with h5py.File(path, "w", libver="latest") as file:
            file.create_dataset("a/w", data=TREE["a"]["w"], compression="gzip")
    elif kind.endswith(".pt"):
        shutil.copy(peer_files / "torch" / kind, path)
    else:
        jaxckpt.save(TREE, path, format="orbax")
        return path, path / kind
    return path, path


def sound_content(kind, peer_files):
    """Return what a sample holds before it is damaged."""
    if kind == "npy":
        return TREE["a"]["w"]
    if kind == "hdf5":
        return {"a": TREE["a"]}
    if kind.endswith(".pt"):
        reported = json.loads((peer_files / "torch/expected.json").read_text())
        names = reported["model"] if kind == "module.pt" else reported["tensors"]
        return {name: as_array(*reported["tensors"][name]) for name in names}
    return TREE


def as_array(dtype, shape, digits):
    return np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape)


KINDS = ["safetensors", "flax", "npz", "npy", "hdf5", "module.pt", "before_zip.pt"]
KINDS += ["_METADATA", "_JAXCKPT", "_CHECKPOINT_METADATA", "manifest.ocdbt"]


@pytest.mark.parametrize("trials", [20, pytest.param(120, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_only_our_own_errors_come_out(kind, trials, tmp_path, peer_files):
    path, file = write_sample(kind, tmp_path, peer_files)
    sound, refused = file.read_bytes(), 0
    for data in damaged(sound, trials):
        file.write_bytes(data)
        try:
            jaxckpt.restore(path, to="numpy")
        except jaxckpt.CheckpointError:
            refused += 1
    assert refused >= trials // 4
    file.write_bytes(sound)
    restored, expected = jaxckpt.restore(path, to="numpy"), sound_content(kind, peer_files)
    if kind.endswith(".pt"):
        # PyTorch's report does not keep the order of the names.
        restored = {name: restored[name] for name in sorted(restored)}
        expected = {name: expected[name] for name in sorted(expected)}
    assert_identical(restored, expected)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_an_npz_file_never_gives_wrong_numbers(tmp_path, stride):
    path, arrays = tmp_path / "sample.npz", {"w": TREE["a"]["w"], "b": np.arange(3)}
    np.savez_compressed(path, **arrays)
    sound = path.read_bytes()
    outcomes = set()
    for at in range(0, len(sound), stride):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 64]) + sound[at + 1 :])
        try:
            restored = jaxckpt.restore(path, to="numpy")
        except jaxckpt.CheckpointError:
            outcomes.add("refused")
        else:
            assert_identical(restored, arrays)
            outcomes.add("read")
    # Some bytes, such as those of a date, say nothing about the arrays.
    assert outcomes == {"refused", "read"}
