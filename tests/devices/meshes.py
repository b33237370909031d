"""Meshes and shardings over the 8 simulated devices."""

import contextlib

import jax
import numpy as np
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def make_mesh(axis_type=AxisType.Auto, platform="cpu", **axes):
    devices = np.array(jax.devices(platform)[: np.prod([*axes.values()])]).reshape(*axes.values())
    return Mesh(devices, tuple(axes), axis_types=(axis_type,) * len(axes))


def put(values, mesh, *spec):
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))


@st.composite
def shardings(draw, ndim):
    """Any sharding of an array whose lengths are multiples of 8."""
    shape = draw(st.sampled_from([(1,), (2,), (8,), (2, 2), (2, 4), (4, 2), (2, 2, 2)]))
    devices = np.array(draw(st.permutations(jax.devices("cpu")))[: np.prod(shape)]).reshape(shape)
    names = ("a", "b", "c")[: len(shape)]
    axes = {name: draw(st.integers(0, ndim)) for name in draw(st.permutations(names))}
    spec = [tuple(name for name in axes if axes[name] == axis) or None for axis in range(ndim)]
    return NamedSharding(Mesh(devices, names), PartitionSpec(*spec))


def assert_shards(array, values, sharding):
    assert array.sharding.mesh == sharding.mesh
    assert array.sharding.is_equivalent_to(sharding, values.ndim)
    assert array.dtype == values.dtype
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


@contextlib.contextmanager
def counting_compilations():
    """Yield a list that gains an item whenever XLA compiles."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
        count = len(seen)
        jax.jit(lambda: 1)()
        assert seen.pop() and len(seen) == count, "the listener misses compilations"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
