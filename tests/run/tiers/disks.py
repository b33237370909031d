"""The disks of both tiers, as the system calls show them, and the faults that they can have."""

import contextlib
import errno
import os
import threading

import pytest

from tests.faults.failing import Crash

_CHANGES = ("mkdir", "rmdir", "link", "rename", "replace", "unlink", "write")
_READS = ("scandir", "listdir", "stat")
_PATIENCE = 60


class Disks:
    """Stands between this process and two folders, until `close`.

    Attributes:
        changes: How many calls have tried to change either.
        crashes_at: The number of the change at which the process dies, if it does.
        uploads_go: While this is not set, no thread but the main one can change the bucket.
        has_read_bucket: Whether a data file has been opened there.
    """

    def __init__(self, bucket, hosts):
        self._bucket = str(bucket)
        self._hosts = str(hosts)
        self._paths = {}
        self._lock = threading.Lock()
        self.changes = 0
        self.crashes_at = None
        self.has_crashed = False
        self.is_local_full = False
        self.is_bucket_away = False
        self.has_read_bucket = False
        self.uploads_go = threading.Event()
        self.uploads_go.set()
        self._patch = pytest.MonkeyPatch()
        for name in ("open", "close", *_CHANGES, *_READS):
            self._patch.setattr(os, name, self._watched(name, getattr(os, name)))
        self._patch.setattr(os, "fsync", lambda _: None)  # A killed process loses no cached byte.

    def close(self):
        self._patch.undo()

    @contextlib.contextmanager
    def bucket_away(self, is_away):
        self.is_bucket_away = is_away
        try:
            yield
        finally:
            self.is_bucket_away = False

    def _watched(self, name, call):
        def watched(target=".", *arguments, **options):
            path = self._path_of(target, options.get("dir_fd"))
            if name == "close":
                self._paths.pop(target, None)
            elif path.startswith((self._bucket, self._hosts)):
                creates = name == "open" and bool(arguments[0] & os.O_CREAT)
                self._meet_faults(name, path, is_change=creates or name in _CHANGES)
            result = call(target, *arguments, **options)
            if name == "open":
                self._paths[result] = path
            return result

        return watched

    def _path_of(self, target, folder):
        if isinstance(target, int):
            return self._paths.get(target, "")
        return os.path.join(self._paths.get(folder, ""), os.fsdecode(target))

    def _meet_faults(self, name, path, *, is_change):
        is_in_bucket = path.startswith(self._bucket)
        if is_in_bucket and self.is_bucket_away:
            raise OSError(errno.ETIMEDOUT, "The bucket does not answer", path)
        if not is_change:
            if is_in_bucket and name == "open" and path.endswith(".data"):
                self.has_read_bucket = True
            return
        if is_in_bucket and threading.current_thread() is not threading.main_thread():
            assert self.uploads_go.wait(_PATIENCE), "Training has waited for an upload"
        with self._lock:
            if self.has_crashed or self.changes == self.crashes_at:
                self.has_crashed = True
                raise Crash
            self.changes += 1
        needs_room = name in ("open", "write") or (name == "mkdir" and not os.path.lexists(path))
        if self.is_local_full and needs_room and not is_in_bucket:
            raise OSError(errno.ENOSPC, "No space left on device", path)
