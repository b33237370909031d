"""Models of Keras and sknn, networks inside wrappers, and conventions that a file's age decides."""

import json
import pickle
import re
import shutil

import h5py
import jax
import numpy as np
import pytest
from flax import nnx

from jaxckpt import CheckpointWarning, MismatchError, UnsupportedError, legacy, pickles
from tests.legacy.corpus import paths
from tests.legacy.forward.comparing import arrays_in, assert_close, assert_outputs, exported

ON_THEANO = {"backend": "theano"}
KERAS = """033-conv 033-graph 033-lstm 033-mlp 108-conv 108-lstm 108-yaml 122-conv-tf 122-conv-th
    122-conv1d-text 122-embedding-lstm 122-functional 122-mlp 122-nested 122-rnn-stack""".split()  # noqa: SIM905


@pytest.fixture
def copy(trained, tmp_path):
    """Return a case's model file in a folder of its own, with its inputs and outputs."""

    def copy_case(name):
        folder = shutil.copytree(trained / "libraries" / name, tmp_path / name)
        file = folder / json.loads((folder / "case.json").read_text())["model"]
        return file, *arrays_in(folder / "expected.npz")

    return copy_case


@pytest.mark.parametrize(
    "name",
    [*(f"keras{one}" for one in KERAS), "sknn-classifier", "sknn-regressor", "wrapped-pipeline"],
)
@pytest.mark.sampled(3)
def test_a_model_gives_the_output_of_its_library_for_a_batch_of_any_size(copy, name):
    file, inputs, outputs = copy(name)
    model = legacy.load(file, config=ON_THEANO if "keras" in name else None)
    first = model.outputs[0]
    assert_outputs(exported(model.function(first.path), model.params, inputs), outputs)
    assert not first.missing
    for described, x in zip(first.inputs, inputs, strict=True):
        assert all(n in (None, m) for n, m in zip(described.shape, x.shape, strict=True))


def test_keras_weights_are_named_by_layer_and_the_optimiser_is_state(copy):
    model = legacy.load(copy("keras122-nested")[0], expect="keras")
    assert {"dense_1/W", "sequential_1/convolution2d_1/b"} <= set(paths(model))
    assert model.trainable["sequential_1"]["batchnormalization_1"] == {
        "gamma": True, "beta": True, "running_mean": False, "running_std": False
    }  # fmt: skip


def test_a_pickled_keras_model_runs_and_its_cached_variables_are_no_parameters(trained):
    model = legacy.load(trained / "faults/keras03_lstm.pkl")
    inputs, outputs = arrays_in(trained / "faults/keras03_lstm.npz")
    assert_outputs(jax.jit(model.apply)(model.params, *inputs), outputs)
    assert (model.library, len(paths(model))) == ("keras", 12 + 2)


def test_a_keras_layer_is_an_output_by_its_name(copy):
    file, (x,), _ = copy("keras122-mlp")
    model = legacy.load(file)
    name, weights = next(iter(model.params.items()))
    hidden = model.function(name)(model.params, x)
    assert hidden.shape == (len(x), len(weights["b"]))


@pytest.mark.slow
def test_an_unknown_backend_is_warned_of_and_can_be_chosen(copy):
    file, inputs, outputs = copy("keras122-conv-tf")
    model = legacy.load(file)
    with pytest.warns(
        CheckpointWarning, match=r'"theano" was taken.*config={"backend": "tensorflow"}'
    ):
        assert_outputs(model.apply(model.params, *inputs), outputs)
    other = legacy.load(file, config={"backend": "tensorflow"})
    assert np.abs(other.apply(other.params, *inputs) - outputs[0]).max() > 1e-3
    with pytest.raises(UnsupportedError, match="backend: theano or tensorflow"):
        legacy.load(file, config={"backend": "torch"})


