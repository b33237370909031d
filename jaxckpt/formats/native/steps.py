"""A run's folder: one checkpoint for each step, in a subfolder named by the step's number."""

import re

from jaxckpt.formats.native import manifest
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry

LAST_STEP = 10**19 - 1
_STEP = re.compile(r"0|[1-9][0-9]{0,18}")


def step_folders(run: Store) -> dict[int, Entry]:
    """Return, in order, the steps that have a folder. One may still lack its manifest."""
    return steps_among(run.list())


def steps_among(entries: dict[str, Entry]) -> dict[int, Entry]:
    """Return, in order, the folders of a listing that are named as steps."""
    steps = (int(name) for name in entries if entries[name].is_folder and _STEP.fullmatch(name))
    return {step: entries[str(step)] for step in sorted(steps)}


def newest_step(run: Store) -> Store | None:
    """Return the committed checkpoint with the highest number, if there is one."""
    for step in reversed(step_folders(run)):
        if manifest.NAME in (folder := run.child(str(step))).list():
            return folder
    return None
