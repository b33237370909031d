"""The local tier's side of a resume: which of its steps count, and restoring one of them."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.api.restore import RestoreOptions, restore_from
from jaxckpt.errors import MismatchError, warn
from jaxckpt.hosts.meeting import meet
from jaxckpt.localtier.folder import RunFolder, StepName, run_key
from jaxckpt.localtier.inventory import Inventory
from jaxckpt.localtier.peers import PeerSource
from jaxckpt.localtier.recovery import FoundStep
from jaxckpt.localtier.writing import HeldPieces
from jaxckpt.run.arguments import needs_restores_arguments, would_cut
from jaxckpt.runfolder import attempts
from jaxckpt.runfolder.attempts import Attempt, Line
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.steps import Step
from jaxckpt.runtime import context
from jaxckpt.runtime.context import log_done
from jaxckpt.stores import Store
from jaxckpt.stores.local import LocalStore
from jaxckpt.text import printable


class LocalStep(NamedTuple):
    """A whole local step, with all that this process needs to take part in its upload.

    Attributes:
        time: When it was saved, in seconds since 1970.
    """

    name: StepName
    time: float
    metrics: Mapping[str, float]
    held: HeldPieces


class LocalStart(NamedTuple):
    """What an attempt takes over when it goes on from a local step.

    Attributes:
        attempts: Those that lead up to that step.
        unsaved: The step, unless it is durable too.
        cut_short: The steps up to it that were due in the durable tier and have not got there.
    """

    name: StepName
    attempts: tuple[Attempt, ...]
    unsaved: LocalStep | None
    cut_short: list[LocalStep]


class LocalChoice(NamedTuple):
    """The local step that process 0 has chosen. It is plain data.

    Attributes:
        not_durable: The name and time of each whole step up to it that has still to be uploaded,
            oldest first, and whether it was due for that.
    """

    name: StepName
    not_durable: Sequence[tuple[StepName, float, bool]]


# --- Choosing, which does no I/O ---


def on_line(found: Sequence[FoundStep], line: Line, journal: Journal) -> list[FoundStep]:
    """Return the steps that belong to the run's present history, oldest first."""
    ranked = []
    for step in found:
        rank = line.rank(step.name.attempt, step.name.number)
        if rank is None:
            continue
        last = journal.last_event(step.name.step)
        began = line.attempts[rank[0]].turn
        is_deleted_since = last is not None and not last.is_durable and last.turn >= began
        if not is_deleted_since:
            ranked.append((rank, step))
    return [step for _, step in sorted(ranked, key=lambda pair: pair[0])]


def _age(step: FoundStep, durable: Step | None) -> int:
    """Return 1 if a local step is newer than a durable one, 0 if it is that very save, else -1.

    A durable step that lacks some of its bytes counts as older, so that it is uploaded again.
    """
    if durable is None or step.name.step > durable.number:
        return 1
    if step.name.step < durable.number or durable.time is None:
        return -1
    # A step whose time is lost may be the later save, so it must not be passed over in silence.
    if step.facts is None or step.facts.time == durable.time:
        return 0 if durable.has_all_files else 1
    return 1 if step.facts.time > durable.time else -1


def choose(steps: Sequence[FoundStep], durable: Step | None) -> LocalChoice | None:
    """Return the newest whole one of some steps, unless the newest durable step is newer."""
    whole = [step for step in steps if step.holders is not None and _age(step, durable) >= 0]
    if not whole:
        return None
    not_durable = []
    for step in whole:
        assert step.facts is not None
        if _age(step, durable) > 0 and (step.facts.is_for_upload or step is whole[-1]):
            not_durable.append((step.name, step.facts.time, step.facts.is_for_upload))
    return LocalChoice(whole[-1].name, not_durable)


# --- The steps of one resume ---


