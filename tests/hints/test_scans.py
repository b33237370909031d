"""The hints of `run.scan` and of `init=`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import Run, Stateful
from tests.hints.hint import Hint

pytestmark = pytest.mark.system


def new_state():
    return {"w": jnp.ones(2)}


def double(state, _):
    return {"w": state["w"] * 2}, {"loss": state["w"]}


def test_init_is_a_function(path):
    like = jax.eval_shape(new_state)
    with Hint("Pass the function that makes the state, as in init=new_state"):
        Run(path).resume(like, init=new_state())
    assert Run(path).resume(like, init=new_state)[0]["w"].tolist() == [1, 1]


def test_a_template_that_is_made_from_init_fits_it(path):
    with Hint("make the template with jax.eval_shape(init)"):
        Run(path).resume({"w": jnp.ones(3)}, init=new_state)
    assert Run(path).resume(jax.eval_shape(new_state), init=new_state)[0]["w"].tolist() == [1, 1]


def test_init_gives_an_abstract_template_its_values(path):
    like = jax.eval_shape(new_state)
    with Hint("Pass the function that makes the first state as init="):
        Run(path).scan(double, like, 3)
    assert Run(path).scan(double, like, 3, init=new_state)[0]["w"].tolist() == [8, 8]


def test_cond_or_loop_takes_the_place_of_an_if(tmp_path):
    def with_if(total, step):
        return total + 1 if step % 2 else total, None

    def with_cond(total, step):
        return jax.lax.cond(step % 2, lambda: total + 1, lambda: total), None

    with Hint("Branch with jax.lax.cond, and index data that is a JAX array. Or use run.loop"):
        Run(tmp_path / "a").scan(with_if, 0, 5)
    assert Run(tmp_path / "a").scan(with_cond, 0, 5)[0] == 2
    assert Run(tmp_path / "b").loop(with_if, 0, 5) == 2


def test_a_dtype_is_given_from_the_start_or_changes_under_loop(tmp_path):
    def halve(w, _):
        return w / 2, None

    with Hint("Give the first state those that a step returns, or use run.loop"):
        Run(tmp_path / "a").scan(halve, jnp.int32(1), 2)
    assert Run(tmp_path / "a").scan(halve, jnp.float32(1), 2)[0] == 0.25
    assert Run(tmp_path / "b").loop(halve, jnp.int32(1), 2) == 0.25


def test_a_stateful_goes_through_loop(path):
    def draw(state, _):
        return state | {"drawn": state["data"].obj.random()}, None

    state = {"data": Stateful(np.random.default_rng(0)), "drawn": 0.0}
    with Hint("Or keep them, and use run.loop"):
        Run(path).scan(draw, state, 2)
    assert Run(path).loop(draw, state, 2)["drawn"] == np.random.default_rng(0).random(2)[1]


def test_the_mean_of_a_metric_ranks_the_steps(path):
    def with_mean(state, step):
        state, metrics = double(state, step)
        return state, {"loss": jnp.mean(metrics["loss"]), "losses": metrics["loss"]}

    run = Run(path, keep_best=("loss", "max"))
    with Hint("Reduce it with jnp.mean, and return the whole under another name"):
        run.scan(double, new_state(), 3)
    assert run.steps == []
    assert run.scan(with_mean, new_state(), 3)[1]["losses"].shape == (3, 2)
    assert run.best == 2


def test_the_steps_come_last(path):
    with pytest.raises(TypeError) as caught:
        Run(path).scan(double, 3, new_state())
    Hint("run.scan(step_fn, state, steps)").read(str(caught.value))
    assert Run(path).scan(double, new_state(), 3)[0]["w"].tolist() == [8, 8]


def test_vmap_goes_inside_the_step(path):
    seeds = {"w": jnp.arange(3.0)}
    with Hint("Call run.scan outside them, and put jax.vmap inside step_fn"):
        jax.vmap(lambda state: Run(path).scan(double, state, 2))(seeds)
    state, _ = Run(path).scan(jax.vmap(double, in_axes=(0, None)), seeds, 2)
    assert state["w"].tolist() == [0, 4, 8]


def test_an_inner_scan_takes_more_steps_than_an_int32_counts(path):
    def several(total, _):
        return jax.lax.scan(lambda total, _: (total + 1, None), total, length=4)

    with Hint("Let each call of step_fn take several, in a jax.lax.scan of its own"):
        Run(path).scan(several, 0, 2**31 + 1)
    assert Run(path).scan(several, 0, 3)[0] == 12
