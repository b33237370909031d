"""One listing of a run's folder: which of its entries are steps, and whose. Only names are read."""

import contextlib
import dataclasses
import errno
import functools
import os
from collections.abc import Callable, Iterable, Mapping

from jaxckpt.errors import CorruptError, UnsupportedError
from jaxckpt.formats.native import manifest
from jaxckpt.formats.orbax import folders as orbax
from jaxckpt.formats.shared import step_names
from jaxckpt.formats.shared.step_names import StepName
from jaxckpt.runfolder.steps import Kind, Step, saves_among
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some

_WORTH_LISTING_AHEAD = 8

"""With more steps than this, a bucket is asked for the files of all of them in one request."""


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
    from jaxckpt.formats.shared import embedded_outline, messagepack

    return messagepack.begins(head) and embedded_outline.PREFIX not in head


def _below(folder: Folder) -> list[str]:
    """Return the names of the files in a folder and in those right below it."""
    levels = (level.entries for level in (folder, *folder.subfolders()))
    return [name for level in levels for name in level if not level[name].is_folder]
