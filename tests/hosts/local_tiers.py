"""The programs of `test_local_tier`. Each runs on four processes that have two devices each.

A block that ends with an exception leaves its local steps behind, and a new `Run` in the same
processes stands for the job's restart. Where a run has no durable step, all that a resume returns
must have come from the local folders.
"""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import CheckpointWarning, MismatchError, PerProcess
from jaxckpt.hosts import exchange
from jaxckpt.localtier import copies, peers
from jaxckpt.localtier.folder import Site
from jaxckpt.run import local_attempt
from jaxckpt.stores.local import LocalStore
from tests.hosts.jobs import no_space, rank, together
from tests.hosts.standing_job import wait_until
from tests.run.states import before_each_commit
from tests.trees import assert_identical

IN_ORDER = (0, 1, 2, 3)
REVERSED = (3, 2, 1, 0)
NEVER = 10**6
MATRIX = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
ALL = ("host", "device")
PROGRAMS = []


def program(function):
    """Make a test of `function(folders, patch)`."""
    PROGRAMS.append(function)
    return function


def perform(function, folder):
    with pytest.MonkeyPatch.context() as patch:
        function(Folders(folder), patch)
    together()


class _CrashError(Exception):
    pass


@contextlib.contextmanager
def crashing(run):
    with contextlib.suppress(_CrashError), run:
        yield run
        run.wait()
        raise _CrashError
    together()


@contextlib.contextmanager
def warning_of(*texts):
    """Require that the block warns once for each text, and of nothing else."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    given = [str(one.message) for one in caught if one.category is CheckpointWarning]
    assert len(given) == len(texts), given
    assert all(text in message for text, message in zip(texts, given, strict=True)), given


class Folders:
    """The durable folder of a run, and local ones by number."""

    def __init__(self, root):
        self.root = root
        self.durable = root / "durable"

    def local(self, number):
        return self.root / f"local {number}"

    def run(self, numbers=IN_ORDER, **options):
        """Return a run in which each process has one of the numbered folders."""
        options = {"every": NEVER, "local_every": 1} | options
        return jaxckpt.Run(self.durable, local=self.local(numbers[rank()]), **options)

    def leave(self, states, numbers=IN_ORDER, **options):
        """Save some states as the steps from 1 on, and crash."""
        with crashing(self.run(numbers, **options)) as run:
            for step, state in enumerate(states, 1):
                assert run.save(step, state)

    def steps_in(self, number):
        return sorted(int(path.name.split("-")[0]) for path in self.local(number).glob("*/*"))

    def flip_a_bit(self, number, step, data):
        """Damage the first place where a folder has some bytes."""
        together()
        if rank() == 0:
            files = sorted(self.local(number).glob(f"*/{step}-*/*.data"))
            file = next(file for file in files if data in file.read_bytes())
            content = bytearray(file.read_bytes())
            content[content.index(data)] ^= 1
            file.write_bytes(content)
        together()


def lay_out(values, spec, shape=(4, 2), order=slice(None)):
    devices = np.array(jax.devices())[order].reshape(shape)
    sharding = NamedSharding(Mesh(devices, ALL), spec)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, values.dtype)


def blank(state):
    """Return a template that has none of a state's values."""

    def zeros(leaf):
        if isinstance(leaf, jax.Array):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else type(leaf)()

    return jax.tree.map(zeros, state)


