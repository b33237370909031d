import itertools
import os

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxckpt
from benchmarks import convert_memory
from tests.trees import assert_identical

FORMATS = ["jaxckpt", "orbax", "safetensors", "flax", "npz"]
W = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def state():
    return {"params": {"layers": [jnp.asarray(W), jnp.asarray(-W)], "ids": np.arange(3)}, "step": 7}


@pytest.fixture
def source(state, tmp_path):
    jaxckpt.save(state, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("first", FORMATS)
def test_any_format_converts_to_any(state, tmp_path, first):
    jaxckpt.save(state, tmp_path / "source", format=first, metadata={"loss": 0.5})
    for second in FORMATS:
        report = jaxckpt.convert(
            tmp_path / "source", tmp_path / second, format=second, keep_metadata=True
        )
        assert (report.src_format, report.dst_format) == (first, second)
        assert (report.arrays, report.nbytes) == (3, 2 * 48 + 24)
        assert_identical(jaxckpt.restore(tmp_path / second), state)
        assert jaxckpt.inspect(tmp_path / second).metadata == {"loss": 0.5}


def test_at_rename_select_and_dtype_shape_what_is_written(source, tmp_path):
    target = tmp_path / "model.safetensors"
    choices = {"at": "params", "rename": {"layers": "h"}, "select": "!h/0", "dtype": "bfloat16"}
    jaxckpt.convert(source, target, **choices)
    found = dict(sorted(safetensors.numpy.load_file(target).items()))
    assert_identical(found, {"h.1": (-W).astype(jnp.bfloat16), "ids": np.arange(3)})


def test_a_legacy_pickle_becomes_safetensors(repository, tmp_path):
    pickle = repository / "examples/data/pylearn2_mlp_gpu.pkl"
    report = jaxckpt.convert(pickle, tmp_path / "model.safetensors", keep_metadata=True)
    found = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_identical(found["h0.W"], jaxckpt.legacy.load(pickle).params["h0"]["W"])
    assert "pylearn2" in repr(report)
    assert jaxckpt.inspect(tmp_path / "model.safetensors").metadata["names"]["h0/W"] == "h0_W"


@pytest.mark.parametrize("name", ["target", "target.npz"])
def test_nothing_is_replaced_unless_that_is_asked_for(source, state, tmp_path, name):
    jaxckpt.save({"w": W}, tmp_path / name)
    with pytest.raises(FileExistsError):
        jaxckpt.convert(source, tmp_path / name)
    assert_identical(jaxckpt.restore(tmp_path / name), {"w": W})
    jaxckpt.convert(source, tmp_path / name, overwrite=True)
    assert_identical(jaxckpt.restore(tmp_path / name), state)


@pytest.mark.parametrize(("src", "dst"), [*itertools.product(["", "model.safetensors"], repeat=2)])
def test_the_source_is_never_the_target(tmp_path, src, dst):
    safetensors.numpy.save_file({"a": W, "b": W}, tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="the source itself"):
        jaxckpt.convert(
            tmp_path / src, tmp_path / dst, format="safetensors", select="a", overwrite=True
        )
    assert set(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == {"a", "b"}


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_damaged_source_leaves_no_target(source, tmp_path, format):
    (data,) = source.glob("*.data")
    data.write_bytes(data.read_bytes().replace(W.tobytes(), (W + 1).tobytes()))
    with pytest.raises(jaxckpt.CorruptError, match="params/layers/0"):
        jaxckpt.convert(source, tmp_path / "target", format=format)
    assert os.listdir(tmp_path) == ["source"]


def test_a_pattern_that_matches_nothing_writes_nothing(source, tmp_path):
    with pytest.raises(jaxckpt.MismatchError, match="matches nothing"):
        jaxckpt.convert(source, tmp_path / "target.npz", select="parms")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.system
def test_4_gb_go_to_safetensors_and_back_in_under_1_gb(tmp_path):
    peaks = convert_memory.round_trip(tmp_path, "safetensors", gigabytes=4)
    assert max(peaks) < 1e9
