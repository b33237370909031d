"""TensorStore follows each setting that obstore does, or the call is refused by name.

Wherever a client that ignored a setting would turn, there is a second server on loopback.
"""

import base64

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import open_store
from tests.formats import writers
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.whole_bucket import WholeBucket
from tests.trees import assert_identical

TREE = {"w": np.random.default_rng(0).random((32, 32), "f4")}
URL = "s3://bucket/a"
KMS = {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms", "AWS_SSE_KMS_KEY_ID": "dummy"}
OWN_KEY = {
    "AWS_SERVER_SIDE_ENCRYPTION": "sse-c",
    "AWS_SSE_CUSTOMER_KEY_BASE64": base64.b64encode(bytes(32)).decode(),
}


@pytest.fixture
def other():
    with WholeBucket() as server:
        yield server


def round_trip():
    jaxckpt.save(TREE, URL, format="orbax")
    assert_identical(jaxckpt.restore(URL, to="numpy"), TREE)


def test_the_endpoint_for_s3_outranks_the_general_one(bucket, other, monkeypatch):
    other.use(monkeypatch, AWS_ENDPOINT_URL_S3=bucket.url)
    round_trip()
    assert not other.requests


def test_an_endpoint_that_is_one_buckets_own_gets_no_second_name(bucket, monkeypatch):
    own = f"{bucket.url}/bucket"
    bucket.use(monkeypatch, AWS_ENDPOINT_URL=own, AWS_VIRTUAL_HOSTED_STYLE_REQUEST="true")
    round_trip()
    assert all(key.startswith("a/") for key in bucket.objects)


@pytest.mark.system
def test_a_profile_gives_both_clients_its_keys_and_its_endpoint_for_s3(
    bucket, other, monkeypatch, tmp_path
):
    (tmp_path / "config").write_text(
        f"[profile work]\nservices=own\nendpoint_url={other.url}\n"
        "aws_access_key_id=FILED\naws_secret_access_key=dummy\n"
        f"[services own]\ns3=\n  endpoint_url={bucket.url}\n"
    )
    variables = {
        "AWS_PROFILE": "work",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        "AWS_METADATA_ENDPOINT": other.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
    }
    use_variables(monkeypatch, variables)
    round_trip()
    assert not other.requests
    assert all("=FILED/" in request.headers["Authorization"] for request in bucket.requests)


@pytest.mark.parametrize("setting", [KMS, OWN_KEY, {"AWS_REQUEST_PAYER": "true"}])
def test_nothing_is_written_without_a_setting_that_was_asked_for(bucket, monkeypatch, setting):
    bucket.use(monkeypatch, **setting)
    with pytest.raises(jaxckpt.UnsupportedError, match=next(iter(setting))):
        jaxckpt.save(TREE, URL, format="orbax")
    assert not bucket.objects


def test_another_format_is_encrypted_as_the_refusal_advises(bucket, monkeypatch):
    bucket.use(monkeypatch, **KMS)
    jaxckpt.save(TREE, URL)
    assert_identical(jaxckpt.restore(URL, to="numpy"), TREE)
    sent = [request.headers for request in bucket.requests if request.verb == "PUT"]
    assert {headers["x-amz-server-side-encryption"] for headers in sent} == {"aws:kms"}


@pytest.mark.system
@pytest.mark.parametrize("write", [writers.orbax, writers.zarr, writers.t5x])
def test_a_read_is_refused_only_for_a_setting_that_reads_need(bucket, monkeypatch, tmp_path, write):
    bucket.hold(write(TREE, tmp_path / "a"), "a")
    for setting in (OWN_KEY, {"AWS_REQUEST_PAYER": "true"}):
        bucket.use(monkeypatch, **setting)
        with pytest.raises(jaxckpt.UnsupportedError, match=next(iter(setting))):
            jaxckpt.restore(URL)
    bucket.use(monkeypatch, **KMS, AWS_REQUEST_PAYER="false")
    assert_identical(jaxckpt.restore(URL, to="numpy"), TREE)


@pytest.mark.parametrize(
    ("name", "value", "more"),
    [
        ("AWS_S3_EXPRESS", "true", {}),
        ("AWS_PROXY_URL", "http://127.0.0.1:1", {}),
        ("AWS_ALLOW_INVALID_CERTIFICATES", "true", {}),
        ("AWS_TOKEN", "dummy", {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}),
        ("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1", {}),
        ("AWS_ENDPOINT_URL_STS", "https://127.0.0.1:1", {"AWS_WEB_IDENTITY_TOKEN_FILE": "dummy"}),
    ],
)
def test_another_way_or_identity_is_never_taken_in_silence(
    monkeypatch, tmp_path, name, value, more
):
    nowhere = {
        "AWS_ENDPOINT_URL": "https://127.0.0.1:1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
    }
    use_variables(monkeypatch, nowhere | more | {name: value})
    with pytest.raises(jaxckpt.UnsupportedError, match=name):
        open_store("s3://bucket--use1-az4--x-s3/a").tensorstore_spec()  # It makes no request.


@pytest.fixture
def google(other, monkeypatch):
    """Return a function that sets obstore's variables. TensorStore's own lead to `other`."""

    def use(**variables):
        own = {
            "TENSORSTORE_GCS_HTTP_URL": other.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            "GCE_METADATA_ROOT": f"127.0.0.1:{other.server_port}",
            "GCE_METADATA_HOST": f"127.0.0.1:{other.server_port}",
            "GOOGLE_ALLOW_HTTP": "true",
        }
        use_variables(monkeypatch, own | variables)

    return use


@pytest.mark.parametrize("write", [writers.orbax, writers.zarr])
def test_a_public_bucket_at_another_server_is_read_there_unsigned(
    bucket, other, google, tmp_path, write
):
    bucket.hold(write(TREE, tmp_path / "a"), "my a")
    google(GOOGLE_BASE_URL=bucket.url, GOOGLE_SKIP_SIGNATURE="true")
    assert_identical(jaxckpt.restore("gs://bucket/my a", to="numpy"), TREE)
    assert not other.requests
    assert not any(request.headers["Authorization"] for request in bucket.requests)


def test_a_save_to_gcs_never_goes_to_two_servers(bucket, other, google):
    google(GOOGLE_BASE_URL=bucket.url, GOOGLE_SKIP_SIGNATURE="true")
    with pytest.raises(
        jaxckpt.UnsupportedError, match=r"GOOGLE_BASE_URL.*TENSORSTORE_GCS_HTTP_URL"
    ):
        jaxckpt.save(TREE, "gs://bucket/a", format="orbax")
    assert not bucket.objects and not other.requests


def test_tensorstore_must_have_googles_identity_too(other, google, tmp_path):
    key = servers.google_variables(other.server_port)["GOOGLE_SERVICE_ACCOUNT_KEY"]
    (file := tmp_path / "key.json").write_text(key)
    for name, value in {"GOOGLE_SERVICE_ACCOUNT_KEY": key, "GOOGLE_SERVICE_ACCOUNT": file}.items():
        google(**{name: str(value)})
        with pytest.raises(jaxckpt.UnsupportedError, match=f"{name}.*APPLICATION_CREDENTIALS"):
            open_store("gs://bucket/a").tensorstore_spec()
    google(GOOGLE_SERVICE_ACCOUNT=str(file), GOOGLE_APPLICATION_CREDENTIALS=str(file))
    spec = open_store("gs://bucket/a").tensorstore_spec()
    assert spec == {"driver": "gcs", "bucket": "bucket", "path": "a/"}
