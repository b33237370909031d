"""A run's hidden folder `.history`: its journal of events, its intents and its settings.

The journal says what was saved, reported and deleted. A file of it never changes, and the journal
is the union of all. So any process may add one, and may replace several by their union, without a
lock. Beside those files lie an empty one for each change that is under way (an `Intent`), and one
with the arguments that the run remembers (`RunSettings`).
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NamedTuple, cast

from jaxckpt.errors import CheckpointError, ReplacedError
from jaxckpt.formats.conventions.step_names import LAST_STEP
from jaxckpt.native import manifest
from jaxckpt.native.commit import ABANDONED_AFTER
from jaxckpt.runtime.threads import run_all
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.tree.encoding import decode_value, encode_value, pack, require

FOLDER = ".history"
SETTINGS_FILE = ".settings"
_JOURNAL_VERSION = 2
LAST_TURN = 10**18 - 2
"""The highest turn that is read. The one after it still fits the 18 digits in a file's name."""
_EVENT_KINDS = ("found", "save", "report", "lost", "delete", "rewind")
"""Events of one turn follow each other in this order."""
_INTENT_FILE = re.compile(rf"\.(saving|trimming|deleting)-([0-9]{{1,19}})-({names.SAVE.pattern})")
_EVENT_FILE = re.compile(
    r"\.(history|report)-([0-9]{1,18})-([0-9]{1,19})-([0-9]{1,19})-[0-9a-f]{12}"
)
"""The name holds the file's last turn, and its lowest and highest step. So even of a file that
cannot be read, it is known which steps it may concern."""
_FEW_EVENTS = 64
_MERGE_RATIO = 8
"""A new file absorbs each file that has few events, or under this many times as many as it has."""
_MOST_REPORTS = 6
"""Where no trainer merges them, a reporter does once there are more files than this."""
_ATTEMPTS = 100
Change = Literal["saving", "trimming", "deleting"]
_Rewinds = tuple[tuple[int, int], ...]
"""The step and the turn of each rewind."""


# --- Events: what has happened ---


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


def _encode_events(events: Sequence[Event]) -> bytes:
    """Return the content of a file of the journal."""
    return manifest.seal(pack(events), _JOURNAL_VERSION)


def _decode_events(data: bytes, where: str) -> list[Event]:
    """Return the events in a file of any version, or raise a `CheckpointError`."""
    return manifest.decode_sealed(data, where, _events_from_rows, _JOURNAL_VERSION)


def _events_from_rows(rows: Iterable[Any]) -> list[Event]:
    # A row of version 1 lacks the last field, `by`.
    events = [Event._make(row if len(row) == 6 else (*row, None)) for row in rows]
    for turn, kind, step, first_save, metrics, by in events:
        has_turn = type(turn) is int and 0 < turn <= LAST_TURN
        has_step = type(step) is int and -1 <= step <= LAST_STEP
        has_names = type(first_save) is str and (by is None or type(by) is str)
        require(has_turn and has_step and has_names and kind in _EVENT_KINDS, "an event")
        for name, value in metrics.items():
            if type(name) is not str or type(value) is not float:
                require(False, "a metric")
    return events


# --- Intents: what is under way ---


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


def _parse_intent(file: str, entry: Entry) -> Intent | None:
    """Return the intent that a file stands for, if it stands for one."""
    match = _INTENT_FILE.fullmatch(file)
    if match is None or entry.is_folder:
        return None
    return Intent(cast(Change, match[1]), int(match[2]), match[3], entry.modified)


# --- The journal, which reads and writes both ---


