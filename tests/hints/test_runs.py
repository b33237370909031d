"""The hints of a `Run`."""

import ast
import shutil

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Run, restore
from tests.compatibility.test_journals import DATA
from tests.compatibility.version1 import step_state
from tests.hints.hint import Hint
from tests.run.states import assert_resumes, damage, fill, folders, state_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system


def train(path, losses, start=0, **rules):
    with Run(path, **rules) as run:
        for step, loss in enumerate(losses, start):
            run.save(step, state_of(step), metrics={"loss": loss})
    return run


def test_resume_goes_on_from_the_step_that_is_in_the_way(path):
    fill(path, [0, 10])
    with Run(path) as run:
        with Hint("To go on from there, call run.resume(state)"):
            run.save(0, state_of(0))
        assert_resumes(run, 10)
        run.save(11, state_of(11))
    assert run.steps == [0, 10, 11]


def test_rewinding_to_a_step_lets_it_be_replaced(path):
    fill(path, [0, 10])
    with Run(path) as run:
        with Hint("To replace that step, call run.rewind({})") as hint:
            run.save(10, state_of(7))
        run.rewind(int(hint.blanks[0]))
        run.save(10, state_of(7))
    assert_identical([restore(run.path(n)) for n in run.steps], [state_of(0), state_of(7)])


@pytest.mark.parametrize(("last", "left"), [(0, [0, 5]), (-1, [5])])
def test_rewinding_deletes_only_the_later_steps(path, last, left):
    fill(path, [0, 10, 20])
    with Run(path) as run:
        with Hint("call run.rewind with the last step to keep, or with -1"):
            run.save(5, state_of(5))
        run.rewind(last)
        run.save(5, state_of(5))
    assert_identical([restore(run.path(n)) for n in run.steps], list(map(state_of, left)))


def test_rewinding_goes_back_to_the_last_finite_step(path):
    with Hint("To go back to it, and delete the later steps, call run.rewind({})") as hint:
        run = train(path, [2, 1, np.nan, np.nan, np.nan], keep_last=2)
    run.rewind(int(hint.blanks[0]))
    assert run.steps == [1]
    assert_resumes(run, 1)


def test_force_saves_the_steps_that_have_the_metric(tmp_path):
    def evaluate(folder, **options):
        with Run(folder, every=2, keep_last=1, keep_best=("loss", "min")) as run:
            for step, loss in enumerate([None, 3, None, 1, None, 2, None]):
                scored = {} if loss is None else {"metrics": {"loss": loss}, **options}
                run.save(step, state_of(step), **scored)
        return run

    with Hint("Pass force=True along with it") as hint:
        evaluate(tmp_path / "first")
    run = evaluate(tmp_path / "second", **hint.arguments)
    assert_identical(restore(run.path(run.best)), state_of(3))


def test_verify_names_the_steps_that_are_no_use_to_rewind_to(path):
    run = fill(path, range(4))
    damage(path / "2")
    with Hint("jaxckpt.verify names the damaged ones"):
        run.rewind(2)
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.verify(path)
    assert [n for n in range(4) if f" {n}/" in str(caught.value)] == [2]
    run.rewind(1)
    assert_resumes(run, 1)


@pytest.mark.parametrize(("steps", "left"), [([1, 2, 3], [1]), ([2, 3], [])])
def test_rewinding_further_passes_a_step_that_is_gone(path, steps, left):
    run = fill(path, steps)
    shutil.rmtree(path / "2")
    with Hint("To go back further, and lose the later steps, call {}") as hint:
        run.rewind(2)
    eval(hint.blanks[0], {"run": run})
    assert run.steps == left
    assert_identical(run.resume(state_of(0)), (state_of(1), 2) if left else (state_of(0), 0))


def test_accepting_the_loss_of_many_steps_says_that_a_damaged_one_goes_too(path):
    run = fill(path, range(1, 8))
    damage(path / "2")
    for step in range(3, 8):
        shutil.rmtree(path / str(step))
    with Hint("accept their loss with run.rewind({}), which deletes every later step") as hint:
        assert_resumes(run, 1)
    assert folders(path) == [1, 2]
    run.rewind(int(hint.blanks[0]))
    assert folders(path) == [1]
    assert_resumes(run, 1)


def test_rewinding_to_before_the_start_deletes_every_step(path):
    run = fill(path, [10, 20])
    with Hint("To delete every step, call run.rewind(-1)"):
        run.rewind(5)
    assert run.steps == [10, 20]
    run.rewind(-1)
    assert (folders(path), run.resume(None)) == ([], (None, 0))


def test_one_checkpoint_is_read_by_restore(path):
    jaxckpt.save(state_of(3), path)
    with Hint("Read it with jaxckpt.restore"):
        Run(path).resume(state_of(0))
    assert_identical(restore(path), state_of(3))


def test_steps_lists_those_that_are_there(path):
    run = fill(path, [1, 3])
    with Hint("run.steps lists those that it has"):
        run.delete(2)
    assert_identical([restore(run.path(n)) for n in run.steps], [state_of(1), state_of(3)])


