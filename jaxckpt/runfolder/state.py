"""`RunState`: what a run's folder holds, compared with what its journal says that it should.

Other processes change the folder while it is read, and nothing is locked. Two orders make that
safe. A step is in the journal only once it is durable, and its deletion is there before it starts.
So a step is called lost only if the journal expects it both before and after it was looked for.
"""

import contextlib
import dataclasses
import enum
import heapq
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.shared.step_names import StepName
from jaxckpt.runfolder import damage_marks, losses, settings
from jaxckpt.runfolder.journal import FOLDER, Journal
from jaxckpt.runfolder.listing import Listing
from jaxckpt.runfolder.settings import RunSettings, StoredRules
from jaxckpt.runfolder.steps import Kind, Step, opened
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry
from jaxckpt.threads import run_all

NAMES_FOR_EACH_SAVE = 500
"""A folder is listed so seldom that a save reads no more of its names than this, on average."""
SETTLED_AFTER = 5.0
"""The seconds after which a folder's time is sure to differ from that of its next change."""
_ATTEMPTS, _ATTEMPTS_FOR_OLDER_STEPS = 100, 4

NO_KINDS = frozenset[Kind]()
OURS = frozenset({Kind.OWN})
OURS_AND_ORBAXS = frozenset({Kind.OWN, Kind.ORBAX})


class Reach(enum.Enum):
    """Which entries a refresh looks into. It always reads the journal and the settings."""

    JOURNAL = "none"
    NEWEST = "those from the top down to the newest readable step"
    CHANGES = "those of NEWEST, and all whose names are new"
    IF_CHANGED = "those of CHANGES, and none while nobody else has added or removed a step"
    UNRECORDED = "those of NEWEST, and all that the journal does not speak for"
    ALL = "all"


class Newest(NamedTuple):
    """The step that a run would go on from, if there is one, and the entries above it."""

    step: Step | None
    passed: list[Step]


