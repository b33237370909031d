"""Delete the steps that no rule keeps, and what killed jobs have left. Only process 0 does this.

Every deletion goes in the same order, and no file but our own is ever touched:

1. An intent is declared. This empty file proves, should the job be killed, that whatever is left of
   the step is debris.
2. The deletion is recorded in the journal, so that no reader takes the step for lost.
3. The step is read once more, and goes only if it is still the one that was meant.
4. The intent is removed.

`prune` does this after each save, and `editing.py` on the user's request. A run's steps are all
read once, at the job's first save. From then on the state holds only those on which later plans
depend, so that a save costs the same in a long run.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.native import manifest
from jaxckpt.run import retention
from jaxckpt.run.retention import Deletion, KeepRules, Plan
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.journal import Change, Event, Intent, Journal, is_writer_alive
from jaxckpt.runfolder.state import (
    NO_KINDS,
    Reach,
    RunState,
    damaged_records,
    missing_events,
    record_events,
    rival_step,
    update_notes,
)
from jaxckpt.runfolder.steps import DAMAGE_MARK, Kind, Metrics, Step, metrics_of, saves_among
from jaxckpt.runtime import context
from jaxckpt.runtime.context import LOGGER, log_done
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.text import printable, without_secrets

UNSCORED_WORTH_A_WARNING = 10
TRIM_DRAFT = "trim"
"""The purpose in the name of a trim's new manifest. Deleting that file stops the trim."""
_RECHECKED_WITNESSES = 32
"""How many of a plan's witnesses are read again before it is carried out. Of the rest, it is only
known that the run's folder lists them."""


@dataclass(frozen=True)
class PruningReport:
    """What a pass has seen that the user may need to hear of. It is plain data.

    Attributes:
        deleted: The steps that have gone.
        last_finite: The steps that stay only because all the others have diverged.
        has_score: Whether some step has the metric of `keep_best`.
        unscored: How many steps wait for that metric, if some stay for this reason alone.
        metric_names: All metrics that the run has seen, if many steps wait.
        out_of_reach: What is wrong with each step that could not be weighed.
        damage: What is wrong with the run's records.
    """

    deleted: list[int] = field(default_factory=list)
    last_finite: list[int] = field(default_factory=list)
    has_score: bool = False
    unscored: int = 0
    metric_names: list[str] = field(default_factory=list)
    out_of_reach: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)


class RivalDetector:
    """Looks out for a second job that saves to the run, whose steps this one must not delete.

    Attributes:
        newest_step: The newest step that another job was seen to have saved.
    """

    def __init__(self, position: int, own_saves: Set[str]) -> None:
        self._position = position
        self._own_saves = own_saves
        self.newest_step: int | None = None

    def has_seen_one(self, state: RunState) -> bool:
        """Tell whether another job has saved to the run, by this state or an earlier one."""
        step = rival_step(state, self._position, self._own_saves)
        if step is not None and (self.newest_step is None or step > self.newest_step):
            self.newest_step = step
        return self.newest_step is not None


# --- Bringing the state up to date after a save ---


def survey(state: RunState, rules: KeepRules) -> RunState:
    """Return the state with every step. Those that the rules or the journal need are open."""
    if not rules.keep_all:
        return state.refresh(Reach.ALL)
    # Nothing will be deleted, so only the steps that the journal lacks have to be opened.
    state = state.refresh(Reach.ALL, NO_KINDS)
    expected = state.journal.all_expected()
    unrecorded = []
    for step in state.steps.values():
        if step.kind is Kind.OWN and not step.is_open:
            event = expected.get(step.number)
            if event is None or event.by is None or event.first_save not in step.saves:
                unrecorded.append(step.name)
    return state.look_into(unrecorded)


def update_survey(state: RunState, earlier: RunState, saved: Step, rules: KeepRules) -> RunState:
    """Do what `survey` does, at little cost, given the `earlier` state after the save before."""
    state = state.look_into([step.name for step in state.steps.values() if _may_recover(step)])
    if rules.keep_all:
        return state
    if _may_lack_steps(state, earlier, saved):
        return survey(state, rules)
    # A report can make a settled step, which the state has dropped, the best one.
    reported = [str(event.step) for event in state.journal.news or () if event.kind == "report"]
    return state.look_into(
        [name for name in reported if name in state.names and name not in state.steps]
    )


