"""Reading from `http://` URLs."""

import os
import pickle
import shutil
import socket
import threading
import traceback
from itertools import count

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main
from tests.formats import writers
from tests.stores.servers import HOST
from tests.trees import assert_identical

TREE = {"b": np.ones(3, "f4"), "w": np.arange(1 << 20, dtype="f4").reshape(1024, 1024)}
SECRET = "signature=s3cr3t%2B&expires=1"


def entry(write, folder):
    write(TREE, folder / "my model")
    return "my%20model" + "/model.safetensors.index.json" * (write is writers.hub_folder)


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("write", [*writers.FILES, writers.own, writers.hub_folder])
def test_a_file_an_index_or_our_own_format_is_read_under_a_signed_url(web, write, takes_ranges):
    web.takes_ranges = takes_ranges
    web.script = lambda path, query: None if query == SECRET else (403, b"", {})
    url = f"{web.url}/{entry(write, web.folder)}?{SECRET}"
    assert_identical(jaxckpt.restore(url, TREE), TREE)
    assert takes_ranges or web.sent < 1.01 * TREE["w"].nbytes
    assert jaxckpt.verify(url).nbytes == 12 + TREE["w"].nbytes


@pytest.mark.parametrize("write", [*writers.FILES[:3], writers.hdf5, writers.own])
def test_only_the_ranges_that_are_needed_are_fetched(web, write):
    assert jaxckpt.restore(f"{web.url}/{entry(write, web.folder)}", at="b").sum() == 3
    assert web.sent < 300_000


@pytest.mark.parametrize("status", [200, 403, 404])
def test_nothing_is_asked_for_under_a_file_and_a_folder_may_answer_anything(web, status):
    writers.npz(TREE, web.folder / "a=1")
    jaxckpt.save(TREE, web.folder / "own")
    page = status, b"<html></html>", {"Content-Type": "text/html"}
    web.script = lambda path, _: None if path == "/a=1" or path.startswith("/own/") else page
    assert not jaxckpt.diff(f"{web.url}/a=1", f"{web.url}/own/")
    assert not [path for _, path, _ in web.requests if path.startswith(("/a=1/", "/a%3D"))]


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        ((401, b"", {}), PermissionError, "HTTP 401"),
        ((403, b"", {}), PermissionError, "HTTP 403"),
        ((404, b"", {}), jaxckpt.NotFoundError, "HTTP 404"),
        ((503, b"", {}), ConnectionError, "HTTP 503"),
        (
            (200, b"<!DOCTYPE html>", {"Content-Type": "text/html"}),
            jaxckpt.CorruptError,
            "web page",
        ),
        ((200, b"version https://git-lfs.github.com/spec/v1\n", {}), jaxckpt.CorruptError, "LFS"),
        ((200, pickle.dumps({"w": np.ones(2)}), {}), jaxckpt.MismatchError, "does not fit"),
        ((200, b"cut", {"Content-Length": 99}), ConnectionError, "request failed"),
    ],
)
def test_each_failure_is_named_and_shows_no_secret(web, capsys, monkeypatch, answer, error, words):
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "0")
    web.script = lambda *_: answer
    url = f"{web.url.replace('//', '//user:s3cr3t@')}/m.pt?{SECRET}"
    with pytest.raises(error, match=words) as caught:
        jaxckpt.restore(url, {"other": np.ones(2)})
    assert f"{web.url}/m.pt" in str(caught.value)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))
    for command in (["ls"], ["verify"], ["history"], ["convert", str(web.folder / "out")]):
        main([command[0], url, *command[1:]])
    assert "s3cr3t" not in "".join(capsys.readouterr())


def test_a_server_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "0")
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        with pytest.raises(ConnectionError, match="Check the URL") as caught:
            jaxckpt.restore(f"http://{HOST}:{unused.getsockname()[1]}/m?{SECRET}")
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_failure_that_passes_is_tried_again(web):
    writers.npz(TREE, web.folder / "m")
    web.script = lambda *_: (500, b"", {}) if len(web.requests) % 3 == 0 else None
    assert_identical(jaxckpt.restore(f"{web.url}/m", to="numpy"), TREE)


