"""Parts of a model as functions, classes of the user's own, and what has no JAX version."""

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, UnsupportedError, legacy
from tests.legacy.forward.comparing import assert_close


def test_lasagne_runs_from_any_layer_to_any_other(case):
    model, expected = case("lasagne-dense-gpu")
    first = "input_layer/input_layer/input_layer"
    assert_close(model.function(first)(model.params, expected["x"]), expected["act__L1"])
    fn = model.function("input_layer", first)
    assert_close(fn(model.params, expected["act__L1"]), expected["act__L3"])


def test_a_pylearn2_layer_runs_alone(case):
    model, expected = case("pylearn2-conv-cudnn")
    fn = model.function("layers/1")
    assert_close(fn(model.params, expected["act__c0"]), expected["act__c1"])


def test_an_autoencoder_can_stop_at_its_code(case):
    model, expected = case("pylearn2-dae-gpu")
    code = model.function("")(model.params, expected["x"], encode=True)
    assert_close(code, expected["act__encode"])


def test_links_of_a_snapshot_compose(case):
    model, expected = case("chainer-snapshot", "snapshot_iter_15")
    first, last, norm = (model.function(f"predictor/{index}") for index in range(3))
    hidden = jax.nn.relu(norm(model.params, first(model.params, expected["x"])))
    assert_close(last(model.params, hidden), expected["y"])


def test_a_convolution_in_a_weights_file_needs_its_settings(case):
    model, expected = case("chainer-chain", "model.npz")
    with pytest.raises(MismatchError, match="stride= and pad="):
        model.function("conv")(model.params, expected["x"])


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("chainer-chain", "model.pkl", r"ConvNet.*user's own Python.*model.function\(PATH\)"),
        ("chainer-chain", "model.h5", r"no architecture.*model.function\(LINK\)"),
        ("lasagne-dense-gpu", "params.npz", "no architecture"),
    ],
)
def test_apply_says_when_the_file_has_no_forward_pass(case, name, file, message):
    model, expected = case(name, file)
    with pytest.raises(UnsupportedError, match=message):
        model.apply(model.params, expected["x"])


def test_a_link_that_was_never_called_is_refused(case):
    model, expected = case("chainer-chain")
    with pytest.raises(UnsupportedError, match="before its first call"):
        model.function("unused")(model.params, expected["y"])


@pytest.mark.slow
def test_an_unknown_layer_is_named_and_can_be_added(case):
    model, expected = case("lasagne-dense-gpu", replacing=(b"\nDenseLayer\n", b"\nAffine\n"))
    assert_close(model.params["out"]["W"], case("lasagne-dense-gpu")[0].params["out"]["W"])
    with pytest.raises(UnsupportedError, match=r'register_layer\("Affine"') as caught:
        model.apply(model.params, expected["x"])
    assert "computes the same" not in str(caught.value)

    @legacy.register_layer("Affine")
    def affine(layer, x):
        return layer.nonlinearity(x @ layer.W + layer.b)

    assert_close(model.apply(model.params, expected["x"]), expected["y"])
    gradients = jax.grad(lambda params: model.apply(params, expected["x"])[0, 0])(model.params)
    assert {bool(np.any(leaf)) for leaf in jax.tree.leaves(gradients)} == {True}


@pytest.mark.slow
def test_a_subclass_is_not_taken_for_its_base_until_the_user_says_so(case):
    model, expected = case("pylearn2-conv-cudnn", replacing=(b"\nMLP\n", b"\nSparseMLP\n"))
    with pytest.raises(UnsupportedError, match=r"the same as 'pylearn2\.MLP'"):
        model.apply(model.params, expected["x"])
    legacy.register_layer("SparseMLP", "pylearn2.MLP")
    assert_close(model.apply(model.params, expected["x"]), expected["y"])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("lasagne-dense-gpu", b"\nrectify\n", b"\nmish\n", r'register_layer\("mish"'),
        ("chainer-sequential-cupy", b"relu", b"gelu", r'register_layer\("gelu"'),
        ("pylearn2-conv-cudnn", b"'max'", b"'stochastic'", "pool_type='stochastic'"),
        ("pylearn2-conv-cudnn", b"'valid'", b"'wrap'", "border_mode='wrap'"),
        ("lasagne-dense-gpu", b"nonlinearity", b"nonlinearitz", "has no `nonlinearity`"),
    ],
)
@pytest.mark.sampled(2)
def test_an_unknown_function_or_option_is_never_skipped(case, name, old, new, message):
    model, expected = case(name, replacing=(old, new))
    with pytest.raises(UnsupportedError, match=message):
        model.apply(model.params, expected["x"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pylearn2-conv-cudnn", lambda x: [x.swapaxes(1, 3)], r"\(batch, 12, 12, 2\)"),
        ("lasagne-conv-gpu", lambda x: [x[0]], r"cannot take the shape \(1, 12, 12\)"),
        ("lasagne-dense-gpu", lambda x: [x[:, :5]], r"DenseLayer cannot take inputs of \(6, 5\)"),
        ("lasagne-dense-gpu", lambda x: [x, x], "an array for each of InputLayer"),
    ],
)
def test_an_input_of_the_wrong_shape_is_explained(case, name, change, message):
    model, expected = case(name)
    with pytest.raises(MismatchError, match=message):
        model.apply(model.params, *change(expected["x"]))


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        (int, abs, "as text"),
        ("Mine", "MLP", r"such as 'pylearn2\.MLP'"),
        ("Mine", [], "no function"),
    ],
)
def test_a_wrong_registration_is_refused(name, rule, message):
    with pytest.raises(UnsupportedError, match=message):
        legacy.register_layer(name, rule)
