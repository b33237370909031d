"""In every format and on every store, a lazy tree gives its old values or a `ReplacedError`."""

# ruff: noqa: F811 (an imported fixture is also the name of an argument)

import functools
import gc
import os
import shutil
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
import zarr

import jaxckpt
from jaxckpt.formats.orbax import folders
from jaxckpt.sources import decoded
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.stores import buffers, local, open_store
from tests.formats import lazy_samples as samples
from tests.formats import writers
from tests.formats.lazy_samples import NEW, OLD, copy, files_of, name_of
from tests.hints.hint import Hint
from tests.stores.conftest import bucket, served  # noqa: F401
from tests.stores.test_hub import URL, hub  # noqa: F401
from tests.trees import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::jaxckpt.CheckpointWarning")
SAMPLES = [*samples.WRITERS, *samples.KEPT]
BIG = np.random.default_rng(1).random((2048, 1024), "f4")
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="It needs Linux's /proc")


def each(some):
    return pytest.mark.parametrize("sample", some, ids=name_of)


@pytest.fixture(scope="module")
def versions_of(tmp_path_factory):
    """Gives the two versions of a sample, which are written once. Tests change only copies."""
    return functools.cache(lambda sample: samples.versions(sample, tmp_path_factory.mktemp("two")))


def arrays_of(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]


def assert_same(found, expected):
    found = np.asarray(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


class HalfRead:
    """A lazy tree of which one leaf and a row of another have been read, with its true values."""

    def __init__(self, location, original):
        self._expected = arrays_of(jaxckpt.restore(original, to="numpy"))
        self._leaves = arrays_of(jaxckpt.lazy(location))
        assert self._leaves and len(self._leaves) == len(self._expected)
        if len(self._leaves) > 1:
            assert_same(self._leaves[0], self._expected[0])
            if self._leaves[1].size > 1:
                assert_same(self._leaves[1][:1], self._expected[1][:1])

    def count_replaced(self):
        """Read each leaf, whole and in part. Return how many reads gave no values, but an error."""
        count = 0
        for leaf, expected in zip(self._leaves, self._expected, strict=True):
            for index in [..., slice(-1, None)] if leaf.ndim else [...]:
                try:
                    assert_same(leaf[index], np.asarray(expected)[index])
                except jaxckpt.ReplacedError as error:
                    assert "since jaxckpt.lazy opened it" in str(error)
                    count += 1
        return count


# --- On a disk ---


def delete(path, _new=None):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def move_away(path, _new=None):
    path.rename(path.with_name("moved"))


def rename_over(path, new):
    draft = copy(new, path.with_name("draft"))
    if path.is_dir():
        move_away(path)
    draft.replace(path)


def delete_and_write(path, new):
    delete(path)
    copy(new, path)


def rewrite_in_place(path, new):
    copy(new, path)


def cut_all(path, _new):
    """Every file is as `cp` has it just after opening it."""
    for file in files_of(path):
        file.write_bytes(b"")


def delete_the_largest_file(path, _new):
    max(files_of(path), key=lambda file: file.stat().st_size).unlink()


def put_a_file_there(path, _new):
    delete(path)
    path.write_text("something else")


CHANGES = [
    *(rename_over, delete_and_write, rewrite_in_place, cut_all, delete, delete_the_largest_file),
    *(move_away, put_a_file_there),
]


def copied(old, folder):
    folder.mkdir()
    return copy(old, folder / old.name)


@pytest.mark.sampled(10)
@each(SAMPLES)
def test_no_change_on_a_disk_gives_other_values(sample, versions_of, tmp_path):
    old, new = versions_of(sample)
    for change in CHANGES:
        path = copied(old, tmp_path / change.__name__)
        tree = HalfRead(path, old)
        change(path, new)
        replaced = tree.count_replaced()
        if old.is_file() and change not in (rewrite_in_place, cut_all):
            assert not replaced, "An open file outlives its name"


@pytest.mark.sampled(4)
@each(SAMPLES)
def test_a_swapped_link_or_another_working_folder_gives_no_other_values(
    sample, versions_of, tmp_path, monkeypatch
):
    old, new = versions_of(sample)
    for folder, target in (("first", old), ("second", new)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "latest").symlink_to(target)
    monkeypatch.chdir(tmp_path / "first")
    tree = HalfRead("latest", old)
    monkeypatch.chdir(tmp_path / "second")
    assert not tree.count_replaced()
    (tmp_path / "second/latest").replace(tmp_path / "first/latest")
    tree.count_replaced()


@pytest.mark.sampled(2)
@each(SAMPLES)
def test_a_backup_or_a_new_file_beside_it_is_no_change(sample, versions_of, tmp_path):
    old, _ = versions_of(sample)
    path = copied(old, tmp_path / "a")
    tree = HalfRead(path, old)
    for number, file in enumerate(files_of(path)):
        os.link(file, tmp_path / f"backup-{number}")
        file.chmod(0o400)
    (path if path.is_dir() else path.parent).joinpath("notes.txt").write_text("good")
    assert not tree.count_replaced()


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"zarr_format": 3},
        {"zarr_format": 3, "chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"zarr_format": 3, "chunk_key_encoding": {"name": "default", "separator": "."}},
        {"zarr_format": 3, "shards": (4, 4)},
    ],
)
@pytest.mark.parametrize("before", [0, 1], ids=["absent", "stored"])
def test_one_chunk_that_zarr_writes_is_noticed_by_the_reads_that_touch_it(tmp_path, layout, before):
    array = zarr.create_array(tmp_path / "a", shape=(8, 8), chunks=(2, 4), dtype="f4", **layout)
    array[...] = before
    lazy = jaxckpt.lazy(tmp_path / "a")
    array[7, 7] = 5
    assert_same(lazy[:4], np.full((4, 8), before, "f4"))
    with pytest.raises(jaxckpt.ReplacedError):
        np.asarray(lazy[6:, 5:])


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_scalar_that_is_written_again_is_noticed(tmp_path, version):
    array = zarr.create_array(tmp_path / "a", shape=(), dtype="f4", zarr_format=version)
    array[...] = 1
    lazy = jaxckpt.lazy(tmp_path / "a")
    assert float(lazy) == 1
    array[...] = 2
    with pytest.raises(jaxckpt.ReplacedError):
        float(lazy)


