"""An export replaces what the user chose, and nothing more."""

import json
import os
import pickle
import shutil
import time
import zipfile

import equinox as eqx
import h5py
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from flax import serialization

import jaxckpt
from jaxckpt.cli import main
from tests.trees import assert_identical

OLD, NEW = ({name: np.full(25, n + i, "f4") for i, name in enumerate("ab")} for n in (1, 5))
INDEX = "model.safetensors.index.json"
SUFFIXES = [".safetensors", ".msgpack", ".npz"]


def content(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_holds(path, tree):
    found = jaxckpt.restore(path, to="numpy")
    assert_identical(dict(sorted(found.items())), tree)


def assert_refused(folder, path, words, **options):
    before = content(folder)
    with pytest.raises(jaxckpt.ExistsError, match=words) as caught:
        jaxckpt.save(NEW, path, **options)
    assert content(folder) == before
    return caught.value


def write_theirs(path):
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file(OLD, path)
    elif path.suffix == ".msgpack":
        path.write_bytes(serialization.to_bytes(OLD))
    else:
        np.savez(path, **OLD)


def download(folder):
    parts = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(OLD, 1)}
    for name, part in parts.items():
        safetensors.numpy.save_file({name: OLD[name]}, folder / part, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": parts}))


@pytest.fixture
def split(monkeypatch):
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "100")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_another_programs_checkpoint_is_replaced_only_with_overwrite(tmp_path, suffix):
    write_theirs(path := tmp_path / f"model{suffix}")
    error = assert_refused(tmp_path, path, "not written by jaxckpt")
    with pytest.raises(jaxckpt.ExistsError):
        jaxckpt.save_async(NEW, path).result()
    assert_holds(path, OLD)
    jaxckpt.save(NEW, path, **error.arguments)
    assert_holds(path, NEW)


@pytest.mark.parametrize("file_bytes", ["100", "1000"])
def test_a_downloaded_split_model_is_replaced_only_with_overwrite(
    tmp_path, monkeypatch, file_bytes
):
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", file_bytes)
    download(tmp_path)
    assert_refused(tmp_path, tmp_path, "not written by jaxckpt", format="safetensors")
    jaxckpt.save(NEW, tmp_path, format="safetensors", overwrite=True)
    assert_holds(tmp_path, NEW)
    assert not list(tmp_path.glob("model-0000?-of-*"))


@pytest.mark.parametrize("overwrite", [None, True, False])
@pytest.mark.parametrize("name", [*(f"model{suffix}" for suffix in SUFFIXES), INDEX])
def test_a_text_file_is_never_replaced(tmp_path, name, overwrite):
    (tmp_path / name).write_text("my notes")
    path = tmp_path / name.removesuffix(".index.json")
    assert_refused(tmp_path, path, "another kind", overwrite=overwrite)


def test_nor_is_an_archive_or_a_checkpoint_of_another_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.npz", "w") as archive:
        archive.writestr("cat.jpg", "a cat")
    jaxckpt.save(OLD, tmp_path / "flax.safetensors", format="flax")
    for name in ("photos.npz", "flax.safetensors"):
        assert_refused(tmp_path, tmp_path / name, "another kind", overwrite=True)


def test_a_link_that_leads_nowhere_stays(tmp_path):
    (tmp_path / "model.npz").symlink_to("unmounted/model.npz")
    assert_refused(tmp_path, tmp_path / "model.npz", "leads nowhere")
    assert (tmp_path / "model.npz").is_symlink()


def test_a_lone_file_is_no_manifest_by_its_name(tmp_path):
    (tmp_path / "manifest.msgpack").write_bytes(serialization.to_bytes(OLD))
    assert_refused(tmp_path, tmp_path, "no jaxckpt checkpoint")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_a_release_wrote_and_an_empty_file_are_replaced(tmp_path, repository, suffix):
    kept = repository / f"tests/compatibility/data/version1-additions/a{suffix}"
    shutil.copyfile(kept, tmp_path / f"a{suffix}")
    (tmp_path / f"empty{suffix}").touch()
    for path in tmp_path.iterdir():
        jaxckpt.save(NEW, path)
        assert_holds(path, NEW)


