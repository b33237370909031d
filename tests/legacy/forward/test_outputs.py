"""`model.outputs` and `print(model)`: a model says what it can run, and that is true."""

import json

import jax
import numpy as np
import pytest

from jaxckpt import MismatchError, legacy
from tests.legacy.corpus import DATA


def run_on_what_it_says(model, output):
    inputs = [np.zeros([n or 3 for n in one.shape], one.dtype) for one in output.inputs]
    return jax.eval_shape(
        lambda key: model.function(output.path)(model.params, *inputs, key=key), jax.random.key(0)
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("theano-tutorial-gpu", (None, 10)),
        ("theano-function-gpu", (None, 10)),
        ("pytensor-mlp", None),
        ("pylearn2-conv-cudnn", None),
        ("pylearn2-dae-gpu", None),
        ("lasagne-bn-gpu", None),
        ("lasagne-dense-gpu", None),
    ],
)
@pytest.mark.sampled(2)
def test_the_first_output_is_the_prediction_and_every_one_runs(case, name, shape):
    model, expected = case(name)
    (described,) = model.outputs[0].inputs
    assert described.shape[1:] == expected["x"].shape[1:] and shape in (None, described.shape)
    y = model.function(model.outputs[0].path)(model.params, expected["x"])
    np.testing.assert_allclose(y, expected["y"], atol=1e-5)
    for output in model.outputs:
        assert not output.missing and run_on_what_it_says(model, output) is not None


@pytest.mark.parametrize(
    ("name", "path", "inputs"),
    [
        ("rnn", "p_y", ["x: float32[?,4]"]),
        ("compiled-lstm", "f_pred", ["x: int64[?,?]", "mask: float32[?,?]"]),
        ("nested", "s", ["doc: float32[?,?,4]"]),
        ("lasagne-lstm-graph", "out", ["x: float32[?,?,4]", "mask: float32[?,?]"]),
    ],
)
def test_the_width_of_an_input_is_found_through_a_loop(trained, name, path, inputs):
    first = legacy.load(trained / "scan" / name / "model.pkl").outputs[0]
    assert first.path in (path, "pred") and list(map(str, first.inputs)) == inputs


def test_printing_shows_layers_and_outputs(trained):
    lines = repr(legacy.load(trained / "libraries/keras108-yaml/weights.h5")).splitlines()
    rows = [line.split() for line in lines]
    assert ["dense_1", "Dense", "relu"] in rows and ["dropout_1", "Dropout"] in rows
    assert rows[-1] == ["''", "Sequential", "dense_1_input:", "float32[?,6]"]


def test_a_class_of_the_users_is_missing_and_its_links_are_offered():
    model = legacy.load(DATA / "cases/chainer-chain/model.pkl")
    whole, *parts = model.outputs
    assert whole.missing == ("ConvNet",) and "conv" in [part.path for part in parts]
    assert "missing: ConvNet" in repr(model)


def test_names_work_for_outputs_and_for_inputs_that_have_none(case):
    model, expected = case("lasagne-dense-gpu")
    first = next(iter(model.params))
    assert (
        model.function(first)(model.params, expected["x"]).shape[1:]
        == model.params[first]["b"].shape
    )


def test_an_input_of_the_wrong_shape_is_told_the_right_one(case):
    model, expected = case("lasagne-dense-gpu")
    width = expected["x"].shape[1]
    with pytest.raises(
        MismatchError, match=rf"It takes \w+: float32\[6,{width}\], and got the shape \(2, 99\)"
    ):
        model.apply(model.params, np.ones((2, 99), np.float32))


@pytest.mark.shared
def test_the_first_output_of_each_published_file_runs_or_names_what_is_missing(shared):
    folder, ran, lacking = shared / "legacy/public", [], {}
    for entry in json.loads((folder / "expected.json").read_text()):
        path = folder / entry["name"]
        model = legacy.load(path / "dbn.pkl" if path.is_dir() else path)
        if model.outputs and model.outputs[0].missing:
            lacking[entry["name"]] = model.outputs[0].missing
        elif entry["name"] == "theano-gpu-graph-mrg.pkl":
            # Its author stored matrices of 1 x 1 in place of the weights, so no input fits.
            with pytest.raises(MismatchError, match="Reshape"):
                run_on_what_it_says(model, model.outputs[0])
        elif model.outputs:
            assert run_on_what_it_says(model, model.outputs[0]) is not None
            ran.append(entry["name"])
    print(len(ran), "run, and these do not:", lacking)
    assert len(ran) == 9
    assert set(lacking.values()) == {
        ("CharRNN",), ("GraphConvPredictor",), ("DBN",),
        ("MLPWithSource", "CompositeLayerWithSource")
    }  # fmt: skip
