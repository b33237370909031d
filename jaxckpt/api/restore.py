"""`restore`."""

import contextlib
import logging
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import TypeVar

from jaxckpt.api import resizing
from jaxckpt.api.argument_errors import explains_slips
from jaxckpt.api.assembly import assemble
from jaxckpt.api.first_values import FirstValues, for_placing
from jaxckpt.api.opening import attempts_to_read
from jaxckpt.devices.donation import TAKEN, Donation
from jaxckpt.devices.placement import place
from jaxckpt.errors import MismatchError, warn
from jaxckpt.hosts.meeting import lacks_coordination, meet, this_process
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.runtime import context
from jaxckpt.runtime.context import LOGGER, log_done
from jaxckpt.sources.base import AllStartAgainError, Source, all_have_same
from jaxckpt.sources.omissions import Omission, kinds_to_warn_of, warning_of
from jaxckpt.sources.read_once import ReadOnceSource
from jaxckpt.sources.views import fit_source
from jaxckpt.stores import Location
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import count, printable, some, without_secrets
from jaxckpt.tree.opaque import set_state
from jaxckpt.tree.paths import Patterns, Rename, TypedPath, format_path, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.wanted import Fit, TreeChanges, Wanted

Template = TypeVar("Template", default=Any)

_LONG_DOWNLOAD = 50_000_000
"""From this many bytes on, a restore over a network shows its progress."""


@explains_slips
def restore(
    path: Readable,
    like: Template | None = None,
    *,
    to: Any = None,
    at: TypedPath | None = None,
    rename: Rename | None = None,
    select: Patterns | None = None,
    dtype: Any = None,
    collective: bool = True,
    read_once: bool = False,
    allow_missing: Patterns | None = None,
    allow_extra: Patterns | None = None,
    allow_resize: Patterns | None = None,
    donate: bool = False,
    mapping: WeightMapping | None = None,
) -> Template:
    """Read a checkpoint of any format, which is recognised by its content.

    The order of work is `at`, `rename`, `mapping`, `select`, `dtype`, `like`, `to`, and only the
    bytes that remain are read. A run's folder gives its newest step, and a legacy pickle its
    parameters. If the checkpoint holds something else that could be weights, a warning names it.

    Args:
        path: A folder or a file, or its `s3://`, `gs://`, `az://`, `https://` or `hf://` URL. A
            `Run` stands for its folder.
        like: A template, concrete or from `jax.eval_shape`. It supplies classes, static data,
            functions and shardings. Every leaf must match it.
        to: Where arrays go: `"numpy"`, a device or its name, a `Mesh`, a `Sharding`, a
            `PartitionSpec`, a `Format`, a tree prefix of those, or a function of
            `(path, ShapeDtypeStruct)`. Left out, they follow the template, else the saved layout,
            else the default device.
        at: The subtree to take as the root, such as `"params"`.
        rename: `{old_prefix: new_prefix}`, applied all at once, or a function of the path's text.
        select: A pattern or a list of them, with `*`, `**` and a leading `!`. Other leaves keep
            the template's values, or are left out.
        dtype: A dtype for the floating leaves, or `"like"` for the template's dtypes.
        collective: Under `jax.distributed`, whether every process makes this call.
        read_once: On many hosts, let those that need the same bytes each read a share, and pass it
            to the others through the devices. No other thread may run collectives meanwhile.
        allow_missing: Patterns, as in `select`, for the leaves of the template that the checkpoint
            may lack. Those keep the template's values.
        allow_extra: Patterns for the saved leaves that the template may lack. Those are not read.
            Under either argument, a node of another class than the saved one matches nothing.
        allow_resize: Patterns for the leaves whose lengths may differ from the template's. What
            the two shapes have in common, from index 0 on, is read. The rest keeps the template's
            values, or is zero where that is abstract. The number of axes must be the same.
        donate: Delete the template's JAX arrays once the checkpoint is known to fit, so that the
            state is never on the devices twice. Those that the result keeps stay.
        mapping: A table of `{our_path: their_name}`, which says how the checkpoint's arrays make
            ours. A `From` in place of a name also rearranges, joins or splits them.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        CorruptError: A byte that was needed is damaged.
        MismatchError: The checkpoint does not fit the template, the mapping, a pattern or `to`.
        UnsupportedError: The file is of an unknown kind, or of a newer format version.

    Examples:
        >>> jaxckpt.save(state, "ckpt")
        >>> jaxckpt.restore("ckpt", state)["step"]
        7
        >>> jaxckpt.restore("ckpt", at="params", select="b", to="numpy")
        {'b': array([0., 0.], dtype=float32)}
        >>> longer = {"w": jnp.zeros((3, 2)), "b": jnp.full(3, 5.0)}
        >>> jaxckpt.restore("ckpt", longer, at="params", allow_resize="b")["b"]
        Array([0., 0., 5.], dtype=float32)
    """
    path = to_read(path)
    changes = TreeChanges(
        at, rename, select, dtype, allow_missing, allow_extra, mapping, allow_resize=allow_resize
    )
    options = RestoreOptions(to, changes, Donation() if donate else None, read_once, collective)
    try:
        return restore_and_warn(path, like, options, kinds_to_warn_of(like, changes))
    except BaseException as error:
        options.note_donation(error)
        raise


