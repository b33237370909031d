"""Restore a run's newest sound step, which may be one that Orbax wrote."""

import dataclasses
import json
import os
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

from jaxckpt.errors import (
    CorruptError,
    ExistsError,
    MismatchError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
    warn,
)
from jaxckpt.formats.native import manifest
from jaxckpt.formats.shared import step_names
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations.restoring import RestoreOptions, restore_and_warn
from jaxckpt.runfolder import damage_marks, steps
from jaxckpt.runfolder.steps import Kind, RunFolder, Step
from jaxckpt.stores import Store
from jaxckpt.text import printable, some

Error = TypeVar("Error", bound=Exception)

NO_STEP = -1
_OWN_ARGUMENTS = frozenset({"allow_missing", "allow_extra", "dtype"})


def open_run(run: Store) -> RunFolder:
    """List a run's folder, or refuse a path that holds something else."""
    try:
        folder = RunFolder(run)
    except NotADirectoryError:
        raise ExistsError(f"{run} is a file, and a run is a folder. Choose another path.") from None
    if folder.is_checkpoint and not any(step.is_readable for step in folder.newest_first()):
        raise ExistsError(
            f"{run} is one checkpoint, and a run is a folder of them. Read it with "
            "jaxckpt.restore, and give the run a folder of its own."
        )
    return folder


def first_to_try(run: Store) -> int | None:
    """Return the newest step that is not known to be damaged, whoever wrote it."""
    for step in map(steps.opened, open_run(run).newest_first()):
        if step.kind is Kind.UNREACHABLE and step.error:
            raise step.error
        if step.is_readable:
            return step.number
    return None


def restore_newest(run: Store, like: Any, options: RestoreOptions) -> tuple[Any, int]:
    """Return the newest sound state and its step, or `like` and `NO_STEP`."""
    search, vanished = _Search(run), dict[str, Exception]()
    while True:
        with Meeting("resume") as meeting:
            number, name, messages = meeting.on_first(search.next_step)
        if name in vanished:
            raise vanished[name]
        if name is None and options.has_taken_template:
            raise ReplacedError(f"The steps of {run} were deleted while it was resumed.")
        try:
            state = like if name is None else _restore(run.child(name), number, like, options)
        except (NotFoundError, ReplacedError) as error:  # The run's writer may have moved on.
            vanished[name] = _without_arrays(error)
            search.start_again()
        except CorruptError as error:
            search.damaged[name] = _without_arrays(error)
            if error._piece is not None:
                damage_marks.note_damage(run.child(name), *error._piece)
        else:
            warn(*messages)
            return state, number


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


class _Search:
    """Goes through a run's entries, newest first. Only process 0 looks at the folder.

    Attributes:
        damaged: Why each step that has been tried has failed, by its name.
    """

    def __init__(self, run: Store) -> None:
        self._run = run
        self.damaged: dict[str, CorruptError] = {}
        self.start_again()

    def start_again(self) -> None:
        """List the folder anew at the next call."""
        self._steps = self._candidates()

    def next_step(self) -> tuple[int, str | None, list[str]]:
        """Return the number and name of the step to try, and what to say if it is sound."""
        return next(self._steps)

    def _candidates(self) -> Iterator[tuple[int, str | None, list[str]]]:
        passed: list[Step] = []
        for step in open_run(self._run).newest_first():
            if step.kind is Kind.UNREACHABLE and step.error:
                raise step.error
            if step.kind is Kind.OWN and step.files[manifest.NAME].is_folder:
                step = steps.opened(step)  # To `restore`, this would be no checkpoint at all.
            if step.is_readable:
                if step.name not in self.damaged:
                    yield step.number, step.name, _before_resuming(self._run, passed, step)
                step = dataclasses.replace(step, kind=Kind.DAMAGED, error=self.damaged[step.name])
            passed.append(step)
        yield NO_STEP, None, _before_starting_afresh(self._run, passed)


def _before_resuming(run: Store, passed: list[Step], step: Step) -> list[str]:
    doubt = (
        f"{printable(step.folder)} is taken for step {step.number}, by its name. If it is "
        "an export, move it out of the folder."
    )
    found = steps.warnings_for(run, passed, step, "the run resumes from")
    return found + [doubt] * step_names.is_doubtful(step.name)


def _before_starting_afresh(run: Store, passed: list[Step]) -> list[str]:
    """Refuse to start beside anything that may hold training, or return what to warn of."""
    if damaged := [step for step in passed if step.kind is Kind.DAMAGED]:
        cure = "call run.rewind(-1) to delete them and start afresh"
        if any(steps.is_orbaxs(step) for step in damaged):
            cure = "start afresh in another folder"
        raise CorruptError(
            f"Every step of {run} is damaged ({some([step.number for step in damaged])}). Put back "
            f"a copy, or {cure}. {damaged[0].error}"
        )
    if foreign := [step.name for step in passed if step.kind is Kind.FOREIGN]:
        raise UnsupportedError(
            f"{run} has {some(foreign)}, which a run cannot read as steps. {steps.TO_TAKE_OVER} To "
            "start afresh, move them, or use another folder."
        )
    if os.path.islink(run.location) and not os.path.exists(run.location):
        return [f"{run} is a link that leads nowhere, so the run starts afresh. Check its target."]
    if unfinished := steps.several_unfinished(run, passed):
        cure = "If it is a copy, check that the copy is complete."
        return [f"{unfinished}, so the run starts afresh. {cure}"]
    return []
