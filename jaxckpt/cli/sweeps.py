"""Find the runs that lie in a folder, and give several runs short names."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxckpt.api.leaves import natural_order
from jaxckpt.api.opening import run_state
from jaxckpt.errors import CheckpointError
from jaxckpt.runfolder.journal import FOLDER
from jaxckpt.runfolder.state import Reach, RunState
from jaxckpt.runfolder.steps import Kind
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import open_store
from jaxckpt.text import without_secrets

_DEPTH = 2
"""Runs are looked for this far down, as in `sweep/a/checkpoints`."""


class Sweep(NamedTuple):
    """The paths of some runs, and of what lies beside them."""

    runs: list[str]
    others: list[str]


def is_run(folder: RunState | None) -> bool:
    """Tell whether a folder has the steps or the history of a run."""
    if folder is None:
        return False
    return FOLDER in folder.names or any(
        step.is_readable or step.kind is Kind.UNFINISHED for step in folder.entries()
    )


def runs_in(path: str, depth: int = _DEPTH) -> Sweep:
    """Return a path if it is a run, and else the runs below it. Without any, it is no run."""
    store = open_store(path)
    folder = run_state(store, Reach.NEWEST)
    if is_run(folder):
        return Sweep([path], [])
    if folder is None or folder.is_checkpoint or not depth:
        return Sweep([], [path])

    def look(name: str) -> Sweep:
        child = store.child(name).location
        try:
            return runs_in(child, depth - 1)
        except (OSError, CheckpointError) as error:
            return Sweep([], [f"{child} ({getattr(error, 'strerror', None) or error})"])

    found = run_all(look, sorted(n for n in folder.names if n[0] != "."), store.readers)
    runs = [run for sweep in found for run in sweep.runs]
    if not runs:
        return Sweep([], [path])
    # What lies beside a run, such as its folder of logs, is not reported as "not a run".
    return Sweep(runs, [other for sweep in found if not sweep.runs for other in sweep.others])


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Return each distinct path by name, in order. A name lacks the folders that all share."""
    by_parts: dict[tuple[str, ...], str] = {}
    for path in paths:
        location = without_secrets(open_store(path).location)
        by_parts.setdefault(tuple(location.replace(os.sep, "/").split("/")), path)
    shortest = min(map(len, by_parts))
    start = min(_shared(by_parts), shortest - 1)
    end = min(_shared(parts[::-1] for parts in by_parts), shortest - start - 1)
    named = {"/".join(parts[start : len(parts) - end]): path for parts, path in by_parts.items()}
    return {name: named[name] for name in sorted(named, key=lambda name: natural_order([name]))}


def _shared(paths: Iterable[Sequence[str]]) -> int:
    """Return how many parts, from the first, are the same in all paths."""
    columns = list(zip(*paths, strict=False))
    return next((n for n, parts in enumerate(columns) if len(set(parts)) > 1), len(columns))
