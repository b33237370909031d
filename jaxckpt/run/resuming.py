"""Restore a run's newest sound step, which may be one that Orbax wrote."""

import json
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from jaxckpt import context
from jaxckpt.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
    warn,
)
from jaxckpt.formats.shared import step_names
from jaxckpt.hosts.meeting import meet
from jaxckpt.operations.restoring import RestoreOptions, restore_and_warn
from jaxckpt.run.opening import open_run
from jaxckpt.run.ordering import NO_STEP, Position
from jaxckpt.runfolder import damage_marks, passed_over
from jaxckpt.runfolder.state import Newest, RunState
from jaxckpt.runfolder.steps import Kind
from jaxckpt.stores import Store
from jaxckpt.text import printable, some

Error = TypeVar("Error", bound=Exception)

_OWN_ARGUMENTS = frozenset({"allow_missing", "allow_extra", "dtype"})


class _Choice(NamedTuple):
    """The step that process 0 has chosen, and what to warn of if it is sound."""

    number: int = NO_STEP
    name: str | None = None
    save: str = ""
    is_trimmed: bool = False
    warnings: Sequence[str] = ()


def restore_newest(
    run: Store, like: Any, options: RestoreOptions
) -> tuple[Any, int, Position | None]:
    """Return the newest sound state and its step, or `like` and `NO_STEP`.

    Only process 0 looks at the folder, and so gets the position from which the run goes on.
    """
    folder, position = RunState.of(run), None
    damaged, vanished = dict[str, CorruptError](), dict[tuple[str, str], Exception]()

    def choose() -> _Choice:
        nonlocal folder, position
        folder = open_run(folder, damaged=damaged)
        newest = folder.newest()
        position = Position.at(folder, newest)
        if newest.step is None:
            _refuse_to_start_afresh(folder, newest)
            return _Choice()
        step = newest.step
        return _Choice(
            step.number, step.name, step.save, step.is_trimmed, _warnings(folder, newest)
        )

    while True:
        with context.Call(meet("resume")):
            number, name, save, is_trimmed, messages = context.meeting().on_first(choose)
        if (name, save) in vanished:
            raise vanished[name, save]
        if name is None and options.has_taken_template:
            raise ReplacedError(f"The steps of {run} were deleted while it was resumed.")
        try:
            state = like if name is None else _restore(run.child(name), number, like, options)
        except (NotFoundError, ReplacedError) as error:  # The run's writer may have moved on.
            vanished[name, save] = _without_arrays(error)
        except MismatchError as error:
            if not is_trimmed:
                raise
            raise MismatchError(
                f"Step {number} has been trimmed, and may lack what training needs. {error}\n"
                "To go on from a whole step, and delete the later ones, call run.rewind with one "
                "that jaxckpt ls does not mark.",
                **vars(error),
            ) from error.__cause__
        except CorruptError as error:
            damaged[name] = _without_arrays(error)
            if error._piece is not None:
                damage_marks.note_damage(run.child(name), *error._piece)
        else:
            warn(*messages)
            return state, number, position


def _without_arrays(error: Error) -> Error:
    """Let go of what a failed restore has read so far. Its frames hold that."""
    traceback.clear_frames(error.__traceback__)
    return error


def _restore(folder: Store, number: int, like: Any, options: RestoreOptions) -> Any:
    try:
        return restore_and_warn(folder, like, options, ("weights", "item"))
    except MismatchError as error:
        if error.__cause__ or (error.arguments and _OWN_ARGUMENTS.issuperset(error.arguments)):
            raise
        path = json.dumps(folder.location, ensure_ascii=False)
        raise MismatchError(
            f"{error}\nresume takes no at, rename or select, which would apply again at every "
            f"restart. To pass one, call jaxckpt.restore({path}, state, ...) once in its place, "
            f"and go on from step {number + 1}.",
            **vars(error),
        ) from None


def _warnings(folder: RunState, newest: Newest) -> list[str]:
    step = newest.step
    assert step is not None
    found = passed_over.warnings_for(folder, newest, "the run resumes from")
    if step_names.is_doubtful(step.name):
        found.append(
            f"{printable(step.folder)} is taken for step {step.number}, by its name. If it is an "
            "export, move it out of the folder."
        )
    return found


def _refuse_to_start_afresh(folder: RunState, newest: Newest) -> None:
    """Raise if a folder without a step to resume from has anything that may hold training."""
    if (error := passed_over.why_not_new(folder, newest.passed)) is not None:
        raise error
    if foreign := [step.name for step in newest.passed if step.kind is Kind.FOREIGN]:
        raise UnsupportedError(
            f"{folder.store} has {some(foreign)}, which a run cannot read as steps. "
            f"{passed_over.TO_TAKE_OVER} To start afresh, move them, or use another folder."
        )
