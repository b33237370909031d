"""What `ls` prints for a run."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from jaxckpt.api.opening import run_state
from jaxckpt.cli.failures import show_warning
from jaxckpt.cli.output import as_typed, duration, number, say, say_json
from jaxckpt.cli.tables import Column, table
from jaxckpt.containers.folders import files_under
from jaxckpt.errors import CorruptError
from jaxckpt.native import manifest
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.state import OURS_AND_ORBAXS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step, metrics_of
from jaxckpt.stores import names, open_store
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import count, printable, size, some


def whole_run(path: str) -> RunState | None:
    """Return a folder with every entry that is or may be a step, unless it is one checkpoint."""
    state = run_state(open_store(path), Reach.ALL, OURS_AND_ORBAXS)
    if state is not None:
        state.require_newest_within_reach()
    return state


def notice(step: Step) -> str:
    """Say why an entry is not among a run's steps."""
    if step.is_lost:
        return f"Step {step.number} was saved whole, and is gone."
    if step.is_unexplained:
        return f"{step} The run never clears it. To delete it, call run.delete({step.number})."
    if step.kind is Kind.DAMAGED:
        return f"Step {step.number} cannot be read. jaxckpt verify says why."
    return str(step)


def as_json(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """Return entries that are not among a run's steps, for `--json`."""
    return [{"step": s.number, "name": s.name, "kind": s.kind.name.lower()} for s in steps]


def show(path: str, *, json: bool) -> bool:
    """Print a run's steps and metrics, and tell whether it is a run."""
    state = whole_run(path)
    if state is None or not any(step.kind is Kind.OWN for step in state.entries()):
        return False
    for message in passed_over.damage_warnings(state):
        show_warning(message)
    found = [
        dataclasses.replace(step, kind=Kind.DAMAGED)
        if step.is_anothers and state.journal.is_given_up(step.number)
        else step
        for step in state.entries()
    ]
    steps = [
        dataclasses.replace(step, metrics=metrics_of(state.journal, step))
        for step in found
        if step.is_readable
    ]
    own = [step for step in steps if step.kind is Kind.OWN]
    on_disk = bytes_on_disk(found)
    if json:
        listed = [
            {
                "step": step.number,
                "time": _time(step),
                "nbytes": step.nbytes,
                "metrics": step.metrics,
            }
            for step in own
        ]
        others = [step for step in found if step.kind is not Kind.OWN]
        unreadable = [s.number for s in others if s.kind in (Kind.DAMAGED, Kind.UNREACHABLE)]
        rest = {"unreadable": unreadable, "others": as_json(others), "nbytes_on_disk": on_disk}
        say_json({"format": "run", "steps": listed, **rest})
        return True
    times = list(map(_time, steps))
    saved = [f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}" if time else "" for time in times]
    step_sizes = [size(step.nbytes) if step.kind is Kind.OWN else "" for step in steps]
    writers = [step.kind.name.title() if step.is_anothers else "" for step in steps]
    facts = [Column("saved", saved), Column("size", step_sizes, right=True), Column("by", writers)]
    metrics = [
        [Column(_title(name), [number(step.metrics.get(name)) for step in steps], right=True)]
        for name in dict.fromkeys(name for step in steps for name in step.metrics)
    ]
    numbers = Column("step", [str(step.number) for step in steps], right=True)
    known = list(filter(None, times))
    span = f" over {duration(abs(known[-1] - known[0]))}" if len(known) > 1 else ""
    total = sum(step.nbytes for step in own)
    sizes = [f"{size(on_disk)} on disk"]
    if len(own) == len(steps):
        sizes = [size(total), *sizes] if on_disk < total else [size(total)]
    newest = as_typed(f"{path.rstrip('/')}/{steps[-1].name}")
    say(
        table(numbers, facts, *metrics),
        "",
        f"run: {count(len(steps), 'step')}{span}, {', '.join(sizes)}",
        *_conditions(own),
        *(printable(notice(step)) for step in found if not step.is_readable),
        f"For the newest step's leaves: jaxckpt ls {newest}",
    )
    return True


def _conditions(steps: Sequence[Step]) -> Iterator[str]:
    trimmed = [step.number for step in steps if step.is_trimmed]
    if trimmed:
        yield f"Trimmed: step {some(trimmed, 30)}"
    short = [step.number for step in steps if not step.has_all_files]
    if short:
        yield f"Files are missing or cut in step {some(short)}. jaxckpt verify names them."


def _time(step: Step) -> float | None:
    return step.time or (step.files[manifest.NAME].modified if step.kind is Kind.OWN else None)


def _title(metric: str) -> str:
    return f"{metric} (metric)" if metric in ("step", "saved", "size", "by") else metric


def bytes_on_disk(steps: Sequence[Step]) -> int:
    """Return the size of the readable steps' files, with one that several link to counted once."""
    files = {
        entry.inode or (step.name, name): entry.size
        for step in steps
        for name, entry in _files(step).items()
    }
    return sum(files.values())


def _files(step: Step) -> Mapping[str, Entry]:
    if step.kind is Kind.FLAX:
        return step.folder.split()[0].entries([step.name])
    if step.kind is Kind.ORBAX:
        with contextlib.suppress(CorruptError):  # Raised for a link that leads out of the step.
            return files_under(Folder(step.folder, dict(step.files)))
    own = (name for name in step.files if name == manifest.NAME or names.save_of(name))
    return {name: step.files[name] for name in own if step.kind is Kind.OWN}
