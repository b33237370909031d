"""Open a checkpoint, or the newest step of a run, so that all hosts get the same one."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple, TypeVar

from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
    warn,
)
from jaxckpt.native import manifest
from jaxckpt.native.many_hosts import becomes_visible
from jaxckpt.native.read import NativeSource
from jaxckpt.runfolder import passed_over
from jaxckpt.runfolder.state import NO_KINDS, Newest, Reach, RunState, is_local_folder
from jaxckpt.runfolder.steps import Kind, known_damage
from jaxckpt.runtime import context
from jaxckpt.runtime.save_queue import wait_for_saves
from jaxckpt.sources.base import AllStartAgainError, Source, all_have_same
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.text import printable, some

T = TypeVar("T")

_ATTEMPTS = 100
"""How often a checkpoint may be replaced under a reader, before that gives up."""
_MEANT_AS_STEP = re.compile(r"(?:.*\D)?(\d{1,19})|latest|last|newest|best")
"""The last part of a path by which a user most likely means a step of a run."""


class ReadAttempt(contextlib.AbstractContextManager["ReadAttempt"]):
    """One try at reading a checkpoint. Its block ends quietly if a save replaces that meanwhile.

    Attributes:
        identity: That of the checkpoint, once the block has come to its end.
        all_start_again: Whether the hosts have already agreed to try again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._source: Source | None = None
        self._stays_open = False
        self.identity: str | None = None
        self.all_start_again = False

    def open(self) -> Source:
        """Open the checkpoint. It is closed at the end of the block."""
        self._source = _open(self._store)
        return self._source

    def leave_open(self) -> None:
        """Let the checkpoint outlive the block. Whoever calls this must close it."""
        self._stays_open = True

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if self._source is not None:
            if not self._stays_open:
                self._source.close()
            if error is None:
                self.identity = self._source.facts.identity
        if isinstance(error, NotFoundError):
            raise _absent_step(self._store) or error from error.__cause__
        if isinstance(error, CorruptError | UnsupportedError):
            raise _explained(error, self._store) from error.__cause__
        self.all_start_again = isinstance(error, AllStartAgainError)
        return isinstance(error, ReplacedError) and not error._is_final


def attempts_to_read(path: Location) -> Iterator[ReadAttempt]:
    """Yield attempts until one succeeds on every process of the call, with the same checkpoint.

    Use each as `with attempt: source = attempt.open()`. Process 0 chooses the step of a run.
    """
    store = open_store(path)
    wait_for_saves(store.location)
    store.pin(context.meeting().on_first)
    for _ in range(_ATTEMPTS):
        context.take_warnings()  # Those of an attempt that has failed do not count.
        attempt = ReadAttempt(store)
        yield attempt
        if not attempt.all_start_again and all_have_same(attempt.identity):
            return
    raise ReplacedError(
        f"{store} changed or was replaced each time that it was read, or differs between the "
        "hosts. Save each step to a folder of its own, as jaxckpt.Run does."
    )


def reading(path: Location, use: Callable[[Source], T]) -> T:
    """Open a checkpoint on this process alone and use it, again if a save replaces it meanwhile."""
    with context.Call():
        for attempt in attempts_to_read(path):
            with attempt:
                result = use(attempt.open())
    return result


def open_source(path: Location) -> Source:
    """Open a checkpoint of any format, or the newest step of a run."""
    store = open_store(path)
    wait_for_saves(store.location)
    with context.Call():
        return _open(store)


def run_state(store: Store, reach: Reach, opens: Set[Kind] = NO_KINDS) -> RunState | None:
    """Read a folder that may be a run, once the saves to it have ended. Others give None."""
    wait_for_saves(store.location)
    try:
        state = RunState.of(store).refresh(reach, opens)
    except NotADirectoryError:
        return None
    return None if manifest.NAME in state.names else state


def is_of_local_tier(store: Store) -> bool:
    """Tell whether a location is a run's `local`, or a run's or a step's folder inside one."""
    if store.path is None:
        return False
    try:
        return is_local_folder(store, store.names())
    except NotADirectoryError:
        return False


class _Located(NamedTuple):
    """What process 0 has found at a location.

    Attributes:
        step_name: The subfolder to open, if the location is a run's.
        is_own: Whether the checkpoint is in our own format.
        warnings: Those about the newer steps that were passed over.
        source: The checkpoint, if it had to be opened to learn this.
        empty_run: The state of the folder, if it was looked into for steps and had none.
    """

    step_name: str = ""
    is_own: bool = False
    warnings: Sequence[str] = ()
    source: Source | None = None
    empty_run: RunState | None = None


