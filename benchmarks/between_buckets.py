"""What a partial read moves from a bucket, and what a conversion between two buckets holds.

    python -m benchmarks.between_buckets s3://one/scratch s3://other/scratch [--gigabytes 4]

It writes below both URLs, and removes what it wrote. It needs Linux, on an otherwise quiet machine:
the bytes moved are all that the machine receives meanwhile, on any interface.
"""

import argparse
import secrets
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxckpt
from benchmarks.convert_memory import workload
from jaxckpt.containers.folders import files_under
from jaxckpt.stores import open_store
from jaxckpt.stores.listing import Folder

PAIRS = [
    ("safetensors", "jaxckpt"),
    ("jaxckpt", "safetensors"),
    ("safetensors", "orbax"),
    ("orbax", "jaxckpt"),
]

CONVERT = """
import sys, jaxckpt
jaxckpt.convert(sys.argv[1], sys.argv[2], format=sys.argv[3])
for file, field in (("status", "VmHWM"), ("io", "write_bytes")):
    print(next(line.split()[1] for line in open(f"/proc/self/{file}") if line.startswith(field)))
"""


def received():
    interfaces = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.partition(":")[2].split()[0]) for line in interfaces)


def remove(url):
    store = open_store(url)
    store.delete(files_under(Folder(store)))


def moved_for_one_leaf(url):
    bias = np.arange(1000, dtype="f4")
    jaxckpt.save(workload(1) | {"bias": bias}, file := f"{url}/model.safetensors")
    before = received()
    found = jaxckpt.restore(file, at="bias", to="numpy")
    moved = received() - before
    np.testing.assert_array_equal(found, bias)
    return moved


def converted(source, target, formats, gigabytes):
    """Return the peak bytes in memory and the bytes written to disk, once the values are right."""
    state = workload(gigabytes)
    jaxckpt.save(state, source, format=formats[0])
    command = [sys.executable, "-c", CONVERT, source, target, formats[1]]
    peak, written = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    if difference := jaxckpt.diff(target, state):
        raise AssertionError(f"The conversion changed values:\n{difference}")
    return int(peak) * 1024, int(written)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("urls", nargs=2, metavar="URL")
    parser.add_argument("--gigabytes", type=float, default=4)
    arguments = parser.parse_args()
    first, second = (f"{url.rstrip('/')}/{secrets.token_hex(4)}" for url in arguments.urls)
    try:
        print(f"A leaf of 4 kB in a file of 1 GB moves {moved_for_one_leaf(first) / 1e3:.0f} kB.\n")
        print("| From | To | Peak | Written to the local disk |\n|---|---|---|---|")
        for pair in PAIRS:
            remove(first), remove(second)
            # SeaweedFS lists an emptied folder for a while, so each pair has names of its own.
            source, target = (f"{url}/{'-'.join(pair)}" for url in (first, second))
            peak, written = converted(source, target, pair, arguments.gigabytes)
            print(
                f"| {' | '.join(pair)} | {peak / 1e6:.0f} MB | {written / 1e6:.1f} MB |", flush=True
            )
    finally:
        remove(first), remove(second)


if __name__ == "__main__":
    main()
