"""A restore reads only the blocks that it needs, each once, into the final buffers."""

import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.native.read import NativeSource
from jaxckpt.stores import open_store
from tests.devices.meshes import assert_shards, make_mesh, put
from tests.trees import assert_identical

BLOCK = 256 << 10
VALUES = np.random.default_rng(0).standard_normal((4096, 1024), np.float32)


@pytest.mark.parametrize("spec", [P("x", "y"), P("y", "x"), P("x"), P(), P(None, ("x", "y"))])
def test_resharding_reads_each_byte_once(spec, tmp_path, reads):
    mesh = make_mesh(x=2, y=4)
    jaxckpt.save(put(VALUES, mesh, "x", "y"), tmp_path)
    sharding = NamedSharding(mesh, spec)
    assert_shards(jaxckpt.restore(tmp_path, to=sharding), VALUES, sharding)
    assert sum(reads) == VALUES.nbytes


@pytest.mark.parametrize("compress", [False, True])
def test_a_slice_reads_only_its_blocks(compress, tmp_path, reads):
    jaxckpt.save(VALUES, tmp_path, compress=compress)
    (rows,) = NativeSource(open_store(tmp_path)).read([(0, ((100, 150), (7, 9)))])
    assert_identical(rows, VALUES[100:150, 7:9])
    assert sum(reads) <= 2 * BLOCK


def test_select_reads_only_its_leaves_and_inspect_none(tmp_path, reads):
    jaxckpt.save({"a": VALUES, "b": VALUES[0] + 1, "c": VALUES[1] + 1}, tmp_path)
    assert jaxckpt.inspect(tmp_path).nbytes == VALUES.nbytes + 8192
    assert not reads
    assert_identical(jaxckpt.restore(tmp_path, select="c"), {"c": VALUES[1] + 1})
    assert reads == [4096]


def test_small_leaves_are_read_together_and_one_keeps_little_alive(tmp_path, reads):
    jaxckpt.save(list(VALUES), tmp_path)
    tracemalloc.start()
    try:
        one = jaxckpt.restore(tmp_path)[7]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert_identical(one, VALUES[7])
    assert len(reads) <= 20
    assert held < VALUES.nbytes / 4


def test_sharded_array_is_never_gathered_and_a_restore_makes_no_second_copy(tmp_path):
    state = put(np.tile(VALUES, (8, 1)), make_mesh(x=2, y=4), "x", "y")
    jaxckpt.save(jax.numpy.ones(1), tmp_path)  # Import first.
    jaxckpt.restore(tmp_path)
    tracemalloc.start()
    try:
        jaxckpt.save(state, tmp_path)
        saving = tracemalloc.get_traced_memory()[1]
        jaxckpt.restore(tmp_path)
        restoring = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 32e6
    assert state.nbytes < restoring < state.nbytes + 64e6


def test_replicas_are_stored_once(tmp_path):
    jaxckpt.save(put(VALUES, make_mesh(x=2, y=4), "x"), tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.data")) == VALUES.nbytes


def test_restored_arrays_outlive_their_files(tmp_path):
    jaxckpt.save(jax.numpy.asarray(VALUES), tmp_path)
    first = jaxckpt.restore(tmp_path)
    for file in tmp_path.glob("*.data"):
        file.write_bytes(b"")
    jaxckpt.save(jax.numpy.zeros_like(VALUES), tmp_path)
    jaxckpt.restore(tmp_path)
    assert_identical(np.asarray(first), VALUES)
