"""The entries of a run's folder, and what each one's own files say of it.

A `Listing` tells by names alone what `Kind` of thing an entry is, and gives a `Step`. `open_step`
then reads its manifest, and two kinds of small files that may have been added since its save: the
`Notes` with its scores, and a mark that its data is damaged. Whether a step that is absent should
be there is for `state.py` to judge.
"""

import contextlib
import dataclasses
import enum
import errno
import functools
import os
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxckpt import limits
from jaxckpt.errors import CheckpointError, CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.conventions.step_names import StepName
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.orbax import records
from jaxckpt.native import manifest, plan
from jaxckpt.native.manifest import Manifest
from jaxckpt.native.read import NativeSource
from jaxckpt.runfolder.journal import LAST_TURN, Journal, StoredRules, is_writer_alive
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some
from jaxckpt.tree.encoding import pack, require

DAMAGE_MARK = ".damaged-"
"""Followed by a save's name, the file that tells later processes which piece of a step failed."""
_WORTH_LISTING_AHEAD = 8
"""With more steps than this, a bucket is asked for the files of all of them in one request."""
_LONGEST_LIST_OF_METRICS = 100
"""A longer list is data, such as a histogram, and its items are not taken for metrics."""
_BYTES_FOR_EACH_METRIC = 500
"""About how much memory a metric takes once it is a curve of the history."""
Metrics = Mapping[str, float]
Scores = Mapping[str, tuple[int, float]]
"""The turn and the value of each metric's latest report."""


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
class Notes:
    """What protects a step and came after its save, kept in files in the step's own folder.

    The journal and the settings know all of it too. But they are hidden, so `cp -r run/*` leaves
    them behind. Like the journal, the notes are the union of files that never change.

    Attributes:
        is_pinned: Whether it stays because a rule that has been replaced was keeping it.
        rules: The run's rules, if they are no longer those in its manifest.
        files: The files that they were read from, which new notes replace.
        damaged: The files that cannot be read.
    """

    scores: Scores = field(default_factory=dict)
    is_pinned: bool = False
    rules: StoredRules | None = None
    files: tuple[str, ...] = ()
    damaged: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One entry of a run's folder that is named as a step, or one step that the journal expects.

    A listing gives the first fields. The rest are known once `open_step` has read the manifest.

    Attributes:
        files: What its folder holds.
        error: Why it is damaged or out of reach.
        fraction: What follows the whole `number`, since Flax's steps may be floats.
        is_lost: Whether the journal expects it, and nothing of it is left.
        is_debris: Whether all of its data is from a save or a deletion that has an intent.
        entry: How the run's folder listed it. While a later listing shows the same, the step is
            not read again. None if it could change without that showing in a listing.
        is_open: Whether the fields below are known. Orbax's steps have only metrics and a time.
        save: The unique name of the save that wrote its manifest.
        first_save: The name of the save that first stored these weights. Scores are tied to it,
            since a trim, or saving the same arrays again, changes only `save`.
        time: When it was saved, in seconds since 1970, if the manifest says.
        rules: The run's rules at that time, if the manifest says.
        reported_metric: The metric of their `keep_best`, if by then it had come by `run.report`.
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
        if self.kind in (Kind.DAMAGED, Kind.UNFINISHED):
            return manifest.NAME in self.files or bool(self.saves) or self.is_lost
        return self.kind in (Kind.OWN, Kind.UNREACHABLE)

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
        """Whether it has a hold: a file by which `run.follow` asks that it not be deleted yet."""
        leases = (name for name in self.files if names.is_lease(name))
        return any(is_writer_alive(name, self.files[name]) for name in leases)

    def order(self) -> tuple[int, float, bool, str]:
        """Return what entries are sorted by. Among equal numbers, ours counts as the newest."""
        return self.number, self.fraction, self.name == str(self.number), self.name

    def __str__(self) -> str:
        name = f"Step {self.number}" if self.name == str(self.number) else printable(self.name)
        sentence = f"{name} is {self.kind.value}."
        return f"{sentence} {self.error}" if self.error else sentence


def saves_among(files: Iterable[str]) -> set[str]:
    """Return the saves that have left data, or a draft of their manifest, among some files."""
    written = (name for name in files if name.endswith((".data", "-manifest.tmp", "-start.tmp")))
    return {save for save in map(names.save_of, written) if save}


def by_number(steps: Iterable[Step]) -> dict[int, Step]:
    """Return the readable ones of some steps, in order. Of two with one number, ours counts."""
    readable = [step for step in steps if step.is_readable]
    readable.sort(key=lambda step: (step.number, step.kind is Kind.OWN))
    return {step.number: step for step in readable}


