"""Wrappers, side files, and what people have in place of their model."""

import bz2
import codecs
import gzip
import io
import lzma
import pickle
import shutil
import tarfile
import zlib

import h5py
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointWarning, CorruptError, NotFoundError, UnsupportedError, legacy
from tests.fuzz.legacy_targets import tarred, zipped
from tests.legacy.corpus import DATA, fingerprints, paths

TREE = {"w": np.arange(600.0).reshape(20, 30), "b": np.arange(3, dtype=np.int8)}
TEXT_PICKLE = DATA / "cases/theano-tutorial-gpu/model.pkl"


def saved(save, *values, **named):
    file = io.BytesIO()
    save(file, *values, **named)
    return file.getvalue()


def as_hdf5(file, **arrays):
    with h5py.File(file, "w") as root:
        root.update(arrays)


WRAPPERS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zlib": zlib.compress,
    "zip": lambda data: zipped(data, "folder/weights.bin"),
    "tar": lambda data: tarred(data, "weights.bin"),
    "tar.gz": lambda data: gzip.compress(tarred(data, "weights.bin")),
}
CONTENTS = {
    **{f"protocol {protocol}": pickle.dumps(TREE, protocol) for protocol in range(6)},
    "pickle in npy": saved(np.save, TREE),
    "pickle in npz": saved(np.savez, TREE),
    "npz": saved(np.savez_compressed, **TREE),
    "hdf5": saved(as_hdf5, **TREE),
}


@pytest.mark.parametrize("wrapper", [None, *WRAPPERS])
@pytest.mark.parametrize("content", CONTENTS)
def test_any_content_in_any_wrapper_is_recognised(written, wrapper, content):
    data = WRAPPERS[wrapper](CONTENTS[content]) if wrapper else CONTENTS[content]
    params = legacy.load(written(data)).params
    assert {key: value.tolist() for key, value in params.items()} == {
        key: value.tolist() for key, value in TREE.items()
    }


@pytest.mark.parametrize("name", [*WRAPPERS, *CONTENTS])
def test_half_a_download_is_named_as_cut(written, name):
    data = CONTENTS.get(name) or WRAPPERS[name](CONTENTS["protocol 2"])
    for fraction in (0.05, 0.3, 0.5):
        with pytest.raises(CorruptError, match="cut short"):
            legacy.load(written(data[: int(len(data) * fraction)]))


def test_tar_that_is_cut_between_members_is_named_as_cut(written):
    data = lzma.decompress((DATA / "blocks/brick.tar.xz").read_bytes())
    with pytest.raises(CorruptError, match="cut short"):
        legacy.load(written(data[: data.index(b"_pkl\0")]))


def test_flipped_bit_under_a_checksum_is_noticed(written):
    data = bytearray(gzip.compress(saved(np.save, TREE["w"]), compresslevel=0))
    data[1000] ^= 1
    with pytest.raises(CorruptError, match="CRC"):
        legacy.load(written(bytes(data)))


@pytest.mark.parametrize("protocol", [0, 1])
def test_member_is_a_pickle_however_it_begins(written, protocol):
    data = pickle.dumps((7, TREE["b"]), protocol)
    assert legacy.load(written(zipped(data, "weights"))).params["1"].tolist() == [0, 1, 2]


def test_bytes_after_a_pickle_are_refused_with_the_length_to_keep(written):
    data = CONTENTS["protocol 2"]
    with pytest.raises(CorruptError, match=f"first {len(data):,} bytes"):
        legacy.load(written(data + b"saved by train.py"))


@pytest.mark.parametrize("padding", [b"", bytes(40_000), b"\r\n"])
@pytest.mark.parametrize("wrapper", ["bz2", "xz", "zlib"])
@pytest.mark.sampled(2)
def test_compressed_streams_in_a_row_are_all_read(written, wrapper, padding):
    noise = np.random.default_rng(0).random(50_000)
    saves = [TREE["w"], noise, np.zeros(500_000)]
    data = b"".join(WRAPPERS[wrapper](pickle.dumps(one)) + padding for one in saves)
    assert fingerprints(legacy.load(written(data)).params) == fingerprints(saves)


