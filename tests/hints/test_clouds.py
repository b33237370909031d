"""The hints about the settings of buckets and of the hub. Every server is the test's own.

TensorStore and the hub's library read some variables only once, so a new process follows those.
"""

import json

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from jaxckpt import restore, save
from jaxckpt.stores import open_store
from tests import processes
from tests.formats import writers
from tests.hints.hint import Hint
from tests.stores.conftest import bucket  # noqa: F401
from tests.stores.kinds import use_variables
from tests.stores.test_hub import hub  # noqa: F401
from tests.stores.test_tls import private  # noqa: F401
from tests.trees import assert_identical

pytestmark = pytest.mark.system
# ruff: noqa: F811

TREE = {"w": np.arange(3, dtype="f4")}
URL = "s3://bucket/a"
PRINT_W = "import sys, jaxckpt; print(jaxckpt.restore(sys.argv[1])['w'].tolist())"
W_PRINTED = "[0.0, 1.0, 2.0]\n"


def assert_round_trip(**options):
    save(TREE, URL, **options)
    assert_identical(restore(URL, to="numpy"), TREE)


def assert_all_have(server, header, words):
    assert server.requests
    assert all(words in request.headers[header] for request in server.requests)


def test_the_variables_take_the_keys_that_a_url_may_not(bucket, monkeypatch):
    with Hint("takes none. Leave that out, and set {}. A signed") as hint:
        save(TREE, "s3://NAMED:dummy@bucket/a")
    names = hint.blanks[0].split(" and ")
    bucket.use(monkeypatch, **dict(zip(names, ["NAMED", "dummy"], strict=True)))
    assert_round_trip()
    assert_all_have(bucket, "Authorization", "=NAMED/")


def test_the_right_bundle_makes_a_private_authority_trusted(private, monkeypatch, tmp_path):
    with Hint("If its authority is private, name its file in AWS_CA_BUNDLE"):
        save(TREE, URL)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "typo.pem"))
    with Hint("Correct {}CA_BUNDLE") as hint:
        save(TREE, URL)
    monkeypatch.setenv(f"{hint.blanks[0]}CA_BUNDLE", private.authority)
    assert_round_trip()


def test_tensorstore_takes_a_bundle_in_place_of_trusting_all(private, monkeypatch, tmp_path):
    private.hold(writers.zarr(TREE, tmp_path / "a"), "a")
    monkeypatch.setenv("AWS_ALLOW_INVALID_CERTIFICATES", "true")
    with Hint("Unset it, and name the server's certificate authority in {}CA_BUNDLE") as hint:
        restore(URL)
    monkeypatch.delenv("AWS_ALLOW_INVALID_CERTIFICATES")
    monkeypatch.setenv(f"{hint.blanks[0]}CA_BUNDLE", private.authority)
    assert processes.run(PRINT_W, URL) == W_PRINTED


def test_both_clients_send_a_session_token(bucket, monkeypatch):
    bucket.use(monkeypatch, AWS_TOKEN="dummy-token")
    with Hint("Set AWS_SESSION_TOKEN in its place"):
        save(TREE, URL, format="orbax")
    bucket.use(monkeypatch, AWS_SESSION_TOKEN="dummy-token")
    assert_round_trip(format="orbax")
    assert_all_have(bucket, "x-amz-security-token", "dummy-token")


def test_exported_keys_outrank_an_identity_that_tensorstore_lacks(bucket, monkeypatch, tmp_path):
    """The test sets what the command prints. The command itself is in version 2 of AWS's CLI."""
    (tmp_path / "token").write_text("dummy")
    federated = bucket.variables() | {
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/dummy",
        "AWS_ENDPOINT_URL_STS": bucket.url,
        "AWS_METADATA_ENDPOINT": bucket.url,
    }
    del federated["AWS_ACCESS_KEY_ID"], federated["AWS_SECRET_ACCESS_KEY"]
    use_variables(monkeypatch, federated)
    with Hint("Set the keys that `aws configure export-credentials --format env` prints"):
        open_store(URL).tensorstore_spec()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "EXPORTED")
    assert_round_trip(format="orbax")
    assert_all_have(bucket, "Authorization", "=EXPORTED/")


