"""`run.delete`, `run.trim`, and what `run.rewind` checks first."""

import errno
import functools
import shutil
import threading
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.cli import main
from jaxckpt.native import manifest, plan
from jaxckpt.run import pruning, trimming
from jaxckpt.runfolder.state import RunState
from jaxckpt.stores.local import LocalStore
from tests.run.states import (
    MANIFEST,
    assert_resumes,
    before_each_commit,
    content,
    damage,
    fill,
    folders,
    save,
    state_of,
    write_orbax,
)
from tests.stores.conftest import store  # noqa: F401
from tests.trees import assert_identical


def data_bytes(folder):
    return sum({f.stat().st_ino: f.stat().st_size for f in folder.rglob("*.data")}.values())


@pytest.mark.parametrize("compress", [False, True])
def test_a_trimmed_step_keeps_all_but_the_leaves_that_go(tmp_path, compress):
    rows = NamedSharding(jax.make_mesh((8,), ("x",)), P("x"))
    params = {"w": jax.device_put(jnp.ones(8000), rows)}
    state = {"params": params, "opt": optax.adam(1.0).init(params), "key": jax.random.key(0)}
    run = jaxckpt.Run(tmp_path, compress=compress)
    run.save(0, state, metrics={"loss": 1}, metadata={"note": "x"})
    (run.path(0) / "plot.png").touch()
    before, nbytes = manifest.read(LocalStore(tmp_path / "0")), data_bytes(tmp_path)
    run.trim(0, "!opt")
    after, got = manifest.read(LocalStore(tmp_path / "0")), jaxckpt.restore(tmp_path)
    assert_identical(got, {"params": params, "key": state["key"]})
    assert got["params"]["w"].sharding == rows and (tmp_path / "0/plot.png").exists()
    assert (after.metadata, after.stamp.time) == (before.metadata, before.stamp.time)
    assert data_bytes(tmp_path) < 0.7 * nbytes
    assert_identical(run.resume(state, allow_missing="opt")[0], state)


def test_trimming_holds_little_and_shared_bytes_stay_shared(tmp_path, monkeypatch):
    for size in ("FILE", "PIECE"):
        monkeypatch.setattr(plan, size, 1 << 20)
    frozen = np.arange(8 << 20, dtype="f8")
    with jaxckpt.Run(tmp_path, incremental=True) as run:
        for step in range(2):
            run.save(step, {"frozen": frozen, "opt": np.full(9, step)})
    run.trim(1, "frozen")
    assert data_bytes(tmp_path) < 1.3 * frozen.nbytes
    tracemalloc.start()
    try:
        run.trim(0, "frozen")
        assert tracemalloc.get_traced_memory()[1] < frozen.nbytes * 0.6
    finally:
        tracemalloc.stop()


def test_a_follower_does_not_take_a_trimmed_step_for_a_new_one(tmp_path):
    run = fill(tmp_path, range(3))
    steps = jaxckpt.Run(tmp_path).follow(0)
    assert [next(steps) for _ in range(3)] == [0, 1, 2]
    for step in range(3):
        run.trim(step, "w")
    assert list(steps) == []


def test_what_is_refused_changes_nothing(tmp_path):
    write_orbax(tmp_path / "run/checkpoint_0", state_of(0))
    run = fill(tmp_path / "run", [1, 2])
    jaxckpt.save(state_of(3), tmp_path / "theirs")
    (tmp_path / "run/3").symlink_to(tmp_path / "theirs")
    damage(tmp_path / "run/2")
    before = content(tmp_path)
    for call, arguments, error, text in [
        (run.delete, [0], jaxckpt.MismatchError, "Orbax's"),
        (run.trim, [0, "w"], jaxckpt.MismatchError, "Orbax's"),
        (run.delete, [9], jaxckpt.NotFoundError, "no step 9"),
        (run.trim, [9, "w"], jaxckpt.NotFoundError, "no step 9"),
        (run.trim, [1, "!opt"], jaxckpt.MismatchError, "matches nothing"),
        (run.trim, [1, "!*"], jaxckpt.MismatchError, "leaves nothing"),
        (run.trim, [1, None], jaxckpt.UnsupportedError, "the leaves to keep"),
        (run.trim, [2, "w"], jaxckpt.CorruptError, "damaged"),
        (run.trim, [3, "w"], jaxckpt.UnsupportedError, "is a link"),
    ]:
        with pytest.raises(error, match=text):
            call(*arguments)
        assert content(tmp_path) == before
    run.delete(2)
    run.delete(3)
    assert folders(tmp_path / "run") == [1] and jaxckpt.verify(tmp_path / "theirs")


