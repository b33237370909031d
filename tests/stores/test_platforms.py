"""Take away each call that only some systems have, and let the others do less than was asked."""

import errno
import fcntl
import mmap
import os
import sys

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt.stores import local, names
from tests.stores.kinds import mount_bucket, refuse
from tests.trees import assert_identical

STATE = {"odd": np.arange(999, dtype=np.int8), "w": np.random.default_rng(0).random(700_001)}
STATE["on a device"] = jax.device_put(STATE["w"].astype("f4"))


def without(*calls):
    def take_away(patch):
        for name in calls:
            patch.delattr(os, name, raising=False)

    return take_away


def refusing(name, code):
    return lambda patch: patch.setattr(os, name, refuse(code), raising=False)


def direct_io_fails_on_use(patch):
    """Some file systems take the flag, and then refuse each read and write."""
    direct = set()

    def set_direct(descriptor, on):
        (direct.add if on else direct.discard)(os.fstat(descriptor).st_ino)
        return on

    def guarded(call):
        def guard(descriptor, *rest):
            if (inode := os.fstat(descriptor).st_ino) in direct:
                if call.__name__ == "preadv":
                    direct.discard(inode)
                refuse(errno.EINVAL)()
            return call(descriptor, *rest)

        return guard

    patch.setattr(local, "set_direct", set_direct)
    for name in ("write", "preadv"):
        patch.setattr(os, name, guarded(getattr(os, name)))


def only_aligned_memory(patch):
    write = os.write

    def guarded(descriptor, data):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        if is_direct and (np.frombuffer(data, "u1").ctypes.data % 4096 or len(data) % 4096):
            refuse(errno.EINVAL)()
        return write(descriptor, data)

    patch.setattr(os, "write", guarded)


def short_transfers(most):
    def shorten(patch):
        write, preadv = os.write, os.preadv
        patch.setattr(os, "write", lambda file, data: write(file, data[:most]))
        patch.setattr(os, "preadv", lambda file, to, at: preadv(file, [to[0][:most]], at))

    return shorten


def folders_cannot_be_opened(patch):
    real = os.open
    patch.setattr(
        os, "open", lambda p, *rest: refuse(errno.EACCES)() if os.path.isdir(p) else real(p, *rest)
    )


SYSTEMS = {
    "no O_DIRECT": without("O_DIRECT"),
    "no preadv": without("preadv"),
    "no affinity": without("sched_getaffinity"),
    "no O_NONBLOCK": without("O_NONBLOCK"),
    "direct I/O needs aligned memory": only_aligned_memory,
    "no hard links": refusing("link", errno.EPERM),
    "direct I/O fails on use": direct_io_fails_on_use,
    "short transfers, aligned": short_transfers(1 << 16),
    "short transfers, unaligned": short_transfers(50_001),
    "folders cannot be opened": folders_cannot_be_opened,
    "bucket mount": mount_bucket,
}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_checkpoint_is_created_reused_and_read(tmp_path, monkeypatch, name, cached):
    with monkeypatch.context() as patch:
        SYSTEMS[name](patch)
        patch.setattr(local, "is_cached", lambda *_: cached)
        jaxckpt.save(STATE, tmp_path / "a", overwrite=False)
        with pytest.raises(FileExistsError):
            jaxckpt.save(1, tmp_path / "a", overwrite=False)
        jaxckpt.save(STATE, tmp_path / "b", base=tmp_path / "a")
        assert_identical(jaxckpt.restore(tmp_path / "b"), STATE)
    assert jaxckpt.verify(tmp_path / "a").nbytes == 999 + 12 * 700_001


@pytest.mark.parametrize(("share", "expected"), [(0, False), (0.3, False), (0.7, True), (1, True)])
def test_a_file_counts_as_cached_if_most_of_it_is(tmp_path, monkeypatch, share, expected):
    size, asked = (8 << 20) + 1, []

    def mincore(start, length, flag):
        asked.append(start)
        flag._obj.value = start - asked[0] < share * size
        return -(start % mmap.PAGESIZE)

    monkeypatch.setattr(local, "_mincore", lambda: mincore)
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(size)
        assert local.is_cached(file.fileno(), size) == expected


