"""The durable save of one step, as a queue's worker runs it.

`StepSave.finish` checks the step's order (`standing.py`), declares an intent, writes the data, and
commits it only over what that check has seen. Then it hands over to `pruning`. Every process writes
its share of the data, and process 0 alone does all the rest.
"""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CheckpointError, CorruptError, ExistsError, MismatchError
from jaxckpt.native import manifest
from jaxckpt.native.commit import Commit, Draft
from jaxckpt.native.manifest import Manifest, Stamp
from jaxckpt.native.plan import SavePlan
from jaxckpt.run import pruning, reporting, retention
from jaxckpt.run.pruning import PruningReport, RivalDetector, stop_trims
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.standing import (
    CheckedOrder,
    OrderVerdict,
    Position,
    SaveConditions,
    Standing,
    agree_on_order,
)
from jaxckpt.runfolder.journal import Intent
from jaxckpt.runfolder.state import (
    Reach,
    RunState,
    missing_events,
    record_events,
)
from jaxckpt.runfolder.steps import Kind, Step, as_saved, scores_of, write_damage_marks
from jaxckpt.runtime import context
from jaxckpt.runtime.context import log_done
from jaxckpt.sources.base import Source
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry, Replace, only_if_absent
from jaxckpt.stores.destination import Destination
from jaxckpt.tree.encoding import decode_value, encode_value, pack


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of a `Run` that bear on each durable save. `metadata` is the run's, or None."""

    run: Store
    rules: KeepRules
    incremental: bool
    compress: bool
    metadata: Any


