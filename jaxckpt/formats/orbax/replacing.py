"""Give a finished Orbax folder its name on a local disk, in place of another if that is asked."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxckpt.errors import CheckpointError, ExistsError
from jaxckpt.formats.orbax import folders, reader
from jaxckpt.stores import local, open_store
from jaxckpt.stores.listing import Folder

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_CANNOT_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def check_path(path: Path, overwrite: bool | None, sources: Sequence[str]) -> bool:
    """Refuse a path that holds what must be kept. Tell whether a checkpoint is to be replaced."""
    if not os.path.lexists(path) or (path.is_dir() and not os.listdir(path)):
        return False
    if any(Path(os.path.realpath(source)).is_relative_to(path) for source in sources):
        raise ExistsError(f"{path} holds the source itself. Convert to another path.")
    if not _is_only_a_checkpoint(Folder(open_store(path))):
        raise ExistsError(
            f"{path} already exists, and holds something other than one sound Orbax checkpoint. "
            "Choose another path, or remove it and lose what it holds."
        )
    if not overwrite:
        raise ExistsError(
            f"{path} already exists, and an Orbax folder cannot be replaced safely while another "
            "program reads it. Choose another path. Or, to replace it and lose what it holds, pass "
            "overwrite=True.",
            arguments={"overwrite": True},
        )
    return True


def _is_only_a_checkpoint(folder: Folder) -> bool:
    if not (folders.is_tree(folder) or folders.STEP in folder.entries):
        return False
    if any(name.startswith(".") for name in folder.entries):
        return False
    with contextlib.suppress(CheckpointError):
        source = reader.open_folder(folder)
        if source is not None:
            with source:
                return not source.facts.left_out
    return False


def check_can_exchange(draft: Path, path: Path) -> None:
    """Try the exchange inside an empty draft, so that a refusal comes before the writing."""
    first = draft / "first"
    second = draft / "second"
    first.mkdir()
    second.mkdir()
    _exchange(first, second, path)
    first.rmdir()
    second.rmdir()


def publish(draft: Path, path: Path, overwrite: bool | None) -> None:
    """Give a draft its name, durably and in one step. What it replaces gets the draft's name."""
    for folder, _, names in os.walk(draft):
        for name in names:
            local.flush_file(os.path.join(folder, name))
        local.flush_folder(folder)
    if check_path(path, overwrite, ()):
        draft.chmod(path.stat().st_mode)  # A private folder stays private.
        _exchange(draft, path, path)
    else:
        try:
            with contextlib.suppress(FileNotFoundError):
                path.rmdir()
            draft.rename(path)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            raise ExistsError(f"Another writer has taken {path}. Choose another path.") from None
    local.flush_folder(str(path.parent))


def _exchange(first: Path, second: Path, target: Path) -> None:
    """Swap the names of two folders in one step. Only Linux can, on most local file systems."""
    code = errno.ENOSYS
    if sys.platform == "linux":
        rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
        if rename is not None:
            if rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
                return
            code = ctypes.get_errno()
    if code in _CANNOT_EXCHANGE:
        raise cannot_replace(target)
    raise OSError(code, os.strerror(code), str(target))


def cannot_replace(location: object) -> ExistsError:
    """Return the error for a place where a failure would leave neither checkpoint whole."""
    return ExistsError(
        f"{location} already exists, and an Orbax folder cannot be replaced safely there. Choose "
        "another path, or remove it and lose what it holds."
    )
