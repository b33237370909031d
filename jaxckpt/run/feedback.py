"""What the user is told of a run's saves: the calls of `on_save`, and warnings about its rules."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.meeting import this_process
from jaxckpt.run.arguments import has_metric
from jaxckpt.run.pruning import UNSCORED_WORTH_A_WARNING, PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_save import Outcome
from jaxckpt.runtime.save_queue import SaveFuture
from jaxckpt.stores import Store
from jaxckpt.text import some


@dataclass(frozen=True)
class Saved:
    """A step that has become durable, as a run's `on_save` gets it.

    Attributes:
        step: Its number.
        path: Its folder or URL.
        nbytes: The size of its arrays.
        blocked_seconds: How long its `run.save` took, with any wait for the save before it.
        total_seconds: The time from that call until it was durable, and older steps had gone.
        deleted: The steps that went after it.
    """

    step: int
    path: Path | str
    nbytes: int
    blocked_seconds: float
    total_seconds: float
    deleted: tuple[int, ...]


class _AwaitedSave(NamedTuple):
    """A save of which `on_save` has not heard yet. `started` is by `time.monotonic`."""

    future: SaveFuture
    started: float
    blocked_seconds: float


class SaveCallback:
    """Calls the user's `on_save` once for each save that succeeds, on the run's calling thread."""

    def __init__(self, run: Store, on_save: Callable[[Saved], object] | None) -> None:
        if not (on_save is None or callable(on_save)):
            raise UnsupportedError(f"on_save must be a function, not {on_save!r:.80}.")
        self._run = run
        self._function = on_save
        self._awaited: deque[_AwaitedSave] = deque()

    def expect(self, future: SaveFuture, started: float) -> None:
        """Take note of a save whose call began at a time of `time.monotonic`, and returns now."""
        if self._function is not None and this_process()[0] == 0:
            self._awaited.append(_AwaitedSave(future, started, time.monotonic() - started))

    def forget(self) -> None:
        """Make no call for any of the saves so far."""
        self._awaited.clear()

    def call_for_ended_saves(self) -> None:
        """Call `on_save` for the saves that have ended. This waits for none."""
        while self._function is not None:
            # Another thread, or a signal handler, may run this too. Only the one whose `remove`
            # succeeds makes the call.
            try:
                save = self._awaited[0]
                if not save.future.join(0):
                    return
                self._awaited.remove(save)
            except (IndexError, ValueError):
                return
            outcome = save.future.result_if_succeeded()
            if isinstance(outcome, Outcome):
                self._function(self._as_saved(save, outcome))

    def _as_saved(self, save: _AwaitedSave, outcome: Outcome) -> Saved:
        folder = self._run.child(str(outcome.step))
        return Saved(
            step=outcome.step,
            path=folder.path or folder.location,
            nbytes=outcome.nbytes,
            blocked_seconds=save.blocked_seconds,
            total_seconds=max(save.blocked_seconds, outcome.ended - save.started),
            deleted=tuple(outcome.pruned.deleted) if outcome.pruned else (),
        )


class RuleWarnings:
    """Finds out when a run's keep rules do not do what was meant. It does no I/O.

    It watches the run's calls and their outcomes, and gives no warning at every save.
    """

    def __init__(self, rules: KeepRules) -> None:
        self._ranked_by = None if rules.best is None else rules.best.metric
        self._unseen_metric = self._ranked_by
        """The metric of `keep_best`, until a step has had it or its absence has been warned of."""
        self._unscored_limit = UNSCORED_WORTH_A_WARNING
        """How many unscored steps earn the next warning. It doubles each time."""
        self._said: set[str] = set()
        self._has_pruned = False
        self._was_skipped = False
        """Whether that metric was passed to a call that saved nothing."""
        self._was_skipped_before_save = False

    def note_skipped(self, metrics: Any) -> None:
        """Take note of the metrics of a call that saves nothing."""
        if self._unseen_metric is not None and not self._was_skipped:
            self._was_skipped = has_metric(metrics, self._unseen_metric)

    def note_saving(self) -> None:
        """Take note that a save starts. Its warnings go by the calls that came before it."""
        self._was_skipped_before_save = self._was_skipped

    def after_pruning(self, step: int, pruned: PruningReport) -> list[str]:
        """Return the warnings that the pruning after a step's save earns."""
        self._has_pruned = True
        warnings = [damage for damage in pruned.damage if self._is_new(damage)]
        if pruned.has_score:
            self._unseen_metric = None
        if self._was_skipped_before_save:
            warnings += self._about_skipped_metric()
        if pruned.unscored >= self._unscored_limit:
            while self._unscored_limit <= pruned.unscored:
                self._unscored_limit *= 2
            warnings.append(self._about_unscored_steps(pruned))
        if pruned.last_finite and self._is_new("not finite"):
            last = pruned.last_finite[0]
            warnings.append(
                "Every step that the keep_ rules keep has a metric that is NaN or infinite, so "
                f"step {last}, the newest whose metrics are finite, stays too. To go back to it, "
                f"and delete the later steps, call run.rewind({last})."
            )
        problems = [problem for problem in pruned.out_of_reach if self._is_new(problem)]
        if problems:
            warnings.append(
                f"Step {step} is saved, but older ones cannot be weighed. They stay, and do not "
                f"count toward the keep_ rules. {some(problems, 3)}"
            )
        return warnings

    def at_end(self) -> list[str]:
        """Return the warnings that the end of a run earns."""
        if self._was_skipped and self._has_pruned:
            return self._about_skipped_metric()
        return []

    def _about_unscored_steps(self, pruned: PruningReport) -> str:
        seen = some(pruned.metric_names, 30) or "none"
        if self._ranked_by in pruned.metric_names:
            cure = (
                "If the evaluator lags, save less often. Otherwise score the steps that are saved."
            )
        else:
            cure = "Start the evaluator, or correct the name."
        return (
            f"keep_best ranks by {self._ranked_by!r}, and {pruned.unscored} steps have no such "
            "score yet. Each stays until two later steps have one, so the run keeps growing. The "
            f"metrics that it has seen: {seen}. {cure}"
        )

    def _about_skipped_metric(self) -> list[str]:
        metric = self._unseen_metric
        if metric is None:
            return []
        self._unseen_metric = None
        return [
            f"keep_best ranks by {metric!r}, but so far that was passed only to calls that "
            "saved nothing, so no step is best. Pass force=True along with it."
        ]

    def _is_new(self, topic: str) -> bool:
        """Tell whether a topic comes up for the first time, and remember it."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
