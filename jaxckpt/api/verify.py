"""`verify`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.leaves import leaves_of
from jaxckpt.api.opening import reading, run_state
from jaxckpt.api.registry import OWN
from jaxckpt.errors import CorruptError, NotFoundError, ReplacedError
from jaxckpt.native import manifest
from jaxckpt.runfolder import journal, passed_over
from jaxckpt.runfolder.state import OURS, Reach, RunState, damaged_records
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.runtime import context
from jaxckpt.sources.base import Damage, Source
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import argument, count, printable, size, some, text_table, without_secrets
from jaxckpt.tree.paths import KeyPath, Selection, ancestors, format_path, label

_FEW = 20


class Rescue(NamedTuple):
    """How to read the sound leaves.

    Attributes:
        select: The patterns that take them, or None if none is left.
        folder: The checkpoint that they are for, if that is one step of a run.
    """

    select: str | list[str] | None
    folder: str | None = None


def rescue_of(source: Source, damage: Sequence[Damage]) -> Rescue | None:
    """Return how to go without the damaged leaves, or None if the damage is in no leaf."""
    named = {one.path for one in damage if one.path is not None}
    if not named:
        return None
    leaves = leaves_of(source.outline)
    # Damage is listed under the first path of an array, and its ties share it.
    hurt = [leaf.path for leaf in leaves if leaf.path in named or leaf.tied_to in named]
    lost = set(hurt)
    sound = [leaf.path for leaf in leaves if leaf.path not in lost]
    if not sound or not hurt:
        return Rescue(None) if hurt else None
    patterns = [f"!{format_path(path)}" for path in hurt]
    if len(patterns) > _FEW:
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
    tops = (next(p[:n] for n in range(1, len(p) + 1) if p[:n] not in mixed) for p in paths)
    return [format_path(top) for top in dict.fromkeys(tops)]


_ATTEMPTS = 100


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of a `verify`.

    Attributes:
        format: The format's name.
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

    def __repr__(self) -> str:
        unnoticed = "no checksums over its values, so changed numbers would go unnoticed."
        if self.has_checksums:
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
        lines = listed(self.left_out, "Left out, and not checked")
        return "\n".join([" ".join([text, *map(str, self._unchecked)]), *lines])


class Examination(NamedTuple):
    """What a check of every byte has found, whether all is sound or not."""

    outcome: Verification
    damage: list[Damage]
    rescue: Rescue | None


@explains_slips
def verify(path: Readable) -> Verification:
    """Read and check every byte of a checkpoint, or of each step of a run, in bounded memory.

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
    outcome, damage, rescue = examine(path)
    if damage:
        raise damage_error(path, damage, rescue)
    return outcome


def examine(path: Location) -> Examination:
    """Check every byte, and return the damage. A run's files are named with their step."""
    run = open_store(path)
    for _ in range(_ATTEMPTS):
        if (found := _examine(run)) is not None:
            return found
    raise ReplacedError(f"The newest step of {run} went each time that it was read. Try again.")


