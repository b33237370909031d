"""`local_copies=2`: put every piece on a second host.

A piece that two hosts hold anyway is simply written by both. Each process sends the rest of its
pieces to a partner, through the devices. That is a collective, so it runs on the caller's thread,
and the partner writes them in the background.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.hosts.exchange import Received, RoundBuffer, Turn, exchange, plan_turns
from jaxckpt.localtier.folder import Site
from jaxckpt.native.parts import Description
from jaxckpt.native.plan import SavePlan
from jaxckpt.runtime import context
from jaxckpt.sources.base import Facts, Request, Source
from jaxckpt.sources.fingerprints import require_same
from jaxckpt.stores.buffers import address, as_bytes
from jaxckpt.tree.encoding import pack, unpack
from jaxckpt.tree.outline import Node, Outline, extent


def hosts_of(sites: Sequence[Site]) -> np.ndarray:
    """Return a number for each process, which is equal for those that would be lost together.

    Those are the processes of one machine. If the job has only one, it is those of one folder.
    """
    machines = [site.machine for site in sites]
    names = machines if len(set(machines)) > 1 else [site.folder for site in sites]
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def partners(hosts: np.ndarray) -> list[int]:
    """Return to whom each process sends, which is on another host. There must be several hosts."""
    order = np.argsort(hosts, kind="stable")
    # With this shift, each gets from just one, unless one host has most of the processes.
    shift = max(Counter(hosts.tolist()).values())
    chosen = np.empty(len(hosts), np.int64)
    chosen[order] = np.roll(order, -shift)
    for turn, process in enumerate(np.flatnonzero(hosts[chosen] == hosts)):
        elsewhere = np.flatnonzero(hosts != hosts[process])
        chosen[process] = elsewhere[turn % len(elsewhere)]
    return chosen.tolist()


class Copy(NamedTuple):
    """What one process has received of another's state. Its bytes are parsed in the background.

    Attributes:
        listing: Where the bytes start and stop that describe the pieces, which come before them.
    """

    owner: int
    listing: tuple[int, int]
    received: Received

    def open(self) -> tuple[Description, np.ndarray, Source]:
        """Return the owner's description, the numbers of the pieces, and a source of those."""
        encoded, columns = unpack(self.received.between(*self.listing).tobytes())
        description = Description.decode(encoded)
        pieces, starts = np.frombuffer(columns, "<i8").reshape(2, -1)
        return description, pieces, _ReceivedPieces(self.received, description, pieces, starts)


class _ReceivedPieces(Source):
    """The pieces in a `Copy`. Each request must be for one whole piece."""

    def __init__(
        self, received: Received, description: Description, pieces: np.ndarray, starts: np.ndarray
    ) -> None:
        table = description.table
        self.outline = Outline(Node("list", (), []), table.array_specs())
        self.facts = Facts()
        self._received = received
        self._starts = dict(zip(table.requests(pieces), starts.tolist(), strict=True))

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        arrays = []
        for array, region in requests:
            spec = self.outline.arrays[array]
            shape = spec.shape if region is None else extent(region)
            start = self._starts[array, region]
            data = self._received.between(start, start + math.prod(shape) * spec.dtype.itemsize)
            values = np.ndarray(shape, spec.dtype, data)
            values.setflags(write=False)
            arrays.append(values)
        return arrays


def swap_copies(
    plan: SavePlan,
    pieces: np.ndarray,
    snapshot: Source,
    memory: np.ndarray,
    partner: int,
    buffer: RoundBuffer,
) -> list[Copy]:
    """Send some pieces to a partner, and return what has come from others. All must call this.

    Args:
        memory: The bytes in which the snapshot has put those pieces side by side, if it has.
    """
    meeting = context.meeting()
    require_same(plan.fingerprints)
    stream, starts = _as_stream(snapshot.read(plan.table.requests(pieces)), memory)
    columns = np.array([pieces, starts], "<i8").tobytes()
    listing = np.frombuffer(pack([Description.of(plan).encode(), columns]), np.uint8)
    nbytes = sum(map(len, stream))
    stream.append(listing)
    message = [partner, nbytes, nbytes + len(listing)]
    # This round also shows that all are coming, which a collective cannot wait for.
    turns, messages = meeting.decide(message, _plan_swap)
    senders = [sender for sender, (to, _, _) in enumerate(messages) if to == meeting.index]
    incoming = {sender: messages[sender][2] for sender in senders}
    received = exchange([Turn(*turn) for turn in turns], {partner: stream}, incoming, buffer)
    return [Copy(sender, tuple(messages[sender][1:]), received[sender]) for sender in senders]


def _as_stream(arrays: list[np.ndarray], memory: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return flat bytes that hold some arrays once they are joined, and where each starts."""
    parts = [as_bytes(np.ascontiguousarray(values)) for values in arrays]
    sizes = np.array([len(part) for part in parts], np.int64)
    starts = np.array([address(part) for part in parts], np.int64) - address(memory)
    if parts and (starts >= 0).all() and (starts + sizes <= len(memory)).all():
        return [memory[: (starts + sizes).max()]], starts
    # What has come from an accelerator lies in memory of its own.
    return parts, np.cumsum(sizes) - sizes


def _plan_swap(messages: list[list[int]]) -> list[Any]:
    routes = [(sender, to, nbytes) for sender, (to, _, nbytes) in enumerate(messages)]
    return [plan_turns(len(messages), routes), messages]
