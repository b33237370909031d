"""A quick, seeded round of what `fuzz_legacy.py` does at length, and what that has found."""

import pickle

import numpy as np
import pytest

from tests.fuzz import legacy_targets as targets

PICKLES = targets.plain_pickles()
FILES = targets.files(largest=20_000)
MODELS = [data for data in FILES if data.startswith(b"\x80") and b"ArrayWrapper" not in data]

HDF5 = next((targets.DATA / "cases/cudamat-lstm").glob("*.h5")).read_bytes()
FINDINGS = {
    "an HDF5 name outside its heap": HDF5[:12072] + b"\x00\x01H" + HDF5[12075:],
    "a leaf and a subtree with one path": pickle.dumps({1: np.ones(1), "1": [np.ones(1)]}),
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def test_damaged_pickle_is_read_or_refused():
    for seed in range(3000):
        targets.read_pickle(targets.damaged(PICKLES[seed % len(PICKLES)], seed))


def test_damaged_file_is_opened_or_refused(tmp_path):
    opened = [
        targets.load_file(targets.damaged(data, 3 * i + seed), tmp_path)
        for i, data in enumerate(FILES)
        for seed in range(3)
    ]
    assert set(opened) == {True, False}


def test_miswired_model_is_opened_or_refused(tmp_path):
    opened = [
        targets.load_file(targets.miswired(data, 3 * i + seed), tmp_path)
        for i, data in enumerate(MODELS)
        for seed in range(3)
    ]
    assert set(opened) == {True, False}


@pytest.mark.parametrize("finding", FINDINGS)
def test_finding_of_the_fuzzer_stays_fixed(finding, tmp_path):
    targets.read_pickle(FINDINGS[finding])
    targets.load_file(FINDINGS[finding], tmp_path)
