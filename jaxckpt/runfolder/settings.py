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

SETTINGS_FILE = ".settings"


class Best(NamedTuple):
    """A `keep_best`: the metric that ranks the steps, its direction, and how many steps stay."""

    metric: str
    mode: str
    places: int = 1


class StoredRules(NamedTuple):
    """The rules that outlast the job that was given them. Each step's manifest carries a copy.

    Attributes:
        best: The run's `keep_best`, or None until one has been given.
        every: Its `keep_every`, likewise.
        prefix: If the run has taken over another library's steps with unusual names, such as
            `model_7`, the word in front of their numbers.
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
        best = fields["keep_best"]
        if best is not None:
            best = Best(*best)
            require(type(best.metric) is str and best.mode in ("min", "max"), "keep_best")
            require(type(best.places) is int and best.places > 0, "keep_best")
        every = fields.get("keep_every")
        require(every is None or (type(every) in (int, float) and every >= 1e-6), "keep_every")
        prefix = fields.get("prefix")
        require(prefix is None or type(prefix) is str, "a prefix")
        if type(every) is float:
            every = timedelta(seconds=every)
        return cls(best, every, prefix)


@dataclass(frozen=True)
class RunSettings:
    """All that a run has stored.

    Attributes:
        metadata: Its config, or None until one has been given.
        pinned: The steps that stay until the user deletes them, because a rule that has since been
            replaced was keeping them. Each has its first save, so that the pin does not pass to
            other weights under the same number.
    """

    rules: StoredRules = field(default_factory=StoredRules)
    metadata: Any = None
    pinned: Mapping[int, str] = field(default_factory=dict)


def read_settings(journal: Journal) -> RunSettings | None:
    """Return the settings that are listed beside a journal, or None if they are damaged."""
    try:
        return manifest.decode_sealed(
            journal.folder.get(SETTINGS_FILE), SETTINGS_FILE, _decode_settings
        )
    except (FileNotFoundError, PermissionError, CheckpointError):
        return None


def write_settings(journal: Journal, settings: RunSettings) -> None:
    """Replace the settings in one step."""
    fields = {
        **settings.rules.as_fields(),
        "metadata": encode_value(settings.metadata),
        "pinned": sorted(settings.pinned.items()),
    }
    journal.publish(SETTINGS_FILE, manifest.seal(pack(fields)))


def _decode_settings(fields: dict[str, Any]) -> RunSettings:
    pinned = dict(fields["pinned"])
    for number, first_save in pinned.items():
        require(type(number) is int and type(first_save) is str, "a step")
    return RunSettings(StoredRules.from_fields(fields), decode_value(fields["metadata"]), pinned)
