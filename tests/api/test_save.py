"""`save` and `restore` as a program meets them: paths, surroundings and bad input."""

import asyncio
import errno
import os
import shutil

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_128_digest

import jaxckpt
from tests.processes import run
from tests.trees import assert_identical

STATE = {"w": np.arange(1000, dtype="f4"), "b": np.ones(3, "f4")}


@pytest.fixture
def saved(tmp_path):
    jaxckpt.save(STATE, tmp_path / "saved")
    return tmp_path / "saved"


def test_relative_path_is_resolved_at_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    future = jaxckpt.save_async(STATE, "runs/a")
    monkeypatch.chdir(tmp_path.parent)
    future.result()
    assert_identical(jaxckpt.restore(f"{tmp_path.name}/runs/a/"), STATE)


def test_calls_work_inside_a_running_event_loop(tmp_path):
    async def main():
        jaxckpt.save(STATE, tmp_path / "a")
        await asyncio.wrap_future(jaxckpt.save_async(STATE, tmp_path / "b"))
        return [jaxckpt.restore(tmp_path / name) for name in "ab"]

    assert_identical(asyncio.run(main()), [STATE, STATE])


def test_library_is_quiet_and_loads_no_heavy_dependency(tmp_path):
    code = """
        import logging, os, signal, sys, threading
        import jax, numpy as np

        def surroundings():
            handlers = [signal.getsignal(s) for s in (signal.SIGTERM, signal.SIGINT)]
            return dict(os.environ), dict(jax.config.values), handlers, logging.root.handlers[:]

        before, loaded = surroundings(), set(sys.modules)
        from jaxckpt import *
        save({"w": np.ones(2)}, sys.argv[1])
        restore(sys.argv[1])
        assert surroundings() == before and threading.active_count() == 1
        heavy = {"orbax", "flax", "h5py", "safetensors", "zstandard", "rich", "typer", "obstore"}
        assert not (found := heavy & (set(sys.modules) - loaded)), found
        logging.basicConfig(stream=sys.stdout, format="mine: %(message)s", level=logging.INFO)
        logging.info("hello")
    """
    assert run(code, tmp_path) == "mine: hello\n"


def test_checkpoint_can_be_copied_and_the_original_deleted(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "copy")
    shutil.rmtree(saved)
    assert_identical(jaxckpt.restore(tmp_path / "copy"), STATE)


def test_overwrite_leaves_only_the_new_files_and_the_users_own(saved):
    (saved / "notes.txt").write_text("mine")
    jaxckpt.save([np.ones(2)], saved)
    assert sorted(file.suffix for file in saved.iterdir()) == [".data", ".msgpack", ".txt"]
    assert_identical(jaxckpt.restore(saved), [np.ones(2)])


def test_overwrite_can_be_refused(saved):
    with pytest.raises(FileExistsError, match="already holds"):
        jaxckpt.save([], saved, overwrite=False)
    assert_identical(jaxckpt.restore(saved), STATE)


def test_other_peoples_files_are_never_a_target(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for target in (tmp_path, tmp_path / "thesis.tex", tmp_path / "thesis.tex" / "under"):
        with pytest.raises(jaxckpt.CheckpointError, match=r"thesis\.tex"):
            jaxckpt.save(STATE, target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_missing_path_and_other_folders_each_have_their_error(saved, tmp_path):
    with pytest.raises(jaxckpt.NotFoundError, match="does not exist"):
        jaxckpt.restore(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="not a checkpoint: it holds saved"):
        jaxckpt.restore(tmp_path)
    (saved / "manifest.msgpack").unlink()
    with pytest.raises(jaxckpt.NotFoundError, match="did not finish"):
        jaxckpt.restore(saved)


def test_cut_data_file_names_the_leaf_and_spares_the_others(saved):
    (data,) = saved.glob("*.data")
    os.truncate(data, data.stat().st_size - 1)
    with pytest.raises(jaxckpt.CorruptError, match="holds b, is cut short"):
        jaxckpt.restore(saved)
    assert_identical(jaxckpt.restore(saved, select="!b"), {"w": STATE["w"]})


def test_newer_format_version_asks_for_an_upgrade(saved):
    envelope = msgpack.unpackb((saved / "manifest.msgpack").read_bytes())
    envelope |= {"version": 2, "checksum": xxh3_128_digest(envelope["body"], seed=2)}
    (saved / "manifest.msgpack").write_bytes(msgpack.packb(envelope))
    with pytest.raises(jaxckpt.UnsupportedError, match=r"version 2.*Upgrade"):
        jaxckpt.restore(saved)


def test_full_disk_is_an_oserror_with_the_path_and_keeps_the_old_checkpoint(saved, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = sorted(saved.iterdir())
    with monkeypatch.context() as patch, pytest.raises(OSError, match=str(saved)) as caught:
        patch.setattr(os, "write", full)
        jaxckpt.save([np.ones(5)], saved)
    assert caught.value.errno == errno.ENOSPC
    assert sorted(saved.iterdir()) == before
    assert_identical(jaxckpt.restore(saved), STATE)


def test_swapped_arguments_are_explained(saved):
    with pytest.raises(TypeError, match=r"save\(state, path\)"):
        jaxckpt.save(saved, STATE)
    with pytest.raises(TypeError, match=r"restore\(path, like\)"):
        jaxckpt.restore(STATE, saved)
