"""The upload of a local step to the durable tier, as a queue's worker runs it."""

import dataclasses
import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.localtier.folder import KeptSteps, RunFolder, StepName
from jaxckpt.localtier.inventory import sound_share
from jaxckpt.localtier.writing import HeldPieces, LocalOutcome
from jaxckpt.native.plan import PIECE, SavePlan
from jaxckpt.run import retention
from jaxckpt.run.standing import Standing
from jaxckpt.run.step_save import Outcome, Refusal, SaveOptions, SaveRequest, StepSave
from jaxckpt.runfolder.state import RunState
from jaxckpt.runfolder.steps import Kind, Step
from jaxckpt.runtime import context
from jaxckpt.runtime.save_queue import SaveFuture
from jaxckpt.sources.base import Source


class BeingWritten(NamedTuple):
    """A step whose local save may not have ended. If that fails, it leaves `snapshot` open.

    Attributes:
        earlier_scores: If it replaces a local save of the same step, what is known of that one.
            They count for the same arrays, and for no others.
    """

    future: SaveFuture
    plan: SavePlan
    snapshot: Source
    earlier_scores: Mapping[str, float]


@dataclass(frozen=True)
class Upload:
    """One local step that is to become durable. `kept` holds it until this has ended.

    Attributes:
        last_steps: Once SIGTERM has come, the caller adds the steps that are queued behind it.
        origin: The meeting of the call that has queued it. A process on which that call has failed
            has no upload, and so the upload's meetings are sequels of that one.
    """

    options: SaveOptions
    standing: Standing
    request: SaveRequest
    folder: RunFolder
    kept: KeptSteps
    name: StepName
    pieces: HeldPieces | BeingWritten
    last_steps: Sequence[SaveRequest]
    origin: context.Meeting

    def finish(self) -> Outcome | Refusal | None:
        """Save the step durably. None means that it has been dropped. Every process calls this."""
        try:
            opened = self._open()
            if opened is None:
                return None
            try:
                return self._save(self.origin, *opened)
            except CheckpointError as error:
                if not is_of_local_pieces(error):
                    raise
                return self._save_from_other_copies(error)
        finally:
            self.kept.release(self.name)

    def _save(
        self, origin: context.Meeting, plan: SavePlan, source: Source
    ) -> Outcome | Refusal | None:
        request = self._with_earlier_scores()
        # What is read back for the upload comes on top of the copy that local saves use.
        save = StepSave(self.options, self.standing, request, plan, source, file_bytes=PIECE)
        try:
            with context.Call(origin.sequel("upload")), source:
                is_needless = context.meeting().on_first(self._is_needless)
                outcome = None if is_needless else save.finish()
        except Exception as error:
            _raise_the_gravest(origin, error)
            raise
        _raise_the_gravest(origin, None)
        return outcome

    def _save_from_other_copies(self, damage: CheckpointError) -> Outcome | Refusal | None:
        """Deal the pieces out again, to those who have a sound copy. If none has, raise."""
        search = self.origin.sequel("search for sound copies")
        with context.Call(search):
            held = sound_share(self.folder, self.name)
        if held is None:
            raise damage
        outcome = self._save(search, held.plan, held.open())
        if isinstance(outcome, Outcome):
            warning = f"{damage} Another copy was read in its place."
            return dataclasses.replace(outcome, warnings=(warning, *outcome.warnings))
        return outcome

    def _open(self) -> tuple[SavePlan, Source] | None:
        if isinstance(self.pieces, HeldPieces):
            return self.pieces.plan, self.pieces.open()
        self.pieces.future.join()
        outcome: LocalOutcome | None = self.pieces.future.result_if_succeeded()
        if outcome is None:  # The state cannot be saved at all, and the local save raises that.
            return None
        if outcome.held is None:
            return self.pieces.plan, self.pieces.snapshot
        return outcome.held.plan, outcome.held.open()

    def _with_earlier_scores(self) -> SaveRequest:
        pieces = self.pieces
        if isinstance(pieces, BeingWritten) and pieces.future.result_if_succeeded().is_unchanged:
            return dataclasses.replace(self.request, reported=pieces.earlier_scores)
        return self.request

    def _is_needless(self) -> bool:
        position = self.standing.position
        if not self.last_steps or position is None:
            return False
        return would_be_deleted(position.state, self.options, self.request, self.last_steps)


def would_be_deleted(
    state: RunState, options: SaveOptions, request: SaveRequest, later: Sequence[SaveRequest]
) -> bool:
    """Tell whether no rule would keep a step, once it and some later ones were durable."""
    for planned in (request, *later):
        name = str(planned.step)
        step = Step(
            number=planned.step,
            name=name,
            kind=Kind.OWN,
            folder=state.store.child(name),
            is_open=True,
            first_save="not saved yet",
            metrics={**planned.reported, **planned.metrics},
            time=planned.time,
        )
        state = state.with_step(step)
    deletions = retention.plan(state, options.rules).deletions
    return any(deletion.step.number == request.step for deletion in deletions)


def _raise_the_gravest(origin: context.Meeting, error: Exception | None) -> None:
    """Raise an error of one kind on all the processes of an upload, if any has had one.

    Each may have met a failure of its own, before it heard of another's. The kind decides whether
    training goes on, and that must be the same everywhere.
    """
    with context.Call(origin.sequel("end of an upload")):
        meeting = context.meeting()
        own = _gravity(error)
        if meeting.decide(own, max) > own:
            meeting.barrier()  # The others do not come, and this raises their error.
        elif error is not None:
            raise error


def _gravity(error: Exception | None) -> int:
    if error is None:
        return 0
    if may_pass(error):
        return 1
    return 2 if is_of_local_pieces(error) else 3


def is_of_local_pieces(error: BaseException) -> bool:
    """Tell whether an upload has failed because its local step could not be read back."""
    return isinstance(error, CheckpointError) and error._local_pieces is not None


def may_pass(error: BaseException) -> bool:
    """Tell whether an upload's failure may be over by the next, with nothing done about it."""
    if not isinstance(error, OSError) or isinstance(error, CheckpointError):
        return False
    return not isinstance(error, PermissionError) and error.errno != errno.EROFS
