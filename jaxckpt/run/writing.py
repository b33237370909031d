"""The writing end of a run: one save at a time, in order, each followed by retention.

The thread that calls the run owns all of its state. The job in the background gets frozen inputs,
and returns a frozen `Outcome`, which the caller applies when it next waits.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt import signals
from jaxckpt.errors import warn
from jaxckpt.formats.format import Destination, Stamp
from jaxckpt.formats.native.format import FORMAT
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations import background
from jaxckpt.operations.restoring import RestoreOptions
from jaxckpt.operations.saving import start_save
from jaxckpt.progress import Advance
from jaxckpt.run import ordering, resuming
from jaxckpt.run.advice import Advice
from jaxckpt.run.announcing import Announcer
from jaxckpt.run.background_job import Outcome, StepJob
from jaxckpt.run.ledger import Ledger
from jaxckpt.run.metrics import as_floats, beside_metrics
from jaxckpt.run.ordering import Newest
from jaxckpt.run.retention import KeepRules
from jaxckpt.runfolder import damage_marks
from jaxckpt.sources.snapshot import SnapshotMemory
from jaxckpt.stores import Store


class Writer:
    """Changes a run's folder. On many hosts, all call each method that does I/O."""

    def __init__(
        self,
        run: Store,
        rules: KeepRules,
        incremental: bool,
        compress: bool,
        metadata: Any,
        announcer: Announcer,
    ) -> None:
        self._run, self._rules, self._metadata = run, rules, metadata
        self._incremental, self._compress = incremental, compress
        self._advice, self._announcer = Advice(rules), announcer
        self.leave_to_parent()

    def leave_to_parent(self) -> None:
        """Start with no save pending and nothing known, as a forked child must."""
        self._turn = threading.RLock()
        self._pending: background.SaveFuture | None = None
        self._newest: int | None = None
        """The newest sound step when the run last looked, or the one that it is saving."""
        self._ledger: Ledger | None = None
        self.memory = SnapshotMemory()
        self._announcer.forget()

    @contextlib.contextmanager
    def _owning(self) -> Iterator[None]:
        """Keep other threads and signal handlers out, with no save pending."""
        self.wait()
        with signals.postponed(), self._turn:
            self.wait()  # One of those may just have started a save.
            yield

    def has_failed(self) -> bool:
        """Tell, without waiting, whether the save in the background has failed."""
        return (pending := self._pending) is not None and pending.has_failed()

    def pause(self) -> None:
        """Wait for the save in the background, and leave any failure for `wait` to raise."""
        if (pending := self._pending) is not None:
            pending.join()

    def wait(self) -> None:
        """Wait for the save in the background, and raise its failure, once."""
        while (pending := self._pending) is not None:
            pending.join()
            with signals.postponed(), self._turn:
                if self._pending is pending:
                    self._apply(pending)
            self._announcer.announce()

    def _apply(self, ended: background.SaveFuture) -> None:
        newest, self._pending, self._newest, self._ledger = self._newest, None, None, None
        outcome: Outcome = ended.result()
        self._newest, self._ledger = newest, outcome.ledger
        warn(*self._advice.after_save(outcome))

    def say_last_words(self) -> None:
        """Warn of what only the end of a run shows."""
        warn(*self._advice.at_end())

    def resume(self, like: Any, options: RestoreOptions) -> tuple[Any, int]:
        """Return the newest sound state, and the step that follows it."""
        self._forget()
        try:
            state, newest = resuming.restore_newest(self._run, like, options)
        except BaseException as error:
            options.note_donation(error)
            raise
        with self._owning():
            self._newest = newest
        return state, newest + 1

    def change(self, verb: str, action: Callable[[Advance], list[str] | None]) -> None:
        """Let process 0 delete or rewrite steps, and warn of what that returns."""
        with self._owning(), Meeting(verb) as meeting:
            self._forget()
            warnings = meeting.on_first(lambda: action(lambda _: meeting.pulse()))
        warn(*warnings or ())

    def _forget(self) -> None:
        with self._owning():
            self._newest = self._ledger = None
        background.wait_for(self._run.location)

    def skip(self, step: int, metrics: Any) -> None:
        """Take note of a call that saves nothing. One that is out of order is refused even so."""
        self._advice.note_skipped(metrics)
        self._announcer.announce()
        if self._newest is None or step < self._newest:
            with self._owning():
                self._look(step, saving=False)

    def start(self, step: int, state: Any, metrics: Any, more: Any) -> None:
        """Copy the state, and start to store it with `more` metadata."""
        started = time.monotonic()
        self.wait()
        numbers, more = as_floats(metrics), beside_metrics(more)
        with self._owning():
            newest = self._look(step, saving=True)
            # Saving a step again must cost it neither its rank nor its reports.
            numbers = {**newest.metrics, **numbers}
            stamp = Stamp(float(time.time()), newest.first_save)
            builds_on = self._incremental and newest.step != resuming.NO_STEP
            destination = Destination(
                self._run.child(str(step)),
                base=self._run.child(str(newest.step)) if builds_on else None,
                compress=self._compress,
                beside_others=not newest.folder_is_orbaxs,
                base_required=False,
                stamp=stamp,
            )
            job = StepJob(
                self._run, self._rules, self._metadata, self._ledger, step, numbers, stamp
            )
            metadata = {"step": step, "metrics": numbers, **more}
            self._pending = start_save(
                state, metadata, FORMAT, destination, job=job, memory=self.memory
            )
            self._announcer.expect(self._pending, started)
            self._newest = step
            self._advice.note_saving()

    def _look(self, step: int, *, saving: bool) -> Newest:
        """Refuse a step that lies below a sound one, or that another job has saved meanwhile."""
        background.wait_for(self._run.location)
        with Meeting("order") as meeting:
            newest = Newest(*meeting.on_first(lambda: self._find_newest(step, meeting)))
        for name, save, piece in newest.damage:
            damage_marks.note_damage(self._run.child(name), save, piece)
        is_anothers = saving and self._newest is not None and self._newest < newest.step == step
        if step < newest.step or is_anothers:
            raise ordering.refusal(self._run, step, newest)
        if self._newest is None or newest.step < self._newest:
            self._ledger = None  # It may hold steps that have gone, or that lie after this one.
        self._newest = newest.step
        return newest

    def _find_newest(self, step: int, meeting: Meeting) -> Newest:
        """While nothing new shows in the folder, one look at it serves the whole save."""
        known, ledger = self._newest, self._ledger
        if ledger and known is not None and known < step:
            current = ledger.if_current(self._run, step)
            if current is not None:
                self._ledger = current
                return Newest(known)
        return ordering.find_newest(self._run, step, lambda _: meeting.pulse())
