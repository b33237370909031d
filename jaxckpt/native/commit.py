"""A save in our own format, on one process or on many, and the protocol that commits it.

A folder always holds the old checkpoint or the new one, whole. Data files are made durable under
new names, the manifest is published in one atomic step, and only then is anything deleted. That is
the same on every store, and uses no locks.

`plan.plan_save` has decided what this process writes, with no I/O. A `Draft` writes that part, and
brings everyone's parts together in a manifest. A `Commit` publishes it. The two are separate, since
a run publishes the manifest on other terms than `save` does.
"""

import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxckpt.errors import CheckpointError, ExistsError
from jaxckpt.native import manifest, many_hosts, reuse
from jaxckpt.native.manifest import Manifest, Table
from jaxckpt.native.plan import SavePlan
from jaxckpt.native.read import NativeSource
from jaxckpt.native.write import FileNames, PieceLocations, write_pieces
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.fingerprints import find_odd_process, refuse_differences
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry, Replace, already_there, leaves_doubt
from jaxckpt.stores.destination import Destination
from jaxckpt.text import some
from jaxckpt.tree.encoding import EncodedTree

ABANDONED_AFTER = 24 * 3600
"""The seconds after which the files of a silent writer count as debris."""


def save(planned: SavePlan, source: Source, destination: Destination) -> int:
    """Write and commit, and return the size of the arrays. Every process calls this."""
    with names.new_save() as name:
        commit = Commit(destination, name)
        with Draft(planned, source, commit) as draft:
            part = draft.write_part()
            context.warn_of_tallies()
            manifest = draft.gather_manifest(part)
            if manifest is not None:
                commit.publish(manifest, commit.check_files(manifest), destination.may_replace)
            return draft.wait_for_commit(manifest)


# --- Writing ---


class Draft(contextlib.AbstractContextManager["Draft"]):
    """The files of a save, from its first byte until its commit. Every process makes one.

    If the block ends with an error, they are removed, and the folder keeps the checkpoint that it
    had. The caller makes the three calls in order, and commits between the last two.
    """

    def __init__(self, planned: SavePlan, source: Source, commit: "Commit") -> None:
        self._plan = planned
        self._source = source
        self._commit = commit
        self._store = commit.destination.store
        self._meeting = context.meeting()
        self._save = commit.save
        """The name of the save. On many hosts, all take that of process 0."""
        self._base: NativeSource | None = None
        self._unreported: list[str] = []
        """The data files that this process has begun, until process 0 is told of them."""

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None:
            return
        self._commit.abort()
        if self._meeting.index != 0:
            with contextlib.suppress(OSError):
                self._store.delete(self._unreported)

    def write_part(self) -> PieceLocations:
        """Make this process's pieces durable, and return where they lie. No reader sees them."""
        destination = self._commit.destination
        if destination.base is not None:
            self._base = reuse.open_base(destination.base, required=destination.base_required)
        if self._meeting.count == 1:
            self._open_folder()
        else:
            self._open_folder_together()
        try:
            # Give up well before another save could take this one's files for debris.
            with context.limiting_stalls(ABANDONED_AFTER / 2):
                part = self._write_pieces()
                context.pulse()
        except context.StalledError:
            raise TimeoutError(
                f"The save to {self._store} stalled for half a day. Save again."
            ) from None
        return part

    def _open_folder(self) -> None:
        self._commit.begin()
        # The marker shows the other hosts that they share the folder. It also dates a save whose
        # other files are links, which keep the age of their originals.
        if self._base is not None or self._meeting.count > 1:
            self._store.touch(names.scratch_file(self._save, "start"))

    def _open_folder_together(self) -> None:
        """Check that all hosts save the same state to the same folder, which process 0 opens."""
        odd_process = find_odd_process(self._plan.fingerprints)
        if self._meeting.index == 0 and odd_process is None:
            self._open_folder()
        odd_process, self._save = self._meeting.broadcast([odd_process, self._save])
        if odd_process is not None:
            refuse_differences(self._plan.fingerprints, odd_process)
        if self._meeting.index != 0:
            many_hosts.check_shared_folder(self._store, names.scratch_file(self._save, "start"))

    def _write_pieces(self) -> PieceLocations:
        table = self._plan.table
        pieces = self._plan.pieces
        file_names = FileNames(self._save, self._meeting.index)
        self._unreported = file_names.given
        linked: list[PieceLocations] = []
        if self._base is not None:
            linked = reuse.link_unchanged(
                self._source, table, pieces, self._base, self._store, file_names
            )
            pieces = pieces[~np.isin(pieces, PieceLocations.joined(linked, table).pieces)]
        compress = self._commit.destination.compress
        file_bytes = self._commit.destination.file_bytes
        written = write_pieces(
            self._source, table, pieces, self._store, file_names, compress, file_bytes
        )
        return PieceLocations.joined(linked + written, table)

    def gather_manifest(self, part: PieceLocations) -> Manifest | None:
        """Return the manifest of everyone's parts on process 0, and None on the others."""
        table = self._plan.table
        tree = self._plan.tree
        if self._meeting.count > 1:
            self._unreported = []  # From here on, only process 0 knows whether they are in use.
            gathered = self._gather_parts(part)
            if gathered is None:
                return None
            part, table, tree = gathered
        generation = 0 if self._base is None else self._base.manifest.generation + 1
        manifest = part.manifest(self._save, tree, self._plan.metadata, table)
        return dataclasses.replace(manifest, generation=generation, foreign=self._plan.foreign)

    def _gather_parts(
        self, part: PieceLocations
    ) -> tuple[PieceLocations, Table, EncodedTree] | None:
        plan = self._plan
        if plan.has_all_values:
            parts = self._meeting.gather(part.encode())
            if parts is None:
                return None
            placements = [PieceLocations.decode(encoded) for encoded in parts]
            return PieceLocations.joined(placements, plan.table), plan.table, plan.tree
        root = self._source.outline.root
        reports = self._meeting.gather(many_hosts.report(part, plan.table, plan.shared, root))
        if reports is None:
            return None
        return many_hosts.merged(reports, plan.table, plan.shared, root)

    def wait_for_commit(self, manifest: Manifest | None) -> int:
        """Return the size of all arrays, once process 0 has committed and has come here too."""
        nbytes = None if manifest is None else int(manifest.table.piece_sizes.sum())
        return self._meeting.broadcast(nbytes)


