"""A run compares its folder with its journal, and never goes back or starts afresh in silence."""

import shutil

import pytest

import jaxckpt
from jaxckpt.run import pruning
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    ELSEWHERE,
    MANIFEST,
    assert_resumes,
    before_data_is_first_opened,
    before_each_commit,
    content,
    curve,
    damage,
    fill,
    folders,
    half_copy,
    kill_save,
    save,
    state_of,
)
from tests.stores.conftest import store  # noqa: F401
from tests.trees import assert_identical

LOSSES = ["manifest", "files", "folder"]


def lose(step, what):
    if what == "manifest":
        (step / MANIFEST).unlink()
        return
    shutil.rmtree(step)
    if what == "files":
        step.mkdir()


@pytest.mark.parametrize("what", LOSSES)
def test_a_lost_step_is_a_damaged_one_for_every_call(tmp_path, what):
    fill(tmp_path, [100, 200, 300], keep_last=3)
    lose(tmp_path / "300", what)
    run = jaxckpt.Run(tmp_path)
    with pytest.warns(UserWarning, match="Step 300 is damaged, so the run resumes from step 200"):
        assert_resumes(run, 200)
    with pytest.warns(UserWarning, match="Step 300 is damaged, so this is step 200"):
        assert_identical(jaxckpt.restore(tmp_path), state_of(200))
    with pytest.raises(jaxckpt.CorruptError, match="300/"):
        jaxckpt.verify(tmp_path)
    assert (run.steps, run.latest) == ([100, 200], 200)
    run.delete(300)
    assert_resumes(jaxckpt.Run(tmp_path), 200)
    assert jaxckpt.verify(tmp_path).steps == (100, 200) and folders(tmp_path) == [100, 200]


def test_a_lost_step_is_noticed_on_every_store(store):  # noqa: F811
    fill(store, [1, 2])
    store.child("2").delete(store.child("2").names())
    with pytest.warns(UserWarning, match=r"2 is gone.*run.delete\(2\)"):
        assert_resumes(jaxckpt.Run(store), 1)


@pytest.mark.parametrize("lost", [100, 300])
def test_the_data_of_a_step_without_its_manifest_stays_until_it_is_repaired(tmp_path, lost):
    fill(tmp_path / "run", [100, 200, 300])
    (file := tmp_path / f"run/{lost}" / MANIFEST).rename(tmp_path / "aside")
    before = content(file.parent)
    for step in (301, 302):
        fill(tmp_path / "run", [step], keep_last=1)
    assert content(file.parent) == before
    with pytest.raises(jaxckpt.CorruptError, match="has lost its manifest"):
        jaxckpt.verify(tmp_path / "run")
    (tmp_path / "aside").rename(file)
    assert jaxckpt.verify(tmp_path / "run").steps == (lost, 302)


def test_a_failed_save_does_not_cost_a_damaged_step_its_data(tmp_path):
    def fail(_):
        raise OSError("The disk is full.")

    fill(tmp_path, [1, 2])
    lose(tmp_path / "2", "manifest")
    before = content(tmp_path / "2")
    with before_each_commit(fail), pytest.raises(OSError, match="is full"):
        fill(tmp_path, [2])
    assert content(tmp_path / "2") == before


@pytest.mark.parametrize("change", ["nothing", "delete", "rewind"])
def test_an_older_step_may_be_removed_by_hand(tmp_path, change):
    run = fill(tmp_path, [1, 2, 4])
    shutil.rmtree(tmp_path / "2")
    if change == "delete":
        run.delete(4)
    elif change == "rewind":
        run.rewind(3)
    assert_resumes(jaxckpt.Run(tmp_path), 4 if change == "nothing" else 1)
    assert jaxckpt.verify(tmp_path) and 2 in curve(run)


def test_many_lost_steps_earn_one_warning_whose_advice_ends_it(tmp_path):
    run = fill(tmp_path, range(8))
    for step in range(2, 8):
        shutil.rmtree(tmp_path / str(step))
    with pytest.warns(UserWarning, match=r"Steps 2, 3, .* run.rewind\(1\)") as caught:
        assert_resumes(run, 1)
    run.rewind(1)
    assert_resumes(run, 1)
    assert len(caught) == 1


