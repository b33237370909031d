import os
import secrets

import pytest

from jaxckpt.stores import open_store
from tests.stores.kinds import in_memory, mount_bucket
from tests.stores.servers import BUCKET, HOST
from tests.stores.whole_bucket import WholeBucket


def served(scheme):
    """Return a new prefix on a server that .ci/setup/object-stores.sh has started."""
    endpoint = {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_ENDPOINT"}[scheme]
    assert os.environ.get(endpoint, "").startswith(f"http://{HOST}:"), "No server on loopback"
    assert {"AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"} <= os.environ.keys()
    return f"{scheme}://{BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture(params=["s3", "az"])
def url(request):
    return served(request.param)


@pytest.fixture(
    params=[
        "local",
        "mount",
        "memory",
        pytest.param("s3", marks=pytest.mark.server),
        pytest.param("az", marks=pytest.mark.server),
    ]
)
def store(request, tmp_path, monkeypatch):
    """A folder that does not exist yet, on each kind of store."""
    if request.param == "memory":
        found = in_memory()
        monkeypatch.setattr(
            "jaxckpt.stores.locations._SCHEMES", ("memory",)
        )  # So that its URL opens too.
        monkeypatch.setattr("jaxckpt.stores.remote.connect", lambda *_: found._bucket)
        return found
    if request.param == "mount":
        mount_bucket(monkeypatch)
    if request.param in ("local", "mount"):
        return open_store(tmp_path / "store")
    return open_store(served(request.param))


@pytest.fixture
def bucket(monkeypatch):
    """The server of `s3://bucket`."""
    with WholeBucket() as server:
        server.use(monkeypatch)
        yield server
