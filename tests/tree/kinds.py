"""One tree of each kind that must come back exactly."""

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
from jax.experimental import sparse

Point = namedtuple("Point", "x y")


class Moments(NamedTuple):
    mean: object
    count: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    name: str = dataclasses.field(default="dense", metadata={"static": True})


def ramp(dtype, shape=(2, 3)):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def nested(depth):
    tree = ramp("f4")
    for _ in range(depth):
        tree = [tree]
    return tree


KINDS = {
    "a bare array": lambda: jnp.arange(5.0),
    "bfloat16": lambda: jnp.asarray(ramp(ml_dtypes.bfloat16)),
    "float16": lambda: jnp.asarray(ramp("f2")),
    "float8": lambda: [jnp.ones(3, jnp.float8_e4m3fn), jnp.ones(3, jnp.float8_e5m2)],
    "float4": lambda: jnp.asarray(ramp(ml_dtypes.float4_e2m1fn)),
    "int4": lambda: [jnp.asarray(ramp(ml_dtypes.int4)), ramp(ml_dtypes.uint4)],
    "bool": lambda: jnp.array([True, False]),
    "complex": lambda: [jnp.array([1 + 2j]), np.array([1e-300 + 2j])],
    "NaN payloads": lambda: jnp.asarray(np.array([0x7FC01234, 0x80000000], "u4").view("f4")),
    "float64 and int64 in NumPy": lambda: [np.array([0.1]), np.array([2**40 + 1, -(2**63)])],
    "uint64": lambda: np.array([2**64 - 1], "u8"),
    "longdouble": lambda: np.frombuffer(bytes(range(32)), np.longdouble).copy(),
    "fixed-width text": lambda: [np.array(["ab", "é日本"]), np.array([b"a\0b", b""])],
    "variable-width text": lambda: np.array([["a", "long text"]], np.dtypes.StringDType()),
    "dates": lambda: [np.array(["2020-01-01", "NaT"], "M8[D]"), np.timedelta64(3, "ms")],
    "structured": lambda: np.array([(1, [2.5, 3])], [("a", "i2"), ("b", "f8", (2,))]),
    "void": lambda: np.frombuffer(b"abcdef", "V3").copy(),
    "a key": lambda: jax.random.key(7),
    "batched keys": lambda: jax.random.split(jax.random.key(7), (2, 3)),
    "rbg keys": lambda: [jax.random.key(7, impl=impl) for impl in ("rbg", "unsafe_rbg")],
    "a raw key": lambda: jax.random.PRNGKey(7),
    "weak types": lambda: [jnp.asarray(1.5), jnp.asarray(2), jnp.full(3, 1.0)],
    "0-d arrays": lambda: [jnp.float32(3), np.array(3.0)],
    "zero-size arrays": lambda: [jnp.zeros((0, 8)), np.zeros((3, 0, 2), "i1")],
    "Fortran order": lambda: np.asfortranarray(ramp("f4", (300, 500))),
    "strided views": lambda: [
        ramp("i4", (6, 6))[::-2, 1::2],
        np.broadcast_to(ramp("f4"), (4, 2, 3)),
    ],
    "big-endian": lambda: [ramp(">f4"), ramp(">i8", (40_000,)), np.array(["é"], ">U2")],
    "NumPy scalars": lambda: [np.float32(1.5), np.int64(2**40), np.True_, np.str_("a")],
    "Python scalars": lambda: [1, 0.1, True, 1 + 2j, -0.0, float("nan"), float("inf")],
    "big ints": lambda: [2**64, -(2**63) - 1, 2**200],
    "strings": lambda: ["", "text", "日本語", "\0\n", "\udcff"],
    "bytes": lambda: [b"", b"\xff\0", bytearray(b"ab")],
    "None": lambda: None,
    "None inside": lambda: {"a": None, "b": [None, 1]},
    "an empty dict": dict,
    "empty containers": lambda: {"a": {}, "b": [], "c": (), "d": OrderedDict()},
    "deep nesting": lambda: nested(150),
    "int and text keys": lambda: {0: ramp("f4"), "0": ramp("i4")},
    "odd keys": lambda: {None: 1, 1.5: 2, b"k": 3, (1, "a"): 4, True: 5, 2**70: 6, "": 7},
    "NumPy keys": lambda: {np.int64(3): 1, np.str_("a"): 2},
    "dotted keys": lambda: {"a.b": ramp("f4"), "a": {"b": ramp("i4")}},
    "slashed keys": lambda: {"a/b": {"w": 1}, "a": {"b": {"w": 2}}, "..": 3, "*": 4},
    "insertion order": lambda: {"b": 1, "a": 2},
    "tuples and lists": lambda: (1, [2, (3,)], ()),
    "OrderedDict": lambda: OrderedDict(z=ramp("f4"), a=2),
    "defaultdict": lambda: defaultdict(list, a=[ramp("f4")]),
    "namedtuples": lambda: [Point(jnp.ones(2), 2), Moments(ramp("f4"))],
    "a dataclass": lambda: Layer(jnp.ones(2), "head"),
    "an empty Optax state": optax.EmptyState,
    "Adam": lambda: optax.adamw(1e-3).init({"w": jnp.ones(3)}),
    "injected hyperparameters": lambda: optax.inject_hyperparams(optax.sgd)(0.1).init(jnp.ones(2)),
    "masked Optax states": lambda: optax.masked(optax.adam(1.0), [True, False]).init(
        [jnp.ones(1)] * 2
    ),
    "BCOO": lambda: sparse.BCOO.fromdense(jnp.eye(3)),
    "BCSR": lambda: sparse.BCSR.fromdense(jnp.eye(3)),
}
