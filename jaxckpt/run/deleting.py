"""Delete one step, or what a crash has left of one. No file but our own is ever touched."""

import contextlib
import os
import time

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native import commit, manifest
from jaxckpt.log import log_done
from jaxckpt.run.resuming import open_run
from jaxckpt.runfolder import damage_marks, steps
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store, names


def is_link(folder: Store) -> bool:
    """Tell whether a step is a link, which leads to a checkpoint that belongs elsewhere."""
    return os.path.islink(folder.location)


def retire(step: Step) -> bool:
    """Delete a sound step, unless it is a link. Return whether nothing else was in its folder."""
    if is_link(step.folder):
        return True
    started = time.monotonic()
    was_alone = commit.delete(step.folder)
    log_done("Deleted", step.folder, step.nbytes, started)
    return was_alone


def delete_step(step: Step) -> None:
    """Delete a step of ours even if it is damaged or in use. Of a link, only the link goes."""
    folder, started = step.folder, time.monotonic()
    if step.name == str(step.number) and is_link(folder):
        os.unlink(folder.location)
        log_done("Deleted the link", folder, 0, started)
        return
    if step.error is not None:
        raise step.error
    files = [name for name in step.files if names.save_of(name)]
    if files or manifest.save_in(folder) or list(step.files) == [manifest.NAME]:
        commit.delete(folder)
        folder.delete([*files, *_marks(step)])
        folder.remove_if_empty()
        log_done("Deleted", folder, sum(step.files[name].size for name in files), started)


def clear_debris(step: Step) -> bool:
    """Clear a step's folder of all that no manifest needs. Return whether some has to wait."""
    folder = step.folder
    if is_link(folder) or step.kind not in (Kind.OWN, Kind.UNFINISHED, Kind.NONE):
        return False
    if step.kind is Kind.OWN:
        if len(_saves(step)) > 1 or any(map(names.is_scratch, step.files)):
            with contextlib.suppress(CheckpointError):  # A damaged manifest keeps every file.
                commit.sweep(folder, step.files, time.time())
        return False
    commit.sweep(folder, step.files, time.time(), ended=_saves_elsewhere(step))
    folder.delete(_marks(step))
    folder.remove_if_empty()
    return bool(_saves(step)) and any(map(names.save_of, folder.names()))


def _saves(step: Step) -> set[str]:
    return set(filter(None, map(names.save_of, step.files)))


def _saves_elsewhere(step: Step) -> set[str]:
    """A run has one writer, so a save from another machine counts as one that has ended."""
    saves = filter(None, (names.save_of(name) for name in step.files if not names.is_lease(name)))
    return {save for save in saves if not names.is_of_this_machine(save)}


def make_room(run: Store) -> None:
    """Before a run's first save, clear what one kill has left. A full disk may need that room.

    Several unfinished steps are more likely a copy that is incomplete, and stay.
    """
    found = open_run(run).every_step()
    newest = max((n for n, step in enumerate(found) if step.is_readable), default=-1)
    for part in (found[: max(newest, 0)], found[newest + 1 :]):
        if len(unfinished := [step for step in part if step.is_own_unfinished]) == 1:
            clear_debris(steps.look_again(run, unfinished[0].number))
    # The kill may also have come while the newest step was saved a second time.
    for step in found[max(newest, 0) : newest + 1]:
        if step.kind is Kind.OWN and len(_saves(step)) > 1 and not is_link(step.folder):
            commit.sweep(step.folder, step.files, ended=_saves_elsewhere(step))


def clear_marks(step: Step) -> None:
    """Remove the marks of damage from a step that is sound again."""
    if (found := _marks(step)) and not is_link(step.folder):
        step.folder.delete(found)


def _marks(step: Step) -> list[str]:
    return [name for name in step.files if name.startswith(damage_marks.MARK)]
