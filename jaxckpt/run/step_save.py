"""What a run does in the background for one step. It changes the folder, and none of the run."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxckpt import context
from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native.commit import Commit
from jaxckpt.formats.native.plan import SavePlan
from jaxckpt.formats.native.saving import Draft
from jaxckpt.log import log_done
from jaxckpt.run import deleting, pruning, recording, remembering
from jaxckpt.run.ordering import Position, RivalDetector, SaveConditions
from jaxckpt.run.pruning import PruningReport
from jaxckpt.run.recording import missing_events, record_events
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_commit import CommitTerms, commit_step
from jaxckpt.runfolder.damage_marks import write_damage_marks
from jaxckpt.runfolder.history import scores_of
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.sources.snapshot import Snapshot
from jaxckpt.stores import names


@dataclass(frozen=True)
class Outcome:
    """A step that is durable. All but its time and the position is the same on every host.

    Attributes:
        ended: When it was durable and older steps had gone, by `time.monotonic`.
        position: Where the job now stands. Only process 0 has one.
        pruned: What pruning has seen, if it ended.
        rival: A step that another job has saved meanwhile.
        warnings: What went wrong or has changed on the way, without costing the step.
    """

    step: int
    nbytes: int
    ended: float
    position: Position | None
    pruned: PruningReport | None
    rival: int | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class StepSave:
    """One step's save, as the queue's worker runs it. It changes the folder, and none of the `Run`.

    Attributes:
        plan: Which pieces of the state this process writes.
        snapshot: Its copy of those.
        started: When the save was planned, by `time.monotonic`.
        metadata: The run's own, or None.
        conditions: What process 0 has seen of the folder. The others have None.
        earlier: The state after the job's last save, if that has all the steps that matter.
    """

    plan: SavePlan
    snapshot: Snapshot
    commit: Commit
    terms: CommitTerms
    started: float
    metrics: Mapping[str, float]
    rules: KeepRules
    metadata: Any
    conditions: SaveConditions | None
    earlier: RunState | None

    @property
    def step(self) -> int:
        """The step's number."""
        return self.terms.number

    @property
    def _intent(self) -> Intent:
        return Intent("saving", self.step, self.commit.save)

    def finish(self) -> Outcome:
        """Write, commit and prune. No host returns before process 0 has done all three."""
        saved: Step | None = None
        try:
            with names.new_save(self.commit.save):
                if self.conditions is not None:
                    with context.meeting().keeping_alive():
                        self._prepare(self.conditions)
                with self.snapshot, Draft(self.plan, self.snapshot, self.commit) as draft:
                    part = draft.write_part()
                    manifest = draft.gather_manifest(part)
                    if manifest is not None:
                        saved = commit_step(self.commit, manifest, self.terms)
                    nbytes = draft.wait_for_commit(manifest)
                log_done("Saved", self.commit.destination.store, nbytes, self.started)
                return self._after_commit(saved, nbytes)
        except BaseException:
            if self.conditions is not None and saved is None:
                deleting.clear_up_quietly(self.conditions.position.state, self._intent)
            raise

    def _after_commit(self, saved: Step | None, nbytes: int) -> Outcome:
        """Let process 0, which alone has the `saved` step, record it and prune, and tell all."""
        meeting = context.meeting()
        position: Position | None = None
        report: PruningReport | None = None
        rival: int | None = None
        warnings: list[str] = []
        warnings_by_process = meeting.gather(context.take_warnings())
        if warnings_by_process is not None:
            assert saved is not None and self.conditions is not None
            warnings = list(dict.fromkeys(itertools.chain.from_iterable(warnings_by_process)))
            position = dataclasses.replace(
                self.conditions.position, step=self.step, is_surveyed=False
            )
            try:
                position, report, rival = self._record_and_prune(saved, position, warnings)
            except (OSError, CheckpointError) as error:
                warnings.append(
                    f"Step {self.step} is saved, but older ones could not be deleted, or its "
                    f"history written: {error}. The next save tries again."
                )
        fields = None if report is None else vars(report)
        fields, rival, warnings = meeting.broadcast([fields, rival, warnings])
        report = None if fields is None else PruningReport(**fields)
        ended = time.monotonic()
        return Outcome(self.step, nbytes, ended, position, report, rival, tuple(warnings))

    def _prepare(self, conditions: SaveConditions) -> None:
        """Clear up after killed jobs, and declare the intent to save.

        The step is sound without any of this. So failures are ignored, and later saves try again.
        """
        state = conditions.position.state
        # A killed job may have committed its step without recording it. That is made up for now,
        # since readers of the history open only the newest step and trust the journal for the rest.
        unrecorded = [str(intent.step) for intent in conditions.ended if intent.action == "saving"]
        if self.earlier is None and conditions.newest.step is not None:
            unrecorded.append(conditions.newest.step.name)
        with contextlib.suppress(OSError, CheckpointError):
            state = state.look_into([name for name in unrecorded if name not in state.steps])
            steps = [step for name, step in state.steps.items() if name in unrecorded]
            record_events(state, missing_events(state, steps))
        for intent in conditions.ended:  # This comes before the write, which may need the room.
            with contextlib.suppress(OSError, CheckpointError):
                deleting.clear_up(state, intent)
        with contextlib.suppress(OSError, CheckpointError):
            write_damage_marks(state.store)
        with contextlib.suppress(OSError):
            state.journal.declare(self._intent)

    def _record_and_prune(
        self, saved: Step, position: Position, warnings: list[str]
    ) -> tuple[Position, PruningReport, int | None]:
        """Store the settings, record the step and delete old ones. It adds to `warnings`.

        Returns:
            The job's new position, what pruning has seen, and any step of a rival job.
        """
        assert self.conditions is not None
        rivals = RivalDetector(self.conditions.position.step, self.terms.own_saves)
        state = self._with_saved(position, saved)
        if self.earlier is None:
            state = pruning.survey(state, self.rules)
        else:
            state = pruning.update_survey(state, self.earlier, saved, self.rules)
        has_damaged_settings = state.settings is None
        about_settings: list[str] = []
        if not rivals.has_seen_one(state):
            state, about_settings = remembering.store_settings(
                state, saved, self.rules, self.metadata
            )
        if not has_damaged_settings:
            warnings += about_settings

        state = dataclasses.replace(state, journal=state.journal.watched())
        state, report = pruning.prune(state, self.earlier, saved, self.rules, self._intent, rivals)
        if has_damaged_settings:  # As part of the report, it is warned of once, not at every save.
            report = dataclasses.replace(report, damage=report.damage + about_settings)
        after = Position(self.step, state, damaged=position.damaged, is_surveyed=True)
        return after, report, rivals.newest_step

    def _with_saved(self, position: Position, saved: Step) -> RunState:
        """Return the state just after the commit, with nothing left of what the step replaces."""
        assert self.conditions is not None
        state = position.state.refresh(Reach.JOURNAL)
        if self._intent.name not in state.journal.intents:
            # `_prepare` may have failed to declare it, and no step is deleted without an intent.
            state.journal.declare(self._intent)
            state = state.refresh(Reach.JOURNAL)
        state = record_events(state, position.fall_back).with_step(saved)
        if self.conditions.replaces is None:
            return state
        was_step = self.conditions.replaces.kind in (Kind.OWN, Kind.DAMAGED)
        deleting.clear_save(state, self._intent, replaces_step=was_step)
        state = state.look_into([saved.name])
        # The same weights keep their reports, which override the metrics in a manifest. So where
        # this call has given a newer value, that is stored as a report too.
        reported = scores_of(state.journal, state.steps.get(saved.name, saved))
        newer = {name: value for name, value in self.metrics.items() if name in reported}
        if newer:
            state, _ = recording.store_report(state, self.step, newer, saved.first_save)
        return state
