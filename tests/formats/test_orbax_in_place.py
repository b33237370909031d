"""An Orbax export to a bucket, which is written under its final name."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxckpt
from jaxckpt.containers.folders import files_under
from jaxckpt.formats.orbax import streamed
from jaxckpt.stores import open_store
from jaxckpt.stores.listing import Folder
from jaxckpt.stores.remote import RemoteStore
from tests.stores.conftest import served
from tests.trees import assert_identical

pytestmark = pytest.mark.server

OLD, NEW = {"old": np.arange(5000.0)}, {"new": -np.arange(5000.0)}
RECORD = "_CHECKPOINT_METADATA"


def put(store, name, data):
    with store.replace(name) as file:
        file.write(data)


@pytest.fixture
def failed(monkeypatch):
    """The folder of an export that lost its connection, and so could not clean up."""
    store, write = open_store(served("s3")), streamed.write_leaves

    def unreachable(*_):
        raise ConnectionError("The network is down")

    def fail(*arguments, **options):
        write(*arguments, **options)
        unreachable()

    with monkeypatch.context() as patch:
        patch.setattr(streamed, "write_leaves", fail)
        patch.setattr(RemoteStore, "delete", unreachable)
        with pytest.raises(ConnectionError):
            jaxckpt.save(OLD, store, format="orbax")
    return store


@pytest.mark.parametrize("names_its_save", [True, False])
def test_the_next_export_clears_what_a_failed_one_has_left(failed, names_its_save):
    if not names_its_save:
        record = json.loads(failed.get(RECORD))
        record.pop("jaxckpt_save", None)
        put(failed, RECORD, json.dumps(record).encode())
    data = {name for name in files_under(Folder(failed)) if name.startswith("d/")}
    jaxckpt.save(NEW, failed, format="orbax", overwrite=False)
    assert_identical(jaxckpt.restore(failed), NEW)
    assert data and data.isdisjoint(files_under(Folder(failed)))
    with pytest.raises(jaxckpt.ExistsError, match="cannot be replaced safely"):
        jaxckpt.save(OLD, failed, format="orbax", overwrite=True)


@pytest.mark.parametrize("is_orbaxs", [True, False])
def test_orbaxs_own_unfinished_save_and_the_users_files_stay(failed, tmp_path, is_orbaxs):
    if is_orbaxs:
        ocp.PyTreeCheckpointer().save(tmp_path / "ckpt", OLD)
        record = json.loads((tmp_path / "ckpt" / RECORD).read_text())
        put(failed, RECORD, json.dumps(record | {"commit_timestamp_nsecs": None}).encode())
    else:
        put(failed, "notes.txt", b"my notes")
    before = files_under(Folder(failed))
    with pytest.raises(jaxckpt.ExistsError):
        jaxckpt.save(NEW, failed, format="orbax")
    assert files_under(Folder(failed)) == before


@pytest.mark.parametrize("is_known_to_run", [True, False])
def test_of_two_exports_at_once_one_is_stored_whole(monkeypatch, is_known_to_run):
    url, write, refused = served("s3"), streamed.write_leaves, []

    def overtake(*arguments, **options):
        monkeypatch.setattr(streamed, "write_leaves", write)
        monkeypatch.setattr("jaxckpt.stores.names.is_of_this_machine", lambda _: is_known_to_run)
        save(NEW)
        write(*arguments, **options)

    def save(tree):
        try:
            jaxckpt.save(tree, url, format="orbax")
        except jaxckpt.ExistsError:
            refused.append(tree)

    monkeypatch.setattr(streamed, "write_leaves", overtake)
    save(OLD)
    assert_identical(refused, [NEW if is_known_to_run else OLD])
    assert_identical(jaxckpt.restore(url), OLD if is_known_to_run else NEW)
