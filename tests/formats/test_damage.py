"""Whatever happens to a file, it is read or one of our own errors comes out."""

import contextlib
import random
import shutil

import h5py
import numpy as np
import pytest

import jaxckpt
from tests.trees import assert_identical

TREE = {"a": {"w": np.arange(12, dtype=np.float32).reshape(3, 4)}, "b": [np.arange(3), 7]}
TRIALS = 120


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


KINDS = ["safetensors", "flax", "npz", "npy", "hdf5", "module.pt", "before_zip.pt"]
KINDS += ["_METADATA", "_JAXCKPT", "_CHECKPOINT_METADATA", "manifest.ocdbt"]


@pytest.mark.parametrize("kind", KINDS)
def test_only_our_own_errors_come_out(kind, tmp_path, peer_files):
    path, file = write_sample(kind, tmp_path, peer_files)
    refused = 0
    for data in damaged(file.read_bytes(), TRIALS):
        file.write_bytes(data)
        try:
            jaxckpt.restore(path, to="numpy")
        except jaxckpt.CheckpointError:
            refused += 1
    assert refused >= TRIALS // 4


def test_an_npz_file_never_gives_wrong_numbers(tmp_path):
    path, arrays = tmp_path / "sample.npz", {"w": TREE["a"]["w"], "b": np.arange(3)}
    np.savez_compressed(path, **arrays)
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 64]) + sound[at + 1 :])
        with contextlib.suppress(jaxckpt.CheckpointError):
            assert_identical(jaxckpt.restore(path, to="numpy"), arrays)
