"""Plan a recovery from local steps: which are whole, and who sends what to whom. This does no I/O.

A piece is known by its number in the whole checkpoint, and never by the process that wrote it. So
it does not matter in what order, or in what number, the hosts have come back.
"""

import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.hosts.exchange import NOBODY, Turn, plan_turns
from jaxckpt.localtier.folder import HeldStep, Site, StepFacts, StepName
from jaxckpt.native.many_hosts import in_whole

# --- What each process says that it holds ---


class PartReport(NamedTuple):
    """One part, without the places and checksums of its pieces. It is plain data.

    Attributes:
        shared_pieces: How many pieces the arrays outside every `PerProcess` have.
        own_pieces: How many those of its owner have.
        originals: How many of its pieces, from the first, are not second copies.
        pieces: Their numbers as the owner counts, in 4 bytes each.
    """

    owner: int
    shared_pieces: int
    own_pieces: int
    originals: int
    pieces: bytes


class StepReport(NamedTuple):
    """What one folder holds of a step. It is plain data, and `facts` is None if it has no part."""

    name: StepName
    facts: StepFacts | None
    was_whole: bool
    damage: Sequence[str]
    parts: Sequence[PartReport]

    @classmethod
    def of(cls, step: HeldStep) -> "StepReport":
        """Return the report of a step that has been read."""
        parts = []
        for part in step.parts:
            first_piece = part.description.table.first_piece
            shared = int(first_piece[part.description.shared])
            pieces = part.placed.pieces.astype("<u4").tobytes()
            own = int(first_piece[-1]) - shared
            parts.append(PartReport(part.owner, shared, own, part.originals, pieces))
        facts = step.parts[0].facts if step.parts else None
        return cls(step.name, facts, step.was_whole, step.damage, parts)

    @classmethod
    def from_fields(cls, fields: Sequence[Any]) -> "StepReport":
        """Return a report that has come from another process."""
        name, facts, was_whole, damage, parts = fields
        return cls(
            name=StepName(*name),
            facts=None if facts is None else StepFacts(*facts),
            was_whole=was_whole,
            damage=damage,
            parts=[PartReport(*part) for part in parts],
        )


# --- Which steps are whole ---


@dataclass(frozen=True, eq=False)
class Holders:
    """Who can send each piece of a step.

    Attributes:
        senders: A row for each piece, with one process of each folder that has it, and `NOBODY` in
            the other places. The one to be asked first comes first.
        folders: A number for each process, which is equal for those that share a folder.
    """

    senders: np.ndarray
    folders: np.ndarray

    def encode(self) -> list[Any]:
        """Return them as plain data. Like arrays have like holders, so that is small."""
        packed = zlib.compress(self.senders.astype("<i4").tobytes(), 1)
        return [packed, self.senders.shape[1], self.folders.tolist()]

    @classmethod
    def decode(cls, data: Sequence[Any]) -> "Holders":
        """Return the holders of `encode`."""
        packed, columns, folders = data
        senders = np.frombuffer(zlib.decompress(packed), "<i4").reshape(-1, columns)
        return cls(senders, np.array(folders))

    def without(self, process: int, pieces: Sequence[int]) -> "Holders":
        """Return them as they are once the folder of a process has lost some pieces."""
        senders = self.senders.copy()
        rows = senders[list(pieces)]
        rows[self.folders[rows] == self.folders[process]] = NOBODY
        senders[list(pieces)] = rows
        return Holders(senders, self.folders)

    def first(self, pieces: np.ndarray, other_than: int | None = None) -> np.ndarray:
        """Return who sends each of some pieces, or `NOBODY` if none can.

        An original is preferred, except by `_relieve`. A process has one share of those, and at
        most one of second copies, so none sends more than twice its share of what is wanted.

        Args:
            other_than: A process whose folder is not to be asked.
        """
        rows = self.senders[pieces]
        can_send = rows != NOBODY
        if other_than is not None:
            can_send &= self.folders[rows] != self.folders[other_than]
        chosen = rows[np.arange(len(rows)), can_send.argmax(axis=1)]
        return np.where(can_send.any(axis=1), chosen, NOBODY)


