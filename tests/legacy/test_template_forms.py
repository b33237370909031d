"""A pickled state fits a template of its own classes, however those keep their children."""

import collections
import pickle

import dill
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxckpt

PARAMS = {"w": np.ones((4, 4), "f4"), "b": np.ones(4, "f4")}
ADAM = optax.adam(0.1)
OPTIMISERS = {
    "adam": ADAM,
    "masked": optax.masked(ADAM, {"w": True, "b": False}),
    "multi_transform": optax.multi_transform(
        {"on": ADAM, "off": optax.set_to_zero()}, {"w": "on", "b": "off"}
    ),
    "muon": optax.contrib.muon(0.1),
    "masked chain of one": optax.masked(optax.chain(optax.scale_by_adam()), {"w": True, "b": True}),
    "multi steps": optax.MultiSteps(ADAM, 2),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
}
DUMPS = {
    "protocol 0": lambda tree: pickle.dumps(tree, 0),
    "protocol 4": pickle.dumps,
    "dill": dill.dumps,
}


@jax.tree_util.register_pytree_node_class
class Table:
    """Its children stand in a dict, in the order in which they were put there."""

    def __init__(self, **entries):
        self.entries = entries

    def tree_flatten(self):
        return tuple(self.entries.values()), tuple(self.entries)

    @classmethod
    def tree_unflatten(cls, names, children):
        return cls(**dict(zip(names, children, strict=True)))


def numbered(tree, start):
    """Return a tree in which every array has values of its own."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        np.full(x.shape, n, x.dtype) if hasattr(x, "shape") else x
        for n, x in enumerate(leaves, start)
    )


def assert_fits(path, saved, like):
    found = jaxckpt.restore(path, like)
    assert jax.tree.structure(found) == jax.tree.structure(saved)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(saved), strict=True):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("dumps", DUMPS)
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimisers_state_fits(written, name, dumps):
    state = {"params": PARAMS, "opt": jax.eval_shape(OPTIMISERS[name].init, PARAMS)}
    saved = numbered(state, 1)
    assert_fits(written(DUMPS[dumps](saved)), saved, numbered(state, 50))


@pytest.mark.parametrize("dumps", ["protocol 4", "dill"])
def test_equinoxs_state_fits(written, dumps):
    def make():
        return [eqx.nn.BatchNorm(3, "batch", mode="ema") for _ in range(2)]

    state = eqx.filter_eval_shape(eqx.nn.make_with_state(make))
    saved = numbered(state, 1)
    assert_fits(written(DUMPS[dumps](saved)), saved, numbered(state, 50))


def test_a_train_state_with_its_functions_fits_through_dill(written):
    slots = jax.eval_shape(ADAM.init, PARAMS)
    state = TrainState(step=7, apply_fn=lambda x: x, params=PARAMS, tx=ADAM, opt_state=slots)
    saved = numbered(state, 1)
    assert_fits(written(dill.dumps(saved)), saved, numbered(state, 50).replace(step=0))


def test_children_are_found_by_their_place_and_not_their_order(written):
    zero = np.zeros(2, "f4")
    path = written([Table(a=zero + 1, b=zero + 2), Table(c=zero + 3)])
    first, second = jaxckpt.restore(path, [Table(b=zero, a=zero), Table(c=zero)])
    assert [first.entries["a"][0], first.entries["b"][0], second.entries["c"][0]] == [1, 2, 3]
    with pytest.raises(jaxckpt.MismatchError) as caught:
        jaxckpt.restore(path, [Table(a=zero), Table(c=zero)])
    assert caught.value.leaves == ("0/entries/b",)


def test_dill_tells_a_namedtuples_fields_where_their_order_has_changed(written):
    before, after = (collections.namedtuple("Pair", names) for names in ("x y", "y x"))
    zero = np.zeros(2, "f4")
    found = jaxckpt.restore(written(dill.dumps(before(zero + 1, zero + 2))), after(zero, zero))
    assert (found.x[0], found.y[0]) == (1, 2)


def test_a_leaf_that_may_be_missing_still_gets_its_saved_value(written):
    like = {"w": 0 * PARAMS["w"], "step": 0, "new": 1}
    found = jaxckpt.restore(written({"w": PARAMS["w"], "step": 7}), like, allow_missing="**")
    assert (found["step"], found["new"]) == (7, 1)


def test_a_partial_fits(written):
    saved = {"f": jax.tree_util.Partial(np.clip, PARAMS["b"], a_max=2 * PARAMS["b"])}
    assert_fits(written(saved), saved, numbered(saved, 50))


def test_an_array_that_only_a_function_holds_is_named(written):
    scale = jnp.arange(3.0)
    path = written(dill.dumps({"w": PARAMS["w"], "f": lambda x: x * scale}))
    (held,) = [one for one in jaxckpt.legacy.load(path).report if one.shape == (3,)]
    assert held.role == "left out"
