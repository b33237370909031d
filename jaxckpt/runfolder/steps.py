"""One entry of a run's folder, and what its own files say of it."""

import dataclasses
import enum
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.manifest import Manifest
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.orbax import records
from jaxckpt.runfolder import damage_marks, notes
from jaxckpt.runfolder.intents import is_needed
from jaxckpt.runfolder.metric_names import metrics_by_name
from jaxckpt.runfolder.notes import Notes
from jaxckpt.runfolder.settings import StoredRules
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable


class Kind(enum.Enum):
    """What an entry of a run's folder is. Each value completes "It is ..."."""

    OWN = "a step in jaxckpt's format"
    DAMAGED = "damaged"
    UNFINISHED = "unfinished: its save or its copy did not end"
    ORBAX = "Orbax's"
    FLAX = "Flax's"
    FOREIGN = "named as a step, in a form that a run cannot read"
    UNREACHABLE = "out of reach"
    NONE = "no step"


@dataclass(frozen=True)
class Step:
    """One entry that is named as a step, or one step that the journal expects.

    Attributes:
        files: What its folder holds.
        error: Why it is damaged or out of reach.
        fraction: What follows the whole `number`, since Flax's steps may be floats.
        is_lost: Whether it is damaged in that nothing is left of it.
        is_debris: Whether a run is known to have begun all of its data, or to be deleting it.
        entry: How the run's folder listed it, if its next change is sure to show there.
        is_open: Whether the fields below are known. Orbax's steps have only metrics and a time.
        save: What tells it from another checkpoint of the same step.
        first_save: What its weights were first saved as. Trimming it changes only `save`.
        time: When it was saved, in seconds since 1970, if the manifest says.
        rules: The run's rules at that time, if the manifest says.
        reported_metric: That of their `keep_best`, if it had ever come by a report.
        data_sizes: The size of each file that the manifest refers to.
    """

    number: int
    name: str
    kind: Kind
    folder: Store
    files: Mapping[str, Entry] = field(default_factory=dict)
    error: Exception | None = None
    fraction: float = 0.0
    is_lost: bool = False
    is_debris: bool = False
    entry: Entry | None = None
    is_open: bool = False
    save: str = ""
    first_save: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    nbytes: int = 0
    time: float | None = None
    rules: StoredRules | None = None
    reported_metric: str | None = None
    is_trimmed: bool = False
    data_sizes: Mapping[str, int] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)

    @property
    def is_readable(self) -> bool:
        """Whether a run can go on from it, as far as is known."""
        return self.kind is Kind.OWN or self.is_anothers

    @property
    def is_anothers(self) -> bool:
        """Whether another library wrote it, so that a run may read it and never changes it."""
        return self.kind in (Kind.ORBAX, Kind.FLAX)

    @property
    def is_own(self) -> bool:
        """Whether it is a step of ours in any condition, or one that cannot be looked at."""
        has_own_files = manifest.NAME in self.files or bool(self.saves)
        is_spoilt = self.kind in (Kind.DAMAGED, Kind.UNFINISHED) and (has_own_files or self.is_lost)
        return is_spoilt or self.kind in (Kind.OWN, Kind.UNREACHABLE)

    @property
    def is_touched_by_another(self) -> bool:
        """Whether another library has written to its folder, whatever has become of that."""
        is_marked = any(name in self.files for name in (orbax.STEP, orbax.TREE, orbax.MARKER))
        is_theirs = is_marked or self.is_anothers or self.kind in (Kind.DAMAGED, Kind.UNFINISHED)
        return is_theirs and not self.is_own

    @property
    def is_unexplained(self) -> bool:
        """Whether it has data of ours and no manifest, and no run is known to have left that."""
        return self.kind is Kind.UNFINISHED and bool(self.saves) and not self.is_debris

    @property
    def saves(self) -> set[str]:
        """The saves that have left data or a draft of their manifest in its folder."""
        return saves_among(self.files)

    @property
    def litter(self) -> list[str]:
        """Our files in its folder that are neither its manifest nor its data."""
        return [name for name in self.files if names.is_scratch(name) or names.is_notes(name)]

    @property
    def has_all_files(self) -> bool:
        """Whether each file of an open step is listed at its size. One being copied lacks some."""
        sizes = self.data_sizes.items()
        return all(name in self.files and self.files[name].size == size for name, size in sizes)

    @property
    def is_link(self) -> bool:
        """Whether it is a link, which leads to a checkpoint that belongs elsewhere."""
        return os.path.islink(self.folder.location)

    @property
    def is_held(self) -> bool:
        """Whether a follower has asked that it stay."""
        leases = (name for name in self.files if names.is_lease(name))
        return any(is_needed(name, self.files[name]) for name in leases)

    def order(self) -> tuple[int, float, bool, str]:
        """Return what entries are sorted by. Among equal numbers, ours counts as the newest."""
        return self.number, self.fraction, self.name == str(self.number), self.name

    def __str__(self) -> str:
        name = f"Step {self.number}" if self.name == str(self.number) else printable(self.name)
        return f"{name} is {self.kind.value}." + (f" {self.error}" if self.error else "")


