"""The commit of a run's step, which replaces only what the run has seen under its name."""

import dataclasses
import time
from collections.abc import Mapping, Set
from typing import Any

from jaxckpt.errors import CheckpointError, CorruptError, MismatchError
from jaxckpt.formats.format import Destination
from jaxckpt.formats.native import manifest
from jaxckpt.formats.native.commit import Commit
from jaxckpt.formats.native.manifest import Manifest, Stamp
from jaxckpt.run.deleting import stop_trims
from jaxckpt.runfolder.steps import Kind, Step, as_saved
from jaxckpt.stores import names
from jaxckpt.stores.base import Entry, Replace
from jaxckpt.tree.values import decode_value, encode_value, pack


class StepCommit(Commit):
    """Stamps a step's manifest, and publishes it.

    Attributes:
        saved: The step, once it is durable.
    """

    def __init__(
        self,
        destination: Destination,
        number: int,
        replaces: Step | None,
        rules: Mapping[str, Any],
        own_saves: Set[str],
    ) -> None:
        super().__init__(destination, names.new_name())
        self._number, self._replaces, self._rules = number, replaces, rules
        self._own_saves, self._time = own_saves, float(time.time())
        self.saved: Step | None = None

    def publish(self, new: Manifest) -> None:
        metadata, first_save = decode_value(new.metadata), ""
        old = self._replaces
        if old is not None and old.kind is Kind.OWN and self._has_same_weights(old, new):
            # Saving the same weights again must cost them neither their rank nor their reports.
            metadata["metrics"] = {**old.metrics, **metadata["metrics"]}
            new = dataclasses.replace(new, metadata=encode_value(metadata))
            first_save = old.first_save
        stamp = Stamp(self._time, first_save)
        new = dataclasses.replace(new, stamp=stamp, run_rules=dict(self._rules))
        super().publish(new)
        files = {file.name: Entry(file.size, self._time) for file in new.files}
        files[manifest.NAME] = Entry(0, self._time)
        step = Step(self._number, str(self._number), Kind.OWN, self._store, files)
        self.saved = as_saved(step, new, metadata)

    def _has_same_weights(self, old: Step, new: Manifest) -> bool:
        stored = self._stored()
        if stored is None or stored.first_save != old.first_save:
            return False
        return _weights(stored) == _weights(new)

    def _stored(self) -> Manifest | None:
        try:
            return manifest.read(self._store)
        except (FileNotFoundError, CorruptError):
            return None

    def _sweep(self, entries: Mapping[str, Entry], now: float | None = None) -> None:
        """The run clears its own debris, and leaves all other files."""

    def _prepare_to_publish(self, entries: Mapping[str, Entry]) -> tuple[Replace, str]:
        scratch = names.scratch_file(self.save, "manifest")
        stop_trims(self._store, entries)
        if manifest.NAME not in entries:
            return (lambda is_there: not is_there), scratch
        stored, seen = self._stored(), self._replaces
        if stored is None:
            is_proven = seen is not None
        else:
            is_as_seen = seen is not None and stored.first_save == seen.first_save
            is_proven = is_as_seen or stored.first_save in self._own_saves
        if not is_proven:
            raise self._refusal()
        return True, scratch

    def _refusal(self) -> CheckpointError:
        return MismatchError(
            f"Step {self._number} was not saved, because another job has just written "
            f"{self._store}. End one of the two jobs, or give each a folder of its own."
        )


def _weights(stored: Manifest) -> Any:
    """Return what is equal in two manifests of the same arrays. Without any, that is the tree."""
    table, paths = stored.table, stored.outline.array_paths()
    if not paths:
        return pack(stored.tree.as_fields())
    blocks = table.first_block[table.first_piece].tolist()
    return {
        paths[array]: (spec.shape, spec.dtype, stored.sums(blocks[array], blocks[array + 1]))
        for array, spec in enumerate(stored.outline.arrays)
    }
