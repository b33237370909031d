"""A run with a local tier, on one host. A job that is left without a `with` block has crashed."""

import contextlib
import errno
import gc
import os
import shutil
import signal
import stat
import threading
import time
import warnings
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import CheckpointWarning
from jaxckpt.localtier.folder import PrivateStore
from jaxckpt.run import tiered_saver
from tests.hints.hint import Hint
from tests.run.states import (
    assert_resumes,
    before_each_commit,
    content,
    curve,
    damage,
    folders,
    save,
    state_of,
)
from tests.trees import assert_identical


class Places:
    def __init__(self, root):
        self.root, self.durable, self.local = root, root / "run", root / "local"

    def run(self, host=None, **options):
        options = {"every": 10, "local_every": 2} | options
        return jaxckpt.Run(self.durable, local=self.root / (host or "local"), **options)

    def crash_after(self, last, host=None, offset=0, **options):
        run = self.run(host, **options)
        _, start = run.resume(state_of(0))
        for step in range(start, last + 1):
            run.save(step, state_of(step + offset), metrics={"loss": step})
        run.wait()
        return run

    def steps(self):
        return sorted(int(path.name.split("-")[0]) for path in self.local.glob("*.local/*"))

    def step(self, number):
        (folder,) = self.local.glob(f"*.local/{number}-*")
        return folder


@pytest.fixture
def places(tmp_path):
    return Places(tmp_path)


@contextlib.contextmanager
def held_uploads():
    """Yield an event that is set once an upload has come to its commit, and one that ends that."""
    has_begun, release = threading.Event(), threading.Event()

    def hold(_):
        has_begun.set()
        assert release.wait(60)

    with before_each_commit(hold):
        try:
            yield has_begun, release
        finally:
            release.set()


def failing_uploads(error=None):
    def fail(folder):
        raise error or OSError(errno.EIO, "The bucket is away", folder)

    return before_each_commit(fail)


@contextlib.contextmanager
def full_local_disk():
    def refuse(store, *_):
        raise OSError(errno.ENOSPC, "No space left on device", store.location)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateStore, "create", refuse, raising=False)
        yield


def until_idle(run):
    """Let the saves end without `wait`, which would raise a failure that stands."""
    assert run.steps is not None


# --- Saving and resuming ---


def test_save_and_due_answer_for_either_tier_and_all_else_for_durable_steps(places):
    saved = []
    run = places.run(on_save=lambda one: saved.append(one.step), keep_best=("loss", "max"))
    for step in range(15):
        assert run.due(step) == (step % 2 == 0)
        assert run.save(step, state_of(step), metrics={"loss": step}) == (step % 2 == 0)
    run.wait()
    assert (run.steps, run.latest, run.best, saved) == ([10], 10, 10, [0, 10])
    assert curve(run) == {0: 0, 10: 10} and list(run.follow(timeout=0)) == [10]
    assert_identical(jaxckpt.restore(run), state_of(10))
    assert places.steps() == [12, 14]
    assert_resumes(places.run(), 14)


def test_a_step_that_is_in_both_tiers_is_read_from_the_local_one(places):
    places.crash_after(10)
    damage(places.durable / "10")
    assert_resumes(places.run(), 10)


def test_a_newer_durable_step_wins(places):
    places.crash_after(4)
    jaxckpt.save(state_of(7), places.durable / "7")
    assert_resumes(places.run(), 7)


def test_a_local_step_stands_in_for_durable_ones_that_are_all_damaged(places):
    places.crash_after(4)
    damage(places.durable / "0", "manifest")
    assert_resumes(places.run(), 4)


def test_the_later_of_two_saves_of_one_step_is_taken(places):
    run = places.run(every=timedelta(hours=1), local_every=1)
    run.save(3, state_of(8), force=True)
    save(run, 3)
    assert_resumes(places.run(), 3)
    with run:
        pass
    assert_identical(jaxckpt.restore(run), state_of(3))


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"incremental": True}])
def test_every_kind_of_leaf_comes_back_from_both_tiers(places, options):
    grid = Mesh(np.array(jax.devices("cpu")).reshape(2, 4), ("x", "y"))
    sharding = NamedSharding(grid, PartitionSpec("x", "y"))
    large = jnp.arange(2048 * 1024, dtype="f4").reshape(2048, 1024)
    state = {
        "sharded": jnp.array(large, device=sharding),
        "half": jnp.full(5, jnp.nan, "bfloat16"),
        "swapped": np.arange(5, dtype=">i4"),
        "empty": np.zeros((0, 3)),
        "own": jaxckpt.PerProcess(np.arange(3)),
        "text": "words",
    }
    run = places.run(**options)
    for step in (0, 10, 12):
        run.save(step, state)
    run.wait()
    for found in (places.run().resume(state)[0], jaxckpt.restore(run, state)):
        assert_identical(found.pop("own").value, np.arange(3))
        assert_identical(found, {name: state[name] for name in found})


