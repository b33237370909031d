"""Run one arm under a schedule of kills, and tell where its wall time went."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from benchmarks import goodput_job
from benchmarks.goodput_arms import ARMS, Tiers
from benchmarks.goodput_bucket import Bucket
from benchmarks.goodput_hosts import Host, Hosts, Reports
from benchmarks.goodput_job import Job, Workload


@dataclass(frozen=True)
class Schedule:
    """When the job is killed.

    Attributes:
        lives: The seconds from each start to its kill, and from the last to the end.
        least_saves: A kill is put off until the life has begun so many saves. It is 0 when
            measuring. With 2, even a short life on a busy machine leaves a step to resume from.
    """

    lives: Sequence[float]
    least_saves: int = 0


@dataclass
class Account:
    """The seconds of one arm, by process 0's clock. The first five add up to the wall time."""

    useful: float = 0.0
    start_up: float = 0.0
    resume: float = 0.0
    blocked: float = 0.0
    lost: float = 0.0
    starts: list[int] = field(default_factory=list)
    """The step from which each life went on, of those that got so far."""


@dataclass(frozen=True)
class Life:
    """One start of the job: when it began and was ended, and what process 0 reported."""

    began: float
    ended: float
    reports: Reports


def measure(
    bucket: Bucket, arm: str, workload: Workload, tiers: Tiers, schedule: Schedule
) -> Account:
    """Run the job under a schedule, and check its final state."""
    lives = []
    began = time.monotonic()
    for seconds in schedule.lives[:-1]:
        with Hosts(bucket, _train, arm, workload, tiers, math.inf) as hosts:
            hosts.run_until(began + seconds)
            hosts.wait_for("saved", schedule.least_saves)
            killed = time.monotonic()
        lives.append(Life(began, killed, hosts.reports[0]))
        began = killed
    deadline = began + schedule.lives[-1]
    with Hosts(bucket, _train, arm, workload, tiers, deadline) as hosts:
        hosts.run_until(deadline)
        hosts.wait_for("finished")
    lives.append(Life(began, deadline, hosts.reports[0]))
    steps = hosts.reports[0]["steps taken"][0]
    goodput_job.check(workload, steps, [reports["digests"][0] for reports in hosts.reports])
    return account_for(lives, workload.step_seconds)


def _train(host: Host, arm: str, workload: Workload, tiers: Tiers, deadline: float) -> None:
    """Train until the deadline, and report when each activity begins."""
    job = Job(workload)
    host.report("ready", time.monotonic())
    checkpoints = ARMS[arm].open(job, tiers)
    weights, step = checkpoints.resume()
    jax.block_until_ready(weights)
    host.report("resumed", [time.monotonic(), step])
    if weights is None:
        weights = job.first_weights()
    host.report("training", time.monotonic())
    is_late = False  # One step is always taken, so that the check covers the iterator's place too.
    while (total := job.next_batch(wants_to_stop=is_late)) is not None:
        host.report("step", [time.monotonic(), step])
        weights = job.step(weights, total)
        if checkpoints.save(step, weights):
            host.report("saved", step)
        step += 1
        is_late = time.monotonic() > deadline
    host.report("steps taken", step)
    host.report("digests", goodput_job.digests(weights))


def account_for(lives: Sequence[Life], step_seconds: float) -> Account:
    """Split the wall time. A step is useful if it ended in time, and no later life undid it."""
    account = Account()
    first_undone = math.inf
    for life in reversed(lives):
        resumed_at, start = _first(life.reports["resumed"], [life.ended, None])
        ready = min(_first(life.reports["ready"], life.ended), life.ended)
        resumed = min(resumed_at, life.ended)
        training = min(_first(life.reports["training"], life.ended), life.ended)
        account.start_up += (ready - life.began) + (training - resumed)
        account.resume += resumed - ready
        account.blocked += life.ended - training
        for began, step in life.reports["step"]:
            seconds = min(step_seconds, max(0.0, life.ended - began))
            account.blocked -= seconds
            if step < first_undone and seconds == step_seconds:
                account.useful += seconds
            else:
                account.lost += seconds
        if start is not None:
            first_undone = min(first_undone, start)
            account.starts.insert(0, start)
    return account


def _first(values: list[Any], default: Any) -> Any:
    return values[0] if values else default
