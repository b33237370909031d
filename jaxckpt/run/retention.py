"""The `keep_` rules: parsing them, planning which steps go, and storing them with the run.

A rule is a pure function from the `Candidates` to the steps that it has `Kept`. `plan` applies all
of `RULES`, and deletes what none keeps. To add a rule, say `keep_x`:

1. Give `KeepRules` a field `x`, and check the argument in `parse_rules`.
2. Write the function, and list it in `RULES`. `Kept` explains the one choice that it has to make,
   from which `plan` works out the witnesses and the settled steps.
3. Add the argument to `Run.__init__` and its docstring, and pass it on to `parse_rules`. Then pin
   the new signature: `python -m tests.compatibility.surface > tests/compatibility/surface.txt`.

Such a rule holds only for a job that is given it, as `keep_last` does. If it should also protect
steps from a later job that leaves it out, it has to be stored: give `StoredRules` (in `runfolder`)
the field, and handle it in `_rules_in_force`, `_rules_to_store` and `_kept_by_replaced_rules`.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from jaxckpt.errors import CorruptError, UnsupportedError, warn
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.orbax import records
from jaxckpt.run.arguments import as_count
from jaxckpt.runfolder import history
from jaxckpt.runfolder.journal import (
    SETTINGS_FILE,
    Best,
    Event,
    Intent,
    Journal,
    RunSettings,
    StoredRules,
    write_settings,
)
from jaxckpt.runfolder.state import Reach, RunState, damaged_records
from jaxckpt.runfolder.steps import Kind, Metrics, Step, metrics_of, recorded_scores
from jaxckpt.text import printable, some
from jaxckpt.tree.describe import differing_keys
from jaxckpt.tree.encoding import decode_value, encode_value
from jaxckpt.tree.paths import label

_LATER_SCORES = 2
"""A step stops waiting for its score once this many later ones have theirs. One would not be
enough, since evaluators that work side by side may finish out of order."""


@dataclass(frozen=True)
class KeepRules:
    """The `keep_` arguments of a `Run`, each under the rest of its name, and None if left out."""

    last: int | None = None
    every: int | timedelta | None = None
    best: Best | None = None

    @property
    def keep_all(self) -> bool:
        """Whether no rule was given, so that nothing is deleted."""
        return all(value is None for value in vars(self).values())

    def __str__(self) -> str:
        arguments = []
        for name, value in vars(self).items():
            shown = tuple(value) if isinstance(value, Best) else value
            arguments.append(f"keep_{name}={shown!r}")
        return ", ".join(arguments)


def parse_rules(keep_last: Any = None, keep_every: Any = None, keep_best: Any = None) -> KeepRules:
    """Return the rules behind the arguments of `Run`, or refuse them."""
    return KeepRules(
        every=None if keep_every is None else _parse_every(keep_every),
        last=None if keep_last is None else as_count("keep_last", keep_last),
        best=None if keep_best is None else _parse_best(keep_best),
    )


def _parse_every(keep_every: Any) -> int | timedelta:
    if not isinstance(keep_every, timedelta):
        return as_count("keep_every, unless it is a timedelta,", keep_every)
    if keep_every <= timedelta(0):
        raise UnsupportedError(f"keep_every must be a time above zero, not {keep_every!r}.")
    return keep_every


def _parse_best(keep_best: Any) -> Best:
    match keep_best:
        case [str(metric), "min" | "max" as mode]:
            return Best(metric, mode)
        case [str(metric), "min" | "max" as mode, places]:
            return Best(metric, mode, as_count("The count in keep_best", places))
    raise UnsupportedError(
        'keep_best takes a metric, "min" or "max", and optionally a count, as in '
        f'("loss", "min", 3), not {keep_best!r:.80}.'
    )


# --- The rules ---


class Candidates(NamedTuple):
    """The sound steps that a rule chooses from, by number, oldest first.

    These need not be all of the run's. Deleted steps are gone, and settled ones may be left out
    (see `Kept`). So when a step is missing, a rule may keep more of the others, but never fewer.

    Attributes:
        steps: Each has its `time`, `nbytes` and so on.
        metrics: Those of each step, with what has been reported since its save.
    """

    steps: Mapping[int, Step]
    metrics: Mapping[int, Metrics]


class Kept(NamedTuple):
    """The steps that one rule keeps. If in doubt, use `for_now`, which is always correct.

    Attributes:
        for_now: Steps that the rule must see again in later plans, the most important first. They
            are the *witnesses*: other steps go because these are there. So they are read again
            before anything is deleted, in case one has been removed or damaged.
        for_good: Steps that stay whatever is saved later, and whose absence would not make the rule
            choose others. They become *settled*: a trainer drops them from its state, so that a
            save costs no more in a run that has kept thousands.
    """

    for_now: Sequence[int] = ()
    for_good: Set[int] = frozenset()


def _keep_last(candidates: Candidates, rules: KeepRules) -> Kept:
    """Keep the newest steps. The very newest stays even without `keep_last`."""
    newest_first = sorted(candidates.steps, reverse=True)
    return Kept(for_now=newest_first[: rules.last or 1])


def _keep_best(candidates: Candidates, rules: KeepRules) -> Kept:
    """Keep the steps with the best values of a metric."""
    if rules.best is None:
        return Kept()
    return Kept(for_now=history.ranked(candidates.metrics, rules.best))


def _keep_every(candidates: Candidates, rules: KeepRules) -> Kept:
    """Keep the milestones: the first step of each period of so many steps, or so much time.

    A milestone does matter to the other steps of its period. `_milestones_in_use` keeps it from
    being settled while there are any.
    """
    return Kept(for_good=_milestones_among(candidates.steps, rules.every))


RULES = (_keep_best, _keep_every, _keep_last)
"""Every rule. Each is called whether or not its argument was given. Only the first few dozen
witnesses are read again, so a rule that may have very many comes last."""


def _period(step: Step, every: int | timedelta | None) -> tuple[str, float] | None:
    """Return the period of `keep_every` in which a step lies, or None if it lies in none."""
    if every is None:
        return None
    if not isinstance(every, timedelta):
        is_before_first_multiple = 0 < step.number < every
        return None if is_before_first_multiple else ("multiple", step.number // every)
    if step.time is None:
        return "untimed", step.number
    return "span", step.time // every.total_seconds()


def _milestones_among(steps: Mapping[int, Step], every: int | timedelta | None) -> set[int]:
    """Return the steps that `keep_every` keeps: the first at or past each multiple or time."""
    firsts: dict[tuple[str, float], int] = {}
    for number in sorted(steps):
        period = _period(steps[number], every)
        if period is not None:
            firsts.setdefault(period, number)
    return set(firsts.values())


# --- The plan, which applies them ---


class Deletion(NamedTuple):
    """One step that is to be deleted.

    Attributes:
        step: The step as it was when that was decided.
        proof: Why it may go, for the log.
        saves: The names of the saves whose files go with it.
    """

    step: Step
    proof: str
    saves: Set[str]

    def as_event(self, turn: int, by: Intent) -> Event:
        """Return its record in the journal."""
        kind: Literal["lost", "delete"] = "lost" if self.step.is_lost else "delete"
        return Event(turn, kind, self.step.number, " ".join(sorted(self.saves)), by=by.name)

    def applies_to(self, now: Step | None) -> bool:
        """Tell whether a later look has found the same weights there, or none."""
        return now is None or not now.is_open or now.first_save == self.step.first_save


@dataclass(frozen=True)
class Plan:
    """What is to become of the steps of a state.

    Attributes:
        deletions: The steps that no rule keeps, oldest first.
        witnesses: The kept steps for whose sake they go, the most important first.
        settled: The steps that stay for good, and bear on no other. A later plan can do without.
        unscored: The steps that may still get the metric of `keep_best`.
        waiting: Those of them that stay for this reason alone.
        last_finite: The steps that stay only because the metrics of all that are kept diverged.
        has_score: Whether some step has the metric of `keep_best`.
    """

    deletions: list[Deletion] = field(default_factory=list)
    witnesses: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)
    unscored: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    last_finite: list[int] = field(default_factory=list)
    has_score: bool = False


def plan(state: RunState, given: KeepRules) -> Plan:
    """Apply the rules that are given, and those that the run has stored. This does no I/O.

    A stored rule protects steps, but never turns deleting on. Leaving a step out of the state can
    only make the plan keep more of the others.
    """
    steps = _candidates(state)
    if given.keep_all:
        return Plan(settled=list(steps)[:-1])
    if state.settings is None:  # The stored rules are unreadable, and may have kept any step.
        return Plan()
    rules = _rules_in_force(state, given)
    metrics = {number: metrics_of(state.journal, step) for number, step in steps.items()}
    finite = _finite_steps(metrics)

    kept_by_rules: set[int] = set()
    for_good = _pinned_or_linked(steps, state.settings)
    witnesses: list[int] = []
    for rule in RULES:
        kept = rule(Candidates(steps, metrics), rules)
        kept_by_rules.update(kept.for_now, kept.for_good)
        for_good.update(kept.for_good)
        witnesses += kept.for_now
        # While a kept step is finite, no other stays as `last_finite`. So it is a witness too.
        witnesses += [number for number in finite if number in kept.for_good][-1:]

    # Beside the rules, a step stays to go back to after a divergence, or to wait for its score.
    last_finite = _last_finite(metrics, finite, kept_by_rules)
    unscored = _unscored(state, metrics, given.best.metric) if given.best else []
    staying = {*kept_by_rules, *for_good, *last_finite}
    doomed = sorted(steps.keys() - staying - set(unscored))

    witnesses = list(dict.fromkeys(last_finite + witnesses))
    unsettled = {*witnesses, *(steps.keys() - for_good)}
    witnesses += sorted(_milestones_in_use(steps, rules.every, unsettled) - set(witnesses))
    proof = f"none of {rules} keeps it, and step {max(steps, default=None)} is durable"
    best = rules.best
    return Plan(
        deletions=[Deletion(steps[number], proof, {steps[number].save}) for number in doomed],
        witnesses=witnesses,
        settled=sorted(for_good - set(witnesses)),
        unscored=unscored,
        waiting=[number for number in unscored if number not in staying],
        last_finite=last_finite,
        has_score=best is not None and any(best.metric in values for values in metrics.values()),
    )


def _candidates(state: RunState) -> dict[int, Step]:
    """Return the steps that the rules apply to. Any other stays, and takes no step's place."""
    in_doubt = damaged_records(state).values()  # A damaged file may have held a step's best score.
    return {
        step.number: step
        for step in state.entries()
        if step.kind is Kind.OWN and step.is_open and step.has_all_files
        if not any(step.number in numbers for numbers in in_doubt)
    }


