import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests import processes
from tests.run.states import before_data_is_first_opened


def kinds(a, b):
    return {change.path: change.kind for change in jaxckpt.diff(a, b).changes}


def only_change(a, b):
    (change,) = jaxckpt.diff(a, b).changes
    return change


def test_a_state_equals_its_checkpoint_and_what_is_restored(tmp_path):
    train = TrainState.create(apply_fn=jnp.dot, params={"w": jnp.ones(3)}, tx=optax.adam(0.1))
    state = {
        "train": train,
        "key": jax.random.key(1),
        "position": jaxckpt.PerProcess(4),
        "odd": [math.nan, "text", b"", np.array(["a"]), np.ones((0, 2)), np.float16(1), jnp.tanh],
    }
    jaxckpt.save(state, tmp_path)
    found = jaxckpt.diff(state, tmp_path)
    assert not found
    assert str(found) == "Equal: 14 leaves"
    assert not jaxckpt.diff(str(tmp_path), jaxckpt.restore(tmp_path))


def test_each_kind_of_change_is_named():
    ones = np.ones(2, "float32")
    a = {"gone": 1, "shape": ones, "type": ones, "value": ones, "step": 1, "same": ones}
    b = {"shape": ones[:1], "type": ones.astype(int), "value": 2 * ones, "step": 2, "same": ones}
    found = jaxckpt.diff(a, b | {"new": {"a/b": ones}})
    assert found
    assert found.unchanged == 1
    assert str(found).splitlines() == [
        "Of 7 leaves, 1 removed, 1 reshaped, 1 retyped, 2 changed, 1 added",
        "  gone       removed 1",
        "  shape      reshaped float32[2] -> float32[1]",
        "  type       retyped float32[2] -> int64[2]",
        "  value      changed                             2 of 2, max 1, relative 1",
        "  step       changed 1 -> 2",
        r"  new/a\/b   added float32[2]",
    ]


def test_a_long_diff_prints_its_start_and_keeps_all():
    found = jaxckpt.diff(list(range(100)), [])
    assert len(found.changes) == 100
    assert str(found).endswith("and 60 more")
    assert "and 60 more" in found._repr_html_()


@given(
    st.data(),
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(),
    arrays.array_shapes(min_dims=0),
)
def test_the_count_is_that_of_the_elements_whose_bytes_differ(data, dtype, shape):
    a, b = (data.draw(arrays.arrays(dtype, shape)) for _ in range(2))
    rows = (np.frombuffer(one.tobytes(), "uint8").reshape(one.size, -1) for one in (a, b))
    expected = np.not_equal(*rows).any(axis=1).sum()
    assert sum(change.count for change in jaxckpt.diff(a, b).changes) == expected
    assert not jaxckpt.diff(a, a.copy())


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, "complex64", ">f8", "g"]
)
def test_the_size_of_a_change_in_any_dtype(dtype):
    change = only_change(np.array([3, 4, 0]).astype(dtype), np.array([3, 2, 0]).astype(dtype))
    assert (change.count, change.size, change.max_abs, change.relative) == (1, 3, 2, 0.4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "float32", "complex64"])
def test_a_nan_is_counted_and_leaves_the_other_figures(dtype):
    before = np.array([3, 4, 0, np.nan, 0, np.nan]).astype(dtype)
    after = np.array([3, 2, np.nan, 1, -np.inf, np.nan]).astype(dtype)
    change = only_change(before, after)
    assert (change.max_abs, change.relative) == (2, 0.4)
    assert (change.count, change.nans, change.infs) == (4, 2, 1)
    assert "4 of 6, max 2, relative 0.4, 2 NaN, 1 inf" in str(jaxckpt.diff(before, after))


def test_a_change_of_nans_alone_has_no_size():
    change = only_change(np.array([1.0, 1]), np.array([1, np.nan]))
    assert (change.max_abs, change.relative, change.nans) == (None, None, 1)


