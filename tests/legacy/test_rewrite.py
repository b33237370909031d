import errno
import gzip
import lzma
import os
import pickle
import re
import shutil
import subprocess
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import CheckpointError, MismatchError, UnsupportedError, legacy, pickles
from tests.legacy.corpus import DATA, fingerprints, paths

CASES = DATA / "cases"
GPU_FILES = sorted(
    file
    for case in CASES.iterdir()
    for file in (case / "model.pkl", case / "model.zip")
    if file.exists() and re.search("gpu|cupy|cudnn", case.name)
)


def classes(path):
    nodes = pickles.walk(legacy.objects(path))
    return Counter(node.full_name for node in nodes if isinstance(node, pickles.Instance))


@pytest.mark.parametrize(
    "file", [*GPU_FILES, DATA / "lasagne-cudnn/model.pkl"], ids=lambda f: f.parent.name
)
@pytest.mark.sampled(5)
def test_rewritten_file_has_the_same_model_and_no_gpu_class(file, tmp_path):
    before = file.read_bytes()
    summary = legacy.rewrite(file, tmp_path / "cpu")
    gpu, cpu = legacy.load(file), legacy.load(tmp_path / "cpu")
    assert (paths(cpu), cpu.history) == (paths(gpu), gpu.history)
    assert fingerprints(cpu.params) == fingerprints(gpu.params)
    assert not [
        name for name in classes(tmp_path / "cpu") if re.search("(?i)gpu|cuda|cupy|dnn", name)
    ]
    assert all(name in str(summary) for name in summary.changes)
    assert summary.changes
    assert file.read_bytes() == before


def test_gpu_random_state_becomes_the_integers_that_it_is(tmp_path):
    file = CASES / "pylearn2-dae-gpu/model.pkl"
    legacy.rewrite(file, tmp_path / "cpu")
    gpu, cpu = (
        legacy.load(path).state["corruptor"]["s_rng"]["state_updates"][0][0]
        for path in (file, tmp_path / "cpu")
    )
    assert (gpu.dtype, cpu.dtype, cpu.shape[1]) == (np.float32, np.int32, 6)
    assert cpu.tobytes() == gpu.tobytes()


def test_wrappers_survive(written, tmp_path):
    out = tmp_path / "out"
    legacy.rewrite(written(gzip.compress(pickle.dumps([1]) + pickle.dumps(np.ones(2)))), out)
    with gzip.open(out) as file:
        assert (pickle.load(file), pickle.load(file).tolist()) == ([1], [1, 1])
    legacy.rewrite(CASES / "theano-zip-gpu/model.zip", out)
    with zipfile.ZipFile(out) as new, zipfile.ZipFile(CASES / "theano-zip-gpu/model.zip") as old:
        assert new.namelist() == old.namelist()
        assert b"cuda_ndarray" not in new.read("pkl")
    legacy.rewrite(DATA / "blocks/brick.tar.xz", out)
    with lzma.open(out) as file, tarfile.open(fileobj=file) as archive:
        assert archive.getnames() == ["_parameters", "_pkl"]


def test_arrays_of_side_files_move_into_the_pickle(tmp_path):
    legacy.rewrite(DATA / "joblib/old.pkl", tmp_path / "whole")
    np.testing.assert_array_equal(
        legacy.load(tmp_path / "whole").params["w"], np.arange(12.0).reshape(3, 4).T
    )


def test_op_without_a_counterpart_is_named_and_nothing_is_written(written, tmp_path):
    data = (CASES / "theano-tutorial-gpu/model.pkl").read_bytes()
    source, old = written(data.replace(b"HostFromGpu", b"GpuFlatten")), written(b"old", "cpu")
    with pytest.raises(UnsupportedError, match=r"theano\.sandbox\.cuda\.basic_ops\.GpuFlatten"):
        legacy.rewrite(source, old)
    assert (old.read_bytes(), len(os.listdir(tmp_path))) == (b"old", 2)


def test_full_disk_names_the_output_and_keeps_the_old_file(written, tmp_path, monkeypatch):
    def fail(pickle, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pickles, "write", fail)
    with pytest.raises(OSError, match=r"No space.*cpu\.pkl"):
        legacy.rewrite(GPU_FILES[0], written(b"old", "cpu.pkl"))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_input_is_never_the_output(tmp_path):
    source = Path(shutil.copy(GPU_FILES[0], tmp_path))
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(CheckpointError, match="both the input and the output"):
        legacy.rewrite(source, tmp_path / "link")


