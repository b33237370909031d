"""Cut the power after every system call, and fail each of them in turn."""

import errno
import itertools
import os
import shutil

import pytest

from jaxckpt.stores.local import LocalStore
from tests.faults.disk import Disk, lay_out
from tests.faults.failing import Fault
from tests.faults.scenarios import SCENARIOS

pytestmark = pytest.mark.usefixtures("small_files")


def cut_power_everywhere(scenario, tmp_path, ignores=lambda path: False, recover=True):
    (root := tmp_path / "root").mkdir()
    scenario.set_up(LocalStore(root))
    disk = Disk(root, ignores)
    with pytest.MonkeyPatch.context() as patch:
        disk.watch(patch)
        scenario.act(LocalStore(root))
    after_return = disk.possible_now()
    disk.close()
    outcomes = set()
    for image in disk.images:
        lay_out(image, folder := tmp_path / "image")
        outcomes.add(scenario.check(LocalStore(folder), succeeded=image in after_return))
        if recover:
            scenario.recover(LocalStore(folder))
        shutil.rmtree(folder)
    return len(disk.images), outcomes


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.system
def test_any_loss_of_power_leaves_old_or_new_and_after_the_return_new(
    tmp_path, record_property, name
):
    images, outcomes = cut_power_everywhere(SCENARIOS[name], tmp_path)
    assert len(outcomes) > 1
    record_property("trials", images)


@pytest.mark.parametrize(
    ("name", "suffix", "occurrence"),
    [
        pytest.param("overwrite", ".data", 1, id="a data file"),
        pytest.param("overwrite", "manifest.tmp", 0, id="the manifest"),
        pytest.param("overwrite", "/new", 0, id="the folder, before the rename"),
        pytest.param("overwrite", "/new", 1, id="the folder, after the rename"),
        pytest.param("first", "/a", 0, id="the parent of a new folder"),
        pytest.param("first", "/root", 0, id="the parent of a new parent"),
        pytest.param("retention", "/0", 0, id="the folder, once its manifest is deleted"),
    ],
)
def test_the_model_notices_each_fsync_that_is_left_out(tmp_path, name, suffix, occurrence):
    seen = itertools.count()

    def ignores(path):
        return path.endswith(suffix) and next(seen) == occurrence

    with pytest.raises((AssertionError, ValueError), match=r"damaged|empty|assert (None|0) in"):
        cut_power_everywhere(SCENARIOS[name], tmp_path, ignores, recover=False)


CALLS = ("open", "write", "fsync", "mkdir", "rmdir", "link", "replace", "unlink", "scandir")


@pytest.mark.system
@pytest.mark.parametrize("kind", ["EIO", "ENOSPC"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_each_system_call_may_fail(tmp_path, record_property, name, kind):
    scenario, struck = SCENARIOS[name], []

    def failing(call, fault):
        real = getattr(os, call)
        return lambda *arguments, **options: fault.run(call, lambda: real(*arguments, **options))

    for number in itertools.count():
        root, fault, succeeded = LocalStore(tmp_path / str(number)), Fault(kind, number), False
        scenario.set_up(root)
        with pytest.MonkeyPatch.context() as patch:
            for call in CALLS:
                patch.setattr(os, call, failing(call, fault))
            try:
                scenario.act(root)
                succeeded = True
            except OSError as error:
                assert error.errno == getattr(errno, kind)
        scenario.check(root, succeeded)
        scenario.recover(root)
        if not fault.struck:
            break
        struck.append(fault.struck)
    assert {"unlink" if name == "delete" else "write", "fsync"} <= set(struck)
    record_property("trials", len(struck))