def test_a_resume_alone_changes_nothing(places):
    places.crash_after(14)
    before = content(places.root)
    with places.run() as run:
        assert_resumes(run, 14)
    assert content(places.root) == before


def test_a_block_that_ends_normally_makes_its_last_step_durable_and_clears_up(places):
    places.local.mkdir()
    (places.local / "notes.txt").write_text("mine")
    with places.run() as run:
        for step in range(6):
            run.save(step, state_of(step), metrics={"loss": step}, metadata={"epoch": 1})
        run.report(4, {"accuracy": 0.5})
    assert run.steps == [0, 4] and os.listdir(places.local) == ["notes.txt"]
    stored = {"step": 4, "metrics": {"accuracy": 0.5, "loss": 4}, "epoch": 1}
    assert jaxckpt.inspect(run).metadata == stored
    assert_resumes(places.run(), 4)
    with run:
        run.save(6, state_of(6))
    assert run.steps == [0, 4, 6]


def test_a_resume_after_the_last_save_does_not_keep_it_from_becoming_durable(places):
    with places.run() as run:
        for step in range(6):
            run.save(step, state_of(step))
        assert_resumes(run, 4)
    assert run.steps == [0, 4] and places.steps() == []


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("weights", [4, 99])
def test_a_local_step_that_is_saved_again_keeps_its_scores_only_with_its_weights(
    places, weights, force, crashes
):
    run = places.crash_after(4)
    run.report(4, {"accuracy": 0.5})
    if crashes:
        assert_resumes(run := places.run(), 4)
    with run:
        run.save(4, state_of(weights), metrics={"new": 1}, force=force)
    kept = {"loss": 4, "accuracy": 0.5} if weights == 4 else {}
    assert jaxckpt.inspect(run).metadata["metrics"] == kept | {"new": 1}
    assert_identical(jaxckpt.restore(run), state_of(weights))


def test_a_new_run_in_the_same_process_waits_for_a_local_save(places, monkeypatch):
    run, sync = places.crash_after(2), PrivateStore.sync
    monkeypatch.setattr(PrivateStore, "sync", lambda store: time.sleep(0.1) or sync(store))
    run.save(4, state_of(4))
    assert_resumes(places.run(), 4)


def test_at_sigterm_one_runs_upload_does_not_hold_up_anothers_save(places):
    first, second = places.run(), jaxckpt.Run(places.root / "second", local=places.root / "own")
    with pytest.raises(SystemExit), held_uploads() as (_, release), first, second:
        signal.raise_signal(signal.SIGTERM)
        assert first.save(1, state_of(1)) and not (places.durable / "1/manifest.msgpack").exists()
        release.set()
        try:
            second.save(1, state_of(1))
        finally:
            assert len(list(places.root.glob("*/1/manifest.msgpack"))) == 2


def test_a_block_that_fails_leaves_its_local_steps(places):
    with pytest.raises(KeyError), places.run() as run:
        for step in range(6):
            run.save(step, state_of(step))
        raise KeyError
    assert run.steps == [0] and places.steps() == [2, 4]


def test_local_files_are_for_their_owner_alone(places):
    old = os.umask(0)
    try:
        places.crash_after(4, host="local/deeper")
    finally:
        os.umask(old)
    made = [places.local, *places.local.rglob("*")]
    assert len(made) > 6 and {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}


def test_no_file_of_a_removed_step_stays_open(places):
    def open_files():
        paths = (os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))
        return [path for path in paths if path.startswith(str(places.local))]

    gc.disable()
    try:
        with places.run() as run:
            for step in range(25):
                run.save(step, state_of(step))
            run.wait()
            assert len(open_files()) <= 1
        assert open_files() == []
    finally:
        gc.enable()


# --- Uploads ---


