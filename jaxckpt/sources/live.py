"""A pytree in memory as a source, so that saving is converting from it.

A `LiveSource` reads the user's own arrays, and has an `ExpressionSource` read the lazy ones. A
`Snapshot` is a copy of them on the host, after which the user may donate or change the original.
"""

import dataclasses
import functools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt.devices import transfers
from jaxckpt.devices.layouts import layout_of, processes_of, special_memory
from jaxckpt.devices.transfers import Download, Downloads, is_whole_here
from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.meeting import lacks_coordination
from jaxckpt.runtime import context
from jaxckpt.runtime.context import Meeting
from jaxckpt.runtime.threads import cores, run_all
from jaxckpt.sources.base import Facts, Request, Source, batches, size_of
from jaxckpt.stores.buffers import PAGE, PAGE_ALIGNED_FROM, aligned, padded
from jaxckpt.text import printable, some
from jaxckpt.tree.describe import as_metadata, describe
from jaxckpt.tree.encoding import decode_value, encode_dtype, encode_value
from jaxckpt.tree.outline import (
    ArraySpec,
    Child,
    MeshLayout,
    Outline,
    Region,
    Shape,
    extent,
    fold,
    from_slices,
    leaves,
    overlap,
    relative,
    slices,
    whole,
    without_objects,
)
from jaxckpt.tree.paths import KeyPath, format_path, label
from jaxckpt.tree.record import Unread

_UNCOORDINATED = (
    "this job has several processes, which cannot meet. Call jax.distributed.initialize() at the "
    "start of each."
)

_BATCH = 32 << 20
"""A snapshot is copied in buffers of about this size, each by one thread."""
_WORKERS = 8
_ALIGNMENT = 64


# --- Reading the state ---


def state_to_save(
    state: Any,
    metadata: Any,
    collective: bool = True,
    part: Container[KeyPath] | None = None,
    *,
    takes_lazy: bool = False,
) -> "LiveSource":
    """Return the user's state as a source, for a save by the processes of the present call.

    Only a save that blocks `takes_lazy` leaves. Any other would have to read them all into memory
    first, or read them at a time when their checkpoint may have gone.
    """
    live = LiveSource(state, metadata, meeting=context.meeting(), collective=collective, part=part)
    if live.lazy_arrays and not takes_lazy:
        paths = live.outline.array_paths()
        lazy_paths = [paths[number] for number in live.lazy_arrays]
        raise UnsupportedError(
            "A save in the background takes no lazy leaves, and the state has them at "
            f"{printable(some(list(map(label, lazy_paths)), 3))}. Read them first, with "
            "jaxckpt.to_device, or stream them with jaxckpt.save.",
            leaves=tuple(map(format_path, lazy_paths)),
        )
    return live


