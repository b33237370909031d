"""What every expression has, and the two simplest ones: a stored array, and a cast."""

import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import ReplacedError, UnsupportedError
from jaxckpt.sources.base import Request, Source
from jaxckpt.text import printable
from jaxckpt.tree.dtypes import DType, is_floating, native
from jaxckpt.tree.float_casts import counted_cast
from jaxckpt.tree.outline import ArraySpec, Region
from jaxckpt.tree.paths import KeyPath, format_path, label

T = TypeVar("T", bound=Hashable)

Part = tuple["Expression", Region]
"""A region of an expression."""


class Origin:
    """An open checkpoint from which lazy arrays are read. It is closed when the last has gone.

    Args:
        source: What is read.
        location: The checkpoint, for people.
        opened: The source that holds the files open, of which `source` may be a view.
    """

    def __init__(self, source: Source, location: str = "", opened: Source | None = None) -> None:
        self.source = source
        self.location = location
        if opened is not None:
            weakref.finalize(self, opened.close)

    def read(self, requests: Sequence[Request], path: KeyPath) -> list[np.ndarray]:
        """Do what `Source.read` does, for the leaf at `path` and maybe for others."""
        try:
            return self.source.read(requests)
        except (ReplacedError, FileNotFoundError) as error:
            raise ReplacedError(
                f"{printable(self.location)} has been replaced or deleted since jaxckpt.lazy "
                "opened it. Call lazy again, on a checkpoint that stays until it has been read.",
                _is_final=True,
            ) from error

    def recipe(self, array: int) -> Any:
        """Return what tells one of its arrays from any other, without reading a file."""
        return [self.source.facts.identity or self.location, self.source.stored_arrays(array)]


class RealArray(Origin):
    """One array of the user's, as a source of its own."""

    def read(self, requests: Sequence[Request], path: KeyPath) -> list[np.ndarray]:
        start = f"{printable(label(path))} is computed from a real array that"
        leaves = (format_path(path),)
        on_devices = self.source.on_devices(0)
        if on_devices is not None and on_devices.is_deleted():
            raise UnsupportedError(
                f"{start} has since been deleted or donated. Read the result before that.",
                leaves=leaves,
            )
        try:
            return self.source.read(requests)
        except UnsupportedError:
            raise UnsupportedError(
                f"{start} has shards on other processes. First bring the lazy arrays to the "
                "devices, with jaxckpt.to_device, and compute there.",
                leaves=leaves,
            ) from None

    def recipe(self, array: int) -> Any:
        on_devices = self.source.on_devices(array)
        if self.source.is_global(array) or (on_devices is not None and on_devices.is_deleted()):
            return None
        return next(self.source.digests([array]))


def derived(spec: ArraySpec) -> ArraySpec:
    """Return the spec of an array that is made from another, with no record of being untied.

    `jax.tree.map` makes two arrays of a tied one. Saved with the kind "any", they are tied again by
    a template that ties them, if their values are equal.
    """
    is_plain = spec.kind == "jax" and not spec.weak and spec.prng is None
    return dataclasses.replace(spec, kind="any") if is_plain else spec


class Expression(ABC):
    """An array whose regions can be made on demand. It never changes.

    Attributes:
        spec: Its shape and dtype, and how it lay on the devices, as far as that still holds.
        inputs: The expressions that it is made from.
        path: The leaf that it comes from, or the first of them. None if it comes from no leaf.
        location: The checkpoint of that leaf.
        is_direct: Whether the memory in which a source returns a region is already the result.
    """

    is_direct = False

    def __init__(self, spec: ArraySpec, inputs: Sequence["Expression"] = ()) -> None:
        self.spec = spec
        self.inputs = tuple(inputs)
        named = next((one for one in inputs if one.path is not None), None)
        self.path: KeyPath | None = None if named is None else named.path
        self.location: str = "" if named is None else named.location

    @property
    def name(self) -> str:
        """What a message calls it, where it is not known to be a leaf of some tree."""
        return "a lazy array" if self.path is None else printable(label(self.path))

    def needs(self, region: Region) -> list[Part]:
        """Return the parts of its inputs that a region is made from. No region is empty."""
        return [(one, region) for one in self.inputs]

    @abstractmethod
    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        """Return a region, given the values of what it `needs`. Errors name the leaf at `path`.

        A value that is not read-only may be changed, and may be returned.
        """

    @abstractmethod
    def recipe(self) -> Any:
        """Return plain data that tells it from others with the same spec and inputs."""


class Stored(Expression):
    """An array of a source. It needs no input, and is read in place of being made."""

    is_direct = True

    def __init__(self, origin: Origin, array: int, spec: ArraySpec, path: KeyPath | None) -> None:
        super().__init__(spec)
        self.origin = origin
        self.array = array
        self.path = path
        self.location = origin.location

    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        raise AssertionError("a stored array is read together with the others of its source")

    def recipe(self) -> Any:
        return self.origin.recipe(self.array)


class Cast(Expression):
    """An array in another dtype. A value that the dtype cannot hold is an error.

    Args:
        base: The array.
        dtype: The new dtype.
        is_astype: Whether floats become integers and numbers become booleans as in NumPy. If not,
            that too is an error, unless it changes no value.
    """

    def __init__(self, base: Expression, dtype: DType, *, is_astype: bool = False) -> None:
        spec = dataclasses.replace(base.spec, dtype=dtype, weak=False)
        super().__init__(derived(spec) if is_astype else spec, [base])
        self._is_astype = is_astype

    def make(self, region: Region, values: list[np.ndarray], path: KeyPath) -> np.ndarray:
        (stored,) = values
        dtype = self.spec.dtype
        if not self._is_astype:
            return counted_cast(stored, dtype, path, "Give the template a dtype that holds them.")
        if dtype.kind == "b":
            return stored.astype(dtype)
        if is_floating(stored.dtype) and jnp.issubdtype(native(dtype), jnp.integer):
            with np.errstate(invalid="ignore"):
                stored = np.asarray(np.trunc(stored))
        cure = "Give astype a dtype that holds them, or clip them first with jaxckpt.defer."
        return counted_cast(stored, dtype, path, cure, range_cure=cure)

    def recipe(self) -> Any:
        return self._is_astype


def inputs_first(roots: Sequence[T], inputs_of: Callable[[T], Sequence[T]]) -> dict[T, Sequence[T]]:
    """Return all that some items are made from, each once with its inputs, and after those.

    It does not recurse, since a running average is a chain with a link for each step.
    """
    done: dict[T, Sequence[T]] = {}
    pending: list[tuple[T, Sequence[T] | None]] = [(root, None) for root in reversed(roots)]
    while pending:
        item, inputs = pending.pop()
        if item in done:
            continue
        if inputs is not None:
            done[item] = inputs
            continue
        inputs = inputs_of(item)
        pending.append((item, inputs))
        pending += [(one, None) for one in reversed(inputs)]
    return done