# --- Telling what an entry is, by the names of its files ---


class Listing:
    """One listing of a run's folder: which of its entries are steps, and whose.

    It goes by the names of files, and opens no step. Each entry is looked into only when it is
    asked about, and once.
    """

    def __init__(self, store: Store, entries: dict[str, Entry]) -> None:
        self.store = store
        self.entries = entries
        self._folder = Folder(store, entries)
        self._looked: dict[str, Step] = {}
        self._listed_ahead: dict[str, dict[str, Entry]] = {}

    @functools.cached_property
    def _parsed(self) -> dict[str, StepName]:
        """The entries whose names have a step's number in them."""
        parsed = {name: step_names.parse_loosely(name) for name in self.entries}
        return {name: step_name for name, step_name in parsed.items() if step_name is not None}

    def has_other_steps_now(self) -> bool:
        """List the folder again, and tell whether a name with a step's number has come or gone."""
        return set(filter(step_names.parse_loosely, self.store.names())) != self._parsed.keys()

    def list_ahead(self) -> None:
        """Say that every step will be looked into. A bucket can list many in one request."""
        if len(self._parsed) > _WORTH_LISTING_AHEAD:
            with contextlib.suppress(
                OSError
            ):  # Each step is then listed alone, with its own error.
                self._listed_ahead = self.store.list_subfolders(self._parsed)

    def step_names(self, prefix_taken_over: Callable[[], str | None]) -> dict[str, StepName]:
        """Return the names under which a step may lie, newest first, and ours first among equals.

        A name with an unusual prefix, such as `model_7`, may as well be that of an export. It
        counts if there is no other step, or if the run has taken over steps with that prefix.

        Args:
            prefix_taken_over: Gives that prefix. It may read a step, so it is called on demand.
        """
        chosen = [name for name, parsed in self._parsed.items() if parsed.is_usual]
        unusual = [name for name, parsed in self._parsed.items() if not parsed.is_usual]
        if unusual:
            if any(map(self._may_be_read, self._sorted(chosen))):
                prefix = prefix_taken_over()
                unusual = [name for name in unusual if self._parsed[name].prefix == prefix]
            chosen += self._steps_among(unusual)
        return {name: self._parsed[name] for name in self._sorted(chosen)}

    def _may_be_read(self, name: str) -> bool:
        step = self.look(name)
        return step.is_readable or step.kind is Kind.UNREACHABLE

    def _steps_among(self, unusual: Iterable[str]) -> list[str]:
        """Return those of some unusual names that hold a checkpoint, and no export of ours."""
        steps = [
            step
            for step in map(self.look, unusual)
            if step.kind is not Kind.NONE and orbax.EMBEDDED not in step.files
        ]
        prefixes = {self._parsed[step.name].prefix for step in steps if step.is_readable}
        if len(prefixes) > 1:
            raise UnsupportedError(
                f"{printable(self.store)} holds Orbax steps under several prefixes "
                f"({some(sorted(prefixes))}). Give the path of one step."
            )
        return [step.name for step in steps]

    def _sorted(self, chosen: Iterable[str]) -> list[str]:
        def order(name: str) -> tuple[int, float, bool, str]:
            parsed = self._parsed[name]
            return parsed.number, parsed.fraction, parsed.is_ours, name

        return sorted(chosen, key=order, reverse=True)

    @functools.cached_property
    def is_checkpoint(self) -> bool:
        """Whether the folder is itself one checkpoint, of ours or of Orbax's."""
        return manifest.NAME in self.entries or self._is_orbax_checkpoint

    @functools.cached_property
    def _is_orbax_checkpoint(self) -> bool:
        is_marked = any(name in self.entries for name in (orbax.STEP, orbax.TREE, orbax.MARKER))
        return is_marked or orbax.is_tree(self._folder)

    @functools.cached_property
    def newest_own(self) -> Step | None:
        """The newest step that has a manifest of ours."""
        own = self._sorted(name for name, parsed in self._parsed.items() if parsed.is_ours)
        return next((step for step in map(self.look, own) if step.kind is Kind.OWN), None)

    def look(self, name: str) -> Step:
        """Tell what an entry is by the names in it. One of our own names need not be listed."""
        if name not in self._looked:
            self._looked[name] = self._classify(name)
        return self._looked[name]

    def _classify(self, name: str) -> Step:
        parsed = step_names.parse_loosely(name)
        assert parsed is not None
        folder = self.store.child(name)
        try:
            kind, files = self._kind(name, parsed, folder)
        except OSError as failure:
            if parsed.may_be_read:
                kind = Kind.UNREACHABLE
            elif parsed.is_usual:
                kind = Kind.FOREIGN
            else:
                kind = Kind.NONE
            return Step(parsed.number, name, kind, folder, error=failure)
        step = Step(parsed.number, name, kind, folder, files, fraction=parsed.fraction)
        if kind is Kind.OWN and files[manifest.NAME].is_folder:
            error = CorruptError(f"{folder}/{manifest.NAME} is a folder. Use another copy.")
            return dataclasses.replace(step, kind=Kind.DAMAGED, error=error)
        return step

    def look_again(self, name: str) -> Step:
        """Do what `look` does, with nothing that has been seen of the entry before."""
        self._looked.pop(name, None)
        self._listed_ahead.pop(name, None)
        return self.look(name)

    def _kind(self, name: str, parsed: StepName, folder: Store) -> tuple[Kind, Mapping[str, Entry]]:
        entry = self.entries.get(name)
        if entry is not None and entry.error is not None:
            raise entry.error
        if entry is not None and not entry.is_folder:
            return self._kind_of_file(name, parsed), {}
        try:
            files = self._listed_ahead[name] if name in self._listed_ahead else folder.list()
        except NotADirectoryError:
            return Kind.NONE, {}
        if not files:
            refuse_dead_link(folder.location)
        if parsed.is_ours and manifest.NAME in files:
            error = files[manifest.NAME].error
            if error is not None:
                raise error
            return Kind.OWN, files
        if parsed.is_ours and saves_among(files):
            return Kind.UNFINISHED, files
        return self._kind_of_other(parsed, Folder(folder, files)), files

    def _kind_of_file(self, name: str, parsed: StepName) -> Kind:
        may_be_flaxs = parsed.prefix and (parsed.may_be_read or not parsed.is_usual)
        if may_be_flaxs and _is_flaxs(self._folder.head(name)):
            return Kind.FLAX if parsed.may_be_read else Kind.FOREIGN
        return Kind.FOREIGN if step_names.is_checkpoint_file(name) else Kind.NONE

    def _kind_of_other(self, parsed: StepName, folder: Folder) -> Kind:
        """Tell what a folder is that holds no step of ours."""
        if self._is_orbax_checkpoint:
            return Kind.NONE
        if parsed.is_temporary:
            return Kind.UNFINISHED if parsed.is_usual else Kind.NONE
        if parsed.prefix and orbax.EMBEDDED in folder.entries and self.newest_own is not None:
            return Kind.NONE  # It is the run's own export.
        if not parsed.is_usual and orbax.is_tree(folder):
            is_item_of_a_step = step_names.is_usual(self._folder.name)
            if is_item_of_a_step or not parsed.may_be_read:
                return Kind.FOREIGN
        if parsed.may_be_read:
            state = orbax.state_of_save(folder)
            if state:
                return Kind.UNFINISHED if state == "unfinished" else Kind.ORBAX
        known = manifest.NAME, orbax.TREE, orbax.STEP
        is_foreign = parsed.is_usual and step_names.holds_checkpoint(parsed, _below(folder), known)
        return Kind.FOREIGN if is_foreign else Kind.NONE


