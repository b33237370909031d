import threading
import time
from datetime import timedelta

import pytest

import jaxckpt
from jaxckpt.run import pruning
from tests import processes
from tests.run.states import content, damage, fill, folders, state_of
from tests.stores.kinds import in_memory
from tests.trees import assert_identical


def test_it_yields_what_is_there_then_what_comes_and_leaves_nothing_behind(tmp_path):
    fill(tmp_path, [1, 2, 3])
    damage(tmp_path / "2", "manifest")
    steps = jaxckpt.Run(tmp_path).follow(timeout=timedelta(seconds=0.1))
    assert [next(steps), next(steps)] == [1, 3]
    fill(tmp_path, [10])
    before = {path for path in content(tmp_path) if path.suffix != ".tmp"}
    assert list(steps) == [10]
    assert content(tmp_path).keys() == before


def test_it_waits_for_a_folder_that_does_not_exist_yet(tmp_path):
    writer = threading.Timer(0.1, fill, [tmp_path / "run", [5]])
    writer.start()
    assert next(jaxckpt.Run(tmp_path / "run").follow()) == 5
    writer.join()


def test_a_step_stays_while_it_is_evaluated_and_one_deleted_meanwhile_is_skipped(tmp_path):
    writer = fill(tmp_path, [0, 1], keep_last=2)
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert next(steps) == 0
    for step in (2, 3):
        writer.save(step, state_of(step))
    assert writer.steps == [0, 2, 3]
    assert list(steps) == [2, 3]
    writer.save(4, state_of(4))
    writer.wait()
    assert folders(tmp_path) == [3, 4]


def test_after_a_rewind_the_steps_that_are_saved_anew_come_again(tmp_path):
    writer = fill(tmp_path, range(3))
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert [next(steps) for _ in range(3)] == [0, 1, 2]
    writer.rewind(0)
    fill(tmp_path, [1, 2])
    assert list(steps) == [1, 2]


def test_latest_skips_to_the_newest_sound_step_each_time_and_never_goes_back(tmp_path):
    fill(tmp_path, [1, 2, 3])
    damage(tmp_path / "3", "manifest")
    assert list(jaxckpt.Run(tmp_path).follow(0, latest=True)) == [2]

    writer = fill(tmp_path / "live", [0, 1, 2], keep_last=2)
    steps = jaxckpt.Run(tmp_path / "live").follow(0, latest=True)
    assert next(steps) == 2
    for step in (3, 4, 5):
        writer.save(step, state_of(step))
    assert writer.steps == [2, 4, 5]
    assert list(steps) == [5]


@pytest.mark.parametrize("timeout", ["1", -1, float("nan")])
def test_a_bad_timeout_is_refused_at_once(tmp_path, timeout):
    with pytest.raises(jaxckpt.UnsupportedError, match="timeout must be"):
        jaxckpt.Run(tmp_path).follow(timeout)


@pytest.mark.slow
def test_another_process_evaluates_while_steps_are_deleted_and_its_death_frees_them(tmp_path):
    code = """
        import sys, time
        import jaxckpt

        run = jaxckpt.Run(sys.argv[1])
        for count, step in enumerate(run.follow(120)):
            time.sleep(0.05)
            assert jaxckpt.restore(run.path(step))["w"][0] == step
            print(step, flush=True)
            if count == 5:
                time.sleep(120)
    """
    writer, seen = fill(tmp_path, [0], keep_last=1), []
    follower = processes.start(code, tmp_path)
    try:
        seen.append(int(follower.stdout.readline()))
        reader = threading.Thread(
            target=lambda: seen.extend(int(follower.stdout.readline()) for _ in range(5))
        )
        reader.start()
        step = 0
        while reader.is_alive():
            writer.save(step := step + 1, state_of(step))
            reader.join(0.02)
        writer.save(step + 1, state_of(step + 1))
        assert writer.steps == [seen[5], step + 1]
    finally:
        follower.kill()
        errors = processes.finish(follower).stderr
    assert (seen, errors) == (sorted(set(seen)), "")
    writer.save(step + 2, state_of(step + 2))
    assert_identical(jaxckpt.restore(writer.path(step + 2)), state_of(step + 2))
    assert folders(tmp_path) == [step + 2]


def test_the_newest_step_comes_once_though_it_is_saved_twice(tmp_path):
    writer = fill(tmp_path, [0])
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert next(steps) == 0
    for step in (0, 1):
        writer.save(step, state_of(step))
    writer.wait()
    assert list(steps) == [1]


def test_after_a_rewind_a_step_comes_once_too(tmp_path):
    writer = fill(tmp_path, [0, 1, 2])
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert [next(steps) for _ in range(3)] == [0, 1, 2]
    writer.rewind(1)
    for step in (1, 2):
        writer.save(step, state_of(step + 10))
    writer.wait()
    assert [next(steps) for _ in range(2)] == [1, 2]
    for step in (2, 3):
        writer.save(step, state_of(step + 10))
    writer.wait()
    assert list(steps) == [3]


def test_a_step_whose_deletion_was_decided_before_the_hold_is_skipped(tmp_path, monkeypatch):
    """The writer has looked for a hold and found none, and deletes while the follower waits."""

    def remove_once_it_is_held(*arguments):
        has_decided.set()
        assert is_waiting.wait(60)
        remove(*arguments)

    has_decided, is_waiting, remove = threading.Event(), threading.Event(), pruning.remove_step
    writer = fill(tmp_path, [0], keep_last=1)
    monkeypatch.setattr(pruning, "remove_step", remove_once_it_is_held)
    monkeypatch.setattr(time, "sleep", lambda _: is_waiting.set())
    writer.save(1, state_of(1))
    assert has_decided.wait(60)
    assert list(jaxckpt.Run(tmp_path).follow(0)) == [1]
    writer.wait()


def test_a_step_in_a_bucket_is_held_too():
    writer = fill(bucket := in_memory(), [0], keep_last=1)
    steps = jaxckpt.Run(bucket).follow(0)
    assert next(steps) == 0
    writer.save(1, state_of(1))
    assert writer.steps == [0, 1]


def test_a_step_that_is_saved_anew_after_a_rewind_is_yielded(tmp_path):
    trainer, seen = fill(tmp_path, [0, 1]), []
    for step in jaxckpt.Run(tmp_path).follow(0):
        seen.append((step, jaxckpt.restore(trainer.path(step))["step"]))
        if seen[-1] == (1, 1):
            trainer.rewind(0)
            for number in (1, 2):
                trainer.save(number, state_of(10 + number))
            trainer.wait()
    assert seen == [(0, 0), (1, 1), (1, 11), (2, 12)]


@pytest.mark.slow
def test_a_follower_that_ends_with_its_process_is_quiet_and_lets_go(tmp_path):
    code = """
        import sys
        import jaxckpt

        steps = jaxckpt.Run(sys.argv[1]).follow()
        print(next(steps))
    """
    fill(tmp_path, [0])
    before = content(tmp_path)
    ended = processes.finish(processes.start(code, tmp_path))
    assert (ended.stdout, ended.stderr, content(tmp_path)) == ("0\n", "", before)
