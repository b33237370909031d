"""Delete steps, and what killed jobs have left. No file but our own is ever touched.

A deletion has three parts. It is declared by an intent, and recorded in the journal. Then the step
is looked at once more, and goes only if it is still the one that was meant. Last, the intent goes.
Until then it proves that whatever is left of the step is debris.
"""

import contextlib
import os
import time
from collections.abc import Container, Iterator, Mapping, Set
from typing import NamedTuple

from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.formats.native import manifest
from jaxckpt.log import LOGGER, log_done
from jaxckpt.runfolder import damage_marks, intents
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.intents import Action, Intent, is_needed
from jaxckpt.runfolder.state import NO_KINDS, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step, saves_among
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.text import printable, without_secrets

TRIM_DRAFT = "trim"
"""The purpose in the name of a trim's new manifest. Deleting that file stops the trim."""


class Deletion(NamedTuple):
    """A step as it was seen, why it may go, and the saves whose files go with it."""

    step: Step
    proof: str
    saves: Set[str]

    def as_event(self, turn: int, by: Intent) -> Event:
        """Return its record in the journal."""
        event = Event(turn, "delete", self.step.number, " ".join(sorted(self.saves)), by=by.name)
        return event._replace(kind="lost") if self.step.is_lost else event

    def applies_to(self, now: Step | None) -> bool:
        """Tell whether a later look has found the same weights there, or none."""
        return now is None or not now.is_open or now.first_save == self.step.first_save


@contextlib.contextmanager
def declared(state: RunState, action: Action, step: int) -> Iterator[Intent]:
    """Yield a durable intent, and clear up after it, however the block ends."""
    intent = Intent(action, step, names.new_name())
    try:
        with names.new_save(intent.name):
            intents.declare(state.journal.folder, intent)
            yield intent
    finally:
        clear_up_quietly(state, intent)


def clear_up_quietly(state: RunState, intent: Intent) -> None:
    """Clear up after an intent of this process. What fails now is left to a later save."""
    if names.has_ended(intent.name):  # Otherwise its manifest may still be on the way.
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
    return finish(state, intent, has_deleted=True)


def _finish_deletion(state: RunState, event: Event) -> None:
    name = str(event.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
    elif step.kind in (Kind.UNFINISHED, Kind.NONE) and not step.is_link:
        _remove_files(step.folder, set(event.first_save.split()))


def finish(state: RunState, intent: Intent, *, has_deleted: bool) -> RunState:
    """Remove an intent. A loss of power must not bring back debris without it."""
    if has_deleted:
        state.store.sync()
    return state.with_journal(state.journal.without_intent(intent))


def clear_save(state: RunState, intent: Intent, *, replaces_step: bool = False) -> None:
    """Remove the files of a save or a trim that has failed, or those that it has replaced.

    Args:
        replaces_step: Whether the folder is known to have held a step. Other data may be a copy's.
    """
    name = str(intent.step)
    step = state.look_into([name], NO_KINDS).steps.get(name)
    if step is None:
        state.store.child(name).remove_if_empty()
    if step is None or not step.is_own or step.kind is Kind.UNREACHABLE or step.is_link:
        return
    folder, own = step.folder, [file for file in step.files if names.save_of(file) == intent.name]
    # Should its process be alive after all, it can no longer publish.
    folder.delete(filter(names.is_scratch, own))
    # The files are listed first, then the intents, then the manifest. So whoever wrote a listed
    # file is still seen at work, or has published, or never will.
    spared = {intent.name, *_under_way(state.refresh(Reach.JOURNAL), ("saving", "trimming"))}
    try:
        current = manifest.current_save(folder)
    except CorruptError:  # It may be this very save's manifest.
        return
    if current == intent.name:
        fate = state.journal.fate_of(intent.step)
        earlier = [event for event in fate if event.first_save != intent.name]
        was_step = (
            replaces_step or intent.action == "trimming" or any(e.is_durable for e in earlier[-1:])
        )
        doomed = step.saves - spared if was_step else set()
        replaced = (file for file in step.files if names.save_of(file) in doomed)
        folder.delete([*replaced, *_marks(step.files)])
    elif current is not None or step.kind is Kind.UNFINISHED:
        folder.delete(own)
    folder.sync()
    folder.remove_if_empty()


def _under_way(state: RunState, actions: Container[Action]) -> set[str]:
    found = state.journal.intents.values()
    return {intent.name for intent in found if intent.action in actions and intent.is_alive}


def remove(state: RunState, deletion: Deletion, step: Step) -> None:
    """Carry out a deletion that is on record. Since then, `step` and then `state` were read."""
    folder, started = step.folder, time.monotonic()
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
    """Remove the files of some saves from a folder whose manifest has gone, and its litter."""
    files, doomed = folder.list(), set(saves)
    is_saved_anew = manifest.NAME in files
    if is_saved_anew:
        doomed.discard(manifest.current_save(folder) or "")
    own = [name for name in files if names.save_of(name) in doomed]
    if not is_saved_anew:
        newer = saves_among(files) - doomed
        litter = (n for n in files if names.is_scratch(n) and names.save_of(n) not in newer)
        own = list({*own, *litter, *filter(names.is_notes, files), *_marks(files)})
    own = [name for name in own if not files[name].is_folder]
    if files:
        folder.sync()  # The manifest must not come back without its data.
    folder.delete(own)
    if len(own) < len(files):
        folder.sync()
    folder.remove_if_empty()


def stop_trims(folder: Store, files: Mapping[str, Entry]) -> None:
    """Make each trim fail that is about to publish. Any later one sees the caller's intent."""
    folder.delete(name for name in files if name.endswith(names.scratch_file("", TRIM_DRAFT)))


def clear_litter(state: RunState, step: Step) -> None:
    """Remove the holds and drafts of dead processes, and the marks of a step that is repaired."""

    def is_litter(name: str) -> bool:
        if names.is_notes(name):
            last = state.journal.last_event(step.number)
            return step.kind is Kind.NONE and last is not None and not last.is_durable
        return not is_needed(name, step.files[name])

    if step.kind not in (Kind.OWN, Kind.NONE):
        return
    litter = list(filter(is_litter, step.litter))
    if step.kind is Kind.OWN and step.is_open:
        litter += _marks(step.files)
    if litter and not step.is_link:
        step.folder.delete(litter)
        step.folder.remove_if_empty()


def clear_empty_folders(state: RunState) -> None:
    """Remove the folders of deleted steps that have stayed behind, among those that are listed."""
    for name in state.names - state.steps.keys():
        last = state.journal.last_event(int(name)) if name.isdecimal() else None
        if last is not None and last.kind == "delete":
            state.store.child(name).remove_if_empty()


def clear_journal_drafts(state: RunState) -> None:
    """Remove what killed writers have left in the journal's folder."""
    drafts = (item for item in state.journal.others.items() if names.is_scratch(item[0]))
    dead = [name for name, entry in drafts if not is_needed(name, entry)]
    state.journal.folder.delete(dead)


def _marks(files: Mapping[str, Entry]) -> list[str]:
    return [name for name in files if name.startswith(damage_marks.MARK)]
