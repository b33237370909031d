"""`on_save`: tell the user of each durable step, on the thread that calls the run."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.meeting import this_process
from jaxckpt.operations.background import SaveFuture
from jaxckpt.run.step_save import Outcome
from jaxckpt.stores import Store


@dataclass(frozen=True)
class Saved:
    """A step that has become durable, as a run's `on_save` gets it.

    Attributes:
        step: Its number.
        path: Its folder or URL.
        nbytes: The size of its arrays.
        blocked_seconds: How long its `run.save` took, with any wait for the save before it.
        total_seconds: The time from that call until it was durable, and older steps had gone.
        deleted: The steps that went after it.
    """

    step: int
    path: Path | str
    nbytes: int
    blocked_seconds: float
    total_seconds: float
    deleted: tuple[int, ...]


class _AwaitedSave(NamedTuple):
    """A save of which `on_save` has not heard yet. `started` is by `time.monotonic`."""

    future: SaveFuture
    started: float
    blocked_seconds: float


class SaveCallback:
    """Calls the user's `on_save` once for each save that succeeds, on the run's calling thread."""

    def __init__(self, run: Store, on_save: Callable[[Saved], object] | None) -> None:
        if not (on_save is None or callable(on_save)):
            raise UnsupportedError(f"on_save must be a function, not {on_save!r:.80}.")
        self._run = run
        self._function = on_save
        self._awaited: deque[_AwaitedSave] = deque()

    def expect(self, future: SaveFuture, started: float) -> None:
        """Take note of a save whose call began at a time of `time.monotonic`, and returns now."""
        if self._function is not None and this_process()[0] == 0:
            self._awaited.append(_AwaitedSave(future, started, time.monotonic() - started))

    def forget(self) -> None:
        """Make no call for any of the saves so far."""
        self._awaited.clear()

    def call_for_ended_saves(self) -> None:
        """Call `on_save` for the saves that have ended. This waits for none."""
        while self._function is not None:
            # Another thread, or a signal handler, may run this too. Only the one whose `remove`
            # succeeds makes the call.
            try:
                save = self._awaited[0]
                if not save.future.join(0):
                    return
                self._awaited.remove(save)
            except (IndexError, ValueError):
                return
            outcome = save.future.result_if_succeeded()
            if outcome is not None:
                self._function(self._as_saved(save, outcome))

    def _as_saved(self, save: _AwaitedSave, outcome: Outcome) -> Saved:
        folder = self._run.child(str(outcome.step))
        return Saved(
            step=outcome.step,
            path=folder.path or folder.location,
            nbytes=outcome.nbytes,
            blocked_seconds=save.blocked_seconds,
            total_seconds=max(save.blocked_seconds, outcome.ended - save.started),
            deleted=tuple(outcome.pruned.deleted) if outcome.pruned else (),
        )
