"""`Model.function` on Theano's graphs. The model's formula is in its `model_def.py`."""

import inspect
import sys

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, UnsupportedError, legacy
from tests.legacy.forward.comparing import assert_close


@pytest.fixture
def net(case):
    model, expected = case("theano-function-gpu")
    return model, expected["x"], expected["y"]


def hidden(params, x):
    return np.tanh(x @ params["hidden"]["W"] + params["hidden"]["b"])


def head(params, reconstruction):
    weights, bias = params["gate"]
    total = (reconstruction + params["decoder"]["b_prime"]) @ weights + bias
    gated = params["extras"]["gain"] / (1 + np.exp(-total))
    scores = np.exp(gated @ params["top"]["W"] + params["top"]["b"])
    return scores / scores.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "path", ["output", "top/p_y_given_x", "top.p_y_given_x", ("top", "p_y_given_x"), "predict"]
)
@pytest.mark.sampled(1)
def test_an_output_is_a_variable_or_a_compiled_function(net, path):
    model, x, y = net
    assert_close(model.function(path)(model.params, x), y)


def test_a_list_of_outputs_gives_a_list(net):
    model, x, y = net
    labels, code = model.function(["top/y_pred", "hidden/output"], "x")(model.params, x)
    assert labels.tolist() == y.argmax(1).tolist()
    assert_close(code, hidden(model.params, x))


def test_an_inner_variable_can_be_the_input(net):
    model, x, _ = net
    code = x[:, :8]
    expected = head(model.params, code @ model.params["hidden"]["W"].T)
    assert_close(model.function("output", "hidden/output")(model.params, code), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_replacing_a_weight_does_not_reach_into_its_replaced_transpose(net, order):
    model, x, _ = net
    weights, other = np.random.default_rng(0).normal(size=(2, 10, 8)).astype(np.float32)
    fn = model.function("output", ["x", "hidden/W", "W_prime"][::order])
    code = np.tanh(x @ weights + model.params["hidden"]["b"])
    assert_close(
        fn(model.params, *[x, weights, other.T][::order]), head(model.params, code @ other.T)
    )


def test_a_tied_weight_changes_in_both_places(net):
    model, x, _ = net
    params = jax.tree.map(lambda leaf: 2 * leaf, model.params)
    expected = head(params, hidden(params, x) @ params["hidden"]["W"].T)
    assert_close(model.function("output")(params, x), expected)


@pytest.mark.slow
def test_depth_takes_no_stack(case):
    model, expected = case("theano-deep-gpu")
    fn = model.function("output")
    fn(model.params, expected["x"])  # Compiling each op takes a stack of its own.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 120)  # The graph is 130 steps of 3 ops deep.
    try:
        y = model.function("output")(model.params, expected["x"])
    finally:
        sys.setrecursionlimit(limit)
    assert_close(y, expected["y"])


@pytest.mark.slow
def test_a_random_op_needs_a_key_or_its_numbers_passed_in(net):
    model, x, _ = net
    with pytest.raises(MismatchError, match="draws random numbers, so pass key="):
        model.function("noisy")(model.params, x)
    noisy = model.function("noisy")(model.params, x, key=jax.random.key(0))
    assert np.all((noisy == x) | (noisy == 0)) and 0 < np.count_nonzero(noisy) < x.size
    mask = np.float32(x > 0)
    fn = model.function("noisy", ["noisy/owner/inputs/0", "x"])
    assert_close(fn(model.params, mask, x), mask * x)


@pytest.mark.parametrize("rule", [lambda op, x: jax.numpy.tanh(x), "theano.Tanh"])
def test_an_unknown_op_is_named_and_can_be_added(case, rule):
    model, expected = case("theano-tutorial-gpu", replacing=(b"\nTanh\n", b"\nSquash\n"))
    with pytest.raises(UnsupportedError, match=r'register_op\("Squash"'):
        model.function("output")(model.params, expected["x"])
    legacy.register_op("Squash", rule)
    assert_close(model.function("output")(model.params, expected["x"]), expected["y"])


def test_apply_lists_the_graphs_to_choose_from(net):
    model, x, _ = net
    with pytest.raises(UnsupportedError, match=r"model.function\(PATH\), from .*'output'"):
        model.apply(model.params, x)


@pytest.mark.parametrize(
    ("outputs", "inputs", "message"),
    [
        ("outptu", None, "nothing at 'outptu'.*'output'"),
        ("output", "hidden/W", r"also depend on x \(2-d float32\)"),
        ("output", ["x", "x"], "only once"),
        ("output", "hidden", "must be a Theano variable"),
        ("decoder", None, "Cannot make a function"),
        ("hidden", None, "holds graphs at 'hidden/output'"),
    ],
)
@pytest.mark.sampled(2)
def test_a_wrong_path_is_explained(net, outputs, inputs, message):
    with pytest.raises(MismatchError, match=message):
        net[0].function(outputs, inputs)


def test_wrong_arguments_are_explained(net):
    model, x, _ = net
    fn = model.function("output")
    for arguments, message in [
        ((model.params,), r"pass x \(2-d float32\). Got 0"),
        ((model.params, x[0]), r"cannot take float32 of shape \(10,\)"),
        ((model.params, x.T), r"It takes x: float32\[\?,10\], and got the shape \(10, 8\)"),
        ((model.params, "x.npy"), "array of numbers"),
        ((x, x), "a tree like model.params"),
    ]:
        with pytest.raises(MismatchError, match=message):
            fn(*arguments)
