"""The rules for the user's own classes, and what a `Model` offers."""

import collections
import dataclasses
import pickle

import jax
import numpy as np
import pytest

from jaxckpt import UnsupportedError, legacy
from tests.legacy.corpus import DATA, fingerprints, paths

TUTORIAL = DATA / "cases/theano-tutorial-gpu"


class Own:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Stack(list):
    pass


def weights(*values):
    return [np.full(2, value, np.float32) for value in values]


def shared(value, name=None):
    """Return what has the attributes of a Theano shared variable."""
    return Own(container=Own(storage=[value]), type=None, name=name, owner=None, index=None)


def expression(*inputs):
    return Own(owner=Own(inputs=list(inputs)), type=None, index=0)


def test_pytree_of_arrays_comes_back_as_it_is(written):
    a, b, c = weights(1, 2, 3)
    tree = {"layers": [{"w": a}, {"w": b}], "opt_state": {"a/b": c}, "step": np.asarray(3)}
    params = legacy.load(written(tree)).params
    assert jax.tree.structure(params) == jax.tree.structure(tree)
    assert jax.tree.all(jax.tree.map(np.array_equal, params, tree))


def test_one_bare_array_is_the_parameters(written):
    assert legacy.load(written(np.arange(3))).params.tolist() == [0, 1, 2]


def test_params_list_of_a_class_decides(written):
    w, b, cache = weights(1, 2, 3)
    model = legacy.load(
        written(Own(params=[w, b], layer=Own(w=w, b=b, params=[cache]), cache=cache))
    )
    assert (paths(model), paths(model, "state")) == (["layer/b", "layer/w"], ["cache"])


def test_without_a_list_slots_counters_and_random_state_are_state(written):
    w, velocity, mean = weights(1, 2, 3)
    own = Own(w=w, velocity=[velocity], running_mean=mean, epoch=np.asarray(4))
    own.rng, own.labels = np.random.RandomState(0), np.array(["cat", "dog"])
    model = legacy.load(written(own))
    assert model.trainable == {"running_mean": False, "w": True}
    assert sorted(model.state) == ["epoch", "labels", "rng", "velocity"]


def test_tied_array_appears_once_and_equal_arrays_twice(written):
    w, equal = weights(1, 1)
    assert paths(legacy.load(written(Own(a=w, b=Own(again=w), c=equal)))) == ["a", "c"]


@pytest.mark.parametrize("protocol", range(6))
def test_variables_are_found_wherever_they_sit(written, protocol):
    values = weights(*range(9))
    v = [shared(value) for value in values]
    own = Own(key={v[0]: 1}, value={"x": v[1]}, set={v[2]}, tuple=(0, v[3]), stack=Stack([v[4]]))
    own.queue, own.output = collections.deque([v[5]]), expression(expression(v[6]), v[1])
    own.objects, own.me = np.array([None, v[7]], object), Own(parent=own, w=v[8])
    model = legacy.load(written(pickle.dumps(own, protocol)))
    assert fingerprints(model.params) == fingerprints(values)


def test_variables_of_a_graph_are_in_the_order_of_its_data_flow(written):
    first, second, third = map(shared, weights(1, 2, 3))
    output = expression(expression(expression(first), second), third)
    assert [w[0] for w in legacy.load(written(output)).params] == [1, 2, 3]


@pytest.mark.parametrize("container", [dict, collections.OrderedDict, list])
@pytest.mark.parametrize("name", ["updates", "steps"])
def test_what_only_stored_updates_use_is_state(written, container, name):
    w, b, slot = (shared(value, key) for value, key in zip(weights(1, 2, 3), "Wbm", strict=True))
    updates = container((one, expression(one, slot)) for one in (w, b, slot))
    model = legacy.load(written(Own(b=b, output=expression(w, b), **{name: updates})))
    assert sorted(model.params) == ["W", "b"]
    assert fingerprints(model.state) == fingerprints(weights(3))


def test_variable_that_holds_a_scalar_is_state(written):
    own = Own(w=shared(*weights(1)), lr=shared(np.float32(0.5)), epoch=shared(7))
    state = legacy.load(written(own)).state
    assert fingerprints(state) == fingerprints([np.float32(0.5), 7])


