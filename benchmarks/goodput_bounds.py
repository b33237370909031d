"""What a save blocks for, how fast a resume is, and what memory a host holds, each as a ratio."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec

from benchmarks import goodput_job, method
from benchmarks.goodput_arms import Ours, folder_of
from benchmarks.goodput_bucket import Bucket
from benchmarks.goodput_hosts import Host, Reports, run_job, seconds_of
from benchmarks.goodput_job import HOSTS, Job, Weights, Workload
from jaxckpt import Saved

_NEVER = timedelta(days=1)
_SAVES_BEFORE_UPLOAD = 4


@dataclass(frozen=True)
class Setup:
    """The bucket, the folder that holds the local ones, and how often a short call is timed."""

    bucket: Bucket
    folder: str
    rounds: int
    local_every: int

    @contextmanager
    def new_run(self) -> Iterator[Path]:
        """Empty the bucket, and yield a new folder for the hosts' local ones."""
        self.bucket.objects.clear()
        with tempfile.TemporaryDirectory(prefix="goodput-", dir=self.folder) as local:
            yield Path(local)


def local_save_rows(setup: Setup, workload: Workload, copies: int) -> Iterator[str]:
    """Yield the rows for the time that a local save blocks, and for the memory of the tier."""
    with setup.new_run() as local:
        reports = run_job(setup.bucket, _save_locally, workload, local, copies, setup.rounds)
    case = f"{workload.share / 1e6:.1f} MB a host, `local_copies={copies}`"
    saves = seconds_of("save", reports)
    save = statistics.median(saves)
    copy = statistics.median(seconds_of("copy", reports))
    measured = f"{_ms(save)} ({_ms(min(saves))} to {_ms(max(saves))})"
    beside = f"a copy: {_ms(copy)}"
    if copies == 1:
        yield _row(f"A local save blocks: {case}", measured, beside, save / copy, at_most=1.5)
    else:
        collective = statistics.median(seconds_of("ppermute", reports))
        beside += f"; `ppermute`: {_ms(collective)}"
        ratio = (save - collective) / copy
        yield _row(f"A local save blocks: {case}", measured, beside, ratio, at_most=3)
    beside = f"its share: {workload.share / 1e6:.1f} MB"
    for phase in "local saves alone", "during an upload":
        memory = max(of_process[phase][0] for of_process in reports)
        name = f"Extra memory, {phase}: {case}"
        yield _row(name, f"{memory / 1e6:.0f} MB", beside, memory / workload.share)


def timed_save_rows(setup: Setup, workload: Workload) -> Iterator[str]:
    """Yield the rows for `every=timedelta(0)`, and for resuming from what that has left."""
    with setup.new_run():
        reports = run_job(setup.bucket, _save_when_idle, workload, None, setup.local_every)
        yield _longest_block_row("durable only", reports)
        far = _time_resume(setup.bucket, workload, None)
    with setup.new_run() as local:
        reports = run_job(setup.bucket, _save_when_idle, workload, local, setup.local_every)
        yield _longest_block_row("with a local tier", reports)
        near = statistics.median(
            _time_resume(setup.bucket, workload, local) for _ in range(min(setup.rounds, 3))
        )
    beside = f"from the local tier: {_ms(near)}"
    yield _row("A resume from the bucket", _ms(far), beside, far / near, at_least=5)


def _longest_block_row(case: str, reports: list[Reports]) -> str:
    calls = seconds_of("save", reports)
    upload = reports[0]["upload"][0]
    longest = max(calls)
    # A job's first save looks at the bucket before it returns, and later ones do not.
    first_save = reports[0]["has saved"].index(True)
    measured = f"{_ms(longest)} (after the first save: {_ms(max(calls[first_save + 1 :]))})"
    name = f"The longest block with a timed `every`, {case}"
    return _row(name, measured, f"an upload: {_ms(upload)}", longest / upload)


def _time_resume(bucket: Bucket, workload: Workload, local: Path | None) -> float:
    reports = run_job(bucket, _resume, workload, local)
    steps = reports[0]["steps taken"][0]
    goodput_job.check(workload, steps, [of_process["digests"][0] for of_process in reports])
    return seconds_of("resume", reports)[0]


