"""What a run knows of its folder between two saves, so that a save costs the same in a long run."""

import dataclasses
from collections.abc import Mapping, Set
from dataclasses import dataclass

from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.settings import Best
from jaxckpt.runfolder.steps import Step
from jaxckpt.stores import Store

NAMES_FOR_EACH_SAVE = 500
"""A folder is listed so seldom that a save reads no more of its names than this, on average."""


@dataclass(frozen=True)
class Ledger:
    """What one pass leaves for the next, so that a run's steps are read only once.

    Attributes:
        names: The entries of the folder that are accounted for. None names a later step.
        steps: The sound steps whose fate is still open, or that bear on that of others.
        unsettled: The steps that are damaged, unfinished or out of reach, and may not stay so.
        best: The stored `keep_best`, under which `steps` were chosen.
        is_current: Whether the folder held only `names` when the step's save began.
        unlisted: How many saves have gone by without a listing of the folder.
    """

    journal: Journal
    names: Set[str]
    steps: Mapping[int, Step]
    unsettled: frozenset[int]
    best: Best | None
    is_current: bool = False
    unlisted: int = 0

    def if_current(self, run: Store, step: int) -> "Ledger | None":
        """Return the ledger for a step's save, unless somebody else has added to the folder.

        Between the listings of a large folder, the journal shows another job's saves.
        """
        may_skip = self.unlisted < len(self.names) // NAMES_FOR_EACH_SAVE
        if may_skip and not (self.journal.may_lack_saves() or run.child(str(step)).kind()):
            return dataclasses.replace(self, is_current=True, unlisted=self.unlisted + 1)
        if not (names := run.names()) <= self.names:
            return None
        return dataclasses.replace(self, names=names, is_current=True, unlisted=0)