@dataclass(frozen=True)
class RestoreOptions:
    """The keyword arguments of `restore`. A run uses the same for each step that it tries.

    Attributes:
        in_place: Put the values into the template's own NNX objects and `jax.Ref`s.
        first_values: In a run that has `init`, what that has made so far for abstract leaves.
    """

    to: Any
    changes: TreeChanges
    donation: Donation | None
    read_once: bool
    collective: bool = True
    in_place: bool = False
    first_values: FirstValues | None = None

    def __post_init__(self) -> None:
        """Refuse a bad argument now. A new run would otherwise hear of it at its first restart."""
        self.changes.allowed("allow_missing")
        self.changes.allowed("allow_extra")
        self.changes.allowed("allow_resize")
        self.changes.floating_dtype()

    @property
    def has_taken_template(self) -> bool:
        """Whether some array of the template has been deleted."""
        return self.donation is not None and self.donation.has_begun

    def note_donation(self, error: BaseException) -> None:
        """Add to an error that the template has gone, if it has."""
        if self.has_taken_template and not getattr(error, "_tells_of_donation", False):
            error.add_note(TAKEN)


def restore_and_warn(
    path: Location, like: Any, options: RestoreOptions, kinds: Container[str]
) -> Any:
    """Do what `restore` does, and warn of the omissions of some `kinds`."""
    started = time.monotonic()
    with context.Call(meet("restore", options.collective)):
        try:
            for attempt in attempts_to_read(path):
                with attempt:
                    # The source is closed after this block, so it may give away its memory.
                    loaded = _load(attempt.open().for_last_use(), like, options)
            _agree_to_finish(loaded.fit, options)
        except MismatchError as error:
            message = f"{printable(without_secrets(path))}: {error}"
            raise MismatchError(message, **vars(error)) from error.__cause__
    tree = _finish(loaded, options)
    resizing.log_resizes(without_secrets(path), loaded.resized)
    if LOGGER.isEnabledFor(logging.INFO):  # The log's figures take a pass over every leaf.
        _log(without_secrets(path), loaded.fit, started)
    left_out = [omission for omission in loaded.left_out if omission.kind in kinds]
    if left_out:
        warn(*warning_of(without_secrets(path), left_out))
    return tree


def restore_from(source: Source, like: Any, options: RestoreOptions) -> Any:
    """Restore from a source that is open, and leave it open and as it was.

    It says nothing of what is left out, and does not try again if the checkpoint is replaced.
    """
    with context.Call(meet("restore", options.collective)):
        loaded = _load(source, like, options)
        _agree_to_finish(loaded.fit, options)
    tree = _finish(loaded, options)
    resizing.log_resizes(source.facts.locations[0], loaded.resized)
    return tree


class _Loaded(NamedTuple):
    """What one process has read. None of the template's objects has been given a value yet.

    Attributes:
        fit: What was wanted.
        values: What `fit.build` takes.
        tree: What it has made of them.
        left_out: What the checkpoint holds beside the tree that has fitted.
        resized: The arrays that have got another shape.
    """

    fit: Fit
    values: list[Any]
    tree: Any
    left_out: Sequence[Omission]
    resized: Sequence[Wanted]