class _EventFile:
    """The events of one file, which can be looked up without going through them."""

    def __init__(self, events: Sequence[Event], size: int, modified: float | None = None) -> None:
        self.events = events
        self._size = size
        self._modified = modified
        self.rewinds: list[tuple[int, int]] = []
        self.fates: dict[int, list[Event]] = {}
        """The saves and deletions of each step."""
        self.reports: dict[int, list[Event]] = {}
        for event in events:
            if event.kind == "rewind":
                self.rewinds.append((event.step, event.turn))
            elif event.kind == "report":
                self.reports.setdefault(event.step, []).append(event)
            else:
                self.fates.setdefault(event.step, []).append(event)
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
        """Return the events that give some weights a metric, and whether any report has it.

        Events that a rewind has cut are left out. The rest are sorted by step, the newest first.
        """
        if (name, rewinds) not in self._with_metric:
            events = [event for event in self.events if name in event.metrics]
            events = _not_rewound(events, rewinds)
            of_weights = [event for event in events if event.first_save]
            of_weights.sort(key=lambda event: event.step, reverse=True)
            is_reported = any(event.kind == "report" for event in events)
            self._with_metric[name, rewinds] = of_weights, is_reported
        return self._with_metric[name, rewinds]


@dataclass(frozen=True, eq=False)
class Journal:
    """A run's journal as it was at one moment.

    A rewind removes no event. It cuts the earlier events of all later steps, which then no longer
    count for the run's history.

    Attributes:
        files: The files of events, by name.
        damaged: The files that cannot be read, each with the steps that it may concern. The empty
            name stands for the whole folder.
        intents: The changes that have begun and were not cleared up, by name.
        others: The other files in its folder.
        news: The events that others have added since `watched` was called, if it was.
    """

    folder: Store
    files: Mapping[str, _EventFile] = field(default_factory=dict)
    damaged: Mapping[str, range] = field(default_factory=dict)
    intents: Mapping[str, Intent] = field(default_factory=dict)
    others: Mapping[str, Entry] = field(default_factory=dict)
    news: tuple[Event, ...] | None = None

    def watched(self) -> "Journal":
        """Return it without news, so that later readings collect what is new from now on."""
        return dataclasses.replace(self, news=())

    def read_again(self) -> "Journal":
        """Return what the folder holds now. Only the files that are new are read."""
        known = dict(self.files)
        absent_before: set[str] = set()
        for _ in range(_ATTEMPTS):
            try:
                listed = _list_whole(self.folder)
            except NotADirectoryError:  # There is no journal. The next write to it raises.
                listed = {}
            except PermissionError:
                return Journal(self.folder, damaged={"": range(LAST_STEP + 1)}, news=self.news)
            if listed is None:
                continue
            own = {name: entry for name, entry in listed.items() if _EVENT_FILE.fullmatch(name)}
            known = {name: file for name, file in known.items() if file.is_listed_as(own.get(name))}
            new = [(name, entry) for name, entry in own.items() if name not in known]
            results = run_all(self._read_file, new, self.folder.readers if len(new) > 2 else 1)
            absent = set()
            for (name, _entry), result in zip(new, results, strict=True):
                if isinstance(result, _EventFile):
                    known[name] = result
                elif isinstance(result, FileNotFoundError):
                    absent.add(name)
            # A file that has gone since the listing was merged into a new one, so list again. A
            # name that is listed and absent a second time is no real file, and counts as damaged.
            if absent <= absent_before:
                return self._as_listed(listed, known)
            absent_before |= absent
        raise ReplacedError(f"{self.folder} changed each time that it was read. Try again.")

    def _read_file(self, listed: tuple[str, Entry]) -> _EventFile | Exception:
        name, entry = listed
        try:
            return _EventFile(
                _decode_events(self.folder.get(name), name), entry.size, entry.modified
            )
        except (FileNotFoundError, PermissionError, CheckpointError) as error:
            return error

    def _as_listed(self, listed: Mapping[str, Entry], files: Mapping[str, _EventFile]) -> "Journal":
        """Return the journal of a listing, given those of its files that could be read."""
        damaged = {}
        intents = {}
        others = {}
        for name in listed.keys() - files.keys():
            intent = _parse_intent(name, listed[name])
            if intent is not None:
                intents[intent.name] = intent
            elif _EVENT_FILE.fullmatch(name):
                damaged[name] = _steps_in(name)
            else:
                others[name] = listed[name]
        news = self.news
        if news is not None:
            added = (file for name, file in files.items() if name not in self.files)
            news += tuple(event for file in added for event in file.events if self._lacks(event))
        return Journal(self.folder, files, dict(sorted(damaged.items())), intents, others, news)

    def _lacks(self, event: Event) -> bool:
        if event.kind == "rewind":
            return (event.step, event.turn) not in self._rewinds
        alike = self._reports(event.step) if event.kind == "report" else self.fate_of(event.step)
        return not any(_is_same(event, other) for other in alike)

    @functools.cached_property
    def _rewinds(self) -> _Rewinds:
        return tuple(sorted({rewind for file in self.files.values() for rewind in file.rewinds}))

    def fate_of(self, step: int) -> list[Event]:
        """Return a step's saves and deletions in order, also those that a rewind has cut."""
        files = self.files.values()
        return _in_order([event for file in files for event in file.fates.get(step, ())])

    def _reports(self, step: int) -> list[Event]:
        return [event for file in self.files.values() for event in file.reports.get(step, ())]

    def has_reports(self, step: int) -> bool:
        """Tell whether a step's number has ever had a report."""
        return any(step in file.reports for file in self.files.values())

    def reports_of(self, step: int) -> list[Event]:
        """Return the reports for a step's number that still count, in order."""
        return _in_order(_not_rewound(self._reports(step), self._rewinds))

    def saves_of(self, step: int) -> list[Event]:
        """Return the saves of a step that still count for the history, in order."""
        saves = [event for event in self.fate_of(step) if event.is_durable]
        return _not_rewound(saves, self._rewinds)

    def last_event(self, step: int) -> Event | None:
        """Return the latest save or deletion of a step."""
        fate = self.fate_of(step)
        return fate[-1] if fate else None

    def expected(self, step: int) -> Event | None:
        """Return the save that should be in the folder: it was neither deleted nor cut."""
        last = self.last_event(step)
        if last is not None and last.is_durable and _not_rewound([last], self._rewinds):
            return last
        return None

    def last_saves(self) -> dict[int, Event]:
        """Return the last of `saves_of` for every step, in one pass."""
        saves = _not_rewound([event for event in self.events() if event.is_durable], self._rewinds)
        return self._last_of_each(saves)

    def all_expected(self) -> dict[int, Event]:
        """Return what `expected` does for every step, in one pass."""
        fates = (event for event in self.events() if event.kind not in ("report", "rewind"))
        durable = [event for event in self._last_of_each(fates).values() if event.is_durable]
        return {event.step: event for event in _not_rewound(durable, self._rewinds)}

    @staticmethod
    def _last_of_each(events: Iterable[Event]) -> dict[int, Event]:
        last: dict[int, Event] = {}
        for event in events:
            other = last.setdefault(event.step, event)
            if other.turn < event.turn:
                last[event.step] = event
            elif other.turn == event.turn and other is not event:
                last[event.step] = _in_order([other, event])[-1]
        return last

    def is_given_up(self, step: int) -> bool:
        """Tell whether a step has ever been accepted as lost."""
        return any(event.kind == "lost" for event in self.fate_of(step))

    def last_step(self) -> int | None:
        """Return the highest step that was saved, and still counts for the history."""
        return next((step for step in self.steps_newest_first() if self.saves_of(step)), None)

    def last_lost_above(self, step: int) -> int | None:
        """Return the highest later step of the history that has been accepted as lost."""
        for later in self.steps_above(step):
            saves = self.saves_of(later)
            losses = [event for event in self.fate_of(later) if event.kind == "lost"]
            if saves and losses and losses[-1].turn >= saves[-1].turn:
                return later
        return None

    def deleter_of(self, step: int) -> Intent | None:
        """Return the intent that has announced a step's deletion, and has not been cleared up."""
        if not self.intents:
            return None
        last = self.last_event(step)
        if last is None or last.kind != "delete":
            return None
        return self.intents.get(last.by or "")

    def steps_newest_first(self) -> Iterator[int]:
        """Yield each step that has ever been saved."""
        merged = heapq.merge(*(file.newest_first for file in self.files.values()), reverse=True)
        return (step for step, _ in itertools.groupby(merged))

    def steps_above(self, step: int) -> Iterator[int]:
        """Yield each higher step that has ever been saved, the newest first."""
        return itertools.takewhile(lambda number: number > step, self.steps_newest_first())

    def reported_steps(self) -> set[int]:
        """Return each step that has ever had a report."""
        return {step for file in self.files.values() for step in file.reports}

    def events(self) -> Iterator[Event]:
        """Yield every event, in no order."""
        return itertools.chain.from_iterable(file.events for file in self.files.values())

    def with_metric(self, name: str) -> Iterator[Event]:
        """Yield the events that give some weights a metric and still count, newest step first."""
        by_file = (file.with_metric(name, self._rewinds)[0] for file in self.files.values())
        return heapq.merge(*by_file, key=lambda event: event.step, reverse=True)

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
        merged = []
        total = len(events)
        for name in sorted(self.files, key=lambda name: len(self.files[name].events)):
            count = len(self.files[name].events)
            if count >= max(_FEW_EVENTS, _MERGE_RATIO * total):
                break
            merged.append(name)
            total += count
        return self._with_file("history", events, merged)

    def with_report(self, event: Event) -> "Journal":
        """Store a report in a file of its own."""
        journal = self._with_file("report", [event], [])
        if sum(name.startswith(".report") for name in journal.files) > _MOST_REPORTS:
            with contextlib.suppress(OSError):  # The report is durable even if merging fails.
                return journal.with_events([])
        return journal

    def _with_file(self, kind: str, new: Sequence[Event], merged: Sequence[str]) -> "Journal":
        events = [event for name in merged for event in self.files[name].events]
        if len({event.key for event in events}) < len(events):
            # Two processes may each have merged the same file.
            events = list({pack(event): event for event in events}.values())
        events += new
        steps = [max(0, event.step) for event in events]
        turn = max(event.turn for event in events)
        name = f".{kind}-{turn}-{min(steps)}-{max(steps)}-{secrets.token_hex(6)}"
        data = _encode_events(events)
        self.publish(name, data)
        # A file that cannot be deleted only repeats events, and a later write merges it again.
        with contextlib.suppress(OSError):
            self.folder.delete(merged)
        files = {other: file for other, file in self.files.items() if other not in merged}
        return dataclasses.replace(self, files=files | {name: _EventFile(events, len(data))})

    def publish(self, name: str, data: bytes) -> None:
        """Make a file appear in the journal's folder, whole and durable."""
        if not self.files:
            self.folder.prepare()
        with names.new_save() as own:
            scratch = names.scratch_file(own, "history")
            self.folder.publish(name, data, replace=True, scratch=scratch)

    def declare(self, intent: Intent) -> None:
        """Make the file of an intent, durably. It shows in the next reading of the journal."""
        with contextlib.closing(self.folder.create(intent.file, 0)) as file:
            file.end()
        self.folder.sync()

    def without_intent(self, intent: Intent) -> "Journal":
        """Remove the file of an intent."""
        self.folder.delete([intent.file])
        intents = dict(self.intents)
        intents.pop(intent.name, None)
        return dataclasses.replace(self, intents=intents)


