"""What `diff`, `verify` and `devices` print."""

import dataclasses
import time
from typing import Any

import jax

from jaxckpt.api import diff
from jaxckpt.api.verify import damage_error, examine
from jaxckpt.cli import local_steps
from jaxckpt.cli.output import duration, number, plain, say, say_json
from jaxckpt.cli.steps import as_json
from jaxckpt.cli.tables import Column, table
from jaxckpt.devices.memory import memory
from jaxckpt.errors import CorruptError
from jaxckpt.sources.base import Damage
from jaxckpt.sources.omissions import listed
from jaxckpt.text import size
from jaxckpt.tree.paths import format_path


def show_diff(found: diff.Diff, *, sort: bool, json: bool) -> None:
    """Print every change, in the order of the trees or else with the largest first."""
    if sort:
        found = dataclasses.replace(found, changes=diff.largest_first(found.changes))
    if json:
        fields = {key: value for key, value in plain(found).items() if value or key != "left_out"}
        say_json({"equal": not found, **fields})
        return
    changes = found.changes
    if changes:
        leaves = Column("leaf", [change.path or "(the root)" for change in changes])
        what = Column("change", list(map(diff.what_changed, changes)))
        amounts = {
            "differ": [
                f"{change.count:,} of {change.size:,}" if change.count else "" for change in changes
            ],
            "max": [number(change.max_abs, 3) for change in changes],
            "relative": [number(change.relative, 3) for change in changes],
            "nans": [number(change.nans or None) for change in changes],
            "infs": [number(change.infs or None) for change in changes],
        }
        say(table(leaves, [what], [Column(*item, right=True) for item in amounts.items()]), "")
    say(diff.headline(found), *listed(found.left_out, "Not compared"))


def show_verification(path: str, *, json: bool) -> None:
    """Print the outcome of checking every byte. Damage is also raised."""
    start = time.monotonic()
    try:
        examination = examine(path)
    except CorruptError as error:
        if json:
            say_json(_verdict([Damage(None, "", str(error))]))
        raise
    outcome, damage, _ = examination
    local_runs = outcome._local_runs
    if json:
        fields = _verdict(damage) | plain(outcome) | {"unchecked": as_json(outcome._unchecked)}
        if local_runs is not None:
            fields["runs"] = local_runs
        say_json(fields)
    elif local_runs is not None:
        say(*local_steps.as_lines(local_runs), "")
    if damage:
        raise damage_error(path, examination)
    if not json:
        verdict, *rest = str(outcome).split("\n")
        if local_runs is not None:  # The tables have said what the folder holds.
            rest = listed(outcome.left_out, "Left out, and not checked")
        say(f"{verdict} Took {duration(time.monotonic() - start)}.", *rest)


def _verdict(damage: list[Damage]) -> dict[str, Any]:
    listed = [
        {"path": None if path is None else format_path(path), "file": file, "problem": problem}
        for path, file, problem in damage
    ]
    return {"damaged": bool(damage), "damage": listed}


def show_devices(*, json: bool) -> None:
    """Print the host and each local device. One that reports no memory has none listed."""
    usages = memory()
    kinds = {"host": "main memory"}
    kinds |= {
        f"{device.platform}:{n}": device.device_kind for n, device in enumerate(jax.local_devices())
    }
    parts = ("used", "free", "total")
    rows: list[dict[str, Any]] = [
        {"name": name, "kind": kind}
        | {part: getattr(usages.get(name), part, None) for part in parts}
        for name, kind in kinds.items()
    ]
    if json:
        say_json(rows)
        return
    sizes = [
        Column(part, ["-" if row[part] is None else size(row[part]) for row in rows], right=True)
        for part in parts
    ]
    say(table(Column("device", list(kinds)), [Column("kind", list(kinds.values())), *sizes]))
    if any(name.startswith("cpu:") and name not in usages for name in kinds):
        say("", "CPU devices share the host's memory.")
