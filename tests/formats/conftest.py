import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh


@pytest.fixture(scope="session")
def grid():
    """A mesh of 2 by 4 devices."""
    return Mesh(np.array(jax.devices("cpu")).reshape(2, 4), ("x", "y"))


@pytest.fixture(scope="session")
def peer_files():
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def peer_scripts():
    return Path(__file__).parent / "peers"


def written_by(python, script, tmp_path_factory):
    folder = tmp_path_factory.mktemp(script)
    subprocess.run([python, Path(__file__).parent / "peers" / script, folder], check=True)
    return folder


KEPT_OR_FRESH = ["kept", pytest.param("fresh", marks=pytest.mark.old_libraries)]


@pytest.fixture(scope="session")
def fresh_torch_kinds(tmp_path_factory):
    return written_by(os.environ["JAXCKPT_TORCH_PYTHON"], "write_torch_kinds.py", tmp_path_factory)


@pytest.fixture(scope="session", params=KEPT_OR_FRESH)
def torch_kinds(request, peer_files):
    """PyTorch's less plain files."""
    is_kept = request.param == "kept"
    return peer_files / "torch_kinds" if is_kept else request.getfixturevalue("fresh_torch_kinds")


@pytest.fixture(scope="session", params=KEPT_OR_FRESH)
def others(request, peer_files, tmp_path_factory):
    """The files of Keras, Zarr and Grain."""
    if request.param == "kept":
        return peer_files / "others"
    return written_by(sys.executable, "write_others.py", tmp_path_factory)
