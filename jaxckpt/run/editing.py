"""`run.delete` and `run.rewind`: remove steps on request. Only process 0 does this."""

import errno
from collections.abc import Sequence

from jaxckpt.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    ReplacedError,
)
from jaxckpt.native import manifest
from jaxckpt.run import pruning, retention
from jaxckpt.run.opening import damage_in, no_such_step, own_step
from jaxckpt.run.retention import Deletion
from jaxckpt.run.standing import Position
from jaxckpt.runfolder.attempts import Line, read_line, write_line
from jaxckpt.runfolder.journal import Event, Intent
from jaxckpt.runfolder.state import (
    Reach,
    RunState,
    missing_events,
    open_run,
    record_events,
    update_notes,
)
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.runtime import context
from jaxckpt.runtime.context import LOGGER
from jaxckpt.stores import Store
from jaxckpt.text import some


def delete(state: RunState, number: int) -> None:
    """Delete a step, or accept that it is lost. Its metrics stay in the history."""
    state, step = own_step(state, number)
    if step is None:
        # A step that is absent can still be accepted as lost, if the run has saved it and has
        # since gone on from an older one.
        last = state.journal.last_event(number)
        is_passed_over = state.journal.expected(number) is None or number == state.maybe_lost
        if last is None or not last.is_durable or not is_passed_over:
            raise no_such_step(state.store, number)
        record_events(state, [Event(state.journal.next_turn, "lost", number)])
        return
    events = missing_events(state, [step])
    if step.kind is Kind.DAMAGED and not step.is_lost:
        events.append(Event(state.journal.next_turn, "lost", number))
    if not step.is_lost:
        events += _removed_by_hand(state, at_most=number - 1)
    _carry_out(state, [Deletion(step, f"run.delete({number})", step.saves)], events)


def rewind(run: Store, number: int) -> Position:
    """Delete the steps after one, and return the position at the newest that is left."""
    state = open_run(RunState.of(run), until=lambda step: step.number <= number)
    later = [step for step in reversed(state.entries()) if step.number > number]
    others = [step.folder for step in later if step.is_anothers]
    if others:
        raise MismatchError(
            f"{others[0]} is Orbax's or Flax's, and jaxckpt never deletes those. To rewind to "
            f"step {number}, move their later steps out of the folder first."
        )
    _check_target(state, number, later)
    journal = state.journal
    line = read_line(journal)
    if line is not None:
        target = state.newest(at_most=number).step
        if line.attempts and number > 0 and target is None:
            raise NotFoundError(
                f"Nothing was deleted: {run} has no durable step up to {number}, and a rewind "
                "gives up every local one. To go on from those, call run.resume(state). "
                "To lose them all and start afresh, call run.rewind(-1)."
            )
        if line.attempts and target is not None and target.number < number:
            LOGGER.warning(
                f"jaxckpt: a rewind gives up every local step, so {run} goes on from durable "
                f"step {target.number}."
            )
        write_line(journal, Line(line.run))  # No local step from before this counts any more.
    events = _removed_by_hand(state, at_most=number)
    if any(event.step > number for event in journal.events()):
        events.append(Event(journal.next_turn, "rewind", number))
    own = {step.number for step in later if step.is_own}
    for absent in journal.steps_above(number):
        last = journal.last_event(absent)
        if absent not in own and last is not None and last.is_durable and last.by is not None:
            events.append(Event(journal.next_turn, "delete", absent))
    proof = f"run.rewind({number})"
    # Newest first, so that a crash leaves a run that has only been rewound less far.
    deletions = [Deletion(step, proof, step.saves) for step in later if step.is_own]
    state = _carry_out(state, deletions, events)
    return Position.at(state, state.newest())


def _check_target(state: RunState, number: int, later: Sequence[Step]) -> None:
    """Refuse to delete later steps for the sake of one that cannot be resumed."""
    run = state.store
    target, passed = state.newest(at_most=number)
    unusable = next((step for step in passed if step.kind is Kind.DAMAGED), None)
    damage = None
    if unusable is not None:
        damage = unusable.error
    elif target is not None:
        unusable = target
        damage = damage_in(target)
    if unusable is not None and damage is not None:
        raise CorruptError(
            f"Nothing was deleted: rewinding to {number} would leave step {unusable.number} to "
            "resume from, and that is damaged. Repair it, or rewind to one that is sound. "
            f"jaxckpt.verify names the damaged ones. {damage}"
        )
    if state.journal.expected(number) and not state.numbered(number):
        below = f"run.rewind({target.number})" if target else "run.rewind(-1)"
        raise NotFoundError(
            f"Nothing was deleted: step {number} of {run} is not there any more. Put it back. To "
            f"go back further, and lose the later steps, call {below}."
        )
    sound = [step.number for step in later if step.is_readable]
    if target is not None and target.is_trimmed:
        _refuse_loss_of_whole_steps(state, target, later)
    if target is None and number > 0 and sound:
        raise NotFoundError(
            f"The oldest step of {run} is {min(sound)}, so rewinding to {number} would leave "
            "nothing to resume from. To delete every step, call run.rewind(-1)."
        )