@dataclass(frozen=True, eq=False)
class RunState:
    """What is known of a run's folder. Make one with `RunState.of`, and then `refresh` it.

    Attributes:
        settings: What the settings' file says, or None if that is damaged.
        names: The folder's entries at its last listing.
        highest: The highest number among those that may be steps.
        is_checkpoint: Whether the folder is itself one checkpoint.
        steps: The entries that have been looked into, by name, each as it was then.
        maybe_lost: The last step of a journal of version 1, if it has no manifest and lies above
            every step that has one. That version recorded no deletions.
        unlisted: How many refreshes have gone by without a listing.
    """

    store: Store
    journal: Journal
    settings: RunSettings | None = field(default_factory=RunSettings)
    names: Set[str] = frozenset()
    highest: int = -1
    is_checkpoint: bool = False
    steps: Mapping[str, Step] = field(default_factory=dict)
    maybe_lost: int | None = None
    unlisted: int = 0

    @classmethod
    def of(cls, store: Store) -> "RunState":
        """Return the state of a folder of which nothing has been read yet."""
        return cls(store, Journal(store.child(FOLDER)))

    def refresh(
        self,
        reach: Reach = Reach.NEWEST,
        opens: Set[Kind] = OURS,
        *,
        until: Callable[[Step], bool] = lambda _: True,
        damaged: Mapping[str, CorruptError] = {},
    ) -> "RunState":
        """Return what the folder holds now. What has not changed is not read again.

        Args:
            reach: Which entries to look into. Others stay as they were last seen.
            opens: The kinds of steps whose metrics are read.
            until: Go on below the newest step, until this holds for a readable one.
            damaged: The steps that the caller has failed to read, by name.

        Raises:
            NotADirectoryError: The path is a file.
        """
        state = self
        if reach in (Reach.JOURNAL, Reach.IF_CHANGED):
            state = self.with_journal(self.journal.read_again())
            if reach is Reach.JOURNAL:
                return state
            if (unchanged := state._if_nothing_is_new()) is not None:
                return unchanged
        for attempt in range(_ATTEMPTS):
            survey = _Survey(state, Listing(self.store, _list(self.store, reach)), opens, damaged)
            found = survey.run(reach, until)
            has_stale_rest = survey.has_missed_older and attempt < _ATTEMPTS_FOR_OLDER_STEPS
            if not survey.may_lack_newest and not has_stale_rest:
                return found
            state = dataclasses.replace(found, names=self.names)
        raise ReplacedError(f"The steps of {self.store} changed each time that they were listed.")

    def look_into(self, names: Iterable[str], opens: Set[Kind] = OURS) -> "RunState":
        """Return the state with some of our own step names looked into anew. Nothing is listed."""
        wanted = list(dict.fromkeys(names))
        if not wanted:
            return self
        return _Survey(self, Listing(self.store, {}), opens, {}).run_on(wanted)

    def _if_nothing_is_new(self) -> "RunState | None":
        """Between the listings of a large folder, the journal shows what other jobs do."""
        news = self.journal.news
        if news is None or any(event.kind != "report" for event in news):
            return None
        if any(intent.action == "saving" for intent in self.journal.intents.values()):
            return None
        if self.unlisted < len(self.names) // NAMES_FOR_EACH_SAVE:
            return dataclasses.replace(self, unlisted=self.unlisted + 1)
        names = self.store.names()
        if not self.steps.keys() <= names <= self.names:
            return None
        return dataclasses.replace(self, names=names, unlisted=0)

    def with_journal(self, journal: Journal) -> "RunState":
        """Return it with another reading of the journal, and the settings that lie beside that."""
        entry, stored = journal.others.get(settings.NAME), self.settings
        if entry is None:
            stored = RunSettings()
        elif entry != self.journal.others.get(settings.NAME) or stored is None:
            stored = settings.read(journal)
        return dataclasses.replace(self, journal=journal, settings=stored)

    def with_step(self, step: Step) -> "RunState":
        """Return it with a step that the caller has just saved."""
        return dataclasses.replace(
            self,
            names=self.names | {FOLDER, step.name},
            highest=max(self.highest, step.number),
            steps={**self.steps, step.name: step},
        )

    def without(self, names: Iterable[str]) -> "RunState":
        """Return it as if some entries had never been looked into."""
        dropped = set(names)
        steps = {name: step for name, step in self.steps.items() if name not in dropped}
        return dataclasses.replace(self, steps=steps)

    def entries(self) -> list[Step]:
        """Return the entries seen so far that are or may be steps, oldest first."""
        found = (step for step in self.steps.values() if step.kind is not Kind.NONE)
        return sorted(found, key=Step.order)

    def numbered(self, number: int) -> list[Step]:
        """Return the entries seen so far that are or may be one step, ours first."""
        found = (s for s in self.steps.values() if s.number == number and s.kind is not Kind.NONE)
        return sorted(found, key=Step.order, reverse=True)

    def newest(self, at_most: int | None = None, ignoring_below: int = 0) -> Newest:
        """Return the newest step that is not known to be damaged, whoever wrote it.

        Args:
            at_most: Leave out the steps above this one.
            ignoring_below: Pass over a step below this one that cannot be looked at.

        Raises:
            OSError, UnsupportedError: What would be that step cannot be looked at.
        """
        passed: list[Step] = []
        for step in reversed(self.entries()):
            if at_most is not None and step.number > at_most:
                continue
            if step.kind is Kind.UNREACHABLE and step.error and step.number >= ignoring_below:
                raise step.error
            if step.is_readable:
                return Newest(step, passed)
            passed.append(step)
        return Newest(None, passed)

    def require_newest_within_reach(self) -> None:
        """Raise the `OSError` of `newest`, for a call that lists steps and names the others."""
        with contextlib.suppress(UnsupportedError):  # A step of a newer format is only named.
            self.newest()

    @property
    def has_settings(self) -> bool:
        """Whether the settings' file is there, and can be read."""
        return self.settings is not None and settings.NAME in self.journal.others

    @property
    def rules(self) -> StoredRules:
        """The rules that the run remembers. A copy without its settings has them in its steps."""
        if self.has_settings and self.settings is not None:
            return self.settings.rules
        carried = (_carried_rules(step) for step in reversed(self.entries()))
        return next((rules for rules in carried if rules is not None), StoredRules())


