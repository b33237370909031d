"""Which process writes which bytes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt.native import plan
from jaxckpt.tree.outline import ArraySpec


@st.composite
def arrays(draw, processes):
    """An array's spec, and the processes that hold each of its shards."""
    counts = draw(st.lists(st.sampled_from([1, 2, 4]), max_size=3))
    shape = tuple(count * draw(st.sampled_from([1, 3, 200])) for count in counts)
    replicas = draw(st.integers(1, processes))
    holders = [draw(st.permutations(range(processes)))[:replicas] for _ in np.ndindex(*counts)]
    return ArraySpec(shape, np.dtype("f4")), plan.Tiling(np.reshape(holders, (*counts, replicas)))


@given(st.lists(arrays(4), min_size=1, max_size=4))
def test_each_piece_is_written_once_by_a_process_that_holds_it(pairs):
    specs, tilings = zip(*pairs, *pairs, strict=True)
    plans = [plan.plan(specs, tilings, process) for process in range(4)]
    table = plans[0].table
    assert sorted(np.concatenate([p.pieces for p in plans])) == list(range(table.first_piece[-1]))
    assert table.piece_sizes.sum() == sum(spec.nbytes for spec in specs)
    assert table.piece_sizes.max() <= plan.PIECE
    for process, own in enumerate(plans):
        for array, region in table.requests(own.pieces):
            holders, shape = tilings[array].holders, specs[array].shape
            shard = np.array(shape, int) // holders.shape[:-1]
            touched = tuple(slice(a // n, -(-b // n)) for (a, b), n in zip(region or (), shard))  # noqa: B905
            assert (holders[touched] == process).any(axis=-1).all()


def test_replicas_share_the_work_evenly():
    specs = [ArraySpec((8192, 8192), np.dtype("f4"))] + [ArraySpec((1000,), np.dtype("f4"))] * 64
    tilings = [plan.Tiling.replicated(range(8))] * len(specs)
    plans = [plan.plan(specs, tilings, process) for process in range(8)]
    assert len({int(p.table.sizes_of(p.pieces).sum()) for p in plans}) == 1
