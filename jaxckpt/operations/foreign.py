"""The formats that are not ours: which one a path holds, and which module writes each."""

from pathlib import Path

from jaxckpt.errors import UnsupportedError
from jaxckpt.formats.source import Source
from jaxckpt.tree.progress import Advance


def open_foreign(path: Path) -> Source | None:
    """Open an existing local file or folder by its content. None if no format here claims it."""
    return None


def export(
    source: Source, path: Path, format: str, *, overwrite: bool, collective: bool, advance: Advance
) -> None:
    """Write a source, which may be the user's live state, in another format."""
    raise UnsupportedError(format)
