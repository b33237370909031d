"""The hints of a job with two processes. One job follows them all, since a start is slow."""

import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import PerProcess, restore, save
from tests import processes
from tests.hints.hint import Hint
from tests.trees import assert_identical

W = np.arange(6, dtype="f4")


def spread():
    sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
    return jax.make_array_from_callback(W.shape, sharding, W.__getitem__)


def per_process_keeps_values_that_differ(path, rank):
    with Hint("Wrap what is meant to differ in jaxckpt.PerProcess"):
        save({"position": rank}, path)
    save({"position": PerProcess(rank)}, path)
    assert restore(path) == {"position": PerProcess(rank)}


def one_process_exports_its_values_and_our_format_keeps_all(path, rank):
    state, file = {"w": W + rank}, path.with_suffix(".npz")
    with Hint("call save on that one alone, with collective=False") as hint:
        save(state, file)
    if rank == 1:
        save(state, file, **hint.arguments)
    Hint("in jaxckpt.PerProcess, and save in jaxckpt's own format").read(hint.text)
    save({"w": PerProcess(W + rank)}, path)
    assert_identical(restore(path)["w"].value, W + rank)
    assert_identical(restore(file, to="numpy"), {"w": W + 1})


def gathering_brings_an_array_to_the_host(path, rank):
    with Hint("with jax.experimental.multihost_utils.process_allgather(x, tiled=True)") as hint:
        jaxckpt.to_host(spread())
    gathered = multihost_utils.process_allgather(spread(), **hint.arguments)
    assert_identical(jaxckpt.to_host(gathered), W)


def initializing_lets_the_processes_meet(path, rank):
    """Only a TPU pod has several processes without it, so here it is hidden for a while."""
    state = {"w": spread(), "position": PerProcess(rank)}
    uninitialized = mock.patch("jax.distributed.is_initialized", lambda: False)
    with uninitialized, Hint("cannot meet. Call jax.distributed.initialize() at the start of each"):
        save(state, path)
    save(state, path)
    with uninitialized:
        with Hint("Call jax.distributed.initialize() at the start of each, so that"):
            restore(path, to="numpy")
        with Hint("To restore the rest, pass select={}") as hint:
            restore(path, to="numpy")
        assert_identical(restore(path, to="numpy", **hint.arguments), {"w": W})
    assert restore(path)["position"] == PerProcess(rank)


def read_once_and_donate_work_when_all_pass_them(path, rank):
    save(W, path)
    everywhere = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec())
    with Hint("read_once=True must be passed on every process, or on none. So must donate=True"):
        restore(path, to=everywhere, read_once=rank == 0)
    like = jax.device_put(0 * W, everywhere)
    assert restore(path, like, read_once=True, donate=True).tolist() == W.tolist()


def a_forked_child_acts_alone(path, rank):
    def child():
        with Hint("In it, save and restore with collective=False") as hint:
            save(W + rank, own)
        save(W + rank, own, **hint.arguments)
        assert_identical(restore(own, **hint.arguments), W + rank)

    own = path / str(rank)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def a_longer_limit_waits_for_a_late_process_and_one_may_act_alone(path, rank):
    gave_up = path.with_name("gave up")
    os.environ["JAXCKPT_HOST_TIMEOUT"] = "1"
    if rank == 0:
        with Hint("To wait longer, set {}") as hint:
            save(W, path)
        alone = Hint(
            "Only jaxckpt.save, save_async and restore can act on one alone, with collective=False"
        )
        alone.read(hint.text)
        save(-W, path, **alone.arguments)
        assert_identical(restore(path, **alone.arguments), -W)
        assert hint.blanks == ("JAXCKPT_HOST_TIMEOUT",)
        gave_up.touch()
    else:
        while not gave_up.exists():
            time.sleep(0.05)
        with pytest.raises(TimeoutError):
            save(W, path)
    os.environ["JAXCKPT_HOST_TIMEOUT"] = "300"
    if rank == 1:
        time.sleep(2)
    save(W, path)
    assert_identical(restore(path), W)


FOLLOWERS = [
    per_process_keeps_values_that_differ,
    one_process_exports_its_values_and_our_format_keeps_all,
    gathering_brings_an_array_to_the_host,
    initializing_lets_the_processes_meet,
    read_once_and_donate_work_when_all_pass_them,
    a_forked_child_acts_alone,
    a_longer_limit_waits_for_a_late_process_and_one_may_act_alone,
]


def follow_all(folder, rank):
    for follower in FOLLOWERS:
        follower(Path(folder, follower.__name__), rank)


@pytest.mark.system
def test_two_processes_follow_each_hint(tmp_path):
    code = f"import sys, {__name__} as job; job.follow_all(sys.argv[1], RANK)"
    processes.run_hosts(2, code, tmp_path)