class LiveSource(Source):
    """The user's state. It copies no JAX array, since the view of one is read-only.

    Args:
        state: Any pytree.
        metadata: What to store beside it.
        meeting: The processes that save the state together, if it is to be saved. Each of them
            must make its source now, since they settle which arrays belong to the whole job.
        collective: Whether the save is meant for all processes of the job.
        part: The paths to take, if not all, as `describe` takes them.

    Attributes:
        lazy_arrays: The number of each lazy leaf, with its position among those.
    """

    def __init__(
        self,
        state: Any,
        metadata: Any = None,
        *,
        meeting: Meeting | None = None,
        collective: bool = True,
        part: Container[KeyPath] | None = None,
    ) -> None:
        has_others = meeting is not None and meeting.count > 1
        # Processes may have filled a dict in different orders, and must number its arrays alike.
        description = describe(state, part=part, sort_keys=has_others)
        stored_metadata = None if metadata is None else as_metadata(metadata)
        survey = _Survey(description.root, description.arrays, description.shared)

        self._held_alone: frozenset[int] = frozenset()
        if meeting is not None and has_others:
            self._held_alone = survey.find_held_alone(meeting)
        elif meeting is not None:
            survey.refuse_if_others_are_needed(collective and description.has_per_process)

        self.outline = Outline(description.root, tuple(survey.specs))
        self._arrays = tuple(survey.arrays)
        self._shardings = tuple(survey.shardings)
        self._on_host = tuple(survey.on_host)
        self._shared = description.shared
        self.lazy_arrays = {number: position for position, number in enumerate(survey.lazy)}
        self._lazy_source: Source | None = None
        if survey.lazy:
            from jaxckpt.sources.expressions.lazy_array import source_of

            paths = self.outline.array_paths()
            self._lazy_source = source_of(
                [self._arrays[number] for number in survey.lazy],
                [paths[number] for number in survey.lazy],
            )
        self.facts = Facts(
            metadata=stored_metadata,
            keeps_key_types=True,
            lazily_read=self._lazy_source.facts.lazily_read if self._lazy_source else (),
        )
        self.changeable = frozenset(
            number for number, sharding in enumerate(self._shardings) if sharding is None
        ).difference(survey.lazy)
        self._turn = threading.Lock()
        self._cache = _DownloadCache()

    @property
    def shardings(self) -> Sequence[Sharding | None]:
        return self._shardings

    @property
    def shared(self) -> int:
        return self._shared

    def on_devices(self, array: int) -> jax.Array | None:
        return None if self._shardings[array] is None else self._arrays[array]

    def is_global(self, array: int) -> bool:
        if array in self._held_alone:
            return True
        sharding = self._shardings[array]
        return sharding is not None and not sharding.is_fully_addressable

    def recipe(self, array: int) -> bytes | None:
        if self._lazy_source is None or array not in self.lazy_arrays:
            return None
        return self._lazy_source.recipe(self.lazy_arrays[array])

    def is_on_accelerator(self, array: int) -> bool:
        """Tell whether to read an array is to copy it, so that nobody else holds the result."""
        sharding = self._shardings[array]
        if self._on_host[array] or sharding is None:
            return False
        return not (transfers.in_host_memory(sharding) or special_memory(sharding))

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        return [
            np.array(values, order="C") if number in self.changeable else values
            for (number, _), values in zip(requests, self.borrow(requests), strict=True)
        ]

    def borrow(
        self, requests: Sequence[Request], downloads: Downloads | None = None
    ) -> list[np.ndarray]:
        if self._lazy_source is None:
            return self._borrow_real(requests, downloads)
        lazy = self.lazy_arrays
        of_lazy = [(lazy[number], region) for number, region in requests if number in lazy]
        of_real = [(number, region) for number, region in requests if number not in lazy]
        lazy_values = iter(self._lazy_source.read(of_lazy))
        real_values = iter(self._borrow_real(of_real, downloads))
        return [next(lazy_values if number in lazy else real_values) for number, _ in requests]

    def _borrow_real(
        self, requests: Sequence[Request], downloads: Downloads | None
    ) -> list[np.ndarray]:
        arrays = self._arrays
        on_host = self._on_host
        downloads = downloads or self._cache.downloads
        with transfers.moving_bytes():
            # JAX lets go of the GIL for each array, so threads that took no turns would mostly pass
            # it around. Every copy from a device is started before the first is waited for.
            with self._turn:
                results: list[Any] = [
                    np.asarray(arrays[number])
                    if on_host[number]
                    else self._start(number, region, downloads)
                    for number, region in requests
                ]
            for position, (number, region) in enumerate(requests):
                if not on_host[number]:
                    results[position] = self._finish(number, region, results[position])
                elif region is not None:
                    results[position] = results[position][slices(region)]
        return results

    def expect(self, requests: Sequence[Request]) -> None:
        elements: Counter[Hashable] = Counter()
        if any(map(self.is_on_accelerator, range(len(self._arrays)))):
            for number, region in requests:
                if region is not None and not self._on_host[number]:
                    for part in self._parts_of(number, region):
                        elements[number, part.shard] += math.prod(extent(part.inner))
        self._cache.downloads = Downloads(transfers.HOST_BUDGET, elements)

    def _parts_of(self, number: int, region: Region | None) -> list["_Part"]:
        key = self._arrays[number].shape, id(self._shardings[number]), region
        if key not in self._cache.parts:
            self._cache.parts[key] = _parts(self._arrays[number], region)
        return self._cache.parts[key]

    def _start(self, number: int, region: Region | None, downloads: Downloads) -> "_Started":
        """Begin to bring a region of a JAX array to the host."""
        array = self._arrays[number]
        parts = self._parts_of(number, region)
        if transfers.in_host_memory(self._shardings[number]):
            return [
                (part, np.asarray(array.addressable_data(part.shard)), part.in_shard)
                for part in parts
            ]
        started: _Started = []
        for part in parts:
            shard = array.addressable_data(part.shard)
            download, inner = downloads.start((number, part.shard), shard, part.inner, len(parts))
            started.append((part, download, slices(inner)))
        return started

    def _finish(self, number: int, region: Region | None, started: "_Started") -> np.ndarray:
        """Wait for the parts of a region, and put them together."""
        pieces = [
            (holder.wait() if type(holder) is Download else holder)[index]
            for _, holder, index in started
        ]
        spec = self.outline.arrays[number]
        shape = spec.shape if region is None else extent(region)
        if pieces and pieces[0].shape == shape:
            return pieces[0]
        result = np.empty(shape, spec.dtype)
        if sum(piece.size for piece in pieces) != result.size:
            problem = (
                "has shards on other processes, so this one cannot read it alone. "
                "Save it from all of them, in jaxckpt's own format."
            )
            raise _refusal(self.outline.root, number, problem)
        for (part, _, _), piece in zip(started, pieces, strict=True):
            result[part.in_region] = piece
        return result


