"""Write what Orbax's `StandardCheckpointer` writes: one tree, with each shard from its own host.

Orbax's handler writes the content. Its `Checkpointer` is not used, because that waits in barriers
which one host's failure never ends.
"""

import contextlib
import errno
import functools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxckpt.containers.folders import files_under
from jaxckpt.containers.zarr import DATABASE, store_failures
from jaxckpt.devices.layouts import processes_of
from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.exports import embedded_outline
from jaxckpt.formats.exports.leaf_names import (
    NamedLeaf,
    NamingRules,
    clashes,
    name_leaves,
    nested_leaves,
    refuse,
    texts,
)
from jaxckpt.formats.orbax import folders, replacing, streamed
from jaxckpt.formats.orbax.in_place import InPlace
from jaxckpt.formats.orbax.library import orbax
from jaxckpt.hosts.meeting import this_process
from jaxckpt.runtime import context
from jaxckpt.sources.base import Source
from jaxckpt.sources.gathered import on_first_process
from jaxckpt.stores import names, open_store
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.local import draft_of
from jaxckpt.tree.outline import ArraySpec, Node

_LONGEST_NAME = 65_000
"""A key of the database, which is a name and the position of a chunk, has up to 65,535 bytes."""


def _objection(name: tuple[str, ...], spec: ArraySpec | None) -> str | None:
    if name and not ".".join(name).strip("/"):
        return "has no name"
    if len(".".join(name).encode()) > _LONGEST_NAME:
        return "has a name that is too long for Orbax's database"
    if spec is not None and not streamed.is_storable(spec.dtype):
        return f"is of dtype {spec.dtype}"
    return "has no elements" if spec is not None and not spec.nbytes else None


_RULES = NamingRules(
    format="orbax", name=texts, value_types=(bool, int, float, str), objection=_objection
)


class _Planned(NamedTuple):
    """A tree that Orbax can hold, ready to be written.

    Attributes:
        tree: The `entries`, nested in plain containers.
        strings: The content of the file of texts, if there are any.
        embedded: Our own outline.
        custom: The metadata that Orbax can show.
        started: When the save began, in nanoseconds since 1970.
    """

    entries: list[NamedLeaf]
    tree: Any
    strings: str | None
    embedded: bytes
    custom: dict[str, Any] | None
    started: int


def write(source: Source, destination: Destination) -> None:
    """Write a folder. Every process of the meeting calls this."""
    store = destination.store
    entries = name_leaves(source.outline, _RULES)
    store.tensorstore_spec()  # It refuses a store that TensorStore cannot reach.
    flat = [(entry.path, (".".join(entry.name).removesuffix("/"),)) for entry in entries]
    refuse("orbax", clashes(flat))
    tree = nested_leaves(source.outline, entries, "orbax", _container)
    if not entries or isinstance(tree, NamedLeaf):
        refuse("orbax", [((), "must be a dict or another container, with a leaf in it")])
    strings = streamed.strings_file(entries)
    embedded = embedded_outline.encode(source, entries)
    planned = _Planned(
        entries=entries,
        tree=tree,
        strings=strings,
        embedded=embedded,
        custom=_visible(source.facts.metadata),
        started=time.time_ns(),
    )
    if store.path is not None:
        path = Path(os.path.realpath(store.path))
        _to_folder(source, planned, path, destination.overwrite)
        return
    with on_first_process(source) as whole:
        if whole is not None:
            _to_bucket(planned, destination, whole)


def _to_folder(source: Source, planned: _Planned, path: Path, overwrite: bool | None) -> None:
    meeting = context.meeting()
    # Orbax finds its own files by a pattern that holds the path, and goes on if there are none.
    if re.search(r"\[.+\]|\*\*", str(path.parent)):
        raise UnsupportedError(
            f"Orbax cannot write under {path.parent}, whose name it takes for a pattern. Choose a "
            "folder without [...] or ** in its path."
        )
    with contextlib.ExitStack() as stack:

        def begin() -> str:
            replaces = replacing.check_path(path, overwrite, source.facts.locations)
            open_store(path.parent).prepare()
            draft = stack.enter_context(draft_of(path))
            draft.mkdir()
            if replaces:
                replacing.check_can_exchange(draft, path)
            return draft.name

        draft = path.with_name(meeting.on_first(begin))
        if not draft.is_dir():
            raise FileNotFoundError(errno.ENOENT, "The hosts do not share", str(path.parent))
        arrays = _device_arrays(source, planned.entries)
        stack.enter_context(meeting.keeping_alive(for_ever=True))  # Orbax reports no progress.
        stack.enter_context(store_failures(path))
        first = 0 if meeting.count > 1 else this_process()[0]
        others = [entry for entry in planned.entries if entry.path not in arrays]
        with on_first_process(source) as whole:
            if whole is not None:
                streamed.write_leaves(whole, others, open_store(draft / f"ocdbt.process_{first}"))
        context.warn_of_tallies()
        publish = functools.partial(replacing.publish, draft, path, overwrite)
        _let_orbax_write(planned, arrays, draft, publish)


