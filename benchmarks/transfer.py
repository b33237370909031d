"""A repeated `transfer` beside a `jit` by hand: python -m benchmarks.transfer [--width N].

A trainer holds a Llama of 32 layers in float32, one leaf for each of its 291 tensors, sharded by
rows over four devices. A sampler wants the layers stacked, transposed and in bfloat16, with q, k and
v joined, and sharded by columns. By hand, that is one `jit`, and a `device_put` if the sampler has
other devices. The two take turns at going first, and a turn ends when the result is ready.
"""

import argparse
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from benchmarks.report import markdown
from jaxckpt import From

LAYERS = 32
MATRICES = ("o", "gate", "up", "down")
NORMS = ("norm1", "norm2")


def trainer_state(width, mesh):
    random = np.random.default_rng(0)

    def leaf(*shape):
        values = random.standard_normal(shape, np.float32)
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))

    def layer():
        shapes = {"q": (width, width), "k": (width // 4, width), "v": (width // 4, width)}
        shapes |= {"o": (width, width), "gate": (3 * width, width), "up": (3 * width, width)}
        shapes |= {"down": (width, 3 * width), "norm1": (width,), "norm2": (width,)}
        return {name: leaf(*shape) for name, shape in shapes.items()}

    ends = {"embed": leaf(16 * width, width), "head": leaf(16 * width, width), "norm": leaf(width)}
    return ends | {"layers": [layer() for _ in range(LAYERS)]}


def table_for(width):
    parts = [f"layers.{{l}}.{name}" for name in "qkv"]
    table = {"qkv": From(parts, "l h d -> l d h", h=(width, width // 4, width // 4))}
    table |= {name: From(f"layers.{{l}}.{name}", "l o i -> l i o") for name in MATRICES}
    table |= {name: f"layers.{{l}}.{name}" for name in NORMS}
    return table | {"head": From("head", "v d -> d v")}


def stacked_by_hand(params):
    def stack(name):
        return jnp.stack([layer[name] for layer in params["layers"]])

    result = {"qkv": jnp.concatenate([stack(name) for name in "qkv"], 1).swapaxes(1, 2)}
    result |= {name: stack(name).swapaxes(1, 2) for name in MATRICES}
    result |= {name: stack(name) for name in NORMS}
    result |= {"head": params["head"].T, "embed": params["embed"], "norm": params["norm"]}
    return cast_by_hand(result)


def cast_by_hand(params):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)


def by_columns(tree, mesh):
    def sharding(leaf):
        return NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 1), "x"))

    return jax.tree.map(sharding, tree)


def arms(params, function, options, trainer, sampler):
    """Return the call by hand, and the same with `transfer`."""
    shapes = jax.eval_shape(function, params)
    target = by_columns(shapes, sampler)
    jitted = jax.jit(function, out_shardings=by_columns(shapes, trainer))

    def by_hand():
        result = jitted(params)
        return result if sampler is trainer else jax.device_put(result, target)

    return by_hand, functools.partial(jaxckpt.transfer, params, to=target, **options)


def seconds(call):
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def measure(calls, turns):
    """Return the first call's seconds for each arm, and those of each later turn."""
    first = [seconds(call) for call in calls]
    results = [jax.tree.leaves(call()) for call in calls]
    for expected, got in zip(*results, strict=True):
        assert got.sharding == expected.sharding
        assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()
    del results, expected, got
    later = ([], [])
    for turn in range(turns):
        for arm in (0, 1) if turn % 2 else (1, 0):
            later[arm].append(seconds(calls[arm]))
    return first, later


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--turns", type=int, default=21)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    devices = np.array(jax.devices())
    half = min(4, len(devices) // 2)
    trainer = Mesh(devices[: max(1, half)], ("x",))
    samplers = {"the same": trainer}
    if half:
        samplers["disjoint"] = Mesh(devices[half : 2 * half], ("x",))
    params = trainer_state(arguments.width, trainer)
    table = table_for(arguments.width)
    works = {
        "Stack, transpose, cast, reshard": (
            stacked_by_hand,
            {"mapping": table, "dtype": "bfloat16"},
        ),
        "Cast, reshard": (cast_by_hand, {"dtype": "bfloat16"}),
        "Reshard": (lambda tree: tree, {}),
    }
    rows = []
    for work, (function, options) in works.items():
        for where, sampler in samplers.items():
            calls = arms(params, function, options, trainer, sampler)
            first, (by_hand, ours) = measure(calls, arguments.turns)
            ratios = [mine / theirs for mine, theirs in zip(ours, by_hand, strict=True)]
            times = [f"{1000 * statistics.median(arm):.1f} ms" for arm in (by_hand, ours)]
            firsts = " and ".join(f"{one:.1f} s" for one in first)
            rows.append([work, where, *times, f"{statistics.median(ratios):.2f}", firsts])
    leaves = jax.tree.leaves(params)
    megabytes = sum(leaf.nbytes for leaf in leaves) / 1e6
    print(f"{len(leaves)} leaves, {megabytes:.0f} MB, on {devices[0].device_kind}\n")
    print(markdown([["Work", "Devices", "By hand", "`transfer`", "Ratio", "First calls"], *rows]))


if __name__ == "__main__":
    main()
