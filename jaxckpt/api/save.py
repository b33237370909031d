"""`save` and `save_async`, and the one way through a save in any format.

That way is prepare, snapshot, write and commit, and a `PreparedSave` takes it. Only a save that
ends in the background needs the snapshot. `convert` and the handler for Orbax use the same class.
"""

import dataclasses
import time
from concurrent.futures import Future
from typing import Any

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.registry import OWN, FormatName, format_to_write
from jaxckpt.errors import MismatchError, users_line
from jaxckpt.formats.format import Format
from jaxckpt.hosts.meeting import meet, this_process
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.native import commit as native
from jaxckpt.native.plan import plan_save
from jaxckpt.runtime import context
from jaxckpt.runtime.context import log_done
from jaxckpt.runtime.save_queue import QUEUE, SaveFuture, wait_for_saves
from jaxckpt.sources.base import Request, Source, size_of
from jaxckpt.sources.live import LiveSource, Snapshot, SnapshotMemory, state_to_save
from jaxckpt.sources.views import TransformedSource
from jaxckpt.stores import Location, open_store
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.locations import check_location
from jaxckpt.tree.paths import Patterns
from jaxckpt.tree.wanted import TreeChanges


@explains_slips
def save(
    state: Any,
    path: Location,
    *,
    metadata: Any = None,
    overwrite: bool | None = None,
    format: FormatName | None = None,
    base: Location | None = None,
    compress: bool = False,
    collective: bool = True,
    mapping: WeightMapping | None = None,
    dtype: Any = None,
    select: Patterns | None = None,
) -> None:
    """Store a pytree. When this returns, the checkpoint is durable.

    If it fails or is killed, `path` keeps the checkpoint that it had.

    Args:
        state: Any pytree of arrays, numbers, strings and registered types. Flax, Optax and
            Equinox states work as they are. Lazy leaves are streamed, also over their source.
        path: A folder or a file, or its `s3://`, `gs://` or `az://` URL.
        metadata: Plain data to keep beside the tree, which `inspect` returns. It may hold paths,
            dates and dtypes. A dataclass, a `Namespace` or a `ConfigDict` comes back as a dict.
        overwrite: What may be replaced. Left out, only a checkpoint that jaxckpt wrote. With
            `True`, any checkpoint of this format, and with `False` nothing. An Orbax folder is
            replaced only with `True`.
        format: `"jaxckpt"`, `"orbax"`, `"safetensors"`, `"flax"` or `"npz"`. Left out, it follows
            a suffix `.safetensors`, `.msgpack` or `.npz`, and is otherwise our own. The suffix
            of a format that cannot be written, such as `.pkl`, is refused.
        base: An earlier checkpoint whose unchanged bytes are reused. The new one does not depend
            on it afterwards, and holds no byte of a leaf that it lacks.
        compress: Compress without loss. It is slower than a fast disk.
        collective: Under `jax.distributed`, whether every process makes this call.
        mapping: A table as for `restore`. It runs backwards, so their names and shapes are stored.
        dtype: A dtype in which the floating leaves are stored.
        select: Patterns as for `restore`, in the paths of `state`. Only those leaves are stored,
            and the others need not be storable.

    Raises:
        UnsupportedError: A leaf cannot be stored. Nothing has been written.
        MismatchError: The state does not fit `mapping` or `select`. Nothing has been written.
        FileExistsError: `path` holds something else, or a checkpoint that `overwrite` protects.
        OSError: The disk or the network failed.

    Examples:
        >>> jaxckpt.save(state, "ckpt", metadata={"dataset": "v2"})
        >>> jaxckpt.save(state["params"], "model.safetensors", dtype="bfloat16")
    """
    chosen, destination = _arguments(path, format, overwrite, base, compress)
    _save(state, metadata, chosen, destination, collective, _changes(mapping, dtype), select)


