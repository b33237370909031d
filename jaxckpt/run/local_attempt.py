"""One attempt of a run with a local tier: how it begins, names and copies its saves, and ends."""

import contextlib
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError, MismatchError
from jaxckpt.hosts.exchange import RoundBuffer
from jaxckpt.localtier import copies
from jaxckpt.localtier.copies import Copy
from jaxckpt.localtier.folder import KeptSteps, RunFolder, Site, StepName, run_key, site_of
from jaxckpt.native.plan import SavePlan, SecondCopies, plan_second_copies, tilings
from jaxckpt.run.local_resuming import LocalStart
from jaxckpt.run.standing import SaveConditions, Standing, new_attempt
from jaxckpt.runfolder.attempts import OPEN_ENDED, Attempt, Line, read_line, write_line
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.live import JoinedMemory, LiveSource, Snapshot
from jaxckpt.stores import Store
from jaxckpt.stores.local import LocalStore

_MOST_ATTEMPTS = 16
"""The line forgets older attempts, whose steps no folder has had for a long time."""
_NO_PIECES = np.zeros(0, np.int64)


class LocalAttempt:
    """Making one begins an attempt: process 0 stores the run's line. All hosts make one at once.

    Args:
        conditions: What process 0 has just seen of the durable folder.
        start: The local step that the job has resumed from, if it has.

    Attributes:
        start: That step, unless the run has been rewound since.
        number: That of the attempt's newest local save.
    """

    def __init__(
        self,
        local: LocalStore,
        run: Store,
        standing: Standing,
        conditions: SaveConditions | None,
        start: LocalStart | None,
        wanted_copies: int,
    ) -> None:
        meeting = context.meeting()
        wanted_by_all = meeting.gather(wanted_copies)
        stored = None
        if wanted_by_all is not None:
            if len(set(wanted_by_all)) > 1:
                raise MismatchError("Every process must give its Run the same local_copies.")
            assert conditions is not None
            stored = _store_line(run, standing, conditions, start)
        self.name, key, is_continued = meeting.broadcast(stored)
        self.key: str = key
        self.start = start if is_continued else None
        self.number = 0
        self.folder = RunFolder(local, key)
        found: list[StepName] = []
        with contextlib.suppress(OSError):  # The first save meets that again, and warns of it.
            self.folder.prepare()
            found = self.folder.step_names()
        self.kept = KeptSteps(self.folder, found, None if self.start is None else self.start.name)

        self._hosts: np.ndarray | None = None
        """The host of each process, if pieces are to lie on two."""
        self._partner = meeting.index
        self._buffer = RoundBuffer()
        if wanted_copies > 1 and meeting.count > 1:
            hosts = np.array(meeting.decide(site_of(local, meeting.index), _hosts))
            if hosts.any():
                self._hosts = hosts
                self._partner = copies.partners(hosts)[meeting.index]
            else:
                context.warn_at_end(
                    f"All processes share {local} on one machine, so there is no second host for "
                    "local_copies=2, and each piece is stored once."
                )

    def next_name(self, step: int) -> StepName:
        """Count one more local save, and return its name."""
        self.number += 1
        return StepName(step, self.name, self.number)

    def second_copies(self, live: Source) -> SecondCopies:
        """Return what this process does for the second copy of a state, which may be nothing."""
        if self._hosts is None:
            return SecondCopies(_NO_PIECES, _NO_PIECES)
        meeting = context.meeting()
        holders = tilings(live, meeting.index, meeting.count)
        return plan_second_copies(live.outline.arrays, holders, meeting.index, self._hosts)

    def copy(
        self, live: LiveSource, plan: SavePlan, seconds: SecondCopies, memory: JoinedMemory
    ) -> tuple[Snapshot, list[Copy]]:
        """Return this process's copy of the state, and what it has received of the others'."""
        table = plan.table
        unsent = plan.pieces[~np.isin(plan.pieces, seconds.to_send)]
        staying = table.requests(np.concatenate([unsent, seconds.replicas]))
        snapshot = Snapshot(live, staying, memory, first=table.requests(seconds.to_send))
        if self._hosts is None:
            return snapshot, []
        return snapshot, copies.swap_copies(
            plan, seconds.to_send, snapshot, memory.whole, self._partner, self._buffer
        )

    def end(self, standing: Standing) -> None:
        """Remove the run's local steps, now that the newest is durable."""
        if standing.position is not None:
            # If this fails, the next resume only looks for local steps in vain.
            with contextlib.suppress(OSError, CheckpointError):
                _close_line(standing.position.state.journal.read_again(), self.name)
        standing.identity = None
        self.kept.remove_all()


def _store_line(
    run: Store, standing: Standing, conditions: SaveConditions, start: LocalStart | None
) -> list[Any]:
    """Return the attempt's name, the run's key, and whether `start` is still on the line."""
    old = conditions.line or Line(new_attempt())
    is_continued = start is not None and old.rank(start.name.attempt, start.name.number) is not None
    earlier = start.attempts[1 - _MOST_ATTEMPTS :] if start is not None and is_continued else ()
    journal = conditions.position.state.journal
    name = new_attempt()
    # A write that fails may still arrive, and must not pass for another job's.
    standing.writer = None
    attempt = Attempt(name, 0, OPEN_ENDED, journal.next_turn)
    write_line(journal, Line(old.run, name, (*earlier, attempt)))
    standing.writer = name
    standing.identity = old.run
    return [name, run_key(old.run, run.location), is_continued]


def _close_line(journal: Journal, attempt: str) -> None:
    line = read_line(journal)
    if line is not None and line.writer == attempt:
        write_line(journal, Line(line.run, attempt))


def _hosts(sites: list[list[str]]) -> list[int]:
    return copies.hosts_of([Site(*site) for site in sites]).tolist()


def out_of_order(local: LocalStore, step: int, newest: int) -> MismatchError:
    """Return the error for a step that a local one is in the way of."""
    return MismatchError(
        f"Step {step} cannot be saved, because {local} already has step {newest} of this run. To "
        "go on from that, call run.resume(state). To lose the local steps, call run.rewind with "
        "the last durable step to keep, or with -1."
    )
