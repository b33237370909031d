"""`on_save`: tell the user of each durable step, on the thread that calls the run."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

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


class Announcer:
    """Calls `on_save` once for each save that succeeds."""

    def __init__(self, run: Store, on_save: Callable[[Saved], object] | None) -> None:
        if not (on_save is None or callable(on_save)):
            raise UnsupportedError(f"on_save must be a function, not {on_save!r:.80}.")
        self._run, self._on_save = run, on_save
        self._expected: deque[tuple[SaveFuture, float, float]] = deque()

    def expect(self, save: SaveFuture, started: float) -> None:
        """Take note of a save whose call began at a time of `time.monotonic`, and ends now."""
        if self._on_save is not None and this_process()[0] == 0:
            self._expected.append((save, started, time.monotonic() - started))

    def forget(self) -> None:
        """Announce none of the saves so far."""
        self._expected.clear()

    def announce(self) -> None:
        """Announce the saves that have ended. This waits for none."""
        while self._on_save is not None:
            try:  # Another thread, or a signal handler, may be here too.
                entry = self._expected[0]
                if not entry[0].join(0):
                    return
                self._expected.remove(entry)
            except (IndexError, ValueError):
                return
            save, started, blocked = entry
            if (outcome := save.result_if_succeeded()) is not None:
                self._on_save(self._saved(outcome, started, blocked))

    def _saved(self, outcome: Outcome, started: float, blocked: float) -> Saved:
        folder = self._run.child(str(outcome.step))
        deleted = tuple(outcome.pruned.deleted) if outcome.pruned else ()
        total = max(blocked, outcome.ended - started)
        where = folder.path or folder.location
        return Saved(outcome.step, where, outcome.nbytes, blocked, total, deleted)
