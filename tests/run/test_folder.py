"""Every call gives one answer to what a run's folder holds, and passes over nothing in silence."""

import errno
import os
import shutil

import numpy as np
import pytest

import jaxckpt
from tests.run.states import (
    ELSEWHERE,
    MANIFEST,
    assert_resumes,
    before_each_commit,
    content,
    damage,
    fill,
    folders,
    half_copy,
    hide,
    kill_save,
    state_of,
    write_orbax,
)
from tests.stores.kinds import in_memory
from tests.trees import assert_identical


@pytest.mark.parametrize("how", [errno.EIO, errno.EACCES, "dangling link"])
@pytest.mark.parametrize("what", ["2", f"2/{MANIFEST}"])
def test_a_newest_step_that_cannot_be_looked_at_is_an_error(tmp_path, monkeypatch, what, how):
    fill(tmp_path, range(3))
    hide(monkeypatch, tmp_path / what, how)
    for call in (
        lambda: jaxckpt.Run(tmp_path).resume(state_of(0)),
        lambda: jaxckpt.Run(tmp_path).save(2, state_of(2)),
        lambda: jaxckpt.Run(tmp_path).steps,
        lambda: list(jaxckpt.Run(tmp_path).follow(0)),
        lambda: jaxckpt.restore(tmp_path),
        lambda: jaxckpt.verify(tmp_path),
    ):
        with pytest.raises(OSError) as caught:
            call()
        assert not isinstance(caught.value, FileNotFoundError)
        assert caught.value.filename == str(tmp_path / what)


@pytest.mark.parametrize("how", [errno.EIO, "dangling link"])
def test_an_older_one_is_named_and_takes_no_place_among_those_kept(tmp_path, monkeypatch, how):
    fill(tmp_path, range(3))
    hide(monkeypatch, tmp_path / f"1/{MANIFEST}", how)
    with pytest.raises(OSError):
        jaxckpt.verify(tmp_path)
    assert_resumes(jaxckpt.Run(tmp_path), 2)
    with pytest.warns(UserWarning, match="Step 1 is out of reach") as caught:
        run = fill(tmp_path, [3, 4], keep_last=4)
    with pytest.warns(UserWarning, match="Step 1 is out of reach"):
        assert (run.steps, len(caught)) == ([0, 2, 3, 4], 1)


def test_rewind_removes_a_link_that_leads_nowhere(tmp_path):
    run = fill(tmp_path, [0])
    (tmp_path / "5").symlink_to(tmp_path / "nowhere")
    run.rewind(0)
    assert_resumes(run, 0)


def test_a_step_of_a_newer_format_version_is_neither_damage_nor_passed_over(tmp_path):
    from jaxckpt.native.manifest import seal

    fill(tmp_path, range(2))
    (tmp_path / "1" / MANIFEST).write_bytes(seal(b"", 2))
    for call in (lambda run: run.resume(state_of(0)), lambda run: run.save(0, state_of(0))):
        with pytest.raises(jaxckpt.UnsupportedError, match="Upgrade"):
            call(jaxckpt.Run(tmp_path))
    with pytest.warns(UserWarning, match=r"Step 1 is out of reach.*Upgrade"):
        assert jaxckpt.Run(tmp_path).steps == [0]


def test_one_unfinished_step_is_a_killed_save_that_only_verify_names(tmp_path):
    fill(tmp_path, [10])
    kill_save(tmp_path, 20)
    assert_resumes(jaxckpt.Run(tmp_path), 10)
    assert_identical(jaxckpt.restore(tmp_path), state_of(10))
    outcome = jaxckpt.verify(tmp_path)
    assert outcome.steps == (10,) and "Step 20 is unfinished" in repr(outcome)


