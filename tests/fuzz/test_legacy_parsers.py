"""A quick, seeded round of what `fuzz_legacy.py` does at length, and what that has found."""

import pickle

import jax
import numpy as np
import pytest

from jaxckpt import CorruptError, legacy
from tests.fuzz import legacy_targets as targets

PICKLES = targets.plain_pickles()
FILES = targets.files(largest=20_000)
MODELS = [data for data in FILES if data.startswith(b"\x80") and b"ArrayWrapper" not in data]

HDF5 = next((targets.DATA / "cases/cudamat-lstm").glob("*.h5")).read_bytes()


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("trials", [400, pytest.param(3000, marks=pytest.mark.slow)])
def test_damaged_pickle_is_read_or_refused(trials):
    assert all(targets.read_pickle(data) for data in PICKLES)
    accepted = sum(
        targets.read_pickle(targets.damaged(PICKLES[seed % len(PICKLES)], seed))
        for seed in range(trials)
    )
    # About a tenth of the damage hits only values, and so leaves a sound pickle.
    assert trials / 20 < accepted < trials / 4


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_damaged_file_is_opened_or_refused(tmp_path, rounds):
    opened = [
        targets.load_file(targets.damaged(data, 3 * i + seed), tmp_path)
        for i, data in enumerate(FILES)
        for seed in range(rounds)
    ]
    assert set(opened) == {True, False}


@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_miswired_model_is_opened_or_refused(tmp_path, rounds):
    opened = [
        targets.load_file(targets.miswired(data, 3 * i + seed), tmp_path)
        for i, data in enumerate(MODELS)
        for seed in range(rounds)
    ]
    assert set(opened) == {True, False}


def test_an_hdf5_name_outside_its_heap_is_damage(tmp_path):
    assert targets.load_file(HDF5, tmp_path)
    damaged = HDF5[:12072] + b"\x00\x01H" + HDF5[12075:]
    assert not targets.read_pickle(damaged)
    assert not targets.load_file(damaged, tmp_path)
    with pytest.raises(CorruptError, match="is damaged"):
        legacy.load(tmp_path / "model")


def test_a_leaf_and_a_subtree_with_one_path_are_both_kept(tmp_path):
    data = pickle.dumps({1: np.full(1, 2.0), "1": [np.full(1, 3.0)]})
    assert targets.read_pickle(data)
    assert targets.load_file(data, tmp_path)
    params = legacy.load(tmp_path / "model").params
    assert sorted(leaf.item() for leaf in jax.tree.leaves(params)) == [2, 3]
