import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from tests import processes
from tests.run.states import assert_resumes, fill, folders, full_disk, state_of


@pytest.fixture(autouse=True)
def earlier_handler():
    """The user's own handler, which has to be back in place after each test."""
    calls = []

    def handler(*_):
        calls.append(None)

    original = signal.signal(signal.SIGTERM, handler)
    yield calls
    assert signal.signal(signal.SIGTERM, original) is handler


def preempt():
    signal.raise_signal(signal.SIGTERM)


def exits():
    return pytest.raises(SystemExit, check=lambda error: error.code == 143)


def test_the_next_call_saves_its_step_waits_and_exits(tmp_path, earlier_handler):
    # Whoever catches the exit inside the block does not get to carry on after it.
    with exits(), jaxckpt.Run(tmp_path, every=100, keep_last=1) as run:
        run.save(0, state_of(0))
        preempt()
        preempt()
        with exits():
            run.save(1, state_of(1), metrics={"loss": 2})
        assert folders(tmp_path) == [1]
        assert jaxckpt.inspect(tmp_path).metadata["metrics"] == {"loss": 2}
    assert_resumes(run, 1)
    assert not earlier_handler


def test_a_signal_after_the_last_save_is_honoured_when_the_block_ends(tmp_path):
    with exits(), jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0))
        preempt()
    assert folders(tmp_path) == [0]


def test_outside_the_block_the_signal_is_the_users(tmp_path, earlier_handler):
    run = fill(tmp_path, [0], every=10)
    preempt()
    assert (run.save(1, state_of(1)), len(earlier_handler)) == (False, 1)


def test_a_final_save_that_fails_is_an_error_and_no_clean_exit(tmp_path):
    with full_disk(), pytest.raises(OSError, match="No space"), jaxckpt.Run(tmp_path) as run:
        preempt()
        run.save(1, state_of(1))


def test_an_earlier_failure_does_not_cost_the_last_step_its_chance(tmp_path):
    # pytest.warns checks nothing if SystemExit passes through it, so it comes first.
    with pytest.warns(UserWarning, match="before it failed"), exits(), jaxckpt.Run(tmp_path) as run:
        with full_disk():
            run.save(0, state_of(0))
            assert run.steps == []
        preempt()
        run.save(1, state_of(1))
    assert_resumes(run, 1)


def test_loop_is_preempted_like_a_block(tmp_path):
    def step_fn(state, step):
        if step == 3:
            preempt()
        return state_of(step), None

    with exits():
        jaxckpt.Run(tmp_path, every=100).loop(step_fn, state_of(0), 10)
    assert folders(tmp_path) == [0, 3]


def test_two_runs_may_be_left_in_any_order(tmp_path):
    first, second = jaxckpt.Run(tmp_path / "a").__enter__(), jaxckpt.Run(tmp_path / "b")
    with exits(), second:
        first.__exit__(None, None, None)
        preempt()
        second.save(4, state_of(4))
    assert second.steps == [4]


def test_a_run_works_on_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fill, tmp_path, range(2)).result().steps == [0, 1]


@pytest.mark.slow
def test_a_forked_worker_still_ends_and_the_default_handler_returns(tmp_path):
    code = """
        import os, signal, sys
        import jaxckpt

        with jaxckpt.Run(sys.argv[1]):
            if (worker := os.fork()) == 0:
                os.kill(os.getpid(), signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    result = processes.finish(processes.start(code, tmp_path))
    assert (int(result.stdout), result.returncode) == (-signal.SIGTERM, -signal.SIGTERM)


def two_runs(folder):
    return (jaxckpt.Run(folder / name, every=100) for name in "ab")


@pytest.mark.parametrize(("between", "saved"), [(False, (5, 5)), (True, (6, 5))])
def test_every_open_run_stores_its_step_before_the_exit(tmp_path, between, saved):
    first, second = two_runs(tmp_path)
    with exits(), first, second:
        for step in range(1, 10):
            if step == 5 and not between:
                preempt()
            first.save(step, state_of(step))
            if step == 5 and between:
                preempt()
            second.save(step, state_of(step))
    assert (first.steps, second.steps, step) == ([saved[0]], [saved[1]], max(saved))


def test_a_run_that_never_saves_delays_the_exit_by_one_step(tmp_path):
    busy, idle = two_runs(tmp_path)
    with exits(), busy, idle:
        preempt()
        for step in range(1, 10):
            assert busy.save(step, state_of(step))
    assert (busy.steps, idle.steps, step) == ([1], [], 2)


def test_the_end_of_an_inner_block_leaves_the_outer_run_its_chance(tmp_path):
    outer, inner = two_runs(tmp_path)
    with exits(), outer:
        with inner:
            preempt()
        outer.save(3, state_of(3))
    assert outer.steps == [3]


def test_a_signal_that_is_held_says_once_what_it_waits_for(tmp_path, capsys):
    with exits(), jaxckpt.Run(tmp_path):
        preempt()
        preempt()
        notice = capsys.readouterr().err
    assert notice.count("SIGTERM") == 1 and "run.save" in notice


def test_follow_exits_while_it_waits_and_gives_up_its_hold(tmp_path):
    fill(tmp_path, [0])
    timer, seen = threading.Timer(0.2, preempt), []
    with exits(), jaxckpt.Run(tmp_path) as run:
        for step in run.follow(timeout=10):
            seen.append(step)
            timer.start()
        seen.append("the end")
    timer.join()
    assert seen == [0] and not list(tmp_path.glob("*/*.tmp"))


def test_a_look_at_another_run_does_not_cost_the_trainer_its_step(tmp_path):
    trainer, teacher = two_runs(tmp_path)
    with exits(), trainer:
        preempt()
        assert list(teacher.follow(timeout=0)) == []
        trainer.save(1, state_of(1))
    assert trainer.steps == [1]


def test_an_exit_of_the_users_does_not_hide_a_last_save_that_failed(tmp_path):
    with pytest.raises(OSError, match="No space"), full_disk(), jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0))
        raise SystemExit(0)


def test_the_end_of_a_nested_block_of_one_run_leaves_it_listening(tmp_path):
    with exits(), jaxckpt.Run(tmp_path, every=100) as run:
        run.loop(lambda state, step: (state_of(step), None), state_of(0), 2)
        preempt()
        run.save(2, state_of(2))
    assert_resumes(run, 2)


def test_a_run_outside_any_block_is_not_stopped_along_with_an_open_one(tmp_path):
    other = jaxckpt.Run(tmp_path / "other", every=100)
    first, second = (jaxckpt.Run(tmp_path / name, every=100) for name in "ab")
    with exits(), first, second:
        preempt()
        assert not other.save(1, state_of(1))
        first.save(1, state_of(1))
        assert not other.save(1, state_of(1))
        second.save(1, state_of(1))
    assert (first.steps, second.steps) == ([1], [1])


def test_a_run_may_store_its_step_twice_before_the_next_has_its_turn(tmp_path):
    first, second = (jaxckpt.Run(tmp_path / name, every=100) for name in "ab")
    with exits(), first, second:
        preempt()
        first.save(1, state_of(1))
        first.save(1, state_of(1), metrics={"score": 1}, force=True)
        second.save(1, state_of(1))
    assert second.steps == [1]