@pytest.mark.parametrize("machine", [None, ELSEWHERE])
def test_several_unfinished_steps_are_reported_and_stay_until_they_are_deleted(tmp_path, machine):
    fill(tmp_path, [10])
    for step in ("20", "30"):
        half_copy(tmp_path / step, machine)
    with pytest.raises(jaxckpt.CorruptError, match=r"(?s)20/ .*unfinished.*30/ .*unfinished"):
        jaxckpt.verify(tmp_path)
    with pytest.warns(UserWarning, match=r"\(20, 30\), so this is step 10"):
        jaxckpt.restore(tmp_path)
    with jaxckpt.Run(tmp_path, keep_last=1) as run:
        with pytest.warns(UserWarning, match=r"\(20, 30\), so the run resumes from step 10"):
            assert_resumes(run, 10)
        for step, left in [(11, [11, 20, 30]), (25, [20, 25, 30]), (30, [20, 30])]:
            run.save(step, state_of(step))
            run.wait()
            assert folders(tmp_path) == left
        run.save(31, state_of(31))
        assert (run.steps, folders(tmp_path)) == ([31], [20, 30, 31])
        for step in (20, 30):
            run.delete(step)
    assert folders(tmp_path) == [31]


@pytest.mark.parametrize("machine", [None, ELSEWHERE])
@pytest.mark.parametrize(("killed", "step"), [(37, 36), (37, 37), (37, 38)])
def test_what_a_kill_has_left_goes_before_the_first_save(tmp_path, machine, killed, step):
    fill(tmp_path, [18, 28])
    kill_save(tmp_path, killed, machine)
    debris, left = list((tmp_path / str(killed)).iterdir()), []
    with before_each_commit(lambda _: left.extend(filter(os.path.exists, debris))):
        fill(tmp_path, [step], keep_last=2)
    assert debris and not left and folders(tmp_path) == [28, step]


def test_so_does_what_a_kill_has_left_of_a_second_save_of_the_newest_step(tmp_path):
    fill(tmp_path, [1])
    kill_save(tmp_path, 1, ELSEWHERE)
    (debris,) = tmp_path.glob(f"1/{ELSEWHERE}*")
    assert fill(tmp_path, [2]).steps == [1, 2] and not debris.exists()
    jaxckpt.verify(tmp_path)


def test_a_save_that_is_under_way_on_this_machine_is_not_debris(tmp_path):
    def start_another_job(folder):
        if folder.endswith("9"):
            (tmp_path / "9" / "seen").touch()
            before = content(tmp_path / "9")
            fill(tmp_path, [2])
            assert content(tmp_path / "9") == before

    fill(tmp_path, [1])
    with before_each_commit(start_another_job):
        jaxckpt.save(state_of(9), tmp_path / "9")
    assert (tmp_path / "9" / "seen").exists() and jaxckpt.verify(tmp_path).steps == (1, 2, 9)


@pytest.mark.parametrize("name", ["5", "checkpoint_5"])
def test_all_calls_take_orbaxs_step_if_it_is_the_newest(tmp_path, name):
    fill(tmp_path, [1])
    write_orbax(tmp_path / name, state_of(5))
    assert_resumes(jaxckpt.Run(tmp_path), 5)
    assert_identical(jaxckpt.restore(tmp_path), state_of(5))
    outcome = jaxckpt.verify(tmp_path)
    assert (outcome.steps, outcome.has_checksums) == ((1, 5), False)
    assert "Orbax wrote step 5" in repr(outcome)


def export(folder, by):
    if by == "orbax":
        write_orbax(folder, state_of(99))
    else:
        jaxckpt.save(state_of(99), folder, format="orbax")


@pytest.mark.parametrize(
    ("name", "by"),
    [("export_20261225", "jaxckpt"), ("best_seed_42", "orbax"), ("step_42", "jaxckpt")],
)
def test_an_export_beside_a_runs_steps_is_no_step(tmp_path, name, by):
    fill(tmp_path, [3])
    export(tmp_path / name, by)
    assert_resumes(run := jaxckpt.Run(tmp_path), 3)
    assert_identical(jaxckpt.restore(tmp_path), state_of(3))
    run.save(4, state_of(4))
    run.rewind(3)
    assert jaxckpt.verify(tmp_path).steps == (3,)


