"""A simulated save and recovery of a large model on many hosts: python -m benchmarks.simulation.

The real planners, and the code of their messages, run on shapes alone. No array exists, nothing is
written, and no network is used.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import simulated_recovery
from benchmarks.report import markdown
from benchmarks.simulated_recovery import DEVICES_PER_HOST, LARGE
from jaxckpt.native import manifest, many_hosts, plan
from jaxckpt.native.manifest import ALIGNMENT, CHECKSUM, block_count
from jaxckpt.native.write import PieceLocations
from jaxckpt.stores import names
from jaxckpt.stores.buffers import padded
from jaxckpt.text import size
from jaxckpt.tree.encoding import pack, unpack
from jaxckpt.tree.outline import Node


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _share(own: plan.WritePlan, save: str, host: int) -> PieceLocations:
    """Return what a host would have written, with zeros for its checksums."""
    sizes = own.table.sizes_of(own.pieces)
    room = padded(sizes, ALIGNMENT)
    files, numbers, offsets = [], np.zeros_like(sizes), np.zeros_like(sizes)
    for number, group in enumerate(plan.files(sizes, 4)):
        numbers[group], offsets[group] = number, np.cumsum(room[group]) - room[group]
        files.append(manifest.DataFile(names.data_file(save, host, number), int(room[group].sum())))
    checksums = bytes(CHECKSUM * int(block_count(sizes).sum()))
    return PieceLocations(files, own.pieces, numbers, offsets, checksums, sizes[:0])


def simulate(hosts: int, replicas: int) -> dict[str, str]:
    """Shard each matrix by rows over the devices of `hosts / replicas` hosts."""
    specs = LARGE.specs()
    holders = np.arange(hosts).reshape(replicas, -1).T.repeat(DEVICES_PER_HOST, axis=0)
    by_rank = {1: plan.Tiling.replicated(range(hosts)), 2: plan.Tiling(holders)}
    tilings = [by_rank[len(spec.shape)] for spec in specs]
    root = Node("list", range(len(specs)), list(range(len(specs))))
    reports, planning, loads = [], [], []
    with names.new_save() as save:
        for host in range(hosts):
            own, seconds = _timed(plan.plan, specs, tilings, host)
            share = _share(own, save, host)
            reports.append(pack(many_hosts.report(share, own.table, len(specs), root)))
            planning.append(seconds)
            loads.append(sum(file.size for file in share.files))

    def commit() -> bytes:
        share, table, tree = many_hosts.merged(
            list(map(unpack, reports)), own.table, len(specs), root
        )
        return share.manifest(save, tree, None, table).encode()

    data, merging = _timed(commit)
    opened, opening = _timed(manifest.decode, data, "the manifest")
    return {
        "State": size(opened.outline.nbytes),
        "Pieces / files": f"{len(opened.piece_files):,} / {len(opened.files):,}",
        "Planning on each host": f"{np.median(planning) * 1000:.0f} ms",
        "Busiest host over the mean": f"{max(loads) / np.mean(loads):.3f}",
        "Sent to process 0": size(sum(map(len, reports))),
        "Merging there": f"{merging:.2f} s",
        "Manifest": size(len(data)),
        "Opening it": f"{opening:.2f} s",
    }


def _print_saves(hosts: int) -> None:
    columns = {
        f"{hosts // 8:,} hosts, fully sharded": simulate(hosts // 8, 1),
        f"{hosts:,} hosts, fully sharded": simulate(hosts, 1),
        f"{hosts:,} hosts, 16 replicas": simulate(hosts, 16),
    }
    figures = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in figures]
    print(markdown([["Simulation", *columns], *rows]), end="\n\n")


def _print_recoveries(hosts: int) -> bool:
    """Print a row for each recovery, and tell whether all have met their targets."""
    cases = simulated_recovery.cases(hosts)
    outcomes = {name: simulated_recovery.simulate(case) for name, case in cases.items()}
    titles = next(iter(outcomes.values())).figures()
    rows = [[name, *outcome.figures().values()] for name, outcome in outcomes.items()]
    print(markdown([[f"Simulated recovery, saved on {hosts:,} hosts", *titles], *rows]))
    missed = [name for name, outcome in outcomes.items() if not outcome.meets_targets]
    for name in missed:
        print(f"Over 2 s, or over twice a share: {name}")
    return not missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--hosts", type=int, choices=[16, 128, 1024], default=1024)
    parser.add_argument("--only", choices=["save", "recovery"])
    arguments = parser.parse_args()
    if arguments.only != "recovery":
        _print_saves(arguments.hosts)
    if arguments.only != "save" and not _print_recoveries(arguments.hosts):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
