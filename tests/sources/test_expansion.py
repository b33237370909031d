"""The limit on expansion holds for each opened file by itself."""

import io
import pickle

import numpy as np
import pytest

import jaxckpt
from tests.trees import assert_identical

LARGE = {"w": np.ones(1 << 18, "f4")}
SMALL = {"mean": np.ones(4, "f4")}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setenv("JAXCKPT_MAX_EXPANSION_RATIO", "2")


def npz(arrays, save=np.savez):
    stream = io.BytesIO()
    save(stream, **arrays)
    return stream.getvalue()


def test_a_small_checkpoint_in_a_pickle_is_not_charged_for_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", "1000")
    (tmp_path / "a").write_bytes(pickle.dumps({"params": npz(LARGE), "stats": npz(SMALL)}))
    restored = jaxckpt.restore(tmp_path / "a", to="numpy")
    assert_identical([restored["params"], restored["stats"]], [LARGE, SMALL])


def test_a_file_that_is_opened_twice_is_not_charged_twice(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(npz(LARGE, np.savez_compressed))
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", str(3 << 19))
    assert not jaxckpt.diff(tmp_path / "a", tmp_path / "a")
    monkeypatch.setenv("JAXCKPT_MAX_EXPANDED_BYTES", str(1 << 19))
    with pytest.raises(jaxckpt.UnsupportedError, match="once it is expanded"):
        jaxckpt.diff(tmp_path / "a", tmp_path / "a")