def test_alone_our_export_is_no_step_and_another_is_taken_with_a_warning(tmp_path):
    export(tmp_path / "export_20261225", "jaxckpt")
    assert jaxckpt.Run(tmp_path).resume(None) == (None, 0)
    export(tmp_path / "model_99", "orbax")
    with pytest.warns(UserWarning, match="model_99 is taken for step 99"):
        assert_resumes(run := jaxckpt.Run(tmp_path), 99)
    run.save(100, state_of(100))
    assert_resumes(run, 100)
    run.rewind(99)
    assert run.steps == []


FOREIGN = [
    "checkpoint_1000",
    "ckpt-1000.pkl",
    "1000.msgpack",
    "step-1000/weights",
    "checkpoint_1000.5/weights",
    "1000/model.safetensors",
    "01000/state/manifest.msgpack",
]


@pytest.mark.parametrize("file", FOREIGN)
def test_a_run_never_starts_afresh_or_goes_back_in_silence_beside_other_steps(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(b"weights")
    name = file.partition("/")[0]
    with pytest.raises(jaxckpt.UnsupportedError, match=f"has {name}, which a run cannot read"):
        jaxckpt.Run(tmp_path).resume(None)
    run = fill(tmp_path, [5])
    for call in (lambda: assert_resumes(run, 5), lambda: jaxckpt.restore(tmp_path)):
        with pytest.warns(UserWarning, match=f"has {name}, which a run cannot read"):
            call()
    assert name in repr(jaxckpt.verify(tmp_path))
    assert_resumes(fill(tmp_path, [2000], keep_last=1), 2000)
    assert (tmp_path / file).exists()


def test_orbaxs_steps_in_a_store_that_tensorstore_lacks_are_named():
    store = in_memory()
    for name in ("_CHECKPOINT_METADATA", "default/_METADATA"):
        store.child("7").publish(name, b"{}", replace=True, scratch="unused")
    with pytest.raises(jaxckpt.UnsupportedError, match="TensorStore has no driver"):
        jaxckpt.Run(store).resume(None)


def test_an_orbax_checkpoint_is_no_run(tmp_path):
    write_orbax(tmp_path / "one", state_of(1))
    with pytest.raises(FileExistsError, match="is one checkpoint"):
        jaxckpt.Run(tmp_path / "one").resume(None)


def test_an_item_of_orbaxs_that_cannot_be_looked_at_is_not_left_out(tmp_path, monkeypatch):
    write_orbax(tmp_path / "5/actor", state_of(1))
    (tmp_path / "5/actor/_CHECKPOINT_METADATA").rename(tmp_path / "5/_CHECKPOINT_METADATA")
    (tmp_path / "5/critic").symlink_to(tmp_path / "nowhere")
    for path in (tmp_path, tmp_path / "5"):
        with pytest.raises(OSError, match="critic"):
            jaxckpt.restore(path)


def test_the_users_own_files_are_no_steps(tmp_path):
    for name in ["7", "8/plot.png", "9/eval.npz", "step_10/a.png", "step_11.png", "log_12/events"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert jaxckpt.Run(tmp_path).resume(None) == (None, 0)
    assert_resumes(fill(tmp_path, [1]), 1)
    assert repr(jaxckpt.verify(tmp_path)).endswith("checksums.")


def test_a_step_is_saved_beside_a_plot(tmp_path):
    run = fill(tmp_path, [0, 1])
    (tmp_path / "2").mkdir()
    for step in (1, 2):
        (run.path(step) / "samples.png").write_text("mine")
    run.rewind(0)
    assert fill(tmp_path, [1, 2]).steps == [0, 1, 2]
    assert len(list(tmp_path.glob("*/samples.png"))) == 2


def restart(folder):
    """Return a copy of a run, about which this process knows nothing."""
    return shutil.copytree(folder, folder.with_name(folder.name + "+"))


@pytest.mark.parametrize("mark", [None, b"", b"\xff", b"99"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_step_is_hidden_from_all_until_it_is_repaired(tmp_path, restarts, mark):
    run = fill(folder := tmp_path / "run", [20, 30])
    shutil.copytree(folder / "30", tmp_path / "backup")
    damage(folder / "30")
    with pytest.warns(UserWarning, match="Step 30 is damaged"):
        assert_resumes(run, 20)
    run.save(25, state_of(25))
    run.wait()
    (file,) = folder.glob("30/.damaged-*")
    if mark is not None:
        file.write_bytes(mark)  # Earlier releases leave it empty.
    run = jaxckpt.Run(folder := restart(folder) if restarts else folder, keep_last=2)
    assert run.steps == [20, 25]
    with pytest.warns(UserWarning, match="Step 30 is damaged, so this is step 25"):
        assert_identical(jaxckpt.restore(folder), state_of(25))
    shutil.copytree(tmp_path / "backup", folder / "30", dirs_exist_ok=True)
    assert run.steps == [20, 25, 30]
    assert_identical(jaxckpt.restore(folder), state_of(30))
    for step, left in [(31, [30, 31]), (32, [31, 32])]:
        run.save(step, state_of(step))
        run.wait()
        assert folders(folder) == left and not list(folder.glob("*/.damaged-*"))


def test_a_step_that_is_repaired_while_the_run_goes_on_is_pruned(tmp_path):
    fill(folder := tmp_path / "run", [1, 2])
    shutil.copytree(folder / "2", tmp_path / "backup")
    damage(folder / "2")
    with jaxckpt.Run(folder, keep_last=1) as run:
        with pytest.warns(UserWarning, match="Step 2 is damaged"):
            assert_resumes(run, 1)
        run.save(3, state_of(3))
        assert (run.steps, folders(folder)) == ([3], [2, 3])
        shutil.copytree(tmp_path / "backup", folder / "2", dirs_exist_ok=True)
        run.save(4, state_of(4))
    assert folders(folder) == [4]


def test_restore_passes_over_a_damaged_manifest_as_run_steps_does(tmp_path):
    fill(tmp_path, [1, 2])
    damage(tmp_path / "2", "manifest")
    with pytest.warns(UserWarning, match="Step 2 is damaged, so this is step 1"):
        assert_identical(jaxckpt.restore(tmp_path), state_of(1))
    damage(tmp_path / "1", "manifest")
    with pytest.raises(jaxckpt.CorruptError, match=f"2/{MANIFEST}"):
        jaxckpt.restore(tmp_path)


def test_follow_says_once_what_it_passes_over(tmp_path, caplog):
    fill(tmp_path, [1, 2])
    damage(tmp_path / "2", "manifest")
    assert list(jaxckpt.Run(tmp_path).follow(0.2)) == [1]
    assert caplog.text.count("Step 2 is damaged") == 1


@pytest.mark.parametrize("target", ["run/9", "run/8", "link"])
def test_convert_never_writes_over_a_step_of_its_source(tmp_path, target):
    fill(tmp_path / "run", [8, 9])
    (tmp_path / "link").symlink_to(tmp_path / "run/9")
    before = content(tmp_path)
    with pytest.raises(FileExistsError, match="a step of the source"):
        jaxckpt.convert(tmp_path / "run", tmp_path / target, at="w", overwrite=True)
    with pytest.raises(FileExistsError, match="the source itself"):
        jaxckpt.convert(tmp_path / "run/9" / MANIFEST, tmp_path / "link", at="w", overwrite=True)
    assert content(tmp_path) == before


def test_convert_never_writes_over_a_part_of_its_source(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", "100")
    jaxckpt.save({"a": np.ones(10), "b": np.ones(10)}, tmp_path, format="safetensors")
    with pytest.raises(FileExistsError, match="the source itself"):
        jaxckpt.convert(tmp_path, min(tmp_path.glob("*.safetensors")), select="b", overwrite=True)