def test_our_index_vouches_for_parts_without_a_mark(tmp_path, split):
    jaxckpt.save(OLD, tmp_path, format="safetensors")
    for part in (parts := list(tmp_path.glob("*.safetensors"))):
        safetensors.numpy.save_file(safetensors.numpy.load_file(part), part, {"format": "pt"})
    jaxckpt.save(NEW, tmp_path, format="safetensors")
    assert_holds(tmp_path, NEW)
    assert len(parts) == 2 and not any(part.exists() for part in parts)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_was_cut_short_can_be_replaced(tmp_path, suffix):
    jaxckpt.save(OLD, path := tmp_path / f"model{suffix}")
    path.write_bytes(path.read_bytes()[:-30])
    # An npz file has our mark at its end.
    jaxckpt.save(NEW, path, overwrite=True if suffix == ".npz" else None)
    assert_holds(path, NEW)


@pytest.mark.parametrize("length", [3, 70_000])
def test_a_lone_array_in_flaxs_format_shows_who_wrote_it(tmp_path, length):
    path, values = tmp_path / "a.msgpack", np.arange(length, dtype="f4")
    path.write_bytes(serialization.to_bytes(values))
    assert_refused(tmp_path, path, "not written by jaxckpt")
    jaxckpt.save(values, path, overwrite=True)
    jaxckpt.save(-values, path)
    assert_identical(serialization.msgpack_restore(path.read_bytes()), -values)
    assert_identical(jaxckpt.restore(path, to="numpy"), -values)


def test_an_export_that_another_tool_has_added_to_is_no_longer_ours(tmp_path):
    jaxckpt.save(OLD, path := tmp_path / "a.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(OLD | {"labels": np.ones(2)}, path, metadata)
    assert_refused(tmp_path, path, "changed since")

    jaxckpt.save(OLD, path := tmp_path / "a.npz")
    with zipfile.ZipFile(path, "a") as archive, archive.open("labels.npy", "w") as member:
        np.save(member, np.ones(2))
    assert_refused(tmp_path, path, "changed since")


def test_a_file_that_arrives_during_the_export_stays(tmp_path):
    path = tmp_path / "model.safetensors"

    def arrive(values):
        if any(name.startswith(".") for name in os.listdir(tmp_path)):
            write_theirs(path)
        return values

    mapping = {"a": jaxckpt.From("a", via=(arrive, arrive))}
    with pytest.raises(jaxckpt.ExistsError, match="not written by jaxckpt"):
        jaxckpt.save({"a": NEW["a"]}, path, mapping=mapping)
    assert_holds(path, OLD)


@pytest.mark.parametrize("format", ["jaxckpt", "safetensors", "split", "flax", "npz", "orbax"])
def test_a_failure_while_arrays_are_read_leaves_the_old_export_whole(tmp_path, monkeypatch, format):
    if format == "split":
        monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "100")
        format = "safetensors"
    jaxckpt.save(OLD, path := tmp_path / "model", format=format)
    jaxckpt.save(NEW, tmp_path / "source")
    (data,) = (tmp_path / "source").glob("*.data")
    data.write_bytes(data.read_bytes().replace(NEW["b"].tobytes(), bytes(100)))
    before = content(tmp_path)
    with pytest.raises(jaxckpt.CorruptError):
        jaxckpt.convert(tmp_path / "source", path, format=format, overwrite=True)
    assert content(tmp_path) == before


@pytest.mark.parametrize(
    ("theirs", "config", "format", "name"),
    [
        ("model.safetensors", {}, "flax", "flax_model.msgpack"),
        (
            "w.safetensors",
            {"transformers_weights": "w.safetensors"},
            "safetensors",
            "model.safetensors",
        ),
    ],
)
def test_an_export_that_its_folder_would_not_give_is_refused(
    tmp_path, theirs, config, format, name
):
    write_theirs(tmp_path / theirs)
    (tmp_path / "config.json").write_text(json.dumps(config))
    error = assert_refused(tmp_path, tmp_path, "would not read", format=format, overwrite=True)
    assert str(tmp_path / name) in str(error)
    jaxckpt.save(NEW, tmp_path / name)
    assert_holds(tmp_path / name, NEW)
    assert_holds(tmp_path / theirs, OLD)


