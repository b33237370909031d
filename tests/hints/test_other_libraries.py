"""The hints that name a call of PyTorch or Grain, followed with the real library."""

import os
import subprocess

import numpy as np
import pytest

from jaxckpt import Stateful, restore, save
from tests.hints.hint import Hint

pytestmark = pytest.mark.old_libraries


@pytest.fixture(scope="module")
def by_torch(tmp_path_factory, repository):
    """`NAME.pt` is refused, and in `NAME-cured` the real PyTorch has done as the hint says."""
    folder, script = tmp_path_factory.mktemp("torch"), "tests/hints/write_torch.py"
    subprocess.run([os.environ["JAXCKPT_TORCH_PYTHON"], repository / script, folder], check=True)
    return folder


ROWS = [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("quantized", Hint("save its .dequantize()")),
        ("sparse", Hint("save its .to_dense()")),
        ("nested", Hint("save its .unbind()")),
        ("keyed", Hint("save a state_dict() in its place")),
        ("exported", Hint("Save torch.export.load(path).state_dict with torch.save")),
        ("sharded", Hint("is a ShardedTensor: save it with torch.distributed.checkpoint")),
        ("gathered", Hint("save its .full_tensor()")),
        ("distributed", Hint("or use torch.distributed.checkpoint")),
    ],
)
def test_pytorch_saves_what_is_refused_in_a_form_that_is_read(by_torch, name, hint):
    with hint:
        restore(by_torch / f"{name}.pt")
    got = restore(by_torch / f"{name}-cured")
    got = got["state"][0]["momentum_buffer"] if name == "keyed" else got["w"]
    assert np.asarray(got).tolist() == ROWS


def test_the_iterator_of_a_grain_dataset_goes_on_where_it_was(path):
    import grain

    dataset = grain.MapDataset.range(9).to_iter_dataset(grain.ReadOptions(0, 0))
    with Hint("Of a Grain dataset, pass iter(dataset)"):
        save(Stateful(dataset), path)
    first, second = iter(dataset), iter(dataset)
    assert [next(first), next(first)] == [0, 1]
    save(Stateful(first), path)
    restore(path, Stateful(second))
    assert list(second) == [2, 3, 4, 5, 6, 7, 8]