@pytest.mark.parametrize("what", LOSSES)
@pytest.mark.parametrize("keep_last", [1, None])
def test_a_run_that_has_lost_every_step_does_not_start_afresh_unasked(tmp_path, what, keep_last):
    first = fill(tmp_path, [0, 7, 14], keep_last=keep_last)
    for step in folders(tmp_path):
        lose(tmp_path / str(step), what)
    before = content(tmp_path)
    for call in (
        lambda: jaxckpt.Run(tmp_path).resume(state_of(0)),
        lambda: jaxckpt.Run(tmp_path).save(0, state_of(0)),
        lambda: jaxckpt.Run(tmp_path, every=10).save(1, state_of(0)),
        lambda: first.save(0, state_of(0)),
    ):
        with pytest.raises(jaxckpt.CorruptError, match=r"run.rewind\(-1\)"):
            call()
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.restore(tmp_path)
    assert content(tmp_path) == before
    with jaxckpt.Run(tmp_path) as run:
        run.rewind(-1)
        assert run.resume(None) == (None, 0)
        save(run, 10, loss=-1)
    assert (curve(run), folders(tmp_path)) == ({10: -1}, [10])


def test_accepting_the_loss_of_the_only_step_does_not_mix_two_experiments(tmp_path):
    run = fill(tmp_path, [1, 2], keep_last=1)
    shutil.rmtree(tmp_path / "2")
    run.delete(2)
    with pytest.raises(jaxckpt.CorruptError, match=r"run.rewind\(-1\)"):
        run.resume(state_of(0))


def test_a_run_whose_steps_were_deleted_on_request_does_not_mix_two_experiments(tmp_path):
    fill(tmp_path, [1, 2], keep_last=1).delete(2)
    run = jaxckpt.Run(tmp_path)
    assert run.resume(None) == (None, 0)
    with pytest.raises(jaxckpt.CorruptError, match=r"up to step 2.*run.rewind\(-1\)"):
        run.save(0, state_of(0))
    assert list(curve(fill(tmp_path, [3]))) == [1, 2, 3]


@pytest.mark.parametrize("how", ["damaged", *LOSSES])
@pytest.mark.parametrize("next_step", [11, 45])
def test_after_a_fall_back_the_history_has_nothing_of_the_steps_passed_over(
    tmp_path, how, next_step
):
    fill(tmp_path, [10, 20, 30], keep_best=("loss", "min")).report(30, {"score": 1})
    damage(tmp_path / "30") if how == "damaged" else lose(tmp_path / "30", how)
    with jaxckpt.Run(tmp_path) as run:
        with pytest.warns(UserWarning, match="Step 30 is damaged"):
            assert_resumes(run, 10)
        assert list(curve(run)) == [10, 20, 30]
        run.report(12, {"score": 2})
        save(run, next_step, loss=0)
    assert (curve(run), curve(run, "score")) == ({10: 10, next_step: 0}, {12: 2})


def test_a_trainer_that_goes_on_from_memory_keeps_the_history_of_a_lost_step(tmp_path):
    run = fill(tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "2")
    save(run, 3, loss=3)
    assert list(curve(run)) == [1, 2, 3]


@pytest.mark.parametrize("path", ["mount", "mount/experiment"])
def test_a_link_that_leads_nowhere_is_no_new_run(tmp_path, path):
    (tmp_path / "mount").symlink_to(tmp_path / "scratch")
    for call in (lambda run: run.resume(None), lambda run: run.save(0, 1), lambda run: run.latest):
        with pytest.raises(OSError, match="leads nowhere") as caught:
            call(jaxckpt.Run(tmp_path / path))
        assert not isinstance(caught.value, FileNotFoundError)
    (tmp_path / "scratch").mkdir()
    assert jaxckpt.Run(tmp_path / path).resume(None) == (None, 0)


def test_a_copy_without_its_manifests_is_no_new_run(tmp_path):
    for step in "12":
        half_copy(tmp_path / step)
    for call in (lambda run: run.resume(None), lambda run: run.save(0, 1)):
        with pytest.raises(jaxckpt.CorruptError, match=r"2 steps with data.*run.rewind\(-1\)"):
            call(jaxckpt.Run(tmp_path))
    (run := jaxckpt.Run(tmp_path)).rewind(-1)
    assert (run.resume(None), folders(tmp_path)) == ((None, 0), [])


@pytest.mark.parametrize("machine", [None, ELSEWHERE])
def test_first_saves_that_were_all_killed_leave_a_new_run(tmp_path, machine):
    for step, folder in (1, "run"), (2, "again"):
        kill_save(tmp_path / folder, step, machine)
    shutil.copytree(tmp_path / "again", folder := tmp_path / "run", dirs_exist_ok=True)
    assert jaxckpt.Run(folder).resume(None) == (None, 0)
    assert fill(folder, [3]).steps == folders(folder) == [3]


