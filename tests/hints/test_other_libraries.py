"""The hints that name a call of PyTorch, Keras, Grain or torchfile. The real library follows."""

import os
import shutil
import struct
import subprocess

import numpy as np
import pytest

from jaxckpt import Stateful, convert, restore, save
from tests import processes
from tests.hints.hint import Hint

pytestmark = pytest.mark.old_libraries

ROWS = [[0, 1, 2], [3, 4, 5]]


@pytest.fixture(scope="module")
def by_torch(tmp_path_factory, repository):
    """`NAME.pt` is refused, and in `NAME-cured` the real PyTorch has done as the hint says."""
    folder, script = tmp_path_factory.mktemp("torch"), "tests/hints/write_torch.py"
    save({"w": np.float32(ROWS)}, folder / "ours.safetensors")
    subprocess.run([os.environ["JAXCKPT_TORCH_PYTHON"], repository / script, folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("quantized", Hint("save its .dequantize()")),
        ("sparse", Hint("save its .to_dense()")),
        ("nested", Hint("save its .unbind()")),
        ("keyed", Hint("save a state_dict() in its place")),
        ("exported", Hint("Save torch.export.load(path).state_dict with torch.save")),
        ("sharded", Hint("is a ShardedTensor: save it with torch.distributed.checkpoint")),
        ("gathered", Hint("save its .full_tensor()")),
        ("distributed", Hint("or use torch.distributed.checkpoint")),
        ("protocol", Hint("pickle_protocol=0, which PyTorch itself cannot load. Save it again")),
    ],
)
def test_pytorch_saves_what_is_refused_in_a_form_that_is_read(by_torch, name, hint):
    with hint:
        restore(by_torch / f"{name}.pt")
    got = restore(by_torch / f"{name}-cured")
    got = got["state"][0]["momentum_buffer"] if name == "keyed" else got["w"]
    assert np.asarray(got).tolist() == ROWS


@pytest.mark.parametrize(
    ("alone", "hint"),
    [
        (False, Hint("each other's shards. Save it again with save_distributed=True")),
        (True, Hint("overwritten each other: save with save_distributed=True")),
    ],
)
def test_ranks_keep_their_shards_with_save_distributed(by_torch, repository, tmp_path, alone, hint):
    refused = repository / "tests/formats/data/torch_ranks/overwritten"
    if alone:  # This is the model's file if the second rank is the last to write it.
        (second,) = (by_torch / "ranks-cured").glob("shard-00002-*")
        refused = shutil.copy(second, tmp_path / "model.safetensors")
    with hint:
        restore(refused)
    assert restore(by_torch / "ranks-cured")["w"].tolist() == ROWS


def test_ranks_that_wrote_one_file_at_once_write_their_own(by_torch, tmp_path):
    (first,) = (by_torch / "ranks-cured").glob("shard-00001-*")
    (tmp_path / "model.safetensors").write_bytes(first.read_bytes() + bytes(24))
    with Hint("Let each write its own, with save_distributed=True"):
        restore(tmp_path / "model.safetensors")
    assert restore(by_torch / "ranks-cured")["w"].tolist() == ROWS


def test_pytorch_reads_safetensors(by_torch, tmp_path):
    with Hint("End the path in .safetensors, and read that with safetensors.torch.load_file"):
        save({"w": np.float32(ROWS)}, tmp_path / "a.pt")
    assert restore(by_torch / "ours.pt")["w"].tolist() == ROWS


BY_KERAS = """
import sys, keras, numpy as np, jaxckpt

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(3)])
arrays = jaxckpt.restore(sys.argv[1], to="numpy")
model.set_weights([arrays["kernel"], arrays["bias"]])
model.save(sys.argv[2])
print(keras.saving.load_model(sys.argv[2])(np.ones((1, 2))).tolist())
"""


def test_keras_saves_a_model_with_the_arrays(path, tmp_path):
    save({"kernel": np.float32(ROWS), "bias": np.ones(3, "f4")}, path)
    with Hint("or give them to a Keras model's set_weights and save that"):
        convert(path, file := tmp_path / "a.keras")
    variables = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    assert processes.run(BY_KERAS, path, file, env=variables) == "[[4.0, 6.0, 8.0]]\n"


def test_torchfile_reads_a_file_of_torch7(path, tmp_path):
    import torchfile

    def text(data):
        return struct.pack("<i", len(data)) + data

    def instance(number, name):
        return struct.pack("<2i", 4, number) + text(b"V 1") + text(name)

    # A table with one key. Its tensor has two sizes, two strides and an offset into its storage.
    table = struct.pack("<4i", 3, 1, 1, 2) + text(b"w")
    tensor = instance(2, b"torch.FloatTensor") + struct.pack("<i5q", 2, 2, 3, 3, 1, 1)
    storage = instance(3, b"torch.FloatStorage") + struct.pack("<q6f", 6, *range(6))
    (file := tmp_path / "a.t7").write_bytes(table + tensor + storage)
    with Hint("torchfile.load, from the package of that name, and give the arrays to jaxckpt.save"):
        restore(file)
    save({name.decode(): array for name, array in torchfile.load(file).items()}, path)
    assert restore(path)["w"].tolist() == ROWS


def test_the_iterator_of_a_grain_dataset_goes_on_where_it_was(path):
    import grain

    dataset = grain.MapDataset.range(9).to_iter_dataset(grain.ReadOptions(0, 0))
    with Hint("Of a Grain dataset, pass iter(dataset)"):
        save(Stateful(dataset), path)
    first, second = iter(dataset), iter(dataset)
    assert [next(first), next(first)] == [0, 1]
    save(Stateful(first), path)
    restore(path, Stateful(second))
    assert list(second) == [2, 3, 4, 5, 6, 7, 8]
