"""Each slip, and each habit from Orbax, is told its cause and our way. That way works."""

import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import io_callback

import jaxckpt
from jaxckpt import restore, save
from tests.run.states import fill, state_of
from tests.trees import assert_identical

STATE = state_of(0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fill("run", [10, 20])


def refusal(call, kind=jaxckpt.CheckpointError):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


def assert_each_says(slips, kind=jaxckpt.CheckpointError):
    for call, words in slips:
        assert words in refusal(call, kind)


def test_a_step_that_is_no_whole_number_is_named_for_what_it_is(run):
    slips = [
        (lambda: jax.jit(lambda step: run.save(step, STATE))(30), "step is being traced"),
        (lambda: run.save(np.full(8, 30), STATE), "shape (8,). If each device holds a copy"),
        (lambda: run.save(3e1, STATE), "float (30.0). Use int(step)"),
        (lambda: run.path("20"), "Use int(step)"),
        (lambda: run.path("latest"), "run.latest"),
        (lambda: run.path(-1), "run.latest"),
        (lambda: run.loop(None, STATE, 1e3), "Use int(steps)"),
        (lambda: jaxckpt.Run("run", every=1e3), "use int()"),
    ]
    assert_each_says(slips)
    assert not any("The order" in refusal(call) for call, _ in slips)
    run.save(jnp.full(8, 30)[0], STATE)
    assert run.steps == [10, 20, 30]


def test_a_traced_step_or_metric_is_saved_from_a_callback(run):
    traced = jax.jit(lambda loss: run.save(30, STATE, metrics={"loss": loss}))
    assert "loss is being traced" in refusal(lambda: traced(1.0))

    def keep(step, total):
        run.save(step, {"total": total}, metrics={"loss": total})

    def body(total, step):
        io_callback(keep, None, step, total + step, ordered=True)
        return total + step, None

    jax.block_until_ready(jax.lax.scan(body, 0, np.array([30, 40])))
    jax.effects_barrier()
    assert (run.latest, restore(run)["total"]) == (40, 70)


def test_a_path_of_no_step_says_why_there_is_none(run):
    assert "the run has no keep_best" in refusal(lambda: run.path(run.best))
    ranked = jaxckpt.Run("run", keep_best=("accuracy", "max"))
    assert "none has a number for 'accuracy'" in refusal(lambda: ranked.path(ranked.best))
    ranked.report(10, {"accuracy": 1})
    assert restore(ranked.path(ranked.best))["step"] == 10
    new = jaxckpt.Run("new")
    assert "has no step yet" in refusal(lambda: new.path(new.latest))


def test_what_stands_in_the_place_of_a_template_is_named(run):
    assert_each_says(
        [
            (lambda: restore("run", 10), "not a step. To read step 10, give restore its folder"),
            (lambda: restore("run/", np.int64(10)), "run/10"),
            (lambda: run.resume(10), "run.path(10)"),
            (lambda: restore("run", "cpu"), 'to="cpu"'),
            (lambda: restore("run", jax.devices()[0]), "to="),
            (lambda: restore("run", "w"), "at="),
            (lambda: restore("run", lambda: STATE), "a function is none"),
            (lambda: restore("run", dict), "a class is none"),
            (lambda: restore("run", ocp.args.StandardRestore(STATE)), "the pytree itself"),
        ]
    )
    assert_identical(restore("run/10"), state_of(10))
    assert_identical(restore("run", at="w"), state_of(20)["w"])
    save({"w": jnp.ones(2)}, "ckpt")
    assert restore("ckpt", to="cpu")["w"].devices() == {jax.devices("cpu")[0]}
    assert restore("ckpt", jax.eval_shape(lambda: {"w": jnp.zeros(2)}))["w"].tolist() == [1, 1]


def test_a_number_or_text_is_still_the_template_of_one(run):
    assert restore("run", 0, at="step") == 20
    assert "saved int, wanted str" in refusal(lambda: restore("run", "cpu", at="step"))


def test_a_step_that_the_run_lacks_is_told_the_others(run):
    for name in ("5", "checkpoint_10", "latest"):
        with pytest.raises(jaxckpt.NotFoundError, match="The run has the steps 10, 20"):
            restore(f"run/{name}")
    assert "Check the path" in refusal(lambda: restore("other/5"))


def test_a_run_stands_for_its_folder_in_each_call_that_reads(run):
    run.save(30, state_of(30))
    assert_identical(restore(run, STATE), state_of(30))
    assert jaxckpt.inspect(run).metadata["step"] == 30
    assert jaxckpt.verify(run).steps == (10, 20, 30)
    jaxckpt.convert(run, "copy")
    assert not jaxckpt.diff(run, "copy")
    for write in (lambda: save(STATE, run), lambda: jaxckpt.convert("copy", run, overwrite=True)):
        assert "run.save(step, state)" in refusal(write)
    assert run.steps == [10, 20, 30]


def test_what_stands_in_the_place_of_a_path_is_named(run):
    slips = [
        (lambda: save(STATE, io.BytesIO()), "file objects are not supported"),
        (lambda: jaxckpt.inspect(io.BytesIO()), "file objects are not supported"),
        (lambda: save(STATE, None), "path is None"),
        (lambda: jaxckpt.Run(None), "directory is None"),
        (lambda: jaxckpt.convert("run", None), "path is None"),
        (lambda: restore(b"\x81"), "write it to a file"),
        (lambda: restore(10), "run.path(10)"),
        (lambda: save("ckpt", STATE), "The order is save(state, path)"),
        (lambda: restore(STATE, Path("run")), "The order is restore(path, like)"),
    ]
    assert_each_says(slips, TypeError)
    assert [one.name for one in Path().iterdir()] == ["run"]


def test_orbaxs_keywords_are_told_ours(run):
    wrapped = ocp.args.StandardSave(STATE)
    slips = [
        (lambda: restore("run", step=10), "jaxckpt.Run(folder).path(step)"),
        (lambda: restore("run", target=STATE), "like="),
        (lambda: restore("run", STATE, partial_restore=True), "allow_extra="),
        (lambda: save(STATE, "ckpt", step=10), "run.save(step, state)"),
        (lambda: jaxckpt.save_async(STATE, "ckpt", force=True), "overwrite=True"),
        (lambda: jaxckpt.Run("run", max_to_keep=3), "keep_last="),
        (lambda: jaxckpt.Run("run", max_to_keep=3, save_interval_steps=5), "Use every="),
        (lambda: jaxckpt.Run("run", options=None), "keep_last= for max_to_keep"),
        (lambda: run.save(30, args=wrapped), "the pytree itself"),
        (lambda: run.save(30, wrapped), "the pytree itself"),
        (lambda: run.save(30, ocp.args.Composite(state=wrapped)), "A dict takes the place"),
        (lambda: run.resume(STATE, step=10), "run.path(step)"),
        (lambda: run.resume(STATE, select="w"), "in place of resume"),
    ]
    assert_each_says(slips, TypeError)
    assert_identical(restore(jaxckpt.Run("run").path(10), STATE), state_of(10))
    assert fill("kept", range(5), keep_last=3).steps == [2, 3, 4]


def test_any_other_wrong_call_is_told_the_right_one(run):
    slips = [
        (lambda: restore("run", allow_mising="w"), "Did you mean allow_missing=?"),
        (lambda: jaxckpt.predict(abs, [1], batchsize=2), "Did you mean batch_size=?"),
        (lambda: save(STATE, "ckpt", colour=1), "go by name: metadata, overwrite"),
        (lambda: run.save(STATE), "The order is run.save(step, state)"),
        (lambda: jaxckpt.Run("run", 3), "go by name: every, keep_last"),
    ]
    assert_each_says(slips, TypeError)


def test_an_error_of_the_users_own_function_stays_as_it_is():
    error = TypeError("got an unexpected keyword argument 'step'")

    def fail(batch):
        raise error

    with pytest.raises(TypeError) as caught:
        jaxckpt.predict(fail, np.ones(2))
    assert caught.value is error


def test_each_call_of_orbaxs_manager_is_there_or_is_told_ours(run):
    for name in dir(ocp.CheckpointManager):
        if not name.startswith("_") and not hasattr(run, name):
            with pytest.raises(AttributeError, match=rf"A Run has no {name}\. .*run"):
                getattr(run, name)
    slips = [
        (lambda: run.latest_step(), "Use run.latest"),
        (lambda: run.nothing, "'Run' object has no attribute 'nothing'"),
        (lambda: jaxckpt.CheckpointManager, "jaxckpt.Run(folder"),
        (lambda: jaxckpt.load, "jaxckpt.restore(path, like)"),
    ]
    assert_each_says(slips, AttributeError)


def test_a_tree_of_orbaxs_restore_args_is_named(tmp_path):
    import orbax.checkpoint as ocp

    jaxckpt.save({"p": {"w": jnp.ones(2)}}, tmp_path)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"RestoreArgs.*ShapeDtypeStruct"):
        jaxckpt.restore(tmp_path, {"p": {"w": ocp.ArrayRestoreArgs()}})
    got = jaxckpt.restore(tmp_path, {"p": {"w": jax.ShapeDtypeStruct((2,), "f4")}})
    assert got["p"]["w"].tolist() == [1, 1]
