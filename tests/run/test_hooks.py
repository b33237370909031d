"""`run.due`, `run.latest`, `on_save`, a timed `keep_every`, a step's metadata and the logger."""

import logging
import re
import signal
import threading
import time
from datetime import timedelta

import pytest

import jaxckpt
from tests.run.states import damage, fill, full_disk, state_of, write_orbax


def test_due_tells_what_save_does(tmp_path):
    with jaxckpt.Run(tmp_path, every=3) as run:
        assert [n for n in range(7) if run.due(n) and run.save(n, state_of(n))] == [0, 3, 6]
        assert not run.due(7) and run.save(7, state_of(7), force=True)


def test_the_answer_of_due_holds_until_that_step_is_saved(tmp_path, monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr("jaxckpt.run.schedule.time", type("T", (), {"monotonic": lambda: now[0]}))
    run = jaxckpt.Run(tmp_path, every=timedelta(minutes=1))
    assert not run.due(0)
    now[0] += 61
    assert not (run.due(0) or run.save(0, state_of(0)))
    assert run.due(1) and run.due(2) and run.save(2, state_of(2)) and not run.due(3)
    assert run.steps == [2]


def test_a_preempted_step_is_due(tmp_path):
    with pytest.raises(SystemExit, match="143"), jaxckpt.Run(tmp_path, every=100) as run:
        for step in range(1, 9):
            if run.due(step):
                run.save(step, state_of(step))
            if step == 4:
                signal.raise_signal(signal.SIGTERM)
    assert run.steps == [5]


def test_due_raises_what_save_would(tmp_path):
    run = fill(tmp_path, [5])
    with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
        jaxckpt.Run(tmp_path).due(0)
    with full_disk():
        run.save(6, state_of(6))
        assert run.latest == 5
    with pytest.raises(OSError, match="No space"):
        run.due(7)


def test_latest_counts_orbaxs_steps_and_no_damaged_one(tmp_path):
    assert (run := jaxckpt.Run(tmp_path / "run")).latest is None
    write_orbax(tmp_path / "run/4", state_of(4))
    assert run.latest == 4 and fill(tmp_path / "run", [5]).latest == 5
    damage(tmp_path / "run/5", "manifest")
    assert run.latest == 4


def test_on_save_hears_of_each_durable_step_in_time_and_on_this_thread(tmp_path):
    heard = []

    def on_save(saved):
        assert threading.current_thread() is threading.main_thread()
        assert run.steps == [saved.step] and jaxckpt.verify(saved.path)
        heard.append(saved)

    with jaxckpt.Run(tmp_path, every=2, keep_last=1, on_save=on_save) as run:
        run.save(0, state_of(0))
        assert run.steps == [0] and not heard
        run.save(1, state_of(1))
        assert len(heard) == 1
        with full_disk(), pytest.raises(OSError, match="No space"):
            run.save(2, state_of(2))
            run.wait()
        for step in (4, 6):
            run.save(step, state_of(step))
    assert [(one.step, one.deleted) for one in heard] == [(0, ()), (4, (0,)), (6, (4,))]
    assert (heard[0].path, heard[0].nbytes) == (tmp_path / "0", 512)
    assert all(0 < one.blocked_seconds <= one.total_seconds for one in heard)


def test_a_failing_on_save_costs_no_step(tmp_path):
    run = jaxckpt.Run(tmp_path, on_save=lambda saved: 1 / saved.step)
    run.save(0, state_of(0))
    with pytest.raises(ZeroDivisionError):
        run.wait()
    run.save(1, state_of(1))
    run.wait()
    assert run.steps == [0, 1]


@pytest.mark.parametrize("restarts", [False, True])
def test_the_first_step_of_each_span_stays_and_one_without_a_time(tmp_path, monkeypatch, restarts):
    jaxckpt.save(state_of(0), tmp_path / "0")
    run, hour = None, time.time() // 3600 * 3600
    for step, minute in enumerate([-130, -121, -119, -90, -61, -1, 0, 0.1, 0.2], 1):
        if restarts or run is None:
            run = jaxckpt.Run(tmp_path, keep_every=timedelta(hours=1))
        monkeypatch.setattr(time, "time", lambda minute=minute: hour + 60 * minute)
        run.save(step, state_of(step))
        run.wait()
    assert run.steps == [0, 1, 3, 6, 7, 9]


def test_a_steps_metadata_stands_beside_its_number_and_metrics(tmp_path):
    (run := jaxckpt.Run(tmp_path)).save(0, state_of(0), metadata={"epoch": 2})
    assert jaxckpt.inspect(run.path(0)).metadata == {"step": 0, "metrics": {}, "epoch": 2}
    for bad, text in ({"step": 1}, "the key 'step'"), ([], "must be a dict"):
        with pytest.raises(jaxckpt.UnsupportedError, match=text):
            run.save(1, state_of(1), metadata=bad)


def test_each_save_restore_and_deletion_is_one_line_of_the_log(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "jaxckpt"):
        run = fill(tmp_path, range(2), keep_last=1)
        run.resume(state_of(0))
        run.delete(1)
        jaxckpt.save(state_of(0), tmp_path / "a.npz")
    line = re.compile(rf"(\w+) {tmp_path}/(\S+): 512 B \(512 bytes\) in \d+\.\d+ s")
    lines = [" ".join(line.fullmatch(message).groups()) for message in caplog.messages]
    assert lines == ["Saved 0", "Saved 1", "Deleted 0", "Restored 1", "Deleted 1", "Saved a.npz"]
    assert not logging.getLogger("jaxckpt").handlers
