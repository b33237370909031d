"""What the processes of a job run in `test_hosts`. Each function is one host's whole program."""

import atexit
import contextlib
import errno
import os
import signal
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import PerProcess
from jaxckpt.native import many_hosts
from jaxckpt.stores import local
from jaxckpt.stores.local import LocalStore
from tests.run.states import damage
from tests.trees import assert_identical

SPECS = {"rows": P("x"), "columns": P(None, "x"), "replicated": P()}
MATRIX = np.arange(2048 * 2048, dtype=np.float32).reshape(2048, 2048)


def mesh():
    return Mesh(np.array(jax.devices()), "x")


def spread(values, spec):
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh(), spec), values.__getitem__
    )


def assert_holds(array, values):
    assert array.shape == values.shape and array.addressable_shards
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


def small(step):
    return {"w": spread(MATRIX[:8, :8] + step, P("x")), "position": PerProcess(step + rank())}


def assert_resumes(run, step):
    state, start = run.resume(small(0))
    assert (start, state["position"]) == (step + 1, PerProcess(step + rank()))
    assert_holds(state["w"], MATRIX[:8, :8] + step)


def rank():
    return jax.process_index()


def run_programs(programs, folder):
    """Run each `program(folder, patch)` in a folder of its own, and keep the hosts in step."""
    for program in programs:
        with pytest.MonkeyPatch.context() as patch:
            program(Path(folder) / program.__name__, patch)
        together()


def together():
    multihost_utils.sync_global_devices("test")


def save_large(folder):
    state = {name: spread(MATRIX + n, spec) for n, (name, spec) in enumerate(SPECS.items())}
    extras = {"key": jax.random.key(7), "step": 3, "position": PerProcess(np.arange(rank() + 1))}
    jaxckpt.save(state | extras, folder)
    own = jaxckpt.restore(folder, select="position")["position"]
    np.testing.assert_array_equal(own.value, np.arange(rank() + 1))


def restore_large(folder):
    position = jaxckpt.restore(folder, to=mesh())["position"]
    values = [position.value] if type(position) is PerProcess else position
    assert [own.tolist() for own in values] == [list(range(n + 1)) for n in range(len(values))]
    state = jaxckpt.restore(folder, to=mesh(), select="!position")
    assert (state["step"], jax.random.key_data(state["key"]).addressable_data(0)[1]) == (3, 7)
    for n, (name, spec) in enumerate(SPECS.items()):
        assert state[name].sharding == NamedSharding(mesh(), spec)
        assert_holds(state[name], MATRIX + n)
    read, counts = local.LocalReader.read, Counter()

    def counted(file, ranges):
        counts.update([sum(buffer.nbytes for _, buffer in ranges)])
        read(file, ranges)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local.LocalReader, "read", counted)
        jaxckpt.restore(folder, to=mesh(), select="rows")
    assert counts.total() and sum(counts.elements()) <= 1.05 * MATRIX.nbytes / jax.process_count()


def resize(target, *sources):
    for source in sources:
        restore_large(source)
    save_large(target)


def values_that_differ_are_an_error_unless_marked(folder):
    for own in (rank(), np.full(3, rank()), jax.random.key(rank()), np.zeros(rank() + 1)):
        with pytest.raises(
            jaxckpt.MismatchError, match=r"different values at data/at\b.*PerProcess"
        ):
            jaxckpt.save({"same": 1, "data": {"at": own}}, folder)
    assert not folder.exists()
    jaxckpt.save(dict.fromkeys("ab" if rank() else "ba", 1), folder)
    position = {"offset": 10 * rank(), "files": ["a"] * rank(), "seen": np.full(2 + rank(), rank())}
    jaxckpt.save_async({"data": PerProcess(position)}, folder).result()
    np.testing.assert_equal(jaxckpt.restore(folder)["data"].value, position)


