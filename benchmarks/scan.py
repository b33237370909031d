"""`run.scan` beside a bare `lax.scan`: python -m benchmarks.scan [--size tiny] [--every N].

Both train the 16 seeds of `examples/train_seeds_with_scan.py`, and take turns at going first. JAX's
caches are cleared before each turn, so each traces and compiles its loop. A turn ends when the
metrics are on the host and, for the run, when its last save is durable.
"""

import argparse
import contextlib
import gc
import io
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.report import markdown
from examples import train_seeds_with_scan as example

COMPILING = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)


def bare(steps, _every):
    state, metrics = jax.lax.scan(example.step_fn, example.new_state(), jnp.arange(steps))
    return jax.block_until_ready(state), jax.device_get(metrics)


def with_run(steps, every):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return example.train(folder, steps, every)


def bits(result):
    state, metrics = result
    leaves = jax.tree.leaves((state._replace(key=jax.random.key_data(state.key)), metrics))
    return [np.asarray(leaf).tobytes() for leaf in leaves]


def timed(train, steps, every):
    """Return a turn's result, and its seconds by each measure."""
    compiling = []

    def listen(event, seconds, **_):
        if event in COMPILING:
            compiling.append(seconds)

    jax.clear_caches()
    jax.block_until_ready(example.new_state())  # Compiling this would only dilute the ratio.
    gc.collect()
    jax.monitoring.register_event_duration_secs_listener(listen)
    started = time.perf_counter()
    processor_started = time.process_time()
    result = train(steps, every)
    seconds = time.perf_counter() - started
    processor_seconds = time.process_time() - processor_started
    jax.monitoring.unregister_event_duration_listener(listen)
    return result, {
        "With compiling": seconds,
        "Without": seconds - sum(compiling),
        # Other programs on the machine disturb this one least.
        "Processor time, with compiling": processor_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["tiny", "full"], default="full")
    parser.add_argument("--rounds", type=int, help="by default 21, or 1 at the tiny size")
    parser.add_argument("--every", type=int, default=example.EVERY, help="at the full size")
    arguments = parser.parse_args()
    if arguments.size == "tiny":
        steps, every, rounds = 20, 10, arguments.rounds or 1
    else:
        steps, every, rounds = example.STEPS, arguments.every, arguments.rounds or 21
        for train in (bare, with_run):  # The first use of each imports modules.
            train(2, 1)

    measures = {}
    for number in range(rounds):
        results = []
        for train in (bare, with_run) if number % 2 == 0 else (with_run, bare):
            result, seconds = timed(train, steps, every)
            results.append(bits(result))
            for name, value in seconds.items():
                measures.setdefault(name, {bare: [], with_run: []})[train].append(value)
        assert results[0] == results[1], "The two have trained to different bits."

    title = f"{steps:,} steps, saved every {every:,}"
    rows = [[title, "`lax.scan`", "`run.scan`", "Ratio (by round)"]]
    for name, times in measures.items():
        theirs = statistics.median(times[bare])
        ours = statistics.median(times[with_run])
        ratios = np.divide(times[with_run], times[bare])
        ratio = f"{ours / theirs:.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        rows.append([name, f"{theirs:.2f} s", f"{ours:.2f} s", ratio])
    print(markdown(rows))


if __name__ == "__main__":
    main()