def refuse_dead_link(path: str) -> None:
    """Raise if a path is a link that leads nowhere. That lists as an absent folder does."""
    if os.path.islink(path) and not os.path.exists(path):
        reason = "The link leads nowhere. Bring back its target, or remove it"
        raise OSError(errno.ENXIO, reason, path)


def _is_flaxs(head: bytes) -> bool:
    """Tell by its first bytes whether a file is one of Flax's, and no export of ours."""
    from jaxckpt.containers import messagepack
    from jaxckpt.formats.exports import embedded_outline

    return messagepack.begins(head) and embedded_outline.PREFIX not in head


def _below(folder: Folder) -> list[str]:
    """Return the names of the files in a folder and in those right below it."""
    levels = (level.entries for level in (folder, *folder.subfolders()))
    return [name for level in levels for name in level if not level[name].is_folder]


# --- Opening a step ---


def open_step(step: Step, earlier: Step | None = None) -> Step:
    """Read what a step says of itself. It may turn out damaged or out of reach.

    Args:
        earlier: The same entry at an earlier look. What has not changed is not read again.

    Raises:
        FileNotFoundError: A file has gone since the step was listed.
    """
    try:
        if step.kind is Kind.OWN:
            return _open_own_step(step, earlier)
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


def _open_own_step(step: Step, earlier: Step | None) -> Step:
    if earlier is not None and _is_same_save(step, earlier):
        has_same_notes = set(filter(names.is_notes, step.files)) == set(earlier.notes.files)
        if has_same_notes and step.files == earlier.files and not earlier.notes.damaged:
            return earlier
        step = dataclasses.replace(earlier, files=step.files, entry=None)
    else:
        source = NativeSource(step.folder)
        step = as_saved(step, source.manifest, source.facts.metadata)
        damage = known_damage(source, step.files)
        if damage is not None:
            return dataclasses.replace(step, kind=Kind.DAMAGED, error=damage)
    listed = [name for name, entry in step.files.items() if not (entry.error or entry.is_folder)]
    if not step.notes.files and not any(map(names.is_notes, listed)) and not step.notes.damaged:
        return step
    return dataclasses.replace(step, notes=read_notes(step.folder, listed, step.first_save))


