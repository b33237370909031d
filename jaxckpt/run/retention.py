"""Which steps to keep. `plan` is a pure function of a run's state and its rules."""

import contextlib
import itertools
import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.run.deleting import Deletion
from jaxckpt.runfolder import history
from jaxckpt.runfolder.history import Metrics
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.passed_over import damaged_records
from jaxckpt.runfolder.settings import Best
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Kind, Step

_LATER_SCORES = 2
"""An unscored step is given up once this many later ones are scored. Evaluators overtake."""


@dataclass(frozen=True)
class KeepRules:
    """The rules that a `Run` is given. A step stays if any keeps it. With none, all stay."""

    last: int | None = None
    every: int | timedelta | None = None
    best: Best | None = None

    @property
    def keep_all(self) -> bool:
        """Whether no rule was given."""
        return self.last is None and self.every is None and self.best is None


def parse_rules(keep_last: Any, keep_every: Any, keep_best: Any) -> KeepRules:
    """Return the rules behind the arguments of `Run`, or refuse them."""
    if isinstance(keep_every, timedelta):
        if keep_every <= timedelta(0):
            raise UnsupportedError(f"keep_every must be a time above zero, not {keep_every!r}.")
    elif keep_every is not None:
        keep_every = positive("keep_every, unless it is a timedelta,", keep_every)
    last = None if keep_last is None else positive("keep_last", keep_last)
    return KeepRules(last, keep_every, None if keep_best is None else _parse_best(keep_best))


def _parse_best(keep_best: Any) -> Best:
    match keep_best:
        case [str(metric), "min" | "max" as mode]:
            return Best(metric, mode)
        case [str(metric), "min" | "max" as mode, places]:
            return Best(metric, mode, positive("The count in keep_best", places))
    raise UnsupportedError(
        'keep_best takes a metric, "min" or "max", and optionally a count, as in '
        f'("loss", "min", 3), not {keep_best!r:.80}.'
    )


def positive(name: str, value: Any) -> int:
    """Return an argument that counts steps, or refuse it."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= 1:
            return number
    is_float = isinstance(value, float) and 1 <= value < math.inf
    cure = " That is a float: use int()." if is_float else ""
    raise UnsupportedError(f"{name} must be a whole number from 1 up, not {value!r:.80}.{cure}")


@dataclass(frozen=True)
class Plan:
    """What is to become of the steps of a state.

    Attributes:
        deletions: The steps that no rule keeps, oldest first.
        witnesses: The steps for whose sake they go, the weightiest first.
        settled: The steps that stay for good, and bear on no other. A later plan can do without.
        unscored: The steps that may still get the metric of `keep_best`.
        waiting: Those of them that stay for this reason alone.
        last_finite: The steps that stay only because the metrics of all that are kept diverged.
        has_score: Whether some step has the metric of `keep_best`.
    """

    deletions: list[Deletion] = field(default_factory=list)
    witnesses: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)
    unscored: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    last_finite: list[int] = field(default_factory=list)
    has_score: bool = False


def weighed(state: RunState) -> dict[int, Step]:
    """Return the steps that the rules apply to. Any other stays, and takes no step's place."""
    doubts = damaged_records(state).values()
    return {
        step.number: step
        for step in state.entries()
        if step.kind is Kind.OWN and step.is_open and step.has_all_files
        if not any(step.number in steps for steps in doubts)
    }


