"""Compare pytrees bit for bit, without the help of the code under test."""

import struct

import jax
import numpy as np


def assert_identical(got, expected, path=""):
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert [(type(k), k) for k in got] == [(type(k), k) for k in expected], path
        for key in expected:
            assert_identical(got[key], expected[key], f"{path}/{key!r}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_identical(*pair, f"{path}/{index}")
    elif isinstance(expected, jax.Array | np.ndarray | np.generic):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), path
        assert getattr(got, "weak_type", None) == getattr(expected, "weak_type", None), path
        assert bits(got) == bits(expected), path
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack(
            "dd", expected.real, expected.imag
        ), path
    elif expected is not None and jax.tree_util.is_tree_node(type(expected)):
        assert jax.tree.structure(got) == jax.tree.structure(expected), path
        assert_identical(jax.tree.leaves(got), jax.tree.leaves(expected), path)
    else:
        assert got == expected, path


def bits(array):
    if not isinstance(array.dtype, np.dtype):
        with jax.set_mesh(None):
            array = jax.random.key_data(array)
    array = np.asarray(array)
    if array.dtype.names:  # The padding between fields is no part of the value.
        return [bits(array[name]) for name in array.dtype.names]
    return array.tolist() if array.dtype.kind == "T" else array.tobytes()
