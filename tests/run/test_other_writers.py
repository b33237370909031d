"""A second job, a signal handler, a thread or a forked child meets the run's one owner."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from jaxckpt.runtime import threads
from tests import processes
from tests.run.states import assert_resumes, content, fill, full_disk, state_of
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.scripted import ScriptedServer


@pytest.mark.parametrize("has_saved", [False, True])
@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_run_does_not_save_below_or_over_what_another_job_has_saved(tmp_path, step, has_saved):
    rules = {"keep_last": 1, "keep_best": ("loss", "min")}
    stale = fill(tmp_path, [0], **rules)
    if not has_saved:
        assert_resumes(stale := jaxckpt.Run(tmp_path, **rules), 0)
    with jaxckpt.Run(tmp_path, **rules) as other:
        for number, loss in enumerate([5, -1, 4, 4], 1):
            other.save(number, state_of(number), metrics={"loss": loss})
    before = content(tmp_path)
    for _ in range(2):
        with pytest.raises(jaxckpt.MismatchError, match=r"already has step 4.*another job"):
            stale.save(step, state_of(0), metrics={"loss": 0})
            stale.wait()
    assert content(tmp_path) == before
    assert_resumes(stale, 4)
    stale.save(5, state_of(5), metrics={"loss": 0})
    assert (stale.steps, stale.best) == ([2, 5], 2)


def test_a_run_goes_on_after_another_has_rewound_it(tmp_path):
    run = fill(tmp_path, range(5), keep_last=3)
    jaxckpt.Run(tmp_path).rewind(2)
    run.save(3, state_of(3))
    run.save(4, state_of(4))
    assert run.steps == [2, 3, 4]


def test_threads_may_share_a_run(tmp_path):
    def save(step):
        try:
            return run.save(step, state_of(step))
        except jaxckpt.MismatchError:
            return False

    with jaxckpt.Run(tmp_path) as run, ThreadPoolExecutor(4) as pool:
        saved = [step for step, done in enumerate(pool.map(save, range(40))) if done]
    assert run.steps == saved and saved[-1] == 39


HANDLER = """
    import faulthandler, os, signal, sys, time
    import numpy as np
    import jaxckpt
    from jaxckpt.stores.local import LocalStore

    run, state = jaxckpt.Run(sys.argv[1], keep_last=1), {"w": np.ones(4)}
    handled = []

    def with_run():
        run.save(step, state, force=True)
        run.wait()

    def without_run():
        future = jaxckpt.save_async(state, f"{sys.argv[1]}/{step}")
        future.done()
        future.result()

    # The save is still pending wherever the signal lands in the wait for it.
    publish = LocalStore.publish
    pause = 0.01 * (sys.argv[2] == "without_run")
    LocalStore.publish = lambda *given, **named: (time.sleep(pause), publish(*given, **named))

    def handler(*_):
        save()
        handled.append(os.path.exists(f"{sys.argv[1]}/{step}/manifest.msgpack"))

    def may_hold_a_lock(frame):
        # A signal on every line of the package would take minutes.
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("jaxckpt", "concurrent.futures")):
            return False
        if frame.f_code.co_qualname.startswith("Run."):
            return True
        return any(name in frame.f_globals for name in ("threading", "signal", "signals"))

    def trace(frame, event, _):
        global lines
        if not may_hold_a_lock(frame):
            return None
        if event == "line" and (lines := lines - 1) == 0:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    signal.signal(signal.SIGUSR1, handler)
    save, step = globals()[sys.argv[2]], 0
    save()
    # The signal lands on one line after another, until a whole save passes without it.
    while len(handled) == step:
        faulthandler.dump_traceback_later(60, exit=True)
        step += 1
        lines = step
        sys.settrace(trace)
        save()
        sys.settrace(None)
    assert all(handled) and signal.getsignal(signal.SIGUSR1) is handler
    print(len(handled))
"""


@pytest.mark.parametrize("save", ["with_run", "without_run"])
@pytest.mark.system
def test_a_signal_handler_may_save_wherever_the_signal_lands(tmp_path, save):
    assert int(processes.run(HANDLER, tmp_path, save)) > 100


@pytest.mark.slow
def test_a_handler_that_c_code_has_installed_over_pythons_stays(tmp_path):
    code = """
        import faulthandler, signal, sys
        import jaxckpt

        signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
        faulthandler.register(signal.SIGUSR1, sys.stdout)
        jaxckpt.save_async(1, sys.argv[1]).result()
        signal.raise_signal(signal.SIGUSR1)
    """
    printed = processes.run(code, tmp_path)
    assert "most recent call first" in printed and "Python's" not in printed


FORKING = """
    import multiprocessing, os, sys, threading
    import numpy as np
    import jaxckpt

    def in_child(function):
        child = multiprocessing.get_context("fork").Process(target=function)
        child.start()
        child.join(20)
        print(function.__name__, child.exitcode, flush=True)
        child.kill()
"""


@pytest.mark.slow
def test_a_child_that_is_forked_during_a_save_works_or_raises_at_once(tmp_path):
    code = """
    from tests.run.states import slow_disk

    run = jaxckpt.Run(sys.argv[1] + "/run")
    with slow_disk() as release:
        run.save(0, 1)
        future = jaxckpt.save_async(1, sys.argv[1] + "/one")

        @in_child
        def asks():
            assert (run.path(0).name, run.steps, run.best, run.wait()) == ("0", [], None, None)

        @in_child
        def waits():
            assert "the parent's" in str(future.exception())

    future.result()
    assert run.steps == [0]

    @in_child
    def saves():
        with run:
            run.save(1, 1)

    @in_child
    def fails_unseen():
        jaxckpt.save_async(1, sys.argv[1] + "/one", overwrite=False)

    @in_child
    def fails_seen():
        assert jaxckpt.save_async(1, sys.argv[1] + "/one", overwrite=False).exception()

    assert run.steps == [0, 1]
    """
    printed = dict(map(str.split, processes.run(FORKING + code, tmp_path).splitlines()))
    assert printed == dict.fromkeys(["asks", "waits", "saves", "fails_seen"], "0") | {
        "fails_unseen": "1"
    }


@pytest.mark.slow
def test_a_child_that_is_forked_after_a_call_to_a_bucket_is_told_to_be_spawned(monkeypatch):
    code = """
    jaxckpt.save(1, "s3://bucket/a")

    @in_child
    def reads():
        try:
            jaxckpt.restore("s3://bucket/a")
        except jaxckpt.UnsupportedError as error:
            print("spawn" in str(error), flush=True)
    """
    with ScriptedServer() as server:
        use_variables(monkeypatch, servers.s3_variables(server.server_port))
        assert processes.run(FORKING + code).split() == ["True", "reads", "0"]


def test_the_failure_of_a_save_that_a_handler_starts_at_the_last_moment_is_not_lost(
    tmp_path, monkeypatch
):
    run, postponed = fill(tmp_path, [0]), threads.postponed

    def handle_and_postpone():
        monkeypatch.undo()
        run.save(1, state_of(1))
        return postponed()

    monkeypatch.setattr(threads, "postponed", handle_and_postpone)
    with full_disk(), pytest.raises(OSError, match="No space"):
        run.save(2, state_of(2))
