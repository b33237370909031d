"""What a long run costs, and what `donate` saves: python -m benchmarks.long_run [--size tiny].

A short and a long run take turns at each call, so both meet the same disk. The state is 4 KB, so
that the run's own work is all that shows. A call's time is the mean, since some do more work.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxckpt
from benchmarks.distant import NEAR
from benchmarks.distant_server import DistantServer, settings
from benchmarks.method import peak_memory
from benchmarks.report import markdown
from jaxckpt.devices.uploads import Uploader
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import open_store

STATE = {"w": np.ones(1024, "f4")}
RULES = {"3 and the best": {"keep_last": 3, "keep_best": ("loss", "min")}, "all": {}}


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def save(run, step):
    run.save(step, STATE, metrics={"loss": 1 / (step + 1), "rate": 0.1, "norm": step % 7})
    run.wait()


def requests_for_history(folder, steps):
    """Copy a run to a bucket on loopback, and count the requests of `run.history` there."""
    with DistantServer(NEAR) as server:
        os.environ.update(settings(server.server_port))
        bucket = open_store("s3://bucket/run")

        def upload(file):
            with bucket.child(file.parent.name).replace(file.name) as stream:
                stream.write(file.read_bytes())

        run_all(upload, [file for file in folder.glob("*/*") if file.suffix != ".data"], 8)
        server.log = []
        assert len(jaxckpt.Run(bucket.location).history["loss"]["step"]) == steps
        return len(server.log)


def mean_times(runs, turns, call):
    """Let the runs take turns at a call, and return its mean time in each."""
    seconds = {length: [] for length in runs}
    for left in range(turns, 0, -1):
        for length, run in runs.items():
            seconds[length].append(timed(functools.partial(call, run, length - left)))
    return [statistics.mean(one) for one in seconds.values()]


def long_run(folder, rules, lengths, turns):
    """Return the times of each call in a short and a long run, and facts of the long history."""
    runs = {length: jaxckpt.Run(folder / str(length), **rules) for length in lengths}
    for length, run in runs.items():
        for step in range(length - turns):
            save(run, step)
    times = {"save": mean_times(runs, turns, save)}
    path = folder / str(lengths[1])
    # One collection of Python's garbage takes as long as the call, so the median of five is taken.
    history = statistics.median(timed(lambda: jaxckpt.Run(path).history) for _ in range(5))
    facts = [f"{history:.2f} s", str(len(list((path / ".history").iterdir())))]
    facts.append(str(requests_for_history(path, lengths[1])))

    # An evaluator has a Run of its own. Its first calls read the folder, and are left out.
    runs = {n: jaxckpt.Run(folder / str(n), keep_best=("loss", "min")) for n in lengths}
    newest = {run: run.best for run in runs.values()}
    times["report"] = mean_times(runs, turns, lambda run, n: run.report(newest[run], {"score": n}))
    times["best"] = mean_times(runs, turns // 4, lambda run, _: run.best)
    return times, facts


def donation(folder, length):
    """Return rows with the peak of a resume's memory, the template's included, over the state's."""

    def state():
        leaves = [jax.numpy.full(length, float(n), "f4") for n in range(16)]
        return jax.block_until_ready({"params": leaves[:15], "ema": leaves[15]})

    def watched(uploader, parts):
        array = put(uploader, parts)
        live.append(sum(one.nbytes for one in jax.live_arrays()))
        return array

    def row(**options):
        like, run = state(), jaxckpt.Run(folder)
        live.clear()
        with mock.patch.object(Uploader, "put", watched):
            grown = peak_memory(lambda: jax.block_until_ready(run.resume(like, **options)))
        return [str(options), *(f"{peak / nbytes:.2f}" for peak in (max(live), nbytes + grown))]

    jaxckpt.save(state(), folder / "0")
    put, live, nbytes = Uploader.put, [], 64 * length
    header = ["Peak of a resume, over the state", "Live arrays", "Resident memory"]
    return [header, row(), row(donate=True), row(donate=True, allow_missing="ema")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    is_full = parser.parse_args().size == "full"
    lengths, turns = ((100, 10_000), 80) if is_full else ((5, 20), 4)
    with tempfile.TemporaryDirectory() as folder:
        print(markdown(donation(Path(folder), 1 << (24 if is_full else 12))), end="\n\n")
    calls = [["Kept", "Call", *(f"At {length:,} steps" for length in lengths), "Ratio"]]
    histories = [["Kept", "`run.history`", "Its files", "Its requests in a bucket"]]
    for name, rules in RULES.items():
        with tempfile.TemporaryDirectory() as folder:
            times, facts = long_run(Path(folder), rules, lengths, turns)
        for call, (short, long) in times.items():
            in_ms = (f"{1000 * seconds:.1f} ms" for seconds in (short, long))
            calls.append([name, call, *in_ms, f"{long / short:.2f}"])
        histories.append([name, *facts])
    print(markdown(calls), markdown(histories), sep="\n\n")


if __name__ == "__main__":
    main()