def _examine(run: Store) -> Examination | None:
    """Return None if a run's newest step goes before it is checked. That one is checked first."""
    state = run_state(run, Reach.ALL, OURS)
    if state is None:
        return reading(run, _check)
    found = state.entries()
    for step in found:
        if step.kind is Kind.UNREACHABLE and step.error:
            raise step.error
    sizes, damage, left_out = {}, [], list[LeftOut]()
    rescues: dict[int, Rescue] = {}
    with_checksums = {step.name for step in found if step.is_own}
    newest = state.newest().step
    is_emptied = bool(found) and all(step.is_lost for step in found)
    if is_emptied and (error_of_run := passed_over.why_not_new(state, found[::-1])):
        raise error_of_run
    for step in sorted(found, key=lambda step: step is not newest):
        has_manifest = manifest.NAME in step.files and not step.files[manifest.NAME].is_folder
        if step.is_readable or (step.kind is Kind.DAMAGED and has_manifest):
            try:
                outcome, faults, rescue = reading(step.folder, _check)
                if rescue is not None:
                    rescues[step.number] = rescue._replace(folder=step.folder.location)
                sizes[step.name] = outcome.nbytes
                with_checksums |= {step.name} if outcome.has_checksums else set()
                left_out += [LeftOut(f"{step.name}/{name}", why) for name, why in outcome.left_out]
            except NotFoundError:
                if step.kind is Kind.OWN and _is_still_there(state, step):
                    raise
                if step is newest:
                    return None
                continue  # A running job has just deleted it.
            except CorruptError as error:
                sizes[step.name], faults = 0, [Damage(None, "", str(error))]
            damage += [one._replace(file=f"{step.name}/{one.file}") for one in faults]
        elif step.kind is Kind.DAMAGED:
            damage.append(Damage(None, f"{step.name}/", str(step.error)))
    place = {step.name: n for n, step in enumerate(found)}
    left_out.sort(key=lambda one: place[one[0].partition("/")[0]])
    damage.sort(key=lambda one: place[one.file.partition("/")[0]])
    others = tuple(step for step in found if step.kind in (Kind.UNFINISHED, Kind.FOREIGN))
    if passed_over.several_unexplained(state, others):
        problem = f"is unfinished: it has data but no {manifest.NAME}"
        damage += [Damage(None, f"{s.name}/", problem) for s in others if s.is_unexplained]
    damage += _damaged_records(state)
    if not sizes and not damage:
        return reading(run, _check)
    checked = [step for step in found if step.name in sizes]
    bare = [step for step in checked if step.name not in with_checksums]
    only_others = bool(checked) and all(step.is_anothers for step in checked)
    numbers = tuple(dict.fromkeys(step.number for step in checked))
    format = checked[-1].kind.name.lower() if only_others else OWN.name
    in_part = tuple(step.number for step in bare if len(bare) < len(checked))
    facts = format, sum(sizes.values()), not bare, numbers, in_part
    writers = " or ".join({step.kind.name.title(): None for step in bare})
    outcome = Verification(*facts, others, tuple(left_out), writers)
    return Examination(outcome, damage, rescues[max(rescues)] if rescues else None)


def _is_still_there(state: RunState, step: Step) -> bool:
    now = state.look_into([step.name]).steps.get(step.name)
    return now is not None and now.save == step.save


def _damaged_records(state: RunState) -> list[Damage]:
    run = f"{state.store.location}/"
    files = [file.removeprefix(run) for file in damaged_records(state)]
    if state.settings is None:
        files.append(f"{journal.FOLDER}/{journal.SETTINGS_FILE}")
    return [Damage(None, file, "cannot be read") for file in files]


def _check(source: Source) -> Examination:
    source = source.with_ties_checked()
    with context.showing_reads("Verifying", source.outline.nbytes):
        damage = source.check()
    outcome = Verification(
        source.facts.format,
        source.outline.nbytes,
        source.facts.has_checksums,
        left_out=public(source.omissions()),
    )
    return Examination(outcome, damage, rescue_of(source, damage))


def damage_error(path: Location, damage: list[Damage], rescue: Rescue | None) -> CorruptError:
    """Return the error that lists some damage."""
    rows = [("" if d.path is None else label(d.path), d.file, d.problem) for d in damage]
    hurt = tuple(dict.fromkeys(format_path(d.path) for d in damage if d.path is not None))
    how_many = f" ({count(len(hurt), 'leaf', 'leaves')})" if any(hurt) else ""
    text = f"{printable(without_secrets(path))} is damaged{how_many}\n{text_table(rows)}"
    if rescue is None:
        return CorruptError(text, leaves=hurt)
    of = "" if rescue.folder is None else f" of {printable(without_secrets(rescue.folder))}"
    cure = "Use another copy, or an earlier checkpoint."
    if rescue.select is None:
        return CorruptError(f"{text}\nNo leaf{of} is sound. {cure}", leaves=hurt)
    return CorruptError(
        f"{text}\n{cure} To restore or convert only the other leaves{of}, and go without the "
        f"damaged ones, pass {argument('select', rescue.select)}.",
        leaves=hurt,
        arguments={"select": rescue.select},
    )
