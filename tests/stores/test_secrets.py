"""A password or a signature in a location is in no message, no log and no name."""

import logging
import traceback
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt.cli import main
from jaxckpt.text import without_secrets

STATE = {"w": np.ones(2)}
SIGNED = "http://me:s3cr3t@127.0.0.1:1/c?sig=s3cr3t"
REFUSED = [
    Path(SIGNED),
    Path("out") / SIGNED,
    Path("S3://KEY:s3cr3t@bucket/c"),
    f"git+{SIGNED}",
    f'"{SIGNED}"',
    "http://me:s3cr3t/s3cr3t@127.0.0.1:1/c",
    "http://me:s3cr3t#s3cr3t@127.0.0.1:1/c",
    "s3://KEY:s3cr3t@bucket/c",
    "s3://KEY:s3cr3t/s3cr3t+@bucket/c",
    "s3://s3cr3t@bucket/c",
    " s3://bucket/c?X-Amz-Credential=a/b&X-Amz-Signature=s3cr3t",
    "s3://bucket?X-Amz-Signature=s3cr3t",
]


def assert_quiet(call):
    with pytest.raises(Exception) as caught:
        call()
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("location", REFUSED, ids=range(len(REFUSED)))
def test_a_url_that_is_slightly_off_shows_and_stores_no_secret(
    bucket, tmp_path, monkeypatch, location
):
    monkeypatch.chdir(tmp_path)
    assert_quiet(lambda: jaxckpt.restore(location))
    assert_quiet(lambda: jaxckpt.save(STATE, location))
    assert_quiet(lambda: jaxckpt.Run(location))
    assert not bucket.requests and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("az://box/c?sv=1&sig=s3cr3t", "az://box/c"),
        ("gs://me:s3cr3t@bucket/c", "gs://bucket/c"),
        ("hf://me:s3cr3t@org/name@main?token=s3cr3t", "hf://org/name@main"),
        ("https://[::1]:8/a@b?c=s3cr3t@d", "https://[::1]:8/a@b"),
        ("https://me:s3cr3t@s3cr3t@host/my model#s3cr3t", "https://host/my model"),
        *((same, same) for same in ["s3://bucket/why?/a=1#2@3", "hf://org/name@v1/a", "/a:/b?c=d"]),
        ("az://box@account.dfs.core.windows.net/a", "az://box@account.dfs.core.windows.net/a"),
    ],
)
def test_a_location_loses_its_secrets_and_nothing_else(location, shown):
    assert without_secrets(location) == shown


def test_a_key_may_have_a_question_mark(bucket):
    jaxckpt.save([1], "s3://bucket/why?/lr=1")
    assert jaxckpt.restore("s3://bucket/why?/lr=1") == [1]


def test_a_url_after_a_space_is_read_and_logged_without_its_secrets(web, caplog):
    jaxckpt.save([1], web.folder / "c")
    with caplog.at_level(logging.DEBUG, "jaxckpt"):
        assert jaxckpt.restore(f" {web.url.replace('//', '//me:s3cr3t@')}/c?sig=s3cr3t") == [1]
    assert f"{web.url}/c" in caplog.text and "s3cr3t" not in caplog.text


def test_a_password_in_the_endpoint_is_not_shown(bucket, monkeypatch):
    endpoint = bucket.url.replace("//", "//me:s3cr3t@")
    bucket.use(monkeypatch, AWS_ENDPOINT_URL=endpoint, JAXCKPT_RETRY_SECONDS="0")
    bucket.script = lambda _: (403, b"", {})
    assert_quiet(lambda: jaxckpt.restore("s3://bucket/c"))


def test_a_url_in_the_place_of_another_argument_is_not_shown(tmp_path):
    jaxckpt.save(STATE, path := tmp_path / "a")
    assert_quiet(lambda: jaxckpt.save(SIGNED, STATE))
    assert_quiet(lambda: jaxckpt.save(STATE, path, format=SIGNED))
    for name in ("at", "select", "to", "dtype"):
        assert_quiet(lambda name=name: jaxckpt.restore(path, **{name: SIGNED}))


@pytest.mark.parametrize("url", [SIGNED, "s3://KEY:s3cr3t/+@bucket/my c?sig=s3cr3t"])
@pytest.mark.parametrize(
    "line",
    ["URL", "diff a a URL", "ls a --step URL", "ls a --json=URL", "convert a b --format=URL"],
)
def test_a_stray_argument_of_a_command_is_not_shown(tmp_path, monkeypatch, capsys, line, url):
    monkeypatch.chdir(tmp_path)
    jaxckpt.save(STATE, "a")
    assert main([word.replace("URL", url) for word in line.split()]) == 2
    printed = "".join(capsys.readouterr())
    assert printed and "s3cr3t" not in printed