@pytest.mark.parametrize("times", [1, 10**6])
def test_a_file_that_changes_is_read_again_or_named_and_never_mixed(web, times):
    def change(*_):
        if 1 < len(web.requests) <= 1 + times:
            value = np.full(20_000, len(web.requests), "f4")
            writers.safetensors_file({"a": value, "b": value}, web.folder / "m")

    writers.safetensors_file(dict.fromkeys("ab", np.zeros(20_000, "f4")), web.folder / "m")
    web.script = change
    if times == 1:
        assert {a.min() for a in jaxckpt.restore(f"{web.url}/m", to="numpy").values()} == {2}
    else:
        with pytest.raises(jaxckpt.ReplacedError, match="changed"):
            jaxckpt.restore(f"{web.url}/m")


@pytest.mark.parametrize("before_request", [2, 3])
@pytest.mark.parametrize("tells_time", [False, True])
def test_a_file_with_no_version_is_downloaded_once(web, monkeypatch, before_request, tells_time):
    def write(value):
        arrays = dict.fromkeys("ab", np.full(600_000, value, "f4"))
        writers.safetensors_file(arrays, web.folder / "m")

    def answer(path, span):
        with one_at_a_time:
            if next(requests) == before_request:
                write(2)
            status, data, headers = plain(path, span)
        return status, data, headers | ({"Last-Modified": now} if tells_time else {})

    # A time of the present second does not tell two versions apart.
    now, one_at_a_time, requests = "Fri, 01 Jan 2100 00:00:00 GMT", threading.Lock(), count(1)
    monkeypatch.setattr(web.RequestHandlerClass, "date_time_string", lambda _: now)
    write(1)
    plain, web.answer, web.tells_version = web.answer, answer, False
    values = np.unique(list(jaxckpt.restore(f"{web.url}/m", to="numpy").values()))
    assert values.tolist() == ([2] if before_request == 2 else [1])
    assert before_request == 2 or web.sent < 1.01 * 4_800_000


def test_a_server_with_no_versions_still_gives_headers_and_our_own_leaves_by_range(web):
    web.tells_version = False
    jaxckpt.inspect(f"{web.url}/{entry(writers.safetensors_file, web.folder)}")
    jaxckpt.save(TREE, web.folder / "own")
    assert jaxckpt.restore(f"{web.url}/own", at="b").sum() == 3
    assert web.sent < 300_000


@pytest.mark.parametrize("tells_version", [True, False])
def test_our_checkpoint_is_read_again_if_it_is_overwritten_meanwhile(web, tells_version):
    def overwrite(path, _):
        if path.endswith(".data") and later:
            jaxckpt.save(later.pop(), web.folder / "c")

    jaxckpt.save({"w": np.full(4, 1)}, web.folder / "c")
    later, web.script, web.tells_version = [{"w": np.full(4, 2)}], overwrite, tells_version
    assert jaxckpt.restore(f"{web.url}/c")["w"].tolist() == [2] * 4


def test_a_local_file_that_is_written_in_place_is_never_mixed(tmp_path):
    path = writers.safetensors_file(TREE, tmp_path / "m")
    later = writers.safetensors_file(changed := {k: -v for k, v in TREE.items()}, tmp_path / "n")

    def write_once(name):
        if later.exists():
            shutil.copyfile(later, path)
            os.utime(path, (1, 1))
            later.unlink()
            attempts.append(name)
        return name

    attempts = []
    assert_identical(jaxckpt.restore(path, to="numpy", rename=write_once), changed)
    assert len(attempts) == 1


def test_a_url_is_no_place_to_write_and_no_run(web):
    with pytest.raises(jaxckpt.UnsupportedError, match="can only be read"):
        jaxckpt.save(TREE, f"{web.url}/m")
    with pytest.raises(jaxckpt.UnsupportedError, match="lists no folders"):
        jaxckpt.Run(f"{web.url}/run")
    assert web.requests == []


def test_an_index_cannot_name_another_host(web):
    (web.folder / "m.index.json").write_text('{"weight_map": {"w": "//127.0.0.1:1/m"}}')
    with pytest.raises(jaxckpt.CorruptError, match="outside its folder"):
        jaxckpt.restore(f"{web.url}/m.index.json")
