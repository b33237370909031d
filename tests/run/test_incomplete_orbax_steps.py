"""A step of Orbax's that is unfinished, or has lost an item, never gives a part of its tree."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import jaxckpt
from jaxckpt.orbax import Save
from tests.trees import assert_identical

RECORD, COMMIT, MARKER = "_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint"
IN_PLACE = ocp.options.AtomicityMode.COMMIT_FILE


def tree_of(n):
    return {"b": jnp.full(2, -n, jnp.float32), "w": jnp.full(4, n, jnp.float32)}


def items_of(step):
    return {"opt": tree_of(10 * step), "params": tree_of(step)}


def in_place(ocdbt=True):
    context = v1.Context()
    context.atomicity.mode = IN_PLACE
    context.array.saving.use_ocdbt = ocdbt
    return context


def by_functions(folder, step):
    with in_place():
        v1.save_checkpointables(folder / str(step), items_of(step))


def by_functions_without_ocdbt(folder, step):
    with in_place(ocdbt=False):
        v1.save_checkpointables(folder / str(step), items_of(step))


def by_function_of_one_tree(folder, step):
    with in_place():
        v1.save(folder / str(step), items_of(step))


def by_v1_checkpointer(folder, step):
    with in_place(), v1.training.Checkpointer(folder) as saving:
        saving.save_checkpointables(step, items_of(step))


def by_checkpointer(folder, step):
    with ocp.StandardCheckpointer() as saving:
        saving.save(folder / str(step), items_of(step))


def by_manager(folder, step, Item=ocp.args.StandardSave):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    items = {name: Item(tree) for name, tree in items_of(step).items()}
    with ocp.CheckpointManager(folder, options=options) as saving:
        saving.save(step, args=ocp.args.Composite(**items), metrics={"loss": 1.0})


def by_manager_in_our_format(folder, step):
    by_manager(folder, step, Save)


def by_manager_with_json(folder, step):
    items = {name: ocp.args.StandardSave(tree) for name, tree in items_of(step).items()}
    with ocp.CheckpointManager(folder) as saving:
        saving.save(step, args=ocp.args.Composite(**items, data=ocp.args.JsonSave({"n": step})))


def by_manager_of_one_tree(folder, step):
    with ocp.CheckpointManager(folder) as saving:
        saving.save(step, args=ocp.args.StandardSave(items_of(step)))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def run_by(originals, tmp_path):
    """Give a copy of a folder with the steps 1 and 2, which Orbax writes once for all tests."""

    def copy(write):
        if not (original := originals / write.__name__).exists():
            for step in (1, 2):
                write(original, step)
        return shutil.copytree(original, tmp_path / "run")

    return copy


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(step, name, data):
    (step / name).parent.mkdir(parents=True, exist_ok=True)
    (step / name).write_bytes(data)


def stage_of(name):
    """Return when Orbax writes a file of a tree: its arrays, its description, its merged index."""
    if re.search(r"(^|/)_METADATA", name):
        return 1
    if re.search(r"ocdbt\.process_", name) or not re.search(r"(^|/)(d/|manifest\.ocdbt)", name):
        return 0
    return 2


def writes_before_the_end(files, item_by_item):
    """Return the writes of a save in place, up to the record that says that it is committed.

    Orbax writes its items side by side, so this gives one of the two extremes of their order.
    """
    content = sorted(name for name in files if name not in (RECORD, MARKER) and COMMIT not in name)
    content.sort(key=stage_of)
    if item_by_item:
        content.sort(key=lambda name: name.partition("/")[0])
    content += [name for name in files if name.endswith(f"/{COMMIT}")]
    writes = [(name, files[name]) for name in content]
    if MARKER in files:
        return [(MARKER, b""), *writes, (RECORD, b"")]
    begun = json.loads(files[RECORD]) | {"commit_timestamp_nsecs": None}
    return [(RECORD, json.dumps(begun).encode()), *writes]


def assert_resumes(folder, step):
    assert_identical(jaxckpt.Run(folder).resume(items_of(0)), (items_of(step), step + 1))


def assert_unfinished(folder):
    assert jaxckpt.Run(folder).latest == 1
    assert_resumes(folder, 1)
    with pytest.raises(jaxckpt.NotFoundError, match=r"did not finish\. Use an earlier step"):
        jaxckpt.restore(folder / "2")


def assert_damaged(folder, cause):
    for call, path in [(jaxckpt.restore, folder / "2"), (jaxckpt.verify, folder)]:
        with pytest.raises(jaxckpt.CorruptError, match=f"{cause}.* an earlier step"):
            call(path)
    with pytest.warns(jaxckpt.CheckpointWarning) as caught:
        assert_resumes(folder, 1)
    assert any(re.match(f"Step 2 is damaged.*{cause}", str(one.message)) for one in caught)


@pytest.mark.parametrize(
    ("write", "item_by_item"),
    [
        (by_functions, True),
        (by_functions, False),
        (by_functions_without_ocdbt, True),
        (by_function_of_one_tree, False),
        (by_v1_checkpointer, True),
        (by_manager, False),
        (by_checkpointer, False),
    ],
)
@pytest.mark.system
def test_a_save_in_place_is_unfinished_after_each_of_its_writes(run_by, write, item_by_item):
    folder = run_by(write)
    files = files_in(step := folder / "2")
    shutil.rmtree(step)
    for name, data in writes_before_the_end(files, item_by_item):
        put(step, name, data)
        assert_unfinished(folder)
    assert "Step 2 is unfinished" in repr(jaxckpt.verify(folder))
    for name in (RECORD, COMMIT):
        put(step, name, files[name])
        assert_resumes(folder, 2)


def test_orbaxs_functions_write_their_record_after_all_else_but_the_commit(tmp_path, monkeypatch):
    """The replays above, and the rule that they test, rest on this order."""
    from orbax.checkpoint.experimental.v1._src.metadata import serialization

    seen, write = [], serialization.write

    async def look_and_write(path, content):
        seen.append(files_in(tmp_path / "2").keys())
        await write(path, content)

    monkeypatch.setattr(serialization, "write", look_and_write)
    by_functions(tmp_path, 2)
    assert seen == [files_in(tmp_path / "2").keys() - {RECORD, COMMIT}] and MARKER in seen[0]


@pytest.mark.parametrize("write", [by_functions, by_functions_without_ocdbt])
def test_the_first_files_of_an_item_may_come_before_the_marker(run_by, write):
    folder = run_by(write)
    files = files_in(folder / "2/opt")
    shutil.rmtree(folder / "2")
    first = ["_sharding", "array_metadatas/process_0"]
    for name in [*first, *sorted(name for name in files if stage_of(name) == 0)]:
        put(folder / "2/opt", name, files[name])
        assert_unfinished(folder)


def test_a_half_written_item_is_not_read_by_its_path_nor_as_zarr(run_by):
    folder = run_by(by_functions_without_ocdbt)
    for name in (RECORD, COMMIT, "opt/_METADATA"):
        (folder / "2" / name).unlink()
    shutil.rmtree(folder / "2/opt/w")
    assert_identical(jaxckpt.restore(folder / "2/params"), tree_of(2))
    shutil.rmtree(folder / "2/params")
    shutil.rmtree(folder / "1")
    for path in (folder / "2/opt", folder):
        with pytest.raises(jaxckpt.NotFoundError, match="did not finish"):
            jaxckpt.restore(path)
    assert jaxckpt.Run(folder).resume(items_of(0))[1] == 0


def test_the_numbered_items_of_an_unfinished_save_are_not_taken_for_steps(tmp_path):
    v1.save_checkpointables(tmp_path / "final", {"critic_1": tree_of(1), "critic_2": tree_of(2)})
    for name in (RECORD, COMMIT):
        (tmp_path / "final" / name).unlink()
    with pytest.raises(jaxckpt.NotFoundError, match="did not finish"):
        jaxckpt.restore(tmp_path / "final")


def lose(item, how):
    if how == "absent":
        shutil.rmtree(item)
    elif how == "only folders":
        for name in files_in(item):
            (item / name).unlink()
    else:
        shutil.rmtree(item)
        item.mkdir()
        if how == "only the commit":
            (item / COMMIT).touch()
            (item / ".DS_Store").touch()


@pytest.mark.parametrize("how", ["absent", "emptied", "only folders", "only the commit"])
@pytest.mark.parametrize(
    ("write", "item"),
    [
        (by_functions, "opt"),
        (by_function_of_one_tree, "state"),
        (by_v1_checkpointer, "params"),
        (by_manager, "opt"),
        (by_manager_in_our_format, "params"),
        (by_manager_with_json, "data"),
        (by_manager_of_one_tree, "default"),
    ],
)
@pytest.mark.sampled(8)
def test_a_step_that_has_lost_an_item_is_damaged(run_by, write, item, how):
    folder = run_by(write)
    lose(folder / "2" / item, how)
    assert_damaged(folder, f"lost the item {item}")


def test_a_step_with_only_its_metrics_left_names_all_that_is_lost(run_by):
    folder = run_by(by_manager_in_our_format)
    for item in ("opt", "params"):
        lose(folder / "2" / item, "absent")
    assert_damaged(folder, "lost the items opt, params")
    shutil.rmtree(folder / "1")
    with pytest.raises(jaxckpt.CorruptError, match=r"Every step .* is damaged"):
        jaxckpt.Run(folder).resume(items_of(0))


@pytest.mark.parametrize(
    ("write", "tree", "kept"),
    [
        (by_checkpointer, "2", [RECORD, COMMIT]),
        (by_manager, "2/opt", ["_sharding", COMMIT]),
        (by_functions, "2/opt", ["array_metadatas"]),
    ],
)
def test_a_tree_of_which_only_notes_are_left_is_damaged(run_by, write, tree, kept):
    folder = run_by(write)
    for path in (folder / tree).iterdir():
        if path.name not in kept:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert_damaged(folder, "(arrays are missing|lost the item opt)")


@pytest.mark.parametrize("write", [by_manager, by_manager_in_our_format])
def test_a_stray_file_does_not_stand_in_for_a_tree(run_by, write):
    folder = run_by(write)
    lose(folder / "2/opt", "emptied")
    (folder / "2/opt/README").write_text("Deleted to save room.")
    assert_damaged(folder, "lost the item opt")


def test_grains_item_can_be_lost_too(repository, tmp_path):
    folder = shutil.copytree(repository / "tests/formats/data/others/grain", tmp_path / "run")
    lose(folder / "7/it", "only the commit")
    with pytest.raises(jaxckpt.CorruptError, match="lost the item it"):
        jaxckpt.verify(folder)


def edit_handlers(step, edit):
    record = json.loads((step / RECORD).read_text())
    edit(record["item_handlers"])
    (step / RECORD).write_text(json.dumps(record))


@pytest.mark.parametrize("write", [by_functions, by_manager, by_manager_in_our_format])
def test_both_ways_to_do_without_an_item_give_the_rest(run_by, write):
    folder = run_by(write)
    shutil.rmtree(folder / "2/opt")
    with pytest.raises(jaxckpt.CorruptError) as caught:
        jaxckpt.restore(folder)
    path = json.loads(re.search(r'jaxckpt\.restore\((".*?")\)', str(caught.value))[1])
    assert_identical(jaxckpt.restore(path), tree_of(2))
    assert f'delete opt from the folder and from "item_handlers" in {RECORD}' in str(caught.value)
    edit_handlers(folder / "2", lambda handlers: handlers.pop("opt"))
    assert jaxckpt.verify(folder).steps == (1, 2)
    resumed = jaxckpt.Run(folder).resume({"params": tree_of(0)})
    assert_identical(resumed, ({"params": tree_of(2)}, 3))


def test_an_item_that_orbax_deletes_is_no_damage_even_halfway(run_by, monkeypatch):
    from orbax.checkpoint.experimental.v1._src.deletion import path_utils

    async def stop_halfway(item, destination):
        (item / "_METADATA").unlink()
        raise InterruptedError

    step = run_by(by_functions) / "2"
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(path_utils, "delete_path", stop_halfway)
        v1.delete(step, checkpointable_name="opt")
    with pytest.warns(jaxckpt.CheckpointWarning, match="Left out: opt"):
        assert_identical(jaxckpt.restore(step), tree_of(2))
    v1.delete(step, checkpointable_name="opt")
    assert_identical(jaxckpt.restore(step), tree_of(2))


@pytest.mark.parametrize(
    ("write", "unwritten"),
    [
        (by_functions, [COMMIT]),  # As Orbax 0.11.24 leaves a step that it has renamed.
        (by_functions, [RECORD]),
        (by_manager, [COMMIT]),
        (by_manager, [COMMIT, RECORD]),
        (by_manager, [COMMIT, RECORD, "_METADATA"]),
    ],
)
def test_a_step_without_the_notes_of_a_recent_orbax_is_sound(run_by, write, unwritten):
    folder = run_by(write)
    for name in unwritten:
        for path in folder.rglob(name):
            path.unlink()
    assert jaxckpt.verify(folder).steps == (1, 2)
    assert_resumes(folder, 2)


def test_a_step_is_whole_without_its_metrics(run_by):
    folder = run_by(by_manager)
    shutil.rmtree(folder / "2/metrics")
    assert_resumes(folder, 2)
    assert [name for name, _ in jaxckpt.verify(folder / "2").left_out] == ["metrics"]


def test_a_save_in_parts_and_items_that_are_not_trees_are_sound(tmp_path):
    for name, tree in items_of(1).items():
        v1.partial.save(tmp_path / "1", {name: tree})
    v1.partial.finalize(tmp_path / "1")
    assert_resumes(tmp_path, 1)
    items = {
        "state": ocp.args.PyTreeSave({"name": "only text"}),
        "array": ocp.args.ArraySave(np.ones(2)),
        "json": ocp.args.JsonSave({}),
        "nested": ocp.args.Composite(inner=ocp.args.JsonSave({})),
        "numpy_key": ocp.args.NumpyRandomKeySave(np.random.RandomState(0).get_state()),
    }
    with ocp.CheckpointManager(tmp_path) as saving:
        saving.save(2, args=ocp.args.Composite(**items))
    assert jaxckpt.verify(tmp_path).steps == (1, 2)


class WithNothingToSave:
    async def save(self, directory):
        async def nothing():
            pass

        return nothing()

    async def load(self, directory):
        raise NotImplementedError


def test_an_item_that_saved_nothing_needs_no_folder(tmp_path):
    v1.save_checkpointables(tmp_path / "2", {**items_of(2), "idle": WithNothingToSave()})
    assert jaxckpt.verify(tmp_path).steps == (2,)
    (tmp_path / "2/idle").rmdir()  # As in a bucket.
    with pytest.warns(jaxckpt.CheckpointWarning, match=r"idle \(an item that has no folder"):
        assert_resumes(tmp_path, 2)


def test_an_item_of_an_unknown_handler_is_lost_if_its_commit_file_is(run_by):
    folder = run_by(by_manager_with_json)
    edit_handlers(folder / "2", lambda handlers: handlers.update(data="trainer.DataHandler"))
    lose(folder / "2/data", "only the commit")
    assert jaxckpt.verify(folder).steps == (1, 2)
    lose(folder / "2/data", "absent")
    assert_damaged(folder, "lost the item data")