def _may_recover(step: Step) -> bool:
    """Tell whether a step of ours is not sound. A repair or the end of a copy may change that."""
    is_sound = step.kind is Kind.OWN and step.has_all_files and not step.notes.damaged
    return step.is_own and not is_sound


def _may_lack_steps(state: RunState, earlier: RunState, saved: Step) -> bool:
    """Tell whether a step that was left out as settled may matter again."""
    if _other_weights(state, saved) != _other_weights(earlier, saved):
        return True
    if state.journal.damaged != earlier.journal.damaged or state.rules != earlier.rules:
        return True
    # If a report has changed a step's score, a settled step may now be better than that one.
    # NaN differs even from itself, so any news with a NaN counts as a change.
    for event in state.journal.news or ():
        step = earlier.steps.get(str(event.step))
        known: Metrics = {}
        if event.kind == "report" and step is not None:
            known = metrics_of(earlier.journal, step)
        if any(known.get(name, value) != value for name, value in event.metrics.items()):
            return True
    return False


def _other_weights(state: RunState, saved: Step) -> set[str]:
    """Return the first saves of our sound steps, but for the one that has just been saved."""
    own = (step for step in state.steps.values() if step.kind is Kind.OWN)
    return {step.first_save for step in own if step.name != saved.name}


# --- Carrying out the plan ---


def prune(
    state: RunState,
    earlier: RunState | None,
    saved: Step,
    rules: KeepRules,
    intent: Intent,
    rivals: RivalDetector,
) -> tuple[RunState, PruningReport]:
    """Record a step that has become durable, and delete the steps that no rule keeps any more.

    Args:
        earlier: The state after the save before, whose steps are all on record.
        intent: That of the save. It covers the deletions too, and ends here.
        rivals: Nothing is deleted once another job has saved to the run.

    Returns:
        The state without the steps that later plans can do without, and what to tell the user.
    """
    state, plan = _checked_plan(state, saved, rules)
    deletions = [deletion for deletion in plan.deletions if _may_go(state, deletion)]
    if deletions and rivals.has_seen_one(state):
        deletions = []

    known = earlier.steps if earlier else {}
    newly_read = [step for name, step in state.steps.items() if step is not known.get(name)]
    state = _record_save(state, saved, newly_read, deletions, intent)

    state, plan, deleted = _delete(state, rules, plan, deletions, rivals)
    state = end_intent(state, intent, has_deleted=bool(deleted))
    # A step that was spared at the last moment is on record as deleted. Record it as found again.
    planned = [deletion.step.name for deletion in deletions]
    spared = [state.steps[name] for name in planned if name in state.steps]
    state = record_events(state, missing_events(state, spared))

    for step in newly_read:
        if step.name in state.steps:
            _tidy(state, state.steps[step.name], is_newest=step.name == saved.name)
    clear_journal_drafts(state)
    if earlier is None:
        clear_empty_folders(state)
    report = _pruning_report(state, rules, plan, deleted)
    return state.without(_of_no_further_use(state, plan, saved)), report


def _record_save(
    state: RunState,
    saved: Step,
    newly_read: Sequence[Step],
    deletions: Sequence[Deletion],
    intent: Intent,
) -> RunState:
    """Write one file of the journal: what it lacks of older steps, the save, and the deletions."""
    older = {step.name: step for step in newly_read}
    for deletion in deletions:
        older[deletion.step.name] = deletion.step
    older.pop(saved.name, None)
    turn = state.journal.next_turn
    events = missing_events(state, older.values())
    events.append(Event(turn, "save", saved.number, saved.first_save, saved.metrics))
    events += [deletion.as_event(turn, intent) for deletion in deletions]
    return record_events(state, events)


