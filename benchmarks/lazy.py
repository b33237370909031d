"""Lazy trees: an average of checkpoints, single leaves, and what a bucket has to send.

    python -m benchmarks.lazy [--size full] [--rounds 3] [--folder DIR] [PART ...]

The parts are `average`, `leaves` and `bucket`. Each average runs in a new process, whose imports
are not timed, and its memory is that process's peak, with Python and JAX included. Every contender
makes its result durable. It needs Linux, and at full size 35 GB of disk.
"""

import argparse
import dataclasses
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxckpt
from benchmarks.distant_server import DistantServer, Link, settings
from benchmarks.method import memory_status, remove, set_cache


@dataclasses.dataclass(frozen=True)
class Size:
    """A transformer as GPT-2 is built, and the rows of the one large array in the bucket."""

    width: int
    layers: int
    vocabulary: int
    rows: int


SIZES = {"full": Size(1280, 22, 50_257, 250_000), "tiny": Size(64, 2, 1000, 2000)}
CHECKPOINTS = 8
STEPS_IN_BUCKET = 5
RUN_CONTENDER = "import sys, benchmarks.lazy as this; this.run_contender(*sys.argv[1:])"


def weights(size, seed):
    width = size.width
    shapes = {"embed": (size.vocabulary, width)}
    for layer in range(size.layers):
        dense = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        for name, (inputs, outputs) in dense.items():
            shapes[f"h.{layer}.{name}.weight"] = inputs * width, outputs * width
            shapes[f"h.{layer}.{name}.bias"] = (outputs * width,)
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, "f4") for name, shape in shapes.items()}


# --- An average ---


def mean(*leaves):
    return jaxckpt.defer(lambda *xs: sum(xs) / len(xs), *leaves, elementwise=True)


def with_lazy_trees(paths, target):
    jaxckpt.save(jax.tree.map(mean, *map(jaxckpt.lazy, paths)), target)


def file_by_file(paths, target):
    total = load_file(paths[0])
    for path in paths[1:]:
        for name, values in load_file(path).items():
            total[name] += values
    for values in total.values():
        values /= len(paths)
    save_durably(total, target)


def tensor_by_tensor(paths, target):
    files = [safe_open(path, "numpy") for path in paths]
    total = {name: files[0].get_tensor(name) for name in files[0].keys()}  # noqa: SIM118
    for name, values in total.items():
        for file in files[1:]:
            values += file.get_tensor(name)
        values /= len(paths)
    save_durably(total, target)


