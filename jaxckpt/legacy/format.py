"""Legacy files as a format. It takes whatever no other has, and says what is wrong with that."""

import functools
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.formats.format import Format
from jaxckpt.legacy import states
from jaxckpt.legacy.arrays.roles import label_of
from jaxckpt.legacy.loading import load_as_tree
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores import Location

_LARGEST = 256 << 20
"""Interpreting a file reads all of it, which a guess must not do to a large one."""


def open_model(path: Location, *, keep_state: bool = False) -> TreeSource:
    """Return a model's parameters, with its names and history as the metadata."""
    model, left_out = load_as_tree(path, as_model=keep_state)
    tree = {"params": model.params, "state": model.state} if keep_state else model.params
    metadata = {"library": model.library, "names": model.names, "history": model.history}
    source = TreeSource(model.library, model._file.path, tree, stored=None, metadata=metadata)
    is_state = model._file.is_state
    source.model, source.left_out = model, left_out
    fingerprints = states.fingerprints(model.state) if is_state else {}
    for one in model.report:
        if one.role == "left out" or (one.role == "state" and not keep_state):
            kind: Any = "state" if is_state and one.role == "state" else "aside"
            fingerprint = fingerprints.get(one.path) if kind == "state" else None
            source.left_out.append(Omission(label_of(one), one.reason, kind, fingerprint))
    if is_state and not keep_state:
        values, omissions = states.python_values(model._file)
        source.metadata, source.left_out = metadata | values, source.left_out + omissions
        source.retelling = functools.partial(states.retell, source, model._file)
        source.second_tree = functools.partial(states.second_tree, source, model._file)
    return source


def as_model(path: Location, source: Source, *, however_large: bool = False) -> Source | None:
    """Return a legacy file's source, or the model that an old library put in an npz or HDF5."""
    if source.model is not None:
        return source
    is_own_export = source.records_ties
    if not source.may_hold_model or is_own_export:
        return None
    if source.outline.nbytes > _LARGEST and not however_large:
        return None
    try:
        found = open_model(path)
    except CheckpointError:
        return None
    return None if found.model.library == "numpy" else found


FORMAT = Format(
    name="legacy",
    is_last_resort=True,
    open_file=lambda file: open_model(file.folder.child(file.name)),
)
