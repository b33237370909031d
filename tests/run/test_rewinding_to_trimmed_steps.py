"""A rewind does not give up whole steps for one that may not resume."""

import pytest

import jaxckpt
from tests.run.states import assert_resumes, fill, state_of


@pytest.fixture
def run(tmp_path):
    """Step 10 lacks a leaf, and the refusal to rewind to it has deleted nothing."""
    run = fill(tmp_path / "run", [10, 20, 30])
    run.trim(10, "w")
    with pytest.raises(jaxckpt.MismatchError, match=r"10 is trimmed.*run.rewind\(20\).*20, 30"):
        run.rewind(15)
    assert run.steps == [10, 20, 30]
    return run


def test_the_whole_step_that_is_named_resumes(run):
    run.rewind(20)
    assert_resumes(run, 20)


def test_a_whole_step_before_the_trimmed_one_is_named_first(tmp_path):
    run = fill(tmp_path, [5, 10, 20, 30, 40])
    run.trim(20, "w")
    run.trim(30, "w")
    with pytest.raises(jaxckpt.MismatchError, match=r"30 is trimmed.*run.rewind\(10\).*\(40\)"):
        run.rewind(35)
    run.rewind(10)
    assert_resumes(run, 10)


def test_a_new_run_goes_on_from_the_trimmed_step(run, tmp_path):
    jaxckpt.convert(run.path(10), tmp_path / "new_run/10")
    state, start = jaxckpt.Run(tmp_path / "new_run").resume({"w": state_of(0)["w"]})
    assert (state["w"][0], start) == (10, 11)


def test_it_is_allowed_once_no_whole_step_would_go(run):
    run.delete(30)
    run.delete(20)
    run.rewind(10)
    assert run.history["loss"]["step"].tolist() == [10]
