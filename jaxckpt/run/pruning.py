"""After a save: bring the state up to date, record the step, and delete what no rule keeps.

Only process 0 does this. A run's steps are read once, at its first save. From then on the state
holds only those on which later choices depend, so that a save costs the same in a long run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxckpt import context
from jaxckpt.run import deleting, retention
from jaxckpt.run.deleting import Deletion
from jaxckpt.run.ordering import RivalDetector
from jaxckpt.run.recording import missing_events, record_events, update_notes
from jaxckpt.run.retention import KeepRules, Plan
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.history import metrics_of
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.passed_over import damaged_records
from jaxckpt.runfolder.state import NO_KINDS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.threads import run_all

_RECHECKED_WITNESSES = 32
"""How many of a plan's witnesses are read again before it is carried out. Of the rest, it is only
known that the run's folder lists them."""
UNSCORED_WORTH_A_WARNING = 10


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
    for event in state.journal.news or ():
        step = earlier.steps.get(str(event.step))
        if event.kind == "report" and step is not None:
            known = metrics_of(earlier.journal, step)
            if any(known.get(name, value) != value for name, value in event.metrics.items()):
                return True
    return False


def _other_weights(state: RunState, saved: Step) -> set[str]:
    """Return the first saves of our sound steps, but for the one that has just been saved."""
    own = (step for step in state.steps.values() if step.kind is Kind.OWN)
    return {step.first_save for step in own if step.name != saved.name}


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
    state = deleting.end_intent(state, intent, has_deleted=bool(deleted))
    # A step that was spared at the last moment is on record as deleted. Record it as found again.
    planned = [deletion.step.name for deletion in deletions]
    spared = [state.steps[name] for name in planned if name in state.steps]
    state = record_events(state, missing_events(state, spared))

    for step in newly_read:
        if step.name in state.steps:
            _tidy(state, state.steps[step.name], is_newest=step.name == saved.name)
    deleting.clear_journal_drafts(state)
    if earlier is None:
        deleting.clear_empty_folders(state)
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
    deleting.remove_step(state, deletion, state.steps[deletion.step.name])


def _tidy(state: RunState, step: Step, *, is_newest: bool) -> None:
    """Clear a step's litter and bring its notes up to date, unless it is gone or read-only."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        deleting.clear_litter(state, step)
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
