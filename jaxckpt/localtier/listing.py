"""What one local folder holds, and whether that is sound, for `ls` and `verify`.

It asks neither the durable folder nor another host. So it cannot know whether a step is whole, or
still belongs to its run. A trainer may write and remove steps meanwhile. It makes the file `whole`
last and removes it first, so a file counts as lost only if `whole` is there before and after.
"""

import dataclasses
import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import CorruptError
from jaxckpt.localtier.folder import PART, WHOLE, Part, StepName
from jaxckpt.native import manifest, read
from jaxckpt.native.parts import PartSource
from jaxckpt.runtime import context
from jaxckpt.sources.base import Damage
from jaxckpt.sources.omissions import LeftOut
from jaxckpt.stores import Store, names
from jaxckpt.text import printable, size, some
from jaxckpt.tree.encoding import require

FORMAT = "local"
CAVEAT = "Only resume can tell whether a step is whole and still belongs to its run."


@dataclass(frozen=True)
class ListedPart:
    """One part of a step.

    Attributes:
        process: The process whose state it is.
        is_copy: Whether that process has sent it here, as a second copy.
        second_nbytes: How many of its bytes are second copies. Replicas are among them.
    """

    process: int
    is_copy: bool
    nbytes: int
    second_nbytes: int
    file: str


@dataclass(frozen=True)
class ListedStep:
    """What a folder holds of one step. A field is None if no part that can be read tells it.

    Attributes:
        ended: Whether its save had ended on every host.
        nbytes: The size of its pieces here. One that lies here twice counts once.
        step_nbytes: The size of the whole step. Of each `PerProcess`, it has only the arrays of
            the processes that have a part here.
        is_share_exact: False if that leaves out some process, so that `share` may be too high.
        processes: How many processes saved it.
    """

    step: int
    folder: str
    ended: bool
    parts: tuple[ListedPart, ...] = ()
    time: float | None = None
    nbytes: int = 0
    step_nbytes: int | None = None
    share: float | None = None
    is_share_exact: bool = False
    processes: int | None = None
    for_upload: bool | None = None
    is_damaged: bool = False
    _run: str | None = None
    _damage: tuple[Damage, ...] = ()

    @property
    def share_text(self) -> str:
        """The share in percent. Rounding never makes it all, or nothing."""
        if self.share is None:
            return ""
        percent = round(self.share * 100)
        if 0 < self.share < 0.01:
            return "<1%"
        if self.share < 1:
            percent = min(percent, 99)
        return f"{percent}%" if self.is_share_exact else f"<={percent}%"

    def owners(self, *, of_copies: bool) -> list[int]:
        """Return the processes that have written their own parts here, or have sent copies."""
        return sorted({part.process for part in self.parts if part.is_copy == of_copies})

    def __str__(self) -> str:
        if not self.parts:
            return f"step {self.step}: no finished part"
        facts = [f"step {self.step}: {size(self.nbytes)}, {self.share_text} of it"]
        for what, of_copies in ("parts", False), ("copies", True):
            owners = self.owners(of_copies=of_copies)
            if owners:
                facts.append(f"{what} of process {some(owners)}")
        if not self.ended:
            facts.append("not known to have ended")
        if self.for_upload:
            facts.append("due for upload")
        return "; ".join(facts)


@dataclass(frozen=True)
class ListedRun:
    """The steps of one run. `run` is its durable folder, or None if no part tells that."""

    run: str | None
    folder: str
    steps: tuple[ListedStep, ...]

    @property
    def title(self) -> str:
        """The words that name it."""
        if self.run is None:
            return f"An unknown run, in {printable(self.folder)}"
        return f"Run {printable(self.run)}"

    def __str__(self) -> str:
        return "\n  ".join([self.title, *(map(str, self.steps) if self.steps else ["no step"])])


class Listing(NamedTuple):
    """The runs in a local folder, and its other entries."""

    runs: tuple[ListedRun, ...]
    left_out: tuple[LeftOut, ...] = ()


def list_folder(store: Store, *, check: bool = False) -> Listing:
    """List a local folder, or a run's or a step's folder in one.

    Args:
        check: Whether to read every block. Otherwise only the listings and the files' sizes are
            looked at. Either way, damaged files are named by their paths from `store`.
    """
    parent, name = os.path.split(os.path.realpath(store.location))
    step_name = StepName.parse(name)
    if step_name is not None:
        step = _list_step(store, step_name.step, "", check)
        return Listing((_as_run(parent, [step]),))
    if names.LOCAL_RUN.fullmatch(name):
        return Listing((_list_run(store, "", check),))
    runs = []
    left_out = []
    refusal = None
    for name in sorted(store.names()):
        folder = store.child(name)
        if not names.LOCAL_RUN.fullmatch(name) or not os.path.isdir(folder.location):
            left_out.append(LeftOut(name, "not of the local tier"))
        elif _may_be_entered(folder):
            runs.append(_list_run(folder, f"{name}/", check))
        else:
            left_out.append(LeftOut(name, "a run that only its owner can read"))
            refusal = PermissionError(errno.EACCES, "Only its owner can read it", folder.location)
    if refusal is not None and not runs:
        raise refusal
    runs.sort(key=lambda run: (run.run is None, run.run or ""))
    return Listing(tuple(runs), tuple(left_out))


def _may_be_entered(folder: Store) -> bool:
    try:
        folder.names()
    except PermissionError:
        return False
    return True


