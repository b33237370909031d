"""Models that the real libraries trained give those libraries' own outputs."""

import jax
import numpy as np
import pytest

from jaxckpt import UnsupportedError, legacy
from tests.legacy import corpus
from tests.legacy.forward.comparing import assert_close, exported, forward


def stores_its_architecture(case):
    return "-chain" not in case.name and "snapshot" not in case.name


def check(folder, file):
    model = legacy.load(file)
    with np.load(folder / "expected.npz") as expected:
        inputs = [expected[name] for name in ("x", "x_adj") if name in expected]
        y = jax.jit(forward(model))(model.params, *inputs)
        np.testing.assert_allclose(y, expected["y"], rtol=0, atol=1e-5, strict=True)
        assert_close(exported(forward(model), model.params, inputs, batch_axis(model)), y)


def batch_axis(model):
    return model.outputs[0].inputs[0].shape.index(None) if model.library == "pylearn2" else 0


def main_file(case):
    return min(corpus.model_files(case), key=lambda file: file.name != "model.pkl")


@pytest.mark.parametrize(
    "case",
    list(filter(stores_its_architecture, sorted((corpus.DATA / "cases").iterdir()))),
    ids=lambda case: case.name,
)
@pytest.mark.sampled(2)
def test_model_gives_the_output_of_its_library(case):
    check(case, main_file(case))


@pytest.mark.parametrize(
    "file", ["aesara/model.pkl", "nolearn/model.pkl.xz", "lasagne-cudnn/model.pkl"]
)
@pytest.mark.sampled(1)
def test_so_do_aesara_nolearn_and_the_cudnn_layers(file):
    check((corpus.DATA / file).parent, corpus.DATA / file)


@pytest.mark.shared
@pytest.mark.parametrize("index", range(42))
def test_every_made_model_gives_the_output_of_its_library(shared, index):
    cases = list(filter(stores_its_architecture, sorted((shared / "legacy/made").iterdir())))
    assert len(cases) == 42
    check(cases[index], main_file(cases[index]))


@pytest.mark.shared
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_published_logistic_regression_runs_through_its_own_graph(shared, device):
    model = legacy.load(shared / f"legacy/public/theano-{device}-logreg-tutorial.pkl")
    x = np.random.default_rng(0).random((16, 784), np.float32)
    scores = np.exp(np.float64(x) @ model.params["W"] + model.params["b"])
    probabilities, labels = model.function(["p_y_given_x", "y_pred"])(model.params, x)
    assert_close(probabilities, scores / scores.sum(1, keepdims=True))
    assert labels.tolist() == scores.argmax(1).tolist()


@pytest.mark.shared
def test_published_classifier_runs_once_its_own_class_is_named(shared):
    model = legacy.load(shared / "legacy/public/chainerchem-cpu-classifier.pkl")
    atoms, bonds = np.int32([[6, 6, 8]]), np.float32([[[1, 1, 0], [1, 1, 1], [0, 1, 1]]])
    with pytest.raises(UnsupportedError, match=r"'chainer_chemistry\.GraphConvPredictor'"):
        model.apply(model.params, atoms, bonds)
    fingerprint = model.function("predictor/graph_conv")(model.params, atoms, bonds)
    legacy.register_layer("GraphConvPredictor", "chainer_chemistry.GraphConvPredictor")
    assert_close(
        model.apply(model.params, atoms, bonds),
        model.function("predictor/mlp")(model.params, fingerprint),
    )