def _checked_plan(state: RunState, saved: Step, rules: KeepRules) -> tuple[RunState, Plan]:
    """Return a plan whose deletions and witnesses have all been read again since this save.

    A witness is a kept step for whose sake others go, such as the best one. The state may be hours
    old, and if a witness has been removed or damaged since, another step must stay in its place.
    """
    checked = {saved.number}
    plan = retention.plan(state, rules)
    while True:
        doomed = [deletion.step.number for deletion in plan.deletions]
        involved = plan.witnesses[:_RECHECKED_WITNESSES] + doomed
        unchecked = [number for number in involved if number not in checked]
        if not unchecked or not (plan.deletions or plan.last_finite):
            return state, plan
        before = state
        state = state.look_into([str(number) for number in unchecked])
        checked.update(unchecked)
        if _other_weights(state, saved) != _other_weights(before, saved):
            # A step has gone or changed, and a settled one may have to take its place.
            state = survey(state, rules)
            checked.update(step.number for step in state.steps.values())
        if _plan_inputs(state) != _plan_inputs(before):
            plan = retention.plan(state, rules)


def _plan_inputs(state: RunState) -> list[object]:
    """Return all that a plan depends on and that reading the steps again can change."""
    steps = [
        (step.name, step.kind, step.save, step.has_all_files, step.notes)
        for step in state.steps.values()
    ]
    return [state.journal, *steps]


def _is_in_use(state: RunState, step: Step) -> bool:
    """Tell whether a follower holds a step, or a change to it has not been cleared up."""
    intents = state.journal.intents.values()
    return step.is_held or any(intent.step == step.number for intent in intents)


def _delete(
    state: RunState,
    rules: KeepRules,
    plan: Plan,
    deletions: Sequence[Deletion],
    rivals: RivalDetector,
) -> tuple[RunState, Plan, list[int]]:
    """Carry out the recorded deletions that a last look still allows.

    A follower protects a step with a hold, which is a file in the step's folder. It makes the hold
    and then reads the journal. Here the journal was written first, and the holds are read now. So
    one of the two always sees the other.

    Returns:
        The state, the latest plan, and the steps that have gone.
    """
    at_once = 1 if state.store.path else state.store.writers  # Threads pay off only for a bucket.
    doomed = {deletion.step.number for deletion in deletions}
    deleted: list[int] = []
    for start in range(0, len(deletions), at_once):
        group = deletions[start : start + at_once]
        before = state
        state = state.look_into([deletion.step.name for deletion in group])
        # A follower reports its score before it ends its hold, so reports are read after holds.
        state = state.refresh(Reach.JOURNAL)
        if _has_news(state, before):
            plan = retention.plan(state, rules)
            doomed = {deletion.step.number for deletion in plan.deletions}
        if rivals.has_seen_one(state):
            break
        allowed = [
            deletion
            for deletion in group
            if deletion.step.number in doomed and _may_go(state, deletion)
        ]
        run_all(functools.partial(_remove, state), allowed, at_once)
        state = state.without([deletion.step.name for deletion in allowed])
        deleted += [deletion.step.number for deletion in allowed]
        context.pulse()
    return state, plan, deleted


def _has_news(state: RunState, before: RunState) -> bool:
    """Tell whether the journal has changed, or the settings are damaged. Either voids a plan."""
    return (
        state.journal.files.keys() != before.journal.files.keys()
        or state.journal.damaged != before.journal.damaged
        or state.settings is None
    )


def _may_go(state: RunState, deletion: Deletion) -> bool:
    """Tell whether a step is still the one that the plan meant, and nobody is using it."""
    now = state.steps.get(deletion.step.name)
    if now is None or now.kind is not Kind.OWN:
        return False
    return now.save == deletion.step.save and not _is_in_use(state, now)


def _remove(state: RunState, deletion: Deletion) -> None:
    remove_step(state, deletion, state.steps[deletion.step.name])


