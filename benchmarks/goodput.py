"""The share of wall time that is useful training, for a job of 4 processes that gets killed.

    python -m benchmarks.goodput [PART ...] [--size tiny] [--lives 33 31 36] [--folder /dev/shm]

A part is an arm, or `bounds`: what a save blocks for, how fast a resume is, and the memory held.
Every state is checked against an unbroken run. Linux only.
"""

import argparse
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import goodput_bounds, goodput_kills
from benchmarks.distant_server import Link
from benchmarks.goodput_arms import ARMS, Tiers
from benchmarks.goodput_bucket import Bucket
from benchmarks.goodput_hosts import run_job
from benchmarks.goodput_job import Workload
from benchmarks.goodput_kills import Schedule

MIB = 1 << 20


@dataclass(frozen=True)
class Size:
    """What `--size` chooses.

    Attributes:
        workload: The job's state and step.
        large_share: The share at which blocking and memory are measured a second time.
        latency: The seconds that each request to the bucket waits.
        upload_seconds: The least time in which the link can move the state, either way.
        schedule: The kills.
        local_every: The steps between local saves, by arm. Where a save blocks for longer, fewer
            are best.
        durable_every: The steps between durable saves, in the arms that have a local tier.
        rounds: How often a short call is timed.
    """

    workload: Workload
    large_share: int | None
    latency: float
    upload_seconds: float
    schedule: Schedule
    local_every: dict[str, int]
    durable_every: int
    rounds: int

    def link_for(self, workload: Workload) -> Link:
        """One request may fill the link, so it does not matter how a library cuts its files."""
        rate = workload.nbytes / self.upload_seconds
        return Link(self.latency, request_rate=rate, rate=rate)


SIZES = {
    "full": Size(
        Workload(share=32 * MIB, step_seconds=0.5),
        large_share=256 * MIB,
        latency=0.04,
        upload_seconds=10.5,
        schedule=Schedule(lives=(33, 31, 36)),
        local_every={"local": 4, "local-2": 8, "orbax-p2p": 10},
        durable_every=40,
        rounds=7,
    ),
    "tiny": Size(
        Workload(share=MIB // 4, step_seconds=0.05),
        large_share=None,
        latency=0.001,
        upload_seconds=0.2,
        schedule=Schedule(lives=(1, 1.5), least_saves=2),
        local_every={"local": 2, "local-2": 2, "orbax-p2p": 2},
        durable_every=20,
        rounds=1,
    ),
}


def print_arms(bucket: Bucket, size: Size, arms: list[str], folder: str) -> None:
    lives = size.schedule.lives
    print(
        f"\n{size.workload.nbytes / 1e6:.0f} MB, steps of {size.workload.step_seconds} s, and "
        f"{len(lives) - 1} kills in {sum(lives):g} s.\n\n"
        "| Arm | Useful | Start-up | Resume | Blocked | Lost work | Started from steps |\n"
        "|---|---|---|---|---|---|---|"
    )
    bucket.link = size.link_for(size.workload)
    for arm in arms:
        bucket.objects.clear()
        with tempfile.TemporaryDirectory(prefix="goodput-", dir=folder) as local:
            tiers = Tiers(Path(local), size.local_every.get(arm), size.durable_every)
            found = goodput_kills.measure(bucket, arm, size.workload, tiers, size.schedule)
        parts = found.useful, found.start_up, found.resume, found.blocked, found.lost
        shares = " | ".join(f"{seconds / sum(parts):.1%}" for seconds in parts)
        starts = ", ".join(map(str, found.starts))
        print(f"| {ARMS[arm].title} | {shares} | {starts} |", flush=True)


def print_bounds(bucket: Bucket, size: Size, folder: str) -> None:
    print("\n| Case | Measured | Beside | Ratio | Bound |\n|---|---|---|---|---|")
    setup = goodput_bounds.Setup(bucket, folder, size.rounds, size.local_every["local"])
    bucket.link = size.link_for(size.workload)
    for row in goodput_bounds.timed_save_rows(setup, size.workload):
        print(row, flush=True)
    workloads = [size.workload]
    if size.large_share is not None:
        workloads.append(replace(size.workload, share=size.large_share))
    for workload in workloads:
        bucket.link = size.link_for(workload)
        for copies in 1, 2:
            for row in goodput_bounds.local_save_rows(setup, workload, copies):
                print(row, flush=True)


def main() -> None:
    names = [*ARMS, "bounds"]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.goodput", description=__doc__.splitlines()[0]
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; the default is all")
    parser.add_argument("--size", choices=list(SIZES), default="full")
    parser.add_argument("--lives", type=float, nargs="+", help="the seconds of each start")
    parser.add_argument("--local-every", type=int, help="the steps between local saves")
    parser.add_argument("--folder", default="/dev/shm", help="for the hosts' local folders")
    options = parser.parse_args()
    unknown = [part for part in options.parts if part not in names]
    if unknown:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(names)}")
    parts = options.parts or names
    size = SIZES[options.size]
    if options.lives:
        size = replace(size, schedule=Schedule(options.lives))
    if options.local_every:
        size = replace(size, local_every=dict.fromkeys(size.local_every, options.local_every))
    with Bucket(size.link_for(size.workload)) as bucket:
        use_only(bucket)
        # The first job waits while the libraries are imported, which no arm is to be charged for.
        run_job(bucket, id)
        arms = [part for part in parts if part in ARMS]
        if arms:
            print_arms(bucket, size, arms, options.folder)
        if "bounds" in parts:
            print_bounds(bucket, size, options.folder)


def use_only(bucket: Bucket) -> None:
    """Lead the jobs to a bucket. A setting for a real account must not outrank those for it."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(bucket.settings())


if __name__ == "__main__":
    main()
