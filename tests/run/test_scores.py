"""`keep_best` waits for scores, ties them to weights, and travels with a copy of the steps."""

import shutil
import threading
import warnings
from datetime import timedelta

import numpy as np
import pytest

import jaxckpt
from jaxckpt.run import reporting
from jaxckpt.runfolder.state import RunState
from jaxckpt.stores.local import LocalStore
from tests.run.states import before_each_commit, content, curve, damage, fill, save, state_of

BEST = ("acc", "max")


def test_a_step_waits_for_its_score_until_two_later_ones_have_theirs(tmp_path):
    run, evaluator = fill(tmp_path, range(6), keep_best=BEST), jaxckpt.Run(tmp_path)
    assert run.steps == [0, 1, 2, 3, 4, 5]
    evaluator.report(3, {"acc": 0.1})
    save(run, 6)
    assert run.steps == [0, 1, 2, 3, 4, 5, 6]
    evaluator.report(1, {"acc": 0.9})
    save(run, 7)
    assert run.steps == [1, 2, 4, 5, 6, 7]
    # Step 3 has gone, and still counts as scored.
    evaluator.report(5, {"acc": np.nan})
    assert (fill(tmp_path, [8], keep_best=BEST).steps, run.best) == ([1, 4, 6, 7, 8], 1)


@pytest.mark.parametrize(
    ("cause", "seen"),
    [("no evaluator", "loss"), ("mistyped", "Acc, loss"), ("unsaved steps", "acc, loss")],
)
@pytest.mark.sampled(1)
def test_many_unscored_steps_earn_a_warning_at_each_doubling(tmp_path, cause, seen):
    warned_at, run = [], jaxckpt.Run(tmp_path, keep_last=1, keep_best=BEST)
    for count in range(1, 42):
        if cause != "no evaluator":
            run.report(2 * count - 1, {"acc" if cause == "unsaved steps" else "Acc": 1})
        with warnings.catch_warnings(record=True, action="always") as caught:
            save(run, 2 * count, loss=1)
        warned_at += [count for one in caught if f"has seen: {seen}." in str(one.message)]
        assert len(caught) == (count in warned_at)
    assert (warned_at, len(run.steps)) == ([10, 20, 40], 41)


def test_steps_that_another_rule_keeps_earn_no_warning(tmp_path):
    assert len(fill(tmp_path, range(12), keep_last=12, keep_best=BEST).steps) == 12


def test_nothing_waits_for_a_metric_that_comes_with_saves_or_for_a_remembered_rule(tmp_path):
    with jaxckpt.Run(tmp_path / "a", keep_best=BEST) as run:
        for step in range(5):
            run.save(step, state_of(step), metrics={"acc": 1} if step == 1 else None)
    assert run.steps == [1, 4]
    assert fill(tmp_path / "b", range(3), keep_best=BEST).steps == [0, 1, 2]
    assert fill(tmp_path / "b", [3], keep_last=1).steps == [3]


def test_scores_of_a_line_that_was_rewound_release_no_step(tmp_path):
    run = fill(tmp_path, range(4), keep_best=BEST)
    for step in (2, 3):
        run.report(step, {"acc": 1})
    run.rewind(1)
    assert fill(tmp_path, [4, 5], keep_best=BEST).steps == [0, 1, 4, 5]


def test_a_report_joins_the_save_that_follows_it(tmp_path):
    scores = {0: 0.1, 10: 0.99, 20: 0.5, 30: 0.4}
    with jaxckpt.Run(tmp_path, every=10, keep_best=BEST) as run:
        for step in range(31):
            if step in scores:
                run.report(step, {"acc": scores[step]})
            run.save(step, state_of(step), metrics={"loss": 1})
    assert (run.steps, run.best, curve(run, "acc")) == ([10, 30], 10, scores)


@pytest.mark.parametrize("between", ["another Run", "a rewind", "other weights"])
def test_a_report_joins_no_other_save(tmp_path, between):
    run = fill(tmp_path, [0], keep_best=BEST)
    (jaxckpt.Run(tmp_path) if between == "another Run" else run).report(1, {"acc": 1})
    if between == "a rewind":
        run.rewind(0)
    elif between == "other weights":
        save(run, 1, weights=7)
    save(run, 1)
    assert run.best is None
    assert curve(run, "acc") == ({1: 1} if between == "another Run" else {})


