"""The files in which a run remembers what was saved, reported and deleted.

A file never changes, and the journal is the union of all. So any process may add one, and may
replace several by their union, without a lock. A rewind is one more event, and removes none.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxckpt.errors import CheckpointError, ReplacedError
from jaxckpt.formats.shared.step_names import LAST_STEP
from jaxckpt.runfolder import intents
from jaxckpt.runfolder.events import KINDS, Event, decode, encode
from jaxckpt.runfolder.intents import Intent
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.threads import run_all
from jaxckpt.tree.values import pack

FOLDER = ".history"

_NAME = re.compile(r"\.(history|report)-([0-9]{1,18})-([0-9]{1,19})-([0-9]{1,19})-[0-9a-f]{12}")
_FEW_EVENTS, _RATIO = 64, 8
"""A new file takes in each that has few events, or under this many times its own."""
_MOST_REPORTS = 6
"""Where no trainer merges them, a reporter does once there are more files than this."""
_ATTEMPTS = 100

_Rewinds = tuple[tuple[int, int], ...]
"""The step and the turn of each rewind."""


class _File:
    """The events of one file, which can be looked up without going through them."""

    def __init__(self, events: Sequence[Event], size: int, modified: float | None = None) -> None:
        self.events, self._size, self._modified = events, size, modified
        self.rewinds = [(event.step, event.turn) for event in events if event.kind == "rewind"]
        self.fates: dict[int, list[Event]] = {}
        """The saves and deletions of each step."""
        self.reports: dict[int, list[Event]] = {}
        for event in events:
            if event.kind != "rewind":
                index = self.reports if event.kind == "report" else self.fates
                index.setdefault(event.step, []).append(event)
        self._with_metric: dict[tuple[str, _Rewinds], tuple[list[Event], bool]] = {}

    def is_listed_as(self, entry: Entry | None) -> bool:
        """Tell whether a listing shows the file as it was read or written."""
        return (
            entry is not None
            and entry.size == self._size
            and self._modified in (None, entry.modified)
        )

    @functools.cached_property
    def newest_first(self) -> list[int]:
        return sorted(self.fates, reverse=True)

    @functools.cached_property
    def metric_names(self) -> set[str]:
        return {name for event in self.events for name in event.metrics}

    def with_metric(self, name: str, rewinds: _Rewinds) -> tuple[list[Event], bool]:
        """Return the events that tie a metric to weights, and whether any report has the metric.

        Only events that still count do so. They are sorted by step, the newest first.
        """
        if (name, rewinds) not in self._with_metric:
            found = _uncut([event for event in self.events if name in event.metrics], rewinds)
            tied = sorted((e for e in found if e.first_save), key=lambda e: e.step, reverse=True)
            self._with_metric[name, rewinds] = tied, any(e.kind == "report" for e in found)
        return self._with_metric[name, rewinds]


@dataclass(frozen=True, eq=False)
class Journal:
    """A run's journal as it was at one moment.

    Attributes:
        damaged: The files that cannot be read, each with the steps that it may concern.
        intents: The changes that have begun and were not cleared up, by name.
        others: The other files in its folder.
        news: The events that others have added since `watched` was called, if it was.
    """

    folder: Store
    files: Mapping[str, _File] = field(default_factory=dict)
    damaged: Mapping[str, range] = field(default_factory=dict)
    intents: Mapping[str, Intent] = field(default_factory=dict)
    others: Mapping[str, Entry] = field(default_factory=dict)
    news: tuple[Event, ...] | None = None

    def watched(self) -> "Journal":
        """Return it without news, so that later readings collect what is new from now on."""
        return dataclasses.replace(self, news=())

    def read_again(self) -> "Journal":
        """Return what the folder holds now. Only the files that are new are read."""
        known, missed = dict(self.files), set[str]()
        for _ in range(_ATTEMPTS):
            try:
                listed = _list_whole(self.folder)
            except NotADirectoryError:  # Whoever writes there hears of that.
                listed = {}
            except PermissionError:
                return Journal(self.folder, damaged={"": range(LAST_STEP + 1)}, news=self.news)
            if listed is None:
                continue
            own = {name: entry for name, entry in listed.items() if _NAME.fullmatch(name)}
            known = {name: file for name, file in known.items() if file.is_listed_as(own.get(name))}
            new = [(name, entry) for name, entry in own.items() if name not in known]
            found = run_all(self._read_file, new, self.folder.readers if len(new) > 2 else 1)
            absent = set()
            for (name, _entry), file in zip(new, found, strict=True):
                if isinstance(file, _File):
                    known[name] = file
                elif isinstance(file, FileNotFoundError):
                    absent.add(name)
            # An absent file has been merged into another. If it is still listed, it is no file.
            if absent <= missed:
                return self._as_listed(listed, known)
            missed |= absent
        raise ReplacedError(f"{self.folder} changed each time that it was read. Try again.")

    def _read_file(self, listed: tuple[str, Entry]) -> _File | Exception:
        name, entry = listed
        try:
            return _File(decode(self.folder.get(name), name), entry.size, entry.modified)
        except (FileNotFoundError, PermissionError, CheckpointError) as error:
            return error

    def _as_listed(self, listed: Mapping[str, Entry], files: Mapping[str, _File]) -> "Journal":
        damaged, under_way, others = {}, {}, {}
        for name in listed.keys() - files.keys():
            if _NAME.fullmatch(name):
                damaged[name] = _steps_in(name)
            elif (intent := intents.parse(name, listed[name])) is not None:
                under_way[intent.name] = intent
            else:
                others[name] = listed[name]
        news = self.news
        if news is not None:
            added = (file for name, file in files.items() if name not in self.files)
            news += tuple(event for file in added for event in file.events if self._lacks(event))
        return Journal(self.folder, files, dict(sorted(damaged.items())), under_way, others, news)

    def _lacks(self, event: Event) -> bool:
        if event.kind == "rewind":
            return (event.step, event.turn) not in self._rewinds
        alike = self._reports(event.step) if event.kind == "report" else self.fate_of(event.step)
        return not any(_is_same(event, other) for other in alike)

    @functools.cached_property
    def _rewinds(self) -> _Rewinds:
        return tuple(sorted({one for file in self.files.values() for one in file.rewinds}))

    def fate_of(self, step: int) -> list[Event]:
        """Return a step's saves and deletions in order, also those that a rewind has cut."""
        return _in_order([one for file in self.files.values() for one in file.fates.get(step, ())])

    def _reports(self, step: int) -> list[Event]:
        return [one for file in self.files.values() for one in file.reports.get(step, ())]

    def has_reports(self, step: int) -> bool:
        """Tell whether a step's number has ever had a report."""
        return any(step in file.reports for file in self.files.values())

    def reports_of(self, step: int) -> list[Event]:
        """Return the reports for a step's number that still count, in order."""
        return _in_order(_uncut(self._reports(step), self._rewinds))

    def saves_of(self, step: int) -> list[Event]:
        """Return the saves of a step that still count for the history, in order."""
        return _uncut([one for one in self.fate_of(step) if one.is_durable], self._rewinds)

    def last_event(self, step: int) -> Event | None:
        """Return the latest save or deletion of a step."""
        fate = self.fate_of(step)
        return fate[-1] if fate else None

    def expected(self, step: int) -> Event | None:
        """Return the save that should be in the folder: it was neither deleted nor cut."""
        last = self.last_event(step)
        return last if last and last.is_durable and _uncut([last], self._rewinds) else None

    def last_saves(self) -> dict[int, Event]:
        """Return the last of `saves_of` for every step, in one pass."""
        saves = _uncut([event for event in self.events() if event.is_durable], self._rewinds)
        return self._last_of_each(saves)

    def all_expected(self) -> dict[int, Event]:
        """Return what `expected` does for every step, in one pass."""
        fates = self._last_of_each(e for e in self.events() if e.kind not in ("report", "rewind"))
        durable = [event for event in fates.values() if event.is_durable]
        return {event.step: event for event in _uncut(durable, self._rewinds)}

    @staticmethod
    def _last_of_each(events: Iterable[Event]) -> dict[int, Event]:
        found: dict[int, Event] = {}
        for event in events:
            other = found.setdefault(event.step, event)
            if other.turn < event.turn:
                found[event.step] = event
            elif other.turn == event.turn and other is not event:
                found[event.step] = _in_order([other, event])[-1]
        return found

    def is_given_up(self, step: int) -> bool:
        """Tell whether a step has ever been accepted as lost."""
        return any(event.kind == "lost" for event in self.fate_of(step))

    def last_step(self) -> int | None:
        """Return the highest step that was saved, and still counts for the history."""
        return next((step for step in self.steps_newest_first() if self.saves_of(step)), None)

    def last_lost_above(self, step: int) -> int | None:
        """Return the highest later step of the history that has been accepted as lost."""
        for later in itertools.takewhile(lambda n: n > step, self.steps_newest_first()):
            saves, lost = self.saves_of(later), [e for e in self.fate_of(later) if e.kind == "lost"]
            if saves and lost and lost[-1].turn >= saves[-1].turn:
                return later
        return None

    def deleter_of(self, step: int) -> Intent | None:
        """Return the intent that has announced a step's deletion, and has not been cleared up."""
        last = self.last_event(step) if self.intents else None
        return self.intents.get(last.by or "") if last and last.kind == "delete" else None

    def steps_newest_first(self) -> Iterator[int]:
        """Yield each step that has ever been saved."""
        merged = heapq.merge(*(file.newest_first for file in self.files.values()), reverse=True)
        return (step for step, _ in itertools.groupby(merged))

    def reported_steps(self) -> set[int]:
        """Return each step that has ever had a report."""
        return {step for file in self.files.values() for step in file.reports}

    def events(self) -> Iterator[Event]:
        """Yield every event, in no order."""
        return itertools.chain.from_iterable(file.events for file in self.files.values())

    def with_metric(self, name: str) -> Iterator[Event]:
        """Yield the events that tie a metric to weights and still count, the newest step first."""
        found = (file.with_metric(name, self._rewinds)[0] for file in self.files.values())
        return heapq.merge(*found, key=lambda event: event.step, reverse=True)

    def was_reported(self, name: str) -> bool:
        """Tell whether a metric has come with a report that still counts."""
        return any(file.with_metric(name, self._rewinds)[1] for file in self.files.values())

    def metric_names(self) -> set[str]:
        """Return the names of all metrics that have ever come."""
        return {name for file in self.files.values() for name in file.metric_names}

    @property
    def next_turn(self) -> int:
        """The `turn` for an event that comes after all of these."""
        files = (name for name in (*self.files, *self.damaged) if name)
        return 1 + max((int(name.split("-")[1]) for name in files), default=0)

    def with_events(self, events: Sequence[Event]) -> "Journal":
        """Store some events together with those of the smaller files, which then go."""
        merged, total = [], len(events)
        for name in sorted(self.files, key=lambda name: len(self.files[name].events)):
            if (more := len(self.files[name].events)) >= max(_FEW_EVENTS, _RATIO * total):
                break
            merged.append(name)
            total += more
        return self._with_file("history", events, merged)

    def with_report(self, event: Event) -> "Journal":
        """Store a report in a file of its own."""
        journal = self._with_file("report", [event], [])
        if sum(name.startswith(".report") for name in journal.files) > _MOST_REPORTS:
            with contextlib.suppress(OSError):  # The report itself is durable.
                return journal.with_events([])
        return journal

    def _with_file(self, kind: str, new: Sequence[Event], merged: Sequence[str]) -> "Journal":
        events = [event for name in merged for event in self.files[name].events]
        if len({event[:4] for event in events}) < len(events):
            # Two processes may each have merged the same file.
            events = list({pack(event): event for event in events}.values())
        events += new
        steps = [max(0, event.step) for event in events]
        turn = max(event.turn for event in events)
        name = f".{kind}-{turn}-{min(steps)}-{max(steps)}-{secrets.token_hex(6)}"
        data = encode(events)
        self.publish(name, data)
        with contextlib.suppress(OSError):  # Those that stay say nothing new, and are merged again.
            self.folder.delete(merged)
        files = {one: file for one, file in self.files.items() if one not in merged}
        return dataclasses.replace(self, files=files | {name: _File(events, len(data))})

    def publish(self, name: str, data: bytes) -> None:
        """Make a file appear in the journal's folder, whole and durable."""
        if not self.files:
            self.folder.prepare()
        with names.new_save() as own:
            scratch = names.scratch_file(own, "history")
            self.folder.publish(name, data, replace=True, scratch=scratch)

    def without_intent(self, intent: Intent) -> "Journal":
        """Remove the file of an intent."""
        self.folder.delete([intent.file])
        others = {name: one for name, one in self.intents.items() if name != intent.name}
        return dataclasses.replace(self, intents=others)


def _list_whole(folder: Store) -> Mapping[str, Entry] | None:
    """List a folder, or return None if a file went meanwhile, whose heir may be missing too."""
    if folder.path is None:
        return folder.list()
    listed = folder.names()
    entries = folder.entries(listed)
    return entries if len(entries) == len(listed) else None


def _uncut(events: list[Event], rewinds: _Rewinds) -> list[Event]:
    for step, turn in rewinds:
        events = [event for event in events if event.step <= step or event.turn > turn]
    return events


def _in_order(events: Iterable[Event]) -> list[Event]:
    # Every reader must break a tie in the same way, whatever files it has the events from.
    found = sorted(events, key=lambda event: event.turn)
    if any(one.turn == other.turn for one, other in itertools.pairwise(found)):
        found.sort(key=lambda event: (event.turn, KINDS.index(event.kind), pack(event)))
    return found


def _is_same(event: Event, other: Event) -> bool:
    return event[:4] == other[:4] and pack(event) == pack(other)  # NaN equals itself only so.


def _steps_in(name: str) -> range:
    lowest, highest = map(int, name.split("-")[2:4])
    return range(lowest, max(lowest, highest) + 1)
