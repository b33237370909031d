import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax import ShapeDtypeStruct

import jaxckpt
from tests.trees import assert_identical

MARK = b"U" * 64


def marked():
    return np.frombuffer(MARK * (1 << 14), "uint8")


def flip_mark(folder):
    """Change one byte of the `marked` array, and return the name of its file."""
    file = next(one for one in folder.glob("*.data") if MARK in one.read_bytes())
    file.write_bytes(file.read_bytes().replace(MARK, b"T" + MARK[1:], 1))
    return file.name


def test_inspect_describes_a_checkpoint_without_its_data(tmp_path):
    params = {"w": jnp.ones((3, 4), jnp.bfloat16)}
    state = {"params": params, "opt": optax.adam(0.1).init(params), "key": jax.random.key(0)}
    jaxckpt.save(state | {"step": 7}, tmp_path, metadata={"lr": 0.1})
    for file in tmp_path.glob("*.data"):
        file.unlink()
    found = jaxckpt.inspect(tmp_path)
    assert found.tree == jax.eval_shape(lambda: state) | {"step": 7}
    assert (found.format, found.metadata, found.nbytes) == ("jaxckpt", {"lr": 0.1}, 3 * 24 + 4 + 8)


def test_the_inspected_tree_is_a_template(tmp_path):
    state = {"w": jnp.arange(3.0), "weak": jnp.asarray(1.0), "key": jax.random.key(3), "n": 2}
    jaxckpt.save(state, tmp_path)
    assert_identical(jaxckpt.restore(tmp_path, like=jaxckpt.inspect(tmp_path).tree), state)


def test_an_inspection_prints_as_a_table_with_a_tie_counted_once(tmp_path):
    tied = np.ones((100, 5), "float32")
    jaxckpt.save({"embed": tied, "head": {"w": tied}, "step": 7}, tmp_path)
    found = jaxckpt.inspect(tmp_path)
    assert repr(found).splitlines() == [
        "jaxckpt checkpoint: 1 array, 500 values, 2 kB",
        "  embed    float32[100,5]",
        "  head/w   float32[100,5]   tied to embed",
        "  step     7",
    ]
    cells = re.findall("<code>(.*?)</code>", found._repr_html_())
    assert cells[1:10:3] == ["leaf", "embed", "head/w"]


@pytest.mark.parametrize(("leaves", "end"), [(0, "0 B"), (100, "and 60 more")])
def test_an_empty_or_a_long_inspection_prints_briefly(tmp_path, leaves, end):
    jaxckpt.save(list(range(leaves)), tmp_path)
    assert str(jaxckpt.inspect(tmp_path)).endswith(end)
    assert end in jaxckpt.inspect(tmp_path)._repr_html_()


def test_inspect_reads_other_formats_and_legacy_models(tmp_path, repository):
    path = tmp_path / "weights"
    safetensors.numpy.save_file({"h.0": np.ones(3, "float16")}, path, metadata={"by": "peer"})
    found = jaxckpt.inspect(path)
    assert found.tree == {"h.0": ShapeDtypeStruct((3,), "float16")}
    assert (found.format, found.metadata, found.nbytes) == ("safetensors", {"by": "peer"}, 6)
    found = jaxckpt.inspect(repository / "tests/legacy/data/cases/pylearn2-dae-gpu/model.pkl")
    assert (found.format, found.nbytes) == ("pylearn2", 149 * 4)
    assert re.search(r"weights +float32\[14,9\] +W\n?", str(found))


def test_verify_accepts_a_sound_checkpoint(tmp_path):
    jaxckpt.save({"w": np.ones(250)}, tmp_path)
    found = jaxckpt.verify(tmp_path)
    assert (found.has_checksums, str(found)) == (True, "Sound: all 2 kB match their checksums.")


@pytest.mark.parametrize("name", ["w", 'a/"b"\\', "\x1b\n"])
def test_verify_names_the_damage_and_its_advice_restores_the_rest(tmp_path, name):
    sound = {"before": np.arange(1 << 17), "after": np.arange(5)}
    jaxckpt.save({"before": sound["before"], name: marked(), "after": sound["after"]}, tmp_path)
    file = flip_mark(tmp_path)
    with pytest.raises(jaxckpt.CorruptError, match=r"is damaged \(1 leaf\)") as caught:
        jaxckpt.verify(tmp_path)
    assert f"{file}   fails its checksum" in str(caught.value)
    advice = ast.literal_eval(str(caught.value).partition("select=")[2].removesuffix("."))
    assert_identical(jaxckpt.restore(tmp_path, select=advice), sound)


