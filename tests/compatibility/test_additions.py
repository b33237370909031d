"""What a release has stored in the optional parts of version 1 still opens, whole."""

import random
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from jaxckpt.native import manifest
from jaxckpt.stores import open_store
from tests.compatibility import version1_additions as additions
from tests.compatibility.version1 import module, ramp, step_state
from tests.trees import assert_identical

DATA = Path(__file__).parent / "data" / "version1-additions"


def test_later_types_come_back():
    restored = jaxckpt.restore(DATA / "types")
    assert_identical(restored["opaque"].value, additions.loose())
    assert restored["reduced"].sharding == additions.reduced().sharding
    assert np.asarray(restored["tensor"].value.value).tolist() == ramp("f4", 2).tolist()
    assert_identical(jaxckpt.inspect(DATA / "types").metadata, additions.metadata())


@pytest.mark.parametrize(
    ("name", "make"), [("numpy", np.random.default_rng), ("python", random.Random)]
)
def test_a_generator_goes_on(name, make):
    jaxckpt.restore(DATA / "types", jaxckpt.Stateful(generator := make(0)), at=name)
    assert generator.random() == make(5).random()


def test_traits_still_tell_what_was_shared_and_how_it_was_set():
    first, second, _ = jaxckpt.restore(DATA / "types", module(0), at="module").layers
    assert first.kernel is second.kernel and first.kernel[...].tolist() == [[5, 5], [5, 5]]
    with pytest.warns(jaxckpt.CheckpointWarning, match="0.25"):
        jaxckpt.restore(DATA / "types", additions.dropout(0.5), at="dropout")


def test_a_run_has_its_history_reports_settings_and_marks(tmp_path):
    folder = shutil.copytree(DATA / "run", tmp_path / "run")
    run = jaxckpt.Run(folder, keep_last=1)
    assert (run.steps, run.best, run.latest, run.metadata) == ([0, 2, 4], 2, 4, {"rate": 0.5})
    curves = {k: dict(zip(v["step"], v["value"], strict=True)) for k, v in run.history.items()}
    assert curves == {"loss": {0: 1, 1: 2, 2: 3, 4: 4, 5: 5}, "score": {2: 0.75, 4: 0.5}}
    assert jaxckpt.inspect(run.path(2)).metadata["epoch"] == 2
    assert manifest.read(open_store(folder / "2")).stamp.time == additions.SAVED_AT
    with run:
        with pytest.warns(jaxckpt.CheckpointWarning, match="Step 5 is damaged"):
            assert_identical(run.resume(step_state(0)), (step_state(4), 5))
        run.save(5, step_state(5))
    assert run.steps == [0, 2, 5]


def test_a_managers_step_opens_in_the_manager_and_in_a_run(tmp_path):
    folder = shutil.copytree(DATA / "managed", tmp_path / "managed")
    assert jaxckpt.orbax.Restore  # The import registers the handler that the step names.
    with ocp.CheckpointManager(folder) as manager:
        assert_identical(manager.restore(7).state, step_state(7))
    run = jaxckpt.Run(folder)
    items, start = run.resume({"state": step_state(0), "data": {"n": 0}})
    assert_identical((items, start), ({"state": step_state(7), "data": {"n": 7}}, 8))
    assert (run.metadata, run.history["loss"]["value"].tolist()) == ({"rate": 0.5}, [0.25])


@pytest.mark.parametrize("name", additions.EXPORTS.values())
def test_an_export_gives_the_very_tree(name):
    restored = jaxckpt.restore(DATA / name)
    assert_identical(restored, additions.exported())
    assert restored["tied"][0] is restored["tied"][1]
    assert jaxckpt.inspect(DATA / name).metadata == {"when": additions.metadata()["times"][1]}