def test_an_upload_stops_no_local_save_and_only_a_third_waits(places):
    with places.run() as run, held_uploads() as (_, release):
        for step in range(20):
            run.save(step, state_of(step))
        third = threading.Thread(target=run.save, args=(20, state_of(20)))
        third.start()
        while third.is_alive() and not list(places.local.glob("*/20-*/whole")):
            third.join(0.01)
        third.join(0.3)
        assert third.is_alive() and places.steps() == [0, 10, 18, 20]
        release.set()
        third.join()
        run.wait()
        assert run.steps == [0, 10, 20] and places.steps() == [18, 20]


def test_a_timed_every_never_queues_behind_an_upload(places):
    with places.run(every=timedelta(0), local_every=1) as run, held_uploads():
        assert all(run.save(step, state_of(step)) for step in range(9))
    assert run.steps == [0, 8]


def test_an_upload_that_was_cut_short_is_queued_again_by_the_next_save(places):
    places.crash_after(8)
    with failing_uploads(), warnings.catch_warnings(action="ignore"), pytest.raises(OSError):
        places.crash_after(12)
    run = places.crash_after(13)
    assert run.steps == [0]
    save(run, 14)
    assert run.steps == [0, 10] and curve(run) == {0: 0, 10: 10}
    assert_identical(jaxckpt.restore(run), state_of(10))


def cut_last_upload(places):
    places.crash_after(8)
    with failing_uploads(), warnings.catch_warnings(action="ignore"), pytest.raises(OSError):
        places.crash_after(10)


def test_a_loop_with_no_step_left_still_makes_its_last_one_durable(places):
    cut_last_upload(places)
    run = places.run()
    assert_identical(run.loop(None, state_of(0), 11), state_of(10))
    assert run.steps == [0, 10] and places.steps() == []


def test_a_block_that_saves_nothing_says_that_its_step_is_only_local(places, caplog):
    cut_last_upload(places)
    with places.run() as run:
        state, _ = run.resume(state_of(0))
    hint = Hint("To make it durable, resume and call run.save({}, state, force=True)")
    (step,) = hint.read(caplog.messages[0]).blanks
    with run:
        run.save(int(step), state, force=True)
    assert_identical(jaxckpt.restore(run), state_of(10))
    assert curve(run) == {0: 0, 10: 10}


def test_a_bucket_that_is_away_warns_at_each_save_and_stops_nothing(places):
    with places.run() as run:
        save(run, 0)
        with failing_uploads(), pytest.warns(CheckpointWarning) as caught:
            for step in range(1, 36):
                run.save(step, state_of(step))
                until_idle(run)
        assert [str(one.message).split(" is ")[0] for one in caught] == [
            f"Step {step}" for step in (10, 20, 30)
        ]
        assert places.steps() == [32, 34]
    assert run.steps == [0, 34]


def test_a_failure_that_stands_is_raised_by_wait_and_by_the_end_of_the_block(places):
    with (
        warnings.catch_warnings(action="ignore"),
        failing_uploads(),
        pytest.raises(OSError, match="away"),
        places.run() as run,
    ):
        with pytest.raises(OSError, match="away"):
            save(run, 0)
        save(run, 2)
    assert_resumes(places.run(), 2)


@pytest.mark.parametrize("cause", ["rights", "an hour", "no local tier"])
def test_a_failure_that_will_not_pass_is_raised_by_the_next_call(places, monkeypatch, cause):
    run = places.crash_after(0)
    error = PermissionError(errno.EACCES, "away") if cause == "rights" else None
    disk = full_local_disk() if cause == "no local tier" else contextlib.nullcontext()
    with failing_uploads(error), disk, warnings.catch_warnings(action="ignore"):
        if cause == "an hour":
            run.save(10, state_of(10))
            until_idle(run)
            run.save(11, state_of(11))
            monkeypatch.setattr(tiered_saver, "LONGEST_OUTAGE", 1e-6)
        run.save(20, state_of(20))
        until_idle(run)
        with pytest.raises(OSError, match="away"):
            run.save(21, state_of(21))
    save(run, 30)
    assert run.steps == [0, 30]


