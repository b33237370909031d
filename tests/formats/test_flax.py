import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.formats import flax
from tests.trees import assert_identical

TREE = {
    "bytes": b"\xff",
    "complex": 1 + 2j,
    "empty": {},
    "half": np.arange(6).reshape(2, 3).astype(jnp.bfloat16),
    "mask": np.array([True, False]),
    "none": None,
    "scalar": np.float32(2),
    "step": -3,
    "text": "café",
}


def train_state(value):
    params = {"layers": [jnp.full((2, 3), value, jnp.float32), jnp.full(3, value, jnp.float32)]}
    return TrainState.create(apply_fn=print, params=params, tx=optax.adam(0.1))


def test_every_kind_of_leaf_goes_both_ways(tmp_path):
    (tmp_path / "theirs").write_bytes(serialization.msgpack_serialize(TREE))
    assert_identical(jaxckpt.restore(tmp_path / "theirs", to="numpy"), TREE)
    jaxckpt.save(TREE, tmp_path / "ours.msgpack", metadata={"unseen": 1})
    assert_identical(serialization.msgpack_restore((tmp_path / "ours.msgpack").read_bytes()), TREE)


def test_a_train_state_goes_both_ways(tmp_path):
    state, like = train_state(1).replace(step=5), train_state(0)
    (tmp_path / "theirs").write_bytes(serialization.to_bytes(state))
    jaxckpt.save(state, tmp_path / "ours.msgpack")
    for found in (
        jaxckpt.restore(tmp_path / "theirs", like),
        serialization.from_bytes(like, (tmp_path / "ours.msgpack").read_bytes()),
    ):
        assert type(found) is TrainState
        np.testing.assert_equal(*jax.device_get([jax.tree.leaves(found), jax.tree.leaves(state)]))


def test_a_chunked_array_goes_both_ways(tmp_path, monkeypatch, grid):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 22)
    monkeypatch.setattr(flax, "CHUNK_BYTES", 22)
    w = np.arange(64, dtype=np.float32).reshape(8, 8)
    (tmp_path / "theirs").write_bytes(serialization.to_bytes({"w": w}))
    found = jaxckpt.restore(tmp_path / "theirs", to=NamedSharding(grid, PartitionSpec("x", "y")))
    assert found["w"].tolist() == w.tolist()
    jaxckpt.save(found, tmp_path / "ours.msgpack")
    data = (tmp_path / "ours.msgpack").read_bytes()
    assert b"__msgpack_chunked_array__" in data
    assert_identical(serialization.msgpack_restore(data), {"w": w})


@pytest.mark.parametrize("tree", [{0: {"w": np.ones(2)}}, np.ones(2), {}], ids=type)
def test_a_file_that_starts_with_no_text_key_is_recognised(tmp_path, tree):
    (tmp_path / "theirs").write_bytes(serialization.msgpack_serialize(tree))
    assert_identical(jaxckpt.restore(tmp_path / "theirs"), tree)