def _rules_in_force(state: RunState, given: KeepRules) -> KeepRules:
    """Return the rules that are given, with the stored ones in place of those left out."""
    stored = state.rules
    return dataclasses.replace(
        given, best=given.best or stored.best, every=given.every or stored.every
    )


def _pinned_or_linked(steps: Mapping[int, Step], settings: RunSettings) -> set[int]:
    """Return the steps that only the user deletes.

    A step is pinned if a rule was keeping it when another replaced that rule. A link leads to a
    checkpoint that belongs elsewhere.
    """
    return {
        number
        for number, step in steps.items()
        if step.notes.is_pinned or settings.pinned.get(number) == step.first_save or step.is_link
    }


def _milestones_in_use(
    steps: Mapping[int, Step], every: int | timedelta | None, unsettled: Set[int]
) -> set[int]:
    """Return the milestones whose periods have a step that later plans will see.

    If such a milestone were settled, that step would pass for the first of its period.
    """
    periods = {_period(steps[number], every) for number in unsettled}
    milestones = _milestones_among(steps, every)
    return {number for number in milestones if _period(steps[number], every) in periods}


def _finite_steps(metrics: Mapping[int, Metrics]) -> list[int]:
    """Return the steps that have not diverged. A metric that is finite nowhere does not count."""
    counted = {
        name for values in metrics.values() for name in values if math.isfinite(values[name])
    }
    return sorted(
        number
        for number, values in metrics.items()
        if all(math.isfinite(value) for name, value in values.items() if name in counted)
    )


