"""The advice for slips in the arguments of `resume`, `loop` and `scan`."""

import datetime

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from tests.hints.hint import Hint


def new_state():
    return jnp.ones(2)


def doubled(state, step):
    return 2 * state, None


@pytest.mark.parametrize("make", [new_state, jax.jit(new_state)])
def test_a_function_in_place_of_the_state_becomes_init(tmp_path, make):
    run = jaxckpt.Run(tmp_path)
    with Hint("give jax.eval_shape(new_state) in its place, and init=new_state"):
        run.resume(make)
    assert run.resume(jax.eval_shape(make), init=make)[0].tolist() == [1, 1]


def test_a_loop_that_begins_with_shapes_gets_init(tmp_path):
    run, like = jaxckpt.Run(tmp_path), jax.eval_shape(new_state)
    with pytest.raises(TypeError) as caught:
        run.loop(doubled, like, 2)
    Hint("Give them with init=").read(caught.value.__notes__[0])
    assert run.loop(doubled, like, 2, init=new_state).tolist() == [4, 4]


def test_the_steps_of_a_scan_are_a_number(tmp_path):
    run, steps = jaxckpt.Run(tmp_path), jnp.arange(3)
    with Hint("Give the number of steps, which is its length"):
        run.scan(doubled, new_state(), steps)
    assert run.scan(doubled, new_state(), len(steps))[0].tolist() == [8, 8]


def test_seconds_between_saves_are_a_timedelta(tmp_path):
    with Hint("For seconds, use datetime.timedelta(seconds=...)"):
        jaxckpt.Run(tmp_path, every=30.0)
    assert not jaxckpt.Run(tmp_path, every=datetime.timedelta(seconds=30.0)).due(30)
