"""Remember that a run's step is damaged, for as long as it stays so.

A run that passes over a damaged step notes one piece that fails. The note is believed only while
that piece still fails, so a step that has been repaired counts again.
"""

import contextlib
import os
from collections.abc import Container

import numpy as np

from jaxckpt.errors import CorruptError
from jaxckpt.formats.native import manifest, plan
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.stores import Store, names

MARK = ".damaged-"
"""With a save's name, the file that tells later processes. It holds the piece's number."""

_damaged: dict[tuple[str, str], int] = {}
_repaired: set[tuple[str, str]] = set()


def note_damage(folder: Store, save: str, piece: int) -> None:
    """Remember, in this process, that a piece of a step has failed."""
    _damaged[folder.location, save] = piece
    _repaired.discard((folder.location, save))


def is_noted(folder: Store, save: str) -> bool:
    """Tell whether this process has met damage in a step, and has not seen it repaired."""
    return (folder.location, save) in _damaged


def find_damage(source: NativeSource, suspect: int = 0) -> CorruptError | None:
    """Read a step up to its first damage, starting with one piece, and remember the outcome."""
    table, key = source.manifest.table, (source.store.location, source.facts.identity)
    pieces = np.arange(len(table.piece_sizes))
    try:
        for group in [slice(suspect, suspect + 1), *plan.files(table.piece_sizes, 1)]:
            source.read(table.requests(pieces[group]))
    except CorruptError as error:
        if error._piece is None:
            raise
        note_damage(source.store, *error._piece)
        return error
    _damaged.pop(key, None)
    _repaired.add(key)
    return None


def known_damage(source: NativeSource, files: Container[str]) -> CorruptError | None:
    """Return the damage for which a step was passed over, unless it has been repaired."""
    key, mark = (source.store.location, source.facts.identity), MARK + source.facts.identity
    if key in _damaged:
        return find_damage(source, _damaged[key])
    if mark not in files or key in _repaired:
        return None
    text = b""
    with contextlib.suppress(FileNotFoundError):
        text = source.store.get(mark)[:18]
    return find_damage(source, int(text) if text.isdigit() else 0)


def write_marks(run: Store) -> None:
    """Leave word for later processes, whose `resume` may never come across a damaged step."""
    for (location, save), piece in _damaged.copy().items():
        above, name = os.path.split(location)
        if above != run.location or MARK + save in (folder := run.child(name)).names():
            continue
        if manifest.save_in(folder) != save:
            _damaged.pop((location, save), None)
            continue
        with names.new_save() as own:
            scratch = names.scratch_file(own, "mark")
            folder.publish(MARK + save, b"%d" % piece, replace=True, scratch=scratch)
