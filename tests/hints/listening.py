"""A plugin for pytest, which writes down each test's errors and warnings for `test_coverage.py`."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from jaxckpt import CheckpointError, CheckpointWarning

_said = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--messages", help="The JSON file to write.")


@pytest.fixture(autouse=True)
def _listen(request, monkeypatch):
    for kind in (CheckpointError, CheckpointWarning):

        def noting(self, *args, _make=kind.__init__, **fields):
            _make(self, *args, **fields)
            _said[request.node.originalname].append(str(self))

        monkeypatch.setattr(kind, "__init__", noting)


def pytest_sessionfinish(session):
    Path(session.config.getoption("messages")).write_text(json.dumps(_said))
