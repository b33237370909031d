"""What the committed checkpoints of format version 1 hold. Neither they nor this may change.

`python -m tests.compatibility.version1 FOLDER` wrote them.
"""

import dataclasses
import enum
import sys
from collections import OrderedDict, defaultdict, namedtuple
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from tests.devices.meshes import make_mesh, put
from tests.processes import run_hosts

Pair = namedtuple("Pair", "left right")
LOSSES = {0: 3.0, 10: 1.0, 20: 2.0, 30: float("nan")}


class Mode(enum.Enum):
    TRAIN = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    weight: object
    mode: Mode = dataclasses.field(metadata={"static": True})


class Rate(Fraction):
    pass


class Scaled:
    def __init__(self, values):
        self.values = values

    def __eq__(self, other):
        return np.array_equal(self.values, other.values)


jaxckpt.register(Rate, Rate.as_integer_ratio, lambda pair: Rate(*pair), name="fixture rate")
jaxckpt.register(Scaled, lambda scaled: scaled.values, Scaled, name="fixture scaled")


def ramp(dtype, *shape):
    return (np.arange(np.prod(shape, dtype=int)) % 251).reshape(shape).astype(dtype)


def everything():
    tied, bits = jnp.asarray(ramp("f4", 3, 2)), ramp("u4", 2, 4)
    narrow = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, "f2", "?", "c8", "u1")
    return {
        "jax": [jnp.asarray(ramp("i1", 5).astype(dtype)) for dtype in narrow],
        "numpy": [ramp(dtype, 2, 3) for dtype in ("f8", ">i8", "U3", "S2", "M8[s]")],
        "structured": np.array([(1, [2.5, 3])], [("a", "i2"), ("b", "f8", (2,))]),
        "strings": np.array(["a", "日本"], np.dtypes.StringDType()),
        "keys": [jax.random.wrap_key_data(bits[0, :2]), jax.random.wrap_key_data(bits, impl="rbg")],
        "odd arrays": (jnp.asarray(1.5), jnp.zeros((0, 8)), np.array(3), np.float16(2)),
        "values": [1, 0.1, True, 1j, -(2**80), "text", b"\xff", bytearray(b"a"), None],
        "containers": [{}, (), OrderedDict(z=1, a=2), defaultdict(list, a=[1])],
        "odd keys": {0: 1, "0": 2, None: 3, (1, b"k"): 4, "a/b": 5},
        "classes": [Pair(1, ramp("i2", 2)), Block(ramp("f4", 2), Mode.TRAIN)],
        "registered": [Rate(1, 3), Scaled(jnp.arange(3))],
        "tied": [tied, tied],
    }


def metadata():
    return {
        "plain": (1, [2.5, None], {1}, frozenset("a"), OrderedDict(a=slice(1, 2))),
        "numpy": [np.float32(1), ramp("i2", 2), np.dtype("f4")],
        "named": [Mode.TRAIN, Pair, Pair(1, 2), PartitionSpec("x", None)],
    }


def placed():
    offloaded = NamedSharding(make_mesh(x=2), PartitionSpec("x"), memory_kind="pinned_host")
    return {
        "pieces": put(ramp("f4", 1024, 512), make_mesh(x=2, y=4), None, "x"),
        "explicit": put(ramp("f4", 8, 4), make_mesh(AxisType.Explicit, a=2, b=2), ("a", "b")),
        "offloaded": jax.device_put(ramp("f4", 4), offloaded),
        "one device": jax.device_put(ramp("f4", 2), jax.devices("cpu")[3]),
        "uncommitted": jnp.int32(7),
    }


def module(fill):
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2)), nnx.relu)
    model.layers[0].kernel[...] = jnp.full((2, 2), fill, "f4")
    model.layers[1].kernel = model.layers[0].kernel
    return model


def step_state(step):
    return {"frozen": ramp("f4", 1000), "step": np.array(step)}


TWO_HOSTS = """
    import sys, jaxckpt, numpy as np
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    w = jax.make_array_from_callback((4,), rows, np.arange(4, dtype="f4").__getitem__)
    jaxckpt.save({"w": w, "own": jaxckpt.PerProcess([RANK, np.arange(RANK + 1)])}, sys.argv[1])
"""


def write(folder):
    jaxckpt.save(everything(), folder / "everything", metadata=metadata())
    jaxckpt.save(placed(), folder / "placed-compressed", compress=True)
    jaxckpt.save(ramp("u1", 5), folder / "bare")
    jaxckpt.save(module(5), folder / "nnx")
    run_hosts(2, TWO_HOSTS, folder / "two-hosts")
    with jaxckpt.Run(folder / "run", every=10, incremental=True) as run:
        for step, loss in LOSSES.items():
            run.save(step, step_state(step), metrics={"loss": loss})


if __name__ == "__main__":
    from tests.compatibility import version1  # Classes are recorded under their module's name.

    jax.config.update("jax_num_cpu_devices", 8)
    version1.write(Path(sys.argv[1]))
