"""Open a checkpoint, or the newest step of a run, so that all hosts get the same one."""

import contextlib
import re
from collections.abc import Callable, Set
from typing import TypeVar

from jaxckpt.errors import (
    CheckpointError,
    CorruptError,
    NotFoundError,
    ReplacedError,
    UnsupportedError,
    warn,
)
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.reader import NativeSource
from jaxckpt.formats.native.visibility import becomes_visible
from jaxckpt.hosts.meeting import Meeting
from jaxckpt.operations import background
from jaxckpt.runfolder import damage_marks, passed_over
from jaxckpt.runfolder.state import NO_KINDS, Newest, Reach, RunState
from jaxckpt.runfolder.steps import Kind
from jaxckpt.sources.base import Source
from jaxckpt.sources.read_once import AllStartAgainError, agree
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.text import printable, some

T = TypeVar("T")

_ATTEMPTS = 100
_MEANT_AS_STEP = re.compile(r"(?:.*\D)?(\d{1,19})|latest|last|newest|best")


def reading(path: Location, use: Callable[[Source], T], meeting: Meeting | None = None) -> T:
    """Open a checkpoint and use it, starting again if a save replaces it meanwhile.

    In a meeting, process 0 chooses the step of a run, and all end up with the same checkpoint.
    """
    store = open_store(path)
    meeting = meeting or Meeting("read", collective=False)
    background.wait_for(store.location)
    store.pin(meeting.on_first)
    for _ in range(_ATTEMPTS):
        identity = None
        try:
            with _open(store, meeting) as source:
                result, identity = use(source), source.identity
        except AllStartAgainError:
            continue
        except ReplacedError:
            pass
        except NotFoundError as error:
            raise _absent_step(store) or error from error.__cause__
        except (CorruptError, UnsupportedError) as error:
            raise _explained(error, store) from error.__cause__
        if agree(meeting, identity, None, lambda _: True):
            return result
    raise ReplacedError(
        f"{store} changed or was replaced each time that it was read, or differs between the "
        "hosts. Save each step to a folder of its own, as jaxckpt.Run does."
    )


def open_source(path: Location) -> Source:
    """Open a checkpoint of any format, or the newest step of a run."""
    store = open_store(path)
    background.wait_for(store.location)
    return _open(store, Meeting("read", collective=False))


def run_state(store: Store, reach: Reach, opens: Set[Kind] = NO_KINDS) -> RunState | None:
    """Read a folder that may be a run, once the saves to it have ended. Others give None."""
    background.wait_for(store.location)
    try:
        state = RunState.of(store).refresh(reach, opens)
    except NotADirectoryError:
        return None
    return None if manifest.NAME in state.names else state


def _open(store: Store, meeting: Meeting) -> Source:
    found: list[Source] = []
    without_steps: list[RunState] = []

    def locate() -> tuple[str, bool, list[str]]:
        with contextlib.suppress(FileNotFoundError):
            found.append(NativeSource(store))
            return "", True, []
        try:
            state, newest, source = _newest_step(store)
        except NotADirectoryError:
            return "", False, []
        if newest.step is None:
            without_steps.append(state)
            return "", False, []
        if source is not None:
            found.append(source)
        warnings = passed_over.warnings_for(state, newest, "this is")
        return newest.step.name, source is not None, warnings

    name, is_own, messages = meeting.on_first(locate)
    warn(*messages)
    place = store.child(name) if name else store
    try:
        source = found[0] if found else NativeSource(place) if is_own else _open_other(place)
    except FileNotFoundError as error:
        if without_steps and isinstance(error, NotFoundError):
            raise passed_over.why_no_checkpoint(without_steps[0]) or error from None
        if not is_own:
            raise
        if meeting.index == 0 or _has_changed(store, place, meeting):
            raise ReplacedError(f"{store} changed while it was opened. Try again.") from None
        raise NotFoundError(
            f"The hosts do not share {store}: process 0 finds a checkpoint there, and process "
            f"{meeting.index} does not. Use a shared file system or an object store."
        ) from None
    source.step_name = name
    return source


def _has_changed(store: Store, place: Store, meeting: Meeting) -> bool:
    """Tell whether this host shares a folder after all, in which it has missed a manifest."""
    place.refresh()
    return bool(store.list()) or becomes_visible(place, manifest.NAME, meeting)


def _newest_step(store: Store) -> tuple[RunState, Newest, NativeSource | None]:
    """Return a run's newest step that is not known to be damaged, and its source if it is ours."""
    state, damaged = RunState.of(store), dict[str, CorruptError]()
    attempts = 0
    while attempts < _ATTEMPTS:
        state = state.refresh(opens=NO_KINDS, damaged=damaged)
        newest = state.newest()
        step = newest.step
        if step is None:
            for passed in newest.passed:
                if passed.kind is Kind.DAMAGED and passed.error and not passed.is_lost:
                    raise passed.error
        if step is None or step.kind is not Kind.OWN:
            return state, newest, None
        try:
            source = NativeSource(step.folder)
            if (damage := damage_marks.known_damage(source, step.files)) is not None:
                raise damage
            return state, newest, source
        except CorruptError as error:
            damaged[step.name] = error
        except (FileNotFoundError, ReplacedError):
            attempts += 1  # The run's writer has moved on.
    raise ReplacedError(f"The steps of {store} went each time that one was opened. Try again.")


def _open_other(store: Store) -> Source:
    from jaxckpt.operations.detecting import open_by_content  # Our own format does without it.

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
    from jaxckpt.formats.shared.folders import find_pointer

    if error.limit or error.arguments or (pointer := find_pointer(store)) is None:
        return error
    return CorruptError(
        f"{printable(store)} cannot be read: {printable(pointer)} is a Git LFS pointer, and not "
        "the file itself. Run `git lfs pull` in its repository.",
        **vars(error),
    )