@pytest.mark.parametrize("change", ["pruned", "trimmed", "saved again"])
def test_a_runs_step_that_goes_is_not_taken_for_the_next(tmp_path, change):
    with jaxckpt.Run(tmp_path / "run", keep_last=1) as run:
        run.save(1, OLD)
        run.wait()
        tree = HalfRead(tmp_path / "run", run.path(1))
        if change == "pruned":
            run.save(2, NEW)
        elif change == "trimmed":
            run.trim(1, select="w")
        else:
            jaxckpt.save(NEW, run.path(1))
    assert tree.count_replaced()


def test_damage_that_was_there_at_the_opening_is_still_called_damage(tmp_path):
    for write in (writers.own, samples.orbax_folders):
        path = write(OLD, tmp_path / write.__name__)
        delete_the_largest_file(path, None)
        tree = jaxckpt.lazy(path)
        with pytest.raises(jaxckpt.CorruptError, match="is missing"):
            jaxckpt.to_host(tree)


# --- A restore that races a replacement ---


def once_before(monkeypatch, owner, method, action, when=lambda *_: True):
    """Run an action just before the first fitting call of a method."""
    original = getattr(owner, method)
    pending = [action]

    def replacement(*arguments, **options):
        if pending and when(*arguments):
            pending.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, replacement)
    return pending


@pytest.mark.sampled(4)
@each([one for one in samples.WRITERS if one not in (writers.own, samples.run_folder)])
def test_a_restore_starts_again_if_the_files_are_rewritten(
    sample, versions_of, tmp_path, monkeypatch
):
    old, new = versions_of(sample)
    path = copied(old, tmp_path / "a")
    change = rewrite_in_place if path.is_file() or sample is writers.hub_folder else rename_over
    pending = once_before(monkeypatch, TreeSource, "read", lambda: change(path, new))
    found = jaxckpt.restore(path, to="numpy")
    assert not pending
    # The parts of a split model are held open, so they may still give the old values.
    expected = old if sample is samples.own_parts else new
    assert_identical(found, jaxckpt.restore(expected, to="numpy"))


