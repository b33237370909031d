"""What a run remembers: its history, reports, `keep_best` and metadata."""

import shutil
import threading
import warnings

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main
from jaxckpt.run import pruning
from jaxckpt.runfolder.journal import Event, Journal
from jaxckpt.runfolder.state import RunState
from jaxckpt.stores import names
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    ELSEWHERE,
    MANIFEST,
    assert_resumes,
    curve,
    damage,
    fill,
    folders,
    save,
    state_of,
)
from tests.stores.conftest import store  # noqa: F401

BEST = ("score", "max")


def files(folder, kind=""):
    return sorted((folder / ".history").glob(f".{kind}*"))


def spoil(file):
    file.write_bytes(file.read_bytes()[:-3])


def test_all_of_it_works_on_every_store(store):  # noqa: F811
    with jaxckpt.Run(store, keep_last=1, keep_best=BEST, metadata={"rate": 0.1}) as run:
        save(run, 0, loss=3)
        jaxckpt.Run(store).report(0, {"score": 9})
        for step in (1, 2, 3):
            save(run, step, loss=3 - step)
    again = jaxckpt.Run(store)
    again.trim(0, "w")
    assert (again.steps, again.best, again.latest, again.metadata) == (
        [0, 1, 2, 3],
        0,
        3,
        {"rate": 0.1},
    )
    assert list(jaxckpt.restore(store.child("0"))) == ["w"]
    again.delete(3)
    assert (curve(again), curve(again, "score")) == ({0: 3, 1: 2, 2: 1, 3: 0}, {0: 9})
    assert [again.history["loss"][axis].dtype for axis in ("step", "value")] == ["i8", "f8"]
    again.rewind(1)
    assert curve(again) == {0: 3, 1: 2}


def test_the_commands_show_the_same(tmp_path, capsys):
    fill(tmp_path, range(3), keep_last=1).report(2, {"score": 7})
    main(["history", str(tmp_path), "--csv"])
    assert capsys.readouterr().out.split() == ["step,loss,score", "0,0.0,", "1,1.0,", "2,2.0,7.0"]
    main(["ls", str(tmp_path)])
    assert "score" in capsys.readouterr().out


def test_a_run_of_the_first_release_gains_its_history(tmp_path, repository):
    folder = shutil.copytree(repository / "tests/compatibility/data/version1/run", tmp_path / "run")
    run = jaxckpt.Run(folder, keep_last=1)
    losses = {n: jaxckpt.inspect(run.path(n)).metadata["metrics"]["loss"] for n in run.steps}
    np.testing.assert_equal(curve(run), losses)
    assert not files(folder)
    run.report(10, {"score": 1})
    run.trim(10, "!step")
    assert jaxckpt.Run(folder, keep_best=BEST).best == 10
    run.delete(0)
    save(run, 31, loss=5)
    np.testing.assert_equal((run.steps, curve(run)), ([31], losses | {31: 5}))


@pytest.mark.slow
def test_the_files_and_the_bytes_written_grow_slowly(tmp_path, monkeypatch):
    def publish(folder, name, data, **_):
        written.append(len(data))
        (folder.path / name).write_bytes(data)

    monkeypatch.setattr(LocalStore, "publish", publish)
    found, written, most = RunState.of(LocalStore(tmp_path)).journal, [], 0
    for step in range(3000):
        found = found.with_events([Event(found.next_turn, "save", step, "", {"loss": 1.0})])
        most = max(most, len(found.files))
    assert most <= 4 and len(files(tmp_path)) == len(found.files)
    assert sum(written[-1000:]) < 2 * sum(written[:1000])
    run = jaxckpt.Run(tmp_path)
    for step in range(100):
        run.report(step, {"score": step})
    assert len(files(tmp_path)) < 12
    assert (len(curve(run)), len(curve(run, "score"))) == (3000, 100)


