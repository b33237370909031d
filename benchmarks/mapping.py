"""Weight mappings: python -m benchmarks.mapping [--size tiny] [--rounds 9] [--folder DIR].

Loading takes SmolLM2-135M from the page cache onto a mesh, stacked and transposed, beside the
script that people write for it. Converting takes a Llama of 4 GB in bfloat16 through the same
table, each way in a new process. Planning takes the names of a mixture of experts.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open

import jaxckpt
from benchmarks.method import check, used
from benchmarks.report import markdown
from jaxckpt import From
from jaxckpt.mapping.planning import plan_mapping
from jaxckpt.tree.outline import ArraySpec, Node
from jaxckpt.tree.wanted import TreeChanges

NORMS = ["input_layernorm", "post_attention_layernorm"]
MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
WHOLE = {"embed": "model.embed_tokens.weight", "norm": "model.norm.weight"}
TABLE = (
    WHOLE
    | {name: f"model.layers.{{l}}.{name}.weight" for name in NORMS}
    | {name: From(f"model.layers.{{l}}.{name}.weight", "l o i -> l i o") for name in MATRICES}
)
WITH_HEAD = TABLE | {"head": From("lm_head.weight", "v d -> d v")}

# ru_maxrss would include the peak of the process that started this one.
CONVERT = """
import sys, time, jaxckpt
from benchmarks.mapping import WITH_HEAD
started, table = time.perf_counter(), None if sys.argv[3] == "plain" else WITH_HEAD
jaxckpt.convert(sys.argv[1], sys.argv[2], mapping=table, backwards=sys.argv[3] == "backwards")
with open("/proc/self/status") as status:
    peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
print(peak, time.perf_counter() - started)
"""


def llama(layers, width, hidden, vocabulary):
    """Return a Llama's arrays, in which no two rows are equal. They are windows on one buffer."""
    shapes = dict.fromkeys(NORMS, (width,)) | dict.fromkeys(MATRICES[:4], (width, width))
    shapes |= dict(zip(MATRICES[4:], [(hidden, width)] * 2 + [(width, hidden)], strict=True))
    named = {f"model.layers.{n}.{k}.weight": v for n in range(layers) for k, v in shapes.items()}
    named |= dict.fromkeys([WHOLE["embed"], "lm_head.weight"], (vocabulary, width))
    named[WHOLE["norm"]] = (width,)
    values = np.random.default_rng(0).standard_normal(2 * vocabulary + hidden).astype(jnp.bfloat16)
    return {
        name: np.lib.stride_tricks.as_strided(values[start:], shape, [2] * len(shape))
        for start, (name, shape) in enumerate(named.items())
    }


def usual_script(path, like):
    with safe_open(path, "np") as file:
        arrays = {ours: file.get_tensor(theirs) for ours, theirs in WHOLE.items()}
        for name in NORMS + MATRICES:
            layers = range(like[name].shape[0])
            arrays[name] = np.stack(
                [file.get_tensor(f"model.layers.{n}.{name}.weight").T for n in layers]
            )
    return jax.device_put(arrays, {name: leaf.sharding for name, leaf in like.items()})


