"""Which steps to keep. These are pure functions of step numbers, metrics and times."""

import contextlib
import heapq
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.runfolder.settings import Best

StepMetrics = Mapping[int, Mapping[str, float]]
"""The metrics of each sound step."""
StepTimes = Mapping[int, float]
"""When the steps were saved, in seconds since 1970, as far as that is known."""


@dataclass(frozen=True)
class KeepRules:
    """A step stays if any rule keeps it. With no rule, all stay."""

    last: int | None = None
    every: int | None = None
    best: Best | None = None
    span: float | None = None
    """The seconds of a `keep_every` that is a `timedelta`."""

    @property
    def keep_all(self) -> bool:
        """Whether no rule was given."""
        return self == KeepRules()


def parse_rules(keep_last: Any, keep_every: Any, keep_best: Any) -> KeepRules:
    """Return the rules behind the arguments of `Run`, or refuse them."""
    every = span = None
    if isinstance(keep_every, timedelta):
        if (span := keep_every.total_seconds()) <= 0:
            raise UnsupportedError(f"keep_every must be a time above zero, not {keep_every!r}.")
    elif keep_every is not None:
        every = positive("keep_every, unless it is a timedelta,", keep_every)
    last = None if keep_last is None else positive("keep_last", keep_last)
    return KeepRules(last, every, None if keep_best is None else _parse_best(keep_best), span)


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
    raise UnsupportedError(f"{name} must be a whole number from 1 up, not {value!r:.80}.")


def best_steps(steps: StepMetrics, rule: Best) -> list[int]:
    """Return the best steps, best first. NaN is never best, and a tie goes to the earlier step."""
    sign = 1 if rule.mode == "min" else -1
    scores = ((sign * metrics.get(rule.metric, math.nan), step) for step, metrics in steps.items())
    ranked = heapq.nsmallest(rule.places, (pair for pair in scores if not math.isnan(pair[0])))
    return [step for _, step in ranked]


def _best_and_last(steps: StepMetrics, rules: KeepRules) -> list[int]:
    best = [] if rules.best is None else best_steps(steps, rules.best)
    return best + sorted(steps, reverse=True)[: rules.last or 1]


def _periodic(steps: StepMetrics, times: StepTimes, rules: KeepRules) -> list[int]:
    """Return the steps that `keep_every` keeps."""
    if rules.span is None:
        return [] if rules.every is None else [step for step in steps if step % rules.every == 0]
    return [*(steps.keys() - times.keys()), *_first_of_each_span(times, rules.span).values()]


def _first_of_each_span(times: StepTimes, span: float) -> dict[float, int]:
    return {times[step] // span: step for step in sorted(times, reverse=True)}


def _newest_finite(steps: StepMetrics, among: Iterable[int]) -> int | None:
    return max((n for n in among if all(map(math.isfinite, steps[n].values()))), default=None)


def last_finite(steps: StepMetrics, times: StepTimes, rules: KeepRules) -> int | None:
    """Return the newest step whose metrics are all finite, if no rule keeps any such step."""
    kept = _best_and_last(steps, rules) + _periodic(steps, times, rules)
    if rules.keep_all or _newest_finite(steps, kept) is not None:
        return None
    return _newest_finite(steps, steps)


def contenders(steps: StepMetrics, times: StepTimes, rules: KeepRules) -> list[int]:
    """Return the kept steps on which later choices depend. The others stay for good."""
    periodic = _periodic(steps, times, rules)
    finite = [last_finite(steps, times, rules), _newest_finite(steps, periodic)]
    found = [*(step for step in finite if step is not None), *_best_and_last(steps, rules)]
    if rules.span is not None:  # Without the first of its span, a step would pass for that.
        firsts = _first_of_each_span(times, rules.span)
        found += [firsts[times[step] // rules.span] for step in found if step in times]
    return list(dict.fromkeys(found))


def steps_to_delete(steps: StepMetrics, times: StepTimes, rules: KeepRules) -> list[int]:
    """Return, in order, the steps that no rule keeps. The newest step always stays."""
    if rules.keep_all:
        return []
    kept = {*contenders(steps, times, rules), *_periodic(steps, times, rules)}
    return sorted(steps.keys() - kept)
