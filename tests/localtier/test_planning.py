"""Properties of the pure functions that place second copies and plan a recovery."""

import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from jaxckpt.hosts.exchange import NOBODY, plan_turns
from jaxckpt.localtier import copies, peers
from jaxckpt.localtier.folder import Site, StepFacts, StepName
from jaxckpt.localtier.recovery import Asks, Holders, PartReport, StepReport, find_steps, route
from jaxckpt.native import plan
from jaxckpt.native.manifest import CHECKSUM, Table
from jaxckpt.tree.encoding import pack, unpack
from jaxckpt.tree.outline import ArraySpec, Grid

NAME = StepName(7, "0" * 16, 1)
F4 = np.dtype("f4")


def generators(count):
    return map(np.random.default_rng, range(count))


def random_hosts(rng):
    """The host of each process. There are several, and they may have unequal numbers."""
    hosts = np.arange(rng.integers(2, 6))
    sizes = rng.integers(1, 5, len(hosts)) if rng.random() < 0.5 else rng.integers(1, 4)
    return rng.permutation(hosts.repeat(sizes))


def random_state(rng, processes):
    """Specs and tilings: small and large arrays, on any processes and with any replicas."""
    specs = []
    tilings = []
    for _ in range(rng.integers(1, 5)):
        counts = rng.integers(1, 4, rng.integers(0, 3)).tolist()
        shape = tuple(count * int(rng.choice([0, 1, 50, 2000, 3000])) for count in counts)
        replicas = rng.integers(1, processes + 1)
        rows = [np.sort(rng.permutation(processes)[:replicas]) for _ in range(math.prod(counts))]
        like = int(rng.integers(1, 4))
        specs += [ArraySpec(shape, F4, "jax")] * like
        tilings += [plan.Tiling(np.reshape(rows, (*counts, replicas)))] * like
    return specs, tilings


