"""`run.scan` gives what one unbroken `lax.scan` gives, however it is cut."""

import itertools
import signal
import types
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import Run, UnsupportedError
from jaxckpt.run import compiled_steps, scanning, schedule
from tests import processes
from tests.trees import assert_identical


def new_state():
    return {"key": jax.random.key(0), "w": jnp.linspace(0, 1, 8)}


def step_fn(state, step):
    key, noise_key = jax.random.split(state["key"])
    w = jnp.sin(state["w"] + step) + jax.random.normal(noise_key, (8,))
    return {"key": key, "w": w}, {"train": {"loss": w.sum()}, "w": w}


def count(total, step):
    return total + 1, {"step": step}


def unbroken(function, state, steps):
    state, metrics = jax.lax.scan(function, state, jnp.arange(steps))
    return state, jax.tree.map(np.asarray, metrics)


def assert_cut_anywhere_is_unbroken(folder, function, state, **options):
    """Take 7 steps in two calls, and return the state."""
    expected, expected_metrics = unbroken(function, state, 7)
    _, early = Run(folder, every=2).scan(function, state, 4, **options)
    got, late = Run(folder, every=2).scan(function, state, 7, **options)
    assert_identical(jax.tree.leaves(got), jax.tree.leaves(expected))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), early, late)
    assert_identical(joined, expected_metrics)
    return got


@pytest.fixture
def chunks(monkeypatch):
    """The first step and the length of each chunk."""
    taken = []
    take = compiled_steps.CompiledSteps.take

    def spy(program, carry, start, length):
        taken.append((start, length))
        return take(program, carry, start, length)

    monkeypatch.setattr(compiled_steps.CompiledSteps, "take", spy)
    return taken


def test_it_resumes_to_the_bits_of_one_scan_and_saves_as_loop_does(tmp_path):
    state = new_state()
    assert_cut_anywhere_is_unbroken(tmp_path, step_fn, state)
    assert_identical(state, new_state())
    run = Run(tmp_path)
    assert run.steps == [0, 2, 3, 4, 6]
    assert list(run.history) == ["train/loss"]
    losses = unbroken(step_fn, state, 7)[1]["train"]["loss"]
    assert run.history["train/loss"]["value"].tolist() == losses[run.steps].tolist()


def test_each_call_traces_and_compiles_once(tmp_path, caplog, chunks):
    traces = []

    def traced(state, step):
        traces.append(jax.typeof(step))
        return {"n": state["n"] + 1, "w": state["w"] * 2}, None

    state = {"n": 0, "w": jnp.ones(3)}
    for calls, steps in enumerate((12, 30), 1):
        with jax.log_compiles():
            got, metrics = Run(tmp_path, every=7).scan(traced, state, steps)
        assert len(traces) == calls
        assert caplog.text.count("Finished XLA compilation") == calls
    assert (got["n"], metrics) == (30, None)
    assert len({length for _, length in chunks}) > 2
    assert {(step.dtype.name, step.weak_type) for step in traces} == {("int32", False)}


def test_a_run_compiles_one_program_once_and_sees_what_has_changed(tmp_path, caplog):
    def add(amount):
        return lambda total, _: (total + amount, None)

    run = Run(tmp_path)
    total = jnp.zeros(2)
    amounts = [jnp.ones(2), jnp.full(2, 10, "f4"), 100, 1000]
    compiled = []
    for steps, amount in enumerate(amounts, 1):
        with jax.log_compiles():
            total, _ = run.scan(add(amount), total, steps)
        compiled.append(caplog.text.count("Finished XLA compilation"))
    assert (total.tolist(), compiled) == ([1111, 1111], [1, 1, 2, 3])


def test_callbacks_run_once_for_each_step_of_their_own_call(tmp_path):
    def telling(seen):
        return lambda n, step: (n, jax.debug.callback(lambda i: seen.append(int(i)), step))

    run = Run(tmp_path)
    early, late = [], []
    run.scan(telling(early), 0, 2)
    run.scan(telling(late), 0, 5)
    jax.effects_barrier()
    assert (early, late) == ([0, 1], [2, 3, 4])


@pytest.mark.parametrize("donate", [False, True])
def test_leaves_may_share_a_buffer_with_each_other_or_with_step_fn(tmp_path, donate):
    shared = jnp.ones(3)
    reference = jnp.full(3, 3.0)
    alone = jnp.zeros(3)
    state = [shared, shared, jax.device_put(shared, jax.devices()[0]), reference, alone]

    def step(state, _):
        first = state[0] + reference
        return [first, first, state[2] * 2, state[3] + 1, state[4]], None

    got, _ = Run(tmp_path).scan(step, state, 3, donate=donate)
    assert [leaf[0] for leaf in got] == [10, 10, 8, 6, 0]
    assert alone.is_deleted() == donate and not reference.is_deleted()
    assert Run(tmp_path).scan(step, got, 4)[0][1][0] == 13


