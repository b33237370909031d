"""Each failure as a short message and an exit status."""

import contextlib
import functools
import importlib
import io
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import IO, ParamSpec, Protocol, runtime_checkable

from jaxckpt.errors import CheckpointError, CorruptError
from jaxckpt.text import argument, printable, scrubbed, without_secrets

P = ParamSpec("P")

DIFFERENT = 1
FAILED = 2
DAMAGED = 3
INTERRUPTED = 130
BROKEN_PIPE = 141


class FailedError(Exception):
    """Carries an error past Typer, which has exit statuses of its own for several kinds."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@runtime_checkable
class _UsageError(Protocol):
    """Typer's complaint about the arguments. It does not export the class."""

    exit_code: int

    def show(self, file: IO[str]) -> None: ...


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    """Return a command whose failures all reach `report`."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            _import_jax()
            command(*args, **kwargs)
        except (OSError, EOFError, KeyboardInterrupt) as error:
            raise FailedError(error) from None

    return run


def _import_jax() -> None:
    """Let Ctrl-C end the process meanwhile: an extension module would turn it into a traceback."""
    if "jax" in sys.modules or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        importlib.import_module("jax")
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def report(error: BaseException, typed: Sequence[str] = ()) -> int:
    """Print what went wrong with the arguments that were `typed`, and return the exit status."""
    if isinstance(error, _UsageError):
        usage = io.StringIO()
        error.show(usage)
        _complain(usage.getvalue().rstrip("\n"), typed, prefix="")
        return error.exit_code
    if sys.flags.dev_mode:
        _complain("".join(traceback.format_exception(error)), typed)
    status, message = _explain(error)
    _settle_output()
    if message:
        _complain(message, typed)
    return status


def show_warning(message: Warning | str, *_where: object, **_more: object) -> None:
    """Print a warning without the line of our code that raised it."""
    _complain(f"warning: {message}")


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "interrupted."
    if isinstance(error, CheckpointError):
        message = str(error)
        for name, value in error.arguments.items():
            message = message.replace(argument(name, value), _as_flags(name, value))
        return DAMAGED if isinstance(error, CorruptError) else FAILED, message
    if isinstance(error, BrokenPipeError):
        return BROKEN_PIPE, ""  # A reader such as `head` has seen enough.
    if isinstance(error, OSError):
        where = "" if error.filename is None else f"{printable(error.filename)}: "
        return FAILED, f"{where}{error.strerror or error}"
    if isinstance(error, MemoryError):
        return FAILED, "out of memory."
    return FAILED, (
        f"unexpected {type(error).__name__}: {printable(scrubbed(error))[:500]}\n"
        "For a traceback, run the same command as python -X dev -m jaxckpt."
    )


def _as_flags(name: str, value: str | list[str] | bool) -> str:
    """Return a keyword argument as it is typed here. People paste advice into a shell."""
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return flag
    values = [value] if isinstance(value, str) else value
    return " ".join(f"{flag} {shlex.quote(printable(value))}" for value in values)


def _settle_output() -> None:
    """Drop output that cannot be written, or Python would try again at exit, with a traceback."""
    try:
        print(end="", flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _complain(message: str, typed: Sequence[str] = (), prefix: str = "jaxckpt: ") -> None:
    # A URL may hold a space, so only the arguments as typed tell where one ends in the message.
    for word in typed:
        message = message.replace(word, without_secrets(word))
    text = "\n".join(map(printable, scrubbed(message).split("\n")))
    with contextlib.suppress(OSError):
        print(prefix + text, file=sys.stderr, flush=True)