@dataclass(frozen=True)
class SaveRequest:
    """What one call of `Run.save` has asked for, beside the state.

    Attributes:
        time: When it was made, in seconds since 1970.
        started: The same by `time.monotonic`.
        reported: What this host has reported for the step before it was there.
        number: That of the attempt's newest local save, if the run has a local tier.
    """

    step: int
    time: float
    started: float
    metrics: Mapping[str, float]
    reported: Mapping[str, float]
    number: int = 0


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
        metrics: Those of the step, with what has been reported for it.
    """

    number: int
    time: float
    replaces: Step | None
    rules: Mapping[str, Any]
    own_saves: Set[str]
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Outcome:
    """A step that is durable. All but its time is the same on every host.

    Attributes:
        ended: When it was durable and older steps had gone, by `time.monotonic`.
        pruned: What pruning has seen, if it ended.
        warnings: What went wrong or has changed on the way, without costing the step.
    """

    step: int
    nbytes: int
    ended: float
    pruned: PruningReport | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Refusal:
    """A step that was not saved, though the run can go on. The next call is due in its place."""

    step: int
    reason: str

    @property
    def warning(self) -> str:
        """What the user is told."""
        return (
            f"Step {self.step} is not saved, because {self.reason}. The next call of save "
            "is due in its place. If none follows, move that out of the run and save again."
        )


@dataclass(frozen=True)
class StepSave:
    """One step that is to become durable. Saving it changes the folder and the job's `standing`.

    Attributes:
        plan: Which pieces of the state this process writes.
        source: Its copy of those, which is closed once they are written.
        checked: The check of the step's order, if the caller has made it already.
        file_bytes: As in `Destination`.
    """

    options: SaveOptions
    standing: Standing
    request: SaveRequest
    plan: SavePlan
    source: Source
    checked: CheckedOrder | None = None
    file_bytes: int | None = None

    def finish(self) -> Outcome | Refusal:
        """Check, write, commit and prune. No host returns before process 0 has done all four."""
        request = self.request
        with self.source:
            checked = self.checked or agree_on_order(
                self.options.run, self.standing, request.step, request.reported
            )
            if checked.verdict.obstacle is not None:
                self.standing.has_news = True
                return Refusal(request.step, checked.verdict.obstacle)
            return _CheckedSave(self, checked).finish()


class _CheckedSave:
    """The rest of a `StepSave`, once its step is known to come next.

    Attributes:
        conditions: What process 0 has seen of the folder. The others have None.
        earlier: The state after the job's last save, if that has all the steps that matter.
    """

    def __init__(self, save: StepSave, checked: CheckedOrder) -> None:
        self.step = save.request.step
        self.rules = save.options.rules
        self.conditions = checked.conditions
        self.commit = Commit(_destination(save, checked.verdict), names.new_name(), sweeps=False)
        self.terms = _terms(save, checked)
        self.earlier: RunState | None = None
        before = save.standing.position
        if before is not None and before.is_surveyed:
            self.earlier = before.state
        self._save = save
        self._intent = Intent("saving", self.step, self.commit.save)

    def finish(self) -> Outcome:
        save = self._save
        standing = save.standing
        standing.own_saves.add(self.commit.save)
        if self.conditions is not None:  # This is where the job stands if the save fails.
            standing.position = dataclasses.replace(self.conditions.position, is_surveyed=False)
        saved: Step | None = None
        try:
            with names.new_save(self.commit.save):
                if self.conditions is not None:
                    journal = self.conditions.position.state.journal
                    with context.meeting().keeping_alive():
                        standing.claim_line(journal, self.conditions.line, save.request.number)
                        self._prepare(self.conditions)
                with save.source, Draft(save.plan, save.source, self.commit) as draft:
                    part = draft.write_part()
                    manifest = draft.gather_manifest(part)
                    if manifest is not None:
                        saved = _commit_step(self.commit, manifest, self.terms)
                    nbytes = draft.wait_for_commit(manifest)
                log_done("Saved", self.commit.destination.store, nbytes, save.request.started)
                return self._after_commit(saved, nbytes)
        except BaseException:
            if self.conditions is not None and saved is None:
                pruning.clear_up_quietly(self.conditions.position.state, self._intent)
            raise

    def _after_commit(self, saved: Step | None, nbytes: int) -> Outcome:
        """Let process 0, which alone has the `saved` step, record it and prune, and tell all."""
        meeting = context.meeting()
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
            self._save.standing.position = position
        fields = None if report is None else vars(report)
        fields, rival, warnings = meeting.broadcast([fields, rival, warnings])
        report = None if fields is None else PruningReport(**fields)
        if rival is not None:
            self._save.standing.rival = rival
            self._save.standing.has_news = True
        return Outcome(self.step, nbytes, time.monotonic(), report, tuple(warnings))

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
                state, saved, self.rules, self._save.options.metadata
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
        newer = {name: value for name, value in self.terms.metrics.items() if name in reported}
        if newer:
            state, _ = reporting.store_report(state, self.step, newer, saved.first_save)
        return state


def _destination(save: StepSave, verdict: OrderVerdict) -> Destination:
    options = save.options
    base = options.run.child(verdict.base) if options.incremental and verdict.base else None
    return Destination(
        options.run.child(str(save.request.step)),
        base=base,
        compress=options.compress,
        beside_others=True,
        base_required=False,
        file_bytes=save.file_bytes,
    )


def _terms(save: StepSave, checked: CheckedOrder) -> CommitTerms:
    replaces = None
    rules = {}
    if checked.conditions is not None:  # This is process 0, which alone commits.
        replaces = checked.conditions.replaces
        rules = retention.rules_to_carry(checked.conditions.position.state, save.options.rules)
    return CommitTerms(
        number=save.request.step,
        time=save.request.time,
        replaces=replaces,
        rules=rules,
        own_saves=save.standing.own_saves,
        metrics={**checked.verdict.reported, **save.request.metrics},
    )


def _commit_step(commit: Commit, new: Manifest, terms: CommitTerms) -> Step:
    """Stamp a step's manifest and publish it. Return the step, which is then durable."""
    folder = commit.destination.store
    metadata = decode_value(new.metadata)
    first_save = ""
    metrics = dict(terms.metrics)
    old = terms.replaces
    if old is not None and old.kind is Kind.OWN and _has_same_weights(folder, old, new):
        # Saving the same weights again must cost them neither their rank nor their reports.
        metrics = {**old.metrics, **metrics}
        first_save = old.first_save
    if metrics != metadata["metrics"]:
        metadata["metrics"] = metrics
        new = dataclasses.replace(new, metadata=encode_value(metadata))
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
