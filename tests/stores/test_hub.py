"""`hf://`, through huggingface_hub itself: against a server on loopback, and the real GPT-2."""

import json
import sys

import huggingface_hub
import huggingface_hub.hf_api as hf_api
import numpy as np
import pytest
from huggingface_hub import constants

import jaxckpt
from tests import processes
from tests.formats import writers
from tests.trees import assert_identical

TREE = {"b": np.ones(3, "f4"), "w": np.arange(1 << 20, dtype="f4")}
URL = "hf://org/name"


@pytest.fixture
def hub(web, monkeypatch, tmp_path):
    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", web.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_s3cr3t")
    web.files = web.folder / web.commit
    return web


def test_inspect_reads_ranges_and_restore_downloads_only_the_parts_it_needs(hub, tmp_path):
    writers.hub_folder({"v": -TREE["w"], **TREE}, hub.files)
    assert jaxckpt.inspect(URL).tree["w"].shape == (1 << 20,) and hub.sent < 100_000
    assert_identical(jaxckpt.restore(URL, at="w", to="numpy"), TREE["w"])
    assert 1 < hub.sent / TREE["w"].nbytes < 1.1
    sent = hub.sent
    jaxckpt.restore(f"{URL}@{hub.commit}/model.safetensors", at="w")
    assert hub.sent - sent < 100_000
    assert {token for _, path, token in hub.requests if "org/name" in path} == {"Bearer hf_s3cr3t"}


@pytest.mark.parametrize("write", [*writers.FILES[1:], *writers.FOLDERS])
def test_each_format_is_read_and_then_read_offline(hub, monkeypatch, write):
    hub.files.mkdir()
    write(TREE, hub.files / "inner")
    assert_identical(jaxckpt.restore(f"{URL}/inner", TREE), TREE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_identical(jaxckpt.restore(f"{URL}/inner", TREE), TREE)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("status", "code", "where", "error", "words"),
    [
        (401, "RepoNotFound", "/api", FileNotFoundError, "No such repository.*hf auth login"),
        (404, "RevisionNotFound", "/api", FileNotFoundError, "No such revision"),
        (403, "GatedRepo", "/org", PermissionError, "gated"),
        (401, "GatedRepo", "/", PermissionError, "gated"),
    ],
)
@pytest.mark.parametrize("call", [jaxckpt.restore, jaxckpt.inspect])
def test_a_refusal_is_named(hub, call, status, code, where, error, words):
    hub.files.mkdir()
    writers.safetensors_file(TREE, hub.files / "model.safetensors")
    refusal = status, b"", {"X-Error-Code": code}
    hub.script = lambda path, _: refusal if path.startswith(where) else None
    with pytest.raises(error, match=words) as caught:
        call(URL)
    assert "s3cr3t" not in str(caught.value)