def plan(state: RunState, given: KeepRules) -> Plan:
    """Apply the rules that are given, and those that the run remembers.

    A remembered rule protects steps, but never turns deleting on. Leaving a step out of the state
    can only make the plan keep more of the others.
    """
    steps = weighed(state)
    if given.keep_all or state.settings is None:
        return Plan(settled=list(steps)[:-1] if given.keep_all else [])
    stored = state.rules
    best, every = given.best or stored.best, given.every or stored.every
    metrics = {number: history.metrics_of(state.journal, step) for number, step in steps.items()}

    newest = list(steps)[::-1][: given.last or 1]
    ranked = history.ranked(metrics, best) if best else []
    milestones = milestones_among(steps, every)
    kept = {*newest, *ranked, *milestones}
    last_finite = _last_finite(metrics, kept)
    unscored = _unscored(state, metrics, given.best.metric) if given.best else []
    pins = state.settings.pinned
    pinned = {n for n, s in steps.items() if s.notes.is_pinned or pins.get(n) == s.first_save}
    for_good = {*milestones, *pinned, *(n for n, step in steps.items() if step.is_link)}
    staying = {*kept, *last_finite, *for_good}

    rules = f"keep_last={given.last}, keep_every={every!r}, keep_best={best and tuple(best)}"
    proof = f"none of {rules} keeps it, and step {newest[0] if newest else None} is durable"
    doomed = sorted(steps.keys() - staying - set(unscored))
    finite_milestone = _finite({number: metrics[number] for number in milestones}, metrics)[-1:]
    witnesses = list(dict.fromkeys([*last_finite, *ranked, *finite_milestone, *newest]))
    # Without the first step of its period, another would pass for that.
    open_periods = {_period(steps[n], every) for n in (*witnesses, *(steps.keys() - for_good))}
    firsts = {number for number in milestones if _period(steps[number], every) in open_periods}
    return Plan(
        deletions=[Deletion(steps[number], proof, {steps[number].save}) for number in doomed],
        witnesses=witnesses + sorted(firsts - set(witnesses)),
        settled=sorted(for_good - firsts - set(witnesses)),
        unscored=unscored,
        waiting=[number for number in unscored if number not in staying],
        last_finite=last_finite,
        has_score=best is not None and any(best.metric in one for one in metrics.values()),
    )


def _period(step: Step, every: int | timedelta | None) -> tuple[str, float] | None:
    """Return what the steps have in common of which `keep_every` keeps the first."""
    if every is None:
        return None
    if not isinstance(every, timedelta):
        is_before_first_multiple = 0 < step.number < every
        return None if is_before_first_multiple else ("multiple", step.number // every)
    if step.time is None:
        return "untimed", step.number
    return "span", step.time // every.total_seconds()


def milestones_among(steps: Mapping[int, Step], every: int | timedelta | None) -> set[int]:
    """Return the steps that `keep_every` keeps: the first at or past each multiple or time."""
    firsts = {_period(steps[number], every): number for number in sorted(steps, reverse=True)}
    return {number for period, number in firsts.items() if period is not None}


def _finite(steps: Mapping[int, Metrics], among: Mapping[int, Metrics]) -> list[int]:
    """Return the steps that have not diverged. A metric that is finite nowhere does not count."""
    counted = {name for one in among.values() for name in one if math.isfinite(one[name])}
    return sorted(
        number
        for number, one in steps.items()
        if all(math.isfinite(value) for name, value in one.items() if name in counted)
    )


def _last_finite(metrics: Mapping[int, Metrics], kept: Collection[int]) -> list[int]:
    """Return the steps to go back to, if every one that is kept has diverged."""
    finite = _finite(metrics, metrics)
    if any(number in kept for number in finite):
        return []
    if finite:
        return finite[-1:]
    # One metric has diverged before another had its first value.
    found = set()
    for name in {name for number in kept for name in metrics[number]}:
        sound = [n for n, one in metrics.items() if math.isfinite(one.get(name, math.nan))]
        if sound and not any(number in kept for number in sound):
            found.add(max(sound))
    return sorted(found)


def _unscored(state: RunState, metrics: Mapping[int, Metrics], name: str) -> list[int]:
    """Return the steps that lack a metric, and that an evaluator may still be about to score."""
    lacking = [number for number, one in metrics.items() if name not in one]
    if not lacking:
        return []
    journal = state.journal
    scored = {number for number, one in metrics.items() if name in one}
    has_come = bool(scored) or next(journal.with_metric(name), None) is not None
    if has_come and not history.comes_by_report(state, name):
        return []  # It comes with a save, or not at all.
    newest = max(metrics)
    recorded = (one.step for one in journal.with_metric(name) if one.step <= newest)
    deleted = (n for n, _ in itertools.groupby(recorded) if _was_scored(journal, n, name))
    latest = sorted({*scored, *itertools.islice(deleted, _LATER_SCORES)})[-_LATER_SCORES:]
    given_up_below = latest[0] if len(latest) == _LATER_SCORES else 0
    return [number for number in lacking if number >= given_up_below]


def _was_scored(journal: Journal, number: int, name: str) -> bool:
    saves = journal.saves_of(number)
    if not saves:
        return False
    reported = history.recorded_scores(journal, number, saves[-1].first_save)
    return name in saves[-1].metrics or name in reported
