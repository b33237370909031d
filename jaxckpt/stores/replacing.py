"""Write under a hidden name and rename, so that a crash leaves the old content or the new."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxckpt.stores import names, system
from jaxckpt.stores.base import already_there

_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


@contextlib.contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside a target, and remove whatever is there at the end.

    Drafts that dead processes have left in the folder are removed first.
    """
    for name in os.listdir(target.parent):
        save = names.save_of(name[1:]) if name.startswith(".") else None
        if save is not None and names.has_ended(save):
            _remove(target.with_name(name))
    with names.new_save() as save:
        draft = target.with_name(f".{names.scratch_file(save, 'draft')}")
        try:
            yield draft
        except OSError as error:
            # The user knows the target, and has never heard of the draft.
            if error.errno is not None and error.filename in (None, draft, str(draft)):
                error.filename = str(target)
            raise
        finally:
            _remove(draft)


@contextlib.contextmanager
def replacing(target: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Do what `Store.replace` says, in a folder that exists."""
    with draft_of(target) as draft:
        with open(draft, "x+b") as file:
            yield file
        system.flush_file(draft)
        if overwrite:
            with contextlib.suppress(OSError):  # A private file stays private.
                shutil.copymode(target, draft)
            os.replace(draft, target)
        else:
            try:
                move_without_replacing(str(draft), str(target))
            except FileExistsError:
                raise already_there(target) from None
        system.flush_folder(str(target.parent))


def move_without_replacing(source: str, target: str) -> None:
    """Rename a file, or raise `FileExistsError`. It is atomic wherever hard links exist."""
    try:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "File exists", target) from None
            os.rename(source, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(source)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
