"""A bucket with a hierarchical namespace, where a folder outlasts its objects."""

import re

import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import open_store
from tests.stores.scripted import error

RUN, STATE = "s3://bucket/run", {"w": np.ones(3)}


def deleted_by(request):
    if request.verb == "POST":
        return re.findall("<Key>(.*?)</Key>", bytes(request.body).decode())
    return [request.key] if request.verb == "DELETE" else []


def keep_folders(bucket, *, can_delete):
    """Return the set of the server's folders."""
    folders = set()

    def script(request):
        verb, key, query, *_ = request
        if verb == "PUT":
            folders.update(key[: slash.end()] for slash in re.finditer("/", key))
        for folder in folders & {f"{name}/" for name in deleted_by(request)}:
            if any(name.startswith(folder) for name in list(bucket.objects)):
                return error(409, "DirectoryIsNotEmpty")
            if can_delete:
                folders.remove(folder)
        if verb != "LIST" or "delimiter" not in query:
            return None
        status, body, headers = bucket._list(query)
        inside = re.compile(re.escape(query.get("prefix", "")) + "[^/]+/")
        more = "".join(
            f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            for name in sorted(folders)
            if inside.fullmatch(name)
        )
        end = b"</ListBucketResult>"
        body = re.sub(b"<CommonPrefixes>.*?</CommonPrefixes>", b"", body)
        return status, body.replace(end, more.encode() + end), headers

    bucket.script = script
    return folders


@pytest.mark.parametrize("can_delete", [True, False])
def test_pruned_steps_cost_no_requests(bucket, can_delete):
    folders = keep_folders(bucket, can_delete=can_delete)
    with jaxckpt.Run(RUN, keep_last=2) as run:
        for step in range(10):
            run.save(step, STATE)
    if can_delete:
        assert folders == {"run/", "run/.history/", "run/8/", "run/9/"}
    assert run.steps == [8, 9]
    bucket.requests.clear()
    assert run.steps == [8, 9]
    assert len(bucket.requests) <= 4  # Three are for the steps, and one is for the journal.


def test_a_bucket_without_folders_is_never_asked_to_delete_one(bucket):
    with jaxckpt.Run(RUN, keep_last=1) as run:
        for step in range(3):
            run.save(step, STATE)
    deleted = [key for request in bucket.requests for key in deleted_by(request)]
    assert deleted and not any(re.fullmatch(r"run/\d+", key) for key in deleted)


def test_an_object_with_a_folders_name_stays(bucket):
    keep_folders(bucket, can_delete=True)
    top = open_store("s3://bucket")
    for name in ("a", "a/b"):
        top.publish(name, b"kept", replace=True, scratch="")
    folder = top.child("a")
    folder.delete(["b"])
    folder.remove_if_empty()
    assert top.get("a") == b"kept"
