"""A pytree in memory as a source, so that saving is converting from it."""

import dataclasses
import math
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt import context
from jaxckpt.context import Meeting
from jaxckpt.devices import transfers
from jaxckpt.devices.downloads import Download, Downloads
from jaxckpt.devices.layouts import is_whole_here, layout_of, processes_of, special_memory
from jaxckpt.errors import UnsupportedError
from jaxckpt.hosts.meeting import lacks_coordination
from jaxckpt.sources.base import Request, Source
from jaxckpt.text import printable
from jaxckpt.tree.configs import as_metadata
from jaxckpt.tree.describe import describe
from jaxckpt.tree.dtypes import encode_dtype
from jaxckpt.tree.outline import ArraySpec, MeshLayout, Outline
from jaxckpt.tree.paths import format_path, label
from jaxckpt.tree.regions import (
    Region,
    Shape,
    extent,
    from_slices,
    overlap,
    relative,
    slices,
    whole,
)

_UNCOORDINATED = (
    "this job has several processes, which cannot meet. Call jax.distributed.initialize() at the "
    "start of each."
)


class _Part(NamedTuple):
    """What one of this process's shards holds of a region: a region of it, and two indices."""

    shard: int
    inner: Region
    in_shard: tuple[Any, ...]
    in_region: tuple[Any, ...]


def state_to_save(state: Any, metadata: Any, collective: bool = True) -> "LiveSource":
    """Return the user's state as a source, for a save by the processes of the present call."""
    meeting = context.meeting()
    live = LiveSource(state, metadata, sort_keys=meeting.count > 1)
    live.join(meeting, collective)
    return live


