import math
import shutil
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxckpt
from jaxckpt.run.retention import parse_rules, plan
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    before_each_commit,
    content_beside_history,
    fill,
    folders,
    full_disk,
    state_of,
)
from tests.stores.kinds import in_memory

NAN, INF = math.nan, math.inf


def train(folder, losses, first=0, **rules):
    with jaxckpt.Run(folder, **rules) as run:
        for step, loss in enumerate(losses, first):
            run.save(step, state_of(step), metrics={"loss": loss})
    return run


@pytest.mark.parametrize(
    ("losses", "rules", "kept", "best"),
    [
        ([3, 1, 2, NAN, NAN, NAN], {"keep_last": 2, "keep_best": ("loss", "min")}, [1, 4, 5], 1),
        ([1, 2, 3, 4], {"keep_best": ("loss", "min")}, [0, 3], 0),
        ([NAN, 5, 7, 6, NAN], {"keep_best": ("loss", "max", 2)}, [2, 3, 4], 2),
        ([NAN, NAN], {"keep_best": ("loss", "min")}, [1], None),
        ([NAN, INF, NAN], {"keep_best": ("loss", "min")}, [1, 2], 1),
        ([1, 1, 1], {"keep_best": ("loss", "max")}, [0, 2], 0),
        ([2, None, None], {"keep_best": ("loss", "min")}, [0, 2], 0),
        ([0] * 8, {"keep_every": 3}, [0, 3, 6, 7], None),
        ([0] * 7, {"keep_last": 2, "keep_every": 3}, [0, 3, 5, 6], None),
        ([0] * 4, {}, [0, 1, 2, 3], None),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.sampled(8)
def test_the_rules_keep_these_steps(tmp_path, losses, rules, kept, best, restarts):
    for first, part in enumerate([[loss] for loss in losses] if restarts else [losses]):
        run = train(tmp_path, part, first, **rules)
    assert (folders(tmp_path), run.steps, run.best) == (kept, kept, best)


@given(
    st.dictionaries(st.integers(0, 30), st.floats() | st.sampled_from([1.0, NAN]), min_size=1),
    st.none() | st.integers(1, 4),
    st.none() | st.integers(1, 7) | st.builds(timedelta, seconds=st.integers(1, 20)),
    st.none() | st.tuples(st.just("loss"), st.sampled_from(["min", "max"]), st.integers(1, 3)),
)
def test_deleting_as_the_steps_come_keeps_what_deleting_at_the_end_would(losses, last, every, best):
    def step_of(number):
        facts = {"metrics": {"loss": losses[number]}, "time": 1.5 * number if number % 11 else None}
        return Step(
            number, str(number), Kind.OWN, nowhere.child(str(number)), is_open=True, **facts
        )

    def doomed(found):
        return {deletion.step.number for deletion in found.deletions}

    nowhere, rules, kept = in_memory(), parse_rules(last, every, best), set()
    state = everything = RunState.of(nowhere)
    for number in sorted(losses):
        state, everything = (one.with_step(step_of(number)) for one in (state, everything))
        found = plan(state, rules)
        kept = (kept | {number}) - doomed(found)
        state = state.without(map(str, [*doomed(found), *found.settled]))
        assert number in kept
    assert kept == losses.keys() - doomed(plan(everything, rules))


def test_nothing_is_deleted_before_its_successor_is_durable(tmp_path):
    present = []
    with before_each_commit(lambda _: present.append(jaxckpt.Run(tmp_path).steps)):
        fill(tmp_path, range(3), keep_last=1)
    assert present == [[], [0], [1]]
    with full_disk(), pytest.raises(OSError, match="No space"):
        fill(tmp_path, [3], keep_last=1)
    assert folders(tmp_path) == [2]


def test_only_our_own_checkpoints_are_deleted(tmp_path):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    fill(run, [0])
    for name in ["log.txt", "1", "2/notes.txt", "0/plot.png", "3/manifest.msgpack", "3/x.bin"]:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    jaxckpt.save(state_of(4), run / "004")
    jaxckpt.save(state_of(4), run / "best")
    jaxckpt.save(state_of(5), elsewhere)
    (run / "5").symlink_to(elsewhere)
    ours = {*(run / "0").glob("*.data"), run / "0/manifest.msgpack"}
    others = {
        path: data for path, data in content_beside_history(tmp_path).items() if path not in ours
    }
    fill(run, [6, 7], keep_last=1)
    after = content_beside_history(tmp_path)
    assert {
        path: data for path, data in after.items() if run / "7" not in (path, path.parent)
    } == others


def test_a_step_that_the_user_deleted_does_not_count(tmp_path):
    run = train(tmp_path, [1, 3, 2], keep_last=2, keep_best=("loss", "min"))
    shutil.rmtree(tmp_path / "0")
    shutil.rmtree(tmp_path / "2")
    run.save(3, state_of(3), metrics={"loss": 9})
    assert (run.steps, run.best) == ([1, 3], 1)


def test_a_failure_to_delete_is_a_warning_and_is_made_up_for(tmp_path, monkeypatch):
    run, delete = fill(tmp_path, [0], keep_last=1), LocalStore.delete

    def refuse(store, names):
        if store.location == str(tmp_path / "0"):
            raise PermissionError("read-only")
        delete(store, names)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="1 is saved.*read-only"):
        patch.setattr(LocalStore, "delete", refuse)
        run.save(1, state_of(1))
        run.wait()
    assert run.steps == [0, 1]
    run.save(2, state_of(2))
    assert run.steps == [2]


@pytest.mark.parametrize("bad", [NAN, INF])
def test_the_last_finite_step_stays_when_all_that_are_kept_have_diverged(tmp_path, bad):
    with pytest.warns(UserWarning, match=r"so step 1, .* run.rewind\(1\)") as caught:
        run = train(tmp_path, [2, 1] + [bad] * 5, keep_last=2)
    assert (run.steps, len(caught)) == ([1, 5, 6], 1)
    with pytest.warns(UserWarning, match="so step 1, "):
        assert train(tmp_path, [bad], 7, keep_last=2).steps == [1, 6, 7]
    assert train(tmp_path, [3], 8, keep_last=2).steps == [7, 8]


def test_a_finite_multiple_that_is_kept_anyway_needs_no_other(tmp_path):
    assert train(tmp_path, [1, 1, 1, NAN, NAN, NAN], keep_last=1, keep_every=10).steps == [0, 5]


@pytest.mark.parametrize("masked", [np.ma.masked, np.ma.masked_array([5.0], [True])], ids=str)
def test_a_masked_metric_is_nan(tmp_path, masked):
    run = train(tmp_path, [9, 7, masked, masked], keep_best=("loss", "min"))
    assert (run.steps, run.best) == ([1, 3], 1)
    assert math.isnan(jaxckpt.inspect(tmp_path).metadata["metrics"]["loss"])


def evaluate(folder, steps, when, others=None):
    with jaxckpt.Run(folder, every=10, keep_best=("eval/loss", "min")) as run:
        for step in range(steps):
            metrics = {"eval": {"loss": step}} if when(step) else others
            run.save(step, state_of(step), metrics=metrics)
    return run


@pytest.mark.parametrize("others", [None, {"train": 1}])
@pytest.mark.parametrize("steps", [10, 50])
def test_a_metric_that_only_unsaved_steps_have_earns_one_warning(tmp_path, steps, others):
    with pytest.warns(UserWarning, match=r"'eval/loss'.*force=True") as caught:
        assert evaluate(tmp_path, steps, lambda step: step % 10 == 9, others).best is None
    assert len(caught) == 1


def test_a_metric_that_saved_steps_have_too_earns_none(tmp_path):
    assert evaluate(tmp_path, 50, lambda step: step and step % 5 == 0).best == 10


def test_a_metric_that_another_process_adds_to_a_step_is_weighed(tmp_path):
    run = train(tmp_path, [5, 6, 7], keep_last=2, keep_best=("loss", "min"))
    jaxckpt.save(state_of(1), tmp_path / "1", metadata={"metrics": {"loss": np.float32(1)}})
    run.save(3, state_of(3), metrics={"loss": 8})
    assert (run.steps, run.best) == ([1, 2, 3], 1)
