"""`verify`: check every byte of a checkpoint, or of each step of a run.

If some leaves are damaged, the error gives a "rescue": the `select` that reads what is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.leaves import leaves_of
from jaxckpt.api.opening import is_of_local_tier, reading, run_state
from jaxckpt.api.registry import OWN
from jaxckpt.errors import CorruptError, NotFoundError, ReplacedError
from jaxckpt.localtier import listing
from jaxckpt.native import manifest
from jaxckpt.runfolder import attempts, journal, passed_over
from jaxckpt.runfolder.state import OURS, Reach, RunState, damaged_records
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.runtime import context
from jaxckpt.sources.base import Damage, Source
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import argument, count, printable, size, some, text_table, without_secrets
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, format_path, label

_ATTEMPTS = 100
"""How often a run's newest step may go before it is checked, until `verify` gives up."""
_MOST_PATTERNS = 20
"""A rescue that would name more leaves than this names whole subtrees."""


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of a `verify`.

    Attributes:
        format: The format's name, or `"local"` for a run's local folder.
        nbytes: The size of the arrays that were read.
        has_checksums: False if the format, or that of some step, has none, so that wrong numbers
            would go unnoticed.
        steps: For a run, the steps that were checked. Printing it names any that were not.
        left_out: What the checkpoint holds beside its tree, which was not checked.
    """

    format: str
    nbytes: int
    has_checksums: bool
    steps: tuple[int, ...] = ()
    _others_steps: tuple[int, ...] = ()
    _unchecked: tuple[Step, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    _writers: str = ""
    _local_runs: tuple[listing.ListedRun, ...] | None = None

    def __repr__(self) -> str:
        unnoticed = "no checksums over its values, so changed numbers would go unnoticed."
        if self._local_runs is not None and not self.steps:
            text = "Nothing to check: no finished part of any step lies here."
        elif self.has_checksums:
            where = f" in {count(len(self.steps), 'step')}" if self.steps else ""
            text = f"Sound: all {size(self.nbytes)}{where} match their checksums."
        elif self._others_steps:
            text = (
                f"Readable, but verified only in part: {self._writers} wrote step "
                f"{some(self._others_steps)}, and has {unnoticed}"
            )
        else:
            what = f"this {printable(self.format)} checkpoint"
            text = f"Readable, but not verified: {what} has {unnoticed}"
        lines = [str(run) for run in self._local_runs or ()]
        if self._local_runs and self.steps:
            lines.append(listing.CAVEAT)
        lines += listed(self.left_out, "Left out, and not checked")
        return "\n".join([" ".join([text, *map(str, self._unchecked)]), *lines])


@explains_slips
def verify(path: Readable) -> Verification:
    """Read and check every byte of a checkpoint, or of each step of a run, in bounded memory.

    Of a run's `local` folder, it checks the parts that lie there, and says what they are.

    Raises:
        CorruptError: It names each damaged leaf and file. In a run, a step that was saved whole and
            is lost counts as damage. So do several unfinished steps that the run did not begin.
        OSError: A step cannot be looked at.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> jaxckpt.verify("ckpt")
        Sound: all 32 B match their checksums.
    """
    path = to_read(path)
    examination = examine(path)
    if examination.damage:
        raise damage_error(path, examination)
    return examination.outcome


class Rescue(NamedTuple):
    """How to read the sound leaves.

    Attributes:
        select: The patterns that take them, or None if none is left.
        folder: The checkpoint that they are for, if that is one step of a run.
    """

    select: str | list[str] | None
    folder: str | None = None


class Examination(NamedTuple):
    """What a check of every byte has found, whether all is sound or not."""

    outcome: Verification
    damage: list[Damage]
    rescue: Rescue | None


def examine(path: Location) -> Examination:
    """Check every byte, and return the damage. A run's files are named with their step."""
    run = open_store(path)
    if is_of_local_tier(run):
        return _examine_local(run)
    for _ in range(_ATTEMPTS):
        state = run_state(run, Reach.ALL, OURS)
        examination = reading(run, _check) if state is None else _examine_run(run, state)
        if examination is not None:
            return examination
    raise ReplacedError(f"The newest step of {run} went each time that it was read. Try again.")


def _check(source: Source) -> Examination:
    """Check one checkpoint that is open."""
    source = source.with_ties_checked()
    with context.showing_reads("Verifying", source.outline.nbytes):
        damage = source.check()
    outcome = Verification(
        source.facts.format,
        source.outline.nbytes,
        source.facts.has_checksums,
        left_out=public(source.omissions()),
    )
    return Examination(outcome, damage, _rescue_of(source, damage))


