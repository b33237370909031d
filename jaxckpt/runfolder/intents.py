"""Changes to a run that are under way. Each is an empty file beside those of the journal.

The file is made before the change begins, and goes once nothing of it is left to clear up. So it
tells other processes to keep off a step, and after a kill it proves whose the remains are.
"""

import re
import time
from typing import Literal, NamedTuple, cast

from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.stores import names
from jaxckpt.stores.base import Entry

Change = Literal["saving", "trimming", "deleting"]

_INTENT_FILE = re.compile(rf"\.(saving|trimming|deleting)-([0-9]{{1,19}})-({names.SAVE.pattern})")


class Intent(NamedTuple):
    """A save, a trim or a deletion that is under way, as an empty file in the journal's folder.

    The file is made before the change begins, and goes once nothing of it is left to clear up. So
    it tells other processes to keep off a step. After a kill, it proves that the half-written or
    half-deleted files in that step's folder are the run's own debris, which may be removed.

    Attributes:
        name: A unique name that includes the machine and the process, as a save's name does. The
            files that a save or a trim writes start with it.
        since: When it began, by the store's clock.
    """

    action: Change
    step: int
    name: str
    since: float = 0.0

    @property
    def file(self) -> str:
        """The name of its file."""
        return f".{self.action}-{self.step}-{self.name}"

    @property
    def is_alive(self) -> bool:
        """Whether the process that declared it may still be making the change."""
        return _may_be_alive(self.name, self.since)


def is_writer_alive(file: str, entry: Entry) -> bool:
    """Tell whether the process that wrote a temporary file, such as a hold, may still need it."""
    return _may_be_alive(names.save_of(file) or "", entry.modified)


def _may_be_alive(name: str, since: float) -> bool:
    """Tell whether some work may still run. On another machine, it counts as running for a day."""
    return not names.has_ended(name) and time.time() - since < ABANDONED_AFTER


def parse_intent(file: str, entry: Entry) -> Intent | None:
    """Return the intent that a file stands for, if it stands for one."""
    match = _INTENT_FILE.fullmatch(file)
    if match is None or entry.is_folder:
        return None
    return Intent(cast(Change, match[1]), int(match[2]), match[3], entry.modified)
