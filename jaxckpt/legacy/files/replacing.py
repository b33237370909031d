"""Replacing one local file, so that a crash leaves the old one or the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxckpt.stores import system


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a draft, which takes the file's place if the block succeeds."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.with_name(f".jaxckpt-{uuid.uuid4().hex}")
    try:
        yield draft
        with open(draft, "rb+") as file:
            system.flush(file.fileno())
        os.replace(draft, target)
        system.flush_folder(str(target.parent))
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        if os.path.lexists(draft):
            draft.unlink()