def test_cpu_file_becomes_like_its_gpu_twin(tmp_path):
    legacy.rewrite(CASES / "theano-function/model.pkl", tmp_path / "gpu", device="gpu")
    ours, twin = (
        legacy.objects(tmp_path / "gpu"),
        legacy.objects(CASES / "theano-function-gpu/model.pkl"),
    )

    def spelling(net):
        weight = net["hidden"]["W"]
        reader = net["W_prime"]["owner"]["inputs"][0]["owner"]
        assert reader["inputs"][0] is weight
        parts = (
            weight,
            weight["type"],
            weight["container"]["type"],
            weight["container"]["storage"][0],
        )
        return [(part.full_name, sorted(part.attrs)) for part in (*parts, reader, reader["op"])]

    assert spelling(ours) == spelling(twin)


def test_gpu_is_refused_where_nothing_can_move(tmp_path):
    with pytest.raises(UnsupportedError, match="no float32 Theano shared variable"):
        legacy.rewrite(CASES / "chainer-chain/model.pkl", tmp_path / "gpu", device="gpu")


def run_in_old_library(variable, rewritten, tmp_path):
    flags = f"cxx=,floatX=float32,mode=FAST_COMPILE,base_compiledir={tmp_path}"
    script = Path(__file__).with_name("run_in_old_library.py")
    result = subprocess.run(
        [os.environ[variable], script, *(path for pair in rewritten.items() for path in pair)],
        env={**os.environ, "THEANO_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert result.stdout.count("passed") == len(rewritten), result.stderr


@pytest.mark.old_libraries
@pytest.mark.parametrize(
    ("variable", "pattern", "count"),
    [
        ("JAXCKPT_THEANO_PYTHON", r"(theano-[a-z]+|lasagne-(conv|dense))-gpu", 6),
        ("JAXCKPT_CHAINER_PYTHON", r"chainer-.*-cupy", 2),
    ],
)
def test_real_library_loads_runs_and_trains_the_rewritten_file(variable, pattern, count, tmp_path):
    files = [file for file in GPU_FILES if re.fullmatch(pattern, file.parent.name)]
    assert len(files) == count
    rewritten = {file.parent: tmp_path / f"{file.parent.name}{file.suffix}" for file in files}
    for file in files:
        legacy.rewrite(file, rewritten[file.parent])
    run_in_old_library(variable, rewritten, tmp_path)


@pytest.mark.old_libraries
def test_real_theano_runs_a_model_that_went_to_the_gpu_and_back(tmp_path):
    case = CASES / "theano-function"
    legacy.rewrite(case / "model.pkl", tmp_path / "gpu.pkl", device="gpu")
    legacy.rewrite(tmp_path / "gpu.pkl", tmp_path / "cpu.pkl")
    run_in_old_library("JAXCKPT_THEANO_PYTHON", {case: tmp_path / "cpu.pkl"}, tmp_path)


def doubled(params):
    return jax.tree.map(lambda leaf: jnp.asarray(2 * np.asarray(leaf) + 1), params)


WRITABLE = [
    *sorted(CASES.glob("*/model.pkl")),
    CASES / "theano-zip-gpu/model.zip",
    CASES / "chainer-chain/model.npz",
    DATA / "blocks/brick.tar.xz",
]


@pytest.mark.parametrize("file", WRITABLE, ids=lambda file: f"{file.parent.name}/{file.name}")
@pytest.mark.sampled(3)
def test_changed_parameters_are_written_back_and_the_state_stays(file, tmp_path):
    model = legacy.load(file)
    params = doubled(model.params)
    written = legacy.rewrite(file, tmp_path / "new", params=params)
    legacy.rewrite(file, tmp_path / "same", model.params)
    new, same = legacy.load(tmp_path / "new"), legacy.load(tmp_path / "same")
    assert written.changes["parameter"] == len(jax.tree.leaves(params))
    expected = jax.tree.map(lambda a, b: np.asarray(a, b.dtype), params, model.params)
    assert fingerprints(new.params) == fingerprints(expected)
    assert fingerprints(same.params) == fingerprints(model.params)
    assert fingerprints(new.state) == fingerprints(same.state)


def test_parameters_that_do_not_fit_are_all_named_and_nothing_is_written(tmp_path):
    file = CASES / "theano-tutorial-gpu/model.pkl"
    params = legacy.load(file).params
    params["hidden"] = {"W": params["hidden"]["W"].T, "bias": params["hidden"]["b"]}
    with pytest.raises(MismatchError) as raised:
        legacy.rewrite(file, tmp_path / "new", params=params)
    assert sorted(raised.value.leaves) == ["hidden/W", "hidden/b", "hidden/bias"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int32, bool])
def test_parameters_that_were_only_rounded_are_written_back(written, tmp_path, dtype):
    weights = np.float32([0.1, 0.7, -1.3])
    legacy.rewrite(written({"w": weights}), tmp_path / "new", {"w": weights.astype(dtype)})
    found = pickle.loads((tmp_path / "new").read_bytes())["w"]
    assert (found.dtype, found.tolist()) == ("f4", weights.astype(dtype).astype("f4").tolist())


def test_a_float64_that_has_only_been_through_jax_keeps_its_bits(written, tmp_path):
    file = written({"kept": np.array([0.1, 0.2]), "trained": np.array([0.3])})
    legacy.rewrite(file, tmp_path / "new", {"kept": jnp.array([0.1, 0.2]), "trained": jnp.ones(1)})
    found = pickle.loads((tmp_path / "new").read_bytes())
    assert {k: v.tolist() for k, v in found.items()} == {"kept": [0.1, 0.2], "trained": [1.0]}


@pytest.mark.old_libraries
@pytest.mark.parametrize("name", ["theano-function-gpu", "lasagne-conv-gpu"])
def test_real_theano_gives_the_output_of_a_model_that_was_tuned_in_jax(name, tmp_path):
    case = shutil.copytree(CASES / name, tmp_path / "case")
    model = legacy.load(case / "model.pkl")
    fn = model.function(model.outputs[0].path)
    with np.load(case / "expected.npz") as expected:
        x, before, params = expected["x"], expected["y"], model.params
    for _ in range(5):
        gradients = jax.grad(lambda params: -jnp.log(fn(params, x)[:, 0]).mean())(params)
        params = jax.tree.map(lambda leaf, gradient: leaf - 0.1 * gradient, params, gradients)
    assert np.abs(fn(params, x) - before).max() > 0.05
    np.savez(case / "expected.npz", x=x, y=fn(params, x))
    legacy.rewrite(case / "model.pkl", tmp_path / "tuned.pkl", params=params)
    run_in_old_library("JAXCKPT_THEANO_PYTHON", {case: tmp_path / "tuned.pkl"}, tmp_path)


CALL = """
import cPickle, sys, numpy, theano
# The file's ops and its linker remember that its author had a compiler.
off = property(lambda self: False, lambda self, value: None)
theano.Op._op_use_c_code = theano.gof.vm.VM_Linker.use_cloop = off
function = cPickle.load(open(sys.argv[1], "rb"))
numpy.save(sys.argv[2], function(numpy.load(sys.argv[2])))
"""


@pytest.mark.shared
@pytest.mark.old_libraries
def test_real_theano_pools_and_takes_the_gradient_where_cudnn_did(shared, tmp_path):
    file, array = shared / "legacy/public/theano-gpu-function-pool.pkl", tmp_path / "array.npy"
    changes = legacy.rewrite(file, tmp_path / "cpu.pkl").changes
    assert changes["GpuDnnPool"] and changes["GpuDnnPoolGrad"]
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 6)).astype(np.float32)
    np.save(array, x)
    flags = f"cxx=,floatX=float32,mode=FAST_COMPILE,base_compiledir={tmp_path}"
    command = [os.environ["JAXCKPT_THEANO_PYTHON"], "-c", CALL, tmp_path / "cpu.pkl", array]
    subprocess.run(command, env=os.environ | {"THEANO_FLAGS": flags}, check=True)
    model = legacy.load(file)
    (expected,) = jax.tree.leaves(model.function("")(model.params, x))
    assert np.any(expected)
    np.testing.assert_allclose(np.load(array).reshape(x.shape), expected, atol=1e-6)
