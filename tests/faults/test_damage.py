"""Flip, cut and remove bytes. The result is right, or it is a `CorruptError`."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.faults.scenarios import MANIFEST
from tests.trees import assert_identical


def small():
    return {"a": np.arange(5, dtype=np.int16), "b": [np.float32(1), "text"], "c": np.ones((2, 9))}


def large():
    """Pieces of every kind: joined, of several blocks, aligned to pages, and sharded."""
    values = np.random.default_rng(0).normal(size=(64, 4200)).astype(np.float32)
    columns = NamedSharding(jax.make_mesh((8,), ("x",)), PartitionSpec(None, "x"))
    return small() | {
        "half": jnp.asarray(values[:40], jnp.bfloat16),
        "paged": values,
        "sharded": jax.device_put(values[:16], columns),
        "zeros": np.zeros(40_000),
    }


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def all_small_harms(data, step):
    yield from (flipped(data, bit) for bit in range(0, 8 * len(data), step))
    for at in range(0, len(data), step):
        yield data[:at]
        yield data[:at] + data[at + 1 :]


def random_harms(data, count):
    chance = random.Random(len(data))
    for _ in range(count):
        at, length = chance.randrange(len(data)), 1 << chance.randrange(13)
        before, middle, after = data[:at], data[at : at + length], data[at + length :]
        yield flipped(data, 8 * at + chance.randrange(8))
        yield before
        yield before + after
        yield before + bytes(len(middle)) + after
        yield before + middle + middle + after
    yield data + b"\0"


def try_each(folder, state, harms, *, every_byte_counts):
    trials = 0
    for file in sorted(folder.iterdir()):
        sound = file.read_bytes()
        for damaged in filter(sound.__ne__, map(bytes, harms(sound))):
            file.write_bytes(damaged)
            trials += 1
            try:
                assert_identical(jaxckpt.restore(folder), state)
            except jaxckpt.CorruptError as error:
                assert file.name in str(error)
            else:
                assert file.name != MANIFEST
                if not every_byte_counts:
                    continue
            with pytest.raises(jaxckpt.CorruptError, match=file.name):
                jaxckpt.verify(folder)
        file.write_bytes(sound)
    assert_identical(jaxckpt.restore(folder), state)
    return trials


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.system)])
@pytest.mark.system
def test_every_bit_and_every_cut_of_a_small_checkpoint(tmp_path, record_property, step):
    jaxckpt.save(small(), tmp_path, metadata={"note": 1})
    trials = try_each(tmp_path, small(), lambda d: all_small_harms(d, step), every_byte_counts=True)
    record_property("trials", trials * (step == 1))


@pytest.mark.parametrize("count", [8, pytest.param(120, marks=pytest.mark.system)])
@pytest.mark.parametrize("kind", ["plain", "compressed", "incremental"])
@pytest.mark.sampled(1)
def test_random_damage_to_a_large_checkpoint(tmp_path, record_property, kind, count):
    state, options = large(), {"compress": kind == "compressed"}
    if kind == "incremental":
        jaxckpt.save(state | {"zeros": np.ones(999)}, base := tmp_path / "base")
        options["base"] = base
    jaxckpt.save(state, folder := tmp_path / "new", **options)
    # A reused file has bytes that are no longer needed, and a zstd frame has bits that say nothing.
    strict = kind == "plain"
    trials = try_each(folder, state, lambda d: random_harms(d, count), every_byte_counts=strict)
    record_property("trials", trials)


@pytest.mark.parametrize(
    "in_its_place",
    [lambda path: None, os.mkdir, os.mkfifo, lambda path: path.symlink_to("absent")],
    ids=["nothing", "folder", "pipe", "broken link"],
)
def test_a_lost_data_file_is_damage_and_a_lost_manifest_no_checkpoint(tmp_path, in_its_place):
    jaxckpt.save(small(), tmp_path)
    (data,) = tmp_path.glob("*.data")
    for file, error, words in [
        (data, jaxckpt.CorruptError, f"{data.name}.*is missing"),
        (tmp_path / MANIFEST, jaxckpt.NotFoundError, "is not a checkpoint"),
    ]:
        file.unlink()
        in_its_place(file)
        for call in (jaxckpt.restore, jaxckpt.verify):
            with pytest.raises(error, match=words):
                call(tmp_path)


@pytest.mark.usefixtures("small_files")
def test_files_that_have_changed_places_are_noticed(tmp_path):
    jaxckpt.save([np.zeros(500), np.ones(500)], tmp_path)
    first, second = tmp_path.glob("*.data")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    with pytest.raises(jaxckpt.CorruptError, match="fails its checksum"):
        jaxckpt.restore(tmp_path)


def test_sound_leaves_can_be_restored_beside_a_damaged_one(tmp_path):
    jaxckpt.save(small(), tmp_path)
    (file,) = tmp_path.glob("*.data")
    data = file.read_bytes()
    file.write_bytes(flipped(data, 8 * data.index(small()["c"].tobytes())))
    with pytest.raises(jaxckpt.CorruptError, match='select="!c"'):
        jaxckpt.verify(tmp_path)
    assert_identical(jaxckpt.restore(tmp_path, select="!c"), {k: small()[k] for k in "ab"})


def test_a_damaged_checkpoint_can_be_overwritten(tmp_path):
    jaxckpt.save(1, tmp_path / "no arrays")
    jaxckpt.save(small(), tmp_path / "arrays")
    for folder in tmp_path.iterdir():
        (folder / MANIFEST).write_bytes(b"")
        jaxckpt.save(2, folder)
        assert jaxckpt.restore(folder) == 2
        assert os.listdir(folder) == [MANIFEST]
