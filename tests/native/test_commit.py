"""What a save refuses to publish, and whose files it leaves alone."""

import errno
import os
import time

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import names
from jaxckpt.stores.local import LocalStore
from tests.run.states import ELSEWHERE, MANIFEST, break_stat, content, damage, state_of
from tests.trees import assert_identical

DAY = 24 * 3600


def leave(folder, save, number, age):
    file = folder / f"{save}-0-{number}.data"
    file.write_bytes(b"1")
    os.utime(file, (time.time() - age,) * 2)
    return file


@pytest.mark.parametrize("fate", ["removed", "cut", "unreadable"])
def test_a_data_file_that_is_lost_before_the_commit_keeps_the_old_state(
    tmp_path, monkeypatch, fate
):
    jaxckpt.save(state_of(0), tmp_path)
    old, listing, struck = set(tmp_path.iterdir()), LocalStore.list, []

    def strike_and_list(store):
        with pytest.MonkeyPatch.context() as patch:
            if not struck and (new := set(tmp_path.glob("*.data")) - old):
                struck.append(file := new.pop())
                if fate == "unreadable":
                    break_stat(patch, file, errno.EIO)
                else:
                    damage(tmp_path, "remove" if fate == "removed" else "cut", file)
            return listing(store)

    monkeypatch.setattr(LocalStore, "list", strike_and_list)
    error = OSError if fate == "unreadable" else jaxckpt.CheckpointError
    with pytest.raises(error, match=r"Input/output error|nothing was committed"):
        jaxckpt.save(state_of(1), tmp_path)
    assert_identical(jaxckpt.restore(tmp_path), state_of(0))


def test_the_files_of_a_process_that_still_runs_on_this_machine_stay(tmp_path):
    theirs = leave(tmp_path, f"{names.machine()}-{os.getppid()}-{'0' * 12}", 0, 60)
    jaxckpt.save(state_of(0), tmp_path)
    assert theirs.exists()


def test_a_long_save_is_as_young_as_its_newest_file(tmp_path):
    save = f"{ELSEWHERE}-1-{'0' * 12}"
    theirs = [leave(tmp_path, save, 0, 2 * DAY), leave(tmp_path, save, 1, 60)]
    jaxckpt.save(state_of(0), tmp_path)
    assert all(file.exists() for file in theirs)


def test_a_clock_that_is_days_ahead_of_the_disks_makes_no_save_look_abandoned(
    tmp_path, monkeypatch
):
    theirs, now = leave(tmp_path, f"{ELSEWHERE}-1-{'0' * 12}", 0, 60), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3 * DAY)
    jaxckpt.save(state_of(0), tmp_path)
    assert theirs.exists()


@pytest.mark.parametrize("how", ["no data files", "a damaged manifest"])
def test_a_checkpoint_beside_the_users_files_is_still_ours(tmp_path, how):
    jaxckpt.save({"n": 1} if how == "no data files" else {"w": np.ones(3)}, tmp_path)
    if how == "a damaged manifest":
        damage(tmp_path, "manifest")
    (tmp_path / "notes.txt").write_text("mine")
    jaxckpt.save(state_of(1), tmp_path)
    assert_identical(jaxckpt.restore(tmp_path), state_of(1))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_never_saves_over_another_programs_manifest(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / MANIFEST).write_text("theirs")
    (tmp_path / "0" / "shard").write_text("theirs")
    before = content(tmp_path)
    with pytest.raises(FileExistsError, match="holds other things"), jaxckpt.Run(tmp_path) as run:
        run.save(0, state_of(0))
    assert content(tmp_path) == before


def test_a_save_that_may_not_overwrite_is_refused_before_it_writes(tmp_path, monkeypatch):
    jaxckpt.save(state_of(0), tmp_path)
    monkeypatch.setattr(LocalStore, "create", lambda *_: pytest.fail("It has begun to write."))
    with pytest.raises(FileExistsError, match="already holds a checkpoint"):
        jaxckpt.save(state_of(1), tmp_path, overwrite=False)


def test_old_files_go_only_once_the_manifest_that_replaced_them_is_durable(tmp_path, monkeypatch):
    """A save was killed between its rename and its fsync, so a loss of power may yet undo it."""
    jaxckpt.save(state_of(0), tmp_path)
    with names.new_save() as replaced:
        old = leave(tmp_path, replaced, 0, 60)
    events, sync, create = [], LocalStore.sync, LocalStore.create

    def noting(name, call):
        return lambda *given: (events.append((name, old.exists())), call(*given))[1]

    monkeypatch.setattr(LocalStore, "sync", noting("sync", sync))
    monkeypatch.setattr(LocalStore, "create", noting("create", create))
    jaxckpt.save(state_of(1), tmp_path)
    assert events[:2] == [("sync", True), ("create", False)]


def test_a_retry_that_meets_its_own_manifest_has_succeeded(tmp_path, monkeypatch):
    publish = LocalStore.publish

    def twice(*given, **options):
        publish(*given, **options)
        raise FileExistsError

    monkeypatch.setattr(LocalStore, "publish", twice)
    jaxckpt.save(state_of(0), tmp_path, overwrite=False)
    assert_identical(jaxckpt.restore(tmp_path), state_of(0))
