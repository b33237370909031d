"""What a type checker sees of the public calls. mypy reads this file, and nothing runs it."""

from typing import Any, NamedTuple, assert_type

import jax

import jaxckpt


class State(NamedTuple):
    weights: jax.Array


def the_templates_type_comes_back(state: State, run: jaxckpt.Run) -> None:
    assert_type(jaxckpt.restore("ckpt", state), State)
    assert_type(jaxckpt.restore("ckpt", like=state, to="cpu"), State)
    assert_type(jaxckpt.restore("ckpt"), Any)
    assert_type(jaxckpt.restore("ckpt", None), Any)
    assert_type(jaxckpt.to_device(state), State)
    assert_type(run.resume(state), tuple[State, int])
    assert_type(run.scan(lambda state, _: (state, None), state, 3, init=lambda: state)[0], State)
    assert_type(jaxckpt.inspect("ckpt", stats=True).stats["weights"].nans, int)
    assert_type(jaxckpt.orbax.Restore(state, to="cpu"), jaxckpt.orbax.Restore)


def a_wrong_choice_is_an_error(state: State) -> None:
    """Strict mode refuses an ignore that is not needed."""
    jaxckpt.Run("run", keep_best=("loss", "min", 3))
    jaxckpt.Run("run", keep_best=("loss", "lowest"))  # type: ignore[arg-type]
    jaxckpt.save(state, "ckpt", format="pickle")  # type: ignore[arg-type]
    jaxckpt.legacy.rewrite("a", "b", device="tpu")  # type: ignore[arg-type]