def _refuse_loss_of_whole_steps(state: RunState, target: Step, later: Sequence[Step]) -> None:
    """A trimmed step may lack what a resume needs, and so cannot stand in for a whole one."""
    opened = state.look_into([step.name for step in later if step.kind is Kind.OWN]).entries()
    own = (step for step in opened if step.number > target.number and step.kind is Kind.OWN)
    whole = [step.number for step in own if not step.is_trimmed]
    if whole:
        # Whoever rewinds wants to be rid of the later steps, so an earlier one is advised first.
        earlier = _newest_whole_step_before(state, target.number)
        advised = whole[0] if earlier is None else earlier
        raise MismatchError(
            f"Nothing was deleted: step {target.number} is trimmed, so the run may not be able to "
            "resume from it. To go on from it all the same, give it to a new run with "
            f'jaxckpt.convert(run.path({target.number}), "new_run/{target.number}"). To go back to '
            f"a step that is whole, and lose any after that one, call run.rewind({advised}). Or "
            f"lose all the whole steps that follow ({some(whole)}) with run.delete(step), and "
            "rewind again."
        )


def _newest_whole_step_before(state: RunState, number: int) -> int | None:
    steps = state.refresh(Reach.ALL).entries()
    sound = [step for step in steps if step.kind is Kind.OWN and step.number < number]
    return max((step.number for step in sound if not step.is_trimmed), default=None)


def _removed_by_hand(state: RunState, at_most: int) -> list[Event]:
    """Return `delete` events for the absent steps from `at_most` down to the first that is there.

    The user may remove an old step by hand, but an absent step above all others counts as lost.
    These would come to lie on top once the later steps have gone.
    """
    journal = state.journal
    events = []
    for number in journal.steps_newest_first():
        if number > at_most or journal.expected(number) is None:
            continue
        name = str(number)
        step = state.look_into([name]).steps.get(name) if name in state.names else None
        if step is not None and step.is_own:
            break
        events.append(Event(journal.next_turn, "delete", number))
    return events


def _carry_out(state: RunState, deletions: Sequence[Deletion], events: list[Event]) -> RunState:
    """Record some deletions along with other events, and carry them out."""
    for step in (deletion.step for deletion in deletions):
        if step.kind is Kind.UNREACHABLE and step.error and not step.is_link:
            raise step.error
    deletions = [deletion for deletion in deletions if _is_provably_ours(deletion.step)]
    if not deletions:
        return open_run(record_events(state, events))
    turn = state.journal.next_turn
    try:
        with pruning.declared_intent(state, "deleting", deletions[-1].step.number) as intent:
            state = retention.adopt_carried_rules(state)
            recorded = events + [deletion.as_event(turn, intent) for deletion in deletions]
            _remove_each(record_events(state, recorded), deletions)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # Deleting is the way out of a full disk, so here the steps go first and are recorded
        # afterwards. The price is that a kill in between makes a step look lost.
        _remove_each(state, deletions)
        nobody = Intent("deleting", 0, "")
        record_events(state, events + [deletion.as_event(turn, nobody) for deletion in deletions])
    state = open_run(state.without([deletion.step.name for deletion in deletions]))
    newest = next((step for step in reversed(state.entries()) if step.kind is Kind.OWN), None)
    if newest is not None:
        update_notes(state, newest, is_newest=True)
    return state


def _is_provably_ours(step: Step) -> bool:
    """Tell whether a step is surely ours. Another program's file may have our manifest's name."""
    is_alone = list(step.files) in ([], [manifest.NAME])
    return step.is_open or step.is_lost or step.is_link or is_alone or bool(step.saves)


def _remove_each(state: RunState, deletions: Sequence[Deletion]) -> None:
    """Read each step once more, and remove it unless it has been saved anew with other weights."""
    for deletion in deletions:
        seen = deletion.step
        now = seen if seen.is_link else state.look_into([seen.name]).steps.get(seen.name)
        if now is not None and now.kind is Kind.UNREACHABLE and now.error and not seen.is_link:
            raise now.error
        if not seen.is_link and not deletion.applies_to(now):
            raise ReplacedError(
                f"{seen.folder} has just been saved anew, so it was not deleted. End the job that "
                "saves to this run, and try again."
            )
        if now is None:
            seen.folder.remove_if_empty()
        else:
            # A trim since the first look has left files under a new save's name. Those go too.
            widened = deletion._replace(saves=deletion.saves | now.saves)
            pruning.remove_step(state.refresh(Reach.JOURNAL), widened, now)
        context.pulse()
    state.store.sync()
