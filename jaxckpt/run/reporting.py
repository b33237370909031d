"""`run.report`: store an evaluation's metrics, tied to the weights that they were measured on."""

import contextlib
import dataclasses
from collections.abc import Mapping

from jaxckpt.runfolder.journal import Event
from jaxckpt.runfolder.state import Reach, RunState, next_turn_for, open_run, update_notes
from jaxckpt.runfolder.steps import Kind
from jaxckpt.stores import names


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
