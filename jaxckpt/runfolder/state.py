"""`RunState`: what a run's folder holds, compared with what its journal says that it should.

Other processes change the folder while it is read, and nothing is locked. Two orders make that
safe. A step is in the journal only once it is durable, and its deletion is there before it starts.
So a step is called lost only if the journal expects it both before and after it was looked for.

Reading a state changes nothing. Where a kill or a copy has left the journal or a step's notes
behind the other, a writer makes that good with the functions at the end of this file.
"""

import contextlib
import dataclasses
import enum
import heapq
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxckpt.errors import CorruptError, ExistsError, ReplacedError, UnsupportedError
from jaxckpt.formats.conventions.step_names import StepName
from jaxckpt.native import manifest
from jaxckpt.runfolder.journal import (
    FOLDER,
    SETTINGS_FILE,
    Event,
    Journal,
    RunSettings,
    StoredRules,
    read_settings,
)
from jaxckpt.runfolder.steps import (
    Kind,
    Listing,
    Step,
    is_damage_noted,
    latest_scores,
    open_step,
    recorded_scores,
    refuse_dead_link,
    score_values,
    scores_of,
    write_notes,
)
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry
from jaxckpt.stores.names import LOCAL_RUN, LOCAL_STEP
from jaxckpt.tree.encoding import pack

NAMES_FOR_EACH_SAVE = 500
"""A folder is listed so seldom that a save reads no more of its names than this, on average."""
SETTLED_AFTER = 5.0
"""The seconds after which a folder's time is sure to differ from that of its next change."""
_ATTEMPTS = 100
_ATTEMPTS_FOR_OLDER_STEPS = 4
"""How often a folder is read again because a step other than the newest went meanwhile."""
NO_KINDS: frozenset[Kind] = frozenset()
OURS = frozenset({Kind.OWN})
OURS_AND_ORBAXS = frozenset({Kind.OWN, Kind.ORBAX})
_WITHOUT_MANIFEST = (Kind.NONE, Kind.UNFINISHED, Kind.FOREIGN)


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
        until: Callable[[Step], bool] | None = None,
        damaged: Mapping[str, CorruptError] = {},
    ) -> "RunState":
        """Return what the folder holds now. What has not changed is not read again.

        Args:
            reach: Which entries to look into. Others stay as they were last seen.
            opens: The kinds of steps whose metrics are read.
            until: If given, go on below the newest readable step, down to one for which it holds.
            damaged: The steps that the caller has failed to read, by name.

        Raises:
            NotADirectoryError: The path is a file.
        """
        state = self
        if reach in (Reach.JOURNAL, Reach.IF_CHANGED):
            state = self.with_journal(self.journal.read_again())
            if reach is Reach.JOURNAL:
                return state
            unchanged = state._if_nothing_is_new()
            if unchanged is not None:
                return unchanged
        for attempt in range(_ATTEMPTS):
            survey = _Survey(state, Listing(self.store, _list(self.store, reach)), opens, damaged)
            surveyed = survey.run(reach, until)
            has_stale_rest = survey.has_missed_older and attempt < _ATTEMPTS_FOR_OLDER_STEPS
            if not survey.may_lack_newest and not has_stale_rest:
                return surveyed
            # With the old names, the next pass again takes the new entries for new.
            state = dataclasses.replace(surveyed, names=self.names)
        raise ReplacedError(f"The steps of {self.store} changed each time that they were listed.")

    def look_into(self, names: Iterable[str], opens: Set[Kind] = OURS) -> "RunState":
        """Return the state with some of our own steps read anew, without listing the run."""
        wanted = list(dict.fromkeys(names))
        if not wanted:
            return self
        return _Survey(self, Listing(self.store, {}), opens, {}).run_on(wanted)

    def _if_nothing_is_new(self) -> "RunState | None":
        """Return the state if no other process has added or removed a step, and otherwise None.

        A large folder is listed only now and then. In between, the journal has to show that.
        """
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
        entry = journal.others.get(SETTINGS_FILE)
        stored = self.settings
        if entry is None:
            stored = RunSettings()
        elif entry != self.journal.others.get(SETTINGS_FILE) or stored is None:
            stored = read_settings(journal)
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
        steps = (step for step in self.steps.values() if step.kind is not Kind.NONE)
        return sorted(steps, key=Step.order)

    def numbered(self, number: int) -> list[Step]:
        """Return the entries seen so far that are or may be one step, ours first."""
        steps = (
            step
            for step in self.steps.values()
            if step.number == number and step.kind is not Kind.NONE
        )
        return sorted(steps, key=Step.order, reverse=True)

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
        """Raise an `OSError` if the newest step cannot be looked at."""
        # A step in a newer version of the format must not stop a call that only lists steps.
        with contextlib.suppress(UnsupportedError):
            self.newest()

    @property
    def has_settings(self) -> bool:
        """Whether the settings' file is there, and can be read."""
        return self.settings is not None and SETTINGS_FILE in self.journal.others

    @property
    def rules(self) -> StoredRules:
        """The rules that the run remembers. A copy without its settings has them in its steps."""
        if self.has_settings and self.settings is not None:
            return self.settings.rules
        carried = (_carried_rules(step) for step in reversed(self.entries()))
        return next((rules for rules in carried if rules is not None), StoredRules())


