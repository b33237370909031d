"""Settle a run's `keep_best` and `metadata` between what it is given and what it has stored."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt.errors import CorruptError, warn
from jaxckpt.formats.orbax import records
from jaxckpt.run.retention import best_steps
from jaxckpt.runfolder import settings as run_settings
from jaxckpt.runfolder.journal import Journal
from jaxckpt.runfolder.settings import Best, RunSettings
from jaxckpt.runfolder.steps import Step
from jaxckpt.stores import Store
from jaxckpt.text import printable, some
from jaxckpt.tree.configs import differing_keys
from jaxckpt.tree.paths import label


def stored(journal: Journal) -> RunSettings:
    """Return what a run has stored. Damaged settings count as none, with a warning."""
    if (found := run_settings.read(journal)) is None:
        warn(f"{_damaged(journal)} Give them to the Run again.")
    return found or RunSettings()


def metadata_of(run: Store, settings: RunSettings) -> Any:
    """Return a run's stored config, else that of an Orbax manager before it, else an empty dict."""
    try:
        return records.managers_metadata(run) if settings.metadata is None else settings.metadata
    except CorruptError as error:
        warn(f"The run has lost the metadata of Orbax's manager. {error}")
        return {}


def _damaged(journal: Journal) -> str:
    file = printable(journal.folder.child(run_settings.NAME))
    return f"{file} is damaged, so the run has lost its keep_best and its metadata."


def settle(
    journal: Journal,
    old: RunSettings | None,
    best: Best | None,
    metadata: Any,
    find_earlier: Callable[[], Mapping[int, Step]],
) -> tuple[RunSettings | None, list[str]]:
    """Store the arguments that differ from the `old` settings.

    Args:
        find_earlier: Gives the steps that were there before this save, with their reports.

    Returns:
        The settings that now hold, or None if those are lost. And what to warn of.
    """
    if old is None:
        return _replace_damaged(journal, best, metadata, find_earlier())
    pinned, warnings = dict(old.pinned), []
    if best is not None and old.best not in (None, best):
        assert old.best is not None
        earlier = find_earlier()
        kept = sorted(best_steps({n: step.metrics for n, step in earlier.items()}, old.best))
        pinned |= {number: earlier[number].first_save for number in kept}
        stays = f" It was keeping step {some(kept)}, which stays until run.delete." * bool(kept)
        warnings.append(f"keep_best={tuple(best)} replaces the stored {tuple(old.best)}.{stays}")
    changed = [] if metadata is None else differing_keys(old.metadata, metadata)
    if changed and old.metadata is not None:
        keys = some(list(map(label, changed)), 20)
        warnings.append(f"The run's metadata replaces the stored one, which differs at {keys}.")
    new = RunSettings(best or old.best, metadata if changed else old.metadata, pinned)
    if changed or new.best != old.best:
        run_settings.write(journal, new)
    return new, warnings


def _replace_damaged(
    journal: Journal, best: Best | None, metadata: Any, earlier: Mapping[int, Step]
) -> tuple[RunSettings | None, list[str]]:
    """Any step may have been the best, and without a rule any new one may be."""
    if best is None:
        cure = "No step is deleted until you pass keep_best again, or remove that file."
        return None, [f"{_damaged(journal)} {cure}"]
    new = RunSettings(best, metadata, {number: step.first_save for number, step in earlier.items()})
    run_settings.write(journal, new)
    stay = "The steps that are there now stay until run.delete."
    return new, [f"{_damaged(journal)} It has stored those that it was given. {stay}"]
