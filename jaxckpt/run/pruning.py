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
from jaxckpt.run import deleting, recording, retention
from jaxckpt.run.deleting import Deletion
from jaxckpt.run.ordering import Rivals
from jaxckpt.run.retention import KeepRules, Plan
from jaxckpt.runfolder import history, passed_over
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.state import NO_KINDS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.threads import run_all

_RECHECKED = 32
"""How many witnesses are looked into before others go for their sake. The rest are only listed."""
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
    state = state.refresh(Reach.ALL, NO_KINDS)
    expected = state.journal.all_expected()

    def is_recorded(step: Step) -> bool:
        event = expected.get(step.number)
        return event is not None and event.by is not None and event.first_save in step.saves

    own = (step for step in state.steps.values() if step.kind is Kind.OWN and not step.is_open)
    return state.look_into(step.name for step in own if not is_recorded(step))


def update(state: RunState, earlier: RunState, saved: Step, rules: KeepRules) -> RunState:
    """Do what `survey` does, at little cost, given the state after the save before."""
    unsettled = [step.name for step in state.steps.values() if _is_unsettled(step)]
    state = state.look_into(unsettled)
    if rules.keep_all:
        return state
    if _may_lack_steps(state, earlier, saved):
        return survey(state, rules)
    # A report can make a step that stays for good the best one.
    reported = (str(event.step) for event in state.journal.news or () if event.kind == "report")
    return state.look_into(n for n in reported if n in state.names and n not in state.steps)


def _is_unsettled(step: Step) -> bool:
    """Tell whether a step of ours is in a condition that may pass."""
    is_sound = step.kind is Kind.OWN and step.has_all_files and not step.notes.damaged
    return step.is_own and not is_sound


def _may_lack_steps(state: RunState, earlier: RunState, saved: Step) -> bool:
    """Tell whether a step that was left out as settled may matter again."""
    if _weights(state, saved) != _weights(earlier, saved):
        return True
    if state.journal.damaged != earlier.journal.damaged or state.rules != earlier.rules:
        return True
    for event in state.journal.news or ():
        step = earlier.steps.get(str(event.step)) if event.kind == "report" else None
        known = history.metrics_of(earlier.journal, step) if step else {}
        if any(known.get(name, value) != value for name, value in event.metrics.items()):
            return True
    return False


def _weights(state: RunState, but: Step) -> set[str]:
    own = (step for step in state.steps.values() if step.kind is Kind.OWN)
    return {step.first_save for step in own if step.name != but.name}


def prune(
    state: RunState,
    earlier: RunState | None,
    saved: Step,
    rules: KeepRules,
    intent: Intent,
    rivals: Rivals,
) -> tuple[RunState, PruningReport]:
    """Record a step that has become durable, and delete what that makes needless.

    Args:
        earlier: The state after the save before, whose steps are all on record.
        rivals: Nothing is deleted once another job has saved to the run.
    """
    state, plan = _checked_plan(state, saved, rules)
    deletions = [one for one in plan.deletions if _may_go(state, one)]
    if deletions and rivals.look(state):
        deletions = []

    seen = earlier.steps if earlier else {}
    looked_at = [step for name, step in state.steps.items() if step is not seen.get(name)]
    older = {step.name: step for step in (*looked_at, *(one.step for one in deletions))}
    older.pop(saved.name, None)
    turn = state.journal.next_turn
    events = recording.missing_events(state, older.values())
    events.append(Event(turn, "save", saved.number, saved.first_save, saved.metrics))
    state = recording.record(state, events + [one.as_event(turn, intent) for one in deletions])

    state, plan, deleted = _delete(state, rules, plan, deletions, rivals)
    state = deleting.finish(state, intent, has_deleted=bool(deleted))
    # The deletions that were not carried out are taken back.
    spared = (state.steps.get(one.step.name) for one in deletions)
    state = recording.record(state, recording.missing_events(state, filter(None, spared)))
    for step in looked_at:
        if step.name in state.steps:
            _tidy(state, state.steps[step.name], is_newest=step.name == saved.name)
    deleting.clear_journal_drafts(state)
    if earlier is None:
        deleting.clear_empty_folders(state)
    report = _report(state, rules, plan, deleted)
    return state.without(_of_no_further_use(state, plan, saved)), report