def _examine_local(folder: Store) -> Examination:
    """Check every part in a local folder."""
    found = listing.list_folder(folder, check=True)
    steps = [step for run in found.runs for step in run.steps]
    outcome = Verification(
        format=listing.FORMAT,
        nbytes=sum(part.nbytes for step in steps for part in step.parts),
        has_checksums=True,
        steps=tuple(step.step for step in steps if step.parts),
        left_out=found.left_out,
        _local_runs=found.runs,
    )
    return Examination(outcome, [fault for step in steps for fault in step._damage], None)


def damage_error(path: Location, examination: Examination) -> CorruptError:
    """Return the error that lists the damage that a check has found."""
    outcome, damage, rescue = examination
    rows = [("" if path is None else label(path), file, problem) for path, file, problem in damage]
    hurt = tuple(dict.fromkeys(format_path(path) for path, _, _ in damage if path is not None))
    # A checkpoint of one bare array has only the empty path, and no count of leaves is shown.
    how_many = f" ({count(len(hurt), 'leaf', 'leaves')})" if any(hurt) else ""
    text = f"{printable(without_secrets(path))} is damaged{how_many}\n{text_table(rows)}"
    if outcome._local_runs is not None:
        return CorruptError(
            f"{text}\nLeave it as it is: run.resume never uses damaged bytes. It takes them from a "
            "second copy if there is one, and else goes on from an older local step or a durable "
            "one.",
            leaves=hurt,
        )
    if rescue is None:
        return CorruptError(text, leaves=hurt)
    of_step = "" if rescue.folder is None else f" of {printable(without_secrets(rescue.folder))}"
    cure = "Use another copy, or an earlier checkpoint."
    if rescue.select is None:
        return CorruptError(f"{text}\nNo leaf{of_step} is sound. {cure}", leaves=hurt)
    return CorruptError(
        f"{text}\n{cure} To restore or convert only the other leaves{of_step}, and go without the "
        f"damaged ones, pass {argument('select', rescue.select)}.",
        leaves=hurt,
        arguments={"select": rescue.select},
    )


# --- The steps of a run ---


def _examine_run(run: Store, state: RunState) -> Examination | None:
    """Check each step and record of a run. Return None if its newest step goes meanwhile."""
    steps = state.entries()
    _refuse_if_out_of_reach(state, steps)
    newest = state.newest().step
    by_name: dict[str, Examination] = {}
    # The newest step comes first, so that little work is lost if all must start again.
    for step in sorted(steps, key=lambda step: step is not newest):
        if not _can_be_opened(step):
            continue
        try:
            by_name[step.name] = reading(step.folder, _check)
        except NotFoundError:
            if step.kind is Kind.OWN and _is_still_there(state, step):
                raise
            # A running job has just deleted it.
            if step is newest:
                return None
        except CorruptError as error:
            nothing_read = Verification(OWN.name, nbytes=0, has_checksums=False)
            by_name[step.name] = Examination(nothing_read, [Damage(None, "", str(error))], None)

    unchecked = tuple(step for step in steps if step.kind in (Kind.UNFINISHED, Kind.FOREIGN))
    damage = _damaged_steps(steps, by_name)
    if passed_over.several_unexplained(state, unchecked):
        problem = f"is unfinished: it has data but no {manifest.NAME}"
        unexplained = [step for step in unchecked if step.is_unexplained]
        damage += [Damage(None, f"{step.name}/", problem) for step in unexplained]
    damage += _damaged_records(state)
    if not by_name and not damage:  # The folder is no run after all.
        return reading(run, _check)

    rescues = {}
    by_step_name = {step.name: step for step in steps}
    for name, examination in by_name.items():
        if examination.rescue is not None:
            step = by_step_name[name]
            rescues[step.number] = examination.rescue._replace(folder=step.folder.location)
    newest_rescue = rescues[max(rescues)] if rescues else None
    return Examination(_outcome_of_run(steps, by_name, unchecked), damage, newest_rescue)


def _refuse_if_out_of_reach(state: RunState, steps: Sequence[Step]) -> None:
    """Raise if some step cannot be looked at, or if the run has lost all that it saved."""
    for step in steps:
        if step.kind is Kind.UNREACHABLE and step.error:
            raise step.error
    if steps and all(step.is_lost for step in steps):
        error = passed_over.why_not_new(state, list(reversed(steps)))
        if error:
            raise error


