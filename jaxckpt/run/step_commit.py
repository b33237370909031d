"""The commit of a run's step, which replaces only what the run has seen under its name."""

import dataclasses
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CorruptError, ExistsError, MismatchError
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.commit import Commit
from jaxckpt.formats.native.manifest import Manifest, Stamp
from jaxckpt.run.deleting import stop_trims
from jaxckpt.runfolder.steps import Kind, Step, as_saved
from jaxckpt.stores import Store
from jaxckpt.stores.base import Entry, Replace, only_if_absent
from jaxckpt.tree.values import decode_value, encode_value, pack


@dataclass(frozen=True)
class CommitTerms:
    """The terms on which a step is committed.

    Attributes:
        number: The step's number.
        time: When `Run.save` was called, in seconds since 1970.
        replaces: What `check_order` has seen under the step's name. If anything else is there at
            the commit, another job has written it, and it is not replaced.
        rules: What the manifest says of the run's rules, as plain data.
        own_saves: The first saves that are this job's. It may replace those too.
    """

    number: int
    time: float
    replaces: Step | None
    rules: Mapping[str, Any]
    own_saves: Set[str]


def commit_step(commit: Commit, new: Manifest, terms: CommitTerms) -> Step:
    """Stamp a step's manifest and publish it. Return the step, which is then durable."""
    folder = commit.destination.store
    metadata = decode_value(new.metadata)
    first_save = ""
    old = terms.replaces
    if old is not None and old.kind is Kind.OWN and _has_same_weights(folder, old, new):
        # Saving the same weights again must cost them neither their rank nor their reports.
        metadata["metrics"] = {**old.metrics, **metadata["metrics"]}
        new = dataclasses.replace(new, metadata=encode_value(metadata))
        first_save = old.first_save
    new = dataclasses.replace(new, stamp=Stamp(terms.time, first_save), run_rules=dict(terms.rules))

    occupants = commit.check_files(new)
    stop_trims(folder, occupants.entries)
    replace: Replace = only_if_absent
    if manifest.NAME in occupants.entries:
        if not _may_replace(folder, terms):
            raise _written_by_another_job(folder, terms.number)
        replace = True
    try:
        commit.publish(new, occupants, replace)
    except ExistsError:
        raise _written_by_another_job(folder, terms.number) from None

    files = {file.name: Entry(file.size, terms.time) for file in new.files}
    files[manifest.NAME] = Entry(0, terms.time)
    return as_saved(Step(terms.number, str(terms.number), Kind.OWN, folder, files), new, metadata)


def _may_replace(folder: Store, terms: CommitTerms) -> bool:
    """Tell whether the manifest in a step's folder is the one that was seen, or this job's own."""
    stored = _sound_manifest(folder)
    if stored is None:  # A damaged manifest may be replaced only if something was seen there.
        return terms.replaces is not None
    if terms.replaces is not None and stored.first_save == terms.replaces.first_save:
        return True
    return stored.first_save in terms.own_saves


def _has_same_weights(folder: Store, old: Step, new: Manifest) -> bool:
    stored = _sound_manifest(folder)
    if stored is None or stored.first_save != old.first_save:
        return False
    return _weights(stored) == _weights(new)


def _sound_manifest(folder: Store) -> Manifest | None:
    try:
        return manifest.read(folder)
    except (FileNotFoundError, CorruptError):
        return None


def _written_by_another_job(folder: Store, number: int) -> MismatchError:
    return MismatchError(
        f"Step {number} was not saved, because another job has just written {folder}. End one of "
        "the two jobs, or give each a folder of its own."
    )


def _weights(stored: Manifest) -> Any:
    """Return what is equal in two manifests of the same arrays. Without any, that is the tree."""
    paths = stored.outline.array_paths()
    if not paths:
        return pack(stored.tree.as_fields())
    checksums = stored.checksums_by_array()
    return {
        paths[array]: (spec.shape, spec.dtype, checksums[array])
        for array, spec in enumerate(stored.outline.arrays)
    }
