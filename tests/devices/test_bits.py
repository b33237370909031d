"""A cast on a device gives NumPy's bits, and its figures say what the host would refuse."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import MismatchError
from jaxckpt.devices import bits
from jaxckpt.tree.float_casts import cast_in_range

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
FLOATS += ["float8_e4m3fnuz", "float4_e2m1fn"]
OTHERS = ["int64", "int32", "uint32", "uint8", "int4", "bool", "complex64", "complex128"]
USUAL = [("float32", "bfloat16"), ("float32", "float16"), ("float64", "float32")]
PAIRS = [
    pytest.param(*pair, marks=() if pair in USUAL else pytest.mark.slow)
    for pair in itertools.permutations(FLOATS + OTHERS, 2)
    if "complex" in pair[1] or "complex" not in pair[0]
    if {"float64", "float32", "bfloat16", "int32"}.intersection(pair)
]


def samples(dtype):
    """Return every value of a small dtype. Of a large one, return many, and those near a tie."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.itemsize <= 2:
        return np.arange(1 << jax.dtypes.itemsize_bits(dtype), dtype=f"u{dtype.itemsize}").view(
            dtype
        )
    drawn = np.random.default_rng(0).integers(0, 256, 4096 * dtype.itemsize, np.uint8).view(dtype)
    halves = np.concatenate([samples(np.dtype(name)).astype(float) for name in FLOATS[2:4]])
    factors = [1, 1 + 2.0**-8, 1 + 2.0**-11, 1 + 2.0**-8 + 2.0**-40, 1.5 + 2.0**-40, 2.0**-20]
    return np.concatenate([drawn, np.outer(factors, halves).ravel().astype(dtype)])


def is_refused(values, dtype):
    try:
        cast_in_range(values, dtype, ())
    except MismatchError:
        return True
    return False


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("stored", "dtype"), PAIRS)
def test_a_cast_is_that_of_the_host(stored, dtype):
    stored, dtype = np.dtype(stored), np.dtype(dtype)
    with np.errstate(all="ignore"):
        values = samples(stored)
        try:
            expected = values.astype(dtype)
        except TypeError:
            pytest.skip("The host has no such cast.")

    def cast(value):
        result = bits.cast(bits.to_bits(value), stored, dtype)
        figures = bits.figures_of_cast(bits.to_bits(value), stored, dtype)
        refusals = [figure[0] > 0 for check, figure in figures if check.kind != "erased"]
        return bits.from_bits(result, dtype), jnp.array(refusals, bool).any()

    with jax.enable_x64(True):
        got, refused = jax.device_get(jax.jit(jax.vmap(cast))(values))
    assert got[~refused].tobytes() == expected[~refused].tobytes()
    assert not is_refused(values[~refused], dtype)
    if bits.Check("erased", stored, dtype) in bits.checks_of(stored, dtype):
        with jax.enable_x64(True):
            figures = bits.figures_of_cast(bits.to_bits(jnp.asarray(values)), stored, dtype)
        counts = [np.count_nonzero(one.astype(float)) for one in (values, expected)]
        assert figures[-1][1].tolist() == counts
    # The host lets -inf in float16 pass as the least int32, which becomes -inf again.
    finite = values[refused & (values != -np.inf)]
    some = finite[:: max(1, len(finite) // 200)]
    assert all(is_refused(value, dtype) for value in some.reshape(-1, 1))
    assert not refused.any() or is_refused(bits.extremes(stored), dtype)
