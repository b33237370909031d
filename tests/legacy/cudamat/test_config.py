import shutil

import h5py
import jax
import pytest

from jaxckpt import CorruptError, MismatchError, NotFoundError, UnsupportedError, legacy
from jaxckpt.legacy import cudamat
from tests.legacy.forward.comparing import assert_close

RETYPED = {
    "comments": lambda text: ("# Größe\n" + text.replace("\n", " # a: {\n")).encode(),
    "CRLF": lambda text: ("# note\n" + text).replace("\n", "\r\n").encode(),
    "CRLF twice": lambda text: ("# note\n" + text).replace("\n", "\r\r\n").encode(),
    "CR": lambda text: ("# note\n" + text).replace("\n", "\r").encode(),
    "UTF-8 mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: ("# café…  num_hid: 9\n" + text).encode("cp1252"),
    "a comment in GBK": lambda text: ("# \u201cx\u201d \u2013 y\n" + text).encode("gbk"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "one line": lambda text: " ".join(text.split()).encode(),
    "end-of-file mark": lambda text: text.encode() + b"\x1a",
    "other spellings": lambda text: (
        text.replace('"', "'").replace("true", "True").replace(" {", ": {").replace("0.2", "2e-1")
    ).encode(),
}


@pytest.mark.parametrize("form", RETYPED)
def test_a_config_as_people_type_it_reads_like_a_clean_one(pbtxt, form):
    clean = cudamat.read_model(pbtxt)
    pbtxt.write_bytes(RETYPED[form](pbtxt.read_text()))
    config = cudamat.read_model(pbtxt)
    assert config == clean
    assert [(layer.name, layer.num_hid) for layer in config.lstm] == [("lstm_1", 4), ("lstm_2", 3)]


def test_a_config_is_written_as_the_original_wrote_it(pbtxt, tmp_path):
    cudamat.write_config(cudamat.read_model(pbtxt), tmp_path / "copy.pbtxt")
    assert (tmp_path / "copy.pbtxt").read_bytes() == pbtxt.read_bytes()


def test_a_data_config_has_its_defaults_and_can_be_edited(tmp_path):
    path = tmp_path / "data.pbtxt"
    path.write_text("dataset_type: BOUNCING_MNIST\nbatch_size: 80\n")
    config = cudamat.read_data(path)
    assert (config.dataset_type, config.num_frames, config.stride) == (2, 1, 1)
    config.batch_size = 16
    cudamat.write_config(config, path)
    assert path.read_text() == "batch_size: 16\ndataset_type: BOUNCING_MNIST\n"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda text: "# nothing\n", CorruptError, "only comments"),
        (lambda text: text[:40], CorruptError, "not a valid config"),
        (lambda text: text[:24], CorruptError, "no `lstm` layer"),
        (lambda text: "\0" * 9, CorruptError, "not text"),
        (lambda text: text.replace("0.6", "0,6"), CorruptError, "line 7.*0,6 with a decimal point"),
        (lambda text: text.replace('"lstm_1"', "“lstm_1”"), CorruptError, "line 3.*“"),
        (lambda text: text.replace("lstm_2", "lstm_1"), CorruptError, "a name of its own"),
        (lambda text: text.replace("num_hid: 4", ""), CorruptError, "lstm_1 needs a positive"),
        (lambda text: text.replace("GAUSSIAN", "XAVIER"), UnsupportedError, "XAVIER"),
        (lambda text: "batch_size: 80\n", UnsupportedError, "batch_size.*other kind"),
    ],
)
def test_a_faulty_config_is_explained(pbtxt, change, error, message):
    pbtxt.write_bytes(change(pbtxt.read_text()).encode())
    with pytest.raises(error, match=message) as caught:
        cudamat.read_model(pbtxt)
    assert "model.pbtxt" in str(caught.value)


def test_an_unknown_option_stops_the_forward_pass_but_the_weights_load(weights, pbtxt, expected):
    pbtxt.write_text(pbtxt.read_text().replace("num_hid: 4", "num_hid: 4 layer_norm: true"))
    model = legacy.load(weights)
    assert_close(model.params["lstm_1"]["b"], expected["lstm_1:b"])
    with pytest.raises(UnsupportedError, match="layer_norm"):
        model.apply(model.params, expected["x"])


def test_every_parameter_that_the_file_lacks_is_listed(weights):
    with h5py.File(weights, "r+") as file:
        del file["lstm_1:b"], file["lstm_2:w_diag"]
    with pytest.raises(MismatchError, match=r"lstm_1:b +missing.*\n.*lstm_2:w_diag +missing"):
        legacy.load(weights)


@pytest.mark.slow
def test_a_config_elsewhere_has_to_be_named(weights, pbtxt, expected):
    moved = pbtxt.rename(pbtxt.with_name("other.txt"))
    model = legacy.load(weights)
    with pytest.raises(NotFoundError, match="config="):
        model.apply(model.params, expected["x"])
    with pytest.raises(NotFoundError, match="no config file"):
        legacy.load(weights, config=pbtxt)
    for config in (moved, str(moved), cudamat.read_model(moved)):
        model = legacy.load(weights, config=config)
        assert_close(jax.jit(model.apply)(model.params, expected["x"]), expected["y"])


@pytest.mark.slow
def test_the_best_weights_share_the_config_of_their_run(weights, expected):
    model = legacy.load(weights.rename(weights.with_name("model_best.h5")))
    assert_close(model.apply(model.params, expected["x"]), expected["y"])


def test_a_model_outlives_its_files(weights, expected):
    model = legacy.load(weights)
    shutil.rmtree(weights.parent)
    assert_close(model.apply(model.params, expected["x"]), expected["y"])


def test_a_config_must_be_a_path_or_a_message(weights):
    with pytest.raises(UnsupportedError, match="read_model"):
        legacy.load(weights, config={"name": "model"})
