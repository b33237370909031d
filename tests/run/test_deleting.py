"""Retention and `rewind` delete all that they should, and nothing else."""

import errno
import os
import shutil
import time

import pytest

import jaxckpt
from jaxckpt.runfolder import steps
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    ELSEWHERE,
    MANIFEST,
    assert_resumes,
    content,
    damage,
    fill,
    folders,
    half_copy,
    hide,
    kill_save,
    state_of,
    unfinish,
    write_orbax,
)

THEIR_SAVE = f"{ELSEWHERE}-1-{'0' * 12}"


@pytest.mark.parametrize("target", ["sound", "unfinished", "being overwritten", "marked"])
def test_nothing_is_cleared_through_a_step_that_is_a_link(tmp_path, target):
    jaxckpt.save(state_of(0), theirs := tmp_path / "theirs")
    if target == "unfinished":
        unfinish(theirs, ELSEWHERE)
    elif target != "sound":
        name = f".damaged-{THEIR_SAVE}" if target == "marked" else f"{THEIR_SAVE}-0-0.data"
        (theirs / name).touch()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/0").symlink_to(theirs)
    before = content(theirs)
    assert fill(tmp_path / "run", [1, 2], keep_last=1).steps[-1] == 2
    assert content(theirs) == before


def test_a_killed_save_of_another_machine_goes_though_the_run_keeps_all_steps(tmp_path):
    fill(tmp_path, [0])
    kill_save(tmp_path, 1, ELSEWHERE)
    fill(tmp_path, [2])
    assert folders(tmp_path) == [0, 2]


def test_the_newest_finite_step_stays_when_the_rules_come_later(tmp_path):
    fill(tmp_path, range(3))
    run = jaxckpt.Run(tmp_path, keep_last=1)
    with pytest.warns(UserWarning, match="so step 2, the newest"), run:
        run.save(3, state_of(3), metrics={"loss": float("nan")})
    assert run.steps == [2, 3]


def test_a_step_that_another_run_finds_damaged_loses_its_place(tmp_path):
    run = fill(tmp_path, range(2), keep_last=2)
    damage(tmp_path / "1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert_resumes(jaxckpt.Run(tmp_path), 0)
    run.save(2, state_of(2))
    assert run.steps == [0, 2]


def test_a_damaged_step_keeps_its_mark_through_any_number_of_restarts(tmp_path, monkeypatch):
    fill(tmp_path, range(2))
    damage(tmp_path / "1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert_resumes(jaxckpt.Run(tmp_path), 0)
    for step in (2, 3):
        fill(tmp_path, [step], keep_last=9)
        monkeypatch.setattr(steps, "_damaged", {})
    assert jaxckpt.Run(tmp_path).steps == [0, 2, 3]


def test_damage_in_one_run_is_not_held_against_its_copy(tmp_path):
    fill(tmp_path / "a", range(2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    damage(tmp_path / "a/1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert_resumes(jaxckpt.Run(tmp_path / "a"), 0)
    assert fill(tmp_path / "b", [2]).steps == [0, 1, 2]
    assert not list(tmp_path.glob("b/[0-9]/.*"))


@pytest.mark.parametrize(("age", "kept"), [(60, [0, 1]), (2 * 24 * 3600, [1])])
def test_a_follower_on_another_machine_holds_a_step_for_a_day(tmp_path, age, kept):
    run = fill(tmp_path, [0], keep_last=1)
    (lease := tmp_path / f"0/{THEIR_SAVE}-lease.tmp").touch()
    os.utime(lease, (time.time() - age,) * 2)
    run.save(1, state_of(1))
    run.wait()
    assert folders(tmp_path) == kept


@pytest.mark.parametrize("how", ["damaged", "unfinished", "no data files", "a manifest alone"])
def test_rewind_leaves_nothing_of_a_step_in_any_condition(tmp_path, how):
    run = fill(tmp_path, range(2))
    if how == "unfinished":
        unfinish(tmp_path / "1", ELSEWHERE)
    elif how == "no data files":
        jaxckpt.save({"n": 1}, tmp_path / "1")
        (tmp_path / "1/.DS_Store").touch()
    else:
        damage(tmp_path / "1", "manifest")
    if how == "a manifest alone":
        damage(tmp_path / "1", "remove")
    run.rewind(0)
    left = [path.name for path in tmp_path.glob("1/*")]
    assert (left, folders(tmp_path)) == (
        ([".DS_Store"], [0, 1]) if how == "no data files" else ([], [0])
    )


def test_rewind_leaves_what_is_not_ours(tmp_path):
    run = fill(tmp_path / "run", [0])
    jaxckpt.save(state_of(1), tmp_path / "run/step_1")
    (tmp_path / "run/2").mkdir()
    (tmp_path / "run/2" / MANIFEST).write_text("theirs")
    (tmp_path / "run/2/shard").write_text("theirs")
    before = content(tmp_path)
    run.rewind(0)
    assert content(tmp_path) == before


def test_rewind_does_not_leave_a_step_that_it_cannot_look_at_in_silence(tmp_path, monkeypatch):
    run = fill(tmp_path, range(2))
    hide(monkeypatch, tmp_path / "1", errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        run.rewind(0)


@pytest.mark.parametrize("older", ["unfinished", "another program's"])
def test_rewind_refuses_to_leave_no_step_to_resume_from(tmp_path, older):
    run = fill(tmp_path, [5])
    if older == "unfinished":
        half_copy(tmp_path / "1")
    else:
        (tmp_path / "checkpoint_1").touch()
    with pytest.raises(jaxckpt.NotFoundError, match=r"oldest step of .* is 5"):
        run.rewind(3)
    run.rewind(0)
    assert run.steps == []


def test_a_rewind_is_durable_when_it_returns(tmp_path, monkeypatch):
    run, synced, sync = fill(tmp_path / "run", [0]), [], LocalStore.sync
    jaxckpt.save(state_of(1), tmp_path / "theirs")
    (tmp_path / "run/1").symlink_to(tmp_path / "theirs")
    monkeypatch.setattr(
        LocalStore, "sync", lambda store: (sync(store), synced.append(os.listdir(store.location)))
    )
    run.rewind(0)
    assert sorted(synced[-1]) == [".history", "0"]


def test_an_export_takes_no_place_among_the_steps_that_are_kept(tmp_path):
    run = fill(tmp_path, range(2), keep_last=2)
    write_orbax(tmp_path / "export_1", state_of(1))
    before = content(tmp_path / "export_1")
    for step in (2, 3):
        run.save(step, state_of(step))
    assert (run.steps, content(tmp_path / "export_1")) == ([2, 3], before)