def _let_orbax_write(
    planned: _Planned,
    arrays: dict[Any, Any],
    draft: Path,
    then: Callable[[], None],
) -> None:
    """Have Orbax write some arrays and describe the whole tree. Then process 0 calls `then`."""
    meeting = context.meeting()
    item = jax.tree.map(
        lambda entry: arrays[entry.path] if entry.path in arrays else streamed.stand_in(entry),
        planned.tree,
        is_leaf=lambda node: isinstance(node, NamedLeaf),
    )
    first = 0 if meeting.count > 1 else this_process()[0]
    folder = epath.Path(draft)
    with orbax() as ocp, contextlib.closing(_handler(ocp, first)) as handler:
        handler.save(folder, args=ocp.args.PyTreeSave(item, custom_metadata=planned.custom))

        def commit() -> None:
            if any(draft.glob("ocdbt.process_*")):
                handler.finalize(folder)
            if planned.strings is not None:
                (draft / folders.STRINGS).write_text(planned.strings)
            (draft / folders.STEP).write_text(json.dumps(_record(planned, time.time_ns())))
            (draft / folders.EMBEDDED).write_bytes(planned.embedded)
            (draft / folders.COMMITTED).touch()
            then()

        meeting.on_first(commit)


def _record(planned: _Planned, committed: int | None) -> dict[str, Any]:
    with orbax() as ocp:
        return {
            "item_handlers": ocp.StandardCheckpointHandler.typestr(),
            "init_timestamp_nsecs": planned.started,
            "commit_timestamp_nsecs": committed,
            "custom_metadata": planned.custom or {},
        }


def _to_bucket(planned: _Planned, to: Destination, source: Source) -> None:
    """Write in place, as Orbax does there: a record of no commit first, and the commit last.

    Orbax describes the tree in a temporary folder. Of the arrays, only PRNG keys pass through it.
    The database's manifest grows there too: on a server that answers its conditional writes
    otherwise than AWS does, TensorStore would try them for ever.
    """
    specs = source.outline.arrays
    keys = [
        entry for entry in planned.entries if entry.array is not None and specs[entry.array].prng
    ]
    arrays = _device_arrays(source, keys)
    others = [entry for entry in planned.entries if entry.path not in arrays]
    last = folders.STEP, folders.COMMITTED
    with names.new_save() as save, tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        local = open_store(scratch)
        folder = InPlace(to.store, _record(planned, None), save)
        folder.begin(to.overwrite, [*source.facts.locations, *source.facts.lazily_read])
        try:
            with store_failures(to.store):
                _let_orbax_write(planned, arrays, draft, lambda: None)
                early = files_under(Folder(local)).keys() - {*last, DATABASE}
                folder.put({name: local.get(name) for name in early})
                streamed.write_leaves(source, others, to.store, manifest=local)
                context.warn_of_tallies()
                late = [*files_under(Folder(local)).keys() - early - set(last), *last]
                folder.put({name: local.get(name) for name in late})
        except BaseException:
            folder.abort()
            raise


def _container(node: Node, items: dict[str, Any]) -> Any:
    """Return the plain container that Orbax would record as it records this node."""
    if node.name and not node.keys:
        return None
    is_mapping = node.kind in ("dict", "OrderedDict", "defaultdict", "nnx")
    if is_mapping or list(node.keys) != list(range(len(items))):
        return items
    return tuple(items.values()) if node.kind == "tuple" else list(items.values())


def _visible(metadata: Any) -> dict[str, Any] | None:
    """Return the metadata that Orbax can show, which is a dict of JSON."""
    if not isinstance(metadata, dict):
        return None
    shown: dict[str, Any] = {}
    for key, value in metadata.items():
        with contextlib.suppress(TypeError, ValueError):
            shown |= json.loads(json.dumps({key: value}))
    return shown or None


def _device_arrays(source: Source, entries: Sequence[NamedLeaf]) -> dict[Any, Any]:
    """Return, by path, the leaves that Orbax writes from their devices.

    Among many hosts it takes only the arrays that span them all. Process 0 writes the others.
    """
    meeting = context.meeting()
    arrays = {}
    alone = this_process()[1] == 1
    for entry in entries:
        if entry.array is None:
            continue
        prng = source.outline.arrays[entry.array].prng
        array = None
        placed = source.on_devices(entry.array)
        if placed is not None:
            is_taken = alone or 1 < meeting.count == len(processes_of(placed.sharding))
            array = placed if is_taken else None
        # Orbax records the type of a key only when it is given one.
        if prng is not None and array is None and (alone or meeting.count > 1):
            array = _everywhere(source, entry.array)
        if array is not None:
            with jax.set_mesh(None):
                arrays[entry.path] = jax.random.wrap_key_data(array, impl=prng) if prng else array
    return arrays


def _everywhere(source: Source, key: int) -> Any:
    """Return the data of a PRNG key, as process 0 sees it, on every device of the job."""
    meeting = context.meeting()
    with on_first_process(source) as whole:
        found = [] if whole is None else whole.read([(key, None)])
    if meeting.count == 1:
        return found[0]
    first = np.array(meeting.on_first(lambda: found[0].tolist()), np.uint32)
    sharding = NamedSharding(Mesh(jax.devices(), ("devices",)), PartitionSpec())
    return jax.make_array_from_callback(first.shape, sharding, lambda _: first)


def _handler(ocp: Any, first: int) -> Any:
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        *streamed.stand_in_handlers(ocp),
    )
    return ocp.PyTreeCheckpointHandler(
        type_handler_registry=registry,
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=first),
    )
