"""What every format looks like to the rest of jaxckpt: a tree, and a call that reads regions."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from jaxckpt import context
from jaxckpt.errors import CorruptError, MismatchError, ReplacedError
from jaxckpt.sources.omissions import Omission
from jaxckpt.tree.foreign import Foreign
from jaxckpt.tree.outline import ArraySpec, Outline, Value
from jaxckpt.tree.paths import KeyPath, label
from jaxckpt.tree.quantised import Quantisation, find_quantisation, may_be_quantised
from jaxckpt.tree.regions import Grid, Region, extent
from jaxckpt.tree.wanted import Choices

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


class Source(AbstractContextManager["Source"]):
    """A checkpoint that is open for reading. Use it as a context manager."""

    format: str = "pytree"
    """Its format's name, for people. No code may depend on it."""
    outline: Outline
    metadata: Any
    """What the user stored beside the tree, or an empty dict."""
    locations: Sequence[str] = ()
    """The files or the folder that it reads."""
    has_checksums: bool = False
    keeps_key_types: bool = False
    """Whether the key 0 is still told from "0". If not, paths match when they read the same."""
    outputs_first: bool = False
    """Whether a dense weight's first axis is its output, as in PyTorch."""
    model: Any = None
    """The `legacy.Model` whose parameters it gives, if it is one's."""
    may_hold_model: bool = False
    """Whether it is a plain container of arrays, in which an old library may have put a model."""
    identity: str = ""
    """What tells this checkpoint from another that may replace it, where the format has that."""
    step_name: str = ""
    """The step's folder, if a run's folder was opened."""
    separator: str | None = None
    """What separates the levels inside a name, when the tree is a flat dict of such names."""
    records_ties: bool = False
    """Whether two arrays that are stored apart were two in the saved tree, even if equal."""
    is_nameless: bool = False
    """Whether it is a row of arrays and Python numbers, which fill a template in order."""
    is_unordered: bool = False
    """Whether the order of its leaves means nothing, so that listings sort them."""
    left_out: Sequence[Omission] = ()
    """What it holds beside its tree, as far as opening it has shown."""
    declared_scheme: Callable[[], str | None] = staticmethod(lambda: None)
    """Looks up the scheme of quantisation that a config beside the weights names."""
    changeable: Container[int] = frozenset()
    """The arrays whose memory, as `borrow` gives it, another thread may write to at any time."""

    @property
    def is_remote(self) -> bool:
        """Whether its bytes come over a network."""
        return any("://" in location for location in self.locations[:1])

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Return one array for each request.

        Each has its spec's dtype. It is read-only, or shares no element with any other result, so
        the caller may keep it. Several threads may call this at once. Damage is a `CorruptError`.
        The source that reads the files reports the bytes to `context.count_read`.
        """

    def borrow(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """Like `read`, but with no copy of what is `changeable`. Look at each such byte once."""
        return self.read(requests)

    def expect(self, requests: Sequence[Request]) -> None:
        """Say what several threads are about to borrow, each request once."""

    def check(self) -> list[Damage]:
        """Read everything, in bounded memory, and return what is damaged."""
        found = []
        for array, path in sorted(self.outline.array_paths().items()):
            try:
                for _ in self.stream(array):
                    pass
            except CorruptError as error:
                found.append(Damage(path, "", str(error)))
        return found

    def stream(self, array: int) -> Iterator[np.ndarray]:
        """Yield an array in borrowed parts of bounded size that follow each other in C order."""
        spec = self.outline.arrays[array]
        for region in Grid.of_slabs(spec.shape, spec.dtype.itemsize, self.part_bytes(array)):
            yield self.borrow([(array, region)])[0]

    def part_bytes(self, array: int) -> int:
        """Return how much of an array `stream` reads at a time."""
        return STREAM_BYTES

    def stream_each(self, arrays: Iterable[int]) -> Iterator[Iterable[np.ndarray]]:
        """Yield what `stream` does for each of some arrays. Small ones are read many at a time."""
        specs = self.outline.arrays
        for batch in batches(arrays, lambda array: specs[array].nbytes, STREAM_BYTES):
            small = [array for array in batch if specs[array].nbytes <= STREAM_BYTES]
            ready = iter(self.borrow([(array, None) for array in small]) if small else ())
            for array in batch:
                yield [next(ready)] if specs[array].nbytes <= STREAM_BYTES else self.stream(array)

    def same_values(self, first: int, second: int) -> bool:
        """Tell whether two arrays may have been one: they are equal, and nothing says otherwise."""
        a, b = self.outline.arrays[first], self.outline.arrays[second]
        # An array of no kind was converted from a format that does not record ties.
        if self.records_ties and "any" not in (a.kind, b.kind):
            return False
        pairs = zip(self.stream(first), self.stream(second), strict=True)
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        return alike and all(one.tobytes() == other.tobytes() for one, other in pairs)

    def digests(self, arrays: Iterable[int]) -> Iterator[bytes]:
        """Yield a hash of the bytes of each of some arrays, which are read only as it goes."""
        for parts in self.stream_each(arrays):
            digest = hashlib.sha256()
            for part in parts:
                digest.update(part.tobytes())
            yield digest.digest()

    def quantisation(self) -> Quantisation | None:
        """Return its codes and scales, if it is a quantised model."""
        if not may_be_quantised(self.outline):
            return None
        return find_quantisation(self.outline, self.declared_scheme())

    def stored_arrays(self, array: int) -> list[int]:
        """Return the stored arrays of which one is made. Only a mapping makes any of others."""
        return [array]

    def unreadable(self) -> dict[int, str]:
        """Return the arrays that `read` is known to refuse, each with the reason."""
        return {}

    def omissions(self) -> list[Omission]:
        """Return all that `restore` would not return, even if that takes another look."""
        paths = self.outline.array_paths() if (problems := self.unreadable()) else {}
        unread = (Omission(label(paths[n]), f"the leaf {why}") for n, why in problems.items())
        return [*self.left_out, *unread]

    def retell(self, like: Any, choices: Choices) -> bool:
        """Take on another outline, since the usual one does not fit. Tell whether there is one.

        Some files have a second reading, which a template or a path must ask for.
        """
        return False

    def foreign(self) -> Foreign | None:
        """Return what a copy in our own format must store, to fit the templates that this does."""
        return None if self.keeps_key_types else Foreign(self.separator)

    def is_spare(self, leaf: Value | int) -> bool:
        """Tell whether a template may pass over a leaf."""
        return False

    def untie_changed(self, arrays: Iterable[int]) -> bool:
        """Part those of some arrays that are tied in the outline and no longer in the file.

        Return whether the outline has changed.
        """
        return False

    # Only the user's own state has arrays on devices, or any that differ between processes.

    @cached_property
    def shardings(self) -> list[Sharding | None]:
        """The sharding of each array, or None for one on the host."""
        return [None] * len(self.outline.arrays)

    @cached_property
    def shared(self) -> int:
        """How many arrays, from the first, stand outside every `PerProcess`."""
        return len(self.outline.arrays)

    def on_devices(self, array: int) -> jax.Array | None:
        """Return an array as JAX holds it, if JAX does."""
        return None

    def is_global(self, array: int) -> bool:
        """Tell whether an array is one of the whole job, of which each process holds its part."""
        return False

    def close(self) -> None:
        """Release any files."""

    def __exit__(self, *_: object) -> None:
        self.close()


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
    if len({message is None for message in messages}) > 1:
        raise MismatchError(
            "read_once=True must be passed on every process, or on none. So must donate=True."
        )
    return messages


def all_have_same(identity: str | None, message: Any = None) -> bool:
    """Tell whether every process of the call has the checkpoint of this identity open."""
    messages = gather_if_same(identity, message)
    return context.meeting().broadcast(messages is not None)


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
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch
