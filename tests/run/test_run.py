import errno
import math
import os
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.run import schedule
from tests.run.states import (
    assert_resumes,
    content,
    fill,
    folders,
    full_disk,
    slow_disk,
    state_of,
)
from tests.trees import assert_identical


def test_opening_and_asking_change_nothing_on_disk(tmp_path):
    with jaxckpt.Run(tmp_path / "new", keep_last=1) as run:
        state = state_of(0)
        resumed, start = run.resume(state)
        assert (resumed is state, start, run.steps, run.best) == (True, 0, [], None)
    assert not list(tmp_path.iterdir())
    fill(tmp_path, range(3))
    before = content(tmp_path)
    with jaxckpt.Run(tmp_path, keep_last=1, keep_best=("loss", "min")) as run:
        assert_resumes(run, 2)
        assert (run.steps, run.best, run.path(1)) == ([0, 1, 2], 0, tmp_path / "1")
    assert content(tmp_path) == before


def test_it_saves_the_multiples_of_every_and_any_forced_step(tmp_path):
    with jaxckpt.Run(tmp_path, every=4) as run:
        saved = [step for step in range(10) if run.save(step, state_of(step), force=step == 6)]
    assert saved == run.steps == [0, 4, 6, 8]
    assert_identical(jaxckpt.restore(run.path(6)), state_of(6))
    assert_identical(jaxckpt.restore(tmp_path), state_of(8))


def test_a_timedelta_counts_from_the_last_save(tmp_path, monkeypatch):
    class Clock:
        now = 0
        monotonic = staticmethod(lambda: Clock.now)

    monkeypatch.setattr(schedule, "time", Clock)
    with jaxckpt.Run(tmp_path, every=timedelta(minutes=1)) as run:
        for step in range(10):
            Clock.now += 25
            run.save(step, state_of(step), force=step == 3)
            run.wait()
    assert run.steps == [2, 3, 6, 9]


def test_a_call_that_saves_nothing_touches_no_state_metric_disk_or_pending_save(tmp_path):
    gone = jnp.zeros(3)
    gone.delete()
    with jaxckpt.Run(tmp_path, every=100) as run, slow_disk():
        run.save(0, state_of(0))
        assert not any(run.save(n, [gone, object()], metrics={"loss": gone}) for n in range(1, 100))
        assert not list(tmp_path.glob("*/manifest.msgpack"))
    assert run.steps == [0]


def test_state_and_metrics_may_be_donated_once_save_returns(tmp_path):
    bump = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    state, metrics = {"w": jnp.zeros(1000) * 1}, {"loss": jnp.float32(0.5)}
    with jaxckpt.Run(tmp_path) as run, slow_disk():
        run.save(0, state, metrics=metrics)
        bump((state, metrics))
        assert state["w"].is_deleted() and metrics["loss"].is_deleted()
    np.testing.assert_array_equal(jaxckpt.restore(tmp_path)["w"], np.zeros(1000))
    assert jaxckpt.inspect(tmp_path).metadata == {"step": 0, "metrics": {"loss": 0.5}}


def test_resumed_state_enters_the_same_donating_jit_without_compiling_again(tmp_path):
    sharding = NamedSharding(
        Mesh(np.array(jax.devices("cpu")).reshape(2, 4), ("x", "y")), P("x", "y")
    )
    optimizer, traces = optax.adam(0.1), []

    def fresh():
        params = jax.device_put(np.ones((8, 8), np.float32), sharding)
        return params, optimizer.init(params), jax.random.key(0)

    def update(state):
        traces.append(None)
        params, opt_state, key = state
        updates, opt_state = optimizer.update(params, opt_state)
        return params + updates, opt_state, jax.random.fold_in(key, 1)

    step = jax.jit(update, donate_argnums=0)
    state = step(step(fresh()))
    with jaxckpt.Run(tmp_path) as run:
        run.save(1, state)
    expected, before = step(state), len(traces)
    assert_identical(step(jaxckpt.Run(tmp_path).resume(fresh())[0]), expected)
    assert len(traces) == before


def test_metrics_are_flattened_to_floats_and_a_forced_repeat_keeps_them(tmp_path):
    metrics = {"loss": jnp.bfloat16(2), "eval": {"top1": np.ones(1), "none": None}, "n": 3}
    with jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0), metrics=metrics)
        run.save(0, state_of(0) | {"step": 1}, force=True)
    assert jaxckpt.restore(tmp_path)["step"] == 1
    found = jaxckpt.inspect(tmp_path).metadata["metrics"]
    assert_identical(found, {"loss": 2.0, "eval/top1": 1.0, "n": 3.0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": -1}, "step must be a whole number from 0 up, not -1"),
        ({"step": 1.0}, "not a float"),
        ({"step": {"w": 1}}, r"The order is run.save\(step, state\)"),
        ({"metrics": 0.5}, "metrics must be a dict"),
        ({"metrics": {"loss": np.ones(3)}}, r"loss has shape \(3,\)"),
        ({"metrics": {"loss": "0.5"}}, "loss is a str"),
        ({"metrics": {"loss": 1j}}, "loss is a complex"),
        ({"state": {"file": object()}}, "file"),
    ],
)
def test_a_bad_call_is_refused_and_the_run_goes_on(tmp_path, arguments, message):
    with jaxckpt.Run(tmp_path) as run:
        with pytest.raises(jaxckpt.UnsupportedError, match=message):
            run.save(**{"step": 5, "state": state_of(5)} | arguments)
        run.save(np.int64(1), state_of(1))
    assert folders(tmp_path) == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 1.5},
        {"every": timedelta(-1)},
        {"keep_last": 0},
        {"keep_last": True},
        {"keep_every": -2},
        {"keep_every": np.array(2.5)},
        {"keep_best": "loss"},
        {"keep_best": ("loss", "lowest")},
        {"keep_best": ("loss", "min", 0)},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(tmp_path, options):
    with pytest.raises(jaxckpt.UnsupportedError, match=next(iter(options))):
        jaxckpt.Run(tmp_path, **options)