class LocalSteps:
    """The local steps that one resume can choose from. Every process makes one, in the same call.

    Args:
        line: The run's line, and `journal` its journal. Only those of process 0 count.
    """

    def __init__(
        self, local: LocalStore, run: Store, line: Line | None, journal: Journal | None
    ) -> None:
        meeting = context.meeting()
        fields, key = meeting.on_first(lambda: [line, line and run_key(line.run, run.location)])
        self.key: str | None = key
        """The name of the run's own folder inside the local one, if it has ever had one."""
        self._local = local
        self._line = None if fields is None else Line.from_fields(fields)
        self._inventory: Inventory | None = None
        self._journal = journal
        self._steps: list[FoundStep] = []
        if self._line is not None and self._line.attempts:
            self._inventory = Inventory(RunFolder(local, key))
            if journal is not None:
                self._steps = on_line(self._inventory.found, self._line, journal)

    def choose(self, durable: Step | None) -> LocalChoice | None:
        """On process 0, return the step to try, given the newest durable one."""
        return choose(self._steps, durable)

    def note_damage(self, name: StepName, error: Exception) -> None:
        """Take a step that could not be restored out of the choice."""
        for position, step in enumerate(self._steps):
            if step.name == name:
                lack = str(error)
                self._steps[position] = dataclasses.replace(
                    step, holders=None, was_whole=True, lack=lack
                )

    def warnings(self, choice: LocalChoice | None, durable: Step | None) -> list[str]:
        """On process 0, return a warning for each local step that a choice passes over."""
        journal = self._journal
        if self._line is None and journal is not None and attempts.FILE in journal.others:
            file = printable(journal.folder.child(attempts.FILE))
            return [f"{file} is damaged, so no local step is known to be this run's, or is used."]
        if self._inventory is None:
            return []
        later = [step for step in self._steps if _age(step, durable) >= 0]
        if choice is not None:
            so = f"so the run resumes from local step {choice.name.step}"
            later = later[[step.name for step in later].index(choice.name) + 1 :]
        elif durable is not None:
            so = f"so the run resumes from durable step {durable.number}"
        else:
            so = "so the run starts afresh"
        warnings = list(self._inventory.unreadable)
        for step in reversed(later):
            if step.was_whole:
                warnings.append(f"Local step {step.name.step} is not whole, {so}. {step.lack}")
        if choice is not None and durable is not None and not durable.has_all_files:
            warnings.append(f"Durable step {durable.number} has a file missing or cut short, {so}.")
        if not self._inventory.found:
            warnings.append(
                f"The last job of this run saved local steps, and no host has any in "
                f"{self._local}, {so}. That is as expected on new machines."
            )
        return warnings

    def restore(
        self, choice: LocalChoice, like: Any, options: RestoreOptions
    ) -> tuple[Any, LocalStart]:
        """Restore a step on every host. Damage that no copy makes good is a `CorruptError`."""
        assert self._inventory is not None
        started = time.monotonic()
        name = StepName(*choice.name)
        with context.Call(meet("recover")):
            source = self._inventory.open(name)
        try:
            # Each piece is read by one host anyway.
            state = restore_from(source, like, dataclasses.replace(options, read_once=False))
        except MismatchError as error:
            raise MismatchError(_of_mismatch(error, name, self._local), **vars(error)) from (
                error.__cause__
            )
        log_done("Restored", source.facts.locations[0], source.outline.nbytes, started)
        if source.damage:
            warn(f"{source.damage[0]} Another copy was read in its place.")
        return state, self.go_on_from(choice, source)

    def go_on_from(self, choice: LocalChoice, source: PeerSource | None = None) -> LocalStart:
        """Return what an attempt takes over from a step. `source` is that, if it is open."""
        assert self._inventory is not None and self._line is not None
        name = StepName(*choice.name)
        unsaved = None
        cut_short = []
        with context.Call(meet("recover")):
            for fields, saved_at, is_for_upload in choice.not_durable:
                other = StepName(*fields)
                opened = source if source and other == name else self._inventory.open(other)
                step = self._for_upload(other, saved_at, opened)
                if other == name:
                    unsaved = step
                if step is not None and is_for_upload:
                    cut_short.append(step)
        rank = self._line.rank(name.attempt, name.number)
        assert rank is not None
        return LocalStart(name, self._line.up_to(rank), unsaved, cut_short)

    def _for_upload(self, name: StepName, saved_at: float, source: PeerSource) -> LocalStep | None:
        reported = context.meeting().on_first(lambda: self._reports_for(name))
        held = source.for_upload()
        if held is None:
            return None
        return LocalStep(name, saved_at, source.facts.metadata["metrics"] | reported, held)

    def _reports_for(self, name: StepName) -> dict[str, float]:
        """Return what was reported for a step while it was only local, and so tied to no save."""
        assert self._journal is not None and self._line is not None
        began = next(turn for attempt, _, _, turn in self._line.attempts if attempt == name.attempt)
        metrics: dict[str, float] = {}
        for event in self._journal.reports_of(name.step):
            if not event.first_save and event.turn >= began:
                metrics |= event.metrics
        return metrics


def _of_mismatch(error: MismatchError, name: StepName, local: LocalStore) -> str:
    message = f"Local step {name.step} in {local}: {error}"
    if would_cut(error):
        return (
            f"{message}\nTo cut them once, and lose the saved values beyond the new lengths, first "
            f"resume with the state as it was saved, and make the step durable with "
            f"run.save({name.step}, state, force=True). Then give allow_resize to jaxckpt.restore."
        )
    if not needs_restores_arguments(error):
        return message
    return (
        f"{message}\nresume takes no at, rename or select, and only resume reads a local step. To "
        "pass one, call jaxckpt.restore once the step is durable: for that, resume with the state "
        f"as it was saved, and call run.save({name.step}, state, force=True)."
    )
