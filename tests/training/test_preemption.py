import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from tests import processes
from tests.training.states import assert_resumes, fill, folders, full_disk, state_of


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
    with exits(), pytest.warns(UserWarning, match="before it failed"), jaxckpt.Run(tmp_path) as run:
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