@pytest.mark.slow
def test_on_tensorflow_filters_do_not_flip_and_the_longer_padding_comes_last(tmp_path):
    random = np.random.default_rng(0)
    x, kernel = (
        random.normal(size=(2, 7, 8, 2)).astype("f4"),
        random.normal(size=(4, 3, 2, 3)).astype("f4"),
    )
    same = {"border_mode": "same", "dim_ordering": "tf"}
    convolution = {
        "name": "c",
        "nb_filter": 3,
        "subsample": [2, 1],
        "activation": "linear",
        "bias": False,
    }
    pooling = {"name": "p", "pool_size": [3, 2], "strides": [2, 3]}
    config = [
        {"class_name": "Convolution2D", "config": convolution | same},
        {"class_name": "AveragePooling2D", "config": pooling | same},
    ]
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file.attrs["layer_names"] = [b"c", b"p"]
        file["c/c_W:0"] = kernel
        file["c"].attrs["weight_names"] = [b"c_W:0"]
    model = legacy.load(tmp_path / "weights.h5", config=config)
    images = jax.lax.conv_general_dilated(
        x, kernel, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    expected = nnx.avg_pool(images, (3, 2), (2, 3), "SAME", count_include_pad=False)
    assert_close(model.apply(model.params, x), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "config"), [("keras108-yaml", "model.yaml"), ("keras033-mlp", "model.json")]
)
@pytest.mark.sampled(1)
def test_a_config_is_read_however_it_was_saved_and_wherever_it_lies(
    copy, tmp_path, name, config, encoding
):
    file, inputs, outputs = copy(name)
    text = file.with_name(config).read_text()
    file.with_name(config).unlink()
    alone = legacy.load(file)
    with pytest.raises(UnsupportedError, match=r"no JSON or YAML.*config="):
        alone.apply(alone.params, *inputs)
    (tmp_path / "saved.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    for given in (tmp_path / "saved.txt", text, {"architecture": text}):
        model = legacy.load(file, config=given)
        assert_outputs(model.apply(alone.params, *inputs), outputs)


@pytest.mark.slow
def test_a_long_list_in_a_config_counts_in_full(copy):
    file, inputs, outputs = copy("keras033-graph")
    config = json.loads(file.with_name("model.json").read_text())
    for output in config["output_config"]:
        output |= {"inputs": [output["input"]] * 64, "input": None, "merge_mode": "sum"}
    model = legacy.load(file, config=ON_THEANO | {"architecture": config})
    sums = model.apply(model.params, *inputs)
    assert_outputs(jax.tree.map(lambda y: y / 64, sums), outputs)


@pytest.mark.slow
def test_a_config_that_unfolds_without_end_is_refused_and_the_weights_still_load(copy):
    file, inputs, _ = copy("keras108-yaml")
    levels = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 100)}]" for n in range(9)]
    settings = "\n    ".join(["Dropout\n  config:", "l0: &l0 1", *levels])
    yaml = file.with_name("model.yaml")
    yaml.write_text(yaml.read_text().replace("Dropout\n  config:", settings, 1))
    model = legacy.load(file)
    with pytest.raises(UnsupportedError, match="JAXCKPT_MAX_NODES"):
        model.apply(model.params, *inputs)


def test_the_config_of_another_model_is_refused_and_the_weights_still_load(copy):
    (file, inputs, _), (other, _, _) = copy("keras108-lstm"), copy("keras108-conv")
    with pytest.raises(MismatchError, match="does not fit these weights"):
        legacy.load(file, config=other.with_name("model.json"))
    shutil.copy(other.with_name("model.json"), file.with_name("model.json"))
    model = legacy.load(file)
    assert "lstm_1/W_i" in paths(model)
    with pytest.raises(MismatchError, match=r"model\.json does not fit these weights"):
        model.apply(model.params, *inputs)


def test_two_configs_that_both_fit_are_not_chosen_between(copy):
    file, inputs, _ = copy("keras033-mlp")
    file.with_name("other.json").write_text(
        file.with_name("model.json").read_text().replace("softmax", "tanh")
    )
    model = legacy.load(file)
    with pytest.raises(MismatchError, match=r"Several configs.*model\.json, other\.json"):
        model.apply(model.params, *inputs)


def test_no_code_in_a_config_runs_and_a_lambda_is_named_and_can_be_added(copy, tmp_path):
    file, inputs, outputs = copy("keras108-yaml")
    yaml, trap = file.with_name("model.yaml"), tmp_path / "ran"
    function = f"\n    function: !!python/object/apply:os.mkdir ['{trap}']"
    yaml.write_text(yaml.read_text().replace("Dropout\n  config:", f"Lambda\n  config:{function}"))
    model = legacy.load(file)
    assert model.outputs[0].missing == ("Lambda",)
    with pytest.raises(UnsupportedError, match=r'register_layer\("Lambda"'):
        model.apply(model.params, *inputs)
    legacy.register_layer("Lambda", lambda layer, x: x)
    assert_outputs(model.apply(model.params, *inputs), outputs)
    assert not trap.exists()


