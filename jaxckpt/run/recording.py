"""Keep the journal and the steps' notes in line with each other, and add reports to both."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from jaxckpt.run.opening import open_run
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.history import recorded_scores, score_values, scores_of
from jaxckpt.runfolder.notes import latest_scores, write_notes
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import names
from jaxckpt.tree.values import pack


def record_events(state: RunState, events: Sequence[Event]) -> RunState:
    """Make some events durable in the journal."""
    if not events:
        return state
    return dataclasses.replace(state, journal=state.journal.with_events(events))


def missing_events(state: RunState, steps: Iterable[Step]) -> list[Event]:
    """Return what the journal lacks of some steps: those of a copy, or of a job that was killed."""
    journal = state.journal
    turn = journal.next_turn
    events = []
    for step in steps:
        if step.kind is not Kind.OWN or not step.is_open:
            continue
        deleter = journal.deleter_of(step.number)
        if deleter is not None and deleter.is_alive:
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
    """Return a report of a step's scores, if its notes have some that the journal lacks."""
    if not step.notes.scores:
        return []
    recorded = recorded_scores(state.journal, step.number, step.first_save)
    scores = score_values(latest_scores(recorded, step.notes.scores))
    if _are_equal(scores, score_values(recorded)):
        return []
    return [Event(next_turn_for(state, step), "report", step.number, step.first_save, scores)]


def _are_equal(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    # The packed bytes are compared, since a metric that is NaN does not equal itself.
    return pack(sorted(first.items())) == pack(sorted(second.items()))


def next_turn_for(state: RunState, step: Step) -> int:
    """Return the turn for a new report on a step.

    The journal of a copy may have started anew, so the step's notes can have higher turns.
    """
    return max([state.journal.next_turn, *(turn + 1 for turn, _ in step.notes.scores.values())])


def update_notes(state: RunState, step: Step, *, is_newest: bool = False) -> None:
    """Write into a step's notes what a copy of the run without hidden files would lack of it.

    Args:
        is_newest: Whether such a copy would take the run's rules from this step.
    """
    if step.kind is not Kind.OWN or not step.is_open:
        return
    old = step.notes
    pinned = state.settings.pinned if state.settings else {}
    new = dataclasses.replace(
        old,
        scores=scores_of(state.journal, step),
        is_pinned=old.is_pinned or pinned.get(step.number) == step.first_save,
    )
    if is_newest and state.has_settings and (old.rules or step.rules) != state.rules:
        new = dataclasses.replace(new, rules=state.rules)
    has_same_scores = _are_equal(score_values(new.scores), score_values(old.scores))
    is_unchanged = has_same_scores and new.is_pinned == old.is_pinned and new.rules == old.rules
    if is_unchanged or step.is_link:
        return
    # A step that is read-only cannot be deleted either, so it needs no notes to protect it.
    with contextlib.suppress(PermissionError):
        write_notes(step.folder, step.first_save, new)


def store_report(
    state: RunState,
    number: int,
    metrics: Mapping[str, float],
    evaluated: str | None = None,
    *,
    is_trainer: bool = False,
) -> tuple[RunState, bool]:
    """Store an evaluation's metrics in the journal, and in the notes of their step.

    Args:
        evaluated: The first save of the weights that were measured, if that is known.
        is_trainer: Whether the caller also saves steps. It may then have measured the weights in
            its memory, and not those of a damaged step with the same number.

    Returns:
        The new state, and whether it is known which saved weights the metrics belong to.
    """
    name = str(number)
    state = state.refresh(Reach.JOURNAL).look_into([name])
    step = state.steps.get(name)
    if step is not None and step.kind is Kind.UNREACHABLE and step.error and evaluated is None:
        raise step.error
    if step is not None and step.kind is Kind.OWN:
        first_save = step.first_save
    else:
        is_of_damaged_step = step is not None and step.kind is Kind.DAMAGED and not is_trainer
        step = None
        if not state.journal.files:  # Before a journal is begun, check that the path can be a run.
            state = open_run(state)
        evaluated = evaluated or _save_under_way(state, number)
        first_save = _last_save(state, number, also_if_cut=is_of_damaged_step)
    if not metrics:
        return state, True
    turn = next_turn_for(state, step) if step else state.journal.next_turn
    event = Event(turn, "report", number, evaluated or first_save, metrics)
    state = dataclasses.replace(state, journal=state.journal.with_report(event))
    if step is not None:
        with contextlib.suppress(FileNotFoundError):  # The step has just been deleted.
            update_notes(state, step)
    return state, step is not None or evaluated is not None


def _save_under_way(state: RunState, number: int) -> str | None:
    """Return the name of a save of a step that a live process on this machine is making.

    One on another machine may have been killed, and the trainer be about to save the step anew.
    """
    for intent in state.journal.intents.values():
        is_its_save = intent.action == "saving" and intent.step == number
        if is_its_save and names.is_of_this_machine(intent.name) and intent.is_alive:
            return intent.name
    return None


def _last_save(state: RunState, number: int, *, also_if_cut: bool) -> str:
    """Return the first save of the weights that a step had last, or the empty string.

    Args:
        also_if_cut: Whether a save counts that a rewind has cut from the history.
    """
    if also_if_cut:
        saves = [event for event in state.journal.fate_of(number) if event.is_durable]
    else:
        saves = state.journal.saves_of(number)
    return saves[-1].first_save if saves else ""