def test_so_is_one_into_a_folder_that_is_read_as_a_whole(tmp_path, repository):
    folder = shutil.copytree(repository / "tests/formats/data/torch_kinds/dcp", tmp_path / "dcp")
    assert_refused(folder, folder, "go on reading", format="safetensors")


def test_an_export_that_its_folder_prefers_is_written(tmp_path):
    write_theirs(tmp_path / "flax_model.msgpack")
    jaxckpt.save(NEW, tmp_path, format="safetensors")
    assert_holds(tmp_path, NEW)


@pytest.mark.parametrize(
    "suffix", [".pkl", ".pkl.gz", ".onnx", ".PT", ".h5", ".keras", ".eqx", ".zip", ".npy", ".gguf"]
)
def test_the_suffix_of_a_format_that_is_not_written_makes_no_folder(tmp_path, suffix):
    write_theirs(source := tmp_path / "source.npz")
    path = tmp_path / f"model{suffix}"
    with pytest.raises(jaxckpt.UnsupportedError, match="does not write"):
        jaxckpt.convert(source, path)
    with pytest.raises(jaxckpt.UnsupportedError, match="does not write") as caught:
        jaxckpt.save(OLD, path)
    assert not path.exists()
    jaxckpt.save(OLD, path, **caught.value.arguments)
    jaxckpt.save(NEW, path)
    assert_holds(path, NEW)


def test_the_ways_to_such_a_file_work(tmp_path, monkeypatch, repository, capsys):
    def advice(source, name):
        assert main(["convert", str(source), name]) == 2
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    gpu = repository / "examples/data/pylearn2_mlp_gpu.pkl"
    said = advice(gpu, "cpu.pkl")
    assert "jaxckpt rewrite" in said and "--format jaxckpt" in said
    assert main(["rewrite", str(gpu), "cpu.pkl"]) == 0
    assert_identical(jaxckpt.legacy.load("cpu.pkl").params, jaxckpt.legacy.load(gpu).params)

    jaxckpt.save(OLD, "ckpt")
    arrays = jaxckpt.restore("ckpt", to="numpy")
    assert "pickle.dump" in advice("ckpt", "a.pkl")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays))
    assert "h5py" in advice("ckpt", "a.h5")
    with h5py.File("a.h5", "w") as file:
        file.update(arrays)
    assert "shutil.make_archive" in advice("ckpt", "a.zip")
    shutil.unpack_archive(shutil.make_archive("a", "zip", "ckpt"), "unpacked")
    for name in ("a.pkl", "a.h5", "unpacked"):
        assert_holds(name, OLD)
    assert "tree_serialise_leaves" in advice("ckpt", "a.eqx")
    eqx.tree_serialise_leaves("a.eqx", jaxckpt.restore("ckpt", NEW))
    assert_identical(eqx.tree_deserialise_leaves("a.eqx", NEW), OLD)
    for name, suffix in {"a.npy": ".npz", "a.pt": ".safetensors", "a.onnx": ".safetensors"}.items():
        assert f"End the path in {suffix}" in advice("ckpt", name)
        assert main(["convert", "ckpt", name + suffix]) == 0
        assert_holds(name + suffix, OLD)


def killed_before_its_index(folder, monkeypatch):
    """Return a copy of a folder, as it is once an export has named its parts."""
    replace = os.replace

    def copy_first(draft, target):
        if str(target).endswith(INDEX):
            shutil.copytree(folder, folder.with_name("killed"), ignore=shutil.ignore_patterns(".*"))
        replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_first)
        jaxckpt.save(NEW, folder / "model.safetensors")
    return folder.with_name("killed")


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("file_bytes", "files"), [("100", 3), ("1000", 1)])
def test_the_next_export_clears_the_parts_of_one_that_was_killed(
    tmp_path, split, monkeypatch, is_first, file_bytes, files
):
    if not is_first:
        jaxckpt.save(OLD, tmp_path / "hub/model.safetensors")
    folder = killed_before_its_index(tmp_path / "hub", monkeypatch)
    assert len(os.listdir(folder)) == (2 if is_first else 5)
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", file_bytes)
    jaxckpt.save(OLD, folder / "model.safetensors", overwrite=False if is_first else None)
    assert len(os.listdir(folder)) == files
    assert_holds(folder, OLD)


