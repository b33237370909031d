"""The training job of `test_local_recovery`. Each public function runs on every process.

Its state is sharded over four devices, and its batches come from Grain. The only reduction is a
sum of integers, so the result does not depend on how many processes have those devices.
"""

import functools
import os
import signal
import warnings
from pathlib import Path
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.stores.local import LocalStore
from tests.hosts.jobs import mesh, rank, spread, together
from tests.hosts.standing_job import wait_until

STEPS = 22
SCHEDULE = {"every": 6, "local_every": 2}
VICTIM = 1
"""The process that is killed first."""


def url(name):
    return f"s3://bucket/{name}"


class Ending(NamedTuple):
    """What one process has to tell. `shards` has the bytes of each leaf on each of its devices."""

    start: int
    shards: dict[tuple[str, int], bytes]
    warnings_at_resume: list[str]
    later_warnings: list[str]


@functools.cache
def _compiled_step():
    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh(), P("x")), donate_argnums=0)
    def step(model, batch):
        total = jnp.sum(batch * batch) % 1009
        gradient = jnp.sin(model["weights"] * total)
        momentum = 0.9 * model["momentum"] + gradient
        return {"weights": model["weights"] - 0.01 * momentum, "momentum": momentum}

    return step


def _new_state():
    values = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)
    model = {"weights": spread(values[0], P("x")), "momentum": spread(values[1], P("x"))}
    shard = grain.sharding.ShardOptions(rank(), jax.process_count())
    dataset = grain.MapDataset.range(1000).shuffle(seed=1)
    reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = grain.experimental.ElasticIterator(dataset, 8, shard, read_options=reading)
    return {"model": model, "data": jaxckpt.PerProcess(jaxckpt.Stateful(batches))}, batches


def _take_step(state, batches):
    own = next(batches).astype(np.int32)
    batch = jax.make_array_from_process_local_data(NamedSharding(mesh(), P("x")), own)
    return state | {"model": jax.block_until_ready(_compiled_step()(state["model"], batch))}


def _shards(state):
    return {
        (name, shard.index[0].start): np.asarray(shard.data).tobytes()
        for name, array in state["model"].items()
        for shard in array.addressable_shards
    }


def unbroken():
    """Train without any checkpoint, and return the shards after each step."""
    state, batches = _new_state()
    after = []
    for _ in range(STEPS):
        state = _take_step(state, batches)
        after.append(_shards(state))
    return after


def die_at_step_10(folders):
    """Save one training to three runs, so that one SIGKILL finds each at another point.

    Args:
        folders: For each run, the local folder of each process.
    """
    runs = {
        name: jaxckpt.Run(url(name), local=folders[name][rank()], local_copies=copies, **SCHEDULE)
        for name, copies in {"idle": 2, "uploading": 1, "writing": 1}.items()
    }
    state, batches = _new_state()
    for step in range(11):
        state = _take_step(state, batches)
        runs["idle"].save(step, state)
        runs["uploading"].save(step, state)
        if step < 10:
            runs["writing"].save(step, state)
    runs["idle"].wait()
    runs["writing"].wait()
    uploading = Path(folders["uploading"][rank()])
    wait_until(lambda: any(uploading.glob("*/10-*/whole")))
    # The bucket holds the upload of step 6 up, and the test makes this file once it does.
    wait_until((uploading.parent / "held").exists)
    together()
    if rank() == VICTIM:
        LocalStore.publish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    runs["writing"].save(10, state)
    runs["writing"].wait()


def _texts(caught):
    texts = [str(one.message) for one in caught if one.category is jaxckpt.CheckpointWarning]
    caught.clear()
    return texts


def resume_and_finish(name, folders, copies=1, after_save=None):
    """Do what a restarted job does."""
    state, batches = _new_state()
    run = jaxckpt.Run(url(name), local=folders[rank()], local_copies=copies, **SCHEDULE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with run:
            state, start = run.resume(state)
            at_resume = _texts(caught)
            for step in range(start, STEPS):
                state = _take_step(state, batches)
                run.save(step, state, force=step == STEPS - 1)
                if after_save is not None:
                    after_save(run, step)
        return Ending(start, _shards(state), at_resume, _texts(caught))


def outlast_upload_of_12(run, step):
    """Stand for steps that take so long that this upload has ended before the next begins."""
    if step == 16:
        run.path(step)  # It waits for the uploads, and leaves their failures alone.


def be_refused(name, folders, error):
    """Go on from step 10 with a bucket that refuses step 12, and return where that is raised."""
    state, batches = _new_state()
    run = jaxckpt.Run(url(name), local=folders[rank()], **SCHEDULE | {"every": 12})
    with pytest.raises(error) as caught, run:
        state, start = run.resume(state)
        for step in range(start, STEPS):
            state = _take_step(state, batches)
            run.save(step, state)
            outlast_upload_of_12(run, step)
    return step, str(caught.value)
