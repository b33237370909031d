"""Drawn tables, resizes, casts and shardings, against `save` followed by `restore`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxckpt
from tests.api.transferring.comparing import any_bits, check, mesh_of, on, through_a_file
from tests.mapping.tables import nested
from tests.mapping.test_drawn import cases

KINDS = st.sampled_from([AxisType.Auto, AxisType.Explicit])


@st.composite
def meshes(draw):
    shape = draw(st.sampled_from([(2, 2), (1, 2), (3, 1), (2, 3), (4, 2), (1, 1)]))
    numbers = draw(st.permutations(range(8)))[: math.prod(shape)]
    return mesh_of(numbers, shape, "ab", draw(KINDS))


@st.composite
def shardings(draw, mesh, shape):
    lengths = list(shape)
    spec = [() for _ in shape]
    for name, size in mesh.shape.items():
        fitting = [axis for axis, length in enumerate(lengths) if length % size == 0]
        axis = draw(st.sampled_from([*fitting, None]))
        if axis is not None:
            lengths[axis] //= size
            spec[axis] += (name,)
    return on(mesh, *(names or None for names in spec))


def placed(data, arrays):
    """Return arrays on one or two meshes."""
    choices = data.draw(st.lists(meshes(), min_size=1, max_size=2))
    return {
        name: jax.device_put(values, data.draw(shardings(choices[n % len(choices)], values.shape)))
        for n, (name, values) in enumerate(arrays.items())
    }


def targets(data, arrays):
    mesh = data.draw(meshes())
    shapes = sorted({values.shape for values in arrays.values()})
    by_shape = {shape: data.draw(shardings(mesh, shape)) for shape in shapes}
    return lambda _, leaf: by_shape[leaf.shape]


small_cases = cases().filter(lambda case: len(case.theirs) + len(case.ours) < 20)


@given(small_cases, st.sampled_from([None, "float16"]), st.data())
def test_a_table_runs_both_ways(case, dtype, data):
    theirs = case.theirs
    if dtype is None:
        theirs = {
            name: any_bits(values.shape, values.dtype, seed)
            for seed, (name, values) in enumerate(theirs.items())
        }
    to = targets(data, case.ours)
    ours = check(placed(data, theirs), mapping=case.table, dtype=dtype, to=to)
    check(ours, mapping=case.table, backwards=True, to=targets(data, theirs))


@pytest.mark.slow
@given(small_cases, st.data())
def test_a_changed_copy_is_refused_as_by_a_save(case, data):
    name = data.draw(st.sampled_from(sorted(case.ours)))
    changed = case.ours[name].copy()
    element = data.draw(st.integers(0, changed.size - 1))
    changed.reshape(-1).view(np.uint8)[element * changed.itemsize] ^= 1
    tree = nested(placed(data, case.ours | {name: changed}))
    options = {"mapping": case.table, "backwards": True}
    if not case.copied[name].flat[element]:
        check(tree, **options)
        return
    with pytest.raises(jaxckpt.MismatchError) as expected:
        through_a_file(tree, **options)
    with pytest.raises(jaxckpt.MismatchError) as got:
        jaxckpt.transfer(tree, **options)
    assert str(expected.value).endswith(str(got.value))


LENGTHS = st.sampled_from([4, 6, 1, 2, 3, 8, 0])


@given(
    st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),
    st.sampled_from([jnp.bfloat16, np.float32, jnp.int4, np.complex64, np.bool_]),
    st.sampled_from(["concrete", "abstract", "elsewhere"]),
    st.data(),
)
def test_a_leaf_is_resized(lengths, dtype, kind, data):
    saved, wanted = zip(*lengths, strict=True)
    tree = placed(data, {"w": any_bits(saved, dtype)})
    like = placed(data, {"w": any_bits(wanted, dtype, 1)})
    to = targets(data, like) if kind == "elsewhere" else None
    if kind == "abstract":
        like = {"w": jax.ShapeDtypeStruct(wanted, dtype, sharding=like["w"].sharding)}
    check(tree, like, allow_resize="w", to=to)
