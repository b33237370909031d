"""Orbax's folders: a manager holds steps, a step holds items, and an item is a tree or JSON."""

import contextlib
from typing import Any

from jaxckpt.errors import CorruptError
from jaxckpt.formats.native import manifest
from jaxckpt.formats.shared import step_names
from jaxckpt.formats.shared.json_files import read_json
from jaxckpt.stores import names
from jaxckpt.stores.listing import Folder

TREE = "_METADATA"
AGGREGATE = "checkpoint"
"""Until 2024, this MessagePack file held the tree's shape and its small leaves."""
STEP = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
STRINGS = "_strings.json"
EMBEDDED = "_JAXCKPT"
OUR_HANDLER = "jaxckpt.orbax"
"""What a step's record calls the handler of an item in jaxckpt's format. It must never change."""
OWN_FILES = (
    *(TREE, STEP, COMMITTED, STRINGS, EMBEDDED),
    *("_sharding", "array_metadatas", "manifest.ocdbt", "descriptor"),
)
"""What Orbax, or jaxckpt, writes beside the arrays of a tree."""


def is_own_entry(name: str) -> bool:
    """Tell whether an entry of a tree's folder is one of `OWN_FILES`, or part of its database."""
    return name in OWN_FILES or name == "d" or name.startswith("ocdbt.process_")


def is_tree(folder: Folder) -> bool:
    """Tell whether a folder is one saved pytree."""
    # TensorFlow keeps a text file under the same name as the aggregate.
    return folder.has_file(TREE) or folder.head(AGGREGATE)[:1] >= b"\x80"


def items(step: Folder) -> list[Folder]:
    """Return the folders inside a step, but for hidden and unfinished ones."""
    for entry in step.entries.values() if STEP in step.entries else ():
        if entry.error is not None:  # An item that cannot be looked at must not pass for no item.
            raise entry.error
    return [item for item in step.subfolders() if step_names.UNFINISHED not in item.name]


def tree_items(step: Folder) -> list[Folder]:
    """Return the pytrees of a step.

    A whole checkpoint that lies in the folder is one only if the folder is named as a step, and
    the checkpoint is neither named so nor an export of ours.
    """

    def is_item(item: Folder) -> bool:
        if STEP in step.entries and (entry := item.entries.get(TREE)) and entry.error:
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
    return may_be and handlers(step).get(item.name) == OUR_HANDLER


def handlers(step: Folder) -> dict[str, Any]:
    """Return the handler of each item, if the step's record has them and can be read."""
    with contextlib.suppress(CorruptError):  # Whoever reads the step will hear of that.
        if isinstance(found := own_json(step, STEP).get("item_handlers"), dict):
            return found
    return {}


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
    found, pending = {}, list(own_json(tree, STRINGS).items())
    for name, value in pending:
        if isinstance(value, dict):
            pending += [(f"{name}/{key}", inner) for key, inner in value.items()]
        else:
            found[name] = str(value)
    return found


def is_unfinished(step: Folder) -> bool:
    """Tell whether a save stopped halfway. In a bucket, it does so under its final name."""
    if step_names.UNFINISHED in step.name:
        return True
    if COMMITTED in step.entries:
        return False
    try:
        return own_json(step, STEP).get("commit_timestamp_nsecs", 0) is None
    except CorruptError:  # Whoever reads the step will hear of that, and not get an older one.
        return False
