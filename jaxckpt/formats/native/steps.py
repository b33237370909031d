"""A run's folder: one checkpoint for each step, in a subfolder named by the step's number."""

import re

from jaxckpt.formats.native import manifest
from jaxckpt.stores import Store

_STEP = re.compile(r"0|[1-9][0-9]{0,18}")


def numbered_folders(run: Store) -> list[int]:
    """Return, in order, the steps that have a folder. One may still lack its manifest."""
    entries = run.list()
    return sorted(
        int(name) for name in entries if entries[name].is_folder and _STEP.fullmatch(name)
    )


def newest_step(run: Store) -> Store | None:
    """Return the committed checkpoint with the highest number, if there is one."""
    for step in reversed(numbered_folders(run)):
        if manifest.NAME in (folder := run.child(str(step))).list():
            return folder
    return None
