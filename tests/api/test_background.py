import asyncio
import concurrent.futures
import errno
import gc
import threading
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.runtime import context, save_queue
from jaxckpt.sources.live import Snapshot
from tests import processes
from tests.run.states import before_each_commit, full_disk, slow_disk, state_of
from tests.trees import assert_identical


@pytest.mark.parametrize("name", ["own", "file.npz", "file.safetensors", "file.msgpack"])
def test_once_it_returns_everything_may_be_donated_or_changed(tmp_path, name):
    values = np.arange(8192, dtype=np.float32)
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), "x"), P("x"))
    on_devices = {"one": jnp.asarray(values) + 0, "all": jax.device_put(values.copy(), sharding)}
    state, metadata = on_devices | {"numpy": values.copy()}, {"seen": [1]}
    with slow_disk():
        jaxckpt.save_async(0, tmp_path / "ahead in the queue")
        future = jaxckpt.save_async(state, tmp_path / name, metadata=metadata)
        jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(on_devices)
        assert on_devices["one"].is_deleted() and on_devices["all"].is_deleted()
        state["numpy"][:] = 0
        state.clear()
        metadata["seen"].append(2)
        assert isinstance(future, concurrent.futures.Future) and not future.done()
    assert future.result() is None
    restored = jaxckpt.restore(tmp_path / name, to="numpy")
    assert_identical(dict(sorted(restored.items())), dict.fromkeys(["all", "numpy", "one"], values))
    assert name != "own" or jaxckpt.inspect(tmp_path / name).metadata == {"seen": [1]}


def test_saves_to_one_path_keep_their_order_and_readers_wait_for_them(tmp_path):
    found = []
    jaxckpt.save(state_of(0), tmp_path)
    with before_each_commit(lambda folder: found.append(jaxckpt.restore(folder)["step"])):
        futures = [jaxckpt.save_async(state_of(step), tmp_path) for step in range(1, 6)]
        assert jaxckpt.restore(tmp_path)["step"] == 5
    assert (found, [future.result() for future in futures]) == ([0, 1, 2, 3, 4], [None] * 5)


def test_a_blocking_save_comes_after_those_in_the_queue(tmp_path):
    with slow_disk() as release:
        first = jaxckpt.save_async(state_of(1), tmp_path / "a")
        second = jaxckpt.save_async(state_of(2), tmp_path / "b")
        (tmp_path / "link").symlink_to(tmp_path)
        release.set()
        jaxckpt.save(state_of(3), tmp_path / "link/b")
    concurrent.futures.wait([first, second])
    assert jaxckpt.restore(tmp_path / "b")["step"] == 3


def test_a_base_may_still_be_in_the_queue(tmp_path):
    with slow_disk():
        jaxckpt.save_async(state_of(1), tmp_path / "a")
        future = jaxckpt.save_async(state_of(1), tmp_path / "b", base=tmp_path / "a")
    future.result()
    assert [file.stat().st_nlink for file in tmp_path.glob("b/*.data")] == [2]


@pytest.mark.parametrize(("spare", "copies"), [(1 << 30, 2), (1000, 1)])
def test_saves_that_come_faster_than_the_disk_wait_for_room(tmp_path, monkeypatch, spare, copies):
    monkeypatch.setattr(save_queue, "SPARE_BYTES", spare)
    futures, waiting = [], []

    def count_copies(_):
        threading.Event().wait(0.05)
        waiting.append(len(futures) - len(waiting))

    with before_each_commit(count_copies):
        for step in range(6):
            futures.append(jaxckpt.save_async(state_of(step), tmp_path))
        futures[-1].result()
    assert max(waiting) <= copies


def test_futures_that_are_kept_hold_no_state_no_copy_and_no_thread(tmp_path):
    size = 900_000  # A larger file is written through a buffer, which is no copy of the state.
    jaxckpt.save_async(np.ones(size, "u1"), tmp_path).result()  # Import first.
    tracemalloc.start()
    try:
        with slow_disk():
            kept = [jaxckpt.save_async(np.ones(size, "u1"), tmp_path)]
            while_saving, _ = tracemalloc.get_traced_memory()
        assert kept[0].exception() is None
        with full_disk():
            kept.append(jaxckpt.save_async(np.ones(size, "u1"), tmp_path))
            assert kept[1].exception() is not None
        for thread in threading.enumerate():
            if thread.name.startswith("jaxckpt"):
                thread.join(60)
                assert not thread.is_alive()
        gc.collect()
        afterwards, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert while_saving >= size > afterwards


def test_the_error_of_a_stalled_save_holds_no_copy_of_the_state(tmp_path, monkeypatch):
    copies = []
    read = Snapshot.read

    def read_and_stall(snapshot, requests):
        arrays = read(snapshot, requests)
        copies.extend(map(weakref.ref, arrays))
        raise context.StalledError

    monkeypatch.setattr(Snapshot, "read", read_and_stall)
    error = jaxckpt.save_async(np.ones(1000), tmp_path).exception()
    assert "stalled for half a day" in str(error)
    gc.collect()
    assert copies and all(copy() is None for copy in copies)


