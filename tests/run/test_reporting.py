"""What a run says of its steps is what the folder holds at that moment."""

import errno
import itertools
import os
import threading

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores.local import LocalReader
from tests.run.states import (
    ELSEWHERE,
    MANIFEST,
    assert_resumes,
    before_data_is_first_opened,
    damage,
    fill,
    half_copy,
    hide,
    slow_disk,
    state_of,
    unfinish,
)
from tests.stores.kinds import in_memory

BEST = {"keep_best": ("loss", "min"), "keep_last": 9}


def make_old(run):
    """A run remembers only the steps whose folders have not changed for some seconds."""
    for step in run.iterdir():
        os.utime(step, (1e9, 1e9))


def give_loss(step, loss):
    jaxckpt.save(state_of(0), step, metadata={"metrics": {"loss": loss}})


def metrics_of(run, step):
    return jaxckpt.inspect(run.path(step)).metadata["metrics"]


@pytest.mark.parametrize("age", ["old", "within the clock's tick", "a bucket's, with no time"])
def test_a_step_that_is_replaced_is_read_again(tmp_path, age):
    folder = in_memory() if "bucket" in age else tmp_path
    run = fill(folder, range(2), **BEST)
    if age == "old":
        make_old(tmp_path)
    assert run.best == 0
    if age == "within the clock's tick":
        before = (tmp_path / "1").stat()
        give_loss(tmp_path / "1", -1)
        os.utime(tmp_path / "1", ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        give_loss(folder.child("1") if "bucket" in age else tmp_path / "1", -1)
    assert run.best == 1


@pytest.mark.parametrize("how", ["flip", "manifest"])
def test_an_old_step_that_is_damaged_and_repaired_in_place_goes_and_comes_back(tmp_path, how):
    run = fill(tmp_path, range(2))
    make_old(tmp_path)
    sound = {file: file.read_bytes() for file in (tmp_path / "1").iterdir()}
    if how == "flip":
        assert run.steps == [0, 1]
    damage(tmp_path / "1", how)
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert_resumes(run, 0)
    assert run.steps == [0]
    for file, data in sound.items():
        file.write_bytes(data)
    assert run.steps == [0, 1]


def test_a_new_step_does_not_inherit_the_metrics_of_the_one_before(tmp_path):
    fill(tmp_path, [0])
    run = jaxckpt.Run(tmp_path)
    run.save(1, state_of(1))
    assert metrics_of(run, 1) == {}


@pytest.mark.parametrize(
    "loss", ["0", None, True, [0], 10**400, 1j], ids=lambda v: type(v).__name__
)
def test_what_is_no_real_number_in_a_plain_checkpoint_is_no_metric(tmp_path, loss):
    give_loss(tmp_path / "0", loss)
    assert jaxckpt.Run(tmp_path, **BEST).best is None
    assert fill(tmp_path, [5], **BEST).best == 5


@pytest.mark.parametrize(
    "ask",
    [
        lambda run: run.path(1).joinpath(MANIFEST).exists(),
        lambda run: list(run.follow(0)) == [0, 1],
        lambda run: run.steps == [0, 1],
    ],
    ids=["path", "follow", "steps"],
)
def test_a_question_waits_for_the_save_in_the_background(tmp_path, ask):
    run = fill(tmp_path, [0])
    with slow_disk() as release:
        run.save(1, state_of(1))
        threading.Timer(0.1, release.set).start()
        assert ask(run)


@pytest.mark.parametrize("call", ["resume", "save", "rewind"])
def test_a_run_waits_for_the_pending_save_of_another_in_this_process(tmp_path, call):
    first, second = fill(tmp_path, [0]), jaxckpt.Run(tmp_path)
    with slow_disk() as release:
        first.save(5, state_of(5))
        threading.Timer(0.1, release.set).start()
        if call == "resume":
            assert_resumes(second, 5)
        elif call == "rewind":
            second.rewind(0)
        else:
            with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
                second.save(1, state_of(1))
    first.wait()
    assert second.steps == ([0] if call == "rewind" else [0, 5])


def test_after_another_jobs_rewind_only_the_steps_that_are_left_are_weighed(tmp_path):
    run = fill(tmp_path, [0, 1, 8, 9], keep_every=1, keep_best=("loss", "max"))
    jaxckpt.Run(tmp_path).rewind(1)
    assert run.save(2, state_of(2), metrics={"loss": 2})
    assert (run.steps, run.best) == ([0, 1, 2], 2)


def test_a_call_that_saves_nothing_is_refused_below_the_runs_own_step(tmp_path):
    run = fill(tmp_path, [10], every=10)
    assert not run.save(11, state_of(11))
    with pytest.raises(jaxckpt.MismatchError, match="already has step 10"):
        run.save(3, state_of(3))


def test_a_later_step_of_a_newer_format_is_not_saved_below(tmp_path, monkeypatch):
    fill(tmp_path, [5])

    def unsupported(*_, **__):
        raise jaxckpt.UnsupportedError("It needs a package that is not installed.")

    monkeypatch.setattr(LocalReader, "read", unsupported)
    with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
        jaxckpt.Run(tmp_path).save(1, state_of(1))


def test_an_older_step_that_cannot_be_looked_at_stops_neither_a_save_nor_a_follower(
    tmp_path, monkeypatch
):
    fill(tmp_path, [0])
    hide(monkeypatch, tmp_path / "0", errno.EIO)
    assert list(fill(tmp_path, [1]).follow(0)) == [1]


def test_resume_starts_again_if_the_writer_moves_on_meanwhile(tmp_path):
    fill(tmp_path, range(2))
    with before_data_is_first_opened(lambda: fill(tmp_path, [2], keep_last=1), tmp_path / "1"):
        assert_resumes(jaxckpt.Run(tmp_path), 2)


def test_resume_does_not_fall_back_from_a_step_that_is_there_and_needs_something_absent(tmp_path):
    with jaxckpt.Run(tmp_path) as run:
        run.save(0, np.zeros(3, "i4"))  # Falling back to this would be a mismatch.
        run.save(1, np.ones(2, "i4"))
    tries = itertools.count()

    def absent(*_):
        assert next(tries) < 5
        raise jaxckpt.NotFoundError("There is no such device.")

    with pytest.raises(jaxckpt.NotFoundError, match="no such device"):
        jaxckpt.Run(tmp_path).resume(np.zeros(2, "i4"), to=absent)


def test_after_a_mismatch_resume_names_the_step_to_go_on_from(tmp_path):
    with pytest.raises(jaxckpt.MismatchError, match=r"go on from step 8\.$"):
        fill(tmp_path, [7]).resume({"other": 1})


def test_a_folder_in_the_manifests_place_is_damage(tmp_path):
    run = fill(tmp_path, range(2))
    unfinish(tmp_path / "1")
    (tmp_path / "1" / MANIFEST).mkdir()
    assert run.steps == [0]
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert_resumes(run, 0)


def test_unfinished_steps_are_counted_beside_plots_and_leases_are_not(tmp_path):
    run = fill(tmp_path, [0])
    for step in (1, 2):
        half_copy(tmp_path / str(step))
        (tmp_path / f"{step}/plot.png").touch()
    for step in (3, 4):
        (tmp_path / str(step)).mkdir()
        (tmp_path / f"{step}/{ELSEWHERE}-1-{'0' * 12}-lease.tmp").touch()
    with pytest.warns(UserWarning, match=r"2 steps with data but no .* \(1, 2\)"):
        assert_resumes(run, 0)


def test_a_copy_of_a_step_under_another_name_is_never_taken_for_one(tmp_path):
    run = fill(tmp_path, [1])
    jaxckpt.save(state_of(9), tmp_path / "step_9")
    with pytest.warns(UserWarning, match="step_9, which a run cannot read"):
        assert_resumes(run, 1)
    assert run.steps == [1]


def test_retention_names_an_older_step_that_is_a_link_to_nowhere(tmp_path):
    (tmp_path / "0").symlink_to(tmp_path / "nowhere")
    with pytest.warns(UserWarning, match="cannot be weighed.* Step 0 is out of reach"):
        fill(tmp_path, [1], keep_last=1)


def test_our_export_is_a_step_under_a_steps_own_name_and_none_under_another(tmp_path):
    fill(tmp_path, range(2))
    unfinish(tmp_path / "0")
    jaxckpt.save(state_of(9), tmp_path / "step_9", format="orbax")
    assert_resumes(jaxckpt.Run(tmp_path), 1)
    jaxckpt.save(state_of(5), tmp_path / "5", format="orbax")
    assert_resumes(jaxckpt.Run(tmp_path), 5)


def test_a_plot_beside_the_debris_of_a_killed_save_does_not_block_its_step(tmp_path):
    fill(tmp_path, range(2))
    unfinish(tmp_path / "1")
    (tmp_path / "1/plot.png").touch()
    assert_resumes(fill(tmp_path, [1]), 1)


def test_a_job_that_has_saved_nothing_yet_does_not_save_over_anothers_new_step(tmp_path):
    run = jaxckpt.Run(tmp_path, every=10)
    assert not run.save(9, state_of(9))
    fill(tmp_path, [10])
    with pytest.raises(jaxckpt.MismatchError, match="already has step 10"):
        run.save(10, state_of(10))


def test_a_checkpoint_saved_to_a_runs_own_folder_does_not_hide_its_steps(tmp_path):
    jaxckpt.save(state_of(9), tmp_path)
    jaxckpt.save(state_of(1), tmp_path / "1")
    assert_resumes(jaxckpt.Run(tmp_path), 1)