@pytest.mark.parametrize("how", ["saved", "reported"])
@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ({"a": np.ones(3), "n": 1}, {"n": 2, "a": np.ones(3)}, True),
        ({"a": np.ones(3)}, {"a": np.array([1, 1, 2.0])}, False),
        ({"a": np.ones(3), "b": np.zeros(3)}, {"b": np.ones(3), "a": np.zeros(3)}, False),
        ({"a": np.zeros(2, "f4")}, {"a": np.zeros(2, "i4")}, False),
        (1.0, 2.0, False),
        (1.0, 1.0, True),
    ],
)
def test_a_step_that_is_saved_again_keeps_its_scores_only_with_its_weights(
    tmp_path, how, old, new, stays
):
    with jaxckpt.Run(tmp_path, keep_best=BEST) as run:
        run.save(0, old, metrics={"acc": 1} if how == "saved" else None)
        if how == "reported":
            run.report(0, {"acc": 1})
        run.save(0, new)
    assert (run.best, curve(run, "acc")) == ((0, {0: 1}) if stays else (None, {}))


@pytest.mark.parametrize("weights", [1, 99])
def test_the_later_value_wins(tmp_path, weights):
    run = fill(tmp_path / "run", [0, 1], keep_best=("loss", "min"))
    run.report(1, {"loss": -1})
    save(run, 1, weights, loss=9)
    assert (run.best, curve(run)[1]) == (0, 9)
    assert copy_of(tmp_path / "run", "everywhere").best == 0
    run.report(1, {"loss": -2})
    assert (run.best, curve(run)[1]) == (1, -2)


def copy_of(folder, hidden_files_lost, **rules):
    target = folder.with_name(f"{folder.name}+")
    ignore = shutil.ignore_patterns(".*" if hidden_files_lost == "everywhere" else ".history")
    shutil.copytree(folder, target, ignore=ignore)
    return jaxckpt.Run(target, **rules)


@pytest.mark.parametrize("lost", ["at the top", "everywhere"])
@pytest.mark.parametrize("given", [{"keep_best": BEST}, {}], ids=["given", "remembered"])
def test_a_copy_without_hidden_files_has_the_same_best_step_and_protects_the_same(
    tmp_path, lost, given
):
    fill(tmp_path / "run", [1, 2], keep_best=("loss", "min"))
    with (
        pytest.warns(UserWarning, match="was keeping step 1"),
        jaxckpt.Run(tmp_path / "run", keep_every=10, keep_best=BEST) as run,
    ):
        for step, acc in (5, 0.9), (10, 0.1), (11, 0.2), (12, 0.3):
            save(run, step)
            run.report(step, {"acc": acc})
    run.trim(5, "w")
    copy = copy_of(tmp_path / "run", lost, keep_last=1, **given)
    assert (copy.steps, copy.best) == (run.steps, run.best) == ([1, 5, 10, 12], 5)
    start = copy.resume(state_of(0))[1]
    save(copy, start)
    assert (copy.steps, copy.best) == ([1, 5, 10, 13], 5)
    assert curve(copy, "acc") == {5: 0.9, 10: 0.1, 12: 0.3}


def test_a_report_on_a_copy_beats_the_one_that_came_with_it(tmp_path):
    run = fill(tmp_path / "run", range(5), keep_last=9, keep_best=BEST)
    run.report(1, {"acc": 0.9, "bleu": 7})
    run.report(2, {"acc": 0.5})
    copy = copy_of(tmp_path / "run", "at the top")
    copy.report(1, {"acc": 0.1})
    for one in (copy, copy_of(tmp_path / "run+", "at the top")):
        assert (one.best, curve(one, "bleu")) == (2, {1: 7})


def test_a_copy_has_the_rules_that_came_after_the_step_that_was_rewound_to(tmp_path):
    fill(tmp_path / "run", range(3))
    fill(tmp_path / "run", [3], keep_last=9, keep_best=("loss", "min")).rewind(2)
    assert copy_of(tmp_path / "run", "at the top").best == 0


def test_a_step_whose_notes_are_damaged_is_named_and_stays(tmp_path):
    fill(tmp_path, [0]).report(0, {"acc": 1})
    (notes,) = tmp_path.glob("0/*.notes")
    assert not jaxckpt.inspect(tmp_path / "0").left_out
    notes.write_bytes(b"")
    with pytest.raises(jaxckpt.CorruptError, match=notes.name):
        jaxckpt.verify(tmp_path)
    with pytest.warns(UserWarning, match=f"{notes.name} is damaged"):
        run = fill(tmp_path, [1], keep_last=1)
    assert run.steps == [0, 1]
    notes.unlink()
    save(run, 2)
    assert run.steps == [2]


@pytest.mark.parametrize("every", [10, timedelta(days=10**4)], ids=["steps", "time"])
def test_keep_every_is_remembered_and_keep_last_is_not(tmp_path, every):
    milestones = [0, 10, 20] if every == 10 else [0]
    fill(tmp_path, range(25), keep_last=3, keep_every=every)
    assert fill(tmp_path, [25], keep_last=1).steps == [*milestones, 25]
    assert fill(tmp_path, [26, 27]).steps == [*milestones, 25, 26, 27]


