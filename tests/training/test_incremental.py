import shutil

import numpy as np
import pytest

import jaxckpt
from tests.training.states import damage
from tests.trees import assert_identical

FROZEN = np.random.default_rng(0).normal(size=(4, 50_000)).astype(np.float32)


def state_of(step):
    return {"frozen": list(FROZEN), "head": np.full(1000, step, np.float32)}


def bytes_on_disk(folder):
    return sum({f.stat().st_ino: f.stat().st_size for f in folder.glob("*/*.data")}.values())


def train(folder, steps, **options):
    with jaxckpt.Run(folder, **options) as run:
        _, start = run.resume(state_of(0))
        for step in range(start, steps):
            run.save(step, state_of(step))
    return run


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_bytes_are_stored_once_across_restarts_and_deletions(tmp_path, compress):
    for steps in (2, 6):
        run = train(tmp_path, steps, keep_last=3, incremental=True, compress=compress)
    assert run.steps == [3, 4, 5]
    assert bytes_on_disk(tmp_path) < (0.9 if compress else 1.05) * FROZEN.nbytes
    shutil.rmtree(run.path(3))
    shutil.rmtree(run.path(5))
    assert_identical(jaxckpt.restore(run.path(4)), state_of(4))


def test_steps_share_nothing_unless_asked_to(tmp_path):
    train(tmp_path, 3)
    assert bytes_on_disk(tmp_path) > 3 * FROZEN.nbytes


def test_a_run_never_builds_on_a_step_that_it_found_damaged(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 2)
    damage(tmp_path / "1")
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        train(tmp_path, 3, incremental=True)
    assert jaxckpt.verify(tmp_path).steps == (0, 1, 2)


def test_a_base_that_the_user_deleted_costs_only_a_full_save(tmp_path):
    run = train(tmp_path, 1, incremental=True)
    shutil.rmtree(run.path(0))
    run.save(1, state_of(1))
    assert_identical(jaxckpt.restore(run.path(1)), state_of(1))
