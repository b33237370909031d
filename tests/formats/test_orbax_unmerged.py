"""Orbax trees whose data is only in the databases of their processes."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.fixture
def item(tmp_path, grid):
    """A handler that is used without a checkpointer never merges the databases."""
    tree = {"w": jax.device_put(W, NamedSharding(grid, PartitionSpec("x"))), "b": jnp.zeros(2)}
    (tmp_path / "item").mkdir()
    arguments = ocp.args.StandardSave(tree)
    ocp.StandardCheckpointHandler().save(epath.Path(tmp_path / "item"), args=arguments)
    assert not (tmp_path / "item" / "manifest.ocdbt").exists()
    return tmp_path / "item"


def assert_whole(found):
    assert_identical(found, {"b": np.zeros(2, "f4"), "w": W})


def test_the_database_of_the_only_process_is_read(item):
    assert_whole(jaxckpt.restore(item, to="numpy"))
    assert jaxckpt.inspect(item).left_out == ()


def test_the_databases_of_several_processes_are_read_as_one_and_none_may_be_lost(item):
    first, second = (
        tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{item}/{name}/"}).result()
        for name in ("ocdbt.process_0", "ocdbt.process_1")
    )
    second["w/1.0"] = first["w/1.0"]
    del first["w/1.0"]
    assert_whole(jaxckpt.restore(item, to="numpy"))
    shutil.rmtree(item / "ocdbt.process_1")
    with pytest.raises(jaxckpt.CorruptError, match="w is missing"):
        jaxckpt.restore(item, to="numpy")


def test_without_its_description_the_error_points_to_the_data(item):
    (item / "_METADATA").unlink()
    with pytest.raises(jaxckpt.CorruptError, match=f'restore."{item}/ocdbt.process_0"'):
        jaxckpt.restore(item)
    assert_whole(jaxckpt.restore(item / "ocdbt.process_0", to="numpy"))
