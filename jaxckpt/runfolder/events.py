"""What the journal records, and the bytes of its files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxckpt.formats.native import manifest
from jaxckpt.formats.shared.step_names import LAST_STEP
from jaxckpt.tree.encoding import require
from jaxckpt.tree.values import pack

JOURNAL_VERSION = 2
LAST_TURN = 10**18 - 2
"""The highest turn that is read. The one after it still fits the 18 digits in a file's name."""

EVENT_KINDS = ("found", "save", "report", "lost", "delete", "rewind")
"""Events of one turn follow each other in this order."""


class Event(NamedTuple):
    """One thing that has happened in a run.

    Attributes:
        turn: Its place in the order of events. Writers share no clock, so each takes one more than
            the highest turn that it has seen. Two writers may take the same turn.
        kind: A job has made a step durable (`save`), or has come across one that the journal lacks
            (`found`). A score has come (`report`). A step is about to go (`delete`), or the user
            has accepted that it is `lost`. The history of all later steps ends (`rewind`).
        first_save: Which weights it concerns, or empty if none. Every save has a unique name, and
            weights are known by that of the save which first stored them. So a step that is saved
            again with other weights can be told from one that has only been trimmed. For a
            `delete`, this holds the names of the saves whose files go, with spaces between them.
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

    @property
    def key(self) -> tuple[int, str, int, str]:
        """The fields that tell nearly all events apart, and are cheap to compare."""
        return self[:4]


def encode_events(events: Sequence[Event]) -> bytes:
    """Return the content of a file of the journal."""
    return manifest.seal(pack(events), JOURNAL_VERSION)


def decode_events(data: bytes, where: str) -> list[Event]:
    """Return the events in a file of any version, or raise a `CheckpointError`."""
    return manifest.decode_sealed(data, where, _events_from_rows, JOURNAL_VERSION)


def _events_from_rows(rows: Iterable[Any]) -> list[Event]:
    # A row of version 1 lacks the last field, `by`.
    events = [Event._make(row if len(row) == 6 else (*row, None)) for row in rows]
    for turn, kind, step, first_save, metrics, by in events:
        has_turn = type(turn) is int and 0 < turn <= LAST_TURN
        has_step = type(step) is int and -1 <= step <= LAST_STEP
        has_names = type(first_save) is str and (by is None or type(by) is str)
        require(has_turn and has_step and has_names and kind in EVENT_KINDS, "an event")
        for name, value in metrics.items():
            if type(name) is not str or type(value) is not float:
                require(False, "a metric")
    return events
