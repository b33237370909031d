"""What a run's folder holds. Resuming, restoring, verifying, listing and pruning all ask here."""

import contextlib
import dataclasses
import enum
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jaxckpt.errors import CorruptError, ReplacedError, UnsupportedError
from jaxckpt.formats.format import Stamp
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.orbax import records
from jaxckpt.formats.shared import step_names
from jaxckpt.runfolder import damage_marks
from jaxckpt.runfolder.metric_names import metrics_by_name
from jaxckpt.stores import Store, names
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import count, printable, some
from jaxckpt.threads import run_all

TO_TAKE_OVER = (
    "To go on from one, give a new run that checkpoint as its step N, with "
    'jaxckpt.convert(its_path, "new_run/N").'
)
_WORTH_LISTING_AHEAD = 8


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
    """One entry that is named as a step.

    Attributes:
        files: What its folder holds.
        error: Why it is damaged or out of reach.
        save: What tells it from another checkpoint of the same step. This and all after it are
            known once `opened` has read the manifest. Orbax's steps have only metrics and a time.
        first_save: What it was saved as, before it was saved again or trimmed.
        time: When it was saved, in seconds since 1970, if the manifest says.
    """

    number: int
    name: str
    kind: Kind
    folder: Store
    files: Mapping[str, Entry] = field(default_factory=dict)
    error: Exception | None = None
    save: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    nbytes: int = 0
    first_save: str = ""
    time: float | None = None

    @property
    def is_readable(self) -> bool:
        """Whether a run can go on from it, as far as is known."""
        return self.kind is Kind.OWN or self.is_anothers

    @property
    def is_anothers(self) -> bool:
        """Whether another library wrote it, so that a run may read it and never changes it."""
        return self.kind in (Kind.ORBAX, Kind.FLAX)

    @property
    def is_own_unfinished(self) -> bool:
        """Whether it has data files of ours, and no manifest."""
        return self.kind is Kind.UNFINISHED and any(map(names.save_of, self.files))

    @property
    def may_be_own(self) -> bool:
        """Whether it is a step of ours, finished or not, or one that cannot be looked at."""
        return self.kind in (Kind.OWN, Kind.UNREACHABLE) or self.is_own_unfinished

    def __str__(self) -> str:
        name = f"Step {self.number}" if self.name == str(self.number) else printable(self.name)
        return f"{name} is {self.kind.value}." + (f" {self.error}" if self.error else "")