@explains_slips
def save_async(
    state: Any,
    path: Location,
    *,
    metadata: Any = None,
    overwrite: bool | None = None,
    format: FormatName | None = None,
    base: Location | None = None,
    compress: bool = False,
    collective: bool = True,
    mapping: WeightMapping | None = None,
    dtype: Any = None,
    select: Patterns | None = None,
) -> Future[None]:
    """Copy a pytree to the host and store it in the background. The arguments are those of `save`.

    Once this returns, the caller may donate or change anything. Saves run in order, and when they
    come faster than the disk, this call waits. A leaf that cannot be stored raises at once; any
    later failure is in the future. Pending saves finish at exit, and a failure that nobody has
    looked at is printed then and makes the exit status 1.

    Examples:
        >>> future = jaxckpt.save_async(state, "ckpt")
        >>> future.result()  # Wait until it is durable.
    """
    chosen, destination = _arguments(path, format, overwrite, base, compress)
    changes = _changes(mapping, dtype)
    writes_own_shards = chosen is OWN and mapping is None
    if not writes_own_shards and (chosen.is_folder or this_process()[1] > 1):
        # These use device collectives and thread pools, which a background thread cannot.
        _save(state, metadata, chosen, destination, collective, changes, select, takes_lazy=False)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    with context.Call(meet("save", collective)) as call:
        live, changes = _selected(state, metadata, collective, changes, select)
        return PreparedSave(live, chosen, destination, changes).start(live, call)


def _arguments(
    path: Location,
    format: str | None,
    overwrite: bool | None,
    base: Location | None,
    compress: bool,
) -> tuple[Format, Destination]:
    check_location(path, "path")
    earlier = None if base is None else open_store(base)
    overwrite = None if overwrite is None else bool(overwrite)
    destination = Destination(open_store(path), overwrite, earlier, compress)
    return format_to_write(format, destination), destination


def _changes(mapping: WeightMapping | None, dtype: Any) -> TreeChanges | None:
    if mapping is None and dtype is None:
        return None
    if isinstance(dtype, str) and dtype == "like":
        raise MismatchError('dtype="like" is for restore. Name a dtype, such as "bfloat16".')
    return TreeChanges(dtype=dtype, mapping=mapping, backwards=True)


def _selected(
    state: Any,
    metadata: Any,
    collective: bool,
    changes: TreeChanges | None,
    select: Patterns | None,
    takes_lazy: bool = False,
) -> tuple[LiveSource, TreeChanges | None]:
    """Return a source with only the selected leaves, and changes that know of the others.

    No view does the selecting, so what follows never sees, copies or numbers another array.
    """
    if select is None:
        return state_to_save(state, metadata, collective, takes_lazy=takes_lazy), changes
    from jaxckpt.tree.selecting import LivePaths  # A plain save never needs it.

    part = LivePaths(state).selected(select)
    if changes is not None:
        changes = dataclasses.replace(changes, unselected=part.unselected)
    return state_to_save(state, metadata, collective, part, takes_lazy=takes_lazy), changes


def _save(
    state: Any,
    metadata: Any,
    format: Format,
    destination: Destination,
    collective: bool,
    changes: TreeChanges | None,
    select: Patterns | None,
    takes_lazy: bool = True,
) -> None:
    wait_for_saves(destination.store.location)
    if destination.base is not None:
        wait_for_saves(destination.base.location)
    with context.Call(meet("save", collective)):
        live, changes = _selected(state, metadata, collective, changes, select, takes_lazy)
        if changes is not None and changes.mapping is not None and context.meeting().count > 1:
            _save_on_first_process(live, format, destination, changes)
        else:
            PreparedSave(live, format, destination, changes).finish()


def _save_on_first_process(
    live: LiveSource, format: Format, destination: Destination, changes: TreeChanges
) -> None:
    """Let process 0 build and write every mapped array, since those cut across the hosts."""
    # A plain save never needs these, and so does not pay for their import.
    from jaxckpt.api.export import check_same_on_all
    from jaxckpt.sources.gathered import on_first_process

    check_same_on_all(live, f"mapped {format.name}")
    with on_first_process(live) as whole:
        if whole is not None:
            PreparedSave(whole, format, destination, changes).finish()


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
        changes: TreeChanges | None = None,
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
        self._format.check_leaves(self._stored.outline)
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
            slot.fill(self, call.hand_over(users_line()))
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
                from jaxckpt.api.export import export  # Most programs never need it.

                export(self._stored, self._format, self._destination)
                nbytes = self._stored.outline.nbytes
        finally:
            if self._snapshot is not None:
                self._snapshot.close()
        log_done("Saved", self._destination.store, nbytes, self._started)


def _as_stored(state: Source, changes: TreeChanges, destination: Destination) -> TransformedSource:
    try:
        changed = TransformedSource(state, changes)
        changed.check_ties()
    except MismatchError as error:
        raise MismatchError(
            f"Nothing was saved to {destination.store}: {error}", **vars(error)
        ) from None
    return changed