@pytest.fixture
def key_file(tmp_path):
    """A service account's. obstore signs its own token with it, and so asks no server."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "dummy", "private_key_id": "dummy"}
    (file := tmp_path / "key.json").write_text(json.dumps(account | {"private_key": key.decode()}))
    return file


def serve_as_google(server):
    """TensorStore asks for an object by the path of Google's JSON API."""

    def script(request):
        if not request.key.startswith("v1/b/bucket/o/"):
            return None
        key = request.key.removeprefix("v1/b/bucket/o/")
        status, data, headers = server.answer("GET", key, {}, request.headers, b"")
        return status, data, headers | {"x-goog-generation": "1"}

    server.script = script


def test_each_cure_leads_both_clients_to_one_google(bucket, key_file, monkeypatch, tmp_path):
    """Each slip is a change to the same sound settings, and its cure takes that change back."""
    host = bucket.url.removeprefix("http://")
    sound = {
        "GOOGLE_BASE_URL": bucket.url,
        "TENSORSTORE_GCS_HTTP_URL": bucket.url,
        "GOOGLE_APPLICATION_CREDENTIALS": str(key_file),
        "GOOGLE_SERVICE_ACCOUNT": str(key_file),
        "GOOGLE_ALLOW_HTTP": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",  # TensorStore would ask Google for one.
        "GCE_METADATA_ROOT": host,
        "GCE_METADATA_HOST": host,
    }

    def refusal(hint, *unset, **more):
        kept = {name: value for name, value in sound.items() if name not in unset}
        monkeypatch.delenv("TENSORSTORE_GCS_HTTP_URL", raising=False)
        use_variables(monkeypatch, kept | more)
        with hint:
            open_store("gs://bucket/a").tensorstore_spec()  # It makes no request.

    refusal(Hint("Unset it, or give GOOGLE_BASE_URL the same value"), "GOOGLE_BASE_URL")
    refusal(Hint("Give TENSORSTORE_GCS_HTTP_URL the same value"), "TENSORSTORE_GCS_HTTP_URL")
    refusal(
        Hint("Give GOOGLE_APPLICATION_CREDENTIALS the same value"), "GOOGLE_APPLICATION_CREDENTIALS"
    )
    refusal(
        Hint("Unset it, and name a service account's key file in GOOGLE_APPLICATION_CREDENTIALS"),
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_SERVICE_ACCOUNT",
        GOOGLE_SERVICE_ACCOUNT_KEY=key_file.read_text(),
    )
    use_variables(monkeypatch, sound)
    bucket.hold(writers.zarr(TREE, tmp_path / "a"), "a")
    serve_as_google(bucket)
    code = f"import os; {PRINT_W}; del os.environ['GOOGLE_SERVICE_ACCOUNT']; {PRINT_W}"
    assert processes.run(code, "gs://bucket/a") == 2 * W_PRINTED


def test_another_cache_and_no_xet_let_a_download_through(hub, monkeypatch, tmp_path):
    """Xet's client and the full disk are stand-ins, which fail as the real ones do."""
    save(TREE, hub.files / "model.safetensors")

    def through_xet(path, _):
        if "/resolve/" not in path:
            return None
        status, data, headers = hub.answer(path, None)
        return status, data, headers | {"X-Xet-Hash": "0" * 64, "X-Xet-Refresh-Route": hub.url}

    def fail_with(text):
        def fail(**_):
            raise RuntimeError(text)

        monkeypatch.setattr("huggingface_hub.file_download.xet_get", fail)
        restore("hf://org/name")

    hub.script = through_xet
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    with Hint("Set HF_HUB_CACHE to another folder"):
        fail_with("No space left on device (os error 28)")
    with Hint("If Xet's servers cannot be reached from here, set HF_HUB_DISABLE_XET=1"):
        fail_with("CAS service error")
    cured = {"HF_HUB_CACHE": str(tmp_path / "roomy"), "HF_HUB_DISABLE_XET": "1"}
    code = f"import huggingface_hub.file_download as files; files.xet_get = None; {PRINT_W}"
    printed = processes.run(code, "hf://org/name", env=cured | {"HF_ENDPOINT": hub.url})
    assert printed == W_PRINTED
    (cached,) = (tmp_path / "roomy").rglob("model.safetensors")
    assert cached.read_bytes() == (hub.files / "model.safetensors").read_bytes()
