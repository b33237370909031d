"""Keep the journal and the steps' notes in line with each other, and add reports to both."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from jaxckpt.run.opening import open_run
from jaxckpt.runfolder import history, notes
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import names
from jaxckpt.tree.values import pack


def record(state: RunState, events: Sequence[Event]) -> RunState:
    """Make some events durable."""
    if not events:
        return state
    return dataclasses.replace(state, journal=state.journal.with_events(events))


def missing_events(state: RunState, steps: Iterable[Step]) -> list[Event]:
    """Return what the journal lacks of some steps: those of a copy, or of a job that was killed."""
    journal, events = state.journal, []
    turn = journal.next_turn
    for step in steps:
        deleter = journal.deleter_of(step.number)
        if step.kind is not Kind.OWN or not step.is_open or (deleter and deleter.is_alive):
            continue
        known = journal.expected(step.number)
        is_known = known is not None and known.by is not None and _describes(known, step)
        if not is_known:
            events.append(Event(turn, "found", step.number, step.first_save, dict(step.metrics)))
        events += _reports_in_notes_alone(state, step)
    return events


def _describes(event: Event, step: Step) -> bool:
    return event.first_save == step.first_save and _are_equal(event.metrics, step.metrics)


def _reports_in_notes_alone(state: RunState, step: Step) -> list[Event]:
    if not step.notes.scores:
        return []
    recorded = history.recorded_scores(state.journal, step.number, step.first_save)
    scores = history.values(notes.latest(recorded, step.notes.scores))
    if _are_equal(scores, history.values(recorded)):
        return []
    return [Event(_turn_after(state, step), "report", step.number, step.first_save, scores)]


def _are_equal(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    return pack(sorted(first.items())) == pack(sorted(second.items()))  # NaN equals itself only so.


def _turn_after(state: RunState, step: Step) -> int:
    """The journal of a copy may start anew, so a step's notes can be ahead of it."""
    return max([state.journal.next_turn, *(turn + 1 for turn, _ in step.notes.scores.values())])


def update_notes(state: RunState, step: Step, *, is_newest: bool = False) -> bool:
    """Give a step what a copy without hidden files would lack of it. Tell whether it lacked any."""
    if step.kind is not Kind.OWN or not step.is_open:
        return False
    old, pinned = step.notes, state.settings.pinned if state.settings else {}
    new = dataclasses.replace(
        old,
        scores=history.scores_of(state.journal, step),
        is_pinned=old.is_pinned or pinned.get(step.number) == step.first_save,
    )
    if is_newest and state.has_settings and (old.rules or step.rules) != state.rules:
        new = dataclasses.replace(new, rules=state.rules)
    has_scores = _are_equal(history.values(new.scores), history.values(old.scores))
    if (has_scores and (new.is_pinned, new.rules) == (old.is_pinned, old.rules)) or step.is_link:
        return False
    with contextlib.suppress(PermissionError):  # A step that is locked is not deleted either.
        notes.write(step.folder, step.first_save, new)
    return True


def report(
    state: RunState,
    number: int,
    metrics: Mapping[str, float],
    evaluated: str | None = None,
    *,
    is_trainer: bool = False,
) -> tuple[RunState, bool]:
    """Store an evaluation's metrics, and tell whether they have found their weights.

    Args:
        evaluated: The first save that they were measured on, if that is known.
        is_trainer: Whether they may as well be of weights that have not been saved.
    """
    name = str(number)
    state = state.refresh(Reach.JOURNAL).look_into([name])
    step = state.steps.get(name)
    if step is not None and step.kind is Kind.UNREACHABLE and step.error and evaluated is None:
        raise step.error
    if step is None or step.kind is not Kind.OWN:
        is_old_weights = step is not None and step.kind is Kind.DAMAGED and not is_trainer
        state = state if state.journal.files else open_run(state)
        evaluated = evaluated or _save_under_way(state, number)
        step, first_save = None, _last_save(state, number, also_if_cut=is_old_weights)
    else:
        first_save = step.first_save
    if not metrics:
        return state, True
    first_save = evaluated or first_save
    turn = _turn_after(state, step) if step else state.journal.next_turn
    journal = state.journal.with_report(Event(turn, "report", number, first_save, metrics))
    state = dataclasses.replace(state, journal=journal)
    if step is not None:
        with contextlib.suppress(FileNotFoundError):  # The step has just been deleted.
            update_notes(state, step)
    return state, step is not None or evaluated is not None


def _save_under_way(state: RunState, number: int) -> str | None:
    saving = (one for one in state.journal.intents.values() if one.action == "saving")
    # One from another machine may have been killed, and the trainer be about to save the step anew.
    here = (one for one in saving if names.is_of_this_machine(one.name) and one.is_alive)
    return next((one.name for one in here if one.step == number), None)


def _last_save(state: RunState, number: int, *, also_if_cut: bool) -> str:
    """Return the first save of the weights that a step had last, or none."""
    saves = state.journal.saves_of(number)
    if also_if_cut:
        saves = [event for event in state.journal.fate_of(number) if event.is_durable]
    return saves[-1].first_save if saves else ""