class RunFolder:
    """One listing of a folder. Each entry is looked into only when it is asked about, and once."""

    def __init__(self, store: Store) -> None:
        self.store, self.entries = store, store.list()
        self.listed = Folder(store, self.entries)
        self._parsed = {name: one for name in self.entries if (one := step_names.parse(name))}
        self._looked: dict[str, Step] = {}
        self._listed_ahead: dict[str, dict[str, Entry]] = {}

    def list_ahead(self) -> None:
        """Say that every step will be looked into. A bucket can list many in one request."""
        if len(self._parsed) > _WORTH_LISTING_AHEAD:
            with contextlib.suppress(OSError):  # Then each step tells what is wrong with it.
                self._listed_ahead = self.store.list_subfolders()

    def newest_first(self) -> Iterator[Step]:
        """Yield every entry that is or may be a step. Ours comes first among equal numbers."""
        return (step for step in map(self.look, self.names()) if step.kind is not Kind.NONE)

    def every_step(self) -> list[Step]:
        """Return what `newest_first` yields, oldest first."""
        self.list_ahead()
        run_all(self.look, self.names(), self.store.readers)
        return list(self.newest_first())[::-1]

    def names(self) -> list[str]:
        """Return the names under which a step may lie, newest first."""
        chosen = self._usual_names
        if len(chosen) < len(self._parsed) and not self._has_usual_step:
            chosen = [*chosen, *(step.name for step in self.oddly_named())]
        return self._sorted(chosen)

    def number_of(self, name: str) -> int:
        """Return the number in one of `names`."""
        return self._parsed[name].number

    def numbered(self, number: int) -> list[Step]:
        """Return the entries that are or may be one step, ours first."""
        found = (self.look(name) for name in self.names() if self.number_of(name) == number)
        return [step for step in found if step.kind is not Kind.NONE]

    def oddly_named(self) -> list[Step]:
        """Return Orbax's steps under a prefix such as `run_`. Beside others they are exports."""
        odd = [self.look(name) for name, one in self._parsed.items() if not one.is_usual]
        found = [s for s in odd if s.kind is not Kind.NONE and orbax.EMBEDDED not in s.files]
        if len(prefixes := {self._parsed[s.name].prefix for s in found if s.is_readable}) > 1:
            raise UnsupportedError(
                f"{printable(self.store)} holds Orbax steps under several prefixes "
                f"({some(sorted(prefixes))}). Give the path of one step."
            )
        return found

    def look(self, name: str) -> Step:
        """Tell what an entry is by the names in it. `opened` finds out more about one of ours."""
        if name not in self._looked:
            number, folder = self._parsed[name].number, self.store.child(name)
            try:
                kind, files = self._kind(name, folder)
                self._looked[name] = Step(number, name, kind, folder, files)
            except OSError as error:
                kind = Kind.UNREACHABLE if self._parsed[name].may_be_read else Kind.FOREIGN
                self._looked[name] = Step(number, name, kind, folder, error=error)
        return self._looked[name]

    @functools.cached_property
    def is_checkpoint(self) -> bool:
        """Whether the folder is itself one checkpoint, of ours or of Orbax's."""
        return self._is_orbax_checkpoint or manifest.NAME in self.entries

    @functools.cached_property
    def _is_orbax_checkpoint(self) -> bool:
        return (
            orbax.STEP in self.entries or orbax.TREE in self.entries or orbax.is_tree(self.listed)
        )

    @functools.cached_property
    def _usual_names(self) -> list[str]:
        return [name for name, one in self._parsed.items() if one.is_usual]

    @functools.cached_property
    def _has_usual_step(self) -> bool:
        steps = map(self.look, self._sorted(self._usual_names))
        return any(step.is_readable or step.kind is Kind.UNREACHABLE for step in steps)

    @functools.cached_property
    def _has_own_step(self) -> bool:
        own = self._sorted(name for name, one in self._parsed.items() if one.is_ours)
        return any(self.look(name).kind is Kind.OWN for name in own)

    def _sorted(self, chosen: Iterable[str]) -> list[str]:
        def order(name: str) -> tuple[int, float, bool, str]:
            parsed = self._parsed[name]
            return parsed.number, parsed.fraction, parsed.is_ours, name

        return sorted(chosen, key=order, reverse=True)

    def _kind(self, name: str, folder: Store) -> tuple[Kind, Mapping[str, Entry]]:
        parsed, entry = self._parsed[name], self.entries[name]
        if entry.error is not None:
            raise entry.error
        if not entry.is_folder:
            if parsed.prefix and parsed.may_be_read and _is_flaxs(self.listed.head(name)):
                return Kind.FLAX, {}
            return Kind.FOREIGN if step_names.is_checkpoint_file(name) else Kind.NONE, {}
        files = self._listed_ahead.get(name) or folder.list()
        if parsed.is_ours and (kind := own_kind(files)) is not Kind.NONE:
            return kind, files
        if self._is_orbax_checkpoint or orbax.MARKER in self.entries:
            return Kind.NONE, files
        if parsed.is_temporary:
            return Kind.UNFINISHED if parsed.is_usual else Kind.NONE, files
        if parsed.prefix and orbax.EMBEDDED in files and self._has_own_step:
            return Kind.NONE, files  # The run's own export.
        listed = Folder(folder, files)
        if parsed.may_be_read:
            is_in_step = not parsed.is_usual and step_names.is_usual(self.listed.name)
            if is_in_step and orbax.is_tree(listed):
                return Kind.FOREIGN, files  # This folder is a step, and that is one of its items.
            if state := orbax.state_of_save(listed):
                return Kind.UNFINISHED if state == "unfinished" else Kind.ORBAX, files
        known = manifest.NAME, orbax.TREE, orbax.STEP
        is_foreign = parsed.is_usual and step_names.holds_checkpoint(parsed, _below(listed), known)
        return Kind.FOREIGN if is_foreign else Kind.NONE, files


def own_kind(files: Mapping[str, Entry]) -> Kind:
    """Tell what a folder under one of our step names is, by what we have written in it."""
    if (found := files.get(manifest.NAME)) is not None:
        if found.error is not None:
            raise found.error
        return Kind.OWN
    started = any(names.save_of(name) and not names.is_lease(name) for name in files)
    return Kind.UNFINISHED if started else Kind.NONE


def _is_flaxs(head: bytes) -> bool:
    """Tell by its first bytes whether a file is one of Flax's, and no export of ours."""
    from jaxckpt.formats.shared import embedded_outline, messagepack

    return messagepack.begins(head) and embedded_outline.PREFIX not in head


def _below(folder: Folder) -> list[str]:
    """Return the names of the files in a folder and in those right below it."""
    levels = (one.entries for one in (folder, *folder.subfolders()))
    return [name for level in levels for name in level if not level[name].is_folder]


def is_orbaxs(step: Step) -> bool:
    """Tell whether Orbax has written to a step's folder, whatever has become of that."""
    is_own = manifest.NAME in step.files
    marked = orbax.STEP in step.files or orbax.TREE in step.files
    return marked or step.is_anothers or (step.kind is Kind.DAMAGED and not is_own)