class _Part(NamedTuple):
    """What one of this process's shards holds of a region.

    Attributes:
        shard: The shard's position among those of this process.
        inner: The part, as a region of the shard.
        in_shard: Its index in the shard.
        in_region: Its index in an array that holds the region.
    """

    shard: int
    inner: Region
    in_shard: tuple[Any, ...]
    in_region: tuple[Any, ...]


_Started = list[tuple[_Part, Any, tuple[Any, ...]]]
"""Each part of a region, with the array or the `Download` that holds it, and its index there."""


class _DownloadCache:
    """What makes the reads of a `LiveSource` faster. No result depends on it."""

    def __init__(self) -> None:
        self.downloads = Downloads(transfers.HOST_BUDGET)
        self.parts: dict[tuple[Shape, int, Region | None], list[_Part]] = {}
        """By an array's shape, the id of its sharding, and a region."""


def _parts(array: jax.Array, region: Region | None) -> list[_Part]:
    """Return the parts of a region that this process holds, each from the first shard with it."""
    wanted = whole(array.shape) if region is None else region
    indices = array.sharding.addressable_devices_indices_map(array.shape).values()
    parts: dict[Region, _Part] = {}
    for shard, index in enumerate(indices):
        held = from_slices(index or (), array.shape)
        common = overlap(wanted, held)
        if common is not None and common not in parts:
            inner = relative(common, held)
            parts[common] = _Part(shard, inner, slices(common, held), slices(common, wanted))
    return list(parts.values())


# --- What the state holds, and whether it can be stored ---


