"""A sound file is named for what it is, also where jaxckpt does not read or run it."""

import gzip
import pickle
import shutil
import struct

import numpy as np
import pytest

import jaxckpt
from jaxckpt import UnsupportedError, legacy
from jaxckpt.cli import main
from tests.formats import writers
from tests.fuzz.legacy_targets import tarred
from tests.legacy.corpus import DATA, fingerprints

OTHERS = DATA / "other_libraries"
W = np.ones((2, 3), "f4")


def field(number, data):
    """Return a short field of a protocol buffer."""
    return bytes([number << 3 | 2, len(data)]) + data


def torch7_text(text):
    return struct.pack("<i", len(text)) + text


NODE = field(1, field(1, b"x") + field(2, b"Placeholder"))
FILES = {
    "Caffe": [
        (OTHERS / "tiny.caffemodel").read_bytes(),
        (OTHERS / "tiny.prototxt").read_bytes(),
        field(1, b"net") + field(2, field(2, b"data") + field(4, b"conv1") + b"\x28\x04"),
    ],
    "MXNet": [(OTHERS / name).read_bytes() for name in ("tiny-0001.params", "tiny-symbol.json")],
    "Torch7": [
        struct.pack("<2i", 4, 1) + torch7_text(b"V 1") + torch7_text(b"nn.Sequential"),
        struct.pack("<4i", 3, 1, 1, 2) + torch7_text(b"model") + struct.pack("<i", 0),
        b"4\n1\n3\nV 1\n13\nnn.Sequential\n",
    ],
    "TensorFlow": [
        (OTHERS / "model.ckpt.index").read_bytes(),
        NODE,
        field(1, field(2, field(1, field(1, b"Add")))) + field(2, NODE),
    ],
    "MATLAB": [b"MATLAB 5.0 MAT-file, Platform: posix".ljust(128)],
}


@pytest.mark.parametrize("wrap", [bytes, lambda data: gzip.compress(tarred(data, "weights"))])
@pytest.mark.parametrize("library", FILES)
def test_a_file_is_named_by_its_content(written, library, wrap):
    for data in FILES[library]:
        for read in (jaxckpt.restore, legacy.load):
            with pytest.raises(UnsupportedError, match=f"(is|holds) an? [a-z ]*{library}"):
                read(written(wrap(data)))


@pytest.mark.parametrize(
    ("pattern", "library"),
    [("tiny.[cp]*", "Caffe"), ("tiny-*", "MXNet"), ("model.ckpt.*", "TensorFlow")],
)
def test_a_folder_is_named(tmp_path, pattern, library):
    for path in OTHERS.glob(pattern):
        shutil.copy(path, tmp_path)
    with pytest.raises(UnsupportedError, match=f"an? [a-z ]*{library}"):
        jaxckpt.restore(tmp_path)


def test_tensorflows_prefix_is_named():
    with pytest.raises(UnsupportedError, match="a TensorFlow checkpoint"):
        legacy.load(OTHERS / "model.ckpt")


@pytest.mark.parametrize("name", ["ckpt.t7", "net.params", "net.caffemodel", "graph.pb"])
def test_a_suffix_alone_names_nothing(written, name):
    assert not jaxckpt.diff(written({"w": W}, name), {"w": W})
    with pytest.raises(jaxckpt.CorruptError, match="web page"):
        jaxckpt.restore(written(b"<!DOCTYPE html>", name))


def test_such_a_model_beside_a_pickle_earns_a_warning(written, tmp_path):
    (folder := tmp_path / "both").mkdir()
    shutil.copy(written({"w": W}), folder)
    shutil.copy(OTHERS / "tiny.caffemodel", folder)
    with pytest.warns(jaxckpt.CheckpointWarning, match="a Caffe model"):
        legacy.load(shutil.make_archive(tmp_path / "packed", "zip", folder))


def test_theanets_is_named_and_so_is_its_architecture():
    model = legacy.load(DATA / "theanets/model.pkl.gz", expect="theano")
    expected = list(np.load(DATA / "theanets/expected.npz").values())
    assert (model.library, fingerprints(model.params)) == ("theanets", fingerprints(expected))
    with pytest.raises(UnsupportedError, match=r"architecture as a theanets\.feedforward"):
        model.apply(model.params, W)


def test_theanets_older_dict_is_named(written):
    data = pickle.dumps({"klass": dict, "kwargs": {"layers": (2, 3)}, "out-values": [W]}, 2)
    path = written(data.replace(b"__builtin__\ndict", b"theanets.feedforward\nRegressor"))
    model = legacy.load(path, expect="theanets")
    with pytest.raises(UnsupportedError, match="a theanets network"):
        model.apply(model.params, W)
    assert jaxckpt.restore(path, at="kwargs/layers") == (2, 3)


@pytest.mark.parametrize(
    ("names", "library"),
    [
        (["mlp/~/linear_0/w", "mlp/~/linear_0/b"], "numpy"),
        (["linear/w", "linear/b"], "numpy"),
        (["net/~/own/W", "net/~/own/b"], "numpy"),
        (["dense/kernel", "norm/gamma", "norm/beta"], "numpy"),
        (["l1/W", "l1/b", "own/scale"], "chainer"),
        (["norm/gamma", "norm/beta", "lstm/0/w0"], "chainer"),
    ],
)
def test_only_chainers_names_make_an_npz_chainers(tmp_path, capsys, names, library):
    path = writers.npz(dict.fromkeys(names, W), tmp_path / "m")
    assert legacy.load(path).library == library
    assert main(["ls", str(path)]) == 0
    said = capsys.readouterr().out + repr(jaxckpt.convert(path, tmp_path / "out"))
    assert ("chainer" in said.replace(str(tmp_path), "")) == (library == "chainer")
