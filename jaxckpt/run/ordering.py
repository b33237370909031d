"""Whether a step may be saved next. Only process 0 looks, and it changes nothing."""

import dataclasses
import itertools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from jaxckpt.errors import CorruptError, MismatchError
from jaxckpt.run.opening import damage_in, open_run
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.passed_over import why_not_new, without_steps
from jaxckpt.runfolder.state import Newest, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store, names

NO_STEP = -1


@dataclass(frozen=True)
class Position:
    """Where a job stands in its run, since it last saved, resumed or rewound.

    Attributes:
        state: The folder as it was then. Its journal collects what others have done since.
        fall_back: The events that end the history of the steps which the job has passed over.
            They are recorded with its next save.
        damaged: The steps of other libraries that it has failed to read. Those carry no mark.
        is_surveyed: Whether `state` has every step that the rules may still bear on.
    """

    step: int
    state: RunState
    fall_back: tuple[Event, ...] = ()
    damaged: Mapping[str, CorruptError] = field(default_factory=dict)
    is_surveyed: bool = False

    @classmethod
    def at(cls, state: RunState, newest: Newest) -> "Position":
        """Return the position of a job that goes on from a run's newest step."""
        others = (step for step in newest.passed if not step.is_own)
        damaged = {s.name: s.error for s in others if isinstance(s.error, CorruptError)}
        watching = dataclasses.replace(state, journal=state.journal.watched())
        return cls(_number(newest), watching, _fall_back(state, newest), damaged)


@dataclass(frozen=True)
class Outlook:
    """What a step's save will meet.

    Attributes:
        position: The job's, with the folder as it is now.
        replaces: What lies under the step's name.
        ended: The intents of jobs that have been killed, whose debris may go.
    """

    position: Position
    newest: Newest
    replaces: Step | None
    ended: list[Intent]

    @property
    def obstacle(self) -> str | None:
        """Why the step's folder must not be written to, though the run can go on."""
        step = self.replaces
        if step is not None and step.is_touched_by_another:
            return f"{step.folder} is Orbax's, and jaxckpt never changes those"
        if step is not None and step.is_own and step.is_link:
            return f"{step.folder} is a link to a checkpoint that belongs elsewhere"
        return None


class RivalError(MismatchError):
    """Another job has saved to the run. That stands until this one resumes."""


def look(run: Store, position: Position | None, own_saves: Set[str], step: int) -> Outlook:
    """Return what the save of a step will meet, or refuse it.

    Args:
        position: None if the job has not saved, resumed or rewound yet.
        own_saves: The first saves of the steps that it has saved, resumed or rewound to.
    """
    if position is None:
        state, damaged = open_run(RunState.of(run)), {}
    else:
        reach = Reach.IF_CHANGED if step > position.state.highest else Reach.CHANGES
        damaged = dict(position.damaged)
        state = open_run(position.state, reach, damaged=damaged)
        if (rival := rival_step(state, position.step, own_saves)) is not None:
            raise RivalError(rival_message(run, rival))
    if state.unlisted or (str(step) in state.names and str(step) not in state.steps):
        state = state.look_into([str(step)])

    def is_in_the_way(other: Step) -> bool:
        if other.number != step:
            return other.number > step
        if other.is_anothers:
            return position is None or position.step != step
        return other.first_save not in own_saves

    newest = state.newest(ignoring_below=step)
    while newest.step is not None and is_in_the_way(newest.step):
        if (damage := damage_in(newest.step)) is None:
            raise _out_of_order(run, step, newest.step)
        damaged[newest.step.name] = damage
        state = open_run(state, damaged=damaged)
        newest = state.newest(ignoring_below=step)
    if newest.step is None and (position is None or step < position.step):
        _refuse_to_start_afresh(state, newest, step)
    if not any(other.is_own or other.is_anothers for other in state.entries()):
        last = state.journal.last_step()
        if last is not None and last > step:  # Two experiments would share one history.
            raise without_steps(state, last)

    here = Position.at(state, newest)
    fall_back = here.fall_back if _highest_given_up(state, newest) > step else ()
    if position is None:
        here = dataclasses.replace(here, fall_back=fall_back)
    else:
        fall_back = position.fall_back or fall_back
        here = Position(position.step, state, fall_back, here.damaged, position.is_surveyed)
    return Outlook(here, newest, state.steps.get(str(step)), _ended_intents(state, position))


def _number(newest: Newest) -> int:
    return NO_STEP if newest.step is None else newest.step.number


