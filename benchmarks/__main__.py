"""Measure jaxckpt beside its peers: python -m benchmarks [CASE ...]."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.peers import PEERS

CASES = ("large", "many", "varied", "sharded", "background", "transfers")
CASES += ("manager", "hosts", "s3", "memory", "imports")
_HEAPS = {"large": 12e9, "many": 1e9, "sharded": 12e9, "background": 8e9, "hosts": 8e9, "s3": 3e9}


def _run(
    case: str, options: argparse.Namespace, folder: str, peers: list[str], processes: int = 1
) -> Iterator[list]:
    """Run a case in new processes, and yield the samples of the first."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    kept = options.allocator == "kept" and options.size == "full"
    job = {
        "case": case,
        "size": options.size,
        "folder": folder,
        "rounds": options.rounds,
        "peers": peers,
        "heap": int(_HEAPS.get(case, 0) / processes) if kept else 0,
        "processes": processes,
        "address": address,
    }
    devices = 8 // processes if case in ("varied", "sharded", "hosts") else 1
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", json.dumps(job | {"rank": rank})],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.DEVNULL if rank else subprocess.PIPE,
            text=True,
        )
        for rank in range(processes)
    ]
    output = workers[0].communicate()[0]
    if any([worker.wait() for worker in workers]):  # noqa: C419 (each must be waited for)
        sys.exit(f"The case {case} failed.")
    for line in output.splitlines():
        if line.startswith("sample ") and not line.startswith('sample ["warm-up'):
            yield json.loads(line.removeprefix("sample "))


def _samples(case: str, options: argparse.Namespace, folder: str) -> Iterator[list]:
    if case == "memory":
        for peer in options.peers:
            yield from _run(case, options, folder, [peer])
    elif case == "hosts":
        for processes in (2, 4):
            yield from _run(case, options, folder, options.peers, processes)
    else:
        yield from _run(case, options, folder, options.peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; the default is all")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--allocator", choices=["kept", "default"], default="default")
    parser.add_argument(
        "--folder", help="a folder on the disk to measure; the default is temporary"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for the results"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    cases = options.cases or list(CASES)
    if "s3" in cases and not {"AWS_ENDPOINT_URL", "JAXCKPT_S3_URL"} <= set(os.environ):
        print("Leaving out s3, which needs AWS_ENDPOINT_URL and JAXCKPT_S3_URL.")
        cases.remove("s3")
    results = report.Results(options.size, options.allocator)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for case in cases:
            print(f"Measuring {case}", file=sys.stderr)
            for sample in _samples(case, options, os.path.abspath(folder)):
                results.add(*sample)
            results.write(options.out)
    print(results.table())
    print(f"\nThe samples, this table and a chart are in {options.out}.")


if __name__ == "__main__":
    main()