def pmap_state_comes_back_to_each_host(folder):
    count, traces = jax.local_device_count(), []
    step = jax.pmap(lambda w, key: (traces.append(0), w + 1, jax.random.fold_in(key, 1))[1:])
    state = step(np.ones((count, 4), np.float32), jax.random.split(jax.random.key(rank()), count))
    weights, keys = step(*state)
    if jax.process_count() > 1:
        with pytest.raises(jaxckpt.MismatchError, match="different values at 1"):
            jaxckpt.save((weights, keys), folder)
    jaxckpt.save((weights, PerProcess(keys)), folder)
    before = len(traces)
    for like in (None, (weights, PerProcess(keys))):
        got, own = jaxckpt.restore(folder, like)
        np.testing.assert_array_equal(step(got, own.value)[0], np.full((count, 4), 4))
        np.testing.assert_array_equal(jax.random.key_data(own.value), jax.random.key_data(keys))
        assert (got.sharding, len(traces)) == (weights.sharding, before)


def one_host_may_act_alone(folder):
    if rank() == 1:
        jaxckpt.save({"mine": 1}, folder, collective=False)
        assert jaxckpt.restore(folder, collective=False) == {"mine": 1}
    together()


def a_folder_that_is_not_shared_is_diagnosed(folder):
    own = folder / f"host {rank()}"
    many_hosts._VISIBLE_WITHIN = 0.2
    with pytest.raises(jaxckpt.CheckpointError, match="do not share"):
        jaxckpt.save(small(0), own)
    if rank() == 0:
        jaxckpt.save(1, own / "5", collective=False)
    for read in (jaxckpt.restore, lambda path: jaxckpt.Run(path).resume(0)):
        with pytest.raises(jaxckpt.NotFoundError, match="do not share"):
            read(own)


def a_name_that_nfs_remembers_as_absent_is_found(folder):
    """On process 1, a new folder stays out of sight until the one above it has been listed."""
    hidden, get, scandir = {str(folder / "a"), str(folder / "b")}, LocalStore.get, os.scandir

    def stale_get(store, name):
        if store.location in hidden:
            raise FileNotFoundError(errno.ENOENT, "Absent", name)
        return get(store, name)

    def listing(path):
        if str(path) in hidden:
            raise FileNotFoundError(errno.ENOENT, "Absent", path)
        if Path(path) == folder and hidden:
            hidden.remove(min(hidden))
        return scandir(path)

    many_hosts._VISIBLE_WITHIN = 5
    if rank() == 1:
        LocalStore.get, os.scandir = stale_get, listing
    jaxckpt.save(small(0), folder / "a")
    if rank() == 0:
        jaxckpt.save(7, folder / "b", collective=False)
    assert jaxckpt.restore(folder / "b") == 7
    assert len(hidden) == 2 * (rank() == 0)


@contextlib.contextmanager
def on_write(host, action):
    create = LocalStore.create

    def act_and_create(store, name, size):
        if rank() == host and name.endswith(".data"):
            action()
        return create(store, name, size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "create", act_and_create)
        yield


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def a_failed_write_raises_on_all_and_the_previous_step_is_whole(folder):
    run = jaxckpt.Run(folder, every=1000, keep_last=1)
    run.save(0, small(0))
    run.wait()
    for host in (0, 1):
        started = time.monotonic()
        with on_write(host, no_space), pytest.raises(OSError, match="No space") as failure:
            jaxckpt.save(small(1), run.path(0))
        assert failure.value.errno == errno.ENOSPC
        print(f"All raised after {time.monotonic() - started:.1f} s")
    with on_write(1, no_space), pytest.raises(OSError, match="No space"), run:
        for step in range(1, 1000):
            run.save(step, small(step), force=step == 1)
            together()
            time.sleep(0.01)
    multihost_utils.assert_equal(step)
    assert_resumes(run, 0)
    assert len({file.name.split("-")[2] for file in folder.glob("[0-9]/*-*")}) == 1


