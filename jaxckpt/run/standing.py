"""Where a job stands in its run, and whether a step may come next.

`agree_on_order` refuses a step that would overwrite or fork the run's training. It reads the
folder, and changes nothing. A job's first save makes that check while the caller waits, and every
later one makes it in the background, before it writes. Only process 0 looks at the folder.
"""

import dataclasses
import secrets
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxckpt.errors import CorruptError, MismatchError
from jaxckpt.run.opening import damage_in
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.attempts import OPEN_ENDED, Attempt, Line, read_line, write_line
from jaxckpt.runfolder.journal import Event, Intent, Journal
from jaxckpt.runfolder.state import Newest, Reach, RunState, open_run, rival_step
from jaxckpt.runfolder.steps import Kind, Step, note_damage
from jaxckpt.runtime import context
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


@dataclass
class Standing:
    """What a job knows of its place in a run. One save hands it on to the next.

    While a save is queued, it belongs to the queue's worker, and otherwise to the calling thread.

    Attributes:
        position: None until the job has saved, resumed or rewound. Only process 0 has one.
        own_saves: The first saves of the steps that it has saved, resumed or rewound to.
        writer: The attempt that had stored the run's line when the job last looked, which is its
            own once it has saved. None if it has never looked.
        identity: That of the run, once an attempt with a local tier has begun.
        rival: A step that another job was seen to have saved, while this one pruned.
        has_news: Whether a save that has not failed has ended in a way that the next call must
            hear of. The calling thread may read this at any time.
    """

    position: Position | None = None
    own_saves: set[str] = field(default_factory=set)
    writer: str | None = None
    identity: str | None = None
    rival: int | None = None
    has_news: bool = False

    def go_on_from(self, position: Position | None, line: Line | None) -> None:
        """Take up what a resume or a rewind has found. The next save begins a new attempt."""
        self.position = position
        self.writer = "" if line is None else line.writer
        self.identity = None
        self.rival = None
        if position is not None:
            step = position.state.steps.get(str(position.step))
            if step is not None and step.kind is Kind.OWN:
                self.own_saves.add(step.first_save)

    def claim_line(self, journal: Journal, line: Line | None, number: int) -> None:
        """Before a durable step is written, see to it that no local step contradicts it.

        Args:
            line: What the check of the step's order has read.
            number: That of the attempt's newest local save when the step was queued.
        """
        if self.identity is None:
            # This job has no local tier, and passes over the local steps of any that had one.
            if line is not None and line.attempts:
                line = Line(line.run, new_attempt())
                write_line(journal, line)
            self.writer = "" if line is None else line.writer
        elif self.writer and (line is None or line.writer != self.writer):
            # Another process has rewound the run or deleted its folder. The job's earlier local
            # steps do not count any more, and those from this one on do.
            attempt = Attempt(self.writer, number, OPEN_ENDED, journal.next_turn)
            write_line(journal, Line(self.identity, self.writer, (attempt,)))


def new_attempt() -> str:
    """Return a name for an attempt, or for a run."""
    return secrets.token_hex(8)


@dataclass(frozen=True)
class SaveConditions:
    """What process 0 has found in the folder, just before a step is saved.

    Attributes:
        position: The job's position, with the folder as it is now.
        newest: The newest sound step, and the entries above it.
        replaces: What lies under the step's name.
        ended: The intents of jobs that have been killed, whose debris may go.
        line: Which local steps belong to the run, if it has ever had a local tier.
    """

    position: Position
    newest: Newest
    replaces: Step | None
    ended: list[Intent]
    line: Line | None


class OrderVerdict(NamedTuple):
    """What process 0 tells the others after `check_order`. It is plain data.

    Attributes:
        newest: The newest sound step.
        base: Its name, if it is ours. An incremental save reuses its bytes.
        reported: What has been reported for the step that is to be saved, on any host.
        damage: The name, save and failing piece of each later step that is damaged.
        obstacle: Why this step cannot be saved, though later ones can.
        taken: The later steps that have such an obstacle too.
    """

    newest: int = NO_STEP
    base: str | None = None
    reported: Mapping[str, float] = {}
    damage: tuple[tuple[str, str, int], ...] = ()
    obstacle: str | None = None
    taken: tuple[int, ...] = ()


class CheckedOrder(NamedTuple):
    """A step that may come next. All hosts have the verdict, and process 0 the conditions."""

    verdict: OrderVerdict
    conditions: SaveConditions | None


def rival_error(message: str) -> MismatchError:
    """Return the error for a job that may save again only after a resume."""
    return MismatchError(message, _is_rival=True)


def agree_on_order(
    run: Store, standing: Standing, step: int, reported: Mapping[str, float]
) -> CheckedOrder:
    """Refuse, on every host of the call, a step that is out of order.

    Args:
        reported: What this host has reported for the step before it was there.
    """
    meeting = context.meeting()
    conditions = None
    verdict = OrderVerdict()
    reports = meeting.gather(reported)
    if reports is not None:
        conditions = check_order(run, standing, step)
        verdict = _verdict(conditions, reports)
    verdict = OrderVerdict(*meeting.broadcast(verdict))
    for name, save, piece in verdict.damage:
        note_damage(run.child(name), save, piece)
    return CheckedOrder(verdict, conditions)


def _verdict(conditions: SaveConditions, reports: list[dict[str, float]]) -> OrderVerdict:
    """Return what the other hosts need to know, given the early reports of each."""
    newest = conditions.newest.step
    damage = []
    for step in conditions.newest.passed:
        if isinstance(step.error, CorruptError) and step.error._piece is not None:
            damage.append((step.name, *step.error._piece))
    return OrderVerdict(
        newest=NO_STEP if newest is None else newest.number,
        base=newest.name if newest is not None and newest.kind is Kind.OWN else None,
        reported={name: value for report in reports for name, value in report.items()},
        damage=tuple(damage),
        obstacle=_obstacle(conditions.replaces),
        taken=tuple(step.number for step in conditions.newest.passed if _obstacle(step)),
    )


def _obstacle(step: Step | None) -> str | None:
    """Return why a step's folder must not be written to, though the run can go on."""
    if step is not None and step.is_touched_by_another:
        return f"{step.folder} is Orbax's, and jaxckpt never changes those"
    if step is not None and step.is_own and step.is_link:
        return f"{step.folder} is a link to a checkpoint that belongs elsewhere"
    return None


def check_order(run: Store, standing: Standing, step: int) -> SaveConditions:
    """Refuse a step that may not be saved next, or return what its save will meet."""
    if standing.rival is not None:
        raise rival_error(rival_message(run, standing.rival))
    position = standing.position
    own_saves = standing.own_saves
    damaged: dict[str, CorruptError] = {}
    if position is None:
        state = open_run(RunState.of(run))
    else:
        damaged.update(position.damaged)
        reach = Reach.IF_CHANGED if step > position.state.highest else Reach.CHANGES
        state = open_run(position.state, reach, damaged=damaged)
        rival = rival_step(state, position.step, own_saves)
        if rival is not None:
            raise rival_error(rival_message(run, rival))
    line = read_line(state.journal)
    if (
        standing.writer is not None
        and line is not None
        and line.writer not in ("", standing.writer)
    ):
        raise rival_error(rival_message(run, None))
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
        line=line,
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


def rival_message(run: Store, step: int | None) -> str:
    """Say that another job has saved a step, or with None that it has begun to save."""
    saved = "local steps" if step is None else f"step {step}"
    return (
        f"{run} already has {saved}, which another job has saved since this Run last saved or "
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
