"""Watch a run from another process, and hold each step for as long as it is being evaluated."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator, Iterator

from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.formats.shared import step_names
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.log import LOGGER
from jaxckpt.run import preemption
from jaxckpt.run.preemption import Notice
from jaxckpt.runfolder.steps import Kind, RunFolder, Step, opened
from jaxckpt.stores import Store, names

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PATIENCE = 20
"""A pause is this many times as long as the store took to answer."""
_END, _PREEMPTED = -1, -2
_Content = tuple[str, float | None]


def follow(
    run: Store, timeout: float | None, notice: Notice, held: dict[int, str]
) -> Iterator[int]:
    """Yield each step once, until none has come for `timeout` seconds. Process 0 chooses.

    While a step is out, `held` has its first save.
    """
    steps = _leased_steps(run, math.inf if timeout is None else timeout, held)

    def choose(preempted: list[bool]) -> int | None:
        return _PREEMPTED if any(preempted) else next(steps, _END)

    with contextlib.closing(steps):
        while True:
            # One that never waits may be inside a training loop, whose step is still to be saved.
            stops = preemption.has_come() and (timeout != 0 or notice.is_the_only_one())
            with Meeting("follow") as meeting:
                step = meeting.decide(stops, choose)
            if step == _PREEMPTED:
                preemption.exit_now()
            if step == _END:
                return
            if step is not None:
                yield step


def _leased_steps(run: Store, timeout: float, held: dict[int, str]) -> Generator[int | None]:
    """Yield each new step while it is leased, and None for each look that finds nothing."""
    seen: dict[int, _Content] = {}
    report = functools.cache(LOGGER.warning)
    deadline = time.monotonic() + timeout
    while True:
        started = time.monotonic()
        fresh = _unseen(run, seen, report)
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PATIENCE * (time.monotonic() - started)))
        for one in fresh:
            seen[one.number], held[one.number] = _content(one), one.first_save
            try:
                with _lease(run, one, superseded=one is not fresh[-1]) as is_there:
                    if is_there:
                        yield one.number
            finally:
                held.pop(one.number, None)
            deadline = time.monotonic() + timeout
        if not fresh:
            if (left := deadline - time.monotonic()) <= 0:
                return
            preemption.sleep(min(pause, left))
            yield None


def _content(step: Step) -> _Content:
    """Return what changes when a step is saved again, and not when it is trimmed."""
    return step.first_save, step.time


def _unseen(run: Store, seen: dict[int, _Content], report: Callable[[str], None]) -> list[Step]:
    """Return the steps after the newest one seen. After a rewind, a number can be new again."""
    folder, fresh = RunFolder(run), list[Step]()
    latest = next(reversed(seen), None)
    for one in map(opened, folder.newest_first()):
        if one.kind is Kind.OWN:
            if seen.get(one.number) == _content(one):
                break
            fresh.append(one)
        elif one.kind is Kind.UNREACHABLE and one.error and not fresh:
            raise one.error
        elif one.kind not in (Kind.UNFINISHED, Kind.NONE):
            report(f"jaxckpt: follow passes over an entry of {run}. {one}")
    for step in [
        n for n in seen if str(n) not in folder.entries or (fresh and n >= fresh[-1].number)
    ]:
        del seen[step]
    if fresh and fresh[-1].number == latest:  # The same step, saved a second time.
        again = fresh.pop()
        seen[again.number] = _content(again)
    return fresh[::-1]


@contextlib.contextmanager
def _lease(run: Store, one: Step, superseded: bool) -> Iterator[bool]:
    """Ask the run not to delete a step, and yield whether it is still there."""
    folder = one.folder
    with names.new_save() as holder:
        name, started = names.lease_file(holder), time.monotonic()
        try:
            # Whoever may only read goes without.
            with contextlib.suppress(OSError):
                folder.touch(name)
            # The run may have looked for leases just before, and be about to delete the step.
            named = filter(None, map(step_names.parse, run.names()))
            if superseded or any(other.number > one.number for other in named):
                time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + 3 * (time.monotonic() - started)))
            yield manifest.save_in(folder) is not None
        finally:
            with contextlib.suppress(OSError):
                folder.delete([name])
                folder.remove_if_empty()


def is_leased(folder: Store) -> bool:
    """Tell whether a follower holds a step. A lease ends with its process, or after a day."""
    return any(
        names.is_lease(name)
        and not names.has_ended(holder)
        and time.time() - entry.modified < ABANDONED_AFTER
        for name, entry in folder.list().items()
        if (holder := names.save_of(name))
    )