def _list(store: Store, reach: Reach) -> dict[str, Entry]:
    if reach is not Reach.UNRECORDED or store.path is None:
        return store.list()
    # Hardly any of our own steps will be looked into, and on a disk each entry costs a call.
    names = store.names()
    unseen = dict.fromkeys(filter(str.isdecimal, names), Entry(0, 0.0, is_folder=True))
    return unseen | store.entries(names - unseen.keys())


def _carried_rules(step: Step) -> StoredRules | None:
    rules = step.notes.rules or step.rules
    return None if rules is None or step.is_link else rules


class _Survey:
    """One pass over a folder.

    Attributes:
        may_lack_newest: Whether another process has overtaken it. Its result is then of use only
            to the next pass.
        has_missed_older: Whether some older step was deleted between the listing and the look.
    """

    def __init__(
        self,
        earlier: RunState,
        listing: Listing,
        opens: Set[Kind],
        damaged: Mapping[str, CorruptError],
    ) -> None:
        self._state, self._listing, self._opens, self._damaged = earlier, listing, opens, damaged
        self._looked: dict[str, Step] = {}
        self._settled_before = time.time() - SETTLED_AFTER
        self.may_lack_newest = self.has_missed_older = False

    def run(self, reach: Reach, until: Callable[[Step], bool]) -> RunState:
        """Look into the entries within a reach."""
        earlier, listing = self._state, self._listing
        if FOLDER in listing.entries or earlier.journal.files:
            self._state = earlier.with_journal(earlier.journal.read_again())
        if reach is Reach.ALL:
            listing.list_ahead()
        names = listing.step_names(self._prefix_taken_over)
        wanted, store = self._within(reach, names), listing.store
        if store.path is None:  # Requests gain by waiting together. On a disk, the newest go first.
            run_all(self._look, wanted, store.readers)
        top, above_present = self._walk_down(names, until)
        rest = [name for name in wanted if name not in top]
        older = dict(zip(rest, run_all(self._look, rest, store.readers), strict=True))

        journal = self._state.journal
        found, gone = self._compared(top | older, above_present)
        self.may_lack_newest = not gone.isdisjoint(top) or self._is_listing_stale(top.values())
        self.has_missed_older = not gone.isdisjoint(older)
        kept = {n: step for n, step in earlier.steps.items() if n in names and not step.is_lost}
        return dataclasses.replace(
            self._state,
            names=frozenset(listing.entries),
            highest=next((one.number for one in names.values()), -1),
            is_checkpoint=listing.is_checkpoint,
            steps=_worth_keeping(kept | found),
            maybe_lost=losses.maybe_lost(journal, [found[name] for name in above_present]),
            unlisted=0,
        )

    def run_on(self, names: list[str]) -> RunState:
        """Look into some entries alone. A step that was lost stays so while it is absent."""
        store, known = self._listing.store, self._state.steps
        at_once = 1 if store.path else store.readers  # Only requests gain by waiting together.
        looked = dict(zip(names, run_all(self._look, names, at_once), strict=True))
        found, _ = self._compared(looked, {n for n in names if n in known and known[n].is_lost})
        return dataclasses.replace(self._state, steps=_worth_keeping({**known, **found}))

    def _prefix_taken_over(self) -> str | None:
        newest = None if self._state.has_settings else self._listing.newest_own
        if newest is None:
            return self._state.rules.prefix
        return (_carried_rules(self._opened(newest)) or StoredRules()).prefix

    def _within(self, reach: Reach, names: Mapping[str, StepName]) -> list[str]:
        if reach is Reach.UNRECORDED:
            journal = self._state.journal
            saving = {one.step for one in journal.intents.values() if one.action == "saving"}
            recorded = journal.all_expected().keys() - saving
            return [n for n, one in names.items() if not (one.is_ours and one.number in recorded)]
        if reach in (Reach.CHANGES, Reach.IF_CHANGED):
            return [name for name in names if name not in self._state.names]
        return list(names) if reach is Reach.ALL else []

    def _walk_down(
        self, names: Mapping[str, StepName], until: Callable[[Step], bool]
    ) -> tuple[dict[str, Step], set[str]]:
        """Look into the newest entries, and for the steps among them that the journal expects.

        Returns:
            What it has found, and the names that lie above every step that is there.
        """
        journal, store = self._state.journal, self._listing.store
        top, above_present = dict[str, Step](), set[str]()
        has_met_step = has_met_absent = False
        listed = ((one.number, name) for name, one in names.items())
        recorded = ((number, str(number)) for number in journal.steps_newest_first())
        for number, name in heapq.merge(listed, recorded, key=lambda pair: pair[0], reverse=True):
            expected = journal.expected(number) if name == str(number) else None
            if name in top or (name not in names and expected is None):
                continue
            if name in names or not has_met_absent:  # It may be newer than the listing.
                step = self._look(name)
                has_met_absent |= name not in names and not step.files
            else:
                step = Step(number, name, Kind.NONE, store.child(name))
            top[name] = step
            # A damaged step that the run has left behind says nothing of those below it.
            is_there = losses.judged(journal, step, may_be_lost=False).kind is Kind.DAMAGED
            has_met_step |= step.is_readable or (is_there and expected is not None)
            if not has_met_step:
                above_present.add(name)
            if step.is_readable and until(step):
                break
        return top, above_present

    def _look(self, name: str) -> Step:
        if name not in self._looked:
            self._looked[name] = self._look_anew(name)
        return self._looked[name]

    def _look_anew(self, name: str) -> Step:
        earlier, entry = self._state.steps.get(name), self._listing.entries.get(name)
        if name not in self._damaged and earlier and entry and self._is_unchanged(earlier, entry):
            return earlier
        step = self._listing.look(name)
        if step.kind in self._opens:
            step = self._opened(step)
        if name in self._damaged and step.is_readable:
            return dataclasses.replace(step, kind=Kind.DAMAGED, error=self._damaged[name])
        # A repair need not change a folder's time, so only a sound step is taken to stay as it is.
        is_settled = entry is not None and 0 < entry.modified < self._settled_before
        if is_settled and step.is_readable and step.has_all_files and not step.notes.damaged:
            return dataclasses.replace(step, entry=entry)
        return step

    def _is_unchanged(self, earlier: Step, entry: Entry) -> bool:
        return (
            earlier.entry == entry
            and (earlier.is_open or earlier.kind not in self._opens)
            and not damage_marks.is_noted(earlier.folder, earlier.save)
        )

    def _opened(self, step: Step) -> Step:
        for _ in range(_ATTEMPTS):
            try:
                return opened(step, self._state.steps.get(step.name))
            except FileNotFoundError:
                step = self._listing.look_again(step.name)
                if not step.is_readable:
                    return step
        raise ReplacedError(f"{step.folder} changed each time that it was read. Try again.")

    def _compared(
        self, looked: Mapping[str, Step], may_be_lost: Set[str]
    ) -> tuple[dict[str, Step], set[str]]:
        """Compare the entries that have no manifest with the journal, before and after the look.

        Returns:
            The entries, and the names of those that another process has changed meanwhile.
        """
        before = self._state.journal
        bare = [s for s in looked.values() if s.kind in (Kind.NONE, Kind.UNFINISHED, Kind.FOREIGN)]
        if any(step.saves or before.last_event(step.number) for step in bare):
            self._state = self._state.with_journal(before.read_again())
        after, found, changed = self._state.journal, dict(looked), set[str]()
        for step in bare:
            verdicts = [losses.judged(j, step, step.name in may_be_lost) for j in (before, after)]
            if losses.has_moved_on(before, after, step.number):
                found[step.name] = dataclasses.replace(step, kind=Kind.NONE)
                changed.add(step.name)
            else:
                found[step.name] = min(verdicts, key=losses.severity)
        return found, changed

    def _is_listing_stale(self, top: Collection[Step]) -> bool:
        """Tell whether steps have come and gone under a writer that may keep no journal."""
        has_vanished = any(step.kind is Kind.NONE and not step.files for step in top)
        is_doubtful = has_vanished or not any(step.is_readable for step in top)
        return bool(top) and is_doubtful and self._listing.has_other_steps_now()


def _worth_keeping(steps: Mapping[str, Step]) -> dict[str, Step]:
    """Leave out what is no step, unless it has files of ours to clear."""
    return {n: step for n, step in steps.items() if step.kind is not Kind.NONE or step.litter}
