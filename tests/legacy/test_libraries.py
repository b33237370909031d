"""Files that the real libraries wrote, against the values that those libraries held."""

import io

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, UnsupportedError, legacy, pickles
from tests.legacy.corpus import (
    DATA,
    description,
    expected_parameters,
    fingerprints,
    model_files,
    paths,
)

CASES = DATA / "cases"
OTHER_LIBRARIES = {
    "aesara/model.pkl": "aesara",
    "aesara/model.zip": "aesara",
    "aesara/dill.pkl.xz": "aesara",
    "aesara/cloud.pkl.xz": "aesara",
    "aesara/function.pkl.xz": "aesara",
    "blocks/main_loop.tar.xz": "blocks",
    "blocks/brick.tar.xz": "blocks",
    "blocks/parameters.tar": "blocks",
    "blocks0.2/brick.zip": "blocks",
    "nolearn/model.pkl.xz": "lasagne",
    "nolearn/params.pkl": "numpy",
    "lasagne-cudnn/model.pkl": "lasagne",
    **{f"chainer{v}/with_optimizer.pkl": "chainer" for v in ("1.4", "1.24", "2.1", "3.5", "5.4")},
}


def expected(folder):
    with np.load(folder / "expected.npz") as file:
        return dict(file)


def frozen(model):
    flags = jax.tree.leaves_with_path(model.trainable)
    return sorted(str(path[-1].key) for path, trainable in flags if not trainable)


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda case: case.name)
@pytest.mark.sampled(6)
def test_each_file_of_a_case_gives_exactly_its_parameters(case):
    for file in model_files(case):
        assert fingerprints(legacy.load(file).params) == fingerprints(expected_parameters(case))


@pytest.mark.parametrize(("name", "library"), OTHER_LIBRARIES.items())
@pytest.mark.sampled(6)
def test_file_of_another_library_gives_exactly_its_parameters(name, library):
    model = legacy.load(DATA / name)
    wanted = [value for key, value in expected((DATA / name).parent).items() if key[0] == "p"]
    assert model.library == library
    assert fingerprints(model.params) == fingerprints(wanted)


@pytest.mark.parametrize("name", ["theano-function", "theano-function-gpu", "theano-tutorial-gpu"])
def test_users_theano_class_keeps_its_own_structure(name):
    model, values = legacy.load(CASES / name / "model.pkl"), expected(CASES / name)
    assert sorted(paths(model)) == sorted(
        name.replace(".", "/") for name in description(CASES / name)["param_names"]
    )
    np.testing.assert_array_equal(model.params["gate"][1], values["gate.1"])
    np.testing.assert_array_equal(
        model.state["velocity"]["top"]["W"], values["state__velocity.top.W"]
    )
    assert model.state["step"] == values["state__step"]
    assert (model.names["gate/0"], model.names["gate/1"]) == ("U", None)


def test_pylearn2_parameters_are_named_by_layer(repository):
    model = legacy.load(repository / "examples/data/pylearn2_mlp_gpu.pkl")
    assert list(model.params) == ["h0", "h1", "h2", "y"]
    assert all(sorted(layer) == ["W", "b"] for layer in model.params.values())
    assert (model.names["h0/W"], model.names["y/b"]) == ("h0_W", "softmax_b")


def test_pylearn2_monitor_becomes_history_and_gpu_random_state_is_state():
    case = CASES / "pylearn2-dae-gpu"
    model, monitor = legacy.load(case / "model.pkl"), description(case)["monitor"]
    assert {name: curve["value"][-1] for name, curve in model.history.items()} == monitor[
        "last_values"
    ]
    assert model.history["train_objective"]["epoch"] == [0, 1, 2, 3]
    random = [one for one in model.report if one.reason == "random state"]
    assert {one.role for one in random} == {"state"}
    assert "float32" in {one.dtype for one in random}


def test_lasagne_running_statistics_are_parameters_but_not_trainable():
    model = legacy.load(CASES / "lasagne-bn-gpu/model.pkl")
    assert list(model.params) == ["conv1", "conv1_bn", "fc", "fc_bn", "out"]
    assert frozen(model) == ["inv_std", "inv_std", "mean", "mean"]