def _is_same_save(step: Step, earlier: Step) -> bool:
    """Tell whether what an earlier look has read from a step's manifest still holds."""
    if earlier.kind is not Kind.OWN or not earlier.is_open:
        return False
    if is_damage_noted(step.folder, earlier.save):
        return False
    if DAMAGE_MARK + earlier.save in step.files.keys() - earlier.files.keys():
        return False
    # Data files are named after their save, so the same files mean the same manifest.
    if earlier.data_sizes and step.files == earlier.files:
        return True
    return manifest.save_in(step.folder) == earlier.save


def as_saved(step: Step, stored: Manifest, metadata: Any) -> Step:
    """Return a step of ours with what its manifest and its metadata say."""
    # A step may come from a plain `save` or from `convert`, with any metadata.
    given = metadata.get("metrics") if isinstance(metadata, dict) else None
    rules = _rules_in(stored, step.folder)
    reported_metric = None
    if rules is not None and rules.best is not None and stored.run_rules.get("is_reported") is True:
        reported_metric = rules.best.metric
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
        reported_metric=reported_metric,
        data_sizes={file.name: file.size for file in stored.files},
    )


def _rules_in(stored: Manifest, folder: Store) -> StoredRules | None:
    try:
        return None if stored.run_rules is None else StoredRules.from_fields(stored.run_rules)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise CorruptError(f"{folder}/{manifest.NAME} has malformed rules.") from None


def metrics_by_name(metrics: Any, folder: Store) -> dict[str, float]:
    """Return the numbers in the metrics that a step has stored, with nested names joined by `/`.

    Orbax takes any tree as metrics. A lone number gets the name `metrics`.
    """
    numbers: dict[str, float] = {}
    nbytes = 0
    pending = [("", metrics)]
    for name, value in pending:  # The list grows as containers are opened.
        is_short_list = isinstance(value, list) and len(value) <= _LONGEST_LIST_OF_METRICS
        if isinstance(value, dict) or is_short_list:
            # Each child repeats its parent's name, so a small file could ask for much memory.
            nbytes += (_BYTES_FOR_EACH_METRIC + len(name)) * len(value)
            if nbytes > limits.EXPANDED_BYTES.value:
                limits.EXPANDED_BYTES.check(nbytes, f"A metric of {folder}")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}/{key}" if name else str(key), inner) for key, inner in items]
        else:
            number = _as_number(value)
            if number is not None:
                numbers.setdefault(name or "metrics", number)
    return numbers


def _as_number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_number = type(value) is float or (type(value) is int and abs(value) < 1e308)
    return float(value) if is_number else None


# --- A step's scores and notes ---


def metrics_of(journal: Journal, step: Step) -> Metrics:
    """Return the metrics that an open step was saved with, and over them those reported since."""
    return {**step.metrics, **score_values(scores_of(journal, step))}


def scores_of(journal: Journal, step: Step) -> Scores:
    """Return all that has been reported on an open step."""
    return latest_scores(recorded_scores(journal, step.number, step.first_save), step.notes.scores)


def recorded_scores(journal: Journal, number: int, first_save: str) -> Scores:
    """Return the journal's reports on some weights. Another library's step has no first save."""
    reports = (event for event in journal.reports_of(number) if event.first_save == first_save)
    return {name: (event.turn, value) for event in reports for name, value in event.metrics.items()}


def latest_scores(first: Scores, second: Scores) -> Scores:
    """Return the later report of each metric. A tie goes to the first."""
    scores = dict(first)
    for name, (turn, value) in second.items():
        if name not in scores or turn > scores[name][0]:
            scores[name] = turn, value
    return scores


def score_values(scores: Scores) -> dict[str, float]:
    """Return some scores without their turns."""
    return {name: value for name, (_, value) in scores.items()}


