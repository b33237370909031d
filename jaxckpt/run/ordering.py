"""Keep a run's steps in order: find what a save would come after, or delete the later ones."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxckpt.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
)
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.operations.opening import open_source
from jaxckpt.progress import Advance
from jaxckpt.run import history
from jaxckpt.run.deleting import delete_step
from jaxckpt.run.resuming import NO_STEP, open_run
from jaxckpt.runfolder import damage_marks, steps
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store


class Newest(NamedTuple):
    """The newest sound step, as the save of some step finds it. It is plain data.

    Attributes:
        metrics: Its metrics, if it is the very step that is to be saved.
        is_orbaxs: Whether Orbax wrote it.
        folder_is_orbaxs: Whether Orbax has written to the folder of the step that is to be saved.
        first_save: What its reports are tied to, if it is the very step that is to be saved.
        damage: The name, save and piece of each later step that has just been found damaged.
    """

    step: int
    metrics: Mapping[str, float] = {}
    is_orbaxs: bool = False
    folder_is_orbaxs: bool = False
    damage: tuple[tuple[str, str, int], ...] = ()
    first_save: str = ""


def find_newest(run: Store, step: int, advance: Advance) -> Newest:
    """Return the newest step that is not known to be damaged. Any after `step` is checked first."""
    taken, damage = False, list[tuple[str, str, int]]()
    for one in map(steps.opened, open_run(run).newest_first()):
        if one.kind is Kind.UNREACHABLE and one.error and one.number >= step:
            raise one.error
        taken |= one.name == str(step) and steps.is_orbaxs(one)
        # Only a damaged step of ours leaves a mark, so Orbax's is checked also at `step` itself.
        is_in_the_way = one.number > step or (one.number == step and one.is_anothers)
        if one.is_readable and (not is_in_the_way or _verifies(one, damage, advance)):
            found = Newest(one.number, {}, one.is_anothers, taken, tuple(damage))
            again = found._replace(metrics=one.metrics, first_save=one.first_save)
            return again if one.number == step else found
    return Newest(NO_STEP, folder_is_orbaxs=taken, damage=tuple(damage))


def _verifies(step: Step, damage: list[tuple[str, str, int]], advance: Advance) -> bool:
    try:
        if step.is_anothers:
            with open_source(step.folder) as source:
                return not source.check(advance)
        found = damage_marks.find_damage(NativeSource(step.folder), advance=advance)
        if found is not None and found._piece is not None:
            damage.append((step.name, *found._piece))
        return found is None
    except CorruptError:
        return False
    except (FileNotFoundError, ReplacedError, UnsupportedError):
        return True  # Another job is at work here, or it cannot be read. Neither is damage.


def refusal(run: Store, step: int, newest: Newest) -> MismatchError:
    """Return the error for a step that `resume` would not choose, or that is another job's."""
    cure = (
        "To delete the later steps, call run.rewind with the last step to keep, or with -1. Or use"
    )
    return MismatchError(
        f"Step {step} cannot be saved, because {run} already has step {newest.step}. To go on from "
        f"there, call run.resume(state). {'Otherwise use' if newest.is_orbaxs else cure} another "
        "folder. If another job is saving to this one, end one of the two."
    )


def rewind(run: Store, step: int, advance: Advance) -> None:
    """Delete the steps after `step`."""
    folder = open_run(run)
    later = []
    for one in folder.newest_first():
        if one.number > step:
            later.append(one)
        elif one.is_readable or one.kind is Kind.UNREACHABLE:
            break
    else:
        found = [one.number for one in later if one.is_readable]
        if step > 0 and found and all(one.number > step for one in folder.oddly_named()):
            raise NotFoundError(
                f"The oldest step of {run} is {min(found)}, so rewinding to {step} would leave "
                "nothing to resume from. To delete every step, call run.rewind(-1)."
            )
    if foreign := [one.folder for one in later if one.is_anothers]:
        raise MismatchError(
            f"{foreign[0]} is Orbax's or Flax's, and jaxckpt never deletes those. To rewind to "
            f"step {step}, move their later steps out of the folder first."
        )
    # Newest first, so that a crash leaves a run that has only been rewound less far.
    for one in later:
        if one.may_be_own:
            delete_step(one)
            advance(0)
    if later:
        run.sync()
    history.cut(run, step)
