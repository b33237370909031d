"""What the processes of a job run in `test_read_once`. Each function is one host's program."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices import transfers
from jaxckpt.hosts import all_gather
from jaxckpt.stores.local import LocalReader
from tests.hosts.jobs import MATRIX, assert_holds, mesh, rank, run_programs, small, together
from tests.run.states import damage
from tests.stores.spying import record_reads
from tests.trees import assert_identical

BITS = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)


def run(folder, *names):
    run_programs([globals()[name] for name in names], folder)


def write(state, path):
    if rank() == 0:
        jaxckpt.save(state, path, collective=False)
    together()


@contextlib.contextmanager
def counting(patch):
    """Yield a list that ends up with the bytes that each host has read."""
    by_host = []
    with patch.context() as inner:
        sizes = record_reads(inner)
        yield by_host
    by_host += multihost_utils.process_allgather(np.int32(sum(sizes))).tolist()


def replicas_read_equal_shares(folder, patch):
    state = {"w": np.tile(MATRIX, (2, 1)), "many": list(MATRIX[:300]), "odd": MATRIX[:999, :777]}
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    patch.setattr(all_gather, "_ROUND", 8 << 20)
    for path in (folder / "own", folder / "flat.safetensors"):
        write(state, path)
        with counting(patch) as read:
            restored = jaxckpt.restore(path, to=NamedSharding(mesh(), P()), read_once=True)
        jax.tree.map(assert_holds, restored, state)
        print(f"{path.name}: read {sum(read) / nbytes:.3f} of the state")
        assert nbytes <= sum(read) < 1.1 * nbytes and max(read) < 1.2 * min(read)


def every_kind_of_leaf_keeps_its_bits(folder, patch):
    state = {
        "bits": jnp.asarray(BITS),
        "int4": jnp.arange(7).astype(jnp.int4),
        "key": jax.random.key(1),
        "weak": jnp.asarray(1.5),
        "empty": np.zeros((0, 3)),
        "text": np.array(["a", "bc"]),
        "swapped": np.arange(5, dtype=">i8"),
        "dates": np.array(["2020-01-01"], "M8[D]"),
        "scalar": np.float32(2),
        "own": jaxckpt.PerProcess(np.arange(1000 * rank())),
    }
    jaxckpt.save(state, folder)
    assert_identical(jaxckpt.restore(folder, read_once=True), state)


def each_layout_gets_its_own_values(folder, patch):
    grid = Mesh(np.array(jax.devices()).reshape(2, -1), ("x", "y"))
    specs = [P(), P("x"), P(None, "y"), P("y", "x"), P(("x", "y"))]
    to = [NamedSharding(grid, spec) for spec in specs]
    state = [MATRIX[:512] + n for n in range(len(to))]
    write(state, folder)
    for on_accelerator in (False, True):
        if on_accelerator:
            patch.setattr(transfers, "in_host_memory", lambda _: False)
            patch.setattr(transfers, "HOST_BUDGET", 3 << 20)
        restored = jaxckpt.restore(folder, to=to, read_once=True)
        jax.tree.map(assert_holds, restored, state)
        assert [array.sharding for array in restored] == to


def hosts_may_want_different_leaves(folder, patch):
    state = {name: MATRIX[:64] + n for n, name in enumerate("abc")}
    write(state, folder)
    patch.setattr(transfers, "in_host_memory", lambda _: False)
    patch.setattr(transfers, "HOST_BUDGET", 1 << 20)
    names = "abc" if rank() else "a"
    restored = jaxckpt.restore(folder, select=list(names), to="cpu", read_once=True)
    assert_identical(restored, jax.device_put({name: state[name] for name in names}))


def damage_in_one_share_stops_all_and_a_run_falls_back(folder, patch):
    with jaxckpt.Run(folder) as run:
        for step in range(2):
            run.save(step, MATRIX + step)
    if rank() == 0:
        damage(folder / "1")
    together()
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.restore(folder / "1", read_once=True)
    with pytest.warns(jaxckpt.CheckpointWarning, match="damaged"):
        state, start = jaxckpt.Run(folder).resume(MATRIX, read_once=True)
    assert start == 1
    assert_identical(state, MATRIX)


def a_checkpoint_that_is_replaced_meanwhile_is_read_anew(folder, patch):
    for victim in (0, 1):
        write(MATRIX, folder)
        with patch.context() as inner:

            def replace_and_open(*arguments, inner=inner):
                inner.undo()
                jaxckpt.save(MATRIX + 1, folder, collective=False)
                LocalReader.__init__(*arguments)

            def on_data(file, store, name, bounce, real=LocalReader.__init__, act=replace_and_open):
                (act if name.endswith(".data") else real)(file, store, name, bounce)

            if rank() == victim:
                inner.setattr(LocalReader, "__init__", on_data)
            assert_identical(jaxckpt.restore(folder, read_once=True), MATRIX + 1)
        together()


def all_must_ask_for_it(folder, patch):
    jaxckpt.save(small(0), folder)
    for asker in (0, 1):
        with pytest.raises(jaxckpt.MismatchError, match="every process"):
            jaxckpt.restore(folder, read_once=rank() == asker)