@pytest.mark.parametrize(
    ("rules", "uploaded"),
    [
        ({"keep_last": 1}, [0, 11]),
        ({"keep_last": 2}, [0, 10, 11]),
        ({}, [0, 10, 11]),
        ({"keep_every": 10}, [0, 10, 11]),
        ({"keep_best": ("loss", "min")}, [0, 10, 11]),
        ({"keep_best": ("loss", "max")}, [0, 11]),
    ],
)
def test_sigterm_drops_only_a_waiting_upload_that_no_rule_would_keep(places, rules, uploaded):
    def release_once_saved_locally():
        while not list(places.local.glob("*/11-*/whole")) and not release.wait(0.01):
            pass
        release.set()

    saved = []
    run = places.run(on_save=lambda one: saved.append(one.step), **rules)
    with pytest.raises(SystemExit) as exit, held_uploads() as (has_begun, release), run:
        threading.Thread(target=release_once_saved_locally).start()
        run.save(0, state_of(0), metrics={"loss": 5})
        run.save(10, state_of(10), metrics={"loss": 1})
        assert has_begun.wait(60)
        signal.raise_signal(signal.SIGTERM)
        run.save(11, state_of(11), metrics={"loss": 3})
    assert exit.value.code == 143 and saved == uploaded and places.steps() == [10, 11]
    assert_identical(jaxckpt.restore(run), state_of(11))


# --- Damage, and folders that fail ---


@pytest.mark.parametrize("how", ["flip", "cut", "remove", "listing"])
def test_damage_leads_to_the_older_local_step_and_then_to_the_durable_one(places, how):
    def hurt(step):
        listing = next(places.step(step).glob("*.part"))
        damage(places.step(step), *(("flip", listing) if how == "listing" else (how,)))

    places.crash_after(14)
    hurt(14)
    with pytest.warns(CheckpointWarning, match="Local step 14 is not whole.*local step 12"):
        assert_resumes(places.run(), 12)
    hurt(12)
    with pytest.warns(CheckpointWarning, match="is not whole.*durable step 10") as caught:
        assert_resumes(places.run(), 10)
    assert len(caught) == 2


def test_a_later_save_of_the_durable_step_is_not_lost_in_silence(places):
    run = places.run(local_every=1)
    run.save(3, state_of(3), force=True)
    save(run, 3, weights=99)
    for listing in places.local.glob("*.local/3-*-2/*.part"):
        damage(listing.parent, "flip", listing)
    with pytest.warns(CheckpointWarning, match="Local step 3 is not whole"):
        assert_resumes(places.run(), 3)


def test_a_folder_that_is_missing_at_a_resume_is_named(places):
    places.crash_after(14)
    with pytest.warns(CheckpointWarning, match="no host has any in .*new, so .* durable step 10"):
        assert_resumes(places.run("new"), 10)


def test_a_folder_that_is_wiped_in_mid_run_costs_no_durable_step(places):
    with places.run() as run:
        with held_uploads() as (has_begun, _):
            for step in (0, 10, 12):
                run.save(step, state_of(step))
            assert has_begun.wait(60)
            while not list(places.local.glob("*/12-*/whole")):
                pass
            shutil.rmtree(places.local)
        run.wait()
        with pytest.warns(CheckpointWarning, match="removed local steps.*has lost step 12"):
            save(run, 14)
        assert_resumes(places.run(), 14)
    assert run.steps == [0, 10, 14]
    assert_identical(jaxckpt.restore(run.path(10)), state_of(10))


def test_a_local_copy_that_is_damaged_before_its_upload_never_becomes_durable(places):
    with places.run() as run:
        with held_uploads():
            for step in (0, 10, 12):
                run.save(step, state_of(step))
            damage(places.step(10))
        with pytest.warns(CheckpointWarning, match="Step 10 is not durable.*fails its checksum"):
            run.wait()
        assert run.save(13, state_of(13))
    assert run.steps == [0, 13]


def test_a_full_folder_warns_once_and_the_durable_tier_carries_on(places):
    with places.run() as run:
        save(run, 0)
        with full_local_disk(), pytest.warns(CheckpointWarning, match="No space") as caught:
            with held_uploads():  # The local saves that follow must not overwrite its copy.
                for step in range(1, 16):
                    run.save(step, state_of(step))
            run.wait()
        assert len(caught) == 1 and places.steps() == [0]
        assert_identical(jaxckpt.restore(run), state_of(10))
        save(run, 16)
        assert_resumes(places.run(), 16)


def test_a_folder_that_cannot_be_made_is_replaced_as_the_warning_says(places):
    places.local.write_text("a file")
    with Hint("Make room there, or give Run another folder as local"), places.run() as run:
        save(run, 0)
    assert run.steps == [0] and places.local.read_text() == "a file"
    with warnings.catch_warnings(action="ignore"):
        places.crash_after(4, host="other")
    assert_resumes(places.run("other"), 4)


