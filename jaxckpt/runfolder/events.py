"""What the journal records, and the bytes of its files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxckpt.formats.native import manifest
from jaxckpt.formats.shared.step_names import LAST_STEP
from jaxckpt.tree.encoding import require
from jaxckpt.tree.values import pack

VERSION = 2
LAST_TURN = 10**18 - 2

KINDS = ("found", "save", "report", "lost", "delete", "rewind")
"""Events of one turn follow each other in this order."""


class Event(NamedTuple):
    """One thing that has happened in a run.

    Attributes:
        turn: One more than the highest that its writer saw, so it orders the events.
        kind: A job has made a step durable (`save`), or has come across one that the journal lacks
            (`found`). A score has come (`report`). A step is about to go (`delete`), or the user
            has accepted that it is `lost`. The history of all later steps ends (`rewind`).
        first_save: The weights that it concerns, by the name of their first save. Empty if none.
            A `delete` has here the saves whose files go, with spaces between them.
        by: For a `delete`, the name of the intent that carries it out. None in an event of
            version 1, whose writer recorded no deletions.
    """

    turn: int
    kind: Literal["found", "save", "report", "lost", "delete", "rewind"]
    step: int
    first_save: str = ""
    metrics: Mapping[str, float] = {}
    by: str | None = ""

    @property
    def is_durable(self) -> bool:
        """Whether it says that its step was whole in the folder."""
        return self.kind in ("found", "save")


def encode(events: Sequence[Event]) -> bytes:
    """Return the content of a file of the journal."""
    return manifest.seal(pack(events), VERSION)


def decode(data: bytes, where: str) -> list[Event]:
    """Return the events in a file of any version, or raise a `CheckpointError`."""
    return manifest.decode_sealed(data, where, _checked, VERSION)


def _checked(rows: Iterable[Any]) -> list[Event]:
    events = [Event._make(row if len(row) == 6 else (*row, None)) for row in rows]
    for turn, kind, step, first_save, metrics, by in events:
        is_numbered = type(turn) is type(step) is int and 0 < turn <= LAST_TURN
        is_named = type(first_save) is str and (by is None or type(by) is str)
        require(is_numbered and -1 <= step <= LAST_STEP and is_named and kind in KINDS, "an event")
        for name, value in metrics.items():
            if type(name) is not str or type(value) is not float:
                require(False, "a metric")
    return events