def _checked_plan(state: RunState, saved: Step, rules: KeepRules) -> tuple[RunState, Plan]:
    """Return a plan that rests on no step which was last seen before this save."""
    checked, plan = {saved.number}, retention.plan(state, rules)
    while True:
        involved = [*plan.witnesses[:_RECHECKED], *(one.step.number for one in plan.deletions)]
        unchecked = [number for number in involved if number not in checked]
        if not unchecked or not (plan.deletions or plan.last_finite):
            return state, plan
        before, state = state, state.look_into(map(str, unchecked))
        checked.update(unchecked)
        if _weights(state, saved) != _weights(before, saved):
            state = survey(state, rules)
            checked.update(step.number for step in state.steps.values())
        if _facts(state) != _facts(before):
            plan = retention.plan(state, rules)


def _facts(state: RunState) -> list[object]:
    """Return what a plan depends on, and a look can change."""
    steps = [(s.name, s.kind, s.save, s.has_all_files, s.notes) for s in state.steps.values()]
    return [state.journal, *steps]


def _is_in_use(state: RunState, step: Step) -> bool:
    """Tell whether a follower holds a step, or a change to it has not been cleared up."""
    return step.is_held or any(one.step == step.number for one in state.journal.intents.values())


def _delete(
    state: RunState,
    rules: KeepRules,
    plan: Plan,
    deletions: Sequence[Deletion],
    rivals: Rivals,
) -> tuple[RunState, Plan, list[int]]:
    """Carry out the deletions that a last look still allows.

    A follower makes its hold and then reads the journal, and here the order is the other way round.
    So one of the two always sees the other.
    """
    at_once = 1 if state.store.path else state.store.writers  # Only requests gain by that.
    deleted, doomed = list[int](), {one.step.number for one in deletions}
    for start in range(0, len(deletions), at_once):
        group = deletions[start : start + at_once]
        before, state = state, state.look_into(one.step.name for one in group)
        # A follower reports before it lets go, so the reports are read after the holds.
        state = state.refresh(Reach.JOURNAL)
        if _has_news(state, before):
            plan = retention.plan(state, rules)
            doomed = {one.step.number for one in plan.deletions}
        if rivals.look(state):
            break
        free = [one for one in group if one.step.number in doomed and _may_go(state, one)]
        run_all(functools.partial(_remove, state), free, at_once)
        state = state.without(one.step.name for one in free)
        deleted += [one.step.number for one in free]
        context.pulse()
    return state, plan, deleted


def _has_news(state: RunState, before: RunState) -> bool:
    now, then = state.journal, before.journal
    is_same = now.files.keys() == then.files.keys() and now.damaged == then.damaged
    return not is_same or state.settings is None


def _may_go(state: RunState, deletion: Deletion) -> bool:
    now = state.steps.get(deletion.step.name)
    if now is None or now.kind is not Kind.OWN:
        return False
    return now.save == deletion.step.save and not _is_in_use(state, now)


def _remove(state: RunState, deletion: Deletion) -> None:
    deleting.remove(state, deletion, state.steps[deletion.step.name])


def _tidy(state: RunState, step: Step, *, is_newest: bool) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # It is gone, or locked.
        deleting.clear_litter(state, step)
        recording.update_notes(state, step, is_newest=is_newest)


def _of_no_further_use(state: RunState, plan: Plan, saved: Step) -> list[str]:
    not_ours = (step for step in state.steps.values() if not step.is_own)
    names = [*map(str, plan.settled), *(s.name for s in not_ours if s.number < saved.number)]
    names += [s.name for s in state.steps.values() if s.kind is Kind.OWN and not s.is_open]
    return [name for name in names if name != saved.name]


def _report(state: RunState, rules: KeepRules, plan: Plan, deleted: list[int]) -> PruningReport:
    unreachable = (step for step in state.entries() if step.kind is Kind.UNREACHABLE)
    report = PruningReport(
        deleted=deleted,
        last_finite=plan.last_finite,
        has_score=plan.has_score,
        unscored=len(plan.unscored) if plan.waiting else 0,
        out_of_reach=[] if rules.keep_all else list(map(str, unreachable)),
        damage=passed_over.damage_warnings(state),
    )
    if report.unscored < UNSCORED_WORTH_A_WARNING:
        return report
    return dataclasses.replace(report, metric_names=sorted(state.journal.metric_names()))
