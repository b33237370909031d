"""The files in which a run remembers its metrics, also those of steps that have been deleted.

A file never changes, and the journal is the union of all. So any process may add one, and may
replace several by their union, without a lock. A rewind is one more event, and removes none.
"""

import contextlib
import functools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jaxckpt.errors import CheckpointError, ReplacedError
from jaxckpt.formats.native.commit import sweep
from jaxckpt.runfolder.events import Event, decode, encode
from jaxckpt.stores import Store, names
from jaxckpt.threads import run_all
from jaxckpt.tree.values import pack

FOLDER = ".history"

_NAME = re.compile(r"\.(history|report)-([0-9]{1,18})-([0-9]{1,19})-([0-9]{1,19})-[0-9a-f]{12}")
_FEW_EVENTS, _RATIO = 64, 8
"""A new file takes in each that has few events, or under this many times its own."""
_MOST_REPORTS = 6
"""Where no trainer merges them, a reporter does once there are more files than this."""
_ATTEMPTS = 20


class _File:
    """The events of one file, which can be looked up without going through them."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.events = events
        self.rewinds = [event for event in events if event.kind == "rewind"]
        self.by_step: dict[int, list[Event]] = defaultdict(list)
        for event in events:
            if event.kind != "rewind":
                self.by_step[event.step].append(event)

    @functools.cached_property
    def reported_names(self) -> set[str]:
        return {name for event in self.events if event.kind == "report" for name in event.metrics}


@dataclass(frozen=True, eq=False)
class Journal:
    """A run's journal as it was at one moment.

    Attributes:
        damaged: The files that cannot be read, each with the steps that it may concern.
        others: The names of the other files in its folder.
    """

    run: Store
    files: Mapping[str, _File] = field(default_factory=dict)
    damaged: Mapping[str, range] = field(default_factory=dict)
    others: frozenset[str] = frozenset()

    @property
    def folder(self) -> Store:
        """Where its files lie."""
        return self.run.child(FOLDER)

    def read_again(self) -> "Journal":
        """Return what the folder holds now. Only the files that are new are read."""
        known, missed = dict(self.files), set[str]()
        for _ in range(_ATTEMPTS):
            try:
                listed = self.folder.names()
            except NotADirectoryError:  # Whoever writes there hears of that.
                return Journal(self.run)
            own = {name for name in listed if _NAME.fullmatch(name)}
            new = sorted(own - known.keys())
            found = dict(zip(new, run_all(self._read_file, new, self.run.readers), strict=True))
            known |= {name: file for name, file in found.items() if isinstance(file, _File)}
            # An absent file has been merged into another. If it is still listed, it is no file.
            if absent := {name for name, file in found.items() if file == "absent"} - missed:
                missed |= absent
                continue
            damaged = {name: _steps_in(name) for name in new if name not in known}
            files = {name: known[name] for name in own if name in known}
            return Journal(self.run, files, damaged, frozenset(listed - own))
        raise ReplacedError(f"{self.folder} changed each time that it was read. Try again.")

    def may_lack_saves(self) -> bool:
        """Tell whether the folder has gained a file that is more than a report."""
        new = self.folder.names() - {*self.files, *self.damaged, *self.others}
        return any(name.startswith(".history") for name in new)

    def _read_file(self, name: str) -> _File | Literal["absent", "damaged"]:
        try:
            data = self.folder.get(name)
        except FileNotFoundError:
            return "absent"
        try:
            return _File(decode(data, name))
        except CheckpointError:
            return "damaged"

    @functools.cached_property
    def _rewinds(self) -> list[Event]:
        return [event for file in self.files.values() for event in file.rewinds]

    def events_of(self, step: int) -> list[Event]:
        """Return a step's saves and reports in order, but for those that a rewind has cut."""
        found = [event for file in self.files.values() for event in file.by_step.get(step, ())]
        if found and self._rewinds:
            cut = max((one.turn for one in self._rewinds if one.step < step), default=-1)
            found = [event for event in found if event.turn > cut]
        return found if len(found) < 2 else sorted(found, key=lambda e: (e.turn, pack(e)))

    def steps(self) -> set[int]:
        """Return the steps that may have events."""
        return {step for file in self.files.values() for step in file.by_step}

    def newly_reported(self, earlier: "Journal") -> set[int]:
        """Return the steps with a report that an earlier reading did not have."""
        new = (file for name, file in self.files.items() if name not in earlier.files)
        reports = (event for file in new for event in file.events if event.kind == "report")
        return {
            one.step
            for one in reports
            if one[:4] not in (e[:4] for e in earlier.events_of(one.step))
        }

    def reported_names(self) -> set[str]:
        """Return the names of the metrics that have ever been reported."""
        return {name for file in self.files.values() for name in file.reported_names}

    @property
    def next_turn(self) -> int:
        """The `turn` for an event that comes after all of these."""
        return 1 + max(
            (int(name.split("-")[1]) for name in (*self.files, *self.damaged)), default=0
        )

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
        # Two processes may each have merged the same file.
        old = {pack(event): event for name in merged for event in self.files[name].events}
        events = [*old.values(), *new]
        steps = [max(0, event.step) for event in events]
        turn = max(event.turn for event in events)
        name = f".{kind}-{turn}-{min(steps)}-{max(steps)}-{secrets.token_hex(6)}"
        publish(self, name, encode(events))
        with contextlib.suppress(OSError):  # Those that stay say nothing new, and are merged again.
            self.folder.delete(merged)
        files = {one: file for one, file in self.files.items() if one not in merged}
        return Journal(self.run, files | {name: _File(events)}, self.damaged, self.others)

    def clear_debris(self) -> None:
        """Delete what killed writers have left."""
        if any(map(names.is_scratch, self.others)):
            sweep(self.folder, self.folder.list(), time.time())


def read(run: Store) -> Journal:
    """Return a run's journal. A run that has none gives an empty one."""
    return Journal(run).read_again()


def publish(journal: Journal, name: str, data: bytes) -> None:
    """Make a file of plain data appear in the journal's folder, whole and durable."""
    if not journal.files:
        journal.folder.prepare()
    with names.new_save() as own:
        scratch = names.scratch_file(own, "history")
        journal.folder.publish(name, data, replace=True, scratch=scratch)


def _steps_in(name: str) -> range:
    lowest, highest = map(int, name.split("-")[2:4])
    return range(lowest, max(lowest, highest) + 1)