def _tidy(state: RunState, step: Step, *, is_newest: bool) -> None:
    """Clear a step's litter and bring its notes up to date, unless it is gone or read-only."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        clear_litter(state, step)
        update_notes(state, step, is_newest=is_newest)


def _of_no_further_use(state: RunState, plan: Plan, saved: Step) -> list[str]:
    """Return the names of the entries that later saves need not carry in their state."""
    unneeded = [str(number) for number in plan.settled]
    for step in state.steps.values():
        is_older_and_not_ours = not step.is_own and step.number < saved.number
        if is_older_and_not_ours or (step.kind is Kind.OWN and not step.is_open):
            unneeded.append(step.name)
    return [name for name in unneeded if name != saved.name]


def _pruning_report(
    state: RunState, rules: KeepRules, plan: Plan, deleted: list[int]
) -> PruningReport:
    unreachable = (step for step in state.entries() if step.kind is Kind.UNREACHABLE)
    report = PruningReport(
        deleted=deleted,
        last_finite=plan.last_finite,
        has_score=plan.has_score,
        unscored=len(plan.unscored) if plan.waiting else 0,
        out_of_reach=[] if rules.keep_all else list(map(str, unreachable)),
        damage=passed_over.damage_warnings(state) if damaged_records(state) else [],
    )
    if report.unscored < UNSCORED_WORTH_A_WARNING:
        return report
    return dataclasses.replace(report, metric_names=sorted(state.journal.metric_names()))


# --- Removing one step ---


def remove_step(state: RunState, deletion: Deletion, step: Step) -> None:
    """Carry out a deletion that the journal has recorded.

    Args:
        state: Its journal was read after `step`, and so has the intent of any save in that folder.
        step: The step as it was read again after the deletion had been recorded.
    """
    folder = step.folder
    started = time.monotonic()
    if LOGGER.isEnabledFor(logging.DEBUG):
        LOGGER.debug("Deleting %s: %s", printable(without_secrets(folder)), deletion.proof)
    if step.is_link:
        os.unlink(folder.location)
        log_done("Deleted the link", folder, 0, started)
        return
    stop_trims(folder, step.files)
    folder.delete([manifest.NAME])
    _remove_files(folder, deletion.saves - _under_way(state, ["saving"]))
    log_done("Deleted", folder, step.nbytes, started)


def _remove_files(folder: Store, saves: Set[str]) -> None:
    """Remove the files of some saves from a folder whose manifest has gone.

    Our drafts, holds, notes and marks go too, unless the step has been saved anew meanwhile.
    """
    files = folder.list()
    doomed_saves = set(saves)
    is_saved_anew = manifest.NAME in files
    if is_saved_anew:
        doomed_saves.discard(manifest.current_save(folder) or "")
    doomed = [name for name in files if names.save_of(name) in doomed_saves]
    if not is_saved_anew:
        newer = saves_among(files) - doomed_saves
        scratch = [
            name for name in files if names.is_scratch(name) and names.save_of(name) not in newer
        ]
        doomed = list({*doomed, *scratch, *filter(names.is_notes, files), *_marks(files)})
    doomed = [name for name in doomed if not files[name].is_folder]
    if files:
        folder.sync()  # A loss of power must not bring the manifest back without its data.
    folder.delete(doomed)
    if len(doomed) < len(files):  # The folder stays, so syncing its parent would not be enough.
        folder.sync()
    folder.remove_if_empty()


def stop_trims(folder: Store, files: Mapping[str, Entry]) -> None:
    """Make each trim of a step fail that is about to publish, by deleting its draft.

    A trim that has no draft yet will see the caller's intent, and give up by itself.
    """
    suffix = names.scratch_file("", TRIM_DRAFT)
    folder.delete([name for name in files if name.endswith(suffix)])


def _under_way(state: RunState, actions: Container[Change]) -> set[str]:
    """Return the names of the intents of some kinds whose processes may be alive."""
    intents = state.journal.intents.values()
    return {intent.name for intent in intents if intent.action in actions and intent.is_alive}


def _marks(files: Mapping[str, Entry]) -> list[str]:
    return [name for name in files if name.startswith(DAMAGE_MARK)]


# --- Intents, and the debris that they account for ---


@contextlib.contextmanager
def declared_intent(state: RunState, action: Change, step: int) -> Iterator[Intent]:
    """Yield a durable intent, and clear up after it, however the block ends."""
    intent = Intent(action, step, names.new_name())
    try:
        with names.new_save(intent.name):
            state.journal.declare(intent)
            yield intent
    finally:
        clear_up_quietly(state, intent)


def end_intent(state: RunState, intent: Intent, *, has_deleted: bool) -> RunState:
    """Remove an intent whose change is complete."""
    if has_deleted:
        # A loss of power must not bring deleted files back once the intent, which shows that they
        # are debris, has gone.
        state.store.sync()
    return state.with_journal(state.journal.without_intent(intent))


def clear_up_quietly(state: RunState, intent: Intent) -> None:
    """Clear up after an intent of this process. What fails now is left to a later save."""
    # If publishing has failed midway, the manifest may yet arrive, and will need the data files.
    if names.has_ended(intent.name):
        with contextlib.suppress(OSError, CheckpointError):
            clear_up(state.refresh(Reach.JOURNAL), intent)
            state.journal.folder.remove_if_empty()


def clear_up(state: RunState, intent: Intent) -> RunState:
    """Remove what an intent that has ended was still to remove, and then the intent."""
    journal = state.journal
    if intent.action != "deleting":
        clear_save(state, intent)
    for event in journal.events():
        if event.by == intent.name and journal.last_event(event.step) == event:
            _finish_deletion(state, event)
    return end_intent(state, intent, has_deleted=True)


def _finish_deletion(state: RunState, event: Event) -> None:
    """Remove what is left of a step whose deletion was cut short after its manifest had gone."""
    name = str(event.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
    elif step.kind in (Kind.UNFINISHED, Kind.NONE) and not step.is_link:
        _remove_files(step.folder, set(event.first_save.split()))


def clear_save(state: RunState, intent: Intent, *, replaces_step: bool = False) -> None:
    """Remove the files of a save or a trim that has failed, or those that it has replaced.

    Args:
        replaces_step: Whether the caller knows that the folder held a step before. Without such
            proof, the data files of other saves stay, since they may be part of an unfinished copy.
    """
    name = str(intent.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
        return
    if not step.is_own or step.kind is Kind.UNREACHABLE or step.is_link:
        return
    folder = step.folder
    own_files = [file for file in step.files if names.save_of(file) == intent.name]
    # The drafts go first. Should the intent's process be alive after all, it cannot publish now.
    folder.delete([file for file in own_files if names.is_scratch(file)])
    # The files were listed first, now come the intents, and then the manifest. So the writer of
    # each listed file still has its intent, or has published by now, or never will.
    spared = {intent.name, *_under_way(state.refresh(Reach.JOURNAL), ("saving", "trimming"))}
    try:
        current = manifest.current_save(folder)
    except CorruptError:  # It may be this very save's manifest, so its data must stay.
        return
    if current == intent.name:
        replaced = []
        if replaces_step or _has_replaced_a_step(state.journal, intent):
            old_saves = step.saves - spared
            replaced = [file for file in step.files if names.save_of(file) in old_saves]
        folder.delete([*replaced, *_marks(step.files)])
    elif current is not None or step.kind is Kind.UNFINISHED:
        folder.delete(own_files)
    folder.sync()
    folder.remove_if_empty()


def _has_replaced_a_step(journal: Journal, intent: Intent) -> bool:
    """Tell whether a step is known to have been in the folder to which an intent has published."""
    if intent.action == "trimming":
        return True
    earlier = [event for event in journal.fate_of(intent.step) if event.first_save != intent.name]
    return bool(earlier) and earlier[-1].is_durable


# --- Litter: small files of ours that need no intent to go ---


def clear_litter(state: RunState, step: Step) -> None:
    """Remove the holds and drafts of dead processes, and the marks of a step that is repaired."""
    if step.kind not in (Kind.OWN, Kind.NONE):
        return
    litter = [name for name in step.litter if _is_abandoned(state, step, name)]
    if step.kind is Kind.OWN and step.is_open:
        litter += _marks(step.files)
    if litter and not step.is_link:
        step.folder.delete(litter)
        step.folder.remove_if_empty()


def _is_abandoned(state: RunState, step: Step, name: str) -> bool:
    """Tell whether a file is the notes of a deleted step, or a temporary one of a dead process."""
    if names.is_notes(name):
        last = state.journal.last_event(step.number)
        return step.kind is Kind.NONE and last is not None and not last.is_durable
    return not is_writer_alive(name, step.files[name])


def clear_empty_folders(state: RunState) -> None:
    """Remove the folders of deleted steps that have stayed behind, among those that are listed."""
    for name in state.names - state.steps.keys():
        last = state.journal.last_event(int(name)) if name.isdecimal() else None
        if last is not None and last.kind == "delete":
            state.store.child(name).remove_if_empty()


def clear_journal_drafts(state: RunState) -> None:
    """Remove what killed writers have left in the journal's folder."""
    abandoned = [
        name
        for name, entry in state.journal.others.items()
        if names.is_scratch(name) and not is_writer_alive(name, entry)
    ]
    state.journal.folder.delete(abandoned)