def _last_finite(metrics: Mapping[int, Metrics], finite: list[int], kept: Set[int]) -> list[int]:
    """Return the steps to go back to, if every one that is kept has diverged."""
    if any(number in kept for number in finite):
        return []
    if finite:
        return finite[-1:]
    # No step is finite throughout, since one metric diverged before another had its first value.
    # Then each metric keeps the last step in which it was finite.
    last_steps = set()
    for name in {name for number in kept for name in metrics[number]}:
        sound = [
            number
            for number, values in metrics.items()
            if math.isfinite(values.get(name, math.nan))
        ]
        if sound and not any(number in kept for number in sound):
            last_steps.add(max(sound))
    return sorted(last_steps)


def _unscored(state: RunState, metrics: Mapping[int, Metrics], name: str) -> list[int]:
    """Return the steps that lack a metric, and that an evaluator may still be about to score."""
    lacking = [number for number, values in metrics.items() if name not in values]
    if not lacking:
        return []
    journal = state.journal
    scored = {number for number, values in metrics.items() if name in values}
    has_come = bool(scored) or next(journal.with_metric(name), None) is not None
    if has_come and not history.comes_by_report(state, name):
        return []  # The metric only ever comes with a save, so these steps will never get it.
    # Steps that were scored and have since been deleted count as later scores too.
    newest = max(metrics)
    recorded = (event.step for event in journal.with_metric(name) if event.step <= newest)
    distinct = (number for number, _ in itertools.groupby(recorded))
    once_scored = (number for number in distinct if _was_scored(journal, number, name))
    latest = sorted({*scored, *itertools.islice(once_scored, _LATER_SCORES)})[-_LATER_SCORES:]
    given_up_below = latest[0] if len(latest) == _LATER_SCORES else 0
    return [number for number in lacking if number >= given_up_below]