def test_numbers_weak_types_and_numpy_leaves_are_traced_as_scan_traces_them(tmp_path):
    def step(state, step):
        third = jnp.bfloat16(1 / 3)
        return {
            "count": state["count"] + 1,
            "flag": ~state["flag"],
            "number": state["number"] * third + jnp.float32(0.1),
            "numpy": state["numpy"] / 3,
            "promoted": state["promoted"] + jnp.float32(0.3),
            "scalar": state["scalar"] + step,
            "weak": state["weak"] * third + jnp.float32(0.1),
        }, {"constant": 1.5}

    state = {"count": 0, "flag": True, "number": 0.7, "numpy": np.ones(3), "promoted": 0}
    state |= {"scalar": np.int64(1), "weak": jnp.array(0.7)}
    assert_cut_anywhere_is_unbroken(tmp_path, step, state)
    assert_identical(state["numpy"], np.ones(3))


def test_data_that_step_fn_closes_over_is_no_constant_to_fold(tmp_path):
    data = jnp.linspace(1, 7, 64)
    scales = np.linspace(3, 5, 64, dtype="f4")
    assert_cut_anywhere_is_unbroken(tmp_path, lambda w, i: (w / data / scales + i, None), data)


def test_functions_and_text_in_the_state_stay_as_they_are(tmp_path):
    def step(state, _):
        state["w"] = state["activation"](state["w"])
        return state, {}

    state = {"w": jnp.float32(4), "activation": jnp.square, "name": "a"}
    assert Run(tmp_path).scan(step, state, 2) == (state | {"w": 256}, {})
    assert state["w"] == 4


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_survive_chunks_and_a_resume(tmp_path, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    rows = NamedSharding(mesh, PartitionSpec("x"))
    state = {"count": jnp.int32(0), "w": jax.device_put(jnp.arange(8.0), rows)}

    def step(state, step):
        w = state["w"] * 0.5 + step
        return {"count": state["count"] + 1, "w": w}, {"sum": w.sum(), "w": w}

    assert assert_cut_anywhere_is_unbroken(tmp_path / "a", step, state)["w"].sharding == rows
    with jax.set_mesh(mesh):
        assert assert_cut_anywhere_is_unbroken(tmp_path / "b", step, state)["w"].sharding == rows


def test_a_layout_in_memory_survives(tmp_path):
    by_columns = Format(Layout((1, 0)), jax.device_put(0, jax.devices()[1]).sharding)
    state = jax.device_put(jnp.arange(6.0).reshape(2, 3), by_columns)
    for steps in (2, 4):
        got, _ = Run(tmp_path).scan(lambda w, _: (w + 1, None), state, steps)
        assert got.format == state.format and got.tolist() == (state + steps).tolist()


def test_a_state_without_a_place_goes_to_the_sharded_data(tmp_path):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    data = jax.device_put(jnp.arange(8.0), NamedSharding(mesh, PartitionSpec("x")))

    def step(state, step):
        return (state[0] + data * step, jax.random.fold_in(state[1], step), state[2]), None

    state = (jnp.zeros(8), jax.random.key(0), jnp.ones(3))
    assert_cut_anywhere_is_unbroken(tmp_path, step, state)


class Tied(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.second = nnx.Linear(2, 2, rngs=nnx.Rngs(1))
        self.second.kernel = self.first.kernel
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(2))


def train_tied(model, _):
    def loss_of(model):
        return model.second(model.dropout(model.first(jnp.ones((4, 2))))).sum()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p, g: p - g / 64, params, gradients))
    return model, {"loss": loss}


def test_nnx_objects_are_trained_in_place_and_stay_tied(tmp_path):
    expected = Tied()
    step = nnx.jit(lambda model: train_tied(model, None)[1]["loss"])
    losses = [step(expected) for _ in range(4)]

    model = Tied()
    kernel = model.first.kernel[...]
    assert Run(tmp_path).scan(train_tied, model, 2)[0] is model
    assert not kernel.is_deleted()
    model = nnx.eval_shape(Tied)
    got, metrics = Run(tmp_path).scan(train_tied, model, 4, init=Tied)
    assert got is model and model.second.kernel is model.first.kernel
    np.testing.assert_allclose(metrics["loss"], losses[2:], rtol=1e-5)
    np.testing.assert_allclose(model.first.kernel[...], expected.first.kernel[...], rtol=1e-5)


