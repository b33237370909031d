"""Orbax's folders: a manager holds steps, a step holds items, and an item is a tree or JSON."""

import contextlib
from typing import Any, Literal

from jaxckpt.containers.json_files import read_json
from jaxckpt.errors import CorruptError
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.orbax import handlers
from jaxckpt.native import manifest
from jaxckpt.stores import names
from jaxckpt.stores.listing import Folder

TREE = "_METADATA"
AGGREGATE = "checkpoint"
"""Until 2024, this MessagePack file held the tree's shape and its small leaves."""
STEP = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
MARKER = "orbax.checkpoint"
"""The functions of Orbax's v1 write this file as a save begins, and `STEP` only as it ends."""
DELETION = "_CHECKPOINT_DELETION"
"""While Orbax deletes an item, this file names it, until the item is taken out of `STEP`."""
DATABASE = "manifest.ocdbt"
METRICS = "metrics"
"""The item, and the file in it, to which a manager with a `best_fn` writes a step's metrics."""
STRINGS = "_strings.json"
EMBEDDED = "_JAXCKPT"
OWN_FILES = (
    TREE,
    STEP,
    COMMITTED,
    MARKER,
    STRINGS,
    EMBEDDED,
    "_sharding",
    "array_metadatas",
    DATABASE,
    "descriptor",
)
"""What Orbax, or jaxckpt, writes beside the arrays of a tree."""


def is_own_entry(name: str) -> bool:
    """Tell whether an entry of a tree's folder is one of `OWN_FILES`, or part of its database."""
    return name in OWN_FILES or name == "d" or name.startswith("ocdbt.process_")


def is_tree(folder: Folder) -> bool:
    """Tell whether a folder is one saved pytree."""
    # TensorFlow keeps a text file under the same name as the aggregate. MessagePack is told from
    # that by its first byte, which is not ASCII.
    return folder.has_file(TREE) or folder.head(AGGREGATE)[:1] >= b"\x80"


def items(step: Folder) -> list[Folder]:
    """Return the folders inside a step, but for hidden, unfinished and half deleted ones."""
    if STEP in step.entries:
        for entry in step.entries.values():
            # An item that cannot be looked at must not pass for no item.
            if entry.error is not None:
                raise entry.error
    found = [item for item in step.subfolders() if step_names.UNFINISHED not in item.name]
    deleted = _item_being_deleted(step)
    return [item for item in found if item.name != deleted]


def _item_being_deleted(step: Folder) -> Any:
    # If this record is damaged, it excuses nothing, and an item that is gone counts as lost.
    with contextlib.suppress(CorruptError):
        return own_json(step, DELETION).get("checkpointable_name")
    return None


def trees_in(folder: Folder) -> list[Folder]:
    """Return the pytrees of a step, or the folder itself if it is one."""
    return [folder] if can_be_read_as_tree(folder) else tree_items(folder)


def tree_items(step: Folder) -> list[Folder]:
    """Return the pytrees of a step.

    A subfolder with a `STEP` file of its own is a whole checkpoint. It counts as an item only if
    the outer folder is named as a step and has no such file, and the subfolder is neither named as
    a step nor an export of ours.
    """

    def is_item(item: Folder) -> bool:
        if STEP in step.entries:
            entry = item.entries.get(TREE)
            if entry and entry.error:
                raise entry.error
        if not can_be_read_as_tree(item):
            return is_in_our_format(step, item)
        is_apart = (
            STEP in step.entries or EMBEDDED in item.entries or step_names.is_usual(item.name)
        )
        return STEP not in item.entries or (step_names.is_usual(step.name) and not is_apart)

    return list(filter(is_item, items(step)))


def is_in_our_format(step: Folder, item: Folder) -> bool:
    """Tell whether a manager has saved an item with `jaxckpt.orbax.Save`, whole or not."""
    if manifest.NAME in item.entries and COMMITTED in item.entries:
        return True
    files = item.entries.keys() - {COMMITTED}
    may_be = not files or manifest.NAME in files or any(map(names.save_of, files))
    return may_be and item_handlers(step).get(item.name) == handlers.OURS


def item_handlers(step: Folder) -> dict[str, Any]:
    """Return the handler of each item, if the step's record has them and can be read."""
    recorded = _recorded_handlers(step)
    return recorded if isinstance(recorded, dict) else {}


def _recorded_handlers(step: Folder) -> Any:
    """Return a dict by item, one name if the folder is itself the item, or before 2025 None."""
    with contextlib.suppress(CorruptError):  # The damage is reported when the step is opened.
        return own_json(step, STEP).get("item_handlers")
    return None


def can_be_read_as_tree(folder: Folder) -> bool:
    """Tell whether a folder is a tree, or has the files of one that has lost its description."""
    return (
        is_tree(folder)
        or folder.has_file("_sharding")
        or any(name.startswith("ocdbt.process_") for name in folder.entries)
    )


def is_own_file(folder: Folder, name: str) -> bool:
    """Tell whether a file exists, and is no link out of its folder."""
    return folder.has_file(name) and folder.store.stays_inside(name)