def assert_same(got, expected):
    """Compare two trees bit for bit, as far as this process can see them."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True
    ):
        if isinstance(other, jax.Array):
            assert one.sharding.is_equivalent_to(other.sharding, other.ndim), path
            one = [shard.data for shard in one.addressable_shards]
            other = [shard.data for shard in other.addressable_shards]
        assert_identical(one, other, jax.tree_util.keystr(path))


def assert_resumes(run, step, expected, **options):
    state, start = run.resume(blank(expected), **options)
    assert start == step + 1, start
    assert_same(state, expected)


def assert_is_durable(folders, step, expected):
    assert_same(jaxckpt.restore(folders.durable / str(step), blank(expected)), expected)


def make_durable(run, step, like, **options):
    """Upload a local step as it lies in the folders, as a loop does that has no step left."""
    run.loop(None, blank(like), step + 1, **options)
    together()


def on_all_hosts(value):
    return multihost_utils.process_allgather(np.asarray(value)).tolist()


def assert_agreed(value):
    values = on_all_hosts(value)
    assert values == [values[0]] * len(values), values


def sharded(step):
    return {"w": lay_out(MATRIX + step, P(ALL)), "step": step}


def rows_of(process, step):
    """Return some bytes that only one process has of `sharded`."""
    return (MATRIX + step)[64 * process + 5].tobytes()


def spy_on_collectives(patch):
    """Return a list that gets the receivers of each collective, which are None for all to all."""
    calls = []
    collective = exchange._collective

    def note(mesh, receivers, sent):
        calls.append(receivers)
        return collective(mesh, receivers, sent)

    patch.setattr(exchange, "_collective", note)
    return calls


@contextlib.contextmanager
def full_local_disk(folders, number):
    create = LocalStore.create

    def refuse(store, name, size):
        if Path(store.location).is_relative_to(folders.local(number)):
            no_space()
        return create(store, name, size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "create", refuse)
        yield


# --- Other meshes, and what travels ---


@program
def nothing_travels_if_every_host_has_its_own_folder_back(folders, patch):
    calls = spy_on_collectives(patch)
    folders.leave([sharded(1)])
    assert_resumes(folders.run(), 1, sharded(1))
    assert calls == []


@program
def rows_become_columns_in_many_rounds_from_all_to_all(folders, patch):
    folders.leave([{"a": lay_out(MATRIX, P(ALL)), "b": lay_out(-MATRIX, P(ALL))}])
    patch.setattr(exchange, "_ROUND", 10_000)
    patch.setattr(peers, "_ROUND_BYTES", 40_000)
    calls = spy_on_collectives(patch)
    columns = {"a": lay_out(MATRIX, P(None, ALL)), "b": lay_out(-MATRIX, P(None, ALL))}
    assert_resumes(folders.run(REVERSED), 1, columns)
    assert calls.count(None) > 4, calls


@program
def any_layout_may_be_resumed_from_any_other(folders, patch):
    shuffled = [5, 0, 3, 6, 1, 4, 7, 2]
    layouts = [
        lay_out(MATRIX, P(ALL)),
        lay_out(MATRIX, P("device", "host")),
        lay_out(MATRIX, P("host"), shape=(2, 4)),
        lay_out(MATRIX, P(None, "device"), shape=(2, 4), order=shuffled),
        lay_out(MATRIX, P()),
        MATRIX,
    ]
    pairs = list(itertools.product(layouts, repeat=2))
    # Equal objects would be saved once, as tied weights.
    folders.leave([[saved + 0 for saved, _ in pairs]], local_copies=2)
    wanted = [wanted + 0 for _, wanted in pairs]
    assert_resumes(folders.run((2, 4, 0, 1)), 1, wanted)


@program
def hosts_may_want_unequal_amounts(folders, patch):
    """Only process 3 has a new disk, so the others have finished while it still asks."""
    patch.setattr(exchange, "_ROUND", 20_000)
    patch.setattr(peers, "_ROUND_BYTES", 40_000)
    state = [lay_out(MATRIX + number, P(ALL)) for number in range(3)]
    folders.leave([state], local_copies=2)
    assert_resumes(folders.run((0, 1, 2, 4)), 1, state)


@program
def replicas_count_as_copies(folders, patch):
    sent = []
    swap = copies.exchange

    def note(turns, outgoing, *arguments):
        sent.append(sum(len(part) for parts in outgoing.values() for part in parts))
        return swap(turns, outgoing, *arguments)

    patch.setattr(copies, "exchange", note)
    state = {
        "everywhere": lay_out(MATRIX, P()),
        "on each host": lay_out(MATRIX + 1, P("device")),
        "on two hosts": lay_out(MATRIX + 2, P("host"), shape=(2, 4)),
        "numpy": MATRIX + 3,
    }
    folders.leave([state], local_copies=2)
    assert sum(sent) < 2000, sent  # Only the description of the state has been sent.
    stored = sum(file.stat().st_size for file in folders.root.glob("local */*/*/*.data"))
    assert stored == pytest.approx(2 * len(state) * MATRIX.nbytes, rel=0.02), stored
    for lost in IN_ORDER:
        numbers = [4 if number == lost else number for number in IN_ORDER]
        assert_resumes(folders.run(numbers), 1, state)


@program
def replicas_within_one_host_do_not_count(folders, patch):
    pairs = (0, 0, 1, 1)
    state = [lay_out(MATRIX, P("host"), shape=(2, 4)), lay_out(MATRIX, P("host"))]
    folders.leave([state], pairs, local_copies=2)
    assert_resumes(folders.run((0, 0, 2, 2)), 1, state)
    assert_resumes(folders.run((2, 3, 4, 1)), 1, state)


@program
def a_host_with_most_processes_has_its_copies_elsewhere(folders, patch):
    folders.leave([sharded(1)], (0, 0, 0, 1), local_copies=2)
    assert_resumes(folders.run((2, 2, 2, 1)), 1, sharded(1))
    assert_resumes(folders.run((0, 0, 0, 2)), 1, sharded(1))


@program
def the_second_copy_goes_to_another_machine_and_not_just_another_folder(folders, patch):
    patch.setattr(local_attempt, "site_of", lambda _, index: Site(f"{index // 2}", f"{index}"))
    folders.leave([with_own(1)], local_copies=2)
    assert_resumes(folders.run((4, 5, 2, 3)), 1, with_own(1))
    assert_resumes(folders.run((0, 1, 4, 5)), 1, with_own(1))


@program
def every_kind_of_leaf_travels_bit_for_bit(folders, patch):
    patch.setattr(exchange, "_ROUND", 30_000)
    all_halves = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    all_bytes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    nans = (np.arange(64, dtype=np.uint32) + 0x7F800001).view(np.float32)
    words = lay_out(np.arange(16, dtype=np.uint32).reshape(8, 2), P(ALL))
    record = np.array([(1, 2.5), (3, np.nan)], [("count", ">i2"), ("mean", "<f8")])

    def odd_leaves():
        return {
            "big-endian": np.arange(7, dtype=">f8") + rank(),
            "record": record[: 1 + rank() % 2].copy(),
            "times": np.array([rank()], "datetime64[s]"),
            "text": np.array(["a" * rank(), "é"]),
            "empty": np.zeros((0, rank())),
            "key": jax.random.key(rank()),
        }

    state = {
        "bfloat16": lay_out(all_halves.view(jnp.bfloat16), P(ALL)),
        "float8": lay_out(all_bytes.view(jnp.float8_e5m2), P(None, ALL)),
        "int4": lay_out((all_bytes % 8).astype(jnp.int4), P(ALL)),
        "bool": lay_out(np.arange(24) % 5 == 0, P(ALL)),
        "complex": lay_out(np.arange(8, dtype=np.complex64) * 1j, P(ALL)),
        "signalling": lay_out(nans, P(ALL)),
        "keys": jax.random.wrap_key_data(words),
        "one byte each": lay_out(np.arange(8, dtype=np.int8), P(ALL)),
        "scalar": lay_out(np.array(2.5, np.float32), P()),
        "empty": lay_out(np.zeros((8, 0), np.float32), P(ALL)),
        "big-endian": np.arange(5, dtype=">u4"),
        "record": record,
        "fortran": np.asfortranarray(MATRIX[:3, :5]),
        "own": PerProcess(odd_leaves()),
        "plain": [7, 2.5, "text"],
    }
    folders.leave([state], local_copies=2)
    assert_resumes(folders.run((4, 3, 1, 2)), 1, state)
    make_durable(folders.run((2, 0, 4, 1)), 1, state)
    assert_is_durable(folders, 1, state)


@program
def a_state_without_arrays_is_a_step_too(folders, patch):
    state = {"count": 3, "own": PerProcess(rank())}
    folders.leave([state], local_copies=2)
    assert_resumes(folders.run((4, 3, 1, 2)), 1, state)
    make_durable(folders.run(REVERSED), 1, state)
    assert_is_durable(folders, 1, state)


@program
def arrays_may_leave_processes_out(folders, patch):
    state = {"first": lay_out(MATRIX, P(ALL), (1, 2), slice(2)), "step": 1}
    folders.leave([state], local_copies=2)
    assert_resumes(folders.run((4, 2, 3, 1)), 1, state)


# --- Each process's own values ---


def with_own(step):
    own = {"seen": np.arange(1 + 1000 * rank()) + step, "name": f"process {rank()}"}
    return sharded(step) | {"own": PerProcess(own)}


@program
def own_values_follow_the_process_and_not_the_folder(folders, patch):
    folders.leave([with_own(1)])
    assert_resumes(folders.run((1, 2, 3, 0)), 1, with_own(1))
    make_durable(folders.run(REVERSED), 1, with_own(1))
    assert_is_durable(folders, 1, with_own(1))


@program
def own_values_outlive_their_folder_with_two_copies(folders, patch):
    folders.leave([with_own(1)], local_copies=2)
    assert_resumes(folders.run((0, 1, 2, 4)), 1, with_own(1))
    make_durable(folders.run((4, 1, 2, 3)), 1, with_own(1))
    assert_is_durable(folders, 1, with_own(1))


@program
def a_step_without_one_owners_values_is_not_whole(folders, patch):
    with crashing(folders.run()) as run:
        run.save(1, {"own": PerProcess(10 + rank())}, force=True)
        run.save(2, {"own": PerProcess(20 + rank())})
    with warning_of("step 2 is not whole, so the run resumes from durable", "step 1 is not whole"):
        assert_resumes(folders.run((0, 1, 4, 3)), 1, {"own": PerProcess(10 + rank())})


def leave_own_values_in_one_folder(folders, patch):
    folders.leave([with_own(1) | {"equal": PerProcess(np.arange(3))}], (0, 0, 0, 0))


# --- Folders that processes share ---


@program
def all_processes_may_share_one_folder(folders, patch):
    calls = spy_on_collectives(patch)
    with warning_of("no second host for local_copies=2"):
        folders.leave(map(with_own, range(1, 8)), (0, 0, 0, 0), every=3, local_copies=2)
    assert folders.steps_in(0) == [6, 7], folders.steps_in(0)
    columns = with_own(7) | {"w": lay_out(MATRIX + 7, P(None, ALL))}
    with folders.run((0, 0, 0, 0)) as run:
        assert_resumes(run, 7, columns)
        run.save(8, with_own(8))
    together()
    assert calls == []
    assert (run.steps, list(folders.local(0).iterdir())) == ([3, 6, 8], [])
    assert_is_durable(folders, 8, with_own(8))


@program
def damage_in_a_shared_folder_is_made_good_from_the_other(folders, patch):
    pairs = (0, 0, 1, 1)
    folders.leave([sharded(1)], pairs, local_copies=2)
    folders.flip_a_bit(0, 1, rows_of(1, 1))
    with warnings.catch_warnings(action="ignore", category=CheckpointWarning):
        for numbers in (pairs, (1, 1, 0, 0), (0, 2, 0, 1)):
            assert_resumes(folders.run(numbers), 1, sharded(1))
        make_durable(folders.run(pairs), 1, sharded(1))
    assert_is_durable(folders, 1, sharded(1))


# --- The arguments of resume and of uploads ---


@program
def a_donated_template_survives_a_damaged_step(folders, patch):
    folders.leave([sharded(1), sharded(2)])
    folders.flip_a_bit(2, 2, rows_of(2, 2))
    for read_once in (False, True):
        like = sharded(0)
        with warning_of("step 2 is not whole, so the run resumes from local step 1"):
            state, start = folders.run(REVERSED).resume(like, donate=True, read_once=read_once)
        assert start == 2 and like["w"].is_deleted()
        assert_same(state, sharded(1))


@program
def read_once_gives_every_host_its_replica(folders, patch):
    state = {"everywhere": lay_out(MATRIX, P()), "numpy": MATRIX + 1}
    folders.leave([state])
    assert_resumes(folders.run(REVERSED), 1, state, read_once=True)


@program
def a_template_that_fits_on_all_but_one_is_refused_on_all(folders, patch):
    folders.leave([with_own(1)])
    like = blank(with_own(1))
    if rank() == 2:
        like["own"].value["more"] = 1
    with pytest.raises(MismatchError, match=r"(?s)Local step 1 .*own/value/more"):
        folders.run(REVERSED).resume(like)
    assert_resumes(folders.run(REVERSED), 1, with_own(1))


@program
def scan_goes_on_from_a_local_step_and_saves_to_both_tiers(folders, patch):
    def add_step(state, step):
        return {"w": state["w"] + step}, None

    def after(step):
        return {"w": lay_out(MATRIX + sum(range(step + 1)), P(ALL))}

    folders.leave([after(1), after(2)])
    run = folders.run(REVERSED, every=5, local_every=2, local_copies=2)
    with crashing(run):
        state, _ = run.scan(add_step, blank(after(0)), 10, init=lambda: pytest.fail("It is new."))
    assert_same(state, after(9))
    assert (run.steps, folders.steps_in(rank())) == ([5, 9], [8, 9])
    assert_resumes(folders.run((4, 1, 2, 3)), 9, after(9))


def _frozen_and_trained(step):
    return with_own(step) | {"frozen": lay_out(np.tile(-MATRIX, (8, 1)), P(ALL))}


def _bytes_in(folder):
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*.data")}.values()
    )


def _upload_three_steps(folders, **options):
    """Steps 1 and 2 are uploaded by the job that saves them, and step 3 after a restart."""
    with crashing(folders.run(local_copies=2, **options)) as run:
        for step in (1, 2, 3):
            run.save(step, _frozen_and_trained(step), force=step < 3)
    make_durable(folders.run((3, 4, 1, 0), **options), 3, _frozen_and_trained(3))
    for step in (1, 2, 3):
        assert_is_durable(folders, step, _frozen_and_trained(step))


@program
def incremental_uploads_store_what_is_frozen_once(folders, patch):
    _upload_three_steps(folders, incremental=True)
    assert _bytes_in(folders.durable) < (8 + 3 + 1) * MATRIX.nbytes, _bytes_in(folders.durable)


@program
def uploads_are_compressed(folders, patch):
    _upload_three_steps(folders, compress=True)
    for step in "123":
        assert _bytes_in(folders.durable / step) < 0.7 * 9 * MATRIX.nbytes


@program
def an_upload_takes_a_damaged_piece_from_the_other_holder(folders, patch):
    with crashing(folders.run(local_copies=2)) as run, warning_of("Another copy was read"):
        _damage_step_2_before_its_upload(folders, run)
        run.wait()
    assert run.steps == [1, 2], run.steps
    assert_is_durable(folders, 2, with_own(2))

    # Each host finds its own pieces among the second copies, so the resume reads no original.
    folders.flip_a_bit(2, 3, rows_of(2, 3))
    with warning_of("Another copy was read"):
        make_durable(folders.run((1, 2, 3, 0)), 3, with_own(3))
    assert_is_durable(folders, 3, with_own(3))


@program
def a_block_whose_last_step_cannot_be_read_back_raises_on_all(folders, patch):
    with pytest.raises(jaxckpt.CorruptError, match="step 2 is not durable"), folders.run() as run:
        run.save(1, sharded(1), force=True)
        run.save(2, sharded(2))
        run.wait()
        folders.flip_a_bit(1, 2, rows_of(1, 2))
    assert run.steps == [1], run.steps


def _damage_step_2_before_its_upload(folders, run):
    go_on = threading.Event()
    with before_each_commit(lambda _: go_on.wait(60)):
        run.save(1, with_own(1), force=True)
        run.save(2, with_own(2), force=True)
        run.save(3, with_own(3))  # This waits until step 2 is in the local folders.
        folders.flip_a_bit(1, 2, rows_of(1, 2))
        go_on.set()


# --- What goes wrong on one host ---


@program
def a_full_disk_on_one_host_warns_on_all_and_durable_saves_go_on(folders, patch):
    with crashing(folders.run(every=3, local_copies=2)) as run:
        run.save(1, sharded(1))
        run.wait()
        why = f"Step 2 is not saved locally, because on process 2, {folders.local(2)} cannot be"
        with full_local_disk(folders, 2), warning_of(why):
            for step in range(2, 8):
                run.save(step, sharded(step))
            run.wait()
        assert folders.steps_in(rank()) == [1], folders.steps_in(rank())
        run.save(8, sharded(8))
    for step in (3, 6):
        assert_is_durable(folders, step, sharded(step))
    assert_resumes(folders.run(REVERSED), 8, sharded(8))


@program
def a_local_folder_that_is_a_file_on_one_host_leaves_the_durable_tier(folders, patch):
    run = folders.run(every=2, local_copies=2)
    if rank() == 1:
        shutil.rmtree(folders.local(1), ignore_errors=True)
        folders.local(1).touch()
    with warning_of("Step 1 is not saved locally, because on process 1"), run:
        for step in (1, 2):
            run.save(step, sharded(step))
    assert_is_durable(folders, 2, sharded(2))


@program
def a_folder_that_is_wiped_in_mid_run_is_filled_again(folders, patch):
    with crashing(folders.run()) as run:
        run.save(1, sharded(1))
        run.wait()
        if rank() == 3:
            shutil.rmtree(folders.local(3))
        with warning_of(f"on process 3, {folders.local(3)} has lost step 1"):
            run.save(2, sharded(2))
            run.wait()
    assert_resumes(folders.run(REVERSED), 2, sharded(2))


@program
def a_piece_that_one_host_cannot_read_back_makes_a_later_step_due_on_all(folders, patch):
    with folders.run() as run, warning_of("Step 2 is not durable, because its local copy"):
        _damage_step_2_before_its_upload(folders, run)
        run.path(2)  # This waits for the uploads.
        for step in range(4, 8):
            run.save(step, sharded(step))
            together()
        run.wait()
    first, in_its_place, *_ = run.steps
    assert first == 1 and 4 <= in_its_place < 7, run.steps
    assert_is_durable(folders, in_its_place, sharded(in_its_place))


@program
def hosts_whose_uploads_fail_in_different_ways_all_raise_the_gravest(folders, patch):
    create = LocalStore.create
    code = errno.EACCES if rank() == 2 else errno.EIO

    def refuse_step_2(store, name, size):
        if store.location == str(folders.durable / "2") and name.endswith(".data"):
            # None may fail before all have come here, or they would hear of its error first.
            (folders.root / f"{rank()} is writing").touch()
            wait_until(lambda: len(list(folders.root.glob("* is writing"))) == 4)
            raise OSError(code, os.strerror(code))
        return create(store, name, size)

    patch.setattr(LocalStore, "create", refuse_step_2)
    with pytest.raises(PermissionError), folders.run(every=1) as run:
        for step in range(1, 100):
            run.save(step, sharded(step))
    assert_agreed(step)
    assert step < 99 and 2 not in run.steps


@program
def states_that_differ_are_refused_on_all_and_the_step_before_stays(folders, patch):
    for step, local_copies, force in [(1, 1, False), (2, 1, True), (3, 2, False), (4, 2, True)]:
        with crashing(folders.run(local_copies=local_copies)) as run:
            run.resume(sharded(0))
            run.save(step, sharded(step))
            for odd in ({"step": -rank()}, {"more": np.ones(1)} if rank() == 3 else {}):
                with pytest.raises(MismatchError, match=r"step|more"):
                    run.save(step + 1, sharded(step + 1) | odd, force=force)
                    run.wait()
        assert_resumes(folders.run(), step, sharded(step))
    assert run.steps == []


@program
def a_leaf_that_one_host_cannot_save_is_raised_on_all(folders, patch):
    for step, local_copies in [(1, 1), (2, 2)]:
        with crashing(folders.run(local_copies=local_copies)) as run:
            run.resume(with_own(0))
            own = PerProcess(object() if rank() == 2 else 1)
            with pytest.raises(jaxckpt.UnsupportedError, match="own"):
                run.save(step + 1, sharded(step) | {"own": own}, force=True)
                run.wait()
            run.save(step, with_own(step), force=True)
        assert_is_durable(folders, step, with_own(step))


@program
def a_copy_that_is_changed_on_its_way_is_not_trusted(folders, patch):
    collective = exchange._collective

    def change_a_bit(mesh, receivers, sent):
        arrived = collective(mesh, receivers, sent).copy()
        if rank() == 1:
            arrived[0, arrived.shape[1] // 2] ^= 1
        return arrived

    with crashing(folders.run(local_copies=2)) as run:
        run.save(1, sharded(1), force=True)
        patch.setattr(exchange, "_collective", change_a_bit)
        with warning_of("the copy of process 0 was changed on its way"):
            run.save(2, sharded(2))
            run.wait()
    with warning_of("was changed on its way"):
        assert_resumes(folders.run((1, 0, 3, 2)), 1, sharded(1))


# --- Signals, clocks and second jobs ---


@program
def sigterm_to_one_host_makes_one_step_durable_on_all(folders, patch):
    run = folders.run(local_every=2, local_copies=2)
    with pytest.raises(SystemExit) as caught, run:
        for step in range(1, 1000):
            if (rank(), step) == (2, 4):
                os.kill(os.getpid(), signal.SIGTERM)
            together()
            run.save(step, with_own(step))
    assert caught.value.code == 128 + signal.SIGTERM
    assert run.steps == [step] and 4 <= step < 10, (run.steps, step)
    assert_is_durable(folders, step, with_own(step))
    calls = spy_on_collectives(patch)
    assert_resumes(folders.run(REVERSED), step, with_own(step))
    assert calls  # The local step is still there, and is preferred.


@program
def timed_saves_are_the_same_on_all_and_go_on_beside_a_stalled_upload(folders, patch):
    go_on = threading.Event()
    saved = []
    run = folders.run(every=timedelta(0), local_every=timedelta(0), local_copies=2)
    with crashing(run), before_each_commit(lambda _: go_on.wait(60)):
        for step in range(1, 100_000):
            if run.save(step, sharded(step)):
                saved.append(step)
            if len(saved) == 5:
                break
            time.sleep(0.002 * rank())  # The hosts drift apart.
        assert not list(folders.durable.glob("*/manifest.msgpack"))
        together()
        go_on.set()
    assert_agreed(saved)
    assert run.steps == saved[:1], (run.steps, saved)
    assert_resumes(folders.run(REVERSED), saved[-1], sharded(saved[-1]))


@program
def a_second_job_is_raised_on_all_at_the_same_call(folders, patch):
    first = folders.run(every=4)
    with pytest.raises(MismatchError, match="another job"), first:
        first.save(1, sharded(1), force=True)
        first.wait()
        with crashing(folders.run((4, 5, 6, 7))) as second:
            with warning_of("no host has any"):
                second.resume(sharded(0))
            second.save(2, sharded(-2))
        for step in range(2, 1000):
            first.save(step, sharded(step))
    assert_agreed(step)
    assert first.steps == [1] and step < 999
    assert_resumes(folders.run((4, 5, 6, 7)), 2, sharded(-2))


@program
def a_job_that_forgets_to_resume_is_refused_on_all(folders, patch):
    folders.leave([sharded(1), sharded(2)])
    with pytest.raises(MismatchError, match="already has step 2"), folders.run(REVERSED) as run:
        run.save(1, sharded(-1))
    assert_resumes(folders.run(), 2, sharded(2))


# --- A host that was away ---


def _leave_step_3_above_a_durable_step_1(folders, **options):
    with crashing(folders.run(**options)) as run:
        for step in (1, 2, 3):
            run.save(step, sharded(step), force=step == 1)


@program
def pieces_of_an_attempt_that_was_passed_over_fill_no_gap(folders, patch):
    _leave_step_3_above_a_durable_step_1(folders)
    with crashing(folders.run((0, 1, 2, 4))) as run:
        with warning_of("step 3 is not whole", "step 2 is not whole"):
            assert_resumes(run, 1, sharded(1))
        # The attempt has saved nothing yet, so the host may still come back.
        assert_resumes(folders.run(), 3, sharded(3))
        for step in (2, 3):
            run.save(step, sharded(-step))
    with warning_of("step 3 is not whole", "step 2 is not whole"):
        assert_resumes(folders.run(), 1, sharded(1))
    assert_resumes(folders.run((0, 1, 2, 4)), 3, sharded(-3))


@program
def whole_steps_are_not_used_once_the_run_has_gone_on_elsewhere(folders, patch):
    _leave_step_3_above_a_durable_step_1(folders, local_copies=2)
    with crashing(folders.run((4, 4, 5, 5))) as run:
        with warning_of("no host has any"):
            assert_resumes(run, 1, sharded(1))
        run.save(2, sharded(-2))
    # The folders 0 and 2 have all of step 3 between them.
    with crashing(folders.run((0, 4, 2, 5))) as run:
        assert_resumes(run, 2, sharded(-2))
        run.save(3, sharded(-3))
    assert folders.steps_in(0) == [3], folders.steps_in(0)
    assert_resumes(folders.run((5, 2, 4, 0)), 3, sharded(-3))


@program
def whole_steps_from_before_a_rewind_are_not_used(folders, patch):
    _leave_step_3_above_a_durable_step_1(folders)
    folders.run((4, 5, 6, 7)).rewind(1)
    with crashing(folders.run()) as run:
        assert_resumes(run, 1, sharded(1))
        run.save(2, sharded(-2))
    assert_resumes(folders.run(REVERSED), 2, sharded(-2))


@program
def a_rewind_in_mid_run_removes_the_local_steps_of_all(folders, patch):
    with crashing(folders.run((0, 0, 1, 1), local_copies=2)) as run:
        for step in (1, 2, 3):
            run.save(step, sharded(step), force=step == 1)
        run.rewind(1)
        run.save(2, sharded(-2))
    assert folders.steps_in(0) == folders.steps_in(1) == [2]
    assert_resumes(folders.run((1, 1, 2, 2)), 2, sharded(-2))


@program
def equal_dtypes_that_print_differently_are_the_same_state(folders, patch):
    dtype = np.dtype("f4").newbyteorder("<" if rank() else "=")
    folders.leave([{"host": np.ones(3, dtype)}])
    run = folders.run(REVERSED)
    state, start = run.resume({"host": np.zeros(3, "f4")})
    assert repr(state["host"].dtype) == "dtype('float32')"
    with run:
        run.save(start, state)
    assert run.steps == [2]


@program
def processes_must_agree_on_the_number_of_copies(folders, patch):
    with pytest.raises(MismatchError, match="same local_copies"):
        folders.leave([{"step": 1}], local_copies=1 + rank() % 2)
