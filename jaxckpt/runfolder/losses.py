"""What it means that a step has no manifest. These are pure functions of it and the journal."""

import dataclasses
from collections.abc import Iterable

from jaxckpt.errors import CorruptError
from jaxckpt.formats.native import manifest
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.steps import Kind, Step


def judged(journal: Journal, step: Step, may_be_lost: bool) -> Step:
    """Return an entry as what the journal shows it to be: damaged, debris, or as it was.

    Args:
        may_be_lost: Whether it lies above every step that is there. Users may remove an older one.
    """
    if step.kind not in (Kind.NONE, Kind.UNFINISHED, Kind.FOREIGN) or step.name != str(step.number):
        return step
    saves, last = step.saves, journal.last_event(step.number)
    begun = {name for name, intent in journal.intents.items() if intent.step == step.number}
    if last is not None and journal.deleter_of(step.number) is not None:
        begun.update(last.first_save.split())
    is_debris, is_expected = saves <= begun, journal.expected(step.number) is not None
    # A journal of version 1 recorded no deletions, so its word proves no loss.
    if last is not None and last.is_durable and last.by is not None:
        if saves and (is_expected or last.first_save in saves or not is_debris):
            return _damaged(
                step,
                f"{step.folder} has lost its {manifest.NAME}: the run had saved it whole. If the "
                "run is a copy, finish the copy. Otherwise put that file back.",
            )
        if may_be_lost and is_expected:
            lost = _damaged(
                step,
                f"{step.folder} is gone: the run had saved it whole, and never deleted it. Put it "
                f"back, or accept its loss with run.delete({step.number}).",
            )
            return dataclasses.replace(lost, is_lost=True)
    return dataclasses.replace(step, is_debris=is_debris) if saves else step


def _damaged(step: Step, why: str) -> Step:
    return dataclasses.replace(step, kind=Kind.DAMAGED, error=CorruptError(why))


def severity(step: Step) -> tuple[bool, bool]:
    """Return what sorts the verdicts of `judged`, the most harmless first."""
    return step.kind is Kind.DAMAGED, not step.is_debris


def has_moved_on(before: Journal, after: Journal, number: int) -> bool:
    """Tell whether a step was deleted, cut or saved anew between two readings of the journal."""
    was, now = before.last_event(number), after.last_event(number)
    if was is None or now is None:
        return False
    is_cut = before.expected(number) is not None and after.expected(number) is None
    return is_cut or was[:4] != now[:4]


def maybe_lost(journal: Journal, above_present: Iterable[Step]) -> int | None:
    """Return the highest of some entries that the journal expects, if version 1 recorded that."""
    bare = (s for s in above_present if s.name == str(s.number) and manifest.NAME not in s.files)
    expected = filter(None, (journal.expected(step.number) for step in bare))
    last = max(expected, key=lambda event: event.step, default=None)
    return last.step if last is not None and last.by is None else None
