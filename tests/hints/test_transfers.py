"""The hints of `transfer`. Those for many hosts are followed in tests/hosts/transferring.py."""

import jax.numpy as jnp
import numpy as np

from jaxckpt import From, transfer
from tests.hints.hint import Hint

TREE = {"w": jnp.arange(6.0)}


def through(via, tree=TREE):
    return transfer(tree, mapping={"w": From("w", via=(via, via))})["w"]


def test_via_is_written_with_jax_numpy():
    with Hint("so write it with jax.numpy, and with no branch on a value"):
        through(np.square)
    assert through(jnp.square).tolist() == [0, 1, 4, 9, 16, 25]


def test_what_is_not_elementwise_is_applied_to_the_result():
    def scaled(values):
        return values * np.arange(6)

    with Hint("It must be elementwise, so apply such a function to the result"):
        through(scaled)
    assert scaled(transfer(TREE)["w"]).tolist() == [0, 1, 4, 9, 16, 25]


def test_via_rounds_what_is_to_be_an_integer():
    counts = {"w": jnp.array([2, 5])}
    with Hint("Round them in via, which makes them"):
        through(lambda x: x / 2, counts)
    assert through(lambda x: jnp.floor(x / 2), counts).tolist() == [1, 2]
