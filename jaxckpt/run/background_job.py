"""What a run does in the background for one step. It changes the folder, and none of the run."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.format import Stamp, Written
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.run import deleting, pruning
from jaxckpt.run.ledger import Ledger
from jaxckpt.run.pruning import PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.runfolder import damage_marks
from jaxckpt.runfolder.steps import Kind, Step, as_saved
from jaxckpt.stores import Store


@dataclass(frozen=True)
class Outcome:
    """A step that is durable. All but its time and the ledger is the same on every host.

    Attributes:
        ended: When it was durable and older steps had gone, by `time.monotonic`.
        ledger: What the next save needs to know. Only process 0 has one, if its pruning ended.
        pruned: What pruning has seen, if it ended.
        warnings: What went wrong on the way, without costing the step.
    """

    step: int
    nbytes: int
    ended: float
    ledger: Ledger | None
    pruned: PruningReport | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class StepJob:
    """One step's save. `metadata` is the run's own, or None."""

    run: Store
    rules: KeepRules
    metadata: Any
    ledger: Ledger | None
    step: int
    metrics: Mapping[str, float]
    stamp: Stamp

    def __call__(self, commit: Callable[[], Written], meeting: Meeting) -> Outcome:
        """Make the step durable, and then prune. No host returns before process 0 has done both."""
        if meeting.index == 0:
            with meeting.keeping_alive():
                _prepare(self.run, is_first=self.ledger is None)
        written, after = commit(), None

        def prune(reports: list[list[str]]) -> tuple[Any, list[str]]:
            nonlocal after
            warnings = list(dict.fromkeys(message for report in reports for message in report))
            given = self.run, self.rules, self.metadata, self.ledger
            try:
                after, found = pruning.prune(
                    *given, self._saved(written), lambda _: meeting.pulse()
                )
            except (OSError, CheckpointError) as error:
                failure = f"Step {self.step} is saved, but older ones could not be deleted, or its "
                failure += f"history written: {error}. The next save tries again."
                return None, [*warnings, failure]
            return dataclasses.astuple(found), warnings

        pruned, warnings = meeting.decide(written.warnings, prune)
        report = pruned and PruningReport(*pruned)
        return Outcome(self.step, written.nbytes, time.monotonic(), after, report, tuple(warnings))

    def _saved(self, written: Written) -> Step:
        folder = self.run.child(name := str(self.step))
        step = Step(self.step, name, Kind.OWN, folder, metrics=self.metrics, nbytes=written.nbytes)
        return as_saved(step, written.save, self.stamp)


def _prepare(run: Store, *, is_first: bool) -> None:
    """Neither of these is needed for the step to be sound, and later saves try again."""
    if is_first:
        with contextlib.suppress(OSError, CheckpointError):
            deleting.make_room(run)
    with contextlib.suppress(OSError, CheckpointError):
        damage_marks.write_marks(run)
