"""A run goes on, with all that it knows, whichever version of the journal it was stored with."""

import shutil
from pathlib import Path

import pytest

import jaxckpt
from tests.compatibility.version1 import step_state
from tests.run.states import assert_resumes, curve, fill, folders, save
from tests.trees import assert_identical

DATA = Path(__file__).parent / "data"
HIDDEN = shutil.ignore_patterns(".*")


@pytest.fixture
def old(tmp_path):
    """A run of version 1, with steps 0 (pinned), 2 (best) and 4, and no damaged one."""
    folder = shutil.copytree(DATA / "version1-additions/run", tmp_path / "old")
    jaxckpt.Run(folder).rewind(4)
    return folder


@pytest.mark.parametrize("what", ["folder", "manifest"])
def test_a_step_that_only_version_1_expects_earns_one_warning(tmp_path, what):
    folder = shutil.copytree(DATA / "version1-additions/run", tmp_path / "run")
    shutil.rmtree(folder / "5")
    shutil.rmtree(folder / "4") if what == "folder" else (folder / "4/manifest.msgpack").unlink()
    assert jaxckpt.verify(folder).steps == (0, 2)
    run = jaxckpt.Run(folder)
    with pytest.warns(jaxckpt.CheckpointWarning, match="has step 5, which is not") as caught:
        assert run.resume(step_state(0), allow_missing="**")[1] == 3
    run.save(3, step_state(3), metrics={"loss": 9})
    assert (len(caught), curve(run)) == (1, {0: 1, 1: 2, 2: 3, 3: 9, 4: 4, 5: 5})
    assert_identical(jaxckpt.Run(folder).resume(step_state(0)), (step_state(3), 4))
    assert (folder / "4").exists() == (what == "manifest")


def test_a_run_of_version_1_without_any_step_does_not_start_afresh(old):
    for step in folders(old):
        shutil.rmtree(old / str(step))
    with pytest.raises(jaxckpt.CorruptError, match=r"up to step 4.*run.rewind\(-1\)"):
        jaxckpt.Run(old).resume(None)


@pytest.mark.parametrize("rules", [{}, {"keep_last": 9}])
def test_one_save_gives_a_run_of_version_1_all_that_a_new_one_has(old, tmp_path, rules):
    fill(old, [6], **rules)
    copy = shutil.copytree(old, tmp_path / "copy", ignore=HIDDEN)
    assert (fill(copy, [7], keep_last=1).steps, jaxckpt.Run(copy).best) == ([0, 2, 7], 2)
    (old / "2/manifest.msgpack").unlink()
    with pytest.raises(jaxckpt.CorruptError, match="has lost its manifest"):
        jaxckpt.verify(old)


@pytest.mark.parametrize("ignore", [None, HIDDEN], ids=["whole", "without hidden files"])
def test_version_2_has_its_steps_scores_pins_and_rules(tmp_path, ignore):
    folder = shutil.copytree(DATA / "journal2/run", tmp_path / "run", ignore=ignore)
    run = jaxckpt.Run(folder, keep_last=1)
    assert (run.steps, run.best, run.path(1).name) == ([2, 10, 11, 13], 11, "model_1")
    assert_resumes(run, 13)
    run.trim(10, "!step")  # It is known to lack that leaf already.
    save(run, 17, loss=17)
    assert (run.steps, curve(run, "score")[11]) == ([2, 10, 11, 17], 0.75)
    if ignore is None:
        assert list(curve(run)) == [2, 3, 10, 11, 12, 13, 17]
        assert (run.metadata, folders(folder)) == ({"rate": 0.5}, run.steps)


@pytest.mark.parametrize("ignore", [None, HIDDEN], ids=["whole", "without hidden files"])
def test_version_2_has_a_timed_rule(tmp_path, ignore):
    folder = shutil.copytree(DATA / "journal2/timed", tmp_path / "run", ignore=ignore)
    assert fill(folder, [1, 2], keep_last=1).steps == [0, 2]
