"""A folder of `flax.training.checkpoints` gives the step that Flax gives, also to a run."""

import numpy as np
import pytest
from flax import config
from flax.training import checkpoints

import jaxckpt


def save(folder, step, orbax, prefix="checkpoint_"):
    with config.temp_flip_flag("use_orbax_checkpointing", orbax):
        checkpoints.save_checkpoint(folder, {"s": np.array([float(step)])}, step, prefix, keep=9)


@pytest.mark.filterwarnings("ignore:.*(model_2|ckpt2) is taken for step 2")
@pytest.mark.parametrize(
    ("steps", "prefix", "start"),
    [
        ({9: False, 10: False}, "checkpoint_", 11),
        ({100: True, 200: False}, "checkpoint_", 201),
        ({100: False, 200: True}, "checkpoint_", 201),
        ({1: True, 1.25: True, 1.5: True}, "checkpoint_", 2),
        ({1e-05: False, 0.5: False}, "checkpoint_", 1),
        ({1: False, 2: False}, "model_", 3),
        ({1: False, 2: True}, "ckpt", 3),
    ],
)
def test_the_newest_step_is_flaxs(tmp_path, steps, prefix, start):
    for step, orbax in steps.items():
        save(tmp_path, step, orbax, prefix)
    wanted = checkpoints.restore_checkpoint(tmp_path, None, prefix=prefix)
    assert jaxckpt.restore(tmp_path)["s"] == wanted["s"] == max(steps)
    state, found = jaxckpt.Run(tmp_path).resume({"s": np.zeros(1)})
    assert (state["s"], found) == (max(steps), start)


def test_a_run_goes_on_beside_flaxs_steps_and_never_deletes_them(tmp_path):
    save(tmp_path, 5, False)
    with jaxckpt.Run(tmp_path, keep_last=1) as run:
        with pytest.raises(jaxckpt.MismatchError, match="already has step 5"):
            run.save(0, 1)
        for step in (6, 7):
            run.save(step, {"s": np.array([step])})
        with pytest.raises(jaxckpt.MismatchError, match="never deletes"):
            run.rewind(-1)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".history", "7", "checkpoint_5"]
    assert (jaxckpt.restore(tmp_path)["s"], jaxckpt.verify(tmp_path).steps) == (7, (5, 7))


def test_a_step_that_is_cut_short_is_passed_over_with_a_warning(tmp_path):
    for step in (1, 2):
        save(tmp_path, step, False)
    (newest := tmp_path / "checkpoint_2").write_bytes(newest.read_bytes()[:-3])
    with pytest.warns(jaxckpt.CheckpointWarning, match="Step 2 is damaged"):
        assert jaxckpt.Run(tmp_path).resume({"s": np.zeros(1)})[1] == 2


@pytest.mark.parametrize("orbax", [False, True])
@pytest.mark.parametrize("prefix", ["model", "my-model", "v2net"])
def test_steps_under_any_other_prefix_are_refused_by_name(tmp_path, orbax, prefix):
    for step in (100, 200):
        save(tmp_path / "old", step, orbax, prefix)
    with pytest.raises(jaxckpt.UnsupportedError, match=rf"has {prefix}200, .*jaxckpt.convert"):
        jaxckpt.Run(tmp_path / "old").resume({"s": np.zeros(1)})
    jaxckpt.convert(tmp_path / f"old/{prefix}200", tmp_path / "new/200")
    state, start = jaxckpt.Run(tmp_path / "new").resume({"s": np.zeros(1)})
    assert (state["s"], start) == (200, 201)