# --- Committing ---


class Occupants(NamedTuple):
    """What a folder holds just before a new manifest is published in it.

    Attributes:
        entries: All its files.
        save: The save whose manifest is there, unless that is absent or damaged.
    """

    entries: dict[str, Entry]
    save: str | None


class Commit:
    """One save's hold on a folder. Only the process that publishes the manifest acts on it.

    Args:
        destination: The folder, and what may be replaced in it.
        save: The name of the save, which starts the name of each of its files.
        sweeps: Whether to delete the debris of other saves. A run clears its own.
    """

    def __init__(self, destination: Destination, save: str, *, sweeps: bool = True) -> None:
        self.destination = destination
        self.save = save
        self._store = destination.store
        self._sweeps = sweeps
        self._new_folder = False
        self._clean_up = False

    def begin(self) -> None:
        """Check that the folder may be written, make it, and clear the debris of dead writers."""
        entries = check_destination(self.destination)
        self._new_folder = not entries
        self._clean_up = True
        if manifest.NAME not in entries:
            self._store.prepare()
        if self._sweeps:
            with contextlib.suppress(OSError, CheckpointError):
                sweep(self._store, entries)

    def check_files(self, new: Manifest) -> Occupants:
        """See that all the files of a manifest are in the folder, and return what else is."""
        store = self._store
        entries = store.list()
        for file in new.files:
            entry = entries.get(file.name)
            if entry is not None and entry.error is not None:
                raise entry.error
            if entry is None or entry.size != file.size:
                raise CheckpointError(
                    f"{store}/{file.name} was removed or changed while it was being saved, so "
                    "nothing was committed. Check what else writes to this folder, and save again."
                )
        return Occupants(entries, manifest.save_in(store) if manifest.NAME in entries else None)

    def publish(
        self, new: Manifest, occupants: Occupants, replace: Replace, purpose: str = "manifest"
    ) -> None:
        """Make `new` the folder's checkpoint, and delete the one that it replaces.

        Args:
            occupants: What `check_files` has just returned.
            replace: Whether a manifest that is there may be replaced.
            purpose: The last part of the name under which the manifest is drafted.

        Raises:
            ExistsError: `replace` does not allow it, or another writer was first.
        """
        store = self._store
        scratch = names.scratch_file(self.save, purpose)
        store.sync()
        try:
            store.publish(manifest.NAME, new.encode(), replace=replace, scratch=scratch)
        except FileExistsError:
            if manifest.save_in(store) != self.save:  # Else a retry has met its own first attempt.
                raise already_there(store, "already holds a checkpoint") from None
        except BaseException as error:
            if leaves_doubt(error):
                self._clean_up = False
                names.leave_in_doubt(self.save)
            raise
        # The save has succeeded. What cannot be deleted now is swept by a later one.
        with contextlib.suppress(OSError, CheckpointError):
            self._delete_replaced(new, occupants)

    def _delete_replaced(self, new: Manifest, occupants: Occupants) -> None:
        entries, replaced = occupants
        own = {name for name in entries if names.save_of(name) == self.save}
        old = {name for name in entries if replaced and names.save_of(name) == replaced}
        own_scratch = own - {file.name for file in new.files}
        self._store.delete(old | own_scratch)
        if self._sweeps:
            others = {name: entry for name, entry in entries.items() if name not in own | old}
            # The files that were just written tell the time by the store's own clock.
            now = max((entries[name].modified for name in own), default=None)
            sweep(self._store, others, now)

    def abort(self) -> None:
        """Remove what this save wrote, unless its manifest stands or may yet arrive."""
        if not self._clean_up:
            return
        with contextlib.suppress(OSError, CheckpointError):
            if manifest.save_in(self._store) != self.save:
                own = [name for name in self._store.list() if names.save_of(name) == self.save]
                self._store.delete(own)
                if self._new_folder:
                    self._store.remove_if_empty()


