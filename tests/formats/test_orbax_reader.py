import json
import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests import processes
from tests.trees import assert_identical

W = np.arange(64, dtype=np.float32).reshape(4, 16)


def write(tree, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)
    return path


@pytest.fixture
def state(grid):
    return {
        "empty": {},
        "key": jax.random.key(3, impl="rbg"),
        "layers": [np.arange(3), jnp.zeros(2, jnp.bfloat16), None],
        "name": "café",
        "step": 7,
        "w": jax.device_put(W, NamedSharding(grid, PartitionSpec("x", "y"))),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": W + step}), metrics={"loss": 0.5})
    return folder


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [False, True])
def test_every_layout_restores_with_its_sharding(state, tmp_path, grid, ocdbt, zarr3):
    path = write(state, tmp_path / "ckpt", use_ocdbt=ocdbt, use_zarr3=zarr3)
    found = jaxckpt.restore(path)
    assert_identical(found, state)
    assert found["w"].sharding == state["w"].sharding
    turned = NamedSharding(grid, PartitionSpec("y", "x"))
    assert_identical(jaxckpt.restore(path, at="w", to=turned), jax.device_put(W, turned))


@pytest.mark.parametrize("depth", ["", "10", "10/default"])
def test_a_managers_folder_opens_at_any_depth(run, depth):
    assert_identical(jaxckpt.restore(run / depth), {"w": W + 10})


def test_a_steps_metrics_are_in_its_metadata(run):
    assert jaxckpt.inspect(run).metadata == {"metrics": {"loss": 0.5}}


def test_unfinished_steps_are_passed_over(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    shutil.copytree(run / "9", folder / "11.orbax-checkpoint-tmp-0")
    in_a_bucket = shutil.copytree(run / "9", folder / "12")
    (in_a_bucket / "commit_success.txt").unlink()
    (in_a_bucket / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    assert jaxckpt.verify(folder).steps == (9, 10)
    with pytest.raises(jaxckpt.NotFoundError, match="did not finish"):
        jaxckpt.restore(in_a_bucket)


def test_several_items_come_as_a_dict_and_json_items_as_metadata(tmp_path):
    items = ocp.args.Composite(
        params=ocp.args.StandardSave({"w": W}),
        average=ocp.args.StandardSave({"w": W / 2}),
        config=ocp.args.JsonSave({"width": 16}),
    )
    options = ocp.CheckpointManagerOptions(step_prefix="ckpt", step_format_fixed_length=4)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(5, args=items)
    assert_identical(jaxckpt.restore(tmp_path), {"average": {"w": W / 2}, "params": {"w": W}})
    assert jaxckpt.inspect(tmp_path).metadata == {"config": {"width": 16}}


@pytest.mark.parametrize("depth", ["", "state"])
def test_the_v1_api_is_read(state, tmp_path, depth):
    ocp.v1.save(tmp_path / "ckpt", state, custom_metadata={"note": "v1"})
    assert_identical(jaxckpt.restore(tmp_path / "ckpt" / depth), state)
    assert jaxckpt.inspect(tmp_path / "ckpt").metadata == {"note": "v1"}


def test_a_template_brings_back_classes_and_integer_keys(tmp_path):
    params = {0: jnp.ones(3), 1: jnp.arange(2.0)}
    state = (params, optax.adamw(0.1).init(params), jax.random.key(1))
    path = write(state, tmp_path / "ckpt")
    assert_identical(jaxckpt.restore(path, jax.eval_shape(lambda: state)), state)


def test_an_nnx_state_fits_its_template(tmp_path):
    from flax import nnx

    saved, like = (nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    found = jaxckpt.restore(write(saved, tmp_path / "ckpt"), like)
    assert_identical(jax.tree.leaves(found), jax.tree.leaves(saved))


@pytest.mark.slow
def test_one_device_opens_what_eight_saved_and_logging_is_left_alone(state, tmp_path):
    code = """
        import logging, sys, jaxckpt
        print(jaxckpt.restore(sys.argv[1])["w"].sum(), logging.root.handlers)
    """
    write(state, tmp_path / "ckpt")
    result = processes.finish(processes.start(code, "ckpt", cwd=tmp_path))
    assert (result.stdout, result.stderr) == (f"{W.sum()} []\n", "")


def test_leaves_that_orbax_merged_are_refused_and_the_rest_is_read(tmp_path):
    path = write({"a.b": W, "a": {"b": -W}, "c": W}, tmp_path / "ckpt")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"a[./]b .* shares its name"):
        jaxckpt.restore(path)
    assert_identical(jaxckpt.restore(path, select="c"), {"c": W})


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_missing_chunk_is_damage_and_not_zeros(state, tmp_path, zarr3):
    path = write(state, tmp_path / "ckpt", use_ocdbt=False, use_zarr3=zarr3)
    (path / "w" / ("c/1/2" if zarr3 else "1.2")).unlink()
    with pytest.raises(jaxckpt.CorruptError, match="w is missing"):
        jaxckpt.restore(path)


@pytest.mark.parametrize("lost", ["ocdbt.process_0", "d"])
def test_a_partial_copy_is_damage(tmp_path, lost):
    path = write({"w": np.random.default_rng(0).random(1000)}, tmp_path / "ckpt")
    shutil.rmtree(path / lost)
    with pytest.raises(jaxckpt.CorruptError, match="whole folder again"):
        jaxckpt.restore(path)


@pytest.mark.parametrize("how", ["name", "link"])
def test_nothing_outside_the_folder_is_read(tmp_path, how):
    path = write({"w": W}, tmp_path / "ckpt", use_ocdbt=False)
    (path / "w").rename(tmp_path / "private")
    if how == "link":
        (path / "w").symlink_to(tmp_path / "private")
    else:
        listing = path / "_METADATA"
        listing.write_text(listing.read_text().replace('"key": "w"', '"key": "../private"'))
    with pytest.raises(jaxckpt.CorruptError, match="outside its folder"):
        jaxckpt.restore(path)


def test_a_checkpoint_from_before_orbax_had_metadata_is_read(peer_files):
    folder = peer_files / "orbax-0.3.5"
    like = {
        "params": {"w": jnp.zeros((4, 16)), "b": jnp.zeros(3, jnp.bfloat16)},
        "layers": [np.zeros(2, np.int16), np.zeros(2, np.int16)],
        "nothing": None,
        "step": 0,
    }
    found = jaxckpt.restore(folder, like)
    assert (found["params"]["w"].tolist(), found["params"]["b"].tolist()) == (W.tolist(), [0, 1, 2])
    assert (found["layers"][1].tolist(), found["step"]) == ([1, 1], 7)


@pytest.mark.old_libraries
@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}])
def test_what_orbax_wrote_in_2024_on_sixteen_devices_is_read(tmp_path, peer_scripts, options):
    script = peer_scripts / "write_old_orbax.py"
    command = [os.environ["JAXCKPT_OLD_ORBAX_PYTHON"], script, tmp_path, json.dumps(options)]
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=16", "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, check=True, env=os.environ | devices)
    found = jaxckpt.restore(tmp_path, to="numpy")
    assert_identical(found["params"]["w"], W)
    assert_identical(found["params"]["b"], np.arange(3).astype(jnp.bfloat16))
    assert [found["layers"][n].tolist() for n in (0, 1)] == [[0, 0], [1, 1]]
    assert (found["step"], found["nothing"]) == (7, None)
    assert jaxckpt.restore(tmp_path)["params"]["w"].tolist() == W.tolist()
