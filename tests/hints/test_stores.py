"""The hints about buckets, the hub and missing packages, with dummy keys on loopback."""

import importlib.metadata
import shlex
import sys

import numpy as np
import pytest
from packaging.requirements import Requirement

from jaxckpt import restore, save
from jaxckpt.stores import credentials
from tests import processes
from tests.formats import writers
from tests.hints.hint import Hint
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.test_credentials import aws, federated, server  # noqa: F401
from tests.stores.test_hub import hub  # noqa: F401
from tests.trees import assert_identical

pytestmark = pytest.mark.system
# ruff: noqa: F811

TREE = {"w": np.arange(6, dtype="f4")}


@pytest.fixture
def s3(server, monkeypatch):
    use_variables(monkeypatch, servers.s3_variables(server.server_port))


def assert_round_trip(url):
    save(TREE, url)
    assert_identical(restore(url), TREE)


def assert_is_installed_here(message):
    """What `pip install` would bring is what these tests run with, once it is no longer hidden."""
    requirement = Requirement(shlex.split(message.partition("pip install")[2])[0].rstrip("."))
    assert importlib.metadata.version(requirement.name) in requirement.specifier
    provided = importlib.metadata.metadata(requirement.name).get_all("Provides-Extra", [])
    assert requirement.extras <= set(provided)


def test_the_variable_allows_plain_http(s3, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with Hint("or http:// and AWS_ALLOW_HTTP=true"):
        save(TREE, "s3://bucket/a")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    assert_round_trip("s3://bucket/a")


def test_obstore_opens_a_bucket(s3, monkeypatch):
    with monkeypatch.context() as patch, Hint("`cloud` brings: pip install") as hint:
        patch.setitem(sys.modules, "obstore.store", None)
        save(TREE, "s3://bucket/a")
    assert_is_installed_here(hint.text)
    assert_round_trip("s3://bucket/a")


def test_boto_reads_a_profile(server, aws, monkeypatch):
    aws.write_text("[profile work]\naws_access_key_id=FILED\naws_secret_access_key=dummy\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    with monkeypatch.context() as patch, Hint("need boto3: pip install boto3") as hint:
        patch.setattr(credentials, "find_spec", lambda _: None)
        save(TREE, "s3://bucket/a")
    assert_is_installed_here(hint.text)
    assert_round_trip("s3://bucket/a")
    assert "=FILED/" in server.authorizations[-1]


def test_googles_library_reads_a_federated_identity(federated, monkeypatch):
    with monkeypatch.context() as patch, Hint("need google-auth: pip install") as hint:
        patch.setitem(sys.modules, "obstore.auth.google", None)
        save(TREE, "gs://bucket/a")
    assert_is_installed_here(hint.text)
    assert_round_trip("gs://bucket/a")


def test_the_hubs_library_opens_a_repository(hub, monkeypatch):
    writers.hub_folder(TREE, hub.files)
    with monkeypatch.context() as patch, Hint("`hub` brings: pip install") as hint:
        patch.setitem(sys.modules, "huggingface_hub", None)
        restore("hf://org/name")
    assert_is_installed_here(hint.text)
    assert_identical(restore("hf://org/name", to="numpy"), TREE)


def test_a_token_opens_a_gated_model(hub, monkeypatch):
    def script(*_):
        has_token = hub.requests[-1][2] == "Bearer hf_accepted"
        return None if has_token else (403, b"", {"X-Error-Code": "GatedRepo"})

    writers.hub_folder(TREE, hub.files)
    hub.script = script
    with Hint("or set HF_TOKEN"):
        restore("hf://org/name")
    monkeypatch.setenv("HF_TOKEN", "hf_accepted")
    assert_identical(restore("hf://org/name", to="numpy"), TREE)


def test_the_extra_brings_what_pictures_need(cli, path, tmp_path, monkeypatch):
    save(TREE, path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        refusal = cli("plot", path, "-o", "a.png", status=2).err
    hint = Hint("Pictures need matplotlib: pip install 'jaxckpt[plot]'").read(refusal)
    assert_is_installed_here(hint.text)
    needs = map(Requirement, importlib.metadata.requires("jaxckpt"))
    assert "matplotlib" in [
        n.name for n in needs if n.marker and n.marker.evaluate({"extra": "plot"})
    ]
    cli("plot", path, "-o", "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_spawned_process_reads_the_bucket_that_a_forked_one_cannot(s3):
    code = """
        import multiprocessing, jaxckpt

        jaxckpt.save({"w": [1, 2]}, "s3://bucket/a")
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                try:
                    print(pool.apply(jaxckpt.restore, ["s3://bucket/a"]))
                except jaxckpt.UnsupportedError as error:
                    print(error)
    """
    forked, spawned = processes.run(code).splitlines()
    Hint('Start it with multiprocessing.get_context("spawn")').read(forked)
    assert spawned == "{'w': [1, 2]}"
