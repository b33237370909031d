"""Find one step of a run by its number, and read all of a step to see whether it is damaged."""

from collections.abc import Set

from jaxckpt.api.opening import open_source
from jaxckpt.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
)
from jaxckpt.native.read import NativeSource
from jaxckpt.runfolder.state import NO_KINDS, OURS, Reach, RunState, open_run
from jaxckpt.runfolder.steps import Kind, Step, find_damage
from jaxckpt.stores import Store


def entries_numbered(
    state: RunState, number: int, opens: Set[Kind] = OURS
) -> tuple[RunState, list[Step]]:
    """Return the entries that are one step, ours first. The run is listed only if none is ours."""
    state = state.look_into([str(number)], opens)
    own = state.steps.get(str(number))
    if own is None or not own.is_own:
        state = open_run(state, Reach.ALL, NO_KINDS)
    return state, state.numbered(number)


def own_step(state: RunState, number: int) -> tuple[RunState, Step | None]:
    """Return one of our own steps, sound or not. It raises if that step is another library's."""
    state, entries = entries_numbered(state, number)
    for step in entries:
        if step.is_own:
            return state, step
    for step in entries:
        if step.is_touched_by_another:
            raise MismatchError(
                f"{step.folder} is Orbax's or Flax's, and jaxckpt never changes those. Use that "
                "library, or move it out of the folder."
            )
    return state, None


def no_such_step(run: Store, number: int) -> NotFoundError:
    """Return the error for a step that `own_step` does not find."""
    return NotFoundError(f"{run} has no step {number}. run.steps lists those that it has.")


def damage_in(step: Step) -> CorruptError | None:
    """Read all of a step, and return its first damage."""
    try:
        if not step.is_anothers:
            return find_damage(NativeSource(step.folder))
        with open_source(step.folder) as source:
            faults = source.check()
    except CorruptError as error:
        return error
    except (FileNotFoundError, ReplacedError, UnsupportedError):
        # Another process has deleted or replaced the step during the read, or this version cannot
        # read it. Neither proves damage, and only proven damage lets a run pass over a step.
        return None
    if not faults:
        return None
    return CorruptError(f"{step.folder}/{faults[0].file} {faults[0].problem}.")
