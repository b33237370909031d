import json
import shutil

import jax
import numpy as np
import pytest

import jaxckpt
from tests.formats import writers

W = np.arange(24, dtype="f4").reshape(4, 6)
WEIGHTS = [W.astype("bfloat16"), W[0].astype("bfloat16"), W.T, W[:, 0]]


@pytest.mark.parametrize(
    "name", ["model.keras", "model.weights.h5", "split/model.weights.json", "split"]
)
def test_every_weight_comes_with_its_dtype(others, name):
    found = jax.tree.leaves(jaxckpt.restore(others / name, to="numpy"))
    assert [(a.dtype, a.tolist()) for a in found] == [(a.dtype, a.tolist()) for a in WEIGHTS]


def test_an_archive_has_lists_of_weights_and_its_config_as_metadata(others):
    found = jaxckpt.inspect(others / "model.keras")
    assert [one.shape for one in found.tree["layers"]["dense"]["vars"]] == [(4, 6), (6,)]
    assert (found.format, found.metadata["config"]["class_name"]) == ("keras", "Sequential")
    assert len(jax.tree.leaves(jaxckpt.legacy.load(others / "model.keras").params)) == 4


def test_a_changed_weight_fails_the_archives_checksum(others, tmp_path):
    data, turned = (others / "model.keras").read_bytes(), W.T.tobytes()
    (tmp_path / "m").write_bytes(data.replace(turned, turned[::-1]))
    with pytest.raises(jaxckpt.CorruptError, match="checksum"):
        jaxckpt.restore(tmp_path / "m")


@pytest.mark.parametrize(("name", "words"), [("../m.h5", "outside"), ("absent.h5", "is missing")])
def test_an_index_needs_its_files_beside_it(others, tmp_path, name, words):
    shutil.copy(others / "model.weights.h5", tmp_path / "m.h5")
    (index := tmp_path / "inner" / "m.weights.json").parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"/layers": [name]}}))
    with pytest.raises(jaxckpt.CorruptError, match=words):
        jaxckpt.restore(index)


def test_an_index_needs_each_group_in_the_file_that_it_names(others, tmp_path):
    index = shutil.copytree(others / "split", tmp_path / "split") / "model.weights.json"
    listed = json.loads(index.read_text())["weight_map"]
    listed["/layers/more/vars"] = next(iter(listed.values()))
    index.write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(jaxckpt.CorruptError, match="says that '/layers/more/vars' is in"):
        jaxckpt.restore(index)
    index.write_text(json.dumps({"weight_map": {}}))
    with pytest.raises(jaxckpt.UnsupportedError, match="lists no arrays"):
        jaxckpt.restore(index)


@pytest.mark.parametrize("name", ["model.weights.h5", "split/model.weights.json", "split"])
def test_every_way_of_saving_gives_one_tree(others, name):
    found, wanted = (jaxckpt.restore(others / one) for one in (name, "model.keras"))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    assert type(found["layers"]["dense"]["vars"]) is list


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_template_or_a_path_may_give_a_position_as_text(others, name):
    assert (jaxckpt.restore(others / name, at="layers/dense_1/vars/0") == W.T).all()
    like = {"vars": {"0": 0 * W.T, "1": 0 * W[:, 0]}}
    found = jaxckpt.restore(others / name, like, at="layers/dense_1")
    assert (found["vars"]["0"] == W.T).all() and (found["vars"]["1"] == W[:, 0]).all()


def test_weights_are_known_by_content_and_keep_their_attributes(others, tmp_path):
    found = jaxckpt.inspect(shutil.copy(others / "model.weights.h5", tmp_path / "m"))
    assert (found.format, found.metadata["layers/dense/vars/name"]) == ("keras", "dense")


def test_other_hdf5_files_with_vars_stay_dicts(tmp_path):
    path = writers.hdf5({"vars/0": W, "other": W}, tmp_path / "m.weights.h5")
    assert list(jaxckpt.restore(path)["vars"]) == ["0"]
