"""The writing end of a run: one save at a time, in order.

The save in the background gets frozen inputs and the job's `Standing`, and returns a frozen
outcome, which the caller takes over when it next waits. Only then are warnings issued and `on_save`
called, so that neither happens on the background thread.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from jaxckpt.api.restore import RestoreOptions
from jaxckpt.errors import MismatchError, warn
from jaxckpt.hosts.meeting import meet
from jaxckpt.native.plan import plan_save
from jaxckpt.run import editing, reporting, resuming
from jaxckpt.run.arguments import as_floats, as_step_metadata
from jaxckpt.run.feedback import RuleWarnings, SaveCallback, Saved
from jaxckpt.run.resuming import Resumed
from jaxckpt.run.standing import (
    NO_STEP,
    CheckedOrder,
    Standing,
    agree_on_order,
    rival_message,
)
from jaxckpt.run.step_save import Outcome, Refusal, SaveOptions, SaveRequest, StepSave
from jaxckpt.runfolder.state import RunState
from jaxckpt.runtime import context, threads
from jaxckpt.runtime.save_queue import QUEUE, SaveFuture, queue_for, wait_for_saves
from jaxckpt.sources.live import Snapshot, SnapshotMemory, state_to_save


class Saver:
    """Changes a run's folder. On many hosts, all call each method that does I/O.

    `TieredSaver` is the subclass for a run that has a local tier too.
    """

    def __init__(self, options: SaveOptions, on_save: Callable[[Saved], object] | None) -> None:
        self._options = options
        self._run = options.run
        self._queue = queue_for(options.run.location)
        self._on_save = SaveCallback(options.run, on_save)
        self._rule_warnings = RuleWarnings(options.rules)
        self._standing = Standing()
        self._early_reports: dict[int, dict[str, float]] = {}
        """What this run has reported for steps that were not there, by step."""
        self.reset()

    def reset(self) -> None:
        """Start with no save pending and nothing known, as a forked child must."""
        self._lock = threading.RLock()
        self._pending: SaveFuture | None = None
        self._standing = Standing(own_saves=self._standing.own_saves)
        self._newest: int | None = None
        """The newest sound step when the run last looked, or the one that it is saving."""
        self._newest_before: int | None = None
        """What that was before the pending save."""
        self._has_begun = False
        """Whether the job has ever started a save."""
        self._taken: Set[int] = frozenset()
        """The later steps whose folders were seen to be another's."""
        self._is_owed = False
        """Whether a step has been refused in the background, and none saved in its place."""
        self._rival: str | None = None
        """If another job has saved to the run, the error that every save raises until a resume."""
        self.memory = SnapshotMemory()
        self._on_save.forget()

    # --- Waiting, and taking over outcomes ---

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Keep other threads and signal handlers out, with no save pending."""
        self.wait()
        with threads.postponed(), self._lock:
            self.wait()  # Another thread or a handler may have started a save since the first wait.
            yield

    def has_news(self) -> bool:
        """Tell, without waiting, whether a save has ended so that the next call must `wait`."""
        pending = self._pending  # It is read once, since another thread may clear it.
        has_failed = pending is not None and pending.has_failed()
        return has_failed or self._standing.has_news or self._is_owed

    def has_failed(self) -> bool:
        """Tell whether a save has failed, and leave its error for `wait` to raise."""
        pending = self._pending
        return pending is not None and pending.has_failed()

    def take_owed(self) -> bool:
        """Tell, once, whether a step was refused so that the next call is due in its place."""
        is_owed = self._is_owed
        self._is_owed = False
        return is_owed

    def is_saving(self) -> bool:
        """Tell whether a durable save is under way."""
        pending = self._pending
        return pending is not None and not pending.has_ended

    def is_saving_locally(self) -> bool:
        """Tell whether a local save is under way."""
        return False

    def pause(self) -> None:
        """Wait for the saves in the background, and leave any failure for `wait` to raise."""
        pending = self._pending
        if pending is not None:
            pending.join()

    def wait(self) -> None:
        """Wait for the saves in the background, and raise their failure, once."""
        while (pending := self._pending) is not None:
            pending.join()
            with threads.postponed(), self._lock:
                if self._pending is pending:
                    self._apply(pending)
            self._on_save.call_for_ended_saves()

    def prepare_to_stop(self) -> None:
        """Do the waiting that must come before the last save, after SIGTERM."""
        self.wait()

    def finish(self) -> None:
        """Do what `wait` does, for a block that has ended normally."""
        self.wait()

    def _apply(self, ended: SaveFuture) -> None:
        """Take over the outcome of a save that has ended, or raise its failure."""
        self._pending = None
        self._note_rival()
        if ended.exception() is not None or isinstance(ended.result(), Refusal):
            self._newest = self._newest_before
        with self._noting_rival():
            outcome = ended.result()
        self._take_over(outcome)

    def _take_over(self, outcome: Outcome | Refusal) -> None:
        if isinstance(outcome, Refusal):
            self._is_owed = True
            warn(outcome.warning)
            return
        self._early_reports = {
            step: metrics for step, metrics in self._early_reports.items() if step > outcome.step
        }
        warnings = list(outcome.warnings)
        if outcome.pruned is not None:
            warnings += self._rule_warnings.after_pruning(outcome.step, outcome.pruned)
        if warnings:
            warn(*warnings)

    def _note_rival(self) -> None:
        """With no save pending, take over what the last ones have left in the job's standing."""
        self._standing.has_news = False
        if self._standing.rival is not None:
            self._rival = rival_message(self._run, self._standing.rival)

    @contextlib.contextmanager
    def _noting_rival(self) -> Iterator[None]:
        try:
            yield
        except MismatchError as error:
            if error._is_rival:
                self._rival = str(error)
            raise

    def warn_at_end(self) -> None:
        """Warn of what only the end of a run shows."""
        warn(*self._rule_warnings.at_end())

    # --- Reporting, resuming and editing ---

    def report(
        self, state: RunState, step: int, metrics: Mapping[str, float], evaluated: str | None
    ) -> RunState:
        """Store a report, and return `state` with the journal that has it.

        A report for a step that is not there is also kept in memory, in case this run saves it.

        Args:
            evaluated: The first save of the weights that were measured, if that is known.
        """
        self._pause_for_report(step)
        with threads.postponed(), self._lock:
            self._pause_for_report(step)  # Another thread may just have started a save.
            wait_for_saves(self._run.child(str(step)).location)
            # An evaluator reports on ever more steps, which must not pile up in its state.
            without_steps = dataclasses.replace(state, steps={})
            reported, has_weights = reporting.store_report(
                without_steps, step, metrics, evaluated, is_trainer=self._newest is not None
            )
            if not has_weights:
                self._early_reports[step] = {**self._early_reports.get(step, {}), **metrics}
        return dataclasses.replace(state, journal=reported.journal, settings=reported.settings)

    def _pause_for_report(self, step: int) -> None:
        self.pause()

    def resume(self, like: Any, options: RestoreOptions) -> tuple[Any, int]:
        """Return the newest sound state, and the step that follows it."""
        self.wait()
        wait_for_saves(self._run.location)
        try:
            state, resumed = self._restore_newest(like, options)
        except BaseException as error:
            options.note_donation(error)
            raise
        with self._exclusively():
            self._go_on_from(resumed, has_other_weights=resumed.step != NO_STEP)
        return state, resumed.step + 1

    def _restore_newest(self, like: Any, options: RestoreOptions) -> tuple[Any, Resumed]:
        return resuming.restore_newest(self._run, like, options)

    def make_resumed_durable(self) -> None:
        """For a loop that has no step left to take, see to it that its last one is durable."""

    def note_deleted(self, step: int) -> None:
        """Take note, inside `changing`, that this job has deleted a step."""

    def rewind(self, step: int) -> int:
        """Delete the steps after one, and return the newest that is left."""
        position = None
        with self.changing("rewind") as meeting:
            if meeting.gather(None) is not None:
                position = editing.rewind(self._run, step)
            newest = meeting.broadcast(None if position is None else position.step)
            self._go_on_from(Resumed(newest, position), has_other_weights=True)
        return newest

    def _go_on_from(self, resumed: Resumed, *, has_other_weights: bool) -> None:
        """Take up the position that a resume or a rewind has given."""
        self._standing.go_on_from(resumed.position, resumed.line)
        self._newest = resumed.step
        self._is_owed = False
        self._rival = None
        if has_other_weights:  # The early reports were measured on weights that are now given up.
            self._early_reports = {}

    @contextlib.contextmanager
    def changing(self, verb: str) -> Iterator[context.Meeting]:
        """Yield a meeting of the hosts, with no save under way, to delete or rewrite steps in."""
        with self._exclusively(), context.Call(meet(verb)):
            wait_for_saves(self._run.location)
            yield context.meeting()

    # --- Saving ---

    def skip(self, step: int, metrics: Any) -> None:
        """Take note of a call that saves nothing. One that is out of order is refused even so."""
        self._rule_warnings.note_skipped(metrics)
        self._on_save.call_for_ended_saves()
        if self._newest is None or step < self._newest or self._rival is not None:
            with self._exclusively():
                self._check_order_now(step)

    def start(
        self, step: int, state: Any, metrics: Any, metadata: Any, *, is_durable: bool, is_last: bool
    ) -> bool:
        """Copy the state, and start to store it. Return False if the step's name is taken.

        Args:
            is_durable: False for a step that goes to the local tier alone.
            is_last: Whether SIGTERM has come.
        """
        started = time.monotonic()
        self.wait()
        floats = as_floats(metrics)
        metadata = as_step_metadata(metadata)
        with self._exclusively():
            checked = None
            if self._is_in_doubt(step) or step in self._taken or is_last:
                checked = self._check_order_now(step)
                if checked.verdict.obstacle is not None:
                    warn(Refusal(step, checked.verdict.obstacle).warning)
                    return False
            QUEUE.wait_for(self._run.location)  # A `save_async` may be writing into the run.
            self._pending = self._queue_save(self._request(step, floats), state, metadata, checked)
            self._on_save.expect(self._pending, started)
            self._newest_before = self._newest
            self._newest = step
            self._has_begun = True
            self._is_owed = False
            self._rule_warnings.note_saving()
        return True

    def _request(self, step: int, metrics: Mapping[str, float], number: int = 0) -> SaveRequest:
        reported = self._early_reports.get(step, {})
        return SaveRequest(step, float(time.time()), time.monotonic(), metrics, reported, number)

    def _queue_save(
        self,
        request: SaveRequest,
        state: Any,
        metadata: dict[Any, Any],
        checked: CheckedOrder | None,
    ) -> SaveFuture:
        """Prepare a step's save and copy the state. The queue's worker writes and commits it."""
        location = self._run.child(str(request.step)).location
        with context.Call(meet("save")) as call:
            live = state_to_save(state, step_metadata(request, metadata))
            plan = plan_save(live)
            with self._queue.reserve(location, plan.nbytes) as slot:
                snapshot = Snapshot(live, plan.requests, self.memory)
                save = StepSave(self._options, self._standing, request, plan, snapshot, checked)
                slot.fill(save, call.hand_over())
        return slot.future

    def _is_in_doubt(self, step: int) -> bool:
        """Tell whether a step's order must be checked before the call that saves it returns."""
        if not self._has_begun or self._newest is None:
            return True
        return step < self._newest or self._rival is not None

    def _check_order_now(self, step: int) -> CheckedOrder:
        """Refuse, on every host, a step that is out of order. No save may be pending."""
        if self._rival is not None:
            raise MismatchError(self._rival)
        wait_for_saves(self._run.location)
        reported = self._early_reports.get(step, {})
        with self._noting_rival(), context.Call(meet("order")):
            checked = agree_on_order(self._run, self._standing, step, reported)
        self._newest = checked.verdict.newest
        self._taken = frozenset(checked.verdict.taken)
        return checked


def step_metadata(request: SaveRequest, given: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the metadata that is stored with a step."""
    return {"step": request.step, "metrics": dict(request.metrics), **given}