def _locate(store: Store) -> _Located:
    """Look for a checkpoint of our own, and then for the steps of a run."""
    with contextlib.suppress(FileNotFoundError):
        return _Located(is_own=True, source=NativeSource(store))
    try:
        state, newest, source = _newest_step(store)
    except NotADirectoryError:
        return _Located()
    if newest.step is None:
        return _Located(empty_run=state)
    warnings = passed_over.warnings_for(state, newest, "this is")
    return _Located(newest.step.name, source is not None, warnings, source)


def _open(store: Store) -> Source:
    """Open the same checkpoint on every process of the call. Process 0 says which that is."""
    meeting = context.meeting()
    is_first = meeting.gather(None) is not None
    try:
        located = _locate(store) if is_first else _Located()
    except ReplacedError:
        # The call goes on to another attempt, so the others must not be left waiting in this round.
        meeting.broadcast(None)
        raise
    verdict = meeting.broadcast([located.step_name, located.is_own, located.warnings])
    if verdict is None:
        raise ReplacedError(f"{store} changed while it was opened. Try again.")
    name, is_own, messages = verdict
    if messages:
        warn(*messages)
    place = store.child(name) if name else store
    try:
        if located.source is not None:
            source = located.source
        elif is_own:
            source = NativeSource(place)
        else:
            source = _open_other(place)
    except FileNotFoundError as error:
        if located.empty_run is not None and isinstance(error, NotFoundError):
            raise passed_over.why_no_checkpoint(located.empty_run) or error from None
        if not is_own:
            raise
        # Process 0 has just seen a manifest there, and this process finds none.
        if meeting.index == 0 or _has_changed(store, place):
            raise ReplacedError(f"{store} changed while it was opened. Try again.") from None
        raise NotFoundError(
            f"The hosts do not share {store}: process 0 finds a checkpoint there, and process "
            f"{meeting.index} does not. Use a shared file system or an object store."
        ) from None
    return source.with_facts(step_name=name) if name else source


def _has_changed(store: Store, place: Store) -> bool:
    """Tell whether this host shares a folder after all, in which it has missed a manifest."""
    place.refresh()
    return bool(store.list()) or becomes_visible(place, manifest.NAME)


def _newest_step(store: Store) -> tuple[RunState, Newest, NativeSource | None]:
    """Return a run's newest step that is not known to be damaged, and its source if it is ours."""
    state = RunState.of(store)
    damaged: dict[str, CorruptError] = {}
    attempts = 0
    while attempts < _ATTEMPTS:
        state = state.refresh(opens=NO_KINDS, damaged=damaged)
        newest = state.newest()
        step = newest.step
        if step is None:
            # With no step to fall back on, the damage is what the user needs to hear of.
            for passed in newest.passed:
                if passed.kind is Kind.DAMAGED and passed.error and not passed.is_lost:
                    raise passed.error
        if step is None or step.kind is not Kind.OWN:
            return state, newest, None
        try:
            source = NativeSource(step.folder)
            damage = known_damage(source, step.files)
            if damage is not None:
                raise damage
            return state, newest, source
        except CorruptError as error:
            damaged[step.name] = error
        except (FileNotFoundError, ReplacedError):
            attempts += 1  # The run's writer has moved on.
    raise ReplacedError(f"The steps of {store} went each time that one was opened. Try again.")


def _open_other(store: Store) -> Source:
    from jaxckpt.api.detection import open_by_content  # Our own format does without it.

    return open_by_content(store)


def _absent_step(store: Store) -> NotFoundError | None:
    """Return the error for a path that names a step which its run does not have."""
    if not store.can_list:
        return None
    try:
        run, name = store.split()
        meant = _MEANT_AS_STEP.fullmatch(name)
        if meant is None or store.kind() is not None:
            return None
        entries = RunState.of(run).refresh(Reach.ALL, NO_KINDS).entries()
    except (OSError, CheckpointError):
        return None
    steps = [step for step in entries if step.is_readable]
    if not steps:
        return None
    number = int(meant[1]) if meant[1] else steps[-1].number
    nearest = sorted(steps, key=lambda step: abs(step.number - number))[:10]
    names = some([step.name for step in sorted(nearest, key=lambda step: step.number)])
    rest = f", among {len(steps):,} in all" if len(steps) > len(nearest) else ""
    return NotFoundError(
        f"{printable(store)} does not exist. The run has the steps {names}{rest}. Its own folder "
        "gives the newest, and run.path(run.best) the best."
    )


def _explained(error: CheckpointError, store: Store) -> CheckpointError:
    """Return an error, or its cause if that is a clone of a Git repository without its content."""
    from jaxckpt.containers.folders import find_pointer

    if error.limit or error.arguments:  # Such an error comes from a file that could be read.
        return error
    pointer = find_pointer(store)
    if pointer is None:
        return error
    return CorruptError(
        f"{printable(store)} cannot be read: {printable(pointer)} is a Git LFS pointer, and not "
        "the file itself. Run `git lfs pull` in its repository.",
        **vars(error),
    )
