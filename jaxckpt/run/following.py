"""Watch a run from another process, and hold each step for as long as it is being evaluated."""

import atexit
import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping

from jaxckpt.hosts.meeting import meet
from jaxckpt.run.schedule import SigtermWatcher, exit_now, is_preempted, sleep_unless_preempted
from jaxckpt.runfolder.state import Reach, RunState, open_run
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.runtime import context
from jaxckpt.runtime.context import LOGGER
from jaxckpt.stores import Store, names

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_PAUSE_RATIO = 20
"""A pause is this many times as long as the store took to answer."""
_LONGEST_DELETION = 30.0
"""The seconds after which a deletion that has not begun is taken for that of a dead process."""
_END = -1
_PREEMPTED = -2
"""What process 0 tells the others in place of a step: to stop following, or to exit."""

_followers: weakref.WeakSet[Generator[int | None]] = weakref.WeakSet()


def follow(
    run: Store, timeout: float | None, sigterm: SigtermWatcher, held: dict[int, str], latest: bool
) -> Iterator[int]:
    """Yield each step once, until none has come for `timeout` seconds. Process 0 chooses.

    Args:
        held: While the caller has a step, this gets its first save, to which reports are tied.
        latest: Pass over every step but the newest.
    """
    steps = _held_steps(run, math.inf if timeout is None else timeout, held, latest)
    _followers.add(steps)
    try:
        while True:
            # With a timeout of 0 and another run open, this may be inside a training loop. That
            # run must store its step before the process exits.
            must_exit = is_preempted() and (timeout != 0 or sigterm.is_the_only_one())
            step = None
            with context.Call(meet("follow")):
                meeting = context.meeting()
                votes = meeting.gather(must_exit)
                if votes is not None:
                    step = _PREEMPTED if any(votes) else next(steps, _END)
                step = meeting.broadcast(step)
            if step == _PREEMPTED:
                exit_now()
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
        # A generator that another thread is running cannot be closed. It has no step out.
        with contextlib.suppress(ValueError):
            steps.close()


def _held_steps(
    run: Store, timeout: float, held: dict[int, str], latest: bool
) -> Generator[int | None]:
    """Yield each new step while it is held, and None for each look that finds nothing."""
    state = RunState.of(run)
    seen: dict[int, str] = {}  # The first save of each step that has had its turn.
    log_once = functools.cache(LOGGER.warning)
    deadline = time.monotonic() + timeout
    while True:
        started = time.monotonic()
        state, fresh = _unseen(state, seen, log_once, latest)
        pause = min(
            _LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_RATIO * (time.monotonic() - started))
        )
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
            left = deadline - time.monotonic()
            if left <= 0:
                return
            sleep_unless_preempted(min(pause, left))
            yield None


def _unseen(
    state: RunState, seen: Mapping[int, str], log_once: Callable[[str], None], latest: bool
) -> tuple[RunState, list[Step]]:
    """Return the steps after the newest one seen. A number is new again with other weights.

    With `latest`, only the newest step counts, and no older one is opened.
    """

    def is_seen(step: Step) -> bool:
        return step.kind is Kind.OWN and seen.get(step.number) == step.first_save

    def is_far_enough(step: Step) -> bool:
        return step.kind is Kind.OWN if latest else is_seen(step)

    newest = [step.name for step in state.entries()][-1:]
    state = open_run(state.without(state.steps.keys() - set(newest)), until=is_far_enough)
    state.newest()  # This raises if the newest step cannot be looked at.
    own = []
    for step in state.entries():
        if step.kind is Kind.OWN:
            own.append(step)
        elif step.kind is not Kind.UNFINISHED:
            log_once(f"jaxckpt: follow passes over an entry of {state.store}. {step}")
    if latest:
        own = own[-1:]
    return state, [step for step in own if not is_seen(step)]


@contextlib.contextmanager
def _hold(step: Step) -> Iterator[None]:
    """Ask the run not to delete a step during a block, by a file in the step's folder."""
    folder = step.folder
    process = os.getpid()
    with names.new_save() as holder:
        name = names.lease_file(holder)
        try:
            # A follower that may only read the folder goes on without a hold.
            with contextlib.suppress(OSError):
                folder.touch(name)
            yield
        finally:
            if os.getpid() == process:  # A forked child leaves the hold to its parent.
                with contextlib.suppress(OSError):
                    folder.delete([name])
                    folder.remove_if_empty()


def _if_it_stays(state: RunState, step: Step) -> tuple[RunState, Step | None]:
    """Return a step that has just been held, or None if it is deleted all the same.

    A deletion that was recorded before the hold was made may not have seen it, and is waited for.
    """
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
