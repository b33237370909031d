"""Drawn indexes, chains of `defer`, shardings and formats give what NumPy does."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxckpt
from jaxckpt.native import plan
from jaxckpt.sources.expressions import evaluation, functions, indexing
from tests.devices.meshes import assert_shards, shardings
from tests.formats import writers
from tests.trees import assert_identical

NAMES = itertools.count()
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)
WRITERS = [writers.own, writers.safetensors_file, writers.npz, writers.flax, writers.hdf5]


@pytest.fixture(autouse=True, params=["usual sizes", "tiny sizes"])
def sizes(request, monkeypatch):
    """With tiny sizes, small arrays are cut into slabs, runs and pieces as large ones are."""
    if request.param == "tiny sizes":
        monkeypatch.setattr(evaluation, "_JOB_BYTES", 1500)
        monkeypatch.setattr(evaluation, "_SMALLEST_SLAB", 16)
        monkeypatch.setattr(evaluation, "_KEPT_BYTES", 0)
        monkeypatch.setattr(functions, "_TILE_ELEMENTS", 7)
        monkeypatch.setattr(indexing, "WORTH_SKIPPING", 24)
        monkeypatch.setattr(indexing, "_FEW_JUMPS", 1)
        monkeypatch.setattr(plan, "PIECE", 512)


def counting(shape, dtype="f4"):
    return np.arange(1, 1 + math.prod(shape)).reshape(shape).astype(dtype)


@st.composite
def indexes(draw, shape):
    """Any index of NumPy's with at most one list or mask."""
    index = draw(arrays.basic_indices(shape, allow_newaxis=True))
    items = list(index) if isinstance(index, tuple) else [index]
    used = [place for place, item in enumerate(items) if item is not None and item is not ...]
    if not used or draw(st.booleans()):
        return index
    place = draw(st.sampled_from(used))
    axis = used.index(place)
    if any(item is ... for item in items[:place]):
        axis -= len(used)
    length = shape[axis]
    rows = st.lists(st.integers(-length, length - 1), max_size=9) if length else st.just([])
    items[place] = draw(rows | rows.map(lambda r: np.array(r, "i2")) | arrays.arrays(bool, length))
    return tuple(items)


def link(data, lazy, expected):
    """Apply one drawn step to a lazy array and to its NumPy twin."""
    kind = data.draw(st.sampled_from(["index", "index", "add", "twice", "flip", "like", "astype"]))
    if kind == "index":
        index = data.draw(indexes(expected.shape))
        return lazy[index], np.asarray(expected[index])
    if kind == "add":
        real = counting(expected.shape, expected.dtype)
        other = data.draw(st.sampled_from([real, np.asarray(real, order="F")]))
        added = jaxckpt.defer(lambda a, b, c: a + b - c, lazy, other, 3, elementwise=True)
        return added, np.asarray(expected + real - 3)
    if kind == "twice":
        return jaxckpt.defer(add_in_place, lazy, lazy, elementwise=True), np.asarray(3 * expected)
    if kind == "flip":
        return jaxckpt.defer(jnp.transpose, lazy), expected.T
    if kind == "like":
        flipped = np.asarray(np.flip(expected))
        return jaxckpt.defer(np.flip, lazy, like=flipped), flipped
    dtype = data.draw(st.sampled_from(["f4", "f8", "i4", "i8"]))
    return lazy.astype(dtype), expected.astype(dtype)


def add_in_place(a, b):
    a += b
    a += b
    return a


@given(data=st.data(), shape=SHAPES)
def test_any_index_is_numpys(tmp_path, data, shape):
    values = counting(shape)
    lazy = jaxckpt.lazy(writers.own({"w": values}, tmp_path / str(next(NAMES))))["w"]
    for _ in range(8):
        index = data.draw(indexes(shape))
        assert lazy[index].shape == values[index].shape
        assert_identical(np.asarray(lazy[index]), np.asarray(values[index]))


@given(data=st.data(), shape=SHAPES, write=st.sampled_from(WRITERS))
def test_any_chain_is_numpys_when_read_and_when_saved(tmp_path, data, shape, write):
    expected = counting(shape)
    lazy = jaxckpt.lazy(write({"w": expected}, tmp_path / str(next(NAMES))))["w"]
    links, twins = [lazy], [expected]
    for _ in range(data.draw(st.integers(1, 5))):
        lazy, expected = link(data, lazy, expected)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        links.append(lazy)
        twins.append(expected)
    assert_identical(np.asarray(lazy), expected)
    assert not jaxckpt.diff(links, twins)
    format = data.draw(st.sampled_from(["jaxckpt", "safetensors", "npz", "flax"]))
    jaxckpt.save(links, path := tmp_path / str(next(NAMES)), format=format)
    assert_identical(jaxckpt.restore(path, twins), twins)


@given(data=st.data(), ndim=st.integers(1, 2), write=st.sampled_from([None, *WRITERS]))
def test_any_sharding_gets_its_own_regions(tmp_path, data, ndim, write):
    values = counting((3, *[16] * ndim))
    path = tmp_path / str(next(NAMES))
    if write is None:
        values = counting((8, *[16] * ndim))
        jaxckpt.save({"w": jax.device_put(values, data.draw(shardings(ndim + 1)))}, path)
    else:
        path = write({"w": values}, path)
    rows = st.lists(st.integers(0, 15), min_size=8, max_size=8)
    cuts = st.sampled_from([slice(None), slice(3, 11), slice(None, None, -2)])
    index = (..., data.draw(cuts | rows))
    lazy, expected = jaxckpt.lazy(path)["w"][2][index], values[2][index]
    tree = [lazy, jaxckpt.defer(lambda x: 2 * x, lazy, elementwise=True), jaxckpt.defer(abs, lazy)]
    sharding = data.draw(shardings(ndim))
    placed = jaxckpt.to_device(tree, sharding)
    for array, twin in zip(placed, [expected, 2 * expected, expected], strict=True):
        assert_shards(array, twin, sharding)


@pytest.mark.parametrize(
    "index",
    [
        (0, slice(None), [1, 2]),
        (slice(None), 0, [1, 2]),
        (slice(None), [1, 2], ..., 0),
        (slice(None), [2, 1, 0, 2], None, 0),
        (None, [3, 1], 2),
        (np.int8(-1), range(3)),
        (jnp.array([2, 0]), jnp.int32(1)),
    ],
    ids=repr,
)
def test_a_list_beside_ints_puts_its_axis_where_numpy_does(tmp_path, index):
    values = counting((4, 5, 6))
    lazy = jaxckpt.lazy(writers.own({"w": values}, tmp_path / "c"))["w"]
    assert_identical(np.asarray(lazy[index]), values[index])
