"""A recovery from local steps on many hosts, planned on shapes alone. `simulation.py` runs it.

Process 0's work is timed in full, with the packing of its messages, and so is one host's. To do
that for every host would take many minutes. So the asks of the others are worked out with NumPy,
and that shortcut must give the timed host the very messages that the product gave it.
"""

import contextlib
import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.transfers import HOST_BUDGET
from jaxckpt.hosts.exchange import NOBODY, Turn
from jaxckpt.localtier import copies, peers, recovery
from jaxckpt.localtier.folder import Site, StepFacts, StepName
from jaxckpt.localtier.recovery import Asks, Holders, PartReport, StepReport
from jaxckpt.native import plan
from jaxckpt.native.manifest import CHECKSUM, Table, ranges
from jaxckpt.sources.base import Request, batches
from jaxckpt.text import size
from jaxckpt.tree.encoding import pack, unpack
from jaxckpt.tree.outline import ArraySpec, Region, extent

DEVICES_PER_HOST = 4


class Model(NamedTuple):
    """A dense transformer: bfloat16 weights, their float32 master copy, and two Adam moments."""

    width: int
    hidden: int
    keys: int
    vocabulary: int
    layers: int

    def specs(self) -> list[ArraySpec]:
        """Return its arrays. Like ones share a spec, as they do in a real state."""
        width = self.width
        layer = [(width, width), (width, self.keys), (width,)] * 2 + [(width, self.hidden)] * 3
        shapes = layer * self.layers + [(width, self.vocabulary)] * 2 + [(width,)]
        dtypes = [np.dtype(jnp.bfloat16), *[np.dtype("f4")] * 3]
        known = {(s, d): ArraySpec(s, d, "jax") for s in set(shapes) for d in dtypes}
        return [known[shape, dtype] for dtype in dtypes for shape in shapes]


LARGE = Model(8192, 28672, 1024, 128256, 80)
"""70B parameters."""
SMALL = Model(2048, 5632, 256, 32000, 22)
"""1.1B parameters, which each device can hold whole."""


class Layout(NamedTuple):
    """How each matrix lies on the devices of some hosts. Vectors are replicated.

    Attributes:
        replicas: How many hosts hold each shard. With all the hosts, nothing is sharded.
        columns: Over how many devices the columns are sharded. The rows take the others.
    """

    hosts: int
    replicas: int = 1
    columns: int = 1

    def tiling(self) -> plan.Tiling:
        """Return who holds each shard of a matrix."""
        if self.replicas == self.hosts:
            return plan.Tiling(np.arange(self.hosts).reshape(1, 1, -1))
        by_device = np.arange(self.hosts).reshape(self.replicas, -1).T.repeat(DEVICES_PER_HOST, 0)
        return plan.Tiling(by_device.reshape(-1, self.columns, self.replicas))


class Case(NamedTuple):
    """One save, and the job that resumes from it.

    Attributes:
        survivors: For each process of that job, which process had its folder. None has a new one.
    """

    model: Model
    saved: Layout
    copies: int
    resumed: Layout
    survivors: list[int | None]


