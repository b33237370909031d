"""What a run's folder should hold, and what each call should make of it. Nothing here does I/O."""

import math
from dataclasses import dataclass, field


@dataclass
class Step:
    """A step of ours with a manifest.

    `damage` is "data", "manifest" or None. Damage to data is `known` once a run has met it.
    `first` is the version as which it was first saved, and `saved_loss` is the loss before reports.
    """

    version: int
    loss: float
    saved_loss: float
    first: int
    trimmed: bool = False
    damage: str | None = None
    known: bool = False
    hidden: bool = False

    @property
    def counts(self):
        return not (self.hidden or self.damage == "manifest" or (self.damage and self.known))


@dataclass
class Folder:
    steps: dict[int, Step] = field(default_factory=dict)
    orbax: dict[int, int] = field(default_factory=dict)
    unfinished: set[int] = field(default_factory=set)
    foreign: set[int] = field(default_factory=set)
    rule: tuple | None = None
    pinned: set[int] = field(default_factory=set)
    recorded: dict[int, tuple[int, float]] = field(default_factory=dict)
    reports: list[tuple[int, int | None, float]] = field(default_factory=list)

    def put(self, number, version, loss):
        """A step that is saved again keeps its reports, and those beat its own loss."""
        old = self.steps.get(number)
        first = old.first if old and old.counts else version
        self.steps[number] = Step(version, self.reported(number, [first], loss), loss, first)

    def reported(self, number, firsts, otherwise):
        found = [loss for n, first, loss in self.reports if n == number and first in firsts]
        return found[-1] if found else otherwise

    def report(self, number, loss):
        if number in self.counted():
            first, self.steps[number].loss = self.steps[number].first, loss
        else:
            first = self.recorded.get(number, [None])[0]
            if number in self.steps and self.steps[number].first == first:
                self.steps[number].loss = loss
        self.reports.append((number, first, loss))

    def records(self, numbers):
        return {n: (self.steps[n].first, self.steps[n].saved_loss) for n in numbers}

    def history(self):
        saved = self.recorded | self.records(self.counted())
        losses = {number: loss for number, _, loss in self.reports}
        for number, (first, loss) in saved.items():
            losses[number] = self.reported(number, [first, None], loss)
        return dict(sorted(losses.items()))

    def rewind(self, last):
        self.steps = {n: step for n, step in self.steps.items() if n <= last}
        self.unfinished = {n for n in self.unfinished if n <= last}
        self.recorded = {n: saved for n, saved in self.recorded.items() if n <= last}
        self.reports = [report for report in self.reports if report[0] <= last]

    def adopt(self, keep_best, version):
        """Store the rule of the save of some version, and return any that it replaces."""
        old, self.rule = self.rule, keep_best or self.rule
        if old in (None, self.rule):
            return None
        known = [n for n, s in self.steps.items() if s.counts or (s.hidden and n in self.recorded)]
        ranked = self.ranking(old, [n for n in known if self.steps[n].first != version])
        self.pinned |= {self.steps[number].first for number in ranked[: old[2]]}
        return old

    def counted(self):
        return sorted(number for number, step in self.steps.items() if step.counts)

    def top(self):
        return max([-1, *self.steps, *self.orbax, *self.unfinished])

    def ranking(self, keep_best, among=None):
        losses = {n: self.steps[n].loss for n in sorted(self.counted() if among is None else among)}
        order = [n for n, loss in losses.items() if not math.isnan(loss)]
        return sorted(order, key=losses.get, reverse=keep_best[1] == "max")

    def best(self, keep_best):
        """Orbax's steps have no metrics here, but those that were reported."""
        losses = {number: self.reported(number, [None], math.nan) for number in self.orbax}
        losses |= {number: self.steps[number].loss for number in self.counted()}
        ranked = [number for number in sorted(losses) if not math.isnan(losses[number])]
        return {"min": min, "max": max}[keep_best[1]](ranked, key=losses.get, default=None)

    def doomed(self, keep_last, keep_every, keep_best, **_):
        """Return the steps that go, and the one that stays only for its finite loss."""
        order = self.counted()
        if not (keep_last or keep_every or keep_best):
            return set(), None
        keep = set(order[-(keep_last or 1) :])
        keep |= {n for n in order if keep_every and n % keep_every == 0}
        keep |= set(self.ranking(self.rule)[: self.rule[2]] if self.rule else [])
        finite = [n for n in order if math.isfinite(self.steps[n].loss)]
        rescued = finite[-1] if finite and keep.isdisjoint(finite) else None
        keep |= {n for n in order if self.steps[n].first in self.pinned}
        return set(order) - keep - {rescued}, rescued

    def walk(self, *, finds_damage):
        """Go down from the newest step, as `resume` does, or else as `restore` does.

        Returns:
            The step that is taken, -1, or the type of the error. And the damaged steps above it.
        """
        passed = []
        for number in sorted([*self.steps, *self.orbax], reverse=True):
            step = self.steps.get(number)
            if step and step.hidden:
                return OSError, passed
            if step is None or (step.counts and not (step.damage and finds_damage)):
                return number, passed
            passed.append(number)
        return -1, passed

    def version(self, number):
        return self.orbax[number] if number in self.orbax else self.steps[number].version

    def warnings(self, taken, passed):
        """Return a pattern for each warning that taking a step earns."""
        found = [f"^Step {number} is damaged" for number in passed]
        found += ["with data but no manifest"] * (sum(n > taken for n in self.unfinished) > 1)
        return found + ["which a run cannot read"] * any(n > taken for n in self.foreign)
