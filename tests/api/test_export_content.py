"""An export holds what the user chose, and nothing more."""

import base64
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from flax import nnx, serialization

import jaxckpt
from jaxckpt.cli import main
from tests.trees import assert_identical

W = np.arange(6, dtype="f4")
CONFIG = {"token": "SECRET", "nested": {"folder": "/home/SECRET"}}


def all_bytes(folder):
    """Return the content of every file in a folder, and of each outline that they hold."""
    data = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    outlines = re.findall(rb"jaxckpt/1:((?:[A-Za-z0-9+/=]{4})+)", data)
    return data + b"".join(map(base64.b64decode, outlines))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with jaxckpt.Run(folder := tmp_path_factory.mktemp("run")) as run:
        run.save(3, {"params": {"a": W, "b": -W}, "count": 3}, metadata=CONFIG)
    return folder


@pytest.mark.parametrize("format", ["safetensors", "split", "flax", "npz", "orbax"])
def test_metadata_is_exported_only_when_that_is_asked_for(run, out, monkeypatch, format):
    if format == "split":
        monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "30")
        format = "safetensors"
    report = jaxckpt.convert(run, out / "model", format=format, at="params")
    assert b"SECRET" not in all_bytes(out)
    assert jaxckpt.inspect(out / "model").metadata == {}
    assert [one.name for one in report.left_out] == ["metadata"]
    assert "token" in repr(report) and "SECRET" not in repr(report)
    assert_identical(jaxckpt.restore(out / "model"), {"a": W, "b": -W})

    report = jaxckpt.convert(run, out / "kept", format=format, at="params", keep_metadata=True)
    assert b"SECRET" in all_bytes(out) and not report.left_out
    assert jaxckpt.inspect(out / "kept").metadata["nested"] == CONFIG["nested"]


def test_our_own_format_keeps_the_metadata(run, out):
    assert not jaxckpt.convert(run, out, at="params").left_out
    assert jaxckpt.inspect(out).metadata["token"] == "SECRET"


def test_the_config_of_a_pickle_needs_the_flag_that_the_report_names(tmp_path, out, capsys):
    (tmp_path / "state.pkl").write_bytes(pickle.dumps({"params": {"w": W}, "config": CONFIG}))
    command = ["convert", str(tmp_path / "state.pkl"), str(out / "model.safetensors")]
    assert main(command) == 0
    assert "--keep-metadata" in capsys.readouterr().out
    assert b"SECRET" not in all_bytes(out)
    assert main([*command, "--overwrite", "--keep-metadata"]) == 0
    assert jaxckpt.inspect(out / "model.safetensors").metadata["config"] == CONFIG


def test_the_framework_that_a_safetensors_file_names_stays(tmp_path, out):
    safetensors.numpy.save_file({"w": W}, tmp_path / "a", {"format": "flax", "token": "SECRET"})
    (left_out,) = jaxckpt.convert(tmp_path / "a", out / "b.safetensors").left_out
    assert "token" in left_out.reason and "format" not in left_out.reason
    with safetensors.safe_open(out / "b.safetensors", "numpy") as file:
        assert file.metadata()["format"] == "flax"
    assert b"SECRET" not in all_bytes(out)


class Head(eqx.Module):
    w: jax.Array
    leaf: str = "SECRET leaf"
    setting: str = eqx.field(static=True, default="SECRET setting")


class NnxHead(nnx.Module):
    def __init__(self):
        self.w, self.setting = nnx.Param(jnp.asarray(W), tag="SECRET tag"), "SECRET setting"


class NnxModel(nnx.Module):
    def __init__(self):
        self.head, self.w = NnxHead(), nnx.Param(jnp.asarray(-W))


@pytest.mark.parametrize("choice", [{"select": "!model/head"}, {"at": "model/w"}])
@pytest.mark.parametrize("make", [NnxModel, lambda: {"head": Head(jnp.asarray(W)), "w": -W}])
def test_the_outline_holds_nothing_of_a_part_that_was_dropped(tmp_path, out, make, choice):
    jaxckpt.save({"model": make()}, tmp_path / "full")
    jaxckpt.convert(tmp_path / "full", out / "part.safetensors", **choice)
    assert b"SECRET" not in all_bytes(out)
    jaxckpt.convert(tmp_path / "full", out / "all.safetensors")
    assert b"SECRET" in all_bytes(out)


@pytest.mark.parametrize("rows", [4, 20_000])
@pytest.mark.parametrize("name", ["ckpt", "ckpt.npz"])
def test_a_view_of_some_fields_is_stored_without_the_others(out, name, rows):
    table = np.zeros(rows, [("id", "u1"), ("name", "S6"), ("score", [("a", "f4")], 2)])
    table["id"], table["name"], table["score"]["a"] = 7, b"SECRET", 0.5
    jaxckpt.save({"table": table[["id", "score"]]}, out / name)
    expected = b"\7" + bytes(6) + np.float32([0.5, 0.5]).tobytes()
    assert expected * rows in all_bytes(out) and b"SECRET" not in all_bytes(out)
    assert jaxckpt.restore(out / name)["table"].tobytes() == expected * rows


def test_padding_holds_nothing_of_the_save_before(out):
    records = np.zeros(64, np.dtype([("done", "u1"), ("reward", "f8")], align=True))
    with jaxckpt.Run(out) as run:
        run.save(0, {"x": np.frombuffer(b"SECRET!!" * 128, "u1")})
        run.save(1, {"x": records})
    assert jaxckpt.restore(out / "1")["x"].tobytes() == bytes(1024)


def test_a_very_long_first_key_is_read_from_flaxs_format(out):
    jaxckpt.save(tree := {"k" * 65_536: W}, out / "ours.msgpack")
    (out / "theirs.msgpack").write_bytes(serialization.to_bytes(tree))
    for name in ("ours.msgpack", "theirs.msgpack"):
        assert_identical(jaxckpt.restore(out / name, to="numpy"), tree)


@pytest.mark.parametrize(
    ("name", "tree"),
    [
        ("a.msgpack", 5),
        ("a.npz", {"r": np.zeros(2, [("中", "f4")])}),
        ("a.npz", {"r": np.zeros(2, [(f"field{n}", "f4") for n in range(5000)])}),
    ],
    ids=["a lone number", "the name of a field", "many fields"],
)
def test_what_could_not_be_read_back_is_not_written(out, name, tree):
    with pytest.raises(jaxckpt.UnsupportedError, match="cannot hold"):
        jaxckpt.save(tree, out / name)
    assert not list(out.iterdir())


@pytest.mark.system
@pytest.mark.parametrize(("count", "make"), [(1, np.zeros), (12, jnp.zeros)])
def test_300_mb_of_zeros_are_read_back_from_orbaxs_format(out, count, make):
    jaxckpt.save([make((300 << 20) // count, "u1") for _ in range(count)], out, format="orbax")
    found = jaxckpt.restore(out, to="numpy")
    assert sum(array.size for array in found) == 300 << 20
    assert not any(array.any() for array in found)
