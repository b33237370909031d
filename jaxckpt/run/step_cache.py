"""Read what a run's folder holds again and again. Nothing here changes it."""

import dataclasses
import time
from collections.abc import Sequence

from jaxckpt.runfolder.damage_marks import is_noted
from jaxckpt.runfolder.steps import Kind, RunFolder, Step, opened
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.threads import run_all

_SETTLED_AFTER = 5.0
"""The seconds after which a folder's time is sure to differ from that of its next change."""


class StepCache:
    """Opens only the steps that may have changed since it last looked."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._settled: dict[str, tuple[Entry, Step]] = {}
        self._unchanged: dict[str, Step] = {}
        self._opens_anothers = False

    def read(self, *, open_anothers: bool = True) -> list[Step]:
        """Return every entry that is or may be a step, oldest first.

        A step that an earlier call has returned may come without its `files`. Without
        `open_anothers`, another library's step may come without its metrics and its time.

        Raises:
            OSError: What would be the newest step cannot be looked at.
        """
        if open_anothers and not self._opens_anothers:  # Those that are kept were never opened.
            self._settled = {n: one for n, one in self._settled.items() if not one[1].is_anothers}
            self._opens_anothers = True
        try:
            folder = RunFolder(self._run)
        except NotADirectoryError:
            return []
        settled_before, entries = time.time() - _SETTLED_AFTER, folder.entries

        def read(name: str) -> Step:
            entry, step = self._settled.get(name, (None, None))
            if step is None or entry != entries[name]:
                step = self._unchanged.get(name)
                if step is not None and step.files != folder.look(name).files:
                    step = None
            if step is None or is_noted(step.folder, step.save):
                step = folder.look(name)
                return opened(step) if self._opens_anothers or not step.is_anothers else step
            return step

        folder.list_ahead()
        steps = run_all(read, folder.names()[::-1], self._run.readers)
        # A bucket's folders have no time, but the names of a step's files tell which save it is.
        self._unchanged = {
            step.name: step
            for step in steps
            if step.kind is Kind.OWN and not entries[step.name].modified and _has_own_data(step)
        }
        # A repair need not change a folder's time.
        self._settled = {
            step.name: (entries[step.name], dataclasses.replace(step, files={}))
            for step in steps
            if step.is_readable and 0 < entries[step.name].modified < settled_before
        }
        _raise_if_newest_is_out_of_reach(steps)
        return [step for step in steps if step.kind is not Kind.NONE]


def _has_own_data(step: Step) -> bool:
    return any(names.save_of(name) == step.save for name in step.files)


def _raise_if_newest_is_out_of_reach(steps: Sequence[Step]) -> None:
    for step in reversed(steps):
        if step.is_readable:
            return
        if step.kind is Kind.UNREACHABLE and isinstance(step.error, OSError):
            raise step.error
