"""The record in a run's folder that says which steps on the hosts' own disks belong to the run.

A host may be away while its run is rewound, deleted or carried on from an older step. Its local
steps then look as sound as ever. So they count only if the durable folder vouches for them.

An *attempt* is what one job saves, from its first save after a resume or a rewind. It numbers its
local saves. The run's *line* is the attempts whose saves lead up to its present state. Each attempt
stores the line anew before it saves anything, and leaves out what it has passed over.
"""

from typing import Any, NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.native import manifest
from jaxckpt.runfolder.journal import Journal
from jaxckpt.tree.encoding import pack, require

FILE = ".attempts"
OPEN_ENDED = 2**62
"""The `last` of the attempt that is still saving."""


class Attempt(NamedTuple):
    """The local saves of one attempt that belong to the line.

    Attributes:
        name: It is random, and is part of the name of each of those saves.
        first: The number of the first that belongs.
        last: The number of the last.
        turn: The journal's turn when it began. A step that is deleted from then on is not used.
    """

    name: str
    first: int
    last: int
    turn: int


class Line(NamedTuple):
    """What a run with a local tier has stored. It is plain data.

    Attributes:
        run: The run's identity, which is random. A folder that is made anew gets another.
        writer: The attempt that has stored this, or the empty string after a rewind.
        attempts: Those whose local steps may be used, oldest first.
    """

    run: str
    writer: str = ""
    attempts: tuple[Attempt, ...] = ()

    @classmethod
    def from_fields(cls, fields: Any) -> "Line":
        """Return a line that was packed and unpacked. Malformed data raises a builtin error."""
        run, writer, rows = fields
        attempts = tuple(Attempt(*row) for row in rows)
        require(type(run) is str and type(writer) is str, "a name")
        for name, *numbers in attempts:
            require(type(name) is str and all(type(n) is int for n in numbers), "an attempt")
        return cls(run, writer, attempts)

    def rank(self, attempt: str, number: int) -> tuple[int, int] | None:
        """Return what sorts the line's local saves by age, or None for one that is not on it."""
        for position, (name, first, last, _) in enumerate(self.attempts):
            if name == attempt and first <= number <= last:
                return position, number
        return None

    def up_to(self, rank: tuple[int, int]) -> tuple[Attempt, ...]:
        """Return the attempts that lead to one local save, without anything that came after it."""
        position, number = rank
        return (*self.attempts[:position], self.attempts[position]._replace(last=number))


def read_line(journal: Journal) -> Line | None:
    """Return the line that is listed beside a journal, or None if it is absent or damaged."""
    if FILE not in journal.others:
        return None
    try:
        return manifest.decode_sealed(journal.folder.get(FILE), FILE, Line.from_fields)
    except (FileNotFoundError, CheckpointError):
        return None


def write_line(journal: Journal, line: Line) -> None:
    """Replace the line in one step."""
    journal.publish(FILE, manifest.seal(pack(line)))
