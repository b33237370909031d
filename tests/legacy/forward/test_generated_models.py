"""Random models over strides, padding, pools, axes and nonlinearities, beside their libraries."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxckpt import legacy
from tests.legacy.forward.comparing import arrays_in, compare, compare_gradient_graphs, exported

HERE = Path(__file__).parent
# The variable that names the library's Python, and the number of models.
GENERATORS = {
    "theano_graphs": ("JAXCKPT_THEANO_PYTHON", 40),
    "scan_graphs": ("JAXCKPT_THEANO_PYTHON", 40),
    "lasagne_networks": ("JAXCKPT_THEANO_PYTHON", 42),
    "chainer_models": ("JAXCKPT_CHAINER_PYTHON", 36),
}


def kept_models():
    for library in ("pylearn2", "lasagne0.2", "theano", "chainer"):
        with zipfile.ZipFile(HERE / "data" / f"{library}.zip") as archive:
            names = sorted(archive.namelist())
        yield from ((library, name[:-4]) for name in names if name.endswith(".pkl"))


@pytest.mark.parametrize(("library", "name"), list(kept_models()))
@pytest.mark.system
def test_kept_model_gives_the_results_of_its_library(tmp_path, library, name):
    with zipfile.ZipFile(HERE / "data" / f"{library}.zip") as archive:
        archive.extractall(tmp_path, [f"{name}.pkl", f"{name}.npz"])
    compare(tmp_path / name)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folders = {}

    def folder_of(generator):
        if generator not in folders:
            variable, count = GENERATORS[generator]
            folder = tmp_path_factory.mktemp(generator)
            flags = f"cxx=,floatX=float32,mode=FAST_COMPILE,base_compiledir={folder}/compiled"
            script = HERE / "generators" / f"{generator}.py"
            subprocess.run(
                [os.environ[variable], "-B", script, folder, str(count)],
                env=os.environ | {"THEANO_FLAGS": flags},
                check=True,
                timeout=900,
            )
            folders[generator] = folder
        return folders[generator]

    return folder_of


@pytest.mark.old_libraries
@pytest.mark.parametrize(
    ("generator", "seed"),
    [(name, seed) for name, (_, count) in GENERATORS.items() for seed in range(count)],
)
def test_new_model_gives_the_results_of_its_library(generated, generator, seed):
    compare(generated(generator) / str(seed))


@pytest.mark.old_libraries
@pytest.mark.parametrize("seed", range(16))
def test_gradient_graph_of_each_kind_of_scan_gives_the_results_of_theano(generated, seed):
    compare_gradient_graphs(generated("scan_graphs") / str(seed))


@pytest.fixture(scope="module", params=["0.3.3", "1.0.8", "1.2.2"])
def from_keras(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    (folder / ".keras").mkdir()
    settings = {
        "backend": "theano",
        "floatx": "float32",
        "epsilon": 1e-7,
        "image_dim_ordering": "th",
    }
    (folder / ".keras/keras.json").write_text(json.dumps(settings))
    variables = {
        "HOME": str(folder),
        "PYTHONPATH": os.path.join(os.environ["JAXCKPT_KERAS_FOLDER"], request.param),
        "THEANO_FLAGS": "cxx=,floatX=float32,optimizer=None,linker=py",
    }
    command = [os.environ["JAXCKPT_THEANO_PYTHON"], "-B", HERE / "generators/keras_models.py"]
    subprocess.run([*command, folder, "14"], env=os.environ | variables, check=True, timeout=900)
    return folder


@pytest.mark.old_libraries
@pytest.mark.filterwarnings("ignore:.*does not show:jaxckpt.CheckpointWarning")
@pytest.mark.parametrize("seed", range(14))
def test_new_keras_model_gives_its_results_however_it_was_saved(from_keras, seed):
    folder = from_keras / str(seed)
    inputs, outputs = arrays_in(folder / "expected.npz")
    files = sorted([*folder.rglob("*.h5"), *folder.glob("*.pkl")])
    assert len(files) >= 3
    for file in files:
        model = legacy.load(file)
        assert [one.shape[1:] for one in model.outputs[0].inputs] == [x.shape[1:] for x in inputs]
        found = jax.tree.leaves(exported(model.apply, model.params, inputs))
        for y, expected in zip(found, outputs, strict=True):
            np.testing.assert_allclose(y, expected, 1e-5, 2e-5, err_msg=str(file), strict=True)


@pytest.mark.old_libraries
def test_each_distribution_has_the_mean_and_variance_that_it_has_in_theano(tmp_path):
    flags = f"cxx=,floatX=float32,mode=FAST_COMPILE,base_compiledir={tmp_path}"
    command = [os.environ["JAXCKPT_THEANO_PYTHON"], "-B", HERE / "generators/draws.py"]
    subprocess.run(
        [*command, tmp_path / "draws"], env=os.environ | {"THEANO_FLAGS": flags}, check=True
    )
    model = legacy.load(tmp_path / "draws.pkl")
    with np.load(tmp_path / "draws.npz") as expected:
        assert len(expected) == 14
        for name, theirs in expected.items():
            ours = jax.jit(model.function(name))(model.params, key=jax.random.key(0))
            assert ours.shape == theirs.shape, name
            assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) < 0.1 * theirs.std(0)), name
            np.testing.assert_allclose(ours.var(0), theirs.var(0), rtol=0.15, err_msg=name)