@dataclass(frozen=True, eq=False)
class FoundStep:
    """What all the hosts together hold of one step.

    Attributes:
        facts: None if no part of it can be read.
        was_whole: Whether its save had ended on every host. If not, it is no loss.
        holders: None unless every piece is there.
        lack: What is missing, if anything is.
        describer: The process that has the part of the lowest owner.
    """

    name: StepName
    facts: StepFacts | None
    was_whole: bool
    holders: Holders | None
    lack: str = ""
    describer: int = 0


def find_steps(sites: Sequence[Site], reports: Sequence[Sequence[StepReport]]) -> list[FoundStep]:
    """Return every step of which some process has reported anything."""
    sharing: dict[Site, list[int]] = defaultdict(list)
    for process, site in enumerate(sites):
        sharing[site].append(process)
    groups = list(sharing.values())
    folders = np.empty(len(sites), np.int64)
    by_name: dict[StepName, dict[int, StepReport]] = defaultdict(dict)
    for folder, processes in enumerate(groups):
        folders[processes] = folder
        for report in reports[processes[0]]:
            by_name[report.name][folder] = report
    return [_found(name, by_folder, groups, folders) for name, by_folder in by_name.items()]


def _found(
    name: StepName,
    reports: Mapping[int, StepReport],
    groups: Sequence[Sequence[int]],
    folders: np.ndarray,
) -> FoundStep:
    was_whole = any(report.was_whole for report in reports.values())
    damage = next((text for report in reports.values() for text in report.damage), None)
    facts = next((report.facts for report in reports.values() if report.facts), None)
    if facts is None:
        return FoundStep(name, None, was_whole, None, damage or "No host has any of its parts.")
    # The parts in one folder are dealt out to the processes that share it.
    parts = [
        (groups[folder][position % len(groups[folder])], part)
        for folder, report in reports.items()
        for position, part in enumerate(report.parts)
    ]
    own_pieces = {part.owner: part.own_pieces for _, part in parts}
    absent = [owner for owner in range(facts.processes) if owner not in own_pieces]
    holders = None
    if not (absent and facts.has_own_values):
        counts = [own_pieces.get(owner, 0) for owner in range(facts.processes)]
        holders = _holders(parts, counts, folders)
    if holders is None:
        whose = f" of process {absent[0]}" if absent else ""
        return FoundStep(name, facts, was_whole, None, damage or f"No host has some pieces{whose}.")
    describer, _ = min(parts, key=lambda pair: pair[1].owner)
    return FoundStep(name, facts, was_whole, holders, describer=describer)


def _holders(
    parts: Sequence[tuple[int, PartReport]], own_pieces: Sequence[int], folders: np.ndarray
) -> Holders | None:
    """Return who can send each piece, or None if some piece is in no part."""
    shared = parts[0][1].shared_pieces
    shifts = np.cumsum(own_pieces) - own_pieces
    originals = []
    seconds = []
    for process, part in parts:
        pieces = np.frombuffer(part.pieces, "<u4")
        if shifts[part.owner]:
            pieces = in_whole(pieces.astype(np.int64), shared, shifts[part.owner])
        originals.append((process, pieces[: part.originals]))
        seconds.append((process, pieces[part.originals :]))
    total = shared + sum(own_pieces)
    of_originals = _columns(originals, total) or [np.full(total, NOBODY, np.int32)]
    columns = of_originals + _columns(seconds, total)
    if (functools.reduce(np.maximum, columns) == NOBODY).any():
        return None
    if len(columns) == 2:
        _relieve(columns[0], columns[1], len(folders))
    return Holders(np.stack(columns, axis=1), folders)


