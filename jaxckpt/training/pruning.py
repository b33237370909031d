"""Delete the steps that no rule keeps, and what crashes have left. Only process 0 does this."""

import contextlib
import os
import time
from collections.abc import Mapping

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native import commit, manifest, names
from jaxckpt.formats.native.steps import step_folders
from jaxckpt.stores import Store
from jaxckpt.stores.threads import run_all
from jaxckpt.training.following import is_leased
from jaxckpt.training.history import DAMAGE_MARK, read_step, save_in
from jaxckpt.training.retention import Rules, Steps, contenders, steps_to_delete

_RECHECKED = 16
"""How many of the steps that stay are seen to be there still, before others go for their sake."""
_SWEEP_EVERY = 600.0


class Pruner:
    """Reads the run's folder once. After that, a save costs the same however long the run is.

    Attributes:
        damaged: The save in each step that this process has found damaged. Those never count.
    """

    def __init__(self, run: Store, rules: Rules) -> None:
        self._run, self._rules = run, rules
        self.damaged: dict[int, str] = {}
        self._steps: dict[int, Mapping[str, float]] | None = None
        self._debris: list[int] = []
        self._next_sweep = 0.0

    def forget(self) -> None:
        """Read the folder again at the next save."""
        self._steps = None

    def prune(self, step: int, metrics: Mapping[str, float]) -> Steps:
        """Take note of a step that has become durable, and delete what that makes needless.

        Returns:
            The steps that were weighed, or none if there was no choice to make.
        """
        self.damaged.pop(step, None)
        # It stays unset if anything below fails, so that the next pass starts from the folder.
        steps, self._steps = self._steps, None
        if steps is not None:
            steps[step] = metrics
            if len(steps) <= (self._rules.last or 1):
                self._sweep()
                self._steps = steps
                return {}
        if steps is None or not self._can_rely_on(steps, step):
            steps = self._survey(step)
        spared = [old for old in steps_to_delete(steps, self._rules) if not self._retire(old)]
        self._sweep()
        self._steps = {n: steps[n] for n in contenders(steps, self._rules) + spared}
        return steps

    def _can_rely_on(self, steps: dict[int, Mapping[str, float]], newest: int) -> bool:
        if not steps_to_delete(steps, self._rules):
            return True
        staying = [n for n in contenders(steps, self._rules)[:_RECHECKED] if n != newest]
        return all(save_in(self._run.child(str(n))) for n in staying)

    def _survey(self, newest: int) -> dict[int, Mapping[str, float]]:
        """Return the sound steps up to `newest`, and note which folders may hold debris."""
        run, steps = self._run, {}
        folders = list(step_folders(run))
        self._debris, self._next_sweep = folders, 0.0
        if not self._rules.keep_all:
            for one in run_all(lambda n: read_step(run, n), folders, run.readers):
                if one and one.step <= newest and self.damaged.get(one.step) != one.save:
                    steps[one.step] = one.metrics
        return dict(steps)

    def _retire(self, step: int) -> bool:
        """Delete a step, unless a follower is using it."""
        folder = self._run.child(str(step))
        if is_leased(folder):
            return False
        # A link leads to a checkpoint that belongs elsewhere.
        if not os.path.islink(folder.location):
            commit.delete(folder)
            if sweep_step(folder):
                self._debris.append(step)
        return True

    def _sweep(self) -> None:
        if self._debris and time.monotonic() >= self._next_sweep:
            run, steps = self._run, self._debris
            left = run_all(lambda step: sweep_step(run.child(str(step))), steps, run.readers)
            self._debris = [step for step, remains in zip(steps, left, strict=True) if remains]
            self._next_sweep = time.monotonic() + _SWEEP_EVERY

    def mark_damage(self) -> None:
        """Leave word for later processes, whose `resume` may never come across these steps."""
        for step, save in self.damaged.items():
            folder = self._run.child(str(step))
            with contextlib.suppress(OSError), names.new_save() as own:
                if save_in(folder) == save:
                    scratch = names.scratch_file(own, "mark")
                    folder.publish(DAMAGE_MARK + save, b"", replace=True, scratch=scratch)


def sweep_step(folder: Store) -> bool:
    """Clear what an ended save or deletion has left. Return whether some of it has to wait."""
    entries = folder.list()
    if os.path.islink(folder.location):
        return False
    saves = set(filter(None, map(names.save_of, entries)))
    if manifest.NAME in entries:
        if len(saves) > 1 or any(map(names.is_scratch, entries)):
            with contextlib.suppress(CheckpointError):
                commit.sweep(folder, entries, time.time())
        return False
    with contextlib.suppress(CheckpointError):
        commit.sweep(folder, entries, time.time())
    folder.delete(name for name in entries if name.startswith(DAMAGE_MARK))
    folder.remove_if_empty()
    return bool(saves) and any(map(names.save_of, folder.list()))


def delete_step(folder: Store) -> None:
    """Delete a step of ours even if it is damaged or in use. Of a link, only the link goes."""
    entries = folder.list()
    files = [name for name in entries if names.save_of(name)]
    if not (files or save_in(folder) or list(entries) == [manifest.NAME]):
        return
    if os.path.islink(folder.location):
        os.unlink(folder.location)
        return
    commit.delete(folder)
    folder.delete(files)
    sweep_step(folder)