def open_run(
    state: RunState,
    reach: Reach = Reach.NEWEST,
    opens: Set[Kind] = OURS,
    *,
    until: Callable[[Step], bool] | None = None,
    damaged: Mapping[str, CorruptError] = {},
) -> RunState:
    """Do what `RunState.refresh` does, for a path that must be a run's, or become one."""
    run = state.store
    try:
        state = state.refresh(reach, opens, until=until, damaged=damaged)
    except NotADirectoryError:
        raise ExistsError(f"{run} is a file, and a run is a folder. Choose another path.") from None
    if reach is Reach.JOURNAL:
        return state
    if not any(step.is_readable for step in state.steps.values()):
        refuse_local_folder(run, state.names)
    if not state.names and run.path is not None:  # A missing mount must not pass for a new run.
        for folder in (run.path, *run.path.parents):
            refuse_dead_link(str(folder))
    if state.is_checkpoint and not any(step.is_readable for step in state.steps.values()):
        raise ExistsError(
            f"{run} is one checkpoint, and a run is a folder of them. Read it with "
            "jaxckpt.restore, and give the run a folder of its own."
        )
    return state


def is_local_folder(store: Store, entries: Collection[str]) -> bool:
    """Tell whether a folder with some entries is a run's `local`, or a run or a step in one."""
    if store.path is None or FOLDER in entries or manifest.NAME in entries:
        return False
    name = os.path.basename(os.path.realpath(store.path))
    if LOCAL_RUN.fullmatch(name) or LOCAL_STEP.fullmatch(name):
        return store.path.is_dir()
    return any(map(LOCAL_RUN.fullmatch, entries))


def refuse_local_folder(store: Store, entries: Collection[str]) -> None:
    """Raise if a folder that is taken for a checkpoint or a run is of the local tier."""
    if is_local_folder(store, entries):
        raise UnsupportedError(
            f"{store} is a run's local folder, or lies in one. It has one host's parts of some "
            "steps, and is neither a checkpoint nor a durable folder. "
            "Run(folder, local=...).resume reads it, and jaxckpt ls on it names that folder."
        )