@pytest.mark.parametrize("was_here", [False, True])
@pytest.mark.parametrize("first", ["data", "manifest"])
def test_a_step_that_is_being_copied_into_a_live_run_is_left_alone(tmp_path, was_here, first):
    def copy(*patterns):
        ignore = shutil.ignore_patterns(*patterns)
        shutil.copytree(tmp_path / "backup/50", folder / "50", ignore=ignore, dirs_exist_ok=True)

    fill(folder := tmp_path / "run", [50] if was_here else [40])
    shutil.copytree(folder, tmp_path / "backup") if was_here else fill(tmp_path / "backup", [50])
    run = fill(folder, [100], keep_last=1)
    copy(MANIFEST if first == "data" else "*.data")
    before = content(folder / "50")
    save(run, 101)
    fill(folder, [102], keep_last=1)
    assert content(folder / "50") == before
    if first == "data":
        assert "Step 50 is unfinished" in repr(jaxckpt.verify(folder))
    copy()
    assert_identical(jaxckpt.restore(folder / "50"), state_of(50))
    assert fill(folder, [103], keep_last=3).steps == [50, 102, 103]


READS = {
    "resume": lambda folder: jaxckpt.Run(folder).resume(state_of(0))[1] - 1,
    "latest": lambda folder: jaxckpt.Run(folder).latest,
    "steps": lambda folder: jaxckpt.Run(folder).steps[-1],
    "restore": lambda folder: jaxckpt.restore(folder)["step"],
    "verify": lambda folder: jaxckpt.verify(folder).steps[-1],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("writer", ["a run", "a script"])
@pytest.mark.parametrize("after", ["", "2"])
@pytest.mark.sampled(6)
def test_a_reader_looks_again_when_the_listed_steps_have_gone(
    tmp_path, monkeypatch, read, writer, after
):
    def write(steps):
        if writer == "a run":
            fill(tmp_path, steps, keep_last=2)
            return
        for step in steps:
            jaxckpt.save(state_of(step), tmp_path / str(step))
            shutil.rmtree(tmp_path / str(step - 2), ignore_errors=True)

    def list_and_move_on(folder):
        entries = listing(folder)
        if folder.path == tmp_path / after:
            monkeypatch.undo()
            write([3, 4])
        return entries

    write([1, 2])
    listing = LocalStore.list
    monkeypatch.setattr(LocalStore, "list", list_and_move_on)
    assert READS[read](tmp_path) == 4


def test_before_the_first_step_ends_a_reader_is_told_so(tmp_path):
    def read(_):
        with pytest.raises(jaxckpt.NotFoundError, match="no finished step yet"):
            jaxckpt.restore(tmp_path)
        asked.append(jaxckpt.Run(tmp_path).latest)

    asked = []
    with before_each_commit(read):
        fill(tmp_path, [0])
    assert asked == [None]


def test_verify_does_not_vouch_for_old_steps_alone_when_the_trainer_moves_on(tmp_path):
    run = fill(tmp_path, [0, 1], keep_every=100)
    with before_data_is_first_opened(lambda: save(run, 2), tmp_path):
        assert jaxckpt.verify(tmp_path).steps == (0, 2)


@pytest.mark.parametrize("what", ["manifest", "folder"])
def test_steps_whose_loss_was_accepted_leave_the_history_at_the_next_save(tmp_path, what):
    run = fill(tmp_path, [10, 20, 30])
    for step in (30, 20):
        lose(tmp_path / str(step), what)
    for step in (30, 20):
        run.delete(step)
    assert list(curve(run)) == [10, 20, 30]
    assert_resumes(run := jaxckpt.Run(tmp_path), 10)
    save(run, 15, loss=15)
    assert list(curve(run)) == [10, 15]


def test_the_data_of_a_killed_trim_stays_if_the_manifest_is_lost_too(tmp_path, monkeypatch):
    run = fill(tmp_path, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "clear_up_quietly", lambda *_: None)
        run.trim(1, "w")
    lose(tmp_path / "1", "manifest")
    before = content(tmp_path / "1")
    fill(tmp_path, [3])
    assert before and content(tmp_path / "1") == before


def test_a_killed_deletion_does_not_cost_a_later_copy_its_data(tmp_path, monkeypatch):
    run = fill(tmp_path, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "clear_up_quietly", lambda *_: None)
        run.delete(1)
    half_copy(tmp_path / "1")
    before = content(tmp_path / "1")
    fill(tmp_path, [3])
    assert content(tmp_path / "1") == before
