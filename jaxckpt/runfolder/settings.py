"""What a run remembers of its arguments. It is one file, beside those of the journal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native import manifest
from jaxckpt.runfolder import journal as journals
from jaxckpt.runfolder.journal import Journal
from jaxckpt.tree.encoding import require
from jaxckpt.tree.values import decode_value, encode_value, pack

NAME = ".settings"


class Best(NamedTuple):
    """Which metric ranks the steps, in which direction, and how many of them stay."""

    metric: str
    mode: str
    places: int = 1


@dataclass(frozen=True)
class RunSettings:
    """A run's `keep_best` and `metadata`, each None until one has been given.

    Attributes:
        pinned: The steps that an earlier `keep_best` was keeping, each with its first save.
    """

    best: Best | None = None
    metadata: Any = None
    pinned: Mapping[int, str] = field(default_factory=dict)


def read(journal: Journal) -> RunSettings | None:
    """Return the settings that lie beside a journal, or None if they are damaged."""
    if NAME not in journal.others:
        return RunSettings()
    try:
        data = journal.folder.get(NAME)
    except FileNotFoundError:  # It is listed, so it is a folder, or a link that leads nowhere.
        return None
    try:
        return manifest.decode_sealed(data, NAME, _checked)
    except CheckpointError:
        return None


def write(journal: Journal, settings: RunSettings) -> None:
    """Replace the settings in one step."""
    fields = {
        "keep_best": settings.best,
        "metadata": encode_value(settings.metadata),
        "pinned": sorted(settings.pinned.items()),
    }
    journals.publish(journal, NAME, manifest.seal(pack(fields)))


def _checked(fields: dict[str, Any]) -> RunSettings:
    best, pinned = fields["keep_best"], dict(fields["pinned"])
    if best is not None:
        best = Best(*best)
        require(type(best.metric) is str and best.mode in ("min", "max"), "keep_best")
        require(type(best.places) is int and best.places > 0, "keep_best")
    require(all(type(k) is int and type(v) is str for k, v in pinned.items()), "a step")
    return RunSettings(best, decode_value(fields["metadata"]), pinned)
