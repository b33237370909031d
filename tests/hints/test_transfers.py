"""The hints of `transfer`. Those for many hosts are followed in tests/hosts/transferring.py."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import From, restore, save, transfer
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


def test_slips_in_the_arguments(tmp_path):
    device = jax.devices()[1]
    with Hint("and not a {}. Pass that as to="):
        transfer(TREE, device)
    assert transfer(TREE, to=device)["w"].devices() == {device}
    shardings = {"w": jax.sharding.SingleDeviceSharding(device)}
    with Hint("and not a tree of shardings. Pass that as to="):
        transfer(TREE, shardings)
    assert transfer(TREE, to=shardings)["w"].devices() == {device}
    save(TREE, tmp_path)
    with Hint("To read a path, call jaxckpt.restore"):
        transfer(tmp_path)
    assert restore(tmp_path)["w"].tolist() == TREE["w"].tolist()
    with Hint("To get their names, pass backwards=True") as hint:
        transfer(TREE, mapping={"w": "weight"})
    assert list(transfer(TREE, mapping={"w": "weight"}, **hint.arguments)) == ["weight"]


def test_via_rounds_what_is_to_be_an_integer():
    counts = {"w": jnp.array([2, 5])}
    with Hint("Round them in via, which makes them"):
        through(lambda x: x / 2, counts)
    assert through(lambda x: jnp.floor(x / 2), counts).tolist() == [1, 2]