def _columns(held: Sequence[tuple[int, np.ndarray]], total: int) -> list[np.ndarray]:
    """Return a holder or `NOBODY` for each piece, and more such columns while a piece has more."""
    pieces = np.concatenate([numbers for _, numbers in held])
    processes = np.array([process for process, _ in held], np.int32)
    processes = processes.repeat([len(numbers) for _, numbers in held])
    columns = []
    while len(pieces):
        column = np.full(total, NOBODY, np.int32)
        column[pieces] = processes
        columns.append(column)
        if np.count_nonzero(column != NOBODY) == len(pieces):
            break
        is_left = column[pieces] != processes
        pieces = pieces[is_left]
        processes = processes[is_left]
    return columns


def _relieve(firsts: np.ndarray, seconds: np.ndarray, processes: int) -> None:
    """Spread the load of each process that stands in for a lost one. Both columns are changed.

    It would send two whole shares. So it leaves three quarters of its own pieces to their second
    holder, which leaves half of its own to the next, and that one a quarter.
    """
    # The last entry is the one that `NOBODY` indexes.
    has_more = np.zeros(processes + 1, bool)
    takers = seconds[firsts == NOBODY]
    for quarters in 3, 2, 1:
        if not len(takers):
            return
        has_more[takers] = True
        is_taker = np.zeros_like(has_more)
        is_taker[takers] = True
        own = np.flatnonzero(is_taker[firsts])
        own = own[(seconds[own] != NOBODY) & ~has_more[seconds[own]]]
        own = own[np.argsort(firsts[own], kind="stable")]
        left = own[np.arange(len(own)) % 4 < quarters]
        takers = seconds[left]
        seconds[left] = firsts[left]
        firsts[left] = takers


# --- Who sends what to whom ---


class Asks(NamedTuple):
    """What one process wants of some others, or they of it.

    In one round, each of a thousand processes may ask a hundred others, and process 0 passes all
    that on. So the numbers are kept together, where NumPy can sort them.

    Attributes:
        amounts: For each of the others, its number and how many bytes travel, in 8 bytes each.
        requests: For each, the regions, packed. Process 0 passes them on unread.
    """

    amounts: bytes = b""
    requests: Sequence[bytes] = ()

    def encode(self) -> list[bytes]:
        """Return them as one flat list. Many nested ones would keep the garbage collector busy."""
        return [self.amounts, *self.requests]

    @classmethod
    def decode(cls, data: Sequence[bytes]) -> "Asks":
        """Return the asks of `encode`."""
        return cls(data[0], data[1:])

    def each(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each of the others, with its number of bytes and its requests."""
        amounts = np.frombuffer(self.amounts, "<i8").reshape(-1, 2).tolist()
        for (other, nbytes), requests in zip(amounts, self.requests, strict=True):
            yield other, nbytes, requests


def route(asks: Sequence[Sequence[bytes]]) -> tuple[list[Turn], dict[int, list[bytes]]]:
    """Return the turns of an exchange and what each sender is asked, given what each has asked.

    The asks come and go in the form that `Asks.encode` gives.
    """
    amounts = np.frombuffer(b"".join([own[0] for own in asks]), "<i8").reshape(-1, 2)
    senders, sizes = amounts.T
    receivers = np.arange(len(asks)).repeat([len(own) - 1 for own in asks])
    turns = plan_turns(len(asks), np.stack([senders, receivers, sizes]).T)

    # NumPy sorts small types by their digits, which is much the quickest.
    order = np.argsort(senders.astype(np.min_scalar_type(len(asks))), kind="stable")
    items = np.fromiter(itertools.chain.from_iterable(asks), object, len(order) + len(asks))
    # Each receiver's amounts stand before its requests.
    requests = items[order + receivers[order] + 1].tolist()
    passed_on = np.stack([receivers[order], sizes[order]], axis=1).astype("<i8")
    by_sender = {}
    start = 0
    for sender, count in enumerate(np.bincount(senders).tolist()):
        if count:
            span = slice(start, start + count)
            by_sender[sender] = Asks(passed_on[span].tobytes(), requests[span]).encode()
            start += count
    return turns, by_sender
