import errno
import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    assert_resumes,
    content,
    damage,
    fill,
    folders,
    state_of,
)
from tests.trees import assert_identical

HOW = ["flip", "cut", "remove", "manifest"]


@pytest.mark.parametrize("how", HOW)
def test_resume_warns_of_each_damaged_step_that_it_passes_over(tmp_path, how):
    fill(tmp_path, [1, 2, 9, 10])
    damage(tmp_path / "9", how)
    damage(tmp_path / "10", how)
    before, run = content(tmp_path), jaxckpt.Run(tmp_path)
    with pytest.warns(UserWarning) as caught:
        assert_resumes(run, 2)
    assert [str(warning.message).partition(". ")[0] for warning in caught] == [
        f"Step {step} is damaged, so the run resumes from step 2" for step in (10, 9)
    ]
    assert {warning.filename.rpartition("/")[2] for warning in caught} == {"states.py"}
    assert run.steps == [1, 2]
    assert content(tmp_path) == before


@pytest.mark.parametrize("how", HOW)
def test_a_damaged_step_never_counts_toward_retention_even_after_a_restart(tmp_path, how):
    rules = {"keep_last": 2, "keep_best": ("loss", "max")}
    fill(tmp_path, [10, 20], **rules)
    damage(tmp_path / "20", how)
    with jaxckpt.Run(tmp_path, **rules) as run:
        with pytest.warns(UserWarning, match="Step 20"):
            assert_resumes(run, 10)
        run.save(25, state_of(25), metrics={"loss": 1})
    assert (run.steps, run.best) == ([10, 25], 10)
    with jaxckpt.Run(tmp_path, **rules) as run:
        assert_resumes(run, 25)
        run.save(26, state_of(26), metrics={"loss": 1})
    assert (run.steps, run.best) == ([10, 25, 26], 10)


@pytest.mark.parametrize("how", HOW)
def test_a_damaged_step_is_replaced_when_the_run_reaches_it_again(tmp_path, how):
    fill(tmp_path, [0, 2])
    damage(tmp_path / "2", how)
    with jaxckpt.Run(tmp_path, keep_last=1) as run:
        with pytest.warns(UserWarning, match="Step 2"):
            assert_resumes(run, 0)
        run.save(1, state_of(1))
        run.save(2, state_of(2))
        assert_resumes(jaxckpt.Run(tmp_path), 2)
        run.save(3, state_of(3))
    assert folders(tmp_path) == [3]


def test_if_all_steps_are_damaged_it_never_starts_afresh_unasked(tmp_path):
    fill(tmp_path, range(4))
    for step, how in enumerate(HOW):
        damage(tmp_path / str(step), how)
    run = jaxckpt.Run(tmp_path)
    for _ in range(2):
        with pytest.raises(jaxckpt.CorruptError, match=r"Every step .*\(3, 2, 1, 0\).*rewind"):
            run.resume(state_of(0))
    run.rewind(-1)
    assert (run.resume(None), folders(tmp_path)) == ((None, 0), [])


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0))
        run.save(1, state_of(1) | {"extra": np.ones(2)})
    with pytest.raises(jaxckpt.MismatchError, match="extra"):
        run.resume(state_of(0))
    assert run.steps == [0, 1]


@pytest.mark.parametrize("method", ["list", "get", "open"])
@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ECONNRESET])
def test_a_failure_to_read_is_no_reason_to_fall_back(tmp_path, monkeypatch, method, code):
    run, original = fill(tmp_path, range(2)), getattr(LocalStore, method)

    def fail(store, *arguments, **options):
        if store.location == str(tmp_path / "1"):
            raise OSError(code, "out of reach")
        return original(store, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="out of reach"):
        patch.setattr(LocalStore, method, fail)
        run.resume(state_of(0))
    assert_resumes(run, 1)


@pytest.mark.parametrize("step", [0, 1])
def test_a_restart_in_a_used_folder_is_an_error_that_points_to_rewind(tmp_path, step):
    fill(tmp_path, [0, 10, 20])
    before = content(tmp_path)
    with jaxckpt.Run(tmp_path, every=10, keep_last=1) as run:
        with pytest.raises(jaxckpt.MismatchError, match=r"already has step 20.*resume.*rewind"):
            run.save(step, state_of(step))
        assert content(tmp_path) == before
        run.rewind(-1)
        run.save(0, state_of(7))
    assert_identical(jaxckpt.restore(tmp_path), state_of(7))


def test_saving_below_a_step_that_is_still_being_written_is_an_error(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(5, state_of(5))
        with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
            run.save(4, state_of(4))


def test_rewind_deletes_the_later_steps_and_the_run_goes_on(tmp_path):
    run = fill(tmp_path, [10, 20, 30, 40], keep_last=4)
    damage(tmp_path / "40", "manifest")
    with pytest.raises(jaxckpt.NotFoundError, match=r"oldest step .* is 10"):
        run.rewind(5)
    run.rewind(25)
    assert folders(tmp_path) == [10, 20]
    assert_resumes(run, 20)
    run.save(21, state_of(21))
    assert run.steps == [10, 20, 21]


def test_a_run_can_be_moved_and_started_from_a_plain_checkpoint(tmp_path):
    jaxckpt.save(state_of(7), tmp_path / "a/7", metadata=["any", "thing"])
    fill(tmp_path / "a", [8], incremental=True)
    shutil.move(tmp_path / "a", tmp_path / "b")
    run = jaxckpt.Run(tmp_path / "b", keep_best=("loss", "min"))
    assert_resumes(run, 8)
    assert (run.steps, run.best) == ([7, 8], 8)


def test_a_save_needs_no_resume_to_pass_a_later_step_that_is_damaged(tmp_path):
    fill(tmp_path, [10, 20])
    damage(tmp_path / "20")
    assert fill(tmp_path, [15], keep_last=2).steps == [10, 15]
