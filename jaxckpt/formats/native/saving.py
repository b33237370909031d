"""A save in our own format, on one process or on many.

`plan_save` decides what this process writes, and does no I/O. A `Draft` then writes that part, and
brings everyone's parts together in a manifest. Committing is a call of its own, since a run
publishes the manifest on other terms than `save` does.
"""

import contextlib
import dataclasses

import numpy as np

from jaxckpt import context
from jaxckpt.formats.native import many_hosts, reuse
from jaxckpt.formats.native.commit import ABANDONED_AFTER, Commit
from jaxckpt.formats.native.manifest import Manifest
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.plan import SavePlan
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.native.writer import FileNames, write_pieces
from jaxckpt.sources.base import Source
from jaxckpt.sources.fingerprints import find_odd_process, refuse_differences
from jaxckpt.stores import names
from jaxckpt.stores.destination import Destination


def save(planned: SavePlan, source: Source, destination: Destination) -> int:
    """Write and commit, and return the size of the arrays. Every process calls this."""
    with names.new_save() as name:
        commit = Commit(destination, name)
        with Draft(planned, source, commit) as draft:
            part = draft.write_part()
            manifest = draft.gather_manifest(part)
            if manifest is not None:
                commit.publish(manifest, commit.check_files(manifest), destination.may_replace)
            return draft.wait_for_commit(manifest)


class Draft(contextlib.AbstractContextManager["Draft"]):
    """The files of a save, from its first byte until its commit. Every process makes one.

    If the block ends with an error, they are removed, and the folder keeps the checkpoint that it
    had. The caller makes the three calls in order, and commits between the last two.
    """

    def __init__(self, planned: SavePlan, source: Source, commit: Commit) -> None:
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
        written = write_pieces(self._source, table, pieces, self._store, file_names, compress)
        return PieceLocations.joined(linked + written, table)

    def gather_manifest(self, part: PieceLocations) -> Manifest | None:
        """Return the manifest of everyone's parts on process 0, and None on the others."""
        table = self._plan.table
        tree = self._plan.tree
        if self._meeting.count > 1:
            self._unreported = []  # From here on, only process 0 knows whether they are in use.
            shared = self._plan.shared
            root = self._source.outline.root
            reports = self._meeting.gather(many_hosts.report(part, table, shared, root))
            if reports is None:
                return None
            part, table, tree = many_hosts.merged(reports, table, shared, root)
        generation = 0 if self._base is None else self._base.manifest.generation + 1
        manifest = part.manifest(self._save, tree, self._plan.metadata, table)
        return dataclasses.replace(manifest, generation=generation, foreign=self._plan.foreign)

    def wait_for_commit(self, manifest: Manifest | None) -> int:
        """Return the size of all arrays, once process 0 has committed and has come here too."""
        nbytes = None if manifest is None else int(manifest.table.piece_sizes.sum())
        return self._meeting.broadcast(nbytes)