@pytest.mark.parametrize("call", [jaxckpt.lazy, jaxckpt.restore])
@pytest.mark.parametrize("inner", ["", "model.safetensors.index.json"])
def test_parts_that_are_opened_through_a_link_as_it_is_swapped_are_of_one_model(
    versions_of, tmp_path, monkeypatch, call, inner
):
    for name, target in zip(("latest", "next"), versions_of(writers.hub_folder), strict=True):
        (tmp_path / name).symlink_to(target)
    pending = once_before(
        monkeypatch,
        local.LocalStore,
        "open",
        lambda: (tmp_path / "next").replace(tmp_path / "latest"),
        when=lambda _store, name: name.startswith("model-00002"),
    )
    assert not jaxckpt.diff(call(tmp_path / "latest" / inner), NEW) and not pending


# --- In a bucket ---


def upload(path, url):
    """Make a prefix hold a local file or folder, and nothing else."""
    for file in files_of(path):
        folder, name = open_store(url + str(file).removeprefix(str(path))).split()
        with folder.replace(name) as stream:
            stream.write(file.read_bytes())


def remove(files, path, url):
    for file in files:
        folder, name = open_store(url + str(file).removeprefix(str(path))).split()
        folder.delete([name])


def assert_no_change_in_a_bucket_gives_other_values(old, new, prefix):
    largest = max(files_of(old), key=lambda file: file.stat().st_size)
    changes = {
        "overwritten": ([], new),
        "replaced": (files_of(old), new),
        "deleted": (files_of(old), None),
        "in-part": ([largest], None),
    }
    for name, (removed, successor) in changes.items():
        url = f"{prefix}/{name}/{old.name}"
        upload(old, url)
        tree = HalfRead(url, old)
        remove(removed, old, url)
        if successor is not None:
            upload(successor, url)
        tree.count_replaced()


@pytest.mark.sampled(4)
@each(SAMPLES)
@pytest.mark.usefixtures("bucket")
def test_no_change_in_a_bucket_gives_other_values(sample, versions_of):
    assert_no_change_in_a_bucket_gives_other_values(*versions_of(sample), "s3://bucket/a")


@pytest.mark.server
@pytest.mark.parametrize(
    ("scheme", "sample"),
    [("s3", one) for one in (writers.own, writers.hdf5, writers.orbax, samples.zarr3_shards)]
    + [("az", one) for one in (writers.own, writers.npz, writers.hub_folder)],
    ids=name_of,
)
def test_no_change_on_a_real_server_gives_other_values(scheme, sample, versions_of):
    assert_no_change_in_a_bucket_gives_other_values(*versions_of(sample), served(scheme))


@each([writers.orbax, samples.orbax_folders])
def test_a_restore_from_a_bucket_checks_all_its_arrays_with_one_request(
    sample,
    bucket,
    tmp_path,
    monkeypatch,
):
    arrays = {f"w{number:02}": OLD["w"][number] for number in range(20)}
    bucket.hold(sample(arrays, tmp_path / "a"), "a")
    before_reading = []
    once_before(monkeypatch, TreeSource, "read", lambda: before_reading.extend(bucket.requests))
    assert_identical(jaxckpt.restore("s3://bucket/a", to="numpy"), arrays)
    later = bucket.requests[len(before_reading) :]
    assert len([one for one in later if one.verb != "GET"]) == 1


# --- Over HTTP, and from the hub ---


BY_URL = {
    **dict.fromkeys([*samples.FILES, writers.own, "torch/tensors.pt"], ""),
    writers.hub_folder: "/model.safetensors.index.json",
}


