"""A save's warnings point to the caller's line, and as errors they cost no checkpoint."""

import warnings

import numpy as np
import pytest

import jaxckpt
from tests.trees import assert_identical

GOOD = {"w": np.ones(4, "f4")}
TINY = {"w": np.full(4, 1e-30, "f4")}


def save(path, **options):
    jaxckpt.save(TINY, path, **options)


def save_async(path, **options):
    jaxckpt.save_async(TINY, path, **options).result()


def convert(path, **options):
    jaxckpt.save(TINY, path.with_name("source"))
    jaxckpt.convert(path.with_name("source"), path, **options)


each_call = pytest.mark.parametrize("call", [save, save_async, convert])
each_format = pytest.mark.parametrize("format", ["jaxckpt", "safetensors", "flax", "npz", "orbax"])


@each_call
@each_format
def test_a_warning_of_a_cast_that_is_an_error_keeps_the_old_checkpoint(tmp_path, call, format):
    jaxckpt.save(GOOD, tmp_path / "a", format=format)
    with warnings.catch_warnings(), pytest.raises(jaxckpt.CheckpointWarning, match="become zero"):
        warnings.simplefilter("error", jaxckpt.CheckpointWarning)
        call(tmp_path / "a", format=format, dtype="float16", overwrite=True)
    assert_identical(jaxckpt.restore(tmp_path / "a", to="numpy"), GOOD)


@each_call
@each_format
def test_a_warning_of_a_cast_comes_once_and_from_the_callers_line(tmp_path, call, format):
    with pytest.warns(jaxckpt.CheckpointWarning, match="become zero") as caught:
        call(tmp_path / "a", format=format, dtype="float16")
    assert [warning.filename for warning in caught] == [__file__]
    assert not jaxckpt.restore(tmp_path / "a", to="numpy")["w"].any()


def test_a_background_save_names_the_callers_line_for_a_damaged_base(tmp_path):
    jaxckpt.save(GOOD, tmp_path / "base")
    (tmp_path / "base/manifest.msgpack").write_bytes(b"damaged")
    with pytest.warns(jaxckpt.CheckpointWarning, match="this save is a full one") as caught:
        save_async(tmp_path / "a", base=tmp_path / "base")
    assert [warning.filename for warning in caught] == [__file__]
