"""What `ls` prints for several runs: a row for each."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt import limits
from jaxckpt.cli.failures import show_warning
from jaxckpt.cli.output import number, say, say_json
from jaxckpt.cli.steps import bytes_on_disk
from jaxckpt.cli.sweeps import Sweep, short_names
from jaxckpt.cli.tables import Column, table
from jaxckpt.reports.leaves import brief, natural_order
from jaxckpt.run import history, remembering
from jaxckpt.runfolder import journal as journals
from jaxckpt.runfolder import steps
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.settings import Best
from jaxckpt.runfolder.steps import Kind, RunFolder, Step
from jaxckpt.stores import open_store
from jaxckpt.text import count, size, some
from jaxckpt.threads import run_all
from jaxckpt.tree.configs import differing_keys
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
    nbytes_on_disk: int
    config: Any
    warnings: list[str]


def show(sweep: Sweep, *, json: bool) -> None:
    """Print each run's steps, best metric and size, and where their configs differ."""
    named = list(short_names(sweep.runs).items())
    store = open_store(sweep.runs[0])
    rows = run_all(lambda item: _read(*item), named, 1 if store.path else store.readers)
    for message in (message for row in rows for message in row.warnings):
        show_warning(message)
    keys = _differing([row.config for row in rows])
    if json:
        listed = {"runs": list(map(_as_json, rows)), "differing": list(map(label, keys))}
        say_json({"format": "runs", **listed, "others": sweep.others})
        return
    facts = [
        Column("steps", [f"{len(row.steps):,}" for row in rows], right=True),
        Column("newest", [str(row.newest.number) if row.newest else "" for row in rows], True),
        Column("disk", [size(row.nbytes_on_disk) for row in rows], right=True),
    ]
    configs = [
        [Column(label(key), [_cell(r.config, key) for r in rows], widest=30)]
        for key in keys[:_MOST_KEYS]
    ]
    names, total = Column("run", [row.name for row in rows]), sum(r.nbytes_on_disk for r in rows)
    say(
        table(names, facts, *_metric_columns(rows), *configs),
        "",
        f"{count(len(rows), 'run')}, {size(total)} on disk",
        *[f"The configs differ at {len(keys):,} keys, which --json lists."]
        * (len(keys) > _MOST_KEYS),
        *[f"Not a run: {some(sweep.others)}"] * bool(sweep.others),
    )


def _read(name: str, path: str) -> _Row:
    store = open_store(path)
    journal, listed = journals.read(store), RunFolder(store).every_step()
    settings = remembering.stored(journal)
    found = {step.name: _as_recorded(journal, step) for step in listed}

    def confirm(step: Step | None) -> bool:
        """Open a step that only the journal has spoken for, and tell whether it is as it was."""
        if step is None or step.kind is not Kind.OWN or step.save:
            return True
        found[step.name] = steps.opened(step)
        return False

    newest = best = None
    while not confirm(newest := next(reversed(steps.by_number(found.values()).values()), None)):
        pass
    while settings.best and not confirm(
        best := history.best(journal, found.values(), settings.best)
    ):
        pass
    hurt = (step for step in found.values() if step.kind in (Kind.DAMAGED, Kind.UNREACHABLE))
    return _Row(
        name,
        path,
        steps.by_number(found.values()),
        newest and history.with_reports(journal, newest),
        settings.best,
        best,
        bytes_on_disk(listed),
        remembering.metadata_of(store, settings),
        [*history.damage_warnings(journal), *(f"In {name}: {step}" for step in hurt)],
    )


def _as_recorded(journal: Journal, step: Step) -> Step:
    """Return a step with its metrics. To open every manifest of a sweep would take too long."""
    if step.kind is Kind.OWN and (saved := history.last_save(journal, step.number)):
        return dataclasses.replace(step, metrics=saved.metrics, first_save=saved.first_save)
    return steps.opened(step)


def _metric_columns(rows: Sequence[_Row]) -> Iterator[list[Column]]:
    """Yield the best value by each stored rule. A run without one shows its newest metrics."""
    for rule in dict.fromkeys(row.rule[:2] for row in rows if row.rule):
        metric, mode = rule
        best = [row.best if row.rule and row.rule[:2] == rule else None for row in rows]
        values = [number(one.metrics[metric]) if one else "" for one in best]
        yield [
            Column(f"{mode} {metric}", values, right=True),
            Column("at step", [str(one.number) if one else "" for one in best], right=True),
        ]
    last = [row.newest.metrics if row.newest and not row.rule else {} for row in rows]
    for metric in dict.fromkeys(metric for metrics in last for metric in metrics):
        yield [Column(f"last {metric}", [number(one.get(metric)) for one in last], right=True)]


def _differing(configs: Sequence[Any]) -> list[KeyPath]:
    """Return the keys at which some configs differ. A run that has none does not count."""
    given = [one for one in configs if not isinstance(one, Mapping) or one]
    keys = {key for one in given[1:] for key in differing_keys(given[0], one)}
    names = (len(part) for key in keys for part in key if isinstance(part, str))
    limits.EXPANDED_BYTES.check(sum(names), "The metadata of a run")
    outermost = (key for key in keys if not any(key[:n] in keys for n in range(len(key))))
    return sorted(outermost, key=natural_order)


def _cell(config: Any, key: KeyPath) -> str:
    for part in key:
        config = config.get(part, _ABSENT) if isinstance(config, Mapping) else _ABSENT
    return "" if config is _ABSENT else config if isinstance(config, str) else brief(config)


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
        "nbytes_on_disk": row.nbytes_on_disk,
        "metadata": row.config,
    }
