"""Changes to a run that are under way. Each is an empty file beside those of the journal.

The file is made before the change begins, and goes once nothing of it is left to clear up. So it
tells other processes to keep off a step, and after a kill it proves whose the remains are.
"""

import contextlib
import re
import time
from typing import Literal, NamedTuple, cast

from jaxckpt.formats.native.commit import ABANDONED_AFTER
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry

Action = Literal["saving", "trimming", "deleting"]

_NAME = re.compile(rf"\.(saving|trimming|deleting)-([0-9]{{1,19}})-({names.SAVE.pattern})")


class Intent(NamedTuple):
    """One change.

    Attributes:
        name: Who makes it, in the form of a save's name. A save or a trim names its files so.
        since: When it began, by the store's clock.
    """

    action: Action
    step: int
    name: str
    since: float = 0.0

    @property
    def file(self) -> str:
        """The name of its file."""
        return f".{self.action}-{self.step}-{self.name}"

    @property
    def is_alive(self) -> bool:
        """Whether its process may still be at it."""
        return _may_be_alive(self.name, self.since)


def is_needed(file: str, entry: Entry) -> bool:
    """Tell whether the writer of a hold or a draft may still need it."""
    return _may_be_alive(names.save_of(file) or "", entry.modified)


def _may_be_alive(name: str, since: float) -> bool:
    """A process on another machine counts as alive for a day."""
    return not names.has_ended(name) and time.time() - since < ABANDONED_AFTER


def parse(file: str, entry: Entry) -> Intent | None:
    """Return the intent that a file stands for, if it stands for one."""
    match = _NAME.fullmatch(file)
    if match is None or entry.is_folder:
        return None
    return Intent(cast(Action, match[1]), int(match[2]), match[3], entry.modified)


def declare(folder: Store, intent: Intent) -> None:
    """Make an intent's file in the journal's folder, durably. Only its name counts."""
    with contextlib.closing(folder.create(intent.file, 0)) as file:
        file.end()
    folder.sync()