def _can_be_opened(step: Step) -> bool:
    """Tell whether to read a step. A damaged one with a manifest may still have sound leaves."""
    has_manifest = manifest.NAME in step.files and not step.files[manifest.NAME].is_folder
    return step.is_readable or (step.kind is Kind.DAMAGED and has_manifest)


def _damaged_steps(steps: Sequence[Step], by_name: dict[str, Examination]) -> list[Damage]:
    """Return the damage of each step in order, with the step's name before that of each file."""
    damage = []
    for step in steps:
        if step.name in by_name:
            for fault in by_name[step.name].damage:
                damage.append(fault._replace(file=f"{step.name}/{fault.file}"))
        elif step.kind is Kind.DAMAGED and not _can_be_opened(step):
            damage.append(Damage(None, f"{step.name}/", str(step.error)))
    return damage


def _outcome_of_run(
    steps: Sequence[Step], by_name: dict[str, Examination], unchecked: tuple[Step, ...]
) -> Verification:
    """Sum up the outcomes of the steps that were read, which are those in `by_name`."""
    checked = [step for step in steps if step.name in by_name]
    nbytes = 0
    left_out = []
    without_checksums = []
    for step in checked:
        outcome = by_name[step.name].outcome
        nbytes += outcome.nbytes
        left_out += [LeftOut(f"{step.name}/{name}", reason) for name, reason in outcome.left_out]
        if not (step.is_own or outcome.has_checksums):
            without_checksums.append(step)

    format = OWN.name
    if checked and all(step.is_anothers for step in checked):
        format = checked[-1].kind.name.lower()
    others_steps: tuple[int, ...] = ()
    if len(without_checksums) < len(checked):  # The report names them only if some step has any.
        others_steps = tuple(step.number for step in without_checksums)
    writers = dict.fromkeys(step.kind.name.title() for step in without_checksums)
    return Verification(
        format=format,
        nbytes=nbytes,
        has_checksums=not without_checksums,
        steps=tuple(dict.fromkeys(step.number for step in checked)),
        left_out=tuple(left_out),
        _others_steps=others_steps,
        _unchecked=unchecked,
        _writers=" or ".join(writers),
    )


def _is_still_there(state: RunState, step: Step) -> bool:
    now = state.look_into([step.name]).steps.get(step.name)
    return now is not None and now.save == step.save


def _damaged_records(state: RunState) -> list[Damage]:
    run = f"{state.store.location}/"
    files = [file.removeprefix(run) for file in damaged_records(state)]
    if state.settings is None:
        files.append(f"{journal.FOLDER}/{journal.SETTINGS_FILE}")
    if attempts.FILE in state.journal.others and attempts.read_line(state.journal) is None:
        files.append(f"{journal.FOLDER}/{attempts.FILE}")
    return [Damage(None, file, "cannot be read") for file in files]


# --- What is left of a damaged checkpoint ---


def _rescue_of(source: Source, damage: Sequence[Damage]) -> Rescue | None:
    """Return how to go without the damaged leaves, or None if the damage is in no leaf."""
    named = {fault.path for fault in damage if fault.path is not None}
    if not named:
        return None
    leaves = leaves_of(source.outline)
    # Damage is listed under the first path of an array, and its ties share it.
    hurt = [leaf.path for leaf in leaves if leaf.path in named or leaf.tied_to in named]
    lost = set(hurt)
    sound = [leaf.path for leaf in leaves if leaf.path not in lost]
    if not hurt:
        return None
    if not sound:
        return Rescue(None)
    patterns = [f"!{format_path(path)}" for path in hurt]
    if len(patterns) > _MOST_PATTERNS:
        without = [f"!{top}" for top in _subtrees(hurt, sound)]
        patterns = min(without, _subtrees(sound, hurt), key=len)
    # Some names, such as the empty one, have no pattern of their own.
    selection = Selection(patterns, source.facts.separator)
    if any(path in selection for path in hurt) or not all(path in selection for path in sound):
        return None
    return Rescue(patterns[0] if len(patterns) == 1 else patterns)


def _subtrees(paths: Sequence[KeyPath], others: Sequence[KeyPath]) -> list[str]:
    """Return the largest subtrees that hold all of some leaves, and none of the others."""
    mixed = ancestors(others)
    tops = []
    for path in paths:
        prefixes = (path[:length] for length in range(1, len(path) + 1))
        tops.append(next(prefix for prefix in prefixes if prefix not in mixed))
    return [format_path(top) for top in dict.fromkeys(tops)]
