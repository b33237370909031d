"""Delete steps, and what killed jobs have left. No file but our own is ever touched.

A deletion has three parts. It is declared by an intent, and recorded in the journal. Then the step
is looked at once more, and goes only if it is still the one that was meant. Last, the intent goes.
Until then it proves that whatever is left of the step is debris.
"""

import contextlib
import logging
import os
import time
from collections.abc import Container, Iterator, Mapping, Set
from typing import Literal, NamedTuple

from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.formats.native import manifest
from jaxckpt.log import LOGGER, log_done
from jaxckpt.runfolder.damage_marks import DAMAGE_MARK
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.intents import Change, Intent, is_writer_alive
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.state import NO_KINDS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step, saves_among
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.text import printable, without_secrets

TRIM_DRAFT = "trim"
"""The purpose in the name of a trim's new manifest. Deleting that file stops the trim."""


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


@contextlib.contextmanager
def declared_intent(state: RunState, action: Change, step: int) -> Iterator[Intent]:
    """Yield a durable intent, and clear up after it, however the block ends."""
    intent = Intent(action, step, names.new_name())
    try:
        with names.new_save(intent.name):
            state.journal.declare(intent)
            yield intent
    finally:
        clear_up_quietly(state, intent)


def clear_up_quietly(state: RunState, intent: Intent) -> None:
    """Clear up after an intent of this process. What fails now is left to a later save."""
    # After an upload that has timed out, the manifest may still arrive, and need the data files.
    if names.has_ended(intent.name):
        with contextlib.suppress(OSError, CheckpointError):
            clear_up(state.refresh(Reach.JOURNAL), intent)
            state.journal.folder.remove_if_empty()


def clear_up(state: RunState, intent: Intent) -> RunState:
    """Remove what an intent that has ended was still to remove, and then the intent."""
    journal = state.journal
    if intent.action != "deleting":
        clear_save(state, intent)
    for event in journal.events():
        if event.by == intent.name and journal.last_event(event.step) == event:
            _finish_deletion(state, event)
    return end_intent(state, intent, has_deleted=True)


