"""Every published file and every model that the real libraries saved for this project."""

import json
from collections import Counter

import jax
import numpy as np
import pytest

from jaxckpt import legacy
from tests.legacy import corpus

pytestmark = pytest.mark.shared

ONLY_GRAPH_CONSTANTS = ("theano-gpu-function-pool.pkl", "theano-cpu-function-pool.pkl")


@pytest.fixture(scope="module")
def cases(shared):
    cases = sorted((shared / "legacy/made").iterdir())
    assert len(cases) == 49
    return cases


def listed(entries):
    return Counter((tuple(e["shape"]), np.dtype(e["dtype"]).name, e["sha256"]) for e in entries)


@pytest.mark.parametrize("index", range(28))
def test_published_file_gives_each_array_as_often_as_it_holds_it(shared, index):
    folder = shared / "legacy/public"
    expected = json.loads((folder / "expected.json").read_text())[index]
    model = legacy.load(folder / expected["name"])
    found = corpus.fingerprints(model.params, model.state)
    wanted = listed(entry for entry in expected["variables"] or expected["arrays"])
    if expected["name"] in ONLY_GRAPH_CONSTANTS:
        assert (model.params, model.state) == ({}, {})
    elif expected["variables"] or expected["n_arrays"] == len(expected["arrays"]):
        assert {key: found[key] for key in wanted} == wanted
    else:
        assert not wanted - found
    counted = [one for one in model.report if one.reason != "a step count" or one.name]
    assert len(counted) == expected["n_arrays"]


def test_random_state_of_a_gpu_autoencoder_is_not_among_its_parameters(shared):
    model = legacy.load(shared / "legacy/public/pylearn2-gpu-dae.pkl")
    assert sorted(model.params) == ["hidbias", "visbias", "w_prime", "weights"]
    assert sum(leaf.shape == (92160,) for leaf in jax.tree.leaves(model.state)) == 3


@pytest.mark.parametrize("index", range(49))
def test_each_file_of_a_case_gives_exactly_its_parameters(cases, index):
    wanted = corpus.fingerprints(corpus.expected_parameters(cases[index]))
    for file in corpus.model_files(cases[index]):
        assert corpus.fingerprints(legacy.load(file).params) == wanted, file.name


def test_gpu_case_has_the_paths_of_its_cpu_twin(cases):
    twins = [(case, corpus.description(case).get("twin_of")) for case in cases]
    twins = [(case, case.with_name(twin)) for case, twin in twins if twin]
    assert len(twins) == 20
    for case, twin in twins:
        for file in corpus.model_files(case):
            gpu, cpu = legacy.load(file), legacy.load(twin / file.name)
            assert jax.tree.structure(gpu.params) == jax.tree.structure(cpu.params), file
            assert gpu.trainable == cpu.trainable


def test_monitor_channels_match_what_pylearn2_recorded(cases):
    monitored = [case for case in cases if case.name.startswith("pylearn2")]
    assert len(monitored) == 13
    for case in monitored:
        history, monitors = (
            legacy.load(case / "model.pkl").history,
            corpus.description(case)["monitor"],
        )
        by_prefix = (
            {"": monitors}
            if isinstance(monitors, dict)
            else dict(zip(("0/", "1/", "2/"), monitors, strict=True))
        )
        wanted = {
            p + name: (m, v) for p, m in by_prefix.items() for name, v in m["last_values"].items()
        }
        assert history.keys() == wanted.keys()
        for name, (monitor, last) in wanted.items():
            assert history[name]["value"][-1] == last
            assert len(history[name]["value"]) == monitor["records_per_channel"]
            assert history[name]["example"][-1] == monitor["examples_seen"]