@pytest.mark.parametrize("moment", ["before its draft", "after its last look"])
@pytest.mark.parametrize("trainer_does", ["save", "rewind and save", "prune"])
@pytest.mark.sampled(6)
def test_a_trim_never_undoes_what_the_trainer_does_meanwhile(
    store,  # noqa: F811
    monkeypatch,
    moment,
    trainer_does,
):
    def cut_in():
        monkeypatch.setattr(type(store), "publish", publish)
        if trainer_does == "rewind and save":
            trainer.rewind(0)
        save(trainer, 2 if trainer_does == "prune" else 1, weights=9)

    def look_and_cut_in(decide, is_there):
        verdict = decide(is_there)
        cut_in()
        return verdict

    def publish_late(folder, name, data, *, replace, scratch):
        if name == MANIFEST and moment == "after its last look" and callable(replace):
            replace = functools.partial(look_and_cut_in, replace)
        elif name == MANIFEST:
            cut_in()
        publish(folder, name, data, replace=replace, scratch=scratch)

    trainer, publish = fill(store, [0, 1], keep_every=100), type(store).publish
    monkeypatch.setattr(type(store), "publish", publish_late)
    if trainer_does == "prune":  # That waits for the next save.
        jaxckpt.Run(store).trim(1, "w")
        assert list(jaxckpt.restore(store.child("1"))) == ["w"]
        save(trainer, 3)
        assert trainer.steps == [0, 3] and not store.child("1").names()
        return
    with pytest.raises(jaxckpt.ReplacedError, match="stays whole"):
        jaxckpt.Run(store).trim(1, "w")
    assert_identical(jaxckpt.restore(store), state_of(9))
    assert len(store.child("1").names()) == 2


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.sampled(1)
def test_trimming_an_incremental_run_never_makes_it_grow(tmp_path, is_sharded, compress):
    frozen = np.random.default_rng(0).random((1024, 2048), "f4")
    if is_sharded:
        frozen = jax.device_put(frozen, NamedSharding(jax.make_mesh((8,), ("x",)), P(None, "x")))
    with jaxckpt.Run(tmp_path, incremental=True, compress=compress) as run:
        for step in range(3):
            run.save(step, {"frozen": frozen, "opt": np.full(999, step + 0.5), "z": np.arange(99)})
    for step in range(3):
        before = data_bytes(tmp_path)
        with warnings.catch_warnings(action="ignore"):
            run.trim(step, "!opt")
        assert data_bytes(tmp_path) <= before
        assert_identical(jaxckpt.restore(run.path(step)), {"frozen": frozen, "z": np.arange(99)})
    assert jaxckpt.verify(tmp_path)


def test_a_trim_names_the_dropped_leaves_that_remain_in_a_shared_file(tmp_path):
    with jaxckpt.Run(tmp_path / "run", incremental=True) as run:
        for step in range(2):
            run.save(step, {"frozen": np.arange(9999.0), "opt": np.full(9, step + 0.5)})
    with pytest.warns(UserWarning, match="bytes of opt remain.*jaxckpt.convert"):
        run.trim(0, "!opt")
    jaxckpt.convert(run.path(0), tmp_path / "copy")
    (data,) = (tmp_path / "copy").glob("*.data")
    assert np.full(9, 0.5).tobytes() not in data.read_bytes()


@pytest.mark.parametrize("how", ["flip", "manifest", "no manifest", "no folder"])
@pytest.mark.parametrize("to", [100, 150])
def test_rewind_reads_its_target_first_and_refuses_one_that_is_damaged(tmp_path, how, to):
    run = fill(tmp_path, [50, 100, 200, 300])
    if how == "no folder":
        shutil.rmtree(tmp_path / "100")
        to = 100
    elif how == "no manifest":
        (tmp_path / "100" / MANIFEST).unlink()
    else:
        damage(tmp_path / "100", how)
    before = content(tmp_path)
    with pytest.raises(jaxckpt.CheckpointError, match="Nothing was deleted"):
        run.rewind(to)
    assert content(tmp_path) == before
    run.rewind(50)
    assert_resumes(run, 50)


