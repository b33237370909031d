"""Initialising, updating and saving as unsupervised-videos does."""

from pathlib import Path

import h5py
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxckpt import MismatchError, NotFoundError
from jaxckpt.legacy import cudamat


def content(path):
    with h5py.File(path) as file:
        return {name: file[name][...] for name in file}, dict(file.attrs)


def ones(params):
    return jax.tree.map(np.ones_like, params)


@pytest.mark.parametrize("wrap", [lambda rule: rule, optax.chain], ids=["alone", "in a chain"])
@pytest.mark.sampled(1)
def test_three_updates_give_the_file_of_the_original(weights, pbtxt, expected, wrap):
    params, state = cudamat.load(weights)
    update = jax.jit(wrap(cudamat.optimizer(cudamat.read_model(pbtxt))).update)
    state = (state,) if wrap is optax.chain else state
    for step in (1, 2, 3):
        gradients = {
            layer: {name: expected[f"update{step}_gradient__{layer}:{name}"] for name in arrays}
            for layer, arrays in params.items()
        }
        updates, state = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    cudamat.save(weights, params, state[0] if wrap is optax.chain else state)

    arrays, counts = content(weights)
    wanted, wanted_counts = content(Path(__file__).parent / "data/after3.h5")
    assert (arrays.keys(), counts) == (wanted.keys(), wanted_counts)
    for name, array in arrays.items():
        assert_allclose(array, wanted[name], rtol=0, atol=2e-7, strict=True, err_msg=name)


@pytest.mark.parametrize(("decay", "rate"), [(False, 0.2), (True, 0.2 * 0.5 ** (5 // 2))])
@pytest.mark.sampled(1)
def test_the_learning_rate_decays_only_on_request(weights, pbtxt, decay, rate):
    params, state = cudamat.load(weights)
    rule = cudamat.optimizer(cudamat.read_model(pbtxt), decay=decay)
    updates, _ = rule.update(ones(params), state, params)
    # This bias has no momentum, weight decay or clipping, and has had 5 updates.
    assert_allclose(updates["lstm_2"]["b_output"], np.full((1, 3), -rate), rtol=1e-6)


@pytest.mark.slow
def test_a_new_run_starts_at_rest(weights, pbtxt):
    config = cudamat.read_model(pbtxt)
    params, rule = cudamat.init(config, jax.random.key(0)), cudamat.optimizer(config)
    updates, state = rule.update(ones(params), rule.init(params), params)
    weight = params["lstm_1"]["w_diag"]
    assert_allclose(updates["lstm_1"]["w_diag"], -0.2 * (1 + 0.01 * weight), rtol=1e-6)
    assert set(map(int, jax.tree.leaves(state.count))) == {1}
    with pytest.raises(MismatchError, match=r"update\(grads, state, params\)"):
        rule.update(ones(params), state)


@pytest.mark.slow
def test_parameters_start_constant_gaussian_or_uniform(pbtxt):
    config = cudamat.read_model(pbtxt)
    config.lstm[0].num_hid = config.lstm[0].input_dims = 50
    layer = jax.device_get(cudamat.init(config, jax.random.key(0))["lstm_1"])
    assert_array_equal(layer["b"], np.full((1, 200), 0.1, np.float32), strict=True)
    gaussian, uniform = layer["w_input"], layer["w_dense"]
    assert_allclose([gaussian.mean(), gaussian.std()], [0, 0.5], atol=0.02)
    assert abs(gaussian).max() > 1.5
    assert_allclose([uniform.min(), uniform.max(), uniform.std()], [-0.6, 0.6, 0.346], atol=0.01)
    assert abs(np.corrcoef(gaussian.flat, uniform.flat)[0, 1]) < 0.05


@pytest.mark.slow
def test_a_pretrained_vector_becomes_one_row(pbtxt, tmp_path):
    config, key = cudamat.read_model(pbtxt), jax.random.key(0)
    bias = config.lstm[0].b
    bias.init_type, bias.file_name = bias.PRETRAINED, str(tmp_path / "first.h5")
    with pytest.raises(NotFoundError, match=r"lstm_1:b .*first\.h5"):
        cudamat.init(config, key)
    with h5py.File(bias.file_name, "w") as file:
        file["group/bias"], file["short"] = np.arange(16.0), np.arange(3.0)
    for bias.dataset_name, message in [("absent", "no such dataset"), ("short", r"\(1, 3\)")]:
        with pytest.raises(MismatchError, match=message):
            cudamat.init(config, key)
    bias.dataset_name = "group/bias"
    value = cudamat.init(config, key)["lstm_1"]["b"]
    assert_array_equal(value, np.arange(16, dtype=np.float32)[None], strict=True)


def test_saving_what_was_loaded_changes_no_value(weights):
    before = content(weights)
    cudamat.save(weights, *cudamat.load(weights))
    np.testing.assert_equal(content(weights), before)


def test_without_a_state_the_momentum_and_the_counts_are_zero(weights):
    cudamat.save(weights, cudamat.load(weights)[0])
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(cudamat.load(weights)[1]))


def test_a_refused_save_keeps_the_old_file(weights):
    before, (params, state) = weights.read_bytes(), cudamat.load(weights)
    del state.momentum["lstm_2"]["b"]
    with pytest.raises(MismatchError, match="lstm_2:b"):
        cudamat.save(weights, params, state)
    assert weights.read_bytes() == before
    assert sorted(path.name for path in weights.parent.iterdir()) == ["model.h5", "model.pbtxt"]


def test_training_cannot_go_on_without_the_momentum(weights):
    with h5py.File(weights, "r+") as file:
        del file["lstm_1:b_grad"]
    with pytest.raises(MismatchError, match="NAME_grad"):
        cudamat.load(weights)
