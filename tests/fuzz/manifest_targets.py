"""Manifests to start from, ways to change them, and what must hold for any that has a checksum."""

import collections
import contextlib
import dataclasses
import enum
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from xxhash import xxh3_128_digest

import jaxckpt

SAVE = "0123456789abcdef-1-0123456789ab"
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "TRAIN TEST")

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 3, 7, 64, 2**18, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1,
    -(2**63), 0.5, float("nan"), "", "x", "../x", b"", b"\xff" * 4, b"\xff" * 8, [], [[]], [0],
    [0, 0], {}, {"x": 1}, "<U0", "|V0", "|S999999999", "|b1", ">f8", "<M8[s]", "<c32", "int4",
    "float0", "jax", "numpy", "scalar", "any", "rbg", "threefry2x32", "gpu", "pinned_host",
    "Manual", "Explicit", "none", "custom", "nnx", "registered", "per_process", "defaultdict",
    "namedtuple", "value", "array", "builtins:tuple", "jax._src.tree_util:Partial",
    ["function", "f"], ["class", "builtins:int"], msgpack.ExtType(1, b"x"), msgpack.Timestamp(1),
]  # fmt: skip


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    name: str = dataclasses.field(metadata={"static": True})


def states():
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    grid = np.arange(32, dtype=np.float32).reshape(4, 8)
    tied = jnp.arange(3, dtype=jnp.bfloat16)
    yield {"w": jax.device_put(grid, NamedSharding(mesh, PartitionSpec("x", "y"))), "n": 1}
    yield [
        tied,
        tied,
        jax.random.key(0),
        jnp.asarray(1.0),
        jax.device_put(1, jax.devices("cpu")[1]),
    ]
    yield Layer(Pair(grid.astype(">i2"), np.float32(2)), "name")
    yield {(1, "a"): None, 2: np.zeros((0, 3)), 3.5: np.zeros(2, [("a", "u1"), ("b", "f4", (2,))])}
    yield collections.defaultdict(list, a=collections.OrderedDict(b=jaxckpt.PerProcess(grid)))
    yield (2**70, 1j, b"x", bytearray(b"y"), np.array(["a"], "T"), len)
    yield {"large": np.arange(70_000, dtype=np.float32), "small": grid}


def prepare(folder):
    """Fill a folder with the data files of every state, and return their manifests' bodies."""
    folder, bodies = Path(folder), []
    metadata = {
        "a": [{1}, Mode.TEST, slice(2), np.dtype("f2"), np.ones(2), Pair(int, PartitionSpec("x"))]
    }
    jobs = [(state, {}) for state in states()]
    jobs += [(jobs[-1][0], {"compress": True}), (np.ones(2), {"metadata": metadata})]
    for number, (state, options) in enumerate(jobs):
        jaxckpt.save(state, source := folder / f".{number}", **options)
        fields = fields_of(source)
        for index, file in enumerate(fields["files"]):
            old, file[0] = file[0], f"{SAVE}-{number}-{index}.data"
            (source / old).rename(folder / file[0])
        bodies.append(msgpack.packb(fields | {"save": SAVE}))
    return bodies


def fields_of(folder):
    return msgpack.unpackb(msgpack.unpackb((folder / "manifest.msgpack").read_bytes())["body"])


def plant(folder, body):
    """Write a manifest with any body, and the checksum that lets it past the first check."""
    sealed = {"magic": "jaxckpt", "version": 1, "checksum": xxh3_128_digest(body, seed=1)}
    (Path(folder) / "manifest.msgpack").write_bytes(msgpack.packb(sealed | {"body": body}))


def mutate(body, random):
    """Replace, repeat or remove a few values, so that the result is still MessagePack."""
    fields = msgpack.unpackb(body)
    for _ in range(random.choice([1, 1, 2, 3])):
        places = list(_places(fields))
        parent, key = random.choice(places)
        other, other_key = random.choice(places)
        new = random.choice([*random.sample(ODD_VALUES, 2), other[other_key]])
        new = msgpack.unpackb(msgpack.packb(new))
        action = random.random()
        if action < 0.1:
            del parent[key]
        elif action < 0.2 and type(parent) is list:
            parent.insert(key, new)
        elif action < 0.6 and type(parent[key]) is bytes and parent[key]:
            changed = bytearray(parent[key])
            changed[random.randrange(len(changed))] = random.choice([0, 1, 2, 64, 128, 255])
            parent[key] = bytes(changed)
        else:
            parent[key] = new
    return msgpack.packb(fields)


def _places(value):
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from _places(value[key])


def open_every_way(folder, body):
    """Return how many of the ways succeed. Any error but one of jaxckpt's own goes through."""
    plant(folder, body)
    succeeded = 0
    for call in (_show, jaxckpt.verify, jaxckpt.restore, _restore_on_host):
        with contextlib.suppress(jaxckpt.CheckpointError), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            call(folder)
            succeeded += 1
    return succeeded


def _show(folder):
    repr(jaxckpt.inspect(folder))


def _restore_on_host(folder):
    jaxckpt.restore(folder, to="numpy", select="**", dtype=jnp.bfloat16)