def test_a_failure_is_in_the_future_and_later_saves_go_on(tmp_path):
    jaxckpt.save(state_of(0), tmp_path)
    with full_disk(), pytest.raises(OSError, match=str(tmp_path)) as failure:
        jaxckpt.save_async(state_of(1), tmp_path).result()
    assert (failure.value.errno, jaxckpt.restore(tmp_path)["step"]) == (errno.ENOSPC, 0)
    assert isinstance(jaxckpt.save_async(1, tmp_path, overwrite=False).exception(), FileExistsError)
    jaxckpt.save_async(state_of(2), tmp_path).result()
    assert jaxckpt.restore(tmp_path)["step"] == 2


def test_a_leaf_that_cannot_be_stored_raises_at_once_and_blocks_nothing(tmp_path):
    for _ in range(3):
        with pytest.raises(jaxckpt.UnsupportedError, match="lock"):
            jaxckpt.save_async({"lock": threading.Lock()}, tmp_path)
    jaxckpt.save_async(1, tmp_path).result(60)


def test_a_future_can_be_awaited_cannot_be_cancelled_and_may_save_from_its_callback(tmp_path):
    async def main():
        with slow_disk():
            future = jaxckpt.save_async(1, tmp_path / "a")
            future.add_done_callback(
                lambda _: [jaxckpt.save_async(n, tmp_path / "b") for n in range(4)] and queued.set()
            )
            assert not future.cancel()
        await asyncio.wrap_future(future)

    queued = threading.Event()
    asyncio.run(main())
    assert queued.wait(60)
    assert (jaxckpt.restore(tmp_path / "a"), jaxckpt.restore(tmp_path / "b")) == (1, 3)


ENDS_WITHOUT_WAITING = """
    import atexit, errno, sys, threading
    import jaxckpt
    from jaxckpt.stores.local import LocalStore

    publish = LocalStore.publish

    def publish_after_the_script(store, *arguments, **options):
        if threading.current_thread() is not threading.main_thread() and "seen" not in str(store):
            threading.main_thread().join()
        if "full" in str(store):
            raise OSError(errno.ENOSPC, "No space left on device", str(store))
        publish(store, *arguments, **options)

    LocalStore.publish = publish_after_the_script
    atexit.register(print, "The user's exit handler ran.")
"""


def end_without_waiting(code, folder):
    result = processes.finish(processes.start(f"{ENDS_WITHOUT_WAITING}{code}", cwd=folder))
    assert result.stdout == "The user's exit handler ran.\n"
    return result


@pytest.mark.slow
def test_pending_saves_finish_at_exit_and_a_failure_that_was_seen_is_not_repeated(tmp_path):
    code = """
    assert jaxckpt.save_async(0, "full, seen").exception()
    atexit.register(jaxckpt.save_async, 3, "from a handler")
    jaxckpt.save_async(1, "plain")
    jaxckpt.Run("run").save(0, 2)
    """
    result = end_without_waiting(code, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert [jaxckpt.restore(tmp_path / n) for n in ("plain", "run", "from a handler")] == [1, 2, 3]


@pytest.mark.parametrize(
    "code",
    [
        "jaxckpt.save_async(1, 'full'); sys.exit(0)",
        "jaxckpt.Run('full').save(0, 1)",
        "atexit.register(lambda: jaxckpt.save_async(1, 'full'))",
    ],
)
@pytest.mark.system
def test_a_failure_at_exit_is_printed_and_sets_the_status(tmp_path, code):
    log = "log = open('log', 'w'); log.write('never closed')"
    result = end_without_waiting(f"    {log}; {code}", tmp_path)
    assert (tmp_path / "log").read_text() == "never closed"
    assert result.returncode == 1
    assert result.stderr.count("jaxckpt: the save to") == 1
    assert f"{tmp_path}/full" in result.stderr and "No space left" in result.stderr


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_wait_with_a_time_limit_ends_and_leaves_the_save_running(tmp_path, timeout):
    with slow_disk():
        future = jaxckpt.save_async({"n": 1}, tmp_path)
        with pytest.raises(TimeoutError):
            future.result(timeout)
        assert future.running() and not (future.done() or future.cancel())
    assert future.result(60) is None and future.done()


@pytest.mark.parametrize("name", ["a.safetensors", "a.msgpack", "a.npz"])
def test_a_leaf_that_an_export_cannot_hold_raises_at_once(tmp_path, name):
    with pytest.raises(jaxckpt.UnsupportedError, match="cannot hold 1 leaf"):
        jaxckpt.save_async({"w": np.ones(2), "n": 2**70}, tmp_path / name)
    assert list(tmp_path.iterdir()) == []
