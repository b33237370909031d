"""`convert --mapping`, with tables as people type and save them."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxckpt
from tests.mapping.tables import assert_same, flat, llama, numbered

TABLE = """\
# Größen come from the file.
embed = "model.embed.weight"
"blocks/norm" = "model.layers.{l}.norm.weight"
"blocks/up" = { names = "model.layers.{l}.up.weight", axes = "l f d -> l d f" }
"""
IN_SECTIONS = """
embed = 'model.embed.weight'
blocks.norm = "model.layers.{l}.norm.weight"

[blocks.up]
names = ["model.layers.{l}.up.weight"]
axes = "l f d -> l d f"  # transposed
f = 16
l = { stop = 3 }
"""
SAVED = {
    "clean": TABLE.encode(),
    "sections": IN_SECTIONS.encode(),
    "byte order mark": TABLE.encode("utf-8-sig"),
    "Windows": TABLE.replace("\n", "\r\n").encode("cp1252"),
    "PowerShell": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": TABLE.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_table_runs_both_ways_however_it_was_saved(cli, tmp_path, data):
    theirs, ours = llama()
    save_file(theirs, "in.safetensors")
    (tmp_path / "table.toml").write_bytes(data)
    cli("convert", "in.safetensors", "ours", "--mapping", "table.toml")
    assert_same(flat(jaxckpt.restore("ours")), flat(ours))
    cli("convert", "ours", "back.safetensors", "--mapping", "table.toml", "--backwards")
    assert_same(load_file("back.safetensors"), theirs)


def test_parts_and_ranges(cli, tmp_path):
    save_file(theirs := numbered("h.{}.qk", range(1, 3), 5), "in.safetensors")
    text = '["{q,k}"]\nnames = "h.{l}.qk"\naxes = "l h -> l h"\nh = [3, 2]\nl.start = 1\nl.stop = 3'
    (tmp_path / "table.toml").write_text(text)
    cli("convert", "in.safetensors", "ours", "--mapping", "table.toml")
    assert jaxckpt.restore("ours")["k"].tolist() == [w[3:].tolist() for w in theirs.values()]


def test_flips_and_repeats_run_both_ways(cli, tmp_path):
    save_file(theirs := {"w": np.arange(3)}, "in.safetensors")
    text = 'w = { names = "w", axes = "n -> (n g)", flip = "n", g = 2 }'
    (tmp_path / "table.toml").write_text(text)
    cli("convert", "in.safetensors", "ours", "--mapping", "table.toml")
    assert jaxckpt.restore("ours", to="numpy")["w"].tolist() == [2, 2, 1, 1, 0, 0]
    cli("convert", "ours", "back.safetensors", "--mapping", "table.toml", "--backwards")
    assert_same(load_file("back.safetensors"), theirs)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('w = "params.w"\nblocks/up = "x"', 'at line 2, column 7)\n  blocks/up = "x"'),
        ("w = “params.w”", "is not valid TOML"),
        ("# nothing", "has no entries"),
        ('"a/b" = "x"\na.b = "y"', "has two entries for a/b"),
        ('w = { name = "params.w" }', "w has no names"),
        ('w = { names = "params.w", via = ["abs", "abs"] }', "works in Python only"),
        ('w = { names = "{l}", l = { from = 1, to = 3 } }', "l = { start = 3, stop = 61 }"),
        ('w = { names = "params.w", l = "range(3)" }', "l='range(3)' will not do"),
        ('w = { names = "params.w", axis = "a b -> b a" }', "axis='a b -> b a' will not do"),
        ('w = { names = "params.w", flip = true }', "flip takes names of axes"),
        ("w = 3", "takes a name"),
        ('w = "param.w"', "Closest: params.w"),
        ("\0\1\2\0\0\0\xff", "is not text"),
    ],
)
def test_a_bad_table_is_named_and_nothing_is_written(cli, ckpt, tmp_path, text, complaint):
    (tmp_path / "table.toml").write_text(text, "utf-8")
    assert complaint in cli("convert", ckpt, "out", "--mapping", "table.toml", status=2).err
    assert not (tmp_path / "out").exists()


def test_a_missing_table_is_named(cli, ckpt):
    assert (
        "no mapping file at t.toml"
        in cli("convert", ckpt, "o", "--mapping", "t.toml", status=2).err
    )
    assert "--backwards needs a mapping" in cli("convert", ckpt, "o", "--backwards", status=2).err


@pytest.mark.parametrize("text", ["a." * 2000 + 'b = "w"', "a = " + "[" * 2000])
def test_a_file_that_is_nested_without_end_is_refused(cli, ckpt, tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    assert "too deeply" in cli("convert", ckpt, "out", "--mapping", "deep.toml", status=2).err
