"""A repeated `transfer` beside a `jit` by hand: python -m benchmarks.transfer [--width N].

A trainer holds a Llama of 32 layers in float32, one leaf for each of its 291 tensors, sharded by
rows over four devices. A sampler wants the layers stacked, transposed and in bfloat16, with q, k
and v joined, and sharded by columns. By hand, that is one `jit`, and a `device_put` if the sampler
has other devices. The two take turns at going first, and a turn ends when the result is ready.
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


def trainer_state(layers, width, mesh):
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
    return ends | {"layers": [layer() for _ in range(layers)]}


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


def as_nnx_state(params):
    from flax import nnx

    layers = dict(enumerate(params["layers"]))
    return nnx.State(jax.tree.map(nnx.Param, params | {"layers": layers}))


def arms(params, function, options, trainer, sampler):
    """Return the call by hand, and the same with `transfer`."""
    shapes = jax.eval_shape(function, params)
    target = by_columns(shapes, sampler)
    jitted = jax.jit(function, out_shardings=by_columns(shapes, trainer))

    def by_hand():
        result = jitted(params)
        return result if sampler is trainer else jax.device_put(result, target)

    place = {"to": target} if type(params) is dict else {"like": by_hand()}
    return by_hand, functools.partial(jaxckpt.transfer, params, **place, **options)


def seconds(call):
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def measure(calls, rounds):
    """Return for each arm the seconds of its first call, and then those of each turn."""
    times = [[seconds(call)] for call in calls]
    results = [jax.tree.leaves(call()) for call in calls]
    for expected, got in zip(*results, strict=True):
        assert got.sharding == expected.sharding
        assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()
    del results, expected, got
    for turn in range(rounds):
        for arm in (0, 1) if turn % 2 else (1, 0):
            times[arm].append(seconds(calls[arm]))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["tiny", "full"], default="full")
    parser.add_argument("--width", type=int, default=512, help="at the full size; a multiple of 16")
    parser.add_argument("--rounds", type=int, default=15, help="at the full size")
    arguments = parser.parse_args()
    if arguments.size == "tiny":
        layers, width, rounds = 2, 16, 1
    else:
        layers, width, rounds = LAYERS, arguments.width, arguments.rounds
    jax.config.update("jax_num_cpu_devices", 8)
    devices = np.array(jax.devices())
    half = min(4, len(devices) // 2)
    trainer = Mesh(devices[: max(1, half)], ("x",))
    samplers = {"the same": trainer}
    if half:
        samplers["disjoint"] = Mesh(devices[half : 2 * half], ("x",))
    params = trainer_state(layers, width, trainer)
    cast = {"dtype": "bfloat16"}
    mapped = cast | {"mapping": table_for(width)}
    works = {
        "Stack, transpose, cast, reshard": (params, stacked_by_hand, mapped),
        "Cast, reshard": (params, cast_by_hand, cast),
        "Reshard": (params, lambda tree: tree, {}),
        "Cast and reshard an NNX state, into a template": (
            as_nnx_state(params),
            cast_by_hand,
            cast,
        ),
    }
    rows = [["Work", "Devices", "By hand", "`transfer`", "Ratio"]]
    for work, (tree, function, options) in works.items():
        for where, sampler in samplers.items():
            by_hand, ours = measure(arms(tree, function, options, trainer, sampler), rounds)
            ratios = [mine / theirs for mine, theirs in zip(ours[1:], by_hand[1:], strict=True)]
            times = [f"{1000 * statistics.median(arm[1:]):.0f} ms" for arm in (by_hand, ours)]
            rows.append([work, where, *times, f"{statistics.median(ratios):.2f}"])
            if len(rows) == 2:
                first_calls = f"{by_hand[0]:.1f} s by hand, and {ours[0]:.1f} s with transfer"
    leaves = jax.tree.leaves(params)
    megabytes = sum(leaf.nbytes for leaf in leaves) / 1e6
    print(f"{len(leaves)} leaves, {megabytes:.0f} MB, on {devices[0].device_kind}\n")
    print(markdown(rows))
    print(f"\nThe very first call compiles: {first_calls}.")


if __name__ == "__main__":
    main()
