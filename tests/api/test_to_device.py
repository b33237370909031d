import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests.devices.meshes import assert_shards, make_mesh, put
from tests.trees import assert_identical

VALUES = np.arange(16, dtype="f4").reshape(4, 4)
OTHERS = {"name": "run", "step": 3, "text": np.array(["a"]), "fn": print, "thing": object()}


def test_to_host_gives_numpy_and_passes_other_leaves_through():
    tree = OTHERS | {"w": put(VALUES, make_mesh(x=2), "x"), "own": VALUES}
    moved = jaxckpt.to_host(tree)
    assert_identical(moved["w"], VALUES)
    assert all(moved[name] is tree[name] for name in [*OTHERS, "own"])


def test_to_device_passes_other_leaves_through():
    moved = jaxckpt.to_device(OTHERS | {"w": VALUES}, "cpu:2")
    assert moved["w"].device == jax.devices("cpu")[2]
    assert all(moved[name] is leaf for name, leaf in OTHERS.items())


def test_array_in_place_is_not_copied():
    sharded, loose = put(VALUES, make_mesh(x=2), "x"), jnp.ones(2)
    assert jaxckpt.to_device(sharded, make_mesh(x=2)) is sharded
    assert jaxckpt.to_device([loose])[0] is loose
    on_cpu = jaxckpt.to_device(loose, "cpu")
    assert on_cpu.unsafe_buffer_pointer() == loose.unsafe_buffer_pointer()


def test_mesh_keeps_the_spec_and_ties():
    sharded = put(VALUES, make_mesh(x=2), "x")
    first, second = jaxckpt.to_device([sharded, sharded], make_mesh(x=4))
    assert first is second
    assert_shards(first, VALUES, NamedSharding(make_mesh(x=4), P("x")))


def test_keys_go_there_and_back():
    keys = jax.random.split(jax.random.key(0), 4)
    sharding = NamedSharding(make_mesh(x=4), P("x"))
    moved = jaxckpt.to_device(jaxckpt.to_host(keys), sharding)
    assert moved.sharding.is_equivalent_to(sharding, 1)
    assert_identical(moved, keys)


def test_nnx_module_moves_whole():
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    moved = jaxckpt.to_device(model, "cpu:3")
    assert moved.kernel[...].device == jax.devices("cpu")[3]
    assert_identical(moved(VALUES), model(VALUES))


def test_narrowing_is_never_silent():
    with pytest.warns(UserWarning, match="x64"):
        jaxckpt.to_device({"w": np.array([0.1])})
    with pytest.raises(jaxckpt.MismatchError, match="tokens"):
        jaxckpt.to_device({"tokens": np.array([2**40 + 1])})


def test_memory_adds_up():
    host = jaxckpt.memory()["host"]
    assert 0 < host.used < host.total == host.used + host.free
