"""Pickled states of JAX's."""

import dataclasses
import pickle
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx, struct

import jaxckpt
from tests.trees import assert_identical

W = jnp.arange(2.0)


@dataclasses.dataclass
class Statistics:
    mean: Any
    count: Any


class Policy(eqx.Module):
    w: jax.Array
    log_alpha: jax.Array
    size: int = eqx.field(static=True)


@struct.dataclass
class TrainState:
    step: Any
    params: Any
    opt_state: Any
    key: Any


@jax.tree_util.register_pytree_node_class
class ByPosition:
    def __init__(self, second, first):
        self.second, self.first = second, first

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children[::-1])


def train_state(n):
    params = core.freeze({"dense": {"w": W + n}})
    slots = jax.tree.map(
        lambda leaf: leaf + n, optax.adamw(optax.constant_schedule(1)).init(params)
    )
    return TrainState(n, params, slots, jax.random.key(n))


TREES = {
    "train state": train_state,
    "optax": lambda n: train_state(n).opt_state,
    "on the host": lambda n: jax.device_get({"opt": train_state(n).opt_state, "lr": np.float32(n)}),
    "keys": lambda n: {"k": jax.random.key(n), "rbg": jax.random.key(n, impl="rbg")},
    "values": lambda n: [n, W + n, {"name": str(n), "flag": n > 1, "none": None}],
    "equinox": lambda n: Policy(W + n, jnp.float32(n), 2),
    "nnx": lambda n: nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(n))),
    "by position": lambda n: ByPosition(W + n, W - n),
}


def pickled(tmp_path, tree, protocol=4):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(tree, protocol))
    return tmp_path / "p.pkl"


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
@pytest.mark.sampled(5)
def test_a_template_gets_every_leaf(tmp_path, make, protocol):
    found = jaxckpt.restore(pickled(tmp_path, make(1), protocol), make(2))
    assert jax.tree.structure(found) == jax.tree.structure(make(1))
    assert not jaxckpt.diff(found, make(1))


def test_a_template_may_name_only_some_values_but_needs_every_parameter(tmp_path):
    path = pickled(tmp_path, {"w": W, "v": -W, "step": 4, "name": "a"})
    assert jaxckpt.restore(path, {"w": W, "v": W, "step": 0})["step"] == 4
    assert_identical(jaxckpt.restore(path, {"w": W, "v": W}), {"w": W, "v": -W})
    with pytest.raises(jaxckpt.MismatchError) as caught:
        jaxckpt.restore(path, {"w": W, "step": 0, "epoch": 0})
    assert caught.value.leaves == ("epoch", "v")


def test_zero_dimensional_arrays_in_objects_come_back(tmp_path):
    path = pickled(tmp_path, Statistics(W, jnp.float32(7)))
    assert_identical(jaxckpt.restore(path), {"count": jnp.float32(7), "mean": W})
    assert_identical(jaxckpt.restore(path, {"mean": 0 * W}), {"mean": W})
    assert list(jaxckpt.legacy.load(path).params) == ["mean"]


def test_without_a_template_one_warning_names_the_rest(tmp_path):
    path = pickled(tmp_path, {"state": train_state(4), "config": {"name": "a"}})
    with pytest.warns(jaxckpt.CheckpointWarning) as caught:
        found = jaxckpt.restore(path)
    assert len(caught) == 1 and "opt_state" not in found["state"]
    assert all(name in str(caught[0].message) for name in ("state/step", "config", "opt_state"))
    metadata = jaxckpt.inspect(path).metadata
    assert (metadata["state/step"], metadata["config"]) == (4, {"name": "a"})
    assert jaxckpt.restore(path, at="state/step") == 4


@pytest.mark.parametrize(("field", "path"), [("step", "step"), ("opt_state", "opt_state")])
def test_diff_sees_what_restore_leaves_out(tmp_path, field, path):
    first = pickled(tmp_path, train_state(1)).rename(tmp_path / "first")
    second = pickled(tmp_path, train_state(1).replace(**{field: getattr(train_state(2), field)}))
    changes = jaxckpt.diff(first, second).changes
    assert changes and all(one.path.startswith(path) for one in changes)
    assert not jaxckpt.diff(first, first)
    jaxckpt.convert(first, tmp_path / "converted")
    assert "Not compared" in repr(same := jaxckpt.diff(first, tmp_path / "converted")) and not same
