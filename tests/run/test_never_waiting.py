"""Training waits neither for a store nor for another run."""

import os
import threading
import warnings
from datetime import timedelta

import pytest

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    assert_resumes,
    before_each_commit,
    content,
    fill,
    folders,
    full_disk,
    save,
    slow_disk,
    state_of,
)


def test_a_timed_save_is_due_only_once_the_one_before_has_ended(tmp_path):
    with jaxckpt.Run(tmp_path, every=timedelta(0)) as run:
        with slow_disk():
            assert run.save(0, state_of(0))
            assert not any(run.due(step) or run.save(step, state_of(step)) for step in range(1, 9))
        run.wait()
        assert run.save(9, state_of(9))
    assert run.steps == [0, 9]


@pytest.mark.parametrize("tier", [{}, {"local_every": 1}])
def test_after_the_first_save_the_caller_never_touches_the_store(tmp_path, monkeypatch, tier):
    callers = set()

    def spy(name):
        method = getattr(LocalStore, name)

        def noted(store, *arguments, **options):
            callers.add(threading.current_thread())
            return method(store, *arguments, **options)

        monkeypatch.setattr(LocalStore, name, noted)

    local = tmp_path / "local" if tier else None
    run = jaxckpt.Run(tmp_path / "run", every=2, keep_last=2, incremental=True, local=local, **tier)
    save(run, 0)
    for name in ("list", "names", "entries", "get", "open", "create", "publish", "delete"):
        spy(name)
    for step in (1, 2, 2, 3, 4):
        run.save(step, state_of(step))
    run.wait()
    with full_disk(), pytest.raises(OSError), warnings.catch_warnings(action="ignore"):
        save(run, 6)
    for step in (7, 8):
        save(run, step)
    assert callers and threading.current_thread() not in callers
    assert folders(tmp_path / "run") == [4, 8]


def test_runs_on_different_stores_do_not_wait_for_each_other(tmp_path):
    release = threading.Event()

    def hold_slow(folder):
        if "slow" in os.path.relpath(folder, tmp_path):
            assert release.wait(60)

    with before_each_commit(hold_slow), jaxckpt.Run(tmp_path / "slow") as slow:
        slow.save(0, state_of(0))
        background = jaxckpt.save_async(state_of(0), tmp_path / "also slow")
        assert fill(tmp_path / "quick", range(3)).steps == [0, 1, 2]
        assert not (background.done() or (tmp_path / "slow/0/manifest.msgpack").exists())
        release.set()
        background.result()
    assert slow.steps == [0]


def test_a_second_job_is_raised_by_the_next_call_with_nothing_changed(tmp_path):
    run = fill(tmp_path, [0], every=10, keep_last=1)
    fill(tmp_path, [10])
    before = content(tmp_path)
    assert run.save(10, state_of(99))
    assert run.steps == [0, 10]  # This waits for the save, and raises nothing.
    for step in (11, 12, 20):
        with pytest.raises(jaxckpt.MismatchError, match="step 10, which another job"):
            run.save(step, state_of(99))
    assert content(tmp_path) == before
    assert_resumes(run, 10)


@pytest.mark.parametrize("tier", [False, True])
def test_a_step_whose_folder_was_taken_meanwhile_makes_the_next_call_due(tmp_path, tier):
    local = tmp_path / "local" if tier else None
    (tmp_path / "run").mkdir()
    with jaxckpt.Run(tmp_path / "run", every=10, local=local) as run:
        save(run, 0)
        (tmp_path / "run/10").mkdir()
        (tmp_path / "run/10/_CHECKPOINT_METADATA").write_text("{}")
        with pytest.warns(jaxckpt.CheckpointWarning, match="Step 10 is not saved, because"):
            save(run, 10)
        assert run.save(11, state_of(11)) and not run.save(12, state_of(12))
    assert run.steps == [0, 11]
