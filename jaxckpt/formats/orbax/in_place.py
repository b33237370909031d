"""One export's hold on a folder in a bucket, where nothing can be renamed.

The step's record comes first, without a time of commit and with the name of the save. So a later
export knows whose the remains of a failed one are, and a slow one notices that it was overtaken.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from jaxckpt.containers.folders import files_under
from jaxckpt.errors import CorruptError, ExistsError
from jaxckpt.formats.orbax import folders
from jaxckpt.formats.orbax.replacing import cannot_replace
from jaxckpt.stores import Store, names
from jaxckpt.stores.listing import Folder

_SAVE = "jaxckpt_save"
_FIELDS = {"item_handlers", "init_timestamp_nsecs", "commit_timestamp_nsecs", "custom_metadata"}
"""All that a record of ours has. Orbax's own also has fields for metrics."""


class InPlace:
    """Writes the files of one export, whose `record` does not have its time of commit yet."""

    def __init__(self, store: Store, record: dict[str, Any], save: str) -> None:
        self._store = store
        self._record = record
        self._save = save

    def begin(self, overwrite: bool | None, sources: Sequence[str]) -> None:
        """Take the folder, which must be absent or hold only the remains of a failed export.

        Those remains are deleted first, so none of the export's `sources` may be among them.
        """
        if any(f"{source}/".startswith(f"{self._store.location}/") for source in sources):
            raise ExistsError(
                f"{self._store} holds arrays that this save has yet to read, and an Orbax folder "
                "in a bucket is written in place. Choose another path."
            )
        is_there = self._store.kind() is not None
        if is_there and not self._holds_failed_export(overwrite):
            raise cannot_replace(self._store)
        self._mark_unfinished(overwrite=is_there)
        if is_there:
            self._delete_content()

    def _holds_failed_export(self, overwrite: bool | None) -> bool:
        folder = Folder(self._store)
        if folders.COMMITTED in folder.entries:
            return False
        if not all(map(folders.is_own_entry, folder.entries)):
            return False
        record = self._stored_record()
        if record.keys() - {_SAVE} != _FIELDS:
            return False
        if record["commit_timestamp_nsecs"] is not None:
            # Only its last, empty file is missing, so it can be read, and counts as a checkpoint.
            return overwrite is not False and folders.EMBEDDED in folder.entries
        save = str(record.get(_SAVE))
        is_of_this_machine = names.SAVE.fullmatch(save) and names.is_of_this_machine(save)
        if is_of_this_machine and not names.has_ended(save):
            raise ExistsError(f"Another export to {self._store} is under way. Choose another path.")
        return True

    def put(self, files: dict[str, bytes]) -> None:
        """Write some files, unless another export has taken the folder."""
        if not self._is_own():
            raise ExistsError(
                f"Another export has taken over {self._store}, so this one has stopped. Choose "
                "another path."
            )
        for name, data in files.items():
            with self._store.replace(name) as file:
                file.write(data)

    def abort(self) -> None:
        """Remove what was written, as far as the store answers. At no point does it look whole."""
        with contextlib.suppress(OSError):
            if self._is_own():
                self._store.delete([folders.COMMITTED])
                self._mark_unfinished(overwrite=True)
                self._delete_content()
                self._store.delete([folders.STEP])

    def _mark_unfinished(self, *, overwrite: bool) -> None:
        with self._store.replace(folders.STEP, overwrite=overwrite) as file:
            file.write(json.dumps(self._record | {_SAVE: self._save}).encode())

    def _delete_content(self) -> None:
        self._store.delete(files_under(Folder(self._store)).keys() - {folders.STEP})

    def _is_own(self) -> bool:
        started = "init_timestamp_nsecs"
        return self._stored_record().get(started) == self._record[started]

    def _stored_record(self) -> dict[str, Any]:
        with contextlib.suppress(CorruptError):
            return folders.own_json(Folder(self._store), folders.STEP)
        return {}
