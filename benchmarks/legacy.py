"""Converting a large pickle, beside `pickle.load` plus `save`; and opening a very deep graph.

    python -m benchmarks.legacy [--megabytes 500] [--repeats 5]

Each measurement runs in a new process, after its imports, with the file in the page cache. The
contenders take turns in shuffled order. Memory is the growth of the peak resident size.
"""

import argparse
import json
import pickle
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxckpt

DEPTH = 100_000
# The protocol, the number of arrays, the file's bytes for each byte of data, and the target ratio.
WORKLOADS = {
    "protocol 0": (0, 100, 1.08, 3.0),
    "protocol 2": (2, 100, 1.5, 1.5),
    "protocol 4": (4, 100, 1.0, 1.5),
    "protocol 4, one array": (4, 1, 1.0, 1.5),
    "protocol 4, 10,000 arrays": (4, 10_000, 1.0, 1.5),
    "protocol 5": (5, 100, 1.0, 1.5),
}


def unpickle_and_save(source, target):
    with open(source, "rb") as file:
        jaxckpt.save(pickle.load(file), target)


def convert(source, target):
    jaxckpt.convert(source, target)


CONTENDERS = {"pickle": unpickle_and_save, "jaxckpt": convert}


def resident_bytes(field):
    status = Path("/proc/self/status")
    if not status.exists():  # macOS gives the peak only, in bytes.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    line = next(line for line in status.read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def measure_here(contender, source, target):
    small = Path(target).with_name("small.pkl")
    small.write_bytes(pickle.dumps([np.ones(3)]))
    CONTENDERS[contender](small, target)
    shutil.rmtree(target)
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    CONTENDERS[contender](source, target)
    print(json.dumps([time.perf_counter() - start, resident_bytes("VmHWM") - before]))


def measure(contender, source, target):
    shutil.rmtree(target, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.legacy", "--measure", contender, source, target]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(name, folder, megabytes, repeats):
    protocol, count, growth, target = WORKLOADS[name]
    generator, size = np.random.default_rng(0), int(megabytes * 1e6 / growth / count / 4)
    tree = {f"w{i}": generator.standard_normal(size, np.float32) for i in range(count)}
    source = folder / "model.pkl"
    with open(source, "wb") as file:
        pickle.dump(tree, file, protocol)
    runs = {contender: [] for contender in CONTENDERS}
    for _ in range(repeats):
        for contender in random.sample(list(CONTENDERS), len(CONTENDERS)):
            runs[contender].append(measure(contender, source, folder / contender))
    assert not jaxckpt.diff(folder / "jaxckpt", tree)
    times = {contender: sorted(seconds for seconds, _ in runs[contender]) for contender in runs}
    medians = {contender: statistics.median(times[contender]) for contender in runs}
    spreads = [f"{medians[c]:.2f} s ({times[c][0]:.2f} to {times[c][-1]:.2f})" for c in runs]
    nbytes = source.stat().st_size
    memory = max(added for _, added in runs["jaxckpt"]) / nbytes
    ratio = f"{medians['jaxckpt'] / medians['pickle']:.2f}x (at most {target}x)"
    print(f"| {name} | {nbytes / 1e6:.0f} MB | {' | '.join(spreads)} | {ratio} | {memory:.2f}x |")


def deep_graph():
    """Return a Theano expression that applies one op again and again to a shared variable."""
    parts = {
        b"\xf0": b"ctheano.tensor.var\nTensorVariable\n",
        b"\xf1": b"ctheano.gof.graph\nApply\n",
        b"\xf2": b"ctheano.tensor.elemwise\nElemwise\n)\x81",
        b"\xf3": b"ctheano.tensor.type\nTensorType\n)\x81",
    }
    memo = b"".join(opcodes + b"q" + key + b"0" for key, opcodes in parts.items())
    weight = (
        b"ctheano.tensor.sharedvar\nTensorSharedVariable\n)\x81}(U\x04nameU\x01WU\x04typeh\xf3"
        b"U\x09containerctheano.gof.link\nContainer\n)\x81}U\x07storage]"
        + pickle.dumps(np.ones(3), 2)[2:-1]
        + b"asbub"
    )
    down = (
        b"h\xf0)\x81}(U\x04typeh\xf3U\x05indexK\x00U\x05ownerh\xf1)\x81}(U\x02oph\xf2U\x06inputs]"
    )
    return b"\x80\x02" + memo + down * DEPTH + weight + b"aubub" * DEPTH + b"."


def open_deep_graph(folder):
    source = folder / "deep.pkl"
    source.write_bytes(deep_graph())
    for name, call in {"convert": jaxckpt.convert, "rewrite": jaxckpt.legacy.rewrite}.items():
        start = time.perf_counter()
        call(source, folder / name)
        seconds = time.perf_counter() - start
        assert jaxckpt.restore(folder / name)["W"].tolist() == [1, 1, 1]
        limit = sys.getrecursionlimit()
        print(f"A graph {DEPTH:,} ops deep: {name} takes {seconds:.1f} s, recursion limit {limit}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=500, help="the size of each pickle")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure_here(*arguments.measure)
        return
    print("| Pickle | Size | pickle.load + save | convert | Ratio | Memory added / size |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in WORKLOADS:
            compare(name, Path(folder), arguments.megabytes, arguments.repeats)
        open_deep_graph(Path(folder))


if __name__ == "__main__":
    main()