def test_delete_removes_a_step_that_an_old_rule_was_keeping(path):
    train(path, [1, 3, 2], keep_last=1, keep_best=("loss", "min"))
    with Hint("It was keeping step {}, {} until run.delete") as hint:
        run = train(path, [9], 3, keep_last=1, keep_best=("loss", "max"))
    assert_identical(restore(run.path(int(hint.blanks[0]))), state_of(0))
    run.delete(int(hint.blanks[0]))
    assert run.steps == [3]


@pytest.fixture
def without_settings(path):
    """A run whose best step is 0, and whose settings are damaged."""
    train(path, [1, 3, 2], keep_last=1, keep_best=("loss", "min"))
    damage(path, file=path / ".history/.settings")
    return path


def test_passing_keep_best_again_lets_pruning_go_on_and_spares_the_best(without_settings):
    with Hint("No step is deleted until you pass keep_best again"):
        train(without_settings, [4], 3, keep_last=1)
    with Hint("The steps that are there now stay until run.delete"):
        train(without_settings, [5], 4, keep_last=1, keep_best=("loss", "min"))
    run = train(without_settings, [6], 5, keep_last=1)
    assert run.steps == [0, 2, 3, 5]
    run.delete(2)
    assert run.steps == [0, 3, 5]
    assert_identical(restore(run.path(run.best)), state_of(0))


def test_restore_stands_in_for_resume_once(path):
    fill(path, [7])
    like = {"step": 0, "w": np.ones(3)}
    with Run(path) as run:
        words = Hint(
            "call jaxckpt.restore({}, state, ...) once in its place, and go on from step {}"
        )
        with words as hint:
            run.resume(like)
        state = restore(ast.literal_eval(hint.blanks[0]), like, **hint.error.arguments)
        run.save(int(hint.blanks[1]), state)
    assert_identical(Run(path).resume({"step": 0, "w": np.zeros(3)}), (like | {"step": 7}, 9))
    assert_identical(restore(run.path(7)), state_of(7))


def test_the_arguments_of_save_and_report_go_in_the_order_that_is_named(path):
    with Run(path) as run:
        with Hint("The order is run.save(step, state)"):
            run.save(state_of(3), 3)
        run.save(3, state_of(3))
    with Hint(" The order is {}.") as hint:
        run.report({"loss": 0.5}, 3)
    assert hint.text.endswith("run.report(step, metrics).")
    run.report(3, {"loss": 0.5})
    assert_resumes(run, 3)
    assert run.history["loss"]["value"].tolist() == [0.5]


def test_convert_makes_a_smaller_copy_of_a_linked_step(path, tmp_path):
    jaxckpt.save(state_of(1), tmp_path / "elsewhere")
    run = fill(path, [0])
    (path / "1").symlink_to(tmp_path / "elsewhere")
    with Hint("Use jaxckpt.convert with select= to make a smaller copy"):
        run.trim(1, "w")
    jaxckpt.convert(run.path(1), tmp_path / "copy", select="w")
    assert_identical(restore(tmp_path / "copy"), {"w": state_of(1)["w"]})
    assert_identical(restore(tmp_path / "elsewhere"), state_of(1))


def test_convert_makes_a_copy_without_the_bytes_that_a_trim_has_left(path, tmp_path):
    frozen, moment = np.arange(9999.0), np.full(9, 0.5)
    with Run(path, incremental=True) as run:
        for step in range(2):
            run.save(step, {"frozen": frozen, "moment": moment + step})
    with Hint("For a copy without them, use jaxckpt.convert"):
        run.trim(0, "!moment")
    jaxckpt.convert(run.path(0), copy := tmp_path / "copy")
    assert_identical(restore(copy), {"frozen": frozen})
    assert not any(moment.tobytes() in file.read_bytes() for file in copy.iterdir())


def test_rewinding_drops_from_the_history_a_step_that_an_old_journal_expects(path):
    shutil.copytree(DATA / "version1-additions/run", path)
    shutil.rmtree(path / "5")
    run = Run(path)
    with Hint("run.rewind({}) drops it from the history") as hint:
        run.resume(step_state(0))
    run.rewind(int(hint.blanks[0]))
    assert_identical(run.resume(step_state(0)), (step_state(4), 5))
    assert (run.steps, run.history["loss"]["step"].max()) == ([0, 2, 4], 4)


def test_verify_names_the_damaged_file_of_the_history(path):
    fill(path, [1, 2])
    shutil.rmtree(path / "2")
    file = max((path / ".history").glob(".history-*"))
    damage(path, file=file)
    with Hint("jaxckpt.verify names the file"):
        assert_resumes(Run(path), 1)
    with pytest.raises(jaxckpt.CorruptError, match=file.name):
        jaxckpt.verify(path)


def test_follow_waits_for_a_save_that_is_under_way(path):
    jaxckpt.save(state_of(1), path / "1")
    manifest = (path / "1/manifest.msgpack").rename(path.with_name("aside"))
    with Hint("Wait for it, as Run.follow does"):
        restore(path)
    manifest.rename(path / "1/manifest.msgpack")
    assert_identical([restore(path / str(n)) for n in Run(path).follow(0)], [state_of(1)])


def test_follow_waits_for_the_first_step(path):
    (path / ".history").mkdir(parents=True)
    with Hint("Wait for one, as Run.follow does"):
        restore(path)
    steps = Run(path).follow(0)
    fill(path, [1])
    assert_identical([restore(path / str(n)) for n in steps], [state_of(1)])