def _list_whole(folder: Store) -> Mapping[str, Entry] | None:
    """List a folder, or return None if a file went meanwhile.

    Such a file has been merged into a new one, which the listing may have missed as well.
    """
    if folder.path is None:
        return folder.list()
    listed = folder.names()
    entries = folder.entries(listed)
    return entries if len(entries) == len(listed) else None


def _not_rewound(events: list[Event], rewinds: _Rewinds) -> list[Event]:
    """Leave out each event that a later rewind to a lower step has cut."""
    for step, turn in rewinds:
        events = [event for event in events if event.step <= step or event.turn > turn]
    return events


def _in_order(events: Iterable[Event]) -> list[Event]:
    ordered = sorted(events, key=lambda event: event.turn)
    if any(first.turn == second.turn for first, second in itertools.pairwise(ordered)):
        # Every reader must break a tie in the same way, whatever files it has the events from.
        ordered.sort(key=lambda event: (event.turn, _EVENT_KINDS.index(event.kind), pack(event)))
    return ordered


def _is_same(event: Event, other: Event) -> bool:
    # The packed bytes are compared, since a metric that is NaN does not equal itself.
    return event.key == other.key and pack(event) == pack(other)


def _steps_in(name: str) -> range:
    """Return the steps that a file of events may concern, by its name."""
    lowest, highest = map(int, name.split("-")[2:4])
    return range(lowest, max(lowest, highest) + 1)


