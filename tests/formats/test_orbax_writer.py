import asyncio
import errno
import os
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.native.read import NativeSource
from tests import processes
from tests.trees import assert_identical

W = np.arange(64, dtype=np.float32).reshape(4, 16)


@pytest.fixture
def state(grid):
    params = {"w": jax.device_put(W, NamedSharding(grid, PartitionSpec("x", "y")))}
    return {
        "host": [np.arange(3), 2.5, "café", None],
        "key": jax.random.key(3),
        "optimizer": optax.adamw(0.1).init(params),
        "params": params,
        "step": 7,
    }


def load(path, like=None):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        arguments = like and ocp.checkpoint_utils.construct_restore_args(like)
        return checkpointer.restore(path, ocp.args.PyTreeRestore(like, arguments))


def test_orbax_loads_a_training_state_into_its_template(state, tmp_path):
    jaxckpt.save(state, tmp_path / "ckpt", format="orbax")
    assert_identical(load(tmp_path / "ckpt", state), state)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_both_of_orbaxs_apis_find_the_sharding_and_metadata(state, tmp_path):
    path = tmp_path / "ckpt"
    jaxckpt.save(state["params"], path, format="orbax", metadata={"loss": 0.5, "raw": b"\0"})
    with ocp.StandardCheckpointer() as checkpointer:
        assert checkpointer.metadata(path).custom_metadata == {"loss": 0.5}
        for found in (checkpointer.restore(path), ocp.v1.load(path)):
            assert_identical(found, state["params"])
            assert found["w"].sharding == state["params"]["w"].sharding


def test_a_conversion_streams_in_slabs_that_orbax_loads(state, tmp_path, monkeypatch):
    state["uneven"] = np.arange(4099 * 2503, dtype="f4").reshape(4099, 2503)
    jaxckpt.save(state, tmp_path / "ours")
    sizes, read = [], NativeSource.read

    def spy(*arguments):
        found = read(*arguments)
        sizes.append(sum(values.nbytes for values in found))
        return found

    monkeypatch.setattr(NativeSource, "read", spy)
    jaxckpt.convert(tmp_path / "ours", tmp_path / "theirs", format="orbax")
    assert max(sizes) < state["uneven"].nbytes
    assert_identical(load(tmp_path / "theirs", state), state)


def test_an_nnx_state_loads_in_orbax(tmp_path):
    from flax import nnx

    saved, like = (nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    jaxckpt.save(saved, tmp_path / "ckpt", format="orbax")
    assert_identical(jax.tree.leaves(load(tmp_path / "ckpt", like)), jax.tree.leaves(saved))


def test_an_existing_folder_is_refused_and_kept(tmp_path):
    jaxckpt.save({"w": W}, tmp_path, format="orbax")
    with pytest.raises(FileExistsError, match="cannot be replaced safely"):
        jaxckpt.save({"w": -W}, tmp_path, format="orbax")
    assert_identical(load(tmp_path), {"w": W})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": W, "a/": W}, "would share the name"),
        ({"k" * 65_536: W}, "too long"),
        ({"none": np.zeros((0, 8))}, "none +has no elements"),
        (W, "must be a dict"),
        ({}, "with a leaf in it"),
    ],
)
def test_what_orbax_would_lose_or_fail_on_is_refused(tmp_path, tree, message):
    with pytest.raises(jaxckpt.UnsupportedError, match=message):
        jaxckpt.save(tree, tmp_path / "ckpt", format="orbax")
    assert os.listdir(tmp_path) == []


def test_a_folder_in_which_orbax_would_not_find_its_files_is_refused(tmp_path):
    with pytest.raises(jaxckpt.UnsupportedError, match="pattern"):
        jaxckpt.save({"w": W}, tmp_path / "run[1]" / "ckpt", format="orbax")


def test_a_relative_path_works_inside_an_event_loop(tmp_path, monkeypatch):
    async def cell():
        jaxckpt.save({"w": jnp.asarray(W)}, "ckpt", format="orbax")
        return jaxckpt.restore("ckpt", to="numpy")

    monkeypatch.chdir(tmp_path)
    assert_identical(asyncio.run(cell()), {"w": W})


HOSTS = """
    import resource, signal, sys
    import jax.numpy as jnp, numpy as np, jaxckpt
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    folder = sys.argv[1]
    values = np.random.default_rng(0).random((8, 4096), np.float32)
    sharding = NamedSharding(Mesh(jax.devices("cpu"), ("x",)), PartitionSpec("x"))
    w = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    state = {"w": w, "count": jnp.int32(5), "key": jax.random.key(1), "name": "a"}

    for format in ("orbax", "safetensors"):
        tree = state if format == "orbax" else {"w": w}
        jaxckpt.save(tree, f"{folder}/{format}", format=format)
        found = jaxckpt.restore(f"{folder}/{format}")["w"]
        assert found.sharding == sharding
        assert all((shard.data == values[shard.index]).all() for shard in found.addressable_shards)
    if RANK == 1:
        own = {"count": state["count"] + 1, "name": "b", "step": 2}
        jaxckpt.save(own, f"{folder}/alone", format="orbax", collective=False)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    try:
        jaxckpt.save(state, f"{folder}/failed", format="orbax")
    except OSError as error:
        print("errno", error.errno)
"""


@pytest.mark.system
def test_two_hosts_write_their_own_shards_and_fail_together(tmp_path):
    printed = processes.run_hosts(2, HOSTS, tmp_path, devices=2)
    assert [text.splitlines()[-1] for text in printed] == [f"errno {errno.EFBIG}"] * 2
    assert not (tmp_path / "failed").exists()
    values = np.random.default_rng(0).random((8, 4096), np.float32)
    saved = {"count": jnp.int32(5), "key": jax.random.key(1), "name": "a", "w": jnp.asarray(values)}
    assert_identical(load(tmp_path / "orbax", saved), saved)
    for host in (0, 1):
        files = (tmp_path / "orbax" / f"ocdbt.process_{host}" / "d").iterdir()
        assert 0.4 < sum(file.stat().st_size for file in files) / values.nbytes < 0.6
    assert load(tmp_path / "alone") == {"count": 6, "name": "b", "step": 2}


@pytest.mark.old_libraries
def test_the_orbax_of_2024_loads_ours(tmp_path):
    jaxckpt.save({"w": W, "step": 7}, tmp_path / "ckpt", format="orbax")
    code = (
        "import sys, orbax.checkpoint as ocp;"
        "found = ocp.PyTreeCheckpointer().restore(sys.argv[1]);"
        "print(found['w'].tolist(), found['step'])"
    )
    command = [os.environ["JAXCKPT_OLD_ORBAX_PYTHON"], "-c", code, tmp_path / "ckpt"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert result.stdout == f"{W.tolist()} 7\n"
