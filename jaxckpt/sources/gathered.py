"""Many hosts and one file: process 0 writes it, and the others send their shards and wait."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxckpt.devices.transfers import is_whole_here, moving_bytes
from jaxckpt.hosts.all_gather import all_gather
from jaxckpt.runtime import context
from jaxckpt.runtime.context import Meeting
from jaxckpt.sources.base import Facts, Request, Source, SourceView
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
    while (asked := meeting.on_first(lambda: None)) is not None:
        gathered.take_part(asked)
    yield None


class _Gathered(SourceView):
    """The state as process 0 sees it when the others help. Only what it reads travels."""

    def __init__(self, live: Source, meeting: Meeting) -> None:
        super().__init__(live, facts=Facts(metadata=live.facts.metadata))
        self._meeting = meeting
        self._turn = threading.Lock()
        # Arrays are asked for by path, since the hosts may list them in different orders.
        self._numbers: dict[str, Any] = {repr(p): leaf for p, leaf in leaves(live.outline.root)}
        self._paths = live.outline.array_paths()
        self._senders = functools.cache(_senders)

    def foreign(self) -> Foreign:
        return Foreign()  # What many hosts write through a mapping has its keys matched as text.

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        is_here = [is_whole_here(self._source.shardings[array]) for array, _ in requests]
        pairs = list(zip(requests, is_here, strict=True))
        own = iter(self._source.read([request for request, here in pairs if here]))
        asked = [[repr(self._paths[array]), region] for (array, region), here in pairs if not here]
        with self._turn:
            sent = iter(self.take_part(self._meeting.on_first(lambda: asked)) if asked else ())
        return [next(own if here else sent) for here in is_here]

    def take_part(self, asked: Sequence[Any]) -> list[np.ndarray]:
        """Bring some regions to process 0, and return them there. Every process must call this."""
        specs, index = self.outline.arrays, self._meeting.index
        wanted = [(n := self._numbers[p], _region(r, specs[n].shape)) for p, r in asked]
        parts: dict[int, list[tuple[int, int, Region]]] = {0: []}
        for position, (array, region) in enumerate(wanted):
            for shard, sender in self._senders(self._source.shardings[array], specs[array]).items():
                if (part := overlap(region, shard)) is not None:
                    parts.setdefault(sender, []).append((position, array, part))
        own = self._source.read([(array, part) for _, array, part in parts.get(index, ())])
        # A collective has no time limit, so nobody enters it before all are known to be coming.
        self._meeting.barrier()
        if index not in parts:
            return []
        values = {
            sender: [np.empty(extent(part), specs[array].dtype) for _, array, part in parts[sender]]
            for sender in sorted(parts)
        }
        values[index] = [np.asarray(one, order="C") for one in own]
        if len(values) > 1:
            buffers = [list(map(as_bytes, values[sender])) if sender else [] for sender in values]
            with moving_bytes(), self._meeting.keeping_alive():
                all_gather(list(values), buffers)
        if index != 0:
            return []
        results = [np.empty(extent(region), specs[array].dtype) for array, region in wanted]
        for sender, held in values.items():
            for (position, _, part), one in zip(parts[sender], held, strict=True):
                results[position][slices(part, wanted[position][1])] = one
        return results


def _region(sent: Any, shape: Shape) -> Region:
    return whole(shape) if sent is None else tuple((start, stop) for start, stop in sent)


def _senders(sharding: Any, spec: ArraySpec) -> dict[Region, int]:
    """Return each shard of an array, with the first process that holds it."""
    found: dict[Region, int] = {}
    for device, index in sharding.devices_indices_map(spec.leaf_shape).items():
        shard = from_slices(index, spec.shape)
        found[shard] = min(device.process_index, found.get(shard, device.process_index))
    return dict(sorted(found.items()))