def saves_among(files: Iterable[str]) -> set[str]:
    """Return the saves that have left data, or a draft of their manifest, among some files."""
    found = (name for name in files if name.endswith((".data", "-manifest.tmp", "-start.tmp")))
    return set(filter(None, map(names.save_of, found)))


def by_number(steps: Iterable[Step]) -> dict[int, Step]:
    """Return the readable ones of some steps, in order. Of two with one number, ours counts."""
    readable = (step for step in steps if step.is_readable)
    return {s.number: s for s in sorted(readable, key=lambda s: (s.number, s.kind is Kind.OWN))}


def opened(step: Step, earlier: Step | None = None) -> Step:
    """Read what a step says of itself. It may turn out damaged or out of reach.

    Args:
        earlier: The same entry at an earlier look. What has not changed is not read again.

    Raises:
        FileNotFoundError: A file has gone since the step was listed.
    """
    try:
        if step.kind is Kind.OWN:
            return _opened_own(step, earlier)
        if step.kind is Kind.ORBAX:
            listed = Folder(step.folder, dict(step.files))
            metrics = metrics_by_name(records.metrics_of(listed), step.folder)
            step = dataclasses.replace(step, metrics=metrics, time=records.time_of(listed))
        return dataclasses.replace(step, is_open=True)
    except FileNotFoundError:
        raise
    except ReplacedError as error:
        raise FileNotFoundError(str(error)) from None
    except CorruptError as error:
        return dataclasses.replace(step, kind=Kind.DAMAGED, error=error)
    except (OSError, UnsupportedError) as error:  # A newer format version is no damage.
        return dataclasses.replace(step, kind=Kind.UNREACHABLE, error=error)


def _opened_own(step: Step, earlier: Step | None) -> Step:
    if earlier is not None and _is_same_save(step, earlier):
        has_same_notes = set(filter(names.is_notes, step.files)) == set(earlier.notes.files)
        if has_same_notes and step.files == earlier.files and not earlier.notes.damaged:
            return earlier
        step = dataclasses.replace(earlier, files=step.files, entry=None)
    else:
        source = NativeSource(step.folder)
        step = as_saved(step, source.manifest, source.facts.metadata)
        if (damage := damage_marks.known_damage(source, step.files)) is not None:
            return dataclasses.replace(step, kind=Kind.DAMAGED, error=damage)
    listed = [name for name, entry in step.files.items() if not (entry.error or entry.is_folder)]
    if not step.notes.files and not any(map(names.is_notes, listed)) and not step.notes.damaged:
        return step
    return dataclasses.replace(step, notes=notes.read(step.folder, listed, step.first_save))


def _is_same_save(step: Step, earlier: Step) -> bool:
    if earlier.kind is not Kind.OWN or not earlier.is_open:
        return False
    if damage_marks.is_noted(step.folder, earlier.save):
        return False
    if damage_marks.MARK + earlier.save in step.files.keys() - earlier.files.keys():
        return False
    # The names of a step's data files tell which save it is.
    if earlier.data_sizes and step.files == earlier.files:
        return True
    return manifest.save_in(step.folder) == earlier.save


def as_saved(step: Step, stored: Manifest, metadata: Any) -> Step:
    """Return a step of ours with what its manifest and its metadata say."""
    # A step may come from a plain `save` or from `convert`, with any metadata.
    given = metadata.get("metrics") if isinstance(metadata, dict) else None
    rules = _rules_in(stored, step.folder)
    is_reported = rules is not None and stored.run_rules.get("is_reported") is True
    return dataclasses.replace(
        step,
        is_open=True,
        save=stored.save,
        first_save=stored.first_save,
        metrics=metrics_by_name(given, step.folder),
        nbytes=int(stored.table.piece_sizes.sum()),
        time=stored.stamp.time if stored.stamp else None,
        rules=rules,
        is_trimmed=stored.is_trimmed,
        reported_metric=rules.best.metric if is_reported and rules and rules.best else None,
        data_sizes={file.name: file.size for file in stored.files},
    )


def _rules_in(stored: Manifest, folder: Store) -> StoredRules | None:
    try:
        return None if stored.run_rules is None else StoredRules.from_fields(stored.run_rules)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise CorruptError(f"{folder}/{manifest.NAME} has malformed rules.") from None
