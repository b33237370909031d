"""A job replaces or deletes nothing that another has saved."""

import shutil

import pytest

import jaxckpt
from tests.run.states import (
    assert_resumes,
    before_each_commit,
    content,
    damage,
    fill,
    save,
    state_of,
)
from tests.stores.conftest import store  # noqa: F401
from tests.trees import assert_identical


def test_a_script_that_never_resumed_does_not_replace_the_newest_step(tmp_path):
    fill(tmp_path, [1000])
    before, second = content(tmp_path), jaxckpt.Run(tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match=r"already has step 1000.*run.rewind\(1000\)"):
        second.save(1000, state_of(2))
    assert content(tmp_path) == before
    second.rewind(1000)
    save(second, 1000, weights=2)
    assert_identical(jaxckpt.restore(tmp_path), state_of(2))


@pytest.mark.parametrize("how", ["flip", "manifest", "no manifest", "no folder"])
def test_a_damaged_or_lost_step_may_be_saved_anew(tmp_path, how):
    fill(tmp_path, [1, 2])
    if how == "no folder":
        shutil.rmtree(tmp_path / "2")
    elif how == "no manifest":
        (tmp_path / "2/manifest.msgpack").unlink()
    else:
        damage(tmp_path / "2", how)
    assert_resumes(fill(tmp_path, [2]), 2)
    assert jaxckpt.verify(tmp_path) and len(content(tmp_path / "2")) == 2


def test_two_jobs_with_interleaved_steps_do_not_delete_each_others(store):  # noqa: F811
    first, second = (jaxckpt.Run(store, every=10, keep_last=1) for _ in range(2))
    for job in (first, second):
        job.resume(state_of(0))
    save(first, 10)
    for step in (20, 21, 30):
        with pytest.raises(jaxckpt.MismatchError, match=r"step 10, which another job.*run.resume"):
            second.save(step, state_of(step))
    assert_resumes(second, 10)
    save(second, 20)
    with pytest.raises(jaxckpt.MismatchError, match="step 20, which another job"):
        save(first, 30)
    assert first.steps == [20]


@pytest.mark.parametrize("other", ["saves the step again", "rewinds and saves"])
def test_a_job_notices_another_at_or_below_its_own_step(tmp_path, other):
    run, second = fill(tmp_path, range(4), keep_last=4), jaxckpt.Run(tmp_path)
    second.rewind(3 if other == "saves the step again" else 1)
    save(second, 3 if other == "saves the step again" else 2, weights=9)
    with pytest.raises(jaxckpt.MismatchError, match="another job"):
        save(run, 4)


@pytest.mark.parametrize("theirs", [1, 2])
def test_a_job_that_is_overtaken_during_its_save_replaces_and_deletes_nothing(tmp_path, theirs):
    def overtake(folder):
        if not started:
            started.append(True)
            # A second job in this process would wait for the first.
            shutil.copytree(tmp_path / "other", tmp_path / "run", dirs_exist_ok=True)

    started, run = [], fill(tmp_path / "run", [0], keep_last=1)
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    save(jaxckpt.Run(tmp_path / "other"), theirs, weights=9)
    with before_each_commit(overtake), pytest.raises(jaxckpt.MismatchError, match="another job"):
        save(run, 2)
        save(run, 3)
    assert run.steps == sorted({0, theirs, 2})
    assert_identical(jaxckpt.restore(run.path(theirs)), state_of(9))


def test_trims_reports_deletions_and_copied_steps_are_no_second_job(tmp_path):
    run, other = fill(tmp_path / "run", [2, 3], keep_last=9), jaxckpt.Run(tmp_path / "run")
    other.trim(3, "w")
    other.report(3, {"score": 1})
    other.delete(2)
    fill(tmp_path / "backup", [1]).path(1).rename(tmp_path / "run/1")
    save(run, 3)
    save(run, 4)
    assert run.steps == [1, 3, 4]


def test_a_step_that_is_a_link_is_not_saved_through(tmp_path):
    jaxckpt.save(state_of(0), tmp_path / "pretrained")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/0").symlink_to(tmp_path / "pretrained")
    before, run = content(tmp_path / "pretrained"), jaxckpt.Run(tmp_path / "run")
    assert_resumes(run, 0)
    with pytest.warns(UserWarning, match="is a link"):
        save(run, 0, weights=9)
    assert content(tmp_path / "pretrained") == before
