"""The one way through a save, in any format: prepare, snapshot, write and commit."""

import time
from concurrent.futures import Future
from typing import Any

from jaxckpt import context
from jaxckpt.errors import MismatchError
from jaxckpt.formats.format import Format
from jaxckpt.formats.native import saving as native
from jaxckpt.formats.native.plan import plan_save
from jaxckpt.log import log_done
from jaxckpt.operations.background import QUEUE, SaveFuture
from jaxckpt.operations.registry import OWN
from jaxckpt.sources.base import Request, Source, size_of
from jaxckpt.sources.live import LiveSource
from jaxckpt.sources.snapshot import Snapshot, SnapshotMemory
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.stores.destination import Destination
from jaxckpt.tree.wanted import Choices


class PreparedSave:
    """A save that has been checked and planned, and has written nothing yet.

    Args:
        source: What to save.
        format: The format to write.
        destination: Where to write it.
        changes: The `mapping` and `dtype` that the source goes through on the way, if any.
    """

    def __init__(
        self,
        source: Source,
        format: Format,
        destination: Destination,
        changes: Choices | None = None,
    ) -> None:
        self._started = time.monotonic()
        self._format = format
        self._destination = destination
        self._changes = changes
        self._stored = source if changes is None else _as_stored(source, changes, destination)
        """The source as it is to be stored."""
        self._plan = plan_save(self._stored) if format is OWN else None
        self._snapshot: Snapshot | None = None
        self._folder_made: Future[Any] | None = None

    def start(
        self,
        live: LiveSource,
        call: context.Call,
        memory: SnapshotMemory | None = None,
        folder_made: Future[Any] | None = None,
    ) -> SaveFuture:
        """Copy what this process writes of the state, and leave `finish` to the queue.

        Args:
            live: The source from which this save was prepared.
            call: The present call, which then ends in the background.
            memory: Buffers for the copy, which an earlier save may have used.
            folder_made: Something that must have ended before the first byte is written.
        """
        self._folder_made = folder_made
        is_mapped = self._changes is not None and self._changes.mapping is not None
        if self._plan is None or is_mapped:
            requests: list[Request] = [(array, None) for array in range(len(live.outline.arrays))]
            nbytes = live.outline.nbytes
        else:  # A cast changes no array's number, so the plan's requests hold for the state too.
            requests = self._plan.requests
            specs = live.outline.arrays
            nbytes = sum(size_of(specs[array], region) for array, region in requests)
        with QUEUE.reserve(self._destination.store.location, nbytes) as slot:
            self._snapshot = Snapshot(live, requests, memory)
            if self._changes is None:
                self._stored = self._snapshot
            else:
                self._stored = TransformedSource(self._snapshot, self._changes)
            slot.fill(self, call)
        return slot.future

    def finish(self) -> None:
        """Write and commit. Every process calls this, and a failure leaves the old checkpoint."""
        try:
            if self._folder_made is not None:
                with context.meeting().keeping_alive():
                    self._folder_made.result()
            if self._plan is not None:
                nbytes = native.save(self._plan, self._stored, self._destination)
            else:
                from jaxckpt.operations.exporting import export  # Most programs never need it.

                export(self._stored, self._format, self._destination)
                nbytes = self._stored.outline.nbytes
        finally:
            if self._snapshot is not None:
                self._snapshot.close()
        log_done("Saved", self._destination.store, nbytes, self._started)


def _as_stored(state: Source, changes: Choices, destination: Destination) -> TransformedSource:
    try:
        changed = TransformedSource(state, changes)
        changed.check_ties()
    except MismatchError as error:
        raise MismatchError(
            f"Nothing was saved to {destination.store}: {error}", **vars(error)
        ) from None
    return changed
