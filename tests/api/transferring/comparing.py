"""Compare `transfer` with `save` followed by `restore`, and watch that it keeps off the host."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.devices.donation import buffers_of
from tests.trees import assert_identical

FIGURE_BYTES = 4096


def mesh_of(numbers, shape=(-1,), names="x", kind=AxisType.Auto):
    devices = np.array(jax.devices())[list(numbers)].reshape(shape)
    return Mesh(devices, tuple(names), axis_types=(kind,) * len(names))


def on(mesh, *spec):
    return NamedSharding(mesh, PartitionSpec(*spec))


def any_bits(shape, dtype, seed=0):
    """Return random bits, among which are those of NaNs, subnormals and both zeros."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.array(random.random(shape) < 0.5)
    width = jax.dtypes.itemsize_bits(dtype) // (2 if dtype.kind == "c" else 1)
    size = int(np.prod(shape)) * (2 if dtype.kind == "c" else 1)
    words = random.integers(0, 1 << width, size, np.uint64)
    sign = 1 << (width - 1)
    special = np.array([0, sign, 1, sign + 1, sign - 1, sign - 3, 2 * sign - 2], np.uint64)
    words = np.where(random.random(size) < 0.5, random.choice(special, size), words)
    return words.astype(f"u{max(1, width // 8)}").view(dtype).reshape(shape)


@contextlib.contextmanager
def off_the_host():
    """Fail if anything is uploaded, even explicitly, or if more than figures are downloaded.

    On the CPU, JAX's guard does not see downloads, so the call that makes them is watched.
    """
    array_type = type(jax.numpy.zeros(()))
    value = array_type._value

    def watched(array):
        is_figures = array.dtype == np.uint32 and array.ndim == 1 and array.nbytes < FIGURE_BYTES
        assert is_figures, f"{array.dtype}{array.shape} has gone to the host"
        return value.fget(array)

    with (
        mock.patch.object(array_type, "_value", property(watched)),
        mock.patch("jaxckpt.sources.live.LiveSource.borrow", side_effect=AssertionError),
        jax.transfer_guard("disallow"),
        jax.transfer_guard_host_to_device("disallow_explicit"),
    ):
        yield


def through_a_file(tree, like=None, *, backwards=False, **options):
    saving = {}
    if backwards:
        saving = {"mapping": options.pop("mapping"), "dtype": options.pop("dtype", None)}
    with tempfile.TemporaryDirectory() as scratch:
        jaxckpt.save(tree, Path(scratch, "ckpt"), **saving)
        return jaxckpt.restore(Path(scratch, "ckpt"), like, **options)


def jax_arrays(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def ties(tree):
    arrays = jax_arrays(tree)
    return [[id(other) for other in arrays].index(id(array)) for array in arrays]


def assert_as_restored(got, expected):
    assert_identical(got, expected)
    assert ties(got) == ties(expected)
    for array, restored in zip(jax_arrays(got), jax_arrays(expected), strict=True):
        assert (array.sharding, array.committed) == (restored.sharding, restored.committed)
        assert jax.typeof(array) == jax.typeof(restored)


def assert_apart(result, tree):
    """No buffer is in both trees, or in two arrays of the result."""
    arrays = list({id(array): array for array in jax_arrays(result) if array.size}.values())
    buffers = [buffers_of([array]) for array in arrays]
    assert len(set().union(*buffers)) == sum(map(len, buffers))
    assert set().union(*buffers).isdisjoint(buffers_of(jax_arrays(tree)))


def check(tree, like=None, *, guard=off_the_host, **options):
    """Transfer twice, since the second call takes another way. Return the result."""
    expected = through_a_file(tree, like, **options)
    for _ in range(2):
        with guard():
            got = jaxckpt.transfer(tree, like, **options)
        assert_as_restored(got, expected)
        assert_apart(got, tree)
    return got


def implicit_guard():
    """The guard for a tree with NumPy leaves, which must be uploaded."""
    return jax.transfer_guard("disallow")
