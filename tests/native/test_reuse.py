"""`base=`: unchanged bytes are not written again, and each checkpoint stands alone."""

import errno
import os
import shutil

import jax
import numpy as np
import pytest

import jaxckpt
from benchmarks import workloads
from tests.trees import assert_identical


@pytest.fixture
def state():
    rng = np.random.default_rng(0)
    return {f"w{i}": rng.standard_normal(1 << 19, np.float32) for i in range(12)}


def added_bytes(folder):
    return sum(f.stat().st_size for f in folder.iterdir() if f.stat().st_nlink == 1)


def test_unchanged_bytes_are_shared_and_either_checkpoint_can_be_deleted(state, tmp_path):
    jaxckpt.save(state, tmp_path / "a")
    changed = {name: jax.numpy.asarray(array) for name, array in state.items()}
    changed["w3"] = changed["w3"].at[-1].add(1)
    jaxckpt.save(changed, tmp_path / "b", base=tmp_path / "a")
    assert added_bytes(tmp_path / "b") < 1.1 * state["w3"].nbytes
    assert_identical(jaxckpt.restore(tmp_path / "a"), state)
    shutil.rmtree(tmp_path / "a")
    jaxckpt.verify(tmp_path / "b")
    assert_identical(jaxckpt.restore(tmp_path / "b"), changed)


def test_checkpoint_can_be_its_own_base(state, tmp_path):
    jaxckpt.save(state, tmp_path, compress=True)
    inodes = {file.stat().st_ino for file in tmp_path.glob("*.data")}
    renamed = {f"new {name}": array for name, array in reversed(state.items())}
    jaxckpt.save(renamed, tmp_path, base=tmp_path)
    assert {file.stat().st_ino for file in tmp_path.glob("*.data")} == inodes
    assert_identical(jaxckpt.restore(tmp_path), renamed)


def test_same_bytes_under_another_dtype_and_shape_come_back_right(tmp_path):
    values = np.arange(1 << 18, dtype="i4")
    jaxckpt.save([values], tmp_path / "a", compress=True)
    views = [values.view("u2"), values.view("f4").reshape(512, -1), values.copy()]
    jaxckpt.save(views, tmp_path / "b", base=tmp_path / "a")
    assert_identical(jaxckpt.restore(tmp_path / "b"), views)


def test_long_chain_does_not_hoard_dead_bytes(state, tmp_path):
    jaxckpt.save(state, tmp_path)
    for name in state:
        state[name] = state[name] + 1
        jaxckpt.save(state, tmp_path, base=tmp_path)
        assert sum(f.stat().st_size for f in tmp_path.glob("*.data")) <= 2 * 12 * 2**21
    assert_identical(jaxckpt.restore(tmp_path), state)


def test_without_hard_links_the_save_is_a_full_one(state, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    jaxckpt.save(state, tmp_path / "a")
    monkeypatch.setattr(os, "link", refuse)
    jaxckpt.save(state, tmp_path / "b", base=tmp_path / "a")
    assert_identical(jaxckpt.restore(tmp_path / "b"), state)


def test_base_that_failed_a_check_is_not_built_on(state, tmp_path):
    jaxckpt.save(state, tmp_path / "a")
    with next((tmp_path / "a").glob("*.data")).open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.verify(tmp_path / "a")
    with pytest.warns(UserWarning, match="damaged"):
        jaxckpt.save(state, tmp_path / "b", base=tmp_path / "a")
    assert_identical(jaxckpt.restore(tmp_path / "b"), state)


def test_missing_base_is_an_error(state, tmp_path):
    with pytest.raises(jaxckpt.NotFoundError, match="base"):
        jaxckpt.save(state, tmp_path / "b", base=tmp_path / "a")
    assert not (tmp_path / "b").exists()


@pytest.mark.system
def test_five_changed_leaves_of_444_add_under_five_percent(tmp_path):
    state = workloads.large(workloads.SIZES["full"])
    jaxckpt.save(state, tmp_path / "a")
    full = added_bytes(tmp_path / "a")
    jaxckpt.save(changed := workloads.finetuned(state), tmp_path / "b", base=tmp_path / "a")
    print(f"added {added_bytes(tmp_path / 'b') / full:.2%}")
    assert len(state) == 444 and added_bytes(tmp_path / "b") < 0.05 * full
    assert_identical(jaxckpt.restore(tmp_path / "b"), changed)
