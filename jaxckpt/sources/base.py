"""What every format looks like to the rest of jaxckpt: an outline, facts, `read` and `close`."""

import copy
import dataclasses
import hashlib
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt.errors import CorruptError, MismatchError, ReplacedError, UnsupportedError
from jaxckpt.runtime import context
from jaxckpt.sources.omissions import Omission
from jaxckpt.tree.foreign import Foreign
from jaxckpt.tree.outline import ArraySpec, Grid, Outline, Region, Value, extent
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.quantised import Quantisation, find_quantisation, may_be_quantised
from jaxckpt.tree.wanted import TreeChanges

T = TypeVar("T")

Request = tuple[int, Region | None]
"""An array's number in the outline, and the part of it that is wanted. None means all."""

STREAM_BYTES = 32 << 20
"""How much of an array a streaming reader asks for at a time."""


class Damage(NamedTuple):
    """One leaf, or with no path one file, that failed a check."""

    path: KeyPath | None
    file: str
    problem: str


class _CopiedWhenRead:
    """A dataclass field that gives each reader a copy of its value. None stands for `{}`."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, value: Any) -> None:
        vars(record)[self._name] = {} if value is None else value

    def __get__(self, record: object, _owner: type | None = None) -> Any:
        if record is None:  # `dataclass` asks the class for the field's default.
            return None
        return _copy_of(vars(record)[self._name])


_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})


def _copy_of(value: Any) -> Any:
    """Copy the containers and arrays in a value.

    `copy.deepcopy` will not do: it fails on JSON that is nested a few hundred levels deep, and on
    some of the objects that a user may have registered.
    """
    holder = [value]
    pending: list[Any] = [holder]
    while pending:
        container = pending.pop()
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, child in list(items):
            if type(child) in _ATOMS:
                continue
            if isinstance(child, (dict, list)):
                container[key] = copy.copy(child)
                pending.append(container[key])
            elif isinstance(child, (set, bytearray, np.ndarray)):
                container[key] = copy.copy(child)
            elif type(child) is tuple:
                container[key] = tuple(_copy_of(list(child)))
    return holder[0]


def _no_scheme() -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a source besides its tree.

    Attributes:
        format: Its format's name, for people. No code may depend on it.
        locations: The files or the folder that it reads.
        lazily_read: Those that its lazy leaves read. A save may replace these, unlike `locations`.
        metadata: What the user stored beside the tree, or an empty dict. Each reader gets a copy.
        left_out: What it holds beside its tree, as far as opening it has shown.
        identity: What tells this checkpoint from one that may replace it, if the format has that.
        step_name: The step's folder, if a run's folder was opened.
        has_checksums: Whether reading it shows if a byte has changed.
        separator: What separates the levels inside a name, if the tree is a flat dict of such.
        keeps_key_types: Whether the key 0 is still told from "0". If not, two paths match when
            they read the same.
        records_ties: Whether two arrays that are stored apart were two in the saved tree, even if
            they are equal.
        is_nameless: Whether it is a row of arrays and numbers, which fill a template in order.
        is_unordered: Whether the order of its leaves means nothing, so that listings sort them.
        is_general_container: Whether its format takes any program's arrays, as npz and HDF5 do, so
            that it says nothing of what they mean.
        outputs_first: Whether a dense weight's first axis is its output, as in PyTorch.
        declared_scheme: Looks up the scheme of quantisation that a config beside the weights names.
        details: Whatever else its format has learnt. Only that format's own code looks at it.
    """

    format: str = "pytree"
    locations: Sequence[str] = ()
    lazily_read: Sequence[str] = ()
    metadata: _CopiedWhenRead = _CopiedWhenRead()
    left_out: Sequence[Omission] = ()
    identity: str = ""
    step_name: str = ""
    has_checksums: bool = False
    separator: str | None = None
    keeps_key_types: bool = False
    records_ties: bool = False
    is_nameless: bool = False
    is_unordered: bool = False
    is_general_container: bool = False
    outputs_first: bool = False
    declared_scheme: Callable[[], str | None] = _no_scheme
    details: object = None

    def __post_init__(self) -> None:
        # A format may pass lists. They are kept as tuples, so that nobody can add to them.
        object.__setattr__(self, "locations", tuple(self.locations))
        object.__setattr__(self, "lazily_read", tuple(self.lazily_read))
        object.__setattr__(self, "left_out", tuple(self.left_out))

    def replace(self, **changes: Any) -> "Facts":
        """Return these facts with some changed. Unlike `dataclasses.replace`, it copies nothing."""
        return Facts(**(vars(self) | changes))

    def only(self, *names: str) -> "Facts":
        """Return some of these facts, with the defaults for all others."""
        return Facts(**{name: vars(self)[name] for name in names})

    @property
    def is_remote(self) -> bool:
        """Whether the bytes come over a network."""
        return any("://" in location for location in (*self.locations[:1], *self.lazily_read))


