"""The writing end of a run: one save at a time, in order, and what the user is told of each.

The thread that calls the run owns all of its state. The save in the background gets frozen inputs,
and returns a frozen `Outcome`, which the caller applies when it next waits. Only then are warnings
issued and `on_save` called, so that neither happens on the background thread.
"""

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxckpt.api.restore import RestoreOptions
from jaxckpt.errors import CorruptError, MismatchError, UnsupportedError, warn
from jaxckpt.hosts.meeting import meet, this_process
from jaxckpt.native.commit import Commit
from jaxckpt.native.plan import plan_save
from jaxckpt.run import editing, reporting, resuming, retention
from jaxckpt.run.arguments import as_floats, as_step_metadata, has_metric
from jaxckpt.run.pruning import UNSCORED_WORTH_A_WARNING, PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_save import (
    NO_STEP,
    CommitTerms,
    Outcome,
    Position,
    RivalError,
    SaveConditions,
    StepSave,
    check_order,
    rival_message,
)
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Kind, note_damage
from jaxckpt.runtime import context, threads
from jaxckpt.runtime.save_queue import QUEUE, SaveFuture
from jaxckpt.sources.live import Snapshot, SnapshotMemory, state_to_save
from jaxckpt.stores import Store, names
from jaxckpt.stores.destination import Destination
from jaxckpt.text import some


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


class _OrderVerdict(NamedTuple):
    """What process 0 tells the others after `check_order`. It is plain data.

    Attributes:
        newest: The newest sound step.
        base: Its name, if it is ours. An incremental save reuses its bytes.
        reported: What has been reported for the step that is to be saved, on any host.
        damage: The name, save and failing piece of each later step that is damaged.
        obstacle: Why this step cannot be saved, though later ones can.
        rival: The message of the error, if another job has saved to the run.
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
        *,
        incremental: bool,
        compress: bool,
        metadata: Any,
        on_save: Callable[[Saved], object] | None,
    ) -> None:
        self._run = run
        self._rules = rules
        self._incremental = incremental
        self._compress = compress
        self._metadata = metadata
        self._on_save = SaveCallback(run, on_save)
        self._rule_warnings = RuleWarnings(rules)
        self._own_saves: set[str] = set()
        """The first saves of the steps that this run has saved, resumed or rewound to."""
        self._early_reports: dict[int, dict[str, float]] = {}
        """What this run has reported for steps that were not there, by step."""
        self.reset()

    def reset(self) -> None:
        """Start with no save pending and nothing known, as a forked child must."""
        self._lock = threading.RLock()
        self._pending: SaveFuture | None = None
        self._newest: int | None = None
        """The newest sound step when the run last looked, or the one that it is saving."""
        self._position: Position | None = None
        """Where this job stands in the run. Only process 0 has one."""
        self._rival: str | None = None
        """If another job has saved to the run, the error that every save raises until a resume."""
        self.memory = SnapshotMemory()
        self._on_save.forget()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Keep other threads and signal handlers out, with no save pending."""
        self.wait()
        with threads.postponed(), self._lock:
            self.wait()  # Another thread or a handler may have started a save since the first wait.
            yield

    def has_failed(self) -> bool:
        """Tell, without waiting, whether the save in the background has failed."""
        pending = self._pending  # It is read once, since another thread may clear it.
        return pending is not None and pending.has_failed()

    def pause(self) -> None:
        """Wait for the save in the background, and leave any failure for `wait` to raise."""
        pending = self._pending
        if pending is not None:
            pending.join()

    def wait(self) -> None:
        """Wait for the save in the background, and raise its failure, once."""
        while (pending := self._pending) is not None:
            pending.join()
            with threads.postponed(), self._lock:
                if self._pending is pending:
                    self._apply(pending)
            self._on_save.call_for_ended_saves()

    def _apply(self, ended: SaveFuture) -> None:
        """Take over the outcome of a save that has ended, or raise its failure."""
        newest = self._newest
        self._pending = None
        self._newest = None  # If the save has failed, the next call must look at the folder again.
        outcome: Outcome = ended.result()
        self._newest = newest
        self._position = outcome.position
        self._early_reports = {
            step: metrics for step, metrics in self._early_reports.items() if step > outcome.step
        }
        if outcome.rival is not None:
            self._rival = rival_message(self._run, outcome.rival)
        warnings = list(outcome.warnings)
        if outcome.pruned is not None:
            warnings += self._rule_warnings.after_pruning(outcome.step, outcome.pruned)
        if warnings:
            warn(*warnings)

    def warn_at_end(self) -> None:
        """Warn of what only the end of a run shows."""
        warn(*self._rule_warnings.at_end())

    def report(
        self, state: RunState, step: int, metrics: Mapping[str, float], evaluated: str | None
    ) -> RunState:
        """Store a report, and return `state` with the journal that has it.

        A report for a step that is not there is also kept in memory, in case this run saves it.

        Args:
            evaluated: The first save of the weights that were measured, if that is known.
        """
        self.pause()
        with threads.postponed(), self._lock:
            self.pause()  # Another thread may just have started a save.
            QUEUE.wait_for(self._run.child(str(step)).location)
            # An evaluator reports on ever more steps, which must not pile up in its state.
            without_steps = dataclasses.replace(state, steps={})
            reported, has_weights = reporting.store_report(
                without_steps, step, metrics, evaluated, is_trainer=self._newest is not None
            )
            if not has_weights:
                self._early_reports[step] = {**self._early_reports.get(step, {}), **metrics}
        return dataclasses.replace(state, journal=reported.journal, settings=reported.settings)

    def resume(self, like: Any, options: RestoreOptions) -> tuple[Any, int]:
        """Return the newest sound state, and the step that follows it."""
        self.wait()
        QUEUE.wait_for(self._run.location)
        try:
            state, newest, position = resuming.restore_newest(self._run, like, options)
        except BaseException as error:
            options.note_donation(error)
            raise
        with self._exclusively():
            self._go_on_from(position, has_other_weights=newest != NO_STEP)
            self._newest = newest
        return state, newest + 1

    def rewind(self, step: int) -> int:
        """Delete the steps after one, and return the newest that is left."""
        position = None
        with self.changing("rewind") as meeting:
            if meeting.gather(None) is not None:
                position = editing.rewind(self._run, step)
            newest = meeting.broadcast(None if position is None else position.step)
            self._go_on_from(position, has_other_weights=True)
        return newest

    def _go_on_from(self, position: Position | None, *, has_other_weights: bool) -> None:
        """Take up the position that a resume or a rewind has given."""
        self._position = position
        self._rival = None
        if has_other_weights:  # The early reports were measured on weights that are now given up.
            self._early_reports = {}
        if position is not None:
            step = position.state.steps.get(str(position.step))
            if step is not None and step.kind is Kind.OWN:
                self._own_saves.add(step.first_save)

    @contextlib.contextmanager
    def changing(self, verb: str) -> Iterator[context.Meeting]:
        """Yield a meeting of the hosts, with no save under way, to delete or rewrite steps in."""
        with self._exclusively(), context.Call(meet(verb)):
            self._newest = None
            QUEUE.wait_for(self._run.location)
            yield context.meeting()

    def skip(self, step: int, metrics: Any) -> None:
        """Take note of a call that saves nothing. One that is out of order is refused even so."""
        self._rule_warnings.note_skipped(metrics)
        self._on_save.call_for_ended_saves()
        if self._newest is None or step < self._newest or self._rival is not None:
            with self._exclusively():
                self._agree_on_order(step)

    def start(self, step: int, state: Any, metrics: Any, metadata: Any) -> bool:
        """Copy the state, and start to store it. Return False if the step's name is taken."""
        started = time.monotonic()
        self.wait()
        floats = as_floats(metrics)
        metadata = as_step_metadata(metadata)
        with self._exclusively():
            verdict, conditions = self._agree_on_order(step)
            if verdict.obstacle is not None:
                warn(
                    f"Step {step} is not saved, because {verdict.obstacle}. The next call of save "
                    "is due in its place. If none follows, move that out of the run and save again."
                )
                return False
            floats = {**verdict.reported, **floats}
            base = self._run.child(verdict.base) if self._incremental and verdict.base else None
            self._pending = self._queue(step, state, floats, metadata, base, conditions)
            self._on_save.expect(self._pending, started)
            self._newest = step
            if conditions is not None:  # This is where the job stands if the save fails.
                self._position = dataclasses.replace(conditions.position, is_surveyed=False)
            self._rule_warnings.note_saving()
        return True

    def _queue(
        self,
        step: int,
        state: Any,
        metrics: dict[str, float],
        metadata: dict[Any, Any],
        base: Store | None,
        conditions: SaveConditions | None,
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
        terms = self._terms(step, conditions)
        earlier = None
        if self._position is not None and self._position.is_surveyed:
            earlier = self._position.state
        with context.Call(meet("save")) as call:
            live = state_to_save(state, {"step": step, "metrics": metrics, **metadata})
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
                    conditions=conditions,
                    earlier=earlier,
                )
                slot.fill(save, call.hand_over())
        return slot.future

    def _terms(self, step: int, conditions: SaveConditions | None) -> CommitTerms:
        now = float(time.time())
        if conditions is None:  # This is not process 0, which alone commits.
            return CommitTerms(step, now, replaces=None, rules={}, own_saves=self._own_saves)
        rules = retention.rules_to_carry(conditions.position.state, self._rules)
        return CommitTerms(step, now, conditions.replaces, rules, self._own_saves)

    def _agree_on_order(self, step: int) -> tuple[_OrderVerdict, SaveConditions | None]:
        """Refuse, on every host, a step that is out of order. Process 0 gets the conditions."""
        if self._rival is not None:
            raise MismatchError(self._rival)
        QUEUE.wait_for(self._run.location)
        conditions = None
        verdict = _OrderVerdict()
        with context.Call(meet("order")):
            meeting = context.meeting()
            reports = meeting.gather(self._early_reports.get(step, {}))
            if reports is not None:
                try:
                    conditions = check_order(self._run, self._position, self._own_saves, step)
                    verdict = _verdict(conditions, reports)
                except RivalError as error:
                    verdict = _OrderVerdict(rival=str(error))
            verdict = _OrderVerdict(*meeting.broadcast(verdict))
        if verdict.rival is not None:
            self._rival = verdict.rival
            raise MismatchError(verdict.rival)
        for name, save, piece in verdict.damage:
            note_damage(self._run.child(name), save, piece)
        self._newest = verdict.newest
        return verdict, conditions


def _verdict(conditions: SaveConditions, reports: list[dict[str, float]]) -> _OrderVerdict:
    """Return what the other hosts need to know, given the early reports of each."""
    newest = conditions.newest.step
    damage = []
    for step in conditions.newest.passed:
        if isinstance(step.error, CorruptError) and step.error._piece is not None:
            damage.append((step.name, *step.error._piece))
    return _OrderVerdict(
        newest=NO_STEP if newest is None else newest.number,
        base=newest.name if newest is not None and newest.kind is Kind.OWN else None,
        reported={name: value for report in reports for name, value in report.items()},
        damage=tuple(damage),
        obstacle=conditions.obstacle,
    )


# --- What the user is told of saves ---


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


class RuleWarnings:
    """Finds out when a run's keep rules do not do what was meant. It does no I/O.

    It watches the run's calls and their outcomes, and gives no warning at every save.
    """

    def __init__(self, rules: KeepRules) -> None:
        self._ranked_by = None if rules.best is None else rules.best.metric
        self._unseen_metric = self._ranked_by
        """The metric of `keep_best`, until a step has had it or its absence has been warned of."""
        self._unscored_limit = UNSCORED_WORTH_A_WARNING
        """How many unscored steps earn the next warning. It doubles each time."""
        self._said: set[str] = set()
        self._has_pruned = False
        self._was_skipped = False
        """Whether that metric was passed to a call that saved nothing."""
        self._was_skipped_before_save = False

    def note_skipped(self, metrics: Any) -> None:
        """Take note of the metrics of a call that saves nothing."""
        if self._unseen_metric is not None and not self._was_skipped:
            self._was_skipped = has_metric(metrics, self._unseen_metric)

    def note_saving(self) -> None:
        """Take note that a save starts. Its warnings go by the calls that came before it."""
        self._was_skipped_before_save = self._was_skipped

    def after_pruning(self, step: int, pruned: PruningReport) -> list[str]:
        """Return the warnings that the pruning after a step's save earns."""
        self._has_pruned = True
        warnings = [damage for damage in pruned.damage if self._is_new(damage)]
        if pruned.has_score:
            self._unseen_metric = None
        if self._was_skipped_before_save:
            warnings += self._about_skipped_metric()
        if pruned.unscored >= self._unscored_limit:
            while self._unscored_limit <= pruned.unscored:
                self._unscored_limit *= 2
            warnings.append(self._about_unscored_steps(pruned))
        if pruned.last_finite and self._is_new("not finite"):
            last = pruned.last_finite[0]
            warnings.append(
                "Every step that the keep_ rules keep has a metric that is NaN or infinite, so "
                f"step {last}, the newest whose metrics are finite, stays too. To go back to it, "
                f"and delete the later steps, call run.rewind({last})."
            )
        problems = [problem for problem in pruned.out_of_reach if self._is_new(problem)]
        if problems:
            warnings.append(
                f"Step {step} is saved, but older ones cannot be weighed. They stay, and do not "
                f"count toward the keep_ rules. {some(problems, 3)}"
            )
        return warnings

    def at_end(self) -> list[str]:
        """Return the warnings that the end of a run earns."""
        if self._was_skipped and self._has_pruned:
            return self._about_skipped_metric()
        return []

    def _about_unscored_steps(self, pruned: PruningReport) -> str:
        seen = some(pruned.metric_names, 30) or "none"
        if self._ranked_by in pruned.metric_names:
            cure = (
                "If the evaluator lags, save less often. Otherwise score the steps that are saved."
            )
        else:
            cure = "Start the evaluator, or correct the name."
        return (
            f"keep_best ranks by {self._ranked_by!r}, and {pruned.unscored} steps have no such "
            "score yet. Each stays until two later steps have one, so the run keeps growing. The "
            f"metrics that it has seen: {seen}. {cure}"
        )

    def _about_skipped_metric(self) -> list[str]:
        metric = self._unseen_metric
        if metric is None:
            return []
        self._unseen_metric = None
        return [
            f"keep_best ranks by {metric!r}, but so far that was passed only to calls that "
            "saved nothing, so no step is best. Pass force=True along with it."
        ]

    def _is_new(self, topic: str) -> bool:
        """Tell whether a topic comes up for the first time, and remember it."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
