"""The peak memory of converting a large checkpoint to another format, and back.

    python -m benchmarks.convert_memory [--gigabytes 4] [--folder DIR] [FORMAT ...]

Half of the bytes are in one array, and the rest in 100. Each conversion runs in a new process, and
the figure is that process's peak resident size, with Python and JAX included. It needs Linux.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxckpt

FORMATS = ("safetensors", "flax", "npz", "orbax")
ROW = 10_000

# ru_maxrss would include the peak of the process that started this one.
CONVERT = """
import sys, jaxckpt
jaxckpt.convert(sys.argv[1], sys.argv[2], format=sys.argv[3])
with open("/proc/self/status") as status:
    print(next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")))
"""


def workload(gigabytes):
    """Return arrays in which no two rows are equal. They are windows onto one small buffer."""
    rows = round(gigabytes * 1e9 / (4 * ROW))
    values = np.random.default_rng(0).standard_normal(rows + ROW - 1, np.float32)
    table = np.lib.stride_tricks.sliding_window_view(values, ROW)
    return {"embedding": table[: rows // 2], "layers": np.array_split(table[rows // 2 :], 100)}


def peak_of_converting(source, target, format):
    command = [sys.executable, "-c", CONVERT, source, target, format]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def round_trip(parent, format, gigabytes):
    """Return the peak bytes of each direction, once the values are known to have survived."""
    state = workload(gigabytes)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        jaxckpt.save(state, ours)
        there = peak_of_converting(ours, theirs, format)
        shutil.rmtree(ours)
        back = peak_of_converting(theirs, ours, "jaxckpt")
        if difference := jaxckpt.diff(ours, state):
            raise AssertionError(f"The round trip through {format} changed values:\n{difference}")
    return there, back


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", default=FORMATS, metavar="FORMAT")
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--folder", help="where to write twice that size; by default TMPDIR")
    arguments = parser.parse_args()
    print("| Format | Peak to it | Peak back |\n|---|---|---|")
    for format in arguments.formats:
        there, back = round_trip(arguments.folder, format, arguments.gigabytes)
        print(f"| {format} | {there / 1e6:.0f} MB | {back / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
