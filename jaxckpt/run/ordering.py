"""Whether a step may be saved next. Only process 0 looks, and it changes nothing."""

import dataclasses
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from jaxckpt.errors import CorruptError, MismatchError
from jaxckpt.run.opening import damage_in, open_run
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.events import Event
from jaxckpt.runfolder.intents import Intent
from jaxckpt.runfolder.state import Newest, Reach, RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.stores import Store, names

NO_STEP = -1


@dataclass(frozen=True)
class Position:
    """Where a job stands in its run, since it last saved, resumed or rewound.

    Attributes:
        step: The step that it saved, resumed or rewound to, or `NO_STEP`.
        state: The folder as it was then. Its journal collects what others have done since.
        fall_back: If the job goes on from below damaged or lost steps, the events that end their
            history. They wait for its next save, so that a mere resume changes nothing.
        damaged: The steps of other libraries that it has failed to read. A run leaves no damage
            mark in those, so the job has to remember them.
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
        damaged = {
            step.name: step.error
            for step in newest.passed
            if not step.is_own and isinstance(step.error, CorruptError)
        }
        watching = dataclasses.replace(state, journal=state.journal.watched())
        return cls(_number(newest), watching, _fall_back(state, newest), damaged)


@dataclass(frozen=True)
class SaveConditions:
    """What process 0 has found in the folder, just before a step is saved.

    Attributes:
        position: The job's position, with the folder as it is now.
        newest: The newest sound step, and the entries above it.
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
    """Another job has saved to the run. This one may save again only after a resume."""


def check_order(
    run: Store, position: Position | None, own_saves: Set[str], step: int
) -> SaveConditions:
    """Refuse a step that may not be saved next, or return what its save will meet.

    Only process 0 calls this, on the caller's thread. It changes nothing in the folder.

    Args:
        position: None if the job has not saved, resumed or rewound yet.
        own_saves: The first saves of the steps that it has saved, resumed or rewound to.
    """
    damaged: dict[str, CorruptError] = {}
    if position is None:
        state = open_run(RunState.of(run))
    else:
        damaged.update(position.damaged)
        reach = Reach.IF_CHANGED if step > position.state.highest else Reach.CHANGES
        state = open_run(position.state, reach, damaged=damaged)
        rival = rival_step(state, position.step, own_saves)
        if rival is not None:
            raise RivalError(rival_message(run, rival))
    # The state may not know what lies under the step's own name.
    if state.unlisted or (str(step) in state.names and str(step) not in state.steps):
        state = state.look_into([str(step)])

    # A step that is in the way may be passed over only if it is damaged. So each is read in full.
    newest = state.newest(ignoring_below=step)
    while newest.step is not None and _is_in_the_way(newest.step, step, position, own_saves):
        damage = damage_in(newest.step)
        if damage is None:
            raise _out_of_order(run, step, newest.step)
        damaged[newest.step.name] = damage
        state = open_run(state, damaged=damaged)
        newest = state.newest(ignoring_below=step)

    if newest.step is None and (position is None or step < position.step):
        _refuse_to_start_afresh(state, newest, step)
    if not any(other.is_own or other.is_anothers for other in state.entries()):
        last = state.journal.last_step()
        if last is not None and last > step:  # Two experiments would share one history.
            raise passed_over.without_steps(state, last)
    return SaveConditions(
        position=_position_before_save(position, state, newest, step),
        newest=newest,
        replaces=state.steps.get(str(step)),
        ended=_ended_intents(state, position),
    )


def _is_in_the_way(other: Step, step: int, position: Position | None, own_saves: Set[str]) -> bool:
    """Tell whether `other` is a later step, or this very step and not the job's to replace."""
    if other.number != step:
        return other.number > step
    if other.is_anothers:
        return position is None or position.step != step
    return other.first_save not in own_saves


def _position_before_save(
    position: Position | None, state: RunState, newest: Newest, step: int
) -> Position:
    """Return a job's position with the folder as it is now."""
    at_newest = Position.at(state, newest)
    # A job that saves at or above the damaged steps continues their history, and does not end it.
    fall_back = at_newest.fall_back if _highest_given_up(state, newest) > step else ()
    if position is None:
        return dataclasses.replace(at_newest, fall_back=fall_back)
    return dataclasses.replace(
        position, state=state, fall_back=position.fall_back or fall_back, damaged=at_newest.damaged
    )


