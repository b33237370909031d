"""`convert`: save a source that was opened from a path, and report what was written.

Beside the arrays, a conversion decides which metadata is carried over, and its report names that.
"""

import functools
import os
from dataclasses import dataclass
from typing import Any

from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.opening import reading, run_state
from jaxckpt.api.registry import OWN, FormatName, format_to_write
from jaxckpt.api.save import PreparedSave
from jaxckpt.errors import ExistsError, MismatchError, UnsupportedError
from jaxckpt.formats.conventions.weight_index import index_of
from jaxckpt.formats.format import Format
from jaxckpt.legacy.arrays.roles import Finding, not_among, summary
from jaxckpt.legacy.format import advice_on, findings_of, open_model
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.native.commit import check_destination
from jaxckpt.runfolder.state import Reach
from jaxckpt.runfolder.steps import Step
from jaxckpt.runtime import context
from jaxckpt.runtime.save_queue import wait_for_saves
from jaxckpt.sources.base import Source, SourceView
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.sources.views import TransformedSource
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import count, printable, size, some, without_secrets
from jaxckpt.tree.outline import Node, Outline, walk
from jaxckpt.tree.paths import Patterns, Rename, Selection, TypedPath, label, parse_path
from jaxckpt.tree.private_text import with_digests
from jaxckpt.tree.wanted import TreeChanges

_ABOUT_THE_FILE = "format", "library", "names", "history"
"""The keys of metadata that a reader adds to describe a file, and that are not the user's."""


