"""Profiles, federated identities and regions, with dummy keys and a server on loopback."""

import json
import re
import sys

import pytest

import jaxckpt
from jaxckpt.stores import credentials
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.scripted import ScriptedServer, error


@pytest.fixture
def server():
    with ScriptedServer() as server:
        server.url = f"http://{servers.HOST}:{server.server_port}"
        yield server


@pytest.fixture
def aws(server, tmp_path, monkeypatch):
    """Return the config file of a machine that has no keys in its environment."""
    variables = {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_METADATA_ENDPOINT": server.url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        "JAXCKPT_RETRY_SECONDS": "0",
    }
    use_variables(monkeypatch, variables)
    return tmp_path / "config"


def round_trip(url):
    jaxckpt.save([1], url)
    assert jaxckpt.restore(url) == [1]


def keys_used(server):
    """Return the access keys with which the requests so far were signed."""
    return {re.search(r"Credential=(\w+)/", header)[1] for header in server.authorizations}


@pytest.mark.parametrize("profile", ["default", "profile work"])
def test_an_aws_profile_gives_the_keys_and_the_region(server, aws, monkeypatch, profile):
    aws.write_text(
        f"[{profile}]\nregion=eu-north-1\naws_access_key_id=FILED\naws_secret_access_key=dummy\n"
    )
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", "work")
    round_trip("s3://bucket/a")
    assert all("=FILED/" in one and "/eu-north-1/" in one for one in server.authorizations)


def test_an_endpoint_without_its_scheme_is_named(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removeprefix("http://"))
    with pytest.raises(jaxckpt.UnsupportedError, match=r"^AWS_ENDPOINT_URL names .* or http://"):
        jaxckpt.save([1], "s3://bucket/a")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    round_trip("s3://bucket/a")


def test_a_profile_may_get_its_keys_from_a_program(server, aws, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "MADE", "SecretAccessKey": "dummy"}
    (script := tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})")
    aws.write_text(f"[default]\ncredential_process={sys.executable} {script}\n")
    round_trip("s3://bucket/a")
    assert all("=MADE/" in one for one in server.authorizations)


def test_keys_in_the_environment_outrank_a_profile(server, aws, monkeypatch):
    aws.write_text("[profile work]\naws_access_key_id=FILED\naws_secret_access_key=dummy\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "EXPORTED")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    round_trip("s3://bucket/a")
    assert keys_used(server) == {"EXPORTED"}
    # A profile that is not even there does no harm, since it is never read.
    monkeypatch.setenv("AWS_PROFILE", "absent")
    round_trip("s3://bucket/b")
    assert keys_used(server) == {"EXPORTED"}


def test_a_profile_that_cannot_be_used_is_named(server, aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(jaxckpt.UnsupportedError, match=r"credentials.*typo"):
        jaxckpt.restore("s3://bucket/a")
    monkeypatch.setattr(credentials, "find_spec", lambda _: None)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"typo.*pip install boto3"):
        jaxckpt.restore("s3://bucket/a")
    assert not server.requests


def test_a_refusal_beside_a_profile_that_was_not_read_says_what_to_install(
    server, aws, monkeypatch
):
    aws.write_text("[default]\n")
    monkeypatch.setattr(credentials, "find_spec", lambda _: None)
    server.script = lambda *_: error(401)
    with pytest.raises(PermissionError, match="pip install boto3"):
        jaxckpt.restore("s3://bucket/a")


@pytest.fixture
def federated(server, tmp_path, monkeypatch):
    """Google's `external_account`, with a token service on the same server."""
    (tmp_path / "subject").write_text("dummy")
    account = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/auth/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    variables = {
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json"),
        "GOOGLE_BASE_URL": server.url,
        "GOOGLE_ALLOW_HTTP": "true",
        "GOOGLE_CLOUD_PROJECT": "dummy",
        "NO_GCE_CHECK": "true",
        "JAXCKPT_RETRY_SECONDS": "0",
    }
    use_variables(monkeypatch, variables)
    token = 200, json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode(), {}
    server.script = lambda verb, key, serve: token if key == "token" else serve()


def test_a_federated_identity_gets_its_token_from_googles_library(server, federated):
    round_trip("gs://bucket/a")
    assert server.authorizations[-1] == "Bearer exchanged"


@pytest.mark.parametrize(
    ("answer", "kind"), [(error(400), PermissionError), (None, ConnectionError)]
)
def test_a_token_that_is_refused_is_told_from_one_that_is_lost(server, federated, answer, kind):
    server.script = lambda *_: answer
    with pytest.raises(kind, match="credential provider"):
        jaxckpt.restore("gs://bucket/a")


def test_without_googles_library_the_error_says_what_to_install(federated, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.auth.google", None)
    with pytest.raises(jaxckpt.UnsupportedError, match=r"external_account.*install google-auth"):
        jaxckpt.restore("gs://bucket/a")


@pytest.mark.parametrize("refusal", [error(301), error(400, "AuthorizationHeaderMalformed")])
def test_a_bucket_in_another_region_is_followed(server, monkeypatch, refusal):
    def script(verb, key, serve):
        is_right = "/ap-south-1/" in server.authorizations[-1]
        return serve() if is_right else (*refusal[:2], {"x-amz-bucket-region": "ap-south-1"})

    use_variables(monkeypatch, servers.s3_variables(server.server_port))
    server.script = script
    round_trip("s3://bucket/a")
    assert sum("/ap-south-1/" not in one for one in server.authorizations) == 2