class _Survey:
    """Looks at each array of a state, and refuses those that cannot be stored.

    Attributes:
        arrays: The data of each array. A PRNG key's is its integers, and a `jax.Ref`'s its value.
        specs: The spec of each.
        shardings: The sharding of each, or None for a NumPy array.
        on_host: Whether each is one buffer in the host's memory.
        lazy: The numbers of the lazy ones, which otherwise count as NumPy arrays.
    """

    def __init__(self, root: Child, arrays: list[Any], shared: int) -> None:
        self.arrays = arrays
        self.specs: list[ArraySpec] = []
        self.shardings: list[Sharding | None] = []
        self.on_host: list[bool] = []
        self.lazy: list[int] = []
        self._root = root
        self._shared = shared
        self._meshes: dict[Any, MeshLayout] = {}
        self._has_parts_elsewhere = False
        try:
            self._look_at_arrays()
        except UnsupportedError as error:
            # The array at fault is the first that has no spec yet.
            raise _refusal(root, len(self.specs), f"cannot be stored: {error}.") from None

    def _look_at_arrays(self) -> None:
        # A state has thousands of arrays and few kinds of them, so each kind is described once.
        kinds: dict[Any, tuple[ArraySpec, Sharding | None, bool]] = {}
        jax_types: set[type] = set()
        for number, array in enumerate(self.arrays):
            if type(array) not in jax_types:
                if isinstance(array, Unread):
                    self._add_lazy(number, array)
                    continue
                if isinstance(array, jax.Ref):
                    array = self.arrays[number] = array[...]
                if not isinstance(array, np.ndarray | np.generic):
                    _refuse_without_values(array)
                    jax_types.add(type(array))
            if type(array) in jax_types:
                if array.is_deleted():
                    raise UnsupportedError(
                        "it has been deleted, or donated to a jitted call. Save that call's result"
                    )
                weak = getattr(array, "weak_type", False)
                key: Any = array.shape, array.dtype, array.sharding, array.committed, weak
            else:
                key = array.shape, array.dtype, type(array)
            kind = kinds.get(key)
            if kind is None:
                kind = kinds[key] = self._describe(array)
            spec, sharding, on_host = kind
            if spec.prng is not None:
                self.arrays[number] = transfers.key_data(array)
            if number >= self._shared and sharding and not sharding.is_fully_addressable:
                raise UnsupportedError("it spans several processes. Move it out of the PerProcess")
            self.specs.append(spec)
            self.shardings.append(sharding)
            self.on_host.append(on_host)

    def _add_lazy(self, number: int, array: Unread) -> None:
        from jaxckpt.sources.expressions.lazy_array import expression_of  # Few states need it.

        spec = expression_of(array).spec
        encode_dtype(spec.dtype)  # This raises for a dtype that cannot be stored.
        self.lazy.append(number)
        self.specs.append(spec)
        self.shardings.append(None)
        self.on_host.append(True)

    def _describe(self, array: Any) -> tuple[ArraySpec, Sharding | None, bool]:
        """Return an array's spec and sharding, and whether it is one buffer on the host."""
        if isinstance(array, np.ndarray | np.generic):
            return _numpy_spec(array), None, True
        sharding = array.sharding
        if not is_whole_here(sharding):
            self._has_parts_elsewhere = True
        is_global = not sharding.is_fully_addressable
        layout = layout_of(sharding, self._meshes, is_global) if array.committed else None
        if isinstance(array.dtype, np.dtype):
            encode_dtype(array.dtype)  # This raises for a dtype that cannot be stored.
            spec = ArraySpec(array.shape, array.dtype, "jax", array.weak_type, layout=layout)
        else:
            data = transfers.key_data(array)
            prng = jax.random.key_impl(array)
            if not isinstance(prng, str) or data.ndim != array.ndim + 1:
                raise UnsupportedError("its PRNG is not one of JAX's own. Save its key_data")
            spec = ArraySpec(data.shape, data.dtype, "jax", prng=prng, layout=layout)
        is_one_buffer = len(sharding.device_set) == 1 and not is_global
        return spec, sharding, is_one_buffer and transfers.in_host_memory(sharding)

    def refuse_if_others_are_needed(self, wants_all_processes: bool) -> None:
        """Refuse a state that needs the job's other processes, if they cannot be reached."""
        if self._has_parts_elsewhere and lacks_coordination():
            number = [is_whole_here(sharding) for sharding in self.shardings].index(False)
            raise _refusal(self._root, number, f"has shards on other processes: {_UNCOORDINATED}")
        if wants_all_processes and lacks_coordination():
            raise UnsupportedError(f"A PerProcess cannot be stored: {_UNCOORDINATED}")

    def find_held_alone(self, meeting: Meeting) -> frozenset[int]:
        """Return the global arrays that lie wholly on this process, and correct their layouts.

        Here such an array looks like a local one. The other processes can tell, since they hold
        none of it. So each process posts the paths of those, and reads the post of the next one.
        """
        committed = {
            number: sharding
            for number, sharding in enumerate(self.shardings[: self._shared])
            if sharding is not None and self.arrays[number].committed
        }
        all_here = []
        on_one_other = []
        for number, sharding in committed.items():
            if sharding.is_fully_addressable:
                all_here.append(number)
            elif not sharding.addressable_devices and len(processes_of(sharding)) == 1:
                on_one_other.append(number)
        paths = Outline(self._root, self.specs).array_paths() if all_here or on_one_other else {}
        meeting.post("absent", [repr(paths[number]) for number in on_one_other])
        if not all_here:
            return frozenset()
        absent_there = set(meeting.read_post("absent", (meeting.index + 1) % meeting.count))
        held_alone = frozenset(number for number in all_here if repr(paths[number]) in absent_there)
        for number in held_alone:
            layout = layout_of(committed[number], self._meshes, True)
            self.specs[number] = dataclasses.replace(self.specs[number], layout=layout)
        return held_alone


def _refusal(root: Child, number: int, problem: str) -> UnsupportedError:
    """Return the error for one array of a tree."""
    path = next(path for path, leaf in leaves(root) if type(leaf) is int and leaf == number)
    return UnsupportedError(f"{printable(label(path))} {problem}", leaves=(format_path(path),))