def _list_run(store: Store, prefix: str, check: bool) -> ListedRun:
    steps = []
    for name in sorted(filter(None, map(StepName.parse, store.names()))):
        folder = store.child(str(name))
        if os.path.isdir(folder.location):
            steps.append(_list_step(folder, name.step, f"{prefix}{name}/", check))
    return _as_run(store.location, steps)


def _as_run(folder: str, steps: Sequence[ListedStep | None]) -> ListedRun:
    present = tuple(step for step in steps if step is not None)
    run = next((step._run for step in present if step._run is not None), None)
    return ListedRun(run, folder, present)


# --- One step ---


def _list_step(store: Store, number: int, prefix: str, check: bool) -> ListedStep | None:
    """Return what the folder of a step holds, or None if that has been removed meanwhile."""
    had_ended = _has_ended(store)
    files = sorted(store.names())
    parts = {}
    damage = []
    for file in files:
        if not file.endswith(PART):
            continue
        try:
            part = manifest.decode_sealed(store.get(file), f"{store}/{file}", _checked_part)
        except FileNotFoundError:
            damage.append(Damage(None, file, read.MISSING))
            continue
        except (CorruptError, IsADirectoryError):
            damage.append(Damage(None, file, "is a listing that cannot be read"))
            continue
        damage += _check(store, part) if check else _look_at_sizes(store, part)
        parts[file] = part
    damage += [Damage(None, file, read.MISSING) for file in _lost_listings(files)]

    has_ended = had_ended and _has_ended(store)
    if not has_ended:
        if not os.path.isdir(store.location):
            return None
        # A part that is being removed is no longer held, and so does not pass for a checked one.
        gone = {fault.file for fault in damage if fault.problem == read.MISSING}
        parts = {
            file: part
            for file, part in parts.items()
            if gone.isdisjoint(data.name for data in part.placed.files)
        }
        damage = [fault for fault in damage if fault.problem != read.MISSING]
    named = tuple(fault._replace(file=f"{prefix}{fault.file}") for fault in damage)
    step = ListedStep(number, store.location, has_ended, is_damaged=bool(named), _damage=named)
    return _with_parts(step, parts) if parts else step


def _has_ended(store: Store) -> bool:
    return WHOLE in store.entries([WHOLE])


def _checked_part(fields: dict[str, Any]) -> Part:
    part = Part.from_fields(fields)
    require(part.description.root is not None, "the tree")
    require(len(np.unique(part.placed.pieces)) == len(part.placed.pieces), "a piece's number")
    return part


def _check(store: Store, part: Part) -> list[Damage]:
    nbytes = int(part.description.table.sizes_of(part.placed.pieces).sum())
    source = PartSource(store, part.description, part.placed)
    with context.Call(), source, context.showing_reads("Verifying", nbytes):
        return source.check()


def _look_at_sizes(store: Store, part: Part) -> list[Damage]:
    entries = store.entries(file.name for file in part.placed.files)
    damage = []
    for file in part.placed.files:
        if file.name not in entries:
            damage.append(Damage(None, file.name, read.MISSING))
        elif entries[file.name].size < file.size:
            damage.append(Damage(None, file.name, "is cut short"))
    return damage


def _lost_listings(files: Sequence[str]) -> list[str]:
    """Return the listings that a step with some files lacks, if its save has ended."""
    saves = {names.save_of(file) for file in files if not names.is_scratch(file)}
    lost = sorted({f"{save}{PART}" for save in saves if save} - set(files))
    if not lost and not any(file.endswith(PART) for file in files):
        return [f"*{PART}"]
    return lost


def _with_parts(step: ListedStep, parts: dict[str, Part]) -> ListedStep:
    """Add what some parts say to a step."""
    listed = []
    # Each process numbers the pieces of its own arrays as if it were alone, so a piece is known
    # by that process too. The pieces of the shared arrays go under None.
    held: dict[int | None, dict[int, int]] = {None: {}}
    totals: dict[int | None, int] = {}
    for file, part in parts.items():
        table = part.description.table
        shared_pieces = int(table.first_piece[part.description.shared])
        array_sizes = [spec.nbytes for spec in table.array_specs()]
        totals[None] = sum(array_sizes[: part.description.shared])
        totals[part.owner] = sum(array_sizes[part.description.shared :])
        sizes = table.sizes_of(part.placed.pieces).tolist()
        for piece, nbytes in zip(part.placed.pieces.tolist(), sizes, strict=True):
            owner = None if piece < shared_pieces else part.owner
            held.setdefault(owner, {})[piece] = nbytes
        seconds = sum(sizes[part.originals :])
        listed.append(ListedPart(part.owner, part.is_copy, sum(sizes), seconds, file))

    facts = next(iter(parts.values())).facts
    nbytes = sum(sum(pieces.values()) for pieces in held.values())
    step_nbytes = sum(totals.values())
    has_every_process = len({part.process for part in listed}) == facts.processes
    return dataclasses.replace(
        step,
        parts=tuple(sorted(listed, key=lambda part: (part.is_copy, part.process))),
        time=facts.time,
        nbytes=nbytes,
        step_nbytes=step_nbytes,
        share=nbytes / step_nbytes if step_nbytes else 1.0,
        is_share_exact=has_every_process or not facts.has_own_values,
        processes=facts.processes,
        for_upload=facts.is_for_upload,
        _run=facts.run,
    )
