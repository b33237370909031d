"""What the processes of a job run in `test_resizing`. Each function is one host's program."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import PerProcess
from tests.hints.hint import Hint
from tests.hosts.jobs import MATRIX, assert_holds, mesh, rank, run_programs, spread, together
from tests.hosts.reading_once import counting, write

SAVED = MATRIX[:500]
REST = -MATRIX[:1024]
GROWN = np.concatenate([SAVED, REST[500:]])


def run(folder, *names):
    run_programs([globals()[name] for name in names], folder)


def a_host_beyond_the_corner_reads_none_of_it(folder, patch):
    write(SAVED, folder)
    with counting(patch) as by_host:
        got = jaxckpt.restore(folder, spread(REST, P("x")), allow_resize="**", donate=True)
    assert_holds(got, GROWN)
    assert by_host[0] >= SAVED.nbytes and by_host[1] < 10_000


def replicas_read_the_corner_once(folder, patch):
    write({"rows": SAVED[:4].copy(), "w": SAVED}, folder)
    like = {"rows": spread(REST[:8], P("x")), "w": spread(REST, P())}
    with counting(patch) as by_host:
        got = jaxckpt.restore(folder, like, allow_resize="**", read_once=True)
    assert_holds(got["w"], GROWN)
    assert_holds(got["rows"], np.concatenate([SAVED[:4], REST[4:8]]))
    assert max(by_host) < 0.75 * SAVED.nbytes


def values_on_another_host_are_refused(folder, _):
    write(SAVED, folder)
    like, columns = spread(REST, P("x")), NamedSharding(mesh(), P(None, "x"))
    with Hint("Shard the template as the result is to be, with jax.device_put"):
        jaxckpt.restore(folder, like, allow_resize="**", to=columns)
    like = jax.device_put(like, columns)
    assert_holds(jaxckpt.restore(folder, like, allow_resize="**", to=columns), GROWN)


def all_call_init_if_one_host_needs_it(folder, _):
    def init():
        calls.append(together())
        return {"own": PerProcess(np.full(2 + rank(), 7, "f4"))}

    calls = []
    with jaxckpt.Run(folder) as run:
        run.save(0, {"own": PerProcess(np.ones(2, "f4"))})
    like = {"own": PerProcess(jax.ShapeDtypeStruct((2 + rank(),), "f4"))}
    state, _ = run.resume(like, init=init, allow_resize="own")
    assert state["own"].value.tolist() == [1, 1, 7][: 2 + rank()] and len(calls) == 1

    # One host would grow, and the other shrink.
    like = {"own": PerProcess(jax.ShapeDtypeStruct((1 + 2 * rank(),), "f4"))}
    with pytest.raises(jaxckpt.MismatchError, match="only grows"):
        run.resume(like, init=init, allow_resize="own")
    assert len(calls) == 1


def rows_of_a_local_step_move_to_other_hosts_as_it_grows(folder, _):
    def run():
        return jaxckpt.Run(folder / "run", local=folder / f"{rank()}", every=10, local_every=1)

    crashed = run()
    crashed.save(1, spread(SAVED, P("x")))
    crashed.wait()
    assert crashed.steps == []
    like = jax.ShapeDtypeStruct(REST.shape, "f4")
    with run() as resumed:
        got, start = resumed.resume(like, init=lambda: spread(REST, P("x")), allow_resize="**")
    assert start == 2 and got.sharding.spec == P("x")
    assert_holds(got, GROWN)