@pytest.mark.parametrize("outer", [None, "gzip"])
@pytest.mark.parametrize("name", ["bz2", "xz", "zlib", "zip", "pickle in npz", "hdf5"])
def test_bytes_after_the_content_are_named_by_every_call(written, tmp_path, name, outer):
    data = (CONTENTS.get(name) or WRAPPERS[name](CONTENTS["protocol 2"])) + b"?" * 300
    path = written(WRAPPERS[outer](data) if outer else data)
    calls = [legacy.load, legacy.objects, jaxckpt.restore]
    calls += [lambda path: legacy.rewrite(path, tmp_path / "new")] * (name != "hdf5")
    for call in calls:
        with pytest.warns(CheckpointWarning, match="300 B that"):
            call(path)
    assert len(jaxckpt.inspect(path).left_out) == 1


def test_an_earlier_save_in_the_same_npz_is_named(written):
    path = written(CONTENTS["npz"] + CONTENTS["pickle in npz"])
    for call in (legacy.load, jaxckpt.restore):
        with pytest.warns(CheckpointWarning, match="the start of .*model"):
            call(path)


def test_the_links_in_a_tar_are_named(tmp_path, written):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(written(TREE), "last.pkl")
        for name, kind in ("best.pkl", tarfile.SYMTYPE), ("notes", tarfile.LNKTYPE):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "elsewhere"
            archive.addfile(link)
    left_out = jaxckpt.inspect(tmp_path / "all.tar").left_out
    assert [one.name for one in left_out] == ["best.pkl", "notes"]
    with pytest.warns(CheckpointWarning, match=r"Left out: best\.pkl \(a link"):
        legacy.load(tmp_path / "all.tar")


def test_a_second_tar_is_noticed_after_any_padding(written):
    one = WRAPPERS["tar"](CONTENTS["protocol 2"])
    with pytest.raises(CorruptError, match="header is unreadable"):
        legacy.load(written(one + bytes(1 << 20) + one))


def test_pickles_in_a_row_each_keep_their_index(written):
    settings, weight = pickle.dumps({"lr": 1}, 0), pickle.dumps(TREE["w"], 2)
    assert paths(legacy.load(written(settings + weight + weight))) == ["1", "2"]
    assert paths(legacy.load(written(pickle.dumps(3, 0) + weight))) == ["1"]
    assert paths(legacy.load(written(pickle.dumps(["w", "v"], 0) + weight + weight))) == ["w", "v"]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r\r\n"),
        lambda data: data.replace(b"\n", b"\r\n", 500),
        lambda data: data.replace(b"\n", b"  \n"),
        lambda data: codecs.BOM_UTF8 + data + b"\r\n\r\n",
    ],
    ids=["crlf", "crlf twice", "mixed", "trailing spaces", "byte-order mark"],
)
@pytest.mark.parametrize(
    "data", [TEXT_PICKLE.read_bytes(), CONTENTS["protocol 0"]], ids=["python 2", "python 3"]
)
def test_protocol_0_that_was_saved_as_text_gives_the_same_model(written, change, data):
    clean, changed = legacy.load(written(data)), legacy.load(written(change(data)))
    assert changed.report == clean.report
    assert fingerprints(changed.params, changed.state) == fingerprints(clean.params, clean.state)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
