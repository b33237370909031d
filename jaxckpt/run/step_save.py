"""The save of one step, from the check of its order to the commit and what follows that.

It has two parts. While the caller waits, `check_order` reads the folder, and refuses a step that
would overwrite or fork the run's training. In the background, `StepSave.finish` declares an intent,
writes the data, and commits it only over what that check has seen. Then it hands over to `pruning`.
Every process writes its share of the data, and process 0 alone does all the rest.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from jaxckpt.errors import CheckpointError, CorruptError, ExistsError, MismatchError
from jaxckpt.native import manifest
from jaxckpt.native.commit import Commit, Draft
from jaxckpt.native.manifest import Manifest, Stamp
from jaxckpt.native.plan import SavePlan
from jaxckpt.run import pruning, reporting, retention
from jaxckpt.run.opening import damage_in
from jaxckpt.run.pruning import PruningReport, RivalDetector, stop_trims
from jaxckpt.run.retention import KeepRules
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.journal import Event, Intent
from jaxckpt.runfolder.state import (
    Newest,
    Reach,
    RunState,
    missing_events,
    open_run,
    record_events,
    rival_step,
)
from jaxckpt.runfolder.steps import Kind, Step, as_saved, scores_of, write_damage_marks
from jaxckpt.runtime import context
from jaxckpt.runtime.context import log_done
from jaxckpt.sources.live import Snapshot
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry, Replace, only_if_absent
from jaxckpt.tree.encoding import decode_value, encode_value, pack

NO_STEP = -1


# 1. On the caller's thread: check that the step may come next.


@dataclass(frozen=True)
class Position:
    """Where a job stands in its run, since it last saved, resumed or rewound.

    Attributes:
        step: The step that it saved, resumed or rewound to, or `NO_STEP`.
        state: The folder as it was then. Its journal collects what others have done since.
        fall_back: If the job goes on from below damaged or lost steps, the events that end their
            history. They wait for its next save, so that a mere resume changes nothing.
        damaged: The steps of other libraries that it has failed to read. A run leaves no damage
            mark in those, so the job has to remember them.
        is_surveyed: Whether `state` has every step that the rules may still bear on.
    """

    step: int
    state: RunState
    fall_back: tuple[Event, ...] = ()
    damaged: Mapping[str, CorruptError] = field(default_factory=dict)
    is_surveyed: bool = False

    @classmethod
    def at(cls, state: RunState, newest: Newest) -> "Position":
        """Return the position of a job that goes on from a run's newest step."""
        damaged = {
            step.name: step.error
            for step in newest.passed
            if not step.is_own and isinstance(step.error, CorruptError)
        }
        watching = dataclasses.replace(state, journal=state.journal.watched())
        return cls(_number(newest), watching, _fall_back(state, newest), damaged)


@dataclass(frozen=True)
class SaveConditions:
    """What process 0 has found in the folder, just before a step is saved.

    Attributes:
        position: The job's position, with the folder as it is now.
        newest: The newest sound step, and the entries above it.
        replaces: What lies under the step's name.
        ended: The intents of jobs that have been killed, whose debris may go.
    """

    position: Position
    newest: Newest
    replaces: Step | None
    ended: list[Intent]

    @property
    def obstacle(self) -> str | None:
        """Why the step's folder must not be written to, though the run can go on."""
        step = self.replaces
        if step is not None and step.is_touched_by_another:
            return f"{step.folder} is Orbax's, and jaxckpt never changes those"
        if step is not None and step.is_own and step.is_link:
            return f"{step.folder} is a link to a checkpoint that belongs elsewhere"
        return None


class RivalError(MismatchError):
    """Another job has saved to the run. This one may save again only after a resume."""


def check_order(
    run: Store, position: Position | None, own_saves: Set[str], step: int
) -> SaveConditions:
    """Refuse a step that may not be saved next, or return what its save will meet.

    Only process 0 calls this, on the caller's thread. It changes nothing in the folder.

    Args:
        position: None if the job has not saved, resumed or rewound yet.
        own_saves: The first saves of the steps that it has saved, resumed or rewound to.
    """
    damaged: dict[str, CorruptError] = {}
    if position is None:
        state = open_run(RunState.of(run))
    else:
        damaged.update(position.damaged)
        reach = Reach.IF_CHANGED if step > position.state.highest else Reach.CHANGES
        state = open_run(position.state, reach, damaged=damaged)
        rival = rival_step(state, position.step, own_saves)
        if rival is not None:
            raise RivalError(rival_message(run, rival))
    # The state may not know what lies under the step's own name.
    if state.unlisted or (str(step) in state.names and str(step) not in state.steps):
        state = state.look_into([str(step)])

    # A step that is in the way may be passed over only if it is damaged. So each is read in full.
    newest = state.newest(ignoring_below=step)
    while newest.step is not None and _is_in_the_way(newest.step, step, position, own_saves):
        damage = damage_in(newest.step)
        if damage is None:
            raise _out_of_order(run, step, newest.step)
        damaged[newest.step.name] = damage
        state = open_run(state, damaged=damaged)
        newest = state.newest(ignoring_below=step)

    if newest.step is None and (position is None or step < position.step):
        _refuse_to_start_afresh(state, newest, step)
    if not any(other.is_own or other.is_anothers for other in state.entries()):
        last = state.journal.last_step()
        if last is not None and last > step:  # Two experiments would share one history.
            raise passed_over.without_steps(state, last)
    return SaveConditions(
        position=_position_before_save(position, state, newest, step),
        newest=newest,
        replaces=state.steps.get(str(step)),
        ended=_ended_intents(state, position),
    )


