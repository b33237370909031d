"""URLs, errors and retries, against a server that fails on cue."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import open_store
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.scripted import ScriptedServer, error
from tests.stores.test_conformance import read
from tests.trees import assert_identical

URL = "s3://bucket/run/0"
MANIFEST = "run/0/manifest.msgpack"
OLD, NEW = {"w": np.arange(100.0)}, {"w": np.arange(100.0) + 1}


@pytest.fixture
def server(monkeypatch):
    with ScriptedServer() as server:
        port = server.server_port
        use_variables(monkeypatch, servers.s3_variables(port) | servers.google_variables(port))
        yield server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "0")


@pytest.mark.parametrize("scheme", ["s3", "gs", "S3"])
def test_a_url_is_saved_overwritten_and_restored(server, scheme):
    jaxckpt.save(OLD, f"{scheme}://bucket/run/0/", overwrite=False)
    jaxckpt.save(NEW, f"{scheme}://bucket/run/0")
    assert_identical(jaxckpt.restore(f"{scheme}://bucket/run"), NEW)
    assert len(server.objects) == 2


def test_a_listing_follows_its_pages_and_skips_folder_markers(server):
    server.objects = {f"run/{n}/x": b"x" for n in range(10)} | {"run/": b"", "run/note": b"abc"}
    found = open_store("s3://bucket/run").list()
    assert sorted(found) == [*map(str, range(10)), "note"]
    assert server.requests == [("LIST", "")] * 4


def test_close_ranges_share_a_request_and_distant_ones_do_not(server):
    server.objects["run/0/file"] = bytes(4 << 20)
    read(open_store(URL), "file", [(n * 1000, 10) for n in range(100)] + [(3 << 20, 10)])
    assert server.requests == [("GET", "run/0/file")] * 2


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (error(404, "NoSuchBucket"), OSError, "No such bucket"),
        (error(404), OSError, "No such bucket"),
        (error(403, "InvalidAccessKeyId"), PermissionError, "InvalidAccessKeyId"),
        (error(401), PermissionError, "credentials"),
        (error(503, "SlowDown"), ConnectionError, "SlowDown"),
        (error(429), ConnectionError, "not available"),
        (error(408), TimeoutError, "No answer in time"),
        (error(301), OSError, "region"),
        (None, ConnectionError, "not available"),
    ],
)
def test_a_server_in_trouble_is_neither_damage_nor_an_empty_run(
    server, impatient, answer, kind, words
):
    jaxckpt.save(OLD, URL)
    server.script = lambda *_: answer
    for call in (
        lambda: jaxckpt.restore(URL),
        lambda: jaxckpt.verify(URL),
        lambda: jaxckpt.save(NEW, URL),
        lambda: jaxckpt.Run("s3://bucket/run").resume(OLD),
    ):
        with pytest.raises(OSError, match=words) as caught:
            call()
        assert type(caught.value) is kind
        assert "s3://bucket/run" in str(caught.value)


@pytest.mark.parametrize("answer", [error(404), error(500), error(403), None])
def test_a_data_file_that_is_not_delivered_is_not_called_damaged(server, impatient, answer):
    jaxckpt.save(OLD, URL)
    server.script = lambda verb, key, serve: answer if key.endswith(".data") else serve()
    with pytest.raises((ConnectionError, PermissionError), match=r"\.data"):
        jaxckpt.Run("s3://bucket/run").resume(OLD)


def test_a_full_bucket_is_a_full_disk_and_keeps_the_old_checkpoint(server, impatient):
    jaxckpt.save(OLD, URL)
    server.script = lambda verb, key, serve: error(507) if verb == "PUT" else serve()
    with pytest.raises(OSError, match=r"Errno 28.*full"):
        jaxckpt.save(NEW, URL)
    assert_identical(jaxckpt.restore(URL), OLD)


def cut_body(serve):
    status, data, headers = serve()
    return (status, data[:-1], headers | {"Content-Length": len(data)}) if data else None


@pytest.mark.parametrize(
    "mishap",
    [lambda serve: error(503), lambda serve: None, lambda serve: serve() and None, cut_body],
    ids=["refused", "request lost", "answer lost", "answer cut"],
)
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.system
def test_every_request_may_fail_once(server, mishap, overwrite):
    if overwrite:
        jaxckpt.save(OLD, URL)
    failed = set()

    def script(verb, key, serve):
        first = (verb, key) not in failed
        failed.add((verb, key))
        return mishap(serve) if first else serve()

    server.script = script
    jaxckpt.save(NEW, URL, overwrite=overwrite)
    failed.clear()
    assert_identical(jaxckpt.restore(URL), NEW)
    assert len(server.objects) == 2


def test_a_manifest_whose_answer_was_lost_is_not_sent_over_a_later_one(server):
    attempts = itertools.count()

    def script(verb, key, serve):
        answer = serve()
        if (verb, key) == ("PUT", MANIFEST) and next(attempts) == 0:
            jaxckpt.save(NEW, URL)
            return None
        return answer

    server.script = script
    with pytest.raises(ConnectionError, match="another writer"):
        jaxckpt.save(OLD, URL)
    assert_identical(jaxckpt.restore(URL), NEW)


def test_a_manifest_that_arrives_late_still_finds_its_data(server, impatient):
    delayed = []
    server.script = lambda verb, key, serve: (
        delayed.append(serve) if (verb, key) == ("PUT", MANIFEST) and not delayed else serve()
    )
    with pytest.raises(ConnectionError):
        jaxckpt.save(OLD, URL)
    jaxckpt.save(NEW, URL)
    delayed[0]()
    assert_identical(jaxckpt.restore(URL), OLD)


@pytest.mark.parametrize("end", [PermissionError, KeyboardInterrupt])
def test_a_late_manifest_finds_its_data_however_the_retries_end(server, monkeypatch, end):
    delayed = []

    def script(verb, key, serve):
        if (verb, key) != ("PUT", MANIFEST):
            return serve()
        return error(403, "ExpiredToken") if delayed else delayed.append(serve)

    def interrupt(seconds):
        raise KeyboardInterrupt

    server.script = script
    with monkeypatch.context() as patch, pytest.raises(end):
        if end is KeyboardInterrupt:
            patch.setattr("time.sleep", interrupt)
        jaxckpt.save(OLD, URL)
    delayed[0]()
    assert_identical(jaxckpt.restore(URL), OLD)


def test_a_single_object_is_known_by_its_content(server):
    server.objects["model.safetensors"] = b"something"
    with pytest.raises(jaxckpt.UnsupportedError, match=r"of any known kind.*something"):
        jaxckpt.restore("s3://bucket/model.safetensors")


def test_plain_http_names_the_variable_that_allows_it(server, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(OSError, match="AWS_ALLOW_HTTP=true"):
        jaxckpt.restore(URL)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("ftp://bucket/a", "s3://"),
        ("s3://", "not valid"),
        ("s3:///a", "not valid"),
        ("s3://bucket/a//b", "not valid"),
        ("s3://bucket/../b", "not valid"),
        ("s3://bucket/a\nb", "not valid"),
        (Path("s3://bucket/a"), "as a string"),
    ],
)
def test_a_bad_url_is_refused_and_nothing_is_written(server, tmp_path, monkeypatch, path, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxckpt.UnsupportedError, match=words):
        jaxckpt.save(OLD, path)
    assert not server.requests and not list(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(jaxckpt.UnsupportedError, match="pip install"):
        jaxckpt.save(OLD, "s3://never-opened/a")
