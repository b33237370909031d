"""What it means that a step has no manifest. These are pure functions of it and the journal."""

import dataclasses
from collections.abc import Iterable

from jaxckpt.errors import CorruptError
from jaxckpt.formats.native import manifest
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.steps import Kind, Step

WITHOUT_MANIFEST = (Kind.NONE, Kind.UNFINISHED, Kind.FOREIGN)


def judge_step(journal: Journal, step: Step, may_be_lost: bool) -> Step:
    """Return an entry without a manifest as what the journal shows it to be.

    It is damaged if the run had saved it whole, and debris if an intent accounts for its files.
    Any other entry is returned as it is.

    Args:
        may_be_lost: Whether it lies above every step that is there. Only then is its absence a
            loss, since users may remove an older step by hand.
    """
    if step.kind not in WITHOUT_MANIFEST or step.name != str(step.number):
        return step
    saves = step.saves
    last = journal.last_event(step.number)
    accounted_for = {name for name, intent in journal.intents.items() if intent.step == step.number}
    if last is not None and journal.deleter_of(step.number) is not None:
        accounted_for.update(last.first_save.split())
    is_debris = saves <= accounted_for
    is_expected = journal.expected(step.number) is not None
    # A journal of version 1 recorded no deletions, so its events prove no loss.
    if last is not None and last.is_durable and last.by is not None:
        if saves and (is_expected or last.first_save in saves or not is_debris):
            return _as_damaged(
                step,
                f"{step.folder} has lost its {manifest.NAME}: the run had saved it whole. If the "
                "run is a copy, finish the copy. Otherwise put that file back.",
            )
        if may_be_lost and is_expected:
            lost = _as_damaged(
                step,
                f"{step.folder} is gone: the run had saved it whole, and never deleted it. Put it "
                f"back, or accept its loss with run.delete({step.number}).",
            )
            return dataclasses.replace(lost, is_lost=True)
    return dataclasses.replace(step, is_debris=is_debris) if saves else step


def _as_damaged(step: Step, why: str) -> Step:
    return dataclasses.replace(step, kind=Kind.DAMAGED, error=CorruptError(why))


def severity(step: Step) -> tuple[bool, bool]:
    """Return what sorts the verdicts of `judge_step`, the most harmless first."""
    return step.kind is Kind.DAMAGED, not step.is_debris


def has_moved_on(before: Journal, after: Journal, number: int) -> bool:
    """Tell whether a step was deleted, cut or saved anew between two readings of the journal."""
    was = before.last_event(number)
    now = after.last_event(number)
    if was is None or now is None:
        return False
    is_cut = before.expected(number) is not None and after.expected(number) is None
    return is_cut or was.key != now.key


def find_maybe_lost(journal: Journal, above_present: Iterable[Step]) -> int | None:
    """Return `RunState.maybe_lost`, given the entries above every step that is there."""
    expected = []
    for step in above_present:
        if step.name == str(step.number) and manifest.NAME not in step.files:
            event = journal.expected(step.number)
            if event is not None:
                expected.append(event)
    last = max(expected, key=lambda event: event.step, default=None)
    return last.step if last is not None and last.by is None else None
