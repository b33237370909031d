"""What protects a step and came after its save, kept in the step's own folder.

The journal and the settings know all of it too. But they are hidden, and so a copy may lack them.
"""

import dataclasses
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
    """What protects a step and came after its save, kept in files in the step's own folder.

    The journal and the settings know all of it too. But they are hidden, so `cp -r run/*` leaves
    them behind. Like the journal, the notes are the union of files that never change.

    Attributes:
        is_pinned: Whether it stays because a rule that has been replaced was keeping it.
        rules: The run's rules, if they are no longer those in its manifest.
        files: The files that they were read from, which new notes replace.
        damaged: The files that cannot be read.
    """

    scores: Scores = field(default_factory=dict)
    is_pinned: bool = False
    rules: StoredRules | None = None
    files: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()


def latest_scores(first: Scores, second: Scores) -> Scores:
    """Return the later report of each metric. A tie goes to the first."""
    scores = dict(first)
    for name, (turn, value) in second.items():
        if name not in scores or turn > scores[name][0]:
            scores[name] = turn, value
    return scores


def read_notes(folder: Store, listed: Iterable[str], first_save: str) -> Notes:
    """Return the notes on some weights, among the files of their folder.

    Raises:
        FileNotFoundError: A file has been replaced since it was listed.
    """
    union = Notes()
    files = []
    damaged = []
    for name in sorted(filter(names.is_notes, listed)):
        try:
            subject, notes = manifest.decode_sealed(folder.get(name), name, _decode_notes)
        except (CheckpointError, PermissionError):
            damaged.append(name)
            continue
        files.append(name)
        if subject == first_save:  # Other notes are about weights that have been replaced.
            union = Notes(
                scores=latest_scores(union.scores, notes.scores),
                is_pinned=union.is_pinned or notes.is_pinned,
                rules=notes.rules or union.rules,
            )
    return dataclasses.replace(union, files=tuple(files), damaged=tuple(damaged))


def write_notes(folder: Store, first_save: str, notes: Notes) -> None:
    """Store notes in place of those that they were read from."""
    fields = {
        "first_save": first_save,
        "scores": dict(notes.scores),
        "pinned": notes.is_pinned,
        "rules": None if notes.rules is None else notes.rules.as_fields(),
    }
    with names.new_save() as own:
        name = names.notes_file(own)
        scratch = names.scratch_file(own, "notes")
        folder.publish(name, manifest.seal(pack(fields)), replace=True, scratch=scratch)
    folder.delete(notes.files)
    if manifest.NAME not in folder.names():  # The step was deleted meanwhile.
        folder.delete([name])
        folder.remove_if_empty()


def _decode_notes(fields: dict[str, Any]) -> tuple[str, Notes]:
    scores = {name: (turn, value) for name, (turn, value) in fields["scores"].items()}
    for name, (turn, value) in scores.items():
        is_turn = type(turn) is int and 0 < turn < LAST_TURN
        require(type(name) is str and is_turn and type(value) is float, "a score")
    rules = StoredRules.from_fields(fields["rules"]) if fields["rules"] else None
    return fields["first_save"], Notes(scores, fields["pinned"] is True, rules)
