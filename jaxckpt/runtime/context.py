"""The context of one call: its meeting, its progress, its signs of life and its warnings.

A public function opens a `Call`. All the code below it then finds these four things here, so no
function has to pass them along. `threads.run_all` and the queue of background saves carry the
context over to their threads. Outside any call, the process is alone and nobody counts progress.

The logger `jaxckpt` is here too. It has no handler of ours, so it is quiet until a program adds
one.
"""

import contextlib
import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, Protocol, Self, TypeVar

from jaxckpt.errors import UsersLine, warn
from jaxckpt.text import printable, scrubbed, size, without_secrets

Advance = Callable[[int], None]
"""Moves a progress bar on by an amount."""


# --- What a context holds ---


class Meeting:
    """The processes that take part in one call. This class is the meeting of a single process.

    `hosts.meeting.meet` gives the subclass for a job of several. They agree in rounds: each sends a
    message to process 0 with `gather`, and gets that one's verdict from `broadcast`. Messages and
    verdicts are plain data.
    """

    index = 0
    count = 1

    def gather(self, message: Any) -> list[Any] | None:
        """Begin a round. Process 0 gets everyone's message, and the others get None."""
        return [message]

    def broadcast(self, verdict: Any) -> Any:
        """End a round. Everyone gets the verdict that process 0 has passed in."""
        return verdict

    def decide(self, message: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Hold a whole round, whose verdict is what `decide` makes of the messages."""
        messages = self.gather(message)
        return self.broadcast(None if messages is None else decide(messages))

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Wait for all, run a function on process 0 alone, and return its result to all."""
        is_first = self.gather(None) is not None
        return self.broadcast(function() if is_first else None)

    def barrier(self) -> None:
        """Wait until every process has come this far without an error."""
        self.gather(None)
        self.broadcast(None)

    def post(self, topic: str, message: Any) -> None:
        """Leave a message for any other process that wants it. This waits for nobody."""

    def read_post(self, topic: str, sender: int) -> Any:
        """Wait for what another process has left with `post`."""
        raise LookupError("A process that is alone gets no post.")

    def pulse(self) -> None:
        """Tell the others that this process is at work, and raise if one of them has failed."""

    def keeping_alive(self, *, for_ever: bool = False) -> contextlib.AbstractContextManager[None]:
        """Keep the others waiting through a block that cannot call `pulse` often enough.

        A block that hangs is given up after a long while, unless it may last `for_ever`.
        """
        return contextlib.nullcontext()

    def sequel(self, verb: str) -> "Meeting":
        """Return the meeting for a call that follows from this one, even once this has been left.

        It pairs up across processes by this meeting and `verb`, and takes no turn of its own. So
        later meetings still pair up if only some of the processes get as far as to make it.
        """
        return self

    def leave(self, error: BaseException | None) -> None:
        """End this process's part. An error is raised on the others when they next wait."""


ALONE = Meeting()


class StalledError(TimeoutError):
    """Work has shown no sign of life for longer than `limiting_stalls` allows."""


class Tally(Protocol):
    """Counts something over a whole call, such as the values that a cast has lost."""

    def warnings(self) -> list[str]:
        """Return what the counts give reason to warn of."""


SomeTally = TypeVar("SomeTally", bound=Tally)


@dataclasses.dataclass
class _StallLimit:
    seconds: float
    last_pulse: float


@dataclasses.dataclass(frozen=True)
class Context:
    """What the code inside one call shares.

    Attributes:
        meeting: The processes that do this work together.
        waiting: The processes that wait for it, and so need its signs of life.
        read_bar: The bar that counts the bytes which are read from files, if there is one.
        write_bar: The same for the bytes that are written.
        warnings: The messages that are issued when the call ends.
        tallies: The call's one tally of each class.
        line: What the warnings point to, once the call has left the user's thread.
    """

    meeting: Meeting = ALONE
    waiting: Meeting = ALONE
    read_bar: Advance | None = None
    write_bar: Advance | None = None
    stall_limit: _StallLimit | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    tallies: dict[type, Any] = dataclasses.field(default_factory=dict)
    line: UsersLine | None = None


# --- Entering a context ---


_CURRENT: ContextVar[Context | None] = ContextVar("jaxckpt", default=None)


def current() -> Context:
    """Return the context of the call that this thread works for."""
    return _CURRENT.get() or Context()


@contextlib.contextmanager
def using(context: Context) -> Iterator[None]:
    """Let this thread work in a context until the block ends."""
    token = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(token)


class Call(contextlib.AbstractContextManager["Call"]):
    """A block with a new context. At its end, the meeting is left and the warnings are issued.

    It inherits nothing from a call around it, since a signal handler or a user's callback may call
    jaxckpt in the middle of another call.
    """

    def __init__(self, meeting: Meeting = ALONE) -> None:
        self._context = Context(meeting, waiting=meeting)
        self._is_handed_over = False

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self._context)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        messages = [] if self._is_handed_over else take_warnings()
        _CURRENT.reset(self._token)
        if self._is_handed_over:
            return
        self._context.meeting.leave(error)
        if error is None and messages:
            warn(*messages, line=self._context.line)

    def hand_over(self, line: UsersLine | None = None) -> "Call":
        """Return the rest of this call, for another thread to enter. This block ends nothing.

        Its warnings will point to `line`.
        """
        rest = Call()
        rest._context = dataclasses.replace(self._context, line=line)
        self._is_handed_over = True
        return rest