def _is_in_the_way(other: Step, step: int, position: Position | None, own_saves: Set[str]) -> bool:
    """Tell whether `other` is a later step, or this very step and not the job's to replace."""
    if other.number != step:
        return other.number > step
    if other.is_anothers:
        return position is None or position.step != step
    return other.first_save not in own_saves


def _position_before_save(
    position: Position | None, state: RunState, newest: Newest, step: int
) -> Position:
    """Return a job's position with the folder as it is now."""
    at_newest = Position.at(state, newest)
    # A job that saves at or above the damaged steps continues their history, and does not end it.
    fall_back = at_newest.fall_back if _highest_given_up(state, newest) > step else ()
    if position is None:
        return dataclasses.replace(at_newest, fall_back=fall_back)
    return dataclasses.replace(
        position, state=state, fall_back=position.fall_back or fall_back, damaged=at_newest.damaged
    )


def _number(newest: Newest) -> int:
    return NO_STEP if newest.step is None else newest.step.number


def _given_up(state: RunState, newest: Newest) -> list[Step]:
    """Return the damaged steps above the newest one that still count for the history."""
    steps = []
    for step in newest.passed:
        if step.kind is not Kind.DAMAGED:
            continue
        if step.is_own:
            still_counts = state.journal.expected(step.number) is not None
        else:
            still_counts = not state.journal.is_given_up(step.number)
        if still_counts:
            steps.append(step)
    return steps


def _highest_given_up(state: RunState, newest: Newest) -> int:
    """Return the highest damaged or lost step that is left behind by going on from `newest`."""
    numbers = [step.number for step in _given_up(state, newest)]
    accepted = state.journal.last_lost_above(_number(newest))
    if accepted is not None:
        numbers.append(accepted)
    return max(numbers, default=NO_STEP)


def _fall_back(state: RunState, newest: Newest) -> tuple[Event, ...]:
    """Return the events that end the history of the steps above `newest`."""
    journal = state.journal
    turn = journal.next_turn
    events = [
        Event(turn, "lost", step.number) for step in _given_up(state, newest) if not step.is_own
    ]
    if turn > 1 and _highest_given_up(state, newest) != NO_STEP:
        # A rewind cuts the events up to its own turn. It is recorded only with the next save, so
        # it takes the last turn that exists now, and spares what is reported in between.
        events.append(Event(turn - 1, "rewind", _number(newest)))
    elif state.maybe_lost is not None:
        # These steps may have been deleted on purpose, so their metrics stay in the history.
        for number in journal.steps_above(_number(newest)):
            if journal.expected(number):
                events.append(Event(turn, "delete", number))
    return tuple(events)


def _refuse_to_start_afresh(state: RunState, newest: Newest, step: int) -> None:
    """Raise if a folder without a sound step has once had one, and `step` would start over."""
    if not (newest.passed or state.journal.files or state.maybe_lost is not None):
        return  # The run is new.
    damaged = [other for other in newest.passed if other.kind is Kind.DAMAGED]
    if any(not other.is_lost for other in damaged) and step >= damaged[0].number:
        return  # The user may have rescued the sound leaves of a damaged step, and go on from it.
    error = passed_over.why_not_new(state, newest.passed)
    if error is not None:
        raise error


def _ended_intents(state: RunState, position: Position | None) -> list[Intent]:
    """Return the intents whose processes have died.

    A process on another machine cannot be seen. But a run has one trainer, so a save from another
    machine has ended if its intent was already there when this job last looked.
    """
    ended = []
    for intent in state.journal.intents.values():
        was_there = position is None or intent.name in position.state.journal.intents
        is_elsewhere = not names.is_of_this_machine(intent.name)
        if not intent.is_alive or (intent.action == "saving" and is_elsewhere and was_there):
            ended.append(intent)
    return ended


def rival_message(run: Store, step: int) -> str:
    """Say that another job has saved a step."""
    return (
        f"{run} already has step {step}, which another job has saved since this Run last saved or "
        "resumed. So this one saves and deletes nothing more. End one of the two jobs, or give "
        "each a folder of its own. To go on from the newest step, call run.resume(state)."
    )


def _out_of_order(run: Store, step: int, newest: Step) -> MismatchError:
    if newest.is_anothers:
        cure = ""
    elif newest.number == step:
        cure = f" To replace that step, call run.rewind({step}) first."
    else:
        cure = " To delete the later steps, call run.rewind with the last step to keep, or with -1."
    return MismatchError(
        f"Step {step} cannot be saved, because {run} already has step {newest.number}. To go on "
        f"from there, call run.resume(state). If another job is saving to this one, end one of the "
        f"two. To start afresh, use another folder.{cure}"
    )


# 2. In the background: write, commit, record and prune.


@dataclass(frozen=True)
class CommitTerms:
    """The terms on which a step is committed.

    Attributes:
        number: The step's number.
        time: When `Run.save` was called, in seconds since 1970.
        replaces: What `check_order` has seen under the step's name. If anything else is there at
            the commit, another job has written it, and it is not replaced.
        rules: What the manifest says of the run's rules, as plain data.
        own_saves: The first saves that are this job's. It may replace those too.
    """

    number: int
    time: float
    replaces: Step | None
    rules: Mapping[str, Any]
    own_saves: Set[str]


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
                        saved = _commit_step(self.commit, manifest, self.terms)
                    nbytes = draft.wait_for_commit(manifest)
                log_done("Saved", self.commit.destination.store, nbytes, self.started)
                return self._after_commit(saved, nbytes)
        except BaseException:
            if self.conditions is not None and saved is None:
                pruning.clear_up_quietly(self.conditions.position.state, self._intent)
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
                pruning.clear_up(state, intent)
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
            state, about_settings = retention.store_settings(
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
        pruning.clear_save(state, self._intent, replaces_step=was_step)
        state = state.look_into([saved.name])
        # The same weights keep their reports, which override the metrics in a manifest. So where
        # this call has given a newer value, that is stored as a report too.
        reported = scores_of(state.journal, state.steps.get(saved.name, saved))
        newer = {name: value for name, value in self.metrics.items() if name in reported}
        if newer:
            state, _ = reporting.store_report(state, self.step, newer, saved.first_save)
        return state


def _commit_step(commit: Commit, new: Manifest, terms: CommitTerms) -> Step:
    """Stamp a step's manifest and publish it. Return the step, which is then durable."""
    folder = commit.destination.store
    metadata = decode_value(new.metadata)
    first_save = ""
    old = terms.replaces
    if old is not None and old.kind is Kind.OWN and _has_same_weights(folder, old, new):
        # Saving the same weights again must cost them neither their rank nor their reports.
        metadata["metrics"] = {**old.metrics, **metadata["metrics"]}
        new = dataclasses.replace(new, metadata=encode_value(metadata))
        first_save = old.first_save
    new = dataclasses.replace(new, stamp=Stamp(terms.time, first_save), run_rules=dict(terms.rules))

    occupants = commit.check_files(new)
    stop_trims(folder, occupants.entries)
    replace: Replace = only_if_absent
    if manifest.NAME in occupants.entries:
        if not _may_replace(folder, terms):
            raise _written_by_another_job(folder, terms.number)
        replace = True
    try:
        commit.publish(new, occupants, replace)
    except ExistsError:
        raise _written_by_another_job(folder, terms.number) from None

    files = {file.name: Entry(file.size, terms.time) for file in new.files}
    files[manifest.NAME] = Entry(0, terms.time)
    return as_saved(Step(terms.number, str(terms.number), Kind.OWN, folder, files), new, metadata)


def _may_replace(folder: Store, terms: CommitTerms) -> bool:
    """Tell whether the manifest in a step's folder is the one that was seen, or this job's own."""
    stored = _sound_manifest(folder)
    if stored is None:  # A damaged manifest may be replaced only if something was seen there.
        return terms.replaces is not None
    if terms.replaces is not None and stored.first_save == terms.replaces.first_save:
        return True
    return stored.first_save in terms.own_saves


def _has_same_weights(folder: Store, old: Step, new: Manifest) -> bool:
    stored = _sound_manifest(folder)
    if stored is None or stored.first_save != old.first_save:
        return False
    return _weights(stored) == _weights(new)


def _sound_manifest(folder: Store) -> Manifest | None:
    try:
        return manifest.read(folder)
    except (FileNotFoundError, CorruptError):
        return None


def _written_by_another_job(folder: Store, number: int) -> MismatchError:
    return MismatchError(
        f"Step {number} was not saved, because another job has just written {folder}. End one of "
        "the two jobs, or give each a folder of its own."
    )


def _weights(stored: Manifest) -> Any:
    """Return what is equal in two manifests of the same arrays. Without any, that is the tree."""
    paths = stored.outline.array_paths()
    if not paths:
        return pack(stored.tree.as_fields())
    checksums = stored.checksums_by_array()
    return {
        paths[array]: (spec.shape, spec.dtype, checksums[array])
        for array, spec in enumerate(stored.outline.arrays)
    }