def test_a_link_in_place_of_the_runs_own_folder_is_neither_followed_nor_trusted(places):
    places.crash_after(4)
    (own,) = places.local.iterdir()
    own.symlink_to(own.rename(places.root / "elsewhere"))
    before = content(places.root / "elsewhere")
    with pytest.warns(CheckpointWarning) as caught:
        run = places.crash_after(10)
    assert all(any(words in str(one.message) for one in caught) for words in ("read", "written"))
    assert run.steps == [0, 10] and content(places.root / "elsewhere") == before


@pytest.mark.parametrize("local", ["run", "run/inner", "link", "s3://bucket/local"])
def test_the_durable_folder_or_a_url_is_refused_as_local(places, monkeypatch, local):
    monkeypatch.chdir(places.root)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    (places.root / "link").symlink_to("run")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"own folder|is a URL"):
        jaxckpt.Run("run", local=local)


@pytest.mark.parametrize(
    "options",
    [{"local_every": 0}, {"local_every": -timedelta(1)}, {"local_copies": 3}, {"local": 5}],
)
def test_a_bad_argument_is_refused_by_name(places, options):
    with pytest.raises(jaxckpt.UnsupportedError, match=next(iter(options))):
        jaxckpt.Run(places.durable, **options)


def test_a_state_that_does_not_fit_a_local_step_can_be_reached_as_the_error_says(places):
    places.crash_after(4)
    run, renamed = places.run(), {"step": 0, "weights": np.zeros(64)}
    with Hint(
        "To pass one, call jaxckpt.restore once the step is durable: for that, resume with the "
        "state as it was saved, and call run.save({}, state, force=True)"
    ) as hint:
        run.resume(renamed)
    run.save(int(hint.blanks[0]), run.resume(state_of(0))[0], force=True)
    found = jaxckpt.restore(run, renamed, rename={"w": "weights"})
    assert_identical(found["weights"], state_of(4)["w"])


# --- Whose steps they are ---


@pytest.mark.parametrize("how", ["another run", "deleted", "copied"])
def test_the_steps_of_another_run_are_named_and_neither_used_nor_removed(places, how):
    places.crash_after(4)
    theirs = content(places.local)
    if how == "deleted":
        shutil.rmtree(places.durable)
    else:
        if how == "copied":
            shutil.copytree(places.durable, places.root / "second")
        places.durable = places.root / "second"
    with pytest.warns(CheckpointWarning) as caught, places.run() as run:
        assert run.resume(state_of(0))[1] == (1 if how == "copied" else 0)
        save(run, 2)
    assert sum("another run" in str(one.message) for one in caught) == 1
    assert content(places.local) == theirs


def test_a_run_whose_steps_were_all_removed_goes_on_from_a_local_one_only_if_told(places):
    places.crash_after(4)
    shutil.rmtree(places.durable / "0")
    run = places.run()
    with Hint("To go on from the local step, accept the loss of each with run.delete(step)"):
        run.resume(state_of(0))
    with Hint("To lose that one too and start afresh, call run.rewind(-1)"):
        run.resume(state_of(0))
    shutil.copytree(places.durable, places.root / "before")
    run.delete(0)
    with run:
        assert_resumes(run, 4)
        save(run, 6)
    assert run.steps == [6]
    other = jaxckpt.Run(places.root / "before")
    other.rewind(-1)
    assert other.resume(state_of(0))[1] == 0


def test_a_damaged_record_of_attempts_is_named(places):
    places.crash_after(4)
    damage(places.durable, file=places.durable / ".history/.attempts")
    with pytest.warns(CheckpointWarning) as caught:
        assert_resumes(places.run(), 0)
    assert ".attempts is damaged" in str(caught[0].message)
    with pytest.raises(jaxckpt.CorruptError, match=r"\.attempts"):
        jaxckpt.verify(places.durable)


@pytest.mark.parametrize("how", ["rewind", "another host", "no local tier"])
def test_a_host_that_was_away_does_not_bring_back_what_was_passed_over(places, how):
    places.crash_after(18)
    with warnings.catch_warnings(action="ignore"):
        if how == "rewind":
            jaxckpt.Run(places.durable).rewind(10)
        elif how == "another host":
            places.crash_after(12, host="other", offset=100)
        else:
            save(jaxckpt.Run(places.durable), 11)
    assert_resumes(places.run(), 11 if how == "no local tier" else 10)


def test_a_deleted_step_does_not_come_back_from_its_local_copy(places):
    with places.crash_after(10) as run:
        run.delete(10)
        assert_resumes(places.run(), 8)
        assert not run.save(9, state_of(9))
    assert run.steps == [0, 8] and places.steps() == []