def read_notes(folder: Store, listed: Iterable[str], first_save: str) -> Notes:
    """Return the notes on some weights, among the files of their folder.

    Raises:
        FileNotFoundError: A file has been replaced since it was listed.
    """
    union = Notes()
    files = []
    damaged = []
    for name in sorted(filter(names.is_notes, listed)):
        try:
            subject, notes = manifest.decode_sealed(folder.get(name), name, _decode_notes)
        except (CheckpointError, PermissionError):
            damaged.append(name)
            continue
        files.append(name)
        if subject == first_save:  # Other notes are about weights that have been replaced.
            union = Notes(
                scores=latest_scores(union.scores, notes.scores),
                is_pinned=union.is_pinned or notes.is_pinned,
                rules=notes.rules or union.rules,
            )
    return dataclasses.replace(union, files=tuple(files), damaged=tuple(damaged))


def write_notes(folder: Store, first_save: str, notes: Notes) -> None:
    """Store notes in place of those that they were read from."""
    fields = {
        "first_save": first_save,
        "scores": dict(notes.scores),
        "pinned": notes.is_pinned,
        "rules": None if notes.rules is None else notes.rules.as_fields(),
    }
    with names.new_save() as own:
        name = names.notes_file(own)
        scratch = names.scratch_file(own, "notes")
        folder.publish(name, manifest.seal(pack(fields)), replace=True, scratch=scratch)
    folder.delete(notes.files)
    if manifest.NAME not in folder.names():  # The step was deleted meanwhile.
        folder.delete([name])
        folder.remove_if_empty()


def _decode_notes(fields: dict[str, Any]) -> tuple[str, Notes]:
    scores = {name: (turn, value) for name, (turn, value) in fields["scores"].items()}
    for name, (turn, value) in scores.items():
        is_turn = type(turn) is int and 0 < turn < LAST_TURN
        require(type(name) is str and is_turn and type(value) is float, "a score")
    rules = StoredRules.from_fields(fields["rules"]) if fields["rules"] else None
    return fields["first_save"], Notes(scores, fields["pinned"] is True, rules)


# --- Damage that was found in a step's data ---


_damaged: dict[tuple[str, str], int] = {}
"""One failing piece of each damaged step that this process has met, by location and save."""
_repaired: set[tuple[str, str]] = set()
"""The steps that this process has read to their end without a fault, whatever mark they carry."""


def note_damage(folder: Store, save: str, piece: int) -> None:
    """Remember, in this process, that a piece of a step has failed.

    A run reads no array data when it lists its steps, so this is how it knows that one is damaged.
    It is believed only while that piece still fails, so a step that is repaired counts again.
    """
    _damaged[folder.location, save] = piece
    _repaired.discard((folder.location, save))


def is_damage_noted(folder: Store, save: str) -> bool:
    """Tell whether this process has met damage in a step, and has not seen it repaired."""
    return (folder.location, save) in _damaged


def find_damage(source: NativeSource, suspect: int = 0) -> CorruptError | None:
    """Read a step up to its first damage, starting with one piece, and remember the outcome."""
    table = source.manifest.table
    key = source.store.location, source.facts.identity
    pieces = np.arange(len(table.piece_sizes))
    try:
        for group in [slice(suspect, suspect + 1), *plan.files(table.piece_sizes, 1)]:
            source.read(table.requests(pieces[group]))
    except CorruptError as error:
        if error._piece is None:
            raise
        note_damage(source.store, *error._piece)
        return error
    _damaged.pop(key, None)
    _repaired.add(key)
    return None


def known_damage(source: NativeSource, files: Container[str]) -> CorruptError | None:
    """Return the damage for which a step was passed over, unless it has been repaired."""
    key = source.store.location, source.facts.identity
    mark = DAMAGE_MARK + source.facts.identity
    if key in _damaged:
        return find_damage(source, _damaged[key])
    if mark not in files or key in _repaired:
        return None
    text = b""
    with contextlib.suppress(FileNotFoundError):
        text = source.store.get(mark)[:18]
    return find_damage(source, int(text) if text.isdigit() else 0)


def write_damage_marks(run: Store) -> None:
    """Store the damage that this process has noted. Later ones may never read those steps."""
    for (location, save), piece in _damaged.copy().items():
        parent, name = os.path.split(location)
        if parent != run.location:
            continue
        folder = run.child(name)
        if DAMAGE_MARK + save in folder.names():
            continue
        if manifest.save_in(folder) != save:
            _damaged.pop((location, save), None)
            continue
        with names.new_save() as own:
            scratch = names.scratch_file(own, "mark")
            folder.publish(DAMAGE_MARK + save, b"%d" % piece, replace=True, scratch=scratch)
