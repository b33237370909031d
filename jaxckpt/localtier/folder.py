"""A local folder: where a run's parts lie in it, who may read them, and which of them stay.

```text
<local>/<run>.local/<step>-<attempt>-<number>/<save>.part
                                             <save>-<process>-<n>.data
                                             whole
```

`<run>` is a hash of the run's identity and location, so that nothing under it can be another run's.
A `.part` file lists the pieces in its data files, and is published after them, as a manifest is.
The empty file `whole` says that every host had written its parts.
"""

import contextlib
import errno
import os
import shutil
import socket
import stat
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from jaxckpt.errors import CheckpointError
from jaxckpt.native import manifest
from jaxckpt.native.parts import Description
from jaxckpt.native.write import PieceLocations
from jaxckpt.stores.base import FileReader, Range
from jaxckpt.stores.local import LocalStore, flush_folder
from jaxckpt.stores.names import LOCAL_RUN, LOCAL_STEP
from jaxckpt.tree.encoding import pack, require

WHOLE = "whole"
PART = ".part"


# --- Names, and what a part says of itself ---


class StepName(NamedTuple):
    """Which save a local step is: its step, its attempt, and its number within that attempt."""

    step: int
    attempt: str
    number: int

    def __str__(self) -> str:
        return f"{self.step}-{self.attempt}-{self.number}"

    @classmethod
    def parse(cls, name: str) -> "StepName | None":
        """Return what a folder's name says, if it is that of a step."""
        match = LOCAL_STEP.fullmatch(name)
        return None if match is None else cls(int(match[1]), match[2], int(match[3]))


class StepFacts(NamedTuple):
    """What all the parts of a step have in common. It is plain data.

    Attributes:
        run: The location of the run, for people.
        time: When it was saved, in seconds since 1970. Its durable form has the same.
        is_for_upload: Whether it was due in the durable tier too.
        processes: How many processes saved it.
        has_own_values: Whether its tree has a `PerProcess`, and so needs a part of each of those.
    """

    run: str
    time: float
    is_for_upload: bool
    processes: int
    has_own_values: bool


@dataclass(frozen=True, eq=False)
class Part:
    """Some pieces of one process's state.

    Attributes:
        owner: The process whose state it is. `description` and the pieces' numbers are that one's.
        originals: How many of its pieces, from the first, are not second copies.
        is_copy: Whether another process has written it, from what the owner sent.
    """

    facts: StepFacts
    owner: int
    originals: int
    description: Description
    placed: PieceLocations
    is_copy: bool = False

    def encode(self) -> bytes:
        """Return the content of its file."""
        fields = {
            "step": self.facts._asdict(),
            "owner": self.owner,
            "originals": self.originals,
            "copy": self.is_copy,
            "description": self.description.encode(),
            "pieces": self.placed.encode(),
        }
        return manifest.seal(pack(fields))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Part":
        """Return the part that `encode` has sealed. Malformed data raises a builtin error."""
        facts = StepFacts(*(fields["step"][name] for name in StepFacts._fields))
        description = Description.decode(fields["description"])
        placed = PieceLocations.decode(fields["pieces"])
        require(0 <= fields["owner"] < facts.processes, "its process")
        require(type(facts.run) is str and 0 <= facts.time < 2**36, "its run or its time")
        require(0 <= fields["originals"] <= len(placed.pieces), "the number of pieces")
        require(all(os.sep not in file.name for file in placed.files), "a file's name")
        require((placed.piece_files < len(placed.files)).all(), "a piece's file")
        blocks = manifest.block_count(description.table.piece_sizes[placed.pieces]).sum()
        require(len(placed.checksums) == blocks * manifest.CHECKSUM, "the number of checksums")
        is_copy = fields.get("copy") is True
        return cls(facts, fields["owner"], fields["originals"], description, placed, is_copy)


class HeldStep(NamedTuple):
    """What one folder holds of a step.

    Attributes:
        parts: Those whose listings can be read, with the copies last.
        was_whole: Whether every host had written its parts.
        damage: What is wrong with each of the other listings.
    """

    name: StepName
    store: LocalStore
    parts: list[Part]
    was_whole: bool
    damage: list[str]


# --- Files that only their owner can read ---


class PrivateStore(LocalStore):
    """The folder of one step. All that is made in it, and on the way to it, is private."""

    file_mode = 0o600

    def prepare(self) -> None:
        _make_private(self.path.parent)
        _make_private(self.path)


def _make_private(folder: Path) -> None:
    """Make a folder and any that lack above it, for this user alone."""
    if not os.path.lexists(folder.parent):
        _make_private(folder.parent)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        flush_folder(str(folder.parent))
    if _require_own(folder) & 0o077:
        folder.chmod(0o700)


def _require_own(folder: Path) -> int:
    """Return a folder's mode. Where all may write, another user may have made it, or a link."""
    status = folder.lstat()
    is_own = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
    if not (is_own and stat.S_ISDIR(status.st_mode)):
        raise PermissionError(errno.EACCES, "It is not a folder of this user's", str(folder))
    return status.st_mode


class HeldOpenStore(LocalStore):
    """Some files that stay readable if they are deleted, for as long as this object lives."""

    def __init__(self, folder: LocalStore, files: Iterable[str]) -> None:
        super().__init__(folder.location)
        self._readers: dict[str, FileReader] = {}
        weakref.finalize(self, _close_all, self._readers)
        for name in files:
            self._readers[name] = folder.open(name, in_bulk=True)

    def open(self, name: str, *, in_bulk: bool = False) -> FileReader:
        return _Borrowed(self._readers[name])