def _finish_deletion(state: RunState, event: Event) -> None:
    """Remove what is left of a step whose deletion was cut short after its manifest had gone."""
    name = str(event.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
    elif step.kind in (Kind.UNFINISHED, Kind.NONE) and not step.is_link:
        _remove_files(step.folder, set(event.first_save.split()))


def end_intent(state: RunState, intent: Intent, *, has_deleted: bool) -> RunState:
    """Remove an intent whose change is complete."""
    if has_deleted:
        # A loss of power must not bring deleted files back once the intent, which shows that they
        # are debris, has gone.
        state.store.sync()
    return state.with_journal(state.journal.without_intent(intent))


def clear_save(state: RunState, intent: Intent, *, replaces_step: bool = False) -> None:
    """Remove the files of a save or a trim that has failed, or those that it has replaced.

    Args:
        replaces_step: Whether the caller knows that the folder held a step before. Without such
            proof, the data files of other saves stay, since they may be part of an unfinished copy.
    """
    name = str(intent.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
        return
    if not step.is_own or step.kind is Kind.UNREACHABLE or step.is_link:
        return
    folder = step.folder
    own_files = [file for file in step.files if names.save_of(file) == intent.name]
    # The drafts go first. Should the intent's process be alive after all, it cannot publish now.
    folder.delete([file for file in own_files if names.is_scratch(file)])
    # The files were listed first, now come the intents, and then the manifest. So the writer of
    # each listed file still has its intent, or has published by now, or never will.
    spared = {intent.name, *_under_way(state.refresh(Reach.JOURNAL), ("saving", "trimming"))}
    try:
        current = manifest.current_save(folder)
    except CorruptError:  # It may be this very save's manifest, so its data must stay.
        return
    if current == intent.name:
        replaced = []
        if replaces_step or _has_replaced_a_step(state.journal, intent):
            old_saves = step.saves - spared
            replaced = [file for file in step.files if names.save_of(file) in old_saves]
        folder.delete([*replaced, *_marks(step.files)])
    elif current is not None or step.kind is Kind.UNFINISHED:
        folder.delete(own_files)
    folder.sync()
    folder.remove_if_empty()


def _has_replaced_a_step(journal: Journal, intent: Intent) -> bool:
    """Tell whether a step is known to have been in the folder to which an intent has published."""
    if intent.action == "trimming":
        return True
    earlier = [event for event in journal.fate_of(intent.step) if event.first_save != intent.name]
    return bool(earlier) and earlier[-1].is_durable


def _under_way(state: RunState, actions: Container[Change]) -> set[str]:
    """Return the names of the intents of some kinds whose processes may be alive."""
    intents = state.journal.intents.values()
    return {intent.name for intent in intents if intent.action in actions and intent.is_alive}


def remove_step(state: RunState, deletion: Deletion, step: Step) -> None:
    """Carry out a deletion that the journal has recorded.

    Args:
        state: Its journal was read after `step`, and so has the intent of any save in that folder.
        step: The step as it was read again after the deletion had been recorded.
    """
    folder = step.folder
    started = time.monotonic()
    if LOGGER.isEnabledFor(logging.DEBUG):
        LOGGER.debug("Deleting %s: %s", printable(without_secrets(folder)), deletion.proof)
    if step.is_link:
        os.unlink(folder.location)
        log_done("Deleted the link", folder, 0, started)
        return
    stop_trims(folder, step.files)
    folder.delete([manifest.NAME])
    _remove_files(folder, deletion.saves - _under_way(state, ["saving"]))
    log_done("Deleted", folder, step.nbytes, started)


def _remove_files(folder: Store, saves: Set[str]) -> None:
    """Remove the files of some saves from a folder whose manifest has gone.

    Our drafts, holds, notes and marks go too, unless the step has been saved anew meanwhile.
    """
    files = folder.list()
    doomed_saves = set(saves)
    is_saved_anew = manifest.NAME in files
    if is_saved_anew:
        doomed_saves.discard(manifest.current_save(folder) or "")
    doomed = [name for name in files if names.save_of(name) in doomed_saves]
    if not is_saved_anew:
        newer = saves_among(files) - doomed_saves
        scratch = [
            name for name in files if names.is_scratch(name) and names.save_of(name) not in newer
        ]
        doomed = list({*doomed, *scratch, *filter(names.is_notes, files), *_marks(files)})
    doomed = [name for name in doomed if not files[name].is_folder]
    if files:
        folder.sync()  # A loss of power must not bring the manifest back without its data.
    folder.delete(doomed)
    if len(doomed) < len(files):  # The folder stays, so syncing its parent would not be enough.
        folder.sync()
    folder.remove_if_empty()


def stop_trims(folder: Store, files: Mapping[str, Entry]) -> None:
    """Make each trim of a step fail that is about to publish, by deleting its draft.

    A trim that has no draft yet will see the caller's intent, and give up by itself.
    """
    suffix = names.scratch_file("", TRIM_DRAFT)
    folder.delete([name for name in files if name.endswith(suffix)])


def clear_litter(state: RunState, step: Step) -> None:
    """Remove the holds and drafts of dead processes, and the marks of a step that is repaired."""
    if step.kind not in (Kind.OWN, Kind.NONE):
        return
    litter = [name for name in step.litter if _is_abandoned(state, step, name)]
    if step.kind is Kind.OWN and step.is_open:
        litter += _marks(step.files)
    if litter and not step.is_link:
        step.folder.delete(litter)
        step.folder.remove_if_empty()


def _is_abandoned(state: RunState, step: Step, name: str) -> bool:
    """Tell whether a file is the notes of a deleted step, or a temporary one of a dead process."""
    if names.is_notes(name):
        last = state.journal.last_event(step.number)
        return step.kind is Kind.NONE and last is not None and not last.is_durable
    return not is_writer_alive(name, step.files[name])


def clear_empty_folders(state: RunState) -> None:
    """Remove the folders of deleted steps that have stayed behind, among those that are listed."""
    for name in state.names - state.steps.keys():
        last = state.journal.last_event(int(name)) if name.isdecimal() else None
        if last is not None and last.kind == "delete":
            state.store.child(name).remove_if_empty()


def clear_journal_drafts(state: RunState) -> None:
    """Remove what killed writers have left in the journal's folder."""
    abandoned = [
        name
        for name, entry in state.journal.others.items()
        if names.is_scratch(name) and not is_writer_alive(name, entry)
    ]
    state.journal.folder.delete(abandoned)


def _marks(files: Mapping[str, Entry]) -> list[str]:
    return [name for name in files if name.startswith(DAMAGE_MARK)]