def loading(path, rounds):
    mesh, select = Mesh(jax.devices(), "x"), list(TABLE)
    shapes = {k: v.shape for k, v in jaxckpt.restore(path, mapping=TABLE, select=select).items()}
    rows = []
    for layout, axis in ("its last axis", -1), ("the axis before", -2):

        def leaf(name, shape, axis=axis):
            spec = [None] * len(shape)
            spec[axis if name in (*MATRICES, "embed") else -1] = "x"
            return jax.ShapeDtypeStruct(
                shape, jnp.bfloat16, sharding=NamedSharding(mesh, PartitionSpec(*spec))
            )

        like = {name: leaf(name, shape) for name, shape in shapes.items()}
        loads = {
            "script": usual_script,
            "jaxckpt": lambda path, like: jaxckpt.restore(path, like, mapping=TABLE, select=select),
        }
        check(*(used(load, path, like) for load in loads.values()))
        seconds, order = {name: [] for name in loads}, random.Random(0)
        for name in (name for _ in range(rounds) for name in order.sample(list(loads), 2)):
            started = time.perf_counter()
            state = used(loads[name], path, like)
            seconds[name].append(time.perf_counter() - started)
            del state
        theirs, ours = (statistics.median(seconds[name]) for name in loads)
        ratios = [a / b for a, b in zip(*seconds.values(), strict=True)]
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        rows.append([layout, f"{theirs:.3f} s", f"{ours:.3f} s", f"{theirs / ours:.2f}", spread])
    return markdown([["Each matrix sharded on", "Script", "jaxckpt", "Ratio", "By round"], *rows])


def converting(folder, arrays):
    theirs, ours, back = (folder / name for name in ("a.safetensors", "ours", "b.safetensors"))
    jaxckpt.save(arrays, theirs)
    rows = []
    for way, *paths in (
        ("plain", theirs, folder / "plain"),
        ("forwards", theirs, ours),
        ("backwards", ours, back),
    ):
        command = [sys.executable, "-c", CONVERT, *paths, way]
        peak, seconds = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
        rows.append([way, f"{int(peak) / 1e6:.0f} MB", f"{float(seconds):.1f} s"])
    if difference := jaxckpt.diff(back, theirs):
        raise AssertionError(f"The round trip changed values:\n{difference}")
    total = sum(array.nbytes for array in arrays.values())
    return markdown([[f"Converting {total / 1e9:.2f} GB", "Peak", "Time"], *rows])


def planning(layers, experts):
    parts = ["gate", "up", "down"]
    names = [
        f"layers.{n}.experts.{e}.{part}"
        for n in range(layers)
        for e in range(experts)
        for part in parts
    ]
    root = Node("dict", names, list(range(len(names))))
    specs = [ArraySpec((2048, 7168), np.dtype(jnp.bfloat16)) for _ in names]
    tables = {
        "stacked on two axes": {
            p: From(f"layers.{{l}}.experts.{{e}}.{p}", "l e f d -> l e d f") for p in parts
        },
        "each a leaf": {
            f"{{l}}/{{e}}/{p}": From(f"layers.{{l}}.experts.{{e}}.{p}", "f d -> d f") for p in parts
        },
    }
    tables["each an entry"] = {name.replace(".", "/"): From(name, "f d -> d f") for name in names}
    rows = []
    for name, table in tables.items():
        started = time.perf_counter()
        plan = plan_mapping(root, specs, TreeChanges(mapping=table))
        there = time.perf_counter() - started
        made = [*specs, *(built.spec for built in plan.built)]
        plan_mapping(plan.root, made, TreeChanges(mapping=table, backwards=True))
        rows.append([name, f"{there:.2f} s", f"{time.perf_counter() - started - there:.2f} s"])
    return markdown([[f"Planning {len(names):,} tensors", "Forwards", "Backwards"], *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="where to write 16 GB; by default TMPDIR")
    parser.add_argument("--only", choices=["loading", "converting", "planning"])
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    is_tiny = arguments.size == "tiny"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        if arguments.only in (None, "loading"):
            if is_tiny:
                jaxckpt.save(llama(2, 64, 128, 256), path := Path(scratch, "tiny.safetensors"))
            else:
                path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
            print(loading(path, arguments.rounds), end="\n\n", flush=True)
        if arguments.only in (None, "converting"):
            arrays = llama(2, 64, 128, 256) if is_tiny else llama(4, 4096, 14336, 128256)
            print(converting(Path(scratch), arrays), end="\n\n", flush=True)
    if arguments.only in (None, "planning"):
        print(planning(*((2, 4) if is_tiny else (53, 256))))


if __name__ == "__main__":
    main()
