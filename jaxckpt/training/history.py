"""What a run's folder holds. Nothing here changes it."""

import time
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.steps import step_folders
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.stores.base import Entry
from jaxckpt.stores.threads import run_all
from jaxckpt.tree.values import decode_value

DAMAGE_MARK = ".damaged-"
"""With a save's name, the file that tells later processes that the save failed a check."""

_SETTLED_AFTER = 5.0
"""The seconds after which a folder's time is sure to differ from that of its next change."""


@dataclass(frozen=True)
class SavedStep:
    """One committed step.

    Attributes:
        step: Its number.
        metrics: What was passed to `Run.save`.
        nbytes: The size of its arrays.
        time: When it was committed, in seconds since 1970.
        save: What tells it from another checkpoint of the same step.
    """

    step: int
    metrics: dict[str, float]
    nbytes: int
    time: float
    save: str


def read_steps(location: Location) -> list[SavedStep]:
    """Return a run's steps in order, but for those known to be damaged. Other folders have none."""
    return History(open_store(location)).read()


def read_step(run: Store, step: int) -> SavedStep | None:
    """Return a step, or None if it is absent, unfinished, known to be damaged or too new."""
    folder = run.child(str(step))
    entries = folder.list()
    if manifest.NAME not in entries:
        return None
    try:
        found = manifest.read(folder)
        metrics = _metrics_in(decode_value(found.metadata))
    except (FileNotFoundError, CorruptError, UnsupportedError):
        return None
    if DAMAGE_MARK + found.save in entries:
        return None
    committed = entries[manifest.NAME].modified
    return SavedStep(step, metrics, found.outline.nbytes, committed, found.save)


def _metrics_in(metadata: Any) -> dict[str, float]:
    # A step may come from a plain `save`, with any metadata.
    metrics = metadata.get("metrics") if isinstance(metadata, dict) else None
    pairs = metrics.items() if isinstance(metrics, dict) else ()
    return {
        name: float(value)
        for name, value in pairs
        if type(name) is str
        and (type(value) is float or (type(value) is int and abs(value) < 1e308))
    }


def save_in(folder: Store) -> str | None:
    """Return the name of the save that a folder holds, if its manifest can be read."""
    try:
        return manifest.read_save(folder)
    except (FileNotFoundError, CorruptError, UnsupportedError):
        return None


class History:
    """Reads a run's steps again and again, opening only the folders that may have changed."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._settled: dict[int, tuple[Entry, SavedStep | None]] = {}

    def read(self) -> list[SavedStep]:
        """Return the steps that the folder holds now, in order."""
        try:
            folders = step_folders(self._run)
        except NotADirectoryError:
            return []
        settled_before = time.time() - _SETTLED_AFTER
        known = {n: old for n, old in self._settled.items() if folders.get(n) == old[0]}
        others = [step for step in folders if step not in known]
        found = run_all(lambda step: read_step(self._run, step), others, self._run.readers)
        known |= {step: (folders[step], one) for step, one in zip(others, found, strict=True)}
        # The folders of an object store have no time.
        self._settled = {n: new for n, new in known.items() if 0 < new[0].modified < settled_before}
        return [one for step in folders if (one := known[step][1]) is not None]
