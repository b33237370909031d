"""The formats that are folders, in a bucket."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from jaxckpt.cli import main
from jaxckpt.containers.folders import files_under
from jaxckpt.formats.orbax import streamed
from jaxckpt.stores import open_store
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.remote import RemoteStore
from tests import processes
from tests.compatibility.version1 import step_state
from tests.formats import writers
from tests.stores.conftest import served
from tests.trees import assert_identical

W = np.arange(24, dtype="f4").reshape(4, 6)
TREE = {"b": W[0], "w": W}
BY_TENSORSTORE = [writers.orbax, writers.bare_orbax, writers.zarr, writers.t5x]


def copy(source, target):
    source, target = open_store(source), open_store(target)
    for path in files_under(Folder(source)):
        folder, name = target.child(path).split()
        with folder.replace(name) as file:
            file.write(source.get(path))
    return target.location


def test_torchs_and_kerass_folders_and_flaxs_steps_are_read_on_every_store(
    store, tmp_path, repository
):
    kept = repository / "tests/formats/data"
    for name in ("torch_kinds/dcp", "others/split"):
        assert not jaxckpt.diff(copy(kept / name, store.child(name)), kept / name)
    (tmp_path / "flax").mkdir()
    for step in (1, 2):
        writers.flax({"w": W + step}, tmp_path / f"flax/checkpoint_{step}")
    state, start = jaxckpt.Run(copy(tmp_path / "flax", store.child("run"))).resume({"w": W})
    assert start == 3 and (state["w"] == W + 2).all()


@pytest.mark.server
@pytest.mark.parametrize("write", BY_TENSORSTORE)
def test_tensorstores_formats_are_read_from_s3_and_refused_by_name_on_azure(tmp_path, write):
    path = write(TREE, tmp_path / "a")
    assert_identical(jaxckpt.restore(copy(path, served("s3")), to="numpy"), TREE)
    with pytest.raises(jaxckpt.UnsupportedError, match="TensorStore has no driver"):
        jaxckpt.restore(copy(path, served("az")))


@pytest.mark.server
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_orbax_is_written_to_s3_so_that_orbax_reads_it(tmp_path):
    state = {
        "w": jnp.asarray(W),
        "key": jax.random.key(3),
        "step": 7,
        "name": "a",
        "big": np.ones(9_000_000, "f4"),
    }
    jaxckpt.save(state, url := served("s3"), format="orbax", metadata={"lr": 1})
    assert_identical(jaxckpt.restore(url), state)
    with pytest.raises(jaxckpt.ExistsError):
        jaxckpt.save(state, url, format="orbax")
    assert not jaxckpt.diff(ocp.PyTreeCheckpointer().restore(copy(url, tmp_path / "a")), state)
    with pytest.raises(jaxckpt.UnsupportedError, match="TensorStore has no driver"):
        jaxckpt.save(state, served("az"), format="orbax")


@pytest.mark.server
def test_an_orbax_save_to_s3_is_no_checkpoint_until_it_ends(monkeypatch):
    url, write = served("s3"), streamed.write_leaves

    def fail(*arguments, **options):
        write(*arguments, **options)
        with pytest.raises(jaxckpt.NotFoundError, match="did not finish"):
            jaxckpt.restore(url)
        raise KeyboardInterrupt

    monkeypatch.setattr(streamed, "write_leaves", fail)
    with pytest.raises(KeyboardInterrupt):
        jaxckpt.save(TREE, url, format="orbax")
    assert files_under(Folder(open_store(url))) == {}


@pytest.mark.server
def test_a_run_takes_over_an_orbax_folder_in_a_bucket(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": W + step}))
    with jaxckpt.Run(url := copy(tmp_path, served("s3")), keep_last=1) as run:
        state, start = run.resume({"w": W})
        run.save(start, state)
    assert (start, sorted(open_store(url).list())) == (3, [".history", "1", "2", "3"])
    assert_identical(jaxckpt.restore(url), {"w": W + 2})


@pytest.mark.server
def test_wrong_credentials_are_no_damage(tmp_path, monkeypatch):
    store = open_store(copy(writers.orbax(TREE, tmp_path / "a"), served("s3")))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")  # Only TensorStore reads it this late.
    with pytest.raises(PermissionError):
        jaxckpt.restore(store)


@pytest.mark.server
def test_one_small_leaf_of_a_large_file_moves_little(url, monkeypatch):
    jaxckpt.save({"big": np.ones(20_000_000, "f4"), **TREE}, file := f"{url}/m.safetensors")
    moved, get_range = [], RemoteStore.get_range

    def counting(store, name, start, stop):
        moved.append(stop - start)
        return get_range(store, name, start, stop)

    monkeypatch.setattr(RemoteStore, "get_range", counting)
    assert_identical(jaxckpt.restore(file, at="w"), W)
    assert 0 < sum(moved) < 100_000


def test_a_sweep_with_a_managers_folder_is_read_on_every_store(store, repository, capsys):
    managed = repository / "tests/compatibility/data/version1-additions/managed"
    for name, loss in {"a": 2.0, "b": 0.1}.items():
        with jaxckpt.Run(copy(managed, store.child(name)), keep_best=("loss", "min")) as run:
            state, start = run.resume({"state": step_state(0), "data": {"n": 0}})
            assert_identical(state, {"state": step_state(7), "data": {"n": 7}})
            run.save(start, state, metrics={"loss": loss})
    assert run.metadata == {"rate": 0.5}
    assert main(["ls", store.location, "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["runs"]
    assert [(one["name"], one["best"]["step"]) for one in listed] == [("a", 7), ("b", 8)]


MANAGED = """
import sys
import numpy as np, orbax.checkpoint as ocp, jaxckpt.orbax
from orbax.checkpoint.options import AtomicityMode, AtomicityOptions
from tests.hosts.jobs import P, assert_holds, spread

W = np.arange(24, dtype="f4").reshape(4, 6)
# This is how Orbax commits at gs://. At s3:// its default is to rename a folder.
atomicity = AtomicityOptions(mode=AtomicityMode.COMMIT_FILE)
options = ocp.CheckpointManagerOptions(max_to_keep=2, atomicity_options=atomicity)
with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
    for step in range(3):
        manager.save(step, args=jaxckpt.orbax.Save({"w": spread(W + step, P("x"))}))
    manager.wait_until_finished()
    assert manager.all_steps() == [1, 2]
    restored = manager.restore(1, args=jaxckpt.orbax.Restore({"w": spread(W, P("x"))}))
    assert_holds(restored["w"], W + 1)
"""


@pytest.mark.server
def test_orbaxs_manager_saves_in_our_format_from_two_hosts_and_a_run_takes_over():
    url = served("s3")
    with_s3fs = {
        "PYTHONPATH": os.pathsep.join([os.environ["JAXCKPT_S3FS"], str(processes.REPOSITORY)]),
        "FSSPEC_S3_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"],
    }
    processes.run_hosts(2, MANAGED, url, devices=2, env=with_s3fs)
    assert jaxckpt.verify(url)
    state, start = jaxckpt.Run(url).resume({"w": W})
    assert start == 3 and (state["w"] == W + 2).all()