def all_fall_back_when_one_finds_damage(folder):
    with jaxckpt.Run(folder, keep_last=2, incremental=True, compress=True) as run:
        for step in range(3):
            run.save(step, small(step), metrics={"loss": rank()})
    if rank() == 0:
        damage(folder / "2")  # It picks the last file, which only the last process reads.
    together()
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert_resumes(run, 1)
    with pytest.raises(jaxckpt.MismatchError, match="rewind"):
        run.save(0, small(0))
    with run:
        run.rewind(1)
        run.save(2, small(2))
    assert_resumes(run, 2)
    assert list(run.follow(0)) == run.steps == [1, 2]


def the_clock_of_process_0_times_the_saves(folder):
    saved = []
    with jaxckpt.Run(folder, every=timedelta(days=rank(), seconds=0.05)) as run:
        for step in range(30):
            saved.append(run.save(step, small(step)))
            together()
            time.sleep(0.01 * (1 + rank()))
    multihost_utils.assert_equal(np.array(saved))
    assert run.steps == [step for step in range(30) if saved[step]] and len(run.steps) > 1


def a_signal_to_one_stops_all_at_the_same_step(folder):
    for host, lockstep in [(1, True), (0, False)]:
        with pytest.raises(SystemExit, match="143"), jaxckpt.Run(folder, every=10**6) as run:
            _, start = run.resume(small(0))
            for step in range(start, 10**5):
                if (rank(), step) == (host, start + 5):
                    os.kill(os.getpid(), signal.SIGTERM)
                together() if lockstep else time.sleep(0.001 + 0.02 * (rank() == host))
                run.save(step, small(step))
        multihost_utils.assert_equal(step)
        assert_resumes(run, step)


def long_deletions_are_not_taken_for_death(folder):
    fill_steps(folder / "run", range(4))
    jaxckpt.save(small(0), folder / "one")
    delete = LocalStore.delete

    def slowly(seconds):
        def slow(store, names):
            names = list(names)
            time.sleep(seconds * any(name.endswith(".data") for name in names))
            delete(store, names)

        return slow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXCKPT_HOST_TIMEOUT", "2")
        patch.setattr(LocalStore, "delete", slowly(4))
        jaxckpt.save(small(1), folder / "one")
        patch.setattr(LocalStore, "delete", slowly(0.8))
        assert fill_steps(folder / "run", [4, 5], keep_last=1).steps == [5]


def fill_steps(folder, steps, **rules):
    with jaxckpt.Run(folder, **rules) as run:
        for step in steps:
            run.save(step, small(step), metrics={"loss": step})
    return run


def all_see_the_same_steps_after_waiting(folder):
    delete = LocalStore.delete
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "delete", lambda *given: (time.sleep(0.2), delete(*given)))
        assert fill_steps(folder, range(2), keep_last=1).steps == [1]


def all_refuse_to_save_below_another_job(folder):
    run = fill_steps(folder, [0])
    if rank() == 0:
        jaxckpt.save(1, folder / "5", collective=False)
    with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
        run.save(1, small(1))
        run.wait()


def dicts_keep_the_order_of_process_0(folder):
    def make(keys):
        own = {key: PerProcess({"z": key * rank(), "y": np.full(2, rank())}) for key in keys}
        return {key: np.full(2, ord(key)) for key in keys} | {"own": own}

    for save in (jaxckpt.save, lambda *given: jaxckpt.save_async(*given).result()):
        save(make("abc" if rank() else "cab"), folder)
        assert_identical(jaxckpt.restore(folder), make("cab"))