def _number(newest: Newest) -> int:
    return NO_STEP if newest.step is None else newest.step.number


def _given_up(state: RunState, newest: Newest) -> list[Step]:
    """Return the damaged steps above the newest one that still count for the history."""
    steps = []
    for step in newest.passed:
        if step.kind is not Kind.DAMAGED:
            continue
        if step.is_own:
            still_counts = state.journal.expected(step.number) is not None
        else:
            still_counts = not state.journal.is_given_up(step.number)
        if still_counts:
            steps.append(step)
    return steps


def _highest_given_up(state: RunState, newest: Newest) -> int:
    """Return the highest damaged or lost step that is left behind by going on from `newest`."""
    numbers = [step.number for step in _given_up(state, newest)]
    accepted = state.journal.last_lost_above(_number(newest))
    if accepted is not None:
        numbers.append(accepted)
    return max(numbers, default=NO_STEP)


def _fall_back(state: RunState, newest: Newest) -> tuple[Event, ...]:
    """Return the events that end the history of the steps above `newest`."""
    journal = state.journal
    turn = journal.next_turn
    events = [
        Event(turn, "lost", step.number) for step in _given_up(state, newest) if not step.is_own
    ]
    if turn > 1 and _highest_given_up(state, newest) != NO_STEP:
        # A rewind cuts the events up to its own turn. It is recorded only with the next save, so
        # it takes the last turn that exists now, and spares what is reported in between.
        events.append(Event(turn - 1, "rewind", _number(newest)))
    elif state.maybe_lost is not None:
        # These steps may have been deleted on purpose, so their metrics stay in the history.
        for number in journal.steps_above(_number(newest)):
            if journal.expected(number):
                events.append(Event(turn, "delete", number))
    return tuple(events)


def _refuse_to_start_afresh(state: RunState, newest: Newest, step: int) -> None:
    """Raise if a folder without a sound step has once had one, and `step` would start over."""
    if not (newest.passed or state.journal.files or state.maybe_lost is not None):
        return  # The run is new.
    damaged = [other for other in newest.passed if other.kind is Kind.DAMAGED]
    if any(not other.is_lost for other in damaged) and step >= damaged[0].number:
        return  # The user may have rescued the sound leaves of a damaged step, and go on from it.
    error = passed_over.why_not_new(state, newest.passed)
    if error is not None:
        raise error


def _ended_intents(state: RunState, position: Position | None) -> list[Intent]:
    """Return the intents whose processes have died.

    A process on another machine cannot be seen. But a run has one trainer, so a save from another
    machine has ended if its intent was already there when this job last looked.
    """
    ended = []
    for intent in state.journal.intents.values():
        was_there = position is None or intent.name in position.state.journal.intents
        is_elsewhere = not names.is_of_this_machine(intent.name)
        if not intent.is_alive or (intent.action == "saving" and is_elsewhere and was_there):
            ended.append(intent)
    return ended


def rival_step(state: RunState, position: int, own_saves: Set[str]) -> int | None:
    """Return the newest step that another job has saved since the journal was last `watched`.

    Args:
        position: The step that this job last saved, resumed or rewound to.
        own_saves: The first saves that are this job's.
    """
    journal = state.journal
    numbers = []
    for event in journal.news or ():
        if event.kind == "save" and event.first_save not in own_saves:
            expected = journal.expected(event.step)
            if expected is not None and expected.first_save == event.first_save:
                numbers.append(event.step)
    # A job records its step only after the commit, and may be killed in between.
    for intent in journal.intents.values():
        if intent.action == "saving" and intent.step >= position and intent.name not in own_saves:
            step = state.look_into([str(intent.step)]).steps.get(str(intent.step))
            if step and step.kind is Kind.OWN and step.first_save == intent.name:
                numbers.append(intent.step)
    return max(numbers, default=None)


class RivalDetector:
    """Looks out for a second job that saves to the run, whose steps this one must not delete.

    Attributes:
        newest_step: The newest step that another job was seen to have saved.
    """

    def __init__(self, position: int, own_saves: Set[str]) -> None:
        self._position = position
        self._own_saves = own_saves
        self.newest_step: int | None = None

    def has_seen_one(self, state: RunState) -> bool:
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
