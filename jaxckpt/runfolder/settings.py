"""What a run remembers of its arguments. It is one file, beside those of the journal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.native import manifest
from jaxckpt.runfolder.journal import Journal
from jaxckpt.tree.encoding import require
from jaxckpt.tree.values import decode_value, encode_value, pack

NAME = ".settings"


class Best(NamedTuple):
    """Which metric ranks the steps, in which direction, and how many of them stay."""

    metric: str
    mode: str
    places: int = 1


class StoredRules(NamedTuple):
    """What decides which steps count and stay. Each step carries a copy.

    Attributes:
        best: The run's `keep_best`, or None until one has been given.
        every: Its `keep_every`, likewise.
        prefix: That of another library's steps which the run has taken over, such as `model`.
    """

    best: Best | None = None
    every: int | timedelta | None = None
    prefix: str | None = None

    def as_fields(self) -> dict[str, Any]:
        """Return them as plain data. A time is its seconds, as a float."""
        every = self.every.total_seconds() if isinstance(self.every, timedelta) else self.every
        return {"keep_best": self.best, "keep_every": every, "prefix": self.prefix}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "StoredRules":
        """Return the rules of `as_fields`. Malformed data raises a builtin error."""
        best, every, prefix = fields["keep_best"], fields.get("keep_every"), fields.get("prefix")
        if best is not None:
            best = Best(*best)
            require(type(best.metric) is str and best.mode in ("min", "max"), "keep_best")
            require(type(best.places) is int and best.places > 0, "keep_best")
        require(every is None or (type(every) in (int, float) and every >= 1e-6), "keep_every")
        require(prefix is None or type(prefix) is str, "a prefix")
        return cls(best, timedelta(seconds=every) if type(every) is float else every, prefix)


@dataclass(frozen=True)
class RunSettings:
    """All that a run has stored.

    Attributes:
        metadata: Its config, or None until one has been given.
        pinned: The steps that an earlier rule was keeping, each with its first save.
    """

    rules: StoredRules = field(default_factory=StoredRules)
    metadata: Any = None
    pinned: Mapping[int, str] = field(default_factory=dict)


def read(journal: Journal) -> RunSettings | None:
    """Return the settings that are listed beside a journal, or None if they are damaged."""
    try:
        return manifest.decode_sealed(journal.folder.get(NAME), NAME, _checked)
    except (FileNotFoundError, PermissionError, CheckpointError):
        return None


def write(journal: Journal, settings: RunSettings) -> None:
    """Replace the settings in one step."""
    fields = {
        **settings.rules.as_fields(),
        "metadata": encode_value(settings.metadata),
        "pinned": sorted(settings.pinned.items()),
    }
    journal.publish(NAME, manifest.seal(pack(fields)))


def _checked(fields: dict[str, Any]) -> RunSettings:
    pinned = dict(fields["pinned"])
    require(all(type(k) is int and type(v) is str for k, v in pinned.items()), "a step")
    return RunSettings(StoredRules.from_fields(fields), decode_value(fields["metadata"]), pinned)
