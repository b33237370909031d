"""What `via` gives is exact, is its own entry's, and does not depend on the sharding."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import From, MismatchError
from tests.devices.meshes import make_mesh


def through(path, function, **options):
    return jaxckpt.restore(path, mapping={"o": From("w", via=(function, abs))}, **options)["o"]


def test_a_table_that_makes_its_entries_on_demand_keeps_them_apart(tmp_path):
    class Table(Mapping):
        def __len__(self):
            return 6

        def __iter__(self):
            return iter("123456")

        def __getitem__(self, key):
            return From(f"w{key}", via=(lambda x: x * int(key), abs))

    jaxckpt.save({f"w{n}": np.ones(1, "f4") for n in "123456"}, tmp_path)
    got = jaxckpt.restore(tmp_path, mapping=Table())
    assert {key: x.item() for key, x in got.items()} == {n: int(n) for n in "123456"}


@pytest.mark.parametrize(
    ("stored", "function"),
    [
        (np.int64([2**53 + 1]), lambda x: x),
        (np.int64([-(2**53) - 1]), lambda x: x % 7),
        (np.int64([2**52 + 1]), lambda x: x * 3),
        (np.int32([2**24 + 1]), jnp.asarray),
    ],
)
def test_integers_that_via_would_round_are_refused(tmp_path, stored, function):
    jaxckpt.save({"w": stored}, tmp_path)
    with pytest.raises(MismatchError, match="Map it without via"):
        through(tmp_path, function)
    assert jaxckpt.restore(tmp_path, mapping={"o": "w"})["o"] == stored


def test_smaller_integers_are_exact(tmp_path):
    jaxckpt.save({"w": np.int64([2**53 - 2, -5])}, tmp_path)
    assert through(tmp_path, lambda x: x + 1).tolist() == [2**53 - 1, -4]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: x / np.abs(x).max(),
        lambda x: x[::-1],
        lambda x: np.cumsum(x, 0),
        lambda x: x * np.arange(1, 7),
    ],
)
def test_a_function_that_is_not_elementwise_is_refused(tmp_path, function, is_sharded):
    jaxckpt.save({"w": np.arange(1, 49, dtype="f4").reshape(8, 6) * 1e-9}, tmp_path)
    to = jax.NamedSharding(make_mesh(x=2), jax.P("x")) if is_sharded else None
    with pytest.raises(MismatchError, match="make it elementwise"):
        through(tmp_path, function, to=to)


@pytest.mark.parametrize("shape", [(), (1,), (37,), (5, 1, 9)])
@pytest.mark.parametrize("function", [np.exp, jnp.tanh, lambda x: np.multiply(x, 2, out=x)])
def test_elementwise_functions_pass_the_probe(tmp_path, shape, function):
    stored = np.asarray(np.random.default_rng(0).normal(size=shape), "f4")
    jaxckpt.save({"w": stored}, tmp_path)
    np.testing.assert_allclose(through(tmp_path, function), function(stored.copy()), rtol=1e-6)
