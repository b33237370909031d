"""A save in our own format, on one process or on many: agree, write, report and publish."""

import contextlib
import dataclasses
import time
from typing import NamedTuple

import numpy as np

from jaxckpt.formats.format import Destination, Written
from jaxckpt.formats.native import many_hosts, plan, reuse
from jaxckpt.formats.native.commit import ABANDONED_AFTER, Commit
from jaxckpt.formats.native.piece_locations import PieceLocations
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.native.table import Table
from jaxckpt.formats.native.writer import write_pieces
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.progress import Advance
from jaxckpt.sources.base import Request, Source
from jaxckpt.stores import names
from jaxckpt.tree.encoding import EncodedTree, check_depth, encode_tree
from jaxckpt.tree.values import encode_value


class _Agreed(NamedTuple):
    """What every process knows before it writes."""

    commit: Commit
    save: str
    base: NativeSource | None
    warnings: list[str]


class NativeSave:
    """A planned save. Making one does no I/O, and refuses whatever cannot be stored."""

    def __init__(
        self,
        source: Source,
        destination: Destination,
        meeting: Meeting,
        commit: Commit | None = None,
    ) -> None:
        """A caller that brings its own `commit` keeps that save's name running."""
        self._commit = commit
        self._to, self._meeting, self._shared = destination, meeting, source.shared
        self._tree = encode_tree(source.outline.root)
        check_depth(self._tree, "The state")
        self._metadata, self._foreign = encode_value(source.metadata), source.foreign()
        self._fingerprints = many_hosts.fingerprints(source) if meeting.count > 1 else {}
        tilings = plan.tilings(source, meeting.index, meeting.count)
        self._plan = plan.plan(source.outline.arrays, tilings, meeting.index)
        self._files: list[str] = []
        """The data files that this process has begun, and has not yet reported."""
        self._last_active = time.time()

    @property
    def requests(self) -> list[Request]:
        """What this process will read from the source."""
        return self._plan.table.requests(self._plan.pieces)

    def run(self, source: Source, advance: Advance) -> Written:
        """Write and commit. On any failure the folder keeps the checkpoint that it had."""
        with names.new_save() as new_name:
            commit = self._commit or Commit(self._to, new_name)
            try:
                agreed = self._agree(commit)
                placed, warnings = self._write(agreed, source, advance)
                nbytes = self._report(agreed, source, placed)
                return Written(agreed.save, nbytes, agreed.warnings + warnings)
            except BaseException:
                commit.abort()
                if self._meeting.index != 0:
                    with contextlib.suppress(OSError):
                        self._to.store.delete(self._files)
                raise

    def _agree(self, commit: Commit) -> _Agreed:
        """Agree on the state and on the name of the save, and open the folder."""
        meeting, to = self._meeting, self._to
        base, warnings = reuse.open_base(to.base, required=to.base_required)

        def begin() -> str:
            commit.begin()
            # The marker shows the other hosts that they share the folder. It also dates a save
            # whose other files are links, which keep the age of their originals.
            if base is not None or meeting.count > 1:
                to.store.touch(names.scratch_file(commit.save, "start"))
            return commit.save

        save = many_hosts.check_same_tree(meeting, self._fingerprints, begin)
        if meeting.index != 0:
            many_hosts.check_shared_folder(meeting, to.store, names.scratch_file(save, "start"))
        self._last_active = time.time()
        return _Agreed(commit, save, base, warnings)

    def _write(
        self, agreed: _Agreed, source: Source, advance: Advance
    ) -> tuple[PieceLocations, list[str]]:
        """Make this process's pieces durable. Return where they lie, and what to warn of."""
        to, table, pieces = self._to, self._plan.table, self._plan.pieces

        def new_name() -> str:
            self._files.append(names.data_file(agreed.save, self._meeting.index, len(self._files)))
            return self._files[-1]

        def on_progress(nbytes: int) -> None:
            self._still_active()
            self._meeting.pulse()
            advance(nbytes)

        linked, warnings = list[PieceLocations](), list[str]()
        if agreed.base is not None:
            linked, warnings = reuse.link_unchanged(
                source,
                table,
                pieces,
                agreed.base,
                to.store,
                new_name,
                self._meeting.count,
                on_progress,
            )
            pieces = pieces[~np.isin(pieces, PieceLocations.joined(linked, table).pieces)]
        written = write_pieces(source, table, pieces, to.store, new_name, to.compress, on_progress)
        self._still_active()
        return PieceLocations.joined(linked + written, table), warnings

    def _report(self, agreed: _Agreed, source: Source, placed: PieceLocations) -> int:
        """Bring all pieces to process 0, and return their size once it has published them."""
        if self._meeting.count == 1:
            return self._publish(agreed, placed, self._plan.table, self._tree)
        self._files = []  # From here on, only process 0 knows whether they are in use.
        own = self._plan.table, self._shared, source.outline.root
        return self._meeting.decide(
            many_hosts.report(placed, *own),
            lambda reports: self._publish(agreed, *many_hosts.merged(reports, *own)),
        )

    def _publish(
        self, agreed: _Agreed, placed: PieceLocations, table: Table, tree: EncodedTree
    ) -> int:
        generation = 0 if agreed.base is None else agreed.base.manifest.generation + 1
        manifest = placed.manifest(agreed.save, tree, self._metadata, table)
        manifest = dataclasses.replace(manifest, generation=generation, foreign=self._foreign)
        agreed.commit.publish(manifest)
        return int(table.piece_sizes.sum())

    def _still_active(self) -> None:
        """Give up well before another save could take this one's files for debris."""
        now = time.time()
        if now - self._last_active > ABANDONED_AFTER / 2:
            raise TimeoutError(f"The save to {self._to.store} stalled for half a day. Save again.")
        self._last_active = now
