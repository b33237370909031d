"""A folder that is listed once, however many formats look into it."""

import errno
from functools import cached_property

from jaxckpt.stores.base import Entry, Store


class Folder:
    """A store with its listing. A file, or nothing, is a folder with no entries."""

    def __init__(self, store: Store, entries: dict[str, Entry] | None = None) -> None:
        self.store = store
        self._children: dict[str, Folder] = {}
        if entries is not None:
            self.entries = entries

    def __str__(self) -> str:
        return self.store.location

    @cached_property
    def name(self) -> str:
        """Its name in the folder above."""
        return self.store.split()[1]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """What `Store.list` gives."""
        try:
            return self.store.list()
        except NotADirectoryError:
            return {}

    def child(self, name: str) -> "Folder":
        """Return a subfolder."""
        if name not in self._children:
            self._children[name] = Folder(self.store.child(name))
        return self._children[name]

    def subfolders(self) -> list["Folder"]:
        """Return the folders inside this one, by name, but for hidden ones."""
        names = (name for name, entry in self.entries.items() if entry.is_folder)
        return [self.child(name) for name in sorted(names) if not name.startswith(".")]

    def has_file(self, name: str) -> bool:
        """Tell whether a regular file is there. One that cannot be looked at raises its error."""
        entry = self.entries.get(name)
        if entry is None:
            return False
        if entry.error is not None and entry.error.errno != errno.ENXIO:
            raise entry.error
        return not (entry.error or entry.is_folder or entry.is_special)

    def head(self, name: str) -> bytes:
        """Return the first bytes of a file, or none if there is no such file."""
        if not self.has_file(name):
            return b""
        with self.store.open(name) as file:
            return file.head
