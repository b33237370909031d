"""Theano's loops, switches and draws, against what Theano gave."""

import json

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, UnsupportedError, legacy
from tests.legacy.forward.comparing import arrays_in, assert_close, assert_outputs, exported

# The axis of each input that counts its examples, or for a single sequence its steps.
BATCH_AXES = {
    "compiled-last-state": 1,
    "compiled-lstm": 1,
    "compiled-predict": 0,
    "compiled-train": [0, None, None],
    "dropout-switch": 1,
    "gradient-graph": 0,
    "gru-backwards": 1,
    "lasagne-lstm-graph": 0,
    "lstm-masked-loss": [1, 1, 0],
    "map-reduce-nsteps": [0, None],
    "multi-tap": [None, None],
    "nested": 0,
    "rnn": 0,
    "rnnlm-truncated": 0,
}


@pytest.fixture
def graph(trained):
    def open_graph(name):
        folder = trained / "scan" / name
        case, model = (
            json.loads((folder / "case.json").read_text()),
            legacy.load(folder / "model.pkl"),
        )
        outputs = case["outputs"] if case["inputs"] else case["outputs"][0]
        return model, model.function(outputs, case["inputs"]), *arrays_in(folder / "expected.npz")

    return open_graph


@pytest.mark.parametrize("name", BATCH_AXES)
@pytest.mark.system
def test_a_loop_gives_the_output_of_theano_for_a_batch_of_any_size(graph, name):
    model, fn, inputs, outputs = graph(name)
    assert_outputs(exported(fn, model.params, inputs, BATCH_AXES[name]), outputs)
    assert not model.outputs[0].missing


@pytest.mark.system
def test_a_loop_maps_over_inputs_and_has_the_gradient_that_theano_derived(graph):
    model, fn, (x,), (cost, gradient) = graph("gradient-graph")
    assert_close(jax.vmap(fn, (None, 0))(model.params, np.stack([x, x]))[0], [cost, cost])
    assert_close(jax.grad(lambda params: fn(params, x)[0])(model.params)["U"], gradient)


@pytest.mark.system
def test_until_gives_all_its_steps_and_under_jit_and_vmap_its_last(graph):
    model, fn, inputs, outputs = graph("until")
    assert_outputs(fn(model.params, *inputs), outputs)
    final = model.function("final", ["x", "limit"])
    limits = np.float32([inputs[1], 0])
    both = jax.jit(jax.vmap(final, (None, None, 0)))(model.params, inputs[0], limits)
    assert_close(both, outputs[1][[-1, 0]])
    assert np.abs(jax.jit(jax.grad(lambda p: final(p, *inputs).sum()))(model.params)["W"]).max() > 0
    with pytest.raises(UnsupportedError, match="take only its last row"):
        jax.jit(fn)(model.params, *inputs)


@pytest.mark.parametrize("name", ["dropout-ifelse", "dropout-switch-no-scan"])
@pytest.mark.system
def test_an_input_switches_dropout_off_and_on(graph, name):
    model, fn, (x, off), outputs = graph(name)
    assert_outputs(jax.jit(lambda params, x: fn(params, x, 0))(model.params, x), outputs)
    key = jax.random.key(0)
    assert_outputs(jax.jit(fn)(model.params, x, off, key=key), outputs)
    assert np.abs(jax.jit(fn)(model.params, x, 1, key=key)[0] - outputs[0]).max() > 0.01
    with pytest.raises(MismatchError, match="pass key="):
        fn(model.params, x, 1)


@pytest.mark.parametrize("renamed", [b"use_noise", b"unnamed_1"])
@pytest.mark.parametrize("stored", [0, 1])
@pytest.mark.sampled(1)
def test_a_flag_is_state_and_means_inference_whatever_it_was_left_at(
    trained, tmp_path, stored, renamed
):
    source, (inputs, outputs) = (
        trained / "faults/use_noise.pkl",
        arrays_in(trained / "faults/use_noise.npz"),
    )
    path = tmp_path / "model.pkl"
    path.write_bytes(source.read_bytes().replace(b"use_noise", renamed))
    model = legacy.load(path)
    model.state[renamed.decode()][...] = stored
    assert list(model.params) == ["W"]
    fn = model.function("out")
    assert_outputs(jax.jit(fn)(model.params, *inputs), outputs)
    assert np.abs(jax.grad(lambda params: fn(params, *inputs).sum())(model.params)["W"]).max() > 0


@pytest.mark.system
def test_a_gibbs_chain_draws_with_the_mean_and_variance_of_the_exact_chain(graph):
    model, fn, (start,), _ = graph("gibbs")
    weights, hidden, visible = (np.float64(model.params[name]) for name in ("W", "hbias", "vbias"))

    def states(count):
        return np.array(list(np.ndindex((2,) * count)), float)

    def chances(logits, outcomes):
        p = 1 / (1 + np.exp(-logits))[:, None]
        return np.prod(np.where(outcomes, p, 1 - p), axis=-1)

    hiddens, visibles = states(len(hidden)), states(len(visible))
    down, up = (
        chances(hiddens @ weights.T + visible, visibles),
        chances(visibles @ weights + hidden, hiddens),
    )
    chance, expected = chances(start @ weights + hidden, hiddens), []
    for _ in range(5):
        expected.append(chance @ down @ visibles)
        chance = chance @ down @ up
    keys = jax.random.split(jax.random.key(0), 20_000)
    _, samples = jax.jit(jax.vmap(lambda key: fn(model.params, start, key=key)))(keys)
    np.testing.assert_allclose(samples.mean(0), expected, atol=0.015)
    np.testing.assert_allclose(
        samples.var(0), np.multiply(expected, np.subtract(1, expected)), atol=0.01
    )
    # Each step draws anew.
    assert np.mean(samples[:, 3] == samples[:, 4]) < 0.8


def test_an_unknown_op_inside_a_loop_is_named(trained, tmp_path):
    path = tmp_path / "model.pkl"
    path.write_bytes(
        (trained / "scan/rnn/model.pkl").read_bytes().replace(b"\nTanh\n", b"\nSquash\n")
    )
    model = legacy.load(path)
    assert model.outputs[0].missing == ("Squash",)
    with pytest.raises(UnsupportedError, match=r'register_op\("Squash"'):
        model.function("p_y")(model.params, np.ones((2, 4), np.float32))
    legacy.register_op("Squash", "theano.Tanh")
    assert model.outputs[0].missing == ()


def test_inputs_that_theano_refused_are_refused(trained):
    model = legacy.load(trained / "faults/theano_bad_inputs.pkl")
    for index in (np.int32([0, 5]), jax.numpy.array([-6])):
        with pytest.raises(MismatchError, match="is outside axis 0, which has 5"):
            model.function("emb")(model.params, index)
    with pytest.raises(MismatchError, match="does not let axis 0 broadcast"):
        jax.jit(model.function("add"))(model.params, np.ones((1, 3), np.float32))


def test_one_row_fills_a_slice_as_it_does_in_theano(trained):
    model = legacy.load(trained / "faults/theano_bad_inputs.pkl")
    assert model.function("fixed")(model.params, np.ones((1, 3), np.float32)).shape == (10, 5)


def test_batch_norm_as_one_op_runs(trained):
    model, (inputs, outputs) = (
        legacy.load(trained / "faults/bn_composite.pkl"),
        arrays_in(trained / "faults/bn_composite.npz"),
    )
    assert_outputs(model.function("out")(model.params, *inputs), outputs)
