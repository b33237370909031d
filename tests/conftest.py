import collections
import gc
import os
import random
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.stores.servers import HOST
from tests.stores.spying import record_reads
from tests.stores.web_server import WebServer

pytest.register_assert_rewrite("tests.faults.scenarios", "tests.trees")
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "full",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("sample", settings.get_profile("full"), max_examples=12)
settings.load_profile("sample")

NOT_QUICK = {"shared", "old_libraries", "server", "download", "system", "slow"}

# Each full collection of garbage walks all that the tests have imported, which takes a second.
gc.set_threshold(50_000, 10, 10)


@pytest.hookimpl(tryfirst=True)  # It must run before `-m` selects.
def pytest_collection_modifyitems(items):
    """Leave a seeded sample of the cases of each `sampled(count)` test, and mark the rest slow."""
    cases_by_test = collections.defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and marks.isdisjoint(NOT_QUICK):
            cases_by_test[item.path, item.originalname].append(item)
    for (_, name), cases in cases_by_test.items():
        (count,) = cases[0].get_closest_marker("sampled").args
        random.Random(name).shuffle(cases)
        for case in cases[count:]:
            case.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so the collector need not look at it again.


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def shared(repository):
    """The folder beside the checkout, for tests that are marked `shared`."""
    folder = repository.parent / "shared"
    assert folder.is_dir(), f"{folder} is missing"
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The length of every range that is read from a local file."""
    return record_reads(monkeypatch)


@pytest.fixture
def web(tmp_path_factory, monkeypatch):
    """A web server on loopback, for the files in `web.folder`."""
    monkeypatch.setenv("NO_PROXY", HOST)
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "2")
    with WebServer(tmp_path_factory.mktemp("web")) as server:
        yield server
