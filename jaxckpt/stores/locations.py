"""What a caller may pass as a checkpoint's place, and what is said of anything else."""

import io
import os
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores.base import Store


class HasFolder:
    """The base of `Run`. It lets `restore` and other calls that only read take a run as a path."""

    def _folder_to_read(self) -> Store:
        """Return the folder, once any save to it in the background has ended."""
        raise NotImplementedError


Readable = str | os.PathLike[str] | Store | HasFolder


def is_location(value: Any) -> bool:
    """Tell whether a value is a path or a URL."""
    return isinstance(value, str | os.PathLike | Store)


def to_read(path: Readable, name: str = "path") -> str | os.PathLike[str] | Store:
    """Return the location that a call is to read. `name` is what an error calls the argument."""
    if isinstance(path, HasFolder):
        return path._folder_to_read()
    check_location(path, name)
    return path


def check_location(value: Any, name: str = "The path") -> None:
    """Refuse an argument that is no path or URL, and say what it is instead."""
    if not is_location(value):
        raise UnsupportedError(f"{name} {_what_it_is(value)}")


def _what_it_is(value: Any) -> str:
    """Return the rest of a sentence about a value that is no location, with what to pass."""
    cls = type(value)
    cure = "Give a path or a URL, as a str or a pathlib.Path."
    if value is None:
        return f"is None. {cure}"
    if isinstance(value, HasFolder):
        return (
            "is a Run. To store one of its steps, call run.save(step, state). The folder of a step "
            "is run.path(step)."
        )
    if cls.__name__ == "CheckpointManager":
        return "is Orbax's manager. Give its folder, which is manager.directory."
    if isinstance(value, io.IOBase) or "file" in cls.__name__.lower():
        return f"is a {cls.__name__}, and file objects are not supported. {cure}"
    if isinstance(value, bytes | bytearray | memoryview):
        return (
            f"is a {cls.__name__} object. If that is the content of a checkpoint, write it to a "
            "file, and give that file's path. If it is a path, decode it with os.fsdecode."
        )
    if isinstance(value, int):
        return f"is the number {value}. {cure} The folder of a run's step is run.path({value})."
    return f"is a {cls.__name__}. {cure}"