def arrays_may_leave_a_process_out(folder):
    values = MATRIX[:8, :8]

    def stage(host, spec):
        devices = [device for device in jax.devices() if device.process_index == host]
        sharding = NamedSharding(Mesh(np.array(devices), "x"), spec)
        places = sharding.addressable_devices_indices_map(values.shape).items()
        parts = [jax.device_put((values + host)[where], device) for device, where in places]
        return jax.make_array_from_single_device_arrays((8, 8), sharding, parts, dtype="f4")

    def check(got, like):
        for host, name in enumerate("ab"):
            for array, original in zip(got[name], like[name], strict=True):
                assert array.sharding == original.sharding
                assert bool(array.addressable_shards) == (rank() == host)
                if rank() == host:
                    assert_holds(array, values + host)

    state = {name: [stage(host, P("x")), stage(host, P())] for host, name in enumerate("ab")}
    jaxckpt.save_async(state, folder / "own").result()
    check(jaxckpt.restore(folder / "own"), state)
    for format in ("jaxckpt", "safetensors", "orbax"):
        jaxckpt.save(state, folder / format, format=format)
        check(jaxckpt.restore(folder / format, state), state)
        whole = jaxckpt.restore(folder / format, to="numpy")
        np.testing.assert_equal(whole, {"a": [values] * 2, "b": [values + 1] * 2})
    theirs = state["b"][1].sharding
    parts = [jax.device_put(np.uint32([0, 7]), device) for device in theirs.addressable_devices]
    data = jax.make_array_from_single_device_arrays((2,), theirs, parts, dtype="u4")
    for format in ("jaxckpt", "orbax"):
        path, like = folder / f"{format} key", {"key": jax.random.wrap_key_data(data)}
        jaxckpt.save(like, path, format=format)
        assert jaxckpt.restore(path, like)["key"].sharding == theirs
        assert jaxckpt.restore(path, to="numpy")["key"] == jax.random.key(7)


def processes_that_cannot_meet_are_told_how_to(folder):
    jaxckpt.save({"own": PerProcess(1), "w": 2}, folder / str(rank()), collective=False)
    state = small(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: False)
        for call in (
            lambda: jaxckpt.save(state["w"], folder / "a"),
            lambda: jaxckpt.save({"w": state["w"]}, folder / "a", format="orbax"),
            lambda: jaxckpt.save_async(state["position"], folder / "a"),
            lambda: jaxckpt.save_async([state["position"]], folder / "a.npz"),
            lambda: jaxckpt.restore(folder / str(rank())),
        ):
            with pytest.raises(jaxckpt.CheckpointError, match=r"jax\.distributed\.initialize"):
                call()
        assert jaxckpt.restore(folder / str(rank()), select="w") == {"w": 2}
    assert not list(folder.glob("a*"))


def both_open_runs_store_the_same_steps_on_all(folder):
    first, second = (jaxckpt.Run(folder / name, every=10**6) for name in "ab")
    with pytest.raises(SystemExit, match="143"), first, second:
        for step in range(1, 10**5):
            if (rank(), step) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            together()
            first.save(step, small(step))
            second.save(step, small(step))
    multihost_utils.assert_equal(step)
    assert first.steps == [step] and second.steps in ([step], [step - 1])


def a_signal_before_the_block_is_not_lost(folder):
    jax.devices()
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"), jaxckpt.Run(folder, every=10**6) as run:
        for step in range(1, 300):
            run.save(step, small(step))
            time.sleep(0.05)
    assert run.steps == [step]
    assert fill_steps(folder, [step + 1, step + 2]).steps == [step, step + 1, step + 2]


def jax_hears_of_a_signal_inside_the_block(folder):
    with pytest.raises(SystemExit, match="143"), jaxckpt.Run(folder):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        for step in range(300):
            if reached := multihost_utils.reached_preemption_sync_point(step):
                break
            time.sleep(0.05)
    assert reached


def in_a_folder(folder, name):
    globals()[name](Path(folder, name))
    together()


def preempted(folder):
    def step_fn(state, step):
        if (rank(), step) == (1, 7):
            os.kill(os.getpid(), signal.SIGTERM)
        together()
        return small(step), None

    jaxckpt.Run(folder, every=5).loop(step_fn, small(0), 10**5)


def killed(folder, host):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    with jaxckpt.Run(folder, keep_last=1) as run:
        run.save(0, small(0))
        run.wait()
        with on_write(int(host), die):
            run.save(1, small(1))
            run.wait()


def ends_without_waiting(folder):
    run = jaxckpt.Run(folder)
    atexit.register(repr, run)  # A script's own run is a global, and lives as long.
    for step in range(2):
        run.save(step, small(step))
    return run


def shuts_jax_down_itself(folder):
    ends_without_waiting(folder).wait()
    jax.distributed.shutdown()
    time.sleep(0.5)
