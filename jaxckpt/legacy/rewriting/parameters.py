"""Puts changed parameters back into the objects of a file."""

from typing import Any

import jax
import numpy as np

from jaxckpt import pickles
from jaxckpt.errors import MismatchError
from jaxckpt.legacy.arrays.variables import as_variable, stored_array
from jaxckpt.legacy.files.parts import Array, within
from jaxckpt.legacy.files.unpacking import UnpackedFile
from jaxckpt.legacy.loading import interpreted
from jaxckpt.legacy.rewriting.edits import Editor
from jaxckpt.pickles import Inert
from jaxckpt.text import printable, titled_text
from jaxckpt.tree.dtypes import cast, on_device, overflows
from jaxckpt.tree.outline import signature
from jaxckpt.tree.paths import format_path


def changed_arrays(file: UnpackedFile, params: Any) -> dict[int, np.ndarray]:
    """Return the new value of each stored array that differs, by its id, in its own dtype."""
    model, inventory = interpreted(file)
    given = {
        format_path(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }
    changed = {}
    problems = []
    for found in inventory.found:
        keys = model._file.locate(found.visit.node)
        if keys is None or found.array is None:
            continue
        old = found.array
        path = format_path(keys)
        new = np.asarray(given.pop(path)) if path in given else None
        if new is None:
            problems.append((path, "is not in params"))
        elif new.shape != old.shape:
            problems.append((path, f"is {signature(new)}, and in the file {signature(old)}"))
        elif not _is_unchanged(new, old):
            values = cast(new, old.dtype, printable(path), "The file's dtype stays as it is.")
            if overflows(new, values):
                problems.append((path, f"has values that {old.dtype} cannot hold"))
            stored: Any = stored_array(found.visit.node)
            changed[id(stored)] = values.reshape(stored.shape)
    problems = problems + [(path, "is not in the file") for path in given]
    if problems:
        title = f"params does not fit {file.budget.name}, so nothing was written"
        raise MismatchError(
            f"{titled_text(title, problems)}\nPass a tree like legacy.load(src).params.",
            leaves=tuple(path for path, _ in problems),
        )
    return changed


def _is_unchanged(new: np.ndarray, old: np.ndarray) -> bool:
    """A float64 that has only been through JAX and back keeps its own bits."""
    is_comparable = new.dtype in (old.dtype, on_device(old.dtype))
    return is_comparable and new.tobytes() == old.astype(new.dtype).tobytes()


def put_into_pickle(editor: Editor, changed: dict[int, np.ndarray]) -> None:
    """Give the arrays of one pickle their new values."""
    nodes: list[Inert] = [*editor.instances(), *editor.pickle.persistents]
    # GPU wrappers and variables are skipped: the array inside each is a node of its own.
    holders = {
        node: changed.get(id(pickles.to_array(node)))
        for node in nodes
        if pickles.unwrap(node) is node and not as_variable(node)
    }
    for node, values in holders.items():
        if values is not None:
            editor.set_array(node, values)


def put_into_archive(file: UnpackedFile, changed: dict[int, np.ndarray]) -> None:
    """Give the arrays that stand beside the pickles, or alone, their new values."""
    for part in within(file.part):
        if isinstance(part, Array):
            part.value = changed.get(id(part.value), part.value)