def rival_step(state: RunState, position: int, own_saves: Set[str]) -> int | None:
    """Return the newest step that another job has saved since the journal was last `watched`.

    Args:
        position: The step that this job last saved, resumed or rewound to.
        own_saves: The first saves that are this job's.
    """
    journal = state.journal
    numbers = []
    for event in journal.news or ():
        if event.kind == "save" and event.first_save not in own_saves:
            expected = journal.expected(event.step)
            if expected is not None and expected.first_save == event.first_save:
                numbers.append(event.step)
    # A job records its step only after the commit, and may be killed in between.
    for intent in journal.intents.values():
        if intent.action == "saving" and intent.step >= position and intent.name not in own_saves:
            step = state.look_into([str(intent.step)]).steps.get(str(intent.step))
            if step and step.kind is Kind.OWN and step.first_save == intent.name:
                numbers.append(intent.step)
    return max(numbers, default=None)


def damaged_records(state: RunState) -> dict[str, range]:
    """Return each file of the journal or of notes that cannot be read, with its steps."""
    files = {}
    for name, steps in state.journal.damaged.items():
        files[state.journal.folder.child(name).location.rstrip("/")] = steps
    for step in state.steps.values():
        for name in step.notes.damaged:
            files[step.folder.child(name).location] = range(step.number, step.number + 1)
    return files


# --- Reading the folder ---


def _list(store: Store, reach: Reach) -> dict[str, Entry]:
    if reach is not Reach.UNRECORDED or store.path is None:
        return store.list()
    # Hardly any of our own steps will be looked into, and on a disk each entry costs a call.
    names = store.names()
    unseen = dict.fromkeys(filter(str.isdecimal, names), Entry(0, 0.0, is_folder=True))
    return unseen | store.entries(names - unseen.keys())


def _carried_rules(step: Step) -> StoredRules | None:
    """Return the rules that a step carries. Those behind a link are another run's."""
    rules = step.notes.rules or step.rules
    return None if rules is None or step.is_link else rules