def test_a_deleted_step_can_be_saved_anew_locally(places):
    run = places.crash_after(11, local_every=1)
    run.save(12, state_of(99), force=True)
    run.delete(12)
    assert_resumes(places.run(), 11)
    save(run, 12)
    assert_resumes(places.run(), 12)


def test_the_end_of_a_block_does_not_bring_a_deleted_step_back(places):
    with places.crash_after(10) as run:
        run.save(12, state_of(12), force=True)
        run.save(12, state_of(99))
        run.delete(12)
    assert run.steps == [0, 10]


@pytest.mark.parametrize("before", [[], [0, 10]])
def test_a_block_ends_well_after_deleting_all_that_it_has_saved(places, before):
    for step in before:
        with places.run() as run:
            run.save(step, state_of(step))
    with places.run() as run:
        run.save(20, state_of(20))
        run.delete(20)
    assert run.steps == before and places.steps() == []


def test_an_upload_that_was_cut_short_does_not_bring_a_deleted_step_back(places):
    run = places.crash_after(10)
    with failing_uploads(), pytest.warns(match="upload has failed"), pytest.raises(OSError):
        save(run, 10, weights=99)
    with places.run() as run:
        run.resume(state_of(0))
        run.delete(10)
        run.save(12, state_of(12))
    assert run.steps == [0, 12]


def test_a_trainer_whose_run_is_rewound_under_it_keeps_only_its_later_steps(places):
    run = places.crash_after(14)
    jaxckpt.Run(places.durable).rewind(10)
    assert_resumes(places.run(), 10)
    save(run, 20)
    save(run, 22)
    assert_resumes(places.run(), 22)


def test_a_job_that_another_has_replaced_stops_and_removes_none_of_its_steps(places):
    first = places.crash_after(4, keep_last=1)
    places.crash_after(8)
    with pytest.warns(CheckpointWarning, match="no second job"):
        for step in (6, 8):
            save(first, step, weights=99)
    with pytest.raises(jaxckpt.MismatchError, match="local steps, which another job"), first:
        save(first, 10, weights=99)
    with pytest.raises(jaxckpt.MismatchError, match="another job"):
        first.save(11, state_of(99))
    assert folders(places.durable) == [0]
    assert_resumes(first, 8)


def test_a_job_that_has_not_resumed_does_not_pass_over_local_steps(places):
    places.crash_after(8)
    run = places.run()
    for step in (1, 1, 2):  # A call that saves nothing is refused too.
        with Hint("To go on from that, call run.resume(state)"):
            run.save(step, state_of(99))
    assert_resumes(run, 8)
    with Hint("To lose the local steps, call run.rewind with the last durable step to keep"):
        run.save(3, state_of(99))
    run.rewind(0)
    save(run, 2)
    assert_resumes(places.run(), 2)


def test_a_rewind_that_would_leave_nothing_is_refused(places):
    places.crash_after(8, every=timedelta(hours=1))
    run = places.run()
    with Hint("To go on from those, call run.resume(state)"):
        run.rewind(6)
    assert_resumes(run, 8)
    with Hint("To lose them all and start afresh, call run.rewind(-1)"):
        run.rewind(6)
    run.rewind(-1)
    assert_identical(run.resume(state_of(0)), (state_of(0), 0))


# --- Slips ---


def test_a_durable_step_that_is_cut_short_is_uploaded_again_from_its_local_copy(places):
    places.crash_after(10)
    damage(places.durable / "10", "cut")
    run = places.run()
    with pytest.warns(CheckpointWarning, match="Durable step 10 has a file missing or cut"):
        run.loop(None, state_of(0), 11)
    assert_identical(jaxckpt.restore(run), state_of(10))


def test_an_exit_with_status_0_is_a_normal_end(places):
    with pytest.raises(SystemExit), places.run() as run:
        save(run, 2)
        raise SystemExit(0)
    assert run.steps == [2] and places.steps() == []


@pytest.mark.parametrize("slip", ["no folder", "resume without", "rewind"])
def test_local_steps_are_not_done_without_in_silence(places, caplog, slip):
    run = places.crash_after(4)
    assert not caplog.messages
    if slip == "no folder":
        jaxckpt.Run(places.durable, local_every=2)
    elif slip == "rewind":
        run.rewind(4)
    else:
        assert_resumes(jaxckpt.Run(places.durable), 0)
    (message,) = caplog.messages
    assert "local" in message and str(places.durable) in message
