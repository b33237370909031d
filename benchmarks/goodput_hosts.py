"""Start the processes of one job on loopback, hear what they report, and kill them."""

import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax

from benchmarks.goodput_bucket import Bucket
from benchmarks.goodput_job import HOSTS

# Processes are forked from one that has imported every library and has started no backend. Four
# processes that import at once on a small machine would measure that machine, and not a restart.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["benchmarks.goodput_bounds", "benchmarks.goodput_kills", "gcsfs", "obstore"]
)
_PATIENCE = 600

Reports = dict[str, list[Any]]
"""What one process has reported, in order, under each name."""


class Host:
    """What a function that runs on the hosts gets as its first argument."""

    def __init__(self, rank: int, folder: Path, barrier: Any) -> None:
        self.rank = rank
        self._file = _reports_file(folder, rank)
        self._barrier = barrier

    def report(self, name: str, value: Any) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps([name, value]) + "\n")

    def timed(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        """Meet the other processes, make a call, and report when it began and ended."""
        self._barrier.wait()
        began = time.monotonic()
        result = jax.block_until_ready(call(*arguments))
        ended = time.monotonic()
        # A process that went on would take a core from those that are still being timed.
        self._barrier.wait()
        self.report(name, [began, ended])
        return result

    def finish(self) -> None:
        """Say that all is reported, and wait to be killed, with whatever is still open."""
        self.report("finished", True)
        multiprocessing.parent_process().join()
        os._exit(1)


class Hosts:
    """Runs `function(host, *arguments)` in each process of a job. Leaving the block kills all."""

    def __init__(self, bucket: Bucket, function: Callable[..., None], *arguments: Any) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.reports: list[Reports] = []
        """Those of each process, once all are killed."""
        self._bucket = bucket
        self._scratch = tempfile.TemporaryDirectory(prefix="goodput-")
        self._folder = Path(self._scratch.name)
        _output_file(self._folder).touch()
        self._barrier = _CONTEXT.Barrier(HOSTS)
        hosts = [Host(rank, self._folder, self._barrier) for rank in range(HOSTS)]
        self._processes = [
            _CONTEXT.Process(
                target=_run, args=(host, self._folder, address, function, arguments), daemon=True
            )
            for host in hosts
        ]

    def __enter__(self) -> Self:
        for process in self._processes:
            process.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._bucket.cut_connections()
        self.reports = self._read()
        printed = _output_file(self._folder).read_text()
        self._scratch.cleanup()
        # Unless the job has failed, only Python's warnings are worth seeing among the log lines.
        for line in printed.splitlines():
            if kind is not None or "Warning: " in line:
                print(line, file=sys.stderr)

    def run_until(self, moment: float) -> None:
        """Let the job run until `time.monotonic()` reaches a moment."""
        sentinels = [process.sentinel for process in self._processes]
        if multiprocessing.connection.wait(sentinels, max(0.0, moment - time.monotonic())):
            raise RuntimeError("A process of the job has failed. What it printed is above.")

    def wait_for(self, name: str, count: int = 1) -> None:
        """Let the job run until every process has made so many reports of some name."""
        deadline = time.monotonic() + _PATIENCE
        while any(len(reports[name]) < count for reports in self._read()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job has not reported {name!r} in {_PATIENCE} s.")
            self.run_until(time.monotonic() + 0.2)

    def _read(self) -> list[Reports]:
        found: list[Reports] = [defaultdict(list) for _ in range(HOSTS)]
        for rank, reports in enumerate(found):
            file = _reports_file(self._folder, rank)
            text = file.read_text() if file.exists() else ""
            for line in text.split("\n")[:-1]:  # A line without its end is not yet written.
                name, value = json.loads(line)
                reports[name].append(value)
        return found


def run_job(bucket: Bucket, function: Callable[..., None], *arguments: Any) -> list[Reports]:
    """Run a job to its end in every process, kill it, and return its reports."""
    with Hosts(bucket, function, *arguments) as hosts:
        hosts.wait_for("finished")
    return hosts.reports


def seconds_of(name: str, reports: list[Reports]) -> list[float]:
    """Return how long each `Host.timed` call took, from the first start to the last end."""
    rounds = zip(*(of_process[name] for of_process in reports), strict=True)
    return [max(end for _, end in spans) - min(start for start, _ in spans) for spans in rounds]


def _reports_file(folder: Path, rank: int) -> Path:
    return folder / f"reports-{rank}"


def _output_file(folder: Path) -> Path:
    return folder / "output"


def _run(
    host: Host, folder: Path, address: str, function: Callable[..., None], arguments: tuple
) -> None:
    with _output_file(folder).open("a") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        HOSTS,
        host.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    try:
        function(host, *arguments)
    except BaseException:
        # An ordinary exit would wait for the threads of a save, and for the other processes.
        traceback.print_exc()
        os._exit(1)
    host.finish()