def test_bits_decide():
    assert not jaxckpt.diff(np.array([np.nan]), np.array([np.nan]))
    assert only_change(np.array([0.0]), np.array([-0.0])).max_abs == 0
    assert only_change(np.array([2**62]), np.array([2**62 + 1])).max_abs == 1
    assert only_change(np.array([-128], "int8"), np.array([127], "int8")).max_abs == 255
    assert kinds([0.0, 1, 1, "a"], [-0.0, 1.0, True, "b"]) == {
        "0": "changed",
        "1": "retyped",
        "2": "retyped",
        "3": "changed",
    }


def test_a_cast_shows_what_the_rounding_cost():
    change = only_change(jnp.array([1, 257.0]), jnp.array([1, 257.0], jnp.bfloat16))
    assert (change.kind, change.count, change.max_abs) == ("retyped", 1, 1)


def test_prng_keys_are_compared_by_their_data_and_kind():
    key = jax.random.key(0)
    assert not jaxckpt.diff(key, jax.random.key(0))
    assert only_change(key, jax.random.key(1)).max_abs is None
    assert only_change(key, jax.random.key(0, impl="rbg")).kind == "retyped"
    assert only_change(key, jax.random.key_data(key)).after == "uint32[2]"


def test_where_and_how_an_array_lies_does_not_matter():
    values = np.arange(64, dtype="float32").reshape(8, 8)
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("x", "y"))
    sharded = jax.device_put(values, NamedSharding(mesh, P("y", "x")))
    for other in (sharded, np.asfortranarray(values), values.astype(">f4")):
        assert not jaxckpt.diff(values, other)
    assert only_change(sharded, values.T).count == 56


def test_a_tie_on_one_side_hides_no_change():
    tied = np.ones(2)
    assert kinds([tied, tied], [np.ones(2), np.zeros(2)]) == {"1": "changed"}


def test_keys_that_only_read_the_same_differ_but_beside_a_flat_format(tmp_path):
    weights = np.ones(2, "float32")
    assert kinds({"h": [weights]}, {"h.0": weights}) == {"h/0": "removed", "h.0": "added"}
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"h.0": weights, "step": np.array(3)}, path)
    assert not jaxckpt.diff({"h": [weights], "step": 3}, path)
    assert kinds({"h": [2 * weights], "step": 4}, path) == {"h/0": "changed", "step": "changed"}


def test_arrays_that_are_read_in_parts_are_compared_to_their_end(tmp_path):
    a = np.ones((3001, 3001), "float32")
    b = a.astype("float64")
    b[0, 0], b[-1, -1] = 4, 5
    jaxckpt.save(a, tmp_path)
    change = only_change(tmp_path, b)
    assert (change.count, change.max_abs) == (2, 4)
    assert change.relative == pytest.approx(5 / 3001)


def test_comparing_trees_copies_no_whole_array():
    a, b = np.zeros(1 << 24, "float32"), np.ones(1 << 24, "float32")
    tracemalloc.start()
    try:
        assert only_change(a, b).count == 1 << 24
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.system
def test_checkpoints_of_a_gigabyte_are_compared_in_bounded_memory(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        jaxckpt.save(np.broadcast_to(np.float32(value), (1 << 14, 1 << 14)), tmp_path / name)
    code = """
        import re, jaxckpt

        print(jaxckpt.diff("a", "b").changes[0].count)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        """
    count, kibibytes = map(int, processes.run(code, cwd=tmp_path).split())
    assert count == 1 << 28
    assert kibibytes << 10 < 500e6


@pytest.mark.parametrize("replaced", ["a", "b"])
def test_a_side_that_is_replaced_meanwhile_is_opened_again(tmp_path, replaced):
    for name in "ab":
        jaxckpt.save(np.full(3, float(name == replaced)), tmp_path / name)
    path = tmp_path / replaced
    with before_data_is_first_opened(lambda: jaxckpt.save(np.zeros(3), path), path):
        assert not jaxckpt.diff(tmp_path / "a", tmp_path / "b")


def test_damage_or_absence_is_an_error_and_not_a_difference(tmp_path):
    with pytest.raises(jaxckpt.NotFoundError):
        jaxckpt.diff({}, tmp_path / "absent")
    jaxckpt.save(np.ones(3), tmp_path)
    (file,) = tmp_path.glob("*.data")
    file.write_bytes(b"\1" + file.read_bytes()[1:])
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.diff(np.ones(3), tmp_path)