def test_parts_that_may_be_wanted_are_not_cleared(tmp_path, split):
    download(tmp_path)
    (tmp_path / INDEX).unlink()
    jaxckpt.save(OLD, tmp_path / "model.safetensors")
    (tmp_path / INDEX).rename(tmp_path / "kept.safetensors.index.json")
    jaxckpt.save(OLD, tmp_path / "model.v2", format="safetensors")
    before = content(tmp_path)
    jaxckpt.save(NEW, tmp_path / "model.safetensors")
    assert before.items() < content(tmp_path).items()


def test_a_part_that_is_converted_stays(tmp_path):
    download(tmp_path)
    part = tmp_path / "model-00001-of-00002.safetensors"
    jaxckpt.convert(part, tmp_path / "model.safetensors", overwrite=True)
    assert_holds(part, {"a": OLD["a"]})


def test_an_export_whose_parts_were_cleared_commits_nothing(tmp_path, split, monkeypatch):
    link = os.link

    def overtake(draft, target):
        link(draft, target)
        if str(target).endswith("model-00001-of-00002.safetensors"):
            jaxckpt.save(OLD, tmp_path / "model.safetensors")

    monkeypatch.setattr(os, "link", overtake)
    with pytest.raises(jaxckpt.ReplacedError, match="Another export"):
        jaxckpt.save(NEW, tmp_path / "model.safetensors")
    assert_holds(tmp_path, OLD)


def test_drafts_of_another_machine_go_after_a_day(tmp_path):
    file, folder, recent = (tmp_path / f".{'0' * 16}-7-{n:012}-draft.tmp" for n in range(3))
    (folder / "d").mkdir(parents=True)
    for path in (file, recent, tmp_path / ".notes.tmp"):
        path.write_text("half")
    for path in (file, folder, tmp_path / ".notes.tmp"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    jaxckpt.save(NEW, tmp_path / "a.npz")
    assert sorted(os.listdir(tmp_path)) == [recent.name, ".notes.tmp", "a.npz"]


def test_an_orbax_checkpoint_is_replaced_only_with_overwrite_and_if_it_is_alone(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path := tmp_path / "ckpt", OLD)
    (path / "notes.txt").write_text("my notes")
    assert_refused(tmp_path, path, "something other", format="orbax", overwrite=True)
    (path / "notes.txt").unlink()
    error = assert_refused(tmp_path, path, "already exists", format="orbax")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxckpt.formats.orbax.replacing._RENAME_EXCHANGE", 1 << 20)
        assert_refused(tmp_path, path, "safely there", format="orbax", overwrite=True)
    jaxckpt.save(NEW, path, format="orbax", **error.arguments)
    assert_identical(ocp.PyTreeCheckpointer().restore(path), NEW)
    assert os.listdir(tmp_path) == ["ckpt"]


@pytest.mark.parametrize("name", ["notes.txt", "data.npz", "model.safetensors"])
def test_rewrite_replaces_another_sort_of_file_only_with_overwrite(tmp_path, name):
    (source := tmp_path / "source.pkl").write_bytes(pickle.dumps(NEW))
    path = tmp_path / name
    if path.suffix == ".txt":
        path.write_text("my notes")
    else:
        write_theirs(path)
    before = content(tmp_path)
    with pytest.raises(jaxckpt.ExistsError, match="another sort") as caught:
        jaxckpt.legacy.rewrite(source, path)
    assert content(tmp_path) == before
    jaxckpt.legacy.rewrite(source, path, **caught.value.arguments)
    jaxckpt.legacy.rewrite(source, path, OLD)
    with pytest.raises(jaxckpt.ExistsError, match="already exists"):
        jaxckpt.legacy.rewrite(source, path, overwrite=False)
    assert_identical(pickle.loads(path.read_bytes()), OLD)
