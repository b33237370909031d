"""What a disk may hold after a loss of power, worked out from the system calls that were made.

Only what POSIX promises is assumed. A file has the content of its last fsync, and a folder the
names of its last fsync. Each later change of a name may or may not have reached the disk, whatever
became of the others.
"""

import itertools
import os
import stat
import threading

_CHANGES = ("open", "mkdir", "rmdir", "link", "rename", "replace", "unlink")
_ALL_SUBSETS_UP_TO = 6


class Disk:
    """Watches a folder that starts out durable. `ignores(path)` turns an fsync into nothing."""

    def __init__(self, root, ignores=lambda path: False):
        self._root, self._ignores, self._lock = root, ignores, threading.RLock()
        self._held, self._paths, self._folders, self._busy = {}, {}, set(), False
        self._top = self._hold(root)
        self._names = self._scan()
        self._contents = {inode: self._read(inode) for inode in self._held.keys() - self._folders}
        self.images = self.possible_now()

    def watch(self, monkeypatch):
        for name in _CHANGES:
            monkeypatch.setattr(os, name, self._noted(getattr(os, name)))
        for name in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, name, self._noted(self._sync), raising=False)

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _noted(self, call):
        def noted(*arguments, **options):
            with self._lock:
                if self._busy:
                    return call(*arguments, **options)
                self._busy = True
                try:
                    result = call(*arguments, **options)
                    self.images |= self.possible_now()
                    return result
                finally:
                    self._busy = False

        return noted

    def _hold(self, path):
        """Keep a file open, so that its number is not given to another once it is deleted."""
        status = os.stat(path)
        self._paths[status.st_ino] = path
        if status.st_ino not in self._held:
            self._held[status.st_ino] = os.open(path, os.O_RDONLY)
        if stat.S_ISDIR(status.st_mode):
            self._folders.add(status.st_ino)
        return status.st_ino

    def _read(self, inode):
        return os.pread(self._held[inode], os.fstat(self._held[inode]).st_size, 0)

    def _scan(self):
        return {
            (self._hold(folder), name): self._hold(os.path.join(folder, name))
            for folder, folders, files in os.walk(self._root)
            for name in folders + files
        }

    def _sync(self, descriptor):
        now, inode = self._scan(), os.fstat(descriptor).st_ino
        if inode not in self._held or self._ignores(str(self._paths[inode])):
            return
        if inode in self._folders:
            self._names = {key: to for key, to in self._names.items() if key[0] != inode}
            self._names |= {key: to for key, to in now.items() if key[0] == inode}
        else:
            self._contents[inode] = self._read(inode)

    def possible_now(self):
        """Return the trees that a loss of power could leave now, as sets of (path, content)."""
        now = self._scan()
        unsure = [key for key in now.keys() | self._names if now.get(key) != self._names.get(key)]
        count = len(unsure)
        sizes = range(count + 1) if count <= _ALL_SUBSETS_UP_TO else (0, 1, count - 1, count)
        subsets = (chosen for size in sizes for chosen in itertools.combinations(unsure, size))
        return {
            frozenset(
                self._tree(self._names | {key: now.get(key) for key in chosen}, self._top, "")
            )
            for chosen in subsets
        }

    def _tree(self, names, folder, prefix):
        for (parent, name), inode in names.items():
            if parent == folder and inode in self._folders:
                yield prefix + name, None
                yield from self._tree(names, inode, f"{prefix}{name}/")
            elif parent == folder and inode is not None:
                yield prefix + name, self._contents.get(inode, b"")


def lay_out(image, folder):
    folder.mkdir()
    for path, content in sorted(image):
        (folder / path).mkdir() if content is None else (folder / path).write_bytes(content)
