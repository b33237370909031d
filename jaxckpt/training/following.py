"""Watch a run from another process, and hold each step for as long as it is being evaluated."""

import contextlib
import math
import time
from collections.abc import Generator, Iterator

from jaxckpt.devices.hosts import Meeting
from jaxckpt.formats.native import names
from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.formats.native.steps import step_folders
from jaxckpt.stores import Store
from jaxckpt.training.history import SavedStep, read_step, save_in

_LEASE = "lease"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PATIENCE = 20
"""A pause is this many times as long as the store took to answer."""


def follow(run: Store, timeout: float | None) -> Iterator[int]:
    """Yield each step once, until none has come for `timeout` seconds. Process 0 chooses."""
    steps = _leased_steps(run, math.inf if timeout is None else timeout)
    with contextlib.closing(steps):
        while True:
            with Meeting("follow") as meeting:
                step = meeting.on_first(lambda: next(steps, -1))
            if step == -1:
                return
            if step is not None:
                yield step


def _leased_steps(run: Store, timeout: float) -> Generator[int | None]:
    """Yield each new step while it is leased, and None for each look that finds nothing."""
    seen: dict[int, str] = {}
    deadline = time.monotonic() + timeout
    while True:
        started = time.monotonic()
        fresh = _unseen(run, seen)
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PATIENCE * (time.monotonic() - started)))
        for one in fresh:
            seen[one.step] = one.save
            with _lease(run, one, superseded=one is not fresh[-1]) as held:
                if held:
                    yield one.step
            deadline = time.monotonic() + timeout
        if not fresh:
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(pause, left))
            yield None


def _unseen(run: Store, seen: dict[int, str]) -> list[SavedStep]:
    """Return the steps after the newest one seen. After a rewind, a number can be new again."""
    folders, fresh = step_folders(run), []
    latest = next(reversed(seen), None)
    for step in reversed(folders):
        if (one := read_step(run, step)) is None:
            continue
        if seen.get(step) == one.save:
            break
        fresh.append(one)
    for step in [n for n in seen if n not in folders or (fresh and n >= fresh[-1].step)]:
        del seen[step]
    if fresh and fresh[-1].step == latest:  # The same step, saved a second time.
        again = fresh.pop()
        seen[again.step] = again.save
    return fresh[::-1]


@contextlib.contextmanager
def _lease(run: Store, one: SavedStep, superseded: bool) -> Iterator[bool]:
    """Ask the run not to delete a step, and yield whether it is still there."""
    folder = run.child(str(one.step))
    with names.new_save() as holder:
        name, started = names.scratch_file(holder, _LEASE), time.monotonic()
        try:
            # Whoever may only read goes without.
            with contextlib.suppress(OSError), contextlib.closing(folder.create(name, 0)) as file:
                file.finish()
            # The run may have looked for leases just before, and be about to delete the step.
            if superseded or max(step_folders(run), default=0) > one.step:
                time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + 3 * (time.monotonic() - started)))
            yield save_in(folder) is not None
        finally:
            with contextlib.suppress(OSError):
                folder.delete([name])
                folder.remove_if_empty()


def is_leased(folder: Store) -> bool:
    """Tell whether a follower holds a step. A lease ends with its process, or after a day."""
    return any(
        name == names.scratch_file(holder, _LEASE)
        and not names.has_ended(holder)
        and time.time() - entry.modified < ABANDONED_AFTER
        for name, entry in folder.list().items()
        if (holder := names.save_of(name))
    )
