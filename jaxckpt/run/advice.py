"""The warnings of a run whose rules do not do what was meant. None is given at every save."""

from collections.abc import Iterator
from typing import Any

from jaxckpt.run.metrics import has_metric
from jaxckpt.run.pruning import UNSCORED_WORTH_A_WARNING, PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.run.step_save import Outcome
from jaxckpt.text import some


class Advice:
    """Watches the calls of one run and their outcomes. Nothing here does I/O."""

    def __init__(self, rules: KeepRules) -> None:
        self._ranked_by = None if rules.best is None else rules.best.metric
        self._unseen_metric = self._ranked_by
        """The same, while no step has had it, and nothing has been said of that."""
        self._many_unscored = UNSCORED_WORTH_A_WARNING
        self._said: set[str] = set()
        self._has_pruned = self._was_skipped = self._was_skipped_before_save = False

    def note_skipped(self, metrics: Any) -> None:
        """Take note of the metrics of a call that saves nothing."""
        if self._unseen_metric is not None and not self._was_skipped:
            self._was_skipped = has_metric(metrics, self._unseen_metric)

    def note_saving(self) -> None:
        """Take note that a save starts. It is judged by the calls that came before it."""
        self._was_skipped_before_save = self._was_skipped

    def after_save(self, outcome: Outcome) -> list[str]:
        """Return the warnings that a save earns."""
        found = () if outcome.pruned is None else self._of(outcome.step, outcome.pruned)
        return [*outcome.warnings, *found]

    def at_end(self) -> list[str]:
        """Return the warnings that the end of a run earns."""
        return list(self._of_skipped()) if self._was_skipped and self._has_pruned else []

    def _of(self, step: int, pruned: PruningReport) -> Iterator[str]:
        self._has_pruned = True
        yield from filter(self._is_new, pruned.damage)
        if pruned.has_score:
            self._unseen_metric = None
        if self._was_skipped_before_save:
            yield from self._of_skipped()
        if pruned.unscored >= self._many_unscored:
            while self._many_unscored <= pruned.unscored:
                self._many_unscored *= 2
            yield self._of_unscored(pruned)
        if pruned.last_finite and self._is_new("not finite"):
            last = pruned.last_finite[0]
            yield (
                "Every step that the keep_ rules keep has a metric that is NaN or infinite, so "
                f"step {last}, the newest whose metrics are finite, stays too. To go back to it, "
                f"and delete the later steps, call run.rewind({last})."
            )
        if problems := list(filter(self._is_new, pruned.out_of_reach)):
            yield (
                f"Step {step} is saved, but older ones cannot be weighed. They stay, and do not "
                f"count toward the keep_ rules. {some(problems, 3)}"
            )

    def _of_unscored(self, pruned: PruningReport) -> str:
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

    def _of_skipped(self) -> Iterator[str]:
        metric, self._unseen_metric = self._unseen_metric, None
        if metric is not None:
            yield (
                f"keep_best ranks by {metric!r}, but so far that was passed only to calls that "
                "saved nothing, so no step is best. Pass force=True along with it."
            )

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
