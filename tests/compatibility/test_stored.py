"""What an earlier release stored still opens, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from tests.compatibility import version1
from tests.trees import assert_identical

DATA = Path(__file__).parent / "data" / "version1"


@pytest.mark.parametrize("name", ["everything", "placed-compressed", "bare", "nnx", "two-hosts"])
def test_checkpoint_verifies(name):
    assert jaxckpt.verify(DATA / name).has_checksums


def test_every_kind_of_leaf_node_and_metadata():
    restored = jaxckpt.restore(DATA / "everything")
    assert_identical(restored, version1.everything())
    assert restored["tied"][0] is restored["tied"][1]
    assert_identical(jaxckpt.inspect(DATA / "everything").metadata, version1.metadata())
    assert_identical(jaxckpt.restore(DATA / "bare"), version1.ramp("u1", 5))


def test_compressed_pieces_and_layouts():
    restored, expected = jaxckpt.restore(DATA / "placed-compressed"), version1.placed()
    assert_identical(restored, expected)
    for name, array in expected.items():
        assert restored[name].sharding == array.sharding
        assert restored[name].committed == array.committed


def test_nnx_module_with_a_shared_variable():
    first, second, _ = jaxckpt.restore(DATA / "nnx", version1.module(0)).layers
    assert first.kernel is second.kernel
    assert first.kernel[...].tolist() == [[5, 5], [5, 5]]


def test_two_hosts():
    assert jaxckpt.restore(DATA / "two-hosts", at="w").tolist() == [0, 1, 2, 3]
    for rank in range(2):
        own = jaxckpt.restore(DATA / "two-hosts", at=f"own/{rank}")
        assert_identical(own, [rank, np.arange(rank + 1)])


def test_incremental_run_resumes_and_goes_on(tmp_path):
    folder = shutil.copytree(DATA / "run", tmp_path / "run")
    with jaxckpt.Run(folder, keep_last=1, keep_best=("loss", "min"), incremental=True) as run:
        assert (list(run.steps), run.best) == ([0, 10, 20, 30], 10)
        assert_identical(run.resume(version1.step_state(0)), (version1.step_state(30), 31))
        run.save(31, version1.step_state(31), metrics={"loss": 5.0})
    assert list(run.steps) == [10, 31]
    assert_identical(jaxckpt.restore(run.path(10)), version1.step_state(10))
