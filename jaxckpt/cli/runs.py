"""What `ls` prints for several runs: a row for each."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxckpt import limits
from jaxckpt.api.leaves import brief, natural_order
from jaxckpt.cli.failures import show_warning
from jaxckpt.cli.output import number, say, say_json
from jaxckpt.cli.steps import bytes_on_disk
from jaxckpt.cli.sweeps import Sweep, short_names
from jaxckpt.cli.tables import Column, table
from jaxckpt.run import retention
from jaxckpt.runfolder import history, passed_over
from jaxckpt.runfolder.journal import Best
from jaxckpt.runfolder.state import NO_KINDS, OURS_AND_ORBAXS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step, metrics_of
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import open_store
from jaxckpt.text import count, printable, size, some
from jaxckpt.tree.describe import differing_keys
from jaxckpt.tree.paths import KeyPath, label

_ABSENT = object()
_MOST_KEYS = 20


@dataclass(frozen=True)
class _Row:
    name: str
    path: str
    steps: dict[int, Step]
    newest: Step | None
    rule: Best | None
    best: Step | None
    curves: history.Curves
    nbytes_on_disk: int
    config: Any
    warnings: list[str]

    def last(self, metric: str) -> float | None:
        """Return the newest value of a metric."""
        return float(self.curves[metric]["value"][-1]) if metric in self.curves else None

    def diverged(self) -> dict[str, int]:
        """Return each metric that is no longer finite, with the step since which it is not."""
        found = {}
        for metric, curve in self.curves.items():
            finite = np.flatnonzero(np.isfinite(curve["value"]))
            if finite.size and finite[-1] + 1 < len(curve["value"]):
                found[metric] = int(curve["step"][finite[-1] + 1])
        return found

    def has_ended_badly(self) -> bool:
        """Tell whether the metric of `keep_best` ends on no number, or worse than it began."""
        if self.rule is None or self.rule.metric not in self.curves:
            return False
        first, last = self.curves[self.rule.metric]["value"][[0, -1]].tolist()
        is_worse = last > first if self.rule.mode == "min" else last < first
        return is_worse or not math.isfinite(last)


def show(sweep: Sweep, *, json: bool) -> None:
    """Print each run's steps, best metric and size, and where their configs differ."""
    named = list(short_names(sweep.runs).items())
    store = open_store(sweep.runs[0])
    rows = run_all(lambda item: _read(*item), named, 1 if store.path else store.readers)
    for message in (message for row in rows for message in row.warnings):
        show_warning(printable(message))
    keys = _differing([row.config for row in rows])
    if json:
        listed = {"runs": list(map(_as_json, rows)), "differing": list(map(label, keys))}
        say_json({"format": "runs", **listed, "others": sweep.others})
        return
    facts = [
        Column("steps", [f"{len(row.steps):,}" for row in rows], right=True),
        Column("newest", [str(row.newest.number) if row.newest else "" for row in rows], True),
        Column("disk", [size(row.nbytes_on_disk) for row in rows], right=True),
        Column("diverged", [_divergence(row) for row in rows], widest=30),
    ]
    configs = [
        [Column(label(key), [_cell(r.config, key) for r in rows], widest=30)]
        for key in keys[:_MOST_KEYS]
    ]
    names = Column("run", [row.name for row in rows])
    total = sum(r.nbytes_on_disk for r in rows)
    lines = [
        table(names, facts, *_metric_columns(rows), *configs),
        "",
        f"{count(len(rows), 'run')}, {size(total)} on disk",
    ]
    if len(keys) > _MOST_KEYS:
        lines.append(f"The configs differ at {len(keys):,} keys, which --json lists.")
    if sweep.others:
        lines.append(f"Not a run: {some(sweep.others)}")
    say(*lines)


def _divergence(row: _Row) -> str:
    diverged = row.diverged()
    if not diverged:
        return ""
    metric = min(diverged, key=diverged.__getitem__)
    return f"{metric} {number(row.last(metric))} from {diverged[metric]}"