class _Survey:
    """One pass over a folder.

    Attributes:
        may_lack_newest: Whether another process has changed the newest steps during the pass. Its
            result is then of use only as the start of the next pass.
        has_missed_older: Whether some older step was deleted between the listing and the look.
    """

    def __init__(
        self,
        earlier: RunState,
        listing: Listing,
        opens: Set[Kind],
        damaged: Mapping[str, CorruptError],
    ) -> None:
        self._state = earlier
        self._listing = listing
        self._opens = opens
        self._damaged = damaged
        self._looked: dict[str, Step] = {}
        self._settled_before = time.time() - SETTLED_AFTER
        self.may_lack_newest = False
        self.has_missed_older = False

    def run(self, reach: Reach, until: Callable[[Step], bool] | None) -> RunState:
        """Look into the entries within a reach."""
        earlier = self._state
        listing = self._listing
        store = listing.store
        if FOLDER in listing.entries or earlier.journal.files:
            self._state = earlier.with_journal(earlier.journal.read_again())
        if reach is Reach.ALL:
            listing.list_ahead()
        names = listing.step_names(self._prefix_taken_over)
        wanted = self._within(reach, names)
        if store.path is None:
            # In a bucket, it saves time to send all requests at once. `_look` keeps the answers.
            run_all(self._look, wanted, store.readers)
        top, above_present = self._walk_down(names, until)
        rest = [name for name in wanted if name not in top]
        older = dict(zip(rest, run_all(self._look, rest, store.readers), strict=True))

        journal_before = self._state.journal
        judged, changed = self._compare_with_journal(top | older, above_present)
        self.may_lack_newest = not changed.isdisjoint(top) or self._is_listing_stale(top.values())
        self.has_missed_older = not changed.isdisjoint(older)
        still_listed = {
            name: step for name, step in earlier.steps.items() if name in names and not step.is_lost
        }
        return dataclasses.replace(
            self._state,
            names=frozenset(listing.entries),
            highest=next((parsed.number for parsed in names.values()), -1),
            is_checkpoint=listing.is_checkpoint,
            steps=_worth_keeping(still_listed | judged),
            maybe_lost=_find_maybe_lost(journal_before, [judged[name] for name in above_present]),
            unlisted=0,
        )

    def run_on(self, names: list[str]) -> RunState:
        """Look into some entries alone. A step that was lost stays so while it is absent."""
        store = self._listing.store
        known = self._state.steps
        at_once = 1 if store.path else store.readers  # Threads pay off only for a bucket.
        looked = dict(zip(names, run_all(self._look, names, at_once), strict=True))
        lost = {name for name in names if name in known and known[name].is_lost}
        judged, _ = self._compare_with_journal(looked, lost)
        return dataclasses.replace(self._state, steps=_worth_keeping({**known, **judged}))

    def _prefix_taken_over(self) -> str | None:
        """Return the stored `prefix`. A copy without its settings has it in its newest step."""
        newest = None if self._state.has_settings else self._listing.newest_own
        if newest is None:
            return self._state.rules.prefix
        return (_carried_rules(self._opened(newest)) or StoredRules()).prefix

    def _within(self, reach: Reach, names: Mapping[str, StepName]) -> list[str]:
        """Return the entries that a reach asks for, beside the newest ones."""
        if reach is Reach.UNRECORDED:
            journal = self._state.journal
            intents = journal.intents.values()
            saving = {intent.step for intent in intents if intent.action == "saving"}
            recorded = journal.all_expected().keys() - saving
            return [
                name
                for name, parsed in names.items()
                if not (parsed.is_ours and parsed.number in recorded)
            ]
        if reach in (Reach.CHANGES, Reach.IF_CHANGED):
            return [name for name in names if name not in self._state.names]
        return list(names) if reach is Reach.ALL else []

    def _walk_down(
        self, names: Mapping[str, StepName], until: Callable[[Step], bool] | None
    ) -> tuple[dict[str, Step], set[str]]:
        """Go down to the newest readable step, through all that is listed or that is expected.

        Returns:
            The entries on the way, and the names of those that lie above every step that is there.
        """
        journal = self._state.journal
        top: dict[str, Step] = {}
        above_present: set[str] = set()
        has_met_step = False
        has_met_absent = False
        listed = ((parsed.number, name) for name, parsed in names.items())
        recorded = ((number, str(number)) for number in journal.steps_newest_first())
        for number, name in heapq.merge(listed, recorded, key=lambda pair: pair[0], reverse=True):
            is_expected = name == str(number) and journal.expected(number) is not None
            if name in top or (name not in names and not is_expected):
                continue
            # An expected step that is not listed may have been saved since the listing. Once one
            # has turned out to be absent, the listing is believed for those below it.
            if name in names or not has_met_absent:
                step = self._look(name)
                if name not in names and not step.files:
                    has_met_absent = True
            else:
                step = Step(number, name, Kind.NONE, self._listing.store.child(name))
            top[name] = step
            # A damaged step counts as there, unless the run has since gone on from an older one.
            is_damaged = _judge_step(journal, step, may_be_lost=False).kind is Kind.DAMAGED
            if step.is_readable or (is_damaged and is_expected):
                has_met_step = True
            if not has_met_step:
                above_present.add(name)
            if step.is_readable and (until is None or until(step)):
                break
        return top, above_present

    def _look(self, name: str) -> Step:
        if name not in self._looked:
            self._looked[name] = self._look_anew(name)
        return self._looked[name]

    def _look_anew(self, name: str) -> Step:
        earlier = self._state.steps.get(name)
        entry = self._listing.entries.get(name)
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
            and not is_damage_noted(earlier.folder, earlier.save)
        )

    def _opened(self, step: Step) -> Step:
        """Open a step, and start again if another process replaces its files meanwhile."""
        for _ in range(_ATTEMPTS):
            try:
                return open_step(step, self._state.steps.get(step.name))
            except FileNotFoundError:
                step = self._listing.look_again(step.name)
                if not step.is_readable:
                    return step
        raise ReplacedError(f"{step.folder} changed each time that it was read. Try again.")

    def _compare_with_journal(
        self, looked: Mapping[str, Step], may_be_lost: Set[str]
    ) -> tuple[dict[str, Step], set[str]]:
        """Judge the entries that have no manifest by the journal, before and after the look.

        The milder of the two verdicts holds, since a save or a deletion may have been under way.

        Returns:
            All the entries, and the names of those that another process has changed meanwhile.
        """
        before = self._state.journal
        bare = [step for step in looked.values() if step.kind in _WITHOUT_MANIFEST]
        if any(step.saves or before.last_event(step.number) for step in bare):
            self._state = self._state.with_journal(before.read_again())
        after = self._state.journal
        judged = dict(looked)
        changed: set[str] = set()
        for step in bare:
            verdict_before = _judge_step(before, step, step.name in may_be_lost)
            verdict_after = _judge_step(after, step, step.name in may_be_lost)
            if _has_moved_on(before, after, step.number):
                judged[step.name] = dataclasses.replace(step, kind=Kind.NONE)
                changed.add(step.name)
            else:
                judged[step.name] = min(verdict_before, verdict_after, key=_severity)
        return judged, changed

    def _is_listing_stale(self, top: Collection[Step]) -> bool:
        """Tell whether steps have come and gone under a writer that may keep no journal."""
        has_vanished = any(step.kind is Kind.NONE and not step.files for step in top)
        is_doubtful = has_vanished or not any(step.is_readable for step in top)
        return bool(top) and is_doubtful and self._listing.has_other_steps_now()


