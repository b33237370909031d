"""Uploads in parts, against a server that refuses some of them."""

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import uploads
from tests.stores.scripted import error
from tests.trees import assert_identical

STATE = {"w": np.arange(3 << 20, dtype="f4")}


def is_part(request):
    return "partNumber" in request.query


@pytest.mark.parametrize("name", ["own", "m.npz"])
@pytest.mark.parametrize("part", ["1", pytest.param("2", marks=pytest.mark.system)])
def test_a_part_that_s3_has_waited_too_long_for_is_sent_again(bucket, name, part):
    refusals = [error(400, "RequestTimeout")]
    bucket.script = lambda r: refusals and r.query.get("partNumber") == part and refusals.pop()
    jaxckpt.save(STATE, f"s3://bucket/{name}")
    assert not refusals and not bucket._uploads
    assert_identical(jaxckpt.restore(f"s3://bucket/{name}", to="numpy"), STATE)


@pytest.mark.system
@pytest.mark.parametrize("name", ["m.npz", "m.safetensors", "m.msgpack"])
def test_an_export_too_large_to_keep_is_written_anew(bucket, monkeypatch, name):
    monkeypatch.setattr(uploads, "_KEPT_OF_STREAM", 1000, raising=False)
    refusals = [error(400, "RequestTimeout")]
    bucket.script = lambda request: refusals and is_part(request) and refusals.pop()
    jaxckpt.save(STATE, f"s3://bucket/{name}")
    assert not refusals and not bucket._uploads
    assert_identical(jaxckpt.restore(f"s3://bucket/{name}", to="numpy"), STATE)


@pytest.mark.parametrize("stale", [error(403, "RequestTimeTooSkewed"), error(400, "ExpiredToken")])
def test_a_part_whose_retries_outlive_its_signature_is_signed_anew(bucket, stale):
    tries = []

    def script(request):
        if request.query.get("partNumber") != "1":
            return None
        tries.append(request.query["uploadId"])
        if tries[-1] != tries[0]:
            return None
        return error(503, "SlowDown") if len(tries) == 1 else stale

    bucket.script = script
    jaxckpt.save(STATE, "s3://bucket/a")
    assert len(tries) == 3
    assert_identical(jaxckpt.restore("s3://bucket/a", to="numpy"), STATE)


@pytest.mark.system
@pytest.mark.parametrize("name", ["own", "m.npz"])
@pytest.mark.parametrize(
    ("answer", "kind"),
    [(error(403, "AccessDenied"), PermissionError), (error(400, "RequestTimeout"), TimeoutError)],
)
def test_a_part_that_is_always_refused_fails_the_save_and_leaves_nothing(
    bucket, monkeypatch, name, answer, kind
):
    monkeypatch.setenv("JAXCKPT_RETRY_SECONDS", "0")
    bucket.script = lambda request: is_part(request) and answer
    with pytest.raises(kind):
        jaxckpt.save(STATE, f"s3://bucket/{name}")
    assert not bucket.objects and not bucket._uploads


@pytest.mark.parametrize("name", ["own", "m.npz"])
def test_a_bucket_in_a_region_that_needs_opting_in_is_followed(bucket, name):
    refusal = (
        *error(400, "IllegalLocationConstraintException")[:2],
        {"x-amz-bucket-region": "eu-south-1"},
    )
    bucket.script = lambda r: "/eu-south-1/" not in r.headers.get("Authorization", "") and refusal
    jaxckpt.save({"n": np.arange(3)}, f"s3://bucket/{name}")
    assert jaxckpt.restore(f"s3://bucket/{name}")["n"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors", "m.msgpack"])
def test_the_size_of_the_parts_follows_from_the_files(bucket, monkeypatch, name):
    # A file of 100 parts stands for one of 100,000, on a server that takes 10 in place of 10,000.
    monkeypatch.setattr(uploads, "_STREAM_PART", 1000)
    monkeypatch.setattr(uploads, "_PLANNED_PARTS", 9, raising=False)
    bucket.script = lambda r: int(r.query.get("partNumber", 0)) > 10 and error(400, "Invalid")
    state = {"w": STATE["w"][:25_000]}
    jaxckpt.save(state, f"s3://bucket/{name}")
    assert_identical(jaxckpt.restore(f"s3://bucket/{name}", to="numpy"), state)