def _was_scored(journal: Journal, number: int, name: str) -> bool:
    """Tell whether the journal has a metric for the weights that a step had last."""
    saves = journal.saves_of(number)
    if not saves:
        return False
    reported = recorded_scores(journal, number, saves[-1].first_save)
    return name in saves[-1].metrics or name in reported


# --- The rules and the metadata that a run stores ---


def stored_settings(state: RunState) -> RunSettings:
    """Return what a run has stored. Damaged settings count as none, with a warning."""
    if state.settings is None:
        warn(f"{_damaged(state)} Give them to the Run again.")
        return RunSettings()
    return dataclasses.replace(state.settings, rules=state.rules)


def stored_metadata(state: RunState, settings: RunSettings) -> Any:
    """Return a run's stored config, else that of an Orbax manager before it, else an empty dict."""
    if settings.metadata is not None:
        return decode_value(encode_value(settings.metadata))  # The caller may change its copy.
    try:
        return records.managers_metadata(state.store)
    except CorruptError as error:
        warn(f"The run has lost the metadata of Orbax's manager. {error}")
        return {}


def _damaged(state: RunState) -> str:
    file = printable(state.journal.folder.child(SETTINGS_FILE))
    return f"{file} is damaged, so the run has lost its keep_best and its metadata."


def rules_to_carry(state: RunState, given: KeepRules) -> dict[str, Any]:
    """Return what the next step's manifest says of the rules, as plain data."""
    rules = _rules_to_store(state, given)
    is_reported = rules.best is not None and history.comes_by_report(state, rules.best.metric)
    return rules.as_fields() | {"is_reported": is_reported}


def _rules_to_store(state: RunState, given: KeepRules) -> StoredRules:
    """Return the rules to remember from the next save on."""
    old = state.rules
    others = (step_names.parse(step.name) for step in state.entries() if step.is_anothers)
    prefix = next((name.prefix for name in others if name and not name.is_usual), old.prefix)
    return StoredRules(best=given.best or old.best, every=given.every or old.every, prefix=prefix)