@pytest.mark.parametrize("use", [lambda run: run.resume(1), lambda run: run.save(0, 1)])
def test_a_file_or_a_single_checkpoint_is_no_run(tmp_path, use):
    (tmp_path / "file").write_text("notes")
    jaxckpt.save(1, tmp_path / "one")
    before = content(tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        use(jaxckpt.Run(tmp_path / "file"))
    with pytest.raises(FileExistsError, match="is one checkpoint"):
        use(jaxckpt.Run(tmp_path / "one"))
    assert content(tmp_path) == before


def test_a_relative_path_stays_where_it_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jaxckpt.Run("runs/a") as run:
        os.chdir(tmp_path.parent)
        run.save(0, state_of(0))
    assert folders(tmp_path / "runs/a") == [0]


def test_a_background_failure_is_raised_once_at_the_next_call_though_none_is_due(tmp_path):
    run = fill(tmp_path, [0], every=1000, keep_last=1)
    with full_disk():
        run.save(1, state_of(1), force=True)
        assert run.steps == [0]
    with pytest.raises(OSError, match="No space") as failure:
        run.save(2, state_of(2))
    assert failure.value.errno == errno.ENOSPC
    assert_resumes(run, 0)
    run.save(3, state_of(3), force=True)
    run.wait()
    assert folders(tmp_path) == [3]


def test_leaving_the_block_raises_the_last_failure_or_adds_it_to_the_users(tmp_path):
    with full_disk():
        with pytest.raises(OSError, match="No space"), jaxckpt.Run(tmp_path) as run:
            run.save(0, state_of(0))
        with pytest.raises(ZeroDivisionError) as failure, jaxckpt.Run(tmp_path) as run:
            run.save(0, state_of(0))
            raise ZeroDivisionError
    assert "No space" in failure.value.__notes__[0]


def test_an_error_in_the_block_still_lets_the_pending_save_finish(tmp_path):
    with pytest.raises(KeyboardInterrupt), jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0))
        raise KeyboardInterrupt
    assert (tmp_path / "0/manifest.msgpack").exists()


def test_loop_resumes_saves_on_schedule_and_saves_the_last_step(tmp_path):
    taken = []

    def step_fn(total, step):
        taken.append(step)
        if taken == list(range(7)):
            raise MemoryError
        return total + step, {"loss": math.cos(step)}

    def loop(steps):
        return jaxckpt.Run(tmp_path, every=4).loop(step_fn, 0, steps)

    with pytest.raises(MemoryError):
        loop(11)
    assert loop(11) == loop(11) == sum(range(11))
    assert taken == [*range(7), *range(5, 11)]
    assert folders(tmp_path) == [0, 4, 8, 10]
    assert jaxckpt.inspect(tmp_path).metadata["metrics"] == {"loss": math.cos(10)}
    assert loop(13) == sum(range(13))


@pytest.mark.parametrize("result", [1, (1, 0.5), {"a": 1, "b": {}}, (1, {}, {})], ids=str)
def test_loop_says_what_a_step_must_return(tmp_path, result):
    with pytest.raises(jaxckpt.UnsupportedError, match=r"must return \(state, metrics\)"):
        jaxckpt.Run(tmp_path).loop(lambda state, step: result, 0, 3)


def test_loop_shows_progress_only_on_a_terminal(tmp_path, capsys, monkeypatch):
    def step_fn(state, step):
        return state, None

    jaxckpt.Run(tmp_path / "a").loop(step_fn, 0, 3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    jaxckpt.Run(tmp_path / "b").loop(step_fn, 0, 3)
    shown = capsys.readouterr()
    assert (shown.out, "3/3" in shown.err) == ("", True)


def test_a_clock_also_saves_the_multiples_that_are_to_be_kept(tmp_path):
    assert fill(tmp_path, range(1, 25), every=timedelta(days=1), keep_every=10).steps == [10, 20]


def test_a_finished_script_that_is_run_again_keeps_the_last_steps_metrics(tmp_path):
    rules = {"keep_last": 1, "keep_best": ("loss", "max")}
    fill(tmp_path, range(3), **rules)
    for metrics in (None, {"test": 1}):
        with jaxckpt.Run(tmp_path, **rules) as run:
            run.save(2, run.resume(state_of(0))[0], metrics=metrics, force=True)
    assert jaxckpt.inspect(tmp_path).metadata["metrics"] == {"loss": 2, "test": 1}
    run.save(3, state_of(3), metrics={"loss": 0})
    assert (run.steps, run.best) == ([2, 3], 2)


def test_two_metrics_of_one_name_are_refused(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="Two metrics have the name a/b"):
        jaxckpt.Run(tmp_path).save(0, 1, metrics={"a/b": 1, "a": {"b": 2}})