def test_a_leaf_that_allow_missing_keeps_is_still_the_callers(tmp_path):
    Run(tmp_path).scan(lambda state, _: (state, None), {"w": jnp.ones(2)}, 1)
    state = {"ema": jnp.zeros(2), "w": jnp.zeros(2)}

    def step(state, _):
        return state | {"ema": state["ema"] + state["w"]}, None

    got, _ = Run(tmp_path).scan(step, state, 3, allow_missing="ema")
    assert (got["ema"].tolist(), state["ema"].tolist()) == ([2, 2], [0, 0])


def test_the_devices_hold_one_state_while_it_runs(tmp_path):
    def init():
        return {"w": jnp.zeros(1237)}

    def note(_):
        copies.append(sum(array.shape == (1237,) for array in jax.live_arrays()))

    copies = []
    for steps in (3, 6):
        run = Run(tmp_path, on_save=note)
        run.scan(lambda state, _: (state, None), jax.eval_shape(init), steps, init=init)
    assert max(copies) == 1


@pytest.mark.parametrize("steps", [0, 3])
def test_with_no_steps_left_the_metrics_are_empty(tmp_path, steps):
    state, _ = Run(tmp_path).scan(step_fn, new_state(), steps)
    again, metrics = Run(tmp_path).scan(step_fn, new_state(), steps)
    assert_identical(again, state)
    assert_identical(metrics["w"], np.empty((0, 8), "f4"))
    assert Run(tmp_path).steps == list(range(steps))


def test_metrics_of_any_kind_are_stacked_and_real_scalars_are_recorded(tmp_path):
    def step(total, step):
        key = jax.random.key(step)
        return total, {"key": key, "none": None, "pair": (step > 0, step * 1j), "half": half}

    half = jnp.bfloat16(0.5)
    run = Run(tmp_path, every=2)
    _, metrics = run.scan(step, 0, 3)
    assert_identical(metrics["key"], jax.vmap(jax.random.key)(jnp.arange(3)))
    assert metrics["pair"][1].tolist() == [0, 1j, 2j] and metrics["none"] is None
    values = {name: curve["value"].tolist() for name, curve in run.history.items()}
    assert values == {"half": [0.5, 0.5], "pair/0": [0, 1]}


def test_large_metrics_shorten_the_chunks(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(compiled_steps, "BUFFER_BYTES", 3 * 400)
    _, metrics = Run(tmp_path, every=100).scan(lambda n, i: (n, {"a": jnp.full(100, i)}), 0, 11)
    assert metrics["a"][:, 7].tolist() == list(range(11))
    assert max(length for _, length in chunks) <= 3


def test_the_last_steps_of_an_int32_are_counted(tmp_path):
    with Run(tmp_path, every=1000) as run:
        run.save(2**31 - 3, 0, force=True)
    assert run.scan(count, 0, 2**31)[1]["step"].tolist() == [2**31 - 2, 2**31 - 1]


@pytest.fixture
def slow_steps(monkeypatch, chunks):
    """A clock on which each step takes 1/8 s, and nothing else takes any time."""
    clock = types.SimpleNamespace(monotonic=lambda: sum(length for _, length in chunks) / 8)
    monkeypatch.setattr(scanning, "time", clock)
    monkeypatch.setattr(schedule, "time", clock)


def test_chunks_grow_to_five_seconds_and_end_at_the_steps_to_save(tmp_path, chunks, slow_steps):
    run = Run(tmp_path, every=100, keep_every=130, keep_last=9)
    run.scan(count, 0, 150)
    assert [length for _, length in chunks] == [1, 8, 40, 40, 12, 30, 19]
    assert run.steps == [0, 100, 130, 149]


def test_a_chunk_ends_when_a_timed_save_is_due(tmp_path, chunks, slow_steps):
    run = Run(tmp_path, every=timedelta(seconds=7))
    run.scan(count, 0, 100)
    assert list(itertools.accumulate(length for _, length in chunks)) == [1, 9, 49, 56, 96, 100]
    assert run.steps == [55, 99]


def test_sigterm_stores_the_end_of_its_chunk(tmp_path, monkeypatch, chunks, slow_steps):
    note = scanning.Pace.note

    def preempt(pace, *chunk):
        note(pace, *chunk)
        if len(chunks) == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(scanning.Pace, "note", preempt)
    with pytest.raises(SystemExit, match="143"):
        Run(tmp_path, every=100).scan(count, 0, 50)
    assert Run(tmp_path).steps == [0, 8]
    total, metrics = Run(tmp_path, every=100).scan(count, 0, 50)
    assert (total, metrics["step"].tolist()) == (50, list(range(9, 50)))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            lambda state, _: ({"w": state["w"].astype("f2")}, None),
            r"w +float32\[2\] becomes float16",
        ),
        (lambda state, _: ({"w": state["w"][:1]}, None), r"becomes float32\[1\]"),
        (lambda state, _: ({"v": state["w"]}, None), r"v +is new\n +w +is gone"),
        (lambda _, __: ({"w": "text"}, None), "becomes str"),
        (lambda state, _: (state | {"empty": ()}, None), "a class or static data differs"),
        (lambda state, _: state, r"must return \(state, metrics\)"),
        (lambda state, _: (state, {"name": "a"}), "The metric name is a str"),
        (lambda state, _: (state, {"a/b": 1, "a": {"b": 2}}), "Two metrics have the name a/b"),
        (lambda state, step: (state, {"x": np.arange(3)[step]}), "cannot be traced"),
        (lambda state, step: (state, {"x": [1, 2][step]}), "cannot be traced"),
        (lambda state, _: (state, {"x": float(state["w"][0])}), "cannot be traced"),
    ],
)
def test_a_bad_step_fn_is_refused_before_the_first_step(tmp_path, step, words):
    state = {"w": jnp.ones(2)}
    with pytest.raises(UnsupportedError, match=words):
        Run(tmp_path).scan(step, state, 3, donate=True)
    assert not list(tmp_path.iterdir()) and not state["w"].is_deleted()


