"""What jaxckpt raises and warns of. Each class also inherits the builtin that fits it."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.text import scrubbed


class CheckpointError(Exception):
    """The base of every jaxckpt error. A failure of the disk or network stays an `OSError`.

    The attributes are the same on every host that raises the error.

    Attributes:
        leaves: The paths of the leaves that do not fit, are damaged, or cannot be read or stored.
        limit: The environment variable whose bound a file has passed, or None.
        arguments: The keyword arguments that the message spells out, such as the `select` that
            leaves those leaves out.
    """

    leaves: tuple[str, ...] = ()
    limit: str | None = None
    arguments: Mapping[str, Any] = {}
    _piece: tuple[str, int] | None = None
    """The save and the number of a piece in our own format that cannot be read back."""
    _local_pieces: Sequence[int] | None = None
    """The pieces of a local step that cannot be read back, if it is such a step that has failed."""
    _is_rival = False
    """Whether another job has saved to the run, so that this one must resume before it saves."""
    _tells_of_donation = False
    """Whether the message already says that `donate` has deleted the template's arrays."""
    _is_final = False
    """Whether a lazy array's checkpoint has been replaced, so that no further attempt can help."""
    _lacks_file_name = False
    """Whether the message is about an array of a pickle, which does not know its file."""

    def __init__(self, *args: object, **fields: Any) -> None:
        # A message may quote an argument that was a URL. Advice must spell a leaf as it is named.
        if ":/" not in str(fields.get("leaves", "")):
            args = tuple(scrubbed(one) if isinstance(one, str) else one for one in args)
        super().__init__(*args)
        vars(self).update(fields)


class NotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint, side file or device where one was asked for."""


class CorruptError(CheckpointError, ValueError):
    """A file is damaged or cut short."""


class MismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the template, pattern or placement that was given."""


class UnsupportedError(CheckpointError, TypeError, ValueError):
    """A value cannot be stored, or a file is of a kind or version that cannot be read."""


class ExistsError(CheckpointError, FileExistsError):
    """Writing would replace something that must be kept."""


class ReplacedError(CheckpointError):
    """Other saves have replaced a checkpoint each time that it was read, or under a lazy tree."""


class CheckpointWarning(UserWarning):
    """The class of every jaxckpt warning."""


class UsersLine(NamedTuple):
    """The line of a user's program from which jaxckpt was called."""

    file: str
    number: int
    module_globals: dict[str, Any]


def users_line() -> UsersLine:
    """Return the innermost line on this thread's stack that is not our own."""
    frame = inspect.currentframe()
    assert frame is not None
    # Our own context managers are entered and left through frames of `contextlib`.
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("jaxckpt.", "contextlib")
    ):
        frame = frame.f_back
    return UsersLine(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def warn(*messages: str, line: UsersLine | None = None) -> None:
    """Issue warnings that point to the user's own line. Another thread must be given that."""
    file, number, module_globals = line or users_line()
    for message in messages:
        warnings.warn_explicit(
            scrubbed(message),
            CheckpointWarning,
            file,
            number,
            module=module_globals.get("__name__", "<string>"),
            registry=module_globals.setdefault("__warningregistry__", {}),
        )
