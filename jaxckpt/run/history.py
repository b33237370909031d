"""A run's metrics over time: what its steps hold, and what its journal adds to that."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxckpt.formats.shared import step_names
from jaxckpt.run.retention import best_steps
from jaxckpt.runfolder import journal as journals
from jaxckpt.runfolder import steps
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.settings import Best
from jaxckpt.runfolder.steps import Kind, RunFolder, Step
from jaxckpt.stores import Store
from jaxckpt.text import printable
from jaxckpt.threads import run_all
from jaxckpt.tree.values import pack

Curves = dict[str, dict[str, np.ndarray]]


def last_save(journal: Journal, number: int) -> Event | None:
    """Return what the journal has of the latest save of a step."""
    return _last_save(journal.events_of(number))


def _last_save(events: Sequence[Event]) -> Event | None:
    return next((event for event in reversed(events) if event.kind == "save"), None)


def _opened(run: Store, number: int) -> Step:
    return steps.opened(steps.look_again(run, number))


def with_reports(journal: Journal, step: Step) -> Step:
    """Return an opened step with the metrics that have been reported for that very save."""
    metrics = step.metrics
    # Another library's step has no save of ours, and so neither has a report for it.
    for event in journal.events_of(step.number) if step.first_save or step.is_anothers else ():
        if event.kind == "report" and event.first_save == step.first_save:
            metrics = {**metrics, **event.metrics}
    return step if metrics is step.metrics else dataclasses.replace(step, metrics=metrics)


def record(journal: Journal, opened: Iterable[Step]) -> Journal:
    """Add to the journal those of some opened steps that it does not have as they are."""
    turn, events = journal.next_turn, []
    for step in (step for step in opened if step.kind is Kind.OWN and step.save):
        event = Event(turn, "save", step.number, step.first_save, dict(step.metrics), None)
        known = last_save(journal, step.number)
        if known is None or pack(known[1:]) != pack(event[1:]):  # NaN equals itself only so.
            events.append(event)
    return journal.with_events(events) if events else journal


def report(run: Store, number: int, metrics: Mapping[str, float], evaluated: str | None) -> None:
    """Store an evaluation's metrics. `evaluated` is the first save that it was of, if known."""
    journal, first_save = journals.read(run), evaluated
    if first_save is None:
        step = _opened(run, number)
        if step.kind is Kind.UNREACHABLE and step.error:
            raise step.error
        saved = last_save(journal, number)
        first_save = step.first_save or (saved.first_save if saved else "")
    journal.with_report(Event(journal.next_turn, "report", number, first_save, metrics))


def cut(run: Store, number: int) -> None:
    """Forget what has been saved and reported for the steps after one."""
    journal = journals.read(run)
    if any(step > number and journal.events_of(step) for step in journal.steps()):
        journal.with_events([Event(journal.next_turn, "rewind", number, "", {})])


def unrecorded(journal: Journal) -> list[Step]:
    """Open the steps that the journal may lack: the newest, a copied one, another library's."""
    run = journal.run
    parsed = {name: one for name in run.names() if (one := step_names.parse(name))}
    numbers, found = sorted(one.number for one in parsed.values() if one.is_ours), list[Step]()
    # A kill may have come between the newest step's second save and the journal's.
    while numbers and not (found and found[-1].kind is Kind.OWN):
        found.append(_opened(run, numbers.pop()))
    lacking = [number for number in numbers if last_save(journal, number) is None]
    found = [*run_all(lambda n: _opened(run, n), lacking, run.readers), *reversed(found)]
    others = {name for name, one in parsed.items() if not one.is_ours}
    if others := others | {step.name for step in found if step.kind is Kind.NONE}:
        folder = RunFolder(run)
        names = [name for name in folder.names() if name in others]
        found += run_all(lambda name: steps.opened(folder.look(name)), names, run.readers)
    return found


def best(journal: Journal, opened: Iterable[Step], rule: Best) -> Step | None:
    """Return the best of some opened steps, with its reports."""
    found = {n: with_reports(journal, step) for n, step in steps.by_number(opened).items()}
    ranked = best_steps({number: step.metrics for number, step in found.items()}, rule)
    return found[ranked[0]] if ranked else None


def curves(journal: Journal, opened: Iterable[Step]) -> Curves:
    """Return each metric's values by step. What an opened step holds beats the journal's copy."""
    present = steps.by_number(opened)
    points: dict[str, tuple[list[int], list[float]]] = {}
    for number in sorted(journal.steps() | present.keys()):
        events = journal.events_of(number)
        step = present.get(number)
        saved = step if step and step.kind is Kind.OWN else _last_save(events) or step
        metrics = dict(saved.metrics) if saved else {}
        for event in events:
            is_of_another = saved and event.first_save not in ("", saved.first_save)
            if event.kind == "report" and not is_of_another:
                metrics.update(event.metrics)
        for name, value in metrics.items():
            numbers, values = points.setdefault(name, ([], []))
            numbers.append(number)
            values.append(value)
    return {
        name: {"step": _as_array(numbers), "value": np.array(values)}
        for name, (numbers, values) in points.items()
    }


def _as_array(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int64 if numbers[-1] < 2**63 else np.uint64)


def gaps(journal: Journal, opened: Iterable[Step]) -> list[str]:
    """Name each step whose metrics neither its manifest nor the journal gives."""
    return [
        f"The history of {printable(journal.run)} goes without one step. {step}"
        for step in opened
        if step.kind in (Kind.DAMAGED, Kind.UNREACHABLE) and not last_save(journal, step.number)
    ]


def damage_warnings(journal: Journal) -> list[str]:
    """Name each file of the journal that cannot be read."""
    return [
        f"{printable(journal.folder.child(name))} is damaged, so metrics of "
        + (f"step {span[0]}" if span[0] == span[-1] else f"steps {span[0]} to {span[-1]}")
        + " may be missing. Those steps are not deleted until you put back a copy of that file, or "
        "remove it."
        for name, span in journal.damaged.items()
    ]