def processes_with(table, tilings, piece):
    """The processes on whose devices a piece lies."""
    [(array, region)] = table.requests(np.array([piece]))
    holders = tilings[array].holders
    shape = table.array_specs()[array].shape
    corner = [0] * len(shape) if region is None else [start for start, _ in region]
    shard = zip(corner, holders.shape[:-1], shape, strict=True)
    return holders[tuple(start * count // length for start, count, length in shard)].tolist()


# --- Second copies ---


def test_processes_are_one_host_by_machine_and_on_one_machine_by_folder():
    apart = [Site("a", "x"), Site("a", "y"), Site("b", "x")]
    together = [Site("a", "x"), Site("a", "y"), Site("a", "x")]
    assert copies.hosts_of(apart).tolist() == [0, 0, 1]
    assert copies.hosts_of(together).tolist() == [0, 1, 0]


def test_a_partner_is_on_another_host_and_has_one_sender_unless_a_host_has_most_processes():
    for rng in generators(300):
        hosts = random_hosts(rng)
        partners = copies.partners(hosts)
        assert (hosts[partners] != hosts).all(), hosts
        largest = np.bincount(hosts).max()
        most = max(Counter(partners).values())
        if 2 * largest <= len(hosts):
            assert most == 1, hosts
        else:
            assert most <= math.ceil(largest / (len(hosts) - largest)), hosts


def test_every_piece_lies_on_two_hosts_and_travels_only_if_no_other_host_has_a_replica():
    seen = Counter()
    for rng in generators(40):
        hosts = random_hosts(rng)
        specs, tilings = random_state(rng, len(hosts))
        partners = copies.partners(hosts)
        writers = defaultdict(list)
        replicas = defaultdict(list)
        senders = defaultdict(list)
        for process in range(len(hosts)):
            own = plan.plan(specs, tilings, process)
            seconds = plan.plan_second_copies(specs, tilings, process, hosts)
            roles = (writers, own.pieces), (replicas, seconds.replicas), (senders, seconds.to_send)
            for by_piece, pieces in roles:
                for piece in pieces.tolist():
                    by_piece[piece].append(process)
        for piece in range(own.table.first_piece[-1]):
            holders = processes_with(own.table, tilings, piece)
            [writer] = writers[piece]
            assert writer in holders
            if len(set(hosts[holders])) > 1:
                [second] = replicas[piece]
                assert (second in holders, senders[piece]) == (True, [])
                seen["replica"] += 1
            else:
                assert (replicas[piece], senders[piece]) == ([], [writer])
                second = partners[writer]
                seen["sent"] += 1
            assert hosts[second] != hosts[writer]
    assert min(seen["replica"], seen["sent"]) > 50


# --- Which steps are whole ---


def part(owner, pieces, *, shared, own=0, originals=None):
    originals = len(pieces) if originals is None else originals
    return PartReport(owner, shared, own, originals, np.array(pieces, "<u4").tobytes())


def found_in(folders, folder_of_process, *, processes, has_own_values=False):
    """The step, after its reports have made the way to process 0."""
    facts = StepFacts("run", 1.0, False, processes, has_own_values)
    reports = []
    for folder in folder_of_process:
        report = StepReport(NAME, facts if folders[folder] else None, True, [], folders[folder])
        reports.append([StepReport.from_fields(unpack(pack(report)))])
    [step] = find_steps([Site("machine", str(folder)) for folder in folder_of_process], reports)
    return step


def test_a_step_is_whole_exactly_if_every_piece_and_every_own_value_is_somewhere():
    verdicts = Counter()
    for rng in generators(300):
        processes = int(rng.integers(1, 6))
        shared = int(rng.integers(0, 12))
        has_own_values = rng.random() < 0.5
        own = rng.integers(0, 3 if has_own_values else 1, processes).tolist()
        writers = rng.integers(0, processes, shared)
        folders = [[] for _ in range(rng.integers(2, 6))]
        folders_with = defaultdict(set)
        present = set()
        for owner in range(processes):
            in_shared = np.flatnonzero(writers == owner).tolist()
            numbers = [*in_shared, *range(shared, shared + own[owner])]
            in_whole = [*in_shared, *(shared + sum(own[:owner]) + np.arange(own[owner]))]
            for is_copy, folder in enumerate(rng.permutation(len(folders))[:2].tolist()):
                if rng.random() < 0.6:
                    originals = 0 if is_copy else None
                    one = part(owner, numbers, shared=shared, own=own[owner], originals=originals)
                    folders[folder].append(one)
                    present.add(owner)
                    for piece in in_whole:
                        folders_with[piece].add(folder)
        # Some folders are shared by several processes.
        folder_of = rng.permutation([*range(len(folders)), *rng.integers(0, len(folders), 2)])
        step = found_in(folders, folder_of, processes=processes, has_own_values=has_own_values)

        total = shared + sum(own)
        needed = processes if has_own_values else 1
        is_whole = len(folders_with) == total and len(present) >= needed
        assert (step.holders is not None, bool(step.lack)) == (is_whole, not is_whole)
        verdicts[is_whole] += 1
        if not is_whole:
            continue
        holders = Holders.decode(unpack(pack(step.holders.encode())))
        for asker in range(len(folder_of)):
            senders = holders.first(np.arange(total), other_than=asker)
            for piece, sender in enumerate(senders.tolist()):
                others = folders_with[piece] - {folder_of[asker]}
                assert folder_of[sender] in others if sender != NOBODY else not others
    assert min(verdicts[True], verdicts[False]) > 50


def test_a_damaged_piece_comes_from_its_other_holder_and_then_from_nobody():
    folders = [[part(0, [0, 1], shared=2)], [part(0, [0, 1], shared=2, originals=0)], []]
    holders = found_in(folders, [0, 1, 2], processes=1).holders
    pieces = np.arange(2)
    assert holders.first(pieces, other_than=2).tolist() == [0, 0]
    assert holders.without(0, [1]).first(pieces, other_than=2).tolist() == [0, 1]
    assert holders.without(0, [1]).without(1, [1]).first(pieces).tolist() == [0, NOBODY]


# --- Cuts, routes and turns ---


def test_the_cuts_of_a_request_tile_it_and_each_lies_in_its_piece():
    for rng in generators(200):
        shape = tuple(rng.integers(1, 9, rng.integers(0, 4)).tolist())
        edges = [sorted({0, length, *rng.integers(0, length, 3).tolist()}) for length in shape]
        grid = Grid(tuple(map(tuple, edges)))
        table = Table([ArraySpec(shape, F4, "jax")], [grid], np.zeros(2, np.int64))
        spans = [sorted(rng.integers(0, length + 1, 2).tolist()) for length in shape]
        region = None if rng.random() < 0.3 else tuple(map(tuple, spans))

        def of(values, region):
            return values[(*itertools.starmap(slice, region or ()), ...)]

        values = np.arange(math.prod(shape), dtype=F4).reshape(shape) + 1
        piece_of = np.zeros(shape, int)
        for cell, cell_region in enumerate(grid):
            of(piece_of, cell_region)[...] = len(grid) + cell  # The request is for array 1.
        result = np.zeros_like(of(values, region))
        cuts = peers.cuts_of(table, 5, (1, region))
        _, by_receiver = peers.as_requests(table, peers.as_asks({3: cuts}))
        # The sender reads what it makes of the message, and that must fill the same places.
        for cut, (array, common) in zip(cuts, by_receiver[3], strict=True):
            np.testing.assert_array_equal(of(values, common), of(values, cut.request[1]))
            assert (cut.position, array, cut.nbytes) == (5, 1, of(values, common).nbytes)
            assert np.unique(of(piece_of, common)).tolist() == [cut.piece]
            result[cut.place] += of(values, common)
        np.testing.assert_array_equal(result, of(values, region))


def test_every_route_is_in_one_turn_and_each_turn_is_a_partial_permutation():
    kinds = Counter()
    for rng in generators(200):
        processes = int(rng.integers(2, 30))
        is_route = rng.random((processes, processes)) < rng.choice([0.02, 0.1, 0.4, 1])
        np.fill_diagonal(is_route, False)
        amounts = rng.integers(rng.choice([1, 999]), 1000, is_route.shape)
        amounts[rng.random(is_route.shape) < rng.choice([0, 0.02])] *= 1000
        left = {(s, r): int(amounts[s, r]) for s, r in np.argwhere(is_route).tolist()}
        turns = plan_turns(processes, [(*pair, nbytes) for pair, nbytes in left.items()])
        for receivers, longest in turns:
            pairs = list(left)  # A turn from all to all takes whatever is left.
            if receivers is not None:
                pairs = [pair for pair in enumerate(receivers) if pair[1] != NOBODY]
                assert len(receivers) == processes
                assert len({receiver for _, receiver in pairs}) == len(pairs)
            assert longest == max([left.pop(pair) for pair in pairs])
        assert not left
        kinds[frozenset(turn.receivers is None for turn in turns)] += 1
    assert min(kinds[frozenset(kind)] for kind in ([True], [False], [True, False])) > 10


def test_small_arrays_that_all_want_do_not_pad_the_shards_to_a_turn_from_all_to_all():
    shards = [(sender, (sender + 1) % 200, 10**8) for sender in range(200)]
    small = [(0, receiver, 1000) for receiver in range(2, 200)]
    assert plan_turns(200, small + shards) == [([*range(1, 200), 0], 10**8), (None, 1000)]


@pytest.mark.parametrize("replicas", [1, 2, 12])
@pytest.mark.parametrize("lost", [[], [5], [0, 3, 7]], ids=str)
def test_each_host_gets_just_what_it_lacks_and_none_sends_over_twice_its_share(replicas, lost):
    hosts = np.arange(12)
    specs = [ArraySpec((1200, 12_000), F4, "jax")] * 12
    holders_of_rows = hosts.reshape(replicas, -1).T
    tilings = [plan.Tiling(holders_of_rows)] * len(specs)
    folders = [[] for _ in hosts]
    for host, partner in enumerate(copies.partners(hosts)):
        own = plan.plan(specs, tilings, host)
        total = int(own.table.first_piece[-1])
        seconds = plan.plan_second_copies(specs, tilings, host, hosts)
        pieces = [*own.pieces, *seconds.replicas]
        folders[host].insert(0, part(host, pieces, shared=total, originals=len(own.pieces)))
        folders[partner].append(part(host, seconds.to_send, shared=total, originals=0))
    for host in lost:
        folders[host] = []
    share = sum(spec.nbytes for spec in specs) // len(holders_of_rows)
    height = 1200 // len(holders_of_rows)

    for rng in generators(3):
        order = rng.permutation(hosts).tolist()
        holders = found_in(folders, order, processes=len(hosts)).holders
        asks = []
        for process, folder in enumerate(order):
            held = {piece for one in folders[folder] for piece in np.frombuffer(one.pieces, "<u4")}
            top = process % len(holders_of_rows) * height
            requests = [(array, ((top, top + height), (0, 12_000))) for array in range(len(specs))]
            cuts = [cut for request in requests for cut in peers.cuts_of(own.table, 0, request)]
            lacking = [cut for cut in cuts if cut.piece not in held]
            asks.append(peers.as_asks(peers.by_sender(lacking, holders, process)))
            asked = sum(nbytes - CHECKSUM for _, nbytes, _ in asks[-1].each())
            assert asked + sum(cut.nbytes for cut in cuts if cut.piece in held) == share

        _, by_sender = route(unpack(pack([one.encode() for one in asks])))
        by_sender = {sender: Asks.decode(asked) for sender, asked in by_sender.items()}
        passed_on = [(to, by, *rest) for by in by_sender for to, *rest in by_sender[by].each()]
        assert sorted(passed_on) == sorted((to, *ask) for to in hosts for ask in asks[to].each())
        for sender, asked in by_sender.items():
            listed = b"".join(one.pieces for one in folders[order[sender]])
            wanted, _ = peers.as_requests(own.table, asked)
            assert set(wanted) <= set(np.frombuffer(listed, "<u4").tolist())
            assert sum(nbytes - CHECKSUM for _, nbytes, _ in asked.each()) <= 2 * share


def test_the_hosts_that_stand_in_for_lost_ones_share_that_load_with_the_next_three():
    pieces = np.arange(12 * 8).reshape(8, 12).T.tolist()
    folders = [
        [part(host, pieces[host], shared=96), part(old, pieces[old], shared=96, originals=0)]
        for host, old in enumerate([11, *range(11)])
    ]
    folders[0] = folders[6] = []
    holders = found_in(folders, range(12), processes=12).holders
    assert np.bincount(holders.first(np.arange(96))).tolist() == [0, 10, 10, 10, 10, 8] * 2
