"""What protects a step and came after its save, kept in the step's own folder.

The journal and the settings know all of it too. But they are hidden, and so a copy may lack them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native import manifest
from jaxckpt.runfolder.events import LAST_TURN
from jaxckpt.runfolder.settings import StoredRules
from jaxckpt.stores import Store, names
from jaxckpt.tree.encoding import require
from jaxckpt.tree.values import pack

Scores = Mapping[str, tuple[int, float]]
"""The turn and the value of each metric's latest report."""


@dataclass(frozen=True)
class Notes:
    """The notes on one step. They are the union of its files, as the journal is.

    Attributes:
        is_pinned: Whether a rule that has been replaced was keeping it.
        rules: The run's rules, if they are no longer those in its manifest.
        files: The files that new notes replace.
        damaged: The files that cannot be read.
    """

    scores: Scores = field(default_factory=dict)
    is_pinned: bool = False
    rules: StoredRules | None = None
    files: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()


def latest(first: Scores, second: Scores) -> Scores:
    """Return the later report of each metric. A tie goes to the first."""
    found = dict(first)
    for name, (turn, value) in second.items():
        if name not in found or turn > found[name][0]:
            found[name] = turn, value
    return found


def read(folder: Store, listed: Iterable[str], first_save: str) -> Notes:
    """Return the notes on some weights, among the files of their folder.

    Raises:
        FileNotFoundError: A file has been replaced since it was listed.
    """
    found, files, damaged = Notes(), [], []
    for name in sorted(filter(names.is_notes, listed)):
        try:
            subject, one = manifest.decode_sealed(folder.get(name), name, _checked)
        except (CheckpointError, PermissionError):
            damaged.append(name)
            continue
        files.append(name)
        if subject == first_save:
            scores = latest(found.scores, one.scores)
            found = Notes(scores, found.is_pinned or one.is_pinned, one.rules or found.rules)
    return Notes(found.scores, found.is_pinned, found.rules, tuple(files), tuple(damaged))


def write(folder: Store, first_save: str, notes: Notes) -> None:
    """Store notes in place of those that they were read from."""
    fields = {
        "first_save": first_save,
        "scores": dict(notes.scores),
        "pinned": notes.is_pinned,
        "rules": notes.rules and notes.rules.as_fields(),
    }
    with names.new_save() as own:
        name, scratch = names.notes_file(own), names.scratch_file(own, "notes")
        folder.publish(name, manifest.seal(pack(fields)), replace=True, scratch=scratch)
    folder.delete(notes.files)
    if manifest.NAME not in folder.names():  # The step was deleted meanwhile.
        folder.delete([name])
        folder.remove_if_empty()


def _checked(fields: dict[str, Any]) -> tuple[str, Notes]:
    scores = {name: (turn, value) for name, (turn, value) in fields["scores"].items()}
    for name, (turn, value) in scores.items():
        is_turn = type(turn) is int and 0 < turn < LAST_TURN
        require(type(name) is str and is_turn and type(value) is float, "a score")
    rules = fields["rules"] and StoredRules.from_fields(fields["rules"])
    return fields["first_save"], Notes(scores, fields["pinned"] is True, rules or None)
