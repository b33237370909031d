"""What the user of a run could have written down: what they did, and what they were told.

Nothing here predicts what a run does. Where the manual leaves a run free, the diary holds every
answer that would be right.
"""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rules:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: tuple | None = None


@dataclass
class Step:
    """A step that was saved. Without weights, it is only a number that got a score."""

    number: int
    weights: int | None
    of_orbax: bool = False
    is_there: bool = True
    """Nobody has deleted it on purpose, though it may have come to harm."""
    is_trimmed: bool = False
    is_announced: bool = True
    """A job has said that it is durable, or has saved after it, in this very folder."""
    is_given_up: bool = False
    """Training has gone on from an earlier step."""

    loss: float | None = None
    losses: list = field(default_factory=list)
    """Every score that these weights have had."""
    in_history: set = field(default_factory=lambda: {None})
    """What the history may show for it. None is no entry."""
    was_reported: bool = False
    was_ever_scored: bool = False
    """These weights, or earlier ones under this number, have had a score."""

    harm: str | None = None
    is_harm_known: bool = False
    """The run has had its chance to see the harm."""
    may_be_forgotten: bool = False
    """It is lost, and the run need not miss it any more."""

    is_pinned: bool = False
    may_be_pinned: bool = False

    @property
    def is_sound(self):
        return self.is_there and self.harm is None

    @property
    def may_pass_for_sound(self):
        return self.is_there and not self.is_harm_known

    @property
    def has_diverged(self):
        return self.loss is not None and not math.isfinite(self.loss)

    def score(self, loss):
        self.loss, self.was_ever_scored = loss, True
        self.losses.append(loss)
        self.in_history = {loss}
        if self.is_given_up:
            self.in_history.add(None)

    def doubt_history(self):
        self.in_history |= {None, *self.losses}


@dataclass
class Diary:
    steps: dict[int, Step] = field(default_factory=dict)
    stored: Rules = Rules()
    held: Step | None = None
    """The step that an evaluator has from `follow`."""
    half_copies: set[int] = field(default_factory=set)
    unreadable: set[int] = field(default_factory=set)
    """The numbers of another library's steps."""
    has_saved_a_loss: bool = False
    has_reported_a_loss: bool = False

    def where(self, wanted):
        return [step for _, step in sorted(self.steps.items()) if wanted(step)]

    def own(self):
        return self.where(lambda step: step.is_there and not step.of_orbax)

    def harmed(self, above=-1):
        return self.where(lambda step: step.is_there and step.harm and step.number > above)

    def newest_sound(self):
        return max((step.number for step in self.where(lambda step: step.is_sound)), default=-1)

    def highest(self):
        there = [step.number for step in self.where(lambda step: step.is_there)]
        return max([-1, *there, *self.half_copies])

    def saved(self, number, weights, loss):
        old = self.steps.get(number)
        if old is None or old.weights != weights:
            self.steps[number] = Step(number, weights)
        step = self.steps[number]
        if old is not None and old.weights is None:
            # A score for a bare number is in the history, though it ranks no weights.
            step.in_history |= old.in_history
        elif old is not None:
            step.was_ever_scored = old.was_ever_scored
        step.is_trimmed = False
        if loss is not None:
            step.score(loss)
            self.has_saved_a_loss = True
        self.half_copies.discard(number)
        for lost in self.where(lambda step: step.harm == "lost folder"):
            lost.may_be_forgotten = True
        return step

    def reported(self, number, loss):
        if number not in self.steps:
            self.steps[number] = Step(number, None, is_there=False)
        self.steps[number].score(loss)
        self.steps[number].was_reported = True
        self.has_reported_a_loss = True

    def went_on_from(self, number, *, surely):
        """Training has saved a step that follows from `number`, and not from any later one."""
        later = self.where(lambda step: step.number > number and not step.is_given_up)
        fell_back = any(step.is_there and not step.may_be_forgotten for step in later)
        for step in later:
            if step.weights is None and not fell_back:
                continue
            step.doubt_history()
            if surely and fell_back and step.weights is not None:
                step.is_given_up = True
                step.in_history = {None}

    def rewound(self, number):
        self.steps = {n: step for n, step in self.steps.items() if n <= number}

    def lost_hidden_files(self):
        """Only what is in the steps' own folders is sure to be known after this."""
        for step in self.steps.values():
            step.is_announced = False
            if not step.is_sound or step.of_orbax:
                step.doubt_history()
            if step.harm in ("lost folder", "lost manifest"):
                step.may_be_forgotten = True
