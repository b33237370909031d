"""The accelerator path, on this machine's own devices.

CPU devices are said to have memory of their own. Nothing here needs more than one device.
"""

import tracemalloc
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices import transfers, uploads
from jaxckpt.devices.layouts import one_device
from jaxckpt.native import plan, write
from jaxckpt.native.read import NativeSource
from jaxckpt.sources.live import LiveSource, Snapshot
from tests import processes
from tests.devices.meshes import assert_shards, counting_compilations, make_mesh, put
from tests.trees import assert_identical

BUDGET = 1 << 20
VALUES = np.arange(1024 * 1024, dtype="f4").reshape(1024, 1024)
SAVES = [jaxckpt.save, lambda *arguments: jaxckpt.save_async(*arguments).result()]
NARROW = [jnp.bfloat16, jnp.float16, jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.float8_e3m4]


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(transfers, "in_host_memory", lambda _: False)
    monkeypatch.setattr(transfers, "HOST_BUDGET", BUDGET)
    monkeypatch.setattr(plan, "PIECE", BUDGET // 16)
    monkeypatch.setattr(plan, "FILE", BUDGET // write.MOST_WORKERS)


def grid(axis_type=AxisType.Auto):
    x, y = next((x, y) for x, y in [(2, 4), (2, 2), (2, 1), (1, 1)] if x * y <= jax.device_count())
    return make_mesh(axis_type, jax.default_backend(), x=x, y=y)


def every_pattern(dtype):
    """Return a matrix above the budget, with each bit pattern of a dtype."""
    width = np.dtype(dtype).itemsize
    return np.arange(VALUES.size * 4 // width).astype(f"u{width}").view(dtype).reshape(1024, -1)


def assert_bits(array, values):
    assert array.dtype == values.dtype and np.asarray(array).tobytes() == values.tobytes()


@pytest.fixture
def batch_sizes(monkeypatch):
    """The bytes of each read from a checkpoint. Two of them are on the host at a time."""
    sizes, read = [], NativeSource.read

    def spy(*arguments):
        found = read(*arguments)
        sizes.append(sum(values.nbytes for values in found))
        return found

    monkeypatch.setattr(NativeSource, "read", spy)
    return sizes


@pytest.fixture
def downloaded(monkeypatch):
    """The bytes of each transfer to the host."""
    sizes, start = [], transfers.Download.__init__
    monkeypatch.setattr(
        transfers.Download, "__init__", lambda *a: sizes.append(a[1].nbytes) or start(*a)
    )
    return sizes


@pytest.mark.parametrize("save", SAVES)
def test_mixed_state_comes_back(save, tmp_path):
    keys = jax.device_put(jax.random.split(jax.random.key(0), 4), NamedSharding(grid(), P("y")))
    state = [put(VALUES, grid(), "y"), jnp.asarray(VALUES), keys, jnp.asarray(1.0)]
    state += [jnp.zeros((0, 2)), jnp.arange(5).astype(jnp.int4), jnp.array([True, False])]
    save(state, tmp_path)
    restored = jaxckpt.restore(tmp_path)
    assert_identical(restored, state)
    assert [(a.sharding, a.committed) for a in restored] == [
        (a.sharding, a.committed) for a in state
    ]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("spec", [P("x"), P(None, "y"), P("y", "x")])
@pytest.mark.sampled(1)
def test_a_save_makes_one_transfer_for_each_shard_and_runs_no_program(
    save, spec, tmp_path, monkeypatch, downloaded
):
    state = [put(np.tile(VALUES, (2, 1)) + n, grid(), *spec) for n in range(2)]
    shard = state[0].addressable_shards[0].data.nbytes
    monkeypatch.setattr(transfers, "HOST_BUDGET", shard)
    with counting_compilations() as compiled:
        save(state, tmp_path)
    assert not compiled and downloaded == [shard] * (2 * state[0].nbytes // shard)
    assert_identical(jaxckpt.restore(tmp_path), state)


def test_a_shard_above_the_budget_comes_in_pieces_and_each_byte_once(tmp_path, downloaded):
    jaxckpt.save(put(VALUES, grid(), "x"), tmp_path)
    assert sum(downloaded) == VALUES.nbytes and max(downloaded) <= plan.PIECE


def test_a_replica_writes_from_few_shards():
    (spec,), everyone = LiveSource(VALUES).outline.arrays, plan.Tiling.replicated(range(4))
    own = plan.plan([spec] * 8, [everyone] * 8, process=1)
    assert set(own.table.arrays_of(own.pieces).tolist()) == {2, 3}


def test_a_snapshot_keeps_the_pinned_transfer_itself(monkeypatch):
    array, made, device_put = jnp.asarray(VALUES), [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *a: made.append(device_put(*a)) or made[-1])
    (held,) = Snapshot(LiveSource(array), [(0, None)]).read([(0, None)])
    if jax.default_backend() != "tpu":
        assert made[0].sharding.memory_kind == "pinned_host"
        assert np.shares_memory(held, np.asarray(made[0]))
    jax.jit(lambda x: x * 0, donate_argnums=0)(array).block_until_ready()
    assert_bits(held, VALUES)


def test_without_pinned_memory_the_transfer_is_a_pageable_one(tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    array = jnp.asarray(VALUES)
    monkeypatch.setattr(jax, "device_put", exhausted)
    jaxckpt.save_async(array, tmp_path).result()
    assert_bits(jaxckpt.restore(tmp_path, to="numpy"), VALUES)


@pytest.mark.parametrize("rows", [64, 1024])
@pytest.mark.parametrize(
    ("flag", "value", "usual"),
    [
        ("jax_transfer_guard", "disallow", "allow"),
        ("jax_debug_nans", True, False),
        ("jax_debug_infs", True, False),
    ],
)
@pytest.mark.sampled(2)
def test_the_settings_for_debugging_do_not_stop_a_save_or_a_restore(
    tmp_path, rows, flag, value, usual
):
    values = VALUES[:rows].copy()
    values[0, :2] = np.nan, -np.inf
    state = [put(values, grid(), "x"), jnp.asarray(values), jnp.asarray(np.nan)]
    jax.config.update(flag, value)
    try:
        for save in SAVES:
            save(state, tmp_path)
        restored = jaxckpt.restore(tmp_path)
    finally:
        jax.config.update(flag, usual)
    assert_identical(restored, state)


@pytest.mark.parametrize("spec", [P(), P("x"), P("y", "x")])
@pytest.mark.parametrize("dtype", ["f4", jnp.bfloat16])
@pytest.mark.sampled(1)
def test_array_above_the_budget_is_filled_in_parts(spec, dtype, tmp_path, batch_sizes):
    jaxckpt.save(VALUES, tmp_path)
    sharding = NamedSharding(grid(), spec)
    restored = jaxckpt.restore(tmp_path, to=sharding, dtype=dtype)
    assert_shards(restored, VALUES.astype(dtype), sharding)
    assert sum(batch_sizes) == VALUES.nbytes
    assert max(batch_sizes) <= BUDGET // 2


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.sampled(1)
def test_parts_keep_every_bit_in_both_directions(dtype, tmp_path):
    values = every_pattern(dtype)
    jaxckpt.save(put(values, grid(), None, "x"), tmp_path)
    for to in (None, jax.devices()[-1], "numpy"):
        assert_bits(jaxckpt.restore(tmp_path, to=to), values)


def test_a_shard_is_made_on_its_own_device(tmp_path, monkeypatch):
    jaxckpt.save(VALUES, tmp_path)
    insert, devices = transfers._insert, Counter()

    def spy(*arguments):
        held = (a for a in jax.live_arrays() if id(a) not in before and a.nbytes == VALUES.nbytes)
        devices.update(device for array in held for device in array.devices())
        return insert(*arguments)

    before = {id(array): array for array in jax.live_arrays()}
    monkeypatch.setattr(transfers, "_insert", spy)
    assert_bits(jaxckpt.restore(tmp_path, to=jax.devices()[-1]), VALUES)
    assert list(devices) == [jax.devices()[-1]]


def test_a_piece_of_a_large_shard_takes_no_copy_of_the_whole():
    shard = jnp.asarray(every_pattern(jnp.bfloat16))
    program = transfers._slice.lower(shard, np.zeros(2, "i4"), (8, shard.shape[1])).compile()
    assert program.memory_analysis().temp_size_in_bytes < shard.nbytes / 10


def test_a_corner_past_two_to_the_31_does_not_overflow():
    shard = jax.ShapeDtypeStruct((3 << 30,), np.uint8)
    with transfers.corner_of(((1 << 31, (1 << 31) + 4),), shard.shape) as corner:
        part = transfers._slice.eval_shape(shard, corner, (4,))
        assert jnp.asarray(corner).tolist() == [1 << 31] and part.shape == (4,)


@pytest.mark.parametrize("save", SAVES)
def test_an_array_in_host_memory_stays_off_the_device(save, tmp_path):
    pinned = one_device(jax.devices()[-1], "pinned_host")
    array = jax.device_put(VALUES, pinned)
    with counting_compilations() as compiled:
        save(array, tmp_path)
        restored = jaxckpt.restore(tmp_path)
    assert not compiled and restored.sharding == pinned
    assert_bits(restored, VALUES)


@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.sampled(1)
def test_a_device_layout_is_kept(tmp_path, rows):
    values = every_pattern(jnp.bfloat16)[:rows]
    array = jax.device_put(values, Format(Layout((1, 0)), NamedSharding(grid(), P("x"))))
    jaxckpt.save([array, array[0]], tmp_path)
    abstract = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.format)
    step = jax.jit(lambda x: x, in_shardings=array.format, out_shardings=array.format)
    for restored in (
        jaxckpt.restore(tmp_path, array, at="0"),
        jaxckpt.restore(tmp_path, abstract, at="0"),
        jaxckpt.restore(tmp_path, to=[array.format, None])[0],
        jaxckpt.to_device(values, array.format),
    ):
        assert restored.format == array.format
        assert_bits(step(restored), values)
    with pytest.raises(jaxckpt.MismatchError, match="does not have the axes"):
        jaxckpt.restore(tmp_path, to=array.format)
    open_order = Format(None, array.sharding)
    assert jaxckpt.restore(tmp_path, at="0", to=open_order).sharding == array.sharding


def test_a_reduced_spec_is_kept(tmp_path):
    mesh = grid(AxisType.Explicit)
    sharding = NamedSharding(mesh, P("x", reduced={"y"}))
    array = jax.device_put(VALUES[:8], sharding)
    jaxckpt.save([array, jnp.copy(array)], tmp_path)
    with jax.set_mesh(mesh):
        abstract = jax.eval_shape(lambda: [array, array + 0])
        for like, to in [(None, None), (None, mesh), (None, sharding), (abstract, None)]:
            for restored in jaxckpt.restore(tmp_path, like, to=to):
                assert jax.typeof(restored) == jax.typeof(array)
                assert_bits(restored, VALUES[:8])


@pytest.mark.slow
def test_a_backend_may_have_another_name_than_its_platform(tmp_path):
    code = """
        import sys, jax, numpy as np, jaxckpt
        from jax._src import xla_bridge

        mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
        rows = jax.sharding.NamedSharding(mesh, jax.P("x"))
        state = jax.device_put([np.ones(4), np.ones(2)], [rows, jax.devices()[1]])
        xla_bridge._backends["proxy"] = xla_bridge._backends.pop("cpu")
        xla_bridge.get_backend.cache_clear()
        jaxckpt.save(state, sys.argv[1])
        print([a.sharding == b.sharding for a, b in zip(jaxckpt.restore(sys.argv[1]), state)])
    """
    assert processes.run(code, tmp_path, devices=2) == "[True, True]\n"


@pytest.mark.parametrize("spec", [None, "one", P(), P("y"), P("y", "x")])
def test_the_private_upload_gives_what_the_public_one_does(tmp_path, monkeypatch, spec):
    to = NamedSharding(grid(), spec) if isinstance(spec, P) else spec and jax.devices()[-1]
    state = list(jax.device_put(list(VALUES[:24, :8].reshape(3, 8, 8))))
    jaxckpt.save(state, tmp_path)
    made, private = [], uploads.batched_device_put

    def restore():
        restored = jaxckpt.restore(tmp_path, to=to)
        assert_identical(restored, state)
        return [
            (jax.typeof(a), a.format, a.committed, [s.device for s in a.addressable_shards])
            for a in restored
        ]

    def upload_and_count(*arguments):
        made.append(private(*arguments))
        return made[-1]

    monkeypatch.setattr(uploads, "batched_device_put", upload_and_count)
    fast = restore()
    monkeypatch.setattr(uploads.Uploader, "put", uploads.Uploader._put_publicly)
    assert fast == restore()
    assert len(made) == 2


def test_many_arrays_go_in_batches(tmp_path, batch_sizes):
    state = list(VALUES.reshape(64, -1))
    jaxckpt.save(state, tmp_path)
    assert_identical(jaxckpt.restore(tmp_path, to=jax.devices()[0]), jax.device_put(state))
    assert sum(batch_sizes) == VALUES.nbytes
    assert state[0].nbytes < max(batch_sizes) <= BUDGET // 2


@pytest.mark.slow
def test_restore_lets_go_of_the_host_copies(tmp_path):
    jaxckpt.save(np.tile(VALUES, (8, 1)), tmp_path)
    jaxckpt.restore(tmp_path, to=jax.devices()[0])  # Compile first.
    tracemalloc.start()
    try:
        restored = jaxckpt.restore(tmp_path, to=jax.devices()[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < restored.nbytes / 2
