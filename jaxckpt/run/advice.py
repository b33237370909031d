"""The warnings of a run whose rules do not do what was meant. None is given at every save."""

from typing import Any

from jaxckpt.run.metrics import has_metric
from jaxckpt.run.pruning import UNSCORED_WORTH_A_WARNING, PruningReport
from jaxckpt.run.retention import KeepRules
from jaxckpt.text import some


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
