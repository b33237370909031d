"""The writing end of a run that has a local tier.

Every save goes to the hosts' own folders first, on one queue. One that is due in the durable tier
is then uploaded from there, on another. So the copy of the state in memory is free again as soon as
the local save has ended, and a slow bucket holds up nothing but later uploads.

Hosts see an upload end at different calls. So whatever is taken over without waiting may only warn,
or ask for a `wait`, which all hosts then make at the same call. Only that raises an upload's error.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxckpt.api.restore import RestoreOptions
from jaxckpt.errors import warn
from jaxckpt.hosts.meeting import meet
from jaxckpt.localtier.folder import StepName, other_runs
from jaxckpt.localtier.writing import HeldPieces, LocalOutcome, LocalSave
from jaxckpt.native.plan import plan_save
from jaxckpt.run import resuming
from jaxckpt.run.arguments import as_floats, as_step_metadata
from jaxckpt.run.feedback import Saved
from jaxckpt.run.local_attempt import LocalAttempt, out_of_order
from jaxckpt.run.local_resuming import LocalChoice, LocalStart, LocalStep, LocalSteps
from jaxckpt.run.resuming import Resumed
from jaxckpt.run.saver import Saver, step_metadata
from jaxckpt.run.standing import NO_STEP, CheckedOrder
from jaxckpt.run.step_save import Outcome, SaveOptions, SaveRequest
from jaxckpt.run.uploading import BeingWritten, Upload, is_of_local_pieces, may_pass
from jaxckpt.runfolder.attempts import read_line
from jaxckpt.runfolder.state import RunState, open_run
from jaxckpt.runtime import context, threads
from jaxckpt.runtime.context import LOGGER
from jaxckpt.runtime.save_queue import SaveFuture, new_queue, wait_for_saves
from jaxckpt.sources.live import JoinedMemory, state_to_save
from jaxckpt.stores.local import LocalStore
from jaxckpt.text import some

LONGEST_OUTAGE = 3600.0
"""The seconds after which uploads that keep failing stop the training."""
_MOST_UPLOADS = 2
"""One under way, and one behind it."""


class _PendingLocal(NamedTuple):
    """A local save whose outcome has not been taken over, and the upload that follows it.

    Attributes:
        newest_before: The newest local step before this one.
        earlier_scores: As in `BeingWritten`.
    """

    future: SaveFuture
    name: StepName
    request: SaveRequest
    upload: SaveFuture | None
    newest_before: int
    earlier_scores: Mapping[str, float]


class _PendingUpload(NamedTuple):
    """An upload whose outcome has not been taken over. `last_steps` is that of its `Upload`."""

    future: SaveFuture
    name: StepName
    request: SaveRequest
    last_steps: list[SaveRequest]


class TieredSaver(Saver):
    """A `Saver` with a local folder.

    Args:
        copies: On how many hosts each piece is to lie.
    """

    def __init__(
        self,
        options: SaveOptions,
        on_save: Callable[[Saved], object] | None,
        local: LocalStore,
        copies: int,
    ) -> None:
        self._local = local
        self._copies = copies
        self._local_queue = new_queue()
        self._has_named_other_runs = False
        super().__init__(options, on_save)

    def reset(self) -> None:
        super().reset()
        self.memory: JoinedMemory = JoinedMemory()
        self._writing: _PendingLocal | None = None
        self._uploads: tuple[_PendingUpload, ...] = ()
        self._from_memory: SaveFuture | None = None
        """The upload that has the copy of the state, because its local save has failed."""
        self._closing: SaveFuture | None = None
        """The upload with which a block or a job ends. No later step can take its place."""
        self._last_saved = NO_STEP
        self._is_local_failing = False
        self._fatal: BaseException | None = None
        """The error of an upload, which the next call raises."""
        self._outage: BaseException | None = None
        """The error of the last upload, if it may pass. Only a `wait` raises it."""
        self._outage_since: float | None = None
        self._is_outage_urgent = False
        self._has_looked = False
        """Whether the job has resumed, rewound or saved, and so knows of the local steps."""
        self._has_saved = False
        """Whether it has saved local steps that the end of the block has still to see to."""
        self._forget_local_steps(None)

    def _forget_local_steps(self, start: LocalStart | None) -> None:
        """Let the next save begin a new attempt."""
        self._attempt: LocalAttempt | None = None
        self._start = start
        self._unsaved = None if start is None else start.unsaved
        """The newest whole local step, until it or a later one is durable."""
        self._newest_local = NO_STEP if start is None else start.name.step
        self._last_written: StepName | None = None

    # --- Waiting, and taking over outcomes ---

    def has_news(self) -> bool:
        writing = self._writing
        uploads = self._uploads
        if writing is not None and writing.future.has_failed():
            return True
        if (writing is not None and writing.future.has_ended) or (
            uploads and uploads[0].future.has_ended
        ):
            self._take_over_ended()
        has_error = self._fatal is not None or self._is_outage_urgent
        return has_error or self._standing.has_news or self._is_owed

    def has_failed(self) -> bool:
        writing = self._writing
        if writing is not None and writing.future.has_failed():
            return True
        if any(upload.future.has_failed() for upload in self._uploads):
            return True
        return self._fatal is not None or self._outage is not None

    def is_saving(self) -> bool:
        uploads = self._uploads
        return bool(uploads) and not uploads[-1].future.has_ended

    def is_saving_locally(self) -> bool:
        writing = self._writing
        return writing is not None and not writing.future.has_ended

    def pause(self) -> None:
        writing = self._writing
        if writing is not None:
            writing.future.join()
        for upload in self._uploads:
            upload.future.join()

    def _pause_for_report(self, step: int) -> None:
        """Wait for that step alone. Other uploads may meet the report as they do an evaluator's."""
        for upload in self._uploads:
            if upload.request.step == step:
                upload.future.join()
        writing = self._writing
        if writing is not None and writing.name.step == step:
            writing.future.join()
            self._take_over_ended()

    def wait(self) -> None:
        self._wait_without_raising_uploads()
        with threads.postponed(), self._lock:
            error = self._fatal or self._outage
            self._fatal = None
            self._outage = None
            self._is_outage_urgent = False
            self._note_rival()
        if error is not None:
            with self._noting_rival():
                raise error

    def _wait_without_raising_uploads(self) -> None:
        while self._writing is not None or self._uploads:
            self.pause()
            self._wait_for_local()
            self._take_over_ended()
            self._on_save.call_for_ended_saves()

    def prepare_to_stop(self) -> None:
        self._wait_for_local()

    def _wait_for_local(self) -> None:
        """Wait for the local save, and raise its error if the state could not be saved at all."""
        while (writing := self._writing) is not None:
            writing.future.join()
            with threads.postponed(), self._lock:
                if self._writing is writing:
                    self._take_over_local(writing)

    def _take_over_ended(self) -> None:
        """Take over what has ended. This waits for nothing, and raises no save's error."""
        with threads.postponed(), self._lock:
            writing = self._writing
            if writing is not None and writing.future.has_ended and not writing.future.has_failed():
                self._take_over_local(writing)
            while self._uploads and self._uploads[0].future.has_ended:
                upload = self._uploads[0]
                if self._writing is not None and self._writing.name == upload.name:
                    break  # Its local save has ended only just now, or has an error to raise.
                self._uploads = self._uploads[1:]
                self._take_over_upload(upload)

    def _take_over_local(self, writing: _PendingLocal) -> None:
        self._writing = None
        if writing.future.exception() is not None:
            self._newest_local = writing.newest_before
        outcome: LocalOutcome = writing.future.result()
        request = writing.request
        warnings = []
        if outcome.wiped is not None:
            warnings.append(
                f"Something has removed local steps of this run: {outcome.wiped}. Later ones are "
                "saved as before. Check what else cleans that folder, and that no second job runs."
            )
        if outcome.held is not None:
            earlier = writing.earlier_scores if outcome.is_unchanged else request.reported
            metrics = {**earlier, **request.metrics}
            self._unsaved = LocalStep(writing.name, request.time, metrics, outcome.held)
            self._early_reports.pop(request.step, None)  # Any from now on is of these weights.
            self._last_written = writing.name
        else:
            if outcome.wiped is not None:
                self._last_written = None
            if writing.upload is not None:
                self._from_memory = writing.upload
                self.memory.free()  # The next copy of the state must not overwrite that one.
            if not self._is_local_failing:
                warnings.append(
                    f"Step {request.step} is not saved locally, because {outcome.failure}. Durable "
                    "saves go on, and each local one is tried again without a further warning. "
                    "Make room there, or give Run another folder as local."
                )
        self._is_local_failing = outcome.held is None
        if warnings:
            warn(*warnings)

    def _take_over_upload(self, upload: _PendingUpload) -> None:
        error = upload.future.exception()
        if error is not None:
            self._take_over_failure(upload, error)
            return
        outcome = upload.future.result()
        if isinstance(outcome, Outcome):
            self._outage = None
            self._outage_since = None
            self._is_outage_urgent = False
            if self._unsaved is not None and self._is_no_newer(self._unsaved.name, upload):
                self._unsaved = None
        if outcome is not None:
            self._take_over(outcome)

    def _is_no_newer(self, name: StepName, upload: _PendingUpload) -> bool:
        """Tell whether a local step is the one of an upload, or was saved before that."""
        if name.attempt == upload.name.attempt:
            return name.number <= upload.name.number
        return self._attempt is not None and upload.name.attempt == self._attempt.name

    def _take_over_failure(self, upload: _PendingUpload, error: BaseException) -> None:
        step = upload.request.step
        if is_of_local_pieces(error) and upload.future is self._closing:
            error.add_note(f"So step {step} is not durable.")
        elif is_of_local_pieces(error):
            self._is_owed = True
            warn(
                f"Step {step} is not durable, because its local copy could not be read back. The "
                f"next call of save is due in its place. {error}"
            )
            return
        if not may_pass(error):
            self._fatal = self._fatal or error
            return
        now = time.monotonic()
        if self._outage_since is None:
            self._outage_since = now
        self._outage = error
        if self._is_local_failing or now - self._outage_since >= LONGEST_OUTAGE:
            self._is_outage_urgent = True
        else:
            warn(
                f"Step {step} is saved locally, but its upload has failed: {error}. The run puts "
                "up with that for an hour, or until it is waited for."
            )

    def finish(self) -> None:
        """Make the newest local step durable, and then remove the run's local steps."""
        self._wait_without_raising_uploads()
        with threads.postponed(), self._lock:
            self._note_rival()
            is_stopped = self._fatal is not None or self._rival is not None
            if self._attempt is None and self._has_saved and not is_stopped:
                # A resume or a deletion has ended the attempt that saved. The new one is checked
                # as the next step would be, since the newest that is left may not be this job's.
                newest = max(self._newest or 0, self._newest_local, self._last_saved)
                self._begin_attempt(newest + 1)
                self._wait_without_raising_uploads()
                is_stopped = self._fatal is not None
            attempt = self._attempt
            if attempt is not None and self._unsaved is not None and not is_stopped:
                self._closing = self._upload_whole(attempt, self._unsaved)
        with self._exclusively():
            if self._rival is not None:
                return
            if attempt is None:
                self._log_cut_short()
            elif self._unsaved is None and self._attempt is attempt:
                attempt.end(self._standing)
                self._has_saved = False
                self._newest = max(self._newest or 0, self._newest_local)
                self._forget_local_steps(None)

    def _log_cut_short(self) -> None:
        if self._start is not None and self._start.cut_short:
            step = self._start.name.step
            LOGGER.warning(
                f"jaxckpt: step {step} of {self._run} is only local, and this block has saved "
                f"nothing. To make it durable, resume and call run.save({step}, state, force=True)."
            )

    # --- Resuming and editing ---

    def _restore_newest(self, like: Any, options: RestoreOptions) -> tuple[Any, Resumed]:
        wait_for_saves(self._local.location)  # Another `Run` of this process may be writing.
        state, resumed = resuming.restore_newest(self._run, like, options, self._local)
        self._name_other_runs(resumed.local_key)
        return state, resumed

    def _go_on_from(self, resumed: Resumed, *, has_other_weights: bool) -> None:
        super()._go_on_from(resumed, has_other_weights=has_other_weights)
        self._has_looked = True
        self._forget_local_steps(resumed.local)

    def rewind(self, step: int) -> int:
        attempt = self._attempt
        newest = super().rewind(step)
        self._has_saved = False
        if attempt is not None:
            attempt.kept.remove_all()
        return newest

    def note_deleted(self, step: int) -> None:
        """Stand where a resume would, if the deletion has taken the newest local step with it."""
        cut_short = [] if self._start is None else self._start.cut_short
        if step != self._newest_local and all(cut.name.step != step for cut in cut_short):
            return
        with context.Call(meet("recover")):
            meeting = context.meeting()
            state = None
            if meeting.gather(None) is not None:
                state = open_run(RunState.of(self._run))
            durable = None if state is None else state.newest().step
            self._newest = meeting.broadcast(NO_STEP if durable is None else durable.number)
            steps, choice = self._newest_whole(state)
        self._forget_local_steps(None if choice is None else steps.go_on_from(choice))

    def _newest_whole(self, state: RunState | None) -> tuple[LocalSteps, LocalChoice | None]:
        """Return the local step that a resume would try. Only process 0 has the run's state."""
        if state is None:
            steps = LocalSteps(self._local, self._run, None, None)
        else:
            steps = LocalSteps(self._local, self._run, read_line(state.journal), state.journal)
        fields = context.meeting().on_first(lambda: state and steps.choose(state.newest().step))
        if fields is None:
            return steps, None
        name, not_durable = fields
        return steps, LocalChoice(StepName(*name), not_durable)

    def make_resumed_durable(self) -> None:
        with self._exclusively():
            if self._attempt is None and self._unsaved is not None:
                self._begin_attempt(self._unsaved.name.step)

    def _name_other_runs(self, key: str | None) -> None:
        others = [] if self._has_named_other_runs else other_runs(self._local, key)
        if others:
            self._has_named_other_runs = True
            warn(
                f"{self._local} holds local steps of another run, or of one that was moved or "
                f"deleted, in {some(others)}. They are neither used nor removed. Give each run a "
                "local folder of its own, and delete those that no run needs any more."
            )

    # --- Saving ---

    def skip(self, step: int, metrics: Any) -> None:
        if step < self._newest_local:
            raise out_of_order(self._local, step, self._newest_local)
        super().skip(step, metrics)

    def start(
        self, step: int, state: Any, metrics: Any, metadata: Any, *, is_durable: bool, is_last: bool
    ) -> bool:
        started = time.monotonic()
        self._wait_for_local()
        self._on_save.call_for_ended_saves()  # The upload of this step may delete theirs.
        if is_durable and self._from_memory is not None:
            self._from_memory.join()  # Or else every queued upload could hold a copy of the state.
            self._from_memory = None
        floats = as_floats(metrics)
        metadata = as_step_metadata(metadata)
        if step < self._newest_local:
            raise out_of_order(self._local, step, self._newest_local)
        with threads.postponed(), self._lock:
            self._wait_for_local()  # Another thread or a handler may have started one meanwhile.
            is_first = self._attempt is None
            attempt = self._attempt or self._begin_attempt(step)
            if self._is_in_doubt(step):
                self.wait()
                self._check_order_now(step)
            upload = self._queue_both(attempt, step, state, floats, metadata, is_durable, is_last)
        if upload is None:
            self._rule_warnings.note_skipped(metrics)
        else:
            self._rule_warnings.note_saving()
            try:
                if not (is_first or is_last):
                    for earlier in self._uploads[:-_MOST_UPLOADS]:
                        earlier.future.join()
            finally:
                self._on_save.expect(upload, started)
        self._on_save.call_for_ended_saves()
        return True

    def _begin_attempt(self, step: int) -> LocalAttempt:
        """Check a job's first step, store the run's line, and queue the uploads that were cut."""
        self.wait()
        conditions = self._check_order_now(step).conditions
        with context.Call(meet("attempt")):
            attempt = LocalAttempt(
                self._local, self._run, self._standing, conditions, self._start, self._copies
            )
            if conditions is not None:
                self._standing.position = dataclasses.replace(
                    conditions.position, is_surveyed=False
                )
            self._attempt = attempt
            self._has_looked = True
            self._has_begun = True
        if attempt.start is None:
            self._unsaved = None
        else:
            for cut_short in attempt.start.cut_short:
                self._upload_whole(attempt, cut_short)
        self._name_other_runs(attempt.key)
        return attempt

    def _check_order_now(self, step: int) -> CheckedOrder:
        """A job that has forgotten to resume must not cost the run its local steps either."""
        checked = super()._check_order_now(step)
        if not self._has_looked:
            wait_for_saves(self._local.location)
            conditions = checked.conditions
            with context.Call(meet("attempt")):
                _, choice = self._newest_whole(
                    None if conditions is None else conditions.position.state
                )
            if choice is not None and choice.name.step >= step:
                self._newest = None  # The next call must look again.
                raise out_of_order(self._local, step, choice.name.step)
        return checked

    def _queue_both(
        self,
        attempt: LocalAttempt,
        step: int,
        state: Any,
        metrics: dict[str, float],
        metadata: dict[Any, Any],
        is_durable: bool,
        is_last: bool,
    ) -> SaveFuture | None:
        """Copy the state, and queue its local save. Return the future of its upload, if any."""
        name = attempt.next_name(step)
        request = self._request(step, metrics, name.number)
        replaces = None
        earlier_scores = {}
        if self._unsaved is not None and self._unsaved.name.step == step:
            replaces = self._unsaved.held
            earlier_scores = {**self._unsaved.metrics, **request.reported}
            request = dataclasses.replace(request, reported={})
        meeting = meet("local save")
        with context.Call(meeting) as call:
            live = state_to_save(state, step_metadata(request, metadata))
            plan = plan_save(live)
            seconds = attempt.second_copies(live)
            snapshot, copies = attempt.copy(live, plan, seconds, self.memory)
            save = LocalSave(
                folder=attempt.folder,
                kept=attempt.kept,
                name=name,
                before=self._last_written,
                replaces=replaces,
                run=self._run,
                time=request.time,
                is_for_upload=is_durable,
                plan=plan,
                sent=seconds.to_send,
                replicas=seconds.replicas,
                snapshot=snapshot,
                copies=copies,
            )
            # From here on, a Ctrl-C must not leave a save that the run does not know of.
            with threads.postponed(interrupts=True):
                future = self._local_queue.add(self._local.location, save, call.hand_over())
                upload = None
                if is_durable:
                    being_written = BeingWritten(future, plan, snapshot, earlier_scores)
                    upload = self._queue_upload(attempt, name, request, being_written, meeting)
                self._writing = _PendingLocal(
                    future, name, request, upload, self._newest_local, earlier_scores
                )
                self._newest_local = step
                self._last_saved = step
                self._has_saved = True
        if is_last:
            self._closing = upload
            requests = [pending.request for pending in self._uploads]
            for position, pending in enumerate(self._uploads):
                pending.last_steps.extend(requests[position + 1 :])
        return upload

    def _upload_whole(self, attempt: LocalAttempt, step: LocalStep) -> SaveFuture:
        """Queue the upload of a step whose local save has ended."""
        request = self._request(step.name.step, step.metrics, attempt.number)
        scores = {**step.metrics, **request.reported}  # Those reports have come since its save.
        request = dataclasses.replace(request, time=step.time, metrics=scores, reported=scores)
        future = self._queue_upload(attempt, step.name, request, step.held, meet("whole upload"))
        self._on_save.expect(future, request.started)
        return future

    def _queue_upload(
        self,
        attempt: LocalAttempt,
        name: StepName,
        request: SaveRequest,
        pieces: HeldPieces | BeingWritten,
        origin: context.Meeting,
    ) -> SaveFuture:
        last_steps: list[SaveRequest] = []
        upload = Upload(
            options=self._options,
            standing=self._standing,
            request=request,
            folder=attempt.folder,
            kept=attempt.kept,
            name=name,
            pieces=pieces,
            last_steps=last_steps,
            origin=origin,
        )
        location = self._run.child(str(request.step)).location
        attempt.kept.hold(name)
        future = self._queue.add(location, upload, context.Call())
        self._uploads += (_PendingUpload(future, name, request, last_steps),)
        return future
