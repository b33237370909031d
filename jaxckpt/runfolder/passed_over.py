"""What must be said when a run's newest entries are passed over, or when it has no step at all."""

from collections.abc import Sequence

from jaxckpt.errors import CheckpointError, CorruptError, NotFoundError
from jaxckpt.native import manifest
from jaxckpt.runfolder.journal import FOLDER
from jaxckpt.runfolder.state import Newest, RunState, damaged_records
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.text import count, printable, some

TO_TAKE_OVER = (
    "To go on from one, give a new run that checkpoint as its step N, with "
    'jaxckpt.convert(its_path, "new_run/N").'
)
_MOST_NAMED_ALONE = 3


def warnings_for(state: RunState, newest: Newest, verb: str) -> list[str]:
    """Return a warning for all that lies above the step that is taken.

    The files of a save that was killed, or is under way, earn none.

    Args:
        verb: The words before the taken step in each message, such as "the run resumes from".
    """
    taken, passed = newest
    run = state.store
    assert taken is not None
    so = f"so {verb} step {taken.number}"
    damaged = [step for step in passed if step.kind is Kind.DAMAGED]
    lost = sorted(step.number for step in damaged if step.is_lost)
    warnings = []
    if len(lost) > _MOST_NAMED_ALONE:
        damaged = [step for step in damaged if not step.is_lost]
        warnings.append(
            f"Steps {some(lost)} were saved whole and are gone, {so}. Put them back, or accept "
            f"their loss with run.rewind({taken.number}), which deletes every later step."
        )
    warnings += [f"Step {step.number} is damaged, {so}. {step.error}" for step in damaged]
    unexplained = several_unexplained(state, passed)
    if unexplained:
        warnings.append(f"{unexplained}, {so}. If it is a copy, check that the copy is complete.")
    elif state.maybe_lost is not None:
        warnings.append(
            f"The history of {run} has step {state.maybe_lost}, which is not there whole, {so}. "
            f"Unless it was deleted on purpose, put it back. run.rewind({taken.number}) drops it "
            "from the history, and deletes every later step."
        )
    if any(steps[-1] > taken.number for name, steps in state.journal.damaged.items() if name):
        warnings.append(
            f"The history of {run} is damaged where it may speak of later steps, which are not "
            f"there, {so}. jaxckpt.verify names the file."
        )
    foreign = [
        step
        for step in passed
        if step.kind is Kind.FOREIGN
        and (step.number, step.fraction) > (taken.number, taken.fraction)
    ]
    if foreign:
        names = some([step.name for step in foreign])
        warnings.append(
            f"{run} has {names}, which a run cannot read as steps, {so}. {TO_TAKE_OVER}"
        )
    return warnings


def several_unexplained(state: RunState, steps: Sequence[Step]) -> str | None:
    """Say so if more than one step lacks its manifest, and no run is known to have left them."""
    numbers = sorted(step.number for step in steps if step.is_unexplained)
    if len(numbers) < 2:
        return None
    steps_with_data = f"{count(len(numbers), 'step')} with data"
    return f"{state.store} has {steps_with_data} but no {manifest.NAME} ({some(numbers)})"


def why_not_new(state: RunState, passed: Sequence[Step]) -> CorruptError | None:
    """Return the error for a folder that has no readable step, if it once had one."""
    run = state.store
    damaged = [step for step in passed if step.kind is Kind.DAMAGED]
    present = [step for step in damaged if not step.is_lost]
    if present:
        cure = "call run.rewind(-1) to delete them and start afresh"
        if any(step.is_touched_by_another for step in damaged):
            cure = "start afresh in another folder"
        return CorruptError(
            f"Every step of {run} is damaged ({some([step.number for step in damaged])}). "
            f"{present[0].error} Put back a copy, or {cure}."
        )
    unexplained = several_unexplained(state, passed)
    if unexplained:
        return CorruptError(
            f"{unexplained}, and no whole one. If it is a copy, finish the copy. Otherwise call "
            "run.rewind(-1) to delete them and start afresh."
        )
    last = damaged[0].number if damaged else _last_accepted_as_lost(state)
    return None if last is None else without_steps(state, last)


def without_steps(state: RunState, last: int) -> CorruptError:
    """Return the error for a run of which only the history is left."""
    return CorruptError(
        f"{state.store} has no step left, but its history goes up to step {last}. Put the steps "
        "back, or call run.rewind(-1) to start afresh. That clears the history, and keeps the "
        "stored rules and metadata."
    )


def why_no_checkpoint(state: RunState) -> CheckpointError | None:
    """Return the error for restoring a folder that has no readable step, if it is a run."""
    run = state.store
    passed = state.newest().passed
    error = why_not_new(state, passed)
    if error is not None:
        return error
    if any(step.is_own for step in passed) or state.journal.intents:
        return NotFoundError(
            f"{run} has no finished step yet: a save or a copy is under way, or did not finish. "
            "Wait for it, as Run.follow does."
        )
    if state.names != {FOLDER}:
        return None
    if next(state.journal.steps_newest_first(), None) is None:
        return NotFoundError(f"{run} has no finished step yet. Wait for one, as Run.follow does.")
    return NotFoundError(f"{run} is not a checkpoint: it is a run that has no step left.")


def _last_accepted_as_lost(state: RunState) -> int | None:
    last = state.journal.last_step()
    event = None if last is None else state.journal.last_event(last)
    return last if event is not None and event.kind == "lost" else state.maybe_lost


def damage_warnings(state: RunState) -> list[str]:
    """Name each file of `damaged_records`."""
    return [
        f"{printable(file)} is damaged, so metrics of {_in_words(steps)} may be missing. Those "
        "steps are not deleted until you put back a copy of that file. If you remove it, you lose "
        "those metrics, and any step that they were keeping as the best."
        for file, steps in damaged_records(state).items()
    ]


def _in_words(steps: range) -> str:
    return f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"