def test_without_mincore_a_file_is_read_through_the_page_cache(tmp_path, monkeypatch):
    jaxckpt.save(STATE, tmp_path)
    monkeypatch.setattr(local, "_mincore", lambda: None)
    monkeypatch.setattr(local, "set_direct", lambda *_: pytest.fail("It used direct I/O"))
    assert_identical(jaxckpt.restore(tmp_path), STATE)


@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drives_cache_where_it_can(monkeypatch, supported):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not supported:
            refuse(errno.ENOTSUP)()

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
        local.flush(99)
    assert calls == (["full"] if supported else ["full", "plain"])


def test_without_proc_no_other_process_is_taken_for_dead(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "readlink", refuse(errno.ENOENT))
    here, there = names.machine.__wrapped__(), names.machine.__wrapped__()
    monkeypatch.setattr(names, "machine", lambda: here)
    (other := tmp_path / f"{there}-999999999-0123456789ab-0-0.data").touch()
    jaxckpt.save(STATE, tmp_path)
    jaxckpt.save(1, tmp_path)
    assert set(os.listdir(tmp_path)) == {other.name, "manifest.msgpack"}


def test_a_file_that_nfs_calls_stale_after_an_overwrite_is_read_anew(tmp_path, monkeypatch):
    """Deleted by another client, an open file fails with ESTALE where a local one reads on."""
    jaxckpt.save(np.zeros(9), tmp_path)

    def stale(*_):
        monkeypatch.undo()
        jaxckpt.save(np.ones(9), tmp_path)
        refuse(errno.ESTALE)()

    monkeypatch.setattr(os, "preadv", stale)
    assert_identical(jaxckpt.restore(tmp_path), np.ones(9))


def test_a_stale_file_that_is_still_there_is_not_called_damaged(tmp_path, monkeypatch):
    jaxckpt.save(np.zeros(9), tmp_path)
    monkeypatch.setattr(os, "preadv", refuse(errno.ESTALE))
    with pytest.raises(OSError, match=r"Stale.*\.data"):
        jaxckpt.restore(tmp_path)


def test_a_manifest_that_goes_stale_as_it_is_opened_is_opened_again(tmp_path, monkeypatch):
    jaxckpt.save(1, tmp_path)

    def stale(*_):
        monkeypatch.undo()
        refuse(errno.ESTALE)()

    monkeypatch.setattr(os, "open", stale)
    assert jaxckpt.restore(tmp_path) == 1


@pytest.mark.parametrize("compress", [False, True])
def test_a_data_file_is_written_once_from_start_to_end(tmp_path, monkeypatch, compress):
    """A mount imitates a reservation byte by byte, and a cut ends gcsfuse's streaming."""
    for name in ("posix_fallocate", "ftruncate", "pwrite", "lseek"):
        monkeypatch.setattr(os, name, lambda *_: pytest.fail("It did more than append"), False)
    write, written = os.write, []
    monkeypatch.setattr(os, "write", lambda *call: written.append(n := write(*call)) or n)
    jaxckpt.save(STATE, tmp_path, compress=compress)
    assert sum(written) == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert len(written) < 20


def test_a_large_restore_looks_only_at_the_files_that_it_needs(tmp_path, monkeypatch):
    jaxckpt.save({name: np.zeros(4 << 20, "u1") for name in "abc"}, tmp_path)
    looked_at, stat = set(), os.stat
    monkeypatch.setattr("jaxckpt.native.read._LARGE", 1)
    monkeypatch.setattr(os, "stat", lambda p, **how: looked_at.add(str(p)) or stat(p, **how))
    monkeypatch.setattr(os, "scandir", lambda *_: pytest.fail("It listed the folder"))
    jaxckpt.restore(tmp_path, at="b")
    assert len([name for name in looked_at if name.endswith(".data")]) == 1
