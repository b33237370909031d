"""The benchmark's simulated recovery, at a small size. It checks its own shortcut as it runs."""

import pytest

from benchmarks.simulated_recovery import Model, cases, simulate

CASES = cases(16)


@pytest.mark.parametrize("name", CASES)
def test_a_new_host_gets_its_whole_share_and_none_sends_over_two(name):
    case = CASES[name]._replace(model=Model(2048, 4096, 256, 8192, layers=2))
    outcome = simulate(case)
    if None in case.survivors:
        assert outcome.most_received == outcome.share
    assert 0 < outcome.most_sent <= min(2 * outcome.share, outcome.padded)
