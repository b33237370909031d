"""Account for a folder: no file may lead out of it, and each is read or named as left out."""

import contextlib
import functools
from collections.abc import Callable, Iterable

from jaxckpt.containers.json_files import outside
from jaxckpt.containers.signatures import is_pointer
from jaxckpt.errors import CorruptError
from jaxckpt.runtime.threads import run_all
from jaxckpt.sources.omissions import Omission, digest, may_hold_weights
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable

_POINTER_SIZES = range(100, 200)
_MOST_LOOKS = 200
"""How many subfolders are looked into for something that is only a guess."""


def files_under(top: Folder) -> dict[str, Entry]:
    """Return every file below a folder by its path. Links out of it, and pipes, are refused."""
    files = {}
    level = [("", top)]
    while level:
        # This lists the folders of one level side by side. Each keeps its listing.
        run_all(lambda item: item[1].entries, level, top.store.readers)
        folders = level
        level = []
        for prefix, folder in folders:
            for name, entry in folder.entries.items():
                if entry.is_link and (entry.is_folder or not top.store.stays_inside(prefix + name)):
                    raise outside(top, prefix + name)
                if entry.is_special:  # Opening a pipe would never return.
                    raise CorruptError(
                        f"{printable(folder)}/{printable(name)} is not a regular file. Remove it."
                    )
                if entry.is_folder:
                    level.append((f"{prefix}{name}/", folder.child(name)))
                elif folder.has_file(name):
                    files[prefix + name] = entry
    return files


def unread_entries(
    folder: Folder,
    used: Iterable[str],
    prefix: str = "",
    known_as: Callable[[str], str | None] = lambda _: None,
) -> list[Omission]:
    """Name the entries of a folder that are not `used`. Hidden ones belong to other tools.

    `known_as` says why an entry is no loss although it holds arrays, if that is so.
    """
    omissions = []
    names = sorted(name for name in folder.entries.keys() - set(used) if not name.startswith("."))
    for number, name in enumerate(names):
        entry = folder.entries[name]
        reason = "a folder that is not read" if entry.is_folder else "a file that is not read"
        known = known_as(name)
        if known:
            omissions.append(Omission(prefix + name, known, "aside"))
        elif entry.is_folder and (number > _MOST_LOOKS or _has_weights(folder.child(name))):
            omissions.append(Omission(prefix + name, f"{reason}, and may hold weights"))
        elif not entry.is_folder and may_hold_weights(name):
            fingerprint = None if entry.error else functools.partial(_digest, folder.store, name)
            reason += ", and may hold weights"
            omissions.append(Omission(prefix + name, reason, "weights", fingerprint))
        else:
            omissions.append(Omission(prefix + name, reason, "aside"))
    return omissions


def _has_weights(folder: Folder) -> bool:
    with contextlib.suppress(PermissionError):
        return any(map(may_hold_weights, folder.entries))
    return True


def _digest(folder: Store, name: str) -> bytes:
    with folder.open(name) as file:
        return digest(file, 0, file.size)


def find_pointer(store: Store) -> str | None:
    """Return a file in a local folder that Git LFS has left in place of the real one."""
    pending = [("", Folder(store))] if store.path is not None else []
    with contextlib.suppress(OSError):
        for prefix, folder in pending:
            for name, entry in sorted(folder.entries.items()):
                if entry.size in _POINTER_SIZES and is_pointer(folder.head(name)):
                    return prefix + name
            inner = folder.subfolders()[: max(0, _MOST_LOOKS - len(pending))]
            pending += [(f"{prefix}{child.name}/", child) for child in inner]
    return None
