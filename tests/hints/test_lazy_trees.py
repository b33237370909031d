"""The advice of `lazy`, `defer` and a `LazyArray` is followed."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import defer
from tests.hints.hint import Hint
from tests.trees import assert_identical

W = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.fixture
def tree(tmp_path):
    jaxckpt.save({"w": W, "key": jax.random.key(1)}, tmp_path / "ckpt")
    return jaxckpt.lazy(tmp_path / "ckpt")


def assert_reads(lazy, expected):
    assert_identical(np.asarray(lazy), np.asarray(expected))


def test_arithmetic_and_other_indexing_go_through_defer(tree):
    w = tree["w"]
    with Hint("To compute when it is read, write jaxckpt.defer(lambda x: ..., leaf)"):
        w + 1
    assert_reads(defer(lambda x: x + 1, w), W + 1)
    with Hint("To compute now, read it first, with jaxckpt.to_device or np.asarray"):
        w.reshape(-1)
    assert_reads(jaxckpt.to_device(w).reshape(-1), W.reshape(-1))
    with Hint("Do any other indexing in a function, with jaxckpt.defer"):
        w[[0, 1], [1, 2]]
    assert_reads(defer(lambda x: x[[0, 1], [1, 2]], w), W[[0, 1], [1, 2]])
    with Hint("A LazyArray comes from jaxckpt.lazy or jaxckpt.defer"):
        jaxckpt.LazyArray(W)
    assert_reads(defer(lambda x: x, W), W)


def test_jit_and_numpy_get_what_has_been_read(tree):
    double = jax.jit(lambda x: 2 * x)
    with Hint("jaxckpt.to_device reads a tree of them, and np.asarray reads one"):
        double(tree["w"])
    assert_reads(double(jaxckpt.to_device(tree)["w"]), 2 * W)
    with Hint("which NumPy cannot hold. Use jaxckpt.to_device"):
        np.asarray(tree["key"])
    assert_identical(jaxckpt.to_device(tree["key"]), jax.random.key(1))
    with Hint("Leave out copy=False"):
        np.asarray(tree["w"], copy=False)
    assert_reads(tree["w"], W)


def test_casts(tree, tmp_path):
    with Hint("To cast only the floats of a tree, pass dtype= to lazy"):
        jax.tree.map(lambda x: x.astype("f2"), tree)
    assert_reads(jaxckpt.lazy(tmp_path / "ckpt", dtype="f2")["w"], W.astype("f2"))
    large = defer(lambda x: x * 10_000, tree["w"])
    for narrow, wide in (("f2", "f8"), ("i2", "i4")):
        with Hint("Give astype a dtype that holds them, or clip them first with jaxckpt.defer"):
            np.asarray(large.astype(narrow))
        assert_reads(large.astype(wide), (W * 10_000).astype(wide))
        clipped = defer(jnp.minimum, large, 64).astype(narrow)
        assert_reads(clipped, np.minimum(W * 10_000, 64).astype(narrow))
    with Hint("Give defer a like= with a dtype that holds them"):
        np.asarray(defer(np.sqrt, tree["w"], like=W.astype("i4")))
    assert_reads(defer(np.sqrt, tree["w"], like=W), np.sqrt(W))


def test_a_function_that_jax_cannot_trace_needs_like(tree):
    def zeroed(x):
        x[0] = 0
        return x

    for function, arguments in ((np.sqrt, [tree["w"]]), (lambda: np.sqrt(W), [])):
        with Hint("Pass like=, an array or a jax.ShapeDtypeStruct with the shape and dtype"):
            defer(function, *arguments)
        like = jax.ShapeDtypeStruct(W.shape, W.dtype)
        assert_reads(defer(function, *arguments, like=like), np.sqrt(W))
    with pytest.raises(TypeError) as caught:
        defer(zeroed, tree["w"])
    Hint(
        "jaxckpt.defer was tracing the function for {}, with JAX. A function for NumPy needs like="
    ).read(caught.value.__notes__[-1])
    assert_reads(defer(zeroed, tree["w"], like=W), zeroed(W.copy()))


def test_a_note_says_what_a_function_gets(tree):
    with pytest.raises(AttributeError) as caught:
        np.asarray(defer(lambda x: x.at[0].get(), tree["w"], like=W[0]))
    Hint("With like=, the function gets NumPy arrays").read(caught.value.__notes__[-1])
    assert_reads(defer(lambda x: x.at[0].get(), tree["w"]), W[0])
    with pytest.raises(ValueError, match="broadcast") as caught:
        np.asarray(defer(lambda x: x + W, tree["w"], elementwise=True)[:2])
    Hint("With elementwise=True, the function gets NumPy arrays").read(caught.value.__notes__[-1])
    assert_reads(defer(jnp.add, tree["w"], W, elementwise=True)[:2], 2 * W[:2])


def test_slips_in_the_arguments_of_defer(tree):
    w = tree["w"]
    with Hint("The order is defer(fn, *args)"):
        defer(w, jnp.negative)
    with Hint("Call it outside jit, and pass the shape of the result as like="):
        jax.jit(lambda x: defer(jnp.negative, x))(W)
    with Hint("Bind them to the function, with functools.partial"):
        defer(jnp.sum, w, axis=0)
    assert_reads(defer(functools.partial(jnp.sum, axis=0), w), W.sum(0))
    with Hint("Give the result's shape and dtype as like=, in a jax.ShapeDtypeStruct"):
        defer(np.transpose, w, shape=W.T.shape)
    with Hint("Inside a deferred function, take it as one more argument"):
        defer(lambda x: x + w, w)
    assert_reads(defer(lambda x, y: x + y, w, w), 2 * W)
    with Hint("Correct the function, or its like="):
        np.asarray(defer(np.transpose, w, like=W))
    assert_reads(defer(np.transpose, w, like=W.T), W.T)


def test_what_is_not_elementwise_gets_whole_arrays(tree):
    w = tree["w"]
    with Hint("With elementwise=True all arrays must have one shape"):
        defer(jnp.add, w, w[0], elementwise=True)
    assert_reads(defer(jnp.add, w, w[0]), W + W[0])
    for function in (lambda x: x.T, lambda x: x - x.max()):
        with Hint("Leave out elementwise=True, and it gets whole arrays"):
            np.asarray(defer(function, w, elementwise=True))
        assert_reads(defer(function, w), function(W))


def test_keys_stay_outside_defer(tree):
    def is_float(leaf):
        return isinstance(leaf, jaxckpt.LazyArray) and jnp.issubdtype(leaf.dtype, jnp.floating)

    def halved(leaf):
        return defer(lambda x: x / 2, leaf, elementwise=True)

    with Hint(
        "where isinstance(leaf, jaxckpt.LazyArray) and jnp.issubdtype(leaf.dtype, jnp.floating)"
    ) as hint:
        jax.tree.map(halved, tree)
    assert hint.error.leaves == ("key",)
    new = jax.tree.map(lambda x: halved(x) if is_float(x) else x, tree | {"n": 1})
    assert_identical(jaxckpt.to_host(new), {"key": jax.random.key(1), "n": 1, "w": W / 2})
    with Hint("read it with jaxckpt.to_device, and let the function refer to the result"):
        defer(lambda key: jax.random.normal(key, W.shape), tree["key"])
    key = jaxckpt.to_device(tree["key"])
    drawn = defer(lambda: jax.random.normal(key, W.shape), like=W)
    assert_reads(drawn, jax.random.normal(jax.random.key(1), W.shape))


def test_a_replaced_checkpoint_is_opened_again(tree, tmp_path):
    jaxckpt.save({"w": -W}, tmp_path / "ckpt")
    with Hint("has been replaced or deleted since jaxckpt.lazy opened it"):
        np.asarray(tree["w"])
    assert_reads(jaxckpt.lazy(tmp_path / "ckpt")["w"], -W)


def test_a_save_in_the_background_takes_what_has_been_read(tree, tmp_path):
    with Hint("Read them first, with jaxckpt.to_device, or stream them with jaxckpt.save"):
        jaxckpt.save_async(tree, tmp_path / "a")
    jaxckpt.save_async(jaxckpt.to_device(tree), tmp_path / "a").result()
    jaxckpt.save(tree, tmp_path / "b")
    assert not jaxckpt.diff(tmp_path / "a", tree) and not jaxckpt.diff(tmp_path / "b", tree)


def test_a_stateful_is_data_or_is_passed_over(tmp_path):
    jaxckpt.save({"w": W, "rng": jaxckpt.Stateful(random.Random(1))}, tmp_path)
    like = {"w": 0 * W, "rng": jaxckpt.Stateful(random.Random(2))}
    with Hint("to pass over that state, use select={}") as hint:
        jaxckpt.lazy(tmp_path, like)
    assert not jaxckpt.diff(jaxckpt.lazy(tmp_path), tmp_path)
    tree = jaxckpt.lazy(tmp_path, like, **hint.arguments)
    assert_reads(tree["w"], W)
    assert tree["rng"].obj.random() == random.Random(2).random()
