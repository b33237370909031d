"""The contenders of `benchmarks.goodput`. Each opens its checkpoints, resumes and saves.

None is ever closed, because every job ends with SIGKILL.
"""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import grain
import orbax.checkpoint as ocp
from orbax.checkpoint._src.multihost import multihost
from orbax.checkpoint._src.path import gcs_utils
from orbax.checkpoint.experimental.emergency.p2p import args as p2p_args
from orbax.checkpoint.experimental.emergency.p2p import checkpoint_manager as p2p
from orbax.checkpoint.experimental.emergency.p2p import options as p2p_options
from orbax.checkpoint.experimental.emergency.p2p import service as p2p_service

from benchmarks.goodput_job import Job, Weights
from jaxckpt import PerProcess, Run, Stateful

OUR_URL = "s3://bucket/run"
ORBAX_URL = "gs://bucket/run"
KEEP_LAST = 2


@dataclass(frozen=True)
class Tiers:
    """For the arms with a local tier: the hosts' folders, and the steps between saves."""

    folder: Path
    local_every: int | None
    durable_every: int


def folder_of(parent: Path, rank: int) -> Path:
    """Return one host's local folder."""
    return parent / f"host-{rank}"


class Arm(Protocol):
    def resume(self) -> tuple[Weights | None, int]:
        """Set the job's iterator, and return the weights, if any, and the next step."""

    def save(self, step: int, weights: Weights) -> bool:
        """Save a step if it is due, and return whether it was."""


class Ours:
    def __init__(self, job: Job, **options: Any) -> None:
        self.run = Run(OUR_URL, keep_last=KEEP_LAST, **options).__enter__()
        self._job = job
        self._data = PerProcess(Stateful(job.batches))

    def resume(self) -> tuple[Weights | None, int]:
        state, start = self.run.resume({"weights": self._job.template, "data": self._data})
        return (state["weights"] if start else None), start

    def save(self, step: int, weights: Weights, force: bool = False) -> bool:
        return self.run.save(step, {"weights": weights, "data": self._data}, force=force)


def _ours_with_local(job: Job, tiers: Tiers, copies: int) -> Ours:
    return Ours(
        job,
        every=tiers.durable_every,
        local=folder_of(tiers.folder, job.rank),
        local_every=tiers.local_every,
        local_copies=copies,
    )


def _ours_durable(job: Job, _: Tiers) -> Ours:
    return Ours(job, every=timedelta(0))


class OrbaxContinuous:
    def __init__(self, job: Job, _: Tiers) -> None:
        _keep_orbax_on_loopback()
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=ocp.checkpoint_managers.ContinuousCheckpointingPolicy(),
            preservation_policy=ocp.checkpoint_managers.LatestN(KEEP_LAST),
            enable_background_delete=True,
            lightweight_initialize=True,
        )
        self._manager = ocp.CheckpointManager(ORBAX_URL, options=options)
        self._job = job

    def resume(self) -> tuple[Weights | None, int]:
        step = self._manager.latest_step()
        if step is None:
            return None, 0
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(self._job.template),
            data_iter=grain.checkpoint.CheckpointRestore(self._job.batches),
        )
        return self._manager.restore(step, args=items).state, step + 1

    def save(self, step: int, weights: Weights) -> bool:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(weights),
            data_iter=grain.checkpoint.CheckpointSave(self._job.batches),
        )
        return self._manager.save(step, args=items)


class OrbaxP2P:
    def __init__(self, job: Job, tiers: Tiers) -> None:
        _keep_orbax_on_loopback()
        multihost.initialize_runtime_to_distributed_ids()
        multihost.initialize_distributed_to_device_ids()
        folder = folder_of(tiers.folder, job.rank)
        folder.mkdir(exist_ok=True)
        options = p2p_options.CheckpointManagerOptions(
            local=p2p_options.LocalCheckpointOptions(tiers.local_every),
            persistent=p2p_options.PersistentCheckpointOptions(
                tiers.durable_every, max_to_keep=KEEP_LAST
            ),
        )
        self._manager = p2p.CheckpointManager(
            job.mesh, job.template, folder, ORBAX_URL, options=options
        )
        self._job = job

    def resume(self) -> tuple[Weights | None, int]:
        step = self._manager.latest_step()
        if step is None:
            return None, 0
        items = p2p_args.Composite(
            state=ocp.args.PyTreeRestore(self._job.template),
            data_iter=grain.checkpoint.CheckpointRestore(self._job.batches),
        )
        return self._manager.restore(step, args=items).state, step + 1

    def save(self, step: int, weights: Weights) -> bool:
        items = p2p_args.Composite(
            state=ocp.args.PyTreeSave(weights),
            data_iter=grain.checkpoint.CheckpointSave(self._job.batches),
        )
        return self._manager.save(step, args=items)


def _keep_orbax_on_loopback() -> None:
    """Replace the three things for which Orbax has no setting.

    Its p2p server listens on every interface, and gives its peers the address of the host's name.
    And it asks Google what kind a bucket is, whatever server is set. `mock` raises if a later Orbax
    has renamed one of these, so the benchmark then stops before anything is opened.
    """

    class LoopbackServer(p2p_service._ThreadingTCPServer):
        def __init__(self, _address: object, handler: Any) -> None:
            super().__init__(("127.0.0.1", 0), handler)

    plain_bucket = gcs_utils._BucketInfo()
    mock.patch.object(p2p_service, "_ThreadingTCPServer", LoopbackServer).start()
    mock.patch.object(p2p_service, "_get_primary_ip", lambda: (socket.AF_INET, "127.0.0.1")).start()
    mock.patch.object(gcs_utils, "_get_bucket_info", lambda _name: plain_bucket).start()


@dataclass(frozen=True)
class Contender:
    title: str
    open: Callable[[Job, Tiers], Arm]


ARMS = {
    "local": Contender("jaxckpt, local tier", partial(_ours_with_local, copies=1)),
    "local-2": Contender("jaxckpt, `local_copies=2`", partial(_ours_with_local, copies=2)),
    "durable": Contender("jaxckpt, durable only", _ours_durable),
    "orbax": Contender("Orbax, continuous policy", OrbaxContinuous),
    "orbax-p2p": Contender("Orbax, p2p manager", OrbaxP2P),
}
