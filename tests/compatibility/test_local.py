"""Two hosts' stored local folders are listed, verified and resumed, and fit docs/format.md."""

import os
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

import jaxckpt
from tests.cli.conftest import cli  # noqa: F401
from tests.compatibility.local1 import LOCATION, state_at
from tests.trees import assert_identical

DATA = Path(__file__).parent / "data/local1"


def body_of(file):
    outer = msgpack.unpackb(file.read_bytes())
    assert (outer["magic"], outer["version"]) == ("jaxckpt", 1)
    assert outer["checksum"] == xxh3_128_digest(outer["body"], seed=1)
    return msgpack.unpackb(outer["body"])


def folder_name(location):
    identity, _, _ = body_of(DATA / "run/.history/.attempts")
    return xxh3_64_hexdigest(os.fsencode(f"{identity} {location}")) + ".local"


@pytest.mark.parametrize("host", [0, 1])
def test_each_hosts_folder_is_listed_and_verified(cli, host):  # noqa: F811
    [run] = cli("ls", DATA / f"host{host}", "--json").json["runs"]
    assert run["run"] == LOCATION
    assert [(s["step"], s["ended"], s["for_upload"]) for s in run["steps"]] == [
        (10, True, True),
        (12, True, False),
    ]
    parts = [(part["process"], part["is_copy"]) for part in run["steps"][1]["parts"]]
    assert parts == [(host, False), (1 - host, True)]
    assert jaxckpt.verify(DATA / f"host{host}").nbytes == 2 * 128


@pytest.mark.parametrize("host", [0, 1])
def test_either_hosts_folder_alone_resumes_the_newest_step(tmp_path, host):
    run = shutil.copytree(DATA / "run", tmp_path / "run")
    stored = DATA / f"host{host}" / folder_name(LOCATION)
    shutil.copytree(stored, tmp_path / "local" / folder_name(run.resolve()))
    resumed = jaxckpt.Run(run, local=tmp_path / "local").resume(state_at(0))
    assert_identical(resumed, (state_at(12), 13))


def test_a_reader_that_follows_the_specification_finds_the_arrays():
    _, writer, [[attempt, first, last, _]] = body_of(DATA / "run/.history/.attempts")
    assert (writer, first <= 2 <= last) == (attempt, True)
    step = DATA / "host1" / folder_name(LOCATION) / f"12-{attempt}-2"
    by_piece = {}
    for file in step.glob("*.part"):
        part = body_of(file)
        files, checksums, pieces, piece_files, offsets, _ = part["pieces"]
        description = msgpack.unpackb(part["description"])
        sizes = []
        for number in np.frombuffer(description["arrays"], "<u4"):
            rows, *others = map(np.diff, description["types"][number]["cuts"])
            sizes += (4 * rows * int(np.prod(others))).tolist()
        columns = map(np.frombuffer, (pieces, piece_files, offsets), ("<u8", "<u4", "<u8"))
        digests = b""
        for piece, position, offset in np.stack(list(columns), 1).tolist():
            by_piece[piece] = (step / files[position][0]).read_bytes()[offset:][: sizes[piece]]
            digests += xxh3_128_digest(by_piece[piece])
        assert digests == checksums
    _, keys, children, *_ = description["tree"][-1]
    arrays = sorted((child, key) for key, child in zip(keys, children, strict=True) if child >= 0)
    expected = b"".join(state_at(12)[key].tobytes() for _, key in arrays)
    assert b"".join(by_piece[piece] for piece in range(len(sizes))) == expected