def test_variable_beside_lasagnes_layers_is_state(written):
    network = pickles.read(io.BytesIO((CASES / "lasagne-dense-gpu/model.pkl").read_bytes()))
    other = pickles.read(io.BytesIO((CASES / "theano-tutorial-gpu/model.pkl").read_bytes()))
    network.root = {"network": network.root, "batch": other.root["top"]["W"]}
    pickles.write(network, file := io.BytesIO())
    model = legacy.load(written(file.getvalue()))
    wanted = expected_parameters(CASES / "lasagne-dense-gpu")
    assert fingerprints(model.params) == fingerprints(wanted)
    assert "batch" in model.state


def test_lasagne_value_dump_keeps_its_order_past_ten():
    case = CASES / "lasagne-bn-gpu"
    for found, wanted in zip(
        legacy.load(case / "params.npz").params, expected_parameters(case), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def test_nolearn_gives_its_history_and_keeps_momentum_out_of_the_parameters():
    model = legacy.load(DATA / "nolearn/model.pkl.xz", expect="nolearn")
    assert paths(model) == ["hidden/W", "hidden/b", "output/W", "output/b"]
    assert model.history["train_loss"] == {
        "value": expected(DATA / "nolearn")["train_loss"].tolist(),
        "epoch": [1, 2, 3],
    }


@pytest.mark.slow
def test_blocks_gives_its_log_and_the_same_paths_from_every_archive():
    names = ("main_loop.tar.xz", "brick.tar.xz", "parameters.tar")
    loop, *others = (legacy.load(DATA / "blocks" / name) for name in names)
    assert loop.history == {
        "cost": {"value": expected(DATA / "blocks")["cost"].tolist(), "step": [1, 2, 3]}
    }
    assert "mlp/linear_0/W" in paths(loop)
    assert frozen(loop) == ["population_mean"] * 2 + ["population_stdev"] * 2
    assert all(other.trainable == loop.trainable for other in others)


def test_chainer_gives_one_tree_from_pickle_npz_and_hdf5():
    models = [legacy.load(file) for file in model_files(CASES / "chainer-chain")]
    assert len(models) == 3
    for model in models:
        assert model.trainable == models[0].trainable
        assert frozen(model) == ["avg_mean", "avg_var"]
        assert [one.path for one in model.report if "never initialised" in one.reason] == [
            "unused/W"
        ]


def test_chainers_names_alone_do_not_mislead(tmp_path):
    np.savez(tmp_path / "link.npz", W=np.ones((2, 2)), b=np.ones(2))
    assert paths(legacy.load(tmp_path / "link.npz", expect="chainer")) == ["W", "b"]
    np.savez(tmp_path / "chain.npz", **{"l/W": np.ones(2), "l/N": np.ones(2), "bn/N": 3})
    assert paths(legacy.load(tmp_path / "chain.npz")) == ["l/W", "l/N"]


def test_chainer_snapshot_separates_the_model_from_adam_and_gives_its_log():
    case = CASES / "chainer-snapshot"
    model = legacy.load(case / "snapshot_iter_15")
    adam = model.state["updater"]["optimizer:main"]["predictor"]
    np.testing.assert_array_equal(adam[0]["W"]["m"], expected(case)["state__adam_m/0/W"])
    assert model.history["main/loss"]["value"][-1] == description(case)["monitor"]["main/loss"]
    assert legacy.load(case / "optimizer.npz").params == {}


def test_cudamat_momentum_and_step_are_state():
    case = CASES / "cudamat-lstm"
    model = legacy.load(case / "lstm_classifier_20150101000000.h5")
    momentum = model.state["momentum"]["lstm_1"]["b"]
    np.testing.assert_array_equal(momentum, expected(case)["state__lstm_1:b_grad"])
    assert model.state["count"]["lstm_1"]["b"] == 5
    assert model.names["lstm_1/b"] == "lstm_1:b"


def test_expect_refuses_a_file_of_another_library():
    file = CASES / "lasagne-dense-gpu/model.pkl"
    assert legacy.load(file, expect="Lasagne").library == "lasagne"
    assert legacy.load(file.with_name("params.npz"), expect="lasagne").library == "numpy"
    with pytest.raises(MismatchError, match="written by lasagne, not by chainer"):
        legacy.load(file, expect="chainer")
    with pytest.raises(UnsupportedError, match="not one of"):
        legacy.load(file, expect="caffe")
