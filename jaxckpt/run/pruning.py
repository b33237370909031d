"""Delete the steps that no rule keeps, and what crashes have left. Only process 0 does this."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxckpt.formats.native import manifest
from jaxckpt.formats.shared import step_names
from jaxckpt.progress import Advance
from jaxckpt.run import deleting, history, remembering, retention
from jaxckpt.run.following import is_leased
from jaxckpt.run.ledger import Ledger
from jaxckpt.run.retention import KeepRules
from jaxckpt.runfolder import damage_marks, steps
from jaxckpt.runfolder import settings as run_settings
from jaxckpt.runfolder.journal import FOLDER, Journal
from jaxckpt.runfolder.settings import RunSettings
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store
from jaxckpt.threads import run_all

_RECHECKED = 16
"""How many of the steps that stay are seen to be there still, before others go for their sake."""


@dataclass(frozen=True)
class PruningReport:
    """What a pass has seen that the user may need to hear of. It is plain data.

    Attributes:
        metric_names: The metrics of the steps that were weighed, and all that were ever reported.
        deleted: The steps that have gone.
        last_finite: The step that stays only because all the others have metrics that are not.
        out_of_reach: What is wrong with each step that could not be weighed.
        damage: What is wrong with the run's journal or settings.
        changes: What has changed in its settings.
    """

    metric_names: list[str] = field(default_factory=list)
    deleted: list[int] = field(default_factory=list)
    last_finite: int | None = None
    out_of_reach: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


class _Verdict(NamedTuple):
    doomed: list[int]
    contenders: list[int]
    last_finite: int | None


def prune(
    run: Store,
    rules: KeepRules,
    metadata: Any,
    ledger: Ledger | None,
    newest: Step,
    advance: Advance,
) -> tuple[Ledger, PruningReport]:
    """Take note of a step that has become durable, and delete what that makes needless."""
    journal = (ledger.journal if ledger else Journal(run)).read_again()
    journal.clear_debris()
    old = run_settings.read(journal)
    if ledger and not rules.keep_all and _is_outdated(ledger, old, journal):
        ledger = None
    names, seen = _survey(run, rules, ledger, journal, newest, advance)
    looked_at = [step for step, _ in seen]
    known = {**(ledger.steps if ledger else {}), newest.number: newest}
    known |= {step.number: step for step in looked_at if step.kind is Kind.OWN}
    # No step is deleted before the journal has its metrics.
    journal = history.record(journal, [*looked_at, newest])
    earlier = functools.partial(_before_this_save, journal, known, looked_at, newest)
    settings, warnings = remembering.settle(journal, old, rules.best, metadata, earlier)
    weigh = functools.partial(_weigh, rules, settings)
    verdict = weigh(known, journal)
    if ledger and (verdict.doomed or verdict.last_finite is not None):
        involved = {*verdict.contenders[:_RECHECKED], *verdict.doomed} - {newest.number}
        if not all(run_all(_is_unchanged, [known[number] for number in involved], _at_once(run))):
            ledger, pruned = prune(run, rules, metadata, None, newest, advance)
            return ledger, dataclasses.replace(pruned, changes=warnings + pruned.changes)
    before = journal
    journal, verdict, gone = _delete_doomed(known, journal, verdict, weigh, advance)
    unsettled = {step.number for step, again in seen if again} | {n for n in gone if gone[n]}
    unsettled |= journal.newly_reported(before) - known.keys()
    still_open = {n: known[n] for n in {*verdict.contenders, *verdict.doomed}.difference(gone)}
    pruned = PruningReport(
        sorted(journal.reported_names().union(*(step.metrics for step in known.values()))),
        [number for number in gone if not deleting.is_link(known[number].folder)],
        verdict.last_finite,
        [str(step) for step in looked_at if step.kind is Kind.UNREACHABLE and not rules.keep_all],
        history.damage_warnings(journal) + warnings * (old is None),
        warnings * (old is not None),
    )
    best, unlisted = settings.best if settings else None, ledger.unlisted if ledger else 0
    return Ledger(journal, names, still_open, frozenset(unsettled), best, unlisted=unlisted), pruned


def _at_once(run: Store) -> int:
    return 1 if run.path else run.writers  # Only requests gain by waiting together.


def _delete_doomed(
    known: Mapping[int, Step],
    journal: Journal,
    verdict: _Verdict,
    weigh: Callable[[Mapping[int, Step], Journal], _Verdict],
    advance: Advance,
) -> tuple[Journal, _Verdict, dict[int, bool]]:
    """Delete steps, each just after seeing that no follower holds it and no report has saved it.

    Returns:
        The journal and the verdict as they are now. And the steps that have gone, each with
        whether some debris has to wait.
    """
    run, gone = journal.run, dict[int, bool]()
    queue, doomed, at_once = verdict.doomed, set(verdict.doomed), _at_once(run)
    for start in range(0, len(queue), at_once):
        group = [known[number] for number in queue[start : start + at_once]]
        leased = run_all(lambda step: is_leased(step.folder), group, at_once)
        # A follower reports before it lets go, so the reports are read after the holds.
        before, journal = journal, journal.read_again()
        if (journal.files.keys(), journal.damaged) != (before.files.keys(), before.damaged):
            verdict = weigh({n: step for n, step in known.items() if n not in gone}, journal)
            doomed = set(verdict.doomed)
        free = [s for s, held in zip(group, leased, strict=True) if s.number in doomed and not held]
        waiting = run_all(lambda step: _retire(run, step, advance), free, at_once)
        gone |= zip((step.number for step in free), waiting, strict=True)
    return journal, verdict, gone


def _is_outdated(ledger: Ledger, settings: RunSettings | None, journal: Journal) -> bool:
    """Tell whether a step that the ledger has left out may matter again."""
    if settings is None or settings.best != ledger.best:
        return True
    for number in journal.newly_reported(ledger.journal) & ledger.steps.keys():
        before, now = (
            history.with_reports(one, ledger.steps[number]).metrics
            for one in (ledger.journal, journal)
        )
        if not before.items() <= now.items():
            return True
    return False


def _survey(
    run: Store,
    rules: KeepRules,
    ledger: Ledger | None,
    journal: Journal,
    newest: Step,
    advance: Advance,
) -> tuple[Set[str], list[tuple[Step, bool]]]:
    """Return the names that are now accounted for, and what `_look` makes of each new step."""
    names: Set[str]
    fresh: Set[str]
    if ledger and ledger.is_current:
        names, fresh = ledger.names, frozenset()
    else:
        # A name that is new is another job's step, or one that the user has put there.
        names = run.names()
        fresh = names - ledger.names if ledger else names
    numbers = {
        name: one.number for name in fresh if (one := step_names.parse(name)) and one.is_usual
    }
    to_read = {number for name, number in numbers.items() if name == str(number)}
    if ledger:
        # A report can make a step that stays for good the best one.
        reported = () if rules.keep_all else journal.newly_reported(ledger.journal)
        to_read |= ledger.unsettled | {n for n in reported if n not in ledger.steps}

    def look(number: int) -> tuple[Step, bool]:
        is_needed = not rules.keep_all or history.last_save(journal, number) is None
        return _look(run, number, is_needed, advance)

    seen = run_all(look, sorted(n for n in to_read if n < newest.number), run.readers)
    # A kill may have come between the last one's second save and the journal's.
    for place in [n for n, (step, _) in enumerate(seen) if step.kind is Kind.OWN][-1:]:
        if not seen[place][0].save:
            seen[place] = _look(run, seen[place][0].number, True, advance)
    later = {name for name, number in numbers.items() if number > newest.number}
    return (names - later if later else names) | {FOLDER, newest.name}, seen


def _look(run: Store, number: int, is_needed: bool, advance: Advance) -> tuple[Step, bool]:
    """Look at an older step and clear its debris. Also tell whether to look again next time."""
    step = steps.look_again(run, number)
    waits = deleting.clear_debris(step)
    if is_needed or any(name.startswith(damage_marks.MARK) for name in step.files):
        step = steps.opened(step)
        if step.kind is Kind.OWN:
            deleting.clear_marks(step)
    advance(0)
    return step, waits or step.kind in (Kind.DAMAGED, Kind.UNREACHABLE)


def _before_this_save(
    journal: Journal, known: Mapping[int, Step], seen: Collection[Step], newest: Step
) -> dict[int, Step]:
    """Return the steps that were there before. The journal speaks for those out of reach."""
    found = {n: step for n, step in known.items() if step.first_save != newest.save}
    for step in (step for step in seen if step.kind is Kind.UNREACHABLE):
        if saved := history.last_save(journal, step.number):
            found[step.number] = dataclasses.replace(
                step, first_save=saved.first_save, metrics=saved.metrics
            )
    return {number: history.with_reports(journal, step) for number, step in found.items()}


def _weigh(
    given: KeepRules, settings: RunSettings | None, known: Mapping[int, Step], journal: Journal
) -> _Verdict:
    """Apply the rules. A stored `keep_best` protects steps, but never turns pruning on."""
    if given.keep_all or settings is None:
        return _Verdict([], [], None)
    rules = dataclasses.replace(given, best=settings.best)
    metrics = {n: history.with_reports(journal, step).metrics for n, step in known.items()}
    # A step whose reports may be lost stays, and takes no other's place.
    doubtful = {n for n in known for span in journal.damaged.values() if n in span}
    metrics |= {number: {"": math.nan} for number in doubtful}
    times = {number: step.time for number, step in known.items() if step.time is not None}
    doomed = [
        number
        for number in retention.steps_to_delete(metrics, times, rules)
        if number not in doubtful and settings.pinned.get(number) != known[number].first_save
    ]
    last_finite = None if doubtful else retention.last_finite(metrics, times, rules)
    return _Verdict(doomed, retention.contenders(metrics, times, rules), last_finite)


def _retire(run: Store, step: Step, advance: Advance) -> bool:
    """Delete a sound step, and tell whether some debris has to wait."""
    advance(0)
    return not deleting.retire(step) and deleting.clear_debris(steps.look_again(run, step.number))


def _is_unchanged(step: Step) -> bool:
    return manifest.save_in(step.folder) == step.save and not damage_marks.is_noted(
        step.folder, step.save
    )
