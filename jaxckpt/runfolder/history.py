"""A run's metrics over time: what its steps hold, and what its journal adds to that.

These are pure functions. A score belongs to the weights that it was measured on, which are known
by the name of their first save.
"""

import heapq
import math
from collections.abc import Mapping

import numpy as np

from jaxckpt.runfolder.journal import Best, Journal
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import (
    Kind,
    Metrics,
    Step,
    by_number,
    metrics_of,
    recorded_scores,
    score_values,
)
from jaxckpt.text import printable

Curves = dict[str, dict[str, np.ndarray]]


def comes_by_report(state: RunState, name: str) -> bool:
    """Tell whether a metric has ever been reported. The steps say so too, for a copy's sake."""
    steps = state.steps.values()
    is_noted = any(name == step.reported_metric or name in step.notes.scores for step in steps)
    return is_noted or state.journal.was_reported(name)


def ranked(metrics: Mapping[int, Metrics], rule: Best) -> list[int]:
    """Return the best steps, best first. NaN is never best, and a tie goes to the earlier step."""
    sign = 1 if rule.mode == "min" else -1
    scores = ((sign * values.get(rule.metric, math.nan), step) for step, values in metrics.items())
    best = heapq.nsmallest(rule.places, (pair for pair in scores if not math.isnan(pair[0])))
    return [step for _, step in best]


def counted(state: RunState) -> dict[int, Step]:
    """Return the readable steps by number, but for another library's that the run has given up."""
    return by_number(
        step
        for step in state.steps.values()
        if not (step.is_anothers and state.journal.is_given_up(step.number))
    )


def best(journal: Journal, steps: Mapping[int, Step], rule: Best) -> int | None:
    """Return the best of some open steps."""
    metrics = {}
    for number, step in steps.items():
        has_reports = step.notes.scores or journal.has_reports(number)
        metrics[number] = metrics_of(journal, step) if has_reports else step.metrics
    return next(iter(ranked(metrics, rule)), None)


def curves(state: RunState) -> Curves:
    """Return each metric's values by step. What an open step holds beats the journal's copy."""
    journal = state.journal
    present = counted(state)
    saves = journal.last_saves()
    reported = journal.reported_steps()
    points: dict[str, tuple[list[int], list[float]]] = {}
    for number in sorted(saves.keys() | reported | present.keys()):
        step = present.get(number)
        saved = saves.get(number)
        if step is not None and (step.kind is Kind.OWN or saved is None):
            metrics = metrics_of(journal, step)
        else:
            metrics = saved.metrics if saved else {}
            if saved and number in reported:
                metrics = {
                    **metrics,
                    **score_values(recorded_scores(journal, number, saved.first_save)),
                }
        if number in reported:
            metrics = {**_reported_without_weights(journal, number, step), **metrics}
        for name, value in metrics.items():
            if name not in points:
                points[name] = [], []
            points[name][0].append(number)
            points[name][1].append(value)
    return {
        name: {"step": _as_array(numbers), "value": np.array(values)}
        for name, (numbers, values) in points.items()
    }


def _reported_without_weights(journal: Journal, number: int, step: Step | None) -> Metrics:
    """Return the reports that came while a step was not there.

    They count for the first weights that are saved under its number, and not for later ones.
    """
    metrics: dict[str, float] = {}
    for report in journal.reports_of(number):
        if report.first_save:
            continue
        weights = {save.first_save for save in journal.saves_of(number) if save.turn >= report.turn}
        if weights and step is not None and step.kind is Kind.OWN:
            weights.add(step.first_save)  # The journal may lack the latest save.
        if len(weights) <= 1:
            metrics.update(report.metrics)
    return metrics


def _as_array(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int64 if numbers[-1] < 2**63 else np.uint64)


def gaps(state: RunState) -> list[str]:
    """Name each step whose metrics neither its manifest nor the journal gives."""
    return [
        f"The history of {printable(state.store)} goes without one step. {step}"
        for step in state.entries()
        if step.kind in (Kind.DAMAGED, Kind.UNREACHABLE) and not state.journal.fate_of(step.number)
    ]
