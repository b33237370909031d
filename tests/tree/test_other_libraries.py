"""Other libraries' states mean the same in another process, which has another hash seed."""

import json
import os
import subprocess

import pytest

from tests.processes import REPOSITORY

pytestmark = pytest.mark.old_libraries

REBUILT = ["numpyro distributions", "blackjax", "flashbax", "jraph", "optax.contrib"]
RECORDS = [
    "numpyro SVI", "penzai array", "penzai view", "penzai layer", "penzai parameters", "haiku",
    "diffrax", "e3nn",
]  # fmt: skip


def run_job(job, folder, seed):
    command = [os.environ["JAXCKPT_PYTREES_PYTHON"], "-m", "tests.tree.library_states", job, folder]
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def meanings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    saved, restored = run_job("save", folder, 1), run_job("restore", folder, 9)
    assert saved["order"] == restored["order"][::-1], "choose seeds that give numpyro two orders"
    assert set(saved["states"]) == {*REBUILT, *RECORDS}
    return {name: one | restored["states"][name] for name, one in saved["states"].items()}


@pytest.mark.parametrize("name", REBUILT + RECORDS)
def test_a_state_means_the_same_in_another_process(meanings, name):
    found = meanings[name]
    assert found["with a template"] == found["saved"] != found["template"]
    assert found["without"] == (found["saved"] if name in REBUILT else "Record")


def test_distributions_mean_the_same_after_an_export_and_from_a_pickle(meanings):
    found = meanings["numpyro distributions"]
    assert found["exported"] == found["saved"]
    assert found["from pickle"] == found["to pickle"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("numpyro SVI", "('loc', 'scale') in the checkpoint, and ('scale', 'theta')"),
        ("penzai array", "('in', 'out') in the checkpoint, and ('out', 'in')"),
        ("penzai view", "data_axis_for_name"),
        ("penzai parameters", "'query' in the checkpoint, and 'key'"),
        ("haiku", "'net/w'"),
        ("e3nn", "'mul'"),
    ],
)
def test_a_template_that_gives_the_arrays_another_meaning_is_refused(meanings, name, text):
    assert text in meanings[name]["refusal"]