def check_destination(destination: Destination) -> dict[str, Entry]:
    """Refuse a path that holds something else. Return what is in the folder."""
    store = destination.store
    try:
        entries = store.list()
    except NotADirectoryError:
        raise ExistsError(
            f"{store} is a file, or lies under one, and a checkpoint is a folder. Choose another "
            "path."
        ) from None
    if manifest.NAME in entries and not destination.may_replace:
        raise already_there(store, "already holds a checkpoint")
    foreign = sorted(name for name in entries if not (name.startswith(".") or names.save_of(name)))
    if manifest.NAME in entries and not entries[manifest.NAME].is_folder:
        # A damaged manifest is still ours if our data files lie beside it.
        if manifest.save_in(store) is not None or any(map(names.save_of, entries)):
            return entries
        if foreign == [manifest.NAME] and (destination.overwrite or _begins_as_manifest(store)):
            return entries
    if foreign and (manifest.NAME in entries or not destination.beside_others):
        raise ExistsError(
            f"{store} holds other things ({some(foreign, 3)}) and is no jaxckpt checkpoint. Save "
            "to a new or empty folder."
        )
    return entries


def _begins_as_manifest(store: Store) -> bool:
    """Tell whether the file of that name starts as each of ours does, as far as it goes."""
    start = manifest.seal(b"").partition(b"version")[0]
    with store.open(manifest.NAME) as file:
        return start.startswith(file.head[: len(start)])


def sweep(store: Store, entries: Mapping[str, Entry], now: float | None = None) -> None:
    """Delete the files of saves that have ended, or were abandoned, and are not the checkpoint.

    `now` is the store's own time. Without it, no save counts as abandoned.
    """
    by_save: dict[str, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        save = names.save_of(name)
        if save and not entry.is_folder:
            by_save[save].append(name)

    def abandoned(save: str) -> bool:
        newest = max(entries[name].modified for name in by_save[save])
        return now is not None and min(now, time.time()) - newest > ABANDONED_AFTER

    ended = {save for save in by_save if names.has_ended(save) or abandoned(save)}
    if not ended:
        return
    # Read only now: a save that has ended cannot publish after this. A damaged manifest raises,
    # and so keeps every file.
    current = manifest.current_save(store)
    debris = [
        name
        for save in ended
        for name in by_save[save]
        if save != current or names.is_scratch(name)
    ]
    if debris:
        store.sync()
        store.delete(debris)
