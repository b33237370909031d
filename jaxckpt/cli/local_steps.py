"""What `ls` and `verify` print of a run's local folder: a table of steps for each run."""

import itertools
from collections.abc import Sequence
from datetime import datetime

from jaxckpt.cli.output import say, say_json
from jaxckpt.cli.tables import Column, table
from jaxckpt.localtier import listing
from jaxckpt.localtier.listing import ListedRun, ListedStep
from jaxckpt.sources.omissions import listed
from jaxckpt.stores import open_store
from jaxckpt.text import count, size, some


def show(path: str, *, json: bool) -> None:
    """Print what a local folder holds. No array is read."""
    runs, left_out = listing.list_folder(open_store(path))
    if json:
        say_json({"format": listing.FORMAT, "runs": runs, "left_out": left_out})
        return
    lines = as_lines(runs)
    damaged = [step.step for run in runs for step in run.steps if step.is_damaged]
    if damaged:
        lines.append(f"Step {some(damaged)} is damaged here. jaxckpt verify names the files.")
    say(*lines, *listed(left_out, "Also in the folder"))


def as_lines(runs: Sequence[ListedRun]) -> list[str]:
    """Return a table for each run, and their sum."""
    lines = []
    for run in runs:
        lines += [run.title, _as_table(run.steps) if run.steps else "It has no step here.", ""]
    steps = [step for run in runs for step in run.steps]
    total = size(sum(step.nbytes for step in steps))
    lines.append(f"local folder: {count(len(runs), 'run')}, {count(len(steps), 'step')}, {total}")
    if steps:
        lines.append(listing.CAVEAT)
    return lines


def _as_table(steps: Sequence[ListedStep]) -> str:
    answers = {True: "yes", False: "no", None: ""}
    amounts = [
        Column("saved", [_saved(step) for step in steps]),
        Column("size", [size(step.nbytes) for step in steps], right=True),
        Column("share", [step.share_text for step in steps], right=True),
    ]
    owners = [
        Column("parts", [_own_parts(step) for step in steps]),
        Column("copies", [_spans(step.owners(of_copies=True)) for step in steps]),
    ]
    states = [
        Column("ended", [answers[step.ended] for step in steps]),
        Column("upload", [answers[step.for_upload] for step in steps]),
    ]
    numbers = Column("step", [str(step.step) for step in steps], right=True)
    return table(numbers, amounts, owners, states)


def _saved(step: ListedStep) -> str:
    return "" if step.time is None else f"{datetime.fromtimestamp(step.time):%Y-%m-%d %H:%M:%S}"


def _own_parts(step: ListedStep) -> str:
    owners = step.owners(of_copies=False)
    return f"{_spans(owners)} of {step.processes}" if owners else "none"


def _spans(numbers: Sequence[int]) -> str:
    """Return rising numbers in few characters, such as `0-3,8`."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        span = [number for _, number in pairs]
        spans.append(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]))
    return ",".join(spans)
