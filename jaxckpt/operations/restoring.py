"""`restore`."""

import contextlib
import logging
import time
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypeVar

from jaxckpt import context
from jaxckpt.devices.donation import TAKEN, Donation
from jaxckpt.devices.placement import place
from jaxckpt.errors import MismatchError, warn
from jaxckpt.hosts.meeting import lacks_coordination, meet, this_process
from jaxckpt.log import LOGGER, log_done
from jaxckpt.mapping.table import WeightMapping
from jaxckpt.operations.assembling import assemble
from jaxckpt.operations.opening import attempts_to_read
from jaxckpt.operations.slips import explains_slips
from jaxckpt.sources.base import AllStartAgainError, Source, all_have_same
from jaxckpt.sources.omissions import warning_of
from jaxckpt.sources.read_once import ReadOnceSource
from jaxckpt.sources.transformed import fit_source
from jaxckpt.stores import Location
from jaxckpt.stores.locations import Readable, to_read
from jaxckpt.text import count, printable, some, without_secrets
from jaxckpt.tree.opaque import set_state
from jaxckpt.tree.paths import Patterns, Rename, TypedPath, format_path, label
from jaxckpt.tree.per_process import Reader
from jaxckpt.tree.wanted import Choices, Fit, Wanted

Template = TypeVar("Template", default=Any)

_LONG_DOWNLOAD = 50_000_000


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
    """
    path = to_read(path)
    is_whole = like is None and at is None and select is None
    choices = Choices(at, rename, select, dtype, allow_missing, allow_extra, mapping)
    options = RestoreOptions(to, choices, Donation() if donate else None, read_once, collective)
    try:
        return restore_and_warn(path, like, options, ("weights", "state")[: 1 + is_whole])
    except BaseException as error:
        options.note_donation(error)
        raise


@dataclass(frozen=True)
class RestoreOptions:
    """The keyword arguments of `restore`. A run uses the same for each step that it tries.

    Attributes:
        in_place: Put the values into the template's own NNX objects and `jax.Ref`s.
    """

    to: Any
    choices: Choices
    donation: Donation | None
    read_once: bool
    collective: bool = True
    in_place: bool = False

    def __post_init__(self) -> None:
        """Refuse a bad argument now. A new run would otherwise hear of it at its first restart."""
        self.choices.allowed("allow_missing")
        self.choices.allowed("allow_extra")
        self.choices.floating_dtype()

    @property
    def has_taken_template(self) -> bool:
        """Whether some array of the template has been deleted."""
        return self.donation is not None and self.donation.has_begun

    def note_donation(self, error: BaseException) -> None:
        """Add to an error that the template has gone, if it has."""
        if self.has_taken_template and TAKEN not in str(error):
            error.add_note(TAKEN)


def restore_and_warn(
    path: Location, like: Any, options: RestoreOptions, kinds: Container[str]
) -> Any:
    """Do what `restore` does, and warn of the omissions of some `kinds`."""
    shown = without_secrets(path)
    started = time.monotonic()
    with context.Call(meet("restore", options.collective)):
        meeting = context.meeting()
        reader = Reader(
            *this_process(), meeting.count == 1, lambda: options.collective and lacks_coordination()
        )
        try:
            for attempt in attempts_to_read(path):
                with attempt:
                    source = attempt.open()
                    mapped, fitted = fit_source(source, like, options.choices, reader)
                    values = _load(mapped or source, fitted, options, reader)
                    tree = fitted.build(values)
                    left_out = [one for one in source.left_out if one.kind in kinds]
            with meeting.keeping_alive():
                _set_states(fitted, options)
            meeting.barrier()
        except MismatchError as error:
            raise MismatchError(f"{printable(shown)}: {error}", **vars(error)) from error.__cause__
    # This comes last, since until the barrier any host could still refuse the checkpoint.
    if options.in_place and fitted.build_in_place is not None:
        tree = fitted.build_in_place(values)
    if options.donation is not None:
        options.donation.finish()
    _log(shown, fitted, started)
    warn(*warning_of(shown, left_out))
    return tree


def _load(source: Source, fitted: Fit, options: RestoreOptions, reader: Reader) -> list[Any]:
    """Read an open source, and return what `fitted.build` takes."""
    wanted = [leaf for leaf in fitted.leaves if type(leaf) is Wanted]
    targets = place(wanted, options.to, alone=reader.alone)
    if (donation := options.donation) is not None:
        if not all_have_same(source.identity, "it fits"):
            raise AllStartAgainError("The checkpoint was replaced while it was opened.")
        targets = donation.targets(wanted, targets)
        donation.begin(fitted, options.choices.allowed("allow_missing", source.separator))
    total = sum(one.spec.nbytes for one in wanted) if source.is_remote and reader.count == 1 else 0
    is_long = total > _LONG_DOWNLOAD
    with context.showing_reads("Restoring", total) if is_long else contextlib.nullcontext():
        is_shared = options.read_once and context.meeting().count > 1
        shared = ReadOnceSource(source) if is_shared else None
        arrays = iter(assemble(shared or source, wanted, targets))
        if shared is not None:
            shared.finish()
    # Where warnings are errors, these must stop the restore before it changes a `Stateful`.
    warn(*context.take_warnings(), *fitted.warnings)
    return [next(arrays) if type(leaf) is Wanted else leaf for leaf in fitted.leaves]


def _set_states(fitted: Fit, options: RestoreOptions) -> None:
    """Give each `Stateful` its state. Every host has read and checked its share by now."""
    for done, (path, stateful, state) in enumerate(fitted.states):
        try:
            set_state(stateful, state)
        except Exception as error:
            earlier = some([label(path) for path, _, _ in fitted.states[:done]])
            template = "The template's arrays are intact, since donate has taken none."
            raise MismatchError(
                f"the {type(stateful.obj).__name__} at {printable(label(path))} refuses its saved "
                f"state: {printable(repr(error))}. Build it as the one that was saved. "
                + f"The saved state has been set at {earlier}. " * bool(earlier)
                + (TAKEN if options.has_taken_template else template),
                leaves=(format_path(path),),
            ) from error


def _log(location: str, fitted: Fit, started: float) -> None:
    if not LOGGER.isEnabledFor(logging.INFO):  # What follows goes through every leaf.
        return
    for paths, what in (
        (fitted.missing, "%s lacks %s, for which the template's values stay: %s"),
        (fitted.extra, "%s has %s that the template lacks, not read: %s"),
    ):
        if paths:
            names = some(list(map(label, paths)), 50)
            LOGGER.info(what, printable(location), count(len(paths), "leaf", "leaves"), names)
    wanted = (one for one in fitted.leaves if type(one) is Wanted and type(one.array) is int)
    log_done(
        "Restored", location, sum({one.array: one.spec.nbytes for one in wanted}.values()), started
    )