def _read(name: str, path: str) -> _Row:
    """To open every manifest of a sweep would take too long, so the journal speaks for most."""
    state = RunState.of(open_store(path)).refresh(Reach.ALL, NO_KINDS)
    state = state.refresh(Reach.UNRECORDED, OURS_AND_ORBAXS)
    settings = retention.stored_settings(state)
    rule = settings.rules.best
    steps = _as_recorded(state)
    best = None
    while rule and (best := history.best(state.journal, steps, rule)) is not None:
        if steps[best].kind is not Kind.OWN or steps[best].is_open:
            break
        state = state.look_into([steps[best].name])
        steps = _as_recorded(state)

    def with_reports(at: int | None) -> Step | None:
        if at is None:
            return None
        metrics = metrics_of(state.journal, steps[at])
        return dataclasses.replace(steps[at], metrics=metrics)

    hurt = (step for step in state.entries() if step.kind in (Kind.DAMAGED, Kind.UNREACHABLE))
    unopened = (step.name for step in state.entries() if not step.is_open and step.kind is Kind.OWN)
    return _Row(
        name,
        path,
        steps,
        with_reports(max(steps, default=None)),
        rule,
        with_reports(best),
        history.curves(state.without(unopened)),
        bytes_on_disk(state.entries()),
        retention.stored_metadata(state, settings),
        [*passed_over.damage_warnings(state), *(f"In {name}: {step}" for step in hurt)],
    )


def _as_recorded(state: RunState) -> dict[int, Step]:
    """Return a run's steps by number. Those of ours that are not open get the journal's metrics."""
    steps = history.counted(state)
    saves = state.journal.all_expected()
    for step in list(steps.values()):
        if step.kind is not Kind.OWN or step.is_open:
            continue
        saved = saves.get(step.number)
        if saved:
            known = dataclasses.replace(step, metrics=saved.metrics, first_save=saved.first_save)
            steps[step.number] = known
    return steps


def _metric_columns(rows: Sequence[_Row]) -> Iterator[list[Column]]:
    """Yield the best value by each stored rule. A run without one shows its newest metrics.

    The last value stands beside the best if that alone would flatter some run.
    """
    ended = set()
    for rule in dict.fromkeys(row.rule[:2] for row in rows if row.rule):
        metric, mode = rule
        ruled = [row if row.rule and row.rule[:2] == rule else None for row in rows]
        best = [row.best if row else None for row in ruled]
        values = [number(step.metrics[metric]) if step else "" for step in best]
        if any(row and row.has_ended_badly() for row in ruled):
            ended.add(metric)
        yield [
            Column(f"{mode} {metric}", values, right=True),
            Column("at step", [str(step.number) if step else "" for step in best], right=True),
        ]
    last: list[dict[str, float | None]] = [
        {metric: row.last(metric) for metric in sorted(ended)}
        | dict(row.newest.metrics if row.newest and not row.rule else {})
        for row in rows
    ]
    for metric in dict.fromkeys(metric for metrics in last for metric in metrics):
        yield [
            Column(f"last {metric}", [number(values.get(metric)) for values in last], right=True)
        ]


def _differing(configs: Sequence[Any]) -> list[KeyPath]:
    """Return the keys at which some configs differ. A run that has none does not count."""
    given = [config for config in configs if not isinstance(config, Mapping) or config]
    keys = {key for config in given[1:] for key in differing_keys(given[0], config)}
    names = (len(part) for key in keys for part in key if isinstance(part, str))
    limits.EXPANDED_BYTES.check(sum(names), "The metadata of a run")
    outermost = (key for key in keys if not any(key[:n] in keys for n in range(len(key))))
    return sorted(outermost, key=natural_order)


def _cell(config: Any, key: KeyPath) -> str:
    for part in key:
        config = config.get(part, _ABSENT) if isinstance(config, Mapping) else _ABSENT
    if config is _ABSENT:
        return ""
    return config if isinstance(config, str) else brief(config)


def _as_json(row: _Row) -> dict[str, Any]:
    best = None
    if row.rule and row.best:
        metric, mode, _ = row.rule
        value = row.best.metrics[metric]
        best = {"metric": metric, "mode": mode, "step": row.best.number, "value": value}
    return {
        "name": row.name,
        "path": row.path,
        "steps": list(row.steps),
        "metrics": row.newest.metrics if row.newest else {},
        "best": best,
        "diverged": row.diverged(),
        "nbytes_on_disk": row.nbytes_on_disk,
        "metadata": row.config,
    }