def test_reporters_and_a_trainer_at_once_lose_nothing(tmp_path):
    def evaluate(name):
        for step in range(40):
            jaxckpt.Run(tmp_path).report(step, {name: step})

    threads = [threading.Thread(target=evaluate, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    run = fill(tmp_path, range(40), keep_last=1)
    for thread in threads:
        thread.join()
    assert curve(run) == curve(run, "a") == curve(run, "b") == {n: n for n in range(40)}


def test_a_report_belongs_to_its_save(tmp_path):
    run = fill(tmp_path, range(3), keep_best=BEST, keep_last=9)
    run.report(2, {"score": 1})
    jaxckpt.Run(tmp_path).report(5, {"score": 2})
    save(run, 2, loss=7)
    run.trim(2, "w")
    save(run, 5)
    assert (run.best, curve(run, "score"), curve(run)[2]) == (2, {2: 1, 5: 2}, 7)
    run.delete(5)
    run.delete(2)
    save(run, 2)
    assert (run.best, curve(run, "score")) == (None, {5: 2})
    run.report(2, {"score": 3})
    run.rewind(1)
    save(run, 2)
    assert (run.best, curve(run, "score")) == (None, {})


def test_a_follower_reports_on_the_save_that_it_was_given(tmp_path):
    trainer, follower = fill(tmp_path, [0], keep_best=BEST), jaxckpt.Run(tmp_path)
    steps = follower.follow(0)
    assert next(steps) == 0
    trainer.rewind(-1)
    save(trainer, 0)
    follower.report(0, {"score": 1})
    steps.close()
    assert (trainer.best, curve(trainer, "score")) == (None, {})


def test_a_report_that_comes_once_the_deletion_is_on_record_saves_its_step(tmp_path, monkeypatch):
    def record_and_report(journal, events):
        monkeypatch.undo()
        found = journal.with_events(events)
        jaxckpt.Run(tmp_path).report(0, {"score": 1})
        return found

    fill(tmp_path, [0], keep_best=BEST)
    monkeypatch.setattr(Journal, "with_events", record_and_report)
    run = fill(tmp_path, [1], keep_last=1)
    assert (run.steps, run.best) == ([0, 1], 0)
    (tmp_path / "0/manifest.msgpack").unlink()
    with pytest.raises(jaxckpt.CorruptError, match="had saved it whole"):
        jaxckpt.verify(tmp_path)


def test_a_hold_or_a_report_counts_also_in_the_middle_of_a_long_pruning(tmp_path, monkeypatch):
    def remove_and_cut_in(state, deletion, step):
        if step.number == 0:
            (tmp_path / "2" / names.lease_file(f"{ELSEWHERE}-1-{'0' * 12}")).touch()
        remove(state, deletion, step)
        if step.number == 1:
            for number, score in (0, 9), (3, 1):
                jaxckpt.Run(tmp_path).report(number, {"score": score})

    fill(tmp_path, range(5), keep_best=BEST)
    remove = pruning.remove_step
    monkeypatch.setattr(pruning, "remove_step", remove_and_cut_in)
    assert fill(tmp_path, [5], keep_last=1).steps == [2, 3, 5]


def test_keep_best_is_remembered_and_never_turns_pruning_on(tmp_path):
    fill(tmp_path, range(3), keep_best=("loss", "min"))
    assert fill(tmp_path, [3, 4]).steps == [0, 2, 3, 4]
    run = fill(tmp_path, [5], keep_last=1)
    assert (run.steps, run.best) == ([0, 5], 0)
    save(run, 6, loss=-1)
    save(run, 7, loss=0)
    assert (run.steps, run.best) == ([6, 7], 6)


def test_under_another_rule_the_old_best_stay_until_they_are_deleted(tmp_path):
    fill(tmp_path, range(4), keep_best=("loss", "min", 2))
    with pytest.warns(UserWarning, match="keeping step 0, 1, ") as caught:
        fill(tmp_path, [4, 5], keep_best=("loss", "max"))
    run = fill(tmp_path, [6], keep_last=1)
    assert (len(caught), run.steps, run.best) == (1, [0, 1, 6], 6)
    run.delete(0)
    assert fill(tmp_path, [7], keep_last=1).steps == [1, 7]


def test_metadata_is_stored_by_the_first_save_and_a_change_is_named(tmp_path):
    config = {"rate": 0.1, "model": {"depth": 2, "width": np.arange(2), "eps": np.nan}, "old": 1}
    run = jaxckpt.Run(tmp_path / "a", metadata=config)
    assert (jaxckpt.Run(tmp_path / "a").metadata, run.metadata["rate"]) == ({}, 0.1)
    config["rate"] = 0.2
    assert not list(tmp_path.iterdir())
    save(run, 0)
    fill(tmp_path / "a", [1], metadata=dict(reversed(run.metadata.items())))
    assert fill(tmp_path / "a", [2]).metadata["rate"] == 0.1
    changed = {"rate": 0.1, "model": config["model"] | {"depth": 3}, "new": 1}
    with pytest.warns(UserWarning, match=r"differs at model/depth, old, new\.$") as caught:
        fill(tmp_path / "a", [3, 4], metadata=changed)
    assert len(caught) == 1 and jaxckpt.Run(tmp_path / "a").metadata["model"]["depth"] == 3


@pytest.mark.parametrize(("kind", "kept"), [("report", [1, 4]), ("history", [0, 1, 2, 4])])
def test_a_damaged_file_is_named_and_its_steps_stay(tmp_path, kind, kept):
    run = fill(tmp_path, range(3), keep_last=3, keep_best=BEST)
    run.report(1, {"score": 1})
    spoil(file := files(tmp_path, kind)[0])
    assert_resumes(jaxckpt.Run(tmp_path), 2)
    with pytest.warns(UserWarning, match=file.name):
        assert curve(run) == {0: 0, 1: 1, 2: 2}
    with pytest.raises(jaxckpt.CorruptError, match=file.name):
        jaxckpt.verify(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fill(tmp_path, [3, 4], keep_last=1)
    assert [file.name in str(one.message) for one in caught] == [True]
    assert folders(tmp_path) == kept
    file.unlink()
    assert fill(tmp_path, [5], keep_last=1).steps == [1, 5]  # The step has its score too.


def test_damaged_settings_stop_all_deleting_until_the_rule_is_given_again(tmp_path):
    fill(tmp_path, range(3), keep_best=("loss", "min"))
    spoil(files(tmp_path, "settings")[0])
    with pytest.warns(UserWarning, match="has lost its keep_best"):
        assert jaxckpt.Run(tmp_path).best is None
    with pytest.warns(UserWarning, match="No step is deleted"):
        assert fill(tmp_path, [3, 4], keep_last=1).steps == [0, 2, 3, 4]
    with pytest.warns(UserWarning, match="stay until run.delete"):
        fill(tmp_path, [5], keep_best=("loss", "min"))
    assert fill(tmp_path, [6], keep_last=1).steps == [0, 2, 3, 4, 6]


def test_no_step_goes_while_its_metrics_cannot_be_recorded(tmp_path):
    (tmp_path / ".history").touch()
    with pytest.warns(UserWarning, match="history written"):
        run = fill(tmp_path, range(2), keep_last=1)
    assert_resumes(run, 1)
    (tmp_path / ".history").unlink()
    save(run, 2, loss=2)
    assert (run.steps, list(curve(run))) == ([2], [0, 1, 2])


def test_a_second_save_that_a_kill_has_kept_from_the_history_joins_it(tmp_path):
    run = fill(tmp_path, range(2))
    jaxckpt.save(state_of(1), tmp_path / "1", metadata={"metrics": {"loss": 7}})
    (tmp_path / "2").mkdir()
    assert curve(run) == {0: 0, 1: 7}
    assert curve(fill(tmp_path, [3, 4])) == {0: 0, 1: 7, 3: 3, 4: 4}


def test_a_damaged_step_is_named_only_if_the_history_lacks_it(tmp_path):
    run = fill(tmp_path, range(2))
    damage(tmp_path / "1", "manifest")
    assert list(curve(run)) == [0, 1]
    shutil.rmtree(tmp_path / ".history")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert list(curve(run)) == [0]


@pytest.mark.parametrize("pattern", [".history-*", ".report-*", ".settings"])
@pytest.mark.parametrize("make", [lambda path: path.mkdir(), lambda path: path.symlink_to("gone")])
def test_a_name_in_the_history_that_is_no_file_counts_as_damaged(tmp_path, pattern, make):
    with jaxckpt.Run(tmp_path, keep_best=("loss", "min")) as run:
        run.save(1, 0, metrics={"loss": 1})
        run.report(1, {"score": 2})
    (file,) = (tmp_path / ".history").glob(pattern)
    file.unlink()
    make(file)
    with pytest.warns(jaxckpt.CheckpointWarning, match=f"{file.name} is damaged"):
        assert (jaxckpt.Run(tmp_path).metadata, next(iter(run.history))) == ({}, "loss")
    with pytest.raises(jaxckpt.CorruptError, match=file.name):
        jaxckpt.verify(tmp_path)


def test_weights_that_a_killed_job_has_replaced_leave_the_history(tmp_path, monkeypatch):
    def publish_until_the_commit(folder, name, *arguments, **options):
        if committed:
            raise OSError("The process is gone.")
        publish(folder, name, *arguments, **options)
        if name == MANIFEST:
            committed.append(folder)

    fill(tmp_path, [1]).report(1, {"score": 9})
    publish, committed = LocalStore.publish, []
    monkeypatch.setattr(LocalStore, "publish", publish_until_the_commit)
    for step in (1, 2):
        committed.clear()
        run = jaxckpt.Run(tmp_path)
        run.resume(state_of(0))
        with pytest.warns(UserWarning, match="is gone"):
            save(run, step, weights=5, loss=2)
        assert (curve(run)[1], curve(run, "score")) == (2, {})


def test_a_stored_config_is_the_readers_own_copy(tmp_path):
    with jaxckpt.Run(tmp_path, metadata={"rates": [1]}) as run:
        run.save(0, {})
    run = jaxckpt.Run(tmp_path)
    run.metadata["rates"].append(2)
    assert run.metadata == {"rates": [1]}