# --- Settings: what the run remembers of its arguments ---


class Best(NamedTuple):
    """A `keep_best`: the metric that ranks the steps, its direction, and how many steps stay."""

    metric: str
    mode: str
    places: int = 1


class StoredRules(NamedTuple):
    """The rules that outlast the job that was given them. Each step's manifest carries a copy.

    Attributes:
        best: The run's `keep_best`, or None until one has been given.
        every: Its `keep_every`, likewise.
        prefix: If the run has taken over another library's steps with unusual names, such as
            `model_7`, the word in front of their numbers.
    """

    best: Best | None = None
    every: int | timedelta | None = None
    prefix: str | None = None

    def as_fields(self) -> dict[str, Any]:
        """Return them as plain data. A time is its seconds, as a float."""
        every = self.every.total_seconds() if isinstance(self.every, timedelta) else self.every
        return {"keep_best": self.best, "keep_every": every, "prefix": self.prefix}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "StoredRules":
        """Return the rules of `as_fields`. Malformed data raises a builtin error."""
        best = fields["keep_best"]
        if best is not None:
            best = Best(*best)
            require(type(best.metric) is str and best.mode in ("min", "max"), "keep_best")
            require(type(best.places) is int and best.places > 0, "keep_best")
        every = fields.get("keep_every")
        require(every is None or (type(every) in (int, float) and every >= 1e-6), "keep_every")
        prefix = fields.get("prefix")
        require(prefix is None or type(prefix) is str, "a prefix")
        if type(every) is float:
            every = timedelta(seconds=every)
        return cls(best, every, prefix)