@pytest.mark.sampled(6)
@each(BY_URL)
@pytest.mark.parametrize("server", ["etags", "no etags", "no ranges"])
def test_no_change_on_a_web_server_gives_other_values(sample, versions_of, web, server):
    web.tells_version = server == "etags"
    web.takes_ranges = server != "no ranges"
    old, new = versions_of(sample)
    for change in (delete_and_write, delete):
        path = copied(old, web.folder / change.__name__)
        tree = HalfRead(f"{web.url}/{change.__name__}/{path.name}{BY_URL[sample]}", old)
        change(path, new)
        tree.count_replaced()


def test_without_etags_a_new_file_that_begins_as_the_old_one_is_not_taken_for_it(versions_of, web):
    web.tells_version = False
    old, new = versions_of(writers.safetensors_file)
    assert old.read_bytes()[:65536] == new.read_bytes()[:65536]
    copy(old, web.folder / "a")
    tree = jaxckpt.lazy(f"{web.url}/a")
    copy(new, web.folder / "a")
    assert_same(tree["w"], OLD["w"])


def test_a_restore_over_http_that_starts_again_keeps_no_small_part_of_the_old_model(
    web, tmp_path, monkeypatch
):
    old = writers.hub_folder({"b": OLD["b"][0], "w": OLD["w"]}, web.folder / "model")
    expected = {"b": NEW["b"][0], "w": NEW["w"]}
    new = writers.hub_folder(expected, tmp_path / "new")
    once_before(monkeypatch, TreeSource, "read", lambda: rewrite_in_place(old, new))
    found = jaxckpt.restore(f"{web.url}/model/model.safetensors.index.json", to="numpy")
    assert_identical(found, expected)


@on_linux
@pytest.mark.sampled(3)
@each([writers.own, writers.hub_folder, writers.hdf5, writers.orbax, samples.zarr3_shards])
def test_a_new_commit_or_a_cleared_cache_of_the_hub_gives_no_other_values(
    sample,
    versions_of,
    hub,
    tmp_path,
):
    old, new = versions_of(sample)
    hub.files.mkdir()
    copy(old, hub.files / "model")
    tree = HalfRead(f"{URL}/model", old)
    hub.commit = "b" * 40
    (hub.folder / hub.commit).mkdir()
    copy(new, hub.folder / hub.commit / "model")
    assert not tree.count_replaced()
    shutil.rmtree(tmp_path / "cache")
    tree.count_replaced()
    del tree
    assert not open_files_under(tmp_path)


def test_a_few_rows_from_the_hub_need_no_download_and_a_whole_array_is_cached(hub):
    writers.hub_folder({"w": BIG}, hub.files)
    tree = jaxckpt.lazy(URL)
    assert_same(tree["w"][1000:1003], BIG[1000:1003])
    assert hub.sent < 100_000
    assert_same(tree["w"], BIG)
    sent = hub.sent
    assert_same(jaxckpt.lazy(URL)["w"], BIG)
    assert hub.sent - sent < 100_000


# --- A save over its own source ---


def doubled(tree):
    return jax.tree.map(lambda x: jaxckpt.defer(lambda x: 2 * x, x, elementwise=True), tree)


DOUBLED = {name: 2 * values for name, values in OLD.items()}
ONE_FILE = 10**9
A_FILE_EACH = OLD["w"].nbytes
OVER_ITSELF = {
    "own": ("ckpt", ONE_FILE, ONE_FILE),
    "npz": ("a.npz", ONE_FILE, ONE_FILE),
    "flax": ("a.msgpack", ONE_FILE, ONE_FILE),
    "safetensors": ("a.safetensors", ONE_FILE, ONE_FILE),
    "parts": ("a.safetensors", A_FILE_EACH, A_FILE_EACH),
    "parts to one": ("a.safetensors", A_FILE_EACH, ONE_FILE),
    "one to parts": ("a.safetensors", ONE_FILE, A_FILE_EACH),
}
"""The name to save under, and the most bytes in a file of the first save and of the second."""


def count_of_files(store):
    entries = store.list().items()
    return sum(count_of_files(store.child(name)) if one.is_folder else 1 for name, one in entries)


