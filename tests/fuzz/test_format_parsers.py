"""A quick, seeded round of what `fuzz_formats.py` does at length, and what that has found."""

import pickle

import pytest

import jaxckpt
from tests.fuzz.format_targets import ARRAYS, TARGETS
from tests.fuzz.legacy_targets import damaged, miswired


@pytest.mark.parametrize(
    ("kind", "harm"),
    [*((kind, damaged) for kind in TARGETS), ("distributed", miswired), ("states", miswired)],
)
@pytest.mark.parametrize("trials", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_a_damaged_file_is_opened_or_refused(tmp_path, kind, harm, trials):
    target = TARGETS[kind](tmp_path)
    seeds = target.seeds
    assert target.open(seeds[0])
    opened = [target.open(harm(seeds[n % len(seeds)], n)) for n in range(trials)]
    assert not all(opened)
    assert target.open(seeds[0])


def test_a_dict_with_an_object_as_a_key_does_not_stop_the_rest(tmp_path):
    path = tmp_path / "state.pkl"
    path.write_bytes(pickle.dumps({"params": ARRAYS, "slots": {range(2): 1}}))
    assert jaxckpt.inspect(path).tree["params"]["w"].shape == (2, 3)
