"""The bytes on disk are what docs/format.md says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from tests.devices.meshes import make_mesh, put
from tests.native import stranger
from tests.trees import assert_identical


@pytest.mark.parametrize("compress", [False, True])
def test_reader_written_from_the_docs_reads_a_checkpoint_and_its_successor(compress, tmp_path):
    weights = np.random.default_rng(0).standard_normal((2048, 1024), np.float32)
    plain = {
        "half": weights[:200].astype(jnp.bfloat16),
        "swapped": weights[:70].astype(">f8"),
        "small": [np.array(3), np.zeros((0, 4)), np.array(["text"]), np.zeros(5000, "i1")],
        (1, "key"): (None, "text", b"\xff", 2**80, -(2**80), 0.5, 1j, {}),
    }
    state = plain | {
        "sharded": put(weights, make_mesh(x=2, y=4), "x", "y"),
        "tied": plain["half"],
        "adam": optax.scale_by_adam().init(jnp.ones(2)),
        "key": jax.random.key(5),
    }
    zeros = np.zeros(2, "f4")
    expected = plain | {
        "sharded": weights,
        "tied": plain["half"],
        "adam": {"count": np.array(0, "i4"), "mu": zeros, "nu": zeros},
        "key": np.array([0, 5], "u4"),
    }
    metadata = {"step": 3, "loss": np.float32(0.5), "dims": (1, 2)}
    jaxckpt.save(state, tmp_path / "a", metadata=metadata, compress=compress)
    assert_identical(stranger.read(tmp_path / "a"), (expected, metadata))
    change = {"swapped": np.ones(3)}
    jaxckpt.save(state | change, tmp_path / "b", base=tmp_path / "a")
    assert_identical(stranger.read(tmp_path / "b"), (expected | change, {}))


def test_reader_written_from_the_docs_reads_a_bare_array(tmp_path):
    jaxckpt.save(np.arange(3), tmp_path)
    assert_identical(stranger.read(tmp_path)[0], np.arange(3))
