"""The writing end of a run: one save at a time, in order, each followed by retention.

The thread that calls the run owns all of its state. The save in the background gets frozen inputs,
and returns a frozen `Outcome`, which the caller applies when it next waits.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxckpt import context, signals
from jaxckpt.errors import CorruptError, MismatchError, warn
from jaxckpt.formats.native.commit import Commit
from jaxckpt.formats.native.plan import plan_save
from jaxckpt.hosts.meeting import meet
from jaxckpt.operations.background import QUEUE, SaveFuture
from jaxckpt.operations.restoring import RestoreOptions
from jaxckpt.run import editing, ordering, recording, remembering, resuming
from jaxckpt.run.advice import Advice
from jaxckpt.run.announcing import Announcer
from jaxckpt.run.metrics import as_floats, beside_metrics
from jaxckpt.run.ordering import NO_STEP, Outlook, Position, RivalError
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_commit import StepTerms
from jaxckpt.run.step_save import Outcome, StepSave
from jaxckpt.runfolder import damage_marks
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Kind
from jaxckpt.sources.live import state_to_save
from jaxckpt.sources.snapshot import Snapshot, SnapshotMemory
from jaxckpt.stores import Store, names
from jaxckpt.stores.destination import Destination


class _Verdict(NamedTuple):
    """What process 0 tells the others of its look at the folder. It is plain data.

    Attributes:
        newest: The newest sound step.
        base: Its name, if it is ours.
        reported: What has been reported for the step that is to be saved, on any host.
        damage: The name, save and piece of each later step that is damaged.
    """

    newest: int = NO_STEP
    base: str | None = None
    reported: Mapping[str, float] = {}
    damage: tuple[tuple[str, str, int], ...] = ()
    obstacle: str | None = None
    rival: str | None = None


class Saver:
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
        self._own_saves = set[str]()
        """The first saves of the steps that this run has saved, resumed or rewound to."""
        self._early_reports = dict[int, dict[str, float]]()
        """What this run has reported for steps that were not there, by step."""
        self.leave_to_parent()

    def leave_to_parent(self) -> None:
        """Start with no save pending and nothing known, as a forked child must."""
        self._turn = threading.RLock()
        self._pending: SaveFuture | None = None
        self._newest: int | None = None
        """The newest sound step when the run last looked, or the one that it is saving."""
        self._position: Position | None = None
        """Only process 0 has one."""
        self._rival: str | None = None
        """Why nothing is saved until the run resumes."""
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

    def _apply(self, ended: SaveFuture) -> None:
        newest, self._pending, self._newest = self._newest, None, None
        outcome: Outcome = ended.result()
        self._newest, self._position = newest, outcome.position
        self._early_reports = {n: one for n, one in self._early_reports.items() if n > outcome.step}
        if outcome.rival is not None:
            self._rival = ordering.rival_message(self._run, outcome.rival)
        warn(*self._advice.after_save(outcome))

    def say_last_words(self) -> None:
        """Warn of what only the end of a run shows."""
        warn(*self._advice.at_end())

    def report(
        self, state: RunState, step: int, metrics: Mapping[str, float], evaluated: str | None
    ) -> RunState:
        """Store a report. One for a step that is not there is kept, in case this run saves it."""
        self.pause()
        with signals.postponed(), self._turn:
            self.pause()  # Another thread may just have started a save.
            QUEUE.wait_for(self._run.child(str(step)).location)
            # The steps that were reported on must not pile up in the state.
            alone = dataclasses.replace(state, steps={})
            is_trainer = self._newest is not None
            alone, is_tied = recording.report(
                alone, step, metrics, evaluated, is_trainer=is_trainer
            )
            if not is_tied:
                self._early_reports[step] = {**self._early_reports.get(step, {}), **metrics}
        return dataclasses.replace(state, journal=alone.journal, settings=alone.settings)

    def resume(self, like: Any, options: RestoreOptions) -> tuple[Any, int]:
        """Return the newest sound state, and the step that follows it."""
        self.wait()
        QUEUE.wait_for(self._run.location)
        try:
            state, newest, position = resuming.restore_newest(self._run, like, options)
        except BaseException as error:
            options.note_donation(error)
            raise
        with self._owning():
            self._go_on_from(position, has_other_weights=newest != NO_STEP)
            self._newest = newest
        return state, newest + 1

    def rewind(self, step: int) -> int:
        """Delete the steps after one, and return the newest that is left."""
        position = None
        with self._changing("rewind") as meeting:
            if meeting.gather(None) is not None:
                position = editing.rewind(self._run, step)
            newest = meeting.broadcast(None if position is None else position.step)
            self._go_on_from(position, has_other_weights=True)
        return newest

    def _go_on_from(self, position: Position | None, *, has_other_weights: bool) -> None:
        self._position, self._rival = position, None
        if has_other_weights:
            self._early_reports = {}
        step = position and position.state.steps.get(str(position.step))
        if step and step.kind is Kind.OWN:
            self._own_saves.add(step.first_save)

    def change(self, verb: str, action: Callable[[], list[str] | None]) -> None:
        """Let process 0 delete or rewrite steps, and warn of what that returns."""
        with self._changing(verb) as meeting:
            warnings = meeting.on_first(action)
        warn(*warnings or ())

    @contextlib.contextmanager
    def _changing(self, verb: str) -> Iterator[context.Meeting]:
        with self._owning(), context.Call(meet(verb)):
            self._newest = None
            QUEUE.wait_for(self._run.location)
            yield context.meeting()

    def skip(self, step: int, metrics: Any) -> None:
        """Take note of a call that saves nothing. One that is out of order is refused even so."""
        self._advice.note_skipped(metrics)
        self._announcer.announce()
        if self._newest is None or step < self._newest or self._rival is not None:
            with self._owning():
                self._look(step)

    def start(self, step: int, state: Any, metrics: Any, more: Any) -> bool:
        """Copy the state, and start to store it with `more` metadata. Tell whether that can be."""
        started = time.monotonic()
        self.wait()
        numbers, more = as_floats(metrics), beside_metrics(more)
        with self._owning():
            verdict, outlook = self._look(step)
            if verdict.obstacle is not None:
                warn(
                    f"Step {step} is not saved, because {verdict.obstacle}. The next call of save "
                    "is due in its place. If none follows, move that out of the run and save again."
                )
                return False
            numbers = {**verdict.reported, **numbers}
            base = self._run.child(verdict.base) if self._incremental and verdict.base else None
            self._pending = self._queue(step, state, numbers, more, base, outlook)
            self._announcer.expect(self._pending, started)
            self._newest = step
            if outlook is not None:  # This is where the job stands if the save fails.
                self._position = dataclasses.replace(outlook.position, is_surveyed=False)
            self._advice.note_saving()
        return True

    def _queue(
        self,
        step: int,
        state: Any,
        metrics: dict[str, float],
        more: dict[Any, Any],
        base: Store | None,
        outlook: Outlook | None,
    ) -> SaveFuture:
        """Prepare a step's save and copy the state. The queue's worker writes and commits it."""
        started = time.monotonic()
        destination = Destination(
            self._run.child(str(step)),
            base=base,
            compress=self._compress,
            beside_others=True,
            base_required=False,
        )
        commit = Commit(destination, names.new_name(), sweeps=False)
        self._own_saves.add(commit.save)
        terms = self._terms(step, outlook)
        earlier = None
        if self._position is not None and self._position.is_surveyed:
            earlier = self._position.state
        with context.Call(meet("save")) as call:
            live = state_to_save(state, {"step": step, "metrics": metrics, **more})
            plan = plan_save(live)
            with QUEUE.reserve(destination.store.location, plan.nbytes) as slot:
                save = StepSave(
                    plan=plan,
                    snapshot=Snapshot(live, plan.requests, self.memory),
                    commit=commit,
                    terms=terms,
                    started=started,
                    metrics=metrics,
                    rules=self._rules,
                    metadata=self._metadata,
                    outlook=outlook,
                    earlier=earlier,
                )
                slot.fill(save, call)
        return slot.future

    def _terms(self, step: int, outlook: Outlook | None) -> StepTerms:
        now = float(time.time())
        if outlook is None:  # This is not process 0, which alone commits.
            return StepTerms(step, now, None, {}, self._own_saves)
        rules = remembering.rules_to_carry(outlook.position.state, self._rules)
        return StepTerms(step, now, outlook.replaces, rules, self._own_saves)

    def _look(self, step: int) -> tuple[_Verdict, Outlook | None]:
        """Refuse a step that is out of order. Only process 0 gets the outlook."""
        if self._rival is not None:
            raise MismatchError(self._rival)
        QUEUE.wait_for(self._run.location)
        outlook = None
        verdict = _Verdict()
        with context.Call(meet("order")):
            meeting = context.meeting()
            reports = meeting.gather(self._early_reports.get(step, {}))
            if reports is not None:
                try:
                    outlook = ordering.look(self._run, self._position, self._own_saves, step)
                    verdict = _verdict(outlook, reports)
                except RivalError as error:
                    verdict = _Verdict(rival=str(error))
            verdict = _Verdict(*meeting.broadcast(verdict))
        if verdict.rival is not None:
            self._rival = verdict.rival
            raise MismatchError(verdict.rival)
        for name, save, piece in verdict.damage:
            damage_marks.note_damage(self._run.child(name), save, piece)
        self._newest = verdict.newest
        return verdict, outlook


def _verdict(outlook: Outlook, reports: list[dict[str, float]]) -> _Verdict:
    reported = {name: value for report in reports for name, value in report.items()}
    newest, damage = outlook.newest.step, []
    for step in outlook.newest.passed:
        if isinstance(step.error, CorruptError) and step.error._piece is not None:
            damage.append((step.name, *step.error._piece))
    number = NO_STEP if newest is None else newest.number
    base = newest.name if newest is not None and newest.kind is Kind.OWN else None
    return _Verdict(number, base, reported, tuple(damage), outlook.obstacle)
