"""A local step as a source. What this host lacks comes from the others, through the devices.

Each host first reads what its own folder has. The rest is fetched in rounds, in which every host
takes part, whether or not it still wants anything:

1. Each says what it wants of whom, and process 0 passes that on.
2. Each reads what it is asked for, and so checks its blocks. If any has found damage, all learn
   which pieces that folder has lost, and the round starts again with other senders.
3. The bytes are exchanged. A hash of each sender's goes with them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from jaxckpt.errors import CorruptError
from jaxckpt.hosts.exchange import NOBODY, Received, RoundBuffer, Turn, exchange
from jaxckpt.localtier.recovery import Asks, Holders, route
from jaxckpt.localtier.writing import HeldPieces
from jaxckpt.native.manifest import CHECKSUM, Table
from jaxckpt.native.parts import Description, PartSource
from jaxckpt.native.plan import SavePlan
from jaxckpt.native.write import PieceLocations
from jaxckpt.runtime import context
from jaxckpt.sources.base import Facts, Request, Source, batches
from jaxckpt.stores import Store
from jaxckpt.stores.buffers import aligned, as_bytes
from jaxckpt.text import printable
from jaxckpt.tree.encoding import decode_value, pack, unpack
from jaxckpt.tree.outline import Outline, extent, overlap, slices, whole
from jaxckpt.tree.paths import label

_ROUND_BYTES = 128 << 20
"""The most that one host asks of the others in a round."""


class OwnPieces:
    """The pieces of a step that lie in this process's folder, less those that have proved damaged.

    Args:
        description: That of the whole step.
        placements: The folder's parts, with the numbers that their pieces have in the whole.

    Attributes:
        holds: For each piece of the step, whether it is here.
        placed: One place for each of those.
        damage: What has been found wrong so far.
    """

    def __init__(
        self, store: Store, description: Description, placements: Sequence[PieceLocations]
    ) -> None:
        self.store = store
        self.description = description
        self.damage: list[str] = []
        self._placements = list(placements)
        self._lost: set[int] = set()
        self._choose_places()

    def _choose_places(self) -> None:
        """Take each piece from the first part that has it."""
        table = self.description.table
        self.holds = np.zeros(table.first_piece[-1], bool)
        self._chosen = []
        for placed in self._placements:
            self._chosen.append(~self.holds[placed.pieces])
            self.holds[placed.pieces] = True
        pairs = zip(self._placements, self._chosen, strict=True)
        self.placed = PieceLocations.joined(
            [part.only(is_new, table) for part, is_new in pairs], table
        )
        self._source: PartSource | None = None

    def read(self, requests: Sequence[Request]) -> list[np.ndarray] | None:
        """Read regions of pieces that it `holds`. After damage, return None, and hold less."""
        if not requests:
            return []
        if self._source is None:
            self._source = PartSource(self.store, self.description, self.placed)
        try:
            return self._source.read(requests)
        except CorruptError as error:
            if error._local_pieces is None:  # It is another host's error.
                raise
            self.damage.append(str(error))
            self._drop(error._local_pieces)
            return None

    def drop_damaged(self) -> None:
        """Read all that it holds, and so find any damage."""
        table = self.description.table
        pieces = np.flatnonzero(self.holds).tolist()
        for batch in batches(pieces, lambda piece: table.piece_sizes[piece], _ROUND_BYTES):
            left = np.array(batch, np.int64)
            while self.read(table.requests(left)) is None:
                left = left[self.holds[left]]

    def _drop(self, pieces: Sequence[int]) -> None:
        table = self.description.table
        self._placements = [
            placed.only(~(is_chosen & np.isin(placed.pieces, pieces)), table)
            for placed, is_chosen in zip(self._placements, self._chosen, strict=True)
        ]
        self._choose_places()
        self.lacks(pieces)

    def lacks(self, pieces: Sequence[int]) -> bool:
        """Tell whether any of some pieces is not here, and remember those for `take_lost`."""
        absent = [piece for piece in pieces if not self.holds[piece]]
        self._lost.update(absent)
        return bool(absent)

    def take_lost(self) -> list[int]:
        """Return the pieces of whose loss the other hosts have not been told yet."""
        lost = sorted(self._lost)
        self._lost.clear()
        return lost


class Cut(NamedTuple):
    """What one request wants of one piece.

    Attributes:
        position: That of the request.
        request: The region of the array that lies in both.
        place: Where that is in the request's result.
        is_whole_piece: Whether it is all of the piece, so that the piece's number names it.
    """

    position: int
    piece: int
    request: Request
    place: tuple[Any, ...]
    nbytes: int
    is_whole_piece: bool


def cuts_of(table: Table, position: int, request: Request) -> list[Cut]:
    """Cut a request along the pieces of its array."""
    array, region = request
    spec = table.specs[table.types[array]]
    grid = table.grids[table.types[array]]
    first = int(table.first_piece[array])
    if not spec.nbytes:
        return []
    if region is None and len(grid) == 1:
        return [Cut(position, first, request, (...,), spec.nbytes, is_whole_piece=True)]
    wanted = whole(spec.shape) if region is None else region
    cuts = []
    for cell in grid.touching(wanted):
        held = grid.region(cell)
        common = overlap(held, wanted)
        if common is not None:
            nbytes = math.prod(extent(common)) * spec.dtype.itemsize
            place = slices(common, wanted)
            cuts.append(Cut(position, first + cell, (array, common), place, nbytes, common == held))
    return cuts


def by_sender(cuts: Sequence[Cut], holders: Holders, receiver: int) -> dict[int, list[Cut]]:
    """Return which other process is asked for each cut. `NOBODY` has those that none can send."""
    senders = holders.first(np.array([cut.piece for cut in cuts], np.int64), other_than=receiver)
    grouped = defaultdict(list)
    for sender, cut in zip(senders.tolist(), cuts, strict=True):
        grouped[sender].append(cut)
    return dict(grouped)


def as_asks(wanted: Mapping[int, Sequence[Cut]]) -> Asks:
    """Return the message in which a process asks for some cuts, by their senders."""
    amounts = []
    requests = []
    for sender, cuts in wanted.items():
        amounts.append((sender, sum(cut.nbytes for cut in cuts) + CHECKSUM))
        named = [cut.piece if cut.is_whole_piece else (cut.piece, cut.request[1]) for cut in cuts]
        requests.append(pack(named))
    return Asks(np.array(amounts, "<i8").tobytes(), requests)


def as_requests(table: Table, asks: Asks) -> tuple[list[int], dict[int, list[Request]]]:
    """Return the pieces that a sender is asked for, and the requests of each receiver."""
    # The hosts of a replicated array all ask for the same, which is unpacked only once.
    cuts_by_text = {
        packed: [(cut, None) if type(cut) is int else cut for cut in unpack(packed)]
        for packed in set(asks.requests)
    }
    pieces = sorted({piece for cuts in cuts_by_text.values() for piece, _ in cuts})
    of_piece = dict(zip(pieces, table.requests(np.array(pieces, np.int64)), strict=True))
    requests_by_text = {
        packed: [_within(of_piece[piece], spans) for piece, spans in cuts]
        for packed, cuts in cuts_by_text.items()
    }
    return pieces, {receiver: requests_by_text[packed] for receiver, _, packed in asks.each()}


def _within(piece: Request, spans: list[list[int]] | None) -> Request:
    if spans is None:
        return piece
    return piece[0], tuple((start, stop) for start, stop in spans)


class PeerSource(Source):
    """A local step, which all the processes of a call read together.

    One thread calls `read`, and then `end_reads`. Hosts need not ask for the same, or as often. A
    piece of which no host has a sound copy is a `CorruptError`.
    """

    def __init__(self, own: OwnPieces, holders: Holders) -> None:
        description = own.description
        self.outline = Outline(description.root, tuple(description.table.array_specs()))
        self.facts = Facts(
            format="jaxckpt",
            locations=[own.store.location],
            metadata=decode_value(description.metadata),
            has_checksums=True,
            records_ties=True,
            keeps_key_types=True,
        )
        self._own = own
        self._rounds = _Rounds(own, holders)

    @property
    def damage(self) -> list[str]:
        """What has been found wrong with the pieces in this host's folder."""
        return self._own.damage

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        table = self._own.description.table
        cuts = [cuts_of(table, position, request) for position, request in enumerate(requests)]
        # What lies wholly in this folder is read straight into its final memory.
        arrays = None
        while arrays is None:
            holds = self._own.holds
            here = [i for i, own in enumerate(cuts) if own and all(holds[cut.piece] for cut in own)]
            arrays = self._own.read([requests[position] for position in here])
        results = dict(zip(here, arrays, strict=True))
        rest = [position for position in range(len(requests)) if position not in results]
        for position in rest:
            results[position] = self._unfilled(requests[position])
        remaining = itertools.chain.from_iterable(cuts[position] for position in rest)
        for batch in batches(remaining, lambda cut: cut.nbytes, _ROUND_BYTES):
            self._fill(batch, results)
        return [results[position] for position in range(len(requests))]

    def _unfilled(self, request: Request) -> np.ndarray:
        array, region = request
        spec = self.outline.arrays[array]
        shape = spec.shape if region is None else extent(region)
        return np.ndarray(shape, spec.dtype, aligned(math.prod(shape) * spec.dtype.itemsize, 64))

    def _fill(self, cuts: list[Cut], results: dict[int, np.ndarray]) -> None:
        """Fill some cuts of the results: from this folder if it has them, and else from others."""
        arrays = None
        while arrays is None:
            here = [cut for cut in cuts if self._own.holds[cut.piece]]
            arrays = self._own.read([cut.request for cut in here])
        for cut, values in zip(here, arrays, strict=True):
            results[cut.position][cut.place] = values
        del arrays
        elsewhere = [cut for cut in cuts if not self._own.holds[cut.piece]]
        received = None
        while elsewhere and received is None:
            wanted = by_sender(elsewhere, self._rounds.holders, context.meeting().index)
            if NOBODY in wanted:
                raise self._no_copy(wanted[NOBODY][0])
            received = self._rounds.hold(as_asks(wanted))
        for sender, stream in (received or {}).items():
            _deliver(stream, wanted[sender], results, sender)

    def _no_copy(self, cut: Cut) -> CorruptError:
        leaf = printable(label(self.outline.array_paths()[cut.request[0]]))
        found = "".join(f" {text}" for text in self._own.damage[-1:])
        return CorruptError(f"No host has a sound copy of all of {leaf}.{found}")

    def end_reads(self) -> None:
        self._rounds.serve_others()

    def drop_damaged(self) -> None:
        """Check all of this host's pieces, and learn what the others have lost of theirs."""
        self._own.drop_damaged()
        self.end_reads()

    def for_upload(self) -> HeldPieces | None:
        """Return this process's share in uploading the step, or None if it is no longer whole.

        All hosts get the same answer, unless one has read since `end_reads`.
        """
        description = self._own.description
        table = description.table
        writers = self._rounds.holders.first(np.arange(table.first_piece[-1]))
        if (writers == NOBODY).any():
            return None
        plan = SavePlan(
            tree=description.tree,
            metadata=description.metadata,
            foreign=None,
            table=table,
            pieces=np.flatnonzero(writers == context.meeting().index),
            shared=description.shared,
            fingerprints={},
            has_all_values=True,
        )
        return HeldPieces(plan, self._own.store, self._own.placed)