@pytest.fixture(params=["local", "mock", pytest.param("s3", marks=pytest.mark.server)])
def place(request, tmp_path):
    if request.param == "mock":
        request.getfixturevalue("bucket")
        return "s3://bucket/a"
    return str(tmp_path) if request.param == "local" else served("s3")


@pytest.mark.parametrize("case", OVER_ITSELF)
def test_a_tree_is_saved_over_its_own_source(place, case, monkeypatch):
    name, first, second = OVER_ITSELF[case]
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", str(first))
    jaxckpt.save(OLD, f"{place}/over/{name}")
    monkeypatch.setenv("JAXCKPT_SAFETENSORS_FILE_BYTES", str(second))
    jaxckpt.save(DOUBLED, f"{place}/fresh/{name}")
    jaxckpt.save(doubled(jaxckpt.lazy(f"{place}/over/{name}")), f"{place}/over/{name}")
    assert_identical(jaxckpt.restore(f"{place}/over/{name}", to="numpy"), DOUBLED)
    over, fresh = (count_of_files(open_store(f"{place}/{one}")) for one in ("over", "fresh"))
    assert over == fresh


def test_a_downloaded_split_model_is_saved_over_itself(tmp_path):
    path = writers.hub_folder(OLD, tmp_path / "model")
    jaxckpt.save(doubled(jaxckpt.lazy(path)), path, format="safetensors", overwrite=True)
    assert_identical(jaxckpt.restore(path, to="numpy"), DOUBLED)
    assert os.listdir(path) == ["model.safetensors"]


@on_linux
@each([writers.orbax, samples.orbax_folders])
def test_an_orbax_folder_on_a_disk_is_saved_over_itself(sample, versions_of, tmp_path):
    path = copied(versions_of(sample)[0], tmp_path / "a")
    old_data = {file for file in files_of(path) if file.stat().st_size > 10_000}
    jaxckpt.save(doubled(jaxckpt.lazy(path)), path, format="orbax", overwrite=True)
    assert_identical(jaxckpt.restore(path, to="numpy"), DOUBLED)
    assert os.listdir(path.parent) == [path.name]
    assert old_data and old_data.isdisjoint(files_of(path))


@pytest.mark.parametrize("has_commit_file", [True, False])
def test_an_orbax_folder_in_a_bucket_is_not_saved_over_itself(bucket, has_commit_file):
    url = "s3://bucket/a"
    jaxckpt.save(OLD, url, format="orbax")
    if not has_commit_file:  # Any other export would clear such a folder, and then write.
        open_store(url).delete([folders.COMMITTED])
    before = dict(bucket.objects)
    tree = doubled(jaxckpt.lazy(url))
    with Hint("in a bucket is written in place. Choose another path"):
        jaxckpt.save(tree, url, format="orbax", overwrite=True)
    assert bucket.objects == before
    jaxckpt.save(tree, f"{url}-doubled", format="orbax")
    assert_identical(jaxckpt.restore(f"{url}-doubled", to="numpy"), DOUBLED)


# --- What it costs ---


def bytes_read():
    """Return what this process has read so far, with what HDF5 and TensorStore have."""
    return int(Path("/proc/self/io").read_text().split()[1])


READ_BY_ROWS = [
    *(writers.own, writers.safetensors_file, writers.hub_folder, writers.flax, writers.equinox),
    *(writers.hdf5, writers.npy, writers.zarr, writers.t5x, samples.zarr3_shards),
]
READ_BY_ARRAYS = [writers.npz, samples.npz_compressed, writers.keras, writers.orbax]
"""A checksum or a compressed chunk covers a whole array of these."""


@on_linux
@pytest.mark.sampled(5)
@each([*READ_BY_ROWS, *READ_BY_ARRAYS])
def test_opening_reads_no_array_and_three_rows_read_little(sample, versions_of, tmp_path):
    jaxckpt.to_host(jaxckpt.lazy(versions_of(sample)[0]))  # Imports read files too.
    path = sample({"b": BIG[0], "w": BIG}, tmp_path / "a")
    start = bytes_read()
    leaf = arrays_of(jaxckpt.lazy(path))[-1]
    assert bytes_read() - start < BIG.nbytes / 8
    start = bytes_read()
    assert_same(leaf[1000:1003], BIG[1000:1003])
    if sample in READ_BY_ROWS:
        assert bytes_read() - start < BIG.nbytes / 6