@dataclass(frozen=True)
class RunSettings:
    """All that a run has stored.

    Attributes:
        metadata: Its config, or None until one has been given.
        pinned: The steps that stay until the user deletes them, because a rule that has since been
            replaced was keeping them. Each has its first save, so that the pin does not pass to
            other weights under the same number.
    """

    rules: StoredRules = field(default_factory=StoredRules)
    metadata: Any = None
    pinned: Mapping[int, str] = field(default_factory=dict)


def read_settings(journal: Journal) -> RunSettings | None:
    """Return the settings that are listed beside a journal, or None if they are damaged."""
    try:
        return manifest.decode_sealed(
            journal.folder.get(SETTINGS_FILE), SETTINGS_FILE, _decode_settings
        )
    except (FileNotFoundError, PermissionError, CheckpointError):
        return None


def write_settings(journal: Journal, settings: RunSettings) -> None:
    """Replace the settings in one step."""
    fields = {
        **settings.rules.as_fields(),
        "metadata": encode_value(settings.metadata),
        "pinned": sorted(settings.pinned.items()),
    }
    journal.publish(SETTINGS_FILE, manifest.seal(pack(fields)))


def _decode_settings(fields: dict[str, Any]) -> RunSettings:
    pinned = dict(fields["pinned"])
    for number, first_save in pinned.items():
        require(type(number) is int and type(first_save) is str, "a step")
    return RunSettings(StoredRules.from_fields(fields), decode_value(fields["metadata"]), pinned)
