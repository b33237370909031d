"""A call is due when its step is a multiple, or has passed one."""

import pytest

import jaxckpt
from tests.run.states import fill, full_disk, state_of


def test_steps_that_count_frames_are_saved_as_they_pass_each_multiple(tmp_path):
    frames = [2048 * update for update in range(1, 200)]
    assert fill(tmp_path, frames, every=100_000).steps == [100_352, 200_704, 301_056, 401_408]


def test_keep_every_saves_and_keeps_its_own_multiples(tmp_path):
    run = fill(tmp_path, range(2901), every=300, keep_last=1, keep_every=1000)
    assert run.steps == [0, 1000, 2000, 2700]


def test_keep_every_keeps_the_first_step_past_each_multiple(tmp_path):
    assert fill(tmp_path, range(7, 50, 7), keep_every=20).steps == [21, 42, 49]


def test_a_multiple_between_a_resume_or_a_rewind_and_the_first_call_counts(tmp_path):
    with jaxckpt.Run(tmp_path, every=100) as run:
        run.resume(state_of(0))
        assert run.save(150, state_of(150))
    with jaxckpt.Run(tmp_path, every=100) as run:
        run.resume(state_of(0))
        assert run.due(210) and run.save(210, state_of(210)) and not run.save(299, state_of(0))
        run.rewind(150)
        assert run.save(205, state_of(205))


def test_a_loop_that_counts_from_one_does_not_save_its_first_step(tmp_path):
    with jaxckpt.Run(tmp_path, every=10) as run:
        run.resume(state_of(0))
        assert [step for step in range(1, 25) if run.save(step, state_of(step))] == [10, 20]


def test_a_step_that_has_passed_a_multiple_can_be_tried_again(tmp_path):
    run = fill(tmp_path, [960], every=1000)
    with full_disk(), pytest.raises(OSError, match="No space"), run:
        run.save(1024, state_of(1024))
    assert run.save(1024, state_of(1024)) and not run.save(1088, state_of(1088))
    assert run.steps == [1024]
