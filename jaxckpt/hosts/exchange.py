"""Let each process send other bytes to each of some others, through the devices' own network.

A collective moves equal amounts between all its processes, so what they send is padded. Where each
process has few partners, the bytes go in a few *turns*, in each of which every process sends to one
and receives from one. Where some have many, a last turn from all to all takes the rest, and is
compiled only once. It pads each route to its longest, so it gets only the short ones if it can.
A turn is cut into rounds of bounded size, as `all_gather.py` cuts its own.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxckpt.devices.transfers import moving_bytes
from jaxckpt.hosts.all_gather import WORD, in_rounds, process_mesh, unchanged
from jaxckpt.runtime import context
from jaxckpt.stores.buffers import address, aligned

NOBODY = -1
_ROUND = 16 << 20
"""The most bytes that one process sends in one collective, spread over its devices."""
_LEAST_WORDS = 16
_FEW_TURNS = 16
"""Each turn is a program of its own, which has to be compiled. One more must save a whole round."""
_MOST_PARTNERS = 128
"""Routes are not dealt out to turns once some process has more of them than this."""

Route = tuple[int, int, int]
"""A sender, a receiver, and how many bytes go from one to the other."""


class Turn(NamedTuple):
    """One part of an exchange. It is plain data.

    Attributes:
        receivers: To whom each process sends, or `NOBODY`. None if all send to all whatever no
            earlier turn has carried.
        longest: The most bytes that any process sends to one other.
    """

    receivers: list[int] | None
    longest: int


def plan_turns(processes: int, routes: Sequence[Route] | np.ndarray) -> list[Turn]:
    """Return the turns that carry some routes, each in one turn. This does no I/O."""
    if not len(routes):
        return []
    senders, receivers, sizes = np.asarray(routes, np.int64).T
    short = _longest_of_crowded(senders, receivers, sizes)
    longer = np.flatnonzero(sizes > short)
    longer = longer[np.argsort(-sizes[longer], kind="stable")]
    numbers = _deal_out(processes, senders[longer].tolist(), receivers[longer].tolist())
    # The longest routes were dealt out first, so no turn is longer than the one before it.
    longest = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    np.maximum.at(longest, numbers, sizes[longer])

    # For each number of these turns that might be taken, count what one process puts in.
    rest = np.append(longest, short)
    compiling = np.maximum(0, np.arange(len(rest)) - _FEW_TURNS) * _ROUND
    costs = np.append(0, np.cumsum(longest)) + compiling + rest * (processes - 1)
    taken = int(len(costs) - 1 - np.argmin(costs[::-1]))
    if taken > 1 and costs[0] <= 1.5 * costs[taken]:
        taken = 0

    rows = np.full((len(longest), processes), NOBODY)
    rows[numbers, senders[longer]] = receivers[longer]
    turns = list(map(Turn, rows[:taken].tolist(), longest.tolist()))
    if rest[taken]:
        turns.append(Turn(None, int(rest[taken])))
    return turns


def _longest_of_crowded(senders: np.ndarray, receivers: np.ndarray, sizes: np.ndarray) -> int:
    """Return a size, or 0, such that no process has too many routes that are longer."""
    longest = int(sizes.max())
    while longest:
        is_long = sizes > longest // 2
        busiest = max(np.bincount(senders[is_long]).max(), np.bincount(receivers[is_long]).max())
        if busiest > _MOST_PARTNERS:
            break
        longest = int(sizes[~is_long].max(initial=0))
    return longest


def _deal_out(processes: int, senders: list[int], receivers: list[int]) -> np.ndarray:
    """Return for each route, in order, the first turn in which both its ends are still free."""
    # Bit n of these says that a process is busy in turn n.
    sending = [0] * processes
    receiving = [0] * processes
    numbers = []
    for sender, receiver in zip(senders, receivers, strict=True):
        busy = sending[sender] | receiving[receiver]
        lowest_free = ~busy & (busy + 1)
        sending[sender] |= lowest_free
        receiving[receiver] |= lowest_free
        numbers.append(lowest_free.bit_length())
    return np.array(numbers, np.int64) - 1


class Received:
    """The bytes that have come from one sender, in the rounds in which they came."""

    def __init__(self) -> None:
        self.rounds: list[np.ndarray] = []
        """All have one length. The last may end in padding."""

    def parts(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield a range of the bytes, as read-only views."""
        width = len(self.rounds[0])
        for number in range(start // width, -(-stop // width)):
            yield self.rounds[number][max(0, start - number * width) : stop - number * width]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return a range of the bytes. It is copied only if it came in several rounds."""
        parts = list(self.parts(start, stop))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class RoundBuffer:
    """The memory in which a round is put together. Keeping it spares the next its page faults."""

    def __init__(self) -> None:
        self._memory = aligned(0)

    def take(self, nbytes: int) -> np.ndarray:
        """Return some bytes of it."""
        if len(self._memory) < nbytes:
            self._memory = aligned(nbytes)
            self._memory[:] = 0  # Padding travels too, and must not be leftovers of this process.
        return self._memory[:nbytes]


def exchange(
    turns: Sequence[Turn],
    outgoing: Mapping[int, Sequence[np.ndarray]],
    incoming: Mapping[int, int],
    buffer: RoundBuffer,
) -> dict[int, Received]:
    """Send and receive. Every process of the job must make this call, with the same turns.

    A collective has no time limit, so they must know that all are coming.

    Args:
        outgoing: For each receiver, flat arrays of bytes, which arrive joined.
        incoming: How many bytes come from each sender.
    """
    received: dict[int, Received] = defaultdict(Received)
    unsent = dict(outgoing)
    awaited = dict(incoming)
    with moving_bytes(), context.meeting().keeping_alive():
        for turn in turns:
            for rows in _rounds(turn, unsent, awaited, buffer):
                for sender, row in rows.items():
                    received[sender].rounds.append(row)
                context.pulse()
            if turn.receivers is not None:
                unsent.pop(turn.receivers[jax.process_index()], None)
            for sender in received:
                awaited.pop(sender, None)
    return dict(received)


def _rounds(
    turn: Turn,
    outgoing: Mapping[int, Sequence[np.ndarray]],
    incoming: Mapping[int, int],
    buffer: RoundBuffer,
) -> Iterator[dict[int, np.ndarray]]:
    """Run the rounds of one turn, and yield what each has brought from each sender."""
    index = jax.process_index()
    mesh = _job_mesh()
    processes, lanes = mesh.devices.shape
    if turn.receivers is None:
        receivers = list(range(processes))
        senders = receivers
    else:
        receivers = [turn.receivers[index]]
        senders = [turn.receivers.index(index) if index in turn.receivers else NOBODY]
    words = _words(turn.longest, _ROUND // len(receivers), lanes)
    width = words * lanes * WORD.itemsize
    streams = [in_rounds(outgoing.get(receiver, ()), width, turn.longest) for receiver in receivers]
    for number, parts_by_row in enumerate(zip(*streams, strict=True)):
        sent = _as_rows(parts_by_row, width, buffer)
        arrived = _collective(mesh, turn.receivers, sent.view(WORD)).view(np.uint8)
        rows = {}
        for sender, row in zip(senders, arrived, strict=True):
            if number * width < incoming.get(sender, 0):
                # A view would keep the other rows alive, or be the very buffer that was sent.
                is_own_memory = len(senders) == 1 and not np.may_share_memory(row, sent)
                rows[sender] = row if is_own_memory else row.copy()
        yield rows


def _as_rows(
    parts_by_row: Sequence[list[tuple[int, np.ndarray]]], width: int, buffer: RoundBuffer
) -> np.ndarray:
    """Return what a round sends, with a row for each receiver, given each part with its place."""
    if len(parts_by_row) == 1 and parts_by_row[0]:
        _, part = parts_by_row[0][0]
        if len(part) == width and address(part) % WORD.itemsize == 0:
            return part[np.newaxis]
    rows = buffer.take(len(parts_by_row) * width).reshape(len(parts_by_row), width)
    for row, parts in zip(rows, parts_by_row, strict=True):
        for start, part in parts:
            row[start : start + len(part)] = part
    return rows


def _words(longest: int, most: int, lanes: int) -> int:
    """Return how many words one device sends to one other in each round."""
    rounds = -(-longest // max(1, most))
    words = max(_LEAST_WORDS, -(-longest // (rounds * lanes * WORD.itemsize)))
    # Each width is compiled anew, so only those with four significant bits are used.
    unit = max(_LEAST_WORDS, 1 << (words.bit_length() - 4))
    return -(-words // unit) * unit


@functools.cache
def _job_mesh() -> Mesh:
    return process_mesh(tuple(range(jax.process_count())))


def _collective(mesh: Mesh, receivers: list[int] | None, sent: np.ndarray) -> np.ndarray:
    """Send a row of words to each receiver, and return a row from each sender.

    Nothing is traced, for the reason that `all_gather.py` gives. Shardings do all the work.
    """
    processes, lanes = mesh.devices.shape
    devices = mesh.devices[jax.process_index()]
    by_lane = np.split(sent[np.newaxis], lanes, axis=2)
    shards = [jax.device_put(lane, device) for lane, device in zip(by_lane, devices, strict=True)]
    by_sender = PartitionSpec("process", None, "lane")
    words = jax.make_array_from_single_device_arrays(
        (processes, *sent.shape), NamedSharding(mesh, by_sender), shards
    )
    if receivers is None:
        by_receiver = NamedSharding(mesh, PartitionSpec(None, "process", "lane"))
        moved = jax.jit(unchanged, out_shardings=by_receiver)(words)
    else:
        # In a mesh whose rows are in another order, each sender's row lies on its receiver.
        idle = iter(sorted(set(range(processes)) - set(receivers)))
        order = [next(idle) if receiver == NOBODY else receiver for receiver in receivers]
        reordered = Mesh(mesh.devices[order], mesh.axis_names)
        moved = jax.device_put(words, NamedSharding(reordered, by_sender))
    by_device = {shard.device: shard.data for shard in moved.addressable_shards}
    arrived = jax.device_get([by_device[device] for device in devices])
    rows = [lane.reshape(len(sent), -1) for lane in arrived]
    return rows[0] if lanes == 1 else np.hstack(rows)