@pytest.mark.sampled(5)
@each(SAMPLES)
def test_many_threads_read_one_tree_at_once(sample, versions_of):
    old, _ = versions_of(sample)
    pairs = zip(
        arrays_of(jaxckpt.lazy(old)), arrays_of(jaxckpt.restore(old, to="numpy")), strict=True
    )
    jobs = [
        (leaf[start:], expected[start:])
        for leaf, expected in pairs
        if leaf.ndim
        for start in np.linspace(0, len(expected), 8, endpoint=False, dtype=int).tolist()
    ]
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(lambda job: assert_same(*job), jobs[::-1] + jobs))) >= 16


def open_files_under(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


@on_linux
@pytest.mark.sampled(6)
@each(SAMPLES)
def test_a_dropped_tree_leaves_no_descriptor_and_no_thread(sample, versions_of, tmp_path):
    path = copied(versions_of(sample)[0], tmp_path / "a")
    leaves = arrays_of(jaxckpt.lazy(path))
    last = leaves.pop()
    jaxckpt.to_host(leaves)
    del leaves
    np.asarray(last)
    del last  # No collection of garbage is needed.
    assert not open_files_under(tmp_path)
    assert not [thread for thread in threading.enumerate() if thread.name == "jaxckpt-io"]


@on_linux
@each([writers.npz, writers.keras, writers.hdf5, writers.safetensors_file])
def test_a_dropped_tree_leaves_no_download(sample, versions_of, web, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    web.takes_ranges = False
    copy(versions_of(sample)[0], web.folder / "a")
    tree = jaxckpt.lazy(f"{web.url}/a")
    assert open_files_under(tmp_path)
    del tree
    assert not open_files_under(tmp_path)


def test_many_open_checkpoints_keep_the_buffers_of_one_and_none_once_dropped(tmp_path):
    jaxckpt.save({"w": BIG[:256]}, tmp_path / "a")
    gc.collect()
    tracemalloc.start()
    try:
        trees = [jaxckpt.lazy(tmp_path / "a") for _ in range(20)]
        for tree in trees:
            assert_same(tree["w"][3], BIG[3])
        assert tracemalloc.get_traced_memory()[0] < 12 << 20
        del tree, trees
        assert tracemalloc.get_traced_memory()[0] < 2 << 20
    finally:
        tracemalloc.stop()


def test_the_buffers_of_many_readers_are_mostly_freed_when_they_end():
    pool = buffers.shared_pool(2 << 20)
    taken = [pool.take() for _ in range(96)]
    references = list(map(weakref.ref, taken))
    while taken:
        pool.give_back(taken.pop())
    assert len([one for one in references if one() is not None]) == 32


@each([writers.orbax, "torch_ranks/zstd"])
def test_a_decoded_chunk_is_not_kept_after_the_read(sample, versions_of, monkeypatch):
    slots = []
    value = decoded._Slot.value
    monkeypatch.setattr(
        decoded._Slot,
        "value",
        lambda slot, make: slots.append(weakref.ref(slot)) or value(slot, make),
    )
    leaves = arrays_of(jaxckpt.lazy(versions_of(sample)[0]))
    np.asarray(max(leaves, key=lambda leaf: leaf.size)[:1])
    assert slots and all(slot() is None for slot in slots)


@on_linux
def test_a_chunk_that_is_streamed_in_many_slabs_is_read_once(tmp_path):
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/a"}
    layout = tensorstore.ChunkLayout(chunk_shape=BIG.shape)
    options = {"dtype": BIG.dtype, "shape": BIG.shape, "chunk_layout": layout}
    tensorstore.open(spec, create=True, **options).result().write(BIG).result()
    leaf = doubled(jaxckpt.lazy(tmp_path / "a"))
    np.asarray(leaf[0])
    start = bytes_read()
    assert_same(leaf, 2 * BIG)
    assert bytes_read() - start < 1.5 * BIG.nbytes
