"""`jaxckpt.orbax`, inside a real manager of Orbax's."""

import asyncio
import dataclasses
import errno
import itertools
import json
import os
import re
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import nnx

import jaxckpt
from jaxckpt.orbax import Restore, Save
from jaxckpt.stores.local import LocalStore
from tests import processes
from tests.devices.meshes import make_mesh, put
from tests.faults.failing import FailingStore, Fault
from tests.run.states import MANIFEST, content, damage, full_disk, slow_disk, state_of
from tests.trees import assert_identical

PAGE = (processes.REPOSITORY / "docs/from-orbax.md").read_text("utf-8")
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
SCRIPT = BLOCKS[0].partition("unswitched = ")[0]


def manager(folder, **options):
    return ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options))


def manage(folder, steps, **options):
    with manager(folder, best_fn=lambda metrics: metrics["loss"], **options) as saving:
        for step in steps:
            items = {"state": Save(state_of(step)), "data": ocp.args.JsonSave({"n": step})}
            saving.save(step, args=ocp.args.Composite(**items), metrics={"loss": float(step)})


@pytest.mark.parametrize("in_background", [True, False])
def test_a_lone_item_comes_back_with_its_types_and_shardings(tmp_path, in_background):
    state = {0: put(np.arange(8.0, dtype="f4"), make_mesh(x=2), "x"), "0": (b"x", jnp.zeros(0))}
    with manager(tmp_path, enable_async_checkpointing=in_background) as saving:
        saving.save(3, args=Save(state))
    for args in (Restore(), None):
        with manager(tmp_path) as reading:
            restored = reading.restore(3, args=args)
            assert reading.item_metadata(3)[0].shape == (8,)
        assert_identical(restored, state)
        assert restored[0].sharding == state[0].sharding
    assert_identical(jaxckpt.restore(tmp_path), state)
    assert jaxckpt.inspect(tmp_path).left_out == ()


def test_it_works_in_a_plain_checkpointer_and_under_a_notebooks_event_loop(tmp_path):
    with ocp.Checkpointer(ocp.args.get_registered_handler_cls(Save)()) as plain:
        plain.save(tmp_path / "plain", args=Save(state_of(1)))
        assert_identical(plain.restore(tmp_path / "plain", args=Restore()), state_of(1))

    async def cell():
        manage(tmp_path / "run", [1])

    asyncio.run(cell())
    assert_identical(jaxckpt.restore(tmp_path / "run"), state_of(1))


def test_the_state_may_change_once_save_has_returned(tmp_path):
    state = state_of(1)
    with manager(tmp_path) as saving:
        with slow_disk():
            saving.save(1, args=Save(state))
            state["w"] += 1
            assert saving.is_saving_in_progress() and not (tmp_path / "1").exists()
        saving.save(2, args=Save(state))
    assert_identical(jaxckpt.restore(tmp_path / "1"), state_of(1))
    assert_identical(jaxckpt.restore(tmp_path / "2"), state)


def test_nothing_is_written_before_orbax_has_made_the_folder(tmp_path, monkeypatch):
    path_class = type(epath.Path(tmp_path))
    mkdir = path_class.mkdir
    monkeypatch.setattr(path_class, "mkdir", lambda *a, **k: time.sleep(0.2) or mkdir(*a, **k))
    manage(tmp_path, [1])
    assert_identical(jaxckpt.restore(tmp_path), state_of(1))


def test_restore_takes_its_options_for_old_steps_and_new_ones(tmp_path):
    with manager(tmp_path) as saving:
        saving.save(1, args=ocp.args.StandardSave(state_of(1)))
    with manager(tmp_path) as saving:
        saving.save(2, args=Save(state_of(2)))
        saving.wait_until_finished()
        for step in (1, 2):
            args = Restore(state_of(0) | {"new": 7}, allow_missing="new")
            assert_identical(saving.restore(step, args=args), state_of(step) | {"new": 7})


def test_a_manager_takes_item_names_but_no_other_handler_for_the_item(tmp_path):
    items = ocp.args.Composite(state=Save(state_of(1)))
    with ocp.CheckpointManager(tmp_path / "a", item_names=["state"]) as saving:
        saving.save(1, args=items)
    assert_identical(jaxckpt.restore(tmp_path / "a"), state_of(1))
    theirs = {"state": ocp.StandardCheckpointHandler()}
    saving = ocp.CheckpointManager(tmp_path / "b", item_handlers=theirs)
    with saving, pytest.raises(ValueError, match="does not match with any registered handler"):
        saving.save(1, args=items)