def test_a_remembered_rule_keeps_new_milestones_and_makes_no_save_due(tmp_path):
    fill(tmp_path, [0], keep_every=10)
    assert fill(tmp_path, range(1, 30), every=7, keep_last=1).steps == [0, 14, 21, 28]


def test_under_another_keep_every_the_old_milestones_stay(tmp_path):
    fill(tmp_path, range(32), keep_every=10)
    with pytest.warns(UserWarning, match="was keeping step 10, 30, "):
        fill(tmp_path, range(32, 62), keep_every=20)
    assert fill(tmp_path, [62], keep_every=5).steps == [0, 10, 20, 30, 40, 60, 62]


@pytest.mark.parametrize("first_value_at", [None, 5])
def test_a_metric_that_was_never_finite_does_not_defeat_the_guard(tmp_path, first_value_at):
    with pytest.warns(UserWarning, match="so step 1, "), jaxckpt.Run(tmp_path, keep_last=2) as run:
        for step in range(8):
            best = 1 if first_value_at and step >= first_value_at else np.inf
            save(run, step, loss=1 if step < 2 else np.nan, best=best)
    assert run.steps == [1, 6, 7]


def test_a_report_and_best_read_no_more_of_a_long_history_than_of_a_short_one(
    tmp_path, monkeypatch
):
    def bytes_read(length):
        run = fill(tmp_path / str(length), [0], keep_last=2, keep_best=("loss", "min"))
        for step in range(1, length):
            run.report(step, {"loss": 1})
        save(run, length, loss=1)
        run.report(length, {"acc": 1})
        read.clear()
        for _ in range(3):
            run.report(length, {"acc": 1})
            assert run.best == 0
        return sum(read)

    read, get = [], LocalStore.get
    monkeypatch.setattr(
        LocalStore, "get", lambda *given: (data := get(*given), read.append(len(data)))[0]
    )
    assert bytes_read(300) < 1.5 * bytes_read(20)


def test_many_reports_leave_one_file_in_their_step(tmp_path):
    run = fill(tmp_path, [0])
    before = len(content(tmp_path / "0"))
    for value in range(10):
        run.report(0, {f"metric {value}": value})
    assert len(content(tmp_path / "0")) == before + 1
    assert len(copy_of(tmp_path, "everywhere").history) == 11


def test_a_copy_knows_that_its_scores_come_by_report(tmp_path):
    with jaxckpt.Run(tmp_path / "run", keep_best=BEST) as run:
        run.report(0, {"acc": 1})
        for step in (0, 1):
            save(run, step)
    copy_of(tmp_path / "run", "at the top")
    assert fill(tmp_path / "run+", [2], keep_best=BEST).steps == [0, 1, 2]


def test_a_late_report_on_a_damaged_step_does_not_pass_to_its_successor(tmp_path):
    fill(tmp_path, [10, 20])
    damage(tmp_path / "20", "manifest")
    run = fill(tmp_path, [15])
    jaxckpt.Run(tmp_path).report(20, {"acc": 1})
    save(run, 20, weights=-1)
    assert curve(run, "acc") == {}


@pytest.mark.parametrize("by", ["a thread", "another Run", "another process"])
def test_a_report_that_overlaps_its_steps_save_finds_it(tmp_path, by):
    def report(_=None):
        if by == "another process":  # It cannot wait for this one's queue.
            reporting.store_report(RunState.of(LocalStore(tmp_path)), 1, {"acc": 1.0})
        else:
            (run if by == "a thread" else jaxckpt.Run(tmp_path)).report(1, {"acc": 1})

    run, thread = fill(tmp_path, [0], keep_best=BEST), threading.Thread(target=report)
    with before_each_commit(report if by == "another process" else lambda _: thread.start()):
        save(run, 1)
    if by != "another process":
        thread.join()
    assert run.best == copy_of(tmp_path, "at the top").best == 1


def test_a_step_that_was_overwritten_by_hand_loses_its_scores_at_the_next_start(tmp_path):
    fill(tmp_path, [1, 2]).report(1, {"acc": 1})
    jaxckpt.save(state_of(9), tmp_path / "1", metadata={"metrics": {"loss": 5}})
    run = fill(tmp_path, [3])
    assert (curve(run)[1], curve(run, "acc")) == (5, {})


def test_a_copy_keeps_the_rules_of_a_step_that_is_deleted_before_its_first_save(tmp_path):
    fill(tmp_path / "run", [0])
    fill(tmp_path / "run", [1], keep_every=2)
    copy_of(tmp_path / "run", "at the top").delete(1)
    assert fill(tmp_path / "run+", range(1, 4), keep_last=1).steps == [0, 2, 3]