class _FreezesAfterInit(ABCMeta):
    """Marks each new source as finished, once the `__init__` of its own class has returned."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        source = super().__call__(*args, **kwargs)
        source._is_frozen = True
        return source


class Source(metaclass=_FreezesAfterInit):
    """A checkpoint that is open for reading. Use it as a context manager.

    A subclass sets `outline` and `facts` in its `__init__`, and implements `read`. After that no
    attribute can be set or deleted. `with_facts` and `SourceView` give a different source.
    """

    outline: Outline
    facts: Facts
    _is_frozen = False

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Return one array for each request.

        Each has its spec's dtype. It is either read-only, or new memory that belongs to the caller.
        Several threads may call this at once. Damage is a `CorruptError`. The source that reads
        the files reports the bytes to `context.count_read`.
        """

    def close(self) -> None:
        """Release any files."""

    def end_reads(self) -> None:
        """Say that a restore has no more to read for now. Hosts that read together then meet."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: object) -> None:
        self._refuse_if_frozen(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_frozen(name)
        super().__delattr__(name)

    def _refuse_if_frozen(self, name: str) -> None:
        if self._is_frozen:
            raise dataclasses.FrozenInstanceError(
                f"A {type(self).__name__} cannot be changed, so neither can its {name!r}."
            )

    # Other sources of the same checkpoint.

    def with_facts(self, **changes: Any) -> Self:
        """Return this source with other facts. Both have the same files, which either closes."""
        return self._copy_with(facts=self.facts.replace(**changes))

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a source of the same class, in which some attributes have other values."""
        assert attributes.keys() <= vars(self).keys()
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def second_reading(self, like: Any, changes: TreeChanges) -> "Source | None":
        """Return the source to try when this one does not fit, if its file can be read otherwise.

        A pickle, for example, usually gives its parameters alone, and all that it holds when a
        template or a path asks for more. The result reads this source's files, and closes none.
        """
        return None

    def with_ties_checked(self, arrays: Iterable[int] | None = None) -> "Source":
        """Return a source in which arrays are tied only if their copies in the file are equal.

        An export stores a tied array once for each path, and another tool may have changed one of
        them since. The copies of `arrays`, or else of all, are read and compared. If none differs,
        the result is this source itself. Otherwise it reads this one's files, and closes none.
        """
        return self

    def for_last_use(self) -> "Source":
        """Return a source that may hand out this one's own memory, where that saves a copy.

        Only whoever has opened a source may call this, and must not read that source again.
        """
        return self

    # What a format may know better than these defaults.

    def unreadable(self) -> dict[int, str]:
        """Return the arrays that `read` is known to refuse, each with the reason."""
        return {}

    def is_spare(self, leaf: Value | int) -> bool:
        """Tell whether a template may lack a leaf, without `allow_extra`."""
        return False

    def foreign(self) -> Foreign | None:
        """Return what a copy in our own format must store, to fit the templates that this does."""
        return None if self.facts.keeps_key_types else Foreign(self.facts.separator)

    def stored_arrays(self, array: int) -> list[int]:
        """Return the stored arrays of which one is made. Only a mapping makes any of others."""
        return [array]

    def part_bytes(self, array: int) -> int:
        """Return how much of an array `stream` reads at a time."""
        return STREAM_BYTES

    # What follows from the outline, the facts and `read`.

    @property
    def separator(self) -> str | None:
        """The fact of that name, for the code in `tree/`, which knows nothing of `Facts`."""
        return self.facts.separator

    @property
    def keeps_key_types(self) -> bool:
        """The fact of that name, for the code in `tree/`."""
        return self.facts.keeps_key_types

    def stream(self, array: int) -> Iterator[np.ndarray]:
        """Yield an array in borrowed parts of bounded size that follow each other in C order."""
        spec = self.outline.arrays[array]
        for region in Grid.of_slabs(spec.shape, spec.dtype.itemsize, self.part_bytes(array)):
            yield self.borrow([(array, region)])[0]

    def stream_each(self, arrays: Iterable[int]) -> Iterator[Iterable[np.ndarray]]:
        """Yield what `stream` does for each of some arrays. Small ones are read many at a time."""
        specs = self.outline.arrays
        for batch in batches(arrays, lambda array: specs[array].nbytes, STREAM_BYTES):
            small = [(array, None) for array in batch if specs[array].nbytes <= STREAM_BYTES]
            ready = iter(self.borrow(small) if small else ())
            for array in batch:
                if specs[array].nbytes <= STREAM_BYTES:
                    yield [next(ready)]
                else:
                    yield self.stream(array)

    def digests(self, arrays: Iterable[int]) -> Iterator[bytes]:
        """Yield a hash of the bytes of each of some arrays, which are read only as it goes."""
        for parts in self.stream_each(arrays):
            digest = hashlib.sha256()
            for part in parts:
                digest.update(part.tobytes())
            yield digest.digest()

    def same_values(self, first: int, second: int) -> bool:
        """Tell whether two arrays may have been one: they are equal, and nothing says otherwise."""
        first_spec = self.outline.arrays[first]
        second_spec = self.outline.arrays[second]
        # An array of the kind "any" was converted from a format that does not record ties.
        if self.facts.records_ties and "any" not in (first_spec.kind, second_spec.kind):
            return False
        if first_spec.shape != second_spec.shape or first_spec.dtype != second_spec.dtype:
            return False
        pairs = zip(self.stream(first), self.stream(second), strict=True)
        return all(left.tobytes() == right.tobytes() for left, right in pairs)

    def check(self) -> list[Damage]:
        """Read everything, in bounded memory, and return what is damaged."""
        damage: list[Damage] = []
        refusals: list[UnsupportedError] = []
        unreadable = self.unreadable()
        # Limits count what one context has read. Outside a call, each read would get a new one.
        with context.using(context.current()):
            for array, path in sorted(self.outline.array_paths().items()):
                try:
                    for _ in self.stream(array):
                        pass
                except CorruptError as error:
                    damage.append(Damage(path, "", str(error)))
                except UnsupportedError as error:
                    if array not in unreadable:
                        raise
                    refusals.append(error)
        # An array that cannot be read is refused last, so that it hides no damage of another.
        if refusals and not damage:
            raise refusals[0]
        return damage

    def omissions(self) -> list[Omission]:
        """Return all that `restore` would not return, even if that takes another look."""
        omissions = list(self.facts.left_out)
        problems = self.unreadable()
        if problems:
            paths = self.outline.array_paths()
            for array, problem in problems.items():
                omissions.append(Omission(label(paths[array]), f"the leaf {problem}"))
        return omissions

    def quantisation(self) -> Quantisation | None:
        """Return its codes and scales, if it is a quantised model."""
        if not may_be_quantised(self.outline):
            return None
        return find_quantisation(self.outline, self.facts.declared_scheme())

    # What only the user's own state overrides. Nothing else has arrays on devices, arrays that may
    # change during a save, or any that differ between processes.

    changeable: Container[int] = frozenset()
    """The arrays whose memory, as `borrow` gives it, another thread may write to at any time."""

    def borrow(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Like `read`, but with no copy of what is `changeable`. Look at each such byte once."""
        return self.read(requests)

    def expect(self, requests: Sequence[Request]) -> None:
        """Say what several threads are about to borrow, each request once. It only saves time."""

    def recipe(self, array: int) -> bytes | None:
        """Return a hash of how a lazy leaf is made. Hosts compare that, and read nothing."""
        return None

    @property
    def shardings(self) -> Sequence[Sharding | None]:
        """The sharding of each array, or None for one on the host."""
        return (None,) * len(self.outline.arrays)

    @property
    def shared(self) -> int:
        """How many arrays, from the first, stand outside every `PerProcess`."""
        return len(self.outline.arrays)

    def on_devices(self, array: int) -> jax.Array | None:
        """Return an array as JAX holds it, if JAX does."""
        return None

    def is_global(self, array: int) -> bool:
        """Tell whether an array is one of the whole job, of which each process holds its part."""
        return False


class SourceView(Source):
    """Another source, seen differently. Closing a view leaves that source open.

    As it stands, a view only has its own outline or facts, and passes on every question about the
    content. Its arrays are on the host, as `read` gives them, and it has no second reading. A
    subclass overrides what it changes.

    Args:
        source: The source to wrap.
        outline: The view's tree, if that differs. Its arrays have the numbers that they have in
            `source`, unless a subclass overrides the methods that take such numbers.
        facts: The view's facts, if those differ.
    """

    def __init__(
        self, source: Source, outline: Outline | None = None, facts: Facts | None = None
    ) -> None:
        self._source = source
        self.outline = outline or source.outline
        self.facts = facts or source.facts

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        return self._source.read(requests)

    def unreadable(self) -> dict[int, str]:
        return self._source.unreadable()

    def is_spare(self, leaf: Value | int) -> bool:
        return self._source.is_spare(leaf)

    def part_bytes(self, array: int) -> int:
        return self._source.part_bytes(array)

    def foreign(self) -> Foreign | None:
        return self._source.foreign()

    def omissions(self) -> list[Omission]:
        return self._source.omissions()


class AllStartAgainError(ReplacedError):
    """Every host has learnt that one of them has lost the checkpoint, or has another."""


def gather_if_same(identity: str | None, message: Any) -> list[Any] | None:
    """Begin a round of a read. Process 0 gets the messages, if all have the same checkpoint open.

    A host may lose its checkpoint at any point, and then passes no `identity`. Every round of a
    read begins here, so that host's next round pairs up with whichever the others have come to.
    """
    received = context.meeting().gather([identity, message])
    if received is None:
        return None
    identities = {identity for identity, _ in received}
    if None in identities or len(identities) > 1:
        return None
    messages = [message for _, message in received]
    # Only the rounds of `read_once` and `donate` carry a message.
    if len({message is None for message in messages}) > 1:
        raise MismatchError(
            "read_once=True must be passed on every process, or on none. So must donate=True."
        )
    return messages


def all_have_same(identity: str | None, message: Any = None) -> bool:
    """Tell whether every process of the call has the checkpoint of this identity open."""
    messages = gather_if_same(identity, message)
    # Other hosts may be in a round of `read_once`, where only the verdict None means "start again".
    verdict = None if messages is None else True
    return context.meeting().broadcast(verdict) is not None


def size_of(spec: ArraySpec, region: Region | None) -> int:
    """Return the bytes of a request."""
    return spec.nbytes if region is None else math.prod(extent(region)) * spec.dtype.itemsize


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Group items in order, up to `limit` bytes at a time. A larger item stands alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        nbytes = size(item)
        if total and total + nbytes > limit:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch
