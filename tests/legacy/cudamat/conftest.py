import shutil

import numpy as np
import pytest

from tests.legacy.corpus import DATA

CASE = DATA / "cases/cudamat-lstm"
STEM = "lstm_classifier_20150101000000"


@pytest.fixture
def weights(tmp_path):
    """A copy of a trained classifier's HDF5 file, with its config beside it."""
    shutil.copy(CASE / f"{STEM}.pbtxt", tmp_path / "model.pbtxt")
    return shutil.copy(CASE / f"{STEM}.h5", tmp_path / "model.h5")


@pytest.fixture
def pbtxt(weights):
    return weights.with_suffix(".pbtxt")


@pytest.fixture
def expected():
    with np.load(CASE / "expected.npz") as file:
        return dict(file)