def test_a_file_of_a_later_keras_says_what_it_is(copy):
    file, inputs, _ = copy("keras122-mlp")
    with h5py.File(file, "r+") as opened:
        opened.attrs["keras_version"] = "2.2.4"
    model = legacy.load(file)
    with pytest.raises(UnsupportedError, match=r"Keras 2\.2\.4"):
        model.apply(model.params, *inputs)


def test_a_scaler_is_among_the_parameters_and_labels_are_not(copy):
    pipeline, classifier = (
        legacy.load(copy(name)[0]) for name in ("wrapped-pipeline", "sknn-classifier")
    )
    assert pipeline.trainable["scale"] == {"mean_": False, "scale_": False}
    assert paths(classifier) == [f"weights/{layer}/{n}" for layer in (0, 1) for n in (0, 1)]


def test_an_unknown_step_of_a_pipeline_is_refused_by_name(copy):
    file, inputs, _ = copy("wrapped-pipeline")
    file.write_bytes(file.read_bytes().replace(b"\nStandardScaler\n", b"\nPCA\n"))
    model = legacy.load(file)
    assert model.outputs[0].missing == ("PCA",)
    with pytest.raises(UnsupportedError, match="PCA has no JAX version"):
        model.apply(model.params, *inputs)


def test_a_network_inside_a_class_is_refused_and_offered_as_a_function(copy):
    file, (x,), (y,) = copy("wrapped-class")
    model = legacy.load(file)
    with pytest.raises(UnsupportedError, match=r"in __main__\.Predictor.*'net': model\.function"):
        model.apply(model.params, x)
    assert [(one.path, one.missing) for one in model.outputs] == [("", ("Predictor",)), ("net", ())]
    assert_close(model.function("net")(model.params, x - model.state["mean"]), y)


def test_following_the_hint_for_a_class_with_a_mean_gives_its_output(trained):
    model = legacy.load(trained / "faults/lasagne_wrapper.pkl")
    (x,), (y,) = arrays_in(trained / "faults/lasagne_wrapper.npz")
    with pytest.raises(UnsupportedError) as raised:
        model.apply(model.params, x)
    (path,) = re.findall(r"'(\w+)': model.function", str(raised.value))
    assert_close(model.function(path)(model.params, x - model.state["mean"]), y)


def test_arrays_beside_a_network_in_a_dict_are_warned_of(copy):
    file, (x,), _ = copy("wrapped-class")
    with file.open("rb") as stream:
        stored = pickles.read(stream)
    stored.root = stored.root.state
    with file.open("wb") as stream:
        pickles.write(stored, stream)
    model = legacy.load(file)
    with pytest.warns(CheckpointWarning, match="holds arrays at 'mean', which apply does not use"):
        model.apply(model.params, x)


@pytest.mark.slow
def test_pylearn2_flattens_images_as_it_did_at_the_age_of_the_file(trained, tmp_path):
    file, (inputs, outputs) = (
        trained / "faults/pylearn2_2013.pkl",
        arrays_in(trained / "faults/pylearn2_2013.npz"),
    )
    model = legacy.load(file)
    assert_outputs(model.apply(model.params, *inputs), outputs)
    undated = tmp_path / "undated.pkl"
    undated.write_bytes(
        file.read_bytes()
        .replace(b"use_dropout", b"use_nothing")
        .replace(b"kernel_shape", b"kernel_other")
    )
    with pytest.warns(CheckpointWarning, match=r'"new" was taken.*config={"flatten": "old"}'):
        assert np.abs(legacy.load(undated).apply(model.params, *inputs) - outputs[0]).max() > 0.01
    assert_outputs(
        legacy.load(undated, config={"flatten": "old"}).apply(model.params, *inputs), outputs
    )


def test_records_of_training_are_no_parameters(tmp_path):
    np.savez(tmp_path / "a.npz", Wemb=np.ones((3, 2)), history_errs=np.ones((4, 2)), train_err=0.1)
    assert list(legacy.load(tmp_path / "a.npz").params) == ["Wemb"]


class Network:
    def __init__(self):
        self.weights, self.seen = [np.ones((3, 1)), np.zeros(1, int)], np.array(7)


def test_an_integer_bias_in_a_list_of_weights_is_a_parameter(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Network()))
    assert legacy.load(tmp_path / "a.pkl").trainable == {"weights": [True, False]}