@dataclass(frozen=True, repr=False)
class Conversion:
    """What `convert` found and wrote.

    Attributes:
        src: The path that was read.
        src_format: Its format, or for a legacy file its library.
        dst: The path that was written.
        dst_format: Its format.
        arrays: How many arrays were written.
        nbytes: Their size.
        findings: For a legacy file, each array in it: a parameter, state, or left out, and why.
        kept_state: Whether the state was written too.
        left_out: What the source holds beside its tree, and why that was not written.
    """

    src: str
    src_format: str
    dst: str
    dst_format: str
    arrays: int
    nbytes: int
    findings: tuple[Finding, ...]
    kept_state: bool
    _step: int | None = None
    _other_steps: tuple[int, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    _advice: str | None = None
    _metadata: tuple[str, ...] = ()
    _arrays_beside: int = 0

    def __repr__(self) -> str:
        lines = [f"Read {printable(self.src)} ({printable(self.src_format)})"]
        if self._step is not None:
            line = f"Took step {self._step} of {count(1 + len(self._other_steps), 'step')}"
            if self._other_steps:
                line += f", and left out {some(self._other_steps)}"
            lines.append(line)
        if self.findings:
            lines += summary(self.findings, self.kept_state)
        lines += listed(not_among(self.left_out, self.findings))
        if self._advice:
            lines.append(self._advice)
        if self._arrays_beside:
            arrays = count(self._arrays_beside, "small array")
            lines.append(f"Kept {arrays} outside the tree, which a template can still read")
        if self._metadata:
            lines.append(f"Kept the metadata: {some(self._metadata, 5)}")
        written = f"{count(self.arrays, 'array')}, {size(self.nbytes)}"
        return "\n".join([*lines, f"Wrote {printable(self.dst)} ({self.dst_format}): {written}"])


@explains_slips
def convert(
    src: Readable,
    dst: Location,
    *,
    format: FormatName | None = None,
    at: TypedPath | None = None,
    rename: Rename | None = None,
    select: Patterns | None = None,
    dtype: Any = None,
    keep_state: bool = False,
    keep_metadata: bool = False,
    overwrite: bool | None = False,
    mapping: WeightMapping | None = None,
    backwards: bool = False,
    compress: bool = False,
) -> Conversion:
    """Copy a checkpoint or legacy model into any format, streaming where both allow it.

    No device is needed. `src` is never changed, and a failure leaves `dst` as it was.

    Args:
        src: Anything that `restore` reads. Of a run, the newest step is taken.
        dst: Where to write.
        format: As in `save`.
        at: As in `restore`.
        rename: As in `restore`.
        select: As in `restore`.
        dtype: A dtype for the floating leaves. A legacy model's state is never cast.
        keep_state: Read `src` with `legacy.load`, and write `{"params": ..., "state": ...}`.
        keep_metadata: Carry the source's metadata, such as a step's metrics or a pickle's config,
            into another library's format. Our own format always keeps it.
        overwrite: As in `save`, but by default nothing is replaced.
        mapping: As in `restore`: `src` has their names, and `dst` gets our paths.
        backwards: Run `mapping` the other way, as `save` does.
        compress: As in `save`. Left out, the copy is not compressed, even if `src` is.

    Returns:
        A report of what was found and written, which prints well.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> jaxckpt.convert("ckpt", "model.safetensors", at="params").arrays
        2
    """
    src = to_read(src, "src")
    if backwards and mapping is None:
        raise UnsupportedError(
            "backwards=True needs a mapping to run backwards.", arguments={"backwards": True}
        )
    overwrite = None if overwrite is None else bool(overwrite)
    origin = open_store(src)
    store = open_store(dst)
    if _is_same(origin.location, store.location):
        raise _is_the_source(store)
    wait_for_saves(store.location)
    destination = Destination(store, overwrite, compress=compress)
    dst_format = format_to_write(format, destination)
    if dst_format is OWN:  # Opening the source may take long, so this refusal comes first.
        check_destination(destination)
    order = _Order(
        src=without_secrets(src),
        dst=str(dst),
        origin=origin,
        destination=destination,
        dst_format=dst_format,
        changes=TreeChanges(at, rename, select, dtype, mapping=mapping, backwards=backwards),
        keep_state=keep_state,
        keep_metadata=keep_metadata,
    )
    if not keep_state:
        return reading(origin, functools.partial(_convert, order))
    if origin.kind() == "folder":
        message = f"keep_state=True is for a legacy file, and {order.src} is a folder."
        raise UnsupportedError(message, arguments={"keep_state": True})
    with context.Call():
        return _convert(order, open_model(origin, keep_state=True))


@dataclass(frozen=True, kw_only=True)
class _Order:
    """What `convert` has been asked to do. `src` and `dst` are the paths as reports show them."""

    src: str
    dst: str
    origin: Store
    destination: Destination
    dst_format: Format
    changes: TreeChanges
    keep_state: bool
    keep_metadata: bool


def _convert(order: _Order, source: Source) -> Conversion:
    """Write an open source, and return the report."""
    step_name = source.facts.step_name
    steps = _readable_steps(order.origin) if step_name else []
    _refuse_to_replace_source(order, source, steps)
    written, dropped = _as_written(order, source)
    with context.showing_writes("Converting", written.outline.nbytes):
        PreparedSave(written, order.dst_format, order.destination).finish()
    is_own = order.dst_format is OWN
    return Conversion(
        src=order.src,
        src_format=source.facts.format,
        dst=order.dst,
        dst_format=order.dst_format.name,
        arrays=len(written.outline.arrays),
        nbytes=written.outline.nbytes,
        findings=findings_of(source),
        kept_state=order.keep_state,
        left_out=dropped + public(written.omissions()),
        _step=next((step.number for step in steps if step.name == step_name), None),
        _other_steps=tuple(step.number for step in steps if step.name != step_name),
        _advice=advice_on(order.origin, source),
        _metadata=_users_keys(written.facts.metadata),
        _arrays_beside=_arrays_beside_tree(written) if is_own else 0,
    )


def _readable_steps(run: Store) -> list[Step]:
    state = run_state(run, Reach.ALL)
    return [] if state is None else [step for step in state.entries() if step.is_readable]


def _refuse_to_replace_source(order: _Order, source: Source, steps: list[Step]) -> None:
    """Refuse a destination that is a step of the source's run, or a file that the source reads."""
    store = order.destination.store
    if any(_is_same(step.folder.location, store.location) for step in steps):
        raise ExistsError(f"{store} is a step of the source. Convert to another path.")
    # A file is written into a folder under the hub's name, and takes the place of its index.
    files = [store]
    if order.dst_format.hub_file:
        files.append(store.child(order.dst_format.hub_file))
    targets = [target.location for file in files for target in (file, index_of(file))]
    if any(_is_same(read, target) for read in source.facts.locations for target in targets):
        raise _is_the_source(store)


def _as_written(order: _Order, source: Source) -> tuple[Source, tuple[LeftOut, ...]]:
    """Return what is to be written of a source, and the metadata that an export goes without."""
    metadata = _without_deselected(source, order.changes)
    never_cast = ("state",) if order.keep_state else ()
    try:
        transformed = TransformedSource(source, order.changes, never_cast)
        transformed.check_ties()
    except MismatchError as error:
        raise MismatchError(f"{printable(order.src)}: {error}", **vars(error)) from None
    # Our own format is for the user's own use, and the others are what people publish.
    if order.keep_metadata or order.dst_format is OWN:
        return transformed.with_facts(metadata=metadata), ()
    kept = order.dst_format.own_metadata(metadata)
    dropped = _left_out_of_export(metadata, kept)
    written, static = _without_static_text(transformed.with_facts(metadata=kept))
    return written, dropped + static


def _is_the_source(store: Store) -> ExistsError:
    return ExistsError(f"{store} is the source itself. Convert to another path.")


def _is_same(a: str, b: str) -> bool:
    """Tell whether two locations are one, also through links, mounts or folded case."""
    return os.path.samefile(a, b) if os.path.exists(a) and os.path.exists(b) else a == b


# --- What is carried over beside the arrays ---


def _without_deselected(source: Source, changes: TreeChanges) -> Any:
    """Return the metadata without the parts of the file that a `!` pattern leaves out.

    A pickle's Python values and the JSON items of an Orbax step are in their metadata too.
    """
    metadata = source.facts.metadata
    selection = changes.selection()
    if selection is None or changes.at is not None or not isinstance(metadata, dict):
        return metadata
    negations = [pattern.text for pattern in selection.patterns if pattern.negated]
    if not negations:
        return metadata
    remaining = Selection(negations)
    # A pattern may also name something inside such a part. Then all of the part goes.
    first_keys = {parse_path(text.removeprefix("!"))[:1] for text in negations}
    dropped = set()
    for omission in source.facts.left_out:
        if omission.kind in ("state", "item"):
            path = parse_path(omission.name)
            if path not in remaining or path in first_keys:
                dropped.add(omission.name)
    return {key: value for key, value in metadata.items() if key not in dropped}


def _users_keys(metadata: Any) -> tuple[str, ...]:
    """Name the metadata that is the user's, and not that which describes a file."""
    if not isinstance(metadata, dict):
        return (f"a {type(metadata).__name__}",)
    return tuple(str(key) for key in metadata if key not in _ABOUT_THE_FILE)


def _without_static_text(source: Source) -> tuple[Source, tuple[LeftOut, ...]]:
    """Return a source without the static data of nodes whose settings hold text, and name those."""
    before = source.outline.root
    after = with_digests(before, drop_static=True)
    view = SourceView(source, Outline(after, source.outline.arrays))
    paths = [
        label(path)
        for (path, old), (_, new) in zip(walk(before), walk(after), strict=True)
        if isinstance(old, Node) and isinstance(new, Node) and old.static != new.static
    ]
    if not paths:
        return view, ()
    reason = (
        f"that of {some(paths, 3)} holds text, so it counts as metadata; a template supplies it"
    )
    return view, (LeftOut("static data", reason),)


def _left_out_of_export(metadata: Any, kept: dict[str, str]) -> tuple[LeftOut, ...]:
    """Name the metadata that an export lacks, by its keys and never by its values."""
    if isinstance(metadata, dict):
        keys = [printable(key) for key in metadata if key not in kept]
        if not keys:
            return ()
        what = f"has {some(keys, 5)}"
    else:
        what = f"is a {type(metadata).__name__}"
    cure = "pass keep_metadata=True, or --keep-metadata"
    return (LeftOut("metadata", f"it {what}; to put that into the export, {cure}"),)


def _arrays_beside_tree(source: Source) -> int:
    """Count the arrays that our own format keeps for templates, outside the tree that it lists."""
    foreign = source.foreign()
    small = foreign.second.small_arrays if foreign and foreign.second else ()
    return sum(array is not None for array in small)
