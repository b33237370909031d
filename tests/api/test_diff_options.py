"""`diff` with `select`, `rtol` and `atol`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxckpt
from tests.run.states import damage


def kinds(a, b, **options):
    return {change.path: change.kind for change in jaxckpt.diff(a, b, **options).changes}


FLOATS = st.sampled_from(["f2", "f4", "f8", "c8"]).flatmap(lambda dtype: arrays.arrays(dtype, 6))
TOLERANCES = st.sampled_from([0, 1e-3, 0.5, 2.0])


@given(FLOATS, FLOATS, TOLERANCES, TOLERANCES)
def test_the_elements_that_count_are_those_that_numpy_finds_apart(a, b, rtol, atol):
    with np.errstate(all="ignore"):
        close = np.isclose(a.astype("c16"), b.astype("c16"), rtol, atol, equal_nan=True)
    found = jaxckpt.diff(a, b, rtol=rtol, atol=atol)
    assert sum(change.count for change in found.changes) == np.count_nonzero(~close)
    assert bool(found) == (not close.all())


@pytest.mark.parametrize(
    ("a", "b", "options", "is_equal"),
    [
        (np.array([9.0]), np.array([10.0]), {"rtol": 0.105}, True),
        (np.array([10.0]), np.array([9.0]), {"rtol": 0.105}, False),
        (np.array([1e-9]), np.array([0.0]), {"rtol": 0.5}, False),
        (np.array([1 + 1e-9]), np.array([1.0]), {"atol": 0}, False),
        (np.array([-0.0]), np.array([0.0]), {"atol": 0}, True),
        (np.array([-np.nan, np.inf]), np.array([np.nan, np.inf], "f4"), {"atol": 0}, True),
        (np.array([1e308]), np.array([np.inf]), {"rtol": 9}, False),
        (np.array([2**62 + 1]), np.array([2**62]), {"atol": 0.5}, False),
        (np.array([2**62 + 1], "u8"), np.array([2**62]), {"atol": 0.5}, False),
        (np.array([2**62 + 1], "u8"), np.array([2**62]), {"atol": 1}, True),
        (np.array([2**64 - 1], "u8"), np.array([-1]), {"atol": 1e19}, False),
        (np.array([-127], "i1"), np.array([-128], "i1"), {"rtol": 0.01}, True),
        (np.array([3], jnp.int4), np.array([4.0]), {"atol": 1}, True),
        (np.array([True]), np.array([False]), {"atol": 9}, False),
        (np.array([True]), np.array([1.0]), {"atol": 9}, False),
        (np.array(["a"]), np.array(["b"]), {"atol": 9}, False),
        (np.ones(1), np.ones(2), {"atol": 9}, False),
        (1.0, 1.05, {"rtol": 0.1}, True),
        (1.0, 1.5, {"rtol": 0.1}, False),
        (0.1, np.float32(0.1), {"rtol": 1e-6}, True),
        (math.nan, 1.0, {"atol": 9}, False),
        (1j, 1.05j, {"atol": 0.1}, True),
        (10**400 + 2, 10**400, {"atol": 1}, False),
        (10**400 + 2, 10**400, {"rtol": 1e-9}, True),
        (10**400, 1.0, {"rtol": 1}, False),
        (True, False, {"atol": 9}, False),
        (5, np.timedelta64(5, "ns"), {"atol": 9}, False),
    ],
    ids=lambda _: "",
)
def test_what_a_tolerance_lets_pass(a, b, options, is_equal):
    assert bool(jaxckpt.diff({"x": a}, {"x": b}, **options)) != is_equal


def test_keys_and_long_doubles_keep_every_bit():
    assert jaxckpt.diff(jax.random.key(0), jax.random.key(1), atol=1e30)
    one = np.ones(1, np.longdouble)
    assert jaxckpt.diff(one, np.nextafter(one, 2 * one), atol=0)


def test_an_export_in_bfloat16_is_within_its_rounding(tmp_path):
    state = {"h": [np.random.default_rng(0).normal(size=999).astype("f4")], "step": 3}
    path = tmp_path / "a.safetensors"
    jaxckpt.save(state, path, dtype="bfloat16")
    assert kinds(path, state) == kinds(path, state, rtol=2**-10) == {"h/0": "retyped"}
    found = jaxckpt.diff(path, state, rtol=jnp.finfo(jnp.bfloat16).eps)
    assert repr(found) == "Equal within the tolerance: 2 leaves"


def test_the_counts_are_of_what_is_beyond_the_tolerance_and_the_sizes_of_all():
    a = np.array([3.0, 4.0, 0.0, np.nan, -np.nan, np.inf])
    b = np.array([3.75, 5.0, 0.0, 1.0, np.nan, 1.0])
    (change,) = jaxckpt.diff(a, b, atol=0.8).changes
    assert (change.count, change.nans, change.infs) == (3, 1, 1)
    assert (change.max_abs, change.relative) == (1, 0.25)


@pytest.mark.parametrize("name", ["rtol", "atol"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1e-3", True, [0.1], np.ones(2), 1j])
def test_a_bad_tolerance_is_refused_before_anything_is_opened(name, value):
    with pytest.raises(jaxckpt.UnsupportedError, match=f"{name} must be one finite number"):
        jaxckpt.diff("nowhere", {}, **{name: value})


@pytest.mark.parametrize("select", ["h/0/w", "h.0.w", "*.w", "**/w", ["h", "!*.b"], "!h/0/b"])
def test_a_pattern_may_spell_a_leaf_as_either_side_does(tmp_path, select):
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"h.0.w": np.zeros(2), "h.0.b": np.zeros(2)}, path)
    nested = {"h": [{"w": np.ones(2), "b": np.ones(2)}]}
    jaxckpt.save(nested, tmp_path / "ckpt")
    for other in (nested, tmp_path / "ckpt"):
        assert kinds(other, path, select=select) == {"h/0/w": "changed"}
        assert kinds(path, other, select=select) == {"h.0.w": "changed"}


def test_a_pattern_must_match_on_one_side():
    a = {"w": 1, "old": 2}
    b = {"w": 1, "new": np.ones(2)}
    assert kinds(a, b, select="new") == {"new": "added"}
    assert kinds(a, b, select="!new") == {"old": "removed"}
    assert jaxckpt.diff(a, b, select="w").unchanged == 1
    for select, text in [(["w", "nw"], "nothing with 'nw'"), ("!*", "leaves"), ([], "empty")]:
        with pytest.raises(jaxckpt.MismatchError, match=text):
            jaxckpt.diff(a, b, select=select)


def test_leaves_that_are_left_out_are_not_read(tmp_path):
    state = {"large": np.arange(100_000.0), "w": np.ones(2)}
    jaxckpt.save(state, tmp_path)
    damage(tmp_path, file=max(tmp_path.glob("*.data"), key=lambda file: file.stat().st_size))
    assert not jaxckpt.diff(tmp_path, tmp_path, select="w")
    assert list(jaxckpt.inspect(tmp_path, stats=True, select="w").stats) == ["w"]
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.diff(state, tmp_path, select="large")


def test_what_lies_beside_the_tree_counts_only_if_it_is_selected(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), b=np.ones(2))
    with open(tmp_path / "a.npz", "ab") as file:
        file.write(b"something else")
    state = {"w": np.ones(2), "b": np.ones(2)}
    assert list(kinds(tmp_path / "a.npz", state, select="!b").values()) == ["unread"]
    found = jaxckpt.diff(tmp_path / "a.npz", state, select="w")
    assert not found and len(found.left_out) == 1
