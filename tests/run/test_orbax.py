"""A run takes over the folder of a real Orbax manager."""

import errno
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import jaxckpt
from tests.run.states import content, content_beside_history, curve, damage, fill, hide
from tests.trees import assert_identical


def state_of(step):
    params = {"layers": [{"w": jnp.full((2, 3), step, jnp.float32)}]}
    return {"params": params, "opt": optax.adam(0.1).init(params), "key": jax.random.key(step)}


def manage(folder, steps, arguments=ocp.args.StandardSave, **options):
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            manager.save(step, args=arguments(state_of(step)))


def assert_resumes(run, step):
    state, start = run.resume(state_of(0))
    assert_identical(jax.tree.leaves(state), jax.tree.leaves(state_of(step)))
    assert (jax.tree.structure(state), start) == (jax.tree.structure(state_of(0)), step + 1)


def with_json(state):
    return ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave({"n": 1}))


@pytest.mark.filterwarnings("ignore:.*left out.*data")
@pytest.mark.parametrize(
    "options",
    [{}, {"step_prefix": "checkpoint"}, {"step_format_fixed_length": 6}, {"arguments": with_json}],
    ids=["plain", "prefix", "zeros", "items"],
)
def test_it_goes_on_from_orbaxs_newest_step_and_leaves_those_untouched(tmp_path, options):
    manage(tmp_path, [9, 10], **options)
    (tmp_path / "11.orbax-checkpoint-tmp/default").mkdir(parents=True)
    before = content(tmp_path)
    with jaxckpt.Run(tmp_path, keep_last=1, incremental=True) as run:
        assert_resumes(run, 10)
        for step in (11, 12):
            run.save(step, state_of(step))
    assert run.steps == [12]
    assert_resumes(jaxckpt.Run(tmp_path), 12)
    run.rewind(10)
    assert content_beside_history(tmp_path) == before
    assert_resumes(run, 10)


def test_orbaxs_steps_are_never_replaced_or_rewound(tmp_path):
    manage(tmp_path, [3])
    before, run = content(tmp_path), jaxckpt.Run(tmp_path)
    with pytest.raises(jaxckpt.MismatchError, match="already has step 3"):
        run.save(0, state_of(0))
    with pytest.raises(jaxckpt.MismatchError, match="is Orbax's"):
        run.rewind(-1)
    with pytest.raises(jaxckpt.MismatchError, match="already has step 3"):
        run.save(3, state_of(3))
    assert_resumes(run, 3)
    with pytest.warns(UserWarning, match="Step 3 is not saved"):
        assert not run.save(3, state_of(3))
    assert content(tmp_path) == before


def test_a_step_of_orbaxs_that_lost_its_data_is_passed_over(tmp_path):
    manage(tmp_path, [1, 2])
    for file in (tmp_path / "2").rglob("d/*"):
        file.write_bytes(b"")
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert_resumes(jaxckpt.Run(tmp_path), 1)


def test_a_damaged_step_of_orbaxs_does_not_stop_a_save_and_is_never_replaced(tmp_path):
    manage(tmp_path, [1, 3])
    for file in (tmp_path / "3").rglob("d/*"):
        file.write_bytes(b"")
    before = content(tmp_path / "3")
    with jaxckpt.Run(tmp_path) as run:
        run.save(2, state_of(2))
    with pytest.warns(UserWarning, match="is not saved, because .* is Orbax's"), run:
        run.save(3, state_of(3))
    assert (run.steps, content(tmp_path / "3")) == ([2], before)


def test_if_all_of_orbaxs_steps_are_damaged_rewind_is_not_advised(tmp_path):
    manage(tmp_path, [1])
    for file in tmp_path.rglob("d/*"):
        file.write_bytes(b"")
    with pytest.raises(jaxckpt.CorruptError, match="start afresh in another folder"):
        jaxckpt.Run(tmp_path).resume(state_of(0))


