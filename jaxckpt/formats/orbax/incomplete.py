"""Refuse an Orbax folder that would give only a part of what was saved, and say what to do."""

import contextlib
import json
from collections.abc import Iterable

from jaxckpt.errors import CheckpointError, CorruptError, NotFoundError
from jaxckpt.formats.conventions import step_names
from jaxckpt.formats.orbax import folders
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some


def refuse_incomplete(folder: Folder, trees: list[Folder]) -> None:
    """Raise if a folder is an unfinished save, a part of one, or has lost something.

    `trees` is what `folders.trees_in` gives, and may be empty.
    """
    if folders.is_unfinished_step(folder, trees):
        raise _unfinished(folder)
    if folder in trees:
        _refuse_part_of_unfinished(folder)
        return
    lost = folders.lost_items(folder)
    if lost:
        raise _lost(folder, lost, trees)
    if folders.has_lost_its_tree(folder):
        raise emptied(folder)
    if not trees and _has_only_unfinished_steps(folder):
        raise NotFoundError(
            f"{printable(folder)} has no finished step yet: Orbax's save of "
            f"{some(sorted(folder.entries))} did not finish. Wait for it, or check the path."
        )


def emptied(tree: Folder) -> CorruptError:
    """Return the error for a tree of which neither a description nor a leaf is left."""
    return CorruptError(
        f"{printable(tree)} is damaged: its {folders.TREE} and its arrays are missing. Copy or "
        "download the whole folder again, or use an earlier step."
    )


def without_leaves(tree: Folder, files: Iterable[str]) -> CorruptError:
    """Return the error for a tree that has neither a description nor a merged database."""
    from jaxckpt.containers.zarr import PROCESS_DATABASE

    unmerged = [match[1] for match in map(PROCESS_DATABASE.fullmatch, sorted(files)) if match]
    if not unmerged:
        return emptied(tree)
    path = printable(json.dumps(str(tree.child(unmerged[0])), ensure_ascii=False))
    text = (
        f"{printable(tree)} has data in {some(unmerged, 3)}, but neither {folders.TREE} nor "
        f"{folders.DATABASE}, so its save or its copy did not finish. Copy the whole folder "
        "again, or use an earlier step."
    )
    if len(unmerged) == 1:
        text += f" jaxckpt.restore({path}) gives the arrays that are there, which may not be all."
    return CorruptError(text)


def _unfinished(step: Folder) -> NotFoundError:
    return NotFoundError(
        f"{printable(step)} is an Orbax save that did not finish. Use an earlier step."
    )


def _refuse_part_of_unfinished(tree: Folder) -> None:
    """Refuse an item that has no description yet, if the step around it is unfinished.

    The arrays that are there so far would otherwise pass for the whole tree.
    """
    if folders.is_tree(tree):
        return
    step = Folder(tree.store.split()[0])
    is_unfinished = False
    # The right to read an item gives none to list the folder above it.
    with contextlib.suppress(CheckpointError, PermissionError):
        is_unfinished = folders.is_unfinished(step)
    if is_unfinished:
        raise _unfinished(step)


def _has_only_unfinished_steps(run: Folder) -> bool:
    """Tell whether a folder holds only unfinished steps, which would else be opened as Zarr."""
    if not run.entries or not all(map(step_names.is_usual, run.entries)):
        return False
    return all(folders.is_unfinished_step(run.child(name), []) for name in run.entries)


def _lost(step: Folder, lost: list[str], trees: list[Folder]) -> CorruptError:
    what = "item" if len(lost) == 1 else "items"
    text = (
        f"{printable(step)} is damaged: it has lost the {what} {some(lost)}, which its "
        f"{folders.STEP} names. Copy or download the whole folder again, or use an earlier step."
    )
    rest = [tree for tree in trees if tree.name not in lost]
    if rest:
        path = printable(json.dumps(str(rest[0]), ensure_ascii=False))
        text += (
            f" To do without the {what}, read each other pytree by its own path, as in "
            f"jaxckpt.restore({path}). Or, to make the rest a sound step for good, delete "
            f'{some(lost)} from the folder and from "item_handlers" in {folders.STEP}.'
        )
    return CorruptError(text)