def test_verify_names_every_leaf_of_a_missing_file(tmp_path):
    jaxckpt.save({f"leaf{n}": np.full(3, n) for n in range(50)}, tmp_path)
    (file,) = tmp_path.glob("*.data")
    file.unlink()
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(tmp_path)
    assert re.findall(rf"leaf(\d+) +{file.name} +is missing", str(caught.value)) == [
        str(n) for n in range(50)
    ]


def test_verify_checks_every_step_of_a_run(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        for step in range(3):
            run.save(step, {"w": marked()})
    assert jaxckpt.verify(tmp_path).steps == (0, 1, 2)
    file = flip_mark(tmp_path / "0")
    (tmp_path / "1/manifest.msgpack").write_bytes(b"")
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(tmp_path)
    assert f"0/{file}" in str(caught.value)
    assert "1/manifest.msgpack" in str(caught.value)
    assert jaxckpt.verify(tmp_path / "2").nbytes == 1 << 20


def test_verify_says_when_a_format_has_no_checksums_and_still_finds_a_cut(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.ones(100)}, path)
    assert not jaxckpt.verify(path).has_checksums
    assert "has no checksums" in str(jaxckpt.verify(path))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(jaxckpt.CorruptError, match="cut short"):
        jaxckpt.verify(path)


def test_verify_uses_the_checksums_of_an_npz(tmp_path):
    path = tmp_path / "model.npz"
    np.savez(path, sound=np.ones(3), hurt=marked())
    path.write_bytes(path.read_bytes().replace(MARK, b"T" + MARK[1:], 1))
    with pytest.raises(jaxckpt.CorruptError, match=r"\(1 leaf\)\n  hurt "):
        jaxckpt.verify(path)


@pytest.mark.parametrize("look", [jaxckpt.inspect, jaxckpt.verify])
def test_a_folder_without_a_checkpoint_is_not_found(tmp_path, look):
    (tmp_path / "5").mkdir()
    with pytest.raises(jaxckpt.NotFoundError):
        look(tmp_path)


@pytest.mark.parametrize("name", ["own", "model.npz"])
def test_statistics_are_there_by_path_only_if_asked_for(tmp_path, name):
    tied = np.array([3, -4, np.nan, np.inf], "f4")
    jaxckpt.save({"a": {"w": tied, "v": tied}, "none": np.ones(0), "step": 1}, tmp_path / name)
    stats = jaxckpt.inspect(tmp_path / name, stats=True).stats
    assert set(stats) == {"a/w", "a/v", "none"} and stats["none"].mean is None
    assert stats["a/v"] == jaxckpt.Statistics(min=-4, max=3, mean=-0.5, norm=5, nans=1, infs=1)
    with pytest.raises(jaxckpt.UnsupportedError, match="stats=True"):
        _ = jaxckpt.inspect(tmp_path / name).stats


def test_select_narrows_the_tree_the_totals_and_the_statistics(tmp_path):
    tied = np.ones(4, "f4")
    jaxckpt.save({"embed": tied, "head": tied, "opt": [np.ones(9), 7], "step": 3}, tmp_path)
    found = jaxckpt.inspect(tmp_path, stats=True, select=["head", "opt/1"])
    assert found.tree == {"head": jax.ShapeDtypeStruct((4,), "f4"), "opt": {1: 7}}
    assert (found.nbytes, list(found.stats), found.stats["head"].norm) == (16, ["head"], 2)
    for shown in (repr(found), found._repr_html_()):
        assert "1 array, 4 values, 16 B" in shown and "embed" not in shown
    assert jaxckpt.inspect(tmp_path, select="!opt").nbytes == 16
    for select, text in [("hed", "matches nothing"), ("!*", "leaves nothing"), ([], "is empty")]:
        with pytest.raises(jaxckpt.MismatchError, match=text):
            jaxckpt.inspect(tmp_path, select=select)


@pytest.mark.parametrize("select", ["h.0.w", "h/0/w", "!*.b"])
def test_select_takes_flat_names_in_either_form(tmp_path, select):
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"h.0.w": np.ones(2), "h.0.b": np.ones(3)}, path)
    found = jaxckpt.inspect(path, stats=True, select=select)
    assert (list(found.tree), list(found.stats), found.nbytes) == (["h.0.w"], ["h.0.w"], 16)
