"""The hints that lead to `allow_resize`, and those that it gives."""

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, Run, restore, save
from tests.hints.hint import Hint
from tests.trees import assert_identical

W = np.arange(12, dtype="f4").reshape(4, 3)
SAVED = {"b": W[0], "w": W}
GROWN = {"b": W[0], "w": np.pad(W, ((0, 2), (0, 0)))}
CUT = {"b": W[0], "w": W[:2]}


def blank(tree):
    return jax.tree.map(np.zeros_like, tree)


def test_growing_comes_before_any_advice_that_loses_values(path):
    save(SAVED | {"old": np.ones(1)}, path)
    halves = jax.tree.map(np.float16, GROWN)
    with Hint("If they have only grown at their ends, pass allow_resize={}") as hint:
        restore(path, blank(halves))
    assert hint.error.arguments == {"allow_resize": "w", "allow_extra": "old", "dtype": "like"}
    assert_identical(restore(path, blank(halves), **hint.error.arguments), halves)


def test_cutting_says_what_is_lost(path):
    save(W, path)
    with Hint("and lose the saved values there, pass allow_resize={}") as hint:
        restore(path, blank(W[:2]))
    assert hint.arguments == hint.error.arguments
    assert_identical(restore(path, blank(W[:2]), **hint.arguments), W[:2])


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (W, np.zeros((3, 4), "f4")),
        (W, np.zeros((6, 2), "f4")),
        (W, np.zeros((8, 6), "f4")),
        (W, np.zeros((6, 3), "U1")),
        ([W, W], [GROWN["w"], np.zeros((3, 4), "f4")]),
        (jax.random.split(jax.random.key(0), 2), jax.random.split(jax.random.key(0), 3)),
    ],
)
def test_no_resize_is_advised_where_it_would_hide_a_mistake(path, saved, like):
    save(saved, path)
    with pytest.raises(MismatchError) as caught:
        restore(path, like)
    assert "allow_resize" not in str(caught.value)


def test_a_resize_gets_a_template(path):
    save(SAVED, path)
    with Hint("Pass one in place of None, such as jax.eval_shape(new_state)"):
        restore(path, allow_resize="w")
    assert_identical(
        restore(path, jax.eval_shape(lambda: GROWN), allow_resize="w", to="numpy"), GROWN
    )


def test_a_run_is_advised_to_grow_and_never_to_cut(path):
    with Run(path) as run:
        run.save(3, SAVED)
    with Hint("If they have only grown at their ends, pass allow_resize={}") as hint:
        run.resume(blank(GROWN))
    assert "resume takes no at, rename or select" in hint.text
    assert_identical(run.resume(blank(GROWN), **hint.arguments), (GROWN, 4))
    with pytest.raises(MismatchError) as caught:
        run.resume(blank(CUT))
    assert "allow_resize" not in str(caught.value)


def test_a_run_is_cut_by_one_restore(path):
    with Run(path) as run:
        run.save(3, SAVED)
        with Hint(
            "call jaxckpt.restore({}, state, allow_resize={}) in place of resume, and go on from "
            "step {}"
        ) as hint:
            run.resume(blank(CUT), allow_resize="w")
        folder, _, step = hint.blanks
        run.save(int(step), restore(folder.strip('"'), blank(CUT), **hint.arguments))
    assert_identical(run.resume(blank(CUT), allow_resize="w"), (CUT, 5))


def test_a_local_step_is_cut_once_it_is_durable(tmp_path):
    def run():
        return Run(tmp_path / "run", local=tmp_path / "local", every=10, local_every=1)

    crashed = run()
    crashed.save(3, SAVED)
    crashed.wait()
    with Hint(
        "make the step durable with run.save({}, state, force=True). Then give allow_resize to "
        "jaxckpt.restore"
    ) as hint:
        run().resume(blank(CUT), allow_resize="w")
    with run() as resumed:
        state, _ = resumed.resume(blank(SAVED))
        resumed.save(int(hint.blanks[0]), state, force=True)
    assert_identical(restore(resumed.path(3), blank(CUT), allow_resize="w"), CUT)