def _deliver(
    stream: Received, cuts: Sequence[Cut], results: dict[int, np.ndarray], sender: int
) -> None:
    """Check what one process has sent, and copy it into the results."""
    total = sum(cut.nbytes for cut in cuts)
    digest = xxh3_128()
    for part in stream.parts(0, total):
        digest.update(part.data)
    if digest.digest() != stream.between(total, total + CHECKSUM).tobytes():
        raise CorruptError(f"What process {sender} has sent was changed on its way.")
    start = 0
    for cut in cuts:
        target = results[cut.position][cut.place]
        if target.flags.c_contiguous:
            parts = list(stream.parts(start, start + cut.nbytes))
            np.concatenate(parts, out=as_bytes(target))
        else:
            data = stream.between(start, start + cut.nbytes)
            target[...] = np.ndarray(target.shape, target.dtype, data)
        start += cut.nbytes


class _Rounds:
    """This process's side of the rounds.

    Attributes:
        holders: They are the same on every host between two rounds.
    """

    def __init__(self, own: OwnPieces, holders: Holders) -> None:
        self.holders = holders
        self._own = own
        self._buffer = RoundBuffer()
        self._number = 0
        self._all_have_finished = False

    def serve_others(self) -> None:
        """Take part in the rounds until no host wants anything."""
        self._all_have_finished = False
        while not self._all_have_finished:
            self.hold(Asks())
        self._buffer = RoundBuffer()

    def hold(self, asks: Asks) -> dict[int, Received] | None:
        """Hold one round, and return what has come, or None if it has brought nothing."""
        meeting = context.meeting()
        self._number += 1
        topic = f"asks-{self._number}"
        messages = meeting.gather([asks.encode(), self._own.take_lost() or None])
        verdict = None
        if messages is not None:
            turns, asks_by_sender = route([asks for asks, _ in messages])
            for sender, asked in asks_by_sender.items():
                meeting.post(f"{topic}-{sender}", asked)
            verdict = [turns, list(asks_by_sender), _losses([lost for _, lost in messages])]
        turns, senders, losses = meeting.broadcast(verdict)
        self._take_note(losses)
        if not turns:
            self._all_have_finished = True
            return None

        outgoing: dict[int, list[np.ndarray]] | None = {}
        if meeting.index in senders:
            asked = meeting.read_post(f"{topic}-{meeting.index}", 0)
            outgoing = self._read_for_others(Asks.decode(asked))
        # This round also shows that all are coming, which a collective cannot wait for.
        losses = meeting.decide(self._own.take_lost(), _losses)
        self._take_note(losses)
        if losses:
            return None
        assert outgoing is not None
        incoming = {sender: nbytes for sender, nbytes, _ in asks.each()}
        return exchange([Turn(*turn) for turn in turns], outgoing, incoming, self._buffer)

    def _take_note(self, losses: Sequence[tuple[int, list[int]]]) -> None:
        for process, pieces in losses:
            self.holders = self.holders.without(process, pieces)

    def _read_for_others(self, asks: Asks) -> dict[int, list[np.ndarray]] | None:
        """Return the bytes for each receiver, or None if some piece has been lost."""
        pieces, wanted = as_requests(self._own.description.table, asks)
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(wanted.values())))
        arrays = None
        while arrays is None:
            if self._own.lacks(pieces):
                return None
            arrays = self._own.read(distinct)
        data = dict(zip(distinct, map(as_bytes, arrays), strict=True))
        outgoing = {}
        for receiver, requests in wanted.items():
            stream = [data[request] for request in requests]
            digest = xxh3_128()
            for part in stream:
                digest.update(part.data)
            outgoing[receiver] = [*stream, np.frombuffer(digest.digest(), np.uint8)]
        return outgoing


def _losses(lost_by_process: Sequence[list[int] | None]) -> list[tuple[int, list[int]]]:
    return [(process, lost) for process, lost in enumerate(lost_by_process) if lost]