class _Borrowed(FileReader):
    """A reader that another one stands behind. Closing it leaves that open."""

    def __init__(self, reader: FileReader) -> None:
        super().__init__(reader.folder, reader.name)
        self._reader = reader

    @property
    def size(self) -> int:
        return self._reader.size

    def read(self, ranges: Sequence[Range]) -> None:
        self._reader.read(ranges)


def _close_all(readers: dict[str, FileReader]) -> None:
    for reader in readers.values():
        reader.close()


# --- One run's place in a local folder ---


def run_key(identity: str, location: str) -> str:
    """Return the name of a run's own folder. A copy of the run at another place has another."""
    if "://" not in location:
        location = os.path.realpath(location)
    return f"{xxh3_64_hexdigest(os.fsencode(f'{identity} {location}'))}.local"


def other_runs(local: LocalStore, key: str | None) -> list[str]:
    """Return the folders in which runs other than one have steps."""
    with contextlib.suppress(OSError):
        others = [name for name in local.names() if LOCAL_RUN.fullmatch(name) and name != key]
        return sorted(name for name in others if _may_have_steps(local.child(name)))
    return []


def _may_have_steps(folder: LocalStore) -> bool:
    try:
        return bool(folder.names())
    except OSError:  # It is another user's.
        return True


class Site(NamedTuple):
    """Where a process keeps its parts. Processes that share a folder have equal sites."""

    machine: str
    folder: str


def site_of(local: LocalStore, process: int) -> Site:
    """Return this process's site. A folder that is not there counts as shared with nobody."""
    try:  # The containers of one machine have different names, and the same boot.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        machine = socket.gethostname()
    try:
        status = local.path.stat()
    except OSError:
        return Site(machine, f"of process {process}")
    return Site(machine, f"{status.st_dev}-{status.st_ino}")


class RunFolder:
    """The folder, inside a local one, that holds the steps of one run."""

    def __init__(self, local: LocalStore, key: str) -> None:
        self.local = local
        self.store = local.child(key)

    def prepare(self) -> None:
        """Make it, if it is not there."""
        _make_private(self.store.path)

    def step(self, name: StepName) -> PrivateStore:
        """Return the folder of a step, which need not exist."""
        return PrivateStore(self.store.path / str(name))

    def step_names(self) -> list[StepName]:
        """Return the steps of which it has anything."""
        try:
            _require_own(self.store.path)
        except FileNotFoundError:
            return []
        return sorted(filter(None, map(StepName.parse, self.store.names())))

    def remove(self, name: StepName) -> None:
        """Remove a step, as far as that is possible. Other processes may be doing the same."""
        with contextlib.suppress(OSError):
            _require_own(self.store.path)
            folder = self.step(name)
            # Without this file, what a kill leaves of the step does not pass for a loss.
            folder.delete([WHOLE])
            shutil.rmtree(folder.path, ignore_errors=True)


def read_step(store: LocalStore, name: StepName) -> HeldStep:
    """Return what the folder of a step holds. No data file is read."""
    files = store.names()
    parts = []
    damage = []
    for file in sorted(file for file in files if file.endswith(PART)):
        where = str(store.child(file))
        try:
            parts.append(manifest.decode_sealed(store.get(file), where, Part.from_fields))
        except FileNotFoundError:  # The trainer has just removed the step.
            continue
        except (OSError, CheckpointError):
            damage.append(f"{where} is damaged, or cannot be read.")
    parts.sort(key=lambda part: (not part.originals, part.owner))
    return HeldStep(name, store, parts, WHOLE in files, damage)


class KeptSteps:
    """Removes the steps of one attempt that are neither among the two newest nor being uploaded.

    It removes only what it has been told of, so a job that another has replaced cannot remove that
    one's steps. The workers of both tiers call it.

    Args:
        found: What the folder held of this run when the attempt began.
        whole: The step among those that the job has resumed from.
    """

    def __init__(
        self, folder: RunFolder, found: Iterable[StepName], whole: StepName | None
    ) -> None:
        self._folder = folder
        self._known = set(found)
        self._recent = [] if whole is None else [whole]
        self._uploading: list[StepName] = []
        self._lock = threading.Lock()

    def hold(self, name: StepName) -> None:
        """Keep a step until `release`. This takes no lock, so the caller's thread never waits."""
        self._uploading.append(name)

    def release(self, name: StepName) -> None:
        """Take note that an upload has ended."""
        self._uploading.remove(name)
        self._keep(None)

    def make_room_for(self, name: StepName) -> None:
        """Before a step is written, remove all but the newest that every host has."""
        with self._lock:
            self._known.add(name)
            self._recent = [*self._recent[-1:], name]
        self._keep(None)

    def give_up(self, name: StepName) -> None:
        """Remove a step that some host has failed to write."""
        self._keep([step for step in self._recent if step != name])
        self._folder.remove(name)

    def remove_all(self) -> None:
        """Remove every step, and then the run's own folder."""
        self._keep([])
        self._folder.store.remove_if_empty()

    def _keep(self, recent: list[StepName] | None) -> None:
        with self._lock:
            if recent is not None:
                self._recent = recent
            for name in self._known - {*self._recent, *self._uploading}:
                self._folder.remove(name)
                self._known.remove(name)
