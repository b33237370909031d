"""What is saved comes back the same, or is refused before anything is written."""

import enum
import sys
import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxckpt
from tests.processes import run
from tests.tree.kinds import KINDS, Layer, Point, nested
from tests.trees import assert_identical


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tree_comes_back_exactly(kind, tmp_path):
    tree = KINDS[kind]()
    jaxckpt.save(tree, tmp_path)
    assert_identical(jaxckpt.restore(tmp_path), tree)
    assert_identical(jaxckpt.restore(tmp_path, KINDS[kind]()), tree)
    jaxckpt.save_async(tree, tmp_path, compress=True).result()
    assert_identical(jaxckpt.restore(tmp_path), tree)


SHAPES = arrays.array_shapes(min_dims=0, min_side=0)
SCALARS = st.one_of(st.integers(), st.floats(), st.text(), st.binary(), st.booleans(), st.none())
KEYS = st.one_of(
    st.integers(), st.text(max_size=3), st.binary(max_size=2), st.tuples(st.integers())
)
LEAVES = st.one_of(
    SCALARS,
    arrays.arrays(arrays.scalar_dtypes(), SHAPES),
    arrays.arrays(arrays.scalar_dtypes(), SHAPES).map(np.transpose),
    arrays.arrays(st.sampled_from(["f4", "f2", "i4", "u1", "?", "c8"]), SHAPES).map(jax.device_put),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(KEYS, inner, max_size=4),
        st.dictionaries(KEYS, inner, max_size=4).map(OrderedDict),
        st.builds(Point, inner, inner),
    ),
    max_leaves=12,
)


@given(TREES, st.booleans())
def test_generated_trees_come_back_exactly(tree, compress):
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(tree, folder, compress=compress)
        assert_identical(jaxckpt.restore(folder), tree)
        assert_identical(jaxckpt.restore(folder, tree), tree)


def test_nesting_needs_no_recursion(tmp_path):
    depth = 3 * sys.getrecursionlimit()
    jaxckpt.save(nested(depth), tmp_path)
    tree = jaxckpt.restore(tmp_path)
    for _ in range(depth):
        (tree,) = tree
    assert_identical(tree, nested(0))


def test_abstract_template_takes_keys_and_weak_types(tmp_path):
    def make():
        return {"keys": jax.random.split(jax.random.key(1, impl="rbg")), "rate": jnp.asarray(0.5)}

    jaxckpt.save(make(), tmp_path)
    assert_identical(jaxckpt.restore(tmp_path, jax.eval_shape(make)), make())


def test_tied_array_is_stored_once_and_comes_back_as_one(tmp_path):
    table = jnp.ones((100, 10))
    jaxckpt.save({"embed": table, "head": [table]}, tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.data")) == table.nbytes
    restored = jaxckpt.restore(tmp_path)
    assert restored["embed"] is restored["head"][0]


def test_untied_template_gets_two_buffers_that_can_both_be_donated(tmp_path):
    table = jnp.ones(100)
    jaxckpt.save([table, table], tmp_path)
    restored = jaxckpt.restore(tmp_path, [jnp.zeros(100), jnp.zeros(100)])
    assert restored[0].unsafe_buffer_pointer() != restored[1].unsafe_buffer_pointer()
    assert jax.jit(lambda t: [t[0] + 1, t[1] + 2], donate_argnums=0)(restored)[1][0] == 3


def test_metadata_keeps_its_types(tmp_path):
    metadata = {"config": {"dims": (1, 2), 3: None}, "loss": np.float32(0.5), "seed": 2**70}
    jaxckpt.save([], tmp_path, metadata=metadata)
    assert_identical(jaxckpt.inspect(tmp_path).metadata, metadata)


class Colour(enum.Enum):
    RED = 1


@dataclass
class Unregistered:
    weight: object


def deleted():
    array = jnp.arange(3)
    array.delete()
    return array


def cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "make",
    [
        object,
        deleted,
        cycle,
        lambda: {1, 2},
        lambda: Colour.RED,
        lambda: lambda x: x,
        lambda: Unregistered(np.ones(2)),
        lambda: np.array([None]),
        lambda: np.ma.masked_array([1, 2], [True, False]),
        lambda: jax.ShapeDtypeStruct((1,), "f4"),
        lambda: {object(): 1},
    ],
)
def test_leaf_that_cannot_be_stored_is_named_before_anything_is_written(make, tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="model/1"):
        jaxckpt.save({"model": [np.ones(2), make()]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_saving_under_jit_is_refused(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="outside jit"):
        jax.jit(lambda x: jaxckpt.save({"x": x}, tmp_path))(1.0)


@pytest.mark.slow
def test_absent_class_gives_a_record_that_saves_under_the_same_name(tmp_path):
    tree = [Layer(jnp.ones(2), "head"), Point(1, np.ones(2))]
    jaxckpt.save(tree, tmp_path / "a")
    code = """
        import sys, jaxckpt
        layer, point = jaxckpt.restore(sys.argv[1] + "/a")
        assert type(layer) is type(point) is jaxckpt.Record
        assert layer.weight is layer["weight"] and point.x == 1
        assert "tests.tree.kinds" not in sys.modules
        jaxckpt.save([layer, point], sys.argv[1] + "/b")
    """
    run(code, tmp_path)
    assert_identical(jaxckpt.restore(tmp_path / "b"), tree)


def test_registered_type_outlives_a_refactoring(tmp_path):
    class Before(Fraction):
        pass

    class After(Fraction):
        pass

    jaxckpt.register(Before, lambda f: f.as_integer_ratio(), lambda p: Before(*p), name="ratio")
    jaxckpt.save({"rate": Before(1, 3), "layer": Layer(1, Before(2, 5))}, tmp_path)
    jaxckpt.register(After, lambda f: f.as_integer_ratio(), lambda p: After(*p), name="ratio")
    restored = jaxckpt.restore(tmp_path)
    assert (type(restored["rate"]), restored["rate"]) == (After, Fraction(1, 3))
    assert (type(restored["layer"].name), restored["layer"].name) == (After, Fraction(2, 5))


def test_registered_type_can_hold_arrays(tmp_path):
    class Quantised:
        def __init__(self, values, scale):
            self.values, self.scale = values, scale

    jaxckpt.register(Quantised, vars, lambda fields: Quantised(**fields))
    jaxckpt.save(Quantised(jnp.arange(4, dtype="i1"), 0.5), tmp_path)
    restored = jaxckpt.restore(tmp_path, to="cpu:3")
    assert_identical(vars(restored), {"values": jnp.arange(4, dtype="i1"), "scale": 0.5})
    assert restored.values.device == jax.devices("cpu")[3]