def test_pythons_own_refusal_of_a_tracer_is_explained(tmp_path):
    with pytest.raises(TypeError, match="have no values while step_fn runs"):
        Run(tmp_path).scan(lambda state, step: (state, {"x": {0: 1}[step]}), 0, 3)


def test_a_variable_that_comes_apart_is_refused(tmp_path):
    def step(model, _):
        return jax.tree.map(lambda leaf: leaf.copy(), model), None

    with pytest.raises(UnsupportedError, match="no longer the same Variable as first/kernel"):
        Run(tmp_path).scan(step, Tied(), 3)


@pytest.mark.parametrize("wrap", [jaxckpt.Opaque, jaxckpt.PerProcess, jax.new_ref])
def test_what_a_compiled_loop_cannot_carry_is_named(tmp_path, wrap):
    with pytest.raises(UnsupportedError, match="carries only plain arrays") as caught:
        Run(tmp_path).scan(lambda state, _: (state, None), {"a": [wrap(jnp.ones(2))]}, 3)
    assert caught.value.leaves == ("a/0",)


@pytest.mark.slow
def test_two_hosts_take_the_same_chunks_and_stop_together(tmp_path):
    code = """
        import signal, sys, types
        import jax.numpy as jnp, numpy as np, pytest
        from jax.experimental.multihost_utils import process_allgather
        import jaxckpt
        from jaxckpt.run import scanning

        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        rows = jax.NamedSharding(mesh, jax.P("x"))
        data = jax.device_put(np.arange(8, dtype="f4"), rows)
        calls = []

        def init():
            calls.append(process_allgather(np.int32(RANK)).tolist())
            return {"count": 0, "w": jnp.ones(8)}

        def step_fn(state, step):
            w = jnp.sin(state["w"] + data) + state["w"].max() / 2
            return {"count": state["count"] + 1, "w": w}, {"max": w.max(), "w": w}

        def note(pace, length, seconds, note=scanning.Pace.note):
            lengths.append(length)
            note(pace, length, length if RANK == 0 else 1e-6)  # The hosts' clocks disagree.
            if RANK == 1 and len(lengths) == 3:
                signal.raise_signal(signal.SIGTERM)

        lengths = []
        scanning.Pace.note = note
        like = jax.eval_shape(lambda: {"count": 0, "w": jnp.ones(8)})
        like["w"] = like["w"].update(sharding=rows)
        run = jaxckpt.Run(sys.argv[1] + "/run", every=1000)

        def fails_on_one():
            assert RANK == 0, "no data"
            return {"count": 0, "w": jnp.ones(8)}

        with pytest.raises(Exception, match="no data"):
            run.scan(step_fn, like, 60, init=fails_on_one)
        with pytest.raises(SystemExit, match="143"):
            run.scan(step_fn, like, 60, init=init)
        start = run.latest + 1
        state, metrics = run.scan(step_fn, like, 60, init=init)

        first = {"count": 0, "w": jax.device_put(np.ones(8, "f4"), rows)}
        expected, stacked = jax.lax.scan(step_fn, first, np.arange(60))
        assert state["w"].sharding == rows and state["count"] == 60
        gathered = process_allgather([state["w"], expected["w"], stacked["w"]], tiled=True)
        assert gathered[0].tobytes() == gathered[1].tobytes()
        assert 11 <= start < 60 and metrics["w"].tobytes() == gathered[2][start:].tobytes()
        assert calls == [[0, 1]] and max(lengths) == 5
        jaxckpt.Run(sys.argv[1] + "/other").scan(step_fn, first, 2)
        assert process_allgather(first["w"], tiled=True).tolist() == [1] * 8
        print("lengths", lengths)
    """
    first, second = processes.run_hosts(2, code, tmp_path)
    assert first.splitlines()[-1] == second.splitlines()[-1]