def test_a_step_that_orbax_has_not_committed_is_neither_taken_nor_written_to(tmp_path):
    """In a bucket, and so in a copy of one, Orbax writes a step under its final name."""
    manage(tmp_path, [1, 2])
    record = tmp_path / "2/_CHECKPOINT_METADATA"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}))
    for file in tmp_path.glob("2/**/commit_success.txt"):
        file.unlink()
    before = content(tmp_path)
    assert_resumes(run := jaxckpt.Run(tmp_path), 1)
    with pytest.warns(UserWarning, match="is not saved, because .* is Orbax's"), run:
        run.save(2, state_of(2))
    assert content(tmp_path) == before


def test_a_temporary_folder_of_orbaxs_is_named_as_unfinished_and_never_taken(tmp_path):
    manage(tmp_path, [1])
    (tmp_path / "2.orbax-checkpoint-tmp-7").mkdir()
    shutil.copytree(tmp_path / "1", tmp_path / "3.orbax-checkpoint-tmp")
    assert_resumes(jaxckpt.Run(tmp_path), 1)
    assert repr(jaxckpt.verify(tmp_path)).count("is unfinished") == 2


def test_orbaxs_steps_under_two_prefixes_are_not_ranked(tmp_path):
    manage(tmp_path, [1], step_prefix="actor")
    manage(tmp_path, [2], step_prefix="critic")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"several prefixes \(actor, critic\)"):
        jaxckpt.Run(tmp_path).resume(state_of(0))


def test_an_export_does_not_stand_in_for_a_step_that_cannot_be_looked_at(tmp_path, monkeypatch):
    fill(tmp_path, [1])
    manage(tmp_path, [50], step_prefix="export")
    hide(monkeypatch, tmp_path / "1", errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        jaxckpt.Run(tmp_path).resume(state_of(0))


@pytest.mark.parametrize(("name", "has_record"), [("7", True), ("7", False), ("final", True)])
def test_the_numbered_items_of_one_step_are_not_taken_for_steps(tmp_path, name, has_record):
    def critics(state):
        return ocp.args.Composite(**{f"critic_{n}": ocp.args.StandardSave(state) for n in (1, 2)})

    manage(tmp_path, [7], critics)
    if not has_record:
        (tmp_path / "7/_CHECKPOINT_METADATA").unlink()
    with pytest.raises(jaxckpt.CheckpointError, match=r"is one checkpoint|cannot read as steps"):
        jaxckpt.Run((tmp_path / "7").rename(tmp_path / name)).resume(state_of(0))


def test_a_run_that_has_passed_over_a_step_of_orbaxs_saves_that_step_itself(tmp_path):
    manage(tmp_path, [1, 2], step_prefix="checkpoint")
    for file in (tmp_path / "checkpoint_2").rglob("d/*"):
        file.write_bytes(b"")
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert_resumes(run := jaxckpt.Run(tmp_path), 1)
    run.save(2, state_of(2))
    assert_resumes(run, 2)


def manage_with_metrics(folder, metrics, **options):
    options = ocp.CheckpointManagerOptions(best_fn=lambda _: 0, **options)
    with ocp.CheckpointManager(folder, options=options, metadata={"width": 8}) as manager:
        for step, given in metrics.items():
            manager.save(step, args=ocp.args.StandardSave(state_of(step)), metrics=given)


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "2"), ({"step_prefix": "step"}, "step_2"), ({"step_format_fixed_length": 3}, "002")],
)
def test_orbaxs_steps_count_for_best_history_and_path(tmp_path, options, name):
    manage_with_metrics(tmp_path, {1: {"loss": 3}, 2: {"loss": 1.0}, 3: {"loss": 2.0}}, **options)
    before = content(tmp_path)
    with jaxckpt.Run(tmp_path, keep_best=("loss", "min")) as run:
        assert (run.best, run.metadata, run.steps) == (2, {"width": 8}, [])
        for step, loss in {4: 5.0, 5: 4.0}.items():
            run.save(step, state_of(step), metrics={"loss": loss})
    run = jaxckpt.Run(tmp_path)
    assert (run.best, run.metadata, run.steps) == (2, {"width": 8}, [5])
    assert (run.path(2), run.path(5), run.path(9)) == tuple(tmp_path / n for n in (name, "5", "9"))
    assert curve(run, "loss") == {1: 3, 2: 1, 3: 2, 4: 5, 5: 4}
    run.report(1, {"loss": 0.5})
    assert run.best == 1 and curve(run, "loss")[1] == 0.5
    run.save(6, state_of(6), metrics={"loss": 0.1})
    assert run.best == 6 and before.items() <= content(tmp_path).items()