def test_a_step_is_a_dict_of_its_items_whoever_wrote_each(tmp_path):
    def linear(seed):
        return nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))

    items = {"actor": linear(1), "critic": linear(2), "theirs": state_of(3)}
    args = {name: Save(item) for name, item in items.items()}
    args |= {"theirs": ocp.args.StandardSave(state_of(3)), "data": ocp.args.JsonSave({"n": [1]})}
    with manager(tmp_path / "run") as saving:
        saving.save(5, args=ocp.args.Composite(**args))
    assert not jaxckpt.diff(jaxckpt.restore(tmp_path / "run"), items)
    like = {"actor": linear(0), "critic": linear(0), "theirs": state_of(0), "data": {"n": [0]}}
    state, start = jaxckpt.Run(tmp_path / "run").resume(like)
    assert start == 6 and not jaxckpt.diff(state, items | {"data": {"n": [1]}})
    assert state["actor"]["kernel"] is not state["critic"]["kernel"]
    jaxckpt.convert(tmp_path / "run", tmp_path / "copy")
    assert not jaxckpt.diff(tmp_path / "copy", items)
    assert not jaxckpt.verify(tmp_path / "run").has_checksums


def test_verify_checks_our_items_and_names_the_others(tmp_path):
    manage(tmp_path, [1, 2])
    outcome = jaxckpt.verify(tmp_path)
    assert outcome.has_checksums and outcome.steps == (1, 2)
    assert [name for name, _ in outcome.left_out] == ["1/data", "1/metrics", "2/data", "2/metrics"]
    damage(tmp_path / "2/state")
    with pytest.raises(jaxckpt.CorruptError, match=r"w +2/state/.*fails its checksum"):
        jaxckpt.verify(tmp_path)


@pytest.mark.parametrize("how", ["flip", "cut", "remove", "manifest", "no manifest", "emptied"])
def test_a_damaged_item_raises_and_a_run_passes_over_it_without_a_mark(tmp_path, how):
    manage(tmp_path, [1, 2])
    item = tmp_path / "2/state"
    for file in {"no manifest": [item / MANIFEST], "emptied": [*item.iterdir()]}.get(how, []):
        file.unlink()
    if how not in ("no manifest", "emptied"):
        damage(item, how)
    before, like = content(tmp_path / "2"), {"state": state_of(0), "data": {"n": 0}}
    with manager(tmp_path) as reading, pytest.raises(jaxckpt.CorruptError):
        reading.restore(2, args=ocp.args.Composite(state=Restore()))
    with jaxckpt.Run(tmp_path) as run:
        with pytest.warns(jaxckpt.CheckpointWarning, match="Step 2 is damaged"):
            assert_identical(run.resume(like), ({"state": state_of(1), "data": {"n": 1}}, 2))
        run.save(3, like)
    assert content(tmp_path / "2") == before


def test_a_damaged_leaf_is_named_by_its_path_in_the_step(tmp_path):
    with manager(tmp_path) as saving:
        saving.save(1, args=ocp.args.Composite(a=Save(state_of(1)), b=Save(state_of(2))))
    damage(tmp_path / "1/b")
    for call in (jaxckpt.restore, jaxckpt.verify):
        with pytest.raises(jaxckpt.CorruptError) as caught:
            call(tmp_path)
        assert caught.value.leaves == ("b/w",)
    assert_identical(jaxckpt.restore(tmp_path, select="!b/w")["a"], state_of(1))