def _refuse_without_values(array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise UnsupportedError("it is being traced. Save outside jit, grad and vmap")
    if isinstance(array, jax.ShapeDtypeStruct):
        raise UnsupportedError("it is a ShapeDtypeStruct, which has no values")


def _numpy_spec(array: np.ndarray | np.generic) -> ArraySpec:
    cls = type(array)
    from_jax = cls.__module__.startswith("jax.")
    if isinstance(array, np.ndarray) and cls not in (np.ndarray, np.memmap) and not from_jax:
        raise UnsupportedError(
            f"a {cls.__name__} is more than its values. Teach jaxckpt its type with "
            "jaxckpt.register. To lose the rest, such as a mask, store np.asarray of it"
        )
    if array.dtype.hasobject:
        raise UnsupportedError("it is an array of Python objects. Store its .tolist() instead")
    encode_dtype(array.dtype)  # This raises for a dtype that cannot be stored.
    if isinstance(array, np.ndarray):
        return ArraySpec(array.shape, array.dtype, "numpy")
    return ArraySpec(array.shape, array.dtype, "scalar")


# --- Copying the state ---


class SnapshotMemory:
    """Buffers that one snapshot after another may use.

    The first write to new memory takes several times as long as a copy into memory in use.
    """

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []

    def take(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """Return a buffer of each size, and free the rest. The last snapshot must be out of use."""
        idle = defaultdict(list)
        for buffer in reversed(self._buffers):
            idle[len(buffer)].append(buffer)
        self._buffers = [idle[size].pop() if idle[size] else aligned(size) for size in sizes]
        return self._buffers

    def free(self) -> None:
        """Let go of the buffers. A snapshot that still uses some keeps them."""
        self._buffers = []


class JoinedMemory(SnapshotMemory):
    """Buffers that lie one after another, so that a run of them can be sent without a copy."""

    def __init__(self) -> None:
        self.whole = aligned(0)

    def take(self, sizes: Sequence[int]) -> list[np.ndarray]:
        ends = np.cumsum([padded(size, PAGE) for size in sizes], dtype=np.int64).tolist()
        if ends and len(self.whole) != ends[-1]:
            self.free()  # The old memory goes before the new comes.
            self.whole = aligned(ends[-1])
        starts = [0, *ends]
        return [
            self.whole[start : start + size] for start, size in zip(starts, sizes, strict=False)
        ]

    def free(self) -> None:
        self.whole = aligned(0)


class Snapshot(Source):
    """A copy of some regions of a live state. Any part of an array that it has whole can be read.

    Views of CPU buffers would be cheaper to take, but then the next donating step pays for the
    copy, on one thread, and a NumPy buffer could still change.

    Args:
        live: The state.
        requests: The regions to copy.
        memory: Buffers for the copy, which an earlier snapshot may have used.
        first: More regions to copy, which get the first buffers to themselves.
    """

    def __init__(
        self,
        live: LiveSource,
        requests: Sequence[Request],
        memory: SnapshotMemory | None = None,
        first: Sequence[Request] = (),
    ) -> None:
        requests = [*first, *requests]
        specs = live.outline.arrays
        self.outline = Outline(fold(live.outline.root, lambda leaf: leaf, without_objects), specs)
        # Encoding also copies the objects of registered types, which the user may go on to change.
        metadata = decode_value(encode_value(live.facts.metadata))
        self.facts = Facts(metadata=metadata, keeps_key_types=True)

        # What comes from an accelerator is a copy already.
        downloaded = [request for request in requests if live.is_on_accelerator(request[0])]
        self._held = dict(zip(downloaded, live.borrow(downloaded, Downloads()), strict=True))

        rooms = {
            (array, region): _room(size_of(specs[array], region))
            for array, region in requests
            if (array, region) not in self._held
        }
        in_order = list(rooms)
        ahead = sum(request in rooms for request in first)
        groups = [
            group
            for part in (in_order[:ahead], in_order[ahead:])
            for group in batches(part, rooms.__getitem__, _BATCH)
        ]
        sizes = [sum(rooms[request] for request in group) for group in groups]
        buffers = (memory or SnapshotMemory()).take(sizes)
        jobs = list(zip(groups, buffers, strict=True))
        run_all(functools.partial(self._copy, live, rooms), jobs, min(_WORKERS, cores()))
        for held in self._held.values():
            held.setflags(write=False)

    def _copy(
        self, live: LiveSource, rooms: dict[Request, int], job: tuple[list[Request], np.ndarray]
    ) -> None:
        """Copy a group of regions into one buffer. `rooms` says how much of it each takes."""
        group, buffer = job
        # The large ones come first, so that each of them starts on a page boundary.
        group.sort(key=lambda request: rooms[request] < PAGE_ALIGNED_FROM)
        offset = 0
        for request, values in zip(group, live.borrow(group), strict=True):
            held = np.ndarray(values.shape, values.dtype, buffer, offset)
            held[...] = values
            self._held[request] = held
            offset += rooms[request]

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        held = self._held
        return [
            held[array, region]
            if region is None or (array, region) in held
            else held[array, None][slices(region)]
            for array, region in requests
        ]

    def close(self) -> None:
        self._held.clear()


def _room(nbytes: int) -> int:
    """Return how much of a buffer an array takes, with the padding that aligns the next one."""
    is_large = padded(nbytes, _ALIGNMENT) >= PAGE_ALIGNED_FROM
    return padded(nbytes, PAGE if is_large else _ALIGNMENT)