def save_durably(tensors, target):
    save_file(tensors, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


CONTENDERS = {
    "Lazy trees": (with_lazy_trees, ""),
    "Lazy trees, on the safetensors files": (with_lazy_trees, ".safetensors"),
    "safetensors, file by file": (file_by_file, ".safetensors"),
    "safetensors, tensor by tensor": (tensor_by_tensor, ".safetensors"),
}


def inputs(folder, suffix):
    return [Path(folder, f"inputs{suffix}", f"{number}{suffix}") for number in range(CHECKPOINTS)]


def run_contender(name, folder):
    average, suffix = CONTENDERS[name]
    assert jaxckpt.lazy and jaxckpt.defer and jaxckpt.save and jax.devices()
    started = time.perf_counter()
    average(inputs(folder, suffix), Path(folder, "results", f"soup{suffix}"))
    print(json.dumps([time.perf_counter() - started, memory_status("VmHWM")]))


def measure_average(size, rounds, folder):
    expected = defaultdict(int)
    for number in range(CHECKPOINTS):
        state = weights(size, number)
        for suffix in ("", ".safetensors"):
            jaxckpt.save(state, inputs(folder, suffix)[number])
        for name in state:
            expected[name] += state[name] / CHECKPOINTS
    jaxckpt.save(dict(expected), folder / "expected")
    gigabytes = sum(values.nbytes for values in state.values()) / 1e9
    del expected, state

    seconds, peaks, order = defaultdict(list), defaultdict(int), random.Random(0)
    for warm in [False, True] * rounds:
        for name in order.sample(list(CONTENDERS), len(CONTENDERS)):
            suffix = CONTENDERS[name][1]
            remove(folder / "results")
            (folder / "results").mkdir()
            set_cache(folder, warm=False)
            set_cache(folder / f"inputs{suffix}", warm)
            output = subprocess.check_output([sys.executable, "-c", RUN_CONTENDER, name, folder])
            taken, peak = json.loads(output)
            seconds[name, warm].append(taken)
            peaks[name] = max(peaks[name], peak)
            result = folder / "results" / f"soup{suffix}"
            if difference := jaxckpt.diff(result, folder / "expected", rtol=1e-5):
                raise AssertionError(f"{name} gave another average:\n{difference}")

    print(f"\n| {CHECKPOINTS} checkpoints of {gigabytes:.2f} GB | Cold | Cached | Peak memory |")
    print("|---|---|---|---|")
    for name in CONTENDERS:
        cells = []
        for warm in (False, True):
            taken = seconds[name, warm]
            ratio = statistics.median(taken) / statistics.median(seconds["Lazy trees", warm])
            spread = f"{min(taken):.1f}-{max(taken):.1f}"
            cells.append(f"{statistics.median(taken):.1f} s ({spread}), {ratio:.2f}x")
        print(f"| {name} | {' | '.join(cells)} | {peaks[name] / 1e9:.2f} GB |", flush=True)


# --- One leaf ---


def measure_leaves(size, rounds, folder):
    state = weights(dataclasses.replace(size, layers=1), 0)
    jaxckpt.save(state, folder / "ours")
    jaxckpt.save(state, folder / "theirs.safetensors")
    set_cache(folder, warm=True)
    ours, theirs = jaxckpt.lazy(folder / "ours"), jaxckpt.lazy(folder / "theirs.safetensors")
    readers = {
        "safe_open": safe_open(folder / "theirs.safetensors", "numpy").get_tensor,
        "ours": lambda name: np.asarray(ours[name]),
        "theirs": lambda name: np.asarray(theirs[name]),
    }
    print("\n| One cached leaf | `safe_open` | Lazy, our format | Lazy, safetensors |")
    print("|---|---|---|---|")
    for name in ("embed", "h.0.up.weight", "h.0.out.weight", "h.0.up.bias"):
        seconds, order = defaultdict(list), random.Random(0)
        for _ in range(10 * rounds):
            for reader in order.sample(list(readers), len(readers)):
                started = time.perf_counter()
                values = readers[reader](name)
                seconds[reader].append(time.perf_counter() - started)
                assert np.array_equal(values, state[name])
                del values
        medians = [statistics.median(seconds[reader]) for reader in readers]
        cells = [f"{1e3 * taken:.3f} ms, {taken / medians[0]:.2f}x" for taken in medians]
        print(f"| {state[name].nbytes / 1e6:.3g} MB | {' | '.join(cells)} |", flush=True)


# --- A bucket ---


def measure_bucket(size, _rounds, _folder):
    near = Link(0, 1e12, 1e12)
    with DistantServer(near) as server:
        os.environ.update(settings(server.server_port))

        def count(name, call):
            """On a busy link a request also waits for others' bytes, so it is counted on both."""
            cells = []
            for link in (Link(0.25, 1e12, 1e12), Link()):
                server.link, server.log, server.bytes_sent = link, [], 0
                result = call()
                cells.append(server.in_series())
            cells += [len(server.log), f"{server.bytes_sent / 1e6:.2f} MB"]
            print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
            server.link = near
            return result

        print("\n| With opening | In series | The same at 250 MB/s | Requests | Downloaded |")
        print("|---|---|---|---|---|")
        table = np.random.default_rng(0).random((size.rows, 1000), "f4")
        jaxckpt.save(table, "s3://bucket/table")
        for name, rows in {"neighbouring": slice(5, 8), "distant": [5, size.rows // 2, -1]}.items():
            found = count(
                f"Three {name} rows of {table.nbytes / 1e9:.2g} GB",
                lambda rows=rows: np.asarray(jaxckpt.lazy("s3://bucket/table")[rows]),
            )
            assert np.array_equal(found, table[rows])
        server.objects.clear()

        small = Size(size.width // 4, size.layers // 2, size.vocabulary // 4, 0)
        states = [weights(small, step) for step in range(STEPS_IN_BUCKET)]
        with jaxckpt.Run("s3://bucket/run") as run:
            for step, state in enumerate(states):
                run.save(step, state)
        expected = jax.tree.map(lambda *xs: sum(xs) / len(xs), *states)

        def average():
            return jax.tree.map(mean, *(jaxckpt.lazy(run.path(step)) for step in run.steps))

        megabytes = sum(values.nbytes for values in expected.values()) / 1e6
        what = f"The average of {len(states)} steps of {len(expected)} leaves, {megabytes:.0f} MB"
        assert not jaxckpt.diff(count(what, lambda: jaxckpt.to_host(average())), expected)
        targets = iter(["s3://bucket/first", "s3://bucket/second"])
        count("The same, saved to the bucket", lambda: jaxckpt.save(average(), next(targets)))
        assert not jaxckpt.diff("s3://bucket/second", expected)


PARTS = {"average": measure_average, "leaves": measure_leaves, "bucket": measure_bucket}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default TMPDIR")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            PARTS[part](SIZES[options.size], options.rounds, Path(folder))


if __name__ == "__main__":
    main()