def test_orbaxs_metrics_may_be_any_tree(tmp_path):
    given = {1: 0.5, 2: {"eval": {"loss": 2, "note": "x"}, "top": [3.0]}, 3: None, 4: [0] * 101}
    manage_with_metrics(tmp_path, given)
    run = jaxckpt.Run(tmp_path)
    expected = {"metrics": {1: 0.5}, "top/0": {2: 3}, "eval/loss": {2: 2}}
    assert {name: curve(run, name) for name in run.history} == expected
    jaxckpt.convert(tmp_path / "2", tmp_path / "new/2")
    assert curve(jaxckpt.Run(tmp_path / "new"), "eval/loss") == {2: 2}


def test_damaged_metrics_of_orbaxs_are_named(tmp_path):
    manage_with_metrics(tmp_path, {1: {"loss": 2.0}, 2: {"loss": 1.0}})
    (tmp_path / "2/metrics/metrics").write_text('{"loss": 1.')
    with pytest.warns(jaxckpt.CheckpointWarning, match="Step 2 is damaged.*not valid JSON"):
        assert curve(jaxckpt.Run(tmp_path), "loss") == {1: 2}


@pytest.mark.parametrize(
    ("like", "saved"),
    [
        ({"n": 0, "shape": (0, 0), "name": ""}, {"n": 2**70, "shape": (3, 4), "name": "é"}),
        ({"best": float("inf"), "by_class": {0: 0.0}}, {"best": 0.1, "by_class": {0: 0.5}}),
        (jaxckpt.Opaque({}), {"losses": [1.0, 0.5], "file": None}),
    ],
)
def test_a_json_item_comes_back_as_its_template(tmp_path, like, saved):
    def both(state):
        return ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave(saved))

    manage(tmp_path, [1], both)
    for step in (2, 3):  # The second time, it is the run's own step.
        with jaxckpt.Run(tmp_path) as run:
            items, start = run.resume({"state": state_of(0), "data": like})
            run.save(step, items)
        assert_identical((getattr(items["data"], "value", items["data"]), start), (saved, step))


def test_damaged_metadata_of_the_manager_is_a_warning(tmp_path):
    manage_with_metrics(tmp_path, {1: 0.5})
    (tmp_path / "metadata/_ROOT_METADATA").write_text('{"custom')
    with pytest.warns(jaxckpt.CheckpointWarning, match="lost the metadata.*_ROOT_METADATA"):
        assert jaxckpt.Run(tmp_path).metadata == {}


def test_metrics_whose_names_would_fill_the_memory_are_refused(tmp_path):
    greedy = {"x" * 100_000: dict.fromkeys(map(str, range(5000)), 0)}
    manage_with_metrics(tmp_path, {1: greedy, 2: 0.5})
    jaxckpt.save(0, tmp_path / "0", metadata={"metrics": greedy})
    with pytest.warns(jaxckpt.CheckpointWarning, match="JAXCKPT_MAX_EXPANDED_BYTES") as caught:
        assert list(jaxckpt.Run(tmp_path).history) == ["metrics"]
    assert len(caught) == 2


def test_a_folder_of_orbaxs_newer_api_is_taken_over_too(tmp_path):
    with v1.training.Checkpointer(tmp_path, custom_metadata={"width": 8}) as saving:
        for step, loss in {1: 1.0, 2: 2.0}.items():
            saving.save(step, state_of(step), metrics={"loss": loss})
    run = jaxckpt.Run(tmp_path, keep_best=("loss", "min"))
    assert (run.best, run.metadata, curve(run, "loss")) == (1, {"width": 8}, {1: 1, 2: 2})
    assert_resumes(run, 2)


def noting_paths(call, paths):
    """Wrap a function of `os`, so that it adds the path that it is given to a list."""

    def note_and_call(path, *arguments, **options):
        paths.append(Path(path))
        return call(path, *arguments, **options)

    return note_and_call


