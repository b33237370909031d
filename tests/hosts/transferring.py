"""What each process of a job with 2 devices a process does to test `transfer`."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxckpt
from jaxckpt import From, MismatchError, UnsupportedError, transfer
from tests.api.transferring.comparing import (
    any_bits,
    assert_apart,
    implicit_guard,
    mesh_of,
    off_the_host,
    on,
)
from tests.hints.hint import Hint

VALUES = {
    name: any_bits((4, 12), name) for name in ("bfloat16", "float8_e5m2", "int4", "complex64")
}
VALUES |= {"layer.0": any_bits((4, 6), "float32"), "layer.1": any_bits((4, 6), "float32", 1)}
TABLE = {"stack": From("layer.{l}", "l a b -> a (b l)")}
MAPPED = {name: values for name, values in VALUES.items() if "layer" not in name}
MAPPED["stack"] = np.stack([VALUES["layer.0"], VALUES["layer.1"]], -1).reshape(4, 12)


def put(values, sharding):
    indices = sharding.addressable_devices_indices_map(values.shape)
    shards = [jax.device_put(values[index], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(
        values.shape, sharding, shards, dtype=values.dtype
    )


def assert_holds(array, values, sharding):
    assert (array.shape, array.dtype, array.sharding) == (values.shape, values.dtype, sharding)
    assert len(array.addressable_shards) == len(sharding.addressable_devices)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[shard.index].tobytes()


def between_meshes():
    own = [2 * jax.process_index(), 2 * jax.process_index() + 1]
    everywhere = on(mesh_of(range(4)), "x")
    ways = [
        (everywhere, on(mesh_of(range(4), kind=AxisType.Explicit), None, "x")),
        (everywhere, on(mesh_of([3, 1, 0, 2]), None, "x")),
        (on(mesh_of([0, 1], kind=AxisType.Explicit), "x"), on(mesh_of([2, 3]), None, "x")),
        (on(mesh_of([0, 2]), "x"), on(mesh_of([1, 3]), None, "x")),
        (on(mesh_of([3])), on(mesh_of([0, 1, 2]), None, "x")),
        (everywhere, on(mesh_of([1]))),
        (on(mesh_of([0])), on(mesh_of([1]))),
        (everywhere, on(mesh_of(own), None, "x")),
        (on(mesh_of(own), "x"), everywhere),
    ]
    for source, target in ways:
        # The processes fill their dicts in different orders.
        names = sorted(VALUES, reverse=jax.process_index() == 1)
        tree = {name: put(VALUES[name], source) for name in names}
        for _ in range(2):
            with off_the_host():
                got = transfer(tree, mapping=TABLE, to=target)
            for name, values in MAPPED.items():
                assert_holds(got[name], values, target)
            assert_apart(got, tree)


def other_leaves():
    first, second = mesh_of([0, 1]), mesh_of([2, 3])
    rank = jax.process_index()
    key = jax.random.key(3)
    tree = {
        "w": put(VALUES["bfloat16"], on(first, None, "x")),
        "key": key,
        "weak": jax.numpy.sin(0.0),
    }
    tree |= {"count": put(np.array(5, "int32"), on(first)), "n": np.arange(2, dtype="int32")}
    tree |= {"mine": jaxckpt.PerProcess([jax.numpy.ones(rank + 1)]), "step": 3}
    tree["empty"] = put(np.ones((2, 0), "float32"), on(first, "x"))
    filler = any_bits((6, 12), "bfloat16", 2)
    like = tree | {
        "n": jax.numpy.zeros(2, "int32"),
        "w": put(filler, on(mesh_of(range(4)), None, "x")),
    }
    to = dict.fromkeys(tree, second) | {
        "w": on(second, "x"),
        "empty": on(second, "x", None),
        "mine": None,
    }
    with implicit_guard(), jax.set_mesh(first):
        got = transfer(tree, like, allow_resize="w", to=to)
    assert_holds(got["w"], np.concatenate([VALUES["bfloat16"], filler[4:]]), on(second, "x"))
    assert_holds(got["empty"], np.ones((2, 0), "float32"), on(second, "x", None))
    assert_holds(got["count"], np.array(5, "int32"), on(second))
    assert_holds(got["n"], tree["n"], on(second))
    assert got["weak"].weak_type and got["key"].dtype == key.dtype
    assert got["mine"].value[0].shape == (rank + 1,)

    tree = {name: put(values, on(mesh_of(range(4)), "x")) for name, values in VALUES.items()}
    on_host = transfer(tree, mapping=TABLE, to="numpy")
    with off_the_host():
        unplaced = transfer(tree, mapping=TABLE)["stack"]
    assert not unplaced.committed
    assert np.asarray(unplaced).tobytes() == on_host["stack"].tobytes() == MAPPED["stack"].tobytes()

    # A program must be the same on both processes, whichever line has asked for it.
    target = on(mesh_of([3, 0]), None, "x")
    if rank == 0:
        got = transfer(tree, select="bfloat16", dtype="float32", to=target)
    else:
        got = transfer(tree, dtype="float32", select="bfloat16", to=target)
    assert_holds(got["bfloat16"], VALUES["bfloat16"].astype("float32"), target)

    if rank == 0:  # What lies on one process needs no other.
        assert transfer(unplaced, to=jax.local_devices()[1]).committed


def refusals():
    source, target = on(mesh_of([0, 1]), "x"), on(mesh_of([2, 3]), "x")
    large = put(np.array([1, 1e6], "float32"), source)
    with pytest.raises(MismatchError, match="outside the range of float16"):
        transfer([large], dtype="float16", to=target)
    table = {"w": From("kv", "h -> (h r)", r=2)}
    with pytest.raises(MismatchError, match="the copies along r differ"):
        transfer({"w": large}, mapping=table, backwards=True, to=on(target.mesh))

    # Only a TPU pod has several processes without that call, so here it is hidden for a while.
    uninitialized = mock.patch("jax.distributed.is_initialized", lambda: False)
    with uninitialized, Hint("Begin each with jax.distributed.initialize()"):
        transfer(large, to=target)
    with Hint("Give each the same tree and arguments"):
        transfer([large], dtype=["float32", "bfloat16"][jax.process_index()], to=target)
    assert_holds(transfer(large, to=target), np.array([1, 1e6], "float32"), target)

    if jax.process_index() == 1:
        with Hint("Name the devices that are to get it, with to=mesh") as hint:
            transfer({"w": large}, to="numpy")
        assert isinstance(hint.error, UnsupportedError)
    got = transfer({"w": large}, to=mesh_of(range(4), names="y"))
    assert_holds(got["w"], np.array([1, 1e6], "float32"), on(mesh_of(range(4), names="y"), None))