def _row(
    name: str,
    measured: str,
    beside: str,
    ratio: float,
    at_most: float | None = None,
    at_least: float | None = None,
) -> str:
    bound = ""
    if at_most is not None:
        bound = f"at most {at_most}: {_verdict(ratio <= at_most)}"
    if at_least is not None:
        bound = f"at least {at_least}: {_verdict(ratio >= at_least)}"
    return f"| {name} | {measured} | {beside} | {ratio:.2f} | {bound} |"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


# The functions from here on run in each process of a job.


def _save_locally(host: Host, workload: Workload, local: Path, copies: int, rounds: int) -> None:
    job = Job(workload)
    weights = job.step(job.first_weights(), job.next_batch())
    uploads: list[Saved] = []
    ours = Ours(
        job,
        every=_NEVER,
        local=folder_of(local, host.rank),
        local_every=1,
        local_copies=copies,
        on_save=uploads.append,
    )
    steps = itertools.count()
    method.reset_peak_memory()
    before = method.memory_status("VmRSS")
    for _ in range(_SAVES_BEFORE_UPLOAD):
        weights = job.step(weights, job.next_batch())
        ours.save(next(steps), weights)
    ours.run.wait()
    host.report("local saves alone", method.memory_status("VmHWM") - before)
    ours.save(next(steps), weights, force=True)
    while (total := job.next_batch(wants_to_stop=bool(uploads))) is not None:
        weights = job.step(weights, total)
        ours.save(next(steps), weights)
    ours.run.wait()
    host.report("during an upload", method.memory_status("VmHWM") - before)

    targets = [np.ones_like(shard) for shard in goodput_job.own_shards(weights)]
    pass_on = _compile_ppermute(job, weights) if copies == 2 else None
    for _ in range(rounds):
        # The save gets arrays that a step has just made, as in training.
        weights = job.step(weights, job.next_batch())
        if not host.timed("save", ours.save, next(steps), weights):
            raise AssertionError("The call that was timed has saved nothing.")
        ours.run.wait()
        host.timed("copy", _copy, weights, targets)
        if pass_on is not None:
            host.timed("ppermute", pass_on, weights)


def _copy(weights: Weights, targets: list[np.ndarray]) -> None:
    for target, shard in zip(targets, goodput_job.own_shards(weights), strict=True):
        np.copyto(target, shard)


def _compile_ppermute(job: Job, weights: Weights) -> Callable[[Weights], Weights]:
    """Return a call that sends each process's share to the next process. It has run once."""
    ring = [(rank, (rank + 1) % HOSTS) for rank in range(HOSTS)]
    spec = PartitionSpec("data")

    @jax.jit
    @jax.shard_map(mesh=job.mesh, in_specs=spec, out_specs=spec)
    def pass_on(shards: Weights) -> Weights:
        return jax.lax.ppermute(shards, "data", ring)

    jax.block_until_ready(pass_on(weights))
    return pass_on


def _save_when_idle(host: Host, workload: Workload, local: Path | None, local_every: int) -> None:
    """Train until one upload has ended, and for long enough that the next two could be due."""
    job = Job(workload)
    weights = job.first_weights()
    uploads: list[Saved] = []
    options = {}
    if local is not None:
        options = {"local": folder_of(local, host.rank), "local_every": local_every}
    ours = Ours(job, every=timedelta(0), on_save=uploads.append, **options)
    ours.resume()
    step = 0
    steps_since_upload = 0
    while (total := job.next_batch(wants_to_stop=steps_since_upload > 2 * local_every)) is not None:
        weights = job.step(weights, total)
        host.report("has saved", host.timed("save", ours.save, step, weights))
        step += 1
        if uploads:
            steps_since_upload += 1
    if uploads:  # Only process 0 is told of them.
        host.report("upload", uploads[0].total_seconds)


def _resume(host: Host, workload: Workload, local: Path | None) -> None:
    job = Job(workload)
    options = {} if local is None else {"local": folder_of(local, host.rank)}

    def open_and_resume() -> tuple[Weights | None, int]:
        return Ours(job, **options).resume()

    weights, start = host.timed("resume", open_and_resume)
    if weights is None:
        raise AssertionError("There was no step to resume from.")
    # One more step shows that the iterator is at the right place too.
    weights = job.step(weights, job.next_batch())
    host.report("steps taken", start + 1)
    host.report("digests", goodput_job.digests(weights))