@pytest.mark.parametrize("change", [lambda run: run.delete(1), lambda run: run.rewind(0)])
def test_a_full_disk_does_not_stand_in_the_way_of_making_room(tmp_path, monkeypatch, change):
    def publish_if_there_is_room(*arguments, **options):
        if (tmp_path / "1").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(*arguments, **options)

    run, publish = fill(tmp_path, range(2)), LocalStore.publish
    monkeypatch.setattr(LocalStore, "publish", publish_if_there_is_room)
    change(run)
    assert_resumes(jaxckpt.Run(tmp_path), 0)


def test_a_trim_that_begins_just_after_a_second_save_keeps_its_data(tmp_path, monkeypatch):
    def pause_the_trim(_):
        if threading.current_thread() is trim:
            has_written.set()
            assert has_cleared.wait(60)

    def clear_beside_a_trim(state, intent, **options):
        monkeypatch.setattr(pruning, "clear_save", clear_save)
        trim.start()
        assert has_written.wait(60)
        clear_save(state, intent, **options)
        has_cleared.set()

    def trim_as_another_process():
        folder = RunState.of(LocalStore(tmp_path)).refresh()
        trimming.trim(folder, 0, "w")

    run, has_written, has_cleared = fill(tmp_path, [0]), threading.Event(), threading.Event()
    clear_save = pruning.clear_save
    trim = threading.Thread(target=trim_as_another_process)
    monkeypatch.setattr(pruning, "clear_save", clear_beside_a_trim)
    with before_each_commit(pause_the_trim):
        save(run, 0, weights=5)
        trim.join()
    assert_identical(jaxckpt.restore(tmp_path), {"w": state_of(5)["w"]})


def test_a_trimmed_step_can_be_trimmed_again_and_resume_says_what_it_is(tmp_path, capsys):
    run = fill(tmp_path, range(2))
    for select in ("!step", "!step", ["!step", "w"]):
        run.trim(1, select)
    assert list(jaxckpt.restore(tmp_path)) == ["w"]
    main(["ls", str(tmp_path)])
    assert "Trimmed: step 1\n" in capsys.readouterr().out
    with pytest.raises(jaxckpt.MismatchError, match=r"(?s)^Step 1 has been trimmed.*run.rewind"):
        run.resume(state_of(0))
    run.rewind(0)
    assert_resumes(run, 0)


def test_a_step_is_compressed_in_place_and_stays_so_unless_asked(tmp_path):
    state = {"w": np.arange(50_000.0), "opt": np.arange(50_000.0) + 1}
    run = jaxckpt.Run(tmp_path, keep_best=("score", "max"))
    run.save(0, state, metrics={"loss": 1})
    run.report(0, {"score": 2})
    run.trim(0, compress=True)
    assert data_bytes(tmp_path) < 200_000
    assert not manifest.read(LocalStore(tmp_path / "0")).is_trimmed
    assert_identical(jaxckpt.Run(tmp_path).resume(state), (state, 1))
    run.trim(0, "!opt")
    assert data_bytes(tmp_path) < 100_000
    run.trim(0, "!opt", compress=False)  # The pattern has nothing left to drop.
    assert data_bytes(tmp_path) >= 400_000
    assert_identical(jaxckpt.restore(tmp_path), {"w": state["w"]})
    assert jaxckpt.Run(tmp_path).best == 0 and run.history["score"]["value"].tolist() == [2]


def test_compressing_leaves_shared_files_alone_and_says_so(tmp_path):
    state = {"frozen": np.arange(50_000.0)}
    with jaxckpt.Run(tmp_path, incremental=True) as run:
        for step in range(2):
            run.save(step, state)
    before = data_bytes(tmp_path)
    with pytest.warns(jaxckpt.CheckpointWarning, match="400 kB of step 0 stay uncompressed"):
        run.trim(0, compress=True)
    assert data_bytes(tmp_path) == before
    run.delete(1)
    run.trim(0, compress=True)
    assert data_bytes(tmp_path) < before / 2
    assert_identical(jaxckpt.restore(tmp_path), state)
