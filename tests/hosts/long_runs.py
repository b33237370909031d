"""What two hosts run in `test_hosts` to try a run's changing state, reports and edits."""

import os
import signal

import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import Opaque, PerProcess, Stateful
from tests.hosts.jobs import MATRIX, assert_holds, rank, small, spread, together
from tests.run.states import Counter, damage


def each_host_resumes_its_own_loader_past_a_damaged_step(folder):
    def make(step):
        own = {"data": Stateful(Counter(step + rank())), "seen": Opaque([step] * step * rank())}
        return small(step) | {"own": PerProcess(own)}

    with jaxckpt.Run(folder) as run:
        for step in (1, 2):
            run.save(step, make(step))
    if rank() == 0:
        damage(folder / "2")
    together()
    like = make(0) | {"ema": spread(MATRIX[:8, :8], P("x"))}
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        state, start = run.resume(like, allow_missing="ema", donate=True, read_once=True)
    assert (
        start == 2 and like["w"].is_deleted() and state["own"].value["seen"].value == [1] * rank()
    )
    assert like["own"].value["data"].obj.state["log"] == [1 + rank()]
    assert_holds(state["w"], MATRIX[:8, :8] + 1)
    assert_holds(state["ema"], MATRIX[:8, :8])


def what_one_host_refuses_is_raised_on_all(folder):
    jaxckpt.save(small(1) | {"own": PerProcess(Stateful(Counter(-rank())))}, folder)
    like = small(0) | {"own": PerProcess(np.ones(2) if rank() else Stateful(Counter()))}
    with pytest.raises(jaxckpt.MismatchError, match="saved Opaque"):
        jaxckpt.restore(folder, like, donate=True)
    assert not like["w"].is_deleted()
    with pytest.raises(jaxckpt.MismatchError, match="refuses its saved state"):
        jaxckpt.restore(folder, like | {"own": PerProcess(Stateful(Counter()))})


def one_host_reports_and_all_trim_and_delete(folder):
    heard = []
    with jaxckpt.Run(folder, keep_best=("score", "max"), on_save=heard.append, metadata=1) as run:
        run.save(0, small(0), metrics={"loss": 5})
        if rank() == 1:
            run.report(0, {"score": 1})
        together()
        for step in (1, 2):
            run.save(step, small(step), metrics={"loss": step, "score": 0})
    assert [(one.step, one.deleted) for one in heard] == [(0, ()), (1, ()), (2, (1,))] * (
        not rank()
    )
    run.trim(0, "w")
    run.delete(2)
    assert (run.steps, run.best, run.latest, jaxckpt.Run(folder).metadata) == ([0], 0, 0, 1)
    assert run.history["loss"]["value"].tolist() == [5, 1, 2]
    trimmed = jaxckpt.restore(folder)
    assert list(trimmed) == ["w"] and trimmed["w"].sharding == small(0)["w"].sharding
    assert_holds(trimmed["w"], MATRIX[:8, :8])


def a_signal_to_one_makes_the_same_step_due_on_all(folder):
    with pytest.raises(SystemExit, match="143"), jaxckpt.Run(folder, every=4) as run:
        for step in range(10**4):
            if (rank(), step) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            together()
            if run.due(step):
                run.save(step, small(step))
    multihost_utils.assert_equal(step)
    assert run.steps == [0, 4, step]
