"""The local tier on four real processes. The programs in `local_tiers` hold the assertions."""

import numpy as np
import pytest

import jaxckpt
from jaxckpt import PerProcess
from tests.hosts import local_tiers
from tests.hosts.standing_job import StandingJob
from tests.trees import assert_identical

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job():
    with StandingJob(4, devices=2) as job:
        yield job


@pytest.mark.parametrize("program", local_tiers.PROGRAMS)
def test_on_four_hosts(job, tmp_path, program):
    job.call(local_tiers.perform, program, tmp_path)


def test_one_process_goes_on_from_four_if_their_own_values_may_go(job, tmp_path):
    job.call(local_tiers.perform, local_tiers.leave_own_values_in_one_folder, tmp_path)
    folders = local_tiers.Folders(tmp_path)
    own = PerProcess({"seen": np.zeros(1, int), "name": "alone"})
    like = {"w": np.zeros((256, 256), "f4"), "step": 0, "own": own}
    like["equal"] = PerProcess(np.zeros(3, int))
    with pytest.raises(jaxckpt.MismatchError, match="4 processes saved") as caught:
        folders.run().resume(like)
    with pytest.warns(jaxckpt.CheckpointWarning, match="own is a PerProcess"):
        state = folders.run().loop(None, like, 2, **caught.value.arguments)
    changed = {"w": local_tiers.MATRIX + 1, "step": 1, "equal": PerProcess(np.arange(3))}
    assert_identical(state, like | changed)
    # The upload has the values of all four, though no process has wanted them.
    saved = jaxckpt.restore(folders.durable / "1", at="own")
    assert [one["name"] for one in saved] == [f"process {rank}" for rank in range(4)]
    assert_identical(saved[3]["seen"], np.arange(3001) + 1)
