import json
import os
import pickle
import shutil
import subprocess
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt


@pytest.fixture(
    scope="module", params=["kept", pytest.param("fresh", marks=pytest.mark.old_libraries)]
)
def files(request, tmp_path_factory, peer_files, peer_scripts):
    if request.param == "kept":
        return peer_files / "torch"
    folder = tmp_path_factory.mktemp("torch")
    python = os.environ["JAXCKPT_TORCH_PYTHON"]
    subprocess.run([python, peer_scripts / "write_torch.py", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def expected(files):
    return json.loads((files / "expected.json").read_text())


def described(array):
    return [array.dtype.name, list(array.shape), np.asarray(array).tobytes().hex()]


def test_every_view_and_dtype_has_the_values_that_torch_reports(files, expected):
    found = jaxckpt.restore(files / "tensors.pt", to="numpy")
    assert {k: described(v) for k, v in found.items()} == expected["tensors"] | expected["newer"]


def test_the_layout_from_before_zip_files_reads_the_same(files, expected):
    found = jaxckpt.restore(files / "before_zip.pt", to="numpy")
    assert {k: described(v) for k, v in found.items()} == expected["tensors"]


@pytest.mark.parametrize("name", ["tensors.pt", "before_zip.pt", "module.pt"])
def test_tied_weights_come_back_as_one_array(files, name):
    found = jaxckpt.restore(files / name)
    assert found["head.weight"] is found["embed.weight"]


def test_views_of_one_storage_share_no_memory(files):
    found = jaxckpt.restore(files / "tensors.pt", to="numpy")
    assert not np.shares_memory(found["base"], found["transposed"])


@pytest.mark.parametrize("name", ["transposed", "permuted", "expanded", "windows"])
def test_a_view_is_sharded_on_both_axes(files, expected, grid, name):
    sharding = NamedSharding(grid, PartitionSpec("y", "x"))
    found = jaxckpt.restore(files / "tensors.pt", at=name, to=sharding)
    assert found.sharding == sharding
    assert described(found) == expected["tensors"][name]


def test_a_whole_module_gives_its_state_dict(files, expected):
    found = jaxckpt.restore(files / "module.pt", to="numpy")
    wanted = {name: expected["tensors"][name] for name in expected["model"]}
    assert {k: described(v) for k, v in found.items()} == wanted


def test_a_training_checkpoint_keeps_its_other_values(files, expected):
    found = jaxckpt.restore(files / "training.pt", select="!sparse", to="numpy")
    assert described(found["optimizer"]["state"][0]["exp_avg"]) == expected["exp_avg"]
    assert found["optimizer"]["param_groups"][0]["lr"] == 0.125
    assert found["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert (found["epoch"], found["best"], found["counts"].tolist()) == (3, 0.25, [0, 1, 2])
    assert (found["options"].name, found["options"].size) == ("café", (2, 3))


def test_a_sparse_tensor_is_refused_with_its_cure(files):
    with pytest.raises(jaxckpt.UnsupportedError, match=r'to_dense.*select="!sparse"'):
        jaxckpt.restore(files / "training.pt")


def test_dotted_names_fit_a_nested_template(files, expected):
    like = {"weight": jax.ShapeDtypeStruct((4, 4), jnp.float32), "bias": jnp.zeros(4)}
    found = jaxckpt.restore(files / "training.pt", like, at="model/layers/0")
    assert described(found["weight"]) == expected["tensors"]["layers.0.weight"]


def test_a_hub_folder_of_bin_files_opens_through_its_index(peer_files, tmp_path):
    part = "pytorch_model-00001-of-00001.bin"
    shutil.copy(peer_files / "torch/module.pt", tmp_path / part)
    index = {"weight_map": {"embed.weight": part}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert jaxckpt.inspect(tmp_path).format == "torch"
    assert jaxckpt.restore(tmp_path)["embed.weight"].shape == (8, 4)


def test_a_changed_number_fails_the_archives_checksum(peer_files, tmp_path):
    data = bytearray((peer_files / "torch/tensors.pt").read_bytes())
    expected = json.loads((peer_files / "torch/expected.json").read_text())
    data[data.index(bytes.fromhex(expected["tensors"]["base"][2]))] ^= 1
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(jaxckpt.CorruptError, match="checksum"):
        jaxckpt.restore(tmp_path / "model.pt", at="element")


def test_nothing_that_the_pickle_names_is_called(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"hook": MakesAFolder()}, 2))
        archive.writestr("model/version", "3\n")
    assert isinstance(jaxckpt.restore(tmp_path / "model.pt")["hook"], jaxckpt.Record)
    assert not (tmp_path / "called").exists()


@pytest.mark.old_libraries
def test_torch_loads_our_safetensors(tmp_path):
    names = ["bfloat16", "float16", "float32", "int8", "bool", "float8_e4m3fn", "float8_e5m2"]
    jaxckpt.save({n: jnp.eye(2, 3, dtype=n).T for n in names}, tmp_path / "model.safetensors")
    code = (
        "import json, sys, safetensors.torch as s; found = s.load_file(sys.argv[1]);"
        "print(json.dumps({k: [str(v.dtype), v.float().tolist()] for k, v in found.items()}))"
    )
    command = [os.environ["JAXCKPT_TORCH_PYTHON"], "-c", code, tmp_path / "model.safetensors"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert found == {name: [f"torch.{name}", [[1, 0], [0, 1], [0, 0]]] for name in names}
