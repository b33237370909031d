"""Random models over strides, padding, pools, axes and nonlinearities, beside their libraries."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.legacy.forward.comparing import compare

HERE = Path(__file__).parent
# The variable that names the library's Python, and the number of models.
GENERATORS = {
    "theano_graphs": ("JAXCKPT_THEANO_PYTHON", 40),
    "lasagne_networks": ("JAXCKPT_THEANO_PYTHON", 42),
    "chainer_models": ("JAXCKPT_CHAINER_PYTHON", 36),
}


def kept_models():
    for library in ("pylearn2", "lasagne0.2", "theano", "chainer"):
        with zipfile.ZipFile(HERE / "data" / f"{library}.zip") as archive:
            names = sorted(archive.namelist())
        yield from ((library, name[:-4]) for name in names if name.endswith(".pkl"))


@pytest.mark.parametrize(("library", "name"), list(kept_models()))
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
