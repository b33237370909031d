"""The hints for an argument that is not what its place takes: a step, a template or a path."""

import io
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import Run, restore, save
from tests.hints.hint import Hint
from tests.run.states import assert_resumes, fill, state_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system

W = np.arange(6, dtype="f4")


@pytest.fixture
def run(path):
    """Its newest step is 20, and its best is 10."""
    return fill(path, [10, 20], keep_best=("loss", "min"))


def assert_finds_the_newest_and_the_best(run):
    assert run.steps == [10, 20]
    assert_identical(restore(run.path(run.latest)), state_of(20))
    assert_identical(restore(run.path(run.best)), state_of(10))


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda run: run.path(-1), Hint(" The newest step is run.latest.")),
        (lambda run: run.path("best"), Hint("is run.latest, and the best is run.best")),
        (lambda run: run.path(None), Hint("one of run.steps, such as run.latest or run.best")),
        (
            lambda run: restore(run.path(10).with_name("best")),
            Hint("Its own folder gives the newest, and run.path(run.best) the best"),
        ),
    ],
)
def test_latest_and_best_name_a_step(run, path, slip, hint):
    with hint:
        slip(run)
    assert_finds_the_newest_and_the_best(run)
    assert_identical(restore(path), state_of(20))


def test_latest_and_best_are_none_until_there_is_a_step(path):
    run = Run(path, keep_best=("loss", "min"))
    with Hint("has no step yet, so run.latest and run.best are None"):
        run.path(run.latest)
    with Hint("run.latest and run.best are None until the run has such a step"):
        run.rewind(run.best)
    fill(path, [10, 20], keep_best=("loss", "min"))
    assert_finds_the_newest_and_the_best(run)


def test_a_rule_gives_a_run_a_best_step(path):
    run = fill(path, [10, 20])
    with Hint('as in Run(folder, keep_best=("loss", "min")), or take run.latest'):
        run.path(run.best)
    assert_finds_the_newest_and_the_best(Run(path, keep_best=("loss", "min")))


def test_a_metric_gives_a_run_a_best_step(path):
    with Run(path, keep_best=("loss", "min")) as run:
        run.save(10, state_of(10))
        with Hint("Pass that in the metrics of run.save or run.report, or take run.latest"):
            run.path(run.best)
        run.report(10, {"loss": 1})
        run.save(20, state_of(20), metrics={"loss": 2})
    assert_finds_the_newest_and_the_best(run)


@pytest.mark.parametrize(
    ("step", "hint"),
    [("30", Hint("the text {}. Use int({}).")), (3e1, Hint("a float ({}). Use int({})."))],
)
def test_int_makes_a_step_of_text_or_a_float(run, step, hint):
    with run:
        with hint:
            run.save(step, state_of(30))
        run.save(int(step), state_of(30))
    assert_resumes(run, 30)


def test_int_makes_a_count_of_a_float(path):
    with Hint("That is a float: use int()"):
        Run(path, every=1e1)
    assert fill(path, range(21), every=int(1e1)).steps == [0, 10, 20]


def test_the_arguments_of_loop_go_in_the_order_that_is_named(path):
    def step_fn(state, step):
        return {"total": state["total"] + step}, {}

    with Hint("run.loop(step_fn, state, steps)"):
        Run(path).loop(step_fn, 4, {"total": 0})
    assert Run(path).loop(step_fn, {"total": 0}, 4) == restore(path) == {"total": 0 + 1 + 2 + 3}


def test_the_keyword_that_was_meant_works(path):
    save({"w": W}, path)
    like = {"w": 0 * W, "new": -W}
    with Hint("Did you mean {}=?") as hint:
        restore(path, like, allow_mising="new")
    assert_identical(restore(path, like, **{hint.blanks[0]: "new"}), {"w": W, "new": -W})


def test_to_and_at_take_what_stood_for_a_template(path):
    save({"w": jnp.asarray(W)}, path)
    with Hint("and not a device. Pass to={}") as hint:
        restore(path, "numpy")
    assert_identical(restore(path, **hint.arguments), {"w": W})
    with Hint("and not a {}. Pass that as to="):
        restore(path, device := jax.devices()[1])
    got = restore(path, to=device)["w"]
    assert (got.devices(), got.tolist()) == ({device}, W.tolist())
    with Hint("pass its name to restore as at="):
        restore(path, "w")
    assert restore(path, at="w").tolist() == W.tolist()


def test_eval_shape_makes_a_template_of_a_function(path):
    def init():
        return {"w": jnp.zeros(6)}

    save({"w": jnp.asarray(W)}, path)
    with Hint("jax.eval_shape(function) gives that in a form which holds no memory"):
        restore(path, init)
    assert_identical(restore(path, jax.eval_shape(init)), {"w": jnp.asarray(W)})


def test_eval_shape_makes_a_template_of_a_class(path):
    from flax import nnx

    save(model := nnx.Linear(2, 3, rngs=nnx.Rngs(0)), path)
    with Hint("jax.eval_shape makes one that holds no memory, and so does nnx.eval_shape"):
        restore(path, nnx.Linear)
    for eval_shape in (jax.eval_shape, nnx.eval_shape):
        got = restore(path, eval_shape(lambda: nnx.Linear(2, 3, rngs=nnx.Rngs(1))))
        assert got.kernel[...].tolist() == model.kernel[...].tolist()


def test_a_path_stands_for_a_file_object_or_bytes(path):
    with Hint("Give a path or a URL, as a str or a pathlib.Path"):
        save(W, io.BytesIO())
    save(W, path)
    assert_identical(restore(str(path)), W)
    with Hint("If it is a path, decode it with os.fsdecode"):
        restore(bytes(path))
    assert_identical(restore(os.fsdecode(bytes(path))), W)


def test_a_run_stores_a_step_and_gives_its_folder(run):
    with Hint("call run.save(step, state). The folder of a step is run.path(step)"):
        save(state_of(30), run)
    run.save(30, state_of(30))
    assert_identical(restore(run.path(30)), state_of(30))
    with Hint("The folder of a run's step is run.path({})") as hint:
        restore(10)
    assert_identical(restore(run.path(int(hint.blanks[0]))), state_of(10))