BAD_FILES = {
    "is empty": b"",
    "web page": b"\n\n<!DOCTYPE html>\n<html></html>",
    "Git LFS pointer": LFS,
    "model.pkl in .* Git LFS pointer": zipped(LFS, "model.pkl"),
    "nothing but zeros": bytes(5000),
    "UTF-16": TEXT_PICKLE.read_text().encode("utf-16"),
    "carriage returns": TEXT_PICKLE.read_bytes().replace(b"\n", b"\r"),
    "line ends were changed": CONTENTS["protocol 2"].replace(b"\n", b"\r\n"),
    "another encoding": CONTENTS["protocol 0"].decode("latin-1").encode(),
    "RAR archive": b"Rar!\x1a\x07\x00",
    "any known kind": b"layer,weight\nfirst,0.5\n",
    "protocol 7": b"\x80\x07N.",
    "data outside the pickle": b"\x80\x02K\x01Q.",
    "lacks the array W": zipped(b"\x80\x02U\x09ndarray.WQ."),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_is_named_for_what_it_is(written, cause):
    with pytest.raises((CorruptError, UnsupportedError), match=cause) as caught:
        legacy.load(file := written(BAD_FILES[cause]))
    assert str(file) in str(caught.value)


def test_missing_path_and_folder_are_not_found(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(NotFoundError, match=path.name):
            legacy.load(path)


@pytest.mark.parametrize(
    "name",
    [
        "old.pkl",
        "old-compressed.pkl",
        "old-compressed-sides.pkl",
        "plain.joblib",
        "zlib.joblib",
        "lzma.joblib",
    ],
)
def test_joblib_of_every_age_opens(name):
    params = legacy.load(DATA / "joblib" / name).params
    np.testing.assert_array_equal(params["w"], np.arange(12.0).reshape(3, 4).T)
    assert params["b"].tolist() == [0, 1, 2]
    assert [row.tolist() for row in params["ragged"]] == [[1, 1], [1, 1, 1]]


@pytest.fixture
def joblib_folder(tmp_path):
    return shutil.copytree(DATA / "joblib", tmp_path / "model")


def test_missing_side_file_is_named(joblib_folder):
    (joblib_folder / "old.pkl_02.npy").unlink()
    with pytest.raises(NotFoundError, match=r"side file old\.pkl_02\.npy"):
        legacy.load(joblib_folder / "old.pkl")


def test_side_file_is_sought_in_the_pickles_own_folder_only(joblib_folder):
    outside = (joblib_folder / "old.pkl_02.npy").rename(joblib_folder.parent / "outside.npy")
    model = joblib_folder / "old.pkl"
    (joblib_folder / "old.pkl_02.npy").symlink_to(outside)
    with pytest.raises(UnsupportedError, match="link out of the model's folder"):
        legacy.load(model)
    model.write_bytes(model.read_bytes().replace(b"old.pkl_02.npy", b"../outside.npy"))
    with pytest.raises(NotFoundError, match=r"side file outside\.npy"):
        legacy.load(model)


def test_zipped_folder_supplies_its_own_side_files(joblib_folder, tmp_path):
    for other in set(joblib_folder.iterdir()) - set(joblib_folder.glob("old.pkl*")):
        other.unlink()
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path, "model")
    assert legacy.load(archive).params["b"].tolist() == [0, 1, 2]


def test_hdf5_never_reads_another_file(tmp_path):
    as_hdf5(tmp_path / "other.h5", secret=np.ones(2))
    as_hdf5(
        tmp_path / "linked.h5",
        w=np.zeros(2),
        link=h5py.ExternalLink(tmp_path / "other.h5", "secret"),
    )
    model = legacy.load(tmp_path / "linked.h5")
    assert (paths(model), paths(model, "left out")) == (["w"], ["link"])
    with h5py.File(tmp_path / "external.h5", "w") as root:
        root.create_dataset("w", (4,), "u1", external=[(tmp_path / "other.h5", 0, 4)])
    with pytest.raises(UnsupportedError, match="data in another file"):
        legacy.load(tmp_path / "external.h5")


def test_restore_tells_archives_of_objects_from_plain_ones(written):
    def format_of(path):
        return jaxckpt.inspect(path).format

    assert format_of(DATA / "cases/theano-zip-gpu/model.zip") == "theano"
    assert format_of(DATA / "blocks/parameters.tar") == "blocks"
    assert format_of(DATA / "cases/chainer-chain/model.npz") == "npz"
    assert format_of(DATA / "cases/chainer-chain/model.h5") == "hdf5"
    assert format_of(written(CONTENTS["pickle in npy"])) == "numpy"
    assert format_of(written(CONTENTS["pickle in npz"])) == "numpy"
    assert format_of(written(saved(np.save, TREE["w"]))) == "npy"
    assert format_of(written(saved(np.savez, unset=None))) == "npz"