def _load(source: Source, like: Any, options: RestoreOptions) -> _Loaded:
    """Fit a source to the template and the changes, and read what is wanted to where it belongs."""
    reader = _this_reader(options.collective)
    fitted = fit_source(source, like, options.changes, reader)
    fit = fitted.fit
    facts = fitted.source.facts
    wanted = [leaf for leaf in fit.leaves if type(leaf) is Wanted]
    placed_as = wanted
    if options.first_values is not None:
        wanted = options.first_values.supply(fit, wanted, fitted.source)
        placed_as = list(map(for_placing, wanted))
    targets = place(placed_as, options.to, alone=reader.alone)
    resized = [leaf for leaf in wanted if leaf.resized is not None]
    if resized:
        resizing.refuse_values_out_of_reach(wanted, targets)
    if options.donation is not None:
        fitted.source.end_reads()  # Fitting may have read, and a round of another kind follows.
        # No host gives up its template before the checkpoint is known to fit on all of them.
        if not all_have_same(facts.identity, "it fits"):
            raise AllStartAgainError("The checkpoint was replaced while it was opened.")
        targets = options.donation.targets(wanted, targets)
        options.donation.begin(fit, options.changes.allowed("allow_missing", facts.separator))

    with _showing_progress(fitted.source, wanted, reader):
        reading = fitted.source
        if options.read_once and context.meeting().count > 1:
            reading = ReadOnceSource(reading)
        arrays = iter(assemble(reading, wanted, targets))
        reading.end_reads()
    if resized:
        arrays = map(resizing.with_traced_values, wanted, arrays)

    # Where warnings are errors, these must stop the restore before it changes a `Stateful`.
    messages = [*context.take_warnings(), *fit.warnings]
    if messages:
        warn(*messages)
    values = [next(arrays) if type(leaf) is Wanted else leaf for leaf in fit.leaves]
    return _Loaded(fit, values, fit.build(values), facts.left_out, resized)


def _this_reader(collective: bool) -> Reader:
    index, process_count = this_process()
    is_alone = context.meeting().count == 1
    return Reader(index, process_count, is_alone, lambda: collective and lacks_coordination())


def _showing_progress(
    source: Source, wanted: list[Wanted], reader: Reader
) -> contextlib.AbstractContextManager[None]:
    """Return the block in which a long download by a single process shows a bar."""
    if source.facts.is_remote and reader.count == 1:
        total = sum(leaf.saved_bytes for leaf in wanted)
        if total > _LONG_DOWNLOAD:
            return context.showing_reads("Restoring", total)
    return contextlib.nullcontext()


def _agree_to_finish(fit: Fit, options: RestoreOptions) -> None:
    """Give each `Stateful` its state, and wait until every host has done so without an error."""
    meeting = context.meeting()
    with meeting.keeping_alive():
        set_states(fit, options)
    meeting.barrier()


def _finish(loaded: _Loaded, options: RestoreOptions) -> Any:
    """Make the last changes to the template, once no host can still refuse the checkpoint."""
    tree = loaded.tree
    if options.in_place and loaded.fit.build_in_place is not None:
        tree = loaded.fit.build_in_place(loaded.values)
    if options.donation is not None:
        options.donation.finish()
    return tree


def set_states(fit: Fit, options: RestoreOptions) -> None:
    """Give each `Stateful` of the template its saved state."""
    done: list[str] = []
    for path, stateful, state in fit.states:
        try:
            set_state(stateful, state)
        except Exception as error:
            text = (
                f"the {type(stateful.obj).__name__} at {printable(label(path))} refuses its saved "
                f"state: {printable(repr(error))}. Build it as the one that was saved. "
            )
            if done:
                text += f"The saved state has been set at {some(done)}. "
            if options.has_taken_template:
                text += TAKEN
            else:
                text += "The template's arrays are intact, since donate has taken none."
            raise MismatchError(
                text, leaves=(format_path(path),), _tells_of_donation=options.has_taken_template
            ) from error
        done.append(label(path))


def _log(location: str, fit: Fit, started: float) -> None:
    for paths, message in (
        (fit.missing, "%s lacks %s, for which the template's values stay: %s"),
        (fit.extra, "%s has %s that the template lacks, not read: %s"),
    ):
        if paths:
            names = some(list(map(label, paths)), 50)
            LOGGER.info(message, printable(location), count(len(paths), "leaf", "leaves"), names)
    # A tied array counts once.
    sizes = {
        leaf.array: leaf.saved_bytes
        for leaf in fit.leaves
        if type(leaf) is Wanted and type(leaf.array) is int
    }
    log_done("Restored", location, sum(sizes.values()), started)