@pytest.mark.filterwarnings("ignore::jaxckpt.CheckpointWarning")
def test_each_file_of_a_step_may_be_cut_or_lost(tmp_path):
    manage(tmp_path, [1, 2])
    like, outcomes = {"state": state_of(0), "data": {"n": 0}}, set()
    for file in [path for path in (tmp_path / "2").rglob("*") if path.is_file()]:
        whole = file.read_bytes()
        for data in (None, b"", whole[: len(whole) // 2], b"[1]"):
            file.unlink() if data is None else file.write_bytes(data)
            run = jaxckpt.Run(tmp_path, keep_best=("loss", "min"))
            assert run.best == 1 and run.history["loss"]["step"][0] == 1
            try:
                state, start = run.resume(like)
            except jaxckpt.MismatchError:
                assert (file.parent.name, data) == ("data", b"[1]")
                continue
            assert_identical(state, {"state": state_of(start - 1), "data": {"n": start - 1}})
            outcomes.add(start - 1)
        file.write_bytes(whole)
    assert outcomes == {1, 2}


def test_a_failed_write_is_the_managers_error_and_keeps_the_step_before(tmp_path):
    manage(tmp_path, [1])
    with full_disk(), pytest.raises(OSError, match="No space left"):
        manage(tmp_path, [2], max_to_keep=1)
    assert_identical(jaxckpt.restore(tmp_path), state_of(1))
    manage(tmp_path, [2], max_to_keep=1)
    assert_identical(jaxckpt.restore(tmp_path), state_of(2))


def test_each_operation_of_a_save_may_fail(tmp_path, monkeypatch):
    def failing(path):
        return FailingStore(LocalStore(path), fault)

    monkeypatch.setattr("jaxckpt.orbax.open_store", failing)
    for number in itertools.count():
        fault, folder = Fault("EIO", number), tmp_path / str(number)
        try:
            manage(folder, [1])
        except OSError as error:
            assert error.errno == errno.EIO and jaxckpt.Run(folder).latest is None
        else:
            assert_identical(jaxckpt.restore(folder), state_of(1))
        if not fault.struck:
            break
    assert number > 5


def test_a_leaf_that_cannot_be_stored_raises_at_once(tmp_path):
    with manager(tmp_path) as saving:
        with pytest.raises(jaxckpt.UnsupportedError, match="odd"):
            saving.save(1, args=Save({"odd": object()}))
        saving.save(2, args=Save(state_of(2)))
    assert_identical(jaxckpt.restore(tmp_path), state_of(2))


def test_a_cancelled_save_does_not_spoil_the_next(tmp_path):
    with manager(tmp_path) as saving:
        with slow_disk() as release:
            saving.save(1, args=Save(state_of(1)))
            threading.Timer(1, release.set).start()  # Cancelling may wait for the commit.
            saving.cancel()
        saving.save(2, args=Save(state_of(2)))
    for step in filter(str.isdigit, os.listdir(tmp_path)):
        assert_identical(jaxckpt.restore(tmp_path / step), state_of(int(step)))
    assert jaxckpt.Run(tmp_path).latest == 2


def test_the_name_of_the_handler_is_the_one_that_steps_have_stored(tmp_path):
    manage(tmp_path, [1])
    record = json.loads((tmp_path / "1/_CHECKPOINT_METADATA").read_text())
    assert record["item_handlers"]["state"] == "jaxckpt.orbax"


def test_it_is_an_attribute_but_no_part_of_a_star_import():
    assert jaxckpt.orbax.Save is Save and "orbax" not in jaxckpt.__all__


def test_the_page_names_each_option_and_call_of_the_manager():
    options = [field.name for field in dataclasses.fields(ocp.CheckpointManagerOptions)]
    calls = [name for name in vars(ocp.CheckpointManager) if not name.startswith("_")]
    tables = PAGE.partition("## The manager's options")[2]
    assert [name for name in options + calls if not re.search(rf"\b{name}\b", tables)] == []


TWO_HOSTS = """
import os, signal, sys
import numpy as np
import jaxckpt
from jaxckpt.stores.local import LocalStore

exec(sys.argv[1])
mesh, on_one = jax.sharding.Mesh(np.array(jax.devices()), "x"), new_state

def new_state():
    def spread(leaf):
        sharding = jax.NamedSharding(mesh, jax.P("x") if leaf.ndim else jax.P())
        return jax.jit(lambda: leaf, out_shardings=sharding)()
    return jax.tree.map(spread, on_one())

ours = {"Save": jaxckpt.orbax.Save, "Restore": jaxckpt.orbax.Restore}
if sys.argv[2] == "killed":
    train("inside", 50)
    publish = LocalStore.publish

    def die(store, *arguments, **options):
        if "/70." in store.location:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(store, *arguments, **options)

    LocalStore.publish = die
    train("inside", 100, **ours)
for name, given in {"inside": ours, "unswitched": {}}.items():
    jaxckpt.save(train(name, 100, **given), f"{name}-end")
"""


@pytest.mark.system
def test_the_pages_script_switches_on_two_hosts_and_survives_a_kill(tmp_path):
    first, second = processes.start_hosts(2, TWO_HOSTS, SCRIPT, "killed", cwd=tmp_path)
    killed = processes.finish(first)
    second.kill()
    processes.finish(second)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert list(tmp_path.glob("inside/70.orbax-checkpoint-tmp/state*/*.data"))
    assert jaxckpt.verify(jaxckpt.Run(tmp_path / "inside").path(60)).has_checksums
    processes.run_hosts(2, TWO_HOSTS, SCRIPT, "again", cwd=tmp_path)
    ends = [jaxckpt.restore(tmp_path / f"{name}-end") for name in ("inside", "unswitched")]
    assert_identical(*map(jax.tree.leaves, ends))
    assert ends[0]["progress"] == {"examples": 3200}
    assert len(list((tmp_path / "inside").glob("[0-9][0-9]"))) == 2
