"""Legacy files as a format. It takes whatever no other has, and says what is wrong with that.

The rest of jaxckpt sees such a file as a source like any other. What reports say of it as a model,
they ask here.
"""

import re

from jaxckpt.errors import CheckpointError
from jaxckpt.formats import pickled_states
from jaxckpt.formats.format import Format
from jaxckpt.legacy.arrays.roles import Finding, label_of
from jaxckpt.legacy.loading import load_as_tree
from jaxckpt.legacy.model import Model
from jaxckpt.sources.base import Source
from jaxckpt.sources.lazy import TreeSource
from jaxckpt.sources.omissions import Omission
from jaxckpt.stores import Location
from jaxckpt.tree.paths import format_path

_LARGEST = 256 << 20
"""Interpreting a file reads all of it, which a guess must not do to a large one."""


def open_model(path: Location, *, keep_state: bool = False) -> TreeSource:
    """Return a model's parameters, with its names and history as the metadata."""
    model, left_out = load_as_tree(path, as_model=keep_state)
    tree = {"params": model.params, "state": model.state} if keep_state else model.params
    metadata = {"library": model.library, "names": model.names, "history": model.history}
    left_out += _arrays_left_out(model, keep_state)
    second = None
    if model._file.is_state and not keep_state:
        state = pickled_states.PickledState(
            path=model._file.path,
            root=model._file.root,
            parameters=model._file.paths,
            inner_trees=model._file.inner.trees,
            nameless=model._file.inner.nameless,
        )
        values, omissions = pickled_states.python_values(state)
        metadata |= values
        left_out += omissions
        second = pickled_states.second_reading(state)
    return TreeSource(
        model.library,
        model._file.path,
        tree,
        stored=None,
        second=second,
        metadata=metadata,
        left_out=left_out,
        details=model,
    )


def _arrays_left_out(model: Model, keep_state: bool) -> list[Omission]:
    """Name the arrays of a model's file that are not in its source."""
    is_state = model._file.is_state
    fingerprints = pickled_states.fingerprints(model.state) if is_state else {}
    omissions = []
    for finding in model.report:
        if finding.role == "parameter" or (finding.role == "state" and keep_state):
            continue
        if finding.role == "state" and is_state:
            fingerprint = fingerprints.get(finding.path)
            omissions.append(Omission(label_of(finding), finding.reason, "state", fingerprint))
        else:
            omissions.append(Omission(label_of(finding), finding.reason, "aside"))
    return omissions


def model_of(source: Source | None) -> Model | None:
    """Return the model whose parameters a source gives, if this format has opened it."""
    details = None if source is None else source.facts.details
    return details if isinstance(details, Model) else None


def findings_of(source: Source) -> tuple[Finding, ...]:
    """Return what each array of a legacy file is, or nothing for any other source."""
    model = model_of(source)
    return () if model is None else model.report


def as_model(path: Location, source: Source, *, however_large: bool = False) -> Source | None:
    """Return a legacy file's source, or the model that an old library put in an npz or HDF5."""
    if model_of(source) is not None:
        return source
    if not _may_hold_model(source):
        return None
    if source.outline.nbytes > _LARGEST and not however_large:
        return None
    try:
        interpreted = open_model(path)
    except CheckpointError:
        return None
    model = model_of(interpreted)
    return None if model is None or model.library == "numpy" else interpreted


def _may_hold_model(source: Source) -> bool:
    is_our_export = source.facts.records_ties
    return source.facts.is_general_container and not is_our_export


def advice_on(path: Location, source: Source) -> str | None:
    """Say so if `legacy.load` would make more of an npz or HDF5 file than its bare arrays."""
    if not _may_hold_model(source):
        return None
    model = model_of(as_model(path, source))
    if model is not None:
        return (
            f"It is a {model.library} model, of which every array counts here. "
            "jaxckpt.legacy.load, or --keep-state, tells its parameters from the rest."
        )
    names = [format_path(keys) for keys in source.outline.array_paths().values()]
    if len(names) > 1 and all(re.fullmatch(r"arr_\d+", name) for name in names):
        return "jaxckpt.legacy.load gives its arrays as a list in order, as Lasagne saved them."
    return None


FORMAT = Format(
    name="legacy",
    is_last_resort=True,
    open_file=lambda file: open_model(file.folder.child(file.name)),
)
