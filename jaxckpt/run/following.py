"""Watch a run from another process, and hold each step for as long as it is being evaluated."""

import atexit
import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping

from jaxckpt import context
from jaxckpt.hosts.meeting import meet
from jaxckpt.log import LOGGER
from jaxckpt.run import preemption
from jaxckpt.run.opening import open_run
from jaxckpt.run.preemption import Notice
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store, names

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PATIENCE = 20
"""A pause is this many times as long as the store took to answer."""
_LONGEST_DELETION = 30.0
"""The seconds after which a deletion that has not begun is taken for that of a dead process."""
_END, _PREEMPTED = -1, -2

_followers: weakref.WeakSet[Generator[int | None]] = weakref.WeakSet()


def follow(
    run: Store, timeout: float | None, notice: Notice, held: dict[int, str]
) -> Iterator[int]:
    """Yield each step once, until none has come for `timeout` seconds. Process 0 chooses.

    While a step is out, `held` has its first save.
    """
    steps = _held_steps(run, math.inf if timeout is None else timeout, held)
    _followers.add(steps)

    def choose(preempted: list[bool]) -> int | None:
        return _PREEMPTED if any(preempted) else next(steps, _END)

    try:
        while True:
            # One that never waits may be inside a training loop, whose step is still to be saved.
            stops = preemption.has_come() and (timeout != 0 or notice.is_the_only_one())
            with context.Call(meet("follow")):
                step = context.meeting().decide(stops, choose)
            if step == _PREEMPTED:
                preemption.exit_now()
            if step == _END:
                return
            if step is not None:
                yield step
    finally:
        steps.close()


@atexit.register
def _let_go_at_exit() -> None:
    """End each hold while that can be done. The interpreter's own clean-up comes too late."""
    for steps in list(_followers):
        with contextlib.suppress(ValueError):  # Another thread is in it, and so it holds nothing.
            steps.close()


def _held_steps(run: Store, timeout: float, held: dict[int, str]) -> Generator[int | None]:
    """Yield each new step while it is held, and None for each look that finds nothing."""
    state, seen = RunState.of(run), dict[int, str]()
    report = functools.cache(LOGGER.warning)
    deadline = time.monotonic() + timeout
    while True:
        started = time.monotonic()
        state, fresh = _unseen(state, seen, report)
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PATIENCE * (time.monotonic() - started)))
        for listed in fresh:
            with _hold(listed):
                state, step = _if_it_stays(state, listed)
                seen[listed.number] = (step or listed).first_save
                if step is not None:
                    held[step.number] = step.first_save
                    try:
                        yield step.number
                    finally:
                        held.pop(step.number, None)
            deadline = time.monotonic() + timeout
        if not fresh:
            if (left := deadline - time.monotonic()) <= 0:
                return
            preemption.sleep(min(pause, left))
            yield None


def _unseen(
    state: RunState, seen: Mapping[int, str], report: Callable[[str], None]
) -> tuple[RunState, list[Step]]:
    """Return the steps after the newest one seen. A number is new again with other weights."""

    def is_seen(step: Step) -> bool:
        return step.kind is Kind.OWN and seen.get(step.number) == step.first_save

    newest = [step.name for step in state.entries()][-1:]
    state = open_run(state.without(state.steps.keys() - set(newest)), until=is_seen)
    state.newest()  # It raises if that cannot be looked at.
    fresh = []
    for step in state.entries():
        if step.kind is Kind.OWN and not is_seen(step):
            fresh.append(step)
        elif step.kind not in (Kind.OWN, Kind.UNFINISHED):
            report(f"jaxckpt: follow passes over an entry of {state.store}. {step}")
    return state, fresh


@contextlib.contextmanager
def _hold(step: Step) -> Iterator[None]:
    """Ask the run not to delete a step."""
    folder, process = step.folder, os.getpid()
    with names.new_save() as holder:
        name = names.lease_file(holder)
        try:
            # Whoever may only read goes without.
            with contextlib.suppress(OSError):
                folder.touch(name)
            yield
        finally:
            if os.getpid() == process:  # A forked child leaves the hold to its parent.
                with contextlib.suppress(OSError):
                    folder.delete([name])
                    folder.remove_if_empty()


def _if_it_stays(state: RunState, step: Step) -> tuple[RunState, Step | None]:
    """Look at a step that has just been held. A deletion on record may not have seen the hold."""
    deadline = time.monotonic() + _LONGEST_DELETION
    while True:
        state = state.refresh(Reach.JOURNAL)
        deleter = state.journal.deleter_of(step.number)
        now = state.look_into([step.name]).steps.get(step.name)
        if now is None or now.kind is not Kind.OWN:
            return state, None
        if deleter is None or not deleter.is_alive or time.monotonic() > deadline:
            return state, now
        time.sleep(_SHORTEST_PAUSE)
