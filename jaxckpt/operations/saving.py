"""`save` and `save_async`."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jaxckpt.errors import MismatchError, warn
from jaxckpt.formats.format import Destination, Format, Written
from jaxckpt.hosts.meeting import Meeting, this_process
from jaxckpt.log import log_done
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.operations import background
from jaxckpt.operations.registry import FormatName, format_to_write
from jaxckpt.operations.slips import explains_slips
from jaxckpt.operations.writing import as_stored, write, write_changed, write_mapped_on_first
from jaxckpt.progress import no_progress
from jaxckpt.sources.base import size_of
from jaxckpt.sources.live import LiveSource
from jaxckpt.sources.snapshot import Snapshot, SnapshotMemory
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.stores import Location, open_store
from jaxckpt.stores.locations import check_location
from jaxckpt.tree.wanted import Choices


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
) -> None:
    """Store a pytree. When this returns, the checkpoint is durable.

    If it fails or is killed, `path` keeps the checkpoint that it had.

    Args:
        state: Any pytree of arrays, numbers, strings and registered types. Flax, Optax and
            Equinox states work as they are.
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

    Raises:
        UnsupportedError: A leaf cannot be stored. Nothing has been written.
        MismatchError: The state does not fit `mapping`. Nothing has been written.
        FileExistsError: `path` holds something else, or a checkpoint that `overwrite` protects.
        OSError: The disk or the network failed.

    Examples:
        >>> jaxckpt.save(state, "ckpt", metadata={"dataset": "v2"})
        >>> jaxckpt.save(state["params"], "model.safetensors", dtype="bfloat16")
    """
    chosen, destination = _arguments(path, format, overwrite, base, compress)
    _save(state, metadata, chosen, destination, collective, _changes(mapping, dtype))


def _save(
    state: Any,
    metadata: Any,
    format: Format,
    to: Destination,
    collective: bool,
    changes: Choices | None,
) -> None:
    for store in filter(None, (to.store, to.base)):
        background.wait_for(store.location)
    with Meeting("save", collective) as meeting:
        live = _live(state, metadata, meeting, collective)
        if changes is None:
            warnings = write(live, format, to, meeting)
        elif changes.mapping is None or meeting.count == 1:
            warnings = write_changed(as_stored(live, changes, to), format, to, meeting)
        else:
            warnings = write_mapped_on_first(live, changes, format, to, meeting)
    warn(*warnings)


def _changes(mapping: WeightMapping | None, dtype: Any) -> Choices | None:
    if mapping is None and dtype is None:
        return None
    if isinstance(dtype, str) and dtype == "like":
        raise MismatchError('dtype="like" is for restore. Name a dtype, such as "bfloat16".')
    return Choices(dtype=dtype, mapping=mapping, backwards=True)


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
    if chosen.plan_save is not None and mapping is None:
        return start_save(state, metadata, chosen, destination, collective, cast=changes)
    if chosen.write_folder is not None or this_process()[1] > 1:
        # These use device collectives and thread pools, which a background thread cannot.
        _save(state, metadata, chosen, destination, collective, changes)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    live = _live(state, metadata, meeting := Meeting("save", collective=False), collective)
    if changes is not None:
        as_stored(live, changes, destination)  # What does not fit is refused at once.
    with background.reserve(destination.store.location, live.outline.nbytes) as queued:
        snapshot = Snapshot(live, [(array, None) for array in range(len(live.arrays))])
        if changes is None:
            queued.job = lambda: warn(*write(snapshot, chosen, destination, meeting))
        else:
            changed = TransformedSource(snapshot, changes)
            queued.job = lambda: warn(*write_changed(changed, chosen, destination, meeting))
    return queued.future


Job = Callable[[Callable[[], Written], Meeting], Any]
"""Runs in the background. It gets the call that writes and commits, and the save's meeting."""


def start_save(
    state: Any,
    metadata: Any,
    format: Format,
    destination: Destination,
    collective: bool = True,
    job: Job = lambda commit, _: warn(*commit().warnings),
    memory: SnapshotMemory | None = None,
    cast: Choices | None = None,
) -> background.SaveFuture:
    """Queue a save in a format that plans it. The future has the result of `job`."""
    assert format.plan_save is not None
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        meeting = stack.enter_context(Meeting("save", collective))
        live = _live(state, metadata, meeting, collective)
        planned = format.plan_save(
            live if cast is None else as_stored(live, cast, destination), destination, meeting
        )
        requests, specs = planned.requests, live.outline.arrays
        nbytes = sum(size_of(specs[array], region) for array, region in requests)
        with background.reserve(destination.store.location, nbytes) as queued:
            snapshot = stack.enter_context(Snapshot(live, requests, memory))
            handed_over = stack.pop_all()

            def commit() -> Written:
                with snapshot:
                    changed = None if cast is None else TransformedSource(snapshot, cast)
                    written = planned.run(changed or snapshot, no_progress)
                written.warnings.extend(changed.warnings() if changed else ())
                log_done("Saved", destination.store, written.nbytes, started)
                return written

            def run() -> Any:
                with handed_over:
                    return job(commit, meeting)

            queued.job = run
    return queued.future


def _live(state: Any, metadata: Any, meeting: Meeting, collective: bool) -> LiveSource:
    live = LiveSource(state, metadata, sort_keys=meeting.count > 1)
    live.join(meeting, collective)
    return live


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