def cases(hosts: int) -> dict[str, Case]:
    """Return the recoveries of a save from some hosts. In each, they come back in another order."""
    order = np.random.default_rng(0).permutation(hosts).tolist()
    one_lost = [None if host == 3 else host for host in order]
    every_other = [host for host in order if host % 2]
    rows = Layout(hosts)
    grid = Layout(hosts, columns=16)
    replicas = Layout(hosts, replicas=16 if hosts > 16 else 4)
    whole = Layout(hosts, replicas=hosts)
    return {
        "Fully sharded": Case(LARGE, rows, 1, rows, order),
        "Fully sharded, one host lost": Case(LARGE, rows, 2, rows, one_lost),
        "Fully sharded, every other host lost": Case(
            LARGE, rows, 2, Layout(hosts // 2), every_other
        ),
        "Sharded in 2-D, one host lost": Case(LARGE, grid, 2, grid, one_lost),
        f"{replicas.replicas} replicas, one host lost": Case(
            LARGE, replicas, 2, replicas, one_lost
        ),
        "Replicated, one host lost": Case(SMALL, whole, 2, whole, one_lost),
    }


class Outcome(NamedTuple):
    """What a recovery costs.

    Attributes:
        share: The bytes that one host's devices need, on average.
        padded: The bytes that each host puts into collectives, with the padding of the turns.
    """

    nbytes: int
    first_seconds: float
    host_seconds: float
    rounds: int
    most_turns: int
    share: float
    most_sent: int
    most_received: int
    padded: int

    @property
    def meets_targets(self) -> bool:
        """Whether it is planned in under 2 s, and no host moves over twice its share."""
        is_fair = max(self.most_sent, self.most_received) <= 2 * self.share
        return is_fair and self.first_seconds + self.host_seconds < 2

    def figures(self) -> dict[str, str]:
        """Return the cells of its row, by title."""
        return {
            "State": size(self.nbytes),
            "Share": size(self.share),
            "Process 0": f"{self.first_seconds:.2f} s",
            "One host": f"{self.host_seconds:.2f} s",
            "Rounds": f"{self.rounds:,}",
            "Most turns": f"{self.most_turns}",
            "Most sent": f"{self.most_sent / self.share:.3f}",
            "Most received": f"{self.most_received / self.share:.3f}",
            "With padding": f"{self.padded / self.share:.2f}",
        }


class _Clock:
    """Adds up processor time, which other work on the machine disturbs less than wall time."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds += time.process_time() - start


# --- What the folders hold ---


@functools.lru_cache(maxsize=1)
def _saved(model: Model, layout: Layout, wanted: int) -> tuple[Table, list[list[PartReport]]]:
    """Return the table of the step, and the parts that each process has written."""
    specs = model.specs()
    hosts = np.arange(layout.hosts)
    by_rank = {1: plan.Tiling.replicated(hosts.tolist()), 2: layout.tiling()}
    tilings = [by_rank[len(spec.shape)] for spec in specs]
    partners = copies.partners(hosts)
    own_parts = []
    received = defaultdict(list)
    for host in hosts.tolist():
        own = plan.plan(specs, tilings, host)
        total = int(own.table.first_piece[-1])
        pieces = own.pieces
        if wanted == 2:
            seconds = plan.plan_second_copies(specs, tilings, host, hosts)
            pieces = np.concatenate([pieces, seconds.replicas])
            sent = seconds.to_send.astype("<u4").tobytes()
            received[partners[host]].append(PartReport(host, total, 0, 0, sent))
        listed = pieces.astype("<u4").tobytes()
        own_parts.append(PartReport(host, total, 0, len(own.pieces), listed))
    return own.table, [[part, *received[host]] for host, part in enumerate(own_parts)]


def _inventory(parts: Sequence[PartReport], case: Case, process: int) -> bytes:
    """Return what a process tells process 0. A folder holds two steps."""
    facts = StepFacts("gs://bucket/run", 0.0, False, case.saved.hosts, False)
    names = [StepName(100, "0" * 16, 1), StepName(200, "0" * 16, 2)] if parts else []
    reports = [StepReport(name, facts, True, [], parts) for name in names]
    return pack([Site(f"machine {process}", "folder"), reports, None])


def _find_holders(messages: Sequence[bytes]) -> bytes:
    """Do what process 0 does with the inventories, and return its verdict."""
    unpacked = list(map(unpack, messages))
    sites = [Site(*site) for site, _, _ in unpacked]
    reports = [list(map(StepReport.from_fields, steps)) for _, steps, _ in unpacked]
    newest = max(recovery.find_steps(sites, reports), key=lambda step: step.name)
    assert newest.holders is not None, newest.lack
    return pack(newest.holders.encode())


# --- What each host asks for ---


class _Wants:
    """The regions that the hosts of the new job need, in the batches in which a restore reads."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table = table
        self._holders = layout.tiling().holders
        needed = [
            sum(_nbytes(spec, region) for region in self.regions(spec, 0)) for spec in table.specs
        ]
        self.array_bytes: list[int] = np.array(needed)[table.types].tolist()
        arrays = range(len(table.types))
        self.batches = list(batches(arrays, self.array_bytes.__getitem__, HOST_BUDGET // 2))

    def regions(self, spec: ArraySpec, host: int) -> list[Region | None]:
        """Return the shards that a host has of an array."""
        if len(spec.shape) == 1 or self._holders.shape[:2] == (1, 1):
            return [None]
        height, width = np.floor_divide(spec.shape, self._holders.shape[:2]).tolist()
        return [
            ((row * height, (row + 1) * height), (column * width, (column + 1) * width))
            for row, column in np.argwhere((self._holders == host).any(axis=2)).tolist()
        ]

    def requests(self, host: int) -> list[list[Request]]:
        """Return the requests of each of a host's reads."""
        by_type = [self.regions(spec, host) for spec in self.table.specs]
        types = self.table.types.tolist()
        return [
            [(array, region) for array in batch for region in by_type[types[array]]]
            for batch in self.batches
        ]


def _nbytes(spec: ArraySpec, region: Region | None) -> int:
    return spec.nbytes if region is None else math.prod(extent(region)) * spec.dtype.itemsize


def _real_asks(
    table: Table, reads: Sequence[Sequence[Request]], holds: np.ndarray, holders: Holders, host: int
) -> list[bytes]:
    """Return a host's message in each round, made as `PeerSource.read` makes them."""
    messages = []
    for requests in reads:
        cuts = [peers.cuts_of(table, *numbered) for numbered in enumerate(requests)]
        rest = [own for own in cuts if not all(holds[cut.piece] for cut in own)]
        remaining = itertools.chain.from_iterable(rest)
        for batch in batches(remaining, lambda cut: cut.nbytes, peers._ROUND_BYTES):
            elsewhere = [cut for cut in batch if not holds[cut.piece]]
            if elsewhere:
                asks = peers.as_asks(peers.by_sender(elsewhere, holders, host))
                messages.append(pack([asks.encode(), None]))
    return messages


def _quick_asks(wants: _Wants, holds: np.ndarray, holders: Holders, host: int) -> list[bytes]:
    """Return the same. It cuts just one array of each type, and takes that for the others."""
    table = wants.table
    cuts = []
    counts = np.zeros(len(table.specs), np.int64)
    for number, spec in enumerate(table.specs):
        array = int(np.argmax(table.types == number))
        for position, region in enumerate(wants.regions(spec, host)):
            own = peers.cuts_of(table, position, (array, region))
            cuts += own
            counts[number] += len(own)
    positions, cells, sizes = np.array(
        [(cut.position, cut.piece - table.first_piece[cut.request[0]], cut.nbytes) for cut in cuts]
    ).T
    regions = np.fromiter((None if c.is_whole_piece else c.request[1] for c in cuts), object)

    rows = ranges((np.cumsum(counts) - counts)[table.types], counts[table.types])
    arrays = np.repeat(np.arange(len(table.types)), counts[table.types])
    pieces = table.first_piece[arrays] + cells[rows]
    requests = arrays * DEVICES_PER_HOST + positions[rows]
    is_in_rest = np.isin(requests, requests[~holds[pieces]])
    arrays = arrays[is_in_rest]
    pieces = pieces[is_in_rest]
    sizes = sizes[rows[is_in_rest]]
    regions = regions[rows[is_in_rest]]
    senders = holders.first(pieces, other_than=host)
    ends = np.cumsum(sizes)

    messages = []
    start = 0
    for batch in wants.batches:
        end_of_read = np.searchsorted(arrays, batch[-1], side="right")
        while start < end_of_read:
            limit = ends[start] - sizes[start] + peers._ROUND_BYTES
            stop = min(end_of_read, np.searchsorted(ends, limit, side="right"))
            asked = start + np.flatnonzero(~holds[pieces[start:stop]])
            if len(asked):
                asks = _as_asks(senders[asked], pieces[asked], regions[asked], sizes[asked])
                messages.append(pack([asks.encode(), None]))
            start = stop
    return messages


def _as_asks(
    senders: np.ndarray, pieces: np.ndarray, regions: np.ndarray, sizes: np.ndarray
) -> Asks:
    assert NOBODY not in senders
    by_sender = defaultdict(list)
    for sender, piece, region in zip(senders.tolist(), pieces.tolist(), regions, strict=True):
        by_sender[sender].append(piece if region is None else (piece, region))
    asked = list(by_sender)
    totals = np.bincount(senders, sizes)[asked].astype(np.int64) + CHECKSUM
    amounts = np.stack([asked, totals], axis=1).astype("<i8")
    return Asks(amounts.tobytes(), list(map(pack, by_sender.values())))


def _amounts(message: bytes) -> np.ndarray:
    """Return a row for each sender that a message asks, with its number of bytes."""
    (amounts, *_), _ = unpack(message)
    return np.frombuffer(amounts, "<i8").reshape(-1, 2)


# --- The whole recovery ---


def simulate(case: Case) -> Outcome:
    """Plan one recovery, from the hosts' inventories to the turns of its last round."""
    table, parts = _saved(case.model, case.saved, case.copies)
    held = [[] if old is None else parts[old] for old in case.survivors]
    hosts = len(held)
    first = _Clock()
    own = _Clock()
    inventories = [_inventory(parts, case, host) for host, parts in enumerate(held)]
    with first.running():
        verdict = _find_holders(inventories)
    with own.running():
        holders = Holders.decode(unpack(verdict))

    wants = _Wants(table, case.resumed)
    timed_host = case.survivors.index(None) if None in case.survivors else 0
    messages = []
    for host in range(hosts):
        holds = np.zeros(table.first_piece[-1], bool)
        for part in held[host]:
            holds[np.frombuffer(part.pieces, "<u4")] = True
        quick = _quick_asks(wants, holds, holders, host)
        if host == timed_host:
            reads = wants.requests(host)
            with own.running():
                real = _real_asks(table, reads, holds, holders, host)
            assert real == quick, "The shortcut differs from the product."
        messages.append(quick)

    sent = np.zeros(hosts, np.int64)
    received = np.zeros(hosts, np.int64)
    padded = 0
    most_turns = 0
    rounds = list(itertools.zip_longest(*messages, fillvalue=pack([Asks().encode(), None])))
    for packed in rounds:
        with first.running():
            unpacked = list(map(unpack, packed))
            turns, by_sender = recovery.route([asks for asks, _ in unpacked])
            posts = {sender: pack(asked) for sender, asked in by_sender.items()}
            verdict = pack([turns, list(by_sender), []])
        busiest = max(posts.values(), key=len)
        with own.running():
            turns = [Turn(*turn) for turn in unpack(verdict)[0]]
            peers.as_requests(table, Asks.decode(unpack(busiest)))
        for receiver, message in enumerate(packed):
            senders, sizes = _amounts(message).T
            sent[senders] += sizes - CHECKSUM
            received[receiver] += (sizes - CHECKSUM).sum()
        for turn in turns:
            padded += turn.longest * (hosts - 1 if turn.receivers is None else 1)
        most_turns = max(most_turns, len(turns))
    return Outcome(
        nbytes=sum(spec.nbytes for spec in table.array_specs()),
        first_seconds=first.seconds,
        host_seconds=own.seconds,
        rounds=len(rounds),
        most_turns=most_turns,
        share=sum(wants.array_bytes),
        most_sent=int(sent.max()),
        most_received=int(received.max()),
        padded=padded,
    )
