"""The hints for keywords and names that people bring from Orbax and Flax.

Where a hint spells a whole expression, the test evaluates those very words.
"""

import signal
from datetime import timedelta

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Run, restore, save
from tests.hints.hint import Hint
from tests.run.states import assert_resumes, damage, fill, folders, state_of
from tests.trees import assert_identical

pytestmark = pytest.mark.system

LIKE = state_of(0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The run in the folder `run`. Its newest step is 20, and its best is 10."""
    monkeypatch.chdir(tmp_path)
    return fill("run", [10, 20], keep_best=("loss", "min", 2))


def evaluate(code, hint, **names):
    """Evaluate an expression that a hint spells."""
    assert code in hint.words
    return eval(code, {"jaxckpt": jaxckpt, "Run": Run, "folder": "run", "like": LIKE, **names})


# fmt: off
READING = [
    ("latest_step", Hint("Use run.latest, without parentheses"), "run.latest", 20),
    ("best_step", Hint("Use run.best, without parentheses"), "run.best", 10),
    ("all_steps", Hint("Use run.steps, without parentheses"), "run.steps", [10, 20]),
    ("restore", Hint("write state, start = run.resume(state)"), "run.resume(state)",
     (state_of(20), 21)),
    ("load", Hint("To read any step, call jaxckpt.restore(run.path(step), like)"),
     "jaxckpt.restore(run.path(step), like)", state_of(10)),
]
# fmt: on


@pytest.mark.parametrize(("name", "hint", "code", "wanted"), READING, ids=[r[0] for r in READING])
def test_what_stands_for_a_method_of_the_manager_gives_its_answer(run, name, hint, code, wanted):
    with hint:
        getattr(run, name)
    assert_identical(evaluate(code, hint, run=run, step=10, state=LIKE), wanted)


def test_the_folder_the_metrics_and_the_tree_of_a_step_are_found(run):
    with Hint("run.path(step) is a step's folder. jaxckpt.restore takes the run itself"):
        _ = run.directory
    assert_identical([restore(run.path(10)), restore(run)], [state_of(10), state_of(20)])
    with Hint("Use run.history, which has each metric's steps and values"):
        run.metrics(10)
    assert [run.history["loss"][key].tolist() for key in ("step", "value")] == [[10, 20]] * 2
    with Hint("Use jaxckpt.inspect(run.path(step)).tree") as hint:
        run.item_metadata(10)
    tree = evaluate("jaxckpt.inspect(run.path(step)).tree", hint, run=run, step=10)
    assert (tree["w"].shape, tree["w"].dtype) == ((64,), "f8")


def test_due_tells_which_steps_are_saved(path):
    with Run(path, every=2) as run:
        with Hint("Use run.due(step)"):
            run.should_save(0)
        for step in range(5):
            assert run.due(step) == run.save(step, state_of(step)) == (step in (0, 2, 4))


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda run: run.save_async, Hint("Use run.save(step, state), which saves in the")),
        (lambda run: run.wait_until_finished, Hint("Use run.wait(), or put the run in a with")),
        (lambda run: run.is_saving_in_progress, Hint("run.wait() returns once no save is in")),
        (lambda run: Run("run", enable_async_checkpointing=False), Hint("a save, call run.wait()")),
    ],
)
def test_a_step_is_there_after_wait_or_a_with_block(run, slip, hint):
    with hint:
        slip(run)
    run.save(30, state_of(30))
    run.wait()
    assert_identical(restore("run/30"), state_of(30))
    with run:
        run.save(40, state_of(40))
    assert_identical(restore("run/40"), state_of(40))


def test_delete_takes_back_a_save_that_has_just_begun(run):
    run.save(30, state_of(30))
    with Hint("To delete its step, call run.delete(step)"):
        run.cancel()
    run.delete(30)
    assert_resumes(Run("run"), 20)


def test_a_with_block_stores_the_step_after_sigterm(path):
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(SystemExit), Run(path, every=100) as run:
            with Hint("in a with block, run.save stores its step after SIGTERM, and exits"):
                run.reached_preemption(7)
            signal.raise_signal(signal.SIGTERM)
            run.save(7, state_of(7))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert_resumes(Run(path), 7)


LOSSES = [5, 1, 2, 3, 6, 7, 4, 8]
BEST = ("loss", "min")
OPTIONS = Hint(
    "every= for save_interval_steps, keep_last= for max_to_keep, keep_every= for keep_period, and "
    "keep_best= for best_fn"
)
# Each row has their keyword, our options, and the steps that stay of eight with those losses.
# fmt: off
RULES = [
    ("options", OPTIONS, {"every": 2, "keep_last": 1, "keep_every": 4, "keep_best": BEST},
     [0, 2, 4, 6]),
    ("max_to_keep", Hint("Use keep_last=. To keep"), {"keep_last": 2}, [6, 7]),
    ("keep", Hint('by a metric, use keep_best=("loss", "min", 3)'), {"keep_best": (*BEST, 3)},
     [1, 2, 3, 7]),
    ("save_interval_steps", Hint("Use every=."), {"every": 3}, [0, 3, 6]),
    ("keep_period", Hint("Use keep_every=."), {"keep_every": 3}, [0, 3, 6, 7]),
    ("keep_time_interval", Hint("Use keep_every= with a timedelta"),
     {"keep_every": timedelta(days=1)}, [0, 7]),
    ("best_fn", Hint('that you pass to run.save, as in keep_best=("loss", "min")'),
     {"keep_best": BEST}, [1, 7]),
    ("preservation_policy", Hint("Combine keep_last=, keep_every= and keep_best="),
     {"keep_last": 2, "keep_every": 4, "keep_best": BEST}, [0, 1, 4, 6, 7]),
]
# fmt: on


@pytest.mark.parametrize(("theirs", "hint", "ours", "kept"), RULES, ids=[r[0] for r in RULES])
def test_our_options_keep_the_steps_that_theirs_ask_for(path, theirs, hint, ours, kept):
    with hint:
        Run(path, **{theirs: 1})
    with Run(path, **ours) as run:
        for step, loss in enumerate(LOSSES):
            run.save(step, state_of(step), metrics={"loss": loss})
    assert folders(path) == kept
    assert_resumes(run, kept[-1])


def test_a_run_keeps_the_last_numbered_checkpoints(path):
    with Hint("with jaxckpt.Run(folder, keep_last=3) as run: run.save(step, state)"):
        save(LIKE, path, step=0, keep=3)
    with Hint("Give the run its rule: Run(folder, keep_last=3)"):
        Run(path).save(0, LIKE, keep=3)
    assert_resumes(fill(path, range(5), keep_last=3), 4)
    assert folders(path) == [2, 3, 4]


def test_force_saves_a_step_that_is_not_due_and_a_second_save_replaces_it(path):
    with Hint("Decide in your loop, and call run.save(step, state, force=True)") as hint:
        Run(path, save_on_steps=[7])
    with Run(path, every=100) as run:
        run.save(7, LIKE, **hint.arguments)
        with Hint("Saving the newest step again replaces it. force=True makes a step due") as hint:
            run.save(7, state_of(7), overwrite=True)
        run.save(7, state_of(7), **hint.arguments)
    assert_resumes(run, 7)


def test_on_save_hears_of_each_step_once_it_can_be_read(path):
    with Hint("Use on_save=, which is called for each step that is durable"):
        Run(path, async_options=None)
    heard = []
    fill(path, [1, 2], on_save=lambda saved: heard.append(restore(path / str(saved.step))))
    assert_identical(heard, [state_of(1), state_of(2)])


def test_the_path_of_a_step_serves_each_call_that_takes_no_step(run):
    def folder_by(hint):
        return evaluate("jaxckpt.Run(folder).path(step)", hint, step=10)

    with Hint("To look at one step of a run, give jaxckpt.Run(folder).path(step)") as hint:
        jaxckpt.inspect("run", step=10)
    assert jaxckpt.inspect(folder_by(hint)).metadata["step"] == 10
    with Hint("To take one step of a run, give jaxckpt.Run(folder).path(step) as src") as hint:
        jaxckpt.convert("run", "copy", step=10)
    jaxckpt.convert(src=folder_by(hint), dst="copy")
    assert_identical(restore("copy"), state_of(10))
    with Hint("jaxckpt.restore(jaxckpt.Run(folder).path(step), like)") as hint:
        restore("run", LIKE, step=10)
    assert_identical(evaluate(hint.words, hint, step=10), state_of(10))
    with Hint("To check one step of a run, give jaxckpt.Run(folder).path(step)") as hint:
        jaxckpt.verify("run", step=10)
    damage(run.path(20))
    assert jaxckpt.verify(folder_by(hint)).nbytes == LIKE["w"].nbytes


def test_an_older_step_is_read_and_then_resumed(run):
    with Hint("To read another, call jaxckpt.restore(run.path(step), state)"):
        run.resume(LIKE, step=10)
    assert_identical(restore(run.path(10), LIKE), state_of(10))
    with Hint("and lose the later steps, call run.rewind(step) first"):
        run.resume(LIKE, step=10)
    run.rewind(10)
    assert_resumes(run, 10)


def test_a_run_goes_on_after_one_restore_in_place_of_resume(run):
    like, rename = {"step": 0, "v": LIKE["w"]}, {"w": "v"}
    with Run("run") as run:
        with Hint("Call jaxckpt.restore(run.path(run.latest), state, ...) once in place of resume"):
            run.resume(like, rename=rename)
        run.save(21, restore(run.path(run.latest), like, rename=rename))
    assert_identical(Run("run").resume(like), ({"step": 20, "v": state_of(20)["w"]}, 22))


W = np.arange(6, dtype="f4").reshape(2, 3)
SAVED = {"a": W, "b": -W}
LACKING = Hint(
    "may lack with allow_missing=, and the saved ones that are not to be read with allow_extra="
)
MOVING = Hint("Use rename= to move leaves, and mapping= to rearrange arrays")
# fmt: off
OF_RESTORE = [
    ("target", Hint("The template is like="), {"like": {"a": 0 * W, "b": 0 * W}}, SAVED),
    ("partial_restore", LACKING,
     {"like": {"a": 0 * W, "c": 2 * W}, "allow_missing": "c", "allow_extra": "b"},
     {"a": W, "c": 2 * W}),
    ("transforms", MOVING, {"rename": {"b": "c"}}, {"a": W, "c": -W}),
    ("transforms", MOVING, {"mapping": {"a": "a", "b": jaxckpt.From("b", "i o -> o i")}},
     {"a": W, "b": -W.T}),
]
# fmt: on


@pytest.mark.parametrize(("theirs", "hint", "ours", "wanted"), OF_RESTORE)
def test_our_keywords_of_restore_do_the_work_of_theirs(path, theirs, hint, ours, wanted):
    save(SAVED, path)
    with hint:
        restore(path, **{theirs: None})
    assert_identical(restore(path, **ours), wanted)


def test_to_and_the_template_say_where_arrays_go(path):
    save(W, path)
    device = jax.devices()[1]
    with Hint("Say where the arrays go with to=, or by the shardings of the template"):
        restore(path, device=device)
    for got in (restore(path, to=device), restore(path, jax.device_put(0 * W, device))):
        assert (got.devices(), got.tolist()) == ({device}, W.tolist())


def test_our_keywords_of_save_do_the_work_of_theirs(path):
    with Hint("Use metadata=."):
        save(W, path, custom_metadata={"rate": 0.5})
    save(W, path, metadata={"rate": 0.5})
    assert jaxckpt.inspect(path).metadata == {"rate": 0.5}
    with Hint("To replace a checkpoint, use overwrite=True") as hint:
        save(-W, path, force=True)
    save(-W, path, **hint.arguments)
    assert_identical(restore(path), -W)
    with Hint("To store floating leaves in another type, use dtype="):
        save(W, path, save_args=None)
    save(W, path, dtype="float16")
    assert_identical(restore(path), W.astype("f2"))


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda path: save(W, ckpt_dir=path), Hint("The order is save(state, path).")),
        (lambda path: save(path=path, item=W), Hint("The order is save(state, path). {}")),
        (lambda _: jaxckpt.dump, Hint("Use jaxckpt.save(state, path)")),
        (lambda _: jaxckpt.load, Hint("Use jaxckpt.restore(path, like)")),
        (
            lambda _: jaxckpt.Checkpointer,
            Hint("Call jaxckpt.save(state, path) and jaxckpt.restore(path, like)"),
        ),
    ],
)
def test_save_and_restore_take_the_tree_and_the_path(path, slip, hint):
    with hint:
        slip(path)
    save(W, path)
    assert_identical(restore(path, 0 * W), W)


def test_save_async_stands_for_their_checkpointer(path):
    with Hint("jaxckpt.save_async(state, path)") as hint:
        jaxckpt.AsyncCheckpointer()
    evaluate(hint.words, hint, state=W, path=path).result()
    assert_identical(restore(path), W)


def test_a_run_stands_for_their_functions_of_a_folder(run):
    with Hint("Use jaxckpt.Run(folder).latest") as hint:
        jaxckpt.latest_checkpoint("run")
    assert evaluate("jaxckpt.Run(folder).latest", hint) == 20
    with Hint("Use jaxckpt.Run(folder).follow()") as hint:
        jaxckpt.checkpoints_iterator("run")
    steps = evaluate("jaxckpt.Run(folder).follow()", hint)
    assert [next(steps), next(steps)] == [10, 20]
    steps.close()


def test_orbaxs_manager_takes_our_args_and_gives_its_folder(path):
    import orbax.checkpoint as ocp

    with Hint("For Orbax's own manager, see jaxckpt.orbax"):
        _ = jaxckpt.args
    with ocp.CheckpointManager(path) as manager:
        manager.save(3, args=jaxckpt.orbax.Save(SAVED))
    with Hint("Give its folder, which is manager.directory"):
        restore(manager)
    assert_identical(restore(manager.directory), SAVED)