class LiveSource(Source):
    """The user's state. It copies no JAX array, since the view of one is read-only.

    Attributes:
        arrays: The data of each array. A PRNG key's is its integers.
    """

    keeps_key_types = True

    def __init__(self, state: Any, metadata: Any = None, *, sort_keys: bool = False) -> None:
        found = describe(state, sort_keys=sort_keys)
        self.metadata = {} if metadata is None else as_metadata(metadata)
        self.arrays, self.shared = found.arrays, found.shared
        self.shardings = []
        self._on_host: list[bool] = []
        self._parts: dict[tuple[Shape, int, Region | None], list[_Part]] = {}
        self._meshes: dict[Any, MeshLayout] = {}
        self._turn, self._downloads = threading.Lock(), Downloads(transfers.HOST_BUDGET)
        self._has_per_process, self._has_parts_elsewhere = found.has_per_process, False
        self._held_alone: set[int] = set()
        self._specs = specs = list[ArraySpec]()
        self.outline = Outline(found.root, specs)
        try:
            self._look_at_arrays(specs)
        except UnsupportedError as error:
            raise self._refusal(len(specs), f"cannot be stored: {error}.") from None
        self.changeable = {n for n, sharding in enumerate(self.shardings) if sharding is None}

    def _refusal(self, number: int, problem: str) -> UnsupportedError:
        path = self.outline.array_paths()[number]
        return UnsupportedError(f"{printable(label(path))} {problem}", leaves=(format_path(path),))

    def join(self, meeting: Meeting, collective: bool) -> None:
        """Settle which arrays belong to the whole job, before a save in a meeting."""
        if meeting.count > 1:
            self._find_held_alone(meeting)
        elif self._has_parts_elsewhere and lacks_coordination():
            number = next(n for n, one in enumerate(self.shardings) if not is_whole_here(one))
            raise self._refusal(number, f"has shards on other processes: {_UNCOORDINATED}")
        elif collective and self._has_per_process and lacks_coordination():
            raise UnsupportedError(f"A PerProcess cannot be stored: {_UNCOORDINATED}")

    def _find_held_alone(self, meeting: Meeting) -> None:
        """To its only holder, a global array looks like a local one. The others can tell."""
        committed = {
            number: sharding
            for number, sharding in enumerate(self.shardings[: self.shared])
            if sharding is not None and self.arrays[number].committed
        }
        local = [n for n, sharding in committed.items() if sharding.is_fully_addressable]
        absent = [n for n, sharding in committed.items() if not sharding.addressable_devices]
        paths = self.outline.array_paths() if local or absent else {}
        alone = [n for n in absent if len(processes_of(committed[n])) == 1]
        meeting.post("absent", [repr(paths[number]) for number in alone])
        if local:
            theirs = set(meeting.read_post("absent", (meeting.index + 1) % meeting.count))
            self._held_alone = {number for number in local if repr(paths[number]) in theirs}
        for number in self._held_alone:
            layout = layout_of(committed[number], self._meshes, True)
            self._specs[number] = dataclasses.replace(self._specs[number], layout=layout)

    def on_devices(self, array: int) -> jax.Array | None:
        return None if self.shardings[array] is None else self.arrays[array]

    def is_global(self, array: int) -> bool:
        sharding = self.shardings[array]
        return array in self._held_alone or not (sharding is None or sharding.is_fully_addressable)

    def _look_at_arrays(self, specs: list[ArraySpec]) -> None:
        known: dict[Any, tuple[ArraySpec, Sharding | None, bool]] = {}
        jax_types: set[type] = set()
        for number, array in enumerate(self.arrays):
            if type(array) not in jax_types and isinstance(array, jax.Ref):
                array = self.arrays[number] = array[...]
            if type(array) in jax_types or self._is_jax(array, jax_types):
                if array.is_deleted():
                    raise UnsupportedError(
                        "it has been deleted, or donated to a jitted call. Save that call's result"
                    )
                weak = getattr(array, "weak_type", False)
                key: Any = array.shape, array.dtype, array.sharding, array.committed, weak
            else:
                key = array.shape, array.dtype, type(array)
            spec, sharding, on_host = known.get(key) or known.setdefault(key, self._describe(array))
            if spec.prng is not None:
                self.arrays[number] = transfers.key_data(array)
            if number >= self.shared and sharding and not sharding.is_fully_addressable:
                raise UnsupportedError("it spans several processes. Move it out of the PerProcess")
            specs.append(spec)
            self.shardings.append(sharding)
            self._on_host.append(on_host)

    @staticmethod
    def _is_jax(array: Any, jax_types: set[type]) -> bool:
        if isinstance(array, np.ndarray | np.generic):
            return False
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedError("it is being traced. Save outside jit, grad and vmap")
        if isinstance(array, jax.ShapeDtypeStruct):
            raise UnsupportedError("it is a ShapeDtypeStruct, which has no values")
        jax_types.add(type(array))
        return True

    def _describe(self, array: Any) -> tuple[ArraySpec, Sharding | None, bool]:
        if isinstance(array, np.ndarray | np.generic):
            return _numpy_spec(array), None, True
        sharding = array.sharding
        self._has_parts_elsewhere |= not is_whole_here(sharding)
        is_global = not sharding.is_fully_addressable
        layout = layout_of(sharding, self._meshes, is_global) if array.committed else None
        if isinstance(array.dtype, np.dtype):
            encode_dtype(array.dtype)
            spec = ArraySpec(array.shape, array.dtype, "jax", array.weak_type, layout=layout)
        else:
            data, prng = transfers.key_data(array), jax.random.key_impl(array)
            if not isinstance(prng, str) or data.ndim != array.ndim + 1:
                raise UnsupportedError("its PRNG is not one of JAX's own. Save its key_data")
            spec = ArraySpec(data.shape, data.dtype, "jax", prng=prng, layout=layout)
        one_buffer = len(sharding.device_set) == 1 and sharding.is_fully_addressable
        return spec, sharding, one_buffer and transfers.in_host_memory(sharding)

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        return [
            np.array(values, order="C") if number in self.changeable else values
            for (number, _), values in zip(requests, self.borrow(requests), strict=True)
        ]

    def is_on_accelerator(self, array: int) -> bool:
        """Tell whether to read an array is to copy it, so that nobody else holds the result."""
        if self._on_host[array] or (sharding := self.shardings[array]) is None:
            return False
        return not (transfers.in_host_memory(sharding) or special_memory(sharding))

    def borrow(
        self, requests: Sequence[Request], downloads: Downloads | None = None
    ) -> list[np.ndarray]:
        arrays, on_host, downloads = self.arrays, self._on_host, downloads or self._downloads
        with transfers.moving_bytes():
            # JAX lets go of the GIL for each array, so threads that took no turns would mostly pass
            # it around. Every copy from a device is started before the first is waited for.
            with self._turn:
                found = [
                    np.asarray(arrays[n]) if on_host[n] else self._start(n, region, downloads)
                    for n, region in requests
                ]
            for position, (number, region) in enumerate(requests):
                if not on_host[number]:
                    found[position] = self._finish(number, region, found[position])
                elif region is not None:
                    found[position] = found[position][slices(region)]
        return found

    def expect(self, requests: Sequence[Request]) -> None:
        planned: Counter[Hashable] = Counter()
        has_downloads = any(map(self.is_on_accelerator, range(len(self.arrays))))
        for number, region in requests if has_downloads else ():
            if region is not None and not self._on_host[number]:
                for part in self._parts_of(number, region):
                    planned[number, part.shard] += math.prod(extent(part.inner))
        self._downloads = Downloads(transfers.HOST_BUDGET, planned)

    def _parts_of(self, number: int, region: Region | None) -> list[_Part]:
        key = self.arrays[number].shape, id(self.shardings[number]), region
        if key not in self._parts:
            self._parts[key] = _parts(self.arrays[number], region)
        return self._parts[key]

    def _start(self, number: int, region: Region | None, downloads: Downloads) -> Any:
        """Return each part of a region with what will hold it, and its index there."""
        array, parts = self.arrays[number], self._parts_of(number, region)
        if transfers.in_host_memory(self.shardings[number]):
            return [(p, np.asarray(array.addressable_data(p.shard)), p.in_shard) for p in parts]
        found = []
        for part in parts:
            name, shard = (number, part.shard), array.addressable_data(part.shard)
            download, inner = downloads.start(name, shard, part.inner, len(parts))
            found.append((part, download, slices(inner)))
        return found

    def _finish(self, number: int, region: Region | None, started: Any) -> np.ndarray:
        values = [(one.wait() if type(one) is Download else one)[at] for _, one, at in started]
        spec = self.outline.arrays[number]
        shape = spec.shape if region is None else extent(region)
        if values and values[0].shape == shape:
            return values[0]
        result = np.empty(shape, spec.dtype)
        if sum(part.size for part in values) != result.size:
            cure = "Save it from all of them, in jaxckpt's own format."
            raise self._refusal(
                number, f"has shards on other processes, so this one cannot read it alone. {cure}"
            )
        for (part, _, _), data in zip(started, values, strict=True):
            result[part.in_region] = data
        return result


def _parts(array: jax.Array, region: Region | None) -> list[_Part]:
    """Return the parts of a region that this process holds, each from the first shard with it."""
    wanted, found = whole(array.shape) if region is None else region, dict[Region, _Part]()
    for shard, index in enumerate(
        array.sharding.addressable_devices_indices_map(array.shape).values()
    ):
        held = from_slices(index or (), array.shape)
        if (part := overlap(wanted, held)) is not None and part not in found:
            found[part] = _Part(
                shard, relative(part, held), slices(part, held), slices(part, wanted)
            )
    return list(found.values())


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
    encode_dtype(array.dtype)
    return ArraySpec(
        array.shape, array.dtype, "numpy" if isinstance(array, np.ndarray) else "scalar"
    )
