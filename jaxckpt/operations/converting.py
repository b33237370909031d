"""`convert`."""

import os
import re
from dataclasses import dataclass
from typing import Any

from jaxckpt import context
from jaxckpt.errors import ExistsError, MismatchError, UnsupportedError
from jaxckpt.formats.native.commit import check_destination
from jaxckpt.formats.shared.weight_index import index_of
from jaxckpt.legacy.arrays.roles import Finding, not_among, summary
from jaxckpt.legacy.format import as_model, open_model
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.operations import converted_metadata
from jaxckpt.operations.background import QUEUE
from jaxckpt.operations.opening import reading, run_state
from jaxckpt.operations.registry import OWN, FormatName, format_to_write
from jaxckpt.operations.slips import explains_slips
from jaxckpt.operations.writing import PreparedSave
from jaxckpt.runfolder.state import Reach
from jaxckpt.sources.base import Source
from jaxckpt.sources.omissions import LeftOut, listed, public
from jaxckpt.sources.transformed import TransformedSource
from jaxckpt.stores import Location, Store, open_store
from jaxckpt.stores.destination import Destination
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import count, printable, size, some, without_secrets
from jaxckpt.tree.paths import (
    Patterns,
    Rename,
    TypedPath,
    format_path,
)
from jaxckpt.tree.wanted import Choices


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
            others = f", and left out {some(self._other_steps)}" * bool(self._other_steps)
            lines.append(
                f"Took step {self._step} of {count(1 + len(self._other_steps), 'step')}{others}"
            )
        if self.findings:
            lines += summary(self.findings, self.kept_state)
        lines += listed(not_among(self.left_out, self.findings))
        lines += filter(None, [self._advice])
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
    origin, store, shown = open_store(src), open_store(dst), without_secrets(src)
    same = ExistsError(f"{store} is the source itself. Convert to another path.")
    if _is_same(origin.location, store.location):
        raise same
    QUEUE.wait_for(store.location)
    destination = Destination(store, overwrite)
    chosen = format_to_write(format, destination)
    if chosen is OWN:  # Opening the source may take long, so this refusal comes first.
        check_destination(destination)
    choices = Choices(at, rename, select, dtype, mapping=mapping, backwards=backwards)

    def copy(source: Source) -> Conversion:
        run = run_state(origin, Reach.ALL) if source.step_name else None
        steps = [] if run is None else [s for s in run.entries() if s.is_readable]
        if any(_is_same(step.folder.location, store.location) for step in steps):
            raise ExistsError(f"{store} is a step of the source. Convert to another path.")
        # A file is written into a folder under the hub's name, and takes the place of its index.
        files = [store, store.child(chosen.hub_file)] if chosen.hub_file else [store]
        targets = [one.location for file in files for one in (file, index_of(file))]
        if any(_is_same(read, target) for read in source.locations for target in targets):
            raise same
        # This comes first, since fitting may change what the source leaves out.
        metadata = converted_metadata.without_deselected(source, choices)
        try:
            transformed = TransformedSource(source, choices, ("state",) if keep_state else ())
            transformed.check_ties()
        except MismatchError as error:
            raise MismatchError(f"{printable(shown)}: {error}", **vars(error)) from None
        transformed.metadata = metadata
        dropped: tuple[LeftOut, ...] = ()
        # Our own format is for the user's own use, and the others are what people publish.
        if not keep_metadata and chosen is not OWN:
            transformed.metadata = chosen.own_metadata(metadata)
            dropped = converted_metadata.left_out_of_export(metadata, transformed.metadata)
            dropped += converted_metadata.drop_static_text(transformed)
        with context.showing_writes("Converting", transformed.outline.nbytes):
            PreparedSave(transformed, chosen, destination).finish()
        findings = () if source.model is None else source.model.report
        written = len(transformed.outline.arrays), transformed.outline.nbytes
        taken = next((step.number for step in steps if step.name == source.step_name), None)
        others = tuple(step.number for step in steps if step.name != source.step_name)
        names = shown, source.format, str(dst), chosen.name
        rest = dropped + public(source.omissions()), _advice(origin, source)
        beside = converted_metadata.arrays_beside_tree(transformed) if chosen is OWN else 0
        kept = converted_metadata.keys_of(transformed.metadata), beside
        return Conversion(*names, *written, findings, keep_state, taken, others, *rest, *kept)

    if not keep_state:
        return reading(origin, copy)
    if origin.kind() == "folder":
        message = f"keep_state=True is for a legacy file, and {shown} is a folder."
        raise UnsupportedError(message, arguments={"keep_state": True})
    with context.Call():
        return copy(open_model(origin, keep_state=True))


def _advice(origin: Store, source: Source) -> str | None:
    """Say so if `legacy.load` would make more of an npz or HDF5 file than its bare arrays."""
    if not source.may_hold_model or source.records_ties:
        return None
    if model := as_model(origin, source):
        return (
            f"It is a {model.format} model, of which every array counts here. "
            "jaxckpt.legacy.load, or --keep-state, tells its parameters from the rest."
        )
    names = [format_path(path) for path in source.outline.array_paths().values()]
    if len(names) > 1 and all(re.fullmatch(r"arr_\d+", name) for name in names):
        return "jaxckpt.legacy.load gives its arrays as a list in order, as Lasagne saved them."
    return None


def _is_same(a: str, b: str) -> bool:
    """Tell whether two locations are one, also through links, mounts or folded case."""
    return os.path.samefile(a, b) if os.path.exists(a) and os.path.exists(b) else a == b