def store_settings(
    state: RunState, saved: Step, given: KeepRules, metadata: Any
) -> tuple[RunState, list[str]]:
    """Store the arguments that differ from the settings, once a step has been `saved` with them.

    The steps that a replaced rule was keeping are pinned: they stay until the user deletes them.

    Returns:
        The state with the settings that now hold, and what to warn of.
    """
    before = state.without([saved.name])
    rules = _rules_to_store(before, given)
    if not rules.prefix:
        carried = saved.rules or StoredRules()
        rules = rules._replace(prefix=carried.prefix or None)
    old = state.settings
    if old is None:
        return _replace_damaged(state, _earlier_steps(state, saved), rules, given, metadata)
    pinned = dict(old.pinned)
    warnings: list[str] = []
    if before.rules != rules:
        earlier = _earlier_steps(state, saved)
        kept, warnings = _kept_by_replaced_rules(state, earlier, before.rules, rules)
        pinned |= {number: earlier[number].first_save for number in kept}
    if not state.has_settings:
        # The old rules came with a step, perhaps of another run, so replacing them is no news.
        warnings = []
    changed = [] if metadata is None else differing_keys(old.metadata, metadata)
    if changed and old.metadata is not None:
        keys = some(list(map(label, changed)), 20)
        warnings.append(f"The run's metadata replaces the stored one, which differs at {keys}.")
    if changed or rules != old.rules:
        state = _store(state, RunSettings(rules, metadata if changed else old.metadata, pinned))
    return state, warnings


def adopt_carried_rules(state: RunState) -> RunState:
    """In a copy that lacks its settings, store the rules that its steps carry, before those go."""
    if state.settings is None or state.has_settings or state.rules == StoredRules():
        return state
    return _store(state, RunSettings(state.rules))


def _store(state: RunState, new: RunSettings) -> RunState:
    write_settings(state.journal, new)
    return dataclasses.replace(state.refresh(Reach.JOURNAL), settings=new)


def _earlier_steps(state: RunState, saved: Step) -> dict[int, Step]:
    """Return the steps that were there before a save. The journal speaks for those out of reach."""
    steps = {}
    for step in state.entries():
        if step.kind is Kind.OWN and step.has_all_files and step.first_save != saved.save:
            steps[step.number] = step
        elif step.kind is Kind.UNREACHABLE:
            event = state.journal.expected(step.number)
            if event is not None:
                steps[step.number] = dataclasses.replace(
                    step, first_save=event.first_save, metrics=event.metrics
                )
    return steps


def _kept_by_replaced_rules(
    state: RunState, steps: Mapping[int, Step], old: StoredRules, new: StoredRules
) -> tuple[list[int], list[str]]:
    """Return the steps that lose the rule which was keeping them, and what to warn of."""
    kept: list[int] = []
    warnings = []
    if old.best is not None and new.best is not None and old.best != new.best:
        metrics = {number: metrics_of(state.journal, step) for number, step in steps.items()}
        kept = sorted(history.ranked(metrics, old.best))
        replaces = f"keep_best={tuple(new.best)} replaces the stored {tuple(old.best)}."
        warnings.append(f"{replaces} {_staying(kept)}" if kept else replaces)
    milestones = sorted(_milestones_among(steps, old.every) - _milestones_among(steps, new.every))
    if milestones:
        replaces = f"keep_every={new.every!r} replaces the stored {old.every!r}."
        warnings.append(f"{replaces} {_staying(milestones)}")
    return kept + milestones, warnings


def _staying(steps: list[int]) -> str:
    stay = "which stays" if len(steps) == 1 else "which stay"
    return f"It was keeping step {some(steps)}, {stay} until run.delete."


def _replace_damaged(
    state: RunState,
    earlier: Mapping[int, Step],
    rules: StoredRules,
    given: KeepRules,
    metadata: Any,
) -> tuple[RunState, list[str]]:
    """Store new settings in place of damaged ones, and return what to warn of.

    The lost `keep_best` may have been keeping any step, so all that are there are pinned. Without
    a new `keep_best`, it might also keep any future step. Then the file is left as it is, which
    stops all deleting.
    """
    if given.best is None:
        cure = (
            "No step is deleted until you pass keep_best again. If you remove that file in its "
            "place, you lose each step that only the stored rules were keeping."
        )
        return state, [f"{_damaged(state)} {cure}"]
    pinned = {number: step.first_save for number, step in earlier.items()}
    stay = "The steps that are there now stay until run.delete."
    warning = f"{_damaged(state)} It has stored those that it was given. {stay}"
    return _store(state, RunSettings(rules, metadata, pinned)), [warning]