def test_listing_the_steps_opens_none_of_orbaxs_and_the_best_is_still_found(tmp_path, monkeypatch):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, loss in enumerate([2.0, 1.0, 3.0]):
            manager.save(step, args=ocp.args.StandardSave(state_of(step)), metrics={"loss": loss})
    monkeypatch.setattr("jaxckpt.runfolder.state.SETTLED_AFTER", -60)
    run = jaxckpt.Run(tmp_path, keep_best=("loss", "min"))
    touched = []
    for call in ("open", "scandir", "listdir"):
        monkeypatch.setattr(os, call, noting_paths(getattr(os, call), touched))
    assert run.steps == []
    assert touched and not list(filter(Path.is_file, touched))
    assert (run.best, run.steps, run.best) == (1, [], 1)
    assert tmp_path / "1/metrics/metrics" in touched
    touched.clear()
    assert (run.steps, run.best, run.steps) == ([], 1, [])
    steps = [tmp_path / str(step) for step in range(3)]
    assert not [path for path in touched if any(map(path.is_relative_to, steps))]


@pytest.mark.parametrize("how", ["damaged", "unfinished", "begun by v1"])
def test_a_run_saves_the_next_step_in_place_of_one_that_orbax_has_spoilt(tmp_path, how):
    manage_with_metrics(tmp_path, {0: {"loss": 2}, 10: {"loss": -1}})
    if how == "damaged":
        shutil.rmtree(tmp_path / "10/default/d")
    else:
        for file in [*tmp_path.glob("10/**/commit_success.txt")]:
            file.unlink()
        record = tmp_path / "10/_CHECKPOINT_METADATA"
        fields = json.loads(record.read_text()) | {"commit_timestamp_nsecs": None}
        record.write_text(json.dumps(fields))
        if how == "begun by v1":
            record.rename(tmp_path / "10/orbax.checkpoint")
    before, run = content(tmp_path / "10"), jaxckpt.Run(tmp_path, every=10)
    with pytest.warns(UserWarning) as caught:
        run.loop(lambda state, _: (state, {"loss": 1}), state_of(0), 25)
    assert sum("Step 10 is not saved" in str(one.message) for one in caught) == 1
    assert (run.steps, content(tmp_path / "10")) == ([11, 20, 24], before)
    assert list(curve(run, "loss")) == [0, 11, 20, 24]


@pytest.mark.parametrize("has_history", [True, False])
def test_steps_under_a_prefix_go_on_counting_after_the_runs_own(tmp_path, has_history):
    manage_with_metrics(tmp_path, {10: {"loss": 1}, 20: {"loss": 2}}, step_prefix="model")
    with jaxckpt.Run(tmp_path, keep_best=("loss", "min")) as run:
        with pytest.warns(UserWarning, match="is taken for step 20"):
            assert_resumes(run, 20)
        run.save(30, state_of(30), metrics={"loss": 9})
    manage(tmp_path, [99], step_prefix="export")
    if not has_history:
        shutil.rmtree(tmp_path / ".history")
    run = jaxckpt.Run(tmp_path)
    assert (run.best, run.path(10).name, run.latest) == (10, "model_10", 30)
    assert curve(run, "loss") == {10: 1, 20: 2, 30: 9}
    damage(tmp_path / "30")
    with pytest.warns(UserWarning, match="Step 30 is damaged|is taken for step 20"):
        assert_resumes(run, 20)


def test_a_run_that_ends_at_a_step_which_orbax_has_spoilt_says_that_it_is_not_saved(tmp_path):
    manage(tmp_path / "run", [0, 10])
    shutil.rmtree(tmp_path / "run/10/default/d")
    run = jaxckpt.Run(tmp_path / "run", every=10)
    with pytest.warns(UserWarning) as caught:
        state = run.loop(lambda _, step: (state_of(step), None), state_of(0), 11)
    assert "If none follows, move that out of the run" in str(caught[-1].message)
    (tmp_path / "run/10").rename(tmp_path / "aside")
    run.save(10, state)
    assert_resumes(run, 10)