def _worth_keeping(steps: Mapping[str, Step]) -> dict[str, Step]:
    """Leave out what is no step, unless it has files of ours to clear."""
    return {name: step for name, step in steps.items() if step.kind is not Kind.NONE or step.litter}


# --- What it means that a step has no manifest ---


def _judge_step(journal: Journal, step: Step, may_be_lost: bool) -> Step:
    """Return an entry without a manifest as what the journal shows it to be.

    It is damaged if the run had saved it whole, and debris if an intent accounts for its files.
    Any other entry is returned as it is.

    Args:
        may_be_lost: Whether it lies above every step that is there. Only then is its absence a
            loss, since users may remove an older step by hand.
    """
    if step.kind not in _WITHOUT_MANIFEST or step.name != str(step.number):
        return step
    saves = step.saves
    last = journal.last_event(step.number)
    accounted_for = {name for name, intent in journal.intents.items() if intent.step == step.number}
    if last is not None and journal.deleter_of(step.number) is not None:
        accounted_for.update(last.first_save.split())
    is_debris = saves <= accounted_for
    is_expected = journal.expected(step.number) is not None
    # A journal of version 1 recorded no deletions, so its events prove no loss.
    if last is not None and last.is_durable and last.by is not None:
        if saves and (is_expected or last.first_save in saves or not is_debris):
            return _as_damaged(
                step,
                f"{step.folder} has lost its {manifest.NAME}: the run had saved it whole. If the "
                "run is a copy, finish the copy. Otherwise put that file back.",
            )
        if may_be_lost and is_expected:
            lost = _as_damaged(
                step,
                f"{step.folder} is gone: the run had saved it whole, and never deleted it. Put it "
                f"back, or accept its loss with run.delete({step.number}).",
            )
            return dataclasses.replace(lost, is_lost=True)
    return dataclasses.replace(step, is_debris=is_debris) if saves else step


def _as_damaged(step: Step, why: str) -> Step:
    return dataclasses.replace(step, kind=Kind.DAMAGED, error=CorruptError(why))


def _severity(step: Step) -> tuple[bool, bool]:
    """Return what sorts the verdicts of `_judge_step`, the most harmless first."""
    return step.kind is Kind.DAMAGED, not step.is_debris


