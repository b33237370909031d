"""What a run does in the background for one step. It changes the folder, and none of the run."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.format import Written
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.run import deleting, ordering, pruning, recording, remembering
from jaxckpt.run.ordering import Outlook, Position
from jaxckpt.run.pruning import PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_commit import StepCommit
from jaxckpt.runfolder import damage_marks, history, intents
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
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
    """One step's save.

    Attributes:
        metadata: The run's own, or None.
        own_saves: The first saves that are this job's. Nobody changes it while this one runs.
        outlook: What process 0 has seen of the folder. The others have None.
        earlier: The state after the job's last save, if that has all the steps that matter.
    """

    step: int
    metrics: Mapping[str, float]
    commit: StepCommit
    rules: KeepRules
    metadata: Any
    own_saves: Set[str]
    outlook: Outlook | None
    earlier: RunState | None

    @property
    def _intent(self) -> Intent:
        return Intent("saving", self.step, self.commit.save)

    def __call__(self, write: Callable[[], Written], meeting: Meeting) -> Outcome:
        """Make the step durable, and then prune. No host returns before process 0 has done both."""
        try:
            with names.new_save(self.commit.save):
                return self._run(write, meeting)
        except BaseException:
            if self.outlook is not None and self.commit.saved is None:
                deleting.clear_up_quietly(self.outlook.position.state, self._intent)
            raise

    def _run(self, write: Callable[[], Written], meeting: Meeting) -> Outcome:
        if self.outlook is not None:
            with meeting.keeping_alive():
                self._prepare(self.outlook)
        written = write()
        position = None

        def after_commit(reports: list[list[str]]) -> tuple[Any, int | None, list[str]]:
            nonlocal position
            assert self.outlook is not None
            warnings = list(dict.fromkeys(message for report in reports for message in report))
            position = dataclasses.replace(self.outlook.position, step=self.step, is_surveyed=False)
            try:
                position, report, rival = self._keep_house(position, warnings, meeting)
            except (OSError, CheckpointError) as error:
                warnings.append(
                    f"Step {self.step} is saved, but older ones could not be deleted, or its "
                    f"history written: {error}. The next save tries again."
                )
                return None, None, warnings
            return vars(report), rival, warnings

        pruned, rival, warnings = meeting.decide(written.warnings, after_commit)
        report = None if pruned is None else PruningReport(**pruned)
        ended = time.monotonic()
        return Outcome(self.step, written.nbytes, ended, position, report, rival, tuple(warnings))

    def _prepare(self, outlook: Outlook) -> None:
        """None of this is needed for the step to be sound, and later saves try again."""
        state = outlook.position.state
        # A killed job may not have recorded its step. Below a later one, only the record is read.
        unrecorded = [str(intent.step) for intent in outlook.ended if intent.action == "saving"]
        if self.earlier is None and outlook.newest.step is not None:
            unrecorded.append(outlook.newest.step.name)
        with contextlib.suppress(OSError, CheckpointError):
            state = state.look_into(name for name in unrecorded if name not in state.steps)
            steps = (step for name, step in state.steps.items() if name in unrecorded)
            recording.record(state, recording.missing_events(state, steps))
        for intent in outlook.ended:  # A full disk may need the room.
            with contextlib.suppress(OSError, CheckpointError):
                deleting.clear_up(state, intent)
        with contextlib.suppress(OSError, CheckpointError):
            damage_marks.write_marks(state.store)
        with contextlib.suppress(OSError):
            intents.declare(state.journal.folder, self._intent)

    def _keep_house(
        self, position: Position, warnings: list[str], meeting: Meeting
    ) -> tuple[Position, PruningReport, int | None]:
        """Do all that follows the commit, and add to the `warnings`."""
        saved, rivals = self.commit.saved, list[int]()
        assert saved is not None and self.outlook is not None
        last_step = self.outlook.position.step

        def is_alone(state: RunState) -> bool:
            rival = ordering.rival_step(state, last_step, self.own_saves)
            if rival is not None:
                rivals.append(rival)
            return not rivals

        state = self._with_saved(position, saved)
        if self.earlier is None:
            state = pruning.survey(state, self.rules)
        else:
            state = pruning.update(state, self.earlier, saved, self.rules)
        changes = list[str]()
        is_damaged = state.settings is None
        if is_alone(state):
            state, changes = remembering.settle(state, saved, self.rules, self.metadata)
        if not is_damaged:
            warnings += changes

        state = dataclasses.replace(state, journal=state.journal.watched())
        state, report = pruning.prune(
            state,
            self.earlier,
            saved,
            self.rules,
            self._intent,
            is_alone,
            lambda _: meeting.pulse(),
        )
        if is_damaged:  # That is said once, and not at every save.
            report = dataclasses.replace(report, damage=report.damage + changes)
        after = Position(self.step, state, damaged=position.damaged, is_surveyed=True)
        return after, report, max(rivals, default=None)

    def _with_saved(self, position: Position, saved: Step) -> RunState:
        """Return the state just after the commit, with nothing left of what the step replaces."""
        assert self.outlook is not None
        state = position.state.refresh(Reach.JOURNAL)
        if self._intent.name not in state.journal.intents:  # Deletions cannot go without it.
            intents.declare(state.journal.folder, self._intent)
            state = state.refresh(Reach.JOURNAL)
        state = recording.record(state, position.fall_back).with_step(saved)
        if self.outlook.replaces is None:
            return state
        was_step = self.outlook.replaces.kind in (Kind.OWN, Kind.DAMAGED)
        deleting.clear_save(state, self._intent, replaces_step=was_step)
        state = state.look_into([saved.name])
        # The same weights keep their reports, and those would beat the values given just now.
        reported = history.scores_of(state.journal, state.steps.get(saved.name, saved))
        later = {name: value for name, value in self.metrics.items() if name in reported}
        return recording.report(state, self.step, later, saved.first_save)[0] if later else state
