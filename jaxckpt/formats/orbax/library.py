"""Orbax itself, without its effect on the user's logging, and with the disk's own errors."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def orbax() -> Iterator[Any]:
    """Yield `orbax.checkpoint`.

    It logs through absl, which calls `logging.basicConfig` whenever the root logger has no handler,
    and the user's own call would then do nothing. So the root has one for the length of the block.
    """
    stand_in = logging.NullHandler()
    if not any(type(handler) is not logging.NullHandler for handler in logging.root.handlers):
        logging.root.addHandler(stand_in)
    try:
        import orbax.checkpoint

        yield orbax.checkpoint
    finally:
        logging.root.removeHandler(stand_in)


@contextlib.contextmanager
def disk_failures(path: Path) -> Iterator[None]:
    """Raise a failure of the disk as an `OSError`. TensorStore makes a `ValueError` of it."""
    try:
        yield
    except ValueError as error:
        code = re.search(r"\[os_error_code='(\d+)'\]", str(error))
        if code is None or str(error).startswith("NOT_FOUND"):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