def _has_moved_on(before: Journal, after: Journal, number: int) -> bool:
    """Tell whether a step was deleted, cut or saved anew between two readings of the journal."""
    was = before.last_event(number)
    now = after.last_event(number)
    if was is None or now is None:
        return False
    is_cut = before.expected(number) is not None and after.expected(number) is None
    return is_cut or was.key != now.key


def _find_maybe_lost(journal: Journal, above_present: Iterable[Step]) -> int | None:
    """Return `RunState.maybe_lost`, given the entries above every step that is there."""
    expected = []
    for step in above_present:
        if step.name == str(step.number) and manifest.NAME not in step.files:
            event = journal.expected(step.number)
            if event is not None:
                expected.append(event)
    last = max(expected, key=lambda event: event.step, default=None)
    return last.step if last is not None and last.by is None else None


# --- Bringing the journal and the steps' notes in line with each other ---


def record_events(state: RunState, events: Sequence[Event]) -> RunState:
    """Make some events durable in the journal."""
    if not events:
        return state
    return dataclasses.replace(state, journal=state.journal.with_events(events))


def missing_events(state: RunState, steps: Iterable[Step]) -> list[Event]:
    """Return what the journal lacks of some steps: those of a copy, or of a job that was killed."""
    journal = state.journal
    turn = journal.next_turn
    events = []
    for step in steps:
        if step.kind is not Kind.OWN or not step.is_open:
            continue
        deleter = journal.deleter_of(step.number)
        if deleter is not None and deleter.is_alive:
            continue
        known = journal.expected(step.number)
        is_known = known is not None and known.by is not None and _describes(known, step)
        if not is_known:
            events.append(Event(turn, "found", step.number, step.first_save, dict(step.metrics)))
        events += _reports_in_notes_alone(state, step)
    return events


def _describes(event: Event, step: Step) -> bool:
    return event.first_save == step.first_save and _are_equal(event.metrics, step.metrics)


def _reports_in_notes_alone(state: RunState, step: Step) -> list[Event]:
    """Return a report of a step's scores, if its notes have some that the journal lacks."""
    if not step.notes.scores:
        return []
    recorded = recorded_scores(state.journal, step.number, step.first_save)
    scores = score_values(latest_scores(recorded, step.notes.scores))
    if _are_equal(scores, score_values(recorded)):
        return []
    return [Event(next_turn_for(state, step), "report", step.number, step.first_save, scores)]


def _are_equal(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    # The packed bytes are compared, since a metric that is NaN does not equal itself.
    return pack(sorted(first.items())) == pack(sorted(second.items()))


def next_turn_for(state: RunState, step: Step) -> int:
    """Return the turn for a new report on a step.

    The journal of a copy may have started anew, so the step's notes can have higher turns.
    """
    return max([state.journal.next_turn, *(turn + 1 for turn, _ in step.notes.scores.values())])


def update_notes(state: RunState, step: Step, *, is_newest: bool = False) -> None:
    """Write into a step's notes what a copy of the run without hidden files would lack of it.

    Args:
        is_newest: Whether such a copy would take the run's rules from this step.
    """
    if step.kind is not Kind.OWN or not step.is_open:
        return
    old = step.notes
    pinned = state.settings.pinned if state.settings else {}
    new = dataclasses.replace(
        old,
        scores=scores_of(state.journal, step),
        is_pinned=old.is_pinned or pinned.get(step.number) == step.first_save,
    )
    if is_newest and state.has_settings and (old.rules or step.rules) != state.rules:
        new = dataclasses.replace(new, rules=state.rules)
    has_same_scores = _are_equal(score_values(new.scores), score_values(old.scores))
    is_unchanged = has_same_scores and new.is_pinned == old.is_pinned and new.rules == old.rules
    if is_unchanged or step.is_link:
        return
    # A step that is read-only cannot be deleted either, so it needs no notes to protect it.
    with contextlib.suppress(PermissionError):
        write_notes(step.folder, step.first_save, new)
