"""Jobs on short-lived threads, and Ctrl-C at every point of them."""

import gc
import itertools
import signal
import sys
import threading
import time

from jaxckpt.runtime.threads import Spare, run_all


def test_nested_calls_share_their_spare_threads_and_give_them_back():
    spare, seen = Spare(3), set()

    def inner(_):
        seen.add(sum(thread.name == "jaxckpt-io" for thread in threading.enumerate()))
        threading.Event().wait(0.002)

    run_all(lambda _: run_all(inner, range(20), 20, spare), range(2), 1)
    assert max(seen) == 3
    assert [spare.take() for _ in range(4)] == [True, True, True, False]


def test_the_caller_does_all_jobs_where_no_thread_may_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run_all(abs, [-1, -2, -3], 3) == [1, 2, 3]


def interrupted_at(point, call):
    """Press Ctrl-C at one of the points at which Python looks for signals, if there are so many."""
    points, pressed = itertools.count(), []

    def profile(frame, event, _):
        # Python itself drops what is raised in the callback of a weak reference.
        is_callback = frame.f_code.co_filename.endswith("_weakrefset.py")
        if event in ("call", "c_return") and not is_callback and next(points) == point:
            pressed.append(point)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert not pressed, f"The Ctrl-C at point {point} was lost."
    return False


def test_ctrl_c_at_any_point_is_raised_and_leaves_no_job_running():
    running, before = set(), signal.signal(signal.SIGINT, signal.default_int_handler)

    def job(number):
        if threading.current_thread() is not threading.main_thread():
            running.add(number)
            time.sleep(0.002)
            running.remove(number)
        else:
            time.sleep(0.0005)

    gc.disable()  # It could run the finalizers of other tests, where a Ctrl-C is dropped too.
    try:
        for point in itertools.count():
            if not interrupted_at(point, lambda: run_all(job, range(3), 2)):
                break
            assert not running
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, before)
    assert point > 20
