import json
import os

import numpy as np
import pytest
import safetensors.numpy

import jaxckpt
from tests.trees import assert_identical

INDEX = "model.safetensors.index.json"
FLAT = {"café.w": np.arange(25, dtype=np.float32), "head.w": np.ones(25, np.float32)}
FILES = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(FLAT, 1)}
TEXT = json.dumps({"metadata": {}, "weight_map": FILES}, indent=2, ensure_ascii=False)
OLD, NEW = ({"layers": [np.full(25, n + i, np.float32) for i in range(3)]} for n in (0, 10))


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, file in FILES.items():
        safetensors.numpy.save_file({name: FLAT[name]}, folder / file)
    (folder / INDEX).write_text(TEXT, "utf-8")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "100")


def restore(path):
    return jaxckpt.restore(path, to="numpy")


@pytest.mark.parametrize("name", ["", INDEX, "model.safetensors"])
def test_a_split_model_opens_by_its_folder_index_or_name(hub, name):
    assert_identical(restore(hub / name), FLAT)


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r", "", " \n\n\t")),
    ],
    ids=range(8),
)
def test_an_index_that_an_editor_saved_reads_the_same(hub, data):
    (hub / INDEX).write_bytes(data)
    assert_identical(restore(hub), FLAT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (TEXT.replace('"\n  }', '",\n  }').encode(), r"not valid JSON.* line [56]"),
        (TEXT.replace("head.w", "café.w").encode(), "'café.w' twice"),
        (TEXT.replace("head.w", "tail.w").encode(), "says that 'tail.w' is in"),
        (
            TEXT.replace("00002-of", "00003-of").encode(),
            "00003-of-00002.safetensors', which is mis",
        ),
        (b"[]", "weight_map"),
        (b"", "where it has nothing"),
        (b"// edited\n" + TEXT.encode(), "where it has '// edited"),
    ],
    ids=range(8),
)
def test_a_faulty_index_names_the_cause(hub, data, cause):
    (hub / INDEX).write_bytes(data)
    with pytest.raises(jaxckpt.CorruptError, match=cause):
        restore(hub)


@pytest.mark.parametrize("name", ["../private", "a/../../private", "..\\private", "{}", "link"])
def test_an_index_that_points_outside_its_folder_is_refused(hub, name):
    private = (hub / FILES["head.w"]).rename(hub.parent / "private")
    (hub / "link").symlink_to(private)
    (hub / INDEX).write_text(json.dumps({"weight_map": {"head.w": name.format(private)}}))
    with pytest.raises(jaxckpt.CorruptError, match="points outside its folder"):
        restore(hub)


def test_the_hubs_cache_of_links_is_followed(hub, tmp_path):
    model, shared = tmp_path / "cache/models--a--b", tmp_path / "cache/blobs/ab"
    for folder in (model / "snapshots/main", model / "blobs", shared):
        folder.mkdir(parents=True)
    for file in hub.iterdir():
        (model / "snapshots/main" / file.name).symlink_to(f"../../blobs/{file.name}")
        if file.suffix == ".safetensors":
            (model / "blobs" / file.name).symlink_to(file.rename(shared / file.name))
        else:
            file.rename(model / "blobs" / file.name)
    assert_identical(restore(model / "snapshots/main"), FLAT)


def test_a_git_lfs_pointer_names_its_cure(hub):
    (hub / FILES["head.w"]).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(jaxckpt.CorruptError, match="git lfs pull"):
        restore(hub)


def test_a_large_tree_is_split_as_the_hub_splits_it(tmp_path, small_files):
    jaxckpt.save(OLD, tmp_path / "model.safetensors")
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"]["total_size"] == 300
    for n, values in enumerate(OLD["layers"]):
        file = index["weight_map"][f"layers.{n}"]
        assert file == f"model-0000{n + 1}-of-00003.safetensors"
        assert_identical(safetensors.numpy.load_file(tmp_path / file), {f"layers.{n}": values})
    assert_identical(restore(tmp_path), OLD)


def test_each_form_replaces_the_other_and_leaves_nothing_behind(tmp_path, small_files):
    single = {"w": np.zeros(2)}
    for tree, files in ((single, 1), (OLD, 4), (NEW, 4), (OLD, 4), (single, 1)):
        jaxckpt.save(tree, tmp_path / "model.safetensors")
        assert_identical(restore(tmp_path), tree)
        assert len(os.listdir(tmp_path)) == files


@pytest.mark.parametrize("step", range(4))
def test_the_old_model_stays_whole_until_the_index_is_replaced(
    tmp_path, small_files, monkeypatch, step
):
    jaxckpt.save(OLD, tmp_path / "model.safetensors")
    before, calls = sorted(os.listdir(tmp_path)), iter(range(4))

    def interrupted(give_name):
        def call(*arguments):
            assert_identical(restore(tmp_path), OLD)
            if next(calls) == step:
                raise KeyboardInterrupt
            give_name(*arguments)

        return call

    for name in ("link", "replace"):
        monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
    with pytest.raises(KeyboardInterrupt):
        jaxckpt.save(NEW, tmp_path / "model.safetensors")
    assert sorted(os.listdir(tmp_path)) == before


def test_an_overwrite_deletes_only_files_that_are_named_after_it(hub):
    (hub / INDEX).write_text(json.dumps({"weight_map": {"w": "config.json"}}))
    jaxckpt.save(OLD, hub / "model.safetensors", overwrite=True)
    assert sorted(os.listdir(hub)) == ["config.json", *FILES.values(), "model.safetensors"]