def _given_up(state: RunState, newest: Newest) -> list[Step]:
    """Return the damaged steps above the newest one that still count for the history."""

    def counts(step: Step) -> bool:
        if step.is_own:
            return state.journal.expected(step.number) is not None
        return not state.journal.is_given_up(step.number)

    return [step for step in newest.passed if step.kind is Kind.DAMAGED and counts(step)]


def _highest_given_up(state: RunState, newest: Newest) -> int:
    """Return the last step of a line of training that ends, if the run goes on from its newest."""
    numbers = [step.number for step in _given_up(state, newest)]
    accepted = state.journal.last_lost_above(_number(newest))
    return max(numbers if accepted is None else [*numbers, accepted], default=NO_STEP)


def _fall_back(state: RunState, newest: Newest) -> tuple[Event, ...]:
    given_up, turn = _given_up(state, newest), state.journal.next_turn
    events = [Event(turn, "lost", step.number) for step in given_up if not step.is_own]
    if turn > 1 and _highest_given_up(state, newest) != NO_STEP:
        # It has the last turn so far, and so spares all that is reported from now on.
        events.append(Event(turn - 1, "rewind", _number(newest)))
    elif state.maybe_lost is not None:
        # They may as well have been deleted on purpose, so their history stays.
        later = itertools.takewhile(
            lambda n: n > _number(newest), state.journal.steps_newest_first()
        )
        events += [
            Event(turn, "delete", number) for number in later if state.journal.expected(number)
        ]
    return tuple(events)


def _refuse_to_start_afresh(state: RunState, newest: Newest, step: int) -> None:
    """A job may go on at or above damaged steps, as with the leaves that it has saved of them."""
    damaged = [other for other in newest.passed if other.kind is Kind.DAMAGED]
    goes_on = any(not other.is_lost for other in damaged) and step >= damaged[0].number
    if not goes_on and (error := why_not_new(state, newest.passed)) is not None:
        raise error


def _ended_intents(state: RunState, position: Position | None) -> list[Intent]:
    """A run has one trainer. So a save from another machine has ended if this job came after it."""

    def has_ended(intent: Intent) -> bool:
        is_older = position is None or intent.name in position.state.journal.intents
        is_elsewhere = not names.is_of_this_machine(intent.name)
        return not intent.is_alive or (intent.action == "saving" and is_elsewhere and is_older)

    return list(filter(has_ended, state.journal.intents.values()))


def rival_step(state: RunState, position: int, own_saves: Set[str]) -> int | None:
    """Return a step that another job has saved since the state's journal was last `watched`."""
    journal, found = state.journal, []
    for event in journal.news or ():
        if event.kind == "save" and event.first_save not in own_saves:
            expected = journal.expected(event.step)
            if expected is not None and expected.first_save == event.first_save:
                found.append(event.step)
    # A job records its step only after the commit, and may be killed in between.
    for intent in journal.intents.values():
        if intent.action == "saving" and intent.step >= position and intent.name not in own_saves:
            step = state.look_into([str(intent.step)]).steps.get(str(intent.step))
            if step and step.kind is Kind.OWN and step.first_save == intent.name:
                found.append(intent.step)
    return max(found, default=None)


class Rivals:
    """Looks out for another job while this one prunes. Once it has seen one, that stands.

    Attributes:
        newest_step: The newest step that another job was seen to have saved.
    """

    def __init__(self, position: int, own_saves: Set[str]) -> None:
        self._position = position
        self._own_saves = own_saves
        self.newest_step: int | None = None

    def look(self, state: RunState) -> bool:
        """Tell whether another job has saved to the run, by this state or an earlier one."""
        step = rival_step(state, self._position, self._own_saves)
        if step is not None and (self.newest_step is None or step > self.newest_step):
            self.newest_step = step
        return self.newest_step is not None


def rival_message(run: Store, step: int) -> str:
    """Say that another job has saved a step."""
    return (
        f"{run} already has step {step}, which another job has saved since this Run last saved or "
        "resumed. So this one saves and deletes nothing more. End one of the two jobs, or give "
        "each a folder of its own. To go on from the newest step, call run.resume(state)."
    )


def _out_of_order(run: Store, step: int, newest: Step) -> MismatchError:
    if newest.is_anothers:
        cure = ""
    elif newest.number == step:
        cure = f" To replace that step, call run.rewind({step}) first."
    else:
        cure = " To delete the later steps, call run.rewind with the last step to keep, or with -1."
    return MismatchError(
        f"Step {step} cannot be saved, because {run} already has step {newest.number}. To go on "
        f"from there, call run.resume(state). If another job is saving to this one, end one of the "
        f"two. To start afresh, use another folder.{cure}"
    )
