"""Many hosts and one file: process 0 writes it, and the others send their shards and wait."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.devices.transfers import is_whole_here, moving_bytes
from jaxckpt.hosts.all_gather import all_gather
from jaxckpt.runtime import context
from jaxckpt.runtime.context import Meeting
from jaxckpt.sources.base import Request, Source, SourceView
from jaxckpt.stores.buffers import as_bytes
from jaxckpt.tree.foreign import Foreign
from jaxckpt.tree.outline import (
    ArraySpec,
    Region,
    Shape,
    extent,
    from_slices,
    leaves,
    overlap,
    slices,
    whole,
)


@contextlib.contextmanager
def on_first_process(source: Source) -> Iterator[Source | None]:
    """Give process 0 a source that holds every shard, to work on alone until the block ends.

    The other processes send it the shards that it reads. They get None once it is done.
    """
    meeting = context.meeting()
    if meeting.count == 1:
        yield source
        return
    gathered = _Gathered(source, meeting)
    if meeting.index == 0:
        with context.alone():
            yield gathered
        meeting.barrier()  # To the others, a round that asks for nothing is the end.
        return
    # In each round, process 0 says which regions it is reading.
    while (asked := meeting.on_first(lambda: None)) is not None:
        gathered.take_part(asked)
    yield None


class _Part(NamedTuple):
    """What one shard holds of a wanted region, whose place among those is `position`."""

    position: int
    array: int
    region: Region


class _Gathered(SourceView):
    """The state as process 0 sees it when the others help. Only what it reads travels."""

    def __init__(self, live: Source, meeting: Meeting) -> None:
        super().__init__(live, facts=live.facts.only("metadata", "lazily_read"))
        self._meeting = meeting
        self._turn = threading.Lock()
        """Several threads may read, and their rounds must not mix."""
        # Arrays are asked for by path, since the hosts may list them in different orders.
        self._numbers: dict[str, Any] = {
            repr(path): leaf for path, leaf in leaves(live.outline.root)
        }
        self._paths = live.outline.array_paths()
        self._senders = functools.cache(_senders)

    def foreign(self) -> Foreign:
        return Foreign()  # What many hosts write through a mapping has its keys matched as text.

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        is_here = [is_whole_here(self._source.shardings[array]) for array, _ in requests]
        local = []
        asked = []
        for (array, region), here in zip(requests, is_here, strict=True):
            if here:
                local.append((array, region))
            else:
                asked.append([repr(self._paths[array]), region])
        local_values = iter(self._source.read(local))
        received = []
        if asked:
            with self._turn:
                received = self.take_part(self._meeting.on_first(lambda: asked))
        received_values = iter(received)
        return [next(local_values if here else received_values) for here in is_here]

    def take_part(self, asked: Sequence[Any]) -> list[np.ndarray]:
        """Bring some regions to process 0, and return them there. Every process must call this.

        `asked` has the path and the region of each, as the meeting has passed them on.
        """
        specs = self.outline.arrays
        wanted = []
        for path, region in asked:
            array = self._numbers[path]
            wanted.append((array, _region(region, specs[array].shape)))
        parts = self._parts_by_sender(wanted)
        values = self._exchange(parts)
        if self._meeting.index != 0:
            return []
        results = [np.empty(extent(region), specs[array].dtype) for array, region in wanted]
        for sender, sent in values.items():
            for part, part_values in zip(parts[sender], sent, strict=True):
                _, region = wanted[part.position]
                results[part.position][slices(part.region, region)] = part_values
        return results

    def _parts_by_sender(self, wanted: list[tuple[int, Region]]) -> dict[int, list[_Part]]:
        """Return what each process has to send. Process 0 is always listed, since it receives."""
        specs = self.outline.arrays
        parts: dict[int, list[_Part]] = {0: []}
        for position, (array, region) in enumerate(wanted):
            for shard, sender in self._senders(self._source.shardings[array], specs[array]).items():
                common = overlap(region, shard)
                if common is not None:
                    parts.setdefault(sender, []).append(_Part(position, array, common))
        return parts

    def _exchange(self, parts: dict[int, list[_Part]]) -> dict[int, list[np.ndarray]]:
        """Read this process's parts, and on process 0 return the values of everyone's."""
        specs = self.outline.arrays
        index = self._meeting.index
        local = self._source.read([(part.array, part.region) for part in parts.get(index, ())])
        # A collective has no time limit, so nobody enters it before all are known to be coming.
        self._meeting.barrier()
        if index not in parts:
            return {}
        values = {
            sender: [
                np.empty(extent(part.region), specs[part.array].dtype) for part in parts[sender]
            ]
            for sender in sorted(parts)
        }
        values[index] = [np.asarray(part_values, order="C") for part_values in local]
        if len(values) > 1:
            # Process 0 sends nothing, since no other process needs its parts.
            buffers = [
                [] if sender == 0 else list(map(as_bytes, values[sender])) for sender in values
            ]
            with moving_bytes(), self._meeting.keeping_alive():
                all_gather(list(values), buffers)
        return values


def _region(sent: Any, shape: Shape) -> Region:
    """Return a region that has passed through a meeting, which turns tuples into lists."""
    return whole(shape) if sent is None else tuple((start, stop) for start, stop in sent)


def _senders(sharding: Any, spec: ArraySpec) -> dict[Region, int]:
    """Return each shard of an array, with the first process that holds it."""
    senders: dict[Region, int] = {}
    for device, index in sharding.devices_indices_map(spec.leaf_shape).items():
        shard = from_slices(index, spec.shape)
        senders[shard] = min(device.process_index, senders.get(shard, device.process_index))
    return dict(sorted(senders.items()))