def look_again(run: Store, number: int) -> Step:
    """Tell what one of our step names holds now, without listing the run."""
    step = Step(number, str(number), Kind.NONE, run.child(str(number)))
    try:
        # A link that leads nowhere lists as an absent folder does. Only its parent can tell.
        files = step.folder.list()
        if not files and os.path.islink(step.folder.location):
            return RunFolder(run).look(step.name)
        return dataclasses.replace(step, kind=own_kind(files), files=files)
    except NotADirectoryError:
        return step
    except OSError as error:
        return dataclasses.replace(step, kind=Kind.UNREACHABLE, error=error)


def by_number(steps: Iterable[Step]) -> dict[int, Step]:
    """Return the readable ones of some steps. Of two with one number, ours counts."""
    readable = (step for step in steps if step.is_readable)
    return {s.number: s for s in sorted(readable, key=lambda s: (s.number, s.kind is Kind.OWN))}


def folder_of(run: Store, number: int) -> Store:
    """Return where a step lies, under whichever name, or else where a run would save it."""
    if (own := look_again(run, number)).kind is Kind.NONE:
        with contextlib.suppress(NotADirectoryError):
            return next((s for s in RunFolder(run).numbered(number) if s.is_anothers), own).folder
    return own.folder


def opened(step: Step) -> Step:
    """Read what a step says of itself. It may turn out damaged, out of reach or gone."""
    if step.kind not in (Kind.OWN, Kind.ORBAX):
        return step
    try:
        return _opened_own(step) if step.kind is Kind.OWN else _opened_orbaxs(step)
    except (FileNotFoundError, ReplacedError):
        return dataclasses.replace(step, kind=Kind.NONE)
    except CorruptError as error:
        return dataclasses.replace(step, kind=Kind.DAMAGED, error=error)
    except (OSError, UnsupportedError) as error:  # A newer format version is no damage.
        return dataclasses.replace(step, kind=Kind.UNREACHABLE, error=error)


def _opened_own(step: Step) -> Step:
    source = open_own(step)
    # A step may come from a plain `save` or from `convert`, with any metadata.
    given = source.metadata.get("metrics") if isinstance(source.metadata, dict) else None
    metrics, nbytes = metrics_by_name(given, step.folder), source.outline.nbytes
    step = dataclasses.replace(step, metrics=metrics, nbytes=nbytes)
    return as_saved(step, source.identity, source.manifest.stamp or Stamp())


def _opened_orbaxs(step: Step) -> Step:
    listed = Folder(step.folder, dict(step.files))
    metrics = metrics_by_name(records.metrics_of(listed), step.folder)
    return dataclasses.replace(step, metrics=metrics, time=records.time_of(listed))


def as_saved(step: Step, save: str, stamp: Stamp) -> Step:
    """Return a step with the name and the stamp of its save."""
    time, first_save = stamp.in_manifest_of(save)
    return dataclasses.replace(step, save=save, first_save=first_save, time=time)


def open_own(step: Step) -> NativeSource:
    """Open a step of ours. Damage that a run has met, and that is still there, is raised."""
    if step.files[manifest.NAME].is_folder:
        raise CorruptError(f"{step.folder}/{manifest.NAME} is a folder. Use another copy.")
    source = NativeSource(step.folder)
    if (damage := damage_marks.known_damage(source, step.files)) is not None:
        raise damage
    return source


def warnings_for(run: Store, passed: Sequence[Step], taken: Step, verb: str) -> list[str]:
    """Return what must be said when a step is taken, and newer entries are passed over.

    One unfinished step is a save that was killed, or is under way, and goes without saying.
    """
    so = f"so {verb} step {taken.number}"
    found = [
        f"Step {s.number} is damaged, {so}. {s.error}" for s in passed if s.kind is Kind.DAMAGED
    ]
    if unfinished := several_unfinished(run, passed):
        found.append(f"{unfinished}, {so}. If it is a copy, check that the copy is complete.")
    if foreign := [s.name for s in passed if s.kind is Kind.FOREIGN and _is_after(s, taken)]:
        found.append(
            f"{run} has {some(foreign)}, which a run cannot read as steps, {so}. {TO_TAKE_OVER}"
        )
    return found


def _is_after(step: Step, other: Step) -> bool:
    first, second = (step_names.parse(one.name) for one in (step, other))
    return bool(
        first and second and first.number + first.fraction > second.number + second.fraction
    )


def several_unfinished(run: Store, steps: Sequence[Step]) -> str | None:
    """Say so if more than one step lacks its manifest, which no single kill explains."""
    if len(found := sorted(step.number for step in steps if step.is_own_unfinished)) < 2:
        return None
    return f"{run} has {count(len(found), 'step')} with data but no {manifest.NAME} ({some(found)})"