def test_array_of_python_objects_is_reported_as_left_out(written):
    model = legacy.load(written({"w": np.ones(2), "words": np.array(["cat", "dog"], object)}))
    assert (paths(model), paths(model, "left out")) == (["w"], ["words"])


@pytest.mark.parametrize("protocol", range(6))
def test_key_of_bytes_is_text_under_every_protocol(written, protocol):
    assert paths(legacy.load(written(pickle.dumps({b"W": np.ones(2)}, protocol)))) == ["W"]


def test_repeated_names_and_colliding_keys_lose_nothing(written):
    values = weights(*range(6))
    v = [shared(value, "W") for value in values]
    tree = {"out": expression(v[0], v[1]), "W": {1: v[2], "1": v[3], (1,): v[4]}, "W_1": v[5]}
    model = legacy.load(written(tree))
    assert fingerprints(model.params) == fingerprints(values)
    assert len(model.names) == 6


def test_leaves_have_native_byte_order_and_enter_jit(written):
    params = legacy.load(written({"w": np.arange(3, dtype=">f4"), 2: np.ones(1, bool)})).params
    assert params["w"].dtype.isnative
    assert jax.jit(lambda tree: tree["w"].sum())(params) == 3


def test_deep_chain_needs_no_recursion_and_gets_a_short_path(written):
    array = pickle.dumps(np.ones(2), 2)[2:-1]
    model = legacy.load(written(b"\x80\x02" + b"]" * 20_000 + array + b"a" * 20_000 + b"."))
    assert len(jax.tree.leaves(model.params)) == 1
    assert paths(model)[0].count("/") < 40


def test_file_without_arrays_says_so(written):
    with pytest.raises(UnsupportedError, match="holds no arrays"):
        legacy.load(written({"learning_rate": 0.1}))


def test_names_from_a_file_stay_text(written):
    model = legacy.load(written({"\x1b[31m<script>": shared(*weights(1), "\x1b]0;<img>\ud800")}))
    assert "\x1b" not in repr(model) + model._repr_html_()
    assert "<script>" in repr(model)
    assert "<script>" not in model._repr_html_()
    assert "<img>" not in model._repr_html_()


def test_model_is_frozen_and_hashes_by_identity():
    first, second = legacy.load(TUTORIAL / "model.pkl"), legacy.load(TUTORIAL / "model.pkl")
    assert len({first, second}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.params = {}


def test_objects_gives_attributes_classes_and_values():
    net = legacy.objects(TUTORIAL / "model.pkl")
    assert net.full_name == "__main__.Net"
    assert net["hidden"]["parent"] is net
    with np.load(TUTORIAL / "expected.npz") as expected:
        np.testing.assert_array_equal(np.asarray(net["params"][0]), expected["hidden.W"])


def test_own_adapter_chooses_the_parameters_and_the_rest_is_state():
    def adapter(net):
        return {"encoder": [net["hidden"]["W"], np.asarray(net["top"]["W"]).T]}

    whole, model = (legacy.load(TUTORIAL / "model.pkl", adapter=one) for one in (None, adapter))
    assert model.names["encoder/0"] == "W"
    np.testing.assert_array_equal(model.params["encoder"][0], whole.params["hidden"]["W"])
    np.testing.assert_array_equal(model.params["encoder"][1], whole.params["top"]["W"].T)
    assert not fingerprints(whole.params, whole.state) - fingerprints(model.params, model.state)


def test_adapter_may_compute_with_jax():
    def adapter(net):
        return [jax.numpy.negative(np.asarray(net["top"]["W"])), np.float32(2)]

    model = legacy.load(TUTORIAL / "model.pkl", adapter=adapter)
    assert fingerprints(model.params) == fingerprints(-model.state["top"]["W"], np.float32(2))


def test_adapter_that_returns_something_else_is_told_where():
    with pytest.raises(UnsupportedError, match="at output"):
        legacy.load(TUTORIAL / "model.pkl", adapter=lambda net: {"output": net["output"]})
