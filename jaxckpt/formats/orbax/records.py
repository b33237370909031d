"""What Orbax notes beside the arrays: metadata, metrics and the time of a save."""

import contextlib
from typing import Any

from jaxckpt.containers.json_files import read_json
from jaxckpt.errors import CheckpointError
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.orbax import folders
from jaxckpt.formats.orbax.folders import METRICS
from jaxckpt.stores import Store
from jaxckpt.stores.listing import Folder

JSON_FILES = "metadata", METRICS


def metadata_of(folder: Folder, trees: list[Folder], others: list[Folder]) -> Any:
    """Return the metadata of a manager and of its step, with the step's JSON items by name."""
    custom = folders.own_json(folder, folders.STEP).get("custom_metadata")
    if not custom and len(trees) == 1:
        custom = folders.own_json(trees[0], folders.TREE).get("custom_metadata")
    json_items = _json_items(folder, others)
    if custom is not None and not isinstance(custom, dict):
        return {"custom_metadata": custom, **json_items} if json_items else custom
    of_manager = {}
    if step_names.parse(folder.name) is not None:
        # The manager's metadata is no part of the step, so a fault in it must not stop a restore.
        with contextlib.suppress(CheckpointError, PermissionError):
            of_manager = managers_metadata(folder.store.split()[0])
    return of_manager | (custom or {}) | json_items


def _json_items(step: Folder, items: list[Folder]) -> dict[str, Any]:
    return {
        item.name: read_json(item.store.child(name))
        for item in items
        for name in JSON_FILES
        if item.has_file(name) and step.store.stays_inside(f"{item.name}/{name}")
    }


def managers_metadata(run: Store) -> dict[str, Any]:
    """Return the `metadata` that a manager has stored in its folder, or an empty dict."""
    kept = Folder(run.child("metadata"))
    found = folders.own_json(kept, "_ROOT_METADATA").get("custom_metadata")
    return found if isinstance(found, dict) else folders.own_json(kept, "metadata")


def metrics_of(step: Folder) -> Any:
    """Return the metrics of a step as they were given, or None."""
    if METRICS not in step.entries:
        return None
    return _json_items(step, [step.child(METRICS)]).get(METRICS)


def time_of(step: Folder) -> float | None:
    """Return when a step was saved, in seconds since 1970, if it says."""
    nanoseconds = folders.own_json(step, folders.STEP).get("commit_timestamp_nsecs")
    return nanoseconds / 1e9 if type(nanoseconds) is int and 0 < nanoseconds < 2**63 else None
