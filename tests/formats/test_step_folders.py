"""A folder of steps such as `step-100/`, which no manager keeps."""

import shutil

import numpy as np
import pytest
import tensorstore

import jaxckpt
from tests.formats import writers
from tests.trees import assert_identical


def tree_of(step):
    return {"w": np.full(1, step, "f4")}


def database(arrays, path):
    for name, array in arrays.items():
        kvstore = {"driver": "ocdbt", "base": f"file://{path}/", "path": name}
        options = {"dtype": array.dtype, "shape": array.shape, "create": True}
        opened = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, **options).result()
        opened.write(array).result()
    return path


@pytest.mark.parametrize(
    ("prefix", "write"),
    [
        ("step-", database),
        ("step_", writers.zarr),
        ("checkpoint-", writers.hub_folder),
        ("epoch=", writers.own),
    ],
)
def test_the_newest_step_is_read_and_the_others_are_named(tmp_path, prefix, write):
    for step in (9, 10):
        write(tree_of(step), tmp_path / f"{prefix}{step}")
    assert_identical(jaxckpt.restore(tmp_path, to="numpy"), tree_of(10))
    assert [name for name, _ in jaxckpt.verify(tmp_path).left_out] == [f"{prefix}9"]


@pytest.mark.parametrize("lacking", ["metadata.json", "b", "nothing is in it"])
def test_a_step_that_lacks_what_the_one_before_has_is_refused(tmp_path, lacking):
    first = tree_of(1) | {"b": np.ones(1, "f4")}
    database(first, tmp_path / "step-1")
    if lacking == "metadata.json":
        (tmp_path / "step-1" / lacking).write_text("{}")
    (tmp_path / "step-2").mkdir()
    if lacking != "nothing is in it":
        database(tree_of(2), tmp_path / "step-2")
        assert_identical(jaxckpt.restore(tmp_path / "step-2", to="numpy"), tree_of(2))
    cure = rf'(lacks|checkpoint:) {lacking}.*jaxckpt.restore\("{tmp_path}/step-1"\)'
    with pytest.raises(jaxckpt.NotFoundError, match=cure):
        jaxckpt.restore(tmp_path)
    assert not jaxckpt.diff(jaxckpt.restore(tmp_path / "step-1"), first)


@pytest.mark.parametrize("other", ["epoch-2", "step_100"])
def test_steps_with_no_one_order_are_refused(tmp_path, other):
    for name in ("step-100", other):
        database(tree_of(1), tmp_path / name)
    with pytest.raises(jaxckpt.UnsupportedError, match="Give the path of one step"):
        jaxckpt.restore(tmp_path)


def test_under_plain_numbers_one_step_must_be_given(tmp_path):
    for step in (1, 2):
        database(tree_of(step), tmp_path / str(step))
    with pytest.raises(jaxckpt.NotFoundError, match="give the path of one"):
        jaxckpt.restore(tmp_path)
    assert_identical(jaxckpt.restore(tmp_path / "2", to="numpy"), tree_of(2))


def test_an_export_does_not_stand_in_for_the_lost_steps_of_a_run(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(5, tree_of(5))
    writers.hub_folder(tree_of(1), tmp_path / "checkpoint-1")
    shutil.rmtree(tmp_path / "5")
    with pytest.raises(jaxckpt.CorruptError, match="no step left"):
        jaxckpt.restore(tmp_path)
