"""`Run`: the numbered checkpoints of one training run."""

import contextlib
import functools
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, SupportsIndex, TypeVar

import jax
import numpy as np

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.counterparts import RUN_ATTRIBUTES
from jaxckpt.api.restore import RestoreOptions
from jaxckpt.devices.donation import Donation
from jaxckpt.errors import ExistsError, UnsupportedError, warn
from jaxckpt.hosts.meeting import this_process
from jaxckpt.run import display, editing, first_state, following, retention, scanning, trimming
from jaxckpt.run.arguments import as_floats, as_local_copies, as_local_folder, as_step
from jaxckpt.run.compiled_steps import LastProgram
from jaxckpt.run.feedback import Saved
from jaxckpt.run.joint_actions import JointActions
from jaxckpt.run.opening import entries_numbered
from jaxckpt.run.retention import parse_rules
from jaxckpt.run.saver import Saver
from jaxckpt.run.schedule import EXIT_STATUS, Action, Schedule, SigtermWatcher, Timetable
from jaxckpt.run.step_save import SaveOptions
from jaxckpt.runfolder import history, passed_over
from jaxckpt.runfolder.journal import Best
from jaxckpt.runfolder.state import NO_KINDS, OURS, OURS_AND_ORBAXS, Reach, RunState, open_run
from jaxckpt.runfolder.steps import Kind
from jaxckpt.runtime.context import LOGGER, progress
from jaxckpt.stores import NO_LISTING, Location, Store, open_store
from jaxckpt.stores.locations import HasFolder, check_location
from jaxckpt.text import printable, without_secrets
from jaxckpt.tree.describe import as_metadata
from jaxckpt.tree.encoding import decode_value, encode_value
from jaxckpt.tree.paths import Patterns
from jaxckpt.tree.wanted import TreeChanges

State = TypeVar("State")
Metrics = Mapping[str, Any] | None
Mode = Literal["min", "max"]

_LOCAL_EVERY = timedelta(minutes=1)


class _Decision(NamedTuple):
    """What `Run.due` has decided for a step. That step's `save` keeps to it."""

    step: int
    actions: Action