def test_what_is_absent_or_not_cached_is_named(hub, monkeypatch):
    writers.hub_folder(TREE, hub.files)
    with pytest.raises(jaxckpt.NotFoundError, match="absent"):
        jaxckpt.restore(f"{URL}/absent")
    jaxckpt.restore(URL, at="b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="not in the cache"):
        jaxckpt.restore("hf://org/other")
    with pytest.raises(ConnectionError, match="not in the cache"):
        jaxckpt.restore(URL)


@pytest.fixture
def two_of_each(hub):
    for step in (100, 200):
        jaxckpt.save({"step": step, "w": np.ones(3)}, hub.files / f"run/{step}")
    jaxckpt.save({"model": np.ones(3)}, hub.files / "m/model.safetensors")
    jaxckpt.save({"head": np.ones(3)}, hub.files / "m/value_head.safetensors")
    return hub


def break_listing(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client waits between attempts.
    hub.script = lambda path, _: (429, b"", {}) if "/tree/" in path else None


@pytest.mark.filterwarnings("ignore:.*value_head")
def test_the_commits_listing_is_remembered_for_when_the_hub_has_none(two_of_each, monkeypatch):
    jaxckpt.restore(f"{URL}/run/100")
    jaxckpt.restore(f"{URL}/m/value_head.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for folder in ("run", "m"):
        with pytest.raises(ConnectionError, match="not in the cache"):
            jaxckpt.restore(f"{URL}/{folder}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    break_listing(two_of_each, monkeypatch)
    assert jaxckpt.restore(f"{URL}/run")["step"] == 200
    assert list(jaxckpt.restore(f"{URL}/m")) == ["model"]


def test_without_a_listing_only_a_path_that_names_what_is_cached_opens(two_of_each, monkeypatch):
    files = two_of_each.files
    for file in [*(files / "run/100").iterdir(), files / "m/value_head.safetensors"]:
        huggingface_hub.hf_hub_download(
            "org/name", str(file.relative_to(files)), revision=two_of_each.commit
        )
    break_listing(two_of_each, monkeypatch)
    for path in ("", "/run", "/run/200", "/m", "/m/model.safetensors"):
        with pytest.raises(ConnectionError, match=r"cannot list.*m/value_head\.safetensors"):
            jaxckpt.restore(URL + path)
    assert jaxckpt.restore(f"{URL}/run/100")["step"] == 100
    assert list(jaxckpt.restore(f"{URL}/m/value_head.safetensors")) == ["head"]


def test_without_a_listing_an_index_opens_if_its_parts_are_cached(hub, monkeypatch):
    writers.hub_folder(TREE, hub.files)
    for file in hub.files.iterdir():
        huggingface_hub.hf_hub_download("org/name", file.name, revision=hub.commit)
    break_listing(hub, monkeypatch)
    assert_identical(jaxckpt.restore(f"{URL}/model.safetensors.index.json", to="numpy"), TREE)


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        (RuntimeError("CAS service error: https://a?s3cr3t"), ConnectionError, "DISABLE_XET"),
        (FileNotFoundError("No such object"), ConnectionError, "Try again"),
        (OSError("Consistency check failed"), ConnectionError, "Try again"),
        (PermissionError("The token is refused"), PermissionError, "hf auth login"),
        (RuntimeError("No space left on device (os error 28)"), OSError, "No space.*HF_HUB_CACHE"),
    ],
)
def test_a_download_that_fails_below_the_hubs_client_is_named(
    hub, monkeypatch, failure, kind, words
):
    def fail(*_, **__):
        raise failure

    jaxckpt.save({"w": np.ones(3)}, hub.files / "model.safetensors")
    # Xet's errors come through at the same place as those of a plain download.
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(kind, match=words) as caught:
        jaxckpt.restore(URL)
    assert "s3cr3t" not in str(caught.value)


def test_a_download_draws_no_bar_without_a_terminal(hub, capsys):
    jaxckpt.save({"w": np.ones(3)}, hub.files / "model.safetensors")
    jaxckpt.restore(URL)
    assert capsys.readouterr().err == ""


def test_a_bad_url_a_write_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(jaxckpt.UnsupportedError, match="hf://org/name"):
        jaxckpt.restore("hf://gpt2")
    with pytest.raises(jaxckpt.UnsupportedError, match="can only be read"):
        jaxckpt.save(TREE, URL)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(jaxckpt.UnsupportedError, match="extra `hub`"):
        jaxckpt.restore(URL)


@pytest.mark.system
def test_all_hosts_read_the_commit_that_process_0_finds(web, tmp_path):
    for value, commit in enumerate(["a" * 40, "b" * 40]):
        (web.folder / commit).mkdir()
        writers.safetensors_file(
            {"w": np.full(2, value)}, web.folder / commit / "model.safetensors"
        )

    def move_on(path, _):
        if path == "/api/models/org/name":
            commit, web.commit = web.commit, "b" * 40
            return 200, json.dumps({"id": "org/name", "sha": commit}).encode(), {}
        return None

    web.script = move_on
    code = f"import jaxckpt; print(jaxckpt.restore({URL!r})['w'][0])"
    settings = {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    assert processes.run_hosts(2, code, env=settings) == ["0\n", "0\n"]


@pytest.mark.download
def test_gpt2_is_listed_by_ranges_and_restored_onto_a_mesh_also_offline(tmp_path):
    code = """
        import ssl, sys, jax, jaxckpt
        from jaxckpt.cli import main

        url = "hf://openai-community/gpt2"
        if sys.argv[1] == "ls":
            received, read = [], ssl.SSLSocket.read

            def counting(*arguments):
                got = read(*arguments)
                received.append(got if isinstance(got, int) else len(got))
                return got

            ssl.SSLSocket.read = counting
            assert main(["ls", url]) == 0
            print(sum(received))
        else:
            mesh = jax.make_mesh((4,), ("x",))
            last = lambda _, leaf: jax.NamedSharding(mesh, jax.P(*[None] * (leaf.ndim - 1), "x"))
            found = jaxckpt.restore(url, to=last)
            words = found["wte.weight"]
            print(len(found), words.sharding.spec, jax.device_get(words)[0, 0])
    """
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    listed = processes.run(code, "ls", env=cache)
    assert "wte.weight" in listed and 10_000 < int(listed.split()[-1]) < 5e6
    assert not list(tmp_path.rglob("*.safetensors"))
    online = processes.run(code, "restore", env=cache, devices=4)
    assert online.startswith("160 P(None, 'x') -0.1101")
    assert processes.run(code, "restore", env=cache | {"HF_HUB_OFFLINE": "1"}, devices=4) == online