def own_json(folder: Folder, name: str) -> dict[str, Any]:
    """Return one of Orbax's records, which its older versions do not write."""
    record = read_json(folder.store.child(name)) if is_own_file(folder, name) else {}
    return record if isinstance(record, dict) else {}


def strings(tree: Folder) -> dict[str, str]:
    """Return a tree's texts by name. Orbax takes a name for a JSON Pointer, in which `/` nests."""
    texts = {}
    pending = list(own_json(tree, STRINGS).items())
    for name, value in pending:
        if isinstance(value, dict):
            pending += [(f"{name}/{key}", inner) for key, inner in value.items()]
        else:
            texts[name] = str(value)
    return texts


def state_of_save(step: Folder) -> Literal["ended", "unfinished"] | None:
    """Tell how far Orbax got with a step, or None if the folder is no step with a pytree.

    A step that has lost items counts as ended too. Opening it raises the error for the damage.
    """
    trees = [step] if is_tree(step) else tree_items(step)
    if is_unfinished_step(step, trees):
        return "unfinished"
    if trees or lost_items(step) or has_lost_its_tree(step):
        return "ended"
    return None


def is_unfinished_step(step: Folder, trees: list[Folder]) -> bool:
    """Tell whether Orbax has begun a folder with these pytrees, if any, and has not ended it."""
    is_marked = STEP in step.entries or MARKER in step.entries
    if not trees and not is_marked:
        return False
    if any(map(is_unfinished, dict.fromkeys([step, *trees]))):
        return True
    if is_marked or COMMITTED in step.entries:
        return False
    # The marker is written side by side with the items, whose first files may overtake it.
    return any(_has_only_begun(tree) for tree in trees if tree is not step)


def _has_only_begun(tree: Folder) -> bool:
    """Tell whether a tree lacks all of the files with which Orbax ends one."""
    if tree.entries.keys() & {TREE, AGGREGATE, DATABASE, STEP, COMMITTED, manifest.NAME}:
        return False
    # An Orbax that writes `array_metadatas` also writes a description, whatever its options.
    return "array_metadatas" in tree.entries or all(map(is_own_entry, tree.entries))


def is_unfinished(step: Folder) -> bool:
    """Tell whether a save stopped halfway. In a bucket, it does so under its final name.

    The lack of a commit file proves nothing, since Orbax once wrote none where it could rename.
    So a step that lacks only that file counts as finished. All else is written before it.
    """
    if step_names.UNFINISHED in step.name:
        return True
    if COMMITTED in step.entries:
        return False
    if MARKER in step.entries and not step.head(STEP):
        return True
    try:
        return own_json(step, STEP).get("commit_timestamp_nsecs", 0) is None
    except CorruptError:
        # The step counts as finished, so that opening it reports the damage, and no older step is
        # silently taken in its place.
        return False


def lost_items(step: Folder) -> list[str]:
    """Return the items that a finished step's record names, and that are provably gone."""
    # Metrics are notes on the state and no part of it, so a step is whole without them.
    spared = METRICS, _item_being_deleted(step)
    named = item_handlers(step)
    return [name for name in named if name not in spared and _is_lost(step, name, named[name])]


def absent_items(step: Folder) -> list[str]:
    """Return the items that a step's record names and that have no folder, lost or not."""
    return [name for name in item_handlers(step) if _folder_of(step, name) is None]


def has_lost_its_tree(folder: Folder) -> bool:
    """Tell whether a folder was saved as one pytree, and only the notes of that are left."""
    if folder.entries.keys() - {STEP, COMMITTED, EMBEDDED}:
        return False
    handler = _recorded_handlers(folder)
    return isinstance(handler, str) and handlers.writes_a_tree(handler)


def _is_lost(step: Folder, name: str, handler: object) -> bool:
    item = _folder_of(step, name)
    if item is not None and _has_content(item):
        is_a_tree = handler == handlers.OURS or handlers.writes_a_tree(handler)
        is_ours = manifest.NAME in item.entries or is_in_our_format(step, item)
        return is_a_tree and not is_ours and not can_be_read_as_tree(item)
    if handlers.always_writes(handler):
        return True
    # This handler may have written nothing, and a bucket keeps no empty folder. But whenever
    # Orbax commits a step with a file, it does so with each item too, except in v1's functions.
    had_a_commit_file = COMMITTED in step.entries and MARKER not in step.entries
    return had_a_commit_file and (item is None or COMMITTED not in item.entries)


def _folder_of(step: Folder, name: str) -> Folder | None:
    """Return an item's folder, if it has one. The name is followed through listings alone."""
    folder = step
    for part in filter(None, name.split("/")):
        entry = folder.entries.get(part)
        if entry is not None and entry.error is not None:
            raise entry.error
        if entry is None or not entry.is_folder:
            return None
        folder = folder.child(part)
    return folder


def _has_content(item: Folder) -> bool:
    """Tell whether an item has a file, at any depth, that is no commit file and not hidden."""
    pending = [item]
    while pending:
        folder = pending.pop()
        for name, entry in folder.entries.items():
            if entry.is_folder and not entry.is_link:
                pending.append(folder.child(name))
            elif name != COMMITTED and not name.startswith("."):
                return True
    return False