class Run(HasFolder):
    """The numbered checkpoints of one training run, saved in the background.

    Opening one changes nothing on disk. Inside a `with` block on the main thread, SIGTERM makes the
    next `save` store its step, wait, and exit with status 143. Leaving the block waits for the last
    save, and frees the memory that the run keeps between saves for its copy of the state. Under
    `jax.distributed`, every process makes the same calls.

    A step stays if any `keep_` rule keeps it, and the newest always stays. With no rule, all do. If
    every kept step has a metric that is not finite, the newest one without such a metric stays too.
    `keep_every` and `keep_best` are stored. Left out, they still protect steps, and delete none.

    Args:
        directory: A folder, or an `s3://`, `gs://` or `az://` URL. Step N is its subfolder `N`.
        every: Save the first step at or past each multiple of this number, or each time that this
            `timedelta` has passed and the save before has ended, so that a timed save never waits.
        keep_last: Keep this many of the newest steps.
        keep_every: Save and keep the first step at or past each multiple of this number. Or keep
            the first step of each span of this `timedelta`, counted from 1970.
        keep_best: A metric, `"min"` or `"max"`, and optionally how many steps: `("loss", "min")`.
            A step that waits for its score stays until two later ones have theirs.
        incremental: Reuse the bytes that have not changed since the step before.
        compress: Compress without loss. It is slower than a fast disk.
        on_save: Gets a `Saved` for each durable step: on process 0, inside a later call of the run.
        metadata: The run's config, which its first save stores. Left out, the stored one stays.
        local: A folder on each host's own disk or RAM, for quick saves that only `resume` reads.
            Durable steps are uploaded from there. All else concerns durable steps alone.
        local_every: As `every`, for the saves to `local`.
        local_copies: With 2, each piece lies on two hosts, so that any one host may be lost.

    Examples:
        >>> with jaxckpt.Run("run", every=10, keep_last=2) as run:
        ...     state, start = run.resume(state)
        ...     for step in range(start, 31):
        ...         _ = run.save(step, state, metrics={"loss": 1 / (1 + step)})
        >>> run.steps
        [20, 30]
    """

    @explains_slips
    def __init__(
        self,
        directory: Location,
        *,
        every: int | timedelta = 1,
        keep_last: int | None = None,
        keep_every: int | timedelta | None = None,
        keep_best: tuple[str, Mode] | tuple[str, Mode, int] | None = None,
        incremental: bool = False,
        compress: bool = False,
        on_save: Callable[[Saved], object] | None = None,
        metadata: Any = None,
        local: Location | None = None,
        local_every: int | timedelta = _LOCAL_EVERY,
        local_copies: int = 1,
    ) -> None:
        check_location(directory, "directory")
        self._store = open_store(directory)
        if not self._store.can_list:
            raise UnsupportedError(f"{self._store} cannot be a run. {NO_LISTING} for restore.")
        self._rules = parse_rules(keep_last=keep_last, keep_every=keep_every, keep_best=keep_best)
        schedule = Schedule(every, self._rules.every)
        local_schedule = Schedule(local_every, name="local_every")
        self._timetable = Timetable(schedule, None if local is None else local_schedule)
        self._metadata = encode_value(as_metadata(metadata))
        """It is kept encoded, so that each reader gets a copy that nobody else can change."""
        options = SaveOptions(
            self._store, self._rules, incremental, compress, decode_value(self._metadata)
        )
        copies = as_local_copies(local_copies)
        if local is None:
            self._saver = Saver(options, on_save)
            if copies != 1 or local_every != _LOCAL_EVERY:
                LOGGER.warning(f"jaxckpt: {self._store} has no local tier, since local is None.")
        else:
            from jaxckpt.run.tiered_saver import TieredSaver  # Most runs do without it.

            self._saver = TieredSaver(options, on_save, as_local_folder(local, self._store), copies)
        self._decided: _Decision | None = None
        self._followed: dict[int, str] = {}
        """The first save of each step that `follow` has handed out, and still holds."""
        self._seen = RunState.of(self._store)
        """What the calls that only ask have read so far. The saver has a state of its own."""
        self._sigterm = SigtermWatcher()
        self._joint: JointActions | None = None
        self._process: int | None = None
        """This process's index. It is set, with `_joint`, by the first call that needs it."""
        self._last_program = LastProgram()
        self._depth = 0
        """How many `with` blocks of this run are open."""
        _RUNS.add(self)

    def _leave_to_parent(self) -> None:
        """In a forked child, let go of the save and the hosts that only the parent can reach."""
        self._saver.reset()
        self._joint = None
        self._process = None
        self._decided = None

    def __str__(self) -> str:
        """Name the run without a look at its folder, as a line of a log should."""
        return f"Run({without_secrets(self._store.location)!r})"

    def __repr__(self) -> str:
        return self._overview().as_text(str(self))

    def _repr_html_(self) -> str:
        return self._overview().as_html(str(self))

    def _overview(self) -> display.Overview:
        saver = self._saver
        return display.overview(
            self._store,
            self._rules.best,
            is_saving=saver.is_saving() or saver.is_saving_locally(),
            has_failed=saver.has_failed(),
        )

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name):
            if name in RUN_ATTRIBUTES:
                raise AttributeError(f"A Run has no {name}. {RUN_ATTRIBUTES[name]}")
            return object.__getattribute__(self, name)

    def _folder_to_read(self) -> Store:
        self._saver.pause()
        return self._store

    def __enter__(self) -> Self:
        if self._depth == 0:
            self._sigterm.start()
        self._depth += 1
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._depth -= 1
        is_normal = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if is_normal and self._depth == 0:
                self._saver.finish()
            else:
                self._saver.wait()
        except Exception as failure:
            if error is None or isinstance(error, SystemExit):
                raise
            error.add_note(f"The last save to {self._store} failed too: {failure}")
        finally:
            preempted = self._depth == 0 and self._close(error)
        if preempted and error is None:
            raise SystemExit(EXIT_STATUS)
        if error is None and self._depth == 0:
            self._saver.warn_at_end()

    def _close(self, error: BaseException | None) -> bool:
        """Stop listening for preemption, and return whether one is still to be honoured."""
        joint = self._joint
        promised = Action.NONE if self._decided is None else self._decided.actions
        self._joint = None
        self._process = None
        self._decided = None
        self._saver.memory.free()
        try:
            if joint is not None:
                joint.leave(error)
        finally:
            if joint is not None:
                promised |= joint.promised
            must_exit = self._sigterm.stop(promised=Action.STOP in promised)
        return must_exit

    @explains_slips
    def save(
        self,
        step: SupportsIndex,
        state: Any,
        *,
        metrics: Metrics = None,
        force: bool = False,
        metadata: Any = None,
    ) -> bool:
        """Store `state` in the background if its step is due, and return whether it was.

        Call it at every step: one that is not due costs microseconds, and reads no value of `state`
        or `metrics`. Afterwards both may be donated or changed. Saving the run's newest step
        a second time replaces it. It keeps its scores only if its arrays are the same. A signal
        handler may call this too. After the run's first save, it makes no request of the store:
        what the save finds there in the background is raised by the next call.

        Args:
            step: The number of the step that has just been taken. A JAX array here would make
                every call wait for the device.
            state: Any pytree.
            metrics: Numbers by name, for `keep_best` and `history`.
            force: Save this step durably, whatever `every` says.
            metadata: A dict, which `inspect` returns beside `step` and `metrics`.

        Raises:
            MismatchError: The folder has a later step that is sound, or has this one and the run
                has not saved, resumed or rewound to it. Or another job has saved a step since this
                one last saved or resumed.
            CorruptError: The folder has lost all its steps. See `rewind`.
            OSError: An earlier save has failed in the background.
            SystemExit: SIGTERM has come, and the step that followed it is durable.

        Examples:
            >>> with jaxckpt.Run("run", every=10) as run:
            ...     run.save(9, state), run.save(10, state, metrics={"loss": 0.5})
            (False, True)
        """
        step = as_step(step, order="run.save(step, state)")
        actions = self._actions(step)
        if actions is Action.NONE and not force:  # Nearly every call of a training loop ends here.
            self._saver.skip(step, metrics)
            return False
        if Action.STOP in actions:
            return self._save_and_stop(step, state, metrics, metadata)
        is_durable = force or Action.SAVE in actions
        if is_durable or Action.SAVE_LOCALLY in actions:
            return self._start(step, state, metrics, metadata, is_durable=is_durable)
        self._saver.skip(step, metrics)
        return False

    def _start(
        self,
        step: int,
        state: Any,
        metrics: Metrics,
        metadata: Any,
        *,
        is_durable: bool = True,
        is_last: bool = False,
    ) -> bool:
        has_started = self._saver.start(
            step, state, metrics, metadata, is_durable=is_durable, is_last=is_last
        )
        if has_started:
            self._timetable.restart(is_durable=is_durable)
        else:
            self._timetable.postpone()
        return has_started

    def due(self, step: SupportsIndex) -> bool:
        """Tell whether `save` would store a step, so that a costly state is made only then.

        `if run.due(step): run.save(step, costly())` behaves as the plain call does, under SIGTERM
        and on many hosts too. It raises what `save` would. The answer holds until that step's
        `save`, or a call for another step.

        Examples:
            >>> run = jaxckpt.Run("run", every=10)
            >>> run.due(9), run.due(10)
            (False, True)
        """
        step = as_step(step)
        actions = self._actions(step)
        if Action.STOP not in actions:
            self._saver.skip(step, None)
        self._decided = _Decision(step, actions)
        return bool(actions & (Action.SAVE | Action.SAVE_LOCALLY | Action.STOP))

    def _actions(self, step: int) -> Action:
        """Return what a step's call must do. Each step is decided once, by `due` or by `save`."""
        decided = self._decided
        self._decided = None
        if decided is not None and decided.step == step:
            return decided.actions
        actions = self._agreed_actions(step)
        if self._sigterm.is_stopping():
            actions |= Action.STOP
        # Most calls have no action, and the first test is much the cheapest.
        if actions is not Action.NONE and Action.RAISE in actions and Action.STOP not in actions:
            self._saver.wait()  # This raises the failure of the save in the background.
            if self._saver.take_owed():
                self._timetable.postpone()
        counted = self._timetable.advance_to(step)
        return actions if counted is Action.NONE else actions | counted

    def _agreed_actions(self, step: int) -> Action:
        """Return what this call must do because of a clock, a signal or a failure.

        Only one host may know of such a cause, so the hosts agree on the call at which all act.
        """
        if self._process is None:
            self._process, count = this_process()
            if count > 1:
                self._joint = JointActions()
                weakref.finalize(self, self._joint.abandon)
        is_first = self._process == 0
        actions = Action.NONE
        if is_first:
            actions = self._timetable.by_the_clock(step, self._saver)
            if actions is not Action.NONE and self._joint is not None and self._joint.promised:
                actions = Action.NONE  # The hosts are about to act already.
        if self._sigterm.has_come(ask_jax=is_first):
            actions |= Action.STOP
        if self._saver.has_news():
            actions |= Action.RAISE
        return actions if self._joint is None else self._joint.call(actions)

    def _save_and_stop(self, step: int, state: Any, metrics: Metrics, metadata: Any) -> bool:
        """Store a step after SIGTERM, and exit unless another open run has still to store it."""
        self._sigterm.before_storing(step)
        earlier = None
        try:
            self._saver.prepare_to_stop()
        except Exception as error:  # An earlier save's failure must not prevent this last one.
            earlier = error
        if not self._start(step, state, metrics, metadata, is_last=True):
            if earlier is not None:
                warn(f"The save before step {step} failed: {earlier}")
            return False  # The SIGTERM is still pending, so the next call stores its step.
        # While another run has still to save, this one's store must not hold it up.
        if earlier is not None or self._sigterm.is_last_to_store(step):
            self._saver.wait()
            for other in list(_RUNS):
                if other._sigterm.has_stored():
                    other._saver.pause()  # The end of its own block raises any failure.
        if earlier is not None:
            warn(f"Step {step} is saved, but the save before it failed: {earlier}")
        self._sigterm.after_storing(step)
        return True

    def wait(self) -> None:
        """Wait until the last save is durable and old steps are deleted, or raise its failure.

        A step that was due only in the local tier stays local. The end of a block uploads that.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> _ = run.save(0, state)
            >>> run.wait()
            >>> os.path.isdir("run/0")
            True
        """
        self._saver.wait()

    @explains_slips
    def resume(
        self,
        state: State,
        *,
        init: Callable[[], State] | None = None,
        to: Any = None,
        dtype: Any = None,
        allow_missing: Patterns | None = None,
        allow_extra: Patterns | None = None,
        allow_resize: Patterns | None = None,
        donate: bool = False,
        read_once: bool = False,
    ) -> tuple[State, int]:
        """Return the newest sound state and the step after it, or `state` and 0 in a new run.

        `state` is the template, as `like` is for `restore`. Each damaged step that is passed over
        earns a warning, and from then on does not count toward the `keep_` rules. The steps of an
        Orbax manager in the folder are read too, and never changed.
        The other keyword arguments are those of `restore`. Without `init`, a new run returns
        `state` untouched.

        Unlike `restore`, it puts the values into the template's own NNX objects and `jax.Ref`s,
        and returns those, once the whole step is checked on every host.

        Args:
            init: Makes the first state, so that `state` can be abstract. It is called in a new
                run, and when `allow_missing` or `allow_resize` needs values that `state` lacks. Its
                values go into the template as those of a saved step would, and follow `to`.
            allow_resize: As in `restore`, but a leaf may only grow.

        Raises:
            CorruptError: The run has had steps, and all are damaged or lost.
            MismatchError: The newest sound step, or what `init` returns, does not fit `state`.
            OSError: The newest step cannot be looked at, or the folder is a link to nowhere.
            UnsupportedError: The only steps are in a form that a run cannot read.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> run.resume(state)[1]
            0
            >>> _ = run.save(100, state)
            >>> state, start = run.resume(state)
            >>> start
            101
            >>> def new_state():
            ...     return {"weights": jnp.ones(2)}
            >>> jaxckpt.Run("new").resume(jax.eval_shape(new_state), init=new_state)
            ({'weights': Array([1., 1.], dtype=float32)}, 0)
        """
        changes = TreeChanges(
            dtype=dtype,
            allow_missing=allow_missing,
            allow_extra=allow_extra,
            allow_resize=allow_resize,
            only_grows=True,
        )
        options = RestoreOptions(
            to, changes, Donation() if donate else None, read_once, in_place=True
        )
        self._decided = None
        state, start = first_state.resume(self._saver, state, options, init)
        self._timetable.restart(is_durable=True)
        self._timetable.go_on_from(start - 1)
        return state, start

    def loop(
        self,
        step_fn: Callable[[State, int], tuple[State, Metrics]],
        state: State,
        steps: int,
        *,
        init: Callable[[], State] | None = None,
        to: Any = None,
        dtype: Any = None,
        allow_missing: Patterns | None = None,
        allow_extra: Patterns | None = None,
        allow_resize: Patterns | None = None,
        donate: bool = False,
        read_once: bool = False,
    ) -> State:
        """Resume, take the steps below `steps` that remain, and return the final state.

        It saves on schedule and after the last step, and handles SIGTERM as a `with` block does.
        The keyword arguments are those of `resume`.

        Args:
            step_fn: Takes the state and the step's number, and returns `(state, metrics)`.
            state: The state before step 0.
            steps: How many steps the whole run has.

        Examples:
            >>> def step_fn(total, step):
            ...     return total + step, {"total": total}
            >>> jaxckpt.Run("run", every=2).loop(step_fn, 0, 5)
            10
        """
        steps = as_step(steps, "steps", order="run.loop(step_fn, state, steps)")
        with self:
            state, start = self.resume(
                state,
                init=init,
                to=to,
                dtype=dtype,
                allow_missing=allow_missing,
                allow_extra=allow_extra,
                allow_resize=allow_resize,
                donate=donate,
                read_once=read_once,
            )
            if start >= steps:
                self._saver.make_resumed_durable()
            with first_state.noting_shapes(state), progress("Training", steps, "items") as advance:
                advance(min(start, steps))
                for step in range(start, steps):
                    state, metrics = _state_and_metrics(step_fn(state, step))
                    self.save(step, state, metrics=metrics, force=step == steps - 1)
                    advance(1)
        return state

    def scan(
        self,
        step_fn: Callable[[State, jax.Array], tuple[State, Metrics]],
        state: State,
        steps: int,
        *,
        init: Callable[[], State] | None = None,
        to: Any = None,
        dtype: Any = None,
        allow_missing: Patterns | None = None,
        allow_extra: Patterns | None = None,
        allow_resize: Patterns | None = None,
        donate: bool = False,
        read_once: bool = False,
    ) -> tuple[State, Any]:
        """Do what `loop` does, for training that is one compiled program, as under `lax.scan`.

        `step_fn` is compiled once. It runs in chunks that end at the steps to save, and about every
        5 s, to notice SIGTERM and the clock. The state is donated from one chunk to the next. The
        caller's own arrays stay usable, unless `donate` is set, and NNX objects are updated in
        place. The keyword arguments are those of `resume`.

        Args:
            step_fn: Takes the state and the step's number as a traced int32, and returns
                `(state, metrics)`. The metrics are a dict of arrays, or None. The scalar ones of
                each saved step go to `history`.
            state: The state before step 0, or its template.
            steps: How many steps the whole run has.

        Returns:
            The final state, and the metrics of the steps that this call has taken, stacked in
            NumPy arrays.

        Raises:
            UnsupportedError: `step_fn` cannot be traced, or changes the state's structure, shapes
                or dtypes. Or the state has a `Stateful`, an `Opaque` or a `PerProcess`, or the
                metric of `keep_best` is no scalar. No step has been taken.

        Examples:
            >>> def step_fn(total, step):
            ...     return total + step, {"total": total}
            >>> jaxckpt.Run("run", every=2).scan(step_fn, jnp.int32(0), 5)
            (Array(10, dtype=int32), {'total': array([0, 0, 1, 3, 6], dtype=int32)})
        """
        steps = as_step(steps, "steps", order="run.scan(step_fn, state, steps)")
        scan = scanning.Scan(
            resume=functools.partial(
                self.resume,
                init=init,
                to=to,
                dtype=dtype,
                allow_missing=allow_missing,
                allow_extra=allow_extra,
                allow_resize=allow_resize,
                donate=donate,
                read_once=read_once,
            ),
            save=self.save,
            make_resumed_durable=self._saver.make_resumed_durable,
            timetable=self._timetable,
            ranked_by=None if self._rules.best is None else self._rules.best.metric,
            may_be_missing=TreeChanges(allow_missing=allow_missing).allowed("allow_missing"),
            donate=donate,
            last_program=self._last_program,
        )
        with self:
            return scan.run(lambda *given: _state_and_metrics(step_fn(*given)), state, steps)

    def rewind(self, step: SupportsIndex) -> None:
        """Delete every step after `step`, so that the run can go on from there. -1 deletes all.

        The history is cut there too, and no local step counts any more. The step that the run
        would go on from is read first.

        Raises:
            CorruptError: That step is damaged. Nothing has been deleted.
            MismatchError: That step is trimmed, and a later one is whole.
            NotFoundError: `step` is above 0, and no step would be left.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> for step in range(3):
            ...     _ = run.save(step, state)
            >>> run.rewind(0)
            >>> run.steps
            [0]
        """
        last = as_step(step, lowest=-1)
        self._decided = None
        self._timetable.go_on_from(self._saver.rewind(last))

    def delete(self, step: SupportsIndex) -> None:
        """Delete one step, whatever would keep it, or accept its loss. Its metrics stay.

        Raises:
            NotFoundError: The run has no such step.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> for step in range(3):
            ...     _ = run.save(step, state)
            >>> run.delete(1)
            >>> run.steps
            [0, 2]
        """
        number = as_step(step)
        with self._saver.changing("delete") as meeting:
            if meeting.gather(None) is not None:  # Process 0 deletes, and the others wait for it.
                editing.delete(self._read(Reach.NEWEST), number)
            meeting.broadcast(None)
            self._saver.note_deleted(number)

    def trim(
        self, step: SupportsIndex, select: Patterns | None = None, *, compress: bool | None = None
    ) -> None:
        """Rewrite a step with only some of its leaves, atomically and in bounded memory.

        Its shardings, metadata, time and reports stay.

        Args:
            step: One of `steps`.
            select: As in `restore`, such as `"!opt_state"`. With `compress`, it may be left out to
                keep every leaf. The step can then still be resumed from.
            compress: Whether to store it compressed, without loss. Left out, a compressed step
                stays so, and so does one that is not. A file that other steps share stays as it is.

        Raises:
            NotFoundError: The run has no such step.
            MismatchError: A pattern matches nothing, or no leaf would be left.
            ReplacedError: Another process has saved or deleted the step meanwhile, and that stands.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> _ = run.save(0, state)
            >>> run.trim(0, "params")
            >>> list(jaxckpt.restore(run.path(0)))
            ['params']
        """
        number = as_step(step)
        compress = None if compress is None else bool(compress)
        warnings = []
        with self._saver.changing("trim") as meeting:
            if meeting.gather(None) is not None:  # Process 0 trims, and the others wait for it.
                warnings = trimming.trim(self._read(Reach.JOURNAL), number, select, compress)
            warnings = meeting.broadcast(warnings)
        warn(*warnings)

    def report(self, step: SupportsIndex, metrics: Mapping[str, Any]) -> None:
        """Add an evaluation's metrics to a step, from any one process. They are durable at once.

        `keep_best` sees them, also in a trainer that is running. For a step that is not there,
        they join the history, and the step itself if this very `Run` saves it next.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> _ = run.save(0, state)
            >>> run.report(0, {"accuracy": 0.9})
            >>> run.history["accuracy"]
            {'step': array([0]), 'value': array([0.9])}
        """
        number = as_step(step, order="run.report(step, metrics)")
        values = as_floats(metrics)
        self._seen = self._saver.report(self._seen, number, values, self._followed.get(number))

    def follow(
        self, timeout: float | timedelta | None = None, *, latest: bool = False
    ) -> Iterator[int]:
        """Yield the steps that are there, and then each new one as another process saves it.

        A step is held back from deletion until the next is asked for. One that is deleted before
        its turn is skipped. Inside a `with` block, SIGTERM ends it with status 143.

        Args:
            timeout: End after this many seconds without a new step. None waits for ever.
            latest: Skip to the newest step each time, as an evaluator that cannot keep up wants.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> for step in range(3):
            ...     _ = run.save(step, state)
            >>> list(run.follow(timeout=0))
            [0, 1, 2]
            >>> list(run.follow(timeout=0, latest=True))
            [2]
        """
        self._saver.pause()
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds >= 0):
            raise UnsupportedError(
                f"timeout must be None, or seconds or a timedelta from 0 up, not {timeout!r:.80}."
            )
        return following.follow(self._store, seconds, self._sigterm, self._followed, latest)

    def path(self, step: SupportsIndex) -> Path | str:
        """Return the folder or URL of a step, once any save in the background has ended.

        A step of Orbax's is found under its own name, such as `checkpoint_100`.

        Examples:
            >>> run = jaxckpt.Run("run")
            >>> _ = run.save(5, state)
            >>> jaxckpt.restore(run.path(5), at="step")
            7
        """
        self._saver.pause()
        if step is None:
            raise UnsupportedError(f"step is None. {self._why_none()}")
        number = as_step(step)
        folder = self._store.child(str(number))
        # If the path is a file or one checkpoint, it is left to `save` or `resume` to say so.
        with contextlib.suppress(ExistsError):
            _, entries = entries_numbered(self._seen, number, NO_KINDS)
            steps = (entry for entry in entries if entry.is_own or entry.is_anothers)
            folder = next((entry.folder for entry in steps), folder)
        return folder.path or folder.location

    def _why_none(self) -> str:
        """Say why `latest` or `best` has given no step."""
        if self.latest is None:
            return f"{printable(self._store)} has no step yet, so run.latest and run.best are None."
        rule = self._best_rule()
        if rule is None:
            return (
                "There is no best step, since the run has no keep_best. Give it one, as in "
                'Run(folder, keep_best=("loss", "min")), or take run.latest.'
            )
        if self.best is None:
            return (
                f"There is no best step, since none has a number for {rule.metric!r}. Pass that "
                "in the metrics of run.save or run.report, or take run.latest."
            )
        return "Give one of run.steps, such as run.latest or run.best."

    @property
    def steps(self) -> list[int]:
        """The steps in the folder now, in order, but for Orbax's and those known to be damaged."""
        return [step.number for step in self._read_all(OURS).entries() if step.kind is Kind.OWN]

    @property
    def latest(self) -> int | None:
        """The step that `resume` would try first, or None. It may be one of Orbax's."""
        newest = self._read(Reach.NEWEST).newest().step
        return None if newest is None else newest.number

    @property
    def best(self) -> int | None:
        """The best step by `keep_best`, given or stored. None while no step has its metric.

        It may be one of Orbax's.
        """
        rule = self._best_rule()
        if rule is None:
            return None
        state = self._read_all(OURS_AND_ORBAXS)
        warn(*passed_over.damage_warnings(state))
        return history.best(state.journal, history.counted(state), rule)

    def _best_rule(self) -> Best | None:
        if self._rules.best is not None:
            return self._rules.best
        state = self._read(Reach.JOURNAL)
        if not state.has_settings:  # A copy without hidden files has its rules in the newest step.
            state = self._read(Reach.NEWEST)
        return retention.stored_settings(state).rules.best

    @property
    def history(self) -> dict[str, dict[str, np.ndarray]]:
        """The metrics of every step that was saved or reported, deleted ones too.

        It has the form `{name: {"step": array, "value": array}}`, in the order of the steps.
        """
        # What an earlier call saw of an older step may be out of date, and the journal is not.
        unseen = self._read(Reach.JOURNAL).without(self._seen.steps)
        state = open_run(unseen, Reach.UNRECORDED, OURS_AND_ORBAXS)
        warn(*passed_over.damage_warnings(state), *history.gaps(state))
        return history.curves(state)

    @property
    def metadata(self) -> Any:
        """The run's config: the one that was given, else the stored one, else an empty dict.

        In a folder that was Orbax's, the manager's `metadata` counts as stored.
        """
        if self._metadata is not None:
            return decode_value(self._metadata)
        state = self._read(Reach.JOURNAL)
        return retention.stored_metadata(state, retention.stored_settings(state))

    def _read(self, reach: Reach, opens: Set[Kind] = OURS) -> RunState:
        """Read the folder again for a call that only asks, once any background save has ended."""
        self._saver.pause()
        state = open_run(self._seen, reach, opens)
        self._seen = state
        return state

    def _read_all(self, opens: Set[Kind]) -> RunState:
        state = self._read(Reach.ALL, opens)
        state.require_newest_within_reach()
        for step in state.entries():
            if step.kind is Kind.UNREACHABLE:
                warn(f"The steps of {self._store} go without one. {step}")
        return state


_RUNS: weakref.WeakSet[Run] = weakref.WeakSet()


def _after_fork() -> None:
    for run in _RUNS:
        run._leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _state_and_metrics(result: Any) -> tuple[Any, Metrics]:
    match result:
        case (state, Mapping() | None as metrics):
            return state, metrics
    raise UnsupportedError(
        'step_fn must return (state, metrics), where metrics is a dict, such as {"loss": loss}, or '
        "None."
    )