def meeting() -> Meeting:
    """Return the processes that do the present work together."""
    return current().meeting


def alone() -> contextlib.AbstractContextManager[None]:
    """Do a block's work on this process alone, while the others of the meeting wait for it."""
    return using(dataclasses.replace(current(), meeting=ALONE))


# --- Signs of life ---


def pulse() -> None:
    """Give a sign of life during long work. It raises if another process has failed."""
    context = current()
    limit = context.stall_limit
    if limit is not None:
        now = time.time()  # The monotonic clock stands still while a machine is suspended.
        if now - limit.last_pulse > limit.seconds:
            raise StalledError
        limit.last_pulse = now
    context.waiting.pulse()


def limiting_stalls(seconds: float) -> contextlib.AbstractContextManager[None]:
    """Make `pulse` raise `StalledError` in a block, if so long has passed since the last one."""
    limit = _StallLimit(seconds, last_pulse=time.time())
    return using(dataclasses.replace(current(), stall_limit=limit))


def count_read(nbytes: int) -> None:
    """Report bytes that have been read from a file. That is a sign of life too."""
    pulse()
    bar = current().read_bar
    if bar is not None:
        bar(nbytes)


def count_written(nbytes: int) -> None:
    """Report bytes that have been written. That is a sign of life too."""
    pulse()
    bar = current().write_bar
    if bar is not None:
        bar(nbytes)


# --- Warnings ---


def warn_at_end(message: str) -> None:
    """Warn once the call has succeeded. On a worker thread, a warning would name no user's line."""
    current().warnings.append(message)


def tally(kind: type[SomeTally]) -> SomeTally:
    """Return the call's one tally of a class. Its warnings are issued when the call ends."""
    tallies = current().tallies
    if kind not in tallies:
        tallies.setdefault(kind, kind())  # Another thread may have been first.
    return tallies[kind]


def warn_of_tallies() -> None:
    """Issue the tallies' warnings now. A save does so before it commits.

    Where warnings are errors, a cast that has lost values then leaves the old checkpoint in place.
    """
    context = current()
    messages = _take_tallies(context)
    if messages:
        warn(*messages, line=context.line)


def take_warnings() -> list[str]:
    """Return the warnings that the call has earned so far. It no longer issues them itself."""
    context = current()
    messages = [*context.warnings, *_take_tallies(context)]
    context.warnings.clear()
    return messages


def _take_tallies(context: Context) -> list[str]:
    """Return the warnings of a context's tallies, which then start from nothing."""
    messages = [message for counts in context.tallies.values() for message in counts.warnings()]
    context.tallies.clear()
    return messages


# --- Progress ---


@contextlib.contextmanager
def showing_reads(description: str, total: int) -> Iterator[None]:
    """Show a bar for the bytes that `count_read` is told of in a block."""
    with progress(description, total) as bar, using(dataclasses.replace(current(), read_bar=bar)):
        yield


@contextlib.contextmanager
def showing_writes(description: str, total: int) -> Iterator[None]:
    """Show a bar for the bytes that `count_written` is told of in a block."""
    with progress(description, total) as bar, using(dataclasses.replace(current(), write_bar=bar)):
        yield


@contextlib.contextmanager
def progress(
    description: str, total: int | None, unit: Literal["bytes", "items"] = "bytes"
) -> Iterator[Advance]:
    """Show a bar on stderr, if that is a terminal, and yield the function that moves it on."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if unit == "bytes" else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        counted = 0
        lock = threading.Lock()

        def advance(done: int) -> None:
            nonlocal counted
            with lock:
                counted += done
                # A read also counts the padding and the whole blocks around the bytes it wants.
                bar.update(task, completed=counted if total is None else min(counted, total))

        yield advance


# --- The log ---


LOGGER = logging.getLogger("jaxckpt")


def _hide_secrets(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    shown = scrubbed(message)
    if shown != message:
        record.msg = shown
        record.args = ()
    return True


LOGGER.addFilter(_hide_secrets)


def log_done(verb: str, location: object, nbytes: int, started: float) -> None:
    """Log a save, a restore or a deletion that began at a time of `time.monotonic`."""
    if not LOGGER.isEnabledFor(logging.INFO):
        return
    where = printable(without_secrets(location))
    seconds = time.monotonic() - started
    LOGGER.info("%s %s: %s (%d bytes) in %.3f s", verb, where, size(nbytes), nbytes, seconds)
