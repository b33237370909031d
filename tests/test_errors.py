"""Errors carry fields, and warnings share one class."""

import pickle

import numpy as np
import pytest

import jaxckpt


def test_a_mismatch_names_its_leaves_and_an_argument_that_cures_it(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(0, {"w": np.ones(2), "head": np.ones(3)})
    like = {"w": np.zeros(2), "head": np.zeros(2)}
    with pytest.raises(jaxckpt.MismatchError, match="resume takes no at") as caught:
        run.resume(like)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.leaves, error.arguments, error.limit) == (
            ("head",),
            {"select": "!head"},
            None,
        )
    assert jaxckpt.restore(tmp_path, like, **error.arguments)["w"].tolist() == [1, 1]


def test_damage_names_its_leaf(tmp_path):
    jaxckpt.save({"a": {"w": np.ones(9)}}, tmp_path)
    next(tmp_path.glob("*.data")).write_bytes(b"")
    for call in (jaxckpt.restore, jaxckpt.verify):
        with pytest.raises(jaxckpt.CorruptError) as caught:
            call(tmp_path)
        assert caught.value.leaves == ("a/w",)


def test_a_passed_limit_names_its_variable(tmp_path, monkeypatch):
    np.save(tmp_path / "w.npy", np.ones(100))
    monkeypatch.setenv("JAXCKPT_MAX_DECLARED_BYTES", "10")
    with pytest.raises(jaxckpt.UnsupportedError) as caught:
        jaxckpt.restore(tmp_path / "w.npy")
    assert caught.value.limit == "JAXCKPT_MAX_DECLARED_BYTES"


def test_a_warning_is_ours_and_a_user_warning_and_points_to_the_caller(tmp_path):
    jaxckpt.save(np.array([1e-9], "f4"), tmp_path)
    with pytest.warns(jaxckpt.CheckpointWarning) as caught:
        jaxckpt.restore(tmp_path, dtype="float16")
    assert isinstance(caught[0].message, UserWarning) and caught[0].filename == __file__
