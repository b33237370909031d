"""Whichever request fails, in whichever format, the error is that of the network or the rights."""

import itertools

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main
from tests.formats import writers
from tests.stores.scripted import error
from tests.trees import assert_identical

TREE = {name: np.random.default_rng(0).random(12_000, "f4") for name in "ab"}
DENIED, AWAY = error(403, "AccessDenied"), error(503, "SlowDown")


def assert_any_request_may_fail(bucket, url, answer, kind):
    """Fail each request of a restore in turn. Since the others succeed, a parser could go on."""
    bucket.script = lambda _: None
    bucket.requests.clear()
    whole = jaxckpt.restore(url, to="numpy")
    failures = 0
    for failing in range(len(bucket.requests)):
        counted = itertools.count()
        bucket.script = lambda _, failing=failing, counted=counted: (
            next(counted) == failing and answer
        )
        try:
            assert_identical(jaxckpt.restore(url, to="numpy"), whole)
        except kind:
            failures += 1
    assert failures


def test_an_npz_whose_link_expires_is_not_called_damaged(web, capsys):
    jaxckpt.save(TREE, web.folder / "m.npz")
    web.script = lambda *_: DENIED if len(web.requests) > 1 else None
    with pytest.raises(PermissionError, match="403"):
        jaxckpt.restore(f"{web.url}/m.npz")
    web.requests.clear()
    assert main(["verify", f"{web.url}/m.npz"]) == 2
    assert "damaged" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("answer", [error(400, "ExpiredToken"), error(400, "Odd"), error(307)])
def test_a_refusal_that_only_tensorstore_gets_is_no_damage(bucket, tmp_path, answer):
    bucket.hold(writers.zarr(TREE, tmp_path / "a"), "a")
    bucket.script = lambda request: request.key.endswith("/0") and answer
    with pytest.raises(PermissionError if b"Token" in answer[1] else OSError, match="store fails"):
        jaxckpt.restore("s3://bucket/a")


def test_a_chunk_is_missing_only_if_the_listing_agrees(bucket, tmp_path):
    bucket.hold(writers.zarr(TREE, tmp_path / "a"), "a")
    bucket.script = lambda request: request.key == "a/b/0" and error(404)
    with pytest.raises(ConnectionError, match="does not deliver"):
        jaxckpt.restore("s3://bucket/a")
    bucket.hold(writers.t5x(TREE, tmp_path / "t"), "t")
    del bucket.objects["t/b/0"]
    with pytest.raises(jaxckpt.CorruptError, match="missing"):
        jaxckpt.restore("s3://bucket/t")


@pytest.mark.system
@pytest.mark.parametrize("write", [*writers.FILES, *writers.FOLDERS])
def test_any_request_for_any_format_may_fail(bucket, tmp_path, monkeypatch, write):
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "0")
    bucket.hold(write(TREE, tmp_path / "a"), "a")
    assert_any_request_may_fail(bucket, "s3://bucket/a", DENIED, PermissionError)
    if write in writers.FILES:
        assert_any_request_may_fail(bucket, f"{bucket.url}/bucket/a", AWAY, ConnectionError)
