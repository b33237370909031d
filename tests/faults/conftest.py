from collections import Counter

import pytest

from jaxckpt.native import plan
from jaxckpt.stores.local import LocalStore


@pytest.fixture
def small_files(monkeypatch):
    """Give each leaf of a small state its own file, and write them in a fixed order."""
    monkeypatch.setattr(plan, "FILE", 4096)
    monkeypatch.setattr(LocalStore, "writers", 1)


def pytest_terminal_summary(terminalreporter):
    """Print how many trials each test has run."""
    trials = Counter()
    for report in terminalreporter.stats.get("passed", []):
        test = report.nodeid.partition("::")[2].partition("[")[0]
        trials[test] += dict(report.user_properties).get("trials", 0)
    for test, count in (+trials).items():
        terminalreporter.write_line(f"{count:7,} trials: {test}")
